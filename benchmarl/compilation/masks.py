"""Indexing by a boolean mask, rewritten so that no shape depends on the data."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.recorder import Untraceable, calling_line


def is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim > 0


def _arithmetic(operation: Callable[[Any, Any], Tensor]) -> Callable[..., Selection]:
    def method(self: Selection, other: Any) -> Selection:
        other = _all_rows(other, self.mask, self.whole.ndim)
        return Selection(operation(self.whole, other), self.mask)

    return method


class Selection:
    """Stands for `whole[mask]`. It computes on every row, until it is assigned."""

    def __init__(self, whole: Tensor, mask: Tensor):
        self.whole = whole
        self.mask = mask

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __truediv__ = _arithmetic(operator.truediv)

    def _refuse(self, *_: Any) -> Any:
        raise Untraceable(f"{calling_line()} uses a selection whose size varies")

    __getattr__ = __bool__ = __len__ = __eq__ = __ne__ = _refuse


def assign(target: Tensor, mask: Tensor, value: Any) -> None:
    """`target[mask] = value`."""
    value = _all_rows(value, mask, target.ndim)
    rows = mask.reshape(*mask.shape, *[1] * (target.ndim - mask.ndim))
    target.copy_(torch.where(rows, value, target))


def _all_rows(value: Any, mask: Tensor, ndim: int) -> Any:
    """`value`, given for the selected rows, as a value for every row."""
    if isinstance(value, Selection):
        if value.mask is mask and value.whole.ndim == ndim:
            return value.whole
    elif not isinstance(value, Tensor) or value.ndim <= ndim - mask.ndim:
        return value
    raise Untraceable(f"{calling_line()} combines selections whose sizes vary")
