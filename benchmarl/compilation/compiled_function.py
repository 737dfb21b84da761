"""Compiling a function of a minibatch, such as a loss with its gradients, into one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.ir.graph import Graph, GuardFailure, Layout, PythonStateChange
from benchmarl.compilation.runtime.program import Program
from benchmarl.compilation.trace.fixed_point import add_source_line
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.compilation.trace_and_verify import (
    compare_with_eager,
    eager_dry_run,
    trace_and_verify,
)
from benchmarl.tensordict_utils import (
    Column,
    Minibatch,
    flatten_tensors,
    move_rows,
    replace_tensors,
)
from benchmarl.torch_internals import copy_tensors, pytree

# The largest error of a compiled result, relative to its norm. Rounding alone gives about 1e-6, but
# far more if it moves a sample across PPO's clipping edge. A wrong graph gives more still.
TOLERANCE = 1e-2
# Autocast also rounds activations, which compiled code keeps in float32.
BFLOAT16_TOLERANCE = 0.3


class MinibatchFunction(Protocol):
    """What `CompiledFunction` can compile."""

    @property
    def is_mixed_precision(self) -> bool:
        """Whether the function uses bfloat16 autocast only to save time."""

    def __call__(self, sample: TensorDictBase) -> Any:
        """Return tensors and None, nested in tuples, lists and dicts."""

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        """Return the objects that a call reads, as the `roots` and `shallow` of a `Snapshot`."""

    def tensors_to_verify(self, result: Any) -> list[Tensor]:
        """Return the tensors of `result` in which compiled and eager calls have to agree."""


class Specialization(NamedTuple):
    """The function compiled for one minibatch size. It is valid while `guards` hold."""

    program: Program
    result: Any  # It holds the program's output tensors, which each call overwrites.
    guards: Guards

    def run(self, columns: list[Tensor], rows: Tensor) -> Any:
        """Return the result for these rows of the data, or None if a guard fails."""
        for index in self.program.reads:
            column, argument = columns[index], self.program.arguments[index]
            rows = move_rows(rows, column.device)
            torch.index_select(column, 0, rows, out=argument)
        return self.result if self.program.run() else None

    def run_on_all_rows(self, columns: list[Tensor]) -> Any:
        arguments, reads = self.program.arguments, self.program.reads
        copy_tensors([arguments[i] for i in reads], [columns[i] for i in reads])
        return self.result if self.program.run() else None


class CompiledFunction:
    """Calls a function of a minibatch compiled where that is possible, and eagerly otherwise.

    A column is one tensor of the minibatch's data, in the order of `flatten_tensors`.

    Attributes:
        checks_each_call: Whether to check the guards on Python values before every call, which
            takes about as long as a small update. The caller may clear this if it calls
            `check_guards` whenever the user's code has run.
    """

    def __init__(self, function: MinibatchFunction, compiler: Compiler):
        self._function, self._compiler = function, compiler
        # There is one for each minibatch size, because an epoch's last minibatch may be smaller.
        self._specializations: dict[int, Specialization] = {}
        self._unchecked: set[int] = set()  # The sizes for which `check_guards` is still due.
        self._data: TensorDictBase | None = None
        self._columns: list[Tensor] = []
        self._signature: list[tuple[NestedKey, torch.Size, torch.dtype]] = []
        # All specializations share the results that are alike, so that code which reads those, such
        # as a compiled optimizer step, stays valid.
        self._results: dict[tuple[int, Layout], Tensor] = {}
        self.checks_each_call = True
        # An eager call may take a branch that changes Python values.
        self._last_call_was_eager = False

    def __call__(self, minibatch: Minibatch) -> Any:
        """Return the function's result, which is valid only until the next call."""
        result = self.call_compiled(minibatch) if self._compiler.active else None
        return self._function(minibatch.gather()) if result is None else result

    def call_compiled(self, minibatch: Minibatch) -> Any:
        """Return the compiled result, compiling first if need be, or None if there is none."""
        if minibatch.data is not self._data:
            self._set_data(minibatch.data)
        size = len(minibatch.rows)
        if self.find(size) is None and self._compiler.active:
            try:
                with self._compiler.catch_graph_break():
                    self._specializations[size] = self._compile(minibatch)
            except GuardFailure as failure:
                self._record_calls(0, str(failure))
        if (compiled := self._specializations.get(size)) is None:
            return None
        if self._compiler.is_recheck_due:
            self._recheck(compiled, minibatch)
            if not self._compiler.active:
                return None
        result = compiled.run(self._columns, minibatch.rows)
        self._record_calls(result is not None, compiled.program.failure)
        return result

    def call_on_columns(self, columns: list[Tensor], as_minibatch: Callable[[], Minibatch]) -> Any:
        """Call the function on all rows of `columns`, without building a TensorDict if possible.

        The columns must have the keys, shapes and dtypes of the last call's. `as_minibatch` returns
        the same data for the slower path.
        """
        if not self._compiler.active or (compiled := self.find(len(columns[0]))) is None:
            return self(as_minibatch())
        if self._compiler.is_recheck_due:
            return self(as_minibatch())
        result = compiled.run_on_all_rows(columns)
        self._record_calls(result is not None, compiled.program.failure)
        return self._function(as_minibatch().gather()) if result is None else result

    def has_returned(self, result: Any) -> bool:
        """Return whether `result` comes from the compiled code, and not from an eager call."""
        return any(result is compiled.result for compiled in self._specializations.values())

    @property
    def draws_on_cpu(self) -> bool:
        """Whether any of the compiled code has random inputs that the CPU draws."""
        programs = (each.program for each in self._specializations.values())
        return any(noise.is_cpu for program in programs for noise in program.noise.tensors)

    def match(
        self, compiled: Specialization, columns: dict[NestedKey, Column]
    ) -> list[tuple[Tensor, Column]] | None:
        """Pair each argument that is read with its column, if the columns are like the traced."""
        program = compiled.program
        signature = {
            (key, torch.Size(), torch.int64) if source is None else _describe(key, source)
            for key, (source, _) in columns.items()
        }
        if signature != set(self._signature):
            return None
        return [(program.arguments[i], columns[self._signature[i][0]]) for i in program.reads]

    def record_repeats(self, calls: int) -> None:
        """Count the calls that a routine has made of what `find` returned."""
        if calls:
            self._record_calls(calls, "")

    def check_guards(self) -> None:
        """Discard the compiled code if a Python value or library function in it has changed.

        Each size is checked when it is next used, since an iteration may use only one of many.
        """
        self._unchecked = set(self._specializations)

    def release_inputs(self) -> None:
        """Drop the references to the last minibatch's data, so that its memory can be freed."""
        self._data, self._columns = None, []

    def _set_data(self, data: TensorDictBase) -> None:
        tensors = flatten_tensors(data)
        self._data, self._columns = data, [tensor.detach() for tensor in tensors.values()]
        signature = [_describe(key, tensor) for key, tensor in tensors.items()]
        if signature != self._signature:
            self._specializations, self._signature = {}, signature

    def _record_calls(self, calls: int, failure: str) -> None:
        self._last_call_was_eager = not calls
        if self._compiler.record_calls(calls, failure):
            self._specializations.clear()

    def _guards_hold(self, guards: Guards) -> bool:
        return self._compiler.guards_hold(guards, *self._function.guarded_objects())

    def find(self, size: int) -> Specialization | None:
        """Return the compiled code for `size`, unless a value that it depends on has changed."""
        compiled = self._specializations.get(size)
        if size in self._unchecked:
            self._unchecked.remove(size)
            if compiled is not None and not (
                self._guards_hold(compiled.guards) and compiled.guards.libraries_are_unpatched()
            ):
                self._specializations.clear()
                return None
        if compiled is None or not compiled.guards.saw_user_code:
            return compiled
        is_check_due = self.checks_each_call or self._last_call_was_eager
        if is_check_due and not self._guards_hold(compiled.guards):
            self._specializations.clear()
        return self._specializations.get(size)

    def _compile(self, minibatch: Minibatch) -> Specialization:
        """Trace, compile and verify the function for minibatches of this size."""
        function, compiler = self._function, self._compiler
        sample = minibatch.gather()
        tensors, traced_result = flatten_tensors(sample), None

        def trace_once(observer: Observer) -> tuple[Graph, list[Tensor]]:
            def call_on_tensors(_: Tracer, inputs: list[Tensor]) -> list[Tensor]:
                nonlocal traced_result
                traced_sample = replace_tensors(sample, dict(zip(tensors, inputs, strict=True)))
                traced_result = observer.run(function, traced_sample)
                return _list_tensors(traced_result)

            graph = compiler.trace(call_on_tensors, list(tensors.values()), sample.numel())
            graph.is_mixed_precision = function.is_mixed_precision
            return graph, _list_tensors(traced_result)

        def build(graph: Graph, guards: Guards) -> Specialization:
            compiler.mark_current(guards)
            changed_value = "a Python value of the loss, a model or the gradient clipping"
            backend = compiler.build_backend(graph, changed_value)
            places = [(i, graph.layouts[value]) for i, value in enumerate(graph.results[:-1])]
            self._results |= {each: each[1].zeros() for each in places if each not in self._results}
            program = Program(backend, results=[self._results[each] for each in places])
            outputs = iter(program.results)
            result = pytree.tree_map_only(Tensor, lambda _: next(outputs), traced_result)
            return Specialization(program, result, guards)

        try:
            return trace_and_verify(
                compiler.part,
                get_scope=function.guarded_objects,
                trace_once=trace_once,
                build=build,
                find_mismatch=lambda compiled: self._find_mismatch(compiled, minibatch),
                record=compiler,
            )
        except PythonStateChange as error:
            with eager_dry_run(function.guarded_objects()) as observer:
                line = observer.find_changing_line(function, sample)
            raise add_source_line(error, line) from None

    def _recheck(self, compiled: Specialization, minibatch: Minibatch) -> None:
        """Compare the next call with eager execution, and report the outcome to the compiler.

        Rounding can move one sample across a clipping edge. That sample is in only one half of the
        minibatch, so a mismatch counts only if each half shows it too.
        """
        rows = minibatch.rows
        halves = (half[torch.arange(len(rows)) % len(half)] for half in rows.chunk(2))
        try:
            for subset in (rows, *halves):
                mismatch = self._find_mismatch(compiled, Minibatch(minibatch.data, subset))
                if mismatch is None:
                    break
        except GuardFailure:
            return  # The recheck stays due, so the next call gets it.
        self._compiler.record_recheck(mismatch)

    def _find_mismatch(self, compiled: Specialization, minibatch: Minibatch) -> str | None:
        """Say how `compiled` differs from eager execution, or raise `GuardFailure`."""

        def run_compiled() -> Any:
            if (result := compiled.run(self._columns, minibatch.rows)) is None:
                raise GuardFailure(compiled.program.failure)
            return result

        return compare_with_eager(
            run_compiled,
            self._function,
            [minibatch.gather()],
            scope=self._function.guarded_objects(),
            are_close=self._are_close,
            is_known_pure=not compiled.guards.saw_user_code,
        )

    def _are_close(self, compiled: Any, eager: Any) -> bool:
        """Return whether each tensor is within tolerance. One that is not finite is skipped."""
        tolerance = BFLOAT16_TOLERANCE if self._function.is_mixed_precision else TOLERANCE
        pairs = zip(*map(self._function.tensors_to_verify, (compiled, eager)), strict=True)
        return all(
            (actual - expected).norm() <= tolerance * expected.norm() + 1e-6
            or not expected.isfinite().all()
            for actual, expected in pairs
        )


def _describe(key: NestedKey, column: Tensor) -> tuple[NestedKey, torch.Size, torch.dtype]:
    return key, column.shape[1:], column.dtype


def _list_tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
