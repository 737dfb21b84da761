"""Running a routine in the native library, which returns to Python only for calls to torch."""

from __future__ import annotations

import array
import ctypes
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.kernels import CpuKernel, LoopRange, NativeCall
from benchmarl.compilation.lanes.library import Library
from benchmarl.compilation.runtime.routine import (
    Action,
    Copy,
    Gather,
    ReadRow,
    Routine,
    Run,
    Stop,
    StopIf,
    StopUnless,
    When,
    WriteRow,
    perform,
)

_NativeStep = LoopRange | NativeCall
_Position = ctypes.c_int64 * 2  # The numbers of a pass and of a command.


class _Kind(enum.IntEnum):
    """`CommandKind` in routine.h."""

    COPY = 0
    GATHER = enum.auto()
    RUN = enum.auto()
    CALL = enum.auto()
    STOP_UNLESS = enum.auto()
    STOP_IF = enum.auto()
    SKIP_UNLESS = enum.auto()
    CALL_PYTHON = enum.auto()


class _Command(NamedTuple):
    """`Command` in routine.h, which explains the fields."""

    kind: _Kind
    target: int = 0
    source: int = 0
    size: int = 0
    target_stride: int = 0
    source_stride: int = 0
    indices: int = 0
    count_or_end: int = 0
    limit: int = 1
    overflow: int = 0
    overflow_limit: int = 0


class NativeRoutine(Routine):
    """A routine whose passes run in C++.

    An action that the library cannot do, such as a kernel that calls torch or a copy between
    tensors that are not contiguous, is left to `perform`.
    """

    def __init__(self, actions: Sequence[Action], library: Library):
        super().__init__(actions)
        self._library = library
        self._max_passes = math.inf
        encoded = [pair for action in self.actions for pair in self._encode(action)]
        self._commands = [command for command, _ in encoded]
        self._origins = [action for _, action in encoded]
        self._words = array.array("q", [word for command in self._commands for word in command])

    @property
    def is_native(self) -> bool:
        """Whether the library can do all of the actions."""
        return all(command.kind != _Kind.CALL_PYTHON for command in self._commands)

    def locate_commands(self) -> tuple[int, int]:
        """Return the address of the commands in memory, and their number."""
        return self._words.buffer_info()[0], len(self._commands)

    def run(self, first: int, end: int) -> Stop | None:
        if first < 0 or end > self._max_passes:
            raise IndexError(f"The routine has rows for only {self._max_passes} passes.")
        position = _Position(first, 0)
        commands, threads = self.locate_commands(), torch.get_num_threads()
        while position[0] < end:
            if self._library.run_routine(*commands, position, end, threads):
                continue
            pass_number, index = position
            cause: Action | None = self._origins[index]
            # A gather that has failed is repeated so that torch raises its error.
            if self._commands[index].kind in (_Kind.CALL_PYTHON, _Kind.GATHER):
                cause = perform(self._origins[index], pass_number)
            if cause is not None:
                return Stop(pass_number, cause)
            position[1] += 1
        return None

    def _encode(self, action: Action) -> list[tuple[_Command, Action]]:
        """Return the commands that do `action`, each with the action that it stands for."""
        commands = [_Command(_Kind.CALL_PYTHON)]
        match action:
            case Copy(target, source) if _match(target, source) and source.is_contiguous():
                commands = [_make_copy(target, source, target.nbytes)]
            case ReadRow(target, rows) if _has_rows_like(rows, target):
                copy = _make_copy(target, rows, target.nbytes)
                commands = [copy._replace(source_stride=_get_row_stride(rows), limit=len(rows))]
            case WriteRow(rows, source) if _has_rows_like(rows, source):
                self._max_passes = min(self._max_passes, len(rows))
                copy = _make_copy(rows, source, source.nbytes)
                commands = [copy._replace(target_stride=_get_row_stride(rows))]
            case Gather(target, source, indices, overflow) if _can_gather(*action):
                self._max_passes = min(self._max_passes, len(indices))
                commands = [_make_gather(target, source, indices, overflow)]
            case Run(CpuKernel(steps)) if all(isinstance(step, _NativeStep) for step in steps):
                commands = [_make_run(step) for step in steps if isinstance(step, _NativeStep)]
            case StopUnless(flags) if _are_flags(flags):
                commands = [_make_test(_Kind.STOP_UNLESS, flags)]
            case StopIf(flags) if _are_flags(flags):
                commands = [_make_test(_Kind.STOP_IF, flags)]
            case When(flags, actions) if _are_flags(flags):
                body = [pair for each in actions for pair in self._encode(each)]
                skip = _make_test(_Kind.SKIP_UNLESS, flags)._replace(count_or_end=len(body))
                return [(skip, action), *body]
        return [(command, action) for command in commands]


def _has_rows_like(rows: Tensor, one: Tensor) -> bool:
    """Return whether bytes can be copied between `one` and each of the rows."""
    return len(rows) > 0 and _match(one, rows[0]) and rows[0].is_contiguous()


def _match(dense: Tensor, other: Tensor) -> bool:
    """Return whether both are alike and on the CPU, and whether `dense` is contiguous."""
    is_alike = (dense.shape, dense.dtype) == (other.shape, other.dtype)
    return is_alike and dense.is_cpu and other.is_cpu and dense.is_contiguous()


def _are_flags(flags: Tensor) -> bool:
    return flags.dtype == torch.bool and flags.is_cpu and flags.is_contiguous()


def _can_gather(target: Tensor, source: Tensor, indices: Tensor, overflow: Tensor | None) -> bool:
    return (
        indices.dtype == torch.int64
        and indices.is_cpu
        and indices.is_contiguous()
        and indices.shape[1:] == target.shape[:1]
        and min(len(target), len(source)) > 0
        and target.is_contiguous()
        and _match(source[0], target[0])
        and (overflow is None or (_has_rows_like(overflow, target[0]) and overflow.is_contiguous()))
    )


def _get_row_stride(rows: Tensor) -> int:
    return rows.stride(0) * rows.itemsize


def _make_copy(target: Tensor, source: Tensor, size: int) -> _Command:
    return _Command(_Kind.COPY, target.data_ptr(), source.data_ptr(), size)


def _make_gather(
    target: Tensor, source: Tensor, indices: Tensor, overflow: Tensor | None
) -> _Command:
    return _Command(
        _Kind.GATHER,
        target.data_ptr(),
        source.data_ptr(),
        size=target.nbytes // len(target),
        source_stride=_get_row_stride(source),
        indices=indices.data_ptr(),
        count_or_end=len(target),
        limit=len(source),
        overflow=0 if overflow is None else overflow.data_ptr(),
        overflow_limit=0 if overflow is None else len(overflow),
    )


def _make_run(step: _NativeStep) -> _Command:
    if isinstance(step, NativeCall):
        function = ctypes.cast(step.function, ctypes.c_void_p).value or 0
        return _Command(_Kind.CALL, function, ctypes.addressof(step.struct))
    plan = ctypes.addressof(step.header)
    return _Command(_Kind.RUN, source=plan, size=step.first, count_or_end=step.end)


def _make_test(kind: _Kind, flags: Tensor) -> _Command:
    return _Command(kind, source=flags.data_ptr(), size=flags.numel())
