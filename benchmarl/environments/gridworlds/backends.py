"""The base class of the tasks that run either on our PyTorch version or on the original package."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torchrl.envs import EnvBase

from benchmarl.configuration.fields import check_value
from benchmarl.configuration.limits import check_task_sizes
from benchmarl.environments.common import Factory
from benchmarl.environments.functional import FunctionalEnv
from benchmarl.environments.functional.task import FunctionalTask
from benchmarl.environments.vector.adapters import AdapterFactory, adapt_gymnasium
from benchmarl.environments.vector.task import VectorEnvTask
from benchmarl.errors import UnknownFieldError, suggest_nearest
from benchmarl.storage.run_identity import add_former_task_fields
from benchmarl.utils import DEVICE_TYPING

TORCH, ORIGINAL = "torch", "original"


class TwoBackendTask(VectorEnvTask, FunctionalTask):
    """A task whose `backend` option chooses between a functional and a Gymnasium environment.

    Attributes:
        rules_class: The functional environment, which is also a config of the task's options.
        make_original: Creates the package's environment from the same options.
        optional_keys: The options that the task's YAML file leaves out.
    """

    rules_class: ClassVar[Any]
    make_original: ClassVar[Callable[..., Any]]
    optional_keys: ClassVar[tuple[str, ...]]

    @property
    def is_unbatched(self) -> bool:
        return self.config.get("backend") == ORIGINAL

    @property
    def _backend(self) -> Any:
        """The base class whose methods apply."""
        return VectorEnvTask if self.is_unbatched else FunctionalTask

    @classmethod
    def from_checkpoint(cls, name: str, config: dict[str, Any], factory: Factory | None) -> Self:
        for base in cls.__mro__:
            config = add_former_task_fields(base.__name__, config)
        return super().from_checkpoint(name, config, factory)

    def check_config(self) -> None:
        backend, rules = self.config.get("backend", TORCH), {"choices": (TORCH, ORIGINAL)}
        self.config["backend"] = check_value("task.backend", backend, str, rules)
        super().check_config()
        if not self.is_unbatched:
            check_task_sizes(self)
            checked = vars(self.make_rules())
            self.config.update({key: checked[key] for key in self.config if key != "backend"})
            for key in self.optional_keys:  # At its default, it must not make this another task.
                if checked[key] == getattr(self.rules_class, key):
                    self.config.pop(key, None)

    def check_simulator(self) -> None:
        if self.is_unbatched:
            super().check_simulator()
        else:
            self.make_rules()

    def make_rules(self) -> FunctionalEnv:
        options = {key: value for key, value in self.config.items() if key != "backend"}
        known = self.rules_class.__dataclass_fields__
        for key in options.keys() - known.keys():
            raise UnknownFieldError(
                f"The task {self.env_name()}/{self.name.lower()} has no key {key!r}. "
                f"{suggest_nearest(key, known)} To pass it to the original package, set "
                "task.backend=original."
            )
        return self.rules_class.from_mapping(options, "task")

    def make_adapter_factory(self, kwargs: dict[str, Any]) -> AdapterFactory:
        kwargs.pop("backend", None)
        make_env = functools.partial(type(self).make_original, **kwargs)
        return functools.partial(adapt_gymnasium, make_env)

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        return self._backend.get_env_fun(self, num_envs, continuous_actions, seed, device)

    def supports_continuous_actions(self) -> bool:
        return False

    def supports_discrete_actions(self) -> bool:
        return True

    def max_steps(self, env: EnvBase) -> int:
        return self._backend.max_steps(self, env)

    def has_render(self, env: EnvBase) -> bool:
        return self._backend.has_render(self, env)
