"""Tell whether code is *shipped* with this package, belongs to a *library*, or is the *user's*.

The compiler and checkpoints trust shipped code, which is tested, and inspect the user's code more
closely. The answer depends on the file that the code was compiled from, never on a module's name,
so a user's class behaves the same wherever it is placed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import json
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

PACKAGE = Path(__file__).resolve().parent
# The list of this package's source files. A file that a user adds to the package's folders, such as
# a new algorithm, is not on it, and so is treated as the user's code.
MANIFEST = PACKAGE / "shipped_files.txt"
# These count as libraries even if they were installed from a local folder or from git.
CORE_LIBRARIES = ("numpy", "tensordict", "torch", "torchrl", "vmas")

# Flags of a class. One that is written in Python is a heap type, and is not immutable.
_HEAP_TYPE = 1 << 9
IMMUTABLE_TYPE = 1 << 8

# For each source file that was read, the spec or loader of its module then, and its bytes.
_FIRST_READINGS: dict[str, tuple[Any, bytes]] = {}


def cached_by_class(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Cache a function of a class, within a bound, since a program may keep creating classes."""
    return functools.lru_cache(maxsize=4096)(function)


@functools.cache
def is_shipped_file(file: str) -> bool:
    """Return whether `file` is one of this package's own source files."""
    return Path(file).resolve() in _list_shipped_files()


@functools.cache
def is_library_file(file: str) -> bool:
    """Return whether `file` belongs to Python or a library, and not to a project of the user's."""
    if file.startswith("<frozen "):
        return True
    path = Path(file).resolve()
    if path.is_relative_to(PACKAGE):
        return False
    if is_core_library_file(file):
        return True
    return (
        any(map(path.is_relative_to, _list_library_folders())) and path not in _list_project_files()
    )


@functools.cache
def is_core_library_file(file: str) -> bool:
    """Return whether `file` belongs to one of the `CORE_LIBRARIES`."""
    return any(map(Path(file).resolve().is_relative_to, _list_core_library_folders()))


def is_core_library_method(method: Any) -> bool:
    """Return whether `method` is a bound method of a core library, and so has not been patched."""
    return inspect.ismethod(method) and is_core_library_file(source_file(method) or "<unknown>")


def is_user_file(file: str) -> bool:
    """Return whether `file` is neither this package's nor a library's, like a notebook's cell."""
    return not (is_shipped_file(file) or is_library_file(file))


def is_shipped(code: Any) -> bool:
    """Return whether a class, function, method or module is defined in this package's files."""
    file = source_file(code)
    return file is not None and is_shipped_file(file)


def is_user_code(code: Any) -> bool:
    """Return whether a class, function, method or module is the user's."""
    file = source_file(code)
    return file is not None and is_user_file(file)


def source_file(code: Any) -> str | None:
    """Return the file that defines `code`, or None if it is built into the interpreter.

    For an instance, this is the file of its class. The result is "<unknown>", which counts as the
    user's, for a class that cannot be found in its module.
    """
    while isinstance(code, functools.partial):
        code = code.func
    code = getattr(code, "__func__", code)
    if inspect.isfunction(code):
        return code.__code__.co_filename
    if inspect.ismodule(code):
        return vars(code).get("__file__") or ("<unknown>" if code.__spec__ is None else None)
    if inspect.isroutine(code):
        return None
    cls = code if isinstance(code, type) else type(code)
    if not cls.__module__:  # VMAS loads a scenario's file as a module without a name.
        methods = filter(inspect.isfunction, vars(cls).values())
        return next((method.__code__.co_filename for method in methods), "<unknown>")
    module = sys.modules.get(cls.__module__)
    if module is None:
        is_written_in_python = cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & IMMUTABLE_TYPE
        return "<unknown>" if is_written_in_python else None
    file = vars(module).get("__file__")
    if file is None:
        return "<unknown>" if cls.__module__ == "__main__" or module.__spec__ is None else None
    # `type(...)` and `make_dataclass` name the module that called them, which may be a library's.
    # In a sweep's worker, a script's class names the worker's own `__main__`.
    is_borrowed = cls.__module__ in ("abc", "types", "__main__", "__mp_main__")
    is_misnamed = (
        is_borrowed and vars(module).get(cls.__name__) is not cls and not is_user_file(file)
    )
    return "<unknown>" if is_misnamed else file


def find_script() -> str | None:
    """Return the file of the user's script that Python was started with, if there is one."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return file if isinstance(file, str) and file.endswith(".py") and is_user_file(file) else None


def read_as_imported(file: str, namespace: Mapping[str, Any]) -> bytes:
    """Return the source of the module with these variables, as this process has first read it.

    A later edit does not change what runs, unless the module is reloaded. It then has a new spec.
    """
    loading = namespace.get("__spec__") or namespace.get("__loader__")
    if loading is None or _FIRST_READINGS.get(file, (None,))[0] is not loading:
        _FIRST_READINGS[file] = loading, Path(file).read_bytes()
    return _FIRST_READINGS[file][1]


def remember_script() -> None:
    """Read the script now. While torch loads, the user may edit it for the next run."""
    main = sys.modules.get("__main__")
    if str(file := getattr(main, "__file__", "")).endswith(".py"):
        with contextlib.suppress(OSError):
            read_as_imported(file, vars(main))


@functools.cache
def _list_shipped_files() -> frozenset[Path]:
    return frozenset(PACKAGE / name for name in MANIFEST.read_text().split())


@functools.cache
def _list_core_library_folders() -> list[Path]:
    specs = map(importlib.util.find_spec, CORE_LIBRARIES)
    return [Path(spec.origin).resolve().parent for spec in specs if spec and spec.origin]


@functools.cache
def _list_library_folders() -> list[Path]:
    """Return the folders of the standard library and of installed packages."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return [Path(folder).resolve() for folder in folders]


@functools.cache
def _list_project_files() -> frozenset[Path]:
    """Return the files of the packages that were installed from a folder or from git (PEP 610)."""
    files: set[Path] = set()
    for folder in _list_library_folders():
        for record in folder.glob("*.dist-info/direct_url.json"):
            if json.loads(record.read_bytes()).keys() & {"dir_info", "vcs_info"}:
                listed = metadata.Distribution.at(record.parent).files or ()
                files.update(Path(os.path.normpath(folder / name)) for name in listed)
    return frozenset(files)
