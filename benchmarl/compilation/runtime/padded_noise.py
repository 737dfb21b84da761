"""Giving eager code the random numbers that a graph would use.

A graph has fixed shapes, so it also draws for rows that a mask leaves out, and for branches and
rounds of a loop that the eager code skips. Its random stream then runs ahead of the eager code's.
To take the same step both ways, the eager code is handed the part of the noise that it asks for.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Value
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.dispatch_recorder import rewrite_random_operator
from benchmarl.compilation.trace.random_draws import describe_distribution
from benchmarl.torch_internals import FastDispatchMode


@contextlib.contextmanager
def replay_noise(
    program: Program, arguments: Sequence[Tensor], *, has_failed: bool = False
) -> Iterator[None]:
    """Make the eager code inside the context use the noise of the program's next call.

    After a guard that fails, the eager code takes another path, and gets new numbers. Drawing the
    earlier ones anew too would make it less likely to take that path than it should be.

    Args:
        program: The compiled code. Its random streams have to be where they were before the call.
        arguments: The state from which both ways start.
        has_failed: Whether the compiled call has failed, so that the eager call replaces it.
    """
    draws = _list_draws(program, arguments, has_failed) if program.graph.eager_draws else []
    with _Replay(draws) if draws else contextlib.nullcontext():
        yield


def _list_draws(
    program: Program, arguments: Sequence[Tensor], has_failed: bool
) -> list[tuple[str, Tensor]]:
    """Draw the program's noise, and return each distribution and result of the eager code."""
    graph = program.graph
    needed: set[Value] = set()
    for draw in graph.eager_draws:
        needed.update([draw.noise, *draw.guards, *draw.conditions, *draw.rows])
    end = max(i for i, each in enumerate(graph.operations) if needed.intersection(each.results))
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
    if not interpreter.bind([*inputs, *program.noise.tensors], list(values.values()))():
        restore_rng()
        return []
    draws = []
    for draw in graph.eager_draws:
        if not all(values[guard] for guard in draw.guards):
            break
        if all(values[condition] for condition in draw.conditions):
            noise = values[draw.noise]
            for mask in draw.rows:
                noise = noise.index_select(draw.axis, values[mask].nonzero().squeeze(1))
            draws.append((draw.distribution, noise))
    return draws


class _Replay(FastDispatchMode):
    """Replaces the results of random operators, for as long as they are the expected ones."""

    def __init__(self, draws: list[tuple[str, Tensor]]):
        super().__init__()
        self._draws = collections.deque(draws)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._draws or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if rewritten := rewrite_random_operator(func, args, kwargs):
            with self:
                return rewritten()
        result, (distribution, noise) = func(*args, **kwargs), self._draws.popleft()
        if (
            describe_distribution(func, args, kwargs) == distribution
            and result.shape == noise.shape
        ):
            return result.copy_(noise)
        self._draws.clear()
        return result
