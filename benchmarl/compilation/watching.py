"""The Python values that a trace may have frozen, in a form that can be compared."""

from __future__ import annotations

import collections
import enum
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from benchmarl.compilation.recorder import Untraceable

# We trust their helper objects to hold only caches.
_LIBRARIES = {"builtins", "numpy", "tensordict", "torch", "torchrl", "typing", "vmas"}
# We trust their functions and classes not to be patched.
_FIXED_CODE = {*_LIBRARIES, *sys.stdlib_module_names, "benchmarl"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic)
_CACHES = {"_cache", "_last_op", "_param_maps"}


def fingerprint(values: Iterable[Any], known: Iterable[Any] = ()) -> list:
    """Changes when an attribute, class attribute, global or closure under `values` does.

    A tensor counts by its identity, since a graph reads its content afresh. Objects in
    `known` are watched by someone else.
    """
    seen = {id(value) for value in known}
    result: list = []
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN):
            result.append(value)
        elif id(value) not in seen:
            seen.add(id(value))
            result.append(_identity(value))
            pending.extend(_parts(value))
    return result


def refuse_hooks(module: nn.Module) -> None:
    """A hook is there for its side effects, which a graph would not have."""
    for part in module.modules():
        hooks = (part._forward_hooks, part._forward_pre_hooks, part._backward_hooks)
        if any(_package(hook) not in _LIBRARIES for table in hooks for hook in table.values()):
            raise Untraceable(f"a {type(part).__name__} has a hook")


def _identity(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), value.data_ptr(), value.requires_grad
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return value.__code__ if isinstance(value, types.FunctionType) else type(value)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value.keys()
        yield from value.values()
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from value
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, types.FunctionType):
        if _package(value) not in _FIXED_CODE:
            yield from _outside_values(value)
    elif isinstance(value, type):
        if _package(value) not in _FIXED_CODE:
            yield from value.__bases__
            yield from (item for name, item in vars(value).items() if name != "__annotations__")
    elif isinstance(value, nn.Module) or _package(type(value)) not in _LIBRARIES:
        yield type(value)
        attributes = getattr(value, "__dict__", {})
        yield from (item for name, item in attributes.items() if name not in _CACHES)
        yield from (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))


def _outside_values(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            yield cell.cell_contents
    names = list(_names(function.__code__))
    for name in names:
        value = function.__globals__.get(name)
        if not isinstance(value, types.ModuleType):
            yield value
        elif value.__name__.partition(".")[0] not in _FIXED_CODE:
            yield from (vars(value).get(attribute) for attribute in names)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _package(code: Any) -> str:
    return (getattr(code, "__module__", None) or "").partition(".")[0]
