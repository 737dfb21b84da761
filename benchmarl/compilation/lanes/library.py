"""The machine's C++, compiled for this processor and loaded."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from benchmarl.compilation.cache import cache_folder, cached
from benchmarl.compilation.graph import Unavailable

_SOURCE = Path(__file__).with_name("machine.cpp")
_IS_X86 = platform.machine() == "x86_64"
_FLAGS = [
    *("-std=c++20", "-O3", "-shared", "-fPIC"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
    *(("-march=native", "-mprefer-vector-width=512") if _IS_X86 else ()),
    *(("-fopenmp",) if sys.platform == "linux" else ()),
]


class Library:
    def __init__(self, path: Path):
        _keep_freed_memory()
        loaded = ctypes.CDLL(str(path))
        loaded.operations.restype = ctypes.c_char_p
        loaded.has_bfloat16.restype = loaded.run.restype = loaded.run_chains.restype = ctypes.c_bool
        loaded.run.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
        loaded.run_chains.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
        self.run, self.run_chains = loaded.run, loaded.run_chains
        self.width: int = loaded.width()  # Lanes in a vector.
        self.has_bfloat16: bool = loaded.has_bfloat16()
        self.codes = {name: i for i, name in enumerate(loaded.operations().decode().split())}


def library() -> Library:
    return _library_in(cache_folder())


@functools.cache
def _library_in(_: Path) -> Library:
    return cached((_SOURCE.read_text(), _FLAGS), _build, Library)


def _keep_freed_memory() -> None:
    """glibc gives a batch's memory back to the system, and gets it again page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def _build(path: Path) -> None:
    compiler = shlex.split(
        os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    )
    if shutil.which(compiler[0]) is None:
        raise Unavailable(f"there is no C++ compiler ({compiler[0]}); install one or set CXX")
    of_torch = [f"-L{Path(torch.__file__).with_name('lib')}", "-ltorch_cpu"]
    # A compiler that outlives a killed run must not write into the next run's file.
    own = path.with_name(f"{path.name}{os.getpid()}")
    command = [*compiler, *_FLAGS, str(_SOURCE), *of_torch, "-o", str(own)]
    # A session of its own keeps Ctrl-C from it, which would turn a compiled run into a plain
    # one. A scheduler signals every process of a job, hence the second attempt.
    for _ in range(2):
        result = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if result.returncode == 0:
            own.replace(path)
            return
    log = path.with_suffix(".log")
    log.write_text(result.stderr)
    raise Unavailable(f"{compiler[0]} failed, and needs C++20; its output is in {log}")
