"""Laying one pass of a routine out as launches, and as the frame of data that those read.

The launches are the same whatever happens. Each first looks at the frame, and does nothing if the
routine has stopped or if it is in a branch that is not taken. See lane.cuh and routine.cu.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.backends.cuda.driver import Driver
from benchmarl.compilation.backends.cuda.source import count_blocks, read_source
from benchmarl.compilation.backends.cuda.steps import BoundSteps, Launch, Step, TorchCall
from benchmarl.compilation.backends.transfers import Transfer, are_plain_flags, describe_transfer
from benchmarl.compilation.ir.graph import count_span
from benchmarl.compilation.runtime.routine import (
    Action,
    Copy,
    Gather,
    IfAll,
    Run,
    StopIf,
    StopUnless,
    When,
)

ROUTINE_SOURCE = read_source("routine.cu")


class Header(NamedTuple):
    """The first words of a frame."""

    running: int
    pass_number: int
    end: int
    stopped_by: int = -1  # An index into `Encoding.origins`.


class EncodedLaunch(NamedTuple):
    """A kernel with its grid, and with those arguments of lane.cuh that follow `stride`."""

    kernel: Hashable
    blocks: int
    start: int
    number: int
    condition: int


class NeedsHost(Exception):
    """An action cannot be done by the device alone."""


class _TestKind(enum.IntEnum):
    """`TestKind` in routine.cu."""

    STOP = 0
    BRANCH = enum.auto()
    END_PASS = enum.auto()


_ALWAYS = Header._fields.index("running")  # The condition outside of all branches.


class Encoding:
    """Encodes `actions` on construction, or raises `NeedsHost`.

    Attributes:
        frame: The words of the frame, with room for a `Header`.
        launches: The launches of one pass. Each None stands for the next of `torch_calls`.
        origins: The action behind each number with which a launch may stop the routine.
        uploads: What has to be copied to the device before each run.
    """

    def __init__(self, actions: Sequence[Action], driver: Driver):
        self.frame = [0] * len(Header._fields)
        self.launches: list[EncodedLaunch | None] = []
        self.torch_calls: list[TorchCall] = []
        self.origins: list[Action] = []
        self.uploads: list[Copy] = []
        self._driver = driver
        self._tables: dict[int, int] = {}  # Where each `Launch.addresses` is, by its id.
        # Consecutive commands for one of routine.cu's kernels share a launch.
        self._pending_kernel, self._pending_blocks = "", 0
        self._pending: list[Sequence[int]] = []
        self._pending_reads: list[range] = []
        self._pending_writes: list[range] = []
        self._add_actions(actions, _ALWAYS)
        self._add_command("test", (_TestKind.END_PASS, 0, _ALWAYS, 0, 0, 0, 0))
        self._launch_pending()

    def _add_actions(self, actions: Sequence[Action], condition: int) -> None:
        for action in actions:
            self.origins.append(action)
            number = len(self.origins) - 1
            match action:
                case Run(kernel):
                    bound = getattr(kernel, "bound", None)
                    if not isinstance(bound, BoundSteps) or bound.downloads:
                        raise NeedsHost
                    self.uploads += bound.uploads
                    for step in bound.steps:
                        self._add_step(step, number, condition)
                case When(flags, body):
                    self._add_actions(body, self._add_branch(flags, True, condition))
                case IfAll(flags, then, otherwise):
                    has_false = self._add_branch(flags, False, condition)
                    self._add_actions(then, has_false + 1)
                    self._add_actions(otherwise, has_false)
                case _:
                    self._add_step(action, number, condition)

    def _add_step(self, step: Step | Action, number: int, condition: int) -> None:
        match step:
            case Launch(kernel, blocks, addresses):
                self._launch_pending()
                if id(addresses) not in self._tables:
                    self._tables[id(addresses)] = len(self.frame)
                    self.frame += addresses
                start = self._tables[id(addresses)]
                self.launches.append(EncodedLaunch(kernel, blocks, start, number, condition))
            case TorchCall():
                self._launch_pending()
                self.launches.append(None)
                self.torch_calls.append(step)
            case StopIf(flags) | StopUnless(flags):
                test = self._describe_flags(flags, isinstance(step, StopIf))
                self._add_command("test", (_TestKind.STOP, number, condition, *test, 0))
            case _:
                self._add_move(step, number, condition)

    def _add_branch(self, flags: Tensor, value: bool, condition: int) -> int:
        """Return the condition that a flag has `value`. The next one says that none has."""
        branches = len(self.frame)
        self.frame += 0, 0
        test = self._describe_flags(flags, value)
        self._add_command("test", (_TestKind.BRANCH, 0, condition, *test, branches))
        return branches

    def _describe_flags(self, flags: Tensor, value: bool) -> tuple[int, int, int]:
        if not are_plain_flags(flags, self._driver.device):
            raise NeedsHost
        return flags.data_ptr(), flags.numel(), value

    def _describe_move(self, action: Action) -> tuple[Transfer, int]:
        """Return the transfer, and the number of bytes after which its source repeats."""
        device = self._driver.device
        if transfer := describe_transfer(action, device):
            return transfer, transfer.size
        match action:
            # Replay stores one hidden state for a sequence, and expands it over time.
            case Gather(target, source, indices, None) if source.stride()[1:2] == (0,):
                once = Gather(torch.empty_like(target[:, 0]), source[:, 0], indices)
                if (transfer := describe_transfer(once, device)) and target.is_contiguous():
                    size = target[0].nbytes
                    return transfer._replace(target=target.data_ptr(), size=size), transfer.size
        raise NeedsHost

    def _add_move(self, action: Action, number: int, condition: int) -> None:
        transfer, period = self._describe_move(action)
        if transfer.size == 0:
            return
        write, *reads = (_find_span(part) for part in action if isinstance(part, Tensor))
        if _overlap([write], self._pending_reads) or _overlap(
            [write, *reads], self._pending_writes
        ):
            self._launch_pending()
        addresses = transfer.target, transfer.source, transfer.overflow
        strides = transfer.target_stride, transfer.source_stride
        alignment = math.gcd(16, period, *addresses, *strides)
        unit = {16: 16, 8: 4, 4: 4}.get(alignment, 1)
        first_block = self._pending_blocks if self._pending_kernel == "move" else 0
        self._add_command("move", (first_block, number, condition, unit, period, *transfer))
        self._pending_blocks += count_blocks(transfer.size * max(transfer.n_indices, 1) // unit)
        self._pending_reads += reads
        self._pending_writes.append(write)

    def _add_command(self, kernel: str, words: Sequence[int]) -> None:
        if kernel != self._pending_kernel:
            self._launch_pending()
        self._pending_kernel = kernel
        self._pending.append(words)

    def _launch_pending(self) -> None:
        if self._pending:
            kernel = self._driver.find_kernel(ROUTINE_SOURCE, self._pending_kernel)
            blocks, start = self._pending_blocks or 1, len(self.frame)
            self.launches.append(EncodedLaunch(kernel, blocks, start, len(self._pending), _ALWAYS))
            self.frame += (word for command in self._pending for word in command)
        self._pending_blocks, self._pending = 0, []
        self._pending_reads, self._pending_writes = [], []


def _find_span(tensor: Tensor) -> range:
    """Return the addresses from a tensor's first byte to its last."""
    size = count_span(tensor.shape, tensor.stride()) * tensor.itemsize
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


def _overlap(some: list[range], others: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in some for b in others)
