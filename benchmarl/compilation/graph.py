"""A traced function, and the way to call it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]


class Layout(NamedTuple):
    """All that compiled code assumes of an input."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@dataclass
class Graph:
    """`source` takes the arguments, `captured` and `draws`; its last result is the guards."""

    source: str
    layouts: list[Layout]
    captured: list[Tensor]
    draws: list[Callable[[], Tensor]]
    guard_lines: list[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.source}{self.layouts}".encode()).hexdigest()[:32]

    def interpreted(self) -> Kernel:
        """The graph run one operation at a time, to try it before paying for a compile."""
        forward = torch.no_grad()(define(self.source))
        return lambda inputs: forward(*inputs)


def define(source: str) -> Callable[..., Sequence[Tensor]]:
    """The function whose text the tracer wrote."""
    namespace: dict = {"torch": torch, "aten": torch.ops.aten, "inf": math.inf, "nan": math.nan}
    exec(source, namespace)
    return namespace["forward"]


class Program:
    """A graph with the kernel that runs it."""

    def __init__(self, graph: Graph, kernel: Kernel):
        self.graph = graph
        self.kernel = kernel
        self.failed_line: str | None = None

    def __call__(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """The results for contiguous `arguments`, which are left unchanged.

        None means that the code takes another branch on this data. Nothing has happened
        then, and the caller runs the plain code.
        """
        stream = torch.get_rng_state()
        noise = [draw() for draw in self.graph.draws]
        *results, guards = self.kernel([*arguments, *self.graph.captured, *noise])
        held = guards.tolist()
        if all(held):
            return results
        # Drawing afresh would reject the noise that led to the other branch.
        torch.set_rng_state(stream)
        self.failed_line = self.graph.guard_lines[held.index(False)]
        return None
