"""Running many updates in one call, as a routine of the graphs that `Update` has compiled.

Each pass of the routine is `Update.__call__`: gather the minibatch, compute the clipped gradients,
test `stops_updating` and that the gradients are finite, take the step, and do `after_update`.
Whatever is out of the ordinary ends the routine, and is left to `Update`: a graph that has yet to
be compiled, a failed guard, a recheck, the KL stop, or a gradient that is not finite.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarl.algorithms import Algorithm
from benchmarl.compilation.compiled_function import Specialization
from benchmarl.compilation.compiled_procedure import CompiledVariant
from benchmarl.compilation.runtime.routine import (
    Action,
    Gather,
    ReadRow,
    Routine,
    StopUnless,
    When,
    WriteRow,
)
from benchmarl.tensordict_utils import FlatTensors
from benchmarl.training.compiled_step import StepKind
from benchmarl.training.minibatches import PredictableMinibatches, Upcoming
from benchmarl.training.update import Gradients, Update
from benchmarl.training.update_log import UpdateLog


class _Parts(NamedTuple):
    """The compiled code of some updates, in the order in which it runs."""

    gradients: Specialization
    stops_updating: list[Action]
    steps: dict[StepKind, CompiledVariant]
    after_update: list[Action]


class _UpdateRoutine(NamedTuple):
    """A routine, and the tensors with a row for each of its passes."""

    routine: Routine
    made_of: list[object]  # It is valid for as long as these are the same objects.
    rows: Tensor
    links: Tensor
    is_kind: dict[StepKind, Tensor]  # Empty if all passes take the same kind of step.
    values: FlatTensors


class CompiledUpdates:
    """Applies as many of a group's updates as it can without returning to Python."""

    def __init__(self, group: str, algorithm: Algorithm, update: Update):
        self._group, self._algorithm, self._update = group, algorithm, update
        self._routines: dict[Hashable, _UpdateRoutine] = {}

    def run(self, minibatches: PredictableMinibatches, log: UpdateLog) -> Gradients | None:
        """Apply updates and add them to `log`, until it is full or one of them needs `Update`.

        Returns:
            The gradients of that update, if they have been computed already.
        """
        update = self._update
        while log.count < log.n_updates and update.can_repeat():
            # Indices are drawn in turn with the loss's noise. After an interruption there may be
            # more of them, each of which would waste what was drawn ahead.
            may_draw_ahead = log.count == 0 and not update.compute_gradients.draws_noise
            upcoming = minibatches.peek(log.n_updates - log.count, may_draw_ahead=may_draw_ahead)
            parts, kinds = self._find_parts(upcoming)
            if parts is None or (bound := self._bind(parts, upcoming, kinds)) is None:
                minibatches.advance(0)
                break
            reached, cause = parts.gradients.program.repeat(bound.routine, 0, len(kinds))
            has_stepped = cause is None or any(cause is each for each in parts.after_update)
            n_applied = reached if has_stepped else reached - 1
            minibatches.advance(n_applied)
            log.add_rows(bound.values, n_applied)
            update.record_repeats(reached, n_applied, needs_hook=has_stepped and cause is not None)
            if not has_stepped:
                return parts.gradients.result
            if cause is None and reached < len(kinds):
                break
        return None

    def _find_parts(self, upcoming: Upcoming) -> tuple[_Parts | None, list[StepKind]]:
        """Return the code for the first of these minibatches, and the kind of each one's step."""
        update, (count, size) = self._update, upcoming.rows.shape
        if (gradients := update.compute_gradients.find(size)) is None:
            return None, []
        stops_updating = update.stops_updating.find_actions(gradients.result.values)
        after_update = update.after_update.find_actions()
        if stops_updating is None or after_update is None:
            return None, []
        kinds, steps = update.step.plan(self._plan_resting(count)), {}
        roots = update.step.prepare(gradients.result.gradients)
        for kind in dict.fromkeys(kinds):
            if (step := update.step.procedure.find(kind, roots)) is None:
                kinds = kinds[: kinds.index(kind)]
                break
            steps[kind] = step
        return _Parts(gradients, stops_updating, steps, after_update) if steps else None, kinds

    def _plan_resting(self, count: int) -> list[Collection[int]]:
        """Return the ids of the parameters that rest in each of the next updates."""
        algorithm, group = self._algorithm, self._group
        if type(algorithm).count_updates is Algorithm.count_updates:
            return [frozenset(map(id, algorithm.resting_parameters(group)))] * count
        plan: list[Collection[int]] = []
        for _ in range(count):
            plan.append(frozenset(map(id, algorithm.resting_parameters(group))))
            algorithm.count_updates(group, 1)
        algorithm.count_updates(group, -count)
        return plan

    def _bind(
        self, parts: _Parts, upcoming: Upcoming, kinds: list[StepKind]
    ) -> _UpdateRoutine | None:
        """Return a routine that is ready for these updates, or None if the data has changed."""
        key, count = (upcoming.rows.shape[1], frozenset(parts.steps)), len(kinds)
        made_of = [parts.gradients, upcoming.columns, *map(parts.steps.get, sorted(parts.steps))]
        made_of += *parts.stops_updating, None, *parts.after_update
        bound = self._routines.get(key)
        if bound is None or len(bound.rows) < count or not _are_same(bound.made_of, made_of):
            if (bound := self._build(parts, upcoming, count, made_of)) is None:
                return None
            self._routines[key] = bound
        bound.rows[:count] = upcoming.rows[:count]
        if upcoming.links is not None:
            bound.links[:count] = upcoming.links[:count]
        for kind, flags in bound.is_kind.items():
            flags[:count] = torch.tensor([each == kind for each in kinds])
        return bound

    def _build(
        self, parts: _Parts, upcoming: Upcoming, count: int, made_of: list[object]
    ) -> _UpdateRoutine | None:
        program, result = parts.gradients.program, parts.gradients.result
        if (targets := self._update.compute_gradients.match(program, upcoming.columns)) is None:
            return None
        rows, links = torch.empty(2, count, upcoming.rows.shape[1], dtype=torch.int64)
        gathers = [
            ReadRow(target, rows)
            if source is None
            else Gather(target, source, rows if ends is None else links, ends)
            for target, (source, ends) in targets
        ]
        values = {key: value.new_empty(count, *value.shape) for key, value in result.values.items()}
        actions: list[Action] = [*parts.stops_updating, StopUnless(result.is_finite)]
        actions += (WriteRow(values[key], result.values[key]) for key in values)
        is_kind = {}
        for kind, step in parts.steps.items():
            if len(parts.steps) == 1:
                actions += step.routine.actions
            else:
                is_kind[kind] = torch.zeros(count, dtype=torch.bool)
                flag = torch.zeros((), dtype=torch.bool)
                actions += ReadRow(flag, is_kind[kind]), When(flag, step.routine.actions)
        routine = program.make_routine(gathers, [*actions, *parts.after_update])
        return _UpdateRoutine(routine, made_of, rows, links, is_kind, values)


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
