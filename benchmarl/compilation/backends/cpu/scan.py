"""Running a loop over time in the native library, with its rows shared among the threads.

A step of a recurrent layer has few rows, which would leave most lanes empty. So its lanes are the
layer's units, and its products are computed by `product.py` between the fused loops.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.kernels import CpuKernel, NativeCall
from benchmarl.compilation.backends.cpu.product import RowProduct, WeightPacking
from benchmarl.compilation.backends.cpu.routine import NativeRoutine
from benchmarl.compilation.lanes.library import library
from benchmarl.compilation.runtime.program import Backend
from benchmarl.compilation.runtime.routine import Action, Kernel, ReadRow, Run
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
    """A scan whose step was compiled by `CpuBackend`.

    Nothing is copied from step to step. Each pass of a routine loads the addresses of that time
    step's rows into the kernel's table of buffers, and runs the kernel.
    """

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
        passes = [(*routine.locate_commands(), n) for share in shares for routine, n in share]
        bounds = [0, *itertools.accumulate(map(len, shares))]
        fields = torch.tensor(passes), torch.tensor(bounds), len(shares), threads
        return NativeCall(library(), "run_scan", fields, alive=(shares, operands, results))

    def _bind_share(
        self, chunks: Sequence[Chunk], operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> list[tuple[NativeRoutine, int]]:
        """Return the routines that one thread runs, each with its number of passes."""
        work: list[tuple[list[Action], int]] = []
        steps: dict[Backend, BoundStep] = {}
        for rows, body in chunks:
            is_new = body not in steps
            if is_new:
                steps[body] = BoundStep(self, body, operands)
            kernel = cast(CpuKernel, steps[body].kernel)
            series = self._find_series(kernel, operands, results)
            if is_new:
                self._prefetch(kernel, rows, series)
                work.append(([Run(_take_out_packing(steps[body]))], 1))
            addresses = self._list_addresses(steps[body], rows, operands, series)
            work.append(([ReadRow(kernel.addresses, addresses), Run(kernel)], len(self.times)))
        return [(NativeRoutine(actions, library()), passes) for actions, passes in work]

    def _list_addresses(
        self, step: BoundStep, rows: slice, operands: Sequence[Tensor], series: dict[int, Tensor]
    ) -> Tensor:
        """Return the kernel's table of buffers for each step of these rows, in the order taken."""
        kernel, times = cast(CpuKernel, step.kernel), torch.tensor(self.times)
        table = kernel.addresses.repeat(len(times), 1)
        for buffer, tensor in series.items():
            table[:, buffer] = tensor[:, rows].data_ptr() + times * tensor[0].nbytes
        # The two tensors of each part of the state take turns to be written and read.
        for part, pair in enumerate(zip(step.state, step.next_state, strict=True)):
            written = torch.tensor([tensor.data_ptr() for tensor in pair])[times % 2]
            table[:, kernel.outputs[part]] = written
            if part in kernel.inputs:
                table[0, kernel.inputs[part]] = operands[part][rows].data_ptr()
                table[1:, kernel.inputs[part]] = written[:-1]
        return table

    def _find_series(
        self, kernel: CpuKernel, operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """Return the operands and results that have a row for each time step, by their buffers."""
        indices = range(self.n_parts, self.n_parts + self.n_inputs)
        series = {kernel.inputs[i]: operands[i] for i in indices if i in kernel.inputs}
        return series | dict(zip(kernel.outputs[self.n_parts : -1], results, strict=True))

    def _prefetch(self, kernel: CpuKernel, rows: slice, series: dict[int, Tensor]) -> None:
        """Have the step's product fetch what the next step reads and writes into the cache."""
        for product in [each for each in kernel.steps if isinstance(each, RowProduct)][:1]:
            product.prefetch(
                [
                    (buffer, self.times.step * each[0].nbytes, math.ceil(each[0, rows].nbytes / 64))
                    for buffer, each in series.items()
                ]
            )


def _take_out_packing(step: BoundStep) -> CpuKernel:
    """Remove the packing of weights from the step's kernel, and return it to be done once."""
    kernel = cast(CpuKernel, step.kernel)
    n_per_step = len(step.state) + len(step.inputs)
    weights = {buffer for index, buffer in kernel.inputs.items() if index >= n_per_step}
    packing: list = [
        each for each in kernel.steps if isinstance(each, WeightPacking) and each.buffers <= weights
    ]
    kernel.steps = [each for each in kernel.steps if each not in packing]
    return dataclasses.replace(kernel, steps=packing, alive=step)


def _split_evenly(size: int, most_parts: int) -> list[slice]:
    n_parts = min(size, most_parts)
    bounds = (size * part // n_parts for part in range(n_parts + 1))
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))
