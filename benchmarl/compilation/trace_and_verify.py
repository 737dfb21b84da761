"""The one path from Python code to a compiled graph that has been checked against that code.

Updates, simulator steps and loaded policies all take it. They differ only in how one call is
traced, in what is built from the graph, and in the tolerances of the comparison.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from benchmarl.compilation.debug import print_graph
from benchmarl.compilation.ir.graph import Graph, GraphBreak, GuardFailure, SideEffect, TraceAgain
from benchmarl.compilation.trace.fixed_point import TraceOnce, trace_to_fixed_point
from benchmarl.compilation.trace.observer import Observer, dry_run
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.gpu_memory import note_phase
from benchmarl.rng import local_seed

Compiled = TypeVar("Compiled")
Result = TypeVar("Result")
# The arguments of a `Snapshot`, which say where the Python values that code reads are found.
Scope = Sequence[list[Any]]


class VerifiedGraphs(Protocol):
    """A record of the graphs that have passed verification, which spares repeating it."""

    def is_verified(self, graph: Graph) -> bool: ...

    def mark_verified(self, graph: Graph) -> None: ...


@note_phase("compiling")
def trace_and_verify(
    part: str,
    *,
    get_scope: Callable[[], Scope],
    trace_once: TraceOnce,
    build: Callable[[Graph, Guards], Compiled],
    find_mismatch: Callable[[Compiled], str | None],
    record: VerifiedGraphs | None = None,
) -> Compiled:
    """Trace code, compile the graph, and verify the result against eager execution.

    Args:
        part: The name under which `BENCHMARL_DEBUG` prints the graph.
        get_scope: Returns the objects from which the code reads Python values.
        trace_once: Traces one call under the given observer.
        build: Compiles the graph, which is valid while the given guards hold.
        find_mismatch: Says how the compiled code differs from the eager code, or returns None.
            It must leave no trace, for which see `compare_with_eager` and `eager_dry_run`.
        record: Graphs that it holds are not verified again.

    Raises:
        GraphBreak: If the code cannot be traced, or the compiled code gives other results.
        GuardFailure: If only this call has to run eagerly, and a later one may be traced.
    """
    graph, guards = trace_to_fixed_point(lambda: Observer(*get_scope()), trace_once)
    print_graph(part, graph)
    compiled = build(graph, guards)
    if record is not None and record.is_verified(graph):
        return compiled
    try:
        mismatch = find_mismatch(compiled)
    except TraceAgain:
        raise
    except GuardFailure as failure:  # A graph must at least fit the data that it was traced on.
        mismatch = str(failure)
    if mismatch is not None:
        raise GraphBreak(mismatch)
    if record is not None:
        record.mark_verified(graph)
    return compiled


def compare_with_eager(
    run_compiled: Callable[[], Result],
    function: Callable[..., Result],
    arguments: Sequence[Any],
    *,
    scope: Scope,
    are_close: Callable[[Result, Result], bool],
    is_known_pure: bool = False,
) -> str | None:
    """Run one call both ways on the same random numbers, and say how they differ, if they do.

    Args:
        run_compiled: Returns the compiled result, or raises `GuardFailure`.
        function: The eager code, which is called with `arguments` in a dry run.
        arguments: The arguments of `function`.
        scope: The objects whose Python values are rolled back.
        are_close: Applies the caller's tolerances to the compiled and the eager result.
        is_known_pure: Whether the eager code can safely run without being observed.
    """
    with local_seed():
        compiled = run_compiled()
    with eager_dry_run(scope, is_known_pure=is_known_pure) as observer:
        try:
            eager = observer.run(function, *arguments)
        except SideEffect as effect:
            return str(effect)
    return None if are_close(compiled, eager) else "its compiled results disagree with eager ones"


@contextlib.contextmanager
def eager_dry_run(scope: Scope, *, is_known_pure: bool = False) -> Iterator[Observer]:
    """Yield an observer whose calls are rolled back on exit, with the global random state."""
    with local_seed(), dry_run(*scope, is_known_pure=is_known_pure) as observer:
        yield observer
