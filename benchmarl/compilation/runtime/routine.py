"""A routine: copies, kernels and tests that are repeated without returning to the caller.

A rollout is one routine with a pass for each step, and an iteration's updates are one with a pass
for each minibatch. `Routine` defines what the actions mean, in torch. A back end may return a
faster equivalent from `Backend.make_routine`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

# A kernel reads its inputs and writes its outputs. It returns False if it fails on this data.
Kernel = Callable[[], bool]


class Copy(NamedTuple):
    """Copies `source` into `target`, which has the same shape and dtype."""

    target: Tensor
    source: Tensor


class ReadRow(NamedTuple):
    """In pass `i`, copies `rows[i % len(rows)]` into `target`."""

    target: Tensor
    rows: Tensor


class WriteRow(NamedTuple):
    """In pass `i`, copies `source` into `rows[i]`."""

    rows: Tensor
    source: Tensor


class Gather(NamedTuple):
    """In pass `i`, copies `source[indices[i]]` into `target`. `indices` is an int64 matrix.

    If there is an `overflow`, an index of `-1 - k` stands for `overflow[k]`. Any other index
    outside `range(len(source))` raises `IndexError`.
    """

    target: Tensor
    source: Tensor
    indices: Tensor
    overflow: Tensor | None = None


class Run(NamedTuple):
    """Calls a kernel, and stops the routine if the kernel fails."""

    kernel: Kernel


class StopUnless(NamedTuple):
    """Stops the routine unless all of the boolean `flags` are true."""

    flags: Tensor


class StopIf(NamedTuple):
    """Stops the routine if any of the boolean `flags` is true."""

    flags: Tensor


class When(NamedTuple):
    """Does `actions` only if any of the boolean `flags` is true."""

    flags: Tensor
    actions: Sequence[Action]


class IfAll(NamedTuple):
    """Does `then` if all of the boolean `flags` are true, and else `otherwise`."""

    flags: Tensor
    then: Sequence[Action]
    otherwise: Sequence[Action]


Action = Copy | ReadRow | WriteRow | Gather | Run | StopUnless | StopIf | When | IfAll


class Stop(NamedTuple):
    """Says which action has stopped a routine, and in which pass. Earlier passes are complete."""

    pass_number: int
    action: Action


class Passes(NamedTuple):
    """The passes of a routine from `first` up to `end`."""

    routine: Routine
    first: int
    end: int


class Routine:
    """Repeats a list of actions. It reads and writes the actions' tensors in place.

    Attributes:
        signature: Routines with equal signatures do the same work on different tensors, and gain
            from `run_together`. With None, there is nothing to gain.
    """

    signature: Hashable = None

    def __init__(self, actions: Sequence[Action]):
        self.actions = list(actions)

    def run(self, first: int, end: int) -> Stop | None:
        """Do the passes from `first` up to `end`. Return what stopped them early, if anything."""
        for pass_number in range(first, end):
            if (cause := _perform_all(self.actions, pass_number)) is not None:
                return Stop(pass_number, cause)
        return None

    @classmethod
    def run_together(cls, work: Sequence[Passes]) -> list[Stop | None]:
        """Do what `run` does for routines of one signature. One that stops holds no other back."""
        return [routine.run(first, end) for routine, first, end in work]


def perform(action: Action, pass_number: int) -> Action | None:
    """Do one action in torch. If the routine has to stop, return the action that says so."""
    match action:
        case Copy(target, source):
            target.copy_(source)
        case ReadRow(target, rows):
            target.copy_(rows[pass_number % len(rows)])
        case WriteRow(rows, source):
            rows[pass_number].copy_(source)
        case Gather(target, source, indices, overflow):
            rows = indices[pass_number].to(source.device)
            selected = source.index_select(0, rows if overflow is None else rows.clamp(min=0))
            if overflow is not None:
                selected[rows < 0] = overflow.index_select(0, -1 - rows[rows < 0])
            target.copy_(selected)
        case Run(kernel) if not kernel():
            return action
        case StopUnless(flags) if not flags.all():
            return action
        case StopIf(flags) if flags.any():
            return action
        case When(flags, actions) if flags.any():
            return _perform_all(actions, pass_number)
        case IfAll(flags, then, otherwise):
            return _perform_all(then if flags.all() else otherwise, pass_number)
    return None


def _perform_all(actions: Sequence[Action], pass_number: int) -> Action | None:
    return next(filter(None, (perform(each, pass_number) for each in actions)), None)
