"""The settings of the experiment and the models that an algorithm recommends."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.experiment.config import ExperimentConfig
from benchmarl.models import ModelConfig
from benchmarl.storage.identity import as_text


def advised(
    algorithm: AlgorithmConfig,
    experiment: ExperimentConfig,
    model: ModelConfig,
    critic: ModelConfig,
) -> tuple[ExperimentConfig, ModelConfig, ModelConfig, list[str]]:
    """The configs with its values in the fields that the user has not set, and those as text.

    A config that changes is copied, since the user may give it to other algorithms too.
    """
    configs: dict[str, Any] = {"experiment": experiment, "model": model, "critic_model": critic}
    applied = []
    for key, value in algorithm.recommended(experiment).items():
        section, _, name = key.partition(".")
        config = configs[section]
        is_free = name in config.__dataclass_fields__ and not config.is_set(name)
        if is_free and getattr(config, name) != value:
            configs[section] = copy.copy(config)
            setattr(configs[section], name, value)
            applied.append(f"{key}={_as_typed(value)}")
    return configs["experiment"], configs["model"], configs["critic_model"], applied


def _as_typed(value: Any) -> str:
    if not isinstance(value, type):
        return as_text(value)
    is_layer = getattr(nn, value.__name__, None) is value
    return f"{'torch.nn' if is_layer else value.__module__}.{value.__name__}"
