"""Running a routine in the native library, which returns to Python only for calls to torch."""

from __future__ import annotations

import array
import ctypes
import enum
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.kernels import CpuKernel, LoopRange, NativeCall
from benchmarl.compilation.backends.transfers import (
    Transfer,
    are_plain_flags,
    check_passes,
    count_possible_passes,
    describe_transfer,
)
from benchmarl.compilation.lanes.library import Library
from benchmarl.compilation.runtime.routine import (
    Action,
    Routine,
    Run,
    Stop,
    StopIf,
    StopUnless,
    When,
    perform,
)

_CPU = torch.device("cpu")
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
    """`Command` in routine.h, which says what the fields mean for each kind."""

    kind: _Kind
    fields: Transfer = Transfer()


class NativeRoutine(Routine):
    """A routine whose passes run in C++.

    An action that the library cannot do, such as a kernel that calls torch or a copy between
    tensors that are not contiguous, is left to `perform`.
    """

    def __init__(self, actions: Sequence[Action], library: Library):
        super().__init__(actions)
        self._library = library
        self._max_passes = count_possible_passes(actions)
        encoded = [pair for action in self.actions for pair in self._encode(action)]
        self._commands = [command for command, _ in encoded]
        self._origins = [action for _, action in encoded]
        self._words = array.array(
            "q", [w for kind, fields in self._commands for w in (kind, *fields)]
        )

    @property
    def is_native(self) -> bool:
        """Whether the library can do all of the actions."""
        return all(command.kind != _Kind.CALL_PYTHON for command in self._commands)

    def locate_commands(self) -> tuple[int, int]:
        """Return the address of the commands in memory, and their number."""
        return self._words.buffer_info()[0], len(self._commands)

    def run(self, first: int, end: int) -> Stop | None:
        check_passes(first, end, self._max_passes)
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
        if transfer := describe_transfer(action, _CPU):
            return [(_Command(_Kind.GATHER if transfer.indices else _Kind.COPY, transfer), action)]
        commands = [_Command(_Kind.CALL_PYTHON)]
        match action:
            case Run(CpuKernel(steps)) if all(isinstance(step, _NativeStep) for step in steps):
                commands = [_make_run(step) for step in steps if isinstance(step, _NativeStep)]
            case StopUnless(flags) if are_plain_flags(flags, _CPU):
                commands = [_make_test(_Kind.STOP_UNLESS, flags)]
            case StopIf(flags) if are_plain_flags(flags, _CPU):
                commands = [_make_test(_Kind.STOP_IF, flags)]
            case When(flags, actions) if are_plain_flags(flags, _CPU):
                body = [pair for each in actions for pair in self._encode(each)]
                return [(_make_test(_Kind.SKIP_UNLESS, flags, len(body)), action), *body]
        return [(command, action) for command in commands]


def _make_run(step: _NativeStep) -> _Command:
    if isinstance(step, NativeCall):
        function = ctypes.cast(step.function, ctypes.c_void_p).value or 0
        return _Command(_Kind.CALL, Transfer(function, ctypes.addressof(step.struct)))
    plan = ctypes.addressof(step.header)
    return _Command(_Kind.RUN, Transfer(source=plan, size=step.first, n_indices=step.end))


def _make_test(kind: _Kind, flags: Tensor, n_skipped: int = 0) -> _Command:
    return _Command(
        kind, Transfer(source=flags.data_ptr(), size=flags.numel(), n_indices=n_skipped)
    )
