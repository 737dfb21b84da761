"""The types of actions, and which algorithms support each."""

from __future__ import annotations

from collections.abc import Iterable

from torchrl.data import Categorical, OneHot, TensorSpec

from benchmarl.algorithms import Algorithm, AlgorithmConfig, algorithm_config_registry
from benchmarl.algorithms.common import algorithm_name
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.environments import TaskClass
from benchmarl.errors import ConfigError
from benchmarl.policies.specs import TaskSpecs

# Messages show these values. A factored action has several discrete parts, or also continuous ones.
DISCRETE, CONTINUOUS = "discrete", "continuous"
FACTORED = "made of many choices, or of choices and numbers"


def get_action_type(spec: TensorSpec, choices: list[int] | None) -> str:
    """Return the type of a group's action, given its spec and its `action_choices`."""
    if choices:
        return FACTORED
    return DISCRETE if isinstance(spec, Categorical | OneHot) else CONTINUOUS


def _supports(config: AlgorithmConfig | type[AlgorithmConfig], kind: str) -> bool:
    """Return whether an algorithm can choose actions of this type."""
    if kind == FACTORED:
        return config.associated_class().takes_factored_actions
    if kind == DISCRETE:
        return config.supports_discrete_actions()
    return config.supports_continuous_actions()


def list_algorithms_for(kinds: set[str]) -> list[str]:
    """Return the names of the algorithms that support these action types, and need only a task."""
    return [
        name
        for name, config in algorithm_config_registry.items()
        if not config.associated_class().needs_offline_data
        and not config.associated_class().needs_cost
        and all(_supports(config, kind) for kind in kinds)
    ]


def find_common_action_types(
    task: TaskClass, algorithm_config: AlgorithmConfig
) -> tuple[bool, bool]:
    """Return whether both support continuous actions, and whether both support discrete ones."""
    sides = (task, algorithm_config)
    return (
        all(side.supports_continuous_actions() for side in sides),
        all(side.supports_discrete_actions() for side in sides),
    )


def choose_action_type(
    task: TaskClass, algorithm_config: AlgorithmConfig, config: ExperimentConfig
) -> bool:
    """Return whether the run uses continuous actions, or raise `ConfigError` if no type fits."""
    continuous, discrete = find_common_action_types(task, algorithm_config)
    if not (continuous or discrete):
        raise ConfigError(
            f"{algorithm_name(algorithm_config)} and {task.name.lower()} have "
            "no action type in common. Choose another algorithm: mappo and ippo take every type."
        )
    return continuous and (algorithm_config.prefers_continuous_actions(config) or not discrete)


def check_action_types(algorithm: Algorithm, specs: TaskSpecs, groups: Iterable[str]) -> None:
    """Raise `ConfigError` if a group has a type of action that its algorithm cannot choose."""
    kinds = {
        group: get_action_type(specs.action_spec[group, "action"], specs.action_choices.get(group))
        for group in groups
    }
    for group, kind in kinds.items():
        config: AlgorithmConfig = algorithm.of_group(group).experiment.algorithm_config
        if not _supports(config, kind):
            alternatives = " or ".join(list_algorithms_for({*kinds.values()}))
            raise ConfigError(
                f"{algorithm_name(config)} cannot choose the actions of "
                f"{group}, which are {kind}. Use {alternatives}."
            )
