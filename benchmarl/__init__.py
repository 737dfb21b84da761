"""Exact, fast and honest benchmarks for multi-agent reinforcement learning."""

import importlib
from typing import Any

from benchmarl.startup import warn_if_unsupported

warn_if_unsupported()  # Before any import that may fail there.

from benchmarl.configuration.registry import register_schemas  # noqa: E402
from benchmarl.provenance import remember_script  # noqa: E402

__version__ = "0.1.0"

_SUBMODULES = {
    "algorithms",
    "benchmark",
    "crossplay",
    "environments",
    "eval_results",
    "experiment",
    "models",
    "policies",
    "reporting",
    "tuning",
    "utils",
}
_FUNCTIONS = {
    "load_policy": "saved_runs.loading",
    "evaluate_checkpoint": "evaluation.evaluate_checkpoint",
}

remember_script()
register_schemas()


def __getattr__(name: str) -> Any:
    # They import torch, which `--help` should not wait for.
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
