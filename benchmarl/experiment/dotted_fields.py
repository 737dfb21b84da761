"""Reach the fields of a run's configs by their names on the command line, such as `model.bias`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import TracksExplicitFields, check_value, get_default
from benchmarl.models import ModelConfig


class Configs(NamedTuple):
    """The four configs of a run, under their names on the command line."""

    algorithm: AlgorithmConfig
    experiment: ExperimentConfig
    model: ModelConfig
    critic_model: ModelConfig


class Field(NamedTuple):
    """One field of one config."""

    config: TracksExplicitFields
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.config, self.name)

    @property
    def is_set(self) -> bool:
        """Whether the user has set it for this run. The default of their own class is not that."""
        is_chosen = self.config.is_named(self.name) or not self.is_default
        return is_chosen and self.config.is_set(self.name)

    @property
    def has_new_default(self) -> bool:
        """Whether the config's class has replaced the default that it inherits."""
        declared = (getattr(cls, "__dataclass_fields__", {}) for cls in type(self.config).__mro__)
        own, *others = (get_default(each[self.name]) for each in declared if self.name in each)
        return any(default != own for default in others)

    @property
    def is_default(self) -> bool:
        return self.value == get_default(self.config.__dataclass_fields__[self.name])


def list_fields(configs: Configs) -> dict[str, Field]:
    """Return every field by its dotted name, also those of nested configs, layers and members."""
    return dict(found for item in configs._asdict().items() for found in _walk(*item))


def set_fields(configs: Configs, values: Mapping[str, Any]) -> Configs:
    """Return copies of the configs with these values, which then count as set by the user.

    A class may be given by its dotted path, if the field's name ends in "class".
    """
    configs = Configs(*map(_copy, configs))
    fields = list_fields(configs)
    for key, value in values.items():
        if key.endswith("class") and isinstance(value, str):
            value = check_value(key, value, type, {"subclass_of": object})
        setattr(*fields[key], copy.deepcopy(value))
    return configs


def _walk(prefix: str, config: TracksExplicitFields) -> Iterator[tuple[str, Field]]:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, TracksExplicitFields):
            yield from _walk(f"{prefix}.{field.name}", value)
        elif not (members := _find_members(value)):
            yield f"{prefix}.{field.name}", Field(config, field.name)
        else:
            for key, member in members.items():
                place = f"layers.l{key + 1}" if field.name == "model_configs" else key
                yield from _walk(f"{prefix}.{place}", member)


def _find_members(value: Any) -> dict[Any, TracksExplicitFields]:
    """Return the layers of a sequence by their index, or an ensemble's configs by their group."""
    if not isinstance(value, dict | list | tuple):
        return {}
    members = value if isinstance(value, dict) else dict(enumerate(value))
    return members if all(isinstance(m, TracksExplicitFields) for m in members.values()) else {}


def _copy(config: Any) -> Any:
    """Copy a config and those within it. Other values are shared, since some cannot be copied."""
    config = copy.copy(config)
    for name, value in vars(config).items():
        if isinstance(value, TracksExplicitFields):
            vars(config)[name] = _copy(value)
        elif members := {key: _copy(member) for key, member in _find_members(value).items()}:
            vars(config)[name] = members if isinstance(value, dict) else list(members.values())
    return config
