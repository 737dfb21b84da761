"""Tasks that play a `FunctionalEnv`, and `from_functional` for one of your own."""

from __future__ import annotations

import abc
import copy
import re
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from torchrl.envs import EnvBase

from benchmarl.environments.common import Factory, Task, TaskClass
from benchmarl.environments.factory_task import FactoryTask
from benchmarl.environments.functional.interface import FunctionalEnv
from benchmarl.environments.functional.torchrl_env import FunctionalEnvWrapper
from benchmarl.environments.functional.validation import check_functional_env
from benchmarl.environments.grouped import GroupedTask
from benchmarl.errors import ConfigError
from benchmarl.rng import RandomStream
from benchmarl.utils import DEVICE_TYPING


class FunctionalTask(GroupedTask):
    """A task that plays a `FunctionalEnv`. A subclass implements `make_rules` and `env_name`."""

    @abc.abstractmethod
    def make_rules(self) -> FunctionalEnv:
        """Return a new environment with the options in `config`."""

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        rules = self.make_rules()
        return lambda: FunctionalEnvWrapper(copy.deepcopy(rules), num_envs, seed, device)

    def supports_continuous_actions(self) -> bool:
        return self._has_action_space(spaces.Box)

    def supports_discrete_actions(self) -> bool:
        return self._has_action_space(spaces.Discrete)

    def _has_action_space(self, kind: type) -> bool:
        groups = self.make_rules().get_groups().values()
        return any(isinstance(group.action_space, kind) for group in groups)

    def max_steps(self, env: EnvBase) -> int:
        return env.rules.max_steps

    def has_render(self, env: EnvBase) -> bool:
        return type(env.rules).render is not FunctionalEnv.render


class OwnFunctional(FactoryTask, FunctionalTask):
    """Any `FunctionalEnv` as a task. `from_functional` creates it."""

    def make_rules(self) -> FunctionalEnv:
        keywords = copy.deepcopy(self.config)
        factory = self.take_factory(keywords)
        try:
            # A maze that the constructor draws is then the same in every environment and run.
            with RandomStream(0, "rules").active():
                rules = factory(**keywords)
        except TypeError as error:
            if not self.is_wrong_argument(error):
                raise
            raise ConfigError(
                f"{self.config['factory']} cannot be created with this task config ({error})."
            ) from error
        if not isinstance(rules, FunctionalEnv):
            raise ConfigError(
                f"{self.config['factory']} gives a {type(rules).__name__}, not a FunctionalEnv."
            )
        return rules

    def check_simulator(self) -> None:
        """Try the environment, and give the task its final name."""
        self.require_factory()
        rules = self.make_rules()
        check_functional_env(rules)
        self.adopt_name(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(rules).__name__))

    @staticmethod
    def env_name() -> str:
        return "functional"


def from_functional(
    env_class: Factory, *, name: str | None = None, main_metric: str | None = None, **keywords: Any
) -> TaskClass:
    """Create a task from a `FunctionalEnv` of your own.

    This function resets and steps the environment once, to report mistakes before training starts.
    On the command line, the same task is `task=functional/own task.factory=MODULE.CLASS`.

    A checkpoint never calls your code by itself: pass the class again, as in
    `Experiment.reload_from_file(folder, factory=env_class)`.

    Args:
        env_class: A subclass of `FunctionalEnv`, a function that returns an instance of one, or
            the dotted path of either.
        name: The task's name in results. By default it is the class's name in snake case.
        main_metric: What policies are judged by: "summed_return", or the name of an info, such
            as "success". The default is "return", the mean over agents.
        **keywords: Passed to `env_class`, and saved in the task's `config`.

    Returns:
        A task to pass to `Experiment` or `Benchmark`.

    Raises:
        ConfigError: If the environment does not keep to the interface. The message names the
            mistake.
    """
    return OwnFunctional.from_factory(env_class, main_metric, name=name, **keywords)


class OwnFunctionalTask(Task):
    """The entry `task=functional/own`, whose `factory` option names a `FunctionalEnv`."""

    OWN = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return OwnFunctional
