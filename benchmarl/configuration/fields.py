"""The base class of configs, and the declaration and checking of their fields.

A field is declared once, with `option`, which holds its default, its help text and its range.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import dis
import inspect
import math
import numbers
import operator
import os
import pkgutil
import sys
import types
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from benchmarl.configuration.registry import conf_folder, find_registered_name
from benchmarl.errors import ConfigError, UnknownFieldError, suggest_nearest
from benchmarl.provenance import is_shipped

ConfigT = TypeVar("ConfigT", bound="Config")
PathLike = str | os.PathLike[str]

BOUNDS = {
    "above": operator.gt,
    "below": operator.lt,
    "at_least": operator.ge,
    "at_most": operator.le,
}
_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    dict: "a mapping",
    list: "a list",
}
# A file that names this many fields of one config was copied, not written by hand.
_FIELDS_THAT_PROVE_A_COPY = 30
# Among the names of a config's fields, this stands for its class.
_CLASS = "class"


def option(
    default: Any,
    help: str,
    *,
    above: float | None = None,
    below: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    choices: Collection[str] | None = None,
    subclass_of: type | None = None,
    section: str | None = None,
    same_for_all_groups: bool | None = None,
) -> Any:
    """Declare a field of a config dataclass, with its help text and its allowed values.

    `Config.check_fields` enforces the rules. The rules of a list hold for each of its items.

    Args:
        default: The default value. A list or a dict is copied for each config.
        help: What the field does, with its unit. The YAML files and the manual show this text.
        above: An exclusive lower bound.
        below: An exclusive upper bound.
        at_least: An inclusive lower bound.
        at_most: An inclusive upper bound.
        choices: The allowed strings, in lower case. The value's case is ignored.
        subclass_of: The value must be a subclass of this class, or the dotted path of one.
        section: The heading under which the YAML file and the manual list the field.
        same_for_all_groups: If true, `experiment.group_overrides` cannot change the field.

    Returns:
        A dataclass field whose `metadata` holds the help text and the keywords that were given.
    """
    keywords = {
        "above": above,
        "below": below,
        "at_least": at_least,
        "at_most": at_most,
        "choices": choices,
        "subclass_of": subclass_of,
        "section": section,
        "same_for_all_groups": same_for_all_groups,
    }
    metadata = {"help": help} | {key: value for key, value in keywords.items() if value is not None}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def nested(cls: type[NestedConfig], help: str, *, section: str) -> Any:
    """Declare a field of `ExperimentConfig` that holds the options of one feature."""
    metadata = {"help": help, "section": section, "same_for_all_groups": True}
    return dataclasses.field(default_factory=cls, metadata=metadata)


def keyword_only(field: Any) -> Any:
    """Make a field keyword-only, so that a subclass's positional arguments keep their places."""
    field.kw_only = True
    return field


def override_default(cls: type, name: str, default: Any) -> Any:
    """Return the field `name` of `cls` with another default, for use in a subclass."""
    field = next(field for field in dataclasses.fields(cls) if field.name == name)
    return option(default, **field.metadata)


def get_default(field: dataclasses.Field) -> Any:
    """Return the default of a dataclass field, or a new one if it has a factory."""
    return field.default_factory() if callable(field.default_factory) else field.default


def get_field_type(cls: type, name: str) -> Any:
    """Return the annotation of a field, from the nearest class that declares it."""
    owner = next(base for base in cls.__mro__ if name in _get_own_annotations(base))
    kind = _get_own_annotations(owner)[name]
    if isinstance(kind, str):  # The user's module has `from __future__ import annotations`.
        holder = types.SimpleNamespace(__annotations__={name: kind})
        with contextlib.suppress(NameError, KeyError):
            return typing.get_type_hints(holder, vars(sys.modules[owner.__module__]))[name]
    return kind


def get_nested_class(cls: type, name: str) -> Any:
    """Return the dataclass that a field is declared to hold, or None. A model's config is none."""
    if name not in getattr(cls, "__dataclass_fields__", ()):
        return None
    kind = get_field_type(cls, name)
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    for each in typing.get_args(kind) if is_union else [kind]:
        if isinstance(each, type) and dataclasses.is_dataclass(each):
            return None if issubclass(each, Config) and not issubclass(each, NestedConfig) else each
    return None


def is_whole_copy(named: Collection[str], fields: Collection[str]) -> bool:
    """Return whether a YAML file with the keys `named` is a copy of a packaged file.

    A copy lists fields that its author has not chosen, so they must not outrank a preset. It may
    have lost a few lines, or date from a version with fewer fields.
    """
    count = len(set(named) & set(fields))
    return count >= _FIELDS_THAT_PROVE_A_COPY or (count > 2 and 3 * count >= 2 * len(fields))


@dataclasses.dataclass
class Config:
    """The base class of the config dataclasses.

    A built-in config raises `UnknownFieldError` for a mistyped keyword or attribute, and suggests
    the nearest field. A user's subclass may keep further attributes.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A dataclass allows a required field after fields with defaults only if it is
        # keyword-only. Make a user's required fields so, since all of ours have defaults.
        inherited = dataclasses.fields(cls)
        if any("help" in field.metadata for field in inherited):
            for name, kind in _get_own_annotations(cls).items():
                is_required = getattr(cls, name, dataclasses.MISSING) is dataclasses.MISSING
                if is_required and "ClassVar" not in str(kind):
                    setattr(cls, name, dataclasses.field(kw_only=True))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        for name in kwargs.keys() - cls.__dataclass_fields__.keys():
            # A constructor that the user has written may take keywords that are not fields.
            has_own_init = any("__init__" in vars(base) for base in _list_undecorated(cls))
            if is_shipped(cls) or (describe_missing_decorator(cls, name) and not has_own_init):
                raise _make_unknown_field_error(cls, name, cls.__name__)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        # A user's own config class may keep further attributes.
        known = name in self.__dataclass_fields__ or hasattr(type(self), name)
        if not known and not name.startswith("_") and is_shipped(type(self)):
            raise _make_unknown_field_error(type(self), name, type(self).__name__)
        super().__setattr__(name, value)

    @classmethod
    def from_mapping(cls: type[ConfigT], values: Mapping[str, Any], where: str) -> ConfigT:
        """Build a config from field values, and check it.

        Args:
            values: The values by field name, which is dotted for a field of a nested config.
                Missing fields take their defaults.
            where: The config's name in error messages, such as `algorithm`.

        Returns:
            The checked config.

        Raises:
            ConfigError: If a field is unknown, or a value is not allowed.
        """
        values = _nest_dotted_names(cls, values)
        for name in values:
            if name not in cls.__dataclass_fields__:
                raise _make_unknown_field_error(cls, str(name), where)
        try:
            config = cls(**_build_plain_dataclasses(cls, values))
        except TypeError as error:
            raise ConfigError(f"{where}: {error}") from error
        config.check_fields(where)
        return config

    def check_fields(self, where: str) -> None:
        """Check each field that `option` declares, and convert it to its declared type in place.

        Args:
            where: The config's name in error messages, such as `algorithm`.

        Raises:
            ConfigError: If a value has the wrong type or is out of range.
        """
        for field in dataclasses.fields(self):
            if "help" in field.metadata:
                kind = get_field_type(type(self), field.name)
                name = f"{where}.{field.name}"
                value = check_value(name, getattr(self, field.name), kind, field.metadata)
                # Bypass `__setattr__`, which would count the conversion as the user's choice.
                object.__setattr__(self, field.name, value)


class TracksExplicitFields(Config):
    """A config that remembers which fields the user has set.

    Presets and an algorithm's recommended settings change only the other fields. Comparing with
    the default would not be enough, since a user may choose the default value on purpose.
    """

    __slots__ = ("_explicit", "_recommended")  # Slots keep these out of `vars`.
    _explicit: frozenset[str]  # The fields that the user has named.
    _recommended: frozenset[str]  # The fields that a preset or an algorithm has filled in.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        config = super().__new__(cls, *args, **kwargs)
        positional = [field.name for field in dataclasses.fields(cls) if not field.kw_only]
        config._explicit = frozenset([*positional[: len(args)], *kwargs])
        config._recommended = frozenset()
        if len(kwargs) >= sum(field.init for field in dataclasses.fields(cls)):
            config._detect_copy(kwargs, _find_constructing_frame())
        return config

    def check_fields(self, where: str) -> None:
        """Check the fields, and that no default of a user's subclass is silently ignored."""
        super().check_fields(where)
        for field in () if is_shipped(type(self)) else dataclasses.fields(self):
            name, meant = field.name, inspect.getattr_static(type(self), field.name, None)
            is_plain = all(
                isinstance(x, bool | int | float | str) for x in (meant, field.default or 0)
            )
            if (
                is_plain
                and name not in self._explicit
                and meant != field.default == getattr(self, name)
            ):
                raise ConfigError(
                    f"{type(self).__name__} sets {name} to {meant!r}, but {where}.{name} is still "
                    f"{field.default!r}. A new default needs a type annotation, and @dataclass "
                    "above its class."
                )

    def _detect_copy(self, values: dict[str, Any], caller: types.FrameType) -> None:
        """Do not count keywords as choices if they only pass on every field of another config."""
        code = caller.f_code
        if code.co_filename == dataclasses.replace.__code__.co_filename:
            # `dataclasses.replace` has no hook, so its first argument is read from its frame.
            source = caller.f_locals[code.co_varnames[0]]
            changed = _find_replaced_fields(source, values)
            self._explicit, self._recommended = (
                source._explicit | changed,
                source._recommended - changed,
            )
        elif (
            dis.opname[code.co_code[caller.f_lasti]] == "CALL_FUNCTION_EX"
        ):  # A call with `**kwargs`.
            self._explicit = frozenset()

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], where: str) -> Self:
        """Build a config in which all of `values` count as set, so a restored run keeps them."""
        return super().from_mapping(values, where).mark_explicit(_nest_dotted_names(cls, values))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # The first assignment is the constructor's.
            self._explicit |= {name}
        super().__setattr__(name, value)

    def is_set(self, name: str) -> bool:
        """Return whether the user has set a field.

        Args:
            name: The field's name.

        Returns:
            True if the user has named the field, or if its value differs from the package's
            default and did not come from a preset or a recommendation.
        """
        if name in self._recommended:
            return name in self._explicit
        built_in = [cls for cls in type(self).__mro__ if is_shipped(cls)]
        field = next(
            vars(cls)["__dataclass_fields__"][name]
            for cls in (*built_in, *type(self).__mro__)
            if name in vars(cls).get("__dataclass_fields__", ())
        )
        return name in self._explicit or getattr(self, name) != get_default(field)

    def is_named(self, name: str) -> bool:
        """Return whether the user has named a field, whatever value they gave it.

        A plain dataclass that was given whole, and not key by key, names each of its dotted fields.
        """
        outer = name.partition(".")[0]
        is_by_key = any(key.startswith(f"{outer}.") for key in self._explicit)
        return (name if is_by_key else outer) in self._explicit

    def with_recommended_value(self, name: str, value: Any) -> Self:
        """Return a copy in which `name` has `value`, without counting as set by the user."""
        config = copy.copy(self)
        vars(config)[name] = value
        config._recommended |= {name}
        return config

    def mark_placeholder(self) -> Self:
        """Record that the user has not chosen this class of config, and return this config."""
        self._recommended |= {_CLASS}
        return self

    def is_placeholder(self) -> bool:
        """Return whether the user has chosen neither this class nor the value of any field."""
        return _CLASS in self._recommended and not any(map(self.is_set, self.__dataclass_fields__))

    def mark_explicit(self, names: Iterable[str]) -> Self:
        """Record that the user has named exactly these fields, and return this config."""
        self._explicit = frozenset(names)
        for name, config in get_nested_configs(self).items():
            if name not in self._explicit:
                config.mark_explicit(())
        return self

    def mark_read_from(self, path: PathLike | None) -> Self:
        """Record that this config was read from the YAML file `path`, and return it.

        The packaged file (`None`) names no field explicitly, and neither does a copy of it.
        """
        is_copy = path is None or is_whole_copy(self._explicit, self.__dataclass_fields__)
        return self.mark_explicit(()) if is_copy else self


class NestedConfig(TracksExplicitFields):
    """The options of one feature, in a field that `nested` declares. A mapping may stand for it.

    Saved configs and presets give each option under a dotted name, such as `rewards.scale`.
    """


def get_nested_configs(config: Config) -> dict[str, NestedConfig]:
    """Return the nested configs of `config`, by the names of their fields."""
    return {name: value for name, value in vars(config).items() if isinstance(value, NestedConfig)}


def flatten_nested_configs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each nested config among `fields` by its options, under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, NestedConfig):
            flat |= {f"{name}.{key}": item for key, item in vars(value).items()}
        else:
            flat[name] = value
    return flat


def flatten_registered_dataclasses(config: Config) -> dict[str, Any]:
    """Return a config's fields. In a registered one, a plain dataclass's have dotted names.

    The command line can set those, so it must be able to restore them and to tell them apart.
    """
    is_registered = any(find_registered_name(g, type(config)) for g in ("algorithm", "model"))

    def flatten(owner: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for field in dataclasses.fields(owner):
            value = getattr(owner, field.name)
            is_plain = is_registered and not isinstance(value, Config)
            if is_plain and type(value) is get_nested_class(type(owner), field.name):
                yield from flatten(value, f"{prefix}{field.name}.")
            elif field.init or not prefix:
                yield f"{prefix}{field.name}", value

    return dict(flatten(config, ""))


def _build_plain_dataclasses(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each mapping into the plain dataclass that its field declares, if there is one."""
    built = dict(values)
    for name, value in values.items():
        kind = get_nested_class(cls, name) if isinstance(value, Mapping) else None
        if kind is not None and not issubclass(kind, Config):
            built[name] = kind(**_build_plain_dataclasses(kind, _nest_dotted_names(kind, value)))
    return built


def _nest_dotted_names(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`. A whole value of "a" takes precedence."""
    mappings: dict[str, dict[str, Any]] = {}
    whole = {}
    for key, value in values.items():
        name, _, inner = str(key).partition(".")
        if inner and get_nested_class(cls, name):
            mappings.setdefault(name, {})[inner] = value
        else:
            whole[key] = value
    return mappings | whole


def _find_constructing_frame() -> types.FrameType:
    """Return the stack frame that called the config's class. Call this from `__new__` only."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__new__" and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _find_replaced_fields(source: Config, values: dict[str, Any]) -> set[str]:
    """Return the caller's keywords to `dataclasses.replace`, which appends the other fields."""
    names = list(values)
    for field in reversed(dataclasses.fields(source)):
        if names[-1:] == [field.name] and values[field.name] is getattr(source, field.name):
            names.pop()
    return set(names)


def _get_own_annotations(cls: type) -> dict[str, Any]:
    # Configs are declared without `from __future__ import annotations`, as Hydra prefers.
    return vars(cls).get("__annotations__", {})


def _make_unknown_field_error(cls: type[Config], name: str, where: str) -> UnknownFieldError:
    hint = describe_missing_decorator(cls, name) or suggest_nearest(name, cls.__dataclass_fields__)
    return UnknownFieldError(f"{where} has no field {name!r}. {hint}")


def describe_missing_decorator(cls: type, name: str) -> str | None:
    """Return the remedy if `name` would be a field of `cls` but for a missing `@dataclass`."""
    for base in _list_undecorated(cls):
        if name in _get_own_annotations(base):
            return (
                f"{base.__name__} declares {name}, but is not a dataclass. Write @dataclass above "
                "the class."
            )
    return None


def _list_undecorated(cls: type) -> list[type]:
    """Return the config classes among `cls` and its bases that lack their own `@dataclass`."""
    configs = (base for base in cls.__mro__ if issubclass(base, Config))
    return [base for base in configs if "__dataclass_fields__" not in vars(base)]


def check_value(name: str, value: Any, kind: Any, rules: Mapping[str, Any]) -> Any:
    """Convert a value to a type, and check it against the rules of `option`.

    Args:
        name: The setting's dotted name, for error messages.
        value: The value as the user gave it.
        kind: A type annotation, such as `int | None` or `list[str]`.
        rules: Keywords of `option`, such as `{"at_least": 1}`.

    Returns:
        The converted value. A value of a type that is not checked is returned as it is.

    Raises:
        ConfigError: If the value cannot be converted, or breaks a rule.
    """
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        if value is None and type(None) in typing.get_args(kind):
            return None
        kind = typing.get_args(kind)[0]
    if "subclass_of" in rules:
        if value is None and kind is Any:  # Hydra's schemas have no type for "a class or null".
            return None
        return _resolve_class(name, value, rules["subclass_of"])
    if isinstance(kind, type) and issubclass(kind, NestedConfig):
        if not isinstance(value, kind):
            return kind.from_mapping(check_value(name, value, dict, {}), name)
        value.check_fields(name)
        return value
    base = typing.get_origin(kind) or kind
    if base not in _TYPE_DESCRIPTIONS:
        return value
    result = _convert(value, base)
    if result is None:
        raise ConfigError(f"{name} is {value!r}, but must be {_TYPE_DESCRIPTIONS[base]}.")
    if base is list:
        (item_kind,) = typing.get_args(kind) or [Any]
        items = [check_value(f"An item of {name}", item, item_kind, rules) for item in result]
        return list(dict.fromkeys(items)) if "choices" in rules else items
    if "choices" in rules:
        result = result.lower()
        if result not in rules["choices"]:
            raise ConfigError(f"{name} is {value!r}. {suggest_nearest(result, rules['choices'])}")
    for rule, holds in BOUNDS.items():
        if rule in rules and not holds(result, rules[rule]):
            bound = f"{rule.replace('_', ' ')} {rules[rule]}"
            raise ConfigError(f"{name} is {value!r}, but must be {bound}.")
    return result


def check_members(name: str, members: Any, base: type[Config]) -> None:
    """Check that an ensemble's `members` map each group to a valid config of class `base`."""
    if not isinstance(members, Mapping) or not members:
        raise ConfigError(f"{name} is {members!r}, but must map each group to a config.")
    for group, config in members.items():
        if not isinstance(config, base):
            raise ConfigError(f"{name}.{group} is {config!r}, but must be a {base.__name__}.")
        config.check_fields(f"{name}.{group}")


def _convert(value: Any, kind: Any) -> Any:
    """Return `value` as a `kind`, or None if that would change its meaning."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True)
    if kind in (int, float):
        if isinstance(value, str):  # PyYAML reads 1e-4 as a string.
            with contextlib.suppress(ValueError):
                value = float(value)
        if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
            return None
        return kind(value) if math.isfinite(value) and (kind is float or value % 1 == 0) else None
    if kind is list and isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return value if isinstance(value, kind) else None


def _resolve_class(name: str, value: Any, base: type) -> type:
    """Return the subclass of `base` that `value` is, or that it names by a dotted path."""
    cls = value
    if isinstance(value, str):
        try:
            cls = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            example = "torch.nn.ReLU" if base.__name__ == "Module" else "my_module.MyClass"
            raise ConfigError(
                f"{name} is {value!r}, which cannot be imported ({error}). "
                f"Give a class by its dotted path, such as {example}."
            ) from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise ConfigError(f"{name} is {value!r}, but must be a subclass of {base.__name__}.")
    return cls


def is_folder_name(name: str) -> bool:
    """Return whether `name` can name one folder: it has no separator, and is not `.` or `..`."""
    return name.strip(". ") != "" and not {"/", "\\"} & set(name)


def read_yaml(path: PathLike | None, packaged: str = "") -> dict[str, Any]:
    """Read the mapping in `path`, or else in `conf/<packaged>.yaml`, without Hydra's `defaults`."""
    path = conf_folder() / f"{packaged}.yaml" if path is None else path
    try:
        with open(path, "rb") as file:  # From bytes, YAML finds the encoding itself.
            content = OmegaConf.load(file)
        values: Any = OmegaConf.to_container(content, resolve=False)
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"{path} cannot be read as YAML: {error}") from error
    if not isinstance(content, DictConfig):
        raise ConfigError(f"{path} must hold `name: value` lines, not a list.")
    values.pop("defaults", None)
    return values
