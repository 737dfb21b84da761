"""The flags of torch that decide how a GPU rounds.

They belong to the whole process, and a CUDA graph keeps the kernels that they chose when it was
captured. So a run sets them whenever it works, whatever they were, and puts them back afterwards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def use_cuda_flags(devices: Iterable[str]) -> Iterator[None]:
    """Set the flags for a run on `devices`, inside the block. Without a GPU, nothing changes."""
    if not any(device.startswith("cuda") for device in devices):
        yield
        return
    with use_tf32(False):  # By default, torch lets cuDNN use TF32.
        yield


@contextlib.contextmanager
def use_tf32(enabled: bool) -> Iterator[None]:
    """Set whether products, convolutions and cuDNN's recurrent layers use TF32, in the block."""
    cudnn: Any = torch.backends.cudnn
    operations = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    before = [operation.fp32_precision for operation in operations]
    # `cudnn.flags` reads this older flag, which raises if it disagrees with the newer ones.
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32"
    try:
        was_allowed = cudnn.allow_tf32
    except RuntimeError:
        was_allowed = False
    try:
        cudnn.allow_tf32 = enabled
        for operation in operations:
            operation.fp32_precision = "tf32" if enabled else "ieee"
        yield
    finally:
        cudnn.allow_tf32 = was_allowed
        for operation, precision in zip(operations, before, strict=True):
            # A value that came from `torch.backends.fp32_precision` must go on following it.
            operation.fp32_precision = "none"
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision
