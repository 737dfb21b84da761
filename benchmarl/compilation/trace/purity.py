"""Which code is trusted, and which built-in functions and types are known to be pure.

Python code can be observed as it runs. Code written in C cannot, so it has to be known here.
"""

from __future__ import annotations

import array
import collections
import datetime
import decimal
import enum
import functools
import importlib.util
import io
import operator
import os
import pathlib
import random
import re
import struct
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarl.provenance import (
    PACKAGE,
    cached_by_class,
    is_library_file,
    is_shipped_file,
    source_file,
)
from benchmarl.torch_internals import ScriptObject


class Origin(enum.Enum):
    """Where a piece of Python code comes from."""

    USER = enum.auto()  # All other code, including that of unknown libraries.
    SHIPPED = enum.auto()  # This package's own files, outside the compiler.
    LIBRARY = enum.auto()  # A library that is trusted to keep nothing but caches of its own.
    STDLIB = enum.auto()
    TRACER = enum.auto()  # The compiler's own files.
    IMPORT = enum.auto()  # Python's import machinery.


# VMAS's scenarios are not on this list: they are observed just like a user's.
_TRUSTED_FOLDERS = (
    "numpy",
    "pyvers",
    "tensordict",
    "torch",
    "torch_geometric",
    "torchrl",
    "vmas/simulator",
)
# Functions of trusted libraries that reach files, or the state of a random generator.
_IMPURE_LIBRARY_FILES = {torch.random.__file__, torch.serialization.__file__}
_IMPURE_LIBRARY_FILES.add(torch.cuda.random.__file__)

_PURE_MODULES = {
    *("_abc", "_bisect", "_collections", "_datetime", "_decimal", "_functools", "_hashlib"),
    *("_heapq", "_json", "_operator", "_sre", "_statistics", "_string", "_struct", "_typing"),
    *("_weakref", "array", "builtins", "cmath", "collections", "datetime", "decimal"),
    *("functools", "itertools", "math", "operator", "re", "types", "typing", "weakref"),
    *("numpy", "tensordict", "torch", "torchrl"),
}
_PURE_FUNCTIONS = {os.fspath, sys.exc_info, sys.intern, threading.get_ident}
_LOCKS = type(threading.Lock()), type(threading.RLock())
_CLOCK, _FILES, _RANDOM = "reads the clock", "uses a file", "draws from a random stream"
_OUTSIDE = "reaches outside the program"
# The effects of whole built-in modules, and of the impure functions in otherwise pure modules.
_EFFECTS_OF_MODULES = {
    **dict.fromkeys(("_io", "io", "mmap"), _FILES),
    **dict.fromkeys(("_posixsubprocess", "_queue", "_socket", "_sqlite3", "posix"), _OUTSIDE),
    "time": _CLOCK,
    "_random": _RANDOM,
}
_EFFECTS_OF_FUNCTIONS = {
    **dict.fromkeys(("now", "today", "utcnow"), _CLOCK),
    **dict.fromkeys(("dump", "from_file", "fromfile", "tofile"), _FILES),
    **dict.fromkeys(("breakpoint", "input", "print"), _OUTSIDE),
    **dict.fromkeys(("__import__", "eval", "exec", "globals"), "can reach any value"),
}

RANDOM_GENERATORS = (
    np.random.BitGenerator,
    np.random.Generator,
    np.random.RandomState,
    np.random.SeedSequence,
    random.Random,
    torch.Generator,
)
# Instances never change, and equal ones can stand for each other.
IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...)),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, pathlib.PurePath),
    *(np.dtype, np.generic, re.Pattern, torch.device, torch.dtype, torch.Size),
)
# Built-in types that hold no state, or none that a `Snapshot` cannot read.
_TRANSPARENT = (
    *(object, dict, list, set, tuple, frozenset, collections.deque, bytearray, array.array),
    *(BaseException, types.SimpleNamespace, types.GenericAlias, types.UnionType, struct.Struct),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.CodeType),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller, weakref.ref),
    type(vars(collections.namedtuple("_", "field"))["field"]),
    *IMMUTABLE,
    *_LOCKS,
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Bits of a class's `__flags__`.


@functools.cache
def origin_of_file(file: str) -> Origin:
    """Classify a source file."""
    if file.startswith("<frozen "):
        return Origin.IMPORT if file.startswith("<frozen importlib") else Origin.STDLIB
    path = Path(file).resolve()
    if is_shipped_file(file):
        is_tracer = path.is_relative_to(PACKAGE / "compilation")
        return Origin.TRACER if is_tracer else Origin.SHIPPED
    if any(map(path.is_relative_to, _find_trusted_folders())):
        return Origin.LIBRARY
    # This module patches `typing`, which calls it only while its caches are cold. That must not
    # make a restored run, in its new process, compile less than one that never stopped.
    if path.name == "typing_extensions.py" and is_library_file(file):
        return Origin.STDLIB
    is_in_stdlib = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return Origin.STDLIB if is_in_stdlib and "site-packages" not in path.parts else Origin.USER


def file_of_code(code: types.CodeType, namespace: dict[str, Any]) -> str:
    """Return the file that `code` counts as coming from, given its globals.

    Code without a file, such as a dataclass's `__init__` or a function that cloudpickle has sent to
    a worker, belongs to its module's file.
    """
    if namespace.get("_tuple_new") is tuple.__new__:  # The constructor of a named tuple.
        return collections.__file__
    file = code.co_filename
    is_nameless = file.startswith("<") and not file.startswith("<frozen ")
    return (namespace.get("__file__") or file) if is_nameless else file


def origin_of_code(code: types.CodeType, namespace: dict[str, Any]) -> Origin:
    """Classify a function's code, given its globals."""
    return origin_of_file(file_of_code(code, namespace))


@cached_by_class
def origin_of(class_or_module: Any) -> Origin:
    """Classify a class or a module. One that is built into the interpreter is `STDLIB`."""
    file = source_file(class_or_module)
    return Origin.STDLIB if file is None else origin_of_file(file)


def is_impure_library_code(code: types.CodeType) -> bool:
    """Return whether `code` is one of torch's functions for files or for random states."""
    return code.co_filename in _IMPURE_LIBRARY_FILES


def find_known_effect(function: Any) -> str | None:
    """Describe how a built-in function reaches outside its arguments, if it is known to."""
    owner = function.__self__
    if function in _PURE_FUNCTIONS or type(owner) in (io.StringIO, io.BytesIO):
        return None
    module, name = _find_defining_module(function), function.__name__
    effect = _EFFECTS_OF_MODULES.get(module)
    if module in _PURE_MODULES:
        effect = _EFFECTS_OF_FUNCTIONS.get(name)
    return effect and f"calls {name}(), which {effect}"


def find_possible_effect(function: Any) -> str | None:
    """Describe why a built-in function cannot be skipped, unless it is known to be pure."""
    owner, name = function.__self__, function.__name__
    if isinstance(owner, RANDOM_GENERATORS):
        return f"calls {name}(), which {find_hidden_effect(type(owner))}"
    is_pure = _find_defining_module(function) in _PURE_MODULES or function in _PURE_FUNCTIONS
    if is_pure or type(owner) in _LOCKS:
        return find_known_effect(function)
    return find_known_effect(function) or f"calls {name}(), which may have side effects"


@cached_by_class
def find_hidden_effect(cls: type) -> str | None:
    """Describe what using an instance does, if its state cannot be read from its attributes."""
    if issubclass(cls, RANDOM_GENERATORS):
        return "draws from a generator of its own, or from Python's or NumPy's random stream"
    base = next(filter(is_built_in, cls.__mro__))
    if base is object or issubclass(base, _TRANSPARENT[1:]):
        return None
    if issubclass(cls, io.IOBase):
        return _FILES
    if issubclass(cls, Iterator):
        return f"advances an iterator ({cls.__name__})"
    is_library_value = origin_of(base) is Origin.LIBRARY and base is not ScriptObject
    return None if is_library_value else f"uses a {cls.__name__}, whose state cannot be guarded"


def find_constructor_effect(cls: type) -> str | None:
    """Describe why calling a class that is written in C cannot be left out of a step."""
    if cls is np.datetime64:
        return "uses datetime64, which can read the clock"
    if not is_built_in(cls) or cls in _LOCKS or _top_level(cls.__module__) in _PURE_MODULES:
        return None
    return f"uses {cls.__name__}, which may have side effects"


def is_built_in(cls: type) -> bool:
    """Return whether the class is written in C and its instances hold more than attributes."""
    is_in_python = cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE
    if is_in_python:
        return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls is object or cls.__basicsize__ > object.__basicsize__


def _find_defining_module(function: Any) -> str:
    """Return the top-level module of a built-in function, or of a built-in method's class."""
    module, owner = function.__module__, function.__self__
    if module is None:
        bases = [*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__]
        definers = (cls for cls in bases if function.__name__ in vars(cls) and is_built_in(cls))
        module = next(definers, type(owner)).__module__
    return _top_level(module)


def _top_level(module: object) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _find_trusted_folders() -> list[Path]:
    folders = []
    for name in _TRUSTED_FOLDERS:
        package, _, inside = name.partition("/")
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            folders.append(Path(spec.origin).resolve().parent / inside)
    return folders
