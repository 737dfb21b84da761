"""A simulated CUDA device, on which unmodified code runs with `device="cuda"` on a CPU build.

Its memory is the host's, so `data_ptr()` is an ordinary address, and its kernels are the CPU's. It
is as strict as a GPU where our code could be wrong:

- Mixing devices raises, as do `.numpy()`, a generator of the wrong device and integer products.
- It has its own generator, whose state is a seed and an offset.
- Sums that a GPU takes with atomics vary in their last bits, unless deterministic algorithms are
  on. Some operations that have no deterministic kernel then raise.
- An index that is out of range makes all later operations fail.
- A non-blocking copy to the host is garbage until the next wait.
- CUDA starts lazily, and cannot be used in a fork of a process that has started it.

It has no CUDA graphs, no cuDNN, and none of a GPU's rounding or speed. Our compiler's kernels run
on it through `support.emulated_cuda`. It cannot be unloaded, so it is for new processes, and
reaches their children too. From the repository's root:

    PYTHONPATH=test python -m support.simulated_gpu python benchmarl/run.py ...
"""

import collections
import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarl.compilation.cache import load_or_build
from support.processes import python

HERE = Path(__file__).parent
LIBRARY_VARIABLE = "SIMULATED_GPU_LIBRARY"
IS_SIMULATED = LIBRARY_VARIABLE in os.environ

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_simulated_gpu = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulated GPU")


def make_environment():
    """Return the environment variables that give a new process the simulated GPU."""
    source, root = HERE / "device.cpp", Path(torch.__file__).parent

    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python", f"-Wl,-rpath,{root}/lib"]

    def build(path):
        subprocess.run(["g++", *flags, source, "-o", path, *libraries], check=True)

    paths = [HERE / "startup", HERE.parents[1], os.environ.get("PYTHONPATH")]
    return {
        LIBRARY_VARIABLE: load_or_build((source.read_text(), flags), build, str),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }


def run_tests_on_simulated_gpu(*arguments):
    """Run pytest on the simulated GPU, and assert that it passes. Skip if there is a GPU."""
    if torch.cuda.is_available() or torch.backends.cuda.is_built():
        pytest.skip("the simulated GPU is for a CPU build of torch")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={Path.cwd() / 'simulated'}"]
    result = python("-m", "pytest", *options, *arguments, env=make_environment())
    assert " passed" in result.stdout, result.stdout


@contextlib.contextmanager
def count_waits():
    """Count the times that the host waits for the simulated GPU.

    Yields:
        A counter of texts such as "item at training/learner.py:12". The line is the innermost one
        of our package, if there is any.
    """
    waits = collections.Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def count(reason):
        frame = sys._getframe()
        while frame and "/benchmarl/" not in frame.f_code.co_filename:
            frame = frame.f_back
        file = frame and frame.f_code.co_filename.rpartition("/benchmarl/")[2]
        waits[reason.decode() + (f" at {file}:{frame.f_lineno}" if frame else "")] += 1

    _get_library().watch_waits(count)
    try:
        yield waits
    finally:
        _get_library().watch_waits(None)


@contextlib.contextmanager
def limit_memory(free_bytes):
    """Shrink the simulated GPU, so that it has room for only `free_bytes` more."""
    set_capacity = sys.modules["simulated_cuda"].set_capacity
    _, capacity = torch.cuda.mem_get_info()
    set_capacity(torch.cuda.memory_allocated() + free_bytes)
    try:
        yield
    finally:
        set_capacity(capacity)


def _get_library():
    return sys.modules["simulated_cuda"].library
