"""One progress bar for a whole sweep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.worker import is_done
from benchmarl.monitoring.console import ProgressBar
from benchmarl.storage.status_files import Status


class SweepProgress(ProgressBar):
    """A progress bar that reads the runs' status files, so it works wherever they train."""

    def __init__(self, folder: Path, jobs: Sequence[Job]):
        self._folder, self._n_runs = folder, len(jobs)
        self._frames: dict[str, int] = {}
        self._finished: set[str] = set()
        self._read_statuses(jobs)
        budget = sum(job.pause_at or job.budget for job in jobs)
        super().__init__(sum(self._frames.values()), budget, self._format_summary(0, 0))

    def refresh_runs(self, ended: Iterable[Job], active: Iterable[Job], n_failed: int) -> None:
        """Read the status of the runs that have just ended or are active, and redraw the bar."""
        started = [job for job in active if (self._folder / job.name).exists()]
        self._read_statuses([*ended, *started])
        self.show(sum(self._frames.values()), self._format_summary(len(started), n_failed))

    def _read_statuses(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            status = Status.read_or_failed(self._folder / job.name)
            self._frames[job.name] = min(status.frames, job.pause_at or job.budget)
            if is_done(self._folder / job.name, job.budget, job.pause_at):
                self._finished.add(job.name)

    def _format_summary(self, n_running: int, n_failed: int) -> str:
        failed = f", {n_failed} failed" if n_failed else ""
        return f"{len(self._finished)}/{self._n_runs} finished, {n_running} running{failed}"
