"""The matrix product of a recurrent step, which has too few rows to fill the lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.kernels import NativeCall
from benchmarl.compilation.lanes.ir import BufferView
from benchmarl.compilation.lanes.library import library


class WeightPacking(NativeCall):
    """A step that copies the right side and the bias of a product into panels."""

    buffers: set[int]  # Those that it reads.


class RowProduct(NativeCall):
    """A step that multiplies by packed weights."""

    def prefetch(self, upcoming: Sequence[tuple[int, int, int]]) -> None:
        """Have each call request memory for later. Each entry is an `Upcoming` of scan.h."""
        self._upcoming = torch.tensor(upcoming, dtype=torch.int64)
        self.struct[-2:] = [self._upcoming.data_ptr(), len(upcoming)]


def bind_row_product(
    addresses: Tensor, operands: Sequence[BufferView], result: BufferView
) -> list[NativeCall] | None:
    """Return the steps that do `mm` or `addmm` on a few rows, or None if torch has to.

    Args:
        addresses: The kernel's table of where each buffer is. The steps read it in every call.
        operands: The bias, if there is one, and the two matrices. All are float32.
        result: Receives the product.
    """
    *biases, left, right = operands
    (rows, depth), columns, machine = left.shape, right.shape[1], library()
    if any(bias.shape != (columns,) for bias in biases) or (depth > 1 and left.stride[1] != 1):
        return None
    packed = torch.zeros(depth + 1, math.ceil(columns / machine.width), machine.width)
    bias = biases[0] if biases else BufferView(-1, (columns,), (0,), 0)
    # These are the fields of `RowProduct` in scan.h.
    places = (word for view in (result, left, right, bias) for word in (view.buffer, view.offset))
    strides = left.stride[0], *right.stride, *bias.stride
    fields: list[Tensor | int] = [addresses, *places, packed, rows, depth, columns, *strides, 0, 0]
    packing = WeightPacking(machine, "pack_row_product", fields)
    packing.buffers = {view.buffer for view in (right, *biases)}
    return [packing, RowProduct(machine, "run_row_product", fields)]
