"""One sub-environment of a vector environment, which writes its results into the buffers."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from benchmarl.environments.unreported import NOT_REPORTED
from benchmarl.environments.vector.adapters import Adapter, Agent, StepResult
from benchmarl.environments.vector.attribute_encoding import overlay
from benchmarl.environments.vector.attributes import EnvAttributes
from benchmarl.environments.vector.buffers import Key
from benchmarl.environments.vector.specs import DONE_KEYS, GroupSpec, VectorEnvSpec, is_number
from benchmarl.errors import SimulatorError
from benchmarl.rng import CpuRngs, mix_seeds

MAX_RESET_ATTEMPTS = 100


def start_episode(adapter: Adapter, seed: int) -> StepResult:
    """Seed the global generators and reset, with further seeds until some agent is alive.

    Raises:
        SimulatorError: If the episode is done after each of `MAX_RESET_ATTEMPTS` resets.
    """
    rngs = CpuRngs(only_numpy=not adapter.may_use_slow_rngs)
    for attempt in range(MAX_RESET_ATTEMPTS):
        attempt_seed = mix_seeds(seed, attempt) if attempt else seed
        rngs.set_state(rngs.make_state(attempt_seed))
        if (step := adapter.reset(attempt_seed)).alive:
            return step
    raise make_always_done_error(adapter.name)


def make_always_done_error(env_name: str) -> SimulatorError:
    """Return the error for an environment whose resets never leave an episode to play."""
    return SimulatorError(
        f"The episode of {env_name} was already over after each of {MAX_RESET_ATTEMPTS} resets: "
        "no agent was left to act. Check the environment's reset method and its options."
    )


class SubEnv:
    """An environment with its own state of the global generators, and its own row of outputs.

    Its methods leave that state in the global generators. The caller wraps them in `swap_rng`,
    once for all of its sub-environments.

    Args:
        adapter: The environment, which has just been created.
        spec: The spec of the vector environment.
        outputs: This sub-environment's row of the output buffers.
    """

    last_step: StepResult

    def __init__(self, adapter: Adapter, spec: VectorEnvSpec, outputs: dict[Key, np.ndarray]):
        self.adapter, self._spec, self._outputs = adapter, spec, outputs
        self._writers = [_GroupWriter(group, outputs) for group in spec.groups]
        self._n_steps = 0
        self._rngs = CpuRngs(only_numpy=not adapter.may_use_slow_rngs)
        self.attributes = EnvAttributes(adapter.envs)
        # A replay of the episode has to start from the attributes as they were before its reset.
        self._before_reset = self.attributes.read(is_quick=True)
        self._before_reset_has_only_changes = False

    def reset(self, seed: int) -> None:
        """Start an episode, and write its first observations."""
        self._before_reset = self.attributes.read(is_quick=True)
        self._before_reset_has_only_changes = False
        step = start_episode(self.adapter, seed)
        self._n_steps = 0
        for writer in self._writers:
            writer.start_episode()
        self._write(step, is_at_limit=False)

    def step(self, actions: dict[Agent, object]) -> None:
        """Apply the actions, and write the results. The task's `max_steps` truncates here."""
        self._rngs.set_state(self._rng_state)
        in_order = {agent: actions[agent] for agent in self.last_step.acting if agent in actions}
        step = self.adapter.step(in_order)
        self._n_steps += 1
        is_at_limit = self._n_steps == self._spec.truncate_after
        if is_at_limit:
            step = self.adapter.add_final_observations(step)
        self._write(step, is_at_limit=is_at_limit)

    def read_attributes(self) -> dict[str, Any]:
        """Describe the attributes that had changed before the last reset, and that have now."""
        now, before = self.attributes.read(), self._before_reset
        if not self._before_reset_has_only_changes:
            before = self.attributes.keep_changes(before)
        return {"before_reset": before, "now": self.attributes.keep_changes(now)}

    def write_attributes(self, saved: dict[str, Any]) -> list[str]:
        """Restore attributes, and return the names of those that could not be restored.

        Args:
            saved: A result of `read_attributes`, in which "before_reset" is optional. If
                "may_reset" is true, the environment may be reset to create missing objects.
        """
        if "before_reset" in saved:
            self._before_reset, self._before_reset_has_only_changes = saved["before_reset"], True
        lost = self.attributes.write(saved["now"])
        if lost and saved.get("may_reset"):
            # An object that only a reset creates is not there to be filled yet. So reset once, and
            # then undo the reset's other effects.
            wanted = list(map(overlay, self.attributes.read(), saved["now"]))
            start_episode(self.adapter, 0)
            lost = self.attributes.write(wanted)
        return lost

    def _write(self, step: StepResult, *, is_at_limit: bool) -> None:
        self.last_step, outputs, state = step, self._outputs, self._spec.state
        is_done = is_at_limit or not step.alive
        group_was_truncated = [writer.write(step, is_at_limit, is_done) for writer in self._writers]
        is_truncated = is_done and any(group_was_truncated)
        is_terminated = is_done and not is_truncated
        outputs["done",][0] = is_done
        outputs["truncated",][0] = is_truncated
        outputs["terminated",][0] = is_terminated
        if state is not None:
            outputs["state",][:] = (
                0 if is_terminated else state.read(self.adapter.get_state(), "the state")
            )
        self._rng_state = self._rngs.get_state()
        if is_done and self._spec.warns_of_late_infos:
            self._warn_of_late_infos(step)

    def _warn_of_late_infos(self, step: StepResult) -> None:
        for group in self._spec.groups:
            for name in sorted(group.list_numeric_infos(step).difference(group.infos)):
                warnings.warn(
                    f"The info {name!r} of {self._spec.name} did not appear during the random "
                    "steps at set-up, so it is not logged. Return it in the info of reset too, "
                    "as NaN if it has no value yet.",
                    stacklevel=1,
                )


class _GroupWriter:
    """Writes one group's part of a `StepResult` into arrays of shape `[n_agents, ...]`.

    - An agent that does not act next observes zeros, and its "mask" is false.
    - A truncated agent gets its last observation, for its value to bootstrap from.
    - A finished agent stays "done" until it joins again.
    - An agent that loses a life is "done" and "terminated" for that step alone.
    """

    def __init__(self, group: GroupSpec, outputs: dict[Key, np.ndarray]):
        self._group = group
        arrays = {key[1:]: array for key, array in outputs.items() if key[0] == group.name}
        self._observations = [(leaf, arrays[leaf.key]) for leaf in group.leaves]
        self._infos = [(name, arrays["info", name]) for name in group.infos]
        self._done, self._terminated, self._truncated = (arrays[name,] for name in DONE_KEYS)
        self._reward, self._mask = arrays["reward",], arrays["mask",]
        self._action_mask = arrays.get(("action_mask",))
        self._was_alive = [False] * len(group.agents)
        self._lost_lives: list[int] = []

    def start_episode(self) -> None:
        self._was_alive = [False] * len(self._was_alive)
        self._done[:] = self._terminated[:] = self._truncated[:] = False

    def write(self, step: StepResult, is_at_limit: bool, is_episode_done: bool) -> bool:
        """Write the step, and return whether one of the group's agents was truncated in it."""
        alive, acting, any_truncated = set(step.alive), set(step.acting), False
        for i in self._lost_lives:
            self._done[i] = self._terminated[i] = False
        for i, agent in enumerate(self._group.agents):
            is_alive = agent in alive and not is_at_limit
            is_truncated = False
            if is_alive != self._was_alive[i]:
                if not is_alive and not step.terminations.get(agent):
                    is_truncated = bool(step.truncations.get(agent)) or agent in alive
                self._was_alive[i], any_truncated = is_alive, any_truncated or is_truncated
                self._done[i], self._truncated[i] = not is_alive, is_truncated
                self._terminated[i] = not (is_alive or is_truncated)
            self._reward[i] = step.rewards.get(agent, 0)
            acts = is_alive and agent in acting
            observes = acts or (is_truncated and agent in step.observations)
            if self._action_mask is not None:
                legal = self._group.read_action_mask(agent, step) if acts else True
                if acts and not np.any(legal):  # Some games mark a waiting player this way.
                    acts = observes = False
                self._action_mask[i] = (
                    legal if acts else self._make_idle_mask(agent, step, observes)
                )
            self._mask[i] = acts or (is_truncated and is_episode_done)
            self._write_observation(i, agent, step if observes else None)
            for name, array in self._infos:
                value = (step.infos.get(agent) or {}).get(name)
                array[i] = value if is_number(value) else NOT_REPORTED
        if step.lost_lives or self._lost_lives:
            agents = enumerate(self._group.agents)
            self._lost_lives = [i for i, agent in agents if agent in step.lost_lives]
            self._done[self._lost_lives] = self._terminated[self._lost_lives] = True
        return any_truncated

    def _make_idle_mask(self, agent: Agent, step: StepResult, observes: bool) -> np.ndarray | bool:
        """Return the action mask of an agent that does not act: its last one, or else all true.

        The policy still runs for that agent, and would give NaN if no action were legal.
        """
        source = step.observations if self._group.mask_in == "observation" else step.infos
        if observes and "action_mask" in (source.get(agent) or ()):
            legal = self._group.read_action_mask(agent, step)
            return legal if legal.any() else True
        return True

    def _write_observation(self, i: int, agent: Agent, step: StepResult | None) -> None:
        if step is not None and agent not in step.observations:
            raise SimulatorError(
                f"{agent} is in the environment's agents, but has no observation. Return one for "
                "each agent that acts next."
            )
        for leaf, array in self._observations:
            array[i] = 0 if step is None else leaf.read(step.observations[agent], agent)
