"""`Restorer` loads a checkpoint into a run, whose settings may differ from the saved ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.environments.vector.simulator import VectorSimulator
from benchmarl.errors import ConfigError
from benchmarl.experiment.checkpointer import ACCEPT_UNSAVED, Checkpointer, list_names
from benchmarl.experiment.parts import RunParts
from benchmarl.experiment.run_state import CALLBACK, EVALUATION_ENV, SHARED, TASK, TRAINING_ENV
from benchmarl.formatting import log_message
from benchmarl.policies.policy_state import plan_instance_writes
from benchmarl.python_state.restoration import apply_writes
from benchmarl.python_state.tracking import is_same_value
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import compatibility
from benchmarl.saved_runs.checkpoint_layout import unpack_checkpoint
from benchmarl.saved_runs.rank_states import describe_other_ranks, select_rank_state
from benchmarl.saved_runs.run_location import RunLocation

# A change in these sections of the config may change the networks' shapes.
_SHAPING_SECTIONS = ("task", "model", "critic_model", "algorithm")
# Restoring these parts may replay episodes, which runs the user's environment code.
_SIMULATING_PARTS = ("progress", "collector", "evaluator")


def find_config_changes(
    saved: Mapping[str, Any], current: Mapping[str, Any], location: RunLocation
) -> compatibility.Changes:
    """Return the settings that differ from a checkpoint's, or raise if one may not change."""
    return compatibility.check_config(saved, current, by_name=location.by_name) | location.changes


@dataclasses.dataclass(frozen=True)
class _Reusable:
    """Flags that say which saved task and environment states are still valid for the run."""

    task: bool  # A simulator's state holds its task's values, and would undo a change to them.
    training_envs: bool
    evaluation_task: bool
    evaluation_envs: bool

    @classmethod
    def find(cls, changes: compatibility.Changes, *, has_same_env_count: bool) -> Self:
        """Derive the flags from the settings that have changed since the checkpoint."""

        def is_unchanged(*fields: str) -> bool:
            return not any(f"experiment.{field}" in changes for field in fields)

        task = not any(name.partition(".")[0] == "task" for name in changes)
        # The environments carry the opponents' hidden states.
        envs = task and is_unchanged("opponents")
        variant = is_unchanged("evaluation_task_overrides", "evaluation_opponents", "opponents")
        evaluation_envs = envs and variant and is_unchanged("evaluation_episodes")
        return cls(task, envs and has_same_env_count, variant, evaluation_envs)


class Restorer:
    """Loads a checkpoint into a run's parts, and remembers what the checkpoint lacked.

    Args:
        spec: The run's task, configs and seed.
        parts: The parts to load into.
        location: The run's folder, and how it relates to the checkpoint's.
        checkpointer: Describes the run, for comparison with the checkpoint's.
        attributes: The experiment's `__dict__`, to which the user's code may have added state.
    """

    def __init__(
        self,
        spec: RunSpec,
        parts: RunParts,
        location: RunLocation,
        checkpointer: Checkpointer,
        attributes: Mapping[str, Any],
    ):
        self._config, self._parts, self._location = spec.config, parts, location
        self._task, self._checkpointer, self._attributes = spec.task, checkpointer, attributes
        self._missing: list[str] = []
        self._before_training: str | None = None  # A message that an evaluation does not need.
        self._restored_attributes: dict[str, Any] = {}

    def check(self, checkpoint: Mapping[str, Any]) -> compatibility.Changes:
        """Raise `ConfigError` if the checkpoint does not fit, or return the changed settings."""
        saved = unpack_checkpoint(checkpoint)
        current = self._checkpointer.initial_configs
        changes = find_config_changes(saved["config"], current, self._location)
        self._task.check_changed_settings(changes)
        # The user's code may have added layers, which exist only once its Python state is back.
        may_grow = saved["loss_values"] is not None
        if not may_grow or any(name.startswith(_SHAPING_SECTIONS) for name in changes):
            self._check_networks(saved, changes)
        self._find_changes_by_group(saved)
        return changes

    def restore(
        self, checkpoint: Mapping[str, Any], call_hooks: Callable[[], object], *, is_rollback: bool
    ) -> None:
        """Load `checkpoint` into the parts.

        Args:
            checkpoint: The result of `Experiment.state_dict`.
            call_hooks: Lets the callbacks read their own entries.
            is_rollback: Whether a callback loads it in the middle of an iteration.
        """
        parts, changes, saved = self._parts, self.check(checkpoint), unpack_checkpoint(checkpoint)
        saved, same_ranks = select_rank_state(saved, parts.collective)
        same_count = len(saved["collector"]["episode_ids"]) == parts.collector.env.batch_size[0]
        reusable = _Reusable.find(changes, has_same_env_count=same_count and same_ranks)
        stateful, options = parts.get_stateful_parts(), self._make_options(saved, reusable)
        # The saved config's frozen groups train again, unless this run's config freezes them too.
        was_frozen = saved["config"]["experiment"]["fields"]["frozen_groups"]
        saved["progress"]["trained_groups"] = [*saved["trained_groups"], *was_frozen]

        def load(names: Iterable[str]) -> dict[str, Any]:
            return {n: stateful[n].load_state_dict(saved[n], **options.get(n, {})) for n in names}

        # The Python state comes first, since it may add layers or replace an optimizer.
        attributes_before = set(self._attributes)
        lost = self._load_python_state(saved, changes, reusable, is_rollback=is_rollback)
        if saved["callbacks"] and not parts.hooks.callbacks:  # They may have changed a model.
            apply_writes(plan_instance_writes(parts.policies.joint, saved["policy_values"]))
        self._check_networks(saved, changes)
        compatibility.report_changes(saved, self._checkpointer.describe_run(), changes)

        episodes_continue = load(_SIMULATING_PARTS)["collector"]
        if isinstance(parts.collector.stepper.simulator, VectorSimulator):
            self._load_python_state(saved, changes, reusable, is_rollback=is_rollback)
        if not parts.logger.is_writing:
            added = self._attributes.keys() - attributes_before
            self._restored_attributes = {name: self._attributes[name] for name in sorted(added)}
        mismatched = load(name for name in stateful if name not in _SIMULATING_PARTS)["learners"]
        for group, names in mismatched.items():
            lost += [f"the state of optimizers[{group!r}][{name!r}]" for name in names]

        self._missing = list(saved["unsaved"] or ())
        if not same_ranks:
            self._before_training = describe_other_ranks(saved, parts.collective)
        elif not episodes_continue:
            self._report_restarted_episodes(saved, reusable)
        if not reusable.evaluation_task:
            parts.evaluator.forget_best()  # Its return was earned on another task or opponent.
        for name, value in saved["config_edits"].items():
            if f"experiment.{name}" not in changes and name in self._config.__dataclass_fields__:
                setattr(self._config, name, value)
        call_hooks()
        self._report_lost(lost, saved, changes, is_rollback=is_rollback)

    def check_can_train(self) -> None:
        """Raise `ConfigError` if state was not restored, unless the user has accepted that."""
        if self._before_training is not None:
            log_message(self._before_training)
            self._before_training = None
        if self._config.resume.accept_unsaved_state:
            return
        restored, current = self._restored_attributes, self._attributes
        if reset := [
            name for name, old in restored.items() if not is_same_value(old, current.get(name))
        ]:
            raise ConfigError(
                f"The experiment's {list_names(reset)} was restored, and then set again. "
                f"In a subclass, set it before super().__init__(). Or set {ACCEPT_UNSAVED}."
            )
        if self._missing:
            raise ConfigError(
                f"The checkpoint lacks {list_names(self._missing)}, so results would differ from "
                f"an uninterrupted run's. Set {ACCEPT_UNSAVED} to continue without it, or start a "
                "new run."
            )

    def _make_options(self, saved: Mapping[str, Any], reusable: _Reusable) -> dict[str, Any]:
        """Return the keywords that tell each part how the run differs from the saved one."""
        location = self._location
        return {
            "progress": {"group_map": self._parts.policies.inputs.specs.group_map},
            "collector": {"same_environments": reusable.training_envs},
            "evaluator": {"same_environments": reusable.evaluation_envs},
            "learners": {"changed_fields": self._find_changes_by_group(saved)},
            "recorder": {"branch": location.folder.path if location.is_branch else None},
        }

    def _find_changes_by_group(self, saved: Mapping[str, Any]) -> dict[str, set[str]]:
        current = self._checkpointer.initial_configs
        return {
            group: set(compatibility.find_group_changes(saved["config"], current, group))
            for group in self._parts.learners
        }

    def _check_networks(self, saved: Mapping[str, Any], changes: compatibility.Changes) -> None:
        learners, policy = self._parts.learners, self._parts.policies.joint
        shapes = self._checkpointer.describe_run()["shapes"]
        compatibility.check_shapes(saved["shapes"], shapes, changes)
        saved_losses = [saved["learners"][group]["loss"] for group in learners]
        current = [policy.state_dict(), *(each.loss.state_dict() for each in learners.values())]
        for group, learner in learners.items():
            saved_losses.append(saved["learners"][group].get("extensions", {}).get("modules", {}))
            current.append(learner.extensions.modules.state_dict())
        compatibility.check_parts(
            [saved["collector"]["policy_state_dict"], *saved_losses], current, changes
        )

    def _load_python_state(
        self,
        saved: Mapping[str, Any],
        changes: compatibility.Changes,
        reusable: _Reusable,
        *,
        is_rollback: bool,
    ) -> list[str]:
        """Restore the state in Python objects, and return the paths that could not be restored."""
        python_state = self._checkpointer.python_state
        if saved["python_state"] is None or python_state is None:
            return []
        left_out = [] if reusable.task else [TASK, TRAINING_ENV, EVALUATION_ENV]
        if is_rollback or (not reusable.task and self._location.is_fork):
            # A callback that rolls the run back keeps its state, so that it remembers doing so. A
            # fork onto a new task starts with fresh callbacks.
            left_out += [CALLBACK, SHARED]
        fits = {TRAINING_ENV: reusable.training_envs, EVALUATION_ENV: reusable.evaluation_envs}
        # Otherwise the evaluator would mistake these writes for a curriculum's change to the task.
        with self._parts.evaluator.using_environment():
            return python_state.load(
                saved["python_state"],
                is_same_run=all(map(is_runtime_only, changes)),
                left_out=left_out,
                only_primitives=[name for name, does_fit in fits.items() if not does_fit],
            )

    def _report_restarted_episodes(self, saved: Mapping[str, Any], reusable: _Reusable) -> None:
        simulator, fits = self._parts.collector.stepper.simulator, reusable.training_envs
        cause = simulator.why_unrestored if fits else "the environments have changed"
        log_message(
            f"Episodes restart, since {cause}. Results will differ from an uninterrupted run's."
        )
        if fits and saved["unsaved"] is not None and isinstance(simulator, VectorSimulator):
            self._missing.append(f"the running episodes ({cause})")

    def _report_lost(
        self,
        lost: list[str],
        saved: Mapping[str, Any],
        changes: compatibility.Changes,
        *,
        is_rollback: bool,
    ) -> None:
        """Report the saved values that could not be restored.

        If the run's settings are unchanged, these values also make `check_can_train` fail.
        """
        if (python_state := self._checkpointer.python_state) is not None:
            # An attribute that a callback has restored itself is not reported.
            restored = python_state.finish_load()
            lost, self._missing = (
                [name for name in names if python_state.find_hook_attribute(name) not in restored]
                for names in (lost, self._missing)
            )
        has_its_callbacks = saved["callbacks"] == self._checkpointer.describe_run()["callbacks"]
        if lost and has_its_callbacks and not is_rollback:
            log_message(f"These saved values could not be restored: {list_names(lost)}.")
            if saved["unsaved"] is not None and all(map(is_runtime_only, changes)):
                self._missing += lost
