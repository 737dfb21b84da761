"""What libraries keep for the whole process, and each run of a group needs its own copy of."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from tensordict import nn as tensordict_nn
from torchrl.envs import exploration_type, set_exploration_type

from benchmarl.environments.vmas.internals import SHARED_RNG_STATES
from benchmarl.rng import GlobalRngs
from benchmarl.subnormals import is_flushing


class _Setting(NamedTuple):
    """A value that can be compared, and is only written if it differs."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(
        functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    )


def _read_precisions() -> tuple[Any, ...]:
    """Return the flags that allow TF32 or bfloat16 in float32 operations."""
    older: list[Any] = []
    for setting in _OLDER_PRECISIONS:
        try:
            older.append(setting.read())
        except RuntimeError:  # It disagrees with the newer flags.
            older.append(None)
    return tuple(older), tuple(setting.read() for setting in _PRECISIONS)


def _write_precisions(flags: tuple[Any, ...]) -> None:
    """Write all of them, since each of these flags also changes later ones."""
    for setting, value in zip(_OLDER_PRECISIONS, flags[0], strict=True):
        if value is not None:
            setting.write(value)
    for setting, value in zip(_PRECISIONS, flags[1], strict=True):
        setting.write("none")  # A flag that has followed a more general one must go on doing so.
        if setting.read() != value:
            setting.write(value)


def _write_warning_filters(filters: list[Any]) -> None:
    # `filterwarnings` would make Python forget which warnings it has shown, at every switch.
    vars(warnings)["filters"][:] = filters


_backends: Any = torch.backends
_OLDER_PRECISIONS = (
    _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute(_backends.cudnn, "allow_tf32"),
)
_PRECISIONS = [
    _attribute(owner, "fp32_precision")
    for owner in (
        *(_backends, _backends.cudnn, _backends.cuda.matmul),
        *(_backends.cudnn.conv, _backends.cudnn.rnn),
        *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
    )
]
# These decide which of torch's kernels an operation uses, and so how it rounds.
_NUMERIC_SETTINGS = (
    _Setting(_read_precisions, _write_precisions),
    _Setting(torch.get_default_dtype, torch.set_default_dtype),
    _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    *(_attribute(_backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *(_attribute(_backends.mkldnn, name) for name in ("enabled", "deterministic")),
    *(
        _Setting(
            getattr(_backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(_backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
    _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
)
_SETTINGS = (
    *_NUMERIC_SETTINGS,
    _Setting(torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
    _Setting(exploration_type, lambda kind: set_exploration_type(kind).__enter__()),
    _Setting(
        functools.partial(tensordict_nn.composite_lp_aggregate, nowarn=True),
        lambda mode: tensordict_nn.set_composite_lp_aggregate(mode).set(),
    ),
    *(_attribute(sys, name) for name in ("stdout", "stderr")),
    *(_attribute(warnings, name) for name in ("formatwarning", "showwarning")),
    _Setting(lambda: list(warnings.filters), _write_warning_filters),
    _Setting(os.getcwd, os.chdir),
)


class ProcessState:
    """The global random generators, the output streams, and the modes of torch and TorchRL."""

    def __init__(self) -> None:
        self._rngs = GlobalRngs()

    def get_state(self) -> tuple[Any, ...]:
        settings = [setting.read() for setting in _SETTINGS]
        return self._rngs.get_state(), list(SHARED_RNG_STATES), settings

    def set_state(self, state: tuple[Any, ...]) -> None:
        rngs, SHARED_RNG_STATES[:], settings = state
        self._rngs.set_state(rngs)
        for setting, value in zip(_SETTINGS, settings, strict=True):
            if setting.read() != value:
                setting.write(value)

    def get_numeric_modes(self) -> Hashable:
        of_thread = is_flushing(), torch.get_num_threads(), torch.is_grad_enabled()
        return of_thread, *(setting.read() for setting in _NUMERIC_SETTINGS)


def find_library_sessions() -> list[str]:
    """Name what the calling run has opened in a library that has one of it for the whole process.

    Our own loggers open none of these, unless `wandb_extra_kwargs` sets `reinit`.
    """
    probes: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "wandb.run": ("wandb", lambda wandb: wandb.run is not None),
        "MLflow's active run": ("mlflow", lambda mlflow: mlflow.active_run()),
        "MLflow's tracking URI": ("mlflow", lambda mlflow: mlflow.is_tracking_uri_set()),
        "pyplot's current figure": ("matplotlib.pyplot", lambda pyplot: pyplot.get_fignums()),
    }
    found = []
    for name, (module, is_open) in probes.items():
        with contextlib.suppress(AttributeError):  # A folder named `wandb` imports as a package.
            if module in sys.modules and is_open(sys.modules[module]):
                found.append(name)
    return found
