"""Describing and combining calls of random operators that depend on no tensor's values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarl.rng import RngState, swap_rng

# The entry of a simulator's state that holds its generator on a GPU.
DEVICE_STREAM = "device_random"
_SHAPES = Tensor | list | tuple


class NoiseStream(torch.Generator):
    """A generator that its owner swaps in for the global one, and names as the recorder's `stream`.

    Its draws are then inputs of the graph, so drawing from it changes no guarded Python value.

    Attributes:
        on_device: For environments on a GPU, the generator of their draws there.
    """

    on_device: NoiseStream | None = None


def make_device_stream(device: torch.device | str) -> NoiseStream | None:
    """Return the `on_device` of a stream whose owner is on `device`."""
    if torch.device(device).type != "cuda":
        return None
    return NoiseStream(torch.empty(0, device=device).device)  # This starts CUDA, and has an index.


def draw_on_device_from(stream: RngState | None) -> contextlib.AbstractContextManager:
    """Return a context in which draws on a GPU come from `stream.on_device`, if there is one."""
    if (generator := getattr(stream, "on_device", None)) is None:
        return contextlib.nullcontext()
    return swap_rng(torch.cuda.default_generators[generator.device.index], generator)


def draw_from(stream: RngState | None) -> contextlib.AbstractContextManager:
    """Return a context in which torch draws from `stream` on any device. None changes nothing."""
    if getattr(stream, "on_device", None) is not None:
        return _draw_on_both_from(stream)
    return contextlib.nullcontext() if stream is None else swap_rng(torch.default_generator, stream)


@contextlib.contextmanager
def _draw_on_both_from(stream: RngState | None) -> Iterator[None]:
    with swap_rng(torch.default_generator, stream), draw_on_device_from(stream):
        yield


def save_device_stream(stream: Any) -> dict[str, Tensor]:
    """Return the entry for `stream.on_device` in a simulator's state, if there is one."""
    return {} if stream.on_device is None else {DEVICE_STREAM: stream.on_device.get_state()}


def load_device_stream(stream: Any, state: dict[str, Any]) -> None:
    """Load that entry. After a move from the CPU, the generator keeps its seeded state."""
    if stream.on_device is not None and DEVICE_STREAM in state:
        stream.on_device.set_state(state[DEVICE_STREAM].cpu())


def describe_distribution(func: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Return a random operator with all of its arguments but the shape."""
    return repr((func, [value for value in args if not isinstance(value, _SHAPES)], kwargs))


def widen_draw(draw: functools.partial, count: int) -> functools.partial | None:
    """Return a call that makes `count` such draws along a new last dimension, if there is one."""
    args = list(draw.args)
    for i, value in enumerate(args):
        if isinstance(value, Tensor):
            args[i] = value.new_empty([*value.shape, count])
        elif isinstance(value, list | tuple):
            args[i] = [*value, count]
        else:
            continue
        return functools.partial(draw.func, *args, **draw.keywords)
    return None


def repeat_draw(draw: Any, count: int) -> functools.partial:
    """Return a call that makes `count` such draws along a new first dimension."""

    def add_dimension(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.new_empty([count, *value.shape])
        return [count, *value] if isinstance(value, _SHAPES) else value

    if draw.func.overloadpacket is torch.ops.aten.randperm:
        options = {name: draw.keywords.get(name) for name in ("dtype", "device")}
        return functools.partial(draw_permutations, count, draw.args[0], **options)
    return functools.partial(draw.func, *map(add_dimension, draw.args), **draw.keywords)


def draw_permutations(count: int, length: int, dtype: Any, device: Any) -> Tensor:
    """Return `count` results of `randperm(length)` as rows."""
    keys = torch.rand(count, length, dtype=torch.float64, device=device)
    return keys.argsort(dim=1).to(dtype or torch.int64)
