"""The actions of a routine that move data, as addresses and sizes for native code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.runtime.routine import (
    Action,
    Copy,
    Gather,
    IfAll,
    ReadRow,
    When,
    WriteRow,
)


class Transfer(NamedTuple):
    """A copy or a gather. Sizes and strides are in bytes."""

    target: int = 0
    source: int = 0
    size: int = 0  # Of the copy, or of one gathered row.
    target_stride: int = 0  # From one pass to the next.
    source_stride: int = 0  # From one pass to the next, or from one row to the next in a gather.
    indices: int = 0  # Only a gather has these.
    n_indices: int = 0  # In each pass.
    limit: int = 1  # The number of rows in the source.
    overflow: int = 0  # The rows that a gather's negative indices stand for, and their number.
    overflow_limit: int = 0


def describe_transfer(action: Action, device: torch.device) -> Transfer | None:
    """Return what `action` moves, if it moves contiguous bytes within `device`."""
    if any(isinstance(part, Tensor) and part.device != device for part in action):
        return None
    match action:
        case Copy(target, source) if _match(target, source) and source.is_contiguous():
            return Transfer(target.data_ptr(), source.data_ptr(), target.nbytes)
        case ReadRow(target, rows) if _has_rows_like(rows, target):
            copy = Transfer(target.data_ptr(), rows.data_ptr(), target.nbytes)
            return copy._replace(source_stride=_get_row_stride(rows), limit=len(rows))
        case WriteRow(rows, source) if _has_rows_like(rows, source):
            copy = Transfer(rows.data_ptr(), source.data_ptr(), source.nbytes)
            return copy._replace(target_stride=_get_row_stride(rows))
        case Gather(target, source, indices, overflow) if _can_gather(*action):
            return Transfer(
                target.data_ptr(),
                source.data_ptr(),
                size=target.nbytes // len(target),
                source_stride=_get_row_stride(source),
                indices=indices.data_ptr(),
                n_indices=len(target),
                limit=len(source),
                overflow=0 if overflow is None else overflow.data_ptr(),
                overflow_limit=0 if overflow is None else len(overflow),
            )
    return None


def are_plain_flags(flags: Tensor, device: torch.device) -> bool:
    """Return whether native code on `device` can read `flags` as consecutive bytes."""
    return flags.dtype == torch.bool and flags.device == device and flags.is_contiguous()


def count_possible_passes(actions: Sequence[Action]) -> float:
    """Return the number of passes for which all of the actions have rows."""
    limit = math.inf
    for action in actions:
        match action:
            case WriteRow(rows) | Gather(_, _, rows):
                limit = min(limit, len(rows))
            case When(_, body):
                limit = min(limit, count_possible_passes(body))
            case IfAll(_, then, otherwise):
                limit = min(limit, count_possible_passes([*then, *otherwise]))
    return limit


def check_passes(first: int, end: int, limit: float) -> None:
    """Raise `IndexError` for passes that native code would take outside the actions' tensors."""
    if first < 0 or end > limit:
        raise IndexError(f"The routine has rows for only {limit} passes.")


def _has_rows_like(rows: Tensor, one: Tensor) -> bool:
    """Return whether bytes can be copied between `one` and each of the rows."""
    return len(rows) > 0 and _match(one, rows[0]) and rows[0].is_contiguous()


def _match(dense: Tensor, other: Tensor) -> bool:
    """Return whether both are alike, and whether `dense` is contiguous."""
    return (dense.shape, dense.dtype) == (other.shape, other.dtype) and dense.is_contiguous()


def _can_gather(target: Tensor, source: Tensor, indices: Tensor, overflow: Tensor | None) -> bool:
    return (
        indices.dtype == torch.int64
        and indices.is_contiguous()
        and indices.shape[1:] == target.shape[:1]
        and min(len(target), len(source)) > 0
        and target.is_contiguous()
        and _match(source[0], target[0])
        and (overflow is None or (_has_rows_like(overflow, target[0]) and overflow.is_contiguous()))
    )


def _get_row_stride(rows: Tensor) -> int:
    return rows.stride(0) * rows.itemsize
