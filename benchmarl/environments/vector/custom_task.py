"""The base class of the tasks that `from_pettingzoo` and `from_gymnasium` create."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from benchmarl.environments.factory_task import FactoryTask
from benchmarl.environments.vector.adapters import AdapterFactory
from benchmarl.environments.vector.probe import check_factory_makes_new_envs
from benchmarl.environments.vector.task import VectorEnvTask


class CustomEnvTask(FactoryTask, VectorEnvTask):
    """A task whose unbatched environments come from a user's factory."""

    has_unknown_infos = True

    @staticmethod
    @abc.abstractmethod
    def adapt_factory(make_env: Callable[..., Any], kwargs: dict[str, Any]) -> AdapterFactory:
        """Return a factory that adapts the environments made by `make_env(**kwargs)`."""

    def check_simulator(self) -> None:
        """Probe the environment, and give the task its final name."""
        self.require_factory()
        super().check_simulator()
        check_factory_makes_new_envs(self.make_adapter(False))
        self.adopt_name(self.probe().name)

    def make_adapter_factory(self, kwargs: dict[str, Any]) -> AdapterFactory:
        return self.adapt_factory(self.take_factory(kwargs), kwargs)

    def _is_caused_by_config(self, error: Exception) -> bool:
        return self.is_wrong_argument(error)
