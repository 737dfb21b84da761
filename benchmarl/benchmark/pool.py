"""Runs a sweep's jobs in worker processes on this machine."""

from __future__ import annotations

import contextlib
import math
import os
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import loky
import torch

from benchmarl.benchmark import worker_process
from benchmarl.benchmark.group import Group
from benchmarl.benchmark.jobs import Job
from benchmarl.formatting import format_count, log_message


class LocalPool:
    """A `WorkerPool` of local processes, sized to the cores and GPUs.

    A process trains one group after another, since starting one takes seconds. Each process has
    its own executor, so that the death of one does not break the others.
    """

    def __init__(self, jobs: Sequence[Job], workers: int | None, gpus_per_run: float | None):
        cores, threads = loky.cpu_count(), max(job.threads for job in jobs)
        gpu_jobs = [job for job in jobs if job.needs_gpu]
        self._gpus = _list_gpus() if {job.takes_any_gpu for job in gpu_jobs} == {True} else []
        capacity = max(cores // threads, 1)
        if workers is not None and workers > capacity:
            log_message(
                f"Using {format_count(capacity, 'worker')} instead of {workers}: this machine has "
                f"{format_count(cores, 'core')}, and a run uses {format_count(threads, 'thread')}."
            )
        if gpu_jobs and (workers is None or gpus_per_run):
            capacity = min(capacity, max(int(max(len(self._gpus), 1) / (gpus_per_run or 1)), 1))
        self.size = min(workers or capacity, capacity, len(jobs))
        workers_per_gpu = math.ceil(self.size / max(len(self._gpus), 1))
        self.memory_shares = {"cpu": 1 / self.size, "cuda": gpus_per_run or 1 / workers_per_gpu}
        self._threads = threads
        self._executors: dict[int, loky.ProcessPoolExecutor] = {}
        self._latest: dict[int, Future] = {}  # The latest group in each worker slot.

    def __str__(self) -> str:
        return f"{self.size} at a time"

    def submit(self, job: Job, group: Group) -> Future:
        """Start a group of runs like `job` in a free slot, and return the future of its results."""
        slot = next(i for i in range(self.size) if i not in self._latest or self._latest[i].done())
        if slot in self._executors and _needs_new_process(self._latest[slot]):
            self._executors.pop(slot).shutdown(kill_workers=True)
        if slot not in self._executors:
            self._executors[slot] = loky.ProcessPoolExecutor(
                1,
                initializer=worker_process.prepare,
                initargs=(os.getpid(),),
                env=self._get_environment(slot),
            )
        try:
            with _block_ctrl_c():
                self._latest[slot] = self._executors[slot].submit(worker_process.run_group, group)
        except loky.BrokenProcessPool as error:  # The process died between two runs.
            self._latest[slot] = Future()
            self._latest[slot].set_exception(error)
        return self._latest[slot]

    def close(self) -> None:
        """Kill all worker processes."""
        for executor in self._executors.values():
            executor.shutdown(kill_workers=True)

    def _get_environment(self, slot: int) -> dict[str, str]:
        """Return the environment variables that give a slot its threads and its GPU."""
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        variables = dict.fromkeys(names, str(self._threads))
        if self._gpus:
            variables["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
        return variables


def _needs_new_process(latest: Future) -> bool:
    """Return whether the process of an ended group has died or cannot be reused."""
    return latest.exception() is not None or any(r.needs_new_worker for r in latest.result())


def _list_gpus() -> list[str]:
    """Return the ids of the visible GPUs, as `CUDA_VISIBLE_DEVICES` names them."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(i) for i in range(count)]


@contextlib.contextmanager
def _block_ctrl_c() -> Iterator[None]:
    """Block SIGINT, so that a process started in the block survives a Ctrl-C during its imports."""
    loky.backend.resource_tracker.ensure_running()  # Starting it later would undo the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
