"""Decide by which metric each task is ranked, and keep means over agents apart from sums.

Our "return" has always been a mean over agents. Older runs therefore get their summed return by an
exact conversion, wherever their settings give the number of agents.
"""

from __future__ import annotations

from collections.abc import Sequence

from benchmarl.main_metric import RETURN, SUMMED_RETURN
from benchmarl.reporting.grouping import group_by
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Run

# EPyMARL trains on the sum of the agents' rewards, and reports that under these names.
_NAMES_OF_SUMS = ("test_return_mean", "return_mean")


def choose_main_metrics(
    runs: Sequence[Run], requested: str | None, warnings: ReportWarnings
) -> None:
    """Give the labeled runs of each task one `main_metric`, which all of them have.

    Runs whose return may be on another scale than the others' become a task of their own.

    Args:
        runs: The runs, which are changed in place.
        requested: The metric that the user asked for, or None for each task's own.
        warnings: Receives what was converted or kept apart.
    """
    for task, members in group_by(runs, lambda run: run.task_variant).items():
        main = next((run.main_metric for run in members if run.main_metric != RETURN), RETURN)
        if main == SUMMED_RETURN:
            members = _separate_scales(task, members, requested or main, warnings)
        elif lacking := [run for run in members if main not in run.evaluations.values]:
            if main != RETURN and requested is None:
                text = f"it is ranked by return, because runs of {_name(lacking)} have no {main}"
                warnings.add_about("Other metric", task, text)
            main = RETURN
        if main == RETURN and requested in (None, RETURN):
            members = _separate_scales(task, members, RETURN, warnings)
        for run in members:
            run.main_metric = main


def _separate_scales(
    task: str, runs: Sequence[Run], metric: str, warnings: ReportWarnings
) -> list[Run]:
    """Return the runs that can be compared in `metric`, and move the others to another task."""
    sums = [run for run in runs if run.evaluations.return_name in _NAMES_OF_SUMS]
    if metric == SUMMED_RETURN:
        for run in sums:
            run.evaluations.add_metric(SUMMED_RETURN, {RETURN: 1})
        if sums:
            text = f"the return of {_name(sums)} is read as a sum over agents, as EPyMARL writes it"
            warnings.add_about("Converted", task, text)
        apart = [run for run in runs if SUMMED_RETURN not in run.evaluations.values]
        reason = f"cannot be converted to a sum over agents. If it is one, name it {SUMMED_RETURN}"
    else:
        apart = sums if metric == RETURN else []
        reason = "is a sum over agents, as EPyMARL writes it, and the others are means"
    for run in apart:
        run.main_metric = RETURN
        if len(apart) < len(runs):
            run.task_variant = f"{task} (return as written)"
    if 0 < len(apart) < len(runs):
        warnings.add_about("Kept apart", task, f"the return of {_name(apart)} {reason}")
    return [run for run in runs if run not in apart]


def _name(runs: Sequence[Run]) -> str:
    return "; ".join(dict.fromkeys(run.method for run in runs))
