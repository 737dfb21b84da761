"""Hands a sweep's runs to workers until each has finished or failed, or the user stops them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Protocol

from benchmarl.benchmark.group import Group
from benchmarl.benchmark.group_size import MAX_DEFAULT_SIZE
from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.progress import SweepProgress
from benchmarl.benchmark.worker import LOG, Attempt, AttemptResult, is_done, record_failure
from benchmarl.experiment.signals import StopRequest
from benchmarl.formatting import log_message
from benchmarl.storage.lock import is_locked, mark_sweeping
from benchmarl.storage.run_folder import RunFolder

# A run fails once this many of its workers have died with no new checkpoint in between.
MAX_WORKER_DEATHS = 5
# A group is split in half at this many. One death may be chance, and a smaller group is slower.
MAX_GROUP_DEATHS = 2
SECONDS_BEFORE_RETRYING_LOCK = 2


class WorkerPool(Protocol):
    """The workers of a sweep: local processes or a Ray cluster.

    Attributes:
        size: The number of workers, each of which trains one group of runs at a time.
        memory_shares: The fraction of the memory of "cpu" and of "cuda" that a worker may fill.
    """

    size: int
    memory_shares: dict[str, float]

    def submit(self, job: Job, group: Group) -> futures.Future: ...

    def close(self) -> None: ...


class Dispatcher:
    """Keeps a pool busy with a queue of jobs, and queues a job again if its worker dies.

    Args:
        folder: The sweep's folder.
        workers: The pool.
        progress: The sweep's progress bar.
        together: The most runs in a group. With None, a group fills its GPU, or has one run.
        closes_workers: Whether to close the pool at the end. If not, the caller has to.

    Attributes:
        errors: The error message of each failed run, by its name.
        external_errors: Those of them that have a reason outside the run, such as a full disk.
    """

    def __init__(
        self,
        folder: Path,
        workers: WorkerPool,
        progress: SweepProgress,
        together: int | None,
        *,
        closes_workers: bool = True,
    ):
        self.errors: dict[str, str] = {}
        self.external_errors: dict[str, str] = {}
        self._closes_workers = closes_workers
        self._folder, self._workers, self._progress = folder, workers, progress
        self._together = together
        self._max_group_sizes: dict[str, int] = {}  # By run name.
        self._stop_file = folder / f".stop_{uuid.uuid4().hex}"
        self._queue: list[tuple[float, Job]] = []  # Each job with its earliest start time.
        self._active: dict[futures.Future, list[Job]] = {}
        # The number of dead workers, by run name and frame count of its newest checkpoint.
        self._deaths: collections.Counter[tuple[str, int]] = collections.Counter()
        self._group_deaths: collections.Counter[tuple[str, int]] = collections.Counter()
        self._logged: set[str] = set()
        self._stop = StopRequest()

    def run(self, jobs: Sequence[Job], pickled: Mapping[str, bytes]) -> None:
        """Train all jobs. On SIGINT or SIGTERM, save every run and exit as `Experiment.run` does.

        Args:
            jobs: The jobs, in the order in which they should start.
            pickled: Each job serialized for a worker, by its name.
        """
        self._queue = [(0.0, job) for job in jobs]
        self._max_group_sizes = {job.name: self._choose_group_size(job, len(jobs)) for job in jobs}
        # The mark says that every unfinished run will be completed, which paused ones may not be.
        has_pauses = any(job.pause_at for job in jobs)
        mark = contextlib.nullcontext() if has_pauses else mark_sweeping(self._folder)
        try:
            with self._stop as stop, mark:
                while (self._queue or self._active) and not stop.is_final:
                    self._start_ready_jobs(pickled)
                    self._collect_results()
                    stop.handle_pending(self._wait_for_saves)
                    if not stop.is_final:  # The program's own handler has let the sweep continue.
                        self._stop_file.unlink(missing_ok=True)
                stop.handle_pending(self._wait_for_saves)
                if not stop.is_final:
                    return
        except Exception:
            self._wait_for_saves()
            raise
        finally:
            if self._closes_workers:
                self._workers.close()
            self._stop_file.unlink(missing_ok=True)
        log_message("Stopped. Runs are saved. Repeat the command to continue.")
        stop.exit()

    def _choose_group_size(self, job: Job, n_jobs: int) -> int:
        if self._together is None and job.needs_gpu:  # The worker finds out how many of them fit.
            return min(math.ceil(n_jobs / self._workers.size), MAX_DEFAULT_SIZE)
        return self._together or 1

    def _wait_for_saves(self) -> None:
        """Create the stop file, and wait until every running attempt has saved and ended.

        An attempt that has not locked its folder yet will find the file, and will not train.
        """
        self._stop_file.touch()
        active = [(future, job) for future, jobs in self._active.items() for job in jobs]
        while any(
            not future.done() and is_locked(self._folder / job.name) for future, job in active
        ):
            time.sleep(0.2)

    def _start_ready_jobs(self, pickled: Mapping[str, bytes]) -> None:
        shares = self._workers.memory_shares if self._together is None else None
        while len(self._active) < self._workers.size and (jobs := self._take_group()):
            attempts = [
                Attempt(
                    pickled[job.name],
                    self._folder / job.name,
                    job.budget,
                    self._stop_file,
                    Path(os.getcwd()),
                    job.pause_at,
                )
                for job in jobs
            ]
            self._active[self._workers.submit(jobs[0], Group(attempts, shares))] = jobs

    def _take_group(self) -> list[Job]:
        """Take the first job that is ready from the queue, with those that can join it."""
        now, sizes = time.monotonic(), self._max_group_sizes
        ready = [job for start, job in self._queue if start <= now]
        if ready and (size := sizes[ready[0].name]) > 1:
            jobs = [j for j in ready if (j.kind, sizes[j.name]) == (ready[0].kind, size)][:size]
        else:
            jobs = ready[:1]
        taken = {job.name for job in jobs}
        self._queue = [entry for entry in self._queue if entry[1].name not in taken]
        return jobs

    def _collect_results(self) -> None:
        """Wait up to half a second for groups to end, and update the progress bar."""
        if not self._active:
            time.sleep(0.5)
        done, _ = futures.wait(self._active, timeout=0.5, return_when=futures.FIRST_COMPLETED)
        ended = [self._active.pop(future) for future in done]
        for future, jobs in zip(done, ended, strict=True):
            error = future.exception()
            results = future.result() if error is None else self._handle_worker_death(jobs, error)
            # Each job that is queued again goes to the front, so this keeps their order.
            for job, result in reversed(list(zip(jobs, results, strict=True))):
                self._handle_result(job, result)
        active = itertools.chain(*self._active.values())
        self._progress.refresh_runs(itertools.chain(*ended), active, len(self.errors))

    def _handle_worker_death(self, jobs: list[Job], cause: BaseException) -> list[AttemptResult]:
        """Return "lost", so that a job is retried, or "failed" if it keeps killing workers.

        Nothing tells which run of a group is at fault. So a group that keeps dying is halved, and
        only a run that trains alone can fail.
        """
        folders = [self._folder / job.name for job in jobs]
        keys = [(path.name, max(RunFolder(path).checkpoints(), default=0)) for path in folders]
        if len(jobs) > 1:
            self._group_deaths.update(keys)
            is_repeated = max(self._group_deaths[key] for key in keys) >= MAX_GROUP_DEATHS
            size = math.ceil(len(jobs) / 2) if is_repeated else None
            return [
                AttemptResult("finished")
                if is_done(path, job.budget, job.pause_at)
                else AttemptResult("lost", max_group_size=size)
                for job, path in zip(jobs, folders, strict=True)
            ]
        self._deaths.update(keys)
        if self._deaths[keys[0]] < MAX_WORKER_DEATHS:
            return [AttemptResult("lost")]
        error = (
            f"Its worker died {MAX_WORKER_DEATHS} times with no new checkpoint, perhaps for lack "
            f"of memory. {type(cause).__name__}: {' '.join(str(cause).split())}"
        )
        return [AttemptResult("failed", error)]

    def _handle_result(self, job: Job, result: AttemptResult) -> None:
        """Print an attempt's messages, then record its failure or queue its job again."""
        folder = self._folder / job.name
        if result.max_group_size is not None:
            self._max_group_sizes[job.name] = result.max_group_size
        for message in () if job.is_quiet else result.messages:
            if message not in job.startup_messages:  # The sweep has printed those itself.
                self._log_once(message, f"{job.name}: {message}")
        if result.state == "failed":
            self.errors[job.name] = result.error
            if result.is_external:
                self.external_errors[job.name] = result.error
            record_failure(folder, result.error)
            log_message(f"Failed: {job.name}. {result.error}\n  See {folder / LOG}")
        elif result.state == "in use":
            self._log_once(job.name, f"Another process is training {job.name}. Waiting for it.")
            self._queue.append((time.monotonic() + SECONDS_BEFORE_RETRYING_LOCK, job))
        elif result.state != "finished":
            if result.state == "lost" and not self._stop.requested:
                log_message(f"{job.name} has lost its worker, and resumes from its checkpoint.")
            self._queue.insert(0, (0.0, job))

    def _log_once(self, key: str, message: str) -> None:
        if key not in self._logged:
            self._logged.add(key)
            log_message(message)
