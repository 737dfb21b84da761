"""Search spaces: the range of each setting, in Hydra's notation for sweeps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.types import Override, RangeSweep

from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.configuration.overrides import parse_overrides
from benchmarl.configuration.presets import PRESET_KEY
from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.experiment.dotted_fields import Field
from benchmarl.experiment.preset_files import flatten_sections, is_plain, to_plain
from benchmarl.storage.run_identity import to_canonical_json

_NOTATION = "Write interval(A,B), tag(log,interval(A,B)), range(A,B) or a list of values."
_INTEGER_TYPES = (int, int | None, "int", "int | None")


@dataclasses.dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, both included. With a `step`, they are whole numbers."""

    low: float
    high: float
    is_log: bool = False
    step: int | None = None

    def __str__(self) -> str:
        if self.step is not None and self.step > 1:
            return f"range({self.low},{self.high + 1},{self.step})"
        text = f"interval({self.low:.10g},{self.high:.10g})"
        return f"tag(log,{text})" if self.is_log else text

    def __contains__(self, value: Any) -> bool:
        is_inside = type(value) in (int, float) and self.low <= value <= self.high
        return is_inside and (self.step is None or (value - self.low) % self.step == 0)

    @property
    def extremes(self) -> list[Any]:
        """The values that have to be checked for all of them to be allowed."""
        return [self.low, self.high]

    def round(self, value: float) -> float:
        """Keep the three digits of a value that matter, so that a preset is easy to read."""
        if self.step is not None:
            return value
        width = min(self.high - self.low, value) if self.is_log else self.high - self.low
        return min(max(round(value, 2 - math.floor(math.log10(width))), self.low), self.high)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A list of values."""

    values: list[Any]

    @property
    def is_ordered(self) -> bool:
        """Whether the values are rising or falling numbers, so that neighbors are alike."""
        are_numbers = all(type(value) in (int, float) for value in self.values)
        return are_numbers and sorted(self.values) in (self.values, self.values[::-1])

    def __str__(self) -> str:
        return f"choice({','.join(map(format_value, self.values))})"

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    @property
    def extremes(self) -> list[Any]:
        """The values that have to be checked for all of them to be allowed."""
        return self.values


Space = dict[str, Interval | Choice]


def parse_space(ranges: Mapping[str, Any], fields: Mapping[str, Field]) -> Space:
    """Return the space that `ranges` describe, under dotted names or in nested mappings.

    Args:
        ranges: For each setting, a list of values, or a text such as `interval(0.9,0.99)`.
        fields: The fields of the run's configs, by dotted name.

    Raises:
        ConfigError: If a setting cannot be searched, or its range cannot be read.
    """
    space: Space = {}
    for key, given in flatten_sections(ranges, fields):
        if key not in fields:
            is_task = key.partition(".")[0] == "task"
            hint = "A study leaves the task as it is." if is_task else suggest_nearest(key, fields)
            raise ConfigError(f"{key} is not a setting that can be searched. {hint}")
        if key == PRESET_KEY or is_runtime_only(key):
            raise ConfigError(f"{key} has to be the same in all trials. Give it one value.")
        space[key] = _parse_range(key, given, fields[key])
    return space


def format_value(value: Any) -> str:
    """Format a setting's value as it is typed on the command line."""
    return to_canonical_json(value).replace('"', "")


def _parse_range(key: str, given: Any, field: Field) -> Interval | Choice:
    if isinstance(given, list | tuple | range):
        return _make_choice(key, to_plain(list(given)))
    override = parse_overrides([f"{key}={given}"])[0] if isinstance(given, str) else None
    if override is not None and override.is_interval_sweep():
        return _make_interval(key, override, field)
    if override is None or not override.is_discrete_sweep():
        raise ConfigError(f"The range of {key} is {given!r}. {_NOTATION}")
    sweep: Any = override.value()
    if isinstance(sweep, RangeSweep) and isinstance(whole := sweep.range(), range) and whole[1:]:
        low, high = sorted((whole[0], whole[-1]))
        return Interval(low, high, step=abs(whole.step))
    texts = override.sweep_string_iterator()
    return _make_choice(key, [parse_overrides([f"key={text}"])[0].value() for text in texts])


def _make_interval(key: str, override: Override, field: Field) -> Interval:
    sweep: Any = override.value()
    low, high, is_log = sweep.start, sweep.end, "log" in sweep.tags
    if sweep.tags - {"log"}:
        raise ConfigError(f"The range of {key} has a tag other than log. {_NOTATION}")
    if not (0 if is_log else -math.inf) < low < high < math.inf:
        rule = "0 < A < B" if is_log else "A < B"
        raise ConfigError(f"The range of {key} is from {low:g} to {high:g}, but needs {rule}.")
    if type(low) is int or field.annotation in _INTEGER_TYPES:
        if low % 1 or high % 1:
            raise ConfigError(f"{key} is a whole number, so the ends of its range have to be too.")
        return Interval(int(low), int(high), is_log, step=1)
    return Interval(low, high, is_log)


def _make_choice(key: str, values: list[Any]) -> Choice:
    if not values or not is_plain(values):
        raise ConfigError(
            f"The range of {key} is {values!r}. It needs at least one value, and can hold numbers, "
            "texts, classes, and lists or mappings of those."
        )
    return Choice([value for i, value in enumerate(values) if value not in values[:i]])
