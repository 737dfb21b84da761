"""Recognizing that a GPU's memory has run out, and noting what the run was doing at the time.

Code that falls back after an error, such as the tracer, has to let this one through. Otherwise what
a run computes would depend on how much memory other processes hold.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Literal

import torch

Phase = Literal[
    "building",
    "restoring",
    "collecting",
    "storing",
    "training",
    "evaluating",
    "saving",
    "compiling",
]

# Only torch's allocator has an exception class for this. CUDA, cuBLAS, cuDNN and XLA have messages.
_MESSAGES = re.compile(
    r"CUDA (driver )?error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(BLAS|DNN)_STATUS_(ALLOC|\w+_DEVICE_ALLOCATION)_FAILED"
    r"|RESOURCE_EXHAUSTED: Out of memory while trying to allocate"
)


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Return whether `error`, or an error that it was raised from, says that a GPU is full."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and _MESSAGES.search(str(error)):
        return True
    return error.__cause__ not in (None, error) and is_out_of_gpu_memory(error.__cause__)


@contextlib.contextmanager
def note_phase(phase: Phase) -> Iterator[None]:
    """If the GPU's memory runs out in the block, record `phase` on the error."""
    try:
        yield
    except Exception as error:
        if is_out_of_gpu_memory(error):
            vars(error)["_phases"] = [*get_phases(error), phase]
        raise


def get_phases(error: BaseException) -> list[Phase]:
    """Return the phases that were recorded on `error`, from the innermost to the outermost."""
    return vars(error).get("_phases", [])
