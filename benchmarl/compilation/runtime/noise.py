"""The random inputs of a compiled graph, filled with the numbers that the eager code would draw."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, Layout, count_span, view_memory
from benchmarl.compilation.runtime.routine import Action, ReadRow
from benchmarl.compilation.trace.random_draws import draw_from
from benchmarl.rng import RngState, swap_rng

aten = torch.ops.aten
# Noise is drawn ahead for at most this many calls, and in at most this many bytes.
MAX_CALLS_AHEAD, MAX_BYTES_AHEAD = 128, 2**20
# A GPU has no cache to stay in, and the host waits for it each time that the noise runs out.
MAX_CALLS_AHEAD_ON_GPU, MAX_BYTES_AHEAD_ON_GPU = 512, 2**26
# The method that fills a tensor in place as a random operator fills its result.
_FILL_METHODS = {
    **dict.fromkeys([aten.rand, aten.rand_like, aten.uniform_], "uniform_"),
    **dict.fromkeys([aten.randn, aten.randn_like, aten.normal_], "normal_"),
    aten.exponential_: "exponential_",
}

Fill = Callable[[Tensor], object]


class RandomInputs(Protocol):
    """Fills a graph's random inputs, for the next call or for the next passes of a routine.

    Attributes:
        tensors: What the kernel reads, in the order of `graph.random_inputs`.
        capacity: The number of passes whose noise can be held at once.
        read_actions: Actions that put a pass's noise into `tensors`.
        streams: The random states that drawing advances.
        is_like_eager: Whether eager code that makes the same calls draws the same numbers.
    """

    tensors: list[Tensor]
    capacity: int
    read_actions: Sequence[Action]
    streams: set[RngState]
    is_like_eager: bool

    def draw(self) -> None:
        """Fill `tensors` for one call."""

    def draw_ahead(self, first: int, end: int) -> None:
        """Draw for the passes from `first` up to `end`, of which there are at most `capacity`."""

    def save_rng(self) -> Callable[[], object]:
        """Return a function that restores the current state of `streams`."""


class Noise:
    """The `RandomInputs` that torch draws."""

    is_like_eager = True

    def __init__(self, graph: Graph):
        self.tensors = [allocate_noise(graph.layouts[value]) for value in graph.random_inputs]
        memories = list(map(view_memory, self.tensors))
        size = max(sum(memory.nbytes for memory in memories), 1)
        calls, n_bytes = MAX_CALLS_AHEAD_ON_GPU, MAX_BYTES_AHEAD_ON_GPU
        if graph.layouts[graph.results[-1]].device.type == "cpu":
            calls, n_bytes = MAX_CALLS_AHEAD, MAX_BYTES_AHEAD
        self.capacity = max(min(n_bytes // size, calls), 1)
        draws = list(graph.random_inputs.values())
        owners = [draw.stream for draw in draws]
        self._by_stream: dict[RngState | None, _StreamNoise] = {}
        for stream in dict.fromkeys(owners):
            indices = [i for i, owner in enumerate(owners) if owner is stream]
            self._by_stream[stream] = _StreamNoise(
                [draws[i].function for i in indices],
                [self.tensors[i] for i in indices],
                [memories[i] for i in indices],
                self.capacity,
            )
        self.read_actions: Sequence[Action] = [
            action for noise in self._by_stream.values() for action in noise.read_actions
        ]
        self.streams: set[RngState] = {
            (owner if tensor.is_cpu else getattr(owner, "on_device", None))
            or get_default_generator(tensor.device)
            for owner, tensor in zip(owners, self.tensors, strict=True)
        }

    def draw(self) -> None:
        for stream, noise in self._by_stream.items():
            with draw_from(stream):
                noise.draw()

    def draw_ahead(self, first: int, end: int) -> None:
        start = first % self.capacity
        stop = start + end - first
        for stream, noise in self._by_stream.items():
            with draw_from(stream):
                noise.draw_rows(start, min(stop, self.capacity))
                if stop > self.capacity:
                    noise.draw_rows(0, stop - self.capacity)

    def save_rng(self) -> Callable[[], object]:
        return save_streams(self.streams)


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


def allocate_noise(layout: Layout) -> Tensor:
    """Return zeros with this shape and these strides."""
    shape, stride, dtype, device = layout
    memory = torch.zeros(count_span(shape, stride), dtype=dtype, device=device)
    return memory.as_strided(shape, stride)


def get_default_generator(device: torch.device) -> torch.Generator:
    """Return the generator from which torch draws on `device`."""
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def save_streams(streams: Iterable[RngState]) -> Callable[[], object]:
    """Return a function that restores the current state of `streams`."""
    states = [(stream, stream.get_state()) for stream in streams]
    return lambda: [stream.set_state(state) for stream, state in states]
