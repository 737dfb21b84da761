"""A graph as one Python function. It needs no compiler, and saves all but torch's own calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from benchmarl.compilation.graph import Graph, Operation, Value, found


def straight(graph: Graph) -> Callable[..., Sequence[Tensor] | None]:
    """From the graph's arguments to its results, or to None if a guard fails. No gradients."""
    *results, held = graph.results
    known: dict[Value, Any] = {v: tensor.detach() for v, tensor in graph.captured.items()}
    known |= graph.constants
    names: dict[str, Any] = {}

    def text(item: Any) -> str:
        if isinstance(item, Value):
            return repr(item)
        if found(Value, item):
            return f"[{', '.join(map(text, item))}]"
        names[name := f"given{len(names)}"] = item
        return name

    lines = [f"{value!r} = {text(draw)}()" for value, draw in graph.draws.items()]
    for operation in _needed(graph, graph.results if graph.guard_lines else results):
        function = operation.function
        # A view of a weight follows the weight, so it is made once.
        if function.is_view and known.keys() >= {*operation.operands}:
            args, keywords = operation.given(known.__getitem__)
            known |= zip(operation.results, found(Tensor, function(*args, **keywords)), strict=True)
            continue
        arguments = [*map(text, operation.args)]
        arguments += [f"{name}={text(item)}" for name, item in operation.kwargs.items()]
        returns = function._schema.returns
        is_one = len(returns) == 1 and str(returns[0].type) == "Tensor"
        target = repr(operation.results[0] if is_one else operation.results or "_").strip("'")
        lines.append(f"{target} = {text(function._op)}({', '.join(arguments)})")
    lines.append(f"return {results!r}" + f" if {held!r}.all() else None" * bool(graph.guard_lines))
    names |= {repr(value): tensor for value, tensor in known.items()}
    exec("\n    ".join([f"def run({', '.join(map(repr, graph.arguments))}):", *lines]), names)
    return names["run"]


def _needed(graph: Graph, results: list[Value]) -> list[Operation]:
    """Those that make `results`, or write into memory that is read later."""
    memory: dict[Value, Value] = {}
    for operation in graph.operations:
        if operation.function.is_view or operation.function._schema.is_mutable:
            source = operation.kwargs.get("out", operation.operands[0])
            memory |= dict.fromkeys(operation.results, memory.get(source, source))
    live, needed = {*results, *(memory.get(value, value) for value in results)}, []
    for operation in reversed(graph.operations):
        touched = {*operation.operands, *(memory.get(v, v) for v in operation.operands)}
        if live & {*operation.results} or (
            operation.function._schema.is_mutable and live & touched
        ):
            live |= touched
            needed.append(operation)
    return needed[::-1]
