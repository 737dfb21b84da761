"""Checks of a run's configs that need no environment and no network."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import check_value
from benchmarl.configuration.limits import check_sizes, check_task_sizes
from benchmarl.environments import ExternalClass, TaskClass
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.rollout.offline_mixer import check_offline


def check_configs(
    task: TaskClass,
    algorithm_config: AlgorithmConfig,
    model_config: ModelConfig,
    seed: int,
    config: ExperimentConfig,
    critic_model_config: ModelConfig,
) -> None:
    """Raise `ConfigError` for any mistake that can be found without building the run."""
    for name, value, kind, example in (
        ("task", task, TaskClass, "VmasTask.BALANCE.get_from_yaml()"),
        ("algorithm_config", algorithm_config, AlgorithmConfig, "MappoConfig()"),
        ("model_config", model_config, ModelConfig, "MlpConfig()"),
        ("config", config, ExperimentConfig, "ExperimentConfig()"),
        ("critic_model_config", critic_model_config, ModelConfig, "MlpConfig()"),
    ):
        if not isinstance(value, kind):
            raise ConfigError(f"{name} is {value!r}, but must be like {example}.")
    check_value("seed", seed, int, {})
    config.validate(algorithm_config.on_policy())
    algorithm_config.check_fields("algorithm")
    model_config.check_fields("model")
    critic_model_config.check_fields("critic_model")
    check_offline(config, algorithm_config)
    if isinstance(task, ExternalClass):
        from benchmarl.rollout.external.checks import check_options

        check_options(config, on_policy=algorithm_config.on_policy())
    elif config.external.journal is not None:
        raise ConfigError("experiment.external.journal needs task=external/own.")
    task.check_config()
    check_sizes(task, algorithm_config, model_config, critic_model_config, config)
    task.check_simulator()
    make_evaluation_task(task, config)


def override_task(task: TaskClass, overrides: Mapping[str, Any]) -> TaskClass:
    """Return a checked copy of `task` with other config values, or `task` if there are none."""
    if not overrides:
        return task
    variant = copy.copy(task)
    variant.config = copy.deepcopy({**task.config, **overrides})
    variant.check_config()
    check_task_sizes(variant)
    return variant


def make_evaluation_task(task: TaskClass, config: ExperimentConfig) -> TaskClass:
    """Return the task that evaluations play."""
    with prefix_evaluation_errors():
        return override_task(task, config.evaluation_task_overrides)


@contextlib.contextmanager
def prefix_evaluation_errors() -> Iterator[None]:
    """Prefix any `ConfigError` in the block, to say that it concerns the evaluation task."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"With experiment.evaluation_task_overrides: {error}") from error
