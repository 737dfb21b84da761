"""`Checkpointer` saves a run. A checkpoint is the union of the states of the run's parts."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.experiment.fixed_settings import FixedSettings
from benchmarl.experiment.parts import RunParts
from benchmarl.experiment.run_state import RunState
from benchmarl.formatting import log_message
from benchmarl.policies.policy_state import capture_values
from benchmarl.python_state.walk import format_path
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.checkpoint_layout import pack_checkpoint
from benchmarl.saved_runs.curriculum import take_task_snapshot
from benchmarl.saved_runs.rank_states import add_rank_states, extract_rank_state
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.storage.checkpoint import check_round_trip

ACCEPT_UNSAVED = "experiment.resume.accept_unsaved_state=true"
_MAX_LISTED = 8


class Checkpointer:
    """Gathers a run's state into a checkpoint, and writes it to the run folder.

    Attributes:
        initial_configs: The serialized configs as they were when the parts were built.
        python_state: Tracks the state in Python objects, from the end of set-up on.
        is_requested: Whether a callback has asked for a save at the end of this iteration.
        saved_at: The `time.monotonic()` of the last save, or of the start.
    """

    def __init__(
        self,
        spec: RunSpec,
        parts: RunParts,
        location: RunLocation,
        fixed: FixedSettings,
        initial_configs: dict[str, Any],
    ):
        self.initial_configs = initial_configs
        self.python_state: RunState | None = None
        self.is_requested = False
        self.saved_at = time.monotonic()
        self._spec, self._parts, self._location, self._fixed = spec, parts, location, fixed
        self._is_writing = False
        self._reported_unsaved: set[str] = set()

    def save(self, make_checkpoint: Callable[[], dict[str, Any]]) -> Path:
        """Write a checkpoint, and return its path.

        `make_checkpoint` must call `gather`, and may add entries, such as those of callbacks.
        """
        self._is_writing = True
        try:
            checkpoint = make_checkpoint()
        finally:
            self._is_writing = False
        frames, keep = self._parts.progress.total_frames, self._spec.config.keep_checkpoints_num
        collective, folder = self._parts.collective, self._location.folder
        if collective.size > 1:
            add_rank_states(checkpoint, collective.gather_values(extract_rank_state(checkpoint)))
        path = (
            folder.checkpoint_path(frames)
            if collective.rank
            else folder.save(checkpoint, frames, keep)
        )
        self.saved_at, self.is_requested = time.monotonic(), False
        return path

    def gather(self) -> dict[str, Any]:
        """Return the checkpoint of the run as it is now."""
        parts = self._parts.get_stateful_parts()
        states = {name: part.state_dict() for name, part in parts.items()}
        if not self._is_writing:  # If it is written at once, the buffer need not be copied.
            for learner_state in states["learners"].values():
                learner_state["buffer"] = copy.deepcopy(learner_state["buffer"])
        description = {
            **self.describe_run(),
            "config": self.serialize_configs(),
            "config_edits": self._find_config_edits(runtime_only=False),
            "first_budget": self._fixed.first_budget,
            "specs": self._parts.policies.inputs.specs.serialize(),
        }
        if self._parts.collective.size > 1:
            description["rank"] = self._parts.collective.rank
        return pack_checkpoint(
            description | states | self._gather_python_state(),
            # BenchMARL has no collector under collect_with_grad.
            has_top_level_collector=not self._spec.config.collect_with_grad,
        )

    def track_python_state(self, python_state: RunState) -> None:
        """Start tracking state after `on_setup`, and report what a checkpoint cannot hold."""
        self.python_state = python_state
        self._report_unsaved(python_state.find_unsavable())
        if python_state.has_user_code:  # Built-in parts are tested, and start-up should be short.
            parts = self._parts
            modules = [parts.policies.joint, parts.collector.env.transform]
            states = [part.state_dict() for part in (*modules, *parts.learners.values())]
            check_round_trip({"parts": states})

    def serialize_configs(self) -> dict[str, Any]:
        """Return the initial configs, with the current values of the runtime-only fields."""
        configs = copy.deepcopy(self.initial_configs)
        configs["experiment"]["fields"] |= self._find_config_edits(runtime_only=True)
        return configs

    def describe_run(self) -> dict[str, Any]:
        """Return the properties of this run that a restore compares with the checkpoint's."""
        return {
            "name": self._location.name,
            "id": self._location.run_id,
            "callbacks": [type(callback).__name__ for callback in self._parts.hooks.callbacks],
            "platform": self._fixed.describe_platform(self._spec),
            "shapes": self._list_shapes(),
        }

    def _list_shapes(self) -> dict[str, list[int]]:
        inputs, shapes = self._parts.policies.inputs, dict[str, list[int]]()
        for specs in (inputs.make_observation_spec(), inputs.specs.action_spec):
            shapes |= {".".join(key): list(spec.shape) for key, spec in specs.items(True, True)}
        for group, learner in self._parts.learners.items():
            parameters = [
                *learner.loss.named_parameters(),
                *learner.extensions.modules.named_parameters(),
            ]
            shapes |= {f"{group}.{name}": list(value.shape) for name, value in parameters}
        return shapes

    def _find_config_edits(self, *, runtime_only: bool) -> dict[str, Any]:
        """Return the fields of the experiment's config that were assigned after construction."""
        initial = self.initial_configs["experiment"]["fields"]
        current = config_io.serialize_configs(self._spec)["experiment"]["fields"]
        return {
            name: value
            for name, value in current.items()
            if value != initial[name] and is_runtime_only(f"experiment.{name}") == runtime_only
        }

    def _gather_python_state(self) -> dict[str, Any]:
        """Return the state that lies outside the state dicts.

        The values of the policy, the losses and the task are also stored separately, so that they
        can be loaded without rebuilding the run.
        """
        parts, tracked = self._parts, self.python_state
        state, unsaved = (None, []) if tracked is None else tracked.save()
        self._report_unsaved(unsaved)
        values = dict.fromkeys(("loss_values", "task_values"))
        if tracked is not None and tracked.has_user_code:
            values = {
                "loss_values": {g: capture_values(each.loss) for g, each in parts.learners.items()},
                "task_values": take_task_snapshot(self._spec.task, parts.evaluator.simulator),
            }
        values["policy_values"] = capture_values(parts.policies.joint)
        return {"python_state": state, "unsaved": unsaved, **values}

    def _report_unsaved(self, names: list[str]) -> None:
        tracked = self.python_state
        names = [name for name in names if not (tracked and tracked.find_hook_attribute(name))]
        if new := [name for name in names if name not in self._reported_unsaved]:
            self._reported_unsaved.update(new)
            log_message(
                f"A checkpoint cannot hold {list_names(new)}. "
                f"Resuming without it will need {ACCEPT_UNSAVED}."
            )


def list_names(names: list[str]) -> str:
    """Join the first few paths of Python values for a message."""
    listed, more = ", ".join(map(format_path, names[:_MAX_LISTED])), len(names) - _MAX_LISTED
    return f"{listed} and {more} more" if more > 0 else listed
