"""Lowering of a graph's operations to the lane IR.

An operation that the vector machine cannot execute becomes a call to torch.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import (
    Graph,
    Layout,
    Operation,
    Value,
    count_span,
    find_instances,
    replace_instances,
)
from benchmarl.compilation.lanes.decompositions import DECOMPOSITIONS
from benchmarl.compilation.lanes.elementwise import ELEMENTWISE_OPS, Unfusable
from benchmarl.compilation.lanes.indexing import SymbolicTensor
from benchmarl.compilation.lanes.ir import BufferView, Instruction
from benchmarl.compilation.lanes.primitives import FLOAT, Primitives
from benchmarl.compilation.runtime.scan_op import ScanOp
from benchmarl.torch_internals import OpOverload, get_schema, name_arguments

# These operators only copy elements or pad with zeros. A number gives the position of an index
# argument, which must be constant.
_COPIES = {
    **dict.fromkeys(("clone", "cat", "stack", "repeat", "flip", "roll", "tril", "triu")),
    **dict.fromkeys(("select_backward", "slice_backward", "diagonal_backward", "diag_embed")),
    **{"index": 1, "index_put": 1, "index_select": 2, "gather": 2, "scatter.src": 2},
}
# These operators use only the shape of their tensor argument.
_FACTORIES = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
    *("zero", "fill.Scalar"),
}


def find_mutated_arguments(function: Any, args: list, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an operator writes into."""
    if not isinstance(function, OpOverload):
        return []
    declared, given = get_schema(function).arguments, name_arguments(function, args, kwargs)
    return [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]


class Lowering:
    """Lowers `graph` on construction.

    Args:
        graph: The graph to lower.
        primitives: Emits the instructions, in the way that suits the back end.

    Attributes:
        program: The resulting instructions.
        inputs: The numbers of the buffers that the caller must bind to the graph's inputs.
        outputs: The numbers of the buffers that receive the graph's results.
    """

    def __init__(self, graph: Graph, primitives: Primitives):
        self.program = primitives.program
        self._graph, self._primitives = graph, primitives
        self._elements = elements = primitives.elements
        self._symbols: dict[Value, SymbolicTensor] = {}
        self.inputs = [self._allocate(v, has_rows=v not in graph.captured) for v in graph.inputs]
        for value, tensor in graph.constants.items():
            self._set(value, elements.constant(tensor))
        for position, unneeded in enumerate(graph.find_last_uses()):
            self._lower(position, graph.operations[position])
            for value in unneeded:
                del self._symbols[value]
        self.outputs: list[int] = []
        for value in graph.results:
            symbol, dtype = self._symbols[value], graph.layouts[value].dtype
            # A recurrent step returns its products' operands and results, which need no copy.
            buffer = elements.find_whole_buffer(symbol, dtype) if elements.n_units else None
            if buffer is None or buffer in (*self.inputs, *self.outputs, *self.program.contents):
                buffer = self.program.add_buffer(symbol.ids.numel(), dtype)
                elements.store(symbol, buffer)
            self.outputs.append(buffer)

    def _dtype(self, value: Value) -> torch.dtype:
        """Return the dtype to compute `value` in. Mixed precision keeps activations in float32."""
        dtype = self._graph.layouts[value].dtype
        return FLOAT if self._graph.is_mixed_precision and dtype == torch.bfloat16 else dtype

    def _allocate(self, value: Value, *, has_rows: bool) -> int:
        """Give `value` a buffer of its own, and return the buffer's number."""
        shape, stride, dtype, _ = self._graph.layouts[value]
        buffer = self.program.add_buffer(count_span(shape, stride), dtype, has_rows=has_rows)
        self._symbols[value] = self._elements.in_memory(buffer, shape, self._dtype(value), stride)
        return buffer

    def _set(self, value: Value, symbol: SymbolicTensor) -> None:
        """Make `value` a copy of `symbol` with the traced strides, on which later views rely."""
        shape, stride, *_ = self._graph.layouts[value]
        assert symbol.shape == shape
        ids = torch.empty_strided(shape, stride, dtype=torch.int64).copy_(symbol.ids)
        self._symbols[value] = SymbolicTensor(ids, self._dtype(value))

    def _lower(self, position: int, operation: Operation) -> None:
        """Lower one operation as a view, as fused instructions, or else as a call to torch."""
        function: Any = operation.function
        args, kwargs = operation.substitute(self._symbols.__getitem__)
        if not isinstance(function, OpOverload):
            return self._call(position, operation)
        name = function.overloadpacket.__name__
        if function.is_view or torch.Tag.inplace_view in function.tags or name == "_unsafe_view":
            id_args = replace_instances(SymbolicTensor, args, lambda x: x.ids)
            views = find_instances(Tensor, function(*id_args, **kwargs))
            self._symbols.update(zip(operation.results, map(args[0].with_ids, views), strict=True))
            return None
        is_in_place = get_schema(function).is_mutable and name.endswith("_")
        if len(find_mutated_arguments(function, args, kwargs)) == is_in_place and operation.results:
            with contextlib.suppress(Unfusable):
                functional_name = name.removesuffix("_") if is_in_place else name
                results = self._fuse(operation, functional_name, args, kwargs)
                if is_in_place:
                    args[0].ids.copy_(results.ids.clone())
                    self._symbols[operation.results[0]] = args[0]
                    return None
                symbols = find_instances(SymbolicTensor, results)
                for value, result in zip(operation.results, symbols, strict=True):
                    self._set(value, result)
                return None
        return self._call(position, operation)

    def _fuse(self, operation: Operation, name: str, args: list, kwargs: dict[str, Any]) -> Any:
        """Emit the operation's out-of-place form and return its results, or raise `Unfusable`."""
        primitives, elements = self._primitives, self._elements
        layout, dtype = self._graph.layouts[operation.results[0]], self._dtype(operation.results[0])
        overload = f"{name}.{get_schema(operation.function).overload_name or 'default'}"
        operands = find_instances(SymbolicTensor, [args, list(kwargs.values())])
        if {name, overload} & _FACTORIES or all(operand.is_constant for operand in operands):
            return self._fold_constants(operation, is_empty="empty" in name)
        if math.prod(layout.shape) > primitives.largest_size:
            raise Unfusable
        if name in ("_to_copy", "copy", "fill"):
            source = primitives.cast(operands[-1], dtype)
            return source.with_ids(source.ids.expand(layout.shape))
        if {name, overload} & _COPIES.keys():
            index = _COPIES.get(name, _COPIES.get(overload))
            accumulates = name == "index_put" and len(args) > 3 and args[3]
            indices = find_instances(SymbolicTensor, index and args[index])
            if not accumulates and all(x.is_constant for x in indices):
                given = [
                    replace_instances(
                        SymbolicTensor,
                        arg,
                        elements.content if i == index else lambda x: primitives.cast(x, dtype).ids,
                    )
                    for i, arg in enumerate(args)
                ]
                if get_schema(operation.function).is_mutable:
                    given[0] = given[0].clone()
                return SymbolicTensor(operation.function(*given, **kwargs), dtype)
        if name in ("mm", "addmm") and not kwargs:
            return primitives.product(*args[-2:], *args[:-2], allow_bfloat16=layout.dtype != dtype)
        if name.startswith("bitwise_") and dtype == torch.bool:
            name = name.replace("bitwise", "logical")
        if name in ELEMENTWISE_OPS:
            return primitives.apply(
                lambda *all: ELEMENTWISE_OPS[name](
                    *all[: len(args)], **dict(zip(kwargs, all[len(args) :], strict=True))
                ),
                *args,
                *kwargs.values(),
                dtype=dtype,
            )
        if decomposition := DECOMPOSITIONS.get(overload, DECOMPOSITIONS.get(name)):
            if self._graph.is_mixed_precision and kwargs.get("dtype") == torch.bfloat16:
                kwargs = {**kwargs, "dtype": FLOAT}
            return decomposition(primitives, *args, **kwargs)
        raise Unfusable

    def _fold_constants(self, operation: Operation, *, is_empty: bool) -> Any:
        """Evaluate an operation now, because its results are the same in every call."""

        def content(value: Value) -> Tensor:
            symbol, layout = self._symbols[value], self._graph.layouts[value]
            return (
                self._elements.content(symbol).to(layout.dtype)
                if symbol.is_constant
                else layout.zeros()
            )

        args, kwargs = operation.substitute(content)
        results = operation.function(*args, **kwargs)
        return replace_instances(
            Tensor, results, lambda x: self._elements.constant(x.zero_() if is_empty else x)
        )

    def _call(self, position: int, operation: Operation) -> None:
        """Emit a call to torch. An in-place operation works on copies of what it mutates."""
        graph, symbols = self._graph, self._symbols
        is_scan = isinstance(operation.function, ScanOp)
        locate = self._elements.view_contiguous if is_scan else self._elements.view
        operands = [locate(symbols[value]) for value in operation.operands]
        has_rows = any(self._has_rows(symbols[value]) for value in operation.operands)
        mutated = find_mutated_arguments(operation.function, operation.args, operation.kwargs)
        written = find_instances(Value, mutated)
        # An in-place operator returns the tensors that it mutated.
        returned = [] if written else operation.results
        results = []
        for value in (*returned, *written):
            shape, stride, *_ = _make_dense(graph.layouts[value])
            buffer = self.program.add_buffer(
                math.prod(shape), self._dtype(value), has_rows=has_rows
            )
            results.append(BufferView(buffer, shape, stride, 0))
            symbol = self._elements.in_memory(buffer, shape, self._dtype(value), stride)
            if written:
                symbols[value].ids.copy_(symbol.ids)
            else:
                symbols[value] = symbol
        if written:
            symbols.update(zip(operation.results, map(symbols.get, written), strict=False))  # type: ignore[arg-type]
        detail = position, operands, results
        reads, writes = (tuple(view.buffer for view in side) for side in (operands, results))
        self.program.add(Instruction("call", detail=detail, reads=reads, writes=writes))

    def _has_rows(self, symbol: SymbolicTensor) -> bool:
        try:
            return self._primitives.has_rows(symbol)
        except Unfusable:
            return True


def _make_dense(layout: Layout) -> Layout:
    """Return the layout with the same order of dimensions, but without gaps or overlaps."""
    return Layout.of(
        torch.empty_like(torch.empty_strided(layout.shape, layout.stride, device="meta"))
    )
