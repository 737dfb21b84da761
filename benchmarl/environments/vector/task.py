"""The base class of tasks whose simulator is unbatched, and runs in a vector environment."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable
from typing import Any, Self

from torchrl.envs import EnvBase

from benchmarl.configuration.fields import check_value
from benchmarl.configuration.limits import check_task_sizes
from benchmarl.environments.grouped import GroupedTask
from benchmarl.environments.vector.adapters import AdapterFactory
from benchmarl.environments.vector.probe import probe_env
from benchmarl.environments.vector.specs import VectorEnvSpec
from benchmarl.environments.vector.torchrl_env import VectorEnvWrapper
from benchmarl.environments.vector.vector_env import AdapterVectorEnv
from benchmarl.errors import BenchmarlError, ConfigError
from benchmarl.utils import DEVICE_TYPING

# An evaluation episode stops here if neither the task nor the environment has a step limit.
DEFAULT_MAX_STEPS = 10_000
# The options that the vector environment handles, with their types. All others go to the simulator.
WRAPPER_OPTIONS: dict[str, Any] = {
    "max_steps": int | None,
    "group_map": dict | None,
    "flatten": bool,
}


class VectorEnvTask(GroupedTask):
    """A task whose groups, spaces and action types are found by probing its simulator.

    A subclass implements `make_adapter_factory` and `env_name`.

    Attributes:
        has_state: Whether to use the environment's global state, if it has one.
        has_unknown_infos: Whether the probe has to finish an episode, to find all infos.
        has_both_action_types: Whether the simulator takes a `continuous_actions` argument.
    """

    has_state = True
    has_unknown_infos = False
    has_both_action_types = False
    _workers = 0

    @property
    def is_unbatched(self) -> bool:
        """Whether the config chooses the unbatched simulator, for a task that has another too."""
        return True

    @abc.abstractmethod
    def make_adapter_factory(self, kwargs: dict[str, Any]) -> AdapterFactory:
        """Return a factory of adapted environments, which cloudpickle can send to a worker.

        Args:
            kwargs: The options for the simulator, in a dict that this method may change.
        """

    def make_adapter(self, continuous_actions: bool) -> AdapterFactory:
        """Return a factory of adapted environments that have this task's config."""
        kwargs = {key: value for key, value in self.config.items() if key not in WRAPPER_OPTIONS}
        if self.has_both_action_types:
            kwargs["continuous_actions"] = continuous_actions
        return self.make_adapter_factory(kwargs)

    def probe(self, continuous_actions: bool = False) -> VectorEnvSpec:
        """Return the spec of the environment. It is probed once for each config.

        Raises:
            ConfigError: If the simulator rejects the config, or does not keep to its API.
        """
        cache: dict[str, VectorEnvSpec] = vars(self).setdefault("_probed_specs", {})
        key = repr((self.config, continuous_actions and self.has_both_action_types))
        if key not in cache:
            check_task_sizes(self)
            try:
                cache[key] = probe_env(
                    self.make_adapter(continuous_actions),
                    max_steps=self.config.get("max_steps"),
                    until_done=self.has_unknown_infos,
                    group_map=self.config.get("group_map"),
                    flatten=self.config.get("flatten", False),
                    with_state=self.has_state,
                )
            except Exception as error:
                if isinstance(error, BenchmarlError) or not self._is_caused_by_config(error):
                    raise
                raise ConfigError(
                    f"{self.env_name()}/{self.name.lower()} cannot run with this task config "
                    f"({type(error).__name__}: {error}). Check its keys and values."
                ) from error
        return cache[key]

    def _is_caused_by_config(self, error: Exception) -> bool:
        # A built-in suite works with its defaults, so only the config can be at fault.
        return True

    def check_simulator(self) -> None:
        super().check_simulator()
        self.probe()

    def check_config(self) -> None:
        for key in WRAPPER_OPTIONS.keys() & self.config.keys():
            rules = {"at_least": 1} if key == "max_steps" else {}
            kind = WRAPPER_OPTIONS[key]
            self.config[key] = check_value(f"task.{key}", self.config[key], kind, rules)

    def with_workers(self, n_workers: int) -> Self:
        task = copy.copy(self)
        task._workers = n_workers
        return task

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        make_adapter, spec = self.make_adapter(continuous_actions), self.probe(continuous_actions)
        n_workers = self._workers
        return lambda: VectorEnvWrapper(
            AdapterVectorEnv(make_adapter, spec, num_envs, seed or 0, n_workers), device
        )

    def supports_continuous_actions(self) -> bool:
        if self.has_both_action_types:
            return True
        return not all(group.actions.choices for group in self.probe().groups)

    def supports_discrete_actions(self) -> bool:
        if self.has_both_action_types:
            return True
        return any(group.actions.choices for group in self.probe().groups)

    def max_steps(self, env: EnvBase) -> int:
        spec = self.probe()
        # The `max_cycles` of a turn-based game counts rounds, and a step here is one move.
        env_limit = None if spec.is_turn_based else self.config.get("max_cycles") or spec.step_limit
        limits = filter(None, (env_limit, self.config.get("max_steps")))
        return min(limits, default=DEFAULT_MAX_STEPS)

    def has_render(self, env: EnvBase) -> bool:
        return self.probe().can_render

    def action_choices(self, env: EnvBase) -> dict[str, list[int]]:
        is_vector_env = isinstance(env.base_env, VectorEnvWrapper)
        return env.env_spec.get_action_choices() if is_vector_env else {}
