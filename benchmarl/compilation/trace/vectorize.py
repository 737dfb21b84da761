"""Turning the graph of a call for one row into operations that make it for many rows at once.

The traced call is a function of an index, such as VMAS's `reset_at(index)`. Its values are of two
kinds. A *per-call* value would differ from call to call, like a random draw or `tensor[index]`, and
gains a leading dimension with one entry for each row. Any other value is *shared*, and is computed
once. A write through `tensor[index]` becomes a write into the rows of a mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import (
    EagerDraw,
    Graph,
    GraphBreak,
    Operation,
    Value,
    find_instances,
    replace_instances,
)
from benchmarl.compilation.trace.dispatch_recorder import DispatchRecorder
from benchmarl.compilation.trace.random_draws import repeat_draw
from benchmarl.compilation.trace.unobserved import unobserved
from benchmarl.torch_internals import disable_dispatch_modes, get_current_dispatch_mode, get_schema

aten = torch.ops.aten

# A per-call value that itself has an entry for each row grows with the square of the batch.
MAX_PER_CALL_SIZE = 2**22
# These operators read only the shape of their first argument.
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_}
_LIKES = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
_LIKES |= {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty}
# The source of shared values that depend on which rows are called. Other sources are arguments.
_CALLS = -1


class RowFunction:
    """The traced call for one row.

    Args:
        graph: Takes tensors, and returns what the call has left in the place of each.
        row_views: The values that are `tensor[index]`.

    Raises:
        GraphBreak: If making the calls at once might differ from making them one after another.
    """

    def __init__(self, graph: Graph, row_views: set[Value]):
        self._graph, self._row_views = graph, row_views
        # A trace begins by copying each argument, and the call works on these copies.
        n_arguments = len(graph.arguments)
        self._arguments = [copy.results[0] for copy in graph.operations[:n_arguments]]
        self._operations = graph.operations[n_arguments:]
        # Each value's base is the first value that had its memory.
        self._base = list(map(Value, range(len(graph.layouts))))
        for operation in filter(_returns_its_argument, self._operations):
            for result in operation.results:
                self._base[result] = self._base[operation.args[0]]
        # A call may draw for all rows and use only its own. One such draw then serves all calls.
        shapes = {value: graph.layouts[value].shape for value in graph.random_inputs}
        try:
            self._classify({v for v, shape in shapes.items() if shape[:1] != (graph.batch_size,)})
        except GraphBreak:
            self._classify(set(shapes))

    @unobserved
    def apply(self, tensors: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        """Make the call for each row in `mask`, as a part of the trace that is being recorded."""
        graph, recorder = self._graph, get_current_dispatch_mode()
        assert isinstance(recorder, DispatchRecorder)
        inputs = graph.captured | {graph.arguments[0]: tensors[0]}  # The guards go on its device.
        inputs |= {value: aten.lift_fresh.default(each) for value, each in graph.constants.items()}
        outer_stream = recorder.stream
        with disable_dispatch_modes():
            for value, (draw, stream) in graph.random_inputs.items():
                recorder.stream = stream
                for_all = repeat_draw(draw, len(mask)) if value in self._per_call else draw
                inputs[value] = recorder.add_random_input(for_all)
        recorder.stream = outer_stream
        values = self._evaluate(inputs, tensors, mask)
        recorder.eager_draws += [
            self._translate_draw(draw, lambda value: recorder.value_of(values[value]))
            for draw in graph.eager_draws
        ]
        *results, guards = (values[value] for value in graph.results)
        if graph.results[-1] in self._per_call:
            guards = (guards | ~mask.unsqueeze(1)).all(0)
        recorder.guards += zip(graph.guard_lines, guards, strict=False)
        if self._overwritten:
            # A call for no row does to the others what the next call would. The last has no next.
            copies = [tensor.clone() for tensor in results]
            later = self._evaluate(inputs, copies, torch.zeros_like(mask))
            numbers = torch.arange(len(mask), device=mask.device)
            is_last = numbers == (numbers * mask).amax()
            for i in self._overwritten:
                rows = is_last.view(-1, *[1] * (results[i].ndim - 1))
                results[i].copy_(torch.where(rows, results[i], later[graph.results[i]]))
        return results

    def _evaluate(
        self, inputs: dict[Value, Tensor], tensors: Sequence[Tensor], mask: Tensor
    ) -> dict[Value, Tensor]:
        """Return all values of the calls for `mask`, which may write into `tensors`."""
        values = inputs | dict(zip(self._arguments, tensors, strict=True))
        for operation in self._operations:
            results = self._apply_operation(operation, values, mask)
            values.update(zip(operation.results, results, strict=True))
        return values

    def _translate_draw(self, draw: EagerDraw, translate: Callable[[Value], Value]) -> EagerDraw:
        """Return a draw of the call for one row, in terms of the values of the calls for all."""
        named = [draw.noise, draw.guards, draw.conditions, draw.rows]
        per_call = frozenset(map(translate, self._per_call & {*find_instances(Value, named)}))
        translated = replace_instances(Value, named, translate)
        return EagerDraw._make([draw.distribution, *translated, draw.axis, per_call])

    def _apply_operation(
        self, operation: Operation, values: dict[Value, Tensor], mask: Tensor
    ) -> list[Tensor]:
        operands = list(dict.fromkeys(operation.operands))
        dims = tuple(0 if value in self._per_call else None for value in operands)
        tensors = [values[value] for value in operands]

        def call(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = operation.substitute(dict(zip(operands, tensors, strict=True)).get)
            return find_instances(Tensor, operation.function(*args, **kwargs))

        if operation.results[0] in self._row_views:
            rows = tensors[0]
            return [aten.alias(rows) if dims[0] is None else rows.diagonal().movedim(-1, 0)]
        if 0 not in dims:
            results = zip(operation.results, call(*tensors), strict=True)
            return [
                each.expand(len(mask), *each.shape).clone() if value in self._per_call else each
                for value, each in results
            ]
        if not self._writes_a_row(operation):
            return torch.vmap(call, dims)(*tensors)
        target = tensors[0]
        (written,) = torch.vmap(call, dims)(target.clone(), *tensors[1:])
        rows = mask.reshape(-1, *[1] * (target.ndim - 1))
        return [target.copy_(torch.where(rows, written, target))]

    def _writes_a_row(self, operation: Operation) -> bool:
        """Return whether the operation writes into `tensor[index]` of a shared tensor."""
        if not _is_write(operation):
            return False
        target = operation.args[0]
        return target in self._per_call and self._base[target] not in self._per_call

    def _classify(self, draws: set[Value]) -> None:
        """Find the per-call values, given the draws that are, and check the result."""
        graph, n_found = self._graph, 0
        self._per_call = per_call = self._row_views | draws
        # Memory into which a per-call value is written is per-call from its beginning.
        while n_found < (n_found := len(per_call)):
            for operation in self._operations:
                if per_call.isdisjoint(operation.operands + operation.results):
                    continue
                per_call.update(operation.results)
                if _is_write(operation) and operation.args[0] not in per_call:
                    per_call.add(self._base[operation.args[0]])
        if not per_call.isdisjoint([*self._arguments, *graph.captured, *graph.results[:-1]]):
            raise GraphBreak("one environment's reset sets a tensor that all environments share")
        self._check_sizes()
        self._check_order_is_irrelevant()

    def _check_sizes(self) -> None:
        layouts, n_rows = self._graph.layouts, self._graph.batch_size
        for operation in self._operations:
            is_row_view = operation.results[0] in self._row_views
            if is_row_view and layouts[operation.args[0]].shape[0] != n_rows:
                raise GraphBreak("a reset indexes a tensor that has no row for each environment")
        for value in self._per_call:
            is_own = self._base[value] == value
            if is_own and n_rows * math.prod(layouts[value].shape) > MAX_PER_CALL_SIZE:
                raise GraphBreak("a reset's tensors are too large to make for all environments")

    def _check_order_is_irrelevant(self) -> None:
        """Raise `GraphBreak` if one call might see what the call for another row does.

        A call may do more than write its own row: VMAS's scenarios often compute a tensor anew for
        all rows. That is harmless if no call reads the old tensor.
        """
        base, per_call, graph = self._base, self._per_call, self._graph
        # These three are keyed by a value's base.
        sources: dict[Value, set[int]] = {value: {i} for i, value in enumerate(self._arguments)}
        kept = {value: i for i, value in enumerate(self._arguments)}  # Other rows are argument i's.
        row_written: set[Value] = set()
        sources |= {value: {_CALLS} for value in graph.random_inputs if value not in per_call}
        read_whole: set[int] = set()  # Per-call values depend on these sources in other rows.

        def keep_rows(copy: Value, old: Value) -> None:
            if base[old] in kept and graph.layouts[old] == graph.layouts[base[old]]:
                kept[copy] = kept[base[old]]

        for operation in self._operations:
            if _returns_its_argument(operation) and not _is_write(operation):
                continue
            packet, result = operation.function.overloadpacket, base[operation.results[0]]
            read = operation.operands[packet in _LIKES | _OVERWRITES :]
            found = set[int]().union(*(sources.get(base[value], ()) for value in read))
            if operation.results[0] in per_call:
                shared = (base[value] for value in read if value not in per_call)
                read_whole.update(*(sources.get(value, ()) for value in shared))
                if self._writes_a_row(operation):
                    row_written.add(result)
                    found.add(_CALLS)
            elif _is_write(operation):
                kept.pop(result, None)
                shapes = (graph.layouts[value].shape for value in (operation.args[0], result))
                if packet in _OVERWRITES and len(set(map(math.prod, shapes))) == 1:
                    sources[result] = set()
            elif operation.function is aten.clone.default:
                keep_rows(result, operation.args[0])
            elif operation.function is aten.where.self:
                # `where(is_own_row, new, old)` is another way to write a row.
                condition = base[operation.args[0]]
                if condition in row_written and sources[condition] == {_CALLS}:
                    keep_rows(result, operation.args[2])
            for each in operation.results:
                sources[base[each]] = sources.get(base[each], set()) | found

        results = [base[value] for value in graph.results]
        recomputed = {i for i, value in enumerate(results[:-1]) if kept.get(value) != i}
        changed = {i for i, value in enumerate(results[:-1]) if sources.get(value) != {i}}
        read_whole |= set() if graph.results[-1] in per_call else sources.get(results[-1], set())
        if read_whole & {_CALLS, *changed, *recomputed}:
            raise GraphBreak("one environment's reset reads what the resets of others change")
        if any(recomputed & sources.get(value, set()) for value in results):
            raise GraphBreak("one environment's reset changes the other environments")
        # In these, each call overwrites the row that the call before it has written.
        self._overwritten = [i for i in sorted(recomputed) if results[i] in row_written]


def _is_write(operation: Operation) -> bool:
    function: Any = operation.function
    return get_schema(function).is_mutable and torch.Tag.inplace_view not in function.tags


def _returns_its_argument(operation: Operation) -> bool:
    """Return whether the operation's results share the memory of its first argument."""
    function: Any = operation.function
    if "out" in operation.kwargs or not operation.results:
        raise GraphBreak(f"a reset calls {function} in a way that cannot be vectorized")
    is_view = function.is_view or function is aten._unsafe_view.default
    return is_view or get_schema(function).is_mutable
