"""Deciding whether a call that was traced for one row can be made for many rows at once.

The traced call is a function of an index, such as VMAS's `reset_at(index)`. Its values are of two
kinds. A *per-call* value would differ from call to call, like a random draw or `tensor[index]`. Any
other value is *shared*. The order of the calls is irrelevant if whatever they change is used only
*row-wise*, so that each row of a result depends on no other row.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from benchmarl.compilation.ir.graph import Graph, GraphBreak, Operation, Value
from benchmarl.compilation.trace.dispatch_recorder import mutates_values
from benchmarl.compilation.trace.row_axes import RowAxes
from benchmarl.torch_internals import get_schema

aten = torch.ops.aten

# A per-call value that itself has an entry for each row grows with the square of the batch.
MAX_PER_CALL_SIZE = 2**22

_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros}
# These operators read only the shape of their first argument.
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_}
_LIKES = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
_LIKES |= {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty}

# A source is an argument's position, or this, which stands for the choice of rows and their noise.
_CALLS = -1
# The other rows of a tensor hold either an argument's values, or this.
_ZERO = -1


class _Sources(NamedTuple):
    """What a tensor's values were computed from."""

    all: frozenset[int] = frozenset()
    mixed: frozenset[int] = frozenset()  # Those that were not used row-wise.
    early: frozenset[int] = frozenset()  # Those that were not read from the call's final state.

    @classmethod
    def of(cls, source: int) -> _Sources:
        return cls(all=frozenset({source}), early=frozenset({source}))

    def join(self, other: _Sources, *, is_row_wise: bool, is_final: bool = False) -> _Sources:
        mixed = other.mixed if is_row_wise else other.all
        early = frozenset() if is_final else other.early
        return _Sources(self.all | other.all, self.mixed | mixed, self.early | early)


class RowAnalysis:
    """Sorts the values of the call for one row into per-call and shared ones.

    Args:
        graph: Takes tensors, and returns what the call has left in the place of each.
        row_views: The values that are `tensor[index]`.

    Attributes:
        arguments: The copies of the graph's arguments, with which a trace begins.
        operations: The operations that follow those copies.
        per_call: The per-call values.
        overwritten: The positions of the results that each call computes anew for all rows, and in
            which it thereby changes the row of the call before it.

    Raises:
        GraphBreak: If making the calls at once might differ from making them one after another.
    """

    def __init__(self, graph: Graph, row_views: set[Value]):
        self._graph, self._row_views = graph, row_views
        n_arguments = len(graph.arguments)
        self.arguments = [copy.results[0] for copy in graph.operations[:n_arguments]]
        self.operations = graph.operations[n_arguments:]
        # Each value's base is the first value that had its memory.
        self._base = list(map(Value, range(len(graph.layouts))))
        for operation in filter(_returns_its_argument, self.operations):
            for result in operation.results:
                self._base[result] = self._base[operation.args[0]]
        self._axes = RowAxes(graph, self._base, [*self.arguments, *graph.inputs], row_views)
        self._own_rows = self._find_own_rows()
        try:
            self._analyze(set(graph.random_inputs) - self._find_draws_for_all_rows())
        except GraphBreak:
            self._analyze(set(graph.random_inputs))

    def writes_a_row(self, operation: Operation) -> bool:
        """Return whether the operation writes into `tensor[index]` of a shared tensor."""
        if not mutates_values(operation.function):
            return False
        target = operation.args[0]
        return target in self.per_call and self._base[target] not in self.per_call

    def _find_own_rows(self) -> set[Value]:
        """Return the values that are views of just the call's own row of their base."""
        own_rows = set()
        for operation in filter(_returns_its_argument, self.operations):
            parent = operation.args[0]
            if operation.results[0] in self._row_views:
                if self._graph.layouts[parent].shape[0] != self._graph.batch_size:
                    raise GraphBreak(
                        "a reset indexes a tensor that has no row for each environment"
                    )
                if self._axes.get_axis(parent) == 0:
                    own_rows.update(operation.results)
            if parent in own_rows:
                own_rows.update(operation.results)
        return own_rows

    def _find_draws_for_all_rows(self) -> set[Value]:
        """Return the draws that have an independent row for each call, so that one serves all."""
        draws: dict[Value, Any] = self._graph.random_inputs
        return {
            value
            for value, (draw, _) in draws.items()
            if self._axes.get_axis(value) == 0 and draw.func.overloadpacket is not aten.randperm
        }

    def _analyze(self, per_call_draws: set[Value]) -> None:
        self.per_call = self._find_per_call(per_call_draws)
        graph = self._graph
        if not self.per_call.isdisjoint([*self.arguments, *graph.captured, *graph.results[:-1]]):
            raise GraphBreak("one environment's reset sets a tensor that all environments share")
        for value in self.per_call:
            size = graph.batch_size * math.prod(graph.layouts[value].shape)
            if self._base[value] == value and size > MAX_PER_CALL_SIZE:
                raise GraphBreak("a reset's tensors are too large to make for all environments")
        self.overwritten = self._check_order_is_irrelevant()

    def _find_per_call(self, draws: set[Value]) -> set[Value]:
        per_call, n_found = self._row_views | draws, 0
        # Memory into which a per-call value is written is per-call from its beginning.
        while n_found < len(per_call):
            n_found = len(per_call)
            for operation in self.operations:
                if per_call.isdisjoint(operation.operands + operation.results):
                    continue
                per_call.update(operation.results)
                if mutates_values(operation.function) and operation.args[0] not in per_call:
                    per_call.add(self._base[operation.args[0]])
        return per_call

    def _check_order_is_irrelevant(self) -> list[int]:
        """Return `overwritten`, or raise `GraphBreak` if a call might see what another one does.

        A call may do more than write its own row: VMAS's scenarios often compute a tensor anew for
        all rows. That is harmless if no call reads the old tensor.
        """
        results = self._graph.results[:-1]  # The last one has the guards.
        others = self._find_other_rows()
        kept = {i: x for i, x in enumerate(results) if self._get_other_rows(others, x) == i}
        recomputed = {*range(len(results))} - kept.keys()
        sources = self._find_sources(kept.values())
        found = [sources[self._base[value]] for value in self._graph.results]
        if any(recomputed & each.all for each in found):
            raise GraphBreak("one environment's reset changes the other environments")
        changed = {_CALLS, *(i for i in kept if found[i].all != {i})}
        overwritten = [i for i in sorted(recomputed) if changed & found[i].early]
        has_rows = all(self._axes.get_axis(results[i]) == 0 for i in overwritten)
        if not has_rows or any(changed & each.mixed for each in found):
            raise GraphBreak("one environment's reset reads what the resets of others change")
        return overwritten

    def _find_sources(self, final_state: Iterable[Value]) -> dict[Value, _Sources]:
        """Return the sources of each base, at the end of the call."""
        base, shared_draws = self._base, self._graph.random_inputs.keys() - self.per_call
        sources: dict[Value, _Sources] = collections.defaultdict(_Sources)
        sources |= {value: _Sources.of(i) for i, value in enumerate(self.arguments)}
        sources |= dict.fromkeys(shared_draws, _Sources.of(_CALLS))
        final_bases = {base[value] for value in final_state}
        writes = (each for each in self.operations if mutates_values(each.function))
        writes_left = collections.Counter(base[each.args[0]] for each in writes)
        for operation in self.operations:
            is_write = mutates_values(operation.function)
            if _returns_its_argument(operation) and not is_write:
                continue
            packet, target = operation.function.overloadpacket, operation.results[0]
            found = _Sources()
            for value in operation.operands[packet in _LIKES | _OVERWRITES :]:
                found = found.join(
                    sources[base[value]],
                    is_row_wise=self._is_row_wise(operation, value),
                    is_final=base[value] in final_bases and not writes_left[base[value]],
                )
            if self.writes_a_row(operation):
                found = found.join(_Sources.of(_CALLS), is_row_wise=target in self._own_rows)
            elif packet in _OVERWRITES and target not in self.per_call and self._is_whole(target):
                sources.pop(base[target], None)
            writes_left[base[target]] -= is_write
            for result in operation.results:
                sources[base[result]] = sources[base[result]].join(found, is_row_wise=True)
        return sources

    def _find_other_rows(self) -> dict[Value, int]:
        """Return for each base what the rows of the other calls hold, if that is known."""
        others = {value: i for i, value in enumerate(self.arguments)}
        for operation in self.operations:
            function, result = operation.function, operation.results[0]
            held = None
            if result in self.per_call:
                continue
            if mutates_values(function):
                others.pop(self._base[result], None)
            elif function.overloadpacket in _ZEROS:
                held = _ZERO
            elif function is aten.clone.default:
                held = self._get_other_rows(others, operation.args[0])
            elif function is aten.where.self:
                # `where(is_own_row, new, old)` is another way to write a row.
                condition, _, old = operation.args
                if others.get(self._base[condition]) == _ZERO:
                    held = self._get_other_rows(others, old)
            if held is not None:
                others[result] = held
        return others

    def _get_other_rows(self, others: dict[Value, int], value: Value) -> int | None:
        layouts, base = self._graph.layouts, self._base[value]
        return others.get(base) if layouts[value] == layouts[base] else None

    def _is_whole(self, view: Value) -> bool:
        shapes = (self._graph.layouts[value].shape for value in (view, self._base[view]))
        return len(set(map(math.prod, shapes))) == 1

    def _is_row_wise(self, operation: Operation, operand: Value) -> bool:
        """Return whether each row of the results depends only on that row of the operand."""
        if operation.results[0] in self.per_call:
            return operand in self._own_rows or self._base[operand] in self.per_call
        return self._axes.is_row_wise(operation, operand)


def _returns_its_argument(operation: Operation) -> bool:
    """Return whether the operation's results share the memory of its first argument."""
    function: Any = operation.function
    if "out" in operation.kwargs or not operation.results:
        raise GraphBreak(f"a reset calls {function} in a way that cannot be vectorized")
    is_view = function.is_view or function is aten._unsafe_view.default
    return is_view or get_schema(function).is_mutable
