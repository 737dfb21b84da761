"""The torch functions that traced code may apply to a masked selection, or to its size.

Each rule runs the function on the padded tensors, and says which rows of the result exist. A
function without a rule is a graph break.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import find_instances
from benchmarl.compilation.trace.dispatch_recorder import Placeholder
from benchmarl.compilation.trace.masked_indexing import (
    MaskedIndexer,
    Rows,
    Selection,
    VaryingSize,
    break_graph,
    check_needs_no_gradient,
    fill_padding,
    get_padded,
    make_selection,
)

_RANDOM = {"rand", "randn", "randint", "rand_like", "randn_like", "uniform_", "normal_"}
# The value that leaves the result of a reduction as it is.
_NEUTRAL = {"sum": 0, "mean": 0, "any": 0, "all": 1}


class _Call(NamedTuple):
    """One call of a torch function, with a placeholder among its arguments."""

    name: str
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    indexer: MaskedIndexer

    @property
    def operands(self) -> list[Tensor]:
        return find_instances(Tensor, [self.args, list(self.kwargs.values())])

    def get_only_selection(self) -> Selection:
        """Return the first argument, which must be a selection and the only tensor."""
        if not (self.args and isinstance(self.args[0], Selection) and len(self.operands) == 1):
            break_graph()
        return self.args[0]

    def get_argument(self, position: int, name: str) -> Any:
        if "axis" in self.kwargs:  # This is NumPy's name for `dim`.
            break_graph()
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def run(self) -> Any:
        """Call the function on the padded tensors."""
        kwargs = {name: _replace_by_padded(value) for name, value in self.kwargs.items()}
        return self.function(*_replace_by_padded(self.args), **kwargs)

    def run_for(self, rows: Rows, axis: int) -> Selection:
        """Call the function, and return a result that has `rows` along `axis`."""
        context: Any = contextlib.nullcontext()
        if self.name in _RANDOM:
            context = self.indexer.recorder.draw_rows(rows.to_mask(), axis)
        with context:
            result = self.run()
        if self.args and isinstance(self.args[0], Selection) and result is self.args[0].padded:
            return self.args[0]
        return make_selection(result, rows, axis)


def call_with_selections(
    indexer: MaskedIndexer, function: Any, args: tuple, kwargs: dict[str, Any]
) -> Any:
    """Do what `function(*args, **kwargs)` does in eager code, or raise `GraphBreak`."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    call = _Call(name, function, args, kwargs, indexer)
    rule = _RULES.get(name, _apply_elementwise if _is_elementwise(name) else None)
    if name in _SIZE_RULES and find_instances(VaryingSize, args):
        rule = _SIZE_RULES[name]
    if rule is None or kwargs.get("out") is not None:
        break_graph()
    return rule(call)


def _replace_by_padded(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_replace_by_padded, value))
    return get_padded(value)


@functools.cache
def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if name[0] != "_" else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _apply_elementwise(call: _Call) -> Selection:
    is_in_place = call.name.endswith("_") and not call.name.endswith("__")
    is_in_place |= call.name in ("__iand__", "__ior__", "__ixor__")
    if is_in_place and not isinstance(call.args[0], Selection):
        break_graph()
    return call.run_for(*call.indexer.align(call.operands))


def _keep_shape(call: _Call) -> Selection:
    selection = call.get_only_selection()
    return call.run_for(selection.rows, selection.axis)


def _read_property(call: _Call) -> Any:
    """Read what does not depend on the number of rows, such as the dtype."""
    call.get_only_selection()
    return call.run()


def _read_shape(call: _Call) -> Any:
    selection = call.get_only_selection()
    shape: list[Any] = list(selection.padded.shape)
    shape[selection.axis] = VaryingSize.make(rows=selection.rows)
    dim = call.get_argument(1, "dim")
    return tuple(shape) if dim is None else shape[dim]


def _count_elements(call: _Call) -> VaryingSize:
    source = call.get_only_selection()
    mask = source.rows.mask
    return VaryingSize.make(rows=Rows(mask, source.padded.numel() // max(len(mask), 1)))


def _list_nonzero(call: _Call) -> Any:
    """Call `nonzero`, or `torch.where` with one argument, on a tensor with one dimension."""
    if call.name == "where" and len(call.args) + len(call.kwargs) > 1:
        return _apply_elementwise(call)
    positions = call.indexer.list_positions(call.operands[0])
    if call.name == "where" or call.kwargs.get("as_tuple"):
        return (positions,)
    return make_selection(positions.padded.unsqueeze(1), positions.rows, 0)


def _flatten(call: _Call) -> Selection:
    call.get_only_selection()
    if len(call.args) + len(call.kwargs) > 1:
        break_graph()
    return _reshape(call._replace(function=Tensor.reshape, args=(call.args[0], -1)))


def _multiply_size(call: _Call) -> VaryingSize:
    size, factor = call.args
    if not isinstance(size, VaryingSize) or type(factor) is not int or factor < 1:
        break_graph()
    return VaryingSize.make(rows=Rows(size.rows.mask, size.rows.repeats * factor))


def _compare_size(call: _Call) -> Tensor:
    if find_instances(Selection, call.args):
        break_graph()
    counts = (x.rows.to_count() if isinstance(x, VaryingSize) else x for x in call.args)
    result = call.function(*counts)
    call.indexer.size_comparisons[id(result)] = result
    return result


def _find_varying_size(call: _Call, shape: Any) -> tuple[Rows, int]:
    """Return the rows and the position of the call's only varying size, which `shape` holds."""
    positions = [i for i, size in enumerate(shape) if isinstance(size, VaryingSize)]
    if len(positions) != 1 or len(find_instances(VaryingSize, call.operands)) != 1:
        break_graph()
    return shape[positions[0]].rows, positions[0]


def _get_shape_argument(call: _Call, first: int) -> Any:
    """Return the shape in a call that takes it as one sequence, or as arguments from `first` on."""
    sequences = [x for x in (*call.args, *call.kwargs.values()) if type(x) in (tuple, list)]
    return sequences[0] if sequences else call.args[first:]


def _make_tensor(call: _Call) -> Tensor:
    """Call a function such as `torch.zeros` or `x.new_zeros`."""
    shape = _get_shape_argument(call, first=call.name.startswith("new_"))
    if find_instances(VaryingSize, call.operands) or not call.name.startswith("new_"):
        return call.run_for(*_find_varying_size(call, shape))
    return _read_property(call)


def _reshape(call: _Call) -> Selection:
    """Reshape in a way that keeps the elements of each selected row together."""
    source, shape = call.args[0], _get_shape_argument(call, first=1)
    if not isinstance(source, Selection):
        break_graph()
    result, mask = call.run(), source.rows.mask
    if find_instances(VaryingSize, shape):
        rows, axis = _find_varying_size(call, shape)
        call.indexer.require_same(Rows(mask), Rows(rows.mask))
    elif -1 in shape:
        axis = shape.index(-1)
        rows = Rows(mask, result.shape[axis] // max(len(mask), 1))
    else:
        break_graph()
    if math.prod(result.shape[:axis]) != math.prod(source.padded.shape[: source.axis]):
        break_graph()
    return make_selection(result, rows, axis)


def _expand(call: _Call) -> Selection:
    source, shape = call.args[0], _get_shape_argument(call, first=1)
    if find_instances(VaryingSize, shape):
        rows, axis = _find_varying_size(call, shape)
        call.indexer.align([result := call.run_for(rows, axis), source])
        return result
    source = call.get_only_selection()
    axis = source.axis - source.padded.ndim
    return call.run_for(source.rows, axis) if shape[axis] == -1 else break_graph()


def _unsqueeze(call: _Call) -> Selection:
    source = call.get_only_selection()
    dim = call.get_argument(1, "dim") % (source.padded.ndim + 1)
    return make_selection(call.run(), source.rows, source.axis + (dim <= source.axis))


def _reduce(call: _Call, position: int = 1) -> Any:
    """Call a function that works along `dim`, and may remove that dimension."""
    if call.name in ("max", "min") and len(call.operands) == 2:
        return _apply_elementwise(call)
    source, dim = call.get_only_selection(), call.get_argument(position, "dim")
    ndim = source.padded.ndim
    # In `x.std(True)`, the second argument is not a dimension.
    named = find_instances(numbers.Integral, dim)
    dims = {int(each) % ndim for each in named if not isinstance(each, bool)}
    if not dims or source.axis in dims:
        return _reduce_rows(call, source)
    results = call.run()

    def select(result: Tensor) -> Selection:
        shift = sum(each < source.axis for each in dims) if result.ndim < ndim else 0
        return make_selection(result, source.rows, source.axis - shift)

    if call.name == "squeeze" and len(dims) > 1:
        break_graph()
    return select(results) if isinstance(results, Tensor) else type(results)(map(select, results))


def _reduce_rows(call: _Call, source: Selection) -> Tensor:
    """Reduce over the selected rows, which gives an ordinary tensor."""
    if call.name not in _NEUTRAL:
        break_graph()
    filled = fill_padding(source, _NEUTRAL[call.name])
    result = call.function(filled, *call.args[1:], **call.kwargs)
    if call.name == "mean":
        return result * (source.rows.capacity / source.rows.to_count().to(result.dtype))
    return result


def _join(call: _Call) -> Selection:
    """Call `torch.cat` or `torch.stack`."""
    parts = call.operands
    if len({get_padded(x).ndim if isinstance(x, Selection) else None for x in parts}) > 1:
        break_graph()
    rows, axis = call.indexer.align(parts)
    result = call.run()
    dim = (call.get_argument(1, "dim") or 0) % result.ndim
    axis += get_padded(parts[0]).ndim
    return make_selection(result, rows, axis + (call.name == "stack" and dim <= axis))


def _gather(call: _Call) -> Selection:
    """Call `torch.gather`, whose result has the rows of its index."""
    source, dim, index = map(call.get_argument, range(3), ("input", "dim", "index"))
    if not isinstance(index, Selection) or isinstance(dim, Placeholder):
        break_graph()
    dim %= index.padded.ndim
    if not (isinstance(source, Selection) and source.axis == index.axis):
        check_needs_no_gradient(get_padded(source))
    if isinstance(source, Selection) and source.axis == index.axis != dim:
        call.indexer.require_same(source.rows, index.rows)
        source = source.padded
    elif index.axis != dim:
        break_graph()
    elif isinstance(source, Selection):
        # Along the other dimensions, an index of size 1 reads only the source's first entry.
        if source.axis == dim or index.padded.shape[source.axis] != 1:
            break_graph()
        call.indexer.recorder.require(source.rows.mask.any() | ~index.rows.mask.any())
        source = _take_first_row(source)
    return make_selection(torch.gather(source, dim, fill_padding(index, 0)), index.rows, index.axis)


def _take_first_row(source: Selection) -> Tensor:
    """Return the first row that exists, in a dimension of size 1, or zeros if none does."""
    mask = source.rows.to_mask()
    is_first = torch.arange(len(mask), device=mask.device) == mask.long().argmax(0)
    alone = fill_padding(make_selection(source.padded, Rows(is_first & mask), source.axis), 0)
    return alone.sum(source.axis, keepdim=True).to(alone.dtype)


def _assign_rule(rule: Callable[[_Call], Any], *names: str) -> dict[str, Callable[[_Call], Any]]:
    return dict.fromkeys(" ".join(names).split(), rule)


# The rule for each function, by its name. Torch itself tags most elementwise functions as such.
_RULES = {
    **_assign_rule(
        _apply_elementwise,
        "__rsub__ __rdiv__ __rpow__ __rmod__ __floordiv__ __rfloordiv__ __eq__ __invert__",
        "__and__ __or__ __xor__ __iand__ __ior__ __ixor__ copy_ fill_",
    ),
    **_assign_rule(
        _keep_shape,
        "bool int long float double to contiguous detach zero_ uniform_ normal_",
        "empty_like zeros_like ones_like full_like rand_like randn_like",
    ),
    **_assign_rule(
        _reduce,
        "sum mean prod std var any all max min amax amin argmax argmin logsumexp",
        "cumsum softmax log_softmax squeeze",
    ),
    **_assign_rule(functools.partial(_reduce, position=2), "norm linalg_norm linalg_vector_norm"),
    **_assign_rule(
        _make_tensor,
        "empty zeros ones full rand randn randint new_empty new_zeros new_ones new_full",
    ),
    **_assign_rule(_read_property, "dtype device ndim dim requires_grad is_floating_point"),
    **_assign_rule(_read_shape, "shape size"),
    **_assign_rule(_reshape, "view reshape"),
    **_assign_rule(_join, "cat concat stack"),
    **_assign_rule(_list_nonzero, "nonzero where"),
    "numel": _count_elements,
    "flatten": _flatten,
    "expand": _expand,
    "unsqueeze": _unsqueeze,
    "gather": _gather,
    "__getitem__": lambda call: call.indexer.read(*call.args),
    "__setitem__": lambda call: call.indexer.write(*call.args),
}
_SIZE_RULES = {"mul": _multiply_size, **_assign_rule(_compare_size, "__eq__ ne lt le gt ge")}
