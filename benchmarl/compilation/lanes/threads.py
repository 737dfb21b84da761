"""Lowering for a GPU, on which each lane is a thread and threads never wait for one another.

A thread has few registers, and neighbors should read neighboring memory. So a row of the batch gets
a lane only while its tensors are narrow, as in a simulator. In a wide tensor, such as a hidden
layer, each element gets one. Products and long sums are loops over memory, called folds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarl.compilation.lanes.elementwise import Slots, Unfusable
from benchmarl.compilation.lanes.indexing import (
    MAX_SINGLE_LANE_SIZE,
    Arrangement,
    ElementTracker,
    SymbolicTensor,
)
from benchmarl.compilation.lanes.ir import BATCH, TYPES, BufferView, Instruction, LaneProgram
from benchmarl.compilation.lanes.primitives import FLOAT, Primitives

# A tensor with up to `NARROW` elements in each row is computed by rows, and one with more than
# `WIDE` by elements. In between, it stays as its operands are.
NARROW, WIDE = 16, 128
# A larger tensor is bound by the memory's speed and not by launches, so torch's kernels do as well.
MAX_FUSED_SIZE = 2**22
# A product with more multiplications is left to cuBLAS.
MAX_FUSED_PRODUCT = 2**24
# A thread loops over at most this many terms. A longer sum is divided among threads.
LONGEST_FOLD = 512
# From this many rows on, it pays to transpose weights so that neighbors read neighboring ones.
MIN_ROWS_TO_TRANSPOSE = 32


class Fold(NamedTuple):
    """The `detail` of a fold, which reduces the product of `factors` over their last dimension.

    With `count` elements in the other dimensions, lane `part * count + i` works on element `i`. It
    takes the terms `part`, `part + parts` and so on, in that order.
    """

    reduction: str
    factors: tuple[BufferView, ...]  # They have the same shape.
    parts: int


class ThreadElements(ElementTracker):
    """Gives the elements of wide tensors a lane each."""

    def arrange_by_rows(self, flat_ids: Sequence[np.ndarray]) -> Arrangement | None:
        per_row = flat_ids[0].size // self.program.batch_size
        if per_row > NARROW and not any(map(self._is_computed_by_rows, flat_ids)):
            return None if any(map(_is_in_one_piece, flat_ids)) else self.force_rows(flat_ids)
        return self.force_rows(flat_ids)

    def force_rows(self, flat_ids: Sequence[np.ndarray]) -> Arrangement | None:
        """Arrange by rows wherever the operands are, unless the tensors are too wide."""
        rows = self.program.batch_size  # With one row, even a weight would seem to belong to it.
        is_wide = flat_ids[0].size // rows > (WIDE if rows > 1 else MAX_SINGLE_LANE_SIZE)
        return None if is_wide else super().arrange_by_rows(flat_ids)

    def _is_computed_by_rows(self, ids: np.ndarray) -> bool:
        sources = (self.program.instructions[n] for n in np.unique(ids[:WIDE] >> 32).tolist() if n)
        return any(each.name != "buffer" and each.domain == BATCH for each in sources)

    def arrange(self, flat_ids: Sequence[np.ndarray]) -> Arrangement:
        size = flat_ids[0].size
        if size <= MAX_SINGLE_LANE_SIZE:
            return super().arrange(flat_ids)
        return self.arrange_by_rows(flat_ids) or self.arrange_singly(size)

    def arrange_singly(self, size: int) -> Arrangement:
        """Return the arrangement in which each element has a lane of its own."""
        domain = BATCH if size == self.program.batch_size else size
        return Arrangement(domain, np.arange(size, dtype=np.int32)[:, None])

    def in_lanes(
        self, numbers: list[int], arrangement: Arrangement, shape: Sequence[int], dtype: torch.dtype
    ) -> SymbolicTensor:
        # Guess that the batch is the outermost dimension, so that a narrow result returns to rows.
        per_row, rest = divmod(len(arrangement.order), self.program.batch_size)
        for number in () if rest else numbers:
            self.program.per_row[number] = per_row
        return super().in_lanes(numbers, arrangement, shape, dtype)

    def slots(
        self, symbol: SymbolicTensor, arrangement: Arrangement, shape: Sequence[int] | None = None
    ) -> Slots:
        # Lanes cannot take one slot from different places, so such a tensor is assembled first.
        if arrangement.order.shape[1] == 1 and symbol.dtype in TYPES:
            ids = symbol.flat()
            first, last = int(ids.min()), int(ids.max())
            if first >> 32 != last >> 32 or (symbol.is_constant and first != last):
                buffer, *_ = self.view(symbol)
                symbol = self.in_memory(buffer, symbol.shape, symbol.dtype)
        return super().slots(symbol, arrangement, shape)

    def _gather(self, symbol: SymbolicTensor, buffer: int) -> None:
        """Copy from each source with a lane for each element, unless torch has to convert them."""
        program, ids = self.program, symbol.flat()
        sources = np.unique(ids >> 32).tolist()
        dtypes = {program.dtype(source) if source else symbol.dtype for source in sources}
        if not {*dtypes, program.dtype(buffer)} <= TYPES.keys():
            return super()._gather(symbol, buffer)
        for source in sources:
            places = np.flatnonzero(ids >> 32 == source)
            piece = symbol.with_ids(torch.from_numpy(ids[places]))
            (value,) = self.slots(piece, self.arrange_singly(len(places))).numbers
            (table,) = self._find_offset_tables((places - places[0])[:, None])
            program.store(value, buffer, int(places[0]), table)
        return None


class ThreadPrimitives(Primitives):
    """Emits products, long reductions and sums across lanes as folds."""

    elements: ThreadElements
    longest_unrolled_run = 32

    def __init__(self, batch_size: int):
        super().__init__(ThreadElements(LaneProgram(batch_size)), has_bfloat16=False)
        self.largest_size = math.inf  # A copy of any size may come for free.

    def has_rows(self, x: SymbolicTensor) -> bool:
        """Return True, since a tensor without a batch dimension has enough lanes too."""
        return True

    def apply(
        self, formula: Callable[..., Slots], *operands: Any, dtype: torch.dtype = FLOAT
    ) -> SymbolicTensor:
        shapes = (x.shape for x in operands if isinstance(x, SymbolicTensor))
        if math.prod(np.broadcast_shapes(*shapes)) > MAX_FUSED_SIZE:
            raise Unfusable
        return super().apply(formula, *operands, dtype=dtype)

    def reduce(self, reduction: str, x: SymbolicTensor, *args: Any, **kwargs: Any) -> Any:
        if x.ids.numel() > MAX_FUSED_SIZE:
            raise Unfusable
        return super().reduce(reduction, x, *args, **kwargs)

    def product(
        self,
        a: SymbolicTensor,
        b: SymbolicTensor,
        bias: SymbolicTensor | None = None,
        *,
        allow_bfloat16: bool,
    ) -> SymbolicTensor:
        result = self.batched_product(a.with_ids(a.ids[None]), b.with_ids(b.ids[None]))
        result = result.with_ids(result.ids[0])
        return result if bias is None else self.apply(Slots.__add__, result, bias)

    def batched_product(self, a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
        (count, rows, inner), columns = a.shape, b.shape[2]
        shape = count, rows, columns, inner
        if {a.dtype, b.dtype} != {FLOAT} or not 0 < math.prod(shape) <= MAX_FUSED_PRODUCT:
            raise Unfusable
        if inner * columns <= NARROW and math.prod(shape) <= MAX_FUSED_SIZE:
            return super().batched_product(a, b)
        left, right = (self.elements.view(x, FLOAT) for x in (a, b))
        if rows >= MIN_ROWS_TO_TRANSPOSE and columns > 1 and right.stride[2] != 1:
            right = self.elements.view_contiguous(b)
        (of_left, of_row, along_left), (of_right, along_right, of_column) = left[2], right[2]
        return self._fold(
            "add",
            left._replace(shape=shape, stride=(of_left, of_row, 0, along_left)),
            right._replace(shape=shape, stride=(of_right, 0, of_column, along_right)),
        )

    def _arrange_runs(self, x: SymbolicTensor) -> Arrangement | None:
        # A softmax has several short reductions, which by rows need no launch of their own.
        run = x.shape[1]
        if run <= self.longest_unrolled_run:
            rows = self.elements.force_rows([x.flat()])
            if rows and rows.group_runs(run):
                return rows
        return super()._arrange_runs(x)

    def _reduce_long_runs(self, reduction: str, x: SymbolicTensor) -> torch.Tensor:
        if x.dtype not in TYPES:
            raise Unfusable
        return self._fold(reduction, self.elements.view(x, FLOAT)).ids

    def _reduce_lanes(
        self, reduction: str, numbers: list[int], domain: int, dtype: torch.dtype
    ) -> torch.Tensor:
        if dtype == torch.bool and reduction != "add":
            # All threads that change a flag write the same value, so their order does not matter.
            return super()._reduce_lanes(reduction, numbers, domain, dtype)
        shape = len(numbers), self.program.lanes(domain)
        arrangement = Arrangement.even(domain, math.prod(shape), shape[1], 1)
        values = self.elements.in_lanes(numbers, arrangement, shape, FLOAT)
        return self._reduce_long_runs(reduction, values)

    def _fold(self, reduction: str, *factors: BufferView) -> SymbolicTensor:
        *shape, run = factors[0].shape
        count, parts = math.prod(shape), 1 if run <= LONGEST_FOLD else math.isqrt(run)
        arrangement = self.elements.arrange_singly(parts * count)
        detail, reads = Fold(reduction, factors, parts), tuple(view.buffer for view in factors)
        number = self.program.add(Instruction("fold", (), arrangement.domain, detail, reads))
        results = self.elements.in_lanes([number], arrangement, [parts, count], FLOAT)
        if parts > 1:
            buffer, *_ = self.elements.view_contiguous(results)
            results = self._fold(reduction, BufferView(buffer, (count, parts), (1, count), 0))
        return results.with_ids(results.ids.view(shape))


def _is_in_one_piece(ids: np.ndarray) -> bool:
    """Return whether the ids are all in one buffer or one instruction, and none is broadcast."""
    first, last = int(ids.min()), int(ids.max())
    return first >> 32 == last >> 32 != 0 and last - first + 1 >= ids.size
