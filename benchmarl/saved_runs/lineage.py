"""Decide whether a checkpoint is resumed, is refused, or starts a new run.

If the settings and the fingerprint equal the checkpoint's, the run resumes. Runtime-only options,
such as the budget, may differ. Otherwise the outcome depends on how the checkpoint was chosen:

- By `run_name`: an error, unless `resume.accept_changes` or `resume.retrain` is set.
- By `restore_file`: a new run starts from the checkpoint in a new folder (a *fork*). With
  `resume.accept_changes`, a change of code alone lets the same run continue.
- By `Experiment.reload_from_file`: as by `restore_file`, except that after a change of code alone
  the run can be evaluated, but not trained, unless `resume.accept_changes` is set.

Every change that a run continues with is recorded in its `config.yaml`, and reports mention it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from benchmarl.callbacks import CallbackDispatcher
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.environments.simulator import Simulator
from benchmarl.errors import ConfigError, RecordError
from benchmarl.formatting import log_message
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import compatibility, config_io
from benchmarl.saved_runs.initial_values import digest_first_values
from benchmarl.saved_runs.origin import Origin
from benchmarl.saved_runs.run_fingerprint import CallbackRecipe, CodeWatch
from benchmarl.saved_runs.run_location import RunLocation, find_run_location
from benchmarl.storage.checkpoint import OWN_SECTION
from benchmarl.storage.fingerprint_record import (
    CALLBACK_ORDER,
    CALLBACK_PREFIX,
    TASK_PREFIX,
    Fingerprint,
    describe_changes,
    summarize,
)
from benchmarl.storage.status_files import ACCEPTED, CONFIG, read_record

Checkpoint = dict[str, Any] | None

# A run may continue after these options change, but its later scores then measure something else.
_EVALUATION_OPTIONS = tuple(
    f"experiment.evaluation_{name}"
    for name in ("task_overrides", "opponents", "deterministic_actions")
)
_FIRST_VALUES = "first_task_values"
_ACCEPT = "experiment.resume.accept_changes=true to continue anyway, which reports will mention"


@dataclasses.dataclass(frozen=True)
class Launch:
    """Says how an experiment was started, if the user did not call its constructor.

    Attributes:
        is_reloaded: Whether `Experiment.reload_from_file` built it.
        code: In a sweep's worker, the fingerprint and the ignored pieces from the sweep's own
            process. The worker lacks the source of the script's code.
        origin: In a sweep's worker, the command and the source files of the sweep's own process.
        repeated: For `benchmarl run --from`, the "platform" and the "first_budget" of the run that
            is trained again. Its configs are complete, so no preset is applied to them.
    """

    is_reloaded: bool = False
    code: tuple[Fingerprint, set[str]] | None = None
    origin: Origin | None = None
    repeated: Mapping[str, Any] | None = None


class Lineage:
    """Holds a run's fingerprint and accepted changes, and decides how it follows a checkpoint.

    Call `find_location`, `finish_build` and `start_training` in this order.

    Attributes:
        watch: Holds the fingerprint.
        edits: Describes the code that was edited since the checkpoint, until training starts.
        is_task_changed: Whether the task's code or objects differ from the checkpoint's.
    """

    def __init__(
        self, spec: RunSpec, hooks: CallbackDispatcher, launch: Launch, experiment_class: type
    ):
        recipes = map(CallbackRecipe.from_callback, hooks.callbacks)
        self.watch = CodeWatch(spec, recipes, experiment_class)
        if launch.code is not None:
            self.watch.fingerprint, self.watch.ignored = launch.code
        self._spec, self._hooks, self._launch = spec, hooks, launch
        self._accepted: list[dict[str, Any]] = []
        self._frames = 0  # The frame count of the checkpoint.
        self._changes: list[str] = []  # These join the accepted ones when training starts.
        self._needed_callbacks: list[str] = []
        self._blocking_changes: str | None = None  # The changes that prevent training, if any.
        self._first_values: dict[str, str] = {}
        self.edits: list[str] = []
        self.is_task_changed = False

    def serialize(self) -> dict[str, Any]:
        """Return the entries that store the fingerprint and accepted changes in a saved config."""
        return {**self.watch.fingerprint.serialize(), ACCEPTED: list(self._accepted)}

    def find_location(
        self, config: ExperimentConfig, stem: str, *, is_retrained: bool = False
    ) -> tuple[RunLocation, Checkpoint]:
        """Return where the run writes, and the checkpoint that it starts from. Write nothing.

        Args:
            config: The experiment's settings.
            stem: The beginning of the name of a new run that has no `run_name`.
            is_retrained: Whether to ignore the checkpoints in the folder `run_name`.

        Raises:
            ConfigError: If `run_name` names a run that has changed, or a folder with other files.
        """
        location, checkpoint = find_run_location(config, stem, resumes_by_name=not is_retrained)
        if checkpoint is None or OWN_SECTION not in checkpoint:
            return location, checkpoint
        section, now = checkpoint[OWN_SECTION], config_io.serialize_configs(self._spec)
        self._frames = checkpoint["state"]["total_frames"]
        saved = self._read_latest_config(section, location)
        differing = config_io.diff_configs(saved, now)
        learning_changes = {
            name: pair
            for name, pair in differing.items()
            if not is_runtime_only(name) and (name != "seed" or location.by_name)
        }
        code_changes = self._find_code_changes(saved)
        descriptions = [
            *compatibility.describe_each(learning_changes),
            *describe_changes(code_changes),
        ]
        edited = {name: state for name, state in code_changes.items() if state == "has changed"}
        self.edits = describe_changes(edited)
        accepts_changes = config.resume.accept_changes

        if location.by_name and descriptions and config.resume.retrain:
            log_message(
                f"Training {location.name} again from the start, since {summarize(descriptions)}."
            )
            return self.find_location(config, stem, is_retrained=True)
        if location.by_name and descriptions and not accepts_changes:
            raise ConfigError(
                "experiment.run_name names an existing run with different settings or code: "
                f"{summarize(descriptions)}. Choose another name to start in a new folder; or set "
                "experiment.resume.retrain=true to start again and keep the old results in a "
                f"subfolder; or set {_ACCEPT}.{self.watch.locate(code_changes)}"
            )
        self._check_callbacks(section["callbacks"], learning_changes, code_changes, accepts_changes)

        has_new_code = bool(code_changes) and not accepts_changes
        only_adds_callbacks = _only_adds_callbacks(code_changes)
        # With the same settings and folder, the user means to continue this very run. New code is
        # then probably an oversight, and a silent fork would hide it.
        is_same_run_meant = not learning_changes and not location.is_branch
        is_reloaded = self._launch.is_reloaded and not only_adds_callbacks
        if has_new_code and is_same_run_meant and (is_reloaded or self._find_missing_callbacks()):
            # Raise later, since evaluating is still fine.
            self._blocking_changes = summarize(descriptions)
        elif not location.by_name and (learning_changes or has_new_code):
            source, location = location, location.fork(config, stem)
            if only_adds_callbacks and is_same_run_meant:
                location.evaluated_in = source.folder.path
        location.check_folder(config)

        evaluation_changes = {
            name: differing[name] for name in _EVALUATION_OPTIONS if name in differing
        }
        self._changes = descriptions + compatibility.describe_each(evaluation_changes)
        # For values that earlier runs in this process have changed, keep the saved digests.
        if before := Fingerprint.read(saved):
            kept = self.watch.ignored & before.pieces.keys()
            self.watch.fingerprint.pieces |= {name: before.pieces[name] for name in sorted(kept)}
        self._accepted = list(saved.get(ACCEPTED, ()))
        return location, checkpoint

    def finish_build(
        self, location: RunLocation, checkpoint: Checkpoint, simulator: Simulator
    ) -> None:
        """Add to `location.changes` the changes of code that make saved state invalid.

        `simulator` is that of the training environments, which must not have stepped yet.
        """
        pieces = self.watch.fingerprint.pieces
        if any(name.startswith(TASK_PREFIX) for name in pieces):
            self._first_values = digest_first_values(simulator)
        if checkpoint is None:
            return
        saved, task = checkpoint[OWN_SECTION]["config"], self._spec.task
        code_changes = self._find_code_changes(saved)
        task_changes = {
            name: state for name, state in code_changes.items() if name.startswith(TASK_PREFIX)
        }
        self.is_task_changed = bool(task_changes)
        before, now = saved.get(_FIRST_VALUES, {}), self._first_values
        is_set_up_alike = all(before[path] == now[path] for path in before.keys() & now.keys())
        config_pieces = tuple(f"{TASK_PREFIX}task.{key}" for key in task.config)
        if code_changes:
            location.changes["algorithm.code"] = None, summarize(describe_changes(code_changes))
        if saved["task"]["name"] != task.name:
            location.changes["task.code"] = None, "the task is a different one"
        elif task_changes and (
            not is_set_up_alike or any(n.startswith(config_pieces) for n in task_changes)
        ):
            location.changes["task.code"] = None, "the task's values have changed"

    def add_to_checkpoint(self, state: dict[str, Any]) -> None:
        """Store the fingerprint and the accepted changes in the config of a checkpoint."""
        state[OWN_SECTION]["config"] |= {
            **self.serialize(),
            _FIRST_VALUES: dict(self._first_values),
        }

    def start_training(self, location: RunLocation) -> None:
        """Record the changes that the user has accepted. Raise `ConfigError` for any others."""
        missing = [f"{CALLBACK_PREFIX}{name} is missing" for name in self._find_missing_callbacks()]
        if missing and not self._spec.config.resume.accept_changes:
            raise ConfigError(
                f"The run that wrote {location.path} had callbacks that this one lacks: "
                f"{summarize(missing)}. "
                "Pass them again as callbacks=[...]; or start a new run in a new folder, and load "
                f"these weights with experiment.init_from; or set {_ACCEPT}."
            )
        if self._blocking_changes is not None:
            raise ConfigError(
                f"The run that wrote {location.path} had different code or values: "
                f"{self._blocking_changes}. "
                "Set experiment.run_name or experiment.save_folder to continue as a new run in a "
                f"new folder; or train it again with its original command; or set {_ACCEPT}."
            )
        if changes := list(dict.fromkeys(self._changes + missing)):
            self._accepted.append({"frames": self._frames, "changes": changes})
            where = f" This is a new run, in {location.folder.path}." if location.is_fork else ""
            log_message(f"Continuing with changes: {summarize(changes)}.{where}")
        self._changes, self._needed_callbacks, self.edits = [], [], []

    def record_start(self, location: RunLocation, frames: int, platform: Mapping[str, Any]) -> None:
        """Add the command, the commit and the source files to the run's `provenance.yaml`."""
        origin = self._launch.origin or Origin.capture(self.watch)
        origin.record(location, frames, self._hooks.callbacks, platform)

    def _check_callbacks(
        self,
        saved_callbacks: list[str],
        learning_changes: compatibility.Changes,
        code_changes: Mapping[str, str],
        accepts_changes: bool,
    ) -> None:
        """Note which of the checkpoint's callbacks training needs, and warn of missing ones."""
        # Fine-tuning on another task, or with another algorithm, needs none of the callbacks.
        if not any(name.partition(".")[0] in ("task", "algorithm") for name in learning_changes):
            is_task_changed = any(name.startswith(f"{TASK_PREFIX}task.") for name in code_changes)
            self._needed_callbacks = [] if is_task_changed else list(saved_callbacks)
        if (missing := self._find_missing_callbacks()) and not accepts_changes:
            warnings.warn(
                f"The checkpoint's run had the callbacks {', '.join(missing)}, which this one "
                "lacks. It can be evaluated, but to continue training, pass them as "
                "callbacks=[...].",
                stacklevel=3,
            )

    def _find_missing_callbacks(self) -> list[str]:
        """Return the checkpoint's callbacks that this run lacks. Older runs stored only names."""
        present = {type(callback).__name__ for callback in self._hooks.callbacks}
        return [name for name in self._needed_callbacks if name not in present]

    def _find_code_changes(self, saved: Mapping[str, Any]) -> dict[str, str]:
        """Return how this run's fingerprint differs from that of a saved config, by piece."""
        before = Fingerprint.read(saved)
        return before.find_changes(self.watch.fingerprint, self.watch.ignored) if before else {}

    def _read_latest_config(
        self, section: Mapping[str, Any], location: RunLocation
    ) -> Mapping[str, Any]:
        """Return the checkpoint's config, or the folder's if a change was accepted since then."""
        with contextlib.suppress(RecordError, LookupError, TypeError):
            record = read_record(location.folder.path / CONFIG)
            later = record[ACCEPTED][len(section["config"].get(ACCEPTED, ())) :]
            is_since = later[0]["frames"] == self._frames or location.by_name
            if record["run_id"] == section["id"] and is_since:
                return record
        return section["config"]


def _only_adds_callbacks(code_changes: Mapping[str, str]) -> bool:
    """Return whether callbacks were added and nothing else changed, which is no oversight."""
    return "is new" in code_changes.values() and all(
        name.startswith(CALLBACK_PREFIX) and (state == "is new" or name == CALLBACK_ORDER)
        for name, state in code_changes.items()
    )
