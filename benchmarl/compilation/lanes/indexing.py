"""Tracking of where each element of a tensor is, and how it gets into registers or memory.

Lowering follows a tensor through the graph as a tensor of ids with the same shape and strides.
Torch's own views and copies then move the ids as they would move the values, and cost nothing at
run time.

An id is `number << 32 | position`. If that number belongs to a buffer, the position is an offset in
it, and for any other instruction it is a lane. Number 0 marks a compile-time constant.

A slot is one of the elements that each lane holds. A tensor of shape [batch, 3] has 3 slots.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarl.compilation.lanes.elementwise import Slots, Unfusable
from benchmarl.compilation.lanes.ir import (
    BATCH,
    BROADCAST,
    CONTIGUOUS,
    LARGEST_INTEGER,
    TYPES,
    BufferView,
    Instruction,
    LaneProgram,
)

POSITION_MASK = 2**32 - 1
# With more elements per lane than this, as in an image, torch's own kernels are faster.
MAX_SLOTS = 8192
# A tensor without a batch dimension gets one lane up to this size, and else one lane per element.
MAX_SINGLE_LANE_SIZE = 32
# Ids are examined in pieces of about this many, so that the temporary arrays stay small.
_IDS_AT_ONCE = 2**16


class SymbolicTensor(NamedTuple):
    """A tensor at compile time: the id of each element, and the dtype of the values."""

    ids: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.ids.shape

    @property
    def is_constant(self) -> bool:
        return int(self.ids.numpy().max(initial=0)) <= POSITION_MASK

    def with_ids(self, ids: Tensor) -> SymbolicTensor:
        return SymbolicTensor(ids, self.dtype)

    def flat(self, shape: Sequence[int] | None = None) -> np.ndarray:
        """Return the ids as a flat array, after broadcasting them to `shape` if it is given."""
        return (self.ids if shape is None else self.ids.expand(shape)).numpy().ravel()


class Arrangement(NamedTuple):
    """An assignment of a tensor's elements to lanes and slots.

    `order[lane, slot]` is the index of an element in the flattened tensor.
    """

    domain: int
    order: np.ndarray

    @classmethod
    def even(cls, domain: int, size: int, lanes: int, inner: int) -> Arrangement:
        """Return the arrangement of a contiguous tensor of shape [..., lanes, inner]."""
        in_first_lane = np.add.outer(np.arange(0, size, lanes * inner), np.arange(inner)).ravel()
        return cls(domain, np.add.outer(np.arange(lanes) * inner, in_first_lane, dtype=np.int32))

    def split(self) -> Iterator[np.ndarray]:
        """Yield `order` in pieces, each of which has some of the slots of all lanes."""
        lanes, slots = self.order.shape
        step = max(_IDS_AT_ONCE // lanes, 1)
        return (self.order[:, first : first + step] for first in range(0, slots, step))

    def group_runs(self, run: int) -> Arrangement | None:
        """Arrange the runs of `run` consecutive elements, or return None if one spans lanes."""
        if self.order.shape[1] % run:
            return None
        firsts, lasts = self.order[:, ::run], self.order[:, run - 1 :: run]
        is_whole = not (firsts % run).any() and (lasts - firsts == run - 1).all()
        return Arrangement(self.domain, firsts // run) if is_whole else None


class ElementTracker:
    """Creates symbolic tensors, and emits the loads and stores that move their elements.

    Args:
        program: Receives the instructions.
        n_units: If given, the lanes are the columns of tensors of this width, and not the rows.
    """

    def __init__(self, program: LaneProgram, n_units: int | None = None):
        self.program, self.n_units = program, n_units
        self._numbers = [0.0]  # Id 0 means zero, because torch pads the ids with zeros.
        self._number_ids = {0: 0}  # Maps a constant's bits to its id.
        self._stored_lanes: dict[int, int] = {}  # Maps an instruction to its first id in memory.
        self._stored: dict[tuple, BufferView] = {}

    def constant(self, tensor: Tensor) -> SymbolicTensor:
        """Return a symbolic tensor with the values of `tensor`."""
        if tensor.is_complex() or (
            not tensor.is_floating_point() and (tensor.double().abs() >= LARGEST_INTEGER).any()
        ):
            # A float32 register cannot hold these values.
            buffer = self.program.add_constant_buffer(tensor)
            return self.in_memory(buffer, tensor.shape, tensor.dtype)
        bits, inverse = np.unique(
            tensor.double().numpy().ravel().view(np.int64), return_inverse=True
        )
        for each, number in zip(bits.tolist(), bits.view(np.float64).tolist(), strict=True):
            if self._number_ids.setdefault(each, len(self._numbers)) == len(self._numbers):
                self._numbers.append(number)
        indices = np.array([self._number_ids[each] for each in bits.tolist()], dtype=np.int64)
        return SymbolicTensor(torch.from_numpy(indices[inverse]).view(tensor.shape), tensor.dtype)

    def content(self, constant: SymbolicTensor) -> Tensor:
        """Return the values of a constant symbolic tensor."""
        indices, inverse = np.unique(constant.flat(), return_inverse=True)
        numbers = np.array([self._numbers[index] for index in indices.tolist()], dtype=np.float64)
        return torch.from_numpy(numbers[inverse]).view(constant.shape).to(constant.dtype)

    def in_memory(
        self,
        buffer: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        stride: Sequence[int] | None = None,
    ) -> SymbolicTensor:
        """Return the symbolic tensor whose elements are in `buffer`."""
        ids = torch.arange(self.program.instructions[buffer].detail[0]).add_(buffer << 32)
        ids = ids.view(shape) if stride is None else ids.as_strided(shape, stride)
        return SymbolicTensor(ids, dtype)

    def in_lanes(
        self, numbers: list[int], arrangement: Arrangement, shape: Sequence[int], dtype: torch.dtype
    ) -> SymbolicTensor:
        """Return the symbolic tensor whose slots are the results of these instructions."""
        ids = np.empty(arrangement.order.size, np.int64)
        lanes, firsts = np.arange(len(arrangement.order)), np.array(numbers, np.int64) << 32
        for order in arrangement.split():
            piece, firsts = np.split(firsts, [order.shape[1]])
            ids[order] = np.add.outer(lanes, piece)
        return SymbolicTensor(torch.from_numpy(ids).view(shape), dtype)

    def arrange_by_rows(self, flat_ids: Sequence[np.ndarray]) -> Arrangement | None:
        """Give each row of the batch a lane, if one of the tensors divides evenly among the rows.

        A poor choice costs a trip through memory, but never changes a result.
        """
        rows, size, choice = self.program.batch_size, flat_ids[0].size, None
        if size % rows or size == 0 or self.n_units:
            return None
        for ids in flat_ids:
            lanes, source = self._find_rows(ids)
            if source is None:
                continue
            if size > MAX_SLOTS * rows:
                raise Unfusable
            is_computed = self.program.instructions[source].name != "buffer"
            if is_computed or choice is None:
                choice = _arrange_rows(lanes, rows) or choice
            if is_computed and choice is not None:
                break
        return choice

    def _find_rows(self, ids: np.ndarray) -> tuple[np.ndarray, int | None]:
        """Return each element's row or -1, and the source that has the most elements per row."""
        rows, most, source = np.full(len(ids), -1, np.int32), 0, None
        sizes = np.frombuffer(self.program.per_row, np.int64)
        for first in range(0, len(ids), _IDS_AT_ONCE):
            piece, found = (each[first : first + _IDS_AT_ONCE] for each in (ids, rows))
            per_row = sizes[piece >> 32]
            largest = per_row.argmax()
            if per_row[largest] > most:
                most, source = per_row[largest], int(piece[largest] >> 32)
            if per_row[largest]:
                has_row = per_row > 0
                np.floor_divide(piece & POSITION_MASK, per_row, out=found, where=has_row)
        return rows, source

    def arrange(self, flat_ids: Sequence[np.ndarray]) -> Arrangement:
        """Choose one arrangement for tensors of the same shape, given their flat ids."""
        if choice := self.arrange_by_rows(flat_ids):
            return choice
        lanes = size = flat_ids[0].size
        if self.n_units and size % self.n_units == 0:
            return Arrangement.even(self.n_units, size, self.n_units, 1)
        if size <= MAX_SINGLE_LANE_SIZE:
            return Arrangement.even(1, size, 1, size)
        # In a stack of weights, give each slot one whole weight, so that its loads are simple.
        for ids in flat_ids:
            lanes = math.gcd(lanes, *(np.flatnonzero(np.diff(ids >> 32)) + 1).tolist())
        if size // lanes > MAX_SLOTS:
            raise Unfusable
        return Arrangement.even(lanes, size, lanes, 1)

    def slots(
        self, symbol: SymbolicTensor, arrangement: Arrangement, shape: Sequence[int] | None = None
    ) -> Slots:
        """Bring `symbol`, broadcast to `shape`, into registers."""
        if symbol.dtype not in TYPES and not symbol.is_constant:
            raise Unfusable
        numbers = self._emit_slots(symbol.flat(shape), arrangement)
        numbers = numbers or self._emit_slots(self._move_to_memory(symbol).flat(shape), arrangement)
        if numbers is None:
            dtype = symbol.dtype if symbol.dtype in TYPES else torch.float32
            buffer = self.program.add_buffer(symbol.ids.numel(), dtype)
            self.store(symbol, buffer)
            stored = self.in_memory(buffer, symbol.shape, dtype)
            numbers = self._emit_slots(stored.flat(shape), arrangement)
        assert numbers is not None
        return Slots(self.program, arrangement.domain, numbers)

    def view(self, symbol: SymbolicTensor, dtype: torch.dtype | None = None) -> BufferView:
        """Return `symbol` as a view of memory. It is stored first, as `dtype`, only if need be."""
        view = self._as_view(symbol)
        if view is not None and dtype in (None, self.program.dtype(view.buffer)):
            return view
        return self._store_once(symbol, dtype or symbol.dtype)

    def view_contiguous(self, symbol: SymbolicTensor) -> BufferView:
        """Return `symbol` as a contiguous view of memory of its own dtype."""
        view = self.view(symbol, symbol.dtype)
        return view if _is_contiguous(view) else self._store_once(symbol, symbol.dtype)

    def find_whole_buffer(self, symbol: SymbolicTensor, dtype: torch.dtype) -> int | None:
        """Return a buffer that holds `symbol` contiguously and nothing else, if there is one."""
        view = self._as_view(symbol) or self._stored.get(_identify(symbol, dtype))
        if view is None or not _is_contiguous(view):
            return None
        is_whole = self.program.instructions[view.buffer].detail == (symbol.ids.numel(), dtype)
        return view.buffer if is_whole else None

    def _store_once(self, symbol: SymbolicTensor, dtype: torch.dtype) -> BufferView:
        key = _identify(symbol, dtype)
        if key not in self._stored:
            if symbol.is_constant:
                buffer = self.program.add_constant_buffer(self.content(symbol).to(dtype))
            else:
                buffer = self.program.add_buffer(symbol.ids.numel(), dtype)
                self.store(symbol, buffer)
            stride = torch.empty(symbol.shape, device="meta").stride()
            self._stored[key] = BufferView(buffer, tuple(symbol.shape), stride, 0)
        return self._stored[key]

    def store(self, symbol: SymbolicTensor, buffer: int) -> None:
        """Write `symbol` into `buffer`, contiguously."""
        if symbol.ids.numel() == 0:
            return
        with contextlib.suppress(Unfusable):
            arrangement = self.arrange([symbol.flat()])
            if self.program.dtype(buffer) in TYPES and (
                numbers := self._emit_slots(symbol.flat(), arrangement)
                or self._emit_slots(self._move_to_memory(symbol).flat(), arrangement)
            ):
                tables = self._find_offset_tables(arrangement.order - arrangement.order[0])
                offsets = arrangement.order[0].tolist()
                for number, offset, table in zip(numbers, offsets, tables, strict=True):
                    self.program.store(number, buffer, offset, table)
                return
        self._gather(self._move_to_memory(symbol), buffer)

    def _emit_slots(self, ids: np.ndarray, arrangement: Arrangement) -> list[int] | None:
        """Return an instruction for each slot, or None if a slot's lanes have different sources."""
        numbers = []
        for order in arrangement.split():
            if (piece := self._emit_some_slots(ids[order], arrangement.domain)) is None:
                return None
            numbers += piece
        return numbers

    def _emit_some_slots(self, ids: np.ndarray, domain: int) -> list[int] | None:
        steps = ids - ids[0]
        if (ids >> 32 != ids[0] >> 32).any():
            return None
        program, numbers = self.program, []
        tables = self._find_offset_tables(steps, ids[0])
        for first, table in zip(ids[0].tolist(), tables, strict=True):
            number, position = first >> 32, first & POSITION_MASK
            instruction = program.instructions[number]
            if number == 0 and table == BROADCAST:
                numbers.append(program.constant(self._numbers[position], domain))
            elif instruction.name == "buffer" and instruction.detail[1] in TYPES:
                numbers.append(program.load(number, position, table, domain))
            elif number and instruction.name != "buffer" and instruction.domain == domain:
                if table != CONTIGUOUS and len(ids) > 1:
                    return None
                numbers.append(number)
            else:
                return None
        return numbers

    def _find_offset_tables(self, steps: np.ndarray, firsts: np.ndarray | None = None) -> list[int]:
        """Return for each slot the table or pattern of its lanes' offsets from the first lane."""
        is_contiguous = (steps == np.arange(len(steps))[:, None]).all(0)
        tables = np.where(steps.any(0), np.where(is_contiguous, CONTIGUOUS, 0), BROADCAST).tolist()
        for slot, table in enumerate(tables):
            if table == 0 and (
                firsts is None or self.program.instructions[firsts[slot] >> 32].name == "buffer"
            ):
                tables[slot] = self.program.add_table(steps[:, slot].astype(np.int32))
        return tables

    def _move_to_memory(self, symbol: SymbolicTensor) -> SymbolicTensor:
        """Return the same values, after storing those that are only in registers."""
        ids, program = symbol.flat(), self.program
        sources, inverse = np.unique(ids >> 32, return_inverse=True)
        computed = [n for n in sources.tolist() if n and program.instructions[n].name != "buffer"]
        if new := [number for number in computed if number not in self._stored_lanes]:
            sizes = [program.lanes(program.instructions[number].domain) for number in new]
            buffer, offset = program.add_buffer(sum(sizes), torch.float32), 0
            for number, size in zip(new, sizes, strict=True):
                program.store(number, buffer, offset, CONTIGUOUS)
                self._stored_lanes[number] = buffer << 32 | offset
                offset += size
        starts = np.array([self._stored_lanes.get(n, n << 32) for n in sources.tolist()], np.int64)
        moved = starts[inverse] + (ids & POSITION_MASK)
        return symbol.with_ids(torch.from_numpy(moved).view(symbol.shape))

    def _as_view(self, symbol: SymbolicTensor) -> BufferView | None:
        """Return the strided view of one buffer that holds exactly these elements, if any does."""
        ids = symbol.ids.numpy()
        if ids.size == 0:
            return None
        first = int(ids.flat[0])
        if self.program.instructions[first >> 32].name != "buffer":
            return None
        stride, expected = [], np.array(first)
        for dim, size in enumerate(ids.shape):
            corner = tuple(int(other == dim and size > 1) for other in range(ids.ndim))
            stride.append(int(ids[corner]) - first)
            expected = np.add.outer(expected, np.arange(size) * stride[-1])
        if (
            min(stride, default=0) < 0
            or int(ids.max()) >> 32 != first >> 32
            or (ids != expected).any()
        ):
            return None
        return BufferView(first >> 32, ids.shape, tuple(stride), first & POSITION_MASK)

    def _gather(self, symbol: SymbolicTensor, buffer: int) -> None:
        """Have torch copy elements into `buffer` when they follow no pattern of lanes."""
        ids, add_constant_buffer = symbol.flat(), self.program.add_constant_buffer
        for source in np.unique(ids >> 32).tolist():
            indices = np.flatnonzero(ids >> 32 == source)
            offsets = torch.from_numpy(ids[indices] & POSITION_MASK)
            if source == 0:
                source = add_constant_buffer(self.content(symbol.with_ids(offsets)))
                offsets = torch.arange(len(indices))
            reads = source, *map(add_constant_buffer, (offsets, torch.from_numpy(indices)))
            self.program.add(Instruction("gather", reads=reads, writes=(buffer,)))


def _identify(symbol: SymbolicTensor, dtype: torch.dtype) -> tuple:
    """Return a key for the stored form of `symbol`, which is much smaller than its ids."""
    return hashlib.sha256(symbol.flat().data).digest(), symbol.shape, dtype


def _is_contiguous(view: BufferView) -> bool:
    return torch.empty_strided(view.shape, view.stride, device="meta").is_contiguous()


def _arrange_rows(lanes: np.ndarray, rows: int) -> Arrangement | None:
    """Arrange elements by their rows, which `lanes` gives. An entry of -1 fits any row."""
    row_numbers = np.arange(rows)[:, None]
    inner = int((lanes == 1).argmax() - (lanes == 0).argmax()) if rows > 1 else lanes.size
    if inner > 0 and lanes.size % (rows * inner) == 0:
        blocks = lanes.reshape(-1, rows, inner)
        if ((blocks == row_numbers) | (blocks < 0)).all():
            return Arrangement.even(BATCH, lanes.size, rows, inner)
    order = lanes.argsort(kind="stable").reshape(rows, -1)
    return Arrangement(BATCH, order) if (lanes[order] == row_numbers).all() else None
