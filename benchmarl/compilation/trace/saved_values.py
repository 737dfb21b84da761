"""Shallow copies of single Python objects, which can be compared with the object and restored."""

from __future__ import annotations

import array
import copy
import enum
import functools
import itertools
import operator
import random
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from benchmarl.compilation.trace.probes import MISSING, Probes
from benchmarl.compilation.trace.purity import IMMUTABLE, Origin, is_built_in
from benchmarl.torch_internals import get_gradient_hooks

MAX_DEPTH = 6  # A replaced value that is nested deeper than this counts as changed.

# Probes that share one function are read in one loop.
_make_attribute_reader = functools.cache(operator.attrgetter)
_PLACEMENT_READERS: tuple[Callable[[Tensor], Any], ...] = (
    *(Tensor.data_ptr, Tensor.stride),
    *map(operator.attrgetter, ("shape", "requires_grad")),
)


class Tier(enum.IntEnum):
    """Says whose use of a name makes an attribute of that name count as read.

    Each tier includes those before it: with `SHIPPED`, a use by the user's code or by this
    package's counts, but not one by a library.
    """

    NOBODY = 0
    USER = 1
    SHIPPED = 2
    LIBRARY = 3
    EVERYTHING = 4  # All attributes count, named or not.


class ValueComparer:
    """Compares a value with the one that it has replaced.

    Code may well create an equal list or closure again. That is not a change, but it sets
    `found_equal_copy`, because the saved copies then no longer belong to the objects in use.
    """

    def __init__(self, *, ignores_tensors: bool = False):
        self.ignores_tensors, self.found_equal_copy = ignores_tensors, False

    def is_same(self, old: Any, new: Any, depth: int = 0) -> bool:
        """Return whether `new` can stand in for `old` without changing what code computes."""
        if old is new or (self.ignores_tensors and isinstance(new, Tensor)):
            return True
        if type(old) is not type(new) or depth > MAX_DEPTH:
            return False
        if isinstance(old, IMMUTABLE):
            # Comparing the text distinguishes 0.0 from -0.0, and finds NaN equal to itself.
            return repr(old) == repr(new) if isinstance(old, float) else bool(old == new)
        before, after = _get_comparable_parts(old), _get_comparable_parts(new)
        if before is None or after is None:
            return False
        self.found_equal_copy |= not isinstance(old, tuple | frozenset | types.MethodType)
        return self.are_same(before, after, depth + 1)

    def are_same(self, old: Sequence[Any], new: Sequence[Any], depth: int = 0) -> bool:
        if len(old) != len(new):
            return False
        replaced = itertools.compress(zip(old, new, strict=True), map(operator.is_not, old, new))
        return all(self.is_same(a, b, depth) for a, b in replaced)


class SavedValue(Protocol):
    """The saved state of one object."""

    def changes(self, comparer: ValueComparer) -> Iterable[Hashable]:
        """Return the keys, or other tokens, of what differs between the object and this copy."""

    def restore(self) -> None:
        """Put the saved state back into the object."""

    def add_probes(self, probes: Probes) -> None:
        """Add probes that give another result whenever `changes` would find something."""


class AttributeMapping(Mapping[str, Any]):
    """A mapping of attributes that are in no writable dict: slots, a cell's or a class's."""

    def __init__(self, owner: Any, names: Collection[str]):
        self._owner, self._names = owner, names

    @classmethod
    def of_class(cls, owner: type) -> AttributeMapping:
        return cls(owner, vars(owner).keys())

    def get(self, name: str, default: Any = None) -> Any:
        if isinstance(self._owner, type):
            return vars(self._owner).get(name, default)
        try:
            return object.__getattribute__(self._owner, name)
        except (AttributeError, ValueError):  # An empty slot or cell.
            return default

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name, MISSING)) is MISSING:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if self.get(name, MISSING) is not MISSING)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, name: str, value: Any) -> None:
        kind: Any = type if isinstance(self._owner, type) else object
        kind.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        kind: Any = type if isinstance(self._owner, type) else object
        kind.__delattr__(self._owner, name)

    def add_probes(self, probes: Probes) -> None:
        """Add a probe of each attribute, which does not trigger the owner's own code."""
        is_plain = isinstance(self._owner, types.FunctionType | types.CellType)
        for name in self._names:
            if self.get(name, MISSING) is MISSING:
                probes.by_identity[operator.call].append(functools.partial(self.get, name, MISSING))
            elif is_plain:
                probes.by_identity[_make_attribute_reader(name)].append(self._owner)
            else:
                read = functools.partial(object.__getattribute__, self._owner, name)
                probes.by_identity[operator.call].append(read)

    @property
    def live(self) -> Mapping[str, Any]:
        return vars(self._owner) if isinstance(self._owner, type) else self


class SavedNamespace:
    """The saved attributes of an object, or globals of a module. Only those in use count.

    Args:
        namespace: The live mapping from names to values.
        tiers: For each name, the lowest `Tier` of the code that has used it.
        tier: A name counts if its entry in `tiers` is at most this.
        immutable_tier: A name with an immutable value also counts if its entry is at most this.
        origin: The origin of the owner's class, or None if reflection must not widen the tiers.
        always: Names that count in any case.
    """

    def __init__(
        self,
        namespace: Any,
        tiers: Mapping[str, int],
        tier: int,
        immutable_tier: int,
        origin: Origin | None = None,
        always: set[str] | None = None,
    ):
        self.tier, self.immutable_tier, self.origin = tier, immutable_tier, origin
        self.always = always or set()
        self.label: int | None = None  # Tells its names apart from those of other objects.
        self.only_if_named: Mapping[str, int] = {}  # Names that have a tier of their own.
        self._namespace, self._tiers = namespace, tiers
        self._live = namespace.live if isinstance(namespace, AttributeMapping) else namespace
        self.saved = dict(self._live)

    def is_followed(self, name: str) -> bool:
        """Return whether the value of `name` counts, together with everything inside it."""
        tier = self.only_if_named.get(name, self.tier)
        return name in self.always or self._tiers.get(name, Tier.EVERYTHING) <= tier

    def changes(self, comparer: ValueComparer) -> Iterator[str]:
        for name, old, new in self._list_replaced():
            # An import adds a module to its package.
            is_import = old is MISSING and isinstance(new, types.ModuleType)
            if not (is_import or comparer.is_same(old, new)):
                yield name

    def restore(self) -> None:
        for name, old, new in self._list_replaced():
            if old is not MISSING:
                self._namespace[name] = old
            elif not isinstance(new, types.ModuleType):
                del self._namespace[name]

    def add_probes(self, probes: Probes) -> None:
        live = self._live
        if isinstance(live, AttributeMapping):
            live.add_probes(probes)
        elif self.tier == Tier.EVERYTHING and not live.keys() & self.only_if_named:
            probes.add_dict(live)
        else:
            names = [name for name, value in live.items() if self._counts(name, value)]
            probes.add_dict(live, [*names, *self.always])

    def _counts(self, name: str, value: Any) -> bool:
        if self.is_followed(name):
            return True
        is_named = self._tiers.get(name, Tier.EVERYTHING) <= self.immutable_tier
        is_immutable = value is MISSING or isinstance(value, IMMUTABLE)
        return is_named and is_immutable and name not in self.only_if_named

    def _list_replaced(self) -> list[tuple[str, Any, Any]]:
        """Return (name, old, new) for each attribute that counts and is now another object."""
        saved, now = self.saved, dict(self._live)
        entries = [(name, old, now.pop(name, MISSING)) for name, old in saved.items()]
        entries += [(name, MISSING, new) for name, new in now.items()]
        return [
            (name, old, new)
            for name, old, new in entries
            if old is not new and self._counts(name, old) and self._counts(name, new)
        ]


class SavedContainer:
    """The saved items of a dict, list, set or deque, or the saved bytes of an array."""

    def __init__(self, container: Any):
        self._container = container
        # The built-in type's methods are used, since a subclass's may do more.
        self._kind: Any = next(filter(is_built_in, type(container).__mro__))
        self._is_array = isinstance(container, np.ndarray | bytearray | array.array)
        self._saved = copy.copy(container) if self._is_array else self._list_items()

    def _list_items(self) -> list[Any]:
        if isinstance(self._container, dict):
            return [*self._kind.keys(self._container), *self._kind.values(self._container)]
        return list(self._container)

    def changes(self, comparer: ValueComparer) -> list[Hashable]:
        if self._is_array:
            return [] if _to_bytes(self._saved) == _to_bytes(self._container) else [None]
        return [] if comparer.are_same(self._saved, self._list_items()) else [None]

    def restore(self) -> None:
        container, saved = self._container, self._saved
        if self._is_array:
            if self.changes(ValueComparer()):
                container[... if isinstance(container, np.ndarray) else slice(None)] = saved
        elif list(map(id, saved)) != list(map(id, self._list_items())):
            kind = self._kind
            kind.clear(container)
            if isinstance(container, dict):
                half = len(saved) // 2
                for key, value in zip(saved[:half], saved[half:], strict=True):
                    kind.__setitem__(container, key, value)
            else:
                (kind.update if isinstance(container, set) else kind.extend)(container, saved)

    def add_probes(self, probes: Probes) -> None:
        container = self._container
        if self._is_array:
            probes.by_value[_to_bytes].append(container)
        elif not (isinstance(container, dict) and container):
            probes.views.append(container)
        elif type(container) is dict:
            probes.add_dict(container)
        else:  # A subclass may change without modifying the dict, as an `OrderedDict`'s order does.
            probes.views += self._kind.keys(container), self._kind.values(container)


class SavedReading:
    """A value that was read from an object. A change is noticed, but cannot be undone."""

    def __init__(self, read: Callable[[], Any]):
        self._read, self._saved = read, read()

    def changes(self, comparer: ValueComparer) -> list[Hashable]:
        return [] if self._read() == self._saved else [None]

    def restore(self) -> None:
        return

    def add_probes(self, probes: Probes) -> None:
        probes.by_value[operator.call].append(self._read)


class SavedTensor(SavedReading):
    """A tensor's saved address and shape, and optionally its values.

    A graph reads the values in every call, so they are kept only to undo a dry run.
    """

    def __init__(self, tensor: Tensor, with_content: bool):
        super().__init__(functools.partial(_get_placement, tensor))
        self._tensor, self._data = tensor, tensor.data
        is_writable = tensor.layout == torch.strided and 0 not in tensor.stride()
        self.content = self._data.clone() if with_content and is_writable else None

    def changes(self, comparer: ValueComparer) -> list[Hashable]:
        return [] if comparer.ignores_tensors else super().changes(comparer)

    def restore(self) -> None:
        if self.content is not None:
            if self._read() != self._saved:
                self._tensor.data = self._data
            if not torch.equal(self._data, self.content):
                self._data.copy_(self.content)

    def add_probes(self, probes: Probes) -> None:
        if self._tensor.layout != torch.strided:
            super().add_probes(probes)
            return
        for read in _PLACEMENT_READERS:
            probes.by_value[read].append(self._tensor)
        probes.by_identity[get_gradient_hooks].append(self._tensor)
        if (hooks := get_gradient_hooks(self._tensor)) is not None:
            probes.views.append(hooks)


class SavedGenerator:
    """A random generator's saved state. A traced call must not advance it, but a reset may."""

    def __init__(self, generator: Any):
        self._source = getattr(generator, "bit_generator", generator)
        self._saved = self._state()

    def _state(self) -> Any:
        if isinstance(self._source, random.SystemRandom | np.random.SeedSequence):
            return None
        return self._source.__getstate__() if self._is_python_or_numpy else self._source.get_state()

    @property
    def _is_python_or_numpy(self) -> bool:
        return not isinstance(self._source, torch.Generator)

    def changes(self, comparer: ValueComparer) -> list[Hashable]:
        return [] if _to_lists(self._state()) == _to_lists(self._saved) else [None]

    def restore(self) -> None:
        if self.changes(ValueComparer()):
            source = self._source
            (source.__setstate__ if self._is_python_or_numpy else source.set_state)(self._saved)

    def add_probes(self, probes: Probes) -> None:
        return


def _to_lists(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return [_to_lists(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tolist() if isinstance(state, np.ndarray | Tensor) else state


def _get_placement(tensor: Tensor) -> tuple[Any, ...]:
    address = (tensor.data_ptr(), tensor.stride()) if tensor.layout == torch.strided else None
    return address, tensor.shape, tensor.requires_grad, *(get_gradient_hooks(tensor) or ())


def _to_bytes(value: Any) -> tuple[Any, bytes]:
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else ((), bytes(value))


def _get_comparable_parts(value: Any) -> Sequence[Any] | None:
    """Return what makes an object equal to another of its class, or None if nothing does."""
    if isinstance(value, tuple) or type(value) in (list, set, frozenset):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.dtype, _to_bytes(value)]
    if isinstance(value, types.FunctionType):
        cells = [AttributeMapping(c, ()).get("cell_contents") for c in value.__closure__ or ()]
        settings = value.__defaults__, value.__kwdefaults__, vars(value)
        return [value.__code__, id(value.__globals__), *settings, *cells]
    return None
