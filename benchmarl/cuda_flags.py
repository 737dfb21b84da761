"""The flags of torch that decide how a GPU rounds.

They belong to the whole process, and a CUDA graph keeps the kernels that they chose when it was
captured. So a run sets them whenever it works, whatever they were, and puts them back afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextlib.contextmanager
def use_cuda_flags(devices: Iterable[str]) -> Iterator[None]:
    """Set the flags for a run on `devices`, inside the block. Without a GPU, nothing changes."""
    if not any(device.startswith("cuda") for device in devices):
        yield
        return
    if torch.cuda.is_available():  # Until it starts, its generators have no state to swap or save.
        torch.cuda.init()
    with use_tf32(False), _use_deterministic_kernels():  # By default, torch lets cuDNN use TF32.
        yield


@contextlib.contextmanager
def _use_deterministic_kernels() -> Iterator[None]:
    """Make torch sum in a fixed order in the block, and warn of an operation that cannot.

    cuBLAS needs no setting, since torch gives each stream a workspace of its own.
    """
    mode = torch.get_deterministic_debug_mode()
    with (
        # Benchmarking chooses cuDNN's kernels by timing them.
        _override(torch.backends.cudnn, benchmark=False, deterministic=True),
        # Otherwise every new tensor would first be filled with NaN, by a kernel of its own.
        _override(torch.utils.deterministic, fill_uninitialized_memory=False),
        _override(warnings, showwarning=functools.partial(_show_warning, warnings.showwarning)),
        # The fused kernels of attention sum in a fixed order only if the mode is "error".
        sdpa_kernel(SDPBackend.MATH),
    ):
        torch.set_deterministic_debug_mode(mode or "warn")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)


def _show_warning(show: Callable[..., None], message: Any, *details: Any, **named: Any) -> None:
    """Reword torch's warning, which speaks of a setting that the user never made."""
    operation, found, _ = str(message).partition(" does not have a deterministic implementation")
    if found:
        message = UserWarning(
            f"Torch has no deterministic GPU kernel for {operation}. If its result affects "
            "learning, this run will not repeat or resume bit for bit. Use another operation "
            "there, or run it on the CPU."
        )
    show(message, *details, **named)


@contextlib.contextmanager
def _override(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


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
