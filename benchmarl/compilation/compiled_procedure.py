"""Compiling code that has no arguments and changes tensors in place, such as an optimizer's step.

The compiled form is a list of actions, so that it can run on its own or as a part of a routine.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.ir.graph import (
    Graph,
    GraphBreak,
    GuardFailure,
    Operation,
    PythonStateChange,
    SideEffect,
    Value,
)
from benchmarl.compilation.runtime.program import Backend, Program
from benchmarl.compilation.runtime.routine import Action, Copy, Routine, Run, StopUnless
from benchmarl.compilation.trace.fixed_point import add_source_line
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.compilation.trace.tracer import Tracer, trace
from benchmarl.compilation.trace_and_verify import eager_dry_run, trace_and_verify

# What a compiled call adds to a tensor may be off by this fraction, by a few of the tensor's last
# bits, and by an amount that is too small to matter.
TOLERANCE, ROUNDING, NEGLIGIBLE = 1e-2, 1e-6, 1e-8
# A procedure has no batch. No tensor divides into this many rows, so none is mistaken for one.
_NO_BATCH = 2**31 - 1

# A call that returns a true value needs the caller's attention, so it is never the compiled one.
Procedure = Callable[[], object]


class CompiledVariant(NamedTuple):
    """One compiled form of a procedure. It is valid while `guards` hold."""

    routine: Routine  # If it stops, it has changed nothing, and the eager code has to run.
    tensors: list[Tensor]  # All that it reads or writes.
    guards: Guards


class CompiledProcedure:
    """Holds the compiled variants of a procedure, each under a key of the caller's choice.

    Args:
        compiler: Keeps the decisions about this part of the run.
        cannot_fail: Whether the procedure is plain arithmetic on floats. Its results are then
            written straight over its inputs where the back end allows that, which saves a copy.
    """

    def __init__(self, compiler: Compiler, *, cannot_fail: bool = False):
        self.compiler, self._cannot_fail = compiler, cannot_fail
        self._variants: dict[Hashable, CompiledVariant] = {}

    def find(self, key: Hashable, roots: list[Any]) -> CompiledVariant | None:
        """Return the variant `key`, unless a Python value that it read from `roots` has changed."""
        variant = self._variants.get(key)
        if variant is not None and not self.compiler.guards_hold(variant.guards, roots):
            del self._variants[key]
        return self._variants.get(key) if self.compiler.active else None

    def run(
        self, key: Hashable, roots: list[Any], eager: Procedure, traced: Procedure | None = None
    ) -> bool:
        """Run the variant `key`, compiling it if need be. If this returns False, call `eager`.

        Args:
            key: Names the variant.
            roots: The objects from which the procedure reads Python values.
            eager: The procedure.
            traced: An equivalent of `eager` to trace in its place.
        """
        if self.find(key, roots) is None and self.compiler.active:
            try:
                with self.compiler.catch_graph_break():
                    self._variants[key] = self._compile(roots, eager, traced or eager)
            except GuardFailure:
                return False
        if self.compiler.active and self.compiler.is_recheck_due:
            try:
                self.compiler.record_recheck(_find_mismatch(self._variants[key], roots, eager))
            except GuardFailure:
                return False  # The recheck stays due, so the next call gets it.
        if not self.compiler.active or self._variants[key].routine.run(0, 1) is not None:
            return False
        self.record_calls(1)
        return True

    @property
    def is_recheck_due(self) -> bool:
        """Whether `run` has to be called before a variant is used in any other way."""
        return bool(self._variants) and self.compiler.is_recheck_due

    def record_calls(self, calls: int) -> None:
        """Count calls that succeeded. Failures are ordinary here, and cause no new trace."""
        if calls:
            self.compiler.record_calls(calls, "")

    def check_libraries(self) -> None:
        """Discard the compiled code if a library's function in it has been patched."""
        if not all(each.guards.libraries_are_unpatched() for each in self._variants.values()):
            self._variants.clear()

    def _compile(self, roots: list[Any], eager: Procedure, traced: Procedure) -> CompiledVariant:
        compiler, written = self.compiler, list[Tensor]()
        # A restored run has to follow the same branches as the graph that it had before.
        branches = dict(compiler.extra_state.get("branches", {}))

        def trace_once(observer: Observer) -> tuple[Graph, list[Tensor]]:
            graph, written[:], results = _trace(lambda: observer.run(traced), branches)
            return graph, results

        def build(graph: Graph, guards: Guards) -> CompiledVariant:
            compiler.mark_current(guards)
            routine = Routine([])
            if written or graph.guard_messages:
                backend = compiler.build_backend(graph, "a Python value that it reads")
                routine = self._bind(backend, written)
            variant = CompiledVariant(
                routine, [t.detach() for t in graph.captured.values()], guards
            )
            if graph.guard_messages:  # On a call that takes another branch, it cannot be verified.
                _run_and_undo(variant)
            return variant

        try:
            variant = trace_and_verify(
                compiler.part,
                get_scope=lambda: [roots],
                trace_once=trace_once,
                build=build,
                find_mismatch=lambda variant: _find_mismatch(variant, roots, eager),
                record=compiler,
            )
        except PythonStateChange as error:
            with eager_dry_run([roots]) as observer:
                line = observer.find_changing_line(_trace, eager, {})
            raise add_source_line(error, line) from None
        compiler.extra_state["branches"] = branches
        return variant

    def _bind(self, backend: Backend, written: list[Tensor]) -> Routine:
        graph, results, copies = backend.graph, [], list[Action]()
        if self._cannot_fail and graph.guard_messages:
            raise GraphBreak(graph.guard_messages[0])
        captured = enumerate(graph.captured.values(), start=len(graph.arguments))
        input_indices = {id(tensor): index for index, tensor in captured}
        for index, tensor in enumerate(written):
            if self._cannot_fail and backend.can_overwrite(input_indices[id(tensor)], index):
                results.append(tensor.detach())
            else:
                results.append(torch.empty_like(tensor))
                copies.append(Copy(tensor.detach(), results[-1]))
        program = Program(backend, results=results)
        return backend.make_routine([Run(program.kernel), StopUnless(program.guards), *copies])


def _trace(
    procedure: Procedure, branches: dict[str, Any]
) -> tuple[Graph, list[Tensor], list[Tensor]]:
    """Return the graph of one call, the tensors that the call writes, and their new values."""
    written: list[Tensor] = []
    results: list[Tensor] = []
    needs_attention = False

    def call(tracer: Tracer, _: list[Tensor]) -> list[Tensor]:
        nonlocal needs_attention
        needs_attention = bool(procedure())
        captured = [*tracer.recorder.captured.values()]
        changed = {_locate(each): each for each in captured if tracer.recorder.has_written(each)}
        written.extend(changed.values())
        results.extend(tensor.detach().clone() for tensor in written)
        return results

    graph = trace(call, [torch.zeros(())], branches, _NO_BATCH, may_write_outside=True)
    if graph.random_inputs:
        raise GraphBreak("it draws random numbers")
    for site, value in branches.items():
        if not isinstance(value, bool):
            raise GraphBreak(f"{site.rpartition('#')[0]} turns a tensor into a Python number")
    if needs_attention:
        raise GuardFailure("this call is not an ordinary one")
    return _work_on_copies(graph, written), written, results


def _locate(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...], torch.dtype]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _work_on_copies(graph: Graph, written: list[Tensor]) -> Graph:
    """Return a graph that mutates copies of the captured tensors `written`, and not themselves.

    Captured tensors that are the same memory, as a parameter and its `.data` are, share one copy.
    """
    storages = {tensor.untyped_storage().data_ptr() for tensor in written}
    captured, layouts, operations = dict(graph.captured), list(graph.layouts), []
    originals = {_locate(tensor): tensor for tensor in written}
    copies: dict[Hashable, Value] = {}
    for value, tensor in graph.captured.items():
        if not (tensor.numel() and tensor.untyped_storage().data_ptr() in storages):
            continue
        del captured[value]
        if (place := _locate(tensor)) in copies:
            operations.append(Operation(torch.ops.aten.alias.default, [copies[place]], {}, [value]))
            continue
        source, copies[place] = Value(len(layouts)), value
        layouts.append(layouts[value])
        captured[source] = originals[place]
        operations.append(Operation(torch.ops.aten.clone.default, [source], {}, [value]))
    spans = sorted((tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in written)
    overlap = any(end > start for (_, end), (start, _) in itertools.pairwise(spans))
    if overlap or not all(tensor.is_contiguous() for tensor in written):
        raise GraphBreak("it writes into a tensor that overlaps another, or is not contiguous")
    first = len(graph.arguments)  # A trace begins by copying each argument.
    operations = [*graph.operations[:first], *operations, *graph.operations[first:]]
    return dataclasses.replace(graph, operations=operations, layouts=layouts, captured=captured)


def _find_mismatch(variant: CompiledVariant, roots: list[Any], eager: Procedure) -> str | None:
    """Say how `variant` differs from eager execution, or raise `GuardFailure`."""
    compiled = _run_and_undo(variant)
    try:
        with (
            _restore_on_exit(variant.tensors),
            eager_dry_run([roots], is_known_pure=not variant.guards.saw_user_code) as observer,
        ):
            needs_attention = observer.run(eager)
            expected = [tensor.clone() for tensor in variant.tensors]
    except SideEffect as effect:
        return str(effect)
    agrees = not needs_attention and all(map(_are_close, variant.tensors, compiled, expected))
    return None if agrees else "its compiled results disagree with eager ones"


def _run_and_undo(variant: CompiledVariant) -> list[Tensor]:
    """Return the values that `variant` would leave in its tensors."""
    with _restore_on_exit(variant.tensors):
        if variant.routine.run(0, 1) is not None:
            raise GuardFailure("it takes another branch than the one that was traced")
        return [tensor.clone() for tensor in variant.tensors]


@contextlib.contextmanager
def _restore_on_exit(tensors: list[Tensor]) -> Iterator[None]:
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            if not torch.equal(tensor, values) and 0 not in tensor.stride():
                tensor.copy_(values)


def _are_close(before: Tensor, compiled: Tensor, eager: Tensor) -> bool:
    """Return whether both calls changed a tensor alike. One that is not finite is skipped."""
    if torch.equal(compiled, eager) or not eager.is_floating_point():
        return torch.equal(compiled, eager)
    allowed = TOLERANCE * (eager - before).norm() + ROUNDING * eager.norm() + NEGLIGIBLE
    return bool((compiled - eager).norm() <= allowed or not allowed.isfinite())
