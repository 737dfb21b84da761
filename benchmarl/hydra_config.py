"""From Hydra's config tree to an experiment."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.environments import TaskClass, task_config_registry
from benchmarl.errors import ConfigError, nearest
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import ModelConfig, model_config_registry
from benchmarl.options import PathLike


def load_experiment_from_hydra(
    cfg: DictConfig, task_name: str, callbacks: Iterable[Callback] = ()
) -> Experiment:
    """`task_name` is like `vmas/balance`."""
    return Experiment(**experiment_arguments(cfg, task_name), callbacks=callbacks)


def experiment_arguments(cfg: DictConfig, task_name: str) -> dict[str, Any]:
    return {
        "task": load_task_config_from_hydra(cfg.task, task_name),
        "algorithm_config": load_algorithm_config_from_hydra(cfg.algorithm),
        "model_config": load_model_config_from_hydra(cfg.model),
        "critic_model_config": _model_config(cfg.critic_model, "critic_model"),
        "seed": cfg.seed,
        "config": load_experiment_config_from_hydra(cfg.experiment),
    }


def load_task_config_from_hydra(cfg: DictConfig, task_name: str) -> TaskClass:
    if task_name not in task_config_registry:
        raise ConfigError(
            f"There is no task {task_name!r}. {nearest(task_name, task_config_registry)}"
        )
    task = task_config_registry[task_name].get_task(_values(cfg))
    task.check_config()
    return task


def load_experiment_config_from_hydra(cfg: DictConfig) -> ExperimentConfig:
    return (_schema(cfg) or ExperimentConfig).from_mapping(_values(cfg), "experiment")


def load_algorithm_config_from_hydra(cfg: DictConfig) -> AlgorithmConfig:
    schema = _schema(cfg)
    if schema is None:
        raise ConfigError(
            "The algorithm's YAML does not say which algorithm it is. "
            "Begin it with a line such as `defaults: [mappo_config, _self_]`."
        )
    return schema.from_mapping(_values(cfg), "algorithm")


def load_model_config_from_hydra(cfg: DictConfig) -> ModelConfig:
    return _model_config(cfg, "model")


def reload_experiment_from_file(restore_file: PathLike) -> Experiment:
    """A checkpoint holds its whole config, so Hydra's folder is not needed."""
    return Experiment.reload_from_file(restore_file)


def _model_config(cfg: DictConfig, where: str) -> ModelConfig:
    values = _values(cfg)
    name = str(values.pop("name", None))
    if name.lower() not in model_config_registry:
        raise ConfigError(f"{where}.name is {name!r}. {nearest(name, model_config_registry)}")
    return model_config_registry[name.lower()].from_mapping(values, where)


def _schema(cfg: DictConfig) -> Any:
    schema = OmegaConf.get_type(cfg)
    return schema if dataclasses.is_dataclass(schema) else None


def _values(cfg: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    return values
