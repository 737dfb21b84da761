"""Find the folder of an unnamed run again after submitit or torchrun has restarted it."""

from __future__ import annotations

import collections
import copy
import hashlib
import multiprocessing
import os
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.ranks import count_ranks
from benchmarl.storage.atomic_write import write_text
from benchmarl.storage.run_folder import RunFolder

_BUILT: collections.Counter[str] = collections.Counter()


class _Job(NamedTuple):
    """A program that is started again if it is interrupted."""

    folder: Path  # Its logs, which stay from one start to the next.
    name: str
    identity: str  # What tells it from other jobs with that folder and that name.


class JobRecord:
    """A file beside the logs of submitit or torchrun that names the folder of a job's run.

    A requeued job runs the same program again. So a run is recognized by its label, by its
    folder settings, and by how many such runs the process has built before it. Outside such a
    job, and for a run with a `run_name`, this class does nothing.
    """

    def __init__(self, config: ExperimentConfig, label: str):
        self._config = config
        self._path: Path | None = None
        if config.run_name is None and (job := _find_submitit_job() or _find_torchrun_job()):
            run = f"{job.identity} {label} {config.save_folder} {config.restore_file}"
            _BUILT[run] += 1
            digest = hashlib.sha256(f"{run} {_BUILT[run]}".encode()).hexdigest()[:16]
            self._path = job.folder / f"{job.name}_run_{digest}.txt"

    def locate(self) -> ExperimentConfig:
        """Return the config, or a copy that names the folder which the job trained in before."""
        if self._path is None or not self._path.exists():
            return self._config
        folder = Path(self._path.read_text(encoding="utf-8"))
        config = copy.copy(self._config)
        config.save_folder, config.run_name = str(folder.parent), folder.name
        if RunFolder(folder).checkpoints():
            config.restore_file = None
        return config

    def remember(self, folder: Path) -> None:
        """Record the run's folder, so that `locate` finds it after a requeue."""
        if self._path is not None:
            write_text(self._path, str(folder))


def _find_submitit_job() -> _Job | None:
    """Return the job of submitit that this process is, if it is one."""
    # The job's children inherit its environment, but each would count its runs from one.
    program = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None)
    if program != "submitit.core._submit" or multiprocessing.parent_process() is not None:
        return None
    import submitit

    job = submitit.JobEnvironment()
    # A local job is numbered by a process id, which the system reuses.
    started = psutil.Process(os.getppid()).create_time() if job.cluster == "local" else 0
    return _Job(job.paths.folder, job.job_id, f"{job.job_id} {job.global_rank} {started}")


def _find_torchrun_job() -> _Job | None:
    """Return the launch of torchrun that has started this process, if one has."""
    # It is <a new folder for each launch>/attempt_<restarts>/<local rank>/error.json.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if count_ranks() == 1:  # The runs that a job starts as processes must not share one record.
        parent = psutil.Process().parent()
        is_inherited = parent and parent.environ().get("TORCHELASTIC_ERROR_FILE") == error_file
        if is_inherited:
            return None
    return _Job(Path(error_file).parents[2], f"rank_{Path(error_file).parent.name}", "")
