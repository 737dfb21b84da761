"""A vector environment that plays back the episodes of clients, from memory.

A run needs a TorchRL environment for its specs and its transforms, such as those that add last
actions and hidden states. This one stands in for the real environment, and never contacts it.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmarl.environments.external import NO_SIMULATOR
from benchmarl.environments.vector.buffers import Buffers, Fields
from benchmarl.environments.vector.specs import VectorEnvSpec
from benchmarl.errors import ConfigError

# Beside an observation, a group has the action that was taken on it, that action's log-probability
# under the policy that chose it, and the return so far, which includes steps that were left out.
PLAYED_ACTION, PLAYED_LOG_PROB, PLAYED_RETURN = "played_action", "played_log_prob", "played_return"


def make_rows(spec: VectorEnvSpec, count: int, carried: Fields) -> Buffers:
    """Return `count` rows of outputs, in which no agent acts and every action is allowed."""
    fields = spec.list_output_fields() | carried
    for group, action in zip(spec.groups, spec.list_action_fields().values(), strict=True):
        fields[group.name, PLAYED_ACTION] = action
        fields[group.name, PLAYED_LOG_PROB] = (len(group.agents),), np.float32
        fields[group.name, PLAYED_RETURN] = (len(group.agents), 1), np.float32
    rows = Buffers(fields, count)
    for group in spec.groups:
        if group.mask_in:
            rows.arrays[group.name, "action_mask"][:] = True
    return rows


class Playback:
    """A `VectorEnv` in which each sub-environment shows its queue of episodes, whatever it is told.

    An episode is an array of `make_rows`: the outputs of its reset, and then of each step.

    Args:
        spec: The task's groups and spaces.
        n_envs: The number of sub-environments.
        carried: Further outputs, for the policy's state at the start of a piece of an episode.
    """

    lost_attributes: Sequence[str] = ()

    def __init__(self, spec: VectorEnvSpec, n_envs: int, carried: Fields):
        self.spec, self.carried = spec, carried
        self.outputs = make_rows(spec, n_envs, carried)
        self.actions = Buffers(spec.list_action_fields(), n_envs)
        # Rows are handled as bytes, which NumPy copies far faster than their fields.
        self._bytes = self.outputs.rows.view(np.uint8).reshape(n_envs, -1)
        # A queue begins with the rest of the running episode, from the row that is shown.
        self._queues = [collections.deque[np.ndarray]() for _ in range(n_envs)]

    def count_steps_left(self) -> list[int]:
        """Return the number of steps that each sub-environment has yet to show."""
        return [sum(len(episode) - 1 for episode in queue) for queue in self._queues]

    def add_episode(self, index: int, rows: np.ndarray) -> None:
        """Append an episode of at least one step to the queue of a sub-environment."""
        self._queues[index].append(rows.view(np.uint8).reshape(len(rows), -1))

    def reset(self, indices: Iterable[int]) -> None:
        for index in indices:
            if self._queues[index]:
                self._bytes[index] = self._queues[index][0][0]

    def step(self) -> None:
        for index, queue in enumerate(self._queues):
            if not queue:
                raise ConfigError(NO_SIMULATOR)
            queue[0] = queue[0][1:]
            self._bytes[index] = queue[0][0]
            if len(queue[0]) == 1:
                queue.popleft()

    def seed(self, seed: int) -> None:
        pass

    def render(self) -> Any:
        raise ConfigError(NO_SIMULATOR)

    def close(self) -> None:
        pass

    def snapshot(self) -> dict[str, Any]:
        return {"outputs": self._bytes, "queues": [list(queue) for queue in self._queues]}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        self._bytes[:] = snapshot["outputs"]
        self._queues = [collections.deque(queue) for queue in snapshot["queues"]]
        return True
