"""The random inputs of a compiled graph, filled with the numbers that the eager code would draw."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, Layout
from benchmarl.compilation.runtime.routine import ReadRow
from benchmarl.compilation.trace.random_draws import draw_from
from benchmarl.rng import RngState, swap_rng

aten = torch.ops.aten
# Noise is drawn ahead for at most this many calls, and in at most this many bytes.
MAX_CALLS_AHEAD, MAX_BYTES_AHEAD = 128, 2**20
# The method that fills a tensor in place as a random operator fills its result.
_FILL_METHODS = {
    **dict.fromkeys([aten.rand, aten.rand_like, aten.uniform_], "uniform_"),
    **dict.fromkeys([aten.randn, aten.randn_like, aten.normal_], "normal_"),
    aten.exponential_: "exponential_",
}

Fill = Callable[[Tensor], object]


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
        self.tensors = [
            memory.as_strided(layout.shape, layout.stride)
            for memory, layout in zip(memories, layouts, strict=True)
        ]
        draws = list(graph.random_inputs.values())
        self.read_actions: list[ReadRow] = []
        self._by_stream: dict[RngState | None, _StreamNoise] = {}
        for stream in dict.fromkeys(draw.stream for draw in draws):
            indices = [i for i, draw in enumerate(draws) if draw.stream is stream]
            noise = self._by_stream[stream] = _StreamNoise(
                [draws[i].function for i in indices],
                [self.tensors[i] for i in indices],
                [memories[i] for i in indices],
                self.capacity,
            )
            self.read_actions += noise.read_actions
        self._streams: set[RngState] = {
            getattr(draw.stream, "on_device", None)
            or torch.cuda.default_generators[tensor.device.index]
            if tensor.is_cuda
            else draw.stream or torch.default_generator
            for draw, tensor in zip(draws, self.tensors, strict=True)
        }

    def draw(self) -> None:
        """Fill `tensors` for one call."""
        for stream, noise in self._by_stream.items():
            with draw_from(stream):
                noise.draw()

    def draw_ahead(self, first: int, end: int) -> None:
        """Draw for the passes from `first` up to `end`, of which there are at most `capacity`."""
        start = first % self.capacity
        stop = start + end - first
        for stream, noise in self._by_stream.items():
            with draw_from(stream):
                noise.draw_rows(start, min(stop, self.capacity))
                if stop > self.capacity:
                    noise.draw_rows(0, stop - self.capacity)

    def save_rng(self) -> Callable[[], object]:
        """Return a function that restores the current state of the graph's random streams."""
        states = [(stream, stream.get_state()) for stream in self._streams]
        return lambda: [stream.set_state(state) for stream, state in states]


class _StreamNoise:
    """The inputs that are drawn from one stream, with a row of noise for each later pass.

    Each call to torch has a fixed cost. So an input is filled in place, and many rows are filled by
    one call, wherever a trial shows that this gives exactly the numbers of the eager code.

    Args:
        draws: The traced calls, each of which returns one input's noise.
        tensors: The inputs.
        memories: The memory of each input, in one dimension.
        n_rows: The number of rows.
    """

    def __init__(
        self,
        draws: list[Callable[[], Tensor]],
        tensors: list[Tensor],
        memories: list[Tensor],
        n_rows: int,
    ):
        self._tensors, self._n_rows = tensors, n_rows
        self._fills = list(map(_choose_fill, draws, tensors))
        self._block: Tensor | None = None
        sizes = [len(memory) for memory in memories]
        if len({(memory.dtype, memory.device) for memory in memories}) == 1:
            self._block = memories[0].new_zeros(n_rows, sum(sizes))
            self._ahead = list(self._block.split(sizes, dim=1))
        else:
            self._ahead = [memory.new_zeros(n_rows, len(memory)) for memory in memories]
        self.read_actions = list(map(ReadRow, memories, self._ahead))

    def draw(self) -> None:
        """Fill the inputs."""
        for fill, tensor in zip(self._fills, self._tensors, strict=True):
            fill(tensor)

    def draw_rows(self, start: int, stop: int) -> None:
        """Fill the rows from `start` up to `stop`, with the numbers of that many calls in turn."""
        (self._fill_at_once if self._can_fill_at_once else self._fill_in_turn)(start, stop)

    def _fill_at_once(self, start: int, stop: int) -> None:
        assert self._block is not None
        self._fills[0](self._block[start:stop])

    def _fill_in_turn(self, start: int, stop: int) -> None:
        for row in self._rows[start:stop]:
            for fill, tensor in row:
                fill(tensor)

    @functools.cached_property
    def _rows(self) -> list[list[tuple[Fill, Tensor]]]:
        return [
            [
                (fill, ahead[row].as_strided(tensor.shape, tensor.stride()))
                for fill, ahead, tensor in zip(self._fills, self._ahead, self._tensors, strict=True)
            ]
            for row in range(self._n_rows)
        ]

    @functools.cached_property
    def _can_fill_at_once(self) -> bool:
        if self._block is None or not isinstance(self._fills[0], operator.methodcaller):
            return False
        # Torch draws a few normal numbers one by one, and more in blocks of 16.
        return all(
            _have_same_effect(
                functools.partial(self._fill_at_once, 0, count),
                functools.partial(self._fill_in_turn, 0, count),
                self._block[:count],
            )
            for count in {min(count, self._n_rows) for count in (1, 2, 3, self._n_rows)}
        )


def _choose_fill(draw: Any, tensor: Tensor) -> Fill:
    """Return a function that fills a tensor like `tensor` with what `draw()` would return."""

    def copy_result(target: Tensor) -> None:
        target.copy_(draw())

    packet = getattr(getattr(draw, "func", None), "overloadpacket", None)
    if packet not in _FILL_METHODS:
        return copy_result
    fill = operator.methodcaller(_FILL_METHODS[packet], *draw.args[1:])
    options = draw.keywords.keys() - {"dtype", "layout", "device", "pin_memory", "memory_format"}
    is_same = not options and _have_same_effect(
        functools.partial(fill, tensor), functools.partial(copy_result, tensor), tensor
    )
    return fill if is_same else copy_result


def _have_same_effect(
    first: Callable[[], object], second: Callable[[], object], target: Tensor
) -> bool:
    """Return whether both write the same numbers to `target`, and advance the generator alike."""
    if not (target.is_cpu and target.is_floating_point()):
        return False
    outcomes = []
    for function in (first, second):
        with swap_rng(torch.default_generator, torch.Generator().manual_seed(0)):
            target.fill_(math.nan)
            function()
            outcomes.append((target.clone(), torch.default_generator.get_state()))
    return all(map(torch.equal, *outcomes))


def _allocate(layout: Layout) -> Tensor:
    """Return zeros in one dimension, enough for a tensor with this shape and these strides."""
    shape, stride, dtype, device = layout
    size = 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))
    return torch.zeros(size, dtype=dtype, device=device)
