"""Treating subnormal floats as zero in torch's kernels, so that speed does not depend on values.

A float32 below 1.2e-38 is subnormal, and many processors take a hundred times as long to multiply
one. Gradients get that small when a policy's standard deviation collapses, and Adam's moments do
whenever a gradient stays at zero.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

_FENV_BYTES = 128  # This is more than C's `fenv_t` takes on any platform.


@contextlib.contextmanager
def flush_subnormals(enabled: bool = True) -> Iterator[bool]:
    """Set on this thread and on all of torch's whether subnormals count as zero, inside the block.

    It yields whether they did before. It does nothing where torch's threads are not OpenMP's.
    """
    was_enabled = is_flushing()
    if was_enabled == enabled or _load_torch_library() is None:
        yield was_enabled
        return
    threads = torch.get_num_threads()
    _set_flushing(enabled, threads)
    try:
        yield was_enabled
    finally:
        _set_flushing(was_enabled, max(threads, torch.get_num_threads()))


def is_flushing() -> bool:
    """Return whether subnormals count as zero on this thread."""
    return sys.float_info.min / 2 == 0


def _set_flushing(enabled: bool, threads: int) -> None:
    torch.set_flush_denormal(enabled)  # This affects only the calling thread.
    if threads > 1 and (library := _load_torch_library()):
        environment = ctypes.create_string_buffer(_FENV_BYTES)
        library.fegetenv(environment)
        library.GOMP_parallel(library.fesetenv, environment, threads, 0)


@functools.cache
def _load_torch_library() -> ctypes.CDLL | None:
    """Return libtorch, whose dependencies include the OpenMP library that has its threads."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    except OSError:
        return None
    return library if hasattr(library, "GOMP_parallel") else None
