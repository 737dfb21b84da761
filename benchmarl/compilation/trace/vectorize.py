"""Turning the graph of a call for one row into operations that make it for many rows at once.

`row_analysis` tells the call's per-call values from its shared ones. A per-call value gains a
leading dimension with one entry for each row, and a shared one is computed once. A write through
`tensor[index]` becomes a write into the rows of a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import (
    EagerDraw,
    Graph,
    Operation,
    Value,
    find_instances,
    replace_instances,
)
from benchmarl.compilation.trace.dispatch_recorder import DispatchRecorder
from benchmarl.compilation.trace.random_draws import repeat_draw
from benchmarl.compilation.trace.row_analysis import RowAnalysis
from benchmarl.compilation.trace.unobserved import unobserved
from benchmarl.torch_internals import disable_dispatch_modes, get_current_dispatch_mode

aten = torch.ops.aten


class RowFunction:
    """The traced call for one row. `RowAnalysis` describes the arguments and the errors."""

    def __init__(self, graph: Graph, row_views: set[Value]):
        self._graph, self._row_views = graph, row_views
        self._analysis = RowAnalysis(graph, row_views)
        self._per_call = self._analysis.per_call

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
        recorder.guards += zip(graph.guard_messages, guards, strict=False)
        if self._analysis.overwritten:
            # A call for no row does to the others what the next call would. The last has no next.
            copies = [tensor.clone() for tensor in results]
            later = self._evaluate(inputs, copies, torch.zeros_like(mask))
            numbers = torch.arange(len(mask), device=mask.device)
            is_last = numbers == (numbers * mask).amax()
            for i in self._analysis.overwritten:
                rows = is_last.view(-1, *[1] * (results[i].ndim - 1))
                results[i].copy_(torch.where(rows, results[i], later[graph.results[i]]))
        return results

    def _evaluate(
        self, inputs: dict[Value, Tensor], tensors: Sequence[Tensor], mask: Tensor
    ) -> dict[Value, Tensor]:
        """Return all values of the calls for `mask`, which may write into `tensors`."""
        values = inputs | dict(zip(self._analysis.arguments, tensors, strict=True))
        for operation in self._analysis.operations:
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
        if not self._analysis.writes_a_row(operation):
            return torch.vmap(call, dims)(*tensors)
        target = tensors[0]
        (written,) = torch.vmap(call, dims)(target.clone(), *tensors[1:])
        rows = mask.reshape(-1, *[1] * (target.ndim - 1))
        return [target.copy_(torch.where(rows, written, target))]
