"""Telling quickly whether any of thousands of Python values has changed.

Guards do this several times in each iteration. So the values are read in loops that run in C, and
a dict is not read at all while the interpreter says that it has not been modified.
"""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from benchmarl.torch_internals import get_dict_version

MISSING: Any = object()
# Maps a function to the objects that it is applied to. `operator.call` takes any other reading.
Readers = dict[Callable[[Any], Any], list[Any]]


class _DictProbe(NamedTuple):
    """A dict, and what counts in it. `Probes.add_dict` explains the fields."""

    mapping: dict
    keys: set[Any] | None
    may_grow: bool

    def read(self) -> tuple[int | None, list[Any]]:
        """Return the length, if that counts, and the objects that count."""
        mapping, length = self.mapping, None if self.may_grow else len(self.mapping)
        if self.keys is None:
            return length, [*mapping, *mapping.values()]
        # Python adds this to a class when an instance is first copied, as for a checkpoint.
        if length and "__slotnames__" in mapping:
            length -= 1
        return length, list(map(mapping.get, self.keys, itertools.repeat(MISSING)))


class Probes:
    """The fastest ways to read some objects. While they all give the same, nothing has changed.

    Attributes:
        dicts: The dicts that `add_dict` was given, by their ids.
        views: Collections whose length and items count.
        by_identity: Readings that have to give the same object.
        by_value: Readings that have to give an equal value.
    """

    def __init__(self) -> None:
        self.dicts: dict[int, _DictProbe] = {}
        self.views: list[Collection[Any]] = []
        self.by_identity: Readers = collections.defaultdict(list)
        self.by_value: Readers = collections.defaultdict(list)

    def add_dict(
        self, mapping: Mapping, keys: Iterable[Any] | None = None, *, may_grow: bool = False
    ) -> None:
        """Probe a dict, or the `vars` of a class.

        Args:
            mapping: The dict.
            keys: The keys whose values count. By default all keys and values do.
            may_grow: Whether to ignore the dict's length.
        """
        if isinstance(mapping, types.MappingProxyType):
            (mapping,) = gc.get_referents(mapping)
        assert isinstance(mapping, dict)
        if not (mapping or may_grow):  # The length says it all, and is the quickest to read.
            self.views.append(mapping)
            return
        earlier = self.dicts.get(id(mapping), _DictProbe(mapping, set(), may_grow=True))
        joined = None if keys is None or earlier.keys is None else {*earlier.keys, *keys}
        self.dicts[id(mapping)] = _DictProbe(mapping, joined, may_grow and earlier.may_grow)


class ProbeReadings:
    """The results of some probes at one moment."""

    def __init__(self, probes: Probes):
        self._probes = probes
        self._dicts = [probe.mapping for probe in probes.dicts.values()]
        self._entries = [(probe, *probe.read()) for probe in probes.dicts.values()]
        self._versions = list(map(get_dict_version, self._dicts))
        # Most views are empty, such as a module's tables of hooks, and `any` is quickest on those.
        self._empty: list[Collection[Any]] = []
        self._others: list[Collection[Any]] = []
        for view in probes.views:
            # A subclass that defines `__bool__` may be false although it has items.
            is_empty = not (len(view) or hasattr(type(view), "__bool__"))
            (self._empty if is_empty else self._others).append(view)
        self._values, self._objects = self._read_values(), list(self._read_objects())

    def are_unchanged(self) -> bool:
        """Return whether every probe gives what it gave at first."""
        try:
            return (
                not any(self._empty)
                and self._read_values() == self._values
                and all(map(operator.is_, self._objects, self._read_objects()))
                and self._are_dicts_unchanged()
            )
        except (AttributeError, ValueError):  # A slot or a cell has been emptied.
            return False

    def _are_dicts_unchanged(self) -> bool:
        versions = list(map(get_dict_version, self._dicts))
        modified: Iterable[tuple[_DictProbe, int | None, list[Any]]] = self._entries
        if _are_dict_versions_reliable():
            if versions == self._versions:
                return True
            modified = itertools.compress(modified, map(operator.ne, versions, self._versions))
        for probe, old_length, old_objects in modified:
            length, objects = probe.read()
            if length != old_length or not all(map(operator.is_, objects, old_objects)):
                return False
        self._versions = versions
        return True

    def _read_values(self) -> list[Any]:
        return [*map(len, self._others), *_apply(self._probes.by_value)]

    def _read_objects(self) -> Iterator[Any]:
        return itertools.chain(*self._others, _apply(self._probes.by_identity))


def _apply(readers: Readers) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.starmap(map, readers.items()))


@functools.cache
def _are_dict_versions_reliable() -> bool:
    """Return whether assigning an attribute changes the version of the owner's dict.

    Interpreters differ in how they store attributes, and take shortcuts in code that runs often.
    """
    cls = type("Example", (), {})
    owners: list[Any] = [cls(), cls, types.ModuleType("example")]
    for owner in owners:
        namespace = gc.get_referents(vars(cls))[0] if owner is cls else vars(owner)
        for number in range(100):
            version = get_dict_version(namespace)
            owner.number = number
            if get_dict_version(namespace) == version:
                return False
    return True
