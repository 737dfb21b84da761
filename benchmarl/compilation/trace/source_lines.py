"""Naming the source line that is being traced, for a message or as the key of a decision."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from benchmarl.compilation.trace.unobserved import unobserved

_TRACER_FOLDERS = tuple(
    f"{path}{os.sep}" for path in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
_PACKAGE_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARIES = [
    f"{os.sep}{Path(name)}{os.sep}"
    for name in ("torch", "torchrl", "tensordict", "numpy", "vmas/simulator")
]


def locate_caller() -> str:
    """Return the source line that is being traced, such as "scenario.py:31"."""
    return _locate(traceback.walk_stack(sys._getframe(1)))


def locate_error(error: Exception) -> str:
    """Return the source line of the traced code from which an exception came."""
    return _locate(reversed([*traceback.walk_tb(error.__traceback__)]))


@unobserved
def _locate(stack: Iterable[tuple[FrameType, int]]) -> str:
    """Name the innermost line outside torch and the tracer, and the user's line before it."""
    locations = [(frame.f_code.co_filename, line) for frame, line in stack]
    locations = [
        location for location in locations if not location[0].startswith(_TRACER_FOLDERS)
    ] or locations
    # Beyond the tracer's caller, the stack depends on how the run was started.
    traced = itertools.takewhile(
        lambda location: not location[0].startswith(_PACKAGE_FOLDER), locations
    )
    users = [location for location in traced if not _is_library(location[0])][:1]
    lines = (f"{Path(file).name}:{line}" for file, line in dict.fromkeys([*users, locations[0]]))
    return ", through ".join(lines)


def _is_library(file: str) -> bool:
    return file.startswith(_PACKAGE_FOLDER) or any(part in file for part in _LIBRARIES)
