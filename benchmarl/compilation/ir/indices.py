"""Checking the arguments that a GPU's kernels would assert, above all indices.

On a GPU, an index that is out of range ends the whole process, where the CPU raises an error. And
the compiler runs operations that the eager code would not: a graph goes on past a failed guard, and
a trace may follow a branch that the data does not take. So each index is checked before its use.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, GraphBreak, Operation, Value, find_instances
from benchmarl.torch_internals import (
    DisableTorchDispatch,
    DisableTorchFunction,
    OpOverload,
    name_arguments,
)

Arguments = dict[str, Any]  # An operator's arguments, by the names in its schema.


def _along_dim(arguments: Arguments) -> range:
    return range(arguments["self"].shape[arguments["dim"]] if arguments["self"].ndim else 1)


def _in_image(n_dims: int) -> Callable[[Arguments], range]:
    return lambda arguments: range(math.prod(arguments["self"].shape[-n_dims:]))


def _from_either_end(size: int) -> range:
    return range(-size, size)


# For each operator, the argument that holds indices, and the range that those have to lie in.
_INDICES: dict[str, tuple[str, Callable[[Arguments], range]]] = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), ("index", _along_dim)),
    **dict.fromkeys(("index_select", "index_add", "index_copy"), ("index", _along_dim)),
    "index_reduce": ("index", _along_dim),
    "index_fill": ("index", lambda a: _from_either_end(len(_along_dim(a)))),
    **dict.fromkeys(("take", "put"), ("index", lambda a: _from_either_end(a["self"].numel()))),
    "embedding": ("indices", lambda a: range(len(a["weight"]))),
    "embedding_dense_backward": ("indices", lambda a: range(a["num_weights"])),
    **dict.fromkeys(
        ("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
        ("target", lambda a: range(a["self"].shape[min(a["self"].ndim - 1, 1)])),
    ),
    **{f"max_pool{n}d_with_indices_backward": ("indices", _in_image(n)) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d_backward": ("indices", _in_image(n)) for n in (2, 3)},
}
# These have a list `indices`, with a tensor or None for each dimension.
_ADVANCED_INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}
# Integers under these names are data, and are never used as addresses.
_DATA = {"self", "other", "input", "tensors", "src", "source", "value", "values", "min", "max"}
_DATA |= {"exponent", "mat2", "sorted_sequence", "boundaries", "elements", "test_elements"}
_DATA |= {"info", "out"}
# The kernels of these assert something other than an index.
_ASSERTING = {"binary_cross_entropy", "masked_scatter"}
_CHECKED = {*_INDICES, *_ADVANCED_INDEXING, "_assert_async"}


def check_calls(graph: Graph, operations: list[Operation]) -> None:
    """Raise `GraphBreak` if `make_safe` could not protect one of the operations."""
    for function, args, kwargs, _ in operations:
        if not isinstance(function, OpOverload):
            continue
        name = _get_name(function)
        known = "indices" if name in _ADVANCED_INDEXING else _INDICES.get(name, ("",))[0]
        dtypes = {
            graph.layouts[value].dtype
            for key, argument in name_arguments(function, args, kwargs).items()
            if key not in (*_DATA, known)
            for value in find_instances(Value, argument)
        }
        if name in _ASSERTING or dtypes & {torch.int32, torch.int64}:
            raise _make_graph_break(function)


def make_safe(function: Any, failed: Tensor) -> Callable:
    """Return an equivalent of an operator that sets `failed` where the operator would assert.

    It does not wait for the device, and goes on with 0 in place of a bad index.
    """
    if not isinstance(function, OpOverload) or _get_name(function) not in _CHECKED:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        named = _replace_invalid(function, name_arguments(function, args, kwargs), failed)
        return function(*[*named.values()][: len(args)], **{key: named[key] for key in kwargs})

    return call


def require_valid_arguments(function: Any, args: Any, kwargs: Arguments) -> None:
    """Raise an error, as the CPU would, if a GPU would assert in this call. This waits for it."""
    name = _get_name(function) if isinstance(function, OpOverload) else None
    if name not in _CHECKED and name not in _ASSERTING:
        return
    with DisableTorchDispatch(), DisableTorchFunction():
        if (first := next((x for x in find_instances(Tensor, args) if x.is_cuda), None)) is None:
            return
        if name in _ASSERTING:
            raise _make_graph_break(function)
        failed = torch.zeros((), dtype=torch.bool, device=first.device)
        _replace_invalid(function, name_arguments(function, args, kwargs), failed)
        if failed:
            raise IndexError(f"an argument of {function} is out of range")


def _replace_invalid(function: OpOverload, named: Arguments, failed: Tensor) -> Arguments:
    """Return arguments that pass the kernel's assertion, and set `failed` if they are others."""

    def check(index: Tensor, valid: range, ignored: int | None = None) -> Tensor:
        is_valid = (index >= valid.start) & (index < valid.stop)
        if ignored is not None:
            is_valid |= index == ignored
        failed.logical_or_(~is_valid.all().to(failed.device))
        return index * is_valid

    if (name := _get_name(function)) in _INDICES:
        key, find_range = _INDICES[name]
        return named | {key: check(named[key], find_range(named), named.get("ignore_index"))}
    if name in _ADVANCED_INDEXING:
        pairs = zip(named["indices"], named["self"].shape, strict=False)
        indices = [i if i is None else check(i, _from_either_end(size)) for i, size in pairs]
        return named | {"indices": indices}
    failed.logical_or_(~named["self"].all())
    return named | {"self": torch.ones_like(named["self"])}


def _make_graph_break(function: OpOverload) -> GraphBreak:
    return GraphBreak(f"it calls {function}, whose arguments cannot be checked on a GPU")


def _get_name(function: OpOverload) -> str:
    return function.overloadpacket.__name__.removesuffix("_")
