"""Build the table that `benchmarl status` prints, from the runs' status files alone."""

from __future__ import annotations

import collections
import contextlib
import heapq
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarl.configuration.fields import PathLike
from benchmarl.errors import RecordError
from benchmarl.formatting import format_duration, format_returns, format_table
from benchmarl.main_metric import RETURN, format_result
from benchmarl.reporting.report_warnings import natural_sort_key
from benchmarl.reporting.sources import is_run_folder, walk_folders
from benchmarl.storage.lock import is_sweeping
from benchmarl.storage.status_files import Finding, PlannedRun, Status, SweepPlan, label_runs

SECONDS_BETWEEN_READS = 2
SECONDS_BETWEEN_TABLES = 60  # In a log file, which keeps every table.
# Terminal codes: switch to a second screen, which leaves the first as it is, and clear a screen.
_ENTER_SCREEN, _LEAVE_SCREEN, _CLEAR_SCREEN = "\x1b[?1049h", "\x1b[?1049l", "\x1b[H\x1b[J"


class RunRow(NamedTuple):
    """One run of a folder, as it was when its status was read."""

    label: str
    folder: Path
    plan: PlannedRun
    status: Status
    state: str

    @property
    def budget(self) -> int:
        """The frames that the run is to collect."""
        return max(self.plan.budget, self.status.budget)


class Snapshot(NamedTuple):
    """The runs of a folder at one moment.

    Attributes:
        rows: The runs, by label and seed.
        skipped: The pairs of algorithm and task that have no action type in common.
        unavailable: The pairs whose task could not be downloaded.
        is_sweeping: Whether a sweep is at work, and so will start the runs that are not running.
    """

    rows: list[RunRow]
    skipped: list[str]
    unavailable: list[str]
    is_sweeping: bool

    @property
    def is_active(self) -> bool:
        """Whether any process is working in the folder."""
        return self.is_sweeping or any(row.state == "running" for row in self.rows)


def format_status_table(folder: PathLike) -> str:
    """Return a table of the state, progress and result of each planned or existing run in a folder.

    Raises:
        RecordError: The folder contains neither a sweep nor a run.
    """
    return _format_snapshot(read_snapshot(folder))


def watch_status(folder: PathLike) -> None:
    """Show the table again and again, until no process is working in the folder.

    A terminal shows one table that is kept up to date. Any other output gets a table whenever a run
    changes its state or has a finding, and once a minute.
    """
    snapshot = read_snapshot(folder)
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    shown, due_at = None, 0.0
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print(_format_snapshot(snapshot), flush=True))  # Also on Ctrl-C.
        if is_terminal and snapshot.is_active:
            print(_ENTER_SCREEN, end="")
            stack.callback(print, _LEAVE_SCREEN, end="")
        for snapshot in _follow(folder, snapshot):  # noqa: B020
            news = [(row.folder, row.state, row.status.findings) for row in snapshot.rows]
            if snapshot.is_active and is_terminal:
                print(_CLEAR_SCREEN + _fit_to_terminal(snapshot), end="", flush=True)
            elif snapshot.is_active and (news != shown or time.monotonic() >= due_at):
                print(time.strftime("%X"), _format_snapshot(snapshot), "", sep="\n", flush=True)
                shown, due_at = news, time.monotonic() + SECONDS_BETWEEN_TABLES


def read_snapshot(folder: PathLike) -> Snapshot:
    """Read the status of each planned or existing run in a folder."""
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
    # This comes first, so that the statuses are final if no sweep is at work.
    is_at_work = any(map(is_sweeping, {path.parent for path in runs if path != root}))
    names, rows = label_runs(runs), []
    for path in sorted(runs, key=lambda path: natural_sort_key(f"{names[path]} {runs[path].seed}")):
        status = Status.read_or_failed(path)
        state = status.state(path, runs[path].budget)
        rows.append(RunRow(names[path], path, runs[path], status, state))
    return Snapshot(rows, plan.skipped, plan.unavailable, is_at_work)


def estimate_times_left(snapshot: Snapshot) -> tuple[dict[Path, float], float | None]:
    """Estimate the seconds of training that each run has left, and that the sweep has.

    A run that has not started is taken to be as fast as those most like it. Waiting runs go to the
    first free worker, and there are as many workers as runs are running now.

    Returns:
        The seconds by the run's folder, and the sweep's seconds, or None if they are unknown.
    """
    states = ("running", "waiting", "stopped") if snapshot.is_sweeping else ("running",)
    to_train = [row for row in snapshot.rows if row.state in states]
    measured = [row for row in snapshot.rows if row.status.frames and row.status.seconds]
    # The seconds per frame of whole runs: by label, by algorithm and task, and of all.
    paces: dict[str | None, list[float]] = collections.defaultdict(list)
    for row in measured:
        pace = (row.status.seconds + _extrapolate(row)) / max(row.budget, row.status.frames)
        for likeness in {row.label, row.plan.pair, None}:
            paces[likeness].append(pace)
    left = {}
    for row in to_train:
        if row.status.frames:
            left[row.folder] = _extrapolate(row)
        elif alike := paces[row.label] or paces[row.plan.pair] or paces[None]:
            left[row.folder] = statistics.fmean(alike) * row.budget
    if not to_train or len(left) < len(to_train):
        return left, None
    free_at = sorted(left[row.folder] for row in to_train if row.state == "running")
    for row in to_train:
        if free_at and row.state != "running":
            heapq.heapreplace(free_at, free_at[0] + left[row.folder])
    return left, max(free_at, default=None)


def format_findings(findings: Iterable[tuple[str, Finding]]) -> list[str]:
    """Return a line for each check that has fired, from pairs of a run's name and its finding."""
    lines, by_check = [], collections.defaultdict(list)
    for name, finding in findings:
        by_check[finding.check].append((name, finding))
    for pairs in by_check.values():
        (name, first), *_ = pairs
        others = list(dict.fromkeys(other for other, _ in pairs if other != name))
        also = f" Also in {', '.join(others)}." if others else ""
        lines.append(f"Sick: {name}. {first.text} {first.describe_place()}{also}")
    return lines


def _extrapolate(row: RunRow) -> float:
    """Return the seconds that a run that has started needs to reach its budget."""
    status = row.status
    pace = status.seconds_per_frame or status.seconds / status.frames
    return 0 if row.state == "finished" else max(row.budget - status.frames, 0) * pace


def _follow(folder: PathLike, snapshot: Snapshot) -> Iterator[Snapshot]:
    """Yield snapshots, beginning with this one, until the folder has been idle for a moment."""
    was_active, seconds_to_read = False, 0.0
    # A script that trains runs one after the other is idle between them, but not twice in a row.
    while snapshot.is_active or was_active:
        yield snapshot
        time.sleep(max(SECONDS_BETWEEN_READS, 10 * seconds_to_read))  # The runs need the processor.
        was_active, start = snapshot.is_active, time.process_time()
        snapshot = read_snapshot(folder)
        seconds_to_read = time.process_time() - start
    yield snapshot


def _format_snapshot(snapshot: Snapshot) -> str:
    table, remarks, totals = _format_parts(snapshot)
    return "\n".join([*table, *remarks, *totals])


def _format_parts(snapshot: Snapshot) -> tuple[list[str], list[str], list[str]]:
    """Return the lines of the table, of the remarks below it, and of the totals."""
    rows, (left, sweep_left) = snapshot.rows, estimate_times_left(snapshot)
    has_only_returns = all(row.status.main_metric == RETURN for row in rows)
    title = "Return" if has_only_returns else "Result"
    cells: list[Sequence[str]] = [
        ("Run", "Seed", "State", "Frames", title, "Time", *["Left"] * bool(left), "Folder")
    ]
    for row in rows:
        status, result = row.status, format_returns(row.status.latest_returns)
        if result and not has_only_returns:  # Each cell names its metric, since they may differ.
            result = format_result(status.main_metric, status.latest_score, status.latest_returns)
        seed = "" if row.plan.seed is None else str(row.plan.seed)
        times = [format_duration(status.seconds)]
        if left:
            times.append(format_duration(left[row.folder]) if row.folder in left else "")
        frames = f"{status.frames:,}/{row.budget:,}"
        cells.append((row.label, seed, row.state, frames, result, *times, row.folder.name))
    remarks = [
        f"Skipped: {pair}, which have no action type in common." for pair in snapshot.skipped
    ]
    remarks += [f"Skipped: {pair}, whose download failed." for pair in snapshot.unavailable]
    remarks += [f"Failed: {r.folder.name}. {r.status.error}" for r in rows if r.state == "failed"]
    remarks += format_findings((r.folder.name, each) for r in rows for each in r.status.findings)
    counts = collections.Counter(row.state for row in rows)
    totals = [", ".join(f"{count} {state}" for state, count in counts.items())]
    if sweep_left is not None:
        totals.insert(0, f"Time left: about {format_duration(sweep_left)}")
    return format_table(cells).splitlines(), remarks, totals


def _fit_to_terminal(snapshot: Snapshot) -> str:
    """Return as much of the table as the terminal shows, with the running runs before others."""
    width, height = shutil.get_terminal_size()
    (header, *lines), remarks, totals = _format_parts(snapshot)
    remarks = remarks[: height // 4]
    room = max(height - len(remarks) - len(totals) - 1, 1)
    if len(lines) > room:
        states = [row.state for row in snapshot.rows]
        by_interest = sorted(range(len(lines)), key=lambda i: states[i] != "running")
        hidden = f"... and {len(lines) - room + 1} more"
        lines = [*(lines[i] for i in sorted(by_interest[: room - 1])), hidden]
    return "\n".join(line[:width] for line in [header, *lines, *remarks, *totals])
