"""Rendering a lowered graph as CUDA source, with a kernel for each stage of its schedule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from benchmarl.compilation.backends.cuda.source import C_TYPES, Job, render_kernel
from benchmarl.compilation.backends.memory import find_lifetimes
from benchmarl.compilation.backends.plans import Plan, PlanBuilder
from benchmarl.compilation.lanes.ir import BROADCAST, CONTIGUOUS, Instruction, ScheduledInstruction
from benchmarl.compilation.lanes.lowering import Lowering
from benchmarl.compilation.lanes.schedule import FusedLoop, Schedule
from benchmarl.compilation.lanes.threads import Fold

# The sizes and strides of dimensions, beginning with the one that changes fastest.
Dimensions = Iterable[tuple[int, int]]


class CudaPlan(Plan):
    """A plan for a GPU, whose step ("launch", name, blocks) launches a kernel of `source`."""

    source: str
    # The buffers of `any` and `all` across lanes, with the value that each call starts them from.
    flags: dict[int, float]


def make_plan(lowering: Lowering) -> CudaPlan:
    """Schedule and render a graph that was lowered with `ThreadPrimitives`."""
    renderer, merged = _Renderer(lowering), list[FusedLoop | Instruction]()
    for stage in Schedule(lowering.program, lowering.outputs, width=1).list_stages():
        if isinstance(stage[0], FusedLoop):
            renderer.add_kernel(stage)
            # The loops run at the same time, so none of their buffers may share memory.
            merged.append(FusedLoop(0, [each for loop in stage for each in loop.instructions]))
        else:
            merged += stage
            for instruction in stage:
                renderer.add_torch_call(instruction)
    lifetimes = {n: life for n, life in find_lifetimes(merged).items() if n not in renderer.flags}
    flags = {renderer.buffer(number): start for number, start in renderer.flags.items()}
    return CudaPlan(**renderer.finish(lifetimes), source="\n".join(renderer.kernels), flags=flags)


class _Renderer(PlanBuilder):
    """Accumulates the parts of a `CudaPlan`. In the source, `v7` is the value of instruction 7."""

    def __init__(self, lowering: Lowering):
        super().__init__(lowering)
        self.kernels: list[str] = []
        self.flags: dict[int, float] = {}
        self._program = lowering.program
        self._lane_offsets = {BROADCAST: "0", CONTIGUOUS: "lane"}

    def add_kernel(self, loops: list[FusedLoop]) -> None:
        jobs = [
            Job(lanes, [line for each in instructions for line in self._render(each, lanes)])
            for lanes, instructions in loops
        ]
        name = f"stage_{len(self.kernels)}"
        source, blocks = render_kernel(name, jobs)
        self.kernels.append(source)
        self.steps.append(("launch", name, blocks))

    def _render(self, scheduled: ScheduledInstruction, lanes: int) -> Iterator[str]:
        instruction, operands, results = scheduled
        name, detail, values = instruction.name, instruction.detail, [f"v{n}" for n in operands]
        kind = name.partition("_")[0]
        if kind in ("load", "store"):
            offset = f"{detail[0]} + {self._render_lane_offset(detail[1], lanes)}"
        elif kind in ("reload", "spill"):
            offset = f"{detail[0] * lanes} + lane"

        if kind in ("store", "spill"):
            yield self._write(instruction.writes[0], offset, values[0])
        elif kind == "reduce":
            start = self.flags[instruction.writes[0]] = float(name == "reduce_min")
            write = self._write(instruction.writes[0], detail, str(1 - start))
            yield f"if ({values[0]} != {start}f) {write}"
        elif kind == "fold":
            yield from self._render_fold(detail, f"v{results[0]}")
        elif kind in ("load", "reload"):
            yield f"const float v{results[0]} = {self._read(instruction.reads[0], offset)};"
        elif kind == "constant":
            yield f"const float v{results[0]} = __int_as_float({detail & 0xFFFFFFFF:#x});"
        else:
            yield f"const float v{results[0]} = op_{name}(failed, {', '.join(values)});"

    def _render_fold(self, fold: Fold, total: str) -> Iterator[str]:
        *shape, run = fold.factors[0].shape
        count, terms = math.prod(shape), []
        for buffer, _, (*strides, step), offset in fold.factors:
            dimensions = [*zip(shape, strides, strict=True)][::-1]
            start = _render_offset([*dimensions, (fold.parts, 0)])
            terms.append(self._read(buffer, f"{offset} + {start} + i * {step}"))
        if len(terms) == 2:
            update = f"fmaf({terms[0]}, {terms[1]}, {total})"
        else:
            update = f"fold_{fold.reduction}({total}, {terms[0]})"
        first = f"lane / {count}" if fold.parts > 1 else "0"
        yield f"float {total} = start_{fold.reduction}();"
        yield "#pragma unroll 8"
        yield f"for (int i = {first}; i < {run}; i += {fold.parts}) {total} = {update};"

    def _render_lane_offset(self, table: int, lanes: int) -> str:
        """Return the lane's entry of a table: as a formula if there is one, or else from memory."""
        if table not in self._lane_offsets:
            offsets = np.array(self._program.tables[table : table + lanes], np.int32)
            if (dimensions := find_dimensions(offsets)) is not None:
                self._lane_offsets[table] = _render_offset(dimensions)
            else:
                buffer = self._program.add_constant_buffer(torch.from_numpy(offsets))
                self._lane_offsets[table] = self._read(buffer, "lane")
        return self._lane_offsets[table]

    def _read(self, buffer: int, offset: object) -> str:
        return f"read<{C_TYPES[self._program.dtype(buffer)]}>(b, {self.buffer(buffer)}, {offset})"

    def _write(self, buffer: int, offset: object, value: str) -> str:
        c_type = C_TYPES[self._program.dtype(buffer)]
        return f"write<{c_type}>(b, {self.buffer(buffer)}, {offset}, {value});"


def find_dimensions(offsets: np.ndarray) -> list[tuple[int, int]] | None:
    """Return the dimensions of a strided view with these offsets, which begin at 0, if any has."""
    dimensions = []
    while len(offsets) > 1:
        even = offsets[1].astype(np.int64) * np.arange(len(offsets))
        size = int((offsets != even).argmax()) or len(offsets)
        if (
            len(offsets) % size
            or (offsets.reshape(-1, size) != offsets[::size, None] + even[:size]).any()
        ):
            return None
        dimensions.append((size, int(offsets[1])))
        offsets = offsets[::size]
    return dimensions


def _render_offset(dimensions: Dimensions) -> str:
    """Return the offset of the element number `lane` in a strided view."""
    dimensions = [(size, stride) for size, stride in dimensions if size > 1]
    terms, period = [], 1
    for position, (size, stride) in enumerate(dimensions, start=1):
        index = "lane" if period == 1 else f"lane / {period}"
        if stride:
            terms.append(f"{index}{f' % {size}' if position < len(dimensions) else ''} * {stride}")
        period *= size
    return " + ".join(terms) or "0"
