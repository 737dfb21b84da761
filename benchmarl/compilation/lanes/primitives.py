"""The vector machine's three primitives: elementwise maps, reductions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from benchmarl.compilation.lanes import elementwise
from benchmarl.compilation.lanes.dense_layers import DenseLayer
from benchmarl.compilation.lanes.elementwise import Slots, Unfusable
from benchmarl.compilation.lanes.indexing import (
    MAX_SINGLE_LANE_SIZE,
    MAX_SLOTS,
    Arrangement,
    ElementTracker,
    SymbolicTensor,
)
from benchmarl.compilation.lanes.ir import BATCH, TYPES, Instruction

FLOAT = torch.float32
# For smaller matrices, converting to bfloat16 costs more than it saves.
SMALLEST_BFLOAT16_SIDE = 16


class Primitives:
    """Emits primitives on symbolic tensors. A method that cannot do so raises `Unfusable`."""

    longest_unrolled_run = MAX_SLOTS

    def __init__(self, elements: ElementTracker, *, has_bfloat16: bool):
        self.elements, self.program = elements, elements.program
        self._has_bfloat16 = has_bfloat16
        # An operation whose result has more elements is left to torch.
        self.largest_size: float = MAX_SLOTS * max(self.program.batch_size, 64)

    def number(self, value: float, dtype: torch.dtype = FLOAT) -> SymbolicTensor:
        """Return a constant scalar."""
        return self.elements.constant(torch.tensor(value, dtype=dtype))

    def apply(
        self, formula: Callable[..., Slots], *operands: Any, dtype: torch.dtype = FLOAT
    ) -> SymbolicTensor:
        """Apply `formula` elementwise, with broadcasting.

        The formula receives `Slots` for each symbolic tensor, and the other operands unchanged.
        """
        symbols = [operand for operand in operands if isinstance(operand, SymbolicTensor)]
        shape = np.broadcast_shapes(*(symbol.shape for symbol in symbols))
        if dtype not in TYPES or 0 in shape:
            raise Unfusable
        arrangement = self.elements.arrange([symbol.flat(shape) for symbol in symbols])
        result = formula(
            *(
                self.elements.slots(x, arrangement, shape) if isinstance(x, SymbolicTensor) else x
                for x in operands
            )
        )
        if dtype != FLOAT:
            result = result.map(
                self.program.to_bool if dtype == torch.bool else self.program.to_integer
            )
        return self.elements.in_lanes(result.numbers, arrangement, shape, dtype)

    def cast(self, x: SymbolicTensor, dtype: torch.dtype | None) -> SymbolicTensor:
        if dtype in (None, x.dtype):
            return x
        assert dtype is not None
        if x.is_constant:
            return self.elements.constant(self.elements.content(x).to(dtype))
        if x.dtype == torch.bool and dtype in TYPES:
            return SymbolicTensor(x.ids, dtype)
        truncates = x.dtype == FLOAT and dtype != torch.bool
        return self.apply(elementwise.trunc if truncates else lambda same: same, x, dtype=dtype)

    def reduce(
        self,
        reduction: str,
        x: SymbolicTensor,
        dims: int | Sequence[int] | None,
        keepdim: bool = False,
    ) -> SymbolicTensor:
        """Reduce `x` over `dims`, or over all dimensions. `reduction` is "add", "max" or "min"."""
        ndim = len(x.shape)
        dims = [dims] if isinstance(dims, int) else dims or range(ndim)
        reduced = sorted({dim % ndim for dim in dims} if ndim else ())
        kept = [dim for dim in range(ndim) if dim not in reduced]
        run = math.prod(x.shape[dim] for dim in reduced)
        if 0 in x.shape:
            raise Unfusable
        matrix = x.with_ids(x.ids.permute([*kept, *reduced]).reshape(-1, run))
        ids = self._reduce_runs(reduction, matrix)
        sizes = [1 if dim in reduced else size for dim, size in enumerate(x.shape)]
        result = x.with_ids(ids.view(sizes if keepdim else [sizes[dim] for dim in kept]))
        if reduction == "add" and x.dtype != FLOAT:
            return self.apply(lambda same: same, result, dtype=torch.int64)
        return result

    def _reduce_runs(self, reduction: str, x: SymbolicTensor) -> torch.Tensor:
        """Reduce each row of the matrix `x`, within a lane or across lanes, and return the ids."""
        (count, run), elements, program = x.shape, self.elements, self.program
        if run == 1:
            return x.ids
        if (arrangement := self._arrange_runs(x)) is None:
            if run > self.longest_unrolled_run:
                return self._reduce_long_runs(reduction, x)
            lanes = count if count * run > MAX_SINGLE_LANE_SIZE else 1
            arrangement = Arrangement.even(lanes, count * run, lanes, count * run // lanes)
        numbers = np.array(elements.slots(x, arrangement).numbers)

        def reduce_pairwise(matrix: np.ndarray) -> list[int]:
            """Reduce each row as a binary tree, which keeps the rounding error small."""
            columns = [Slots(program, arrangement.domain, column) for column in matrix.T.tolist()]
            while len(columns) > 1:
                pairs = map(elementwise.make_op(reduction), columns[::2], columns[1::2])
                columns = [*pairs, *columns[len(columns) // 2 * 2 :]]
            return columns[0].numbers

        if runs := arrangement.group_runs(run):
            results = reduce_pairwise(numbers.reshape(-1, run))
            return elements.in_lanes(results, runs, [count], x.dtype).ids
        partials = reduce_pairwise(numbers.reshape(count, -1))
        return self._reduce_lanes(reduction, partials, arrangement.domain, x.dtype)

    def _arrange_runs(self, x: SymbolicTensor) -> Arrangement | None:
        """Return the arrangement that `x` has, if each run lies in one lane or spans them all."""
        (count, run), elements = x.shape, self.elements
        found = elements.arrange_by_rows([x.flat()]) if count > 1 else elements.arrange([x.flat()])
        return found if found and (found.group_runs(run) or _spans_all_lanes(found, run)) else None

    def _reduce_long_runs(self, reduction: str, x: SymbolicTensor) -> torch.Tensor:
        """Reduce runs that are too long for an instruction for each element."""
        raise Unfusable

    def _reduce_lanes(
        self, reduction: str, numbers: list[int], domain: int, dtype: torch.dtype
    ) -> torch.Tensor:
        """Reduce each of these values over the lanes, when the loop ends, and return the ids."""
        name, totals = f"reduce_{reduction}", self.program.add_buffer(len(numbers), FLOAT)
        for offset, number in enumerate(numbers):
            self.program.add(Instruction(name, (number,), domain, offset, writes=(totals,)))
        return self.elements.in_memory(totals, [len(numbers)], dtype).ids

    def product(
        self,
        a: SymbolicTensor,
        b: SymbolicTensor,
        bias: SymbolicTensor | None = None,
        *,
        allow_bfloat16: bool,
    ) -> SymbolicTensor:
        """Emit the matrix product `a @ b + bias`."""
        if {a.dtype, b.dtype} != {FLOAT} or 0 in (*a.shape, *b.shape):
            raise Unfusable
        allow_bfloat16 = allow_bfloat16 and self._has_bfloat16
        a_t, b_t = a.with_ids(a.ids.t()), b.with_ids(b.ids.t())
        is_bias = bias is not None and bias.shape == b.shape[1:]
        if result := self._dense(a, b, bias if is_bias else None, allow_bfloat16):
            bias = None if is_bias else bias
        elif result := self._outer(a_t, b, allow_bfloat16):
            pass
        elif result := self._dense(b_t, a_t, None, allow_bfloat16):
            result = result.with_ids(result.ids.t())
        else:
            raise Unfusable
        return result if bias is None else self.apply(Slots.__add__, result, bias)

    def batched_product(self, a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
        """Emit `bmm`, with an instruction for each multiplication."""
        if not (self.has_rows(a) or self.has_rows(b)):
            raise Unfusable
        factors = a.with_ids(a.ids.unsqueeze(3)), b.with_ids(b.ids.unsqueeze(1))
        return self.reduce("add", self.apply(Slots.__mul__, *factors, dtype=a.dtype), 2)

    def has_rows(self, x: SymbolicTensor) -> bool:
        """Return whether `x` has a batch dimension that can be mapped to lanes."""
        return self.elements.arrange_by_rows([x.flat()]) is not None

    def _arrange_matrix_rows(self, x: SymbolicTensor) -> Arrangement | None:
        """Return the arrangement of a matrix's rows, if each row lies in one lane."""
        arrangement = self.elements.arrange_by_rows([x.flat()])
        return arrangement and arrangement.group_runs(x.shape[1])

    def _registers(self, x: SymbolicTensor, rows: Arrangement) -> list[list[int]]:
        """Return the instructions that hold the elements of each matrix row in a lane."""
        slots = self.elements.slots(x, _widen(rows, x.shape[1]))
        return np.reshape(slots.numbers, (-1, x.shape[1])).tolist()

    def _dense(
        self,
        x: SymbolicTensor,
        weights: SymbolicTensor,
        bias: SymbolicTensor | None,
        allow_bfloat16: bool,
    ) -> SymbolicTensor | None:
        """Emit `x @ weights + bias` with the same weights in every lane, as in a forward pass."""
        (inputs, outputs), program = weights.shape, self.program
        rows = self._arrange_matrix_rows(x)
        if rows is None or rows.order.shape[1] * outputs > MAX_SLOTS:
            return None
        name = "dense"
        if allow_bfloat16 and inputs % 2 == 0 and min(inputs, outputs) >= SMALLEST_BFLOAT16_SIDE:
            name, weights = "dense_bfloat16", self._pack_bfloat16_pairs(weights)
        bias = self.number(0) if bias is None else bias
        weights_view = self.elements.view(weights, FLOAT)
        bias_view = self.elements.view(bias.with_ids(bias.ids.expand(outputs)), FLOAT)
        detail = DenseLayer(weights_view, bias_view)
        reads, numbers = (weights_view.buffer, bias_view.buffer), []
        for registers in self._registers(x, rows):
            layer = program.add(Instruction(name, tuple(registers), BATCH, detail, reads))
            numbers += [program.add(Instruction("result", (layer,))) for _ in range(outputs)]
        shape = [x.shape[0], outputs]
        return self.elements.in_lanes(numbers, _widen(rows, outputs), shape, FLOAT)

    def _pack_bfloat16_pairs(self, weights: SymbolicTensor) -> SymbolicTensor:
        """Pack rows `k` and `k + rows / 2` as bfloat16 pairs, contiguously for each output."""
        halves = [weights.with_ids(half.t()) for half in weights.ids.chunk(2)]
        pairs = self.apply(elementwise.make_op("pair"), *halves)
        view = self.elements.view(pairs)
        return pairs.with_ids(self.elements.in_memory(view.buffer, view.shape, FLOAT).ids.t())

    def _outer(
        self, left: SymbolicTensor, right: SymbolicTensor, allow_bfloat16: bool
    ) -> SymbolicTensor | None:
        """Emit `left.T @ right` as a sum over the lanes, as in a weight's gradient."""
        if (rows := self._arrange_matrix_rows(left) or self._arrange_matrix_rows(right)) is None:
            return None
        shape = left.shape[1], right.shape[1]
        if rows.order.shape[1] * max(shape) > MAX_SLOTS:
            return None
        uses_bfloat16 = allow_bfloat16 and min(shape) >= SMALLEST_BFLOAT16_SIDE
        name = "outer_bfloat16" if uses_bfloat16 else "outer"
        totals = self.program.add_buffer(math.prod(shape), FLOAT)
        for a, b in zip(self._registers(left, rows), self._registers(right, rows), strict=True):
            self.program.add(Instruction(name, (*a, *b), BATCH, shape, writes=(totals,)))
        return self.elements.in_memory(totals, shape, FLOAT)


def _spans_all_lanes(arrangement: Arrangement, run: int) -> bool:
    """Return whether each run of `run` elements is spread evenly over all lanes."""
    return bool((arrangement.order // run == arrangement.order[0] // run).all())


def _widen(rows: Arrangement, width: int) -> Arrangement:
    """Return the arrangement of a matrix's elements, given that of its rows."""
    order = np.add.outer(rows.order * width, np.arange(width))
    return Arrangement(rows.domain, order.reshape(len(order), -1))
