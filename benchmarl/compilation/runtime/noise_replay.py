"""Giving eager code the noise of a compiled call, where the two would draw in different orders.

One graph can stand for a call for each of many rows. It draws for all rows at once, whereas the
eager calls draw one after another. Both need the same numbers to be compared, and so does an eager
call that follows a failed guard: new numbers would make the branch that failed too rare.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, replace_instances
from benchmarl.compilation.trace.dispatch_recorder import rewrite_random_operator
from benchmarl.torch_internals import FastDispatchMode


class RowDraw(functools.partial):
    """Draws the noise of one random operator for the calls of all rows.

    Attributes:
        single: Draws the noise of one call.
        is_shared: Whether a single call already draws for all rows, and uses only its own row.
    """

    single: Any
    is_shared: bool

    @classmethod
    def of(cls, single: Any, n_rows: int | None) -> RowDraw:
        """Add a first dimension of `n_rows` to a traced draw, or with None, share the draw."""

        def add_rows(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                return argument.new_empty(n_rows, *argument.shape)
            return [n_rows, *argument] if isinstance(argument, list) else argument

        if n_rows is None:
            draw = cls(single.func, *single.args, **single.keywords)
        elif single.func.overloadpacket is torch.ops.aten.randperm:
            draw = cls(_draw_permutations, n_rows, single)
        else:
            draw = cls(single.func, *map(add_rows, single.args), **single.keywords)
        draw.single, draw.is_shared = single, n_rows is None
        return draw

    def select(self, noise: Tensor, row: int) -> Tensor:
        """Return the part of `noise` that belongs to the call for one row."""
        if not self.is_shared:
            return noise[row]
        # New numbers in the other rows make a comparison fail if the call does use them.
        numbers = self.single().clone()
        numbers[row] = noise[row]
        return numbers


class NoiseReplay(FastDispatchMode):
    """A context in which draws return a graph's noise, until they differ from the traced draws.

    Args:
        graph: The graph that was called.
        noise: The random inputs of that call.
        rows: The rows for which the eager code makes its calls, in order.
    """

    def __init__(self, graph: Graph, noise: Sequence[Tensor], rows: Sequence[int]):
        super().__init__()
        self._queue: collections.deque[tuple[Any, Tensor]] = collections.deque()
        draws: list[Any] = [draw.function for draw in graph.random_inputs.values()]
        pairs = zip(draws, noise, strict=True)
        for is_per_row, group in itertools.groupby(pairs, lambda x: isinstance(x[0], RowDraw)):
            if is_per_row:
                for row, (draw, numbers) in itertools.product(rows, group):
                    self._queue.append((draw.single, draw.select(numbers, row)))
            else:
                self._queue.extend(group)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._queue or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if rewritten := rewrite_random_operator(func, args, kwargs):
            with self:
                return rewritten()
        traced, numbers = self._queue.popleft()
        if _describe(func, args, kwargs) != _describe(traced.func, traced.args, traced.keywords):
            self._queue.clear()
            return func(*args, **kwargs)
        is_in_place = func.overloadpacket.__name__.endswith("_")
        return args[0].copy_(numbers) if is_in_place else numbers.clone()


def _describe(func: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return what determines the distribution of a draw that depends on no tensor's values."""
    arguments = [args, sorted(kwargs.items())]
    return func, replace_instances(Tensor, arguments, lambda tensor: (tensor.shape, tensor.dtype))


def _draw_permutations(n_rows: int, single: Any) -> Tensor:
    like = single.keywords
    keys = torch.rand(n_rows, single.args[0], dtype=torch.float64, device=like.get("device"))
    return keys.argsort(dim=1).to(like.get("dtype") or torch.int64)
