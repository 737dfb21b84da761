"""Compiling CUDA source with NVRTC and launching it, through NVIDIA's `cuda-bindings`.

Torch's CUDA builds for Linux install both. This is the only part of the back end that needs a GPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import importlib
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from benchmarl.compilation.backends.cuda.source import BLOCK_SIZE, add_headers
from benchmarl.compilation.cache import load_or_build
from benchmarl.compilation.ir.graph import BackendUnavailable
from benchmarl.gpu_memory import is_out_of_gpu_memory
from benchmarl.torch_internals import clear_cublas_workspaces

# Torch rounds after each operation, so a product is not merged into the sum that follows it.
NVRTC_OPTIONS = ["--std=c++17", "--fmad=false"]


class Driver(Hashable, Protocol):
    """A device that runs our kernels, in the order of their launches and of torch's own."""

    device: torch.device

    def find_kernel(self, source: str, name: str) -> Hashable:
        """Return a kernel, which is the same for equal arguments. `source` needs `add_headers`."""

    def activate(self) -> contextlib.AbstractContextManager:
        """Return the context in which `launch` and `capture` may be called."""

    def launch(self, kernel: Any, blocks: int, replicas: int, arguments: Sequence[int]) -> None:
        """Queue a kernel with a grid of `blocks` by `replicas`. Its arguments have 64 bits each."""

    def capture(self, queue_work: Callable[[], None], *, calls_torch: bool) -> Callable[[], None]:
        """Return a function that queues the same work again. This may run the work, too.

        Raises:
            RuntimeError: If the work cannot be captured, as when it waits for the device.
        """


@functools.cache
def find_driver(device: torch.device) -> Driver:
    """Return the driver of a CUDA device, or raise `BackendUnavailable`."""
    return NvidiaDriver(device)


class NvidiaDriver:
    """The `Driver` of a real GPU. It works in torch's context, and on torch's current stream."""

    def __init__(self, device: torch.device):
        if torch.version.hip:
            raise BackendUnavailable("AMD's GPUs have no compiler back end")
        self.device, self._cuda = device, _import_binding("driver")
        self._architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self._modules: dict[str, Any] = {}
        self._kernels: dict[tuple[str, str], int] = {}
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        with _explain_failure("the CUDA driver does not start"):
            _check(self._cuda.cuInit(0))
            handle = _check(self._cuda.cuDeviceGet(device.index))
            self._context = _check(self._cuda.cuDevicePrimaryCtxRetain(handle))

    def find_kernel(self, source: str, name: str) -> int:
        if (source, name) not in self._kernels:
            with self.activate(), _explain_failure("CUDA does not load our kernels"):
                if source not in self._modules:
                    code = compile_source(source, self._architecture)
                    self._modules[source] = _check(self._cuda.cuModuleLoadData(code))
                found = self._cuda.cuModuleGetFunction(self._modules[source], name.encode())
                self._kernels[source, name] = int(_check(found))
        return self._kernels[source, name]

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            _check(self._cuda.cuCtxPushCurrent(self._context))
            try:
                yield
            finally:
                _check(self._cuda.cuCtxPopCurrent())

    def launch(self, kernel: int, blocks: int, replicas: int, arguments: Sequence[int]) -> None:
        stream = torch.cuda.current_stream(self.device).cuda_stream
        typed = tuple(arguments), (ctypes.c_longlong,) * len(arguments)
        grid, block = (blocks, replicas, 1), (BLOCK_SIZE, 1, 1)
        _check(self._cuda.cuLaunchKernel(kernel, *grid, *block, 0, stream, typed, 0))

    def capture(self, queue_work: Callable[[], None], *, calls_torch: bool) -> Callable[[], None]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        with contextlib.ExitStack() as stack:
            if calls_torch:
                # Libraries set themselves up in their first call, which a capture forbids. And a
                # capture that fails is hard to recover from, so waits are looked for beforehand.
                queue_work()
                with _forbid_waits():
                    queue_work()
                # A graph needs a workspace in its own pool: torch frees any other that it has used
                # as soon as some graph of the same stream is deleted.
                clear_cublas_workspaces()
                stack.callback(clear_cublas_workspaces)
                torch.cuda.empty_cache()  # A capture can neither use nor release cached memory.
            self._capture_stream.wait_stream(current)
            stack.callback(current.wait_stream, self._capture_stream)
            # Graphs run one at a time, and keep nothing in their pool, so they can all share it.
            other = next(iter(self._graphs), None)
            with torch.cuda.stream(self._capture_stream), _capture_into(graph, other):
                queue_work()
        self._graphs.add(graph)
        return graph.replay

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


def compile_source(source: str, architecture: str) -> bytes:
    """Return machine code for an architecture such as "sm_80", from the cache if it is there."""
    nvrtc, source = _import_binding("nvrtc"), add_headers(source)
    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *NVRTC_OPTIONS)]

    def write(path: Path) -> None:
        program = _check(nvrtc.nvrtcCreateProgram(source.encode(), b"benchmarl.cu", 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(_check(nvrtc.nvrtcGetProgramLogSize(program)))
                _check(nvrtc.nvrtcGetProgramLog(program, log))
                (file := path.with_suffix(".log")).write_bytes(log.rstrip(b"\0"))
                raise BackendUnavailable(f"NVRTC failed; its output is in {file}")
            code = bytearray(_check(nvrtc.nvrtcGetCUBINSize(program)))
            _check(nvrtc.nvrtcGetCUBIN(program, code))
            path.write_bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    with _explain_failure("NVRTC does not work"):
        version = nvrtc.nvrtcVersion()[1:]
        return load_or_build((source, options), write, Path.read_bytes, builder=version)


def _import_binding(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise BackendUnavailable(
            "cuda-bindings is missing; install the version for torch's CUDA"
        ) from error


def _check(returned: tuple) -> Any:
    """Return the result of a binding's function, which comes after its status, if it has one."""
    status, *results = returned
    if status:
        raise RuntimeError(status.name)
    return results[0] if results else None


@contextlib.contextmanager
def _explain_failure(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            raise
        raise BackendUnavailable(f"{what} ({str(error).splitlines()[0]})") from error


@contextlib.contextmanager
def _forbid_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _capture_into(
    graph: torch.cuda.CUDAGraph, other: torch.cuda.CUDAGraph | None
) -> Iterator[None]:
    """Capture the block's work, in the memory pool of `other` if there is one."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # Freeing an old graph would invalidate the capture.
            gc.disable()
            stack.callback(gc.enable)
        pool = None if other is None else other.pool()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield
