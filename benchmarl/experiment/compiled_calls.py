"""A function of a minibatch, such as a loss with its gradients, as one compiled graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarl.compilation.blame import with_line
from benchmarl.compilation.compiler import Compiler
from benchmarl.compilation.graph import Changing, Graph, Missed, Untraceable
from benchmarl.compilation.program import Backend, Program
from benchmarl.compilation.tracing import Tracer, forked_streams
from benchmarl.compilation.watching import (
    fingerprint,
    generator_states,
    refuse_unfollowed,
    rewinder,
)
from benchmarl.experiment.gradients import Minibatch
from benchmarl.experiment.leaves import leaves_of, with_leaves

# Of a result's norm. Rounding gives 1e-6; a sample that it moves across PPO's clipping edge
# gives far more, and a wrong graph more still.
TOLERANCE = 1e-2
# Autocast also rounds activations, which compiled code keeps in float32.
BFLOAT16_TOLERANCE = 0.3


class Function(Protocol):
    @property
    def is_mixed(self) -> bool: ...

    def __call__(self, sample: TensorDictBase) -> Any:
        """Tensors and None, in tuples, lists and dicts."""

    def reads(self) -> tuple[list[Any], list[Any]]:
        """The Python objects that a call depends on, and those under them that it does not."""

    def checked(self, result: Any) -> list[Tensor]:
        """What a compiled call has to get right."""


class _Call(NamedTuple):
    program: Program
    result: Any  # Of the program's own tensors, which each call overwrites.

    def __call__(self, columns: list[Tensor], rows: Tensor) -> Any:
        for place in self.program.reads:
            column, argument = columns[place], self.program.arguments[place]
            torch.index_select(column, 0, rows.to(column.device), out=argument)
        return self.result if self.program.run() else None

    def on_all_rows(self, columns: list[Tensor]) -> Any:
        arguments, reads = self.program.arguments, self.program.reads
        torch._foreach_copy_([arguments[i] for i in reads], [columns[i] for i in reads])
        return self.result if self.program.run() else None


class CompiledCalls:
    def __init__(self, function: Function, compiler: Compiler):
        self._function, self._compiler = function, compiler
        self._watched: list = []
        self._calls: dict[int, _Call] = {}  # By the minibatch's size: the last may be short.
        self._data: TensorDictBase | None = None
        self._columns: list[Tensor] = []
        self._layout: list[Hashable] = []

    def look_for_changes(self) -> None:
        """Forget the traces if a callback has changed what they froze."""
        if self._calls and self._watch() != self._watched:
            self._calls.clear()

    def let_go(self) -> None:
        """Of the last minibatch's data, so that its memory is freed."""
        self._data, self._columns = None, []

    def __call__(self, minibatch: Minibatch) -> Any:
        """The function's result, which holds until the next call."""
        result = self.compiled(minibatch) if self._compiler.active else None
        return self._function(minibatch.gather()) if result is None else result

    def on_all_rows(self, columns: list[Tensor], as_minibatch: Callable[[], Minibatch]) -> Any:
        """The same for the leaves of data that is laid out like the last, with less Python."""
        if not self._compiler.active or (call := self._calls.get(len(columns[0]))) is None:
            return self(as_minibatch())
        result = call.on_all_rows(columns)
        self._count(result is not None, call.program.failure)
        return self._function(as_minibatch().gather()) if result is None else result

    def compiled(self, minibatch: Minibatch) -> Any:
        """None if the plain function has to run."""
        if minibatch.data is not self._data:
            leaves = leaves_of(minibatch.data)
            self._data, self._columns = minibatch.data, [t.detach() for t in leaves.values()]
            layout: list[Hashable] = [(key, t.shape[1:], t.dtype) for key, t in leaves.items()]
            if layout != self._layout:
                self._calls, self._layout = {}, layout
        size = len(minibatch.rows)
        if size not in self._calls:
            try:
                with self._compiler.attempt():
                    self._calls[size] = self._compile(minibatch)
            except Missed as miss:
                self._count(0, str(miss))
        if (call := self._calls.get(size)) is None:
            return None
        result = call(self._columns, minibatch.rows)
        self._count(result is not None, call.program.failure)
        return result

    def _count(self, calls: int, failure: str) -> None:
        if self._compiler.count(calls, failure):
            self._calls.clear()

    def _watch(self) -> list:
        return fingerprint(*self._function.reads())

    def _compile(self, minibatch: Minibatch) -> _Call:
        refuse_unfollowed(*self._function.reads())
        rewind = rewinder(*self._function.reads())
        try:
            graph, example = self._trace(minibatch.gather())
        except Untraceable as error:
            refusal = self._with_line(error, minibatch) if isinstance(error, Changing) else error
            rewind()  # A counter must not count the attempts.
            raise refusal from None

        def call(backend: Backend) -> _Call:
            program = Program(backend)
            results = iter(program.results)
            return _Call(program, pytree.tree_map_only(Tensor, lambda _: next(results), example))

        def check(backend: Backend) -> None:
            self._try_out(call(backend), minibatch)

        culprit = "a Python value of the loss, a model or the clipping"
        return call(self._compiler.build(graph, check, culprit))

    def _with_line(self, error: Changing, minibatch: Minibatch) -> Untraceable:
        sample = minibatch.gather()
        with forked_streams(self._columns):
            return with_line(error, lambda: self._function(sample), *self._function.reads())

    def _trace(self, sample: TensorDictBase) -> tuple[Graph, Any]:
        leaves, results = leaves_of(sample), []

        def flat(_: Tracer, inputs: list[Tensor]) -> list[Tensor]:
            results.append(
                self._function(with_leaves(sample, dict(zip(leaves, inputs, strict=True))))
            )
            return [leaf for leaf in pytree.tree_leaves(results[-1]) if leaf is not None]

        # The first call may fill caches, so it is the second that must change nothing.
        for _ in range(2):
            self._watched, generators = self._watch(), generator_states(*self._function.reads())
            graph = self._compiler.trace(flat, list(leaves.values()), sample.numel())
            if generator_states(*self._function.reads()) != generators:
                raise Changing("it draws from a generator of Python's or NumPy's")
            if self._watch() == self._watched:
                graph.is_mixed = self._function.is_mixed
                return graph, results[-1]
        raise Changing("each call changes a Python value of the loss or a model")

    def _try_out(self, call: _Call, minibatch: Minibatch) -> None:
        with forked_streams(self._columns):
            traced = call(self._columns, minibatch.rows)
        with forked_streams(self._columns):
            plain = self._function(minibatch.gather())
        if traced is None:
            raise Untraceable(call.program.failure)
        tolerance = BFLOAT16_TOLERANCE if self._function.is_mixed else TOLERANCE
        for ours, theirs in zip(*map(self._function.checked, (traced, plain)), strict=True):
            is_close = (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6
            if not is_close and theirs.isfinite().all():
                raise Untraceable("its traced results disagree with the plain ones")
