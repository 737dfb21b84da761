"""The loss, its backward pass and the clipping as one compiled graph."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.compilation.compiler import Compiler
from benchmarl.compilation.graph import Program
from benchmarl.compilation.recorder import Untraceable
from benchmarl.compilation.tracing import Tracer
from benchmarl.compilation.watching import fingerprint, refuse_hooks
from benchmarl.experiment.gradients import Gradients, Minibatch, Objective
from benchmarl.experiment.leaves import leaves_of, with_leaves

# Of the gradient's norm. Rounding gives 1e-6; a sample that it moves across PPO's
# clipping edge gives far more, and a wrong graph more still.
GRADIENT_TOLERANCE = 1e-2


class CompiledGradients:
    """Stands in for an `Objective`, or returns None when the plain one has to run."""

    def __init__(self, objective: Objective, compiler: Compiler):
        self._objective = objective
        self._compiler = compiler
        self._watched: list = []
        self._program: Program | None = None
        self._data: TensorDictBase | None = None
        self._columns: list[Tensor] = []
        self._layout: list[Any] = []
        self._value_keys: list[Any] = []
        self._has_gradient: list[bool] = []

    def look_for_changes(self) -> None:
        """Forget the trace if a callback has changed what it froze."""
        if self._program is not None and self._watch() != self._watched:
            self._program = None

    def __call__(self, minibatch: Minibatch) -> Gradients | None:
        if not self._compiler.active:
            return None
        if minibatch.data is not self._data:
            leaves = leaves_of(minibatch.data)
            self._data, self._columns = minibatch.data, [t.contiguous() for t in leaves.values()]
            layout = [(key, tensor.shape, tensor.dtype) for key, tensor in leaves.items()]
            if layout != self._layout:
                self._program, self._layout = None, layout
        if self._program is None:
            with self._compiler.attempt():
                self._program = self._compile(minibatch)
        if self._program is None:
            return None
        result = self._run(self._program, minibatch.rows)
        if self._compiler.is_stale(missed=result is None):
            self._program = None
        return result

    def _watch(self) -> list:
        return fingerprint(self._objective.reads(), known=self._objective.machinery())

    def _run(self, program: Program, rows: Tensor) -> Gradients | None:
        results = program([*self._columns, rows])
        if results is None:
            return None
        rest = iter(results)
        values = {key: next(rest) for key in self._value_keys}
        gradients = [next(rest) if used else None for used in self._has_gradient]
        return Gradients(values, gradients, next(rest))

    def _compile(self, minibatch: Minibatch) -> Program:
        refuse_hooks(self._objective.loss)
        keys, arguments = leaves_of(minibatch.data), [*self._columns, minibatch.rows]

        def gradients(_: Tracer, inputs: list[Tensor]) -> list[Tensor]:
            data = with_leaves(minibatch.data, dict(zip(keys, inputs[:-1], strict=True)))
            result = self._objective(Minibatch(data, inputs[-1]))
            self._value_keys = list(result.values)
            self._has_gradient = [gradient is not None for gradient in result.gradients]
            used = [gradient for gradient in result.gradients if gradient is not None]
            return [*result.values.values(), *used, result.finite]

        # The first call fills the loss's caches, so it is the second that must change nothing.
        self._compiler.trace(gradients, arguments)
        self._watched = self._watch()
        graph = self._compiler.trace(gradients, arguments)
        if self._watch() != self._watched:
            raise Untraceable("each call changes a Python value of the loss or a model")
        return self._compiler.build(graph, lambda program: self._try_out(program, minibatch))

    def _try_out(self, program: Program, minibatch: Minibatch) -> None:
        with torch.random.fork_rng(devices=[]):
            traced = self._run(program, minibatch.rows)
        with torch.random.fork_rng(devices=[]):
            plain = self._objective(minibatch)
        if traced is None:
            raise Untraceable(f"{program.failed_line} branches on a tensor's value")
        for ours, theirs in zip(traced.gradients, plain.gradients, strict=True):
            if ours is None or theirs is None or not plain.finite.all():
                continue
            if not (ours - theirs).norm() <= GRADIENT_TOLERANCE * theirs.norm() + 1e-6:
                raise Untraceable("the traced gradients disagree with the plain ones")
