"""`DivisionPlanner` says whether the ranks may divide a group's minibatches, as its loss is now."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey
from torch import Tensor

from benchmarl.algorithms import Algorithm
from benchmarl.compilation.api import Compiler
from benchmarl.compilation.ir.graph import SideEffect
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.compilation.trace_and_verify import eager_dry_run
from benchmarl.distributed.additivity import Kind, SampleFlow
from benchmarl.progress import Progress
from benchmarl.provenance import is_shipped
from benchmarl.tensordict_utils import Minibatch, flatten_tensors
from benchmarl.training.update import Losses, LossGradients

# The ranks can share the denominators of this many masked means in one loss.
MAX_DENOMINATORS = 256
# An analysis takes as long as dozens of updates, so a loss that needs more of them is left whole.
MAX_ANALYSES_IN_ITERATION = 12
# Smaller primes often divide a dimension that is neither an input's nor a weight's.
_SMALLEST_PRIME = 11


class Division(NamedTuple):
    """How a loss is divided among the ranks."""

    obstacle: str | None = None  # Why it is not. Every rank then computes the whole gradient.
    n_denominators: int = 0  # Of its masked and weighted means.
    per_sample: frozenset[NestedKey] = frozenset()  # The logged values with a row for each sample.


class DivisionPlanner:
    """Analyzes a loss, and does so again whenever a Python value that it reads has changed.

    The answer thus depends only on the run's present state, so a restored run gets the same.
    `compiler` is that of the group's update, and saves the one decision that is final.
    """

    def __init__(
        self,
        group: str,
        algorithm: Algorithm,
        gradients: LossGradients,
        progress: Progress,
        compiler: Compiler,
    ):
        self._group, self._algorithm, self._gradients = group, algorithm, gradients
        self._progress, self._compiler = progress, compiler
        self._division = Division()
        self._guards: Guards | None = None
        self._planned_in: int | None = None  # The iteration.
        self._n_analyses = 0  # In that iteration.
        self._keys: list[NestedKey] = []
        self._is_check_due = False

    def check_guards(self) -> None:
        """Note that other code has run, which may have changed the loss."""
        self._is_check_due = True

    def plan(self, minibatch: Minibatch) -> Division:
        """Return how the loss of `minibatch` is divided."""
        guards, iteration = self._guards, self._progress.n_iters_performed
        notes = self._compiler.extra_state
        if iteration > notes.get("divided_until", iteration):
            return Division("a Python value that it reads keeps changing")
        is_valid = self._planned_in == iteration or guards is not None
        if self._is_check_due:
            keys = [*flatten_tensors(minibatch.data)]
            is_valid, self._keys = is_valid and keys == self._keys, keys
        if guards is not None and (self._is_check_due or guards.saw_user_code):
            is_valid = is_valid and guards.hold(*self._gradients.guarded_objects())
        self._is_check_due = False
        if not is_valid:
            self._n_analyses = self._n_analyses + 1 if self._planned_in == iteration else 1
            if self._n_analyses > MAX_ANALYSES_IN_ITERATION:
                notes["divided_until"] = iteration
            self._guards, self._planned_in = None, iteration
            try:
                self._division = self._analyze(minibatch)
            except SideEffect as effect:
                self._division = Division(f"it may have a side effect: {effect}")
            except Exception as error:  # If the real call fails too, it reports the error.
                self._division = Division(
                    f"it fails on another number of samples ({type(error).__name__})"
                )
        return self._division

    def _analyze(self, minibatch: Minibatch) -> Division:
        """Call the loss on two numbers of samples, and undo whatever that changes."""
        flow, divisions = None, []
        few = next(self._list_unused_primes(minibatch, _SMALLEST_PRIME))
        # Only as many as the real call has show what `x[:64]` or `len(x) // 64` does.
        many = next(self._list_unused_primes(minibatch, max(few + 1, len(minibatch.rows))))
        with contextlib.ExitStack() as dry_runs:
            for n_samples in (few, many):
                rows = minibatch.rows[torch.arange(n_samples) % len(minibatch.rows)]
                sample = Minibatch(minibatch.data, rows).gather()
                flow = SampleFlow(n_samples, flatten_tensors(sample).values(), other_call=flow)
                observer = dry_runs.enter_context(eager_dry_run(self._gradients.guarded_objects()))
                with flow.follow():
                    losses, stop_keys = observer.run(self._call_loss, sample)
                divisions.append(_judge(flow, losses, stop_keys))
            if observer.has_changed():  # The first call may only have filled a cache.
                return Division("each call changes a Python value")
            self._guards = Guards(observer)
        if divisions[0] != divisions[1]:
            divisions.append(Division("it computes with the number of samples"))
        return next((each for each in divisions if each.obstacle), divisions[0])

    def _call_loss(self, sample: Any) -> tuple[Losses, list[NestedKey]]:
        """Return the losses, and the keys of the values on which `stops_updating` decides."""
        losses, hook = self._gradients.compute_losses(sample), self._algorithm.stops_updating
        if not is_shipped(getattr(hook, "__func__", hook)):  # It may read others next time.
            return losses, list(losses.values)
        values = _ReadValues(losses.values)
        self._algorithm.stops_updating(self._group, values)
        return losses, values.read

    def _list_unused_primes(self, minibatch: Minibatch, start: int) -> Iterator[int]:
        """Yield the primes from `start` on that divide no dimension of a sample or of a weight."""
        sizes = {
            size for each in flatten_tensors(minibatch.data).values() for size in each.shape[1:]
        }
        weights = [
            each for each in self._gradients.guarded_objects()[0] if isinstance(each, Tensor)
        ]
        sizes.update(size for weight in weights for size in weight.shape)
        for number in itertools.count(start):
            is_prime = all(number % factor for factor in range(2, math.isqrt(number) + 1))
            if is_prime and all(size % number for size in sizes - {0}):
                yield number


def _judge(flow: SampleFlow, losses: Losses, stop_keys: list[NestedKey]) -> Division:
    """Return the division that one call of the loss allows."""
    if flow.n_denominators > MAX_DENOMINATORS:
        return Division(f"it has more than {MAX_DENOMINATORS} masked means")
    needed = [term for terms in losses.objectives.values() for term in terms]
    needed += [losses.values[key] for key in stop_keys]
    obstacles = [flow.obstacle, *map(flow.explain_unless_mean, needed)]
    for errors in losses.td_errors.values():
        if not (flow.get_kind(errors) is Kind.PER_SAMPLE and flow.has_rows(errors)):
            obstacles.append("a TD error depends on more than its own sample")
    per_sample = frozenset(key for key, value in losses.values.items() if flow.has_rows(value))
    return Division(next(filter(None, obstacles), None), flow.n_denominators, per_sample)


class _ReadValues(dict):
    """The values of a loss, which remember the keys that are read."""

    def __init__(self, values: Mapping[NestedKey, Tensor]):
        super().__init__(values)
        self.read: list[NestedKey] = []

    def __getitem__(self, key: NestedKey) -> Tensor:
        self.read.append(key)
        return super().__getitem__(key)
