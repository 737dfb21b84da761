"""Indexing with a boolean mask, rewritten so that no shape depends on the data.

The traced code gets a `Selection` in place of `x[mask]`. The graph computes all rows, selected or
not, and applies the mask only when the result is assigned or reduced. `masked_operations` says
what else can be done with a selection.
"""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.trace.dispatch_recorder import DispatchRecorder, Placeholder, get_address
from benchmarl.compilation.trace.source_lines import locate_caller


class Rows(NamedTuple):
    """Which rows of a padded tensor exist. Each entry of `mask` covers `repeats` rows in a run."""

    mask: Tensor  # This has one dimension, and is never mutated.
    repeats: int = 1

    @property
    def capacity(self) -> int:
        """The number of rows of the padded tensor."""
        return len(self.mask) * self.repeats

    def to_mask(self, trailing_dims: int = 0) -> Tensor:
        """Return one flag for each row, followed by dimensions of size 1."""
        flags = self.mask.unsqueeze(1).expand(-1, self.repeats)
        return flags.reshape(self.capacity, *[1] * trailing_dims)

    def to_count(self) -> Tensor:
        """Return the number of rows that exist."""
        return self.mask.sum() * self.repeats


class Selection(Placeholder):
    """Stands in for the tensor that has only the `rows` of `padded`, along dimension `axis`."""

    padded: Tensor
    rows: Rows
    axis: int


class VaryingSize(Placeholder):
    """Stands in for the number of `rows`. It is a tensor because torch takes that as a size."""

    rows: Rows


def make_selection(padded: Tensor, rows: Rows, axis: int) -> Selection:
    """Return a selection. A negative `axis` counts from the end."""
    if not -padded.ndim <= axis < padded.ndim or padded.shape[axis] != rows.capacity:
        break_graph()
    return Selection.make(padded=padded, rows=rows, axis=axis % padded.ndim)


def get_padded(value: Any) -> Any:
    """Return what the graph computes in place of `value`, if that is a placeholder."""
    if isinstance(value, Selection):
        return value.padded
    return value.rows.capacity if isinstance(value, VaryingSize) else value


def fill_padding(selection: Selection, value: float) -> Tensor:
    """Return the padded tensor, with `value` in the rows that do not exist."""
    mask = selection.rows.to_mask(selection.padded.ndim - selection.axis - 1)
    return selection.padded.masked_fill(~mask, value)


def check_needs_no_gradient(operand: Any) -> None:
    """Refuse an ordinary tensor whose gradient would sum over the rows that do not exist."""
    is_shared = isinstance(operand, Tensor) and not isinstance(operand, Selection)
    if is_shared and operand.requires_grad and torch.is_grad_enabled():
        break_graph()


def break_graph() -> NoReturn:
    """Report a use of a selection that would reveal its number of rows."""
    raise GraphBreak(f"{locate_caller()} uses a masked selection whose size varies")


def has_mask(index: Any) -> bool:
    """Return whether `index` has a boolean mask, and otherwise only basic indices."""
    others = [part for part in _list_parts(index) if not _is_basic(part)]
    return len(others) == 1 and _is_mask(others[0])


class MaskedIndexer:
    """Reads and writes through masks, and checks that selections can be combined."""

    def __init__(self, recorder: DispatchRecorder):
        self.recorder = recorder
        self._known: dict[int, tuple[Tensor, Rows]] = {}  # The rows of a mask, by its id.
        self._positions: dict[int, tuple[Tensor, Rows]] = {}  # By the address of a `nonzero`.
        self.size_comparisons: dict[int, Tensor] = {}  # In eager code these are Python's bools.

    def adds_size_comparisons(self, func: Any, args: Any) -> bool:
        """Return whether a call computes with those in a way that differs for bool tensors."""
        is_arithmetic = func in (Tensor.add, Tensor.add_, Tensor.__invert__)
        return is_arithmetic and all(id(each) in self.size_comparisons for each in args)

    def list_positions(self, mask: Tensor) -> Selection:
        """Return `mask.nonzero()[:, 0]`, which as an index stands for the mask again."""
        if isinstance(mask, Placeholder) or mask.ndim != 1:
            break_graph()
        positions, rows = torch.arange(len(mask), device=mask.device), Rows(mask != 0)
        self._positions[get_address(positions)] = positions, rows
        self._known[id(rows.mask)] = rows.mask, rows
        return make_selection(positions, rows, 0)

    def read(self, source: Tensor, index: Any) -> Tensor:
        """Return `source[index]`."""
        view, mask, start = _apply_basic_indices(source, self._replace_positions(index))
        if mask is None:
            return view
        padded, rows = get_padded(view), self._find_rows(view, mask, start)
        padded = padded.flatten(start, start + get_padded(mask).ndim - 1)
        if padded.requires_grad:  # A row that does not exist may get a gradient of NaN.
            padded = torch.where(rows.to_mask(padded.ndim - start - 1), padded, padded.detach())
        return make_selection(padded.clone(memory_format=torch.contiguous_format), rows, start)

    def write(self, target: Tensor, index: Any, value: Any) -> None:
        """Do `target[index] = value`."""
        view, mask, start = _apply_basic_indices(target, self._replace_positions(index))
        if mask is None:
            if not isinstance(view, Selection):
                break_graph()
            self.align([view, value])
            view.padded[...] = get_padded(value)
            return
        padded, rows = get_padded(view), self._find_rows(view, mask, start)
        shape = get_padded(mask).shape
        trailing_dims = padded.ndim - start - len(shape)
        self._check_fits(value, rows, -1 - trailing_dims)
        if isinstance(value, Selection):
            value = value.padded.unflatten(-1 - trailing_dims, shape)
        elif isinstance(value, Tensor) and value.ndim > trailing_dims:
            value = value.unflatten(-1 - trailing_dims, [1] * len(shape))
        # Type promotion would round the rows that are not written.
        if isinstance(value, Tensor):
            value = value.to(padded.dtype)
        elif not padded.is_floating_point():
            value = padded.new_full((), value)
        padded.copy_(torch.where(rows.mask.view(*shape, *[1] * trailing_dims), value, padded))

    def align(self, operands: list[Any]) -> tuple[Rows, int]:
        """Check that `operands` broadcast row by row, and return the rows and the negative axis."""
        first = next((each for each in operands if isinstance(each, Selection)), None)
        if first is None:
            break_graph()
        axis = first.axis - first.padded.ndim
        for operand in operands:
            self._check_fits(operand, first.rows, axis)
            check_needs_no_gradient(operand)
        return first.rows, axis

    def require_same(self, rows: Rows, others: Rows) -> None:
        """Guard that both describe the same rows."""
        if rows.capacity != others.capacity:
            break_graph()
        if rows.mask is not others.mask:
            self.recorder.require((rows.to_mask() == others.to_mask()).all())

    def _replace_positions(self, index: Any) -> tuple:
        """Return `index` with the mask in place of an unchanged result of `list_positions`."""

        def replace(part: Any) -> Any:
            if isinstance(part, Selection) and part.padded.stride() == (1,):
                positions, rows = self._positions.get(get_address(part.padded), (None, part.rows))
                if positions is not None and not self.recorder.has_written(positions):
                    return rows.mask
            return part

        return tuple(map(replace, _list_parts(index)))

    def _check_fits(self, operand: Any, rows: Rows, axis: int) -> None:
        """Check that `operand` has these rows along the negative `axis`, or is the same for all."""
        if isinstance(operand, Selection) and operand.axis - operand.padded.ndim == axis:
            self.require_same(rows, operand.rows)
        elif isinstance(operand, Placeholder) or (
            isinstance(operand, Tensor) and operand.ndim >= -axis and operand.shape[axis] != 1
        ):
            break_graph()

    def _find_rows(self, view: Tensor, mask: Tensor, start: int) -> Rows:
        """Return the rows that `mask` selects from the dimensions of `view` from `start` on."""
        flags = get_padded(mask)
        if get_padded(view).shape[start : start + flags.ndim] != flags.shape:
            break_graph()
        if isinstance(view, Selection) and isinstance(mask, Selection):
            if view.axis != start + mask.axis:
                break_graph()
            self.require_same(view.rows, mask.rows)
        elif isinstance(view, Selection) or isinstance(mask, Selection):
            break_graph()
        # Selections by one unchanged mask share their rows, so that they combine without a guard.
        if id(mask) not in self._known or self.recorder.has_written(flags):
            copy = fill_padding(mask, False) if isinstance(mask, Selection) else flags.clone()
            self._known[id(mask)] = mask, Rows(copy.flatten())
        return self._known[id(mask)][1]


def _apply_basic_indices(source: Tensor, index: Any) -> tuple[Tensor, Tensor | None, int]:
    """Index with all but the mask. Return the view, the mask, and the mask's first dimension."""
    parts = _list_parts(index)
    if not (has_mask(index) or all(map(_is_basic, parts))) or isinstance(source, VaryingSize):
        break_graph()
    if not any(part is ... for part in parts):
        parts.append(...)
    named = sum(get_padded(part).ndim if _is_mask(part) else 1 for part in parts)
    unnamed = get_padded(source).ndim - named + sum(part is None or part is ... for part in parts)
    basic: list[Any] = []
    mask, start = None, 0
    for part in parts:
        if _is_mask(part):
            mask, start = part, sum(not isinstance(each, int) for each in basic)
            basic += [slice(None)] * get_padded(part).ndim
        else:
            basic += [slice(None)] * unnamed if part is ... else [part]
    view = get_padded(source)[tuple(basic)]
    if isinstance(source, Selection):
        position = [i for i, part in enumerate(basic) if part is not None][source.axis]
        if basic[position] != slice(None):
            break_graph()
        axis = sum(not isinstance(each, int) for each in basic[:position])
        view = make_selection(view, source.rows, axis)
    return view, mask, start


def _list_parts(index: Any) -> list[Any]:
    return list(index) if isinstance(index, tuple) else [index]


def _is_basic(part: Any) -> bool:
    if isinstance(part, slice):
        return not any(isinstance(each, Placeholder) for each in (part.start, part.stop, part.step))
    return part is None or part is ... or (isinstance(part, int) and not isinstance(part, bool))


def _is_mask(part: Any) -> bool:
    flags = get_padded(part)
    return isinstance(flags, Tensor) and flags.dtype == torch.bool and flags.ndim > 0
