"""Calling an actor with little Python. A TensorDict costs more than a small network does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from unittest import mock

from torch import Tensor
from torch.distributions import Distribution
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarl.compilation.graph import Untraceable
from benchmarl.compilation.straight import straight
from benchmarl.compilation.tracing import trace
from benchmarl.compilation.watching import (
    fingerprint,
    generator_states,
    refuse_unfollowed,
    rewinder,
)
from benchmarl.policies.actor import Actor

# Beyond these, a trace's time and memory are not repaid.
MOST_ROWS, MOST_TRACES = 256, 8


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
        self._traces: dict[tuple[int, bool], Callable[..., Sequence[Tensor] | None] | None] = {}

    def __call__(self, tensors: Sequence[Tensor], deterministic: bool) -> Sequence[Tensor]:
        case = tensors[0].shape[0], deterministic
        if case not in self._traces and case[0] <= MOST_ROWS and len(self._traces) < MOST_TRACES:
            with acting(deterministic), unvalidated():
                self._traces[case] = self._traced(tensors)
        traced = self._traces.get(case)
        if traced is not None and (results := traced(*tensors)) is not None:
            return results
        with acting(deterministic):
            return self._actor(*tensors)

    def _traced(self, tensors: Sequence[Tensor]) -> Callable[..., Sequence[Tensor] | None] | None:
        read = [self._actor]
        rewind = rewinder(read)
        try:
            refuse_unfollowed(read)
            # The first call may fill caches, so it is the second that must change nothing.
            for _ in range(2):
                before = fingerprint(read), generator_states(read)
                graph = trace(lambda _, given: self._actor(*given), tensors, {})
                if before == (fingerprint(read), generator_states(read)):
                    return straight(graph)
        except Untraceable:
            pass
        rewind()
        return None
