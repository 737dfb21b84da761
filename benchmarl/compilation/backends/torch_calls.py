"""Binding the steps of a plan that torch runs between the fused loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, Operation, Value, find_instances
from benchmarl.compilation.lanes.lowering import find_mutated_arguments


def has_traced_dtypes(graph: Graph, operation: Operation, tensors: Sequence[Tensor]) -> bool:
    """Return whether the operands and results are not held in float32 for mixed precision."""
    values = *operation.operands, *operation.results
    return [t.dtype for t in tensors] == [graph.layouts[value].dtype for value in values]


def bind_torch_call(
    graph: Graph,
    operation: Operation,
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
    function: Callable | None = None,
) -> Callable[[], None]:
    """Return a step that runs `operation` in torch and copies its outputs to `results`.

    If `function` is given, it is called in place of the operation's own.
    """
    layouts, function = graph.layouts, function or operation.function
    written = find_instances(
        Value, find_mutated_arguments(operation.function, operation.args, operation.kwargs)
    )
    bound = dict(zip(operation.operands, operands, strict=True))
    # Copy the operands that the operator mutates, and those that are stored as another dtype.
    copies = {
        value: layouts[value].zeros()
        for value, tensor in bound.items()
        if value in written or tensor.dtype != layouts[value].dtype
    }
    args, kwargs = operation.substitute((bound | copies).__getitem__)

    def call() -> None:
        for value, copy in copies.items():
            copy.copy_(bound[value])
        returned = find_instances(Tensor, function(*args, **kwargs))
        for result, tensor in zip(results, [copies[v] for v in written] or returned, strict=True):
            result.copy_(tensor)

    return call


def gather(source: Tensor, offsets: Tensor, places: Tensor, target: Tensor) -> None:
    """Do the IR's `gather` instruction."""
    target.index_copy_(0, places, source.index_select(0, offsets).to(target.dtype))
