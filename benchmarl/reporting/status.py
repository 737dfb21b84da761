"""Build the table that `benchmarl status` prints, from the runs' status files alone."""

from __future__ import annotations

import collections
from pathlib import Path

from benchmarl.configuration.fields import PathLike
from benchmarl.errors import RecordError
from benchmarl.formatting import format_duration, format_returns, format_table
from benchmarl.main_metric import RETURN, format_result
from benchmarl.reporting.report_warnings import natural_sort_key
from benchmarl.reporting.sources import is_run_folder, walk_folders
from benchmarl.storage.status_files import PlannedRun, Status, SweepPlan, label_runs


def format_status_table(folder: PathLike) -> str:
    """Return a table of the state, progress and result of each planned or existing run in a folder.

    Raises:
        RecordError: The folder contains neither a sweep nor a run.
    """
    root = Path(folder).expanduser()
    plan = SweepPlan.read(root)
    runs = {root / name: run for name, run in plan.runs.items()}
    for path, files in walk_folders(root):
        if is_run_folder(files):
            runs.setdefault(path, PlannedRun(path.resolve().name))
    if not runs:
        raise RecordError(
            f"{root} holds no sweep and no run. Pass the folder that the sweep got as --folder."
        )
    names, rows = label_runs(runs), []
    remarks = [f"Skipped: {pair}, which have no action type in common." for pair in plan.skipped]
    statuses = {path: Status.read_or_failed(path) for path in runs}
    has_only_returns = all(status.main_metric == RETURN for status in statuses.values())
    for path in sorted(runs, key=lambda path: natural_sort_key(f"{names[path]} {runs[path].seed}")):
        run, status = runs[path], statuses[path]
        state = status.state(path, run.budget)
        frames = f"{status.frames:,}/{max(run.budget, status.budget):,}"
        result, duration = format_returns(status.latest_returns), format_duration(status.seconds)
        if result and not has_only_returns:  # Each cell names its metric, since they may differ.
            result = format_result(status.main_metric, status.latest_score, status.latest_returns)
        seed = "" if run.seed is None else str(run.seed)
        rows.append((names[path], seed, state, frames, result, duration, path.name))
        if state == "failed":
            remarks.append(f"Failed: {path.name}. {status.error}")
    counts = collections.Counter(row[2] for row in rows)
    title = "Return" if has_only_returns else "Result"
    header = ("Run", "Seed", "State", "Frames", title, "Time", "Folder")
    totals = ", ".join(f"{count} {state}" for state, count in counts.items())
    return "\n".join([format_table([header, *rows]), *remarks, totals])
