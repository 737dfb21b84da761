"""Building `machine.cpp` for this processor, and loading it as a shared library."""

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
from typing import Any, NamedTuple

import torch

from benchmarl.compilation.cache import Unloadable, cache_folder, load_or_build
from benchmarl.compilation.ir.graph import BackendUnavailable

_SOURCE = Path(__file__).with_name("machine.cpp")
_IS_X86 = platform.machine() == "x86_64"
FLAGS = [
    *("-std=c++20", "-O3", "-shared", "-fPIC"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
    *(("-march=native", "-mprefer-vector-width=512") if _IS_X86 else ()),
    *(("-fopenmp",) if sys.platform == "linux" else ()),
]


class Library:
    """The loaded vector machine: its entry points, its vector width and its opcodes."""

    def __init__(self, path: Path):
        _keep_freed_memory()
        self._loaded = loaded = ctypes.CDLL(str(path))
        loaded.operations.restype = ctypes.c_char_p
        loaded.has_bfloat16.restype = loaded.run.restype = ctypes.c_bool
        loaded.run.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
        self.run = loaded.run
        self.run_routine = loaded.run_routine
        self.run_routine.restype = ctypes.c_bool
        self.run_routine.argtypes = (ctypes.c_void_p, ctypes.c_int64) * 2 + (ctypes.c_int,)
        self.width: int = loaded.width()  # The number of lanes in one SIMD vector.
        self.has_bfloat16: bool = loaded.has_bfloat16()
        self.opcodes = {name: i for i, name in enumerate(loaded.operations().decode().split())}

    def find_function(self, name: str) -> Any:
        """Return an entry point that takes the address of a struct and returns a bool."""
        return ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)((name, self._loaded))


class _CxxCompiler(NamedTuple):
    """The C++ compiler that `CXX` names, or the platform's default."""

    command: tuple[str, ...]
    # The executable's path, size and mtime, which reveal an edited wrapper script. None if missing.
    file: tuple[str, int, int] | None


def library() -> Library:
    """Return the vector machine, which is built on first use and then cached on disk.

    Raises:
        BackendUnavailable: If it can neither be built nor found in the cache.
    """
    loaded = _library_in(cache_folder(), _find_compiler())
    if isinstance(loaded, str):
        raise Unloadable(loaded)
    return loaded


@functools.cache
def _library_in(_: Path, compiler: _CxxCompiler) -> Library | str:
    """Return the library, or the reason why it does not load.

    A failure is returned and not raised so that it is cached too. Otherwise each part of a run
    would build the library again.
    """
    builder = None if compiler.file is None else (*compiler, _read_version(compiler))
    try:
        build = functools.partial(_build, compiler)
        sources = [path.read_bytes() for path in (_SOURCE, *sorted(_SOURCE.parent.glob("*.h")))]
        return load_or_build((sources, FLAGS), build, Library, builder=builder)
    except Unloadable as error:
        return str(error)


def _find_compiler() -> _CxxCompiler:
    try:
        words = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BackendUnavailable(
            f"CXX is {os.environ['CXX']!r}, which cannot be parsed as a command: {error}"
        ) from error
    command = tuple(words or ["clang++" if sys.platform == "darwin" else "g++"])
    if (path := shutil.which(command[0])) is None:
        return _CxxCompiler(command, None)
    status = os.stat(path)
    return _CxxCompiler(command, (os.path.realpath(path), status.st_size, status.st_mtime_ns))


def _read_version(compiler: _CxxCompiler) -> str:
    result = _run([*compiler.command, "--version"])
    return result.stdout or result.stderr


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    # A killed compiler would make the run eager, so a separate session shields it from Ctrl-C.
    # A job scheduler signals every process of a job, hence the second attempt.
    for _ in range(2):
        try:
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=os.environ | {"LC_ALL": "C"},
                start_new_session=True,
            )
        except OSError as error:
            raise BackendUnavailable(f"{command[0]} does not start ({error}); check CXX") from error
        if result.returncode == 0:
            break
    return result


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the system and faulting it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def _build(compiler: _CxxCompiler, path: Path) -> None:
    """Compile `machine.cpp` into a shared library at `path`."""
    name = compiler.command[0]
    if compiler.file is None:
        raise BackendUnavailable(f"there is no C++ compiler ({name}); install one or set CXX")
    link_flags = [f"-L{Path(torch.__file__).with_name('lib')}", "-ltorch_cpu"]
    # A compiler that outlives a killed run must not write into the next run's file.
    temporary = path.with_name(f"{path.name}{os.getpid()}")
    result = _run([*compiler.command, *FLAGS, str(_SOURCE), *link_flags, "-o", str(temporary)])
    if result.returncode == 0 and temporary.exists():
        temporary.replace(path)
        return
    temporary.unlink(missing_ok=True)
    log = path.with_suffix(".log")
    log.write_text(result.stderr)
    raise BackendUnavailable(f"{name} failed (it must support C++20); its output is in {log}")
