"""Unrolling a loop that runs until a tensor says so, as rejection sampling does.

The graph always runs a fixed number of rounds. The writes of those after the real exit are masked,
and a guard checks that the exit came in time. That is correct only if those rounds change nothing
but tensors, and variables that are not read afterwards.
"""

from __future__ import annotations

import contextlib
import inspect
import re
from pathlib import Path
from types import BuiltinMethodType, CellType, FrameType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import TraceAgain
from benchmarl.compilation.trace.dispatch_recorder import (
    Condition,
    DispatchRecorder,
    Placeholder,
    Scalar,
    get_address,
)
from benchmarl.compilation.trace.if_conversion import is_running
from benchmarl.compilation.trace.loop_exits import LoopExit
from benchmarl.compilation.trace.masked_indexing import get_padded
from benchmarl.compilation.trace.object_state import ObjectGraph

# A loop gets twice the rounds that it took when it was first traced, plus a margin, within limits.
MIN_ROUNDS, EXTRA_ROUNDS, MAX_ROUNDS = 12, 4, 200
# The key of one run of a loop is the loop's key, followed by a number.
_RUN_NAME = re.compile(r"#loop\d+$")
LOOP_IS_SHORT = " loops for more rounds than the graph has"


def name_loop(frame: FrameType, loop_exit: LoopExit) -> str:
    """Return the key under which a loop's limit of rounds is kept. A limit of 0 means guards."""
    return f"{Path(frame.f_code.co_filename).name}:{loop_exit.lines.start}#loop"


def is_loop_failure(failure: str) -> bool:
    """Return whether a guard has failed because an unrolled loop had too few rounds."""
    return failure.endswith(LOOP_IS_SHORT)


def double_rounds(decisions: dict[str, Scalar], failure: str) -> bool:
    """Give the loop that `failure` names twice its rounds, and return whether it got more."""
    name = f"{failure.removesuffix(LOOP_IS_SHORT)}#loop"
    limit = decisions.get(name, MAX_ROUNDS)
    runs = [key for key in decisions if _RUN_NAME.sub("#loop", key) == name != key]
    longer = {key: min(2 * decisions[key], limit) for key in runs if decisions[key] < limit}
    decisions.update(longer)
    return bool(longer)


class UnrolledLoop:
    """One run of a loop, from its first test on.

    Args:
        frame: The call that runs the loop.
        loop_exit: Describes the loop and its test.
        number: Counts the loops of this trace, and so identifies this one in a later trace.
        recorder: Records the trace, and keeps the decisions about the number of rounds.
        python_state: Describes the objects that the traced code works on, as they are now.
    """

    def __init__(
        self,
        frame: FrameType,
        loop_exit: LoopExit,
        number: int,
        recorder: DispatchRecorder,
        python_state: object,
    ):
        self.frame, self.loop_exit = frame, loop_exit
        self.condition: Condition | None = None  # Whether the eager code would still be looping.
        self._recorder, self._python_state = recorder, python_state
        self._name = name_loop(frame, loop_exit)
        self._run_name = f"{self._name}{number}"
        self._limit = int(recorder.specialized_values.get(self._name, MAX_ROUNDS))
        self._rounds = recorder.specialized_values.get(self._run_name)
        self.is_new = self._rounds is None
        # For each test so far: the condition under which it is reached, and the results by then.
        self._history: list[tuple[Condition | None, dict[str, Any]]] = []
        variables = frame.f_locals
        self._cells = [
            cell
            for value in variables.values()
            if isinstance(value, FunctionType)
            for cell in value.__closure__ or ()
        ]
        self._captured = list(map(_read_cell, self._cells))
        # The caller may hold an argument, and a method such as `history.append` changes its object.
        replaceable = loop_exit.assigned - {*inspect.getargs(frame.f_code).args}
        kept = [
            value.__self__
            if isinstance(value, MethodType | BuiltinMethodType)
            else get_padded(value)
            for name, value in variables.items()
            if name not in replaceable or not isinstance(value, Tensor)
        ]
        self._objects = ObjectGraph([*kept, *self._captured])
        self._tensors = self._objects.tensors

    def is_running(self) -> bool:
        """Return whether the interpreter is still inside this loop."""
        return is_running(self.frame, self.loop_exit.lines)

    def is_tested_by(self, frame: FrameType, loop_exit: LoopExit) -> bool:
        """Return whether a test belongs to this loop, and not to one inside it."""
        return frame is self.frame and loop_exit.lines == self.loop_exit.lines

    def should_continue(self, stays: Tensor, loop_exit: LoopExit) -> bool:
        """Take one test's outcome, and return whether the trace is to run another round."""
        if loop_exit.returned != self.loop_exit.returned or self._have_objects_changed():
            self.give_up()
        variables = self.frame.f_locals
        results = {name: variables.get(name) for name in self.loop_exit.results}
        self._history.append((self.condition, results))
        is_active = stays.clone() if self.condition is None else self.condition.test & stays
        self.condition = self._recorder.make_condition(is_active, is_loop=True)
        count = len(self._history)
        if self._rounds is None and not self._recorder.peek(is_active):
            self._rounds = min(max(2 * count + EXTRA_ROUNDS, MIN_ROUNDS), self._limit)
        if self._rounds is None and count >= self._limit:
            self.give_up()
        return self._rounds is None or count < self._rounds

    def finish(self, python_state: object) -> None:
        """Guard that the real exit has come, and give the variables their values of that time."""
        if python_state != self._python_state:
            self.give_up()
        assert self.condition is not None
        failure = self._name.removesuffix("#loop") + LOOP_IS_SHORT
        self._recorder.require(~self.condition.test, failure)
        claimed = set(map(get_address, self._tensors))
        for name in sorted(self.loop_exit.results):
            values = [results[name] for _, results in self._history]
            if any(value is not values[0] for value in values):
                self._merge(name, values, claimed)
        self._recorder.specialized_values[self._run_name] = len(self._history)

    def handle_other_exit(self) -> NoReturn:
        """Trace again with fewer rounds, because the loop has ended in another way first."""
        self._trace_again(limit=0 if self._rounds is None else len(self._history))

    def give_up(self) -> NoReturn:
        """Trace again, with a guard on each of the loop's tests."""
        self._trace_again(limit=0)

    def _trace_again(self, limit: int) -> NoReturn:
        decisions = self._recorder.specialized_values
        for key in list(filter(_RUN_NAME.search, decisions)):
            del decisions[key]  # The runs of loops will be numbered differently.
        decisions[self._name] = limit
        self._recorder.retry = TraceAgain(f"{self._name} cannot be unrolled as it was tried")
        raise self._recorder.retry

    def _have_objects_changed(self) -> bool:
        if self._objects.unreadable or not self._objects.refresh():
            return True
        now = [*self._objects.tensors, *map(_read_cell, self._cells)]
        return any(a is not b for a, b in zip(now, [*self._tensors, *self._captured], strict=True))

    def _merge(self, name: str, values: list[Any], claimed: set[int]) -> None:
        """Overwrite a variable's last tensor with the one that it held at the real exit.

        In eager code the variable would be that very tensor, so nothing else may hold any of them.
        """
        if not all(isinstance(x, Tensor) and not isinstance(x, Placeholder) for x in values):
            self.give_up()
        addresses = set(map(get_address, values))
        others = [x for _, results in self._history for key, x in results.items() if key != name]
        claimed = claimed | {get_address(x) for x in map(get_padded, others) if torch.is_tensor(x)}
        if (
            name in inspect.getargs(self.frame.f_code).args
            or addresses & claimed
            or not all(map(self._recorder.has_made, values))
            or len({(x.shape, x.dtype) for x in values}) > 1
        ):
            self.give_up()
        merged = values[0]
        for (reached, _), value in zip(self._history[1:], values[1:], strict=True):
            assert reached is not None
            merged = torch.where(reached.test, value, merged)
        values[-1].copy_(merged)


def _read_cell(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # The variable has no value yet.
        return get_padded(cell.cell_contents)
    return None
