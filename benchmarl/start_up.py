"""Importing torch and its kin quickly, in a process that is ours."""

from __future__ import annotations

import gc
import importlib
import sys


def preload(module: str) -> None:
    """The garbage collector would spend seconds on their objects, now and again at exit."""
    if module in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()
