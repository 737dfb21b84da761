"""A kernel that fills a graph's random inputs from one key, for `runtime/keyed_noise.py`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.backends.cuda.driver import Driver
from benchmarl.compilation.backends.cuda.source import C_TYPES, Job, read_source, render_kernel
from benchmarl.compilation.backends.cuda.steps import BoundSteps, Launch
from benchmarl.compilation.ir.graph import Graph
from benchmarl.compilation.lanes.ir import LARGEST_INTEGER
from benchmarl.compilation.trace.random_draws import draw_permutations
from benchmarl.torch_internals import name_arguments

# For each random operator, the function of random.cuh, and its arguments with their defaults.
_DISTRIBUTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform_"), ("uniform", {"from": 0, "to": 1})),
    **dict.fromkeys(
        ("randn", "randn_like", "normal", "normal_"), ("normal", {"mean": 0, "std": 1})
    ),
    **dict.fromkeys(("randint", "randint_like"), ("integer", {"low": 0, "high": None})),
    "exponential_": ("exponential", {"lambd": 1}),
    "bernoulli_": ("bernoulli", {"p": 0.5}),
}
# Each element of a permutation is compared with all others.
LONGEST_PERMUTATION = 4096


def bind_noise(
    graph: Graph, key: Tensor, tensors: Sequence[Tensor], driver: Driver
) -> BoundSteps | None:
    """Return the step that fills the dense `tensors`, or None if we lack one of the draws."""
    jobs = []
    for number, (draw, tensor) in enumerate(
        zip(graph.random_inputs.values(), tensors, strict=True)
    ):
        found = _find_distribution(draw.function, tensor)
        if found is None or tensor.dtype not in C_TYPES or tensor.device != driver.device:
            return None
        name, arguments = found
        value = f"{name}(read<Word>(b, 0, 0), lane, {number}, {', '.join(map(repr, arguments))})"
        statement = f"write<{C_TYPES[tensor.dtype]}>(b, {number + 1}, lane, {value});"
        if tensor.numel():
            jobs.append(Job(tensor.numel(), [statement]))
    if not jobs:
        return None
    source, blocks = render_kernel("draw", jobs)
    kernel = driver.find_kernel(read_source("random.cuh") + source, "draw")
    addresses = tuple(tensor.data_ptr() for tensor in (key, *tensors))
    return BoundSteps([Launch(kernel, blocks, addresses)], [], [], alive=(key, tensors))


def _find_distribution(draw: Any, tensor: Tensor) -> tuple[str, list[float]] | None:
    """Return the function of random.cuh that stands for a traced call, and its arguments."""
    if not isinstance(draw, functools.partial):
        return None
    operator: Any = draw.func
    packet = getattr(operator, "overloadpacket", None)
    if operator is draw_permutations or packet is torch.ops.aten.randperm:
        fits = tensor.is_contiguous() and tensor.shape[-1] <= LONGEST_PERMUTATION
        return ("permutation", [tensor.shape[-1]]) if fits else None
    if packet is None or packet.__name__ not in _DISTRIBUTIONS:
        return None
    name, defaults = _DISTRIBUTIONS[packet.__name__]
    given = defaults | name_arguments(operator, draw.args, draw.keywords)
    arguments = [given[key] for key in defaults]
    is_plain = all(type(x) in (int, float) and abs(x) <= LARGEST_INTEGER for x in arguments)
    return (name, arguments) if is_plain else None
