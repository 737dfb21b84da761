"""Choose the runs that a report counts, and warn about each run that is left out or unusual."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from benchmarl.configuration.presets import is_tuned
from benchmarl.errors import RecordError, suggest_nearest
from benchmarl.formatting import format_count
from benchmarl.reporting.grouping import group_by, is_task_setting
from benchmarl.reporting.report_warnings import ReportWarnings, natural_sort_key
from benchmarl.reporting.sources import OTHER_LIBRARY, SHORT_RUN_FRACTION, Run, Sources
from benchmarl.storage.run_identity import to_canonical_json

MIN_RECOMMENDED_SEEDS = 5
_UNFINISHED_STATES = ("running", "stopped", "waiting")


def truncate_runs(runs: Iterable[Run], frames: int) -> None:
    """Change the runs in place as if `frames` had been their budget.

    A run that got that far counts as finished, even if it failed later.
    """
    for run in runs:
        if run.frames >= frames:
            run.state = "finished"
            run.status = dataclasses.replace(run.status, frames=0, seconds=0, error=None)
        run.planned = dataclasses.replace(run.planned, budget=frames)
        run.evaluations = run.evaluations.truncate(frames)


def select_runs(
    sources: Sources, metric: str | None, score: str | None, warnings: ReportWarnings
) -> list[Run]:
    """Return the runs that count, sorted by method, task and seed.

    With None for `metric`, each run needs its `main_metric`.

    Raises:
        RecordError: No run has `metric`.
    """
    runs = sorted(sources.runs, key=lambda run: natural_sort_key(f"{_name_cell(run)} {run.seed}"))
    _warn_of_missing_runs(_drop_references(runs), sources, warnings)
    runs = _drop_duplicates(runs, warnings)
    runs = _drop_unfinished(runs, warnings)
    runs = _drop_without_metric(runs, metric, warnings)
    if score == "best":
        lacking = [run for run in runs if not run.has_best(metric or run.main_metric)]
        text = "its best policy was not evaluated; left out"
        _warn_per_cell(warnings, "No score", lacking, lambda _: text)
        runs = [run for run in runs if run.has_best(metric or run.main_metric)]
    _warn_of_unequal_lengths(_drop_references(runs), warnings)
    _warn_of_histories(runs, warnings)
    _warn_of_few_seeds(_drop_references(runs), warnings)
    _warn_of_untuned_presets(_drop_references(runs), warnings)
    _warn_of_unknown_settings(runs, warnings)
    played = [run for run in runs if run.task.startswith("external/")]
    text = "its scores are those of the clients' episodes in training, which include exploration"
    _warn_per_cell(warnings, "Not evaluated", played, lambda _: text)
    return runs


def count_lost_seeds(sources: Sources, counted: Sequence[Run]) -> dict[tuple[str, str], int]:
    """Return how many seeds were planned or started but are not counted, by method and task."""
    lost = {}
    for cell, runs in group_by(sources.runs, lambda run: (run.method, run.task_variant)).items():
        absent = (sources.absent_seeds.get(run.identity, ()) for run in runs)
        lost[cell] = {run.seed for run in runs}.union(*absent)
    for run in counted:
        lost[run.method, run.task_variant].discard(run.seed)
    return {cell: len(seeds) for cell, seeds in lost.items()}


def describe_accepted_changes(run: Run) -> str:
    """List the changes of code or settings that were accepted when the run was resumed."""
    return "; ".join(
        f"accepted at {frames:,} frames: {', '.join(changes)}"
        for frames, changes in run.accepted_changes
    )


def _name_cell(run: Run) -> str:
    return f"{run.method} on {run.task_variant}"


def _warn_per_cell(
    warnings: ReportWarnings, kind: str, runs: Iterable[Run], describe: Callable[[Run], str]
) -> None:
    """Warn about each run. Seeds of one cell that have the same text share one warning."""
    for (cell, text), seeds in group_by(runs, lambda run: (_name_cell(run), describe(run))).items():
        warnings.add_for_seeds(kind, cell, [run.seed for run in seeds], text)


def _drop_references(runs: Sequence[Run]) -> list[Run]:
    """Drop the reference results, to which the user can add neither seeds nor frames."""
    return [run for run in runs if not run.is_reference]


def _drop_duplicates(runs: Sequence[Run], warnings: ReportWarnings) -> list[Run]:
    """Keep the longest finished run of each method, task and seed."""
    kept = []
    for (cell, seed), repeats in group_by(runs, lambda run: (_name_cell(run), run.seed)).items():
        # Choosing by score would favor a method whose seed was run twice.
        chosen = max(repeats, key=lambda run: (run.state in ("finished", "unknown"), run.frames))
        kept.append(chosen)
        if others := ", ".join(str(run.path) for run in repeats if run is not chosen):
            text = f"{chosen.path} is used instead of {others}"
            warnings.add_for_seeds("Duplicate", cell, [seed], text)
    return kept


def _drop_unfinished(runs: Sequence[Run], warnings: ReportWarnings) -> list[Run]:
    """Drop failed runs, and unfinished ones unless no run has finished.

    A run without a status file is taken to be unfinished if it is shorter than its cell's median.
    """
    median_frames = {
        cell: statistics.median_high(run.frames for run in seeds)
        for cell, seeds in group_by(runs, _name_cell).items()
    }
    failed = [run for run in runs if run.state == "failed"]
    unfinished = [run for run in runs if run.state in _UNFINISHED_STATES]
    short = [
        run
        for run in runs
        if run.state == "unknown"
        and run.frames < SHORT_RUN_FRACTION * median_frames[_name_cell(run)]
    ]
    dropped, treatment = {*failed, *unfinished, *short}, "left out"
    if len(dropped) == len(runs) and unfinished:
        dropped, treatment = set(failed), "counted, since no run has finished"
    _warn_per_cell(
        warnings,
        "Failed",
        failed,
        lambda run: f"left out, at {run.frames:,} frames. {run.status.error}",
    )
    _warn_per_cell(
        warnings,
        "Short",
        unfinished,
        lambda run: f"{run.state} at {run.frames:,} of {run.status.budget:,} frames; {treatment}",
    )
    _warn_per_cell(
        warnings,
        "Short",
        short,
        lambda run: f"{run.frames:,} frames of {median_frames[_name_cell(run)]:,}; left out",
    )
    _warn_per_cell(
        warnings,
        "Failed",
        [run for run in runs if run.state == "finished" and run.status.error],
        lambda run: f"it could not be extended. {run.status.error}",
    )
    return [run for run in runs if run not in dropped]


def _drop_without_metric(
    runs: Sequence[Run], metric: str | None, warnings: ReportWarnings
) -> list[Run]:
    """Drop the runs whose last evaluation has no finite value of `metric`."""
    known = {name for run in runs for name in run.evaluations.values}
    names = {run: metric or run.main_metric for run in runs}
    if known and known.isdisjoint(names.values()):
        name = names[runs[0]]
        raise RecordError(f"No run has the metric {name!r}. {suggest_nearest(name, known)}")
    gaps = {run: ~np.isfinite(run.evaluations.values.get(names[run], [np.nan])) for run in runs}
    lacking = [run for run in runs if gaps[run][-1]]
    _warn_per_cell(
        warnings, "No score", lacking, lambda run: f"no finite {names[run]} at the end; left out"
    )
    kept = [run for run in runs if not gaps[run][-1]]
    _warn_per_cell(
        warnings,
        "Gaps",
        [run for run in kept if gaps[run].any()],
        lambda run: f"skipped {format_count(gaps[run].sum(), 'evaluation')} without {names[run]}",
    )
    return kept


def _warn_of_missing_runs(runs: Sequence[Run], sources: Sources, warnings: ReportWarnings) -> None:
    """Warn of holes in the grid of methods, tasks and seeds.

    `Sources` has already warned of the runs that a sweep planned and that have no results.
    """
    already_reported = {
        (each.pair, to_canonical_json(each.settings), str(each.seed)) for each in sources.absent
    }
    cells = group_by(runs, _name_cell)
    seeds = {cell: frozenset(run.seed for run in members) for cell, members in cells.items()}
    seed_sets = set(seeds.values())
    for cell, (run, *_) in cells.items():
        # Cells that share one seed were probably meant to share all of their seeds.
        expected = frozenset().union(*(other for other in seed_sets if other & seeds[cell]))
        key = run.planned.pair, to_canonical_json(run.planned.settings)
        if missing := {s for s in expected - seeds[cell] if (*key, s) not in already_reported}:
            warnings.add_for_seeds("Missing", cell, missing, "other runs have that seed")

    example_by_task = {run.task_variant: run for run in runs}
    for method, members in group_by(runs, lambda run: run.method).items():
        for task, example in example_by_task.items():
            pair = f"{members[0].algorithm} on {example.task}"
            if f"{method} on {task}" in cells or pair in sources.skipped:
                continue
            settings = {
                **{k: v for k, v in members[0].planned.settings.items() if not is_task_setting(k)},
                **{k: v for k, v in example.planned.settings.items() if is_task_setting(k)},
            }
            key = pair, to_canonical_json(settings)
            if missing := {r.seed for r in members if (*key, r.seed) not in already_reported}:
                warnings.add_for_seeds("Missing", f"{method} on {task}", missing, "not run")


def _warn_of_unequal_lengths(runs: Sequence[Run], warnings: ReportWarnings) -> None:
    """Warn of counted runs that are shorter than their budget or than the task's longest run."""
    tasks = group_by(runs, lambda run: run.task_variant)
    longest = {task: max(run.frames for run in members) for task, members in tasks.items()}
    expected = {run: max(longest[run.task_variant], run.planned.budget) for run in runs}
    short = [run for run in runs if run.frames < SHORT_RUN_FRACTION * expected[run]]
    cells = group_by(short, _name_cell)

    def describe(run: Run) -> str:
        ends = sorted(each.frames for each in cells[_name_cell(run)])
        frames = " to ".join(dict.fromkeys(f"{ends[i]:,}" for i in (0, -1)))
        return f"ended at {frames} frames of {expected[run]:,}; counted as it ended"

    _warn_per_cell(warnings, "Short", short, describe)


def _warn_of_histories(runs: Sequence[Run], warnings: ReportWarnings) -> None:
    """Warn of runs that a fresh run with the same settings might not reproduce."""
    extended = [run for run in runs if run.status.unlike_fresh]
    _warn_per_cell(warnings, "Extended", extended, _describe_extension)
    changed = [run for run in runs if run.accepted_changes]
    _warn_per_cell(warnings, "Changed", changed, describe_accepted_changes)
    in_doubt = [run for run in runs if run.status.doubt]
    _warn_per_cell(warnings, "In doubt", in_doubt, lambda run: f"{run.status.doubt}")
    _warn_per_cell(
        warnings,
        "Unknown code",
        [run for run in runs if run.has_assumed_code],
        lambda _: "no fingerprint of its code is recorded; counted with the other seeds",
    )


def _describe_extension(run: Run) -> str:
    status = run.status
    return (
        f"started with a budget of {status.first_budget:,} frames, which set its "
        f"{' and '.join(status.unlike_fresh)}. A fresh run of {status.budget:,} frames would differ"
    )


def _warn_of_few_seeds(runs: Sequence[Run], warnings: ReportWarnings) -> None:
    counts = {cell: len(seeds) for cell, seeds in group_by(runs, _name_cell).items()}
    names_by_count = collections.defaultdict(list)
    for method, members in group_by(runs, lambda run: run.method).items():
        own = {cell: counts[cell] for cell in map(_name_cell, members)}
        if len(own) > 1 and len(set(own.values())) == 1:
            own = {method: max(own.values())}
        for name, count in own.items():
            names_by_count[count].append(name)
    if len(names_by_count) == 1 and len(counts) > 1:
        names_by_count[max(counts.values())] = ["every method on every task"]
    few = sorted(count for count in names_by_count if count < MIN_RECOMMENDED_SEEDS)
    if not few:
        return
    parts = [f"{format_count(n, 'seed')} of {'; '.join(names_by_count[n])}. " for n in few]
    if few[0] == 1:
        effect = "One seed gives no confidence interval"
    else:
        effect = "With so few seeds, bootstrap intervals are too narrow"
    advice = f"{effect}: use at least {MIN_RECOMMENDED_SEEDS}, or better 10."
    warnings.add("Too few seeds", "".join(parts) + advice)


def _warn_of_untuned_presets(runs: Sequence[Run], warnings: ReportWarnings) -> None:
    for run in (run for run in runs if run.has_tuned_preset):
        settings = run.settings or {}
        models = [settings[section] for section in ("model", "critic_model")]
        continuous = settings.get("experiment.prefer_continuous_actions", True)
        if not is_tuned(run.algorithm, run.task, models, prefers_continuous=continuous):
            text = "its preset was tuned for another algorithm, model, action type or task family"
            warnings.add_about("Untuned", _name_cell(run), text)


def _warn_of_unknown_settings(runs: Sequence[Run], warnings: ReportWarnings) -> None:
    foreign = (run for run in runs if run.origin == OTHER_LIBRARY)
    if methods := group_by(foreign, lambda run: run.method):
        warnings.add(
            "Unknown settings",
            f"{'; '.join(methods)}: no settings are recorded, so runs with the same name (in any "
            "letter case) are taken to differ only in their seed. If their settings differ, pass "
            "each setting's folder or file as a separate source.",
        )
