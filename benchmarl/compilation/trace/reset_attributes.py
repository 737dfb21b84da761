"""The attributes that a reset assigns, whose exact values a trace first tries to do without."""

from __future__ import annotations

import dataclasses
import dis
import functools
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType
from typing import Any, NoReturn

from benchmarl.compilation.ir.graph import TraceAgain
from benchmarl.compilation.trace import purity
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.snapshot import Snapshot


class ExactValues:
    """The attributes whose exact values a step has turned out to depend on.

    Args:
        saved: The part of a checkpoint in which they are kept. Each has a kind, such as "choice",
            which says in what way the attribute had been generalized.
    """

    def __init__(self, saved: dict[str, Any]):
        self._saved = saved

    def has(self, kind: str, name: str) -> bool:
        return f"{kind} {name}" in self._saved.get("exact", ())

    def require(self, kind: str, names: Collection[str]) -> NoReturn:
        """Add attributes, and discard the trace that has tried to do without their values."""
        exact = {*self._saved.get("exact", ()), *(f"{kind} {name}" for name in names)}
        self._saved["exact"] = sorted(exact)
        raise TraceAgain(f"the step depends on the exact value of {min(names)}")


def guess_reset_attributes(objects: Iterable[Any]) -> frozenset[str]:
    """Return the attributes that these objects' methods with "reset" in their name assign.

    Only the user's methods count, with those that they call. A wrong guess costs time, but cannot
    change a result.
    """
    return _search_classes(tuple(dict.fromkeys(value.__class__ for value in objects)))


def find_kept(values: Collection[Any], observer: Observer) -> set[int]:
    """Return the ids of those `values` that the observed code can still reach, as in a global."""
    ids, reads = set(map(id, values)), observer.snapshot.reads
    reads = dataclasses.replace(reads, objects=[x for x in reads.objects if id(x) not in ids])
    reachable = Snapshot(observer.snapshot.roots, reads=reads, with_contents=False)
    return {id(value) for value in values if value in reachable}


@functools.lru_cache(maxsize=64)
def _search_classes(classes: tuple[type, ...]) -> frozenset[str]:
    members = [item for cls in classes for base in cls.__mro__ for item in vars(base).items()]
    functions = [
        (name, function)
        for name, member in members
        if isinstance(function := getattr(member, "__func__", member), FunctionType)
        and purity.origin_of_code(function.__code__, function.__globals__) is purity.Origin.USER
    ]
    pending, seen = [function for name, function in functions if "reset" in name], set()
    names: set[str] = set()
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            names |= _list_assigned_attributes(function.__code__)
            pending += [each for name, each in functions if name in function.__code__.co_names]
    setters = (m.fset for name, m in members if name in names and isinstance(m, property))
    codes = [setter.__code__ for setter in setters if isinstance(setter, FunctionType)]
    return frozenset(names.union(*map(_list_assigned_attributes, codes)))


def _list_assigned_attributes(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
