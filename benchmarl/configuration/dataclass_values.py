"""Gives Hydra the defaults of a user's dataclass, and converts the overrides to its fields' types.

This stands in for a YAML file. Hydra's own schemas cannot, since they refuse fields that hold a
class, a function or a `Literal`, and know no ranges.
"""

from __future__ import annotations

import collections.abc
import contextlib
import dataclasses
import enum
import os
import pkgutil
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from benchmarl.configuration.fields import check_value, get_default, get_field_type
from benchmarl.errors import ConfigError, UnknownFieldError, suggest_nearest


def describe_defaults(cls: type) -> dict[str, Any]:
    """Return the defaults of a dataclass as YAML would hold them, with `???` where it has none."""
    return {name: describe_value(get_default(field)) for name, field in _get_fields(cls).items()}


def describe_value(value: Any) -> Any:
    """Return a value as it is typed on the command line, or a placeholder if it cannot be typed."""
    if value is dataclasses.MISSING:
        return MISSING
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return {name: describe_value(getattr(value, name)) for name in _get_fields(type(value))}
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {key: describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_value(item) for item in value]
    return f"<{type(value).__name__}>"


def convert_changes(
    cls: type, values: Mapping[str, Any], where: str, original: Any = None
) -> dict[str, Any]:
    """Return the values that differ from their defaults, as the types that their fields declare.

    Args:
        cls: A dataclass.
        values: What `describe_defaults` returned, with the user's overrides.
        where: The config's name in error messages, such as `algorithm`.
        original: An instance of `cls` whose values are the defaults, if the class's are not.

    Raises:
        ConfigError: If a field is unknown, or a value has the wrong type or is out of range.
    """
    fields, changes = _get_fields(cls), {}
    for name, value in values.items():
        if name not in fields:
            raise UnknownFieldError(
                f"{where} has no field {name!r}. {suggest_nearest(name, fields)}"
            )
        default = get_default(fields[name]) if original is None else getattr(original, name)
        if value == MISSING:
            raise ConfigError(f"{where}.{name} has no value. Write {where}.{name}=...")
        if value != describe_value(default):
            kind, rules = get_field_type(cls, name), fields[name].metadata
            changes[name] = convert_value(f"{where}.{name}", value, kind, rules, default)
    return changes


def convert_value(
    name: str, value: Any, kind: Any, rules: Mapping[str, Any], default: Any = None
) -> Any:
    """Convert like `check_value`, to any type that can be typed. This may import a named class."""
    base, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if dataclasses.is_dataclass(default) and not isinstance(default, type) and value is not None:
        values = check_value(name, value, dict, {})
        return dataclasses.replace(default, **convert_changes(type(default), values, name, default))
    if base in (typing.Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        first, *others = (each for each in arguments if each is not type(None))
        for other in (first, *others):
            with contextlib.suppress(ConfigError):
                return convert_value(name, value, other, rules)
        return convert_value(name, value, first, rules)
    if base is typing.Literal:
        return _choose(name, value, {str(choice): choice for choice in arguments})
    if isinstance(base, type) and issubclass(base, enum.Enum):
        return _choose(name, value, base.__members__)
    if isinstance(base, type) and dataclasses.is_dataclass(base):
        values = describe_defaults(base) | check_value(name, value, dict, {})
        return base(**convert_changes(base, values, name))
    if base in (list, tuple, collections.abc.Sequence):
        return _convert_items(name, value, base, arguments, rules)
    if base is Path:
        return Path(check_value(name, value, str, {}))
    if base is collections.abc.Callable:
        return _import_function(name, value)
    if base is type or (base is Any and isinstance(default, type) and value is not None):
        parent = arguments[0] if arguments and isinstance(arguments[0], type) else object
        return check_value(name, value, type, {"subclass_of": parent, **rules})
    return check_value(name, value, kind, rules)


def _convert_items(
    name: str, value: Any, base: Any, kinds: tuple[Any, ...], rules: Mapping[str, Any]
) -> Any:
    items = check_value(name, value, list[Any], {})
    if base is not tuple or not kinds or kinds[-1] is ...:
        kinds = (kinds[:1] or (Any,)) * len(items)
    if len(kinds) != len(items):
        raise ConfigError(f"{name} is {value!r}, but must have {len(kinds)} items.")
    pairs = zip(items, kinds, strict=True)
    converted = [convert_value(f"An item of {name}", item, kind, rules) for item, kind in pairs]
    return tuple(converted) if base is tuple else converted


def _choose(name: str, value: Any, choices: Mapping[str, Any]) -> Any:
    if str(value) not in choices:
        raise ConfigError(f"{name} is {value!r}. {suggest_nearest(str(value), choices)}")
    return choices[str(value)]


def _import_function(name: str, path: Any) -> Any:
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if callable(function := pkgutil.resolve_name(str(path))):
            return function
    raise ConfigError(f"{name} is {path!r}, but must be the dotted path of a function.")


def _get_fields(cls: type) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(cls) if field.init}
