"""Giving the fields that the user has not set the values of a preset, and an algorithm's."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from torch import nn

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.algorithms.common import algorithm_name
from benchmarl.algorithms.mixing import Mixing
from benchmarl.environments import TaskClass
from benchmarl.experiment.config import ExperimentConfig
from benchmarl.models import EnsembleModelConfig, ModelConfig, SequenceModelConfig
from benchmarl.presets import TUNED, is_tuned, preset_settings
from benchmarl.storage.identity import as_text


class Configs(NamedTuple):
    """By their names on the command line."""

    algorithm: AlgorithmConfig
    experiment: ExperimentConfig
    model: ModelConfig
    critic_model: ModelConfig


def advised(configs: Configs, task: TaskClass) -> tuple[Configs, list[str]]:
    """The configs to use, and lines that tell the user what was done."""
    name, preset = algorithm_name(configs.algorithm), configs.experiment.preset
    family, lines, of_preset = task.env_name().lower(), [], {}
    lender = name if preset != TUNED or is_tuned(name) else _nearest_tuned(configs.algorithm)
    if preset is not None:
        of_preset = preset_settings(preset, lender, family)
    if preset == TUNED and not is_tuned(name, family):
        lines.append(f"Untuned: {name} on {family} takes what was tuned for {lender} on VMAS.")
    with_preset = _Filling(configs, of_preset).configs
    recommended = configs.algorithm.recommended_settings(with_preset.experiment)
    # What an algorithm needs goes before what was tuned for another.
    final = recommended | of_preset if lender == name else of_preset | recommended
    sources = {f"preset={preset} has it": of_preset, f"{name} recommends": recommended}
    for source, settings in sources.items():
        filling = _Filling(configs, {k: v for k, v in settings.items() if v == final[k]})
        configs, lines = filling.configs, lines + filling.lines(source)
    return configs, lines


def _nearest_tuned(algorithm: AlgorithmConfig) -> str:
    if algorithm.on_policy():
        first, second, is_first = "mappo", "ippo", algorithm.has_centralized_critic()
    elif algorithm.supports_continuous_actions():
        first, second, is_first = "masac", "maddpg", algorithm.supports_discrete_actions()
    else:
        first, second, is_first = "qmix", "iql", issubclass(algorithm.associated_class(), Mixing)
    return first if is_first else second


class _Filling:
    """A config that changes is copied, since the user may give it to other runs too."""

    def __init__(self, configs: Configs, settings: dict[str, Any]):
        self._applied: dict[str, None] = {}
        self._declined: dict[str, None] = {}
        sections: dict[str, Any] = configs._asdict()
        for key, value in settings.items():
            section = key.partition(".")[0]
            sections[section] = self._filled(sections[section], key, value)
        self.configs = Configs(**sections)

    def lines(self, source: str) -> list[str]:
        applied, declined = " ".join(self._applied), " ".join(self._declined)
        return [
            *[f"As {source}: {applied}"] * bool(applied),
            *[f"Your own values stay, where {source}: {declined}"] * bool(declined),
        ]

    def _filled(self, config: Any, key: str, value: Any) -> Any:
        name = key.partition(".")[2]
        if isinstance(config, SequenceModelConfig):
            layers = [self._filled(layer, key, value) for layer in config.model_configs]
            return _with(config, "model_configs", layers)
        if isinstance(config, EnsembleModelConfig):
            members = {g: self._filled(m, key, value) for g, m in config.model_configs_map.items()}
            return _with(config, "model_configs_map", members)
        if name not in config.__dataclass_fields__ or getattr(config, name) == value:
            return config
        is_set = config.is_set(name)
        (self._declined if is_set else self._applied)[f"{key}={_as_typed(value)}"] = None
        return config if is_set else _with(config, name, copy.deepcopy(value))


def _with(config: Any, name: str, value: Any) -> Any:
    config = copy.copy(config)
    setattr(config, name, value)
    return config


def _as_typed(value: Any) -> str:
    if not isinstance(value, type):
        return as_text(value).replace('"', "")
    is_layer = getattr(nn, value.__name__, None) is value
    return f"{'torch.nn' if is_layer else value.__module__}.{value.__name__}"
