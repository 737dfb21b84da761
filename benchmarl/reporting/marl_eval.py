"""Read results in marl-eval's JSON format.

A file nests environment, task, algorithm and run. A run has one `step_<k>` entry per evaluation,
with a `step_count` and a list of values per metric. Its `absolute_metrics` are the results of the
best policy on fresh episodes.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.errors import RecordError

MAX_MEGABYTES = 200
ABSOLUTE_METRICS = "absolute_metrics"
TRAINING_RETURN = "return_mean"  # EPyMARL's name for the return while exploring.
# These are our name for the return, then Mava's and EPyMARL's, in order of preference.
_RETURN_NAMES = (
    "return",
    "mean_episode_return",
    "episode_return",
    "test_return_mean",
    TRAINING_RETURN,
)
_STEP = re.compile(r"step_\d+")
_MIN_EPISODES_FOR_STANDARD_ERROR = 4


@dataclasses.dataclass
class Evaluations:
    """All evaluations of one run. Arrays are shaped [evaluations], and NaN marks a missing value.

    Attributes:
        frames: The frames collected before each evaluation, in increasing order.
        seconds: The training time before each evaluation.
        values: Each metric's mean over episodes.
        best: Each metric's mean for the best evaluated policy, on fresh episodes.
        return_name: The file's own name for the metric that is called "return" here.
        per_episode_metrics: The metrics that have several values per evaluation.
        standard_errors: The standard error of a typical evaluation's mean, by metric. It is 0 if
            there are too few episodes to estimate it.
    """

    frames: np.ndarray
    seconds: np.ndarray
    values: dict[str, np.ndarray]
    best: dict[str, float]
    return_name: str
    per_episode_metrics: frozenset[str] = frozenset()
    standard_errors: dict[str, float] = dataclasses.field(default_factory=dict)

    def add_metric(self, name: str, weights: Mapping[str, float]) -> None:
        """Add a weighted sum of other metrics, wherever `name` has no value of its own."""
        derived = sum(weight * self.values[metric] for metric, weight in weights.items())
        own = self.values.get(name, np.nan)
        self.values[name] = np.where(np.isnan(own), derived, own)
        for by_metric in (self.best, self.standard_errors):  # Errors add up to an upper bound.
            if weights.keys() <= by_metric.keys():
                by_metric.setdefault(name, sum(w * by_metric[m] for m, w in weights.items()))

    def truncate(self, frames: int) -> Evaluations:
        """Return the evaluations up to `frames`, or a single one of NaN if there was none by then.

        `best` is dropped, because the best policy may be a later one.
        """
        count = np.count_nonzero(self.frames <= frames)
        kept, factor = slice(count or 1), 1 if count else np.nan
        values = {name: curve[kept] * factor for name, curve in self.values.items()}
        return dataclasses.replace(
            self, frames=self.frames[kept], seconds=self.seconds[kept], values=values, best={}
        )


def read_json(path: Path) -> Any:
    """Parse a JSON file in any UTF encoding. Raise `RecordError` if it is damaged or too large."""
    try:
        if (megabytes := path.stat().st_size / 1e6) > MAX_MEGABYTES:
            raise RecordError(
                f"{path} has {megabytes:,.0f} MB, and the limit is {MAX_MEGABYTES} MB. "
                "Split it into smaller files."
            )
        return json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except RecordError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise RecordError(f"{path} is damaged: {error}.") from error


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict. By default, `json` would silently drop all but the last run of one name."""
    if len(merged := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {max(names, key=names.count)!r} appears twice in one object")
    return merged


def iter_nodes(data: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the same as `iter_nodes_as_written`, with the names in lower case."""
    for names, node in iter_nodes_as_written(data):
        yield normalize_names(names), node


def iter_nodes_as_written(
    data: Any, names: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the keys and the value of each node at the depth of a run, and of each leaf above."""
    if len(names) == 4 or not isinstance(data, Mapping):
        yield names, data
    else:
        for name, child in data.items():
            yield from iter_nodes_as_written(child, (*names, name))


def normalize_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names in lower case, without surrounding spaces."""
    return tuple(name.strip().lower() for name in names)


def is_run(node: Any) -> bool:
    """Return whether a node has an evaluation or absolute metrics."""
    names = map(str.lower, node) if isinstance(node, Mapping) else ()
    return any(name == ABSOLUTE_METRICS or _STEP.fullmatch(name) for name in names)


def parse_evaluations(node: Mapping[str, Any]) -> Evaluations:
    """Parse a run's node. Raise `ValueError` if it is not in marl-eval's format."""
    entries = {name.lower(): entry for name, entry in node.items()}
    steps = {name: _parse_entry(name, e) for name, e in entries.items() if _STEP.fullmatch(name)}
    means = [{metric: _mean(values) for metric, values in step.items()} for step in steps.values()]
    for name, step in zip(steps, means, strict=True):
        if not math.isfinite(step.get("step_count", math.nan)):
            raise ValueError(f"the step_count of {name} is missing or is not a number")
    by_frames = {step["step_count"]: step for step in means}  # The last of equal counts is kept.
    means = [by_frames[frames] for frames in sorted(by_frames)]
    metrics = dict.fromkeys(["step_count", "elapsed_time", *(m for step in means for m in step)])
    values = {m: np.array([step.get(m, np.nan) for step in means]) for m in metrics}

    absolute = _parse_entry(ABSOLUTE_METRICS, entries.get(ABSOLUTE_METRICS) or {})
    if _is_best_episode(absolute.get("return"), [step.get("return") for step in steps.values()]):
        absolute = {}
    best = {metric: _mean(episodes) for metric, episodes in absolute.items()}

    episode_lists: dict[str, list[list[Any]]] = {}
    for step in steps.values():
        for metric, episodes in step.items():
            if isinstance(episodes, list) and len(episodes) > 1:
                episode_lists.setdefault(metric, []).append(episodes)
    errors = {metric: _estimate_standard_error(lists) for metric, lists in episode_lists.items()}
    # With rare successes, most evaluations have none, and so no spread. The best policy's further
    # episodes show how much an evaluation of it would vary.
    for metric in errors.keys() & absolute.keys():
        if isinstance(episodes := absolute[metric], list):
            shrinkage = math.sqrt(len(episodes) / len(episode_lists[metric][-1]))
            errors[metric] = max(errors[metric], _estimate_standard_error([episodes]) * shrinkage)

    return_name = next((name for name in _RETURN_NAMES if name in values), "return")
    tables: tuple[dict[str, Any], ...] = values, best, errors
    for by_metric in tables:
        if return_name in by_metric:
            by_metric["return"] = by_metric[return_name]
    frames, seconds = values.pop("step_count"), values.pop("elapsed_time")
    return Evaluations(frames, seconds, values, best, return_name, frozenset(episode_lists), errors)


def _estimate_standard_error(evaluations: list[list[Any]]) -> float:
    """Return the median standard error of about five evaluations. All of them would be slow."""
    errors = []
    for episodes in evaluations[:: max(len(evaluations) // 5, 1)]:
        if len(episodes) >= _MIN_EPISODES_FOR_STANDARD_ERROR and all(map(_is_number, episodes)):
            mean = _mean(episodes)
            squares = sum((x - mean) * (x - mean) for x in episodes if math.isfinite(mean))
            errors.append(math.sqrt(squares / (len(episodes) - 1) / len(episodes)))
    return statistics.median(errors or [0.0])


def _parse_entry(name: str, entry: Any) -> dict[str, Any]:
    """Return one evaluation's values by metric, with the metrics' names in lower case."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"{name} is not an object that maps metric names to values")
    return {metric.strip().lower(): values for metric, values in entry.items()}


def _mean(values: Any) -> float:
    """Return the mean of a number, a list or nested lists. Anything else gives NaN."""
    numbers = values if isinstance(values, list) else [values]
    try:
        if isinstance(numbers[0], list):  # There is one list per agent or per environment.
            return _mean(list(map(_mean, numbers)))
        return math.fsum(map(float, numbers)) / len(numbers)
    except (TypeError, ValueError, IndexError, OverflowError):
        return math.nan


def _is_best_episode(absolute: Any, steps: list[Any]) -> bool:
    """Return whether the absolute return is merely the highest return of any single episode.

    BenchMARL 1.5.2 writes that value, which does not measure any policy.
    """
    if not (isinstance(absolute, list) and len(absolute) == 1):
        return False
    episodes = [episode for step in steps if isinstance(step, list) for episode in step]
    return all(map(_is_number, episodes)) and absolute[0] == max(episodes, default=None)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
