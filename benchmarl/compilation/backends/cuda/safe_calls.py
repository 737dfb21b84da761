"""Making torch's operators harmless on any data.

On a GPU, an index that is out of range ends the whole process. A graph runs on past a failed guard,
and torch's part of it even past the end of a routine. So each index is checked on the device first,
and a bad one is replaced by 0 and makes the call fail.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, GraphBreak, Operation, Value, find_instances
from benchmarl.torch_internals import OpOverload, name_arguments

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
# The kernels of these assert something about floats.
_ASSERTING = {"binary_cross_entropy"}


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
            raise GraphBreak(f"it calls {function}, whose arguments cannot be checked on a GPU")


def make_safe(function: Any, failed: Tensor) -> Callable:
    """Return an equivalent of an operator that sets `failed` where the operator would assert."""
    name = _get_name(function) if isinstance(function, OpOverload) else None

    def check(index: Tensor, valid: range, ignored: int | None = None) -> Tensor:
        is_valid = (index >= valid.start) & (index < valid.stop)
        if ignored is not None:
            is_valid |= index == ignored
        failed.logical_or_(~is_valid.all())
        return index * is_valid

    def call_with_valid_indices(*args: Any, **kwargs: Any) -> Any:
        named = name_arguments(function, args, kwargs)
        if name in _INDICES:
            key, find_range = _INDICES[name]
            named[key] = check(named[key], find_range(named), named.get("ignore_index"))
        else:
            named["indices"] = [
                index if index is None else check(index, _from_either_end(size))
                for index, size in zip(named["indices"], named["self"].shape, strict=False)
            ]
        values = list(named.values())
        return function(*values[: len(args)], **{key: named[key] for key in kwargs})

    def set_flag(condition: Tensor, *_: object) -> None:
        failed.logical_or_(~condition.all())

    if name == "_assert_async":
        return set_flag
    return call_with_valid_indices if name in (*_INDICES, *_ADVANCED_INDEXING) else function


def _get_name(function: OpOverload) -> str:
    return function.overloadpacket.__name__.removesuffix("_")
