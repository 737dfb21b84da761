"""Decompositions of torch's reductions, losses and indexing operators into `Primitives`.

Each function takes the primitives, followed by the arguments of the ATen operator that it replaces.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from benchmarl.compilation.lanes.elementwise import (
    ELEMENTWISE_OPS,
    Slots,
    Unfusable,
    equal,
    exp,
    log,
    make_op,
    not_equal,
    power,
    require,
    sqrt,
    where,
)
from benchmarl.compilation.lanes.indexing import SymbolicTensor
from benchmarl.compilation.lanes.primitives import FLOAT, Primitives

# `gather` and `scatter` compare the index with each position, so long dimensions go to torch.
MAX_CANDIDATES = 64
_MEAN, _SUM = 1, 2  # The values of an ATen loss's `reduction` argument.


def _sum(
    ops: Primitives, x: SymbolicTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> SymbolicTensor:
    return ops.reduce("add", ops.cast(x, dtype), dim, keepdim)


def _mean(ops: Primitives, x: SymbolicTensor, *args: Any, **kwargs: Any) -> SymbolicTensor:
    total = _sum(ops, x, *args, **kwargs)
    return ops.apply(Slots.__truediv__, total, x.ids.numel() // total.ids.numel())


def _cumsum(ops: Primitives, x: SymbolicTensor, dim: int, dtype: Any = None) -> SymbolicTensor:
    """Emit `cumsum` within each lane, as one addition after another."""
    if not x.shape or not x.shape[dim] or not ops.has_rows(x.with_ids(x.ids.narrow(dim, 0, 1))):
        raise Unfusable
    x = ops.cast(x, dtype or (None if x.dtype.is_floating_point else torch.int64))
    add = functools.partial(ops.apply, Slots.__add__, dtype=x.dtype)
    sums = itertools.accumulate(map(x.with_ids, x.ids.split(1, dim)), add)
    return x.with_ids(torch.cat([each.ids for each in sums], dim))


def _extreme(
    reduction: str, ops: Primitives, x: SymbolicTensor, dim: Any = None, keepdim: bool = False
) -> SymbolicTensor:
    return ops.reduce(reduction, x, dim, keepdim)


def _any_or_all(
    reduction: str, ops: Primitives, x: SymbolicTensor, dim: Any = None, keepdim: bool = False
) -> SymbolicTensor:
    if dim == [] or x.dtype == torch.uint8:
        raise Unfusable
    return ops.reduce(reduction, ops.cast(x, torch.bool), dim, keepdim)


def _arg_extreme(
    reduction: str,
    ops: Primitives,
    x: SymbolicTensor,
    dim: int | None = None,
    keepdim: bool = False,
) -> SymbolicTensor:
    """Emit `argmax` or `argmin`: the first index of the extreme value, or of a NaN."""
    if dim is None or not x.shape:
        raise Unfusable
    indices = ops.apply(
        lambda x, extreme, position: where(equal(x, extreme) | not_equal(x, x), position, math.inf),
        *(x, ops.reduce(reduction, x, dim, keepdim=True), _arange(ops, x, dim)),
    )
    return SymbolicTensor(ops.reduce("min", indices, dim, keepdim).ids, torch.int64)


def _extreme_with_index(
    reduction: str, ops: Primitives, x: SymbolicTensor, *args: Any, **kwargs: Any
) -> Any:
    """Emit `max` or `min`, which also return indices when they are given a dimension."""
    extreme = _extreme(reduction, ops, x, *args, **kwargs)
    return (
        [extreme, _arg_extreme(reduction, ops, x, *args, **kwargs)] if args or kwargs else extreme
    )


def _arange(ops: Primitives, x: SymbolicTensor, dim: int) -> SymbolicTensor:
    """Return the constant 0, 1, 2, ... along `dim`, shaped to broadcast against `x`."""
    dim %= len(x.shape)
    return ops.elements.constant(
        torch.arange(x.shape[dim]).view(-1, *[1] * (len(x.shape) - dim - 1))
    )


def _norm(
    ops: Primitives,
    x: SymbolicTensor,
    order: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> SymbolicTensor:
    """Emit `linalg_vector_norm` of order 1 or 2."""
    if order not in (1, 2) or dtype not in (None, FLOAT):
        raise Unfusable
    if order == 2 and dim and len(dim) == 1 and x.shape and x.shape[dim[0]] <= 4:
        # Round as torch does, because stiff joints magnify the last bit of a distance.
        def length(first: Slots, *rest: Slots) -> Slots:
            return sqrt(functools.reduce(make_op("add_square"), rest, first * first))

        parts = x.ids.split(1, dim[0]) if keepdim else x.ids.unbind(dim[0])
        return ops.apply(length, *map(x.with_ids, parts))
    sizes = ops.apply(abs if order == 1 else lambda x: x * x, x)
    return ops.apply(power, ops.reduce("add", sizes, dim, keepdim), 1 / order)


def _pairwise_distance(
    ops: Primitives, a: SymbolicTensor, b: SymbolicTensor, order: float, _: Any
) -> SymbolicTensor:
    """Emit `cdist`, the distance from each point in `a` to each point in `b`."""
    starts, ends = a.with_ids(a.ids.unsqueeze(-2)), b.with_ids(b.ids.unsqueeze(-3))
    return _norm(ops, ops.apply(Slots.__sub__, starts, ends, dtype=a.dtype), order, [-1])


def _variance(
    ops: Primitives,
    x: SymbolicTensor,
    dim: Any = None,
    correction: Any = None,
    keepdim: bool = False,
) -> SymbolicTensor:
    squares = ops.apply(lambda x, mean: power(x - mean, 2), x, _mean(ops, x, dim, True))
    total = ops.reduce("add", squares, dim, keepdim)
    count = x.ids.numel() // total.ids.numel() - (1 if correction is None else correction)
    return ops.apply(Slots.__truediv__, total, max(count, 0))


def _stable_exp(
    ops: Primitives, x: SymbolicTensor, dim: Any
) -> tuple[SymbolicTensor, SymbolicTensor, SymbolicTensor]:
    """Return the maximum (or 0 if it is infinite), `exp(x - maximum)`, and the sum of that."""
    top = ops.apply(
        lambda top: where(equal(abs(top), math.inf), 0, top), ops.reduce("max", x, dim, True)
    )
    weights = ops.apply(lambda x, top: exp(x - top), x, top)
    return top, weights, ops.reduce("add", weights, dim, True)


def _logsumexp(
    ops: Primitives, x: SymbolicTensor, dim: Any, keepdim: bool = False
) -> SymbolicTensor:
    top, _, total = _stable_exp(ops, x, dim)
    return ops.reduce(
        "add", ops.apply(lambda top, total: log(total) + top, top, total), dim, keepdim
    )


def _softmax(ops: Primitives, x: SymbolicTensor, dim: int, _: bool) -> SymbolicTensor:
    return ops.apply(Slots.__truediv__, *_stable_exp(ops, x, dim)[1:])


def _log_softmax(ops: Primitives, x: SymbolicTensor, dim: int, _: bool) -> SymbolicTensor:
    top, _weights, total = _stable_exp(ops, x, dim)
    return ops.apply(lambda x, top, total: x - top - log(total), x, top, total)


def _softmax_backward(
    ops: Primitives, grad: SymbolicTensor, y: SymbolicTensor, dim: int, _: Any
) -> SymbolicTensor:
    total = ops.reduce("add", ops.apply(Slots.__mul__, grad, y), dim, True)
    return ops.apply(lambda grad, y, total: y * (grad - total), grad, y, total)


def _log_softmax_backward(
    ops: Primitives, grad: SymbolicTensor, y: SymbolicTensor, dim: int, _: Any
) -> SymbolicTensor:
    total = ops.reduce("add", grad, dim, True)
    return ops.apply(lambda grad, y, total: grad - exp(y) * total, grad, y, total)


def _layer_norm(
    ops: Primitives, x: SymbolicTensor, shape: list[int], weight: Any, bias: Any, eps: float
) -> list[SymbolicTensor]:
    """Emit `native_layer_norm`, which also returns the mean and `1 / std`."""
    dims = range(-len(shape), 0)
    mean = _mean(ops, x, dims, True)
    scale = ops.apply(lambda variance: 1 / sqrt(variance + eps), _variance(ops, x, dims, 0, True))
    y = ops.apply(
        lambda x, mean, scale, w, b: (x - mean) * scale * w + b,
        x,
        mean,
        scale,
        weight or 1,
        bias or 0,
    )
    return [y, mean, scale]


def _layer_norm_backward(
    ops: Primitives,
    grad: SymbolicTensor,
    x: SymbolicTensor,
    shape: list[int],
    mean: SymbolicTensor,
    scale: SymbolicTensor,
    weight: Any,
    _: Any,
    wanted: list[bool],
) -> list[SymbolicTensor]:
    """Emit the gradients for the input, the weight and the bias, as far as they are `wanted`."""
    dims, others = range(-len(shape), 0), range(len(x.shape) - len(shape))
    if not others:
        raise Unfusable
    unit = ops.apply(lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    inner = ops.apply(Slots.__mul__, grad, weight or 1)
    means = (
        _mean(ops, part, dims, True) for part in (inner, ops.apply(Slots.__mul__, inner, unit))
    )
    gradients = (
        ops.apply(
            lambda g, unit, scale, a, b: (g - a - unit * b) * scale, inner, unit, scale, *means
        ),
        ops.reduce("add", ops.apply(Slots.__mul__, grad, unit), others),
        ops.reduce("add", grad, others),
    )
    return [gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


def _loss(
    loss_of_error: Callable[..., Slots],
    ops: Primitives,
    x: SymbolicTensor,
    target: SymbolicTensor,
    reduction: int = _MEAN,
    *rest: float,
) -> SymbolicTensor:
    """Emit a loss that is an elementwise function of `x - target`, with its reduction."""
    losses = ops.apply(lambda x, target: loss_of_error(x - target, *rest), x, target)
    return {_MEAN: _mean, _SUM: _sum}.get(reduction, lambda _, same: same)(ops, losses)


def _loss_backward(
    slope: Callable[..., Slots],
    ops: Primitives,
    grad: SymbolicTensor,
    x: SymbolicTensor,
    target: SymbolicTensor,
    reduction: int,
    *rest: float,
) -> SymbolicTensor:
    """Emit the gradient of such a loss, given its derivative as `slope`."""
    count = x.ids.numel() if reduction == _MEAN else 1
    return ops.apply(
        lambda grad, x, target: slope(x - target, *rest) / count * grad, grad, x, target
    )


def _smooth_l1(error: Slots, beta: float = 1) -> Slots:
    return where(abs(error) < beta, 0.5 * error * error / beta, abs(error) - 0.5 * beta)


def _smooth_l1_slope(error: Slots, beta: float) -> Slots:
    return where(abs(error) < beta, error / beta, ELEMENTWISE_OPS["sign"](error))


def _check_index(
    ops: Primitives, x: SymbolicTensor, dim: int, index: SymbolicTensor
) -> SymbolicTensor:
    """Return `index` with a bounds check along `dim`, which fails the call if it is violated."""
    if not x.shape or x.shape[dim] > MAX_CANDIDATES or not ops.has_rows(index):
        raise Unfusable
    if x.ids.narrow(dim, 0, 1).shape != index.ids.narrow(dim, 0, 1).shape:
        raise Unfusable
    return ops.apply(lambda i: require(i, (i >= 0) & (i < x.shape[dim])), index)


def _gather(
    ops: Primitives, x: SymbolicTensor, dim: int, index: SymbolicTensor, sparse_grad: bool = False
) -> SymbolicTensor:
    """Emit `gather` as a chain of `where`, because the machine has no indexed load."""

    def choose(index: Slots, chosen: Slots, *others: Slots) -> Slots:
        for position, other in enumerate(others, start=1):
            chosen = where(equal(index, position), other, chosen)
        return require(chosen, index >= 0)  # Keeps the bounds check from being dead code.

    index = _check_index(ops, x, dim, index)
    return ops.apply(choose, index, *map(x.with_ids, x.ids.split(1, dim)), dtype=x.dtype)


def _scatter(
    ops: Primitives,
    x: SymbolicTensor,
    dim: int,
    index: SymbolicTensor,
    source: Any,
    *,
    adds: bool = False,
) -> SymbolicTensor:
    """Emit `scatter` or `scatter_add` by comparing each index with every position."""

    def put(old: Slots, position: Slots, index: Slots, new: Any) -> Slots:
        return where(equal(index, position), old + new if adds else new, old)

    index = _check_index(ops, x, dim, index)
    if isinstance(source, SymbolicTensor) and source.shape != index.shape:
        raise Unfusable
    for i in range(index.shape[dim]):
        parts = (
            s.with_ids(s.ids.narrow(dim, i, 1)) if isinstance(s, SymbolicTensor) else s
            for s in (index, source)
        )
        x = ops.apply(put, x, _arange(ops, x, dim), *parts, dtype=x.dtype)
    return x


_partial = functools.partial
# The decomposition of each ATen operator, by its name or by `name.overload`.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "cumsum": _cumsum,
    "any": _partial(_any_or_all, "max"),
    "all": _partial(_any_or_all, "min"),
    "_is_all_true": _partial(_any_or_all, "min"),
    **{f"a{reduction}": _partial(_extreme, reduction) for reduction in ("max", "min")},
    **{f"arg{reduction}": _partial(_arg_extreme, reduction) for reduction in ("max", "min")},
    **{reduction: _partial(_extreme_with_index, reduction) for reduction in ("max", "min")},
    "linalg_vector_norm": _norm,
    "_cdist_forward": _pairwise_distance,
    "var.correction": _variance,
    "std.correction": lambda ops, *args, **kwargs: ops.apply(sqrt, _variance(ops, *args, **kwargs)),
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "mse_loss": _partial(_loss, lambda error: error * error),
    "mse_loss_backward": _partial(_loss_backward, lambda error: 2 * error),
    "smooth_l1_loss": _partial(_loss, _smooth_l1),
    "smooth_l1_loss_backward": _partial(_loss_backward, _smooth_l1_slope),
    "gather": _gather,
    "scatter.src": _scatter,
    "scatter.value": _scatter,
    "scatter_add": _partial(_scatter, adds=True),
    "bmm": lambda ops, a, b: ops.batched_product(a, b),
}
