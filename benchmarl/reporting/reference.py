"""Read and write the packaged reference results.

A reference result is one run in marl-eval's JSON format. It has the means of the return and of the
main metric in place of single episodes, and a `made_with` entry with the run's config and platform.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.configuration.presets import fine_tuned_folder, is_tuned
from benchmarl.formatting import format_count
from benchmarl.main_metric import RETURN
from benchmarl.reporting import marl_eval
from benchmarl.reporting.grouping import get_task_settings
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import MADE_WITH, Run, Sources, read_saved_config
from benchmarl.storage.run_identity import (
    SECTIONS,
    find_distinguishing_settings,
    format_label,
    to_canonical_json,
)

_DECIMALS = 5


def get_reference_folder() -> Path:
    """Return the folder of the packaged reference results."""
    return fine_tuned_folder() / "reference"


def load_reference_runs() -> list[Run]:
    """Read all packaged reference results."""
    return Sources([get_reference_folder()], ReportWarnings()).runs


def select_references(
    runs: Sequence[Run], metric: str | None, warnings: ReportWarnings
) -> list[Run]:
    """Return the reference results on the same tasks as `runs`, marked as such.

    The task's settings must match too, because other settings give returns on another scale.
    """
    references = load_reference_runs()
    known = sorted({name for each in references for name in each.evaluations.values})
    if metric is not None:
        references = [each for each in references if metric in each.evaluations.values]
    if not references:
        names = f"metric{'s' if len(known) > 1 else ''} {', '.join(known)}"
        warnings.add("No reference", f"the reference results have only the {names}, not {metric}.")
        return []
    settings = {run: to_canonical_json(get_task_settings(run)) for run in (*runs, *references)}

    def has_same_task(run: Run, reference: Run) -> bool:
        has_same_settings = settings[run] == settings[reference] or not run.settings
        return run.task == reference.task and has_same_settings

    for run in runs:
        if not any(has_same_task(run, reference) for reference in references):
            warnings.add_about("No reference", run.task, _explain_mismatch(run, references))
    chosen = [each for each in references if any(has_same_task(run, each) for run in runs)]
    for reference in chosen:
        reference.is_reference = True
        if any(run.hardware != reference.hardware for run in runs):
            reference.evaluations.seconds = reference.evaluations.seconds * np.nan
    if chosen:
        seeds = format_count(len({run.seed for run in chosen}), "seed")
        presets = " and ".join(sorted({f"preset={run.preset}" for run in chosen}))
        with_tuned = (run for run in chosen if run.has_tuned_preset)
        untuned = sorted({r.algorithm for r in with_tuned if not is_tuned(r.algorithm, r.task)})
        caveat = f"{', '.join(untuned)}: not tuned, but given a similar algorithm's settings. "
        warnings.add(
            "Reference",
            f"methods marked (reference) are packaged runs of {presets}, with {seeds} each. "
            f"{caveat if untuned else ''}"
            "Their training times are shown only if your runs used the same hardware.",
        )
    return chosen


def _explain_mismatch(run: Run, references: Sequence[Run]) -> str:
    reference = next((each for each in references if each.task == run.task), None)
    if reference is None:
        tasks = ", ".join(sorted({each.task for each in references}))
        return f"there are reference results only for {tasks}"
    settings, _ = find_distinguishing_settings(list(map(get_task_settings, (reference, run))))
    return format_label("its references have other settings:", settings).rstrip(":")


def extract_results(run: Run) -> dict[str, Any]:
    """Return the reproducible part of a reference result: frames and rounded means."""
    evaluations = run.evaluations
    metrics = [name for name in (RETURN, run.main_metric) if name in evaluations.values]
    steps = {
        f"step_{i}": {"step_count": int(frames)}
        | {name: round(float(evaluations.values[name][i]), _DECIMALS) for name in metrics}
        for i, frames in enumerate(evaluations.frames)
    }
    best = {name: round(evaluations.best[name], _DECIMALS) for name in metrics}
    return steps | {marl_eval.ABSOLUTE_METRICS: best}


def format_reference(run: Run) -> str:
    """Return the JSON text of a reference result, from one of our finished runs."""
    node, saved = extract_results(run), read_saved_config(run.path.parent)
    for step, seconds in zip(node.values(), np.round(run.evaluations.seconds, 1), strict=False):
        step["elapsed_time"] = float(seconds)
    config = {section: saved[section] for section in ("seed", *SECTIONS)}
    # These fields would publish paths of the machine that made the run.
    config["experiment"]["fields"] |= dict.fromkeys(("save_folder", "run_name", "restore_file"))
    node[MADE_WITH] = {
        "platform": run.status.platform,
        "main_metric": run.status.main_metric,
        "n_agents": run.status.n_agents,
        "config": config,
    }
    environment, task = run.task.split("/")
    return json.dumps({environment: {task: {run.algorithm: {f"seed_{run.seed}": node}}}}) + "\n"
