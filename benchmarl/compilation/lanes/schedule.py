"""Scheduling: which fused loop each instruction belongs to, and its position in that loop."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarl.compilation.lanes.dense_layers import simplify_dense_layers
from benchmarl.compilation.lanes.ir import Instruction, LaneProgram, ScheduledInstruction

_TORCH_CALLS = ("call", "gather")


class FusedLoop(NamedTuple):
    """One pass over the lanes, in which each lane executes all of the instructions."""

    lanes: int
    instructions: list[ScheduledInstruction]


class Schedule:
    """An iterable of the fused loops and the calls to torch between them, in execution order.

    Args:
        program: The instructions. Buffers for spilled values are added to it.
        outputs: The buffers that must be written. Instructions that reach none are dropped.
        width: The number of lanes in one SIMD vector.
    """

    def __init__(self, program: LaneProgram, outputs: Sequence[int], width: int):
        self._program, self._width = program, width
        depths = _assign_depths(program.instructions, outputs)
        # The keys sort into execution order: (-depth, whether it is a loop, domain).
        self._groups: dict[tuple[int, bool, int], list[int]] = collections.defaultdict(list)
        spilled: set[int] = set()
        for number, instruction in enumerate(program.instructions):
            depth = depths[number]
            if depth >= 0 and instruction.name != "result" and not _is_recomputed(instruction):
                is_loop = instruction.name not in _TORCH_CALLS
                self._groups[-depth, is_loop, instruction.domain].append(number)
                spilled.update(i for i in instruction.operands if depths[i] != depth)
        # Values that a later loop needs are spilled. Each maps to (buffer, slot, number of slots).
        self._spilled: dict[int, tuple[int, int, int]] = {}
        by_domain = collections.defaultdict(list)
        for number in sorted(spilled):
            if not _is_recomputed(program.instructions[number]):
                by_domain[program.instructions[number].domain].append(number)
        for domain, numbers in by_domain.items():
            padded = math.ceil(program.lanes(domain) / width) * width
            buffer = program.add_buffer(len(numbers) * padded, torch.float32)
            self._spilled |= {n: (buffer, i, len(numbers)) for i, n in enumerate(numbers)}

    def __iter__(self) -> Iterator[FusedLoop | Instruction]:
        return (step for stage in self.list_stages() for step in stage)

    def list_stages(self) -> Iterator[list]:
        """Yield lists of calls to torch, and lists of loops that do not depend on one another."""
        groups = sorted(self._groups.items())
        for (_, is_loop), stage in itertools.groupby(groups, key=lambda group: group[0][:2]):
            if is_loop:
                yield [self._make_loop(domain, numbers) for (*_, domain), numbers in stage]
            else:
                yield [self._program.instructions[n] for _, numbers in stage for n in numbers]

    def _make_loop(self, domain: int, numbers: list[int]) -> FusedLoop:
        instructions = simplify_dense_layers(list(self._order(numbers)))
        return FusedLoop(self._program.lanes(domain), instructions)

    def _order(self, numbers: list[int]) -> Iterator[ScheduledInstruction]:
        """Yield one loop's instructions, with the loads, reloads and spills that they need."""
        instructions, available = self._program.instructions, set[int]()
        used = {i for number in numbers for i in instructions[number].operands}
        runs = self._find_runs({*numbers, *used})
        for number in numbers:
            instruction = instructions[number]
            # A run is loaded when its first value is needed, and stored once its last is ready.
            run = runs.get(number, [number])
            if number != max(run):
                continue
            operands = [i for member in run for i in instructions[member].operands]
            for operand in operands:
                if operand not in available:
                    fetch = self._fetch(runs.get(operand, [operand]))
                    available.update(fetch.results)
                    yield fetch
            count = instruction.detail[0].shape[1] if instruction.name.startswith("dense") else 0
            results = range(number + 1, number + 1 + count) or range(number, number + 1)
            results = range(0) if instruction.writes else results
            available.update(results)
            yield ScheduledInstruction(self._merge_run(run), operands, results)
            for result in filter(self._spilled.__contains__, results):
                buffer, *slot = self._spilled[result]
                spill = Instruction("spill", detail=slot, writes=(buffer,))
                yield ScheduledInstruction(spill, [result], ())

    def _fetch(self, run: list[int]) -> ScheduledInstruction:
        """Return the instruction that brings constants, loads or spilled values into registers."""
        if run[0] in self._spilled:
            buffer, *slot = self._spilled[run[0]]
            reload = Instruction("reload", detail=slot, reads=(buffer,))
            return ScheduledInstruction(reload, (), run)
        return ScheduledInstruction(self._merge_run(run), (), run)

    def _merge_run(self, run: list[int]) -> Instruction:
        """Return one instruction that does the work of a run of loads or stores."""
        first = self._program.instructions[run[0]]
        if len(run) == 1:
            return first
        name = first.name.replace("float32", "run")
        return Instruction(name, detail=first.detail, reads=first.reads, writes=first.writes)

    def _find_runs(self, numbers: set[int]) -> dict[int, list[int]]:
        """Find runs: loads or stores of `width` adjacent floats, which a lane can move at once."""
        by_address: dict[tuple, dict[int, int]] = collections.defaultdict(dict)
        for number in sorted(numbers):
            instruction = self._program.instructions[number]
            if instruction.name in ("load_float32", "store_float32") and instruction.detail[1] >= 0:
                offset, table = instruction.detail
                by_address[instruction.reads, instruction.writes, table][offset] = number
        runs = {}
        for by_offset in by_address.values():
            for first in sorted(by_offset):
                offsets = range(first, first + self._width)
                if all(offset in by_offset for offset in offsets):
                    run = [by_offset.pop(offset) for offset in offsets]
                    runs.update(dict.fromkeys(run, run))
        return runs


def _is_recomputed(instruction: Instruction) -> bool:
    """Return whether the instruction is cheaper to repeat in each loop than to spill."""
    return instruction.name.startswith(("load", "constant"))


def _assign_depths(instructions: Sequence[Instruction], outputs: Sequence[int]) -> list[int]:
    """Return for each instruction how many loops follow its own, or -1 if it is dead code.

    A value that goes through memory is read one loop later than it is written. A chain of
    instructions starts as late as it can and then runs as far as it can, so that few values have to
    be spilled from one loop to the next.
    """
    # Going backward, place each instruction as late as its readers allow.
    depths = [-1] * len(instructions)
    needed_at = dict.fromkeys(outputs, -1)
    for number in reversed(range(len(instructions))):
        instruction = instructions[number]
        if instruction.name == "call" and not instruction.writes:  # It is kept for its errors.
            depths[number] = 0
        for buffer in instruction.writes:
            if buffer in needed_at:  # Calls to torch run before the loops of their depth.
                depth = needed_at[buffer] + (instruction.name not in _TORCH_CALLS)
                depths[number] = max(depths[number], depth, 0)
        if (depth := depths[number]) >= 0:
            for operand in instruction.operands:
                depths[operand] = max(depths[operand], depth)
            for buffer in instruction.reads:
                needed_at[buffer] = max(needed_at.get(buffer, -1), depth)

    # Going forward, move each into the earliest loop in which its operands are ready.
    ready_at: dict[int, float] = collections.defaultdict(lambda: math.inf)
    for number, instruction in enumerate(instructions):
        if depths[number] < 0:
            continue
        computed = [depths[i] for i in instruction.operands if not _is_recomputed(instructions[i])]
        if computed:
            loads = filter(_is_recomputed, (instructions[i] for i in instruction.operands))
            buffers = [buffer for each in (*loads, instruction) for buffer in each.reads]
            depths[number] = int(min(*computed, *map(ready_at.__getitem__, buffers), math.inf))
        for buffer in instruction.writes:
            readable_at = depths[number] - (instruction.name not in _TORCH_CALLS)
            ready_at[buffer] = min(ready_at[buffer], readable_at)
    for number, instruction in enumerate(instructions):
        if instruction.name.startswith("outer") and depths[number] >= 0:
            # All contributions to one weight's gradient must be in the same loop.
            depths[number] = int(ready_at[instruction.writes[0]]) + 1
    return depths
