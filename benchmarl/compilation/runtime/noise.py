"""The random inputs of a compiled graph, filled with the numbers that the eager code would draw."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, Layout
from benchmarl.compilation.runtime.routine import ReadRow
from benchmarl.rng import RngState, swap_rng

# Noise is drawn ahead for at most this many calls, and in at most this many bytes.
MAX_CALLS_AHEAD, MAX_BYTES_AHEAD = 128, 2**20


class _Input(NamedTuple):
    """One random input: how it is drawn, and where its numbers are kept."""

    draw: Callable[[], Tensor]
    tensor: Tensor  # The kernel reads this.
    rows: list[Tensor]  # Each row is like `tensor`, and holds the noise of one later call.


class Noise:
    """Draws a graph's random inputs, for the next call or for the next passes of a routine.

    Attributes:
        tensors: What the kernel reads, in the order of `graph.random_inputs`.
        capacity: The number of passes whose noise can be held at once.
        read_actions: Actions that move a pass's noise into `tensors`.
    """

    def __init__(self, graph: Graph):
        layouts = [graph.layouts[value] for value in graph.random_inputs]
        memories = [_allocate(layout) for layout in layouts]
        size = max(sum(memory.nbytes for memory in memories), 1)
        self.capacity = max(min(MAX_BYTES_AHEAD // size, MAX_CALLS_AHEAD), 1)
        self.tensors: list[Tensor] = []
        self.read_actions: list[ReadRow] = []
        self._by_stream: dict[RngState | None, list[_Input]] = {}
        self._streams: set[RngState] = set()
        for draw, (shape, stride, _, device), memory in zip(
            graph.random_inputs.values(), layouts, memories, strict=True
        ):
            ahead = memory.new_zeros(self.capacity, len(memory))
            rows = [row.as_strided(shape, stride) for row in ahead]
            self.tensors.append(memory.as_strided(shape, stride))
            self.read_actions.append(ReadRow(memory, ahead))
            noise = _Input(draw.function, self.tensors[-1], rows)
            self._by_stream.setdefault(draw.stream, []).append(noise)
            if device.type == "cuda":
                self._streams.add(torch.cuda.default_generators[device.index])
            else:
                self._streams.add(draw.stream or torch.default_generator)

    def draw(self) -> None:
        """Fill `tensors` for one call."""
        for stream, inputs in self._by_stream.items():
            with _use_stream(stream):
                for noise in inputs:
                    noise.tensor.copy_(noise.draw())

    def draw_ahead(self, first: int, end: int) -> None:
        """Draw for the passes from `first` up to `end`, of which there are at most `capacity`."""
        for stream, inputs in self._by_stream.items():
            with _use_stream(stream):
                for pass_number in range(first, end):
                    for draw, _, rows in inputs:
                        rows[pass_number % self.capacity].copy_(draw())

    def save_rng(self) -> Callable[[], object]:
        """Return a function that restores the current state of the graph's random streams."""
        states = [(stream, stream.get_state()) for stream in self._streams]
        return lambda: [stream.set_state(state) for stream, state in states]


def _allocate(layout: Layout) -> Tensor:
    """Return zeros in one dimension, enough for a tensor with this shape and these strides."""
    shape, stride, dtype, device = layout
    size = 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))
    return torch.zeros(size, dtype=dtype, device=device)


def _use_stream(stream: RngState | None) -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if stream is None else swap_rng(torch.default_generator, stream)
