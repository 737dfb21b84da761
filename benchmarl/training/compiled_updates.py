"""Running many updates in one call, as a routine of the graphs that `Update` has compiled.

Each pass of the routine is `Update.__call__`: gather the minibatch, compute the clipped gradients,
test `stops_updating` and that the gradients are finite, take the step, and do `after_update`.
Whatever is out of the ordinary ends the routine, and is left to `Update`: a graph that has yet to
be compiled, a failed guard, a recheck, the KL stop, or a gradient that is not finite.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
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
    StopUnless,
    When,
    WriteRow,
)
from benchmarl.tensordict_utils import Column
from benchmarl.training.compiled_step import StepKind
from benchmarl.training.minibatches import MAX_INDICES_AHEAD, PredictableMinibatches, Upcoming
from benchmarl.training.update import Gradients, Update
from benchmarl.training.update_log import UpdateLog


class _Parts(NamedTuple):
    """The compiled code for minibatches of one size, in the order in which it runs."""

    gradients: Specialization
    stops_updating: list[Action]
    find_step: Callable[[StepKind], CompiledVariant | None]
    after_update: list[Action]


class _UpdateRoutine:
    """A routine of updates, and the tensors that have a row for each of its passes.

    Args:
        parts: The code to run.
        steps: The kinds of step that a pass can take.
        gathered: The arguments of the gradients' graph, each with the column that it comes from.
        shape: The number of passes, and the size of a minibatch.

    Attributes:
        capacity: The number of passes.
        values: The logged values, with a row for each pass.
    """

    def __init__(
        self,
        parts: _Parts,
        steps: dict[StepKind, CompiledVariant],
        gathered: list[tuple[Tensor, Column]],
        shape: tuple[int, int],
    ):
        self.capacity = shape[0]
        self._program, result = parts.gradients.program, parts.gradients.result
        device = result.is_finite.device
        self._rows, self._links = torch.empty(2, *shape, dtype=torch.int64, device=device)
        self.values = {
            key: value.new_empty(self.capacity, *value.shape)
            for key, value in result.values.items()
        }
        self._is_kind: dict[StepKind, Tensor] = {}  # Empty if there is only one kind.

        gathers = [
            ReadRow(target, self._rows)
            if source is None
            else Gather(target, source, self._rows if ends is None else self._links, ends)
            for target, (source, ends) in gathered
        ]
        actions: list[Action] = [*parts.stops_updating, StopUnless(result.is_finite)]
        actions += (WriteRow(rows, result.values[key]) for key, rows in self.values.items())
        for kind, step in steps.items():
            if len(steps) == 1:
                actions += step.routine.actions
            else:
                flag = torch.zeros((), dtype=torch.bool, device=device)
                self._is_kind[kind] = flag.new_zeros(self.capacity)
                actions += ReadRow(flag, self._is_kind[kind]), When(flag, step.routine.actions)
        self._routine = self._program.make_routine(gathers, [*actions, *parts.after_update])

    def run(
        self, first: int, upcoming: Upcoming, kinds: list[StepKind]
    ) -> tuple[int, Action | None]:
        """Do a pass for each of `kinds`, from the pass `first` on. See `Program.repeat`."""
        count = len(kinds)
        passes = slice(first, first + count)
        self._rows[passes] = upcoming.rows[:count]
        if upcoming.links is not None:
            self._links[passes] = upcoming.links[:count]
        for kind, flags in self._is_kind.items():
            flags[passes] = torch.tensor([each == kind for each in kinds])
        return self._program.repeat(self._routine, first, first + count)


class CompiledUpdates:
    """Applies as many of a group's updates as it can without returning to Python."""

    def __init__(self, group: str, algorithm: Algorithm, update: Update):
        self._group, self._algorithm, self._update = group, algorithm, update
        # Each routine is valid for as long as it is made of the same objects.
        self._routines: dict[Hashable, tuple[_UpdateRoutine, list[object]]] = {}

    def run(self, minibatches: PredictableMinibatches, log: UpdateLog) -> Gradients | None:
        """Apply updates and add them to `log`, until it is full or one of them needs `Update`.

        Returns:
            The gradients of that update, if they have been computed already.
        """
        update = self._update
        # The indices are drawn in turn with the loss's noise, if that is the CPU's. And one
        # interruption may be followed by more, each of which would waste what was drawn ahead.
        may_draw_ahead = log.count == 0 and not update.compute_gradients.draws_on_cpu
        found: dict[int, _Parts | None] = {}
        while log.count < log.n_updates and update.can_repeat():
            upcoming = minibatches.peek(log.n_updates - log.count, may_draw_ahead=may_draw_ahead)
            count, size = upcoming.rows.shape
            if size not in found or update.compute_gradients.checks_each_call:
                found[size] = self._find_parts(size)
            parts, kinds = found[size], update.step.plan(self._plan_resting(count))
            routine = parts and self._find_routine(parts, upcoming, kinds, log.n_updates)
            if parts is None or routine is None:
                minibatches.advance(0)
                break

            room = min(log.n_updates - log.count, routine.capacity)
            first, (reached, cause) = 0, routine.run(0, upcoming, kinds)
            # If all steps are alike, the routine also serves the next minibatches of this size.
            while cause is None and reached == first + count < room and not update.has_counters:
                minibatches.advance(count)
                first, last = reached, upcoming
                upcoming = minibatches.peek(room - first, may_draw_ahead=may_draw_ahead)
                count = len(upcoming.rows)
                if upcoming.rows.shape[1] != size or upcoming.columns is not last.columns:
                    count = 0
                    break
                reached, cause = routine.run(first, upcoming, kinds[:1] * count)

            has_stepped = cause is None or any(cause is each for each in parts.after_update)
            n_applied = reached if has_stepped else reached - 1
            minibatches.advance(n_applied - first)
            log.add_rows(routine.values, n_applied)
            update.record_repeats(reached, n_applied, needs_hook=has_stepped and cause is not None)
            if cause is not None or reached < first + count:
                return None if has_stepped else parts.gradients.result
        return None

    def _find_parts(self, size: int) -> _Parts | None:
        """Return the code for minibatches of this size, if it is compiled and still valid."""
        if self._update.has_counters:
            # A routine leaves the counts of updates as they are, so no code in it may read one.
            # Code that does cannot be valid for two different counts.
            with self._update.count_ahead():
                self._find_valid_parts(size)
        return self._find_valid_parts(size)

    def _find_valid_parts(self, size: int) -> _Parts | None:
        update = self._update
        if (gradients := update.compute_gradients.find(size)) is None:
            return None
        stops_updating = update.stops_updating.find_actions(gradients.result.values)
        after_update = update.after_update.find_actions()
        if stops_updating is None or after_update is None:
            return None
        roots, steps = update.step.prepare(gradients.result.gradients), {}

        def find_step(kind: StepKind) -> CompiledVariant | None:
            if kind not in steps:
                steps[kind] = update.step.procedure.find(kind, roots)
            return steps[kind]

        return _Parts(gradients, stops_updating, find_step, after_update)

    def _plan_resting(self, count: int) -> list[frozenset[int]]:
        """Return the ids of the parameters that rest in each of the next updates."""
        algorithm, group = self._algorithm, self._group
        if type(algorithm).count_updates is Algorithm.count_updates:
            return [frozenset(map(id, algorithm.resting_parameters(group)))] * count
        plan = []
        for _ in range(count):
            plan.append(frozenset(map(id, algorithm.resting_parameters(group))))
            algorithm.count_updates(group, 1)
        algorithm.count_updates(group, -count)
        return plan

    def _find_routine(
        self, parts: _Parts, upcoming: Upcoming, kinds: list[StepKind], n_updates: int
    ) -> _UpdateRoutine | None:
        """Return a routine for these minibatches, or None if the first of them needs `Update`.

        This cuts `kinds` short at the first step that has yet to be compiled.
        """
        steps: dict[StepKind, CompiledVariant] = {}
        for kind in dict.fromkeys(kinds):
            if (step := parts.find_step(kind)) is None:
                del kinds[kinds.index(kind) :]
                break
            steps[kind] = step
        if not steps:
            return None
        size, order = upcoming.rows.shape[1], sorted(steps)
        made_of: list[object] = [parts.gradients, upcoming.columns, *map(steps.get, order)]
        made_of += *parts.stops_updating, None, *parts.after_update
        routine, old = self._routines.get((size, *order), (None, []))
        if routine is None or routine.capacity < len(kinds) or not _are_same(old, made_of):
            gathered = self._update.compute_gradients.match(parts.gradients, upcoming.columns)
            if gathered is None:
                return None
            capacity = max(min(n_updates, MAX_INDICES_AHEAD // size), len(kinds))
            routine = _UpdateRoutine(parts, steps, gathered, (capacity, size))
            self._routines[size, *order] = routine, made_of
        return routine


def _are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
