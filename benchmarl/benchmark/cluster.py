"""Runs a sweep's jobs on a Ray cluster that is already running."""

from __future__ import annotations

import socket
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from benchmarl.benchmark.group import Group, run_group
from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.worker import AttemptResult
from benchmarl.errors import ConfigError, require
from benchmarl.formatting import log_message


class Cluster:
    """A `WorkerPool` that submits each group of runs as a Ray task.

    It connects to `address`, unless the program has already called `ray.init`. It never starts a
    cluster. `workers` limits how many groups are handed to Ray at once.
    """

    def __init__(
        self, jobs: Sequence[Job], address: str, workers: int | None, gpus_per_run: float | None
    ):
        require("ray", "A sweep on a cluster")
        import ray

        self._ray, self._address, self._gpus_per_run = ray, address, gpus_per_run
        self.size = workers or len(jobs)  # Ray queues them, and may add machines.
        self.memory_shares = dict.fromkeys(("cpu", "cuda"), gpus_per_run or 1.0)
        self._tasks: list[Any] = []
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            try:
                _check_address(address)
                ray.init(address=address, logging_level="error", log_to_driver=False)
            except (OSError, ValueError) as error:
                raise ConfigError(
                    f"No Ray cluster answers at {address!r}: {error}. Start one with "
                    "`ray start --head`, and give the HOST:PORT that it prints."
                ) from error
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        for cpus, gpus in {self._get_resources(job) for job in jobs}:
            if not any(m.get("CPU", 0) >= cpus and m.get("GPU", 0) >= gpus for m in machines):
                log_message(
                    f"No machine of the cluster has {cpus} CPUs and {gpus:g} GPUs. Runs will wait."
                )
        # Ray must not retry: only the sweep knows whether a run is still making progress.
        if any(job.needs_gpu for job in jobs):
            # A process keeps the GPU that it first saw, and its memory there. Ray ends a worker
            # after a GPU task only if the decorator says so: `options` comes too late.
            self._attempt = ray.remote(max_retries=0, max_calls=1)(_run_group_in_fresh_worker)
        else:
            self._attempt = ray.remote(max_retries=0)(run_group)

    def __str__(self) -> str:
        return f"on the Ray cluster at {self._address}"

    def submit(self, job: Job, group: Group) -> Future:
        """Start a group of runs like `job`, and return the future of its results."""
        cpus, gpus = self._get_resources(job)
        self._tasks.append(self._attempt.options(num_cpus=cpus, num_gpus=gpus).remote(group))
        return self._tasks[-1].future()

    def close(self) -> None:
        """Cancel the remaining tasks, and disconnect if this object made the connection."""
        for task in self._tasks:
            self._ray.cancel(task, force=True)
        if self._owns_connection:
            self._ray.shutdown()

    def _get_resources(self, job: Job) -> tuple[int, float]:
        """Return the CPUs and the GPUs that a job asks Ray for."""
        return job.threads, (self._gpus_per_run or 1) if job.needs_gpu else 0


def _run_group_in_fresh_worker(group: Group) -> list[AttemptResult]:
    """Train a group under a separate function name.

    Ray stores `max_calls` for each function, and an earlier sweep may have registered
    `run_group` without it.
    """
    return run_group(group)


def _check_address(address: str) -> None:
    """Raise `ValueError` or `OSError` unless something listens at `address`.

    Given "local" or nothing, Ray would start a new cluster. Given a wrong port, it waits long.
    """
    if address != "auto":
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("that is not HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
