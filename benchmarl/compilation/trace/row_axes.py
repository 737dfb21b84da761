"""Following the dimension that runs over the rows of a batch through a graph's operations.

An operation is *row-wise* if each row of its result depends only on the same row of an operand. One
that is not known to be row-wise counts as mixing the rows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from benchmarl.compilation.ir.graph import Graph, Operation, Value, find_instances
from benchmarl.torch_internals import get_schema

# These broadcast their operands, as do the operators that torch tags as pointwise.
_BROADCASTING = {"copy_", "_to_copy", "masked_fill_", "repeat"}
# These mix values only along the dimensions that they are given.
_ALONG_DIMS = {
    *("sum", "mean", "prod", "std", "var", "any", "all", "linalg_vector_norm", "logsumexp"),
    *("max", "min", "amax", "amin", "argmax", "argmin", "sort", "topk", "cumsum", "_softmax"),
    *("cat", "stack", "flip", "roll", "gather", "scatter", "index_select", "linalg_cross"),
}


class RowAxes:
    """Knows which dimension of each value runs over the rows.

    That dimension is identified by its stride, which all views of the same memory have in common.

    Args:
        graph: The traced call.
        bases: For each value, the first value that had its memory.
        inputs: In these, the first dimension of the batch's size runs over the rows.
        row_views: The values that are `tensor[index]`.
    """

    def __init__(
        self,
        graph: Graph,
        bases: Sequence[Value],
        inputs: Iterable[Value],
        row_views: Collection[Value],
    ):
        self._layouts, self._n_rows, self._bases = graph.layouts, graph.batch_size, bases
        self._strides: dict[Value, int] = {}  # Keyed by a value's base.
        for value in inputs:
            if self._n_rows in (shape := self._layouts[value].shape):
                self._assign(value, shape.index(self._n_rows))
        for operation in graph.operations:
            if operation.results[0] in row_views:
                self._assign(operation.args[0], 0)
            elif not operation.function.is_view:
                for operand in operation.operands:
                    if (axis := self._predict(operation, operand)) is not None:
                        for result in operation.results:
                            self._assign(result, axis)

    def get_axis(self, value: Value) -> int | None:
        """Return the dimension of `value` that runs over the rows, if one is known to."""
        return self._find_dimension(value, self._strides.get(self._bases[value]))

    def is_row_wise(self, operation: Operation, operand: Value) -> bool:
        """Return whether each row of the results depends only on that row of the operand."""
        axis = self._predict(operation, operand)
        return axis is not None and all(self.get_axis(x) == axis for x in operation.results)

    def _assign(self, value: Value, axis: int) -> None:
        """Note where the rows are in the value's memory, unless that is known already."""
        layout, base = self._layouts[value], self._bases[value]
        has_rows = layout.shape[axis : axis + 1] == (self._n_rows,)
        if has_rows and self._find_dimension(base, layout.stride[axis]) is not None:
            self._strides.setdefault(base, layout.stride[axis])

    def _find_dimension(self, value: Value, stride: int | None) -> int | None:
        layout = self._layouts[value]
        dimensions = list(zip(layout.shape, layout.stride, strict=True))
        wanted: Any = self._n_rows, stride
        return dimensions.index(wanted) if wanted in dimensions else None

    def _predict(self, operation: Operation, operand: Value) -> int | None:
        """Return the dimension of the results that has the operand's rows, each by itself."""
        if (axis := self.get_axis(operand)) is None:
            return None
        values = operand, operation.operands[0], operation.results[0]
        ndim, first_ndim, result_ndim = (len(self._layouts[x].shape) for x in values)
        name = operation.function.overloadpacket.__name__
        if torch.Tag.pointwise in operation.function.tags or name in _BROADCASTING:
            return axis + result_ndim - ndim
        if name in _ALONG_DIMS and ndim == first_ndim:
            dims = {dim % max(ndim, result_ndim) for dim in _list_dims(operation)}
            if name == "stack":
                return axis + (min(dims) <= axis)
            removed = sum(dim < axis for dim in dims) if result_ndim < ndim else 0
            return axis - removed if dims and axis not in dims else None
        is_batched = name in ("bmm", "_cdist_forward") and ndim == result_ndim > 2
        keeps_first = name == "mm" or (name == "index" and operation.args[1][0] is None)
        is_only_first = operand not in operation.operands[1:]
        return 0 if axis == 0 and (is_batched or (keeps_first and is_only_first)) else None


def _list_dims(operation: Operation) -> list[int]:
    """Return the dimensions that the operation is told to work along."""
    for position, argument in enumerate(get_schema(operation.function).arguments):
        if argument.name in ("dim", "dims"):
            if position < len(operation.args):
                return find_instances(int, operation.args[position])
            return find_instances(int, operation.kwargs.get(argument.name, argument.default_value))
    return []
