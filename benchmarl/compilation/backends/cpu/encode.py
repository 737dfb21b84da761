"""Encoding of a scheduled lane program as a plan, which the vector machine executes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from typing import Any, TypedDict

import torch
from torch import Tensor

from benchmarl.compilation.lanes.ir import Instruction
from benchmarl.compilation.lanes.library import Library
from benchmarl.compilation.lanes.lowering import Lowering
from benchmarl.compilation.lanes.overwrites import Access, find_accesses
from benchmarl.compilation.lanes.schedule import FusedLoop, Schedule, ScheduledInstruction

BLOCK = 4  # The number of vectors in one register, as in machine.cpp.
# A fused loop is worth running on several threads from about this many vector operations.
MIN_PARALLEL_COST = 12_000


class CpuPlan(TypedDict):
    """A compiled graph as serializable data, which is what the cache stores.

    Each of `steps` is one of these:

    ("loops", first, end)                 Run a range of fused loops.
    ("call", index, operands, results)    Have torch run that operation of the graph.
    ("gather", *buffers)                  Have torch copy scattered elements.
    """

    steps: list[tuple]
    loops: Tensor  # One row for each `FusedLoop` struct of machine.cpp.
    code: Tensor  # One row for each instruction: its opcode and four arguments.
    tables: Tensor  # Offsets of lanes, and arguments that do not fit in an instruction.
    buffers: list[tuple[int, torch.dtype]]
    contents: dict[int, Tensor]  # The values of the constant buffers.
    inputs: dict[int, int]  # Maps the index of each input that is read to its buffer.
    outputs: list[int]
    accesses: tuple[dict[int, Access], dict[int, Access]]  # See `find_accesses`.
    scratch: list[int]  # The sizes of the accumulators, workspace and registers, in vectors.


def make_plan(lowering: Lowering, library: Library) -> CpuPlan:
    """Schedule and encode a lowered graph for the vector width and opcodes of `library`."""
    encoder, program = _PlanEncoder(library), lowering.program
    encoder.tables += program.tables
    steps = list(Schedule(program, lowering.outputs, library.width))
    for step in steps:
        if isinstance(step, FusedLoop):
            encoder.add_loop(step)
        else:
            encoder.add_torch_call(step)
    outputs = list(map(encoder.buffer, lowering.outputs))
    used = encoder.buffers
    return CpuPlan(
        steps=encoder.steps,
        loops=torch.tensor(encoder.loops, dtype=torch.int32),
        code=torch.tensor(encoder.code, dtype=torch.int32),
        tables=torch.tensor(encoder.tables, dtype=torch.int32),
        buffers=[program.instructions[number].detail for number in used],
        contents={used[n]: content for n, content in program.contents.items() if n in used},
        inputs={place: used[n] for place, n in enumerate(lowering.inputs) if n in used},
        outputs=outputs,
        accesses=find_accesses(steps, lowering.inputs, lowering.outputs),
        scratch=encoder.scratch,
    )


class _PlanEncoder:
    """Accumulates the parts of a `CpuPlan`."""

    def __init__(self, library: Library):
        self.library = library
        self.steps: list[tuple] = []
        self.loops: list[list[int]] = []
        self.code: list[list[int]] = []
        self.tables: list[int] = []
        self.buffers: dict[int, int] = {}  # Renumbers the buffers that are used.
        self.scratch = [0, 0, 1]
        # The reductions of the loop that is being encoded.
        self._totals: dict[Any, list[int]] = {}
        self._sums = 0

    def buffer(self, number: int) -> int:
        """Return the plan's number for a buffer of the lane program."""
        return self.buffers.setdefault(number, len(self.buffers))

    def add_torch_call(self, instruction: Instruction) -> None:
        if instruction.name == "gather":
            buffers = map(self.buffer, (*instruction.reads, *instruction.writes))
            self.steps.append(("gather", *buffers))
        else:
            place, *sides = instruction.detail
            views = ([(self.buffer(number), *rest) for number, *rest in side] for side in sides)
            self.steps.append((instruction.name, place, *views))

    def add_loop(self, loop: FusedLoop) -> None:
        """Encode a fused loop. Consecutive loops form one step, and so one call of the machine."""
        self._totals, self._sums = {}, 0
        first, cost = len(self.code), 0
        for instruction, operands, results in _allocate_registers(loop.instructions):
            cost += self._encode(instruction, operands, results)
            self.scratch[2] = max(self.scratch[2], (max(results, default=0) + 1) * BLOCK)
        totals = len(self.code)
        self.code += self._totals.values()
        self._reserve_scratch(sums=self._sums)
        is_parallel = cost * math.ceil(loop.lanes / self.library.width) >= MIN_PARALLEL_COST
        self.loops.append([loop.lanes, first, totals, len(self.code), is_parallel])
        is_joined = bool(self.steps) and self.steps[-1][0] == "loops"
        since = self.steps.pop()[1] if is_joined else len(self.loops) - 1
        self.steps.append(("loops", since, len(self.loops)))

    def _reserve_scratch(self, sums: int = 0, workspace: int = 0) -> None:
        self.scratch = list(map(max, self.scratch, (sums, workspace, 0)))

    def _allocate_total(self, name: str, key: Any, size: int, *words: int) -> int:
        """Return the accumulator of a reduction, whose total is written when the loop ends."""
        if key not in self._totals:
            self._totals[key] = [self.library.opcodes[name], self._sums, *words]
            self._sums += size
        return self._totals[key][1]

    def _encode(self, instruction: Instruction, operands: list[int], results: list[int]) -> int:
        """Append one instruction, and return its approximate cost in vector operations."""
        kind, cost, width = instruction.name.partition("_")[0], 2, self.library.width
        if kind in ("load", "store", "spill", "reload"):
            registers = results + operands
            if instruction.name.endswith("run"):
                registers, cost = [len(self.tables)], 4 * width
                self.tables += results + operands
            elif kind in ("load", "store") and instruction.detail[1] >= 0:
                cost = width
            words = [
                *registers,
                *map(self.buffer, instruction.reads + instruction.writes),
                *instruction.detail,
            ]
        elif kind == "constant":
            words = [*results, instruction.detail]
        elif kind == "reduce":
            place = self.buffer(instruction.writes[0]), instruction.detail
            total = instruction.name.replace("reduce", "total")
            words = [self._allocate_total(total, place, 1, *place, 0), *operands]
        elif kind == "dense":
            words, cost = [0, len(self.tables)], len(operands) * len(results) // 2
            self.tables += len(operands), len(results)
            for view in instruction.detail:
                self.tables += self.buffer(view.buffer), view.offset, *view.stride
            self.tables += operands + results
            self._reserve_scratch(workspace=len(operands) // 2 * BLOCK)
        elif kind == "outer":
            (rows, columns), buffer = instruction.detail, self.buffer(instruction.writes[0])
            sums = self._allocate_total(
                "total_outer", buffer, rows * math.ceil(columns / width), buffer, rows, columns
            )
            words, cost = [0, len(self.tables)], rows * columns // 2
            self.tables += rows, columns, sums, *operands
            self._reserve_scratch(workspace=BLOCK * BLOCK * width + rows * BLOCK // 2)
        else:
            words = results + operands
        self.code.append([self.library.opcodes[instruction.name], *words, 0, 0][:5])
        return cost


def _allocate_registers(
    instructions: list[ScheduledInstruction],
) -> Iterator[tuple[Instruction, list[int], list[int]]]:
    """Yield each instruction with the registers of its operands and of its results.

    The lowest free register is always taken, which keeps those in use close together in the cache.
    """
    last_use = {n: i for i, (_, *sides) in enumerate(instructions) for side in sides for n in side}
    registers: dict[int, int] = {}
    free: list[int] = []
    for i, (instruction, operands, results) in enumerate(instructions):
        for number in results:
            registers[number] = heapq.heappop(free) if free else len(registers)
        yield instruction, [registers[n] for n in operands], [registers[n] for n in results]
        for number in dict.fromkeys((*operands, *results)):
            if last_use[number] == i:
                heapq.heappush(free, registers.pop(number))
