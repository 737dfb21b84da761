"""A driver for the CUDA back end that needs no GPU. It builds the kernels' own text with g++.

All of the host's side is the product's: buffers, frames, the order of launches, and fallbacks. Only
`backends/cuda/driver.py` is replaced.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import subprocess
from pathlib import Path

import torch

from benchmarl.compilation.backends import selection
from benchmarl.compilation.backends.cuda.source import BLOCK_SIZE, add_headers
from benchmarl.compilation.cache import load_or_build
from benchmarl.compilation.ir.graph import find_instances
from benchmarl.compilation.trace.unobserved import unobserved
from benchmarl.torch_internals import FastDispatchMode, disable_dispatch_modes, get_schema

ORDERS = ["forward", "scattered"]
_HEADER = Path(__file__).with_suffix(".h").read_text()
_COMMAND = ["g++", "-std=c++17", "-O0", "-ffp-contract=off", "-shared", "-fPIC", "-pipe"]


class EmulatedDriver:
    """Runs kernels on tensors in the host's memory.

    Attributes:
        order: The order in which a launch's threads run, from `ORDERS`.
        sources: The source of every kernel that was asked for.
        launches: The number of launches so far.
        most_replicas: The largest number of runs that have shared a launch.
        captures: For each capture so far, whether it has succeeded.
    """

    def __init__(self, device="cpu", order="forward"):
        self.device, self.order = torch.device(device), order
        self.sources, self.launches, self.most_replicas, self.captures = {}, 0, 0, []
        self._capture, self._is_active = None, False

    def find_kernel(self, source, name):
        self.sources[source] = None
        library = _build(source)
        return library, ctypes.cast(getattr(library, name), ctypes.c_void_p).value

    @contextlib.contextmanager
    def activate(self):
        was_active, self._is_active = self._is_active, True
        try:
            yield
        finally:
            self._is_active = was_active

    def launch(self, kernel, blocks, replicas, arguments):
        assert self._is_active and 0 < blocks < 2**31 and 0 < replicas < 2**16
        run = functools.partial(self._run, kernel, blocks, replicas, tuple(arguments))
        run() if self._capture is None else self._capture.work.append(run)

    def capture(self, queue_work, *, calls_torch):
        """Record launches and torch's operations. As on a GPU, a replay runs none of the Python."""
        capture = self._capture = _Capture()
        self.captures.append(False)
        try:
            with disable_dispatch_modes(), capture:
                queue_work()
        finally:
            self._capture = None
        self.captures[-1] = True
        return capture

    def _run(self, kernel, blocks, replicas, arguments):
        self.launches += 1
        self.most_replicas = max(self.most_replicas, replicas)
        (library, address), count = kernel, blocks * replicas * BLOCK_SIZE
        steps = [1] if self.order == "forward" else itertools.count(int(count * 0.618))
        step = next(step for step in steps if math.gcd(step, count) == 1)
        numbers = map(ctypes.c_int64, (address, blocks, replicas, BLOCK_SIZE, step))
        library.launch(*numbers, (ctypes.c_int64 * len(arguments))(*arguments))


class _Capture(FastDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        is_index = func.overloadpacket is torch.ops.aten.index
        if (waits and not is_index) or "check_errors" in func.__name__:
            raise RuntimeError(f"{func} waits for the device")
        call = functools.partial(func, *args, **(kwargs or {}))
        result = call()

        def repeat():
            for old, new in zip(
                *(find_instances(torch.Tensor, x) for x in (result, call())), strict=True
            ):
                old.copy_(new)

        if get_schema(func).is_mutable:
            self.work.append(call)
        elif not (func.is_view or func.__name__.startswith(("_unsafe_view", "empty", "new_empty"))):
            self.work.append(repeat)
        return result

    @torch.no_grad()
    def __call__(self):
        for step in self.work:
            step()


@functools.cache
def _build(source):
    text = _HEADER + add_headers(source)

    def write(path):
        command = [*_COMMAND, "-x", "c++", "-", "-o", path]
        built = subprocess.run(command, input=text, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr[:3000]

    return load_or_build((text, _COMMAND), write, lambda path: ctypes.CDLL(str(path)))


def emulate_on_cpu(monkeypatch, order="forward"):
    """Compile graphs on the CPU with the CUDA back end, and return its driver."""
    driver = EmulatedDriver(order=order)
    monkeypatch.setattr(selection, "select_driver", unobserved(lambda devices: driver))
    return driver
