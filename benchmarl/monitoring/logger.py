"""Log a run's metrics to CSV files and other backends, and rewind the logs on a resume.

A checkpoint stores the size of every log file. Resuming truncates the files to those sizes, so
that the logs of an interrupted run equal those of a run that never stopped.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import copy
import numbers
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from torchrl.record.loggers.common import Logger as TorchRLLogger

from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.monitoring.csv_logger import AppendingCsvLogger
from benchmarl.monitoring.journal import LoggedValue, LogPosition, RunOutcome
from benchmarl.monitoring.library_logs import hide_routine_torchrl_messages
from benchmarl.monitoring.marl_eval_json import JsonWriter
from benchmarl.monitoring.mlflow_tracker import MlflowTracker
from benchmarl.monitoring.plots import History
from benchmarl.monitoring.tensorboard_logger import SingleRunTensorboardLogger
from benchmarl.monitoring.traces import Traces, is_scalar
from benchmarl.monitoring.tracker import TrackedRun, Tracker
from benchmarl.monitoring.wandb_tracker import WandbTracker
from benchmarl.storage.atomic_write import atomic_replace, sync
from benchmarl.storage.status_files import CONFIG, SECONDS

# These files are only appended to, so their sizes identify a point in the run.
_APPEND_ONLY_FILES = ("scalars/*.csv", "videos/*.mp4", "events.out.tfevents.*", SECONDS)
# Up to this checkpoint format, a run's name was also its id in wandb and MLflow.
_LAST_FORMAT_TRACKED_BY_NAME = 4
_LOGGER_BY_FOLDER: weakref.WeakValueDictionary[Path, Logger] = weakref.WeakValueDictionary()


class Logger:
    """Sends a run's metrics to every backend in `ExperimentConfig.loggers`.

    The experiment creates it, and callbacks reach it as `experiment.logger`. It writes only between
    `start` and `finish`, so opening a saved run does not change that run's logs.

    Args:
        name: The run's name, which is also the name of its log folder.
        run_id: The run's unique id.
        folder: The run's folder.
        config: The experiment's config.
        algorithm_name: The algorithm's key in the JSON file.
        environment_name: The environment's key in the JSON file.
        task_name: The task's key in the JSON file, and the run's group in wandb.
        seed: The run's seed.
        iteration: A function that returns the number of finished iterations.
        frames: A function that returns the number of frames collected so far.
        frames_left: A function that returns the number of frames still to be collected.
        has_files: False on every rank but the first. It then has no backends, and is never started.

    Attributes:
        json_writer: The writer of the marl-eval JSON file, or None if `create_json` is off.
        history: The points of the learning curve.
        traces: A few hundred points of each other logged value, for the page of diagnostics.
        is_writing: Whether the logger has been started and not yet finished.
    """

    def __init__(
        self,
        *,
        name: str,
        run_id: str,
        folder: Path,
        config: ExperimentConfig,
        algorithm_name: str,
        environment_name: str,
        task_name: str,
        seed: int,
        iteration: Callable[[], int] = lambda: 0,
        frames: Callable[[], int] = lambda: 0,
        frames_left: Callable[[], int] = lambda: 0,
        has_files: bool = True,
    ):
        self._name, self._folder, self._config, self._task_name = name, folder, config, task_name
        self._run_id, self._log_folder = run_id, folder / name
        self._get_iteration, self._get_frames_left = iteration, frames_left
        self._get_frames, self.traces = frames, Traces()
        self.is_writing, self.has_files = False, has_files
        self.history: History = {"collection": {}, "evaluation": {}}
        # The evaluations are checkpointed even while the file is off, in case it is turned on.
        self._json = JsonWriter(
            folder, f"{name}.json", algorithm_name, task_name, environment_name, seed
        )
        self.json_writer = self._json if config.create_json and has_files else None
        self._backends: list[TorchRLLogger] | None = None
        self._files_created_by_backends: set[str] = set()
        self._value_counts: collections.Counter[str] = collections.Counter()
        self._file_sizes: dict[str, int] = {}
        self._is_in_iteration = False
        self._iteration_outcome: RunOutcome | None = None
        self._error_at_start: BaseException | None = None
        self._log_filters = contextlib.ExitStack()
        self._tracked_by_name = self._find_trackers_by_name()

    @property
    def loggers(self) -> list[TorchRLLogger]:
        """The backends, which are TorchRL loggers. They are opened on first use."""
        if self._backends is None:
            before = _find_append_only_files(self._log_folder)
            self._backends = []  # It is filled one by one, so `finish` can close after an error.
            for kind in self._config.loggers if self.has_files else ():
                self._backends.append(self._make_backend(kind))
            after = _find_append_only_files(self._log_folder)
            self._files_created_by_backends = after.keys() - before.keys()
        return self._backends

    def log(self, dict_to_log: Mapping[str, Any], step: int | None = None) -> None:
        """Log values to every backend.

        Args:
            dict_to_log: The values by name. Numbers and one-element tensors go to every backend,
                and other objects only to wandb. Except in wandb, "/" in a name becomes "_".
            step: The x value, usually `experiment.n_iters_performed`. By default, each name counts
                its own values from 0.
        """
        if not self.is_writing:
            return
        scalars: dict[str, float] = {}
        objects = {}
        for name, value in dict_to_log.items():
            if type(value) in (float, int):  # The tests below take far longer.
                scalars[name] = value
            elif is_scalar(value):
                scalars[name] = int(value) if isinstance(value, numbers.Integral) else float(value)
            else:
                objects[name] = value
        self.traces.add(self._get_frames(), scalars)
        counts = self._value_counts
        steps = [counts[name] for name in scalars] if step is None else [int(step)] * len(scalars)
        counts.update(scalars.keys())
        scalars_by_step: dict[int, dict[str, float]] = collections.defaultdict(dict)
        for x, (name, number) in zip(steps, scalars.items(), strict=True):
            scalars_by_step[x][name.replace("/", "_")] = float(number)
        for backend in self.loggers:
            if isinstance(backend, Tracker):
                backend.add(list(map(LoggedValue, scalars, steps, scalars.values())))
                if objects and isinstance(backend, WandbTracker):
                    backend.log_objects(objects)
            else:
                for x, row in scalars_by_step.items():
                    backend.log_metrics(row, x)

    def commit(self) -> None:
        """Send the values that were logged since the last commit to wandb and MLflow, as a row."""
        if self.is_writing:
            for backend in self.loggers:
                if isinstance(backend, Tracker | AppendingCsvLogger):
                    backend.commit()

    def log_hparams(self, **kwargs: Any) -> None:
        """Log hyperparameters to every backend.

        Args:
            **kwargs: The hyperparameters by name. Values may be nested dicts.
        """
        if self.is_writing:
            for backend in self.loggers:
                backend.log_hparams(kwargs)

    def log_video(self, video: bytes, step: int) -> None:
        """Save an evaluation video in the log folder, and send it to wandb and MLflow.

        Args:
            video: The content of an MP4 file.
            step: The iteration, which becomes part of the file's name.
        """
        path = self._log_folder / "videos" / f"eval_video_{step}.mp4"
        with atomic_replace(path) as file:
            file.write(video)
        for backend in self.loggers:
            if isinstance(backend, WandbTracker):
                import wandb

                self.log({"eval/video": wandb.Video(str(path), format="mp4")})
            elif isinstance(backend, MlflowTracker):
                backend.log_video("eval_video", path)

    def log_seconds(self, frames: int, seconds: float) -> None:
        """Log the training time at an evaluation, for a report's curves against seconds.

        The time has its own file, so that the JSON file is identical when a run is repeated.
        """
        self._log_folder.mkdir(exist_ok=True)
        with (self._log_folder / SECONDS).open("a", encoding="utf-8") as file:
            file.write(f"{frames},{seconds:.3f}\n")

    def add_curve_point(self, source: str, frames: int, values: Mapping[str, float]) -> None:
        """Add a point to each of the named curves of `source`, such as each group's return."""
        curves = self.history.setdefault(source, {})
        for name, value in values.items():
            curves.setdefault(name, []).append((frames, value))

    @contextlib.contextmanager
    def track_iteration(self) -> Iterator[None]:
        """Enclose one iteration, and remember whether it raised an exception.

        The caller may catch the exception and close the run later. Trackers then still mark the
        run as failed.
        """
        self._iteration_outcome, self._is_in_iteration = None, True
        try:
            yield
        except BaseException as error:
            self._iteration_outcome = _classify_exception(error)
            for tracker in self._trackers:
                with contextlib.suppress(Exception):  # The first error is the one to raise.
                    tracker.flush()
            raise
        finally:
            self._is_in_iteration = False

    def start(self, earlier_logs: Path | None = None) -> None:
        """Truncate the log files to the loaded state, and begin to write.

        Args:
            earlier_logs: The log folder of the run that this one branches from, if any. Its files
                are copied first.
        """
        if earlier_logs == self._log_folder:
            earlier_logs = None
        if (previous := _LOGGER_BY_FOLDER.get(self._folder, self)) is not self:
            previous._end_trackers("stopped")  # This happens when a notebook cell is run again.
        _LOGGER_BY_FOLDER[self._folder] = self
        self._rewind_files(earlier_logs)
        self._iteration_outcome, self._error_at_start = None, sys.exception()
        for backend in self.loggers:
            if isinstance(backend, Tracker):
                backend.start(earlier_logs)
        if self._trackers:
            atexit.register(self._end_trackers_at_exit)
        self._log_filters.enter_context(hide_routine_torchrl_messages())
        self.is_writing = True

    def finish(self) -> None:
        """Close the backends. Trackers are told whether the run finished, stopped or failed."""
        try:
            if self.is_writing:
                self._record_file_sizes()
        finally:
            error = sys.exception()
            # A run that was started inside an `except` block did not cause that exception.
            outcome = self._decide_outcome(None if error is self._error_at_start else error)
            atexit.unregister(self._end_trackers_at_exit)
            self._log_filters.close()
            backends = self._backends or []
            self.is_writing, self._backends, self._error_at_start = False, None, None
            with contextlib.ExitStack() as stack:  # Each backend is closed even if another fails.
                for backend in backends:
                    if isinstance(backend, Tracker):
                        stack.callback(backend.end, outcome)
                    else:
                        stack.callback(backend.shutdown)

    def state_dict(self) -> dict[str, Any]:
        """Flush the logs, and return how far each has been written."""
        if self.is_writing:
            self._record_file_sizes()
        evaluations = self._json.run_data
        # A point never changes once it is added, so only the containers are copied.
        return {
            "sizes": dict(self._file_sizes),
            "counts": dict(self._value_counts),
            "history": {
                source: {group: list(curve) for group, curve in curves.items()}
                for source, curves in self.history.items()
            },
            "json": {key: entry for key, entry in evaluations.items() if key != "absolute_metrics"},
            "traces": self.traces.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the result of `state_dict`. No file changes until `start` is called."""
        if self.is_writing:
            self.finish()
            self._files_created_by_backends = set()
        state = copy.deepcopy(state)
        self._file_sizes, self.history = state["sizes"], state["history"]
        self._value_counts = collections.Counter(state["counts"])
        self.traces.load_state_dict(state.get("traces"))
        self._json.run_data.clear()
        self._json.run_data.update(state["json"])

    @property
    def _trackers(self) -> list[Tracker]:
        return [backend for backend in self._backends or () if isinstance(backend, Tracker)]

    def _make_backend(self, kind: str) -> TorchRLLogger:
        if kind == "csv":
            return AppendingCsvLogger(self._name, str(self._folder))
        if kind == "tensorboard":
            return SingleRunTensorboardLogger(self._name, str(self._folder))
        run = TrackedRun(
            self._name, self._run_id, self._folder, self._get_position, self._tracked_by_name
        )
        project = self._config.project_name
        if kind == "mlflow":
            return MlflowTracker(run, project)
        kwargs = {"project": project, "group": self._task_name}
        return WandbTracker(run, kwargs | self._config.wandb_extra_kwargs)

    def _get_position(self) -> LogPosition:
        return LogPosition(self._get_iteration(), self._is_in_iteration)

    def _rewind_files(self, earlier_logs: Path | None) -> None:
        """Remove from the files everything that was logged after the loaded checkpoint."""
        if earlier_logs is not None:
            for key, path in _find_append_only_files(earlier_logs).items():
                (self._log_folder / key).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self._log_folder / key)
        for key, path in _find_append_only_files(self._log_folder).items():
            if key in self._file_sizes:
                os.truncate(path, min(self._file_sizes[key], path.stat().st_size))
            elif key not in self._files_created_by_backends:
                path.unlink()
        if self.json_writer is not None and (
            self.json_writer.run_data or self.json_writer.path.exists()
        ):
            self.json_writer.write()

    def _record_file_sizes(self) -> None:
        for backend in self.loggers:
            backend.flush()
        for key, path in _find_append_only_files(self._log_folder).items():
            size = path.stat().st_size
            if self._file_sizes.get(key) != size:
                sync(path)  # After a power cut, a checkpoint must not refer to data that was lost.
            self._file_sizes[key] = size

    def _decide_outcome(self, error: BaseException | None) -> RunOutcome:
        if not self._trackers:
            return "finished"
        if outcome := self._iteration_outcome or _classify_exception(error):
            return outcome
        return "stopped" if self._get_frames_left() else "finished"

    def _end_trackers(self, outcome: RunOutcome) -> None:
        for tracker in self._trackers:
            tracker.end(outcome)

    def _end_trackers_at_exit(self) -> None:
        """Record how a program ended that never closed its experiment."""
        # In an interactive session, `sys.last_value` may be any earlier, unrelated exception.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        with contextlib.suppress(OSError):  # The folder may be gone by now.
            self._end_trackers(self._decide_outcome(uncaught))

    def _find_trackers_by_name(self) -> list[str]:
        """Return the trackers in which an older release used this run's name as its id.

        This reads the folder's `config.yaml` before the run rewrites it in the current format.
        """
        if {"wandb", "mlflow"} & set(self._config.loggers):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
                saved = yaml.safe_load((self._folder / CONFIG).read_text(encoding="utf-8"))
                is_old = saved["format_version"] <= _LAST_FORMAT_TRACKED_BY_NAME
                if is_old and saved["run_id"] == self._run_id:
                    return list(saved["experiment"]["fields"]["loggers"])
        return []


def _classify_exception(error: BaseException | None) -> RunOutcome | None:
    """Return whether an exception stopped the run or made it fail, or None for a normal exit."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, SystemExit):
        # A signal's exit status is above 128, and submitit exits with -1 after it has requeued.
        is_signal = isinstance(error.code, int) and not 0 < error.code <= 128
        return "stopped" if is_signal else "failed"
    return "stopped" if isinstance(error, KeyboardInterrupt) else "failed"


def _find_append_only_files(folder: Path) -> dict[str, Path]:
    paths = (path for pattern in _APPEND_ONLY_FILES for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths}
