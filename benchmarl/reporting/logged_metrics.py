"""Read the metrics that runs logged while they trained, as curves against frames."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarl.errors import suggest_nearest
from benchmarl.reporting.analysis import Analysis
from benchmarl.reporting.curves import Curve, average_over_seeds
from benchmarl.reporting.sources import OURS, Run

MAX_POINTS = 100  # A longer series is averaged within this many windows.
_SECTIONS = ("train", "collection", "eval", "timers")
_FRAMES = "counters_total_frames"


def compute_logged_curves(analysis: Analysis, name: str) -> dict[tuple[str, str], dict[str, Curve]]:
    """Return a metric's curves by task and group, and by method.

    A method is left out if one of its seeds lacks the metric. The group is "" unless the metric
    was logged for several.
    """
    curves: dict[tuple[str, str], dict[str, Curve]] = collections.defaultdict(dict)
    for task in analysis.tasks:
        for method in analysis.methods:
            runs = analysis.cells.get((method, task), ())
            seeds = [_read_metric(run, name, analysis.options.frames) for run in runs]
            for group in seeds[0] if seeds else ():
                if all(group in each for each in seeds):
                    curves[task, group][method] = average_over_seeds([s[group] for s in seeds])
    return dict(curves)


def explain_missing_metric(runs: Iterable[Run], name: str) -> str:
    """Say that there is no curve of a metric, and suggest others."""
    known = set()
    for run in runs:
        known |= {*run.logged, *run.evaluations.values}
        for stem in _list_files(run):
            known.add(re.sub(f"^train_({'|'.join(map(re.escape, run.groups))})_", "", stem))
    text = f"No method has logged {name!r} on all of its seeds."
    if name in known:
        return text
    return f"{text} {suggest_nearest(name.rpartition('/')[2], known)}"


def _read_metric(run: Run, name: str, frames: int | None) -> dict[str, np.ndarray]:
    """Return the finite points of a metric up to `frames` by group, each shaped [2, points]."""
    found = _read_our_files(run, name)
    if not found and name in run.logged:
        found = {"": run.logged[name]}
    if not found and name.lower() in run.evaluations.values:
        found = {"": np.stack([run.evaluations.frames, run.evaluations.values[name.lower()]])}
    kept = {
        group: series[:, np.isfinite(series).all(0) & (series[0] <= (frames or np.inf))]
        for group, series in found.items()
    }
    return {group: _average_in_windows(series) for group, series in kept.items() if series.size}


def _read_our_files(run: Run, name: str) -> dict[str, np.ndarray]:
    """Read a metric such as `train/agents/entropy`, which may omit its group or its section too."""
    files = _list_files(run)
    if _FRAMES not in files:
        return {}
    name = name.strip("/").replace("/", "_").lower()
    section, _, rest = name.partition("_")
    choices = [{"": name}]
    if section in _SECTIONS:
        choices.append({group: f"{section}_{group}_{rest}" for group in run.groups})
    if name not in run.evaluations.values:  # By itself, such a name means the evaluation's metric.
        for section in _SECTIONS:
            choices.append({group: f"{section}_{group}_{name}" for group in run.groups})
            choices.append({"": f"{section}_{name}"})
    for stems in choices:
        if paths := {group: files[stem] for group, stem in stems.items() if stem in files}:
            # The first column of every file counts iterations.
            frames = _read_rows(files[_FRAMES])
            found = {}
            for group, path in paths.items():
                points = [
                    (frames[i], value) for i, value in _read_rows(path).items() if i in frames
                ]
                found[group if len(run.groups) > 1 else ""] = np.reshape(points, (-1, 2)).T
            return found
    return {}


def _list_files(run: Run) -> dict[str, Path]:
    """Return the files of the CSV logger, by their names in lower case."""
    files = run.path.with_suffix("").glob("scalars/*.csv") if run.origin == OURS else ()
    return {file.stem.lower(): file for file in files}


def _read_rows(path: Path) -> dict[int, float]:
    """Return the values by step. A line that is still being written is skipped."""
    text = path.read_text(encoding="utf-8", errors="replace")
    rows = re.findall(r"^(\d+),(-?\d+\.?\d*(?:e[+-]?\d+)?)\n", text, flags=re.MULTILINE)
    return dict(sorted((int(step), float(value)) for step, value in rows))


def _average_in_windows(series: np.ndarray) -> np.ndarray:
    if series.shape[1] <= MAX_POINTS:
        return series
    return np.stack([part.mean(1) for part in np.array_split(series, MAX_POINTS, axis=1)], axis=1)
