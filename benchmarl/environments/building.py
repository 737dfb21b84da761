"""From a task to a batch of environments with their transforms."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from torchrl.envs import (
    Compose,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
    VmasWrapper,
)

from benchmarl.environments.arrays.env import ArrayEnv
from benchmarl.environments.arrays.simulator import ArraySimulator
from benchmarl.environments.common import TaskClass
from benchmarl.environments.games.game import Game
from benchmarl.environments.games.simulator import GameSimulator
from benchmarl.environments.playable import reset_until_playable
from benchmarl.environments.simulator import Simulator
from benchmarl.utils import RandomStream, derive_seed

# `vmas.*` is imported where it is used, since a policy is loaded without any simulator.

EnvFactory = Callable[[], EnvBase]


@dataclasses.dataclass
class EnvBuilder:
    """Builds the environments of one run. Each `role` has its own seed."""

    task: TaskClass
    continuous_actions: bool
    device: str
    seed: int
    parallel: bool
    process_env_fun: Callable[[EnvFactory], EnvFactory] = dataclasses.field(default=lambda f: f)
    bootstrap_time_limit: bool = False
    transforms: Callable[[], list[Transform]] = dataclasses.field(default=list)

    def env_fun(self, n_envs: int, role: str) -> EnvFactory:
        """A factory of `n_envs` environments, or of one if the task is unbatched."""
        parts = self.task, self._bare(n_envs, role), self.transforms, self.bootstrap_time_limit
        return self.process_env_fun(functools.partial(_with_transforms, *parts))

    def _bare(self, n_envs: int, role: str) -> EnvFactory:
        seed = derive_seed(self.seed, role)
        # The run's threads are its share of the cores.
        workers = torch.get_num_threads() if self.parallel and role != "sample" else 0
        task = self.task.in_workers(workers)
        make = task.get_env_fun(n_envs, self.continuous_actions, seed, self.device)
        return functools.partial(_with_playable_resets, make)

    @contextlib.contextmanager
    def sample(self) -> Iterator[EnvBase]:
        """An environment to read the task's specs from. Its running return is no observation."""
        from benchmarl.environments.vmas.randomness import VmasRandomness

        with RandomStream(self.seed, "sample").active(), VmasRandomness().active():
            env = self._bare(1, "sample")()
            env = TransformedEnv(env, Compose(*self.task.get_env_transforms(env)), auto_unwrap=True)
            try:
                yield env
            finally:
                env.close(raise_if_closed=False)

    def build(self, n_envs: int, role: str) -> Simulator:
        from benchmarl.environments.vmas.randomness import VmasRandomness
        from benchmarl.environments.vmas.simulator import VmasSimulator

        make = self.env_fun(n_envs, role)
        randomness = VmasRandomness()
        with RandomStream(self.seed, role).active(), randomness.active():
            env = make()
            if not env.batch_size:
                env.close(raise_if_closed=False)
                env = (ParallelEnv if self.parallel else SerialEnv)(n_envs, make)
                env.set_seed(derive_seed(self.seed, role))  # Gives each copy its own.
        if not isinstance(env, TransformedEnv):
            env = TransformedEnv(env)
        if isinstance(env.base_env, VmasWrapper):
            return VmasSimulator(env, randomness)
        if isinstance(env.base_env, ArrayEnv):
            return ArraySimulator(env)
        return GameSimulator(env) if isinstance(env.base_env, Game) else Simulator(env)


def _with_playable_resets(make: EnvFactory) -> EnvBase:
    env = make()
    base = getattr(env, "base_env", env)
    # Ours see to it themselves. VMAS steps a finished episode, which one-step games rely on.
    if not isinstance(base, VmasWrapper | ArrayEnv | Game):
        reset_until_playable(base)
    return env


def _with_transforms(
    task: TaskClass, make: EnvFactory, further: Callable[[], list[Transform]], bootstrap: bool
) -> EnvBase:
    env = make()
    transforms = [*task.get_env_transforms(env), task.get_reward_sum_transform(env), *further()]
    if bootstrap and isinstance(getattr(env, "base_env", env), VmasWrapper):
        from benchmarl.environments.vmas.simulator import TimeLimitIsNoEnd

        transforms.append(TimeLimitIsNoEnd())
    return TransformedEnv(env, Compose(*transforms), auto_unwrap=True)
