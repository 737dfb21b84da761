"""The Python values that a trace may have frozen, in a form that can be compared."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarl.compilation.graph import Untraceable
from benchmarl.compilation.objects import GENERATORS

# We trust their helper objects to hold only caches.
_LIBRARIES = {"builtins", "numpy", "tensordict", "torch", "torchrl", "typing", "vmas"}
# We trust their functions and classes not to be patched.
_FIXED_CODE = {*_LIBRARIES, *sys.stdlib_module_names, "benchmarl", "gym"}
_EXACTLY_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_PLAIN = (*_EXACTLY_PLAIN, enum.Enum, np.generic, torch.dtype, torch.device, range, slice)
_CONTAINERS = {dict, collections.OrderedDict, list, set, tuple}
_CACHES = {"_cache", "_last_op", "_param_maps"}


class _Same:
    """Equal to another only for the same object, which it keeps alive."""

    def __init__(self, value: Any):
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class _Again(NamedTuple):
    """An object that the walk has met before, by its number."""

    number: int


def fingerprint(values: Iterable[Any], known: Iterable[Any] = ()) -> list:
    """Changes when an attribute, class attribute, global or closure under `values` does.

    A tensor counts by its identity, since a graph reads its content afresh. Objects in
    `known` are watched by someone else. What stands for a tensor or a reference is a tuple.
    """
    return [
        value if type(value) in _EXACTLY_PLAIN else _identity(value)
        for value in _walk(values, known)
    ]


def generator_states(values: Iterable[Any], known: Iterable[Any] = ()) -> list[bytes]:
    """They are no part of a fingerprint, since a reset may well draw from them."""
    return [pickle.dumps(v) for v in _walk(values, known) if isinstance(v, GENERATORS)]


def rewinder(values: Iterable[Any], known: Iterable[Any] = ()) -> Callable[[], object]:
    """A function that makes the Python values and buffers under `values` what they are now."""
    steps = [step for value in _walk(values, known) for step in _rewinding(value)]
    return lambda: [step() for step in steps]


def refuse_unfollowed(values: Iterable[Any], known: Iterable[Any] = ()) -> None:
    """A hook is there for its side effects, and an iterator hides how far it has come."""
    for value in _walk(values, known):
        tables = []
        if isinstance(value, nn.Module):
            tables = [value._forward_hooks, value._forward_pre_hooks, value._backward_hooks]
        elif isinstance(value, Tensor) and torch.is_grad_enabled():
            tables = [value._backward_hooks or {}]
        elif isinstance(value, types.GeneratorType | itertools.cycle | itertools.chain):
            raise Untraceable(f"it can reach an iterator ({type(value).__name__})")
        if any(_package(hook) not in _LIBRARIES for table in tables for hook in table.values()):
            raise Untraceable(f"a {type(value).__name__} has a hook")


def _walk(values: Iterable[Any], known: Iterable[Any]) -> list:
    seen = {id(value): -number for number, value in enumerate(known, start=1)}
    found, pending = [], list(values)
    while pending:
        value = pending.pop()
        kind = type(value)
        # Most of what a module holds is plain, or an empty table of hooks.
        if kind in _EXACTLY_PLAIN or (kind in _CONTAINERS and not value):
            found.append(value)
        elif kind is tuple or id(value) not in seen:
            seen[id(value)] = len(found)
            found.append(value)
            pending += _parts(value)
        else:
            found.append(_Again(seen[id(value)]))
    return found


def _identity(value: Any) -> Any:
    if type(value) in _CONTAINERS:
        return len(value)
    if isinstance(value, (*_PLAIN, type, _Again)):
        return value
    if isinstance(value, Tensor):
        return id(value), value.data_ptr(), value.requires_grad, *(value._backward_hooks or ())
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, types.FunctionType):
        return value.__code__
    if isinstance(value, functools._lru_cache_wrapper):
        return value.cache_info().currsize
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, Iterator) and _package(type(value)) == "builtins":
        return operator.length_hint(value)
    is_walked = _is_open(value) or isinstance(value, Mapping | types.MethodType)
    return type(value) if is_walked else _Same(value)


def _rewinding(value: Any) -> Iterator[Callable[[], object]]:
    if isinstance(value, GENERATORS):
        source: Any = value.bit_generator if isinstance(value, np.random.Generator) else value
        yield functools.partial(source.__setstate__, source.__getstate__())
    elif isinstance(value, type):
        attributes = {} if _package(value) in _FIXED_CODE else vars(value)
        for name, item in attributes.items():
            if type(item) in (bool, int, float):
                yield functools.partial(setattr, value, name, item)
    elif isinstance(value, types.FunctionType):
        if _package(value) not in _FIXED_CODE:
            names = value.__globals__.keys() & set(_names(value.__code__))
            yield functools.partial(
                value.__globals__.update, {name: value.__globals__[name] for name in names}
            )
    elif _is_open(value):
        holder = value if type(value) in (dict, list) else getattr(value, "__dict__", None)
        if isinstance(holder, dict | list):
            yield holder.clear
            refill: Any = holder.extend if isinstance(holder, list) else holder.update
            yield functools.partial(refill, holder.copy())
        for buffer in value.buffers(recurse=False) if isinstance(value, nn.Module) else ():
            if 0 not in buffer.stride():
                yield functools.partial(buffer.data.copy_, buffer.detach().clone())


def _is_open(value: Any) -> bool:
    """Whether its attributes or items are watched."""
    return (
        type(value) in (dict, list)
        or isinstance(value, nn.Module | torch.distributions.Distribution)
        or not (isinstance(value, _PLAIN) or _package(type(value)) in _LIBRARIES)
    )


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
            yield from (*_outside_values(value), value.__defaults__, *vars(value).values())
    elif isinstance(value, type):
        if _package(value) not in _FIXED_CODE:
            yield from value.__bases__
            yield from (item for name, item in vars(value).items() if name != "__annotations__")
    elif (
        isinstance(value, Mapping) and _package(type(value)) == "tensordict" and not _is_open(value)
    ):
        yield from (part for item in value.items() for part in item)
    elif _is_open(value):
        yield type(value)
        attributes = getattr(value, "__dict__", {})
        yield from [item for name, item in attributes.items() if name not in _CACHES]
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
