"""Parses command-line overrides such as `experiment.lr=3e-4`, as people type them.

Hydra's grammar is stricter than a user's intent: it rejects accents in a path, `3e6` for an
integer, and new keys in a dictionary. `normalize_overrides` rewrites such arguments for it.
"""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import OverrideParseException

from benchmarl.configuration.limits import MAX_RUNS, check_run_count
from benchmarl.configuration.presets import PRESETS
from benchmarl.configuration.registry import list_choices
from benchmarl.errors import ConfigError

# Keys that choose a YAML file, and the pattern of those that choose a layer of a sequence model.
GROUP_KEYS = ("algorithm", "task", "model", "model@critic_model")
LAYER_KEY = r"model/layers@(\w+)\.layers\.\w+"
MULTIRUN_FLAGS = {"-m", "--multirun"}

_PATH_KEYS = {
    f"experiment.{name}" for name in ("save_folder", "restore_file", "run_name", "record_to")
}
_PATH_OR_COLLECTION_KEYS = {"experiment.init_from", "experiment.offline_data"}
_NAME_LIST_KEYS = {"experiment.frozen_groups", "experiment.record_episodes"}
_OPPONENTS_KEY = r"experiment\.(evaluation_)?opponents"
_FREE_MAPPING_KEY = rf"[\w.]+_(kwargs|overrides)|task\.group_map|{_OPPONENTS_KEY}"
# A mapping with a character that Hydra does not allow in a key, such as a quote or an accent.
_MAPPING_WITH_UNUSUAL_KEY = r"\{[^{}]*([^\w{}:,./ -]|[^\0-~])[^{}]*\}"
_QUOTES = "'\""


def extract_flag(arguments: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """Return the values of a flag (`NAME VALUE` or `NAME=VALUE`), and the other arguments."""
    values, others, remaining = [], [], iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in names:
            others.append(argument)
        elif value := value if equals else next(remaining, ""):
            values.append(value)
        else:
            raise ConfigError(f"{name} needs a value.")
    return values, others


def normalize_overrides(arguments: Sequence[str]) -> list[str]:
    """Rewrite overrides in Hydra's grammar. With `-m` among them, commas separate sweep values."""
    is_sweep = bool(MULTIRUN_FLAGS & set(arguments))
    return [_normalize(argument, is_sweep) for argument in arguments]


def _normalize(argument: str, is_sweep: bool) -> str:
    key, _, value = argument.partition("=")
    values = value.split(",") if is_sweep else [value]
    is_opponent = re.fullmatch(rf"{_OPPONENTS_KEY}\.\w+", key)

    # Short forms of keys.
    if key == "preset":
        return _normalize(f"experiment.{argument}", is_sweep)
    if key == "critic_model" and not value.startswith("{"):
        key = "model@critic_model"
    # These mappings take any key, so a new one is not a typing error.
    if (is_opponent or re.fullmatch(_FREE_MAPPING_KEY, key)) and value.startswith("{"):
        return f"++{argument}"
    # One name stands for a list of one.
    if key in _NAME_LIST_KEYS and value[:1] != "[":
        return f"{key}={','.join(f'[{name}]' for name in values)}"
    if key == "experiment.offline_data" and re.fullmatch(_MAPPING_WITH_UNUSUAL_KEY, value):
        return f"{key}={_convert_to_pairs(value)}"
    # The names of YAML files may be typed in any case, as in algorithm=MAPPO.
    if key in GROUP_KEYS or re.fullmatch(rf"\+?{LAYER_KEY}", key):
        known = list_choices(key.lstrip("+").partition("@")[0])
        names = (name.lower() if name.lower() in known else name for name in value.split(","))
        if is_sweep:  # A pattern stands for the names that it matches, as in task=bsuite/*.
            names = (match for name in names for match in fnmatch.filter(known, name) or [name])
        return f"{key}={','.join(names)}"
    # A path may contain accents, brackets and commas, and may look like a number.
    is_path = key in _PATH_KEYS or (key in _PATH_OR_COLLECTION_KEYS and value[:1] not in "[{")
    if key == "experiment.preset" and (value[:1] in _QUOTES or value.startswith("choice(")):
        return argument
    if key == "experiment.preset":  # A list may mix paths with names, and with null.
        names = (n if n.lower() in ("null", *PRESETS) else quote(n) for n in values)
        return f"{key}={','.join(names)}"
    if (is_path or is_opponent) and value[:1] not in _QUOTES and value.lower() != "null":
        prefix = "++" if is_opponent else ""
        return f"{prefix}{key}={','.join(map(quote, values))}"
    # An integer may be written in scientific notation, as in 3e6.
    if any(map(_is_scientific_integer, values)) and all(map(_is_number, values)):
        numbers = (str(int(float(n))) if _is_scientific_integer(n) else n for n in values)
        return f"{key}={','.join(numbers)}"
    return argument


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[\d_.eE+-]+", text) is not None


def _is_scientific_integer(text: str) -> bool:
    return re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", text) is not None and float(text).is_integer()


def _convert_to_pairs(mapping: str) -> str:
    """Rewrite `{path: weight, ...}` as `[['path', weight], ...]`, where paths can be quoted."""
    pairs = re.findall(r"""\s*('[^']*'|"[^"]*"|[^,]+?)\s*:([^,:]+)(?:,|$)""", mapping[1:-1])
    items = (f"[{quote(path.strip(_QUOTES))},{weight}]" for path, weight in pairs)
    return f"[{','.join(items)}]"


def quote(text: str) -> str:
    """Quote and escape a string for Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def parse_value(argument: str) -> Any:
    """Return the value that the override `KEY=VALUE` assigns."""
    return parse_overrides([_normalize(argument, is_sweep=False)])[0].value()


def has_several_values(argument: str) -> bool:
    """Return whether an override has several values, or a range."""
    return parse_overrides([_normalize(argument, is_sweep=True)])[0].is_sweep_override()


def parse_overrides(arguments: list[str]) -> list[Override]:
    """Parse overrides that are in Hydra's own grammar."""
    try:
        return OverridesParser.create().parse_overrides(arguments)
    except OverrideParseException as error:
        raise make_syntax_error(error) from error


def make_syntax_error(error: OverrideParseException) -> ConfigError:
    """Return an error that says how to write the override that Hydra could not parse."""
    reason = str(error).strip().splitlines()[0]
    return ConfigError(
        f"{error.override!r} cannot be read ({reason}). Write KEY=VALUE with no space, and quote "
        "a value with unusual characters: \"KEY='VALUE'\"."
    )


def parse_experiment_patch(arguments: Sequence[str]) -> dict[str, Any]:
    """Return `experiment.FIELD=VALUE` arguments as a dictionary of values by field."""
    patch: dict[str, Any] = {}
    allowed = r"experiment(\.\w+){1,2}=.*"
    for argument in arguments:
        if not re.fullmatch(allowed, argument, re.DOTALL):
            raise ConfigError(
                f"{argument!r} is not of the form experiment.FIELD=VALUE. To change anything "
                "else in training, repeat the run's command with experiment.restore_file=RUN."
            )
        patch[argument.partition("=")[0].removeprefix("experiment.")] = parse_value(argument)
    return patch


def parse_sweep_axes(arguments: Sequence[str]) -> list[list[str]]:
    """Return the axes of a grid: for each `KEY=A,B`, the overrides `KEY=A` and `KEY=B`.

    Raises:
        ConfigError: If an override does not list its values, or the grid is too large.
    """
    arguments = [_normalize(argument, is_sweep=True) for argument in arguments]
    for override in parse_overrides(arguments):
        if override.is_interval_sweep() or override.value_type == ValueType.GLOB_CHOICE_SWEEP:
            raise ConfigError(
                f"{override.input_line!r} does not list its values. Write A,B,C or range(0,5)."
            )
        if override.is_range_sweep() and not any(override.sweep_string_iterator()):
            raise ConfigError(f"{override.input_line!r} has no value: a range omits its end.")
    return [normalize_overrides(axis) for axis in expand_overrides(arguments)]


def expand_overrides(arguments: list[str]) -> list[list[str]]:
    """Expand each normalized override into one for each of its values.

    An override whose values cannot be listed, such as an interval for Optuna, is left out.
    """
    axes = []
    for override in parse_overrides(arguments):
        if override.is_discrete_sweep():
            key = str(override.input_line).partition("=")[0]
            values = itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1)
            axes.append([f"{key}={value}" for value in values])
        elif not override.is_sweep_override():
            axes.append([str(override.input_line)])
    check_run_count({axis[0].partition("=")[0]: len(axis) for axis in axes if axis})
    return axes


def find_dotted_keys(tree: dict[str, Any]) -> Iterator[str]:
    """Yield the dotted key of every node in nested dictionaries, inner nodes included."""
    for key, value in tree.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{name}" for name in find_dotted_keys(value))
