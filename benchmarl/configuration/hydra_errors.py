"""Turns the errors of Hydra and OmegaConf into one message that says what to type instead.

Hydra has no error codes, so this module matches the English text of its messages. Check the
patterns when the pinned version of Hydra changes; no other module depends on that text.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException, ValidationError

from benchmarl.configuration.composition import HYDRA_ERRORS, compose_chosen_files
from benchmarl.configuration.overrides import (
    GROUP_KEYS,
    LAYER_KEY,
    find_dotted_keys,
    make_syntax_error,
)
from benchmarl.configuration.registry import list_choices, list_registered
from benchmarl.errors import ConfigError, suggest_nearest


@contextlib.contextmanager
def translate_hydra_errors(arguments: Sequence[str], config_dir: Path | None) -> Iterator[None]:
    """Raise any error of Hydra or OmegaConf in the block as a `ConfigError`.

    Args:
        arguments: The overrides that the user gave, from which the suggestions are made.
        config_dir: The folder of the user's own YAML files, if there is one.
    """
    try:
        yield
    except HYDRA_ERRORS as error:
        raise _translate(error, arguments, config_dir) from error


def suggest_import(group: str) -> str:
    """Return a sentence on how to make the user's own algorithm, task or model known."""
    return f"One of your own must be in {group}_config_registry: --import the module that adds it."


def _translate(error: Exception, arguments: Sequence[str], config_dir: Path | None) -> ConfigError:
    text = str(error).strip()
    typed = dict(argument.partition("=")[::2] for argument in arguments)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.partition("/")
        if group in GROUP_KEYS:
            return ConfigError(_describe_missing_file(group, name, typed, config_dir))
    if match := re.search(rf"You must specify '({LAYER_KEY})'", text):
        return ConfigError(f"No {match[1]} is given. {_suggest_sequence(match[2])}")
    if match := re.search(r"You must specify '(\w+)'", text):
        return ConfigError(
            f"No {match[1]} is given. Example: algorithm=mappo task=vmas/balance. "
            "`benchmarl list` shows the choices."
        )
    if match := re.search(rf"Could not override '({LAYER_KEY})'", text):
        return ConfigError(
            f"{match[1]} is not a layer of the model. {_suggest_sequence(match[2])} "
            f"A further layer needs a plus: +model/layers@{match[2]}.layers.l3=mlp."
        )
    if match := re.search(r"Could not override '([^']+)'", text):
        tree = compose_chosen_files(arguments, config_dir)
        return ConfigError(_describe_unknown_key(match[1], tree))
    if isinstance(error, MissingMandatoryValue):
        key = str(error.full_key)
        section, _, field = key.partition(".")
        remedy = _suggest_sequence(section) if field == "intermediate_sizes" else f"Write {key}=..."
        return ConfigError(f"{key} has no value. {remedy}")
    if isinstance(error, OverrideParseException):
        return make_syntax_error(error)
    return ConfigError(_describe_cause(error, typed))


def _describe_cause(error: Exception, typed: dict[str, str]) -> str:
    """Describe the OmegaConf error that Hydra has wrapped, which is usually a wrong type."""
    cause = error
    while not isinstance(cause, OmegaConfBaseException) and isinstance(cause.__cause__, Exception):
        cause = cause.__cause__
    first_line = str(cause).splitlines()[0]
    if isinstance(cause, ValidationError) and cause.full_key:
        reason = first_line.rstrip(".")
        if "ListConfig" in reason:
            value = typed.get(str(cause.full_key))
            reason = f"{value!r} is not a list; write [{value}]"
        return f"{cause.full_key} has the wrong type: {reason}."
    lines = dict.fromkeys([*str(error).strip().splitlines(), first_line])
    return " ".join(line.strip() for line in lines)


def _suggest_sequence(role: str) -> str:
    """Return an example of a sequence model as the `model` or the `critic_model`."""
    group = "model" if role == "model" else f"model@{role}"
    layers = " ".join(f"model/layers@{role}.layers.l{i}=mlp" for i in (1, 2))
    return f'Write a sequence like: {group}=sequence {layers} "{role}.intermediate_sizes=[64]".'


def _describe_missing_file(
    group: str, name: str, typed: dict[str, str], config_dir: Path | None
) -> str:
    """Say why Hydra found no `group/name`: a missing schema, a missing YAML or a typing error."""
    choices = {key: value.split(",") for key, value in typed.items()}
    if name.endswith("_config") and not any(name in values for values in choices.values()):
        remedy = (
            "Store it in Hydra's ConfigStore, or take it out of the YAML's defaults."
            if group == "task"
            else suggest_import(group)
        )
        return f"The {group}'s YAML names the schema {name!r}, which is not known. {remedy}"
    known = {*list_choices(group, config_dir), *list_registered(group)}
    layer = name.removeprefix("layers/")
    if any(re.search(LAYER_KEY, key) and layer in values for key, values in choices.items()):
        layers = (each.removeprefix("layers/") for each in known if each.startswith("layers/"))
        hint = suggest_nearest(layer.removeprefix("layers/"), layers)
        return f"There is no layer {layer!r}. {hint}"
    return f"There is no {group} {name!r}. {suggest_nearest(name, known)} {suggest_import(group)}"


def _describe_unknown_key(key: str, tree: dict[str, Any]) -> str:
    """Say that the config `tree` lacks a dotted key, and suggest another key or a `+`."""
    *sections, field = key.split(".")
    node: Any = tree
    for section in sections:
        if not isinstance(node, dict) or section not in node:
            field = section
            break
        if section.endswith(("_kwargs", "_overrides")):
            return f"{key} is not set yet. To add it, write +{key}=..."
        node = node[section]
    if isinstance(node, dict) and isinstance(node.get(field), dict):
        return f"The value of {key} has a key that is not set yet. To add it, write +{key}=..."

    sentences = [f"There is no key {key!r}."]
    if elsewhere := [name for name in find_dotted_keys(tree) if name.endswith(f".{field}")]:
        sentences.append(f"Did you mean {' or '.join(elsewhere)}?")
    elif node and isinstance(node, dict):
        known = [*node, *GROUP_KEYS, "preset"] if node is tree else list(node)
        sentences.append(suggest_nearest(field, known))
    if key.startswith("task."):
        sentences.append(f"To pass a further keyword, write +{key}=...")
    return " ".join(sentences)
