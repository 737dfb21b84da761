"""Whether an algorithm can choose a group's actions."""

from __future__ import annotations

from typing import Any

from torchrl.data import Categorical, OneHot, TensorSpec

from benchmarl.algorithms import AlgorithmConfig, algorithm_config_registry
from benchmarl.errors import ConfigError

DISCRETE, CONTINUOUS = "discrete", "continuous"
FACTORED = "made of many choices, or of choices and numbers"


def action_type(spec: TensorSpec, choices: list[int] | None) -> str:
    return (
        FACTORED if choices else DISCRETE if isinstance(spec, Categorical | OneHot) else CONTINUOUS
    )


def takes(config: Any, kind: str) -> bool:
    """`config` is an `AlgorithmConfig` or its class."""
    if kind == FACTORED:
        return config.associated_class().takes_factored_actions
    is_discrete = kind == DISCRETE
    return (
        config.supports_discrete_actions() if is_discrete else config.supports_continuous_actions()
    )


def algorithms_for(kinds: set[str]) -> list[str]:
    known = algorithm_config_registry.items()
    return [name for name, config in known if all(takes(config, kind) for kind in kinds)]


def check_action_types(run: Any) -> None:
    kinds = {
        group: action_type(run.action_spec[group, "action"], run.action_choices.get(group))
        for group in run.group_map
    }
    for group, kind in kinds.items():
        config: AlgorithmConfig = run.algorithm.of_group(group).experiment.algorithm_config
        if not takes(config, kind):
            raise ConfigError(
                f"{config.associated_class().__name__.lower()} cannot choose the actions of "
                f"{group}, which are {kind}. Use {' or '.join(algorithms_for({*kinds.values()}))}."
            )
