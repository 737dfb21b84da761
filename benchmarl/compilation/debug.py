"""Printing what was compiled, as the environment variable `BENCHMARL_DEBUG` asks.

The variable holds words separated by commas. `graph` prints the traced operations and guards, and
`plan` prints what the back end made of them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from benchmarl.compilation.ir.graph import Graph, Value
from benchmarl.compilation.runtime.program import Backend
from benchmarl.compilation.runtime.scan_op import ScanOp
from benchmarl.errors import ConfigError

TOPICS = ("graph", "plan")


def read_debug_topics() -> set[str]:
    """Return the words in `BENCHMARL_DEBUG`.

    Raises:
        ConfigError: If one of them is not in `TOPICS`.
    """
    words = {word.strip() for word in os.environ.get("BENCHMARL_DEBUG", "").split(",")} - {""}
    if unknown := sorted(words.difference(TOPICS)):
        raise ConfigError(
            f"BENCHMARL_DEBUG contains the unknown word {unknown[0]!r}. "
            "Set it to graph, plan or graph,plan, or unset it."
        )
    return words


def print_graph(part: str, graph: Graph) -> None:
    """Print the graph of `part` and the bodies of its scans to stderr, if that is asked for."""
    if "graph" in read_debug_topics():
        _print_section(f"{part}: graph {graph.digest[:8]}", format_graph(graph))
        for name, body in _find_scan_bodies(part, graph):
            print_graph(name, body.graph)


def print_plan(part: str, backend: Backend) -> None:
    """Print how `backend` runs its graph to stderr, if that is asked for."""
    if "plan" in read_debug_topics():
        _print_section(f"{part}: plan of graph {backend.graph.digest[:8]}", backend.describe())
        for name, body in _find_scan_bodies(part, backend.graph):
            print_plan(name, body)


def format_graph(graph: Graph) -> str:
    """List a graph's inputs, operations and guards, with the dtype and shape of each value."""

    def declare(value: Value) -> str:
        layout = graph.layouts[value]
        return f"{value!r}: {str(layout.dtype).removeprefix('torch.')}{list(layout.shape)}"

    lines = [
        f"operations: {len(graph.operations)}, guards: {len(graph.guard_messages)}, "
        f"batch size: {graph.batch_size}"
    ]
    sources: dict[str, Any] = {
        "argument": graph.arguments,
        "captured tensor": graph.captured,
        "random input": graph.random_inputs,
        "constant": graph.constants,
    }
    lines += [f"  {declare(v)} = {source}" for source, values in sources.items() for v in values]
    for function, args, kwargs, results in graph.operations:
        arguments = [*map(repr, args), *(f"{name}={item!r}" for name, item in kwargs.items())]
        targets = ", ".join(map(declare, results)) or "_"
        lines.append(f"  {targets} = {function}({', '.join(arguments)})")
    *outputs, guards = graph.results
    lines.append(f"  return {', '.join(map(repr, outputs))}")
    lines += [f"guard {guards!r}[{i}]: {line}" for i, line in enumerate(graph.guard_messages)]
    return "\n".join(lines)


def _find_scan_bodies(part: str, graph: Graph) -> Iterator[tuple[str, Backend]]:
    scans = (op.function for op in graph.operations if isinstance(op.function, ScanOp))
    for number, scan in enumerate(scans):
        yield f"{part}, body of scan {number}", scan.bodies[0]


def _print_section(title: str, text: str) -> None:
    print(f"==== {title} ====\n{text}\n", file=sys.stderr, flush=True)
