"""The base class of the tasks whose environments come from a user's class or function."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any, Self

from benchmarl.configuration.registry import list_choices
from benchmarl.environments.common import Factory
from benchmarl.environments.grouped import GroupedTask
from benchmarl.errors import CheckpointError, ConfigError
from benchmarl.main_metric import RETURN

# The task's name, as in `task=pettingzoo/own`, until the environment's own name is known.
PLACEHOLDER_NAME = "OWN"


class FactoryTask(GroupedTask):
    """A task whose environments come from a user's factory.

    `config["factory"]` holds the factory's name as text. Loading a checkpoint never imports or
    calls what that text names: the user has to pass the factory again.
    """

    _factory: Factory | None = None  # What the user passed. A checkpoint never sets this.

    @property
    def main_metric(self) -> str:  # type: ignore[override]
        """The config's "main_metric", or else the return."""
        return self.config.get("main_metric") or RETURN

    @classmethod
    def from_factory(cls, factory: Factory, main_metric: str | None = None, **config: Any) -> Self:
        """Create the task, and probe its environment so that mistakes show at once."""
        if inspect.ismodule(factory):
            raise ConfigError(
                f"{factory.__name__} is a module. Give the function in it, such as parallel_env."
            )
        if not (callable(factory) or isinstance(factory, str)):
            raise ConfigError(
                f"This {type(factory).__name__} is one environment, but a run needs several. "
                "Give the function or class that creates it."
            )
        task = cls(PLACEHOLDER_NAME, {"factory": _get_factory_name(factory), **config})
        if main_metric is not None:
            task.config["main_metric"] = main_metric
        task._factory = factory
        task.check_config()
        task.check_simulator()
        return task

    @classmethod
    def from_checkpoint(cls, name: str, config: dict[str, Any], factory: Factory | None) -> Self:
        if not factory:
            raise CheckpointError(
                f"The run's environment came from {config.get('factory')!r}, and loading a "
                "checkpoint never runs code by itself. If you trust that code, name it again: "
                "task.factory=... on the command line, or factory=... in reload_from_file."
            )
        task = cls(name, config)
        task._factory = factory
        return task

    def get_defining_objects(self) -> dict[str, Any]:
        return {"factory": self._factory} if callable(self._factory) else {}

    def require_factory(self) -> None:
        """Raise `ConfigError` if the config names no factory."""
        if not self.config.get("factory"):
            raise ConfigError("task.factory has no value. Write task.factory=my_module.make_env.")

    def adopt_name(self, env_name: str) -> None:
        """Give the task its final name: the one in its config, or else the environment's."""
        if self.name == PLACEHOLDER_NAME or self.config.get("name"):
            words = str(self.config.get("name") or env_name)
            name = re.sub(r"\W+", "_", words).strip("_").upper() or PLACEHOLDER_NAME
            # Its results must not be mistaken for those of a built-in task.
            is_taken = f"{self.env_name()}/{name.lower()}" in list_choices("task")
            self.name = f"OWN_{name}" if is_taken else name

    def take_factory(self, kwargs: dict[str, Any]) -> Callable[..., Any]:
        """Return the factory, and leave only its keywords in `kwargs`, a copy of the config."""
        factory_name = kwargs.pop("factory")
        kwargs.pop("name", None)
        kwargs.pop("main_metric", None)
        factory = factory_name if self._factory is None else self._factory
        return factory if callable(factory) else self.resolve(str(factory))

    def resolve(self, path: str) -> Callable[..., Any]:
        """Import and return the factory at a dotted path that the user has given."""
        if not callable(factory := self._import(path)):
            raise ConfigError(
                f"task.factory is {path!r}, which cannot be called. Name the function or class "
                "in it, as in mpe2.simple_spread_v4.parallel_env."
            )
        return factory

    @staticmethod
    def _import(path: str) -> Any:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"task.factory is {path!r}, which cannot be imported ({error}). "
                "Give a function or class by its dotted path, such as my_module.make_env."
            ) from error

    @staticmethod
    def is_wrong_argument(error: Exception) -> bool:
        """Return whether the config's keywords do not fit the factory.

        Any other error is a bug in the user's environment, whose author needs the traceback.
        """
        wrong_arguments = r"unexpected keyword argument|missing \d+ required"
        return isinstance(error, TypeError) and bool(re.search(wrong_arguments, str(error)))


def _get_factory_name(factory: Any) -> str:
    if isinstance(factory, functools.partial):
        return _get_factory_name(factory.func)
    if isinstance(factory, str):
        return factory
    return getattr(factory, "__qualname__", type(factory).__qualname__)
