"""Copies of one bsuite environment as a `VectorEnv`, with the log of their episodes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarl.environments.bsuite import internals
from benchmarl.environments.bsuite.log import EpisodeLog
from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vector.buffers import Buffers
from benchmarl.environments.vector.observations import ObservationLeaf
from benchmarl.environments.vector.specs import GroupSpec, VectorEnvSpec
from benchmarl.rng import mix_seeds

GROUP, AGENT = "agent", "agent_0"
_OBSERVATION = (GROUP, "observation")


@dataclasses.dataclass
class _Episode:
    """An episode, which its seed and actions determine."""

    seed: int
    actions: list[int] = dataclasses.field(default_factory=list)
    total_reward: float = 0.0


class BsuiteVectorEnv:
    """Steps bsuite's `dm_env` environments, whose observations it flattens.

    The episodes that start together enter the log once all have ended, in the order of their
    environments. In the order of their ends, short episodes would come first.

    Args:
        make_env: Creates one environment.
        n_envs: The number of copies.
        seed: The seed from which those of the episodes are derived.

    Attributes:
        log: The log of these copies' episodes. Evaluation has other copies, and so another log.
    """

    lost_attributes: Sequence[str] = ()

    def __init__(self, make_env: Callable[[], Any], n_envs: int, seed: int):
        self._envs = [make_env()]
        while len(self._envs) < n_envs:
            self._envs.append(make_env())
            internals.share_images(self._envs[-1], self._envs[0])
        self.spec = _read_spec(self._envs[0])
        fields = self.spec.list_output_fields()
        del fields[GROUP, "mask"]  # The agent acts in every step.
        self.outputs = Buffers(fields, n_envs)
        self.actions = Buffers(self.spec.list_action_fields(), n_envs)
        self.log = EpisodeLog()
        self._running: dict[int, _Episode] = {}
        # For each episode that waits for the others: its environment, length, return and info.
        self._ended: list[tuple[int, int, float, dict[str, float]]] = []
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._n_resets = seed, [0] * len(self._envs)

    def reset(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._n_resets[index] += 1
            self._start(index, mix_seeds(self._seed, index, self._n_resets[index]))

    def step(self) -> None:
        actions = self.actions.arrays[GROUP, "action"][:, 0].tolist()
        for index in list(self._running):
            self._step(index, actions[index])
        if not self._running:
            for ended in sorted(self._ended, key=lambda ended: ended[0]):
                self.log.add(*ended[1:])
            self._ended.clear()

    def render(self) -> Any:
        raise NotImplementedError("bsuite's environments cannot be rendered.")

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def snapshot(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "resets": list(self._n_resets),
            "episodes": {i: (each.seed, list(each.actions)) for i, each in self._running.items()},
            "ended": list(self._ended),
            "log": self.log.state_dict(),
        }

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Load the log, and replay the running episodes."""
        self._seed, self._n_resets = snapshot["seed"], list(snapshot["resets"])
        self._running, self._ended = {}, list(snapshot["ended"])
        self.log.load_state_dict(snapshot["log"])
        for index, (seed, actions) in snapshot["episodes"].items():
            self._start(index, seed)
            for action in actions:
                self._step(index, action)
        return True

    def _start(self, index: int, seed: int) -> None:
        env, arrays = self._envs[index], self.outputs.arrays
        internals.forget_episodes(env, seed)
        self._running[index] = _Episode(seed)
        self.outputs.rows[index] = 0
        arrays[_OBSERVATION][index] = env.reset().observation.ravel()

    def _step(self, index: int, action: int) -> None:
        env, episode, arrays = self._envs[index], self._running[index], self.outputs.arrays
        step = env.step(action)
        episode.actions.append(action)
        episode.total_reward += float(step.reward)
        arrays[_OBSERVATION][index] = step.observation.ravel()
        arrays[GROUP, "reward"][index] = step.reward
        if not step.last():
            return
        # In dm_env, a last step's discount is 0 at a termination, and not at a truncation.
        ending = "truncated" if step.discount else "terminated"
        for key in (("done",), (ending,), (GROUP, "done"), (GROUP, ending)):
            arrays[key][index] = True
        info = {name: float(value) for name, value in env.bsuite_info().items()}
        self._ended.append((index, len(episode.actions), episode.total_reward, info))
        del self._running[index]


def _read_spec(env: Any) -> VectorEnvSpec:
    observations = spaces.Box(-np.inf, np.inf, (math.prod(env.observation_spec().shape),))
    leaf = ObservationLeaf.from_space((), ("observation",), observations, flatten=True)
    actions = ActionCodec(spaces.Discrete(env.action_spec().num_values), AGENT)
    return VectorEnvSpec("bsuite", [GroupSpec(GROUP, [AGENT], [leaf], actions, mask_in=None)])
