"""Builds a user's algorithm or model class that was written for BenchMARL's config fields.

A user's config that extends a built-in one inherits the fields that this package has added to
BenchMARL's. A class that does not know such a field is built without it. If the field was given
a value, that is an error, since the value would be ignored.

A *variant* is a registered config that adds fields or changes defaults, but builds the same class
as the config that it extends.
"""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import re
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from benchmarl.configuration.fields import describe_missing_decorator, get_default
from benchmarl.configuration.registry import find_registered_name
from benchmarl.errors import ConfigClassError, ConfigError
from benchmarl.provenance import is_shipped

T = TypeVar("T")

# The fields of BenchMARL 1.5.2's configs of algorithms and models.
_BENCHMARL_FIELDS = """
    share_param_critic clip_epsilon entropy_coef critic_coef loss_critic_type lmbda scale_mapping
    use_tanh_normal minibatch_advantage loss_function delay_value use_tanh_mapping num_qvalue_nets
    delay_qvalue target_entropy discrete_target_entropy_weight alpha_init min_alpha max_alpha
    fixed_alpha coupled_discrete_values mixing_embed_dim

    num_cells layer_class activation_class activation_kwargs norm_class norm_kwargs
    num_feature_dims hidden_size n_layers bias dropout compile mlp_num_cells mlp_layer_class
    mlp_activation_class mlp_activation_kwargs mlp_norm_class mlp_norm_kwargs cnn_num_cells
    cnn_kernel_sizes cnn_strides cnn_paddings cnn_activation_class cnn_activation_kwargs
    cnn_norm_class cnn_norm_kwargs topology self_loops gnn_class gnn_kwargs position_key
    pos_features velocity_key vel_features exclude_pos_from_node_features edge_radius aggr
    out_features_local_nn local_nn_num_cells local_nn_activation_class global_nn_num_cells
    global_nn_activation_class
"""


def find_variant_name(group: str, config_class: Any) -> str | None:
    """Return a variant's name in results, or None if the config has a class of its own to build."""
    if "associated_class" in vars(config_class) or is_shipped(config_class):
        return None
    name = find_registered_name(group, config_class)
    return name and re.sub(r"[^\w-]", "_", name.lower())


def construct(
    cls: type[T],
    config: Any,
    keywords: Mapping[str, Any],
    where: str,
    extensions: Sequence[Any] = (),
) -> T:
    """Call `cls` with `keywords`, without the added fields that it does not take.

    Args:
        cls: The algorithm or model class.
        config: The config whose fields are among the keywords.
        keywords: All keyword arguments for the constructor.
        where: The config's name in error messages, such as `algorithm`.
        extensions: Further classes that read the config, and so may use the other fields.

    Raises:
        ConfigError: If a field that `cls` does not take differs from its default, or if
            the fields that the user has declared do not fit the constructor.
    """
    if is_shipped(cls) and is_shipped(type(config)):
        return cls(**keywords)
    keywords, defaults = dict(keywords), _find_added_fields(type(config))

    def drop_keyword(name: str) -> None:
        if (value := keywords.pop(name)) != defaults[name]:
            raise ConfigError(
                f"{where}.{name} is {value!r}, but {cls.__name__} does not take that field, which "
                f"{type(config).__name__} inherits. Name it in {cls.__name__}'s constructor, or "
                f"leave it at {defaults[name]!r}."
            ) from None

    # Such a field would vanish in `**kwargs`, or be passed on to something that refuses it.
    for name in sorted(defaults.keys() & keywords.keys() - set(_find_known_names(cls))):
        drop_keyword(name)
    may_keep_fields = extensions or find_variant_name(where.removeprefix("critic_"), type(config))
    while True:
        try:
            return cls(**keywords)
        except TypeError as error:  # The class uses the name, but not for a keyword.
            match = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if match and match[1] in defaults.keys() & keywords.keys():
                drop_keyword(match[1])
            elif match and match[1] in keywords and may_keep_fields:
                _warn_if_unread(type(config), cls, match[1], where, extensions)
                del keywords[match[1]]
            elif message := _describe_mismatch(cls, type(config), error):
                raise ConfigClassError(message) from error
            else:
                raise


def _warn_if_unread(
    config_class: type, cls: type, name: str, where: str, extensions: Sequence[Any]
) -> None:
    """Warn of a field that `cls` does not take, unless the config or an extension reads it."""
    readers = [config_class, *filter(inspect.isclass, extensions)]
    methods = [m for each in readers for base in each.__mro__ for m in _list_written_methods(base)]
    if any(name in find_names_in_code(method.__code__) for method in methods):
        return
    remedy = (
        f"To use it, define associated_class in {config_class.__name__}, and return your own "
        "class from it."
    )
    if extensions:
        remedy = "Nor does a method of its extensions name it."
    others = [field.name for field in dataclasses.fields(config_class) if field.name != name]
    if close := difflib.get_close_matches(name, others, 1, 0.85):
        remedy += f" Did you mean {close[0]}?"
    warnings.warn(
        f"{where}.{name} has no effect unless a callback reads it: {config_class.__name__} "
        f"builds {cls.__name__}, which does not take it. {remedy}",
        stacklevel=1,
    )


def _list_written_methods(cls: type) -> list[Any]:
    """Return a user's methods and properties, without those that `@dataclass` has generated."""
    members = (getattr(member, "fget", member) for member in vars(cls).values())
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return [] if is_shipped(cls) else [f for f in functions if f.__code__.co_filename != "<string>"]


def _describe_mismatch(cls: type, config_class: type, error: TypeError) -> str | None:
    """Explain an error that a config's fields cause in a constructor of `cls`, or return None."""
    match = re.match(r"(\S+)\.__init__\(\) (missing|got an unexpected) .*?'(\w+)'", str(error))
    if match is None or match[1] not in {base.__qualname__ for base in cls.__mro__}:
        return None
    name, config_name = match[3], config_class.__name__
    if match[2] == "missing":
        remedy = describe_missing_decorator(config_class, name)
        return remedy and f"{cls.__name__} needs the argument {name!r}. {remedy}"
    if name not in {field.name for field in dataclasses.fields(config_class)}:
        return None
    if is_shipped(cls):
        remedy = f"Define associated_class in {config_name}, and return your own class from it."
    else:
        remedy = f"Name it in {cls.__name__}'s constructor, and do not pass it on to the base."
    return (
        f"{config_name} has the field {name!r}, but builds {cls.__name__}, which does not take "
        f"it. {remedy}"
    )


def _find_added_fields(config_class: type) -> dict[str, Any]:
    """Return the defaults of the fields that BenchMARL lacks and no user's class declares."""
    names = {field.name for field in dataclasses.fields(config_class)}
    defaults = {}
    for name in names.difference(_BENCHMARL_FIELDS.split()):
        owner = next(cls for cls in config_class.__mro__ if name in inspect.get_annotations(cls))
        if is_shipped(owner):
            defaults[name] = get_default(vars(owner)["__dataclass_fields__"][name])
    return defaults


def _find_known_names(cls: type) -> Iterator[str]:
    """Yield the parameters of a class's constructors, and each name that its user's code uses."""
    for base in inspect.getmro(cls):
        for name, member in vars(base).items():
            member = member.fget if isinstance(member, property) else member
            if inspect.isfunction(member) and name == "__init__":
                yield from inspect.signature(member).parameters
            if inspect.isfunction(member) and not is_shipped(base):
                yield from find_names_in_code(inspect.unwrap(member).__code__)


def find_names_in_code(constant: Any) -> Iterator[str]:
    """Yield the names and string constants in a code object, including those of nested code."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from find_names_in_code((constant.co_names, constant.co_consts))
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from find_names_in_code(part)
