"""Giving eager code the random numbers that a graph would use.

A graph has fixed shapes, so it also draws for rows that a mask leaves out, and for branches and
rounds of a loop that the eager code skips. Its random stream then runs ahead of the eager code's.
So does that of a graph which makes a call for all rows, where the eager code makes it for some.
To take the same step both ways, the eager code is handed the part of the noise that it asks for.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import EagerDraw, Value
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.dispatch_recorder import rewrite_random_operator
from benchmarl.compilation.trace.random_draws import describe_distribution
from benchmarl.torch_internals import FastDispatchMode


class _Expected(NamedTuple):
    """A draw that the eager code is expected to make, with the numbers that it is to get."""

    distribution: str
    noise: Tensor
    # If the calls of all rows share the noise, each gets only its own row of it. New numbers in the
    # others make a comparison fail if the call does use them.
    row: int | None


@contextlib.contextmanager
def replay_noise(
    program: Program,
    arguments: Sequence[Tensor],
    *,
    has_failed: bool = False,
    called_rows: Sequence[int] = (),
) -> Iterator[None]:
    """Make the eager code inside the context use the noise of the program's next call.

    After a guard that fails, the eager code takes another path, and gets new numbers. Drawing the
    earlier ones anew too would make it less likely to take that path than it should be.

    Args:
        program: The compiled code. Its random streams have to be where they were before the call.
        arguments: The state from which both ways start.
        has_failed: Whether the compiled call has failed, so that the eager call replaces it.
        called_rows: The rows for which the eager code makes a vectorized call, in order.
    """
    differs = program.graph.pads_noise or not program.noise.is_like_eager
    values = _compute_noise(program, arguments, has_failed) if differs else None
    draws = [*_list_draws(program.graph.eager_draws, values, called_rows)] if values else []
    with _Replay(draws) if draws else contextlib.nullcontext():
        yield


def _compute_noise(
    program: Program, arguments: Sequence[Tensor], has_failed: bool
) -> dict[Value, Tensor] | None:
    """Draw the program's noise, and return the values that its `eager_draws` refer to."""
    graph = program.graph
    needed: set[Value] = set()
    for draw in graph.eager_draws:
        needed.update([draw.noise, *draw.guards, *draw.conditions, *draw.rows])
    makers = (i for i, each in enumerate(graph.operations) if needed.intersection(each.results))
    end = max(makers, default=0)
    # A restored run has no graph yet if any operation raises, and so replays nothing in that case.
    operations = graph.operations if has_failed else graph.operations[: end + 1]
    values = {value: graph.layouts[value].zeros() for value in needed}
    # Torch's own kernels compute the masks as the eager code does, down to the rounding.
    interpreter = GraphInterpreter(
        dataclasses.replace(graph, operations=operations, results=list(values))
    )
    inputs = [*(tensor.contiguous() for tensor in arguments), *graph.captured.values()]
    restore_rng = program.noise.save_rng()
    program.noise.draw()
    for value, noise in zip(graph.random_inputs, program.noise.tensors, strict=True):
        inputs.append(noise.to(graph.layouts[value].device))  # A GPU may draw for the CPU.
    if not interpreter.bind(inputs, list(values.values()))():
        restore_rng()
        return None
    return values


def _list_draws(
    draws: Sequence[EagerDraw], values: dict[Value, Tensor], called_rows: Sequence[int]
) -> Iterator[_Expected]:
    """Yield the draws of the eager code, up to the first guard that fails."""
    for is_vectorized, group in itertools.groupby(draws, lambda draw: draw.per_call is not None):
        for row, draw in itertools.product(called_rows if is_vectorized else [0], group):
            own = collections.ChainMap({x: values[x][row] for x in draw.per_call or ()}, values)
            if not all(own[guard] for guard in draw.guards):
                return
            if all(own[condition] for condition in draw.conditions):
                noise = own[draw.noise]
                for mask in draw.rows:
                    noise = noise.index_select(draw.axis, own[mask].nonzero().squeeze(1))
                is_shared = draw.per_call is not None and draw.noise not in draw.per_call
                yield _Expected(draw.distribution, noise, row if is_shared else None)


class _Replay(FastDispatchMode):
    """Replaces the results of random operators, for as long as they are the expected ones."""

    def __init__(self, draws: list[_Expected]):
        super().__init__()
        self._draws = collections.deque(draws)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._draws or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if rewritten := rewrite_random_operator(func, args, kwargs):
            with self:
                return rewritten()
        result, (distribution, noise, row) = func(*args, **kwargs), self._draws.popleft()
        if (
            describe_distribution(func, args, kwargs) == distribution
            and result.shape == noise.shape
        ):
            result[... if row is None else row] = noise if row is None else noise[row]
            return result
        self._draws.clear()
        return result
