"""Noise that a device derives from one key for each call.

How many resets a rollout needs is not known until it has ended, so their noise cannot be drawn
ahead. Their keys can, since each reset takes exactly one from its stream on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph
from benchmarl.compilation.runtime.noise import allocate_noise, save_streams
from benchmarl.compilation.runtime.program import Backend
from benchmarl.compilation.runtime.routine import Action, Kernel, Run
from benchmarl.compilation.trace.random_draws import draw_from
from benchmarl.rng import RngState


@runtime_checkable
class DeviceBackend(Backend, Protocol):
    """A back end whose routines run while the host goes on, and so cannot call Python."""

    def bind_noise(self, key: Tensor, tensors: Sequence[Tensor]) -> Kernel | None:
        """Return a kernel that fills the random inputs from `key`, if it knows all of the draws."""


class KeyedNoise:
    """The `RandomInputs` of a graph on a device. Eager code gets the same through `replay_noise`.

    Attributes:
        key: The key of the next call, on the device.
        stream: The state from which the keys are drawn, or None for torch's global one.
    """

    capacity, is_like_eager = 1, False

    def __init__(self, key: Tensor, tensors: list[Tensor], fill: Kernel, stream: RngState | None):
        self.key, self.tensors, self.stream, self._fill = key, tensors, stream, fill
        self.streams = {stream or torch.default_generator}
        self.read_actions: Sequence[Action] = [Run(fill)]

    @classmethod
    def make(cls, backend: DeviceBackend) -> KeyedNoise | None:
        """Return the noise of a graph, or None if it has none, or has to be drawn by torch."""
        graph: Graph = backend.graph
        if not graph.random_inputs:
            return None
        # The code may draw on the CPU, as a functional environment's reset does.
        device = graph.layouts[graph.results[-1]].device
        layouts = (graph.layouts[value]._replace(device=device) for value in graph.random_inputs)
        tensors = list(map(allocate_noise, layouts))
        key = tensors[0].new_zeros((), dtype=torch.int64)
        fill = backend.bind_noise(key, tensors)
        return fill and cls(key, tensors, fill, next(iter(graph.random_inputs.values())).stream)

    def draw_keys(self, count: int) -> Tensor:
        """Return the keys of the next `count` calls, on the CPU."""
        with draw_from(self.stream):
            return torch.empty(count, dtype=torch.int64).random_()

    def draw(self) -> None:
        self.draw_ahead(0, 1)
        self._fill()

    def draw_ahead(self, first: int, end: int) -> None:
        if first < end:
            self.key.fill_(int(self.draw_keys(1)))

    def save_rng(self) -> Callable[[], object]:
        return save_streams(self.streams)
