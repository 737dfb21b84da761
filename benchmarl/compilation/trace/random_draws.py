"""Describing and combining calls of random operators that depend on no tensor's values."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_SHAPES = Tensor | list | tuple


class NoiseStream(torch.Generator):
    """A generator that its owner swaps in for the global one, and names as the recorder's `stream`.

    Its draws are then inputs of the graph, so drawing from it changes no guarded Python value.
    """


def describe_distribution(func: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Return a random operator with all of its arguments but the shape."""
    return repr((func, [value for value in args if not isinstance(value, _SHAPES)], kwargs))


def widen_draw(draw: functools.partial, count: int) -> functools.partial | None:
    """Return a call that makes `count` such draws along a new last dimension, if there is one."""
    args = list(draw.args)
    for i, value in enumerate(args):
        if isinstance(value, Tensor):
            args[i] = value.new_empty([*value.shape, count])
        elif isinstance(value, list | tuple):
            args[i] = [*value, count]
        else:
            continue
        return functools.partial(draw.func, *args, **draw.keywords)
    return None


def repeat_draw(draw: Any, count: int) -> functools.partial:
    """Return a call that makes `count` such draws along a new first dimension."""

    def add_dimension(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.new_empty([count, *value.shape])
        return [count, *value] if isinstance(value, _SHAPES) else value

    if draw.func.overloadpacket is torch.ops.aten.randperm:
        options = {name: draw.keywords.get(name) for name in ("dtype", "device")}
        return functools.partial(_draw_permutations, count, draw.args[0], **options)
    return functools.partial(draw.func, *map(add_dimension, draw.args), **draw.keywords)


def _draw_permutations(count: int, length: int, dtype: Any, device: Any) -> Tensor:
    keys = torch.rand(count, length, dtype=torch.float64, device=device)
    return keys.argsort(dim=1).to(dtype or torch.int64)
