"""Save and restore the state that a run keeps in Python objects, outside any `state_dict`.

This applies `benchmarl.python_state` to a run. It names the objects that a user's code can change,
and tells the tracker what the run's parts save themselves.
"""

from __future__ import annotations

import collections
import inspect
from collections.abc import Collection
from typing import Any, Protocol

import torch
from torchrl.data import ReplayBuffer
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from benchmarl.callbacks import Callback
from benchmarl.environments.simulator import Simulator, TensorSimulator
from benchmarl.experiment.parts import RunParts
from benchmarl.monitoring.results import Results
from benchmarl.policies.opponent_policies import ActorOpponent
from benchmarl.policies.policy_state import get_tensor_addresses, is_bookkeeping, make_scope
from benchmarl.provenance import is_user_code
from benchmarl.python_state.code_names import find_names, find_stored_attributes
from benchmarl.python_state.constants import PRIMITIVES
from benchmarl.python_state.containers import CONTENT, ModuleGlobals
from benchmarl.python_state.restoration import Write, apply_writes
from benchmarl.python_state.tracking import ChangeTracker, is_same_value
from benchmarl.python_state.walk import ObjectRecord
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs.named_code import find_task_code
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.torchrl_internals import get_buffer_transform

# The sections of a run's state that a restore can leave out. An object's name starts with that of
# its section, except in SHARED. These names are stored in checkpoints.
TRAINING_ENV, EVALUATION_ENV = "training environment", "evaluation environment"
CALLBACK, TASK, SHARED = "callback", "task", "classes and modules"
_REMEMBERED_RUNS = 16
# For each recently closed run, by id: the writes that undo its changes to classes and modules, each
# with the value that it left. Restoring that run in this process must undo them first, since the
# classes and modules are not fresh as they would be in a new process.
_LEFT_BEHIND: dict[str, list[tuple[Write, Any]]] = {}


class PublicContainers(Protocol):
    """The attributes of an `Experiment` that callbacks can change or hold, beyond its parts."""

    losses: dict[str, LossModule]
    optimizers: dict[str, dict[str, torch.optim.Optimizer]]
    target_updaters: dict[str, TargetNetUpdater | None]
    replay_buffers: dict[str, ReplayBuffer]
    results: Results


class RunState:
    """Tracks what a run's algorithm, models, callbacks, task and opponents change after setup.

    Create it right after the callbacks' `on_setup`. The experiment itself is among the tracked
    objects, for the attributes that a subclass or a callback adds to it.
    """

    def __init__(
        self, spec: RunSpec, parts: RunParts, location: RunLocation, experiment: PublicContainers
    ):
        self._spec, self._parts, self._experiment = spec, parts, experiment
        self._id = location.run_id
        self._simulators: dict[str, Simulator] = {
            TRAINING_ENV: parts.collector.stepper.simulator,
            EVALUATION_ENV: parts.evaluator.simulator,
        }
        self._first_optimizers = self._list_optimizers()
        self._not_state: dict[int, Collection[str]] = {}
        # Only the user's code can add state to a simulator that the simulator does not save itself.
        self._walks_simulators = bool(parts.hooks.callbacks) or any(
            isinstance(simulator, TensorSimulator)
            and any(map(is_user_code, simulator.objects().code))
            for simulator in self._simulators.values()
        )
        roots = self._list_roots()
        scope = make_scope(
            roots,
            anchors=self._list_anchors(),
            shared=self._find_callback_arguments(),
            folder=str(location.folder.path),
            has_environment=True,
            **self._describe_saved_elsewhere(),
        )
        self._tracker = ChangeTracker(scope)
        # The attributes that a callback's `on_load_state_dict` may restore. Writes to them wait
        # until it has run, so that nothing is restored twice.
        self._hook_attributes = [
            f"{name}.{attribute}"
            for name, root in roots.items()
            if name.startswith(CALLBACK)
            for attribute in _find_attributes_restored_by_hook(root)
        ]
        self._waiting: list[Write] = []

    def find_hook_attribute(self, path: str) -> str | None:
        """Return the callback attribute that contains `path`, if a hook may restore it."""
        within = (attribute for attribute in self._hook_attributes if path.startswith(attribute))
        return next(
            (
                attribute
                for attribute in within
                if path[len(attribute) :][:1] in ("", ".", "[", " ")
            ),
            None,
        )

    def finish_load(self) -> set[str]:
        """Restore the attributes that `on_load_state_dict` left alone, and return the others."""
        if not self._hook_attributes:
            return set()
        found = (self.find_hook_attribute(write.path) for write in self._tracker.find_undo_writes())
        touched = {attribute for attribute in found if attribute is not None}
        apply_writes(w for w in self._waiting if self.find_hook_attribute(w.path) not in touched)
        self._waiting = []
        return touched

    @property
    def has_user_code(self) -> bool:
        """Whether the run has any callbacks, or any user-defined class or function."""
        return self._tracker.start.has_user_code or bool(self._parts.hooks.callbacks)

    def find_unsavable(self) -> list[str]:
        """Describe the state that a checkpoint will not be able to hold."""
        return [*self._tracker.find_unsavable(), *self._find_unsaved_simulator()]

    def save(self) -> tuple[dict[str, Any], list[str]]:
        """Return the serializable state, and descriptions of what it lacks."""
        state, unsaved = self._tracker.save(
            unchanged=self.has_user_code, **self._describe_saved_elsewhere()
        )
        return state, [*unsaved, *self._find_unsaved_simulator()]

    def load(
        self,
        state: dict[str, Any],
        *,
        is_same_run: bool,
        left_out: Collection[str] = (),
        only_primitives: Collection[str] = (),
    ) -> list[str]:
        """Restore `state` in place.

        Args:
            state: What `save` returned.
            is_same_run: Whether the settings and the code are unchanged. If not, a tensor that the
                saved run never changed keeps its current value, unless it is a parameter.
            left_out: The sections that are not restored.
            only_primitives: The sections in which only numbers and strings are restored, because
                the shapes of their tensors have changed.

        Returns:
            The paths of the saved values that could not be restored.
        """
        tracker, config = self._tracker, self._spec.config
        device = config.sampling_device if config.train_device == "cpu" else config.train_device

        def is_wanted(write: Write) -> bool:
            section = _find_section(write.record)
            is_primitive = type(write.value) in PRIMITIVES and write.slot[0] != CONTENT
            return section not in left_out and (is_primitive or section not in only_primitives)

        # Go back to the state after setup, and then to the initial values of the saved run. Its
        # changes are applied on top of those.
        not_undone = apply_writes(filter(is_wanted, list(tracker.find_undo_writes())))
        starting = self._find_leftover_writes() + [
            write
            for write in tracker.find_unchanged_writes(state)
            if is_same_run or isinstance(write.record.owner, torch.nn.Parameter)
        ]
        for write in filter(is_wanted, starting):
            if not apply_writes([write]):
                tracker.set_initial_value(write)
        plan = tracker.plan(
            state, device, **self._describe_saved_elsewhere() | {"is_hidden": self._is_never_state}
        )
        wanted = list(filter(is_wanted, plan.writes))
        self._waiting = [write for write in wanted if self.find_hook_attribute(write.path)]
        mismatches = apply_writes(
            write for write in wanted if not self.find_hook_attribute(write.path)
        )
        written = {write.path for write in plan.writes}
        mismatches += [path for path in not_undone if path not in written]
        tracker.adopt_initial_hashes(state)
        skipped = (*left_out, *only_primitives)
        return [path for path in (*plan.lost, *mismatches) if not path.startswith(skipped)]

    def remember_leftovers(self) -> None:
        """Record what the run leaves in classes and modules, in case this process restores it."""
        leftovers = []
        for write in self._tracker.find_undo_writes(only_shared=True):
            bare = ObjectRecord(write.record.owner, write.record.name, is_shared=True)
            left = write.present
            is_same_value(left, write.present)  # Compute the digest now, before the data changes.
            leftovers.append((write._replace(record=bare), left))
        if leftovers:
            _LEFT_BEHIND[self._id] = _LEFT_BEHIND.pop(self._id, []) + leftovers
        for old in list(_LEFT_BEHIND)[:-_REMEMBERED_RUNS]:
            del _LEFT_BEHIND[old]

    def _find_leftover_writes(self) -> list[Write]:
        """Return the writes that undo what this run did to the process before it was closed."""
        writes, values = [], dict[tuple[str, Any], Any]()
        for write, left in reversed(_LEFT_BEHIND.get(self._id, [])):
            record = self._tracker.start.records.get(write.record.name)
            if record is not None and _unwrap(record.owner) is _unwrap(write.record.owner):
                place = record.name, write.slot
                # Keep a value that the user has set since then.
                if is_same_value(left, values.get(place, write.present)):
                    values[place] = write.value
                    writes.append(write._replace(record=record))
        return writes

    def _list_roots(self) -> dict[str, Any]:
        """Return the objects to track. Their names and their order are part of the format."""
        parts, experiment, task = self._parts, self._experiment, self._spec.task
        roots: dict[str, Any] = {}
        for role, simulator in self._simulators.items():
            members = simulator.list_parts(with_objects=self._walks_simulators)
            roots |= {f"{role}'s {name}": member for name, member in members.items()}
        counts = collections.Counter[str]()
        for callback in parts.hooks.callbacks:
            counts[name := type(callback).__qualname__] += 1
            number = f" {counts[name]}" if counts[name] > 1 else ""
            roots[f"{CALLBACK} {name}{number}"] = callback
        roots[TASK] = task
        roots |= {f"{TASK}'s {name}": code for name, code in find_task_code(task).items()}
        roots |= {
            "policy": parts.policies.joint,
            "losses": experiment.losses,
            "algorithm": parts.policies.algorithm,
            "optimizers": experiment.optimizers,
            "target_updaters": experiment.target_updaters,
        }
        if (assigned := parts.collector.policies.assigned) is not parts.policies.joint:
            roots["replaced policy"] = assigned
        for group, learner in parts.learners.items():
            extensions = learner.extensions.by_name.items()
            roots |= {f"{name} extension of {group}": each for name, each in extensions}
        for group, buffer in experiment.replay_buffers.items():
            if (transform := get_buffer_transform(buffer)) is not None:
                roots[f"replay transforms of {group}"] = transform
        opponents = {"training": parts.opponents.training, "evaluation": parts.opponents.evaluation}
        for role, policies in opponents.items():
            roots |= {f"{role} opponent of {policy.group}": policy for policy in policies}
        return roots | {"experiment": experiment}

    def _find_callback_arguments(self) -> set[int]:
        """Return the ids of the lists and dicts passed to callbacks, which a script may share."""
        given = (
            vars(callback).get("_constructor_arguments", ((), {}))
            for callback in self._parts.hooks.callbacks
        )
        values = (value for args, kwargs in given for value in (*args, *kwargs.values()))
        return {id(value) for value in values if isinstance(value, list | dict)}

    def _list_anchors(self) -> dict[str, Any]:
        """Return the parts that a user's object may refer to, but that save their own state."""
        parts = self._parts
        anchors: dict[str, Any] = {
            "config": self._spec.config,
            "logger": parts.logger,
            "collector": parts.collector,
            "evaluator": parts.evaluator,
            "results": self._experiment.results,
            "opponents": parts.opponents,
            "recorder": parts.recorder,
        }
        by_group: dict[str, dict[str, Any]] = {
            "learners": parts.learners,
            "replay_buffers": self._experiment.replay_buffers,
        }
        for name, members in by_group.items():
            anchors[name] = members
            anchors |= {f"{name}[{group!r}]": member for group, member in members.items()}
        anchors["callbacks"] = parts.hooks.callbacks
        return {f"experiment.{name}": anchor for name, anchor in anchors.items()}

    def _describe_saved_elsewhere(self) -> dict[str, Any]:
        """Return the fields of the `Scope` that say what the parts currently save themselves."""
        parts = self._parts
        opponents = [*parts.opponents.training, *parts.opponents.evaluation]
        actors = [opponent for opponent in opponents if isinstance(opponent, ActorOpponent)]
        networks = [
            parts.policies.joint,
            parts.collector.policies.assigned,
            *self._experiment.losses.values(),
            *(learner.extensions.modules for learner in parts.learners.values()),
        ]
        simulated: set[int] = set()
        for simulator in self._simulators.values():
            if self._walks_simulators and isinstance(simulator, TensorSimulator):
                graph = simulator.objects()
                simulated.update(map(id, graph.objects))
                self._not_state |= graph.skipped
        in_use = {id(each) for each in self._list_optimizers() if each in self._first_optimizers}

        def is_hidden(owner: Any, attribute: str) -> bool:
            is_saved = attribute == "state" and id(owner) in in_use
            return is_saved or self._is_never_state(owner, attribute)

        covered = get_tensor_addresses([*networks, *actors])
        return {"covered": covered, "simulated": simulated, "is_hidden": is_hidden}

    def _is_never_state(self, owner: Any, attribute: str) -> bool:
        return attribute in self._not_state.get(id(owner), ()) or is_bookkeeping(owner, attribute)

    def _list_optimizers(self) -> list[torch.optim.Optimizer]:
        learners = self._parts.learners.values()
        return [optimizer for learner in learners for optimizer in learner.optimizers.values()]

    def _find_unsaved_simulator(self) -> list[str]:
        """Describe the training simulator's state, if it is of a kind that cannot be saved."""
        if type(self._simulators[TRAINING_ENV]) is Simulator:
            return ["the running episodes (this simulator cannot be saved)"]
        return []


def _find_attributes_restored_by_hook(callback: Callback) -> list[str]:
    """Return the attributes that a callback's own `on_load_state_dict` may assign or change."""
    cls, names, stored = type(callback), set[str](), set[str]()
    pending = [] if cls.on_state_dict is Callback.on_state_dict else ["on_load_state_dict"]
    while pending:
        method = pending.pop()
        for function in [vars(base).get(method) for base in cls.__mro__]:
            if inspect.isfunction(function) and is_user_code(function):
                used = find_names(function.__code__)
                pending += used.attributes - names
                names |= used.attributes
                stored |= find_stored_attributes(function.__code__)
    # An immutable attribute that the hook only reads is restored before the hook runs.
    mutable = {name for name, value in vars(callback).items() if type(value) not in PRIMITIVES}
    return sorted(stored | (names & mutable) - {"experiment"})


def _find_section(record: ObjectRecord) -> str:
    """Return the section that an object belongs to, or an empty string for any other object."""
    sections = (TRAINING_ENV, EVALUATION_ENV, CALLBACK, TASK)
    found = next((section for section in sections if record.name.startswith(section)), "")
    return SHARED if record.is_shared else found


def _unwrap(owner: Any) -> Any:
    """Return the dict of a module's globals, since each walk wraps it anew, or else `owner`."""
    return owner.values if isinstance(owner, ModuleGlobals) else owner
