"""Resetting a few environments one by one, where resetting all at once takes far longer.

A scenario may loop in Python to reset all environments, although it resets one with a few large
operations. Such a loop is too long to trace. One comparison cannot show that both ways agree in
every state, so this applies only to VMAS's own scenarios, whose start states the tests compare.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from benchmarl.compilation.trace.random_draws import describe_distribution
from benchmarl.environments.simulator import TensorSimulator
from benchmarl.provenance import is_user_code
from benchmarl.rng import local_seed
from benchmarl.torch_internals import FastDispatchMode

# The work of a single reset may grow with the batch, which a count of operations does not show.
MAX_ENVIRONMENTS = 32


def reset_row_by_row(vmas: Environment, **_: Any) -> None:
    """Reset each environment in turn."""
    for index in range(vmas.num_envs):
        vmas.reset_at(index, return_observations=False)


def may_reset_row_by_row(simulator: TensorSimulator, vmas: Environment) -> bool:
    """Return whether the batch is small, and nothing in it is the user's code."""
    if vmas.num_envs > MAX_ENVIRONMENTS:
        return False
    methods = filter(callable, vars(type(vmas.scenario)).values())
    return not any(map(is_user_code, [*simulator.objects().code, *methods]))


def is_row_by_row_better(simulator: TensorSimulator, vmas: Environment) -> bool:
    """Return whether single resets take fewer operations, and leave the state of a full reset."""

    def run(reset: Callable[..., Any], counter: _Counter) -> tuple[Any, list[Tensor]]:
        with simulator.rollback_on_exit(), local_seed():
            with counter:
                reset(vmas, return_observations=False)
            objects = simulator.objects()
            return objects.nodes, [tensor.clone() for tensor in objects.tensors]

    single = _Counter()
    single_nodes, single_tensors = run(reset_row_by_row, single)
    n_draws, remainder = divmod(len(single.draws), vmas.num_envs)
    full = _Counter([single.draws[i::n_draws] for i in range(n_draws)])
    full_nodes, full_tensors = run(type(vmas).reset, full)
    return (
        single.n_operations < full.n_operations
        and (full_nodes, full.n_replayed, len(full.draws), remainder)
        == (single_nodes, n_draws, n_draws, 0)
        and all(
            a.shape == b.shape and torch.allclose(a, b, rtol=1e-5, atol=1e-5, equal_nan=True)
            for a, b in zip(single_tensors, full_tensors, strict=True)
        )
    )


class _Counter(FastDispatchMode):
    """Counts operations and records draws.

    Args:
        given: For each draw to come, the distribution and the numbers that each of its rows gets.
    """

    def __init__(self, given: list[list[tuple[str, Tensor]]] | None = None):
        super().__init__()
        self.n_operations = self.n_replayed = 0
        self.draws: list[tuple[str, Tensor]] = []
        self._given = iter(given or ())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.n_operations += 1
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            distribution = describe_distribution(func, args, kwargs or {})
            rows = next(self._given, [])
            sizes = {(kind, len(rows) * numbers.numel()) for kind, numbers in rows}
            if sizes == {(distribution, result.numel())} and result.shape[:1] == (len(rows),):
                result.copy_(torch.stack([numbers for _, numbers in rows]).view_as(result))
                self.n_replayed += 1
            self.draws.append((distribution, result.clone()))
        return result
