"""Whether data fits where it is to be kept."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

import psutil
import torch
from torchrl.data import Composite, TensorSpec

from benchmarl.errors import ConfigError


def bytes_of(*specs: TensorSpec | None) -> int:
    return sum(
        bytes_of(*spec.values())
        if isinstance(spec, Composite)
        else spec.shape.numel() * spec.dtype.itemsize
        for spec in specs
        if spec is not None
    )


def require_room(size: int, place: str | Path, *, what: str, remedy: str) -> None:
    """`place` is a device's name, or a folder."""
    if isinstance(place, Path):
        existing = next(folder for folder in (place, *place.parents) if folder.exists())
        room, name = shutil.disk_usage(existing).free, f"the disk of {existing} has free"
    elif torch.device(place).type == "cuda":
        room, name = torch.cuda.get_device_properties(place).total_memory, f"{place} has"
    else:
        room, name = _memory(), "this machine has"
    if size > room:
        raise ConfigError(
            f"{what} needs {size / 1e9:,.1f} GB, and {name} {room / 1e9:,.1f} GB. {remedy}"
        )


def _memory() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # A container may be allowed less.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
