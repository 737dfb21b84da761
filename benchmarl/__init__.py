"""Exact, fast and honest benchmarks for multi-agent reinforcement learning."""

import importlib
from types import ModuleType

from benchmarl.catalog import register_schemas

__version__ = "0.1.0"

_SUBMODULES = {
    "algorithms",
    "benchmark",
    "environments",
    "eval_results",
    "experiment",
    "models",
    "reporting",
    "utils",
}

register_schemas()


def __getattr__(name: str) -> ModuleType:
    # They import torch, which `--help` should not wait for.
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
