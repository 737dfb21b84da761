"""The VMAS tasks, and `from_vmas` for a scenario of your own."""

from __future__ import annotations

import contextlib
import copy
import inspect
import pkgutil
import re
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torchrl.data import Bounded, Composite, Stacked, TensorSpec
from torchrl.envs import EnvBase, VmasEnv

from benchmarl.configuration.dataclass_values import describe_value
from benchmarl.configuration.fields import check_value
from benchmarl.environments.common import Factory, Task, TaskClass
from benchmarl.environments.grouped import GroupedTask, select_specs
from benchmarl.environments.vmas.scenario_keys import warn_of_unread_keys
from benchmarl.errors import ConfigError, UnknownFieldError, suggest_nearest
from benchmarl.main_metric import RETURN
from benchmarl.utils import DEVICE_TYPING

# A policy must load without any simulator, so VMAS is imported only where it is used.
if TYPE_CHECKING:
    from vmas.simulator.scenario import BaseScenario

_INTEGER_MINIMUMS = {"max_steps": 1, "n_agents": 1}  # Other integer options may be 0.
_UNEXPECTED_KEYWORD = r"make_world\(\) got an unexpected keyword argument '(\w+)'"


class VmasClass(GroupedTask):
    """A VMAS scenario as a task. It supports continuous and discrete actions, and has no state.

    `config` holds `max_steps` and the keyword arguments of the scenario's `make_world`. For a task
    made by `from_vmas` or `task=vmas/own`, it also holds the scenario's class under "scenario".
    An optional "main_metric" names what policies are judged by.
    """

    @property
    def main_metric(self) -> str:  # type: ignore[override]
        """The config's "main_metric", or else the return."""
        return self.config.get("main_metric") or RETURN

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: DEVICE_TYPING
    ) -> Callable[[], EnvBase]:
        from benchmarl.environments.vmas import internals

        config = copy.deepcopy(self.config)
        scenario_class = config.pop("scenario", None)
        config.pop("main_metric", None)

        def make_env() -> EnvBase:
            with warnings.catch_warnings():
                # VMAS would go on to ignore a misspelled option, or to loop forever.
                warnings.filterwarnings("error", internals.UNKNOWN_OPTION_WARNING)
                warnings.filterwarnings("error", internals.CROWDED_WORLD_WARNING)
                try:
                    return VmasEnv(
                        scenario=self.name.lower() if scenario_class is None else scenario_class(),
                        num_envs=num_envs,
                        continuous_actions=continuous_actions,
                        seed=seed,
                        device=device,
                        categorical_actions=True,
                        clamp_actions=True,
                        **config,
                    )
                except Exception as error:
                    if str(error).startswith(internals.UNKNOWN_OPTION_WARNING):
                        raise self._explain_unknown_option(error) from error
                    if scenario_class is None:
                        raise self._explain_failure(error) from error
                    refused = re.search(_UNEXPECTED_KEYWORD, str(error))
                    if refused and refused[1] in config:
                        raise UnknownFieldError(
                            f"task.{refused[1]} is given, but {error}. Check its spelling."
                        ) from error
                    raise  # The scenario's author needs the traceback.

        return make_env

    def check_config(self) -> None:
        defaults = self._read_defaults()
        if self._lacks_scenario():
            return  # `check_simulator` reports this, so that the packaged config can be loaded.
        if "scenario" in self.config:
            self.config["scenario"] = resolve_scenario(self.config["scenario"])
            warn_of_unread_keys(self.config["scenario"], self.config)
            if self.name == OwnVmasTask.OWN.name:
                self.name = _make_task_name(self.config["scenario"])
            defaults = {"max_steps": 100}
        if defaults and "max_steps" not in self.config:
            raise ConfigError("task.max_steps is missing. Give the length of an episode.")
        for name in defaults.keys() & self.config.keys():
            kind = type(defaults[name])
            rules = {"at_least": _INTEGER_MINIMUMS.get(name, 0)} if kind is int else {}
            if name.endswith(("_mass", "_radius", "_length", "_width")):
                rules = {"above": 0}
            self.config[name] = check_value(f"task.{name}", self.config[name], kind, rules)

    def check_simulator(self) -> None:
        if self._lacks_scenario():
            raise ConfigError(
                "task.scenario has no value. Write task.scenario=my_module.MyScenario."
            )

    @classmethod
    def from_checkpoint(cls, name: str, config: dict[str, Any], factory: Factory | None) -> Self:
        # Naming the scenario again has imported it, as the checkpoint's own name for it may not.
        if "scenario" in config and factory not in (None, config["scenario"]):
            raise ConfigError(
                f"The run's scenario is {describe_value(config['scenario'])}, not "
                f"{describe_value(factory)}. Name that one, or start a new run."
            )
        return super().from_checkpoint(name, config, None if "scenario" in config else factory)

    def check_env(self, env: EnvBase) -> None:
        # Some values, such as zero adversaries, fail only once the scenario is stepped.
        if self._read_defaults() and self._list_changed_options():
            try:
                env.rollout(1)
            except Exception as error:
                raise self._explain_failure(error) from error

    def _lacks_scenario(self) -> bool:
        return self.name == OwnVmasTask.OWN.name and not self.config.get("scenario")

    def _read_defaults(self) -> dict[str, Any]:
        """Return the packaged config, or an empty dict if the scenario is not a built-in one."""
        member = VmasTask.__members__.get(self.name)
        return {} if member is None else member.get_from_yaml().config

    def _list_changed_options(self) -> list[str]:
        """Return the options other than `max_steps` that differ from their defaults."""
        defaults = {**self._read_defaults(), "max_steps": self.config.get("max_steps")}
        return [f"task.{k}={v!r}" for k, v in self.config.items() if defaults.get(k) != v]

    def _explain_unknown_option(self, warning: Exception) -> ConfigError:
        name = next(name for name in self.config if f"{name!r}:" in str(warning))
        hint = suggest_nearest(name, self._read_defaults())
        return ConfigError(f"The task vmas/{self.name.lower()} has no key {name!r}. {hint}")

    def _explain_failure(self, error: Exception) -> ConfigError:
        # A bare `assert` has no message, but its line says what is wrong.
        reason = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        options = ", ".join(self._list_changed_options()) or "its defaults"
        return ConfigError(
            f"VMAS cannot run vmas/{self.name.lower()} with {options} "
            f"({type(error).__name__}: {reason}). Choose other values."
        )

    def supports_continuous_actions(self) -> bool:
        return True

    def supports_discrete_actions(self) -> bool:
        return True

    def has_render(self, env: EnvBase) -> bool:
        return True

    def max_steps(self, env: EnvBase) -> int:
        return self.config["max_steps"]

    def action_spec(self, env: EnvBase) -> Composite:
        specs = env.full_action_spec_unbatched.clone()
        for group in self.group_map(env):
            if (joined := _join_partly_fixed(specs.get((group, "action"), None))) is not None:
                specs[group] = Composite(action=joined, shape=joined.shape[:1], device=specs.device)
        return specs

    def info_spec(self, env: EnvBase) -> Composite | None:
        return select_specs(env, self._list_group_keys(env, "info"))

    def state_spec(self, env: EnvBase) -> Composite | None:
        return None

    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        return None

    @staticmethod
    def env_name() -> str:
        return "vmas"


def _join_partly_fixed(spec: TensorSpec | None) -> Bounded | None:
    """Make one spec for agents whose bounds differ, if some have a component with equal bounds.

    TorchRL stacks such specs lazily, and algorithms would then treat them as unbounded.
    """
    if not isinstance(spec, Stacked) or -1 in spec.shape:
        return None
    parts = spec.unbind(0)
    if not all(isinstance(part, Bounded) for part in parts):
        return None
    low = torch.stack([part.space.low.flatten() for part in parts])
    high = torch.stack([part.space.high.flatten() for part in parts])
    return Bounded(low, high, low.shape, device=low.device) if (low == high).any() else None


def from_vmas(
    scenario_class: type[BaseScenario],
    max_steps: int = 100,
    *,
    main_metric: str | None = None,
    **keywords: Any,
) -> VmasClass:
    """Create a task from a VMAS scenario of your own.

    The task is checkpointed, restored exactly and compiled like a built-in one. Agents are grouped
    by name: "hunter_0" and "hunter_1" form the group "hunter".

    Results name the task after the class in snake case or, if the class is called `Scenario`,
    after its file. If a built-in task has that name, it gets the prefix "own_".

    On the command line, the same task is `task=vmas/own task.scenario=MODULE.CLASS`. To resume a
    run there, repeat `task.scenario=...`, since a checkpoint never imports code by itself. The
    task can also be put in `task_config_registry`, under a name such as "vmas/gather".

    Args:
        scenario_class: A subclass of `vmas.simulator.scenario.BaseScenario`, not an instance. It
            is called without arguments for each batch of environments.
        max_steps: The number of steps after which an episode ends. That counts as a termination,
            unless `ExperimentConfig.bootstrap_time_limit` is set.
        main_metric: What policies are judged by: "summed_return", or the name of an info, such
            as "success". The default is "return", the mean over agents.
        **keywords: Passed to the scenario's `make_world`, and saved in the task's `config`. One
            that the scenario never reads gives a warning.

    Returns:
        A task to pass to `Experiment` or `Benchmark`.

    Raises:
        ConfigError: If `scenario_class` is not such a class, or `max_steps` is less than 1.

    Example:
        >>> from vmas.scenarios.balance import Scenario
        >>> from benchmarl.environments import from_vmas
        >>> class HeavyBalance(Scenario):
        ...     pass
        >>> from_vmas(HeavyBalance, max_steps=200, package_mass=10).name
        'HEAVY_BALANCE'
    """
    task = VmasClass("", {"scenario": scenario_class, "max_steps": max_steps, **keywords})
    if main_metric is not None:
        task.config["main_metric"] = main_metric
    task.check_config()
    task.name = _make_task_name(task.config["scenario"])
    return task


def resolve_scenario(scenario: Any) -> type[BaseScenario]:
    """Return the scenario class that `scenario` is, or that it names by a dotted path.

    Raises:
        ConfigError: If that is not a complete subclass of `BaseScenario`. It is never called.
    """
    from vmas.simulator.scenario import BaseScenario

    try:
        found = check_value("task.scenario", scenario, type, {"subclass_of": BaseScenario})
    except ConfigError as error:
        if isinstance(scenario, str) and (paths := _list_scenarios_near(scenario, BaseScenario)):
            raise ConfigError(f"{error} Did you mean {' or '.join(paths)}?") from error
        raise
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"task.scenario is {found.__name__}, which does not define {missing}.")
    return found


def _list_scenarios_near(path: str, base: type) -> list[str]:
    """Return the dotted paths of the scenarios in the module that a wrong path starts with."""
    words = re.split(r"[.:/]", path)
    for length in range(len(words), 0, -1):
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            module = pkgutil.resolve_name(".".join(words[:length]))
            return [
                describe_value(member)
                for _, member in inspect.getmembers(module, inspect.isclass)
                if issubclass(member, base) and member.__module__ == module.__name__
            ]
    return []


def _make_task_name(scenario_class: type) -> str:
    """Return the name that a user's scenario has in results."""
    name = scenario_class.__name__
    if name == "Scenario":
        name = Path(getattr(inspect.getmodule(scenario_class), "__file__", name)).stem
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", name).upper()
    # Its results must not be mistaken for those of a built-in task.
    return f"OWN_{name}" if name in VmasTask.__members__ else name


class VmasTask(Task):
    """The scenarios that come with VMAS. Their default options are in `conf/task/vmas`."""

    BALANCE = None
    BALL_PASSAGE = None
    BALL_TRAJECTORY = None
    BUZZ_WIRE = None
    DISCOVERY = None
    DISPERSION = None
    DROPOUT = None
    FLOCKING = None
    FOOTBALL = None
    GIVE_WAY = None
    JOINT_PASSAGE = None
    JOINT_PASSAGE_SIZE = None
    MULTI_GIVE_WAY = None
    NAVIGATION = None
    PASSAGE = None
    REVERSE_TRANSPORT = None
    SAMPLING = None
    SIMPLE_ADVERSARY = None
    SIMPLE_CRYPTO = None
    SIMPLE_PUSH = None
    SIMPLE_REFERENCE = None
    SIMPLE_SPEAKER_LISTENER = None
    SIMPLE_SPREAD = None
    SIMPLE_TAG = None
    SIMPLE_WORLD_COMM = None
    TRANSPORT = None
    WHEEL = None
    WIND_FLOCKING = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return VmasClass


class OwnVmasTask(Task):
    """The entry `task=vmas/own`, whose `scenario` option names a scenario of your own."""

    OWN = None

    @staticmethod
    def associated_class() -> type[TaskClass]:
        return VmasClass
