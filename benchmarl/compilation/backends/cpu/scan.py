"""Running a loop over time in the native library, with its rows shared among the threads.

A step of a recurrent layer has few rows, which would leave most lanes empty. So its lanes are the
layer's units, and its products are computed by `bind_row_product` between the fused loops.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.kernels import CpuKernel, NativeCall
from benchmarl.compilation.backends.cpu.routine import NativeRoutine
from benchmarl.compilation.lanes.library import library
from benchmarl.compilation.runtime.routine import Action, Kernel, Run
from benchmarl.compilation.runtime.scan_op import BoundStep, Chunk, ScanOp

# A chunk goes through all time steps before the next one starts. With this many rows a product is
# no longer bound by reading the weights, and a step's values still stay in the cache.
ROWS_IN_CHUNK = 8


def split_rows(n_rows: int) -> list[slice]:
    """Divide a scan's rows into chunks of nearly equal size, which two threads share evenly.

    The number of threads has no say in this, so that a graph is the same for any number.
    """
    return _split_evenly(n_rows, 2 * math.ceil(n_rows / (2 * ROWS_IN_CHUNK)))


class NativeScanOp(ScanOp):
    """A scan whose step was compiled by `CpuBackend`."""

    def bind(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Kernel:
        """Return a `NativeCall`, unless the step has an operation that is left to torch."""
        threads = torch.get_num_threads()
        shares = [
            self._bind_share(self.chunks[share], operands, results)
            for share in _split_evenly(len(self.chunks), threads)
        ]
        if not all(routine.is_native for share in shares for routine, _ in share):
            return super().bind(operands, results)
        # These are the `Passes` and the `Scan` of scan.h.
        passes = torch.tensor(
            [
                [*routine.locate_commands(), times.start, times.step, len(times)]
                for share in shares
                for routine, times in share
            ]
        )
        bounds = torch.tensor([0, *itertools.accumulate(map(len, shares))])
        fields = passes, bounds, len(shares), threads
        return NativeCall(library(), "run_scan", fields, alive=shares)

    def _bind_share(
        self, chunks: Sequence[Chunk], operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> list[tuple[NativeRoutine, range]]:
        """Return the routines that one thread runs, each with the passes that it does."""
        bodies = dict.fromkeys(chunk.body for chunk in chunks)
        steps = {body: BoundStep(self, body, operands, results) for body in bodies}
        work = [(_hoist_packing(step), range(1)) for step in steps.values()]
        for rows, body in chunks:
            work += (steps[body].start(rows), range(1)), (steps[body].advance(rows), self.times)
        return [(NativeRoutine(actions, library()), passes) for actions, passes in work]


def _hoist_packing(step: BoundStep) -> list[Action]:
    """Take the packing of weights out of the step's kernel, and return it to be done once."""
    kernel = cast(CpuKernel, step.kernel)
    weights = {weight.untyped_storage().data_ptr() for weight in step.weights}
    packing: list = [
        each
        for each in kernel.steps
        if isinstance(each, WeightPacking)
        and all(source.untyped_storage().data_ptr() in weights for source in each.sources)
    ]
    kernel.steps = [each for each in kernel.steps if each not in packing]
    return [Run(CpuKernel(packing, alive=kernel))]


def _split_evenly(size: int, most_parts: int) -> list[slice]:
    n_parts = min(size, most_parts)
    bounds = (size * part // n_parts for part in range(n_parts + 1))
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class WeightPacking(NativeCall):
    """A step that copies `sources`, the right side and the bias of a product, into panels."""

    sources: Sequence[Tensor]


def bind_row_product(operands: Sequence[Tensor], result: Tensor) -> list[NativeCall] | None:
    """Return the steps that do `mm` or `addmm` on a few rows, or None if torch has to."""
    *biases, left, right = operands
    (rows, depth), columns, machine = left.shape, right.shape[1], library()
    if not (
        all(tensor.dtype == torch.float32 for tensor in (*operands, result))
        and all(bias.shape == (columns,) for bias in biases)
        and left[:1].is_contiguous()
        and result.is_contiguous()
    ):
        return None
    packed = torch.zeros(depth + 1, math.ceil(columns / machine.width), machine.width)
    bias, bias_stride = (biases[0], biases[0].stride(0)) if biases else (0, 0)
    # These are the fields of `RowProduct` in scan.h.
    fields = result, left, right, bias, packed, rows, depth, columns
    strides = left.stride(0), *right.stride(), bias_stride
    packing = WeightPacking(machine, "pack_row_product", (*fields, *strides))
    packing.sources = [right, *biases]
    return [packing, NativeCall(machine, "run_row_product", (*fields, *strides))]
