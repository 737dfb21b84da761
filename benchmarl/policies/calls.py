"""Calling an actor with little Python. A TensorDict costs more than a small network does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from unittest import mock

import torch
from torch import Tensor
from torch.distributions import Distribution
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarl.compilation.graph import Untraceable
from benchmarl.compilation.straight import straight
from benchmarl.compilation.tracing import forked_streams, trace
from benchmarl.compilation.watching import (
    fingerprint,
    generator_states,
    refuse_unfollowed,
    rewinder,
)
from benchmarl.policies.actor import Actor

# Beyond these, a trace's time and memory are not repaid.
MOST_ROWS, MOST_TRACES = 256, 8

Traced = Callable[..., Sequence[Tensor] | None]


def acting(deterministic: bool) -> set_exploration_type:
    kind = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
    return set_exploration_type(kind)


def unvalidated() -> contextlib.AbstractContextManager:
    """Distributions check their arguments by value, which a graph would have to do too."""
    return mock.patch.object(Distribution, "_validate_args", False)


class Calls:
    """Runs the trace of the actor for a batch of this size, or else the actor itself."""

    def __init__(self, actor: Actor):
        self._actor = actor
        self._traces: dict[tuple[int, bool], Traced | None] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_traces": {}}

    def __call__(self, tensors: Sequence[Tensor], deterministic: bool) -> Sequence[Tensor]:
        case = tensors[0].shape[0], deterministic
        if case not in self._traces and case[0] <= MOST_ROWS and len(self._traces) < MOST_TRACES:
            with torch.no_grad(), acting(deterministic), unvalidated():
                self._traces[case] = self._traced(tensors)
        traced = self._traces.get(case)
        if traced is not None and (results := traced(*tensors)) is not None:
            return results
        with torch.no_grad(), acting(deterministic):
            return self._actor(*tensors)

    def _traced(self, tensors: Sequence[Tensor]) -> Traced | None:
        read = [self._actor]
        rewind = rewinder(read)
        try:
            refuse_unfollowed(read)
            # The first call may fill caches, so it is the second that must change nothing.
            for _ in range(2):
                before = fingerprint(read), generator_states(read)
                graph = trace(lambda _, given: self._actor(*given), tensors, {})
                if before == (fingerprint(read), generator_states(read)):
                    return self._if_it_agrees(straight(graph), tensors)
        except Untraceable:
            pass
        rewind()
        return None

    def _if_it_agrees(self, traced: Traced, tensors: Sequence[Tensor]) -> Traced | None:
        try:
            with forked_streams(tensors):
                found = traced(*tensors)
            with forked_streams(tensors):
                torch.testing.assert_close(found, list(self._actor(*tensors)), equal_nan=True)
        except (AssertionError, TypeError, RuntimeError):
            return None
        return traced
