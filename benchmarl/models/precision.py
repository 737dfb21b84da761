"""Mixed precision: models multiply in bfloat16, but keep float32 weights, inputs and outputs."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDictBase

# `Model.forward` reads this, so that autocast covers the models and not the loss around them.
USE_BFLOAT16 = contextvars.ContextVar("bfloat16", default=False)


@contextlib.contextmanager
def autocast_models(enabled: bool) -> Iterator[None]:
    """Run every `Model` in this block under bfloat16 autocast. Other code stays in float32."""
    token = USE_BFLOAT16.set(enabled)
    try:
        yield
    finally:
        USE_BFLOAT16.reset(token)


def run_in_bfloat16(
    forward: Callable[[TensorDictBase], TensorDictBase], data: TensorDictBase, device: torch.device
) -> TensorDictBase:
    """Call `forward` under bfloat16 autocast, and convert its outputs to float32."""
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        data = forward(data)
    for key, leaf in list(data.items(True, True)):
        if leaf.dtype == torch.bfloat16:
            data.set(key, leaf.float())
    return data


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether the device has hardware instructions for bfloat16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_tf32(device: torch.device) -> bool:
    """Return whether the device can multiply in TF32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
