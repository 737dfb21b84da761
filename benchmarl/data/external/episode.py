"""Converting the records of a client's episode to what a simulator would have returned."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from benchmarl.data.external.journal import JournalError, Record
from benchmarl.environments.external.playback import (
    PLAYED_ACTION,
    PLAYED_LOG_PROB,
    PLAYED_RETURN,
    make_rows,
)
from benchmarl.environments.vector.buffers import Buffers, Fields, Key
from benchmarl.environments.vector.specs import GroupSpec, VectorEnvSpec


class ClientEpisode:
    """An episode that has ended.

    A step is complete if what followed it is known: the next observations, or a termination.

    Args:
        spec: The task's groups and spaces.
        records: The episode's records in order, of which the last is its end.
        carried: The parts of the policy's state that a piece of the episode begins with. The
            record of a step has the state after that step, for each group that has acted in it.

    Attributes:
        versions: For each complete step, the version of the policy that chose its actions, or
            None if they were chosen elsewhere.
        has_log_probs: Whether every action has its log-probability.
        is_abandoned: Whether the episode has timed out.
        returns: Each group's mean over agents of the sum of all rewards.

    Raises:
        JournalError: If a record does not fit the spaces.
    """

    def __init__(self, spec: VectorEnvSpec, records: Sequence[Record], carried: Fields):
        end, steps = records[-1], [record for record in records if record.kind == "step"]
        self._spec, self._id, self._steps, self._carried = spec, end.episode, steps, carried
        self.versions: list[int | None] = [step.fields.get("version") for step in steps]
        self.is_abandoned = end.fields["reason"] == "abandoned"
        self.has_log_probs = True
        # Row t has what was observed and done at step t, and the rewards of the step before it.
        self._rows = make_rows(spec, len(steps) + 1, carried)
        arrays, time = self._rows.arrays, 0
        for record in records:
            if record.kind in ("step", "end"):
                self._write_observations(record, time)
            if record.kind == "step":
                time += 1
            elif time:
                self._add_returns(record, time)

        if end.fields["reason"] == "terminated":
            for group in spec.groups:
                arrays[group.name, "terminated"][-1] = True
        for group in spec.groups:
            arrays[group.name, PLAYED_RETURN][:] = arrays[group.name, "reward"].cumsum(0)
        self.returns = {
            g.name: float(arrays[g.name, PLAYED_RETURN][-1].mean()) for g in spec.groups
        }
        if steps and not self._is_last_step_complete(end):
            self.versions.pop()

    def make_rows(self, start: int, stop: int, valued_by_state: Collection[str]) -> np.ndarray:
        """Return the rows of the steps from `start` to before `stop`, as an episode of its own.

        It is truncated, unless all of its agents have terminated by then. Its first row has the
        state that the server's policy had reached. `valued_by_state` names the groups whose
        critic reads the global state.
        """
        rows = make_rows(self._spec, stop - start + 1, self._carried)
        rows.rows[:] = self._rows.rows[start : stop + 1]
        for key in self._carried:
            earlier = reversed(self._steps[:start])
            if last := next((step for step in earlier if (key[0], "mask") in step.arrays), None):
                self._copy(last, key, rows.arrays[key][0])
        for group in self._spec.groups:
            self._end_waits(rows, group, stop, by_state=group.name in valued_by_state)
            self._end_group(rows, group, start)
        arrays = rows.arrays
        is_truncated = any(arrays[g.name, "truncated"][-1].any() for g in self._spec.groups)
        arrays["done",][-1] = True
        arrays["truncated",][-1], arrays["terminated",][-1] = is_truncated, not is_truncated
        return rows.rows

    def _end_waits(self, rows: Buffers, group: GroupSpec, stop: int, *, by_state: bool) -> None:
        """Give each agent that waits at a cut what its last action leads to after the cut."""
        later = {
            key[1:]: array[stop : len(self.versions) + 1]
            for key, array in self._rows.arrays.items()
            if key[0] == group.name
        }
        has_result = later["mask",] | later["terminated",][..., 0]  # [time, agents]
        has_acted = rows.arrays[group.name, "mask"].any(0)
        keys = [("mask",), ("terminated",), *(leaf.key for leaf in group.leaves)]
        for agent in np.flatnonzero(has_acted & has_result.any(0) & ~has_result[0]):
            if by_state:  # The value of the state at the cut includes the later rewards.
                rows.arrays[group.name, "mask"][-1, agent] = True
                continue
            time = has_result[:, agent].argmax()
            for key in [*keys, ("action_mask",)] if group.mask_in else keys:
                rows.arrays[group.name, *key][-1, agent] = later[key][time, agent]
            rows.arrays[group.name, "reward"][-1, agent] = later["reward",][: time + 1, agent].sum()

    def _end_group(self, rows: Buffers, group: GroupSpec, start: int) -> None:
        """Set a group's done flags, and give each truncated agent a final observation."""
        arrays = {key[1:]: array for key, array in rows.arrays.items() if key[0] == group.name}
        mask, terminated = arrays["mask",], arrays["terminated",]
        observed = [arrays[leaf.key] for leaf in group.leaves]
        action_mask = arrays.get(("action_mask",))
        mask_so_far = self._rows.arrays[group.name, "mask"][: start + len(mask)]
        for agent in range(len(group.agents)):
            is_truncated = mask_so_far[:, agent].any() and not terminated[-1, agent, 0]
            arrays["truncated",][-1, agent] = is_truncated
            turns = np.flatnonzero(mask[:, agent])
            if not len(turns) or is_truncated == mask[-1, agent]:
                continue
            # A truncated agent that waits for its turn has not seen what its last action led to.
            # That action is left out, and the observation before it becomes the final one.
            last = turns[-1]
            mask[last, agent], mask[-1, agent] = False, is_truncated
            arrays["reward",][last + 1 :, agent] = 0
            for array, blank in [*((each, 0) for each in observed), (action_mask, True)]:
                if array is not None:
                    array[-1, agent] = array[last, agent]
                    array[last, agent] = blank
        arrays["done",][:] = terminated | arrays["truncated",]
        arrays[PLAYED_RETURN,][-1] = self._rows.arrays[group.name, PLAYED_RETURN][-1]

    def _is_last_step_complete(self, end: Record) -> bool:
        arrays, names = self._rows.arrays, [group.name for group in self._spec.groups]
        acts = np.concatenate([arrays[name, "mask"] for name in names], 1)  # [time, agents]
        is_alive = ~np.concatenate([arrays[name, "terminated"][-1, :, 0] for name in names])
        if self._spec.state is not None and ("state",) not in end.arrays:
            return not (acts.any(0) & is_alive).any()
        return acts[-1].any() or not (acts[-2] & is_alive).any()

    def _write_observations(self, record: Record, time: int) -> None:
        arrays, is_step = self._rows.arrays, record.kind == "step"
        if self._spec.state is not None and (is_step or ("state",) in record.arrays):
            self._copy(record, ("state",), arrays["state",][time])
        for group in self._spec.groups:
            name = group.name
            if (name, "mask") not in record.arrays:
                continue
            keys = [("mask",), *(leaf.key for leaf in group.leaves)]
            for key in [*keys, ("action_mask",)] if group.mask_in else keys:
                self._copy(record, (name, *key), arrays[name, *key][time])
            if is_step:
                self._copy(record, (name, "action"), arrays[name, PLAYED_ACTION][time])
                if (name, "log_prob") in record.arrays:
                    self._copy(record, (name, "log_prob"), arrays[name, PLAYED_LOG_PROB][time])
                else:
                    self.has_log_probs = False

    def _add_returns(self, record: Record, time: int) -> None:
        for group in self._spec.groups:
            for key, times in (
                ("reward", slice(time, time + 1)),
                ("terminated", slice(time, None)),
            ):
                if (group.name, key) in record.arrays:
                    values = self._read(record, (group.name, key), (len(group.agents),))
                    target = self._rows.arrays[group.name, key][times, :, 0]
                    target += values.astype(target.dtype)

    def _copy(self, record: Record, key: Key, target: np.ndarray) -> None:
        target[...] = self._read(record, key, target.shape)

    def _read(self, record: Record, key: Key, shape: tuple[int, ...]) -> np.ndarray:
        array = record.arrays.get(key)
        if array is None or array.shape != shape:
            found = "is missing" if array is None else f"has the shape {list(array.shape)}"
            raise JournalError(
                f"In the journal's episode {self._id!r}, {'.'.join(key)} {found}, but the task's "
                f"spaces need the shape {list(shape)}."
            )
        return array
