"""Compiling a JAX function, and keeping the result in our cache of compiled code.

JAX has a cache of its own, but switching it on would affect all of the user's JAX code. The key
here is the traced program itself, so a changed or patched simulator never gets stale code.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable

from benchmarl.compilation.cache import load_or_build
from benchmarl.compilation.ir.graph import BackendUnavailable
from benchmarl.environments.jaxmarl.internals import get_cpu_device

BatchedFunction = Callable[..., Sequence[Any]]

# XLA hands sums to a library of kernels for neural networks. SMAX's sums are so short that this
# takes half of a step's time.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}
# Otherwise XLA scatters with atomic additions, and chooses kernels by timing them.
_GPU_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


def compile_with_cache(
    function: BatchedFunction, arguments: Sequence[Any], n_threads: int
) -> BatchedFunction:
    """Compile `function` for arrays with the shapes and dtypes of `arguments`.

    Only code for the CPU is cached, and runs on `n_threads` threads. Without a usable cache, the
    same code is compiled anew.
    """
    if jax.default_backend() != "cpu":
        return compile_for_device(function, arguments, jax.local_devices()[0])
    device = get_cpu_device(n_threads)
    lowered = _lower(function, arguments, device)

    def write(path: Path) -> None:
        path.write_bytes(serialize_executable.serialize(_compile_for_cpu(lowered))[0])

    def read(path: Path) -> jax.stages.Compiled:
        return serialize_executable.deserialize_and_load(
            path.read_bytes(),
            lowered.in_tree,
            lowered.out_tree,
            backend=device.client,
            execution_devices=[device],
        )

    if not jax.config.jax_compilation_cache_dir:  # Otherwise the user's own cache has this job.
        identity = lowered.as_text(), n_threads, _describe_compiler()
        with contextlib.suppress(BackendUnavailable, NotImplementedError):
            return load_or_build(identity, write, read)
    return _compile_for_cpu(lowered)


def compile_for_device(
    function: BatchedFunction, arguments: Sequence[Any], device: Any
) -> BatchedFunction:
    """Compile `function` for one of JAX's own devices, so that its results are repeatable."""
    with jax.default_matmul_precision("highest"):  # On a GPU, the default is TF32.
        lowered = _lower(function, arguments, device)
    if device.platform == "cpu":
        return _compile_for_cpu(lowered)
    return lowered.compile(_GPU_OPTIONS)


def _lower(function: BatchedFunction, arguments: Sequence[Any], device: Any) -> jax.stages.Lowered:
    sharding = jax.sharding.SingleDeviceSharding(device)
    return jax.jit(function, in_shardings=sharding, out_shardings=sharding).lower(*arguments)


def _compile_for_cpu(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    try:
        return lowered.compile(_CPU_OPTIONS)
    except jax.errors.JaxRuntimeError:  # This version of XLA lacks the option.
        return lowered.compile()


def _describe_compiler() -> tuple[Any, ...]:
    """Return what decides the compiled code, apart from the program and the processor."""
    names = sorted(name for name in jax.config.values if "optimiz" in name or "fitting" in name)
    settings = [(name, jax.config.values[name]) for name in names]
    return jax.__version__, jaxlib.__version__, _CPU_OPTIONS, settings, os.environ.get("XLA_FLAGS")
