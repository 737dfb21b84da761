"""Building a run's batched, transformed environments from its task."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator

import torch
from tensordict import NestedKey
from torchrl.envs import (
    Compose,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
    VmasWrapper,
)

from benchmarl.environments.checks import add_reward_check
from benchmarl.environments.common import TaskClass
from benchmarl.environments.dtypes import cast_to_specs, find_float_keys, has_integer_observations
from benchmarl.environments.functional.simulator import FunctionalSimulator
from benchmarl.environments.functional.torchrl_env import FunctionalEnvWrapper
from benchmarl.environments.reset_retries import retry_done_resets
from benchmarl.environments.simulator import Simulator
from benchmarl.environments.vector.simulator import VectorSimulator
from benchmarl.environments.vector.torchrl_env import VectorEnvWrapper
from benchmarl.rng import RandomStream, derive_seed
from benchmarl.torchrl_internals import get_wrapped_env, wrap_reset, wrap_step

# `vmas.simulator` is imported where it is used, because a policy must load without any simulator.

EnvFactory = Callable[[], EnvBase]


@dataclasses.dataclass
class EnvBuilder:
    """Builds the environments of one run.

    Each environment has a *role*, such as "training", which is hashed into its seed.

    Attributes:
        task: The run's task.
        continuous_actions: Whether the run uses continuous actions.
        device: The device of the environments.
        seed: The run's seed.
        parallel: Whether to step unbatched environments in worker processes.
        process_env_fun: The algorithm's hook, which may wrap the environment factory.
        bootstrap_time_limit: Whether VMAS's time limit is a truncation and not a termination.
        transforms: Creates the run's own transforms, which follow the task's.
        float_keys: The observations with an integer spec in which `sample` has seen fractions.
    """

    task: TaskClass
    continuous_actions: bool
    device: str
    seed: int
    parallel: bool
    process_env_fun: Callable[[EnvFactory], EnvFactory] = dataclasses.field(default=lambda f: f)
    bootstrap_time_limit: bool = False
    transforms: Callable[[], list[Transform]] = dataclasses.field(default=list)
    float_keys: set[NestedKey] = dataclasses.field(default_factory=set)

    def build(self, n_envs: int, role: str) -> Simulator:
        """Build `n_envs` environments as one batch, inside the `Simulator` that suits them."""
        from benchmarl.environments.vmas.simulator import VmasRng, VmasSimulator

        make_env = self.env_fun(n_envs, role)
        vmas_rng = VmasRng()
        with RandomStream(self.seed, role).active(), vmas_rng.active():
            env = make_env()
            if not env.batch_size:
                env.close(raise_if_closed=False)
                env = (ParallelEnv if self.parallel else SerialEnv)(n_envs, make_env)
                env.set_seed(derive_seed(self.seed, role))  # Each sub-environment gets its own.
            if not isinstance(env, TransformedEnv):
                env = TransformedEnv(env)
            if isinstance(env.base_env, VmasWrapper):
                vmas_rng.extend_to_device(env.base_env)
                return VmasSimulator(env, vmas_rng)
        if isinstance(env.base_env, VectorEnvWrapper):
            return VectorSimulator(env)
        if isinstance(env.base_env, FunctionalEnvWrapper):
            return FunctionalSimulator(env)
        add_reward_check(env.base_env)
        return Simulator(env)

    def env_fun(self, n_envs: int, role: str) -> EnvFactory:
        """Return a factory of transformed environments. An unbatched task ignores `n_envs`."""
        make_env = functools.partial(
            _make_transformed_env,
            self.task,
            self._get_conforming_factory(n_envs, role),
            self.transforms,
            self.bootstrap_time_limit,
        )
        return self.process_env_fun(make_env)

    @contextlib.contextmanager
    def sample(self) -> Iterator[EnvBase]:
        """Open a temporary environment to read the task's specs from.

        It has only the task's own transforms, so that "episode_reward" is not among its
        observations. Call this before `build`, since it also fills `float_keys`.
        """
        from benchmarl.environments.vmas.simulator import VmasRng

        with RandomStream(self.seed, "sample").active(), VmasRng().active():
            env = self._make_sample_env()
            env = TransformedEnv(env, Compose(*self.task.get_env_transforms(env)), auto_unwrap=True)
            try:
                yield env
            finally:
                env.close(raise_if_closed=False)

    def _make_sample_env(self) -> EnvBase:
        env = self._get_conforming_factory(1, "sample")()
        base_env = getattr(env, "base_env", env)
        if _conforms_by_itself(base_env) or not has_integer_observations(base_env):
            return env
        env.close(raise_if_closed=False)
        # The probe has the same seed in every run, so that all runs of a task get the same specs.
        with RandomStream(0, "survey").active():
            probe_env = dataclasses.replace(self, seed=0)._get_task_factory(1, "sample")()
            self.float_keys |= find_float_keys(probe_env)
            probe_env.close(raise_if_closed=False)
        return self._get_conforming_factory(1, "sample")()

    def _get_conforming_factory(self, n_envs: int, role: str) -> EnvFactory:
        make_env = self._get_task_factory(n_envs, role)
        return functools.partial(_make_conforming_env, make_env, set(self.float_keys), self.device)

    def _get_task_factory(self, n_envs: int, role: str) -> EnvFactory:
        seed = derive_seed(self.seed, role)
        # The run's thread count is its share of the cores.
        n_workers = torch.get_num_threads() if self.parallel and role != "sample" else 0
        task = self.task.with_workers(n_workers)
        return task.get_env_fun(n_envs, self.continuous_actions, seed, self.device)


def _conforms_by_itself(base_env: EnvBase) -> bool:
    return isinstance(base_env, VectorEnvWrapper | FunctionalEnvWrapper)


def _make_conforming_env(
    make_env: EnvFactory, float_keys: Collection[NestedKey], device: str
) -> EnvBase:
    """Make an environment that keeps to its specs' dtypes, and is never done after a reset."""
    env = make_env()
    base_env = getattr(env, "base_env", env)
    if _conforms_by_itself(base_env):
        return env
    is_vmas = isinstance(base_env, VmasWrapper)
    # The task may not have passed its device on.
    if torch.device(device).type != "cpu" and (env.device is None or env.device.type == "cpu"):
        env = env.to(device)
        _move_results(base_env, device)
    elif is_vmas and base_env.device is None:
        env = env.to(get_wrapped_env(base_env).device)
    cast_to_specs(base_env, float_keys)
    if env is not base_env:
        env.empty_cache()  # It may have cached the specs from before the cast.
    if not is_vmas:  # VMAS can step an episode that is done, and one-step scenarios rely on that.
        retry_done_resets(base_env)
    return env


def _move_results(env: EnvBase, device: str) -> None:
    """Put the results of steps and resets on `device`, before TorchRL and transforms read them."""

    def add_move(method: Callable) -> Callable:
        return lambda *args, **kwargs: method(*args, **kwargs).to(device)

    wrap_step(env, add_move)
    wrap_reset(env, add_move)


def _make_transformed_env(
    task: TaskClass,
    make_env: EnvFactory,
    make_run_transforms: Callable[[], list[Transform]],
    bootstrap_time_limit: bool,
) -> EnvBase:
    env = make_env()
    transforms = [
        *task.get_env_transforms(env),
        task.get_reward_sum_transform(env),
        *make_run_transforms(),
    ]
    if bootstrap_time_limit and isinstance(getattr(env, "base_env", env), VmasWrapper):
        from benchmarl.environments.vmas.simulator import TimeLimitAsTruncation

        transforms.append(TimeLimitAsTruncation())
    return TransformedEnv(env, Compose(*transforms), auto_unwrap=True)
