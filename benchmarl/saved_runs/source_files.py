"""Collect the user's source files that a run has reached, under the names that import them.

They are the script, the files in which the fingerprint has found code, and those of the user's
loaded modules that these import. Together they can be imported from another folder.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import linecache
import os
import re
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import psutil

from benchmarl.fingerprint.code_digests import is_compiled_from
from benchmarl.provenance import find_script, is_user_file, read_as_imported

# A module with such a name holds keys, and no part of a method.
_CREDENTIALS = re.compile(r"(.*/)?_?(my_|local_)?(secrets?|credentials?|api_keys?|passwords?)\.py")
_Namespace = Mapping[str, Any]


class SourceFile(NamedTuple):
    """One of the user's source files.

    Attributes:
        path: Where it was loaded from.
        content: Its bytes, as they were when this process first read them.
        is_script: Whether it is the script that Python was started with.
        is_edited: Whether it had been edited between its import and that reading.
    """

    path: str
    content: bytes
    is_script: bool = False
    is_edited: bool = False


def collect_source_files(
    reached: Iterable[str], functions: Iterable[types.CodeType] = ()
) -> dict[str, SourceFile]:
    """Return the run's source files by name, such as `my_package/rewards.py`, the script first.

    Args:
        reached: The files in which the run's code is defined. Those of libraries are left out.
        functions: The code of the user's functions in them, which shows whether they were edited.
    """
    script = find_script()
    pending = [*filter(None, [script]), *sorted(filter(is_user_file, reached))]
    namespaces = _index_modules() if pending else {}
    functions, found, seen = list(functions), dict[str, SourceFile](), set[str]()
    while pending:
        if (path := pending.pop(0)) in seen:
            continue
        seen.add(path)
        namespace = namespaces.get(path, {})
        name = _choose_name(path, namespace)
        if _CREDENTIALS.fullmatch(name) or (content := _read(path, namespace)) is None:
            continue
        if name in found and os.path.realpath(found[name].path) == os.path.realpath(path):
            continue
        while name in found:  # Two files that were loaded by their paths may have one name.
            name = f"other/{name}"
        own = [code for code in functions if code.co_filename == path]
        found[name] = SourceFile(path, content, path == script, _is_edited(path, content, own))
        pending += _list_imported_files(content, namespace)
    return found


def _index_modules() -> dict[str, _Namespace]:
    """Return the variables of each loaded module, by its file."""
    namespaces = map(_get_namespace, list(sys.modules.values()))
    return {each["__file__"]: each for each in namespaces if isinstance(each.get("__file__"), str)}


def _get_namespace(module: Any) -> _Namespace:
    """Return a module's variables. `vars` would make a lazy module load itself."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _choose_name(path: str, namespace: _Namespace) -> str:
    """Return the relative path under which a file is imported, or else its base name."""
    module = getattr(namespace.get("__spec__"), "name", "")
    if not all(map(str.isidentifier, module.split("."))):
        stem = os.path.basename(path).removesuffix(".py")
        return re.sub(r"[^\w. -]", "_", stem) + ".py"
    return module.replace(".", "/") + ("/__init__.py" if "__path__" in namespace else ".py")


def _read(path: str, namespace: _Namespace) -> bytes | None:
    """Return the source of a file or of a notebook's cell, or None if there is none."""
    if path.endswith(".py"):
        with contextlib.suppress(OSError):
            return read_as_imported(path, namespace)
    return None if os.path.exists(path) else "".join(linecache.getlines(path)).encode() or None


def _is_edited(path: str, content: bytes, functions: list[types.CodeType]) -> bool:
    """Return whether a file was saved while this process ran, and lacks a loaded function."""
    with contextlib.suppress(OSError):
        # The start of a process is known only to about a second.
        if functions and os.path.getmtime(path) > psutil.Process().create_time() - 2:
            return not all(is_compiled_from(code, content) for code in functions)
    return False


def _list_imported_files(content: bytes, namespace: _Namespace) -> Iterator[str]:
    """Yield the files of the user's loaded modules that a file imports, and of its packages."""
    own = getattr(namespace.get("__spec__"), "name", "")
    for imported in (own, *_parse_imports(content)):
        with contextlib.suppress(ImportError):
            parts = importlib.util.resolve_name(imported, namespace.get("__package__")).split(".")
            for length in range(1, len(parts) + 1):
                file = _get_namespace(sys.modules.get(".".join(parts[:length]))).get("__file__")
                if isinstance(file, str) and is_user_file(file):
                    yield file


@functools.lru_cache(maxsize=256)
def _parse_imports(content: bytes) -> list[str]:
    """Return the modules that a file's imports may name. A relative name begins with dots."""
    names = []
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                prefix = "." * node.level + (f"{node.module}." if node.module else "")
                names += [prefix + alias.name for alias in node.names]
    return names
