"""Checking that data fits into a device's memory or onto a disk before it is allocated."""

from __future__ import annotations

import contextlib
import contextvars
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torchrl.data import Composite, TensorSpec

from benchmarl.errors import ConfigError

_ESTIMATES = contextvars.ContextVar[dict[tuple[str, str], int] | None]("estimates", default=None)


def count_bytes(*specs: TensorSpec | None) -> int:
    """Return the number of bytes that one value of each spec takes, in all."""
    return sum(
        count_bytes(*spec.values())
        if isinstance(spec, Composite)
        else spec.shape.numel() * spec.dtype.itemsize
        for spec in specs
        if spec is not None
    )


def require_memory(size: int, place: str | Path, *, what: str, remedy: str) -> None:
    """Raise `ConfigError` unless `size` bytes fit into `place`, a device's name or a folder.

    The message begins with `what` and ends with `remedy`.
    """
    if (estimates := _ESTIMATES.get()) is not None and isinstance(place, str):
        estimates[place, what] = max(size, estimates.get((place, what), 0))
    capacity, phrase = get_free_memory(place)
    if size > capacity:
        raise ConfigError(
            f"{what} needs {size / 1e9:,.1f} GB, and {phrase} {capacity / 1e9:,.1f} GB. {remedy}"
        )


@contextlib.contextmanager
def record_estimates() -> Iterator[dict[tuple[str, str], int]]:
    """Yield a dict that gets the bytes which the block requires, by their device and purpose."""
    estimates: dict[tuple[str, str], int] = {}
    token = _ESTIMATES.set(estimates)
    try:
        yield estimates
    finally:
        _ESTIMATES.reset(token)


def get_free_memory(place: str | Path) -> tuple[int, str]:
    """Return the bytes that a device or a folder can hold, and a phrase that introduces them."""
    if isinstance(place, Path):
        existing = next(folder for folder in (place, *place.parents) if folder.exists())
        return shutil.disk_usage(existing).free, f"the disk of {existing} has free"
    if torch.device(place).type == "cuda":
        return torch.cuda.get_device_properties(place).total_memory, f"{place} has"
    return _get_host_memory(), "this machine has"


def _get_host_memory() -> int:
    """Return the bytes of main memory that this process may use."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # A container may have a lower limit.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):  # `ulimit -v` may set one for the process.
        allowed, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        total = total if allowed == psutil.RLIM_INFINITY else min(total, allowed)
    return total
