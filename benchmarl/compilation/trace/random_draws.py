"""Describing and combining calls of random operators that depend on no tensor's values."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

_SHAPES = Tensor | list | tuple


def describe_distribution(func: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Return a random operator with all of its arguments but the shape."""
    return repr((func, [value for value in args if not isinstance(value, _SHAPES)], kwargs))


def widen_draw(draw: functools.partial, count: int) -> functools.partial | None:
    """Return a call that makes `count` such draws along a new last dimension, if there is one."""
    args = list(draw.args)
    for i, value in enumerate(args):
        if isinstance(value, _SHAPES):
            is_tensor = isinstance(value, Tensor)
            args[i] = value.new_empty([*value.shape, count]) if is_tensor else [*value, count]
            return functools.partial(draw.func, *args, **draw.keywords)
    return None
