"""Models that multiply in bfloat16, with float32 weights, inputs and outputs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDictBase

_is_wanted = contextvars.ContextVar("bfloat16", default=False)


@contextlib.contextmanager
def products_in_bfloat16(enabled: bool) -> Iterator[None]:
    """For the models that are called meanwhile. What is computed from their outputs stays exact."""
    token = _is_wanted.set(enabled)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def in_precision(
    forward: Callable[[TensorDictBase], TensorDictBase], data: TensorDictBase, device: torch.device
) -> TensorDictBase:
    if not _is_wanted.get():
        return forward(data)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        data = forward(data)
    for key, leaf in list(data.items(True, True)):
        if leaf.dtype == torch.bfloat16:
            data.set(key, leaf.float())
    return data


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
