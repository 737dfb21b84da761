"""Encoding of a scheduled lane program as a plan, which the vector machine executes."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.backends.memory import find_lifetimes
from benchmarl.compilation.backends.plans import Plan, PlanBuilder
from benchmarl.compilation.lanes.dense_layers import ACTIVATIONS
from benchmarl.compilation.lanes.ir import Instruction, ScheduledInstruction
from benchmarl.compilation.lanes.library import Library
from benchmarl.compilation.lanes.lowering import Lowering
from benchmarl.compilation.lanes.overwrites import Access, find_accesses
from benchmarl.compilation.lanes.schedule import FusedLoop, Schedule

# The number of vectors in a register, and the most that a long one has, as in plan.h.
BLOCK, LONG_BLOCK = 4, 16
# With more registers than this, long ones would not stay in the L2 cache.
MAX_LONG_REGISTERS = 384
# A fused loop is worth running on several threads from about this many vector operations.
MIN_PARALLEL_COST = 12_000
# If one block holds all lanes, each thread would decode every instruction. Then only the products
# get faster, and by less.
MIN_PARALLEL_PRODUCT_COST = 60_000


class CpuPlan(Plan):
    """A plan for the vector machine, whose step ("loops", first, end) runs those fused loops."""

    loops: Tensor  # One row for each `FusedLoop` struct of plan.h.
    code: Tensor  # One row for each instruction: its opcode and four arguments.
    tables: Tensor  # Offsets of lanes, and arguments that do not fit in an instruction.
    accesses: tuple[dict[int, Access], dict[int, Access]]  # See `find_accesses`.
    scratch: list[int]  # The sizes of the accumulators, workspace and registers, in vectors.


def make_plan(lowering: Lowering, library: Library) -> CpuPlan:
    """Schedule and encode a lowered graph for the vector width and opcodes of `library`."""
    encoder, program = _PlanEncoder(lowering, library), lowering.program
    steps = list(Schedule(program, lowering.outputs, library.width))
    for step in steps:
        if isinstance(step, FusedLoop):
            encoder.add_loop(step)
        else:
            encoder.add_torch_call(step)
    return CpuPlan(
        **encoder.finish(find_lifetimes(steps)),
        loops=torch.tensor(encoder.loops, dtype=torch.int32),
        code=torch.tensor(encoder.code, dtype=torch.int32),
        tables=torch.tensor(encoder.tables, dtype=torch.int32),
        accesses=find_accesses(steps, lowering.inputs, lowering.outputs),
        scratch=encoder.scratch,
    )


class _PlanEncoder(PlanBuilder):
    """Accumulates the parts of a `CpuPlan`."""

    def __init__(self, lowering: Lowering, library: Library):
        super().__init__(lowering)
        self.library = library
        self.loops: list[list[int]] = []
        self.code: list[list[int]] = []
        self.tables = list(lowering.program.tables)
        self.scratch = [0, 0, 1]
        # The reductions of the loop that is being encoded.
        self._totals: dict[Any, list[int]] = {}
        self._sums = 0

    def add_loop(self, loop: FusedLoop) -> None:
        """Encode a fused loop. Consecutive loops form one step, and so one call of the machine."""
        self._totals, self._sums = {}, 0
        first, n_registers, costs = len(self.code), 1, collections.Counter[str]()
        for instruction, operands, results in _allocate_registers(loop.instructions):
            costs[instruction.name] += self._encode(instruction, operands, results)
            n_registers = max(n_registers, max(results, default=0) + 1)
        totals = len(self.code)
        self.code += self._totals.values()
        vectors = math.ceil(loop.lanes / self.library.width)
        product_cost = sum(costs[name] for name in costs if name.startswith(("dense", "outer")))
        has_products = any(name.startswith(("dense", "outer")) for name in costs)
        if vectors > BLOCK:
            is_parallel = costs.total() * vectors >= MIN_PARALLEL_COST
        else:
            is_parallel = product_cost * vectors >= MIN_PARALLEL_PRODUCT_COST
        is_long = not has_products and vectors > BLOCK and n_registers <= MAX_LONG_REGISTERS
        self._reserve_scratch(self._sums, 0, n_registers * (LONG_BLOCK if is_long else BLOCK))
        flags = is_parallel, is_long, any(name.endswith("bfloat16") for name in costs)
        self.loops.append([loop.lanes, first, totals, len(self.code), *flags])
        is_joined = bool(self.steps) and self.steps[-1][0] == "loops"
        since = self.steps.pop()[1] if is_joined else len(self.loops) - 1
        self.steps.append(("loops", since, len(self.loops)))

    def _reserve_scratch(self, sums: int = 0, workspace: int = 0, registers: int = 0) -> None:
        # Whole cache lines keep each part aligned, so that a row of a panel lies in one line.
        sizes = (_round_up(size, 4) for size in (sums, workspace, registers))
        self.scratch = list(map(max, self.scratch, sizes))

    def _allocate_total(self, name: str, key: Any, size: int, *words: int) -> int:
        """Return the accumulator of a reduction, whose total is written when the loop ends."""
        if key not in self._totals:
            start = self._sums if size == 1 else _round_up(self._sums, 4)
            self._totals[key] = [self.library.opcodes[name], start, *words]
            self._sums = start + size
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
            *views, activation = instruction.detail
            n_inputs = len(operands) - (activation == "tanh_backward") * len(results)
            words, cost = [0, len(self.tables)], n_inputs * len(results) // 2
            self.tables += n_inputs, len(results)
            for view in views:
                self.tables += self.buffer(view.buffer), view.offset, *view.stride
            self.tables += ACTIVATIONS.index(activation), *operands, *results
            self._reserve_scratch(workspace=_round_up(n_inputs, width) * BLOCK)
        elif kind == "outer":
            (rows, columns), buffer = instruction.detail, self.buffer(instruction.writes[0])
            is_first, padded_rows = buffer not in self._totals, _round_up(rows, width)
            size = padded_rows * math.ceil(columns / width)
            sums = self._allocate_total("total_outer", buffer, size, buffer, rows, columns)
            words, cost = [0, len(self.tables)], rows * columns // 2
            self.tables += rows, columns, sums, is_first, *operands
            self._reserve_scratch(workspace=BLOCK * BLOCK * width + padded_rows * BLOCK // 2)
        else:
            words = results + operands
        self.code.append([self.library.opcodes[instruction.name], *words, 0, 0][:5])
        return cost


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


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
