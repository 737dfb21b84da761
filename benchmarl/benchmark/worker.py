"""Trains one run of a sweep in a worker process, on this machine or on a cluster."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import pickle
import platform
import re
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TextIO, cast

from benchmarl.benchmark.isolation import InitialState
from benchmarl.errors import (
    BenchmarlError,
    CheckpointError,
    FolderInUseError,
    WorkerCodeError,
    one_line_warnings,
)
from benchmarl.experiment import Experiment
from benchmarl.gpu_memory import is_out_of_gpu_memory
from benchmarl.storage.run_folder import RunFolder
from benchmarl.storage.status_files import FINDING_PREFIX, PLAN, Status

LOG = "log.txt"
_MAX_MESSAGES = 10
_GPU_FAULT = re.compile(r"CUDA error: |CUDA_ERROR_|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED")
_GPU_STATE = "the state of the GPU"
# Messages that are normal in a sweep, and so go only to the run's log. The sweep reads the
# findings of health checks from the runs' status files, and sums them up at its end.
_ROUTINE_PREFIXES = (FINDING_PREFIX, "Restored ", "The folder held")

# Set when this process has to save its run and stop.
stop_requested = threading.Event()
# The names of what earlier runs have changed in this process, and could not be reset.
_unrestorable_changes: list[str] = []


@dataclasses.dataclass
class Attempt:
    """A request to train one run from its newest checkpoint. A run may take several attempts.

    Attributes:
        job: The pickled `Job`. The worker unpickles it, so a missing module fails only this run.
        folder: The run's folder.
        budget: The frame count at which the run ends.
        stop_file: The run saves and stops once this file exists. Unlike a signal, a file also
            reaches other machines.
        working_folder: The sweep's working directory, against which relative paths resolve.
        pause_at: The frame count at which the attempt saves and ends instead, if any.
    """

    job: bytes
    folder: Path
    budget: int
    stop_file: Path
    working_folder: Path
    pause_at: int | None = None

    @property
    def is_stopped(self) -> bool:
        """Whether the sweep or a signal has asked this attempt to stop."""
        return stop_requested.is_set() or self.stop_file.exists()


@dataclasses.dataclass
class AttemptResult:
    """How an attempt ended.

    Attributes:
        state: `in use` means that another process holds the run's lock, and `lost` that the
            worker died.
        error: The error message, if the run failed.
        messages: The run's first warnings, for the sweep to print.
        needs_new_worker: Whether the run left changes in its process that cannot be reset.
        max_group_size: If set, the run has to be tried again in a group of at most this many.
        is_external: Whether the run failed for a reason outside it, such as a full disk.
    """

    state: Literal["finished", "stopped", "failed", "in use", "lost"]
    error: str = ""
    messages: list[str] = dataclasses.field(default_factory=list)
    needs_new_worker: bool = False
    max_group_size: int | None = None
    is_external: bool = False


Train = Callable[[Attempt], Literal["finished", "stopped"]]


def run_attempt(attempt: Attempt, train: Train | None = None) -> AttemptResult:
    """Lock the run's folder, and train until the run finishes, fails or is stopped.

    A group gives its own `train`, which builds the run and calls `train_experiment`.
    """
    if not (attempt.folder.parent / PLAN).exists():
        where = f"{platform.node()} does not see {attempt.folder.parent}"
        advice = "Sweep in a folder that all machines share."
        return AttemptResult("failed", f"{where}. {advice}", is_external=True)
    if attempt.is_stopped:
        return AttemptResult("stopped")
    folder = RunFolder(attempt.folder)
    try:
        folder.claim()  # Lock first: another writer could outdate the checkpoint that we read.
        if is_done(attempt.folder, attempt.budget, attempt.pause_at):
            return AttemptResult("finished")
        result = _train_with_log(attempt, train or _train_alone)
        return dataclasses.replace(result, needs_new_worker=needs_new_worker())
    except FolderInUseError:
        return AttemptResult("in use")
    except (BenchmarlError, OSError) as error:
        return AttemptResult("failed", str(error), is_external=True)
    finally:
        folder.release()


def is_done(folder: Path, budget: int, pause_at: int | None) -> bool:
    """Return whether the run in `folder` has finished, or has been saved at its pause."""
    if pause_at is not None and max(RunFolder(folder).checkpoints(), default=0) >= pause_at:
        return True
    return Status.read_or_failed(folder).is_finished(budget)


def needs_new_worker() -> bool:
    """Return whether a run has left changes in this process that cannot be reset."""
    return bool(_unrestorable_changes)


def restore_process(initial_state: InitialState) -> list[str]:
    """Reset what a run has changed in this process, and return the names of what remains."""
    unrestorable = initial_state.restore()
    _unrestorable_changes.extend(name for name in unrestorable if name not in _unrestorable_changes)
    return unrestorable


def note_gpu_fault(error: BaseException) -> bool:
    """Return whether a kernel has failed. CUDA then refuses all work, so a new worker is needed."""
    text = "".join(traceback.format_exception(error))
    is_fault = bool(_GPU_FAULT.search(text)) and not is_out_of_gpu_memory(error)
    if is_fault and _GPU_STATE not in _unrestorable_changes:
        _unrestorable_changes.append(_GPU_STATE)
    return is_fault


def record_failure(path: Path, error: str) -> None:
    """Write the error to the run's status file, for `benchmarl status` and the report."""
    folder = RunFolder(path)
    # A full disk may be the failure itself. The sweep's results and exit status still have it.
    with contextlib.suppress(BenchmarlError, OSError), contextlib.ExitStack() as stack:
        folder.claim()
        stack.callback(folder.release)
        dataclasses.replace(Status.read_or_failed(path), error=error).write(path)


class _MessageCollector(io.TextIOBase):
    """A stream that writes to the log, and keeps the first lines that the user should see."""

    def __init__(self, log: TextIO):
        self.lines: list[str] = []
        self._log = log

    def write(self, text: str) -> int:
        for line in filter(None, map(str.strip, text.splitlines())):
            if len(self.lines) < _MAX_MESSAGES and not line.startswith(_ROUTINE_PREFIXES):
                self.lines.append(line)
        return self._log.write(text)


def _train_with_log(attempt: Attempt, train: Train) -> AttemptResult:
    """Train with all output going to the run's log, and turn any error into a result."""
    with (
        (attempt.folder / LOG).open("a", buffering=1, encoding="utf-8") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(cast(TextIO, messages := _MessageCollector(log))),
        one_line_warnings(),
    ):
        try:
            _prepare_process(attempt)
            return AttemptResult(train(attempt), messages=messages.lines)
        except FolderInUseError:
            raise
        except SystemExit as error:
            if attempt.is_stopped:
                raise
            return AttemptResult(
                "failed", f"Its code called sys.exit({error.code!r}).", messages.lines
            )
        except Exception as error:
            traceback.print_exc(file=log)
            note_gpu_fault(error)
            kind = "" if isinstance(error, BenchmarlError) else f"{type(error).__name__}: "
            is_external = isinstance(error, OSError | CheckpointError | WorkerCodeError)
            return AttemptResult(
                "failed", f"{kind}{error}", messages.lines, is_external=is_external
            )


def _prepare_process(attempt: Attempt) -> None:
    if attempt.working_folder.is_dir():  # A task's config may hold relative paths.
        os.chdir(attempt.working_folder)
    if _unrestorable_changes:  # A local pool replaces such a worker, but Ray may reuse it.
        raise WorkerCodeError(
            f"An earlier run in this worker has changed {', '.join(_unrestorable_changes)}, "
            "which cannot be reset. Create it anew for each run, or repeat the sweep."
        )


def _train_alone(attempt: Attempt) -> Literal["finished", "stopped"]:
    """Unpickle and train the job, then reset what it has changed in this process."""
    job = pickle.loads(attempt.job)
    initial_state = InitialState(job.parts)
    try:
        return train_experiment(job.build(attempt.folder), attempt)
    finally:
        restore_process(initial_state)


def train_experiment(
    experiment: Experiment, attempt: Attempt, after_iteration: Callable[[], None] = lambda: None
) -> Literal["finished", "stopped"]:
    """Step and close the experiment, and check between iterations whether it has to stop."""
    with contextlib.closing(experiment):
        start = experiment.total_frames
        while experiment.frames_left:
            if attempt.is_stopped:
                if experiment.total_frames > start:
                    experiment.save_checkpoint()
                return "stopped"
            experiment.step_if_ready()  # `step` would wait for outside clients without an end.
            if attempt.pause_at is not None and experiment.total_frames >= attempt.pause_at:
                experiment.save_checkpoint()
                return "finished"
            after_iteration()
        if experiment.total_frames == start:  # Nothing was trained, but the status needs a save.
            experiment.save_checkpoint()
        experiment.run()  # With no frames left to train, this writes the final results.
    return "finished"
