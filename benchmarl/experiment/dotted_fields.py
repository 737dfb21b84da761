"""Reach the fields of a run's configs by their names on the command line, such as `model.bias`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import (
    TracksExplicitFields,
    check_value,
    flatten_registered_dataclasses,
    get_default,
    get_field_type,
)
from benchmarl.models import ModelConfig


class Configs(NamedTuple):
    """The four configs of a run, under their names on the command line."""

    algorithm: AlgorithmConfig
    experiment: ExperimentConfig
    model: ModelConfig
    critic_model: ModelConfig


class Field(NamedTuple):
    """One field of one config. Within a plain dataclass in a user's config, its name is dotted."""

    config: TracksExplicitFields
    name: str

    @property
    def value(self) -> Any:
        return operator.attrgetter(self.name)(self.config)

    @property
    def annotation(self) -> Any:
        *path, name = self.name.split(".")
        return get_field_type(type(functools.reduce(getattr, path, self.config)), name)

    @property
    def is_set(self) -> bool:
        """Whether the user has set it for this run. The default of their own class is not that."""
        is_chosen = self.config.is_named(self.name) or not self.is_default
        return is_chosen and self.config.is_set(self.name.partition(".")[0])

    @property
    def is_default(self) -> bool:
        return self.value == self._list_defaults()[0]

    @property
    def has_new_default(self) -> bool:
        """Whether the config's class has replaced the default that it inherits."""
        own, *others = self._list_defaults()
        return any(default != own for default in others)

    def assign(self, value: Any) -> None:
        """Give the field a value. A plain dataclass is replaced, as it may be frozen or shared."""
        outer, _, name = self.name.rpartition(".")
        if outer:
            parent = Field(self.config, outer)
            parent.assign(dataclasses.replace(parent.value, **{name: value}))
        else:
            setattr(self.config, name, value)

    def _list_defaults(self) -> list[Any]:
        """Return its default in the config's class, and in each base class that has the field."""
        top, *path = self.name.split(".")
        declared = (getattr(cls, "__dataclass_fields__", {}) for cls in type(self.config).__mro__)
        defaults = [get_default(fields[top]) for fields in declared if top in fields]
        for name in path:
            defaults = [getattr(each, name, dataclasses.MISSING) for each in defaults]
        return defaults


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
        fields[key].assign(copy.deepcopy(value))
    return configs


def _walk(prefix: str, config: TracksExplicitFields) -> Iterator[tuple[str, Field]]:
    for name, value in flatten_registered_dataclasses(config).items():
        if isinstance(value, TracksExplicitFields):
            yield from _walk(f"{prefix}.{name}", value)
        elif not (members := _find_members(value)):
            yield f"{prefix}.{name}", Field(config, name)
        else:
            for key, member in members.items():
                place = f"layers.l{key + 1}" if name == "model_configs" else key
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
