"""Put runs beside the figures that a paper published, scored by that paper's protocol.

Published figures are summaries without seeds, so they are never ranked or pooled with runs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.configuration.fields import PathLike, read_yaml
from benchmarl.configuration.presets import fine_tuned_folder
from benchmarl.formatting import format_table
from benchmarl.reporting.estimators import Estimate, estimate_mean
from benchmarl.reporting.grouping import get_task_settings, group_by, label_runs
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.run_selection import select_runs
from benchmarl.reporting.sources import Run, Sources
from benchmarl.reporting.tables import format_estimate
from benchmarl.storage.run_identity import format_label

# A run passes its budget by part of a batch, and its last evaluation still counts.
_BUDGET_MARGIN = 1.01


@dataclasses.dataclass(frozen=True)
class Summary:
    """The results of several seeds, as Papoudakis et al. 2021 summarize them.

    Attributes:
        maximum: The mean over seeds at the evaluation where that mean is highest.
        average: The mean over seeds of each seed's mean over all evaluations.
        seeds: The number of seeds.
        evaluations: The number of evaluations of each seed. More of them favor the maximum.
        frames: The frames at the last of these evaluations.
        maximum_by_seed: The values whose mean is `maximum`. A paper does not give them.
    """

    maximum: Estimate
    average: Estimate
    seeds: int
    evaluations: int
    frames: int
    maximum_by_seed: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class PublishedRow:
    """One algorithm's published result on one task, and a method's result beside it.

    Attributes:
        task: The task's label.
        algorithm: The algorithm's name.
        method: The label of the method, or the algorithm's name if there are no runs of it.
        ours: The summary of the method's runs, or None if there are none.
        published: The paper's summary, or None if the paper lacks the algorithm.
        metric: The metric of both summaries.
        source: The paper and its tables.
        preset: The preset of the method's runs, if they have one.
        seconds: The mean training time of those runs, or NaN if it is unknown.
    """

    task: str
    algorithm: str
    method: str
    ours: Summary | None
    published: Summary | None
    metric: str
    source: str
    preset: str | None = None
    seconds: float = math.nan


def compare_with_published(*sources: PathLike) -> list[PublishedRow]:
    """Return a row for each method and task in `sources` on which figures were published.

    The runs are grouped and selected as in a report, and nothing is written.

    Args:
        *sources: Folders that are searched for runs, or JSON files, such as reference results.

    Raises:
        RecordError: A source does not exist.
    """
    warnings = ReportWarnings()
    found = Sources([Path(source).expanduser() for source in sources], warnings)
    label_runs(found.runs)
    rows = list_published_rows(select_runs(found, None, None, warnings), warnings)
    return [row for row in rows if row.ours is not None]


def list_published_rows(runs: Sequence[Run], warnings: ReportWarnings) -> list[PublishedRow]:
    """Return the rows of the tasks that are the paper's: the methods, and then other algorithms."""
    paper = _read_paper()
    rows: list[PublishedRow] = []
    for task, members in group_by(runs, lambda run: run.task_variant).items():
        if members[0].task not in paper["tasks"]:
            continue
        if reason := _explain_mismatch(members):
            warnings.add_about("Not published", task, reason)
        else:
            rows += _list_rows_of_task(task, members)
    return rows


def summarize_seeds(runs: Sequence[Run], metric: str, budget: float = math.inf) -> Summary | None:
    """Summarize the seeds of one method on one task, by their evaluations within `budget` frames.

    Returns:
        The summary, or None if the seeds have no stretch of training in common.
    """
    series = [_get_series(run, metric) for run in runs]
    if not all(frames.size for frames, _ in series):
        return None
    start, end = max(frames[0] for frames, _ in series), min(frames[-1] for frames, _ in series)
    # Seeds with batches of whole episodes may be evaluated at slightly different frames.
    points = min((frames for frames, _ in series), key=lambda frames: frames[-1])
    margin = (_BUDGET_MARGIN - 1) * end
    points = points[(points >= start - margin) & (points <= budget * _BUDGET_MARGIN)]
    if not points.size:
        return None
    values = np.stack([np.interp(points, *each) for each in series], axis=-1)
    maximum, average = values[values.mean(-1).argmax()], values.mean(0)
    estimates = (Estimate(*map(float, estimate_mean(seeds))) for seeds in (maximum, average))
    sizes = len(runs), len(points), int(points[-1])
    return Summary(next(estimates), next(estimates), *sizes, tuple(maximum.tolist()))


def format_published_table(rows: Sequence[PublishedRow]) -> list[str]:
    """Return the terminal's lines for the rows that have runs, or nothing if there are none."""

    def format_cells(summary: Summary | None) -> list[str]:
        if summary is None:
            return ["", "", ""]
        estimates = (" ".join(format_estimate(x, 2)) for x in (summary.maximum, summary.average))
        return [*estimates, f"{summary.frames:,}"]

    cells = [["Task", "Method", "Maximum", "Average", "Frames"]]
    for (task, algorithm), alike in group_rows(rows).items():
        cells += [[task, row.method, *format_cells(row.ours)] for row in alike if row.ours]
        if alike[0].ours and alike[0].published:
            cells.append([task, f"{algorithm} (published)", *format_cells(alike[0].published)])
    if len(cells) == 1:
        return []
    return [f"The {rows[0].metric} beside that of {rows[0].source}:", format_table(cells)]


def group_rows(rows: Sequence[PublishedRow]) -> dict[tuple[str, str], list[PublishedRow]]:
    """Group rows by their task and algorithm, and so by their published figures."""
    groups: dict[tuple[str, str], list[PublishedRow]] = {}
    for row in rows:
        groups.setdefault((row.task, row.algorithm), []).append(row)
    return groups


@functools.cache
def _read_paper() -> dict[str, Any]:
    return read_yaml(fine_tuned_folder() / "published.yaml")


def _list_rows_of_task(task: str, runs: Sequence[Run]) -> Iterator[PublishedRow]:
    paper = _read_paper()
    metric, source = paper["metric"], paper["source"]
    published = {
        algorithm: Summary(
            _to_estimate(*entry["maximum"]),
            _to_estimate(*entry["average"]),
            paper["seeds"],
            paper["evaluations"],
            entry["frames"],
        )
        for algorithm, entry in paper["tasks"][runs[0].task].items()
    }
    for method, seeds in group_by(runs, lambda run: run.method).items():
        algorithm, theirs = seeds[0].algorithm, published.get(seeds[0].algorithm)
        ours = summarize_seeds(seeds, metric, theirs.frames if theirs else math.inf)
        seconds = statistics.fmean(run.seconds for run in seeds)
        yield PublishedRow(
            task, algorithm, method, ours, theirs, metric, source, seeds[0].preset, seconds
        )
    for algorithm, theirs in published.items():
        if all(run.algorithm != algorithm for run in runs):
            yield PublishedRow(task, algorithm, algorithm, None, theirs, metric, source)


def _to_estimate(mean: float, half_width: float) -> Estimate:
    return Estimate(mean, round(mean - half_width, 2), round(mean + half_width, 2))


def _get_series(run: Run, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a run's frames and finite values, without a final evaluation that repeats the last."""
    frames = run.evaluations.frames
    values = run.evaluations.values.get(metric, frames * np.nan)
    is_kept = np.isfinite(values)
    if len(frames) > 2 and frames[-1] - frames[-2] < (frames[-2] - frames[-3]) / 10:
        is_kept[-1] = False
    return frames[is_kept], values[is_kept]


def _explain_mismatch(runs: Sequence[Run]) -> str:
    """Say why the runs' task is not the paper's, whose options are the packaged ones."""
    run = next((run for run in runs if run.settings), None)
    if run is None:
        return "its options are unknown, so it may not be the paper's task"
    defaults = {f"task.{k}": v for k, v in read_yaml(None, f"task/{run.task}").items()}
    settings = get_task_settings(run)
    if run.family == "lbf" and not settings.get("task.force_coop"):
        settings.setdefault("task.rules", "unknown")  # As for an old subclass of the task.
    changed = {name: value for name, value in settings.items() if value != defaults.get(name)}
    return format_label("it differs from the paper's task in", changed) if changed else ""
