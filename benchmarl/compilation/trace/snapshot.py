"""A copy of the Python values that running code can reach, taken before the code touches them.

The copy has two uses: to undo what a dry run changed, and to notice later that a value which a
trace froze has changed. It grows as the code runs. An attribute is followed only once some executed
code has named it, so a hook that can reach the whole experiment depends only on what it reads.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import functools
import gc
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch import Tensor, nn

from benchmarl.compilation.trace import purity
from benchmarl.compilation.trace.purity import Origin
from benchmarl.compilation.trace.random_draws import NoiseStream
from benchmarl.compilation.trace.saved_values import (
    AttributeMapping,
    SavedContainer,
    SavedGenerator,
    SavedNamespace,
    SavedReading,
    SavedTensor,
    SavedValue,
    Tier,
    ValueComparer,
)
from benchmarl.provenance import cached_by_class, is_user_code
from benchmarl.torch_internals import DisableTorchDispatch, DisableTorchFunction

# With these, code can reach attributes that it does not name.
_REFLECTION = (delattr, dir, getattr, hasattr, setattr, vars)
_REFLECTION += (operator.attrgetter, operator.methodcaller)  # type: ignore[assignment]
# TorchRL and TensorDict keep caches in modules. They count only if the user's code names them.
_LIBRARY_CACHES = ("_cache", "_last_op", "_param_maps")
_WHOLE_STATE = ("__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__")
_TENSORDICT_CONTENT = ("_tensordict", "_non_tensordict", "tensordicts")
_ESCAPES = ("__builtins__", "__closure__", "__globals__", "__subclasses__", "f_globals")
_NO_LABEL = ()
_CONTAINERS = (dict, list, set, collections.deque)
_PRIMITIVES = {type(None), bool, int, float, complex, str, bytes}


@dataclasses.dataclass
class NamesUsed:
    """The names and objects that the executed code has used so far."""

    tiers: dict[str, int] = dataclasses.field(
        default_factory=dict
    )  # The closest user of each name.
    # Maps the id of a module's namespace to that namespace and the globals that were used in it.
    globals: dict[int, tuple[dict[str, Any], set[str]]] = dataclasses.field(default_factory=dict)
    objects: list[Any] = dataclasses.field(default_factory=list)  # See `Snapshot.add`.
    entered: list[Any] = dataclasses.field(default_factory=list)  # See `Snapshot.enter`.
    is_reflective: bool = False


class Snapshot:
    """Saved copies of the values that are reachable from `roots` through the names in `reads`.

    Args:
        roots: The objects that the code starts from.
        shallow: More roots, such as an environment, of which only the named attributes count.
        described: More roots, whose own entries the caller saves and compares.
        reads: The names that an earlier snapshot has collected.
        with_contents: Whether to copy the values of tensors too, so that `rewind` restores them.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        shallow: Collection[Any] = (),
        described: Collection[Any] = (),
        *,
        reads: NamesUsed | None = None,
        with_contents: bool = True,
    ):
        self.roots, self.reads = [*roots, *shallow], reads or NamesUsed()
        self.copies: list[SavedValue] = []
        self.library_classes: set[type] = set()
        # Maps the label of a value (the name that leads to it) to the effect that using it has.
        self.unguardable: dict[Hashable, str] = {
            name: f"uses {name}, which can reach any value" for name in _ESCAPES
        }
        self.cached_code: set[int] = set()  # The ids of functions' code under an `lru_cache`.
        self._shallow, self._described = set(map(id, shallow)), set(map(id, described))
        self._with_contents = with_contents
        self._seen: dict[int, Any] = {}
        self._tables: dict[int, SavedNamespace] = {}  # Keyed by the id of their object.
        self._globals: dict[int, SavedNamespace] = {}
        self._waiting: dict[str, list[SavedNamespace]] = collections.defaultdict(list)
        self._pending: list[tuple[Any, Hashable]] = []
        self._inside_library = False
        self._walk((value, None) for value in (*self.roots, *described, *self.reads.objects))
        for namespace, names in list(self.reads.globals.values()):
            self.use_globals(namespace, set(names))
        for value in self.reads.entered:
            self._open_library_object(value)

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    @property
    def objects(self) -> Iterable[Any]:
        """All objects that have been reached."""
        return self._seen.values()

    def add(self, value: Any) -> None:
        """Save an object that the code obtained in some other way than by name."""
        if value not in self:
            self.reads.objects.append(value)
            self._walk([(value, None)])

    def use_names(self, names: Iterable[str], tier: Tier) -> None:
        """Follow the attributes of these names, which code of `tier` is about to use."""
        tiers = self.reads.tiers
        for name in names:
            if tier < tiers.get(name, Tier.EVERYTHING):
                tiers[name] = tier
                for table in self._waiting.pop(name, ()):
                    self._follow(table, [name])
                if name in _WHOLE_STATE and tier is Tier.USER:
                    self._enable_reflection()
        self._walk()

    def use_globals(self, namespace: dict[str, Any], names: set[str]) -> None:
        """Follow the globals of these names in a module's `namespace`."""
        key = id(namespace)
        self.reads.globals.setdefault(key, (namespace, set()))[1].update(names)
        if key not in self._globals:
            self._globals[key] = SavedNamespace(
                namespace, self.reads.tiers, Tier.NOBODY, Tier.NOBODY
            )
            self.copies.append(self._globals[key])
        table = self._globals[key]
        for name in names - table.always:
            table.always.add(name)
            value = table.saved.get(name)
            # Any library may add its classes to a registry such as `copyreg`'s. They are not used.
            is_registry = isinstance(value, dict) and _is_stdlib_namespace(namespace)
            self._pending.append((value, _NO_LABEL if is_registry else (key, name)))
        self._walk()

    def enter(self, value: Any) -> str | None:
        """Save all of a library's object, such as a scheduler, whose method the user calls.

        Returns the effect that prevents guarding it, if there is one.
        """
        table = self._tables.get(id(value))
        if table is None or table.tier >= Tier.LIBRARY or id(value) in self._described:
            return None
        if isinstance(value, nn.Module) or is_tensor_collection(value):
            return None
        self.reads.entered.append(value)
        return self._open_library_object(value)

    def changes(self, comparer: ValueComparer) -> Iterator[Hashable]:
        """Yield a token for each saved value that differs from its copy."""
        for saved in self.copies:
            yield from ((id(saved), key) for key in saved.changes(comparer))

    def rewind(self) -> None:
        """Restore every value to what it was when it was first reached."""
        for saved in reversed(self.copies):
            saved.restore()

    def _open_library_object(self, value: Any) -> str | None:
        if (table := self._tables.get(id(value))) is None:
            return None
        self.unguardable.pop(None, None)
        table.tier, self._inside_library = Tier.EVERYTHING, True
        self._follow(table, list(table.saved))
        self._walk()
        self._inside_library = False
        return self.unguardable.get(None)

    def _enable_reflection(self) -> None:
        """Note that the code uses `getattr` or the like, and can reach attributes without names."""
        if not self.reads.is_reflective:
            self.reads.is_reflective = True
            for table in list(self._tables.values()):
                self._widen(table)
                self._follow(table, list(table.saved))

    def _widen(self, table: SavedNamespace) -> None:
        """Follow every attribute of a user's object if the code uses reflection."""
        if self.reads.is_reflective and table.origin is not None:
            table.immutable_tier = Tier.EVERYTHING
            if table.origin in (Origin.USER, Origin.STDLIB):
                table.tier = Tier.EVERYTHING

    def _follow(self, table: SavedNamespace, names: Iterable[str]) -> None:
        """Queue these attributes if they count, and otherwise wait until code names them."""
        for name in names:
            if type(value := table.saved[name]) in _PRIMITIVES:
                continue
            if table.is_followed(name):
                label = name if table.label is None else (table.label, name)
                self._pending.append((value, None if self._inside_library else label))
            else:
                self._waiting[name].append(table)

    def _walk(self, values: Iterable[tuple[Any, Hashable]] = ()) -> None:
        """Save each pending value, and then what it leads to. Each comes with its label."""
        self._pending += values
        with DisableTorchDispatch(), DisableTorchFunction():
            while self._pending:
                value, label = self._pending.pop()
                if type(value) in _PRIMITIVES:
                    continue
                if effect := _find_effect_of_using(value):
                    self.unguardable.setdefault(label, effect)
                if id(value) not in self._seen and value is not sys.modules:
                    self._seen[id(value)] = value
                    self._pending += [(part, label) for part in self._visit(value)]
                    # Using an object calls neither its class nor a class's bases.
                    bases = value.__bases__ if issubclass(type(value), type) else ()
                    self._pending += [(cls, _NO_LABEL) for cls in (type(value), *bases)]

    def _visit(self, value: Any) -> Iterable[Any]:
        """Save `value` itself, and return the parts that count whenever it does."""
        cls = type(value)
        if issubclass(cls, type):
            self._visit_class(value)
            return ()
        if issubclass(cls, types.ModuleType):
            self._visit_module(value)
            return ()
        if cls is types.FunctionType:
            return self._visit_function(value)
        if any(value is function for function in _REFLECTION):
            self._enable_reflection()
        if cls is NoiseStream:
            return ()
        if issubclass(cls, purity.RANDOM_GENERATORS):
            self._save(value, SavedGenerator)
            return ()
        if cls in purity.IMMUTABLE:
            return ()
        parts = self._visit_contents(value)
        self._visit_attributes(value)
        return parts

    def _visit_contents(self, value: Any) -> Iterable[Any]:
        """Save the items of a container, an array or a tensor, and return the objects in it."""
        cls = type(value)
        if issubclass(cls, Tensor):
            if not nn.parameter.is_lazy(value):
                self._save(value, SavedTensor, self._with_contents)
        elif issubclass(cls, (*_CONTAINERS, bytearray, array.array)):
            self._save(value, SavedContainer)
            if issubclass(cls, dict):
                factory = value.default_factory if isinstance(value, collections.defaultdict) else 0
                return [*dict.keys(value), *dict.values(value), factory]
            return () if issubclass(cls, bytearray | array.array) else list(value)
        elif issubclass(cls, np.ndarray):
            self._save(value, SavedContainer)
            return list(value.flat) if value.dtype.hasobject else ()
        elif issubclass(cls, tuple | frozenset):
            return value
        elif issubclass(cls, weakref.ref):
            return [value()]
        elif cls is functools._lru_cache_wrapper:
            # Its results are shared with whoever else calls it, and may be changed by them.
            self.copies.append(SavedReading(lambda: list(map(id, _list_cached_results(value)))))
            if code := getattr(value.__wrapped__, "__code__", None):
                self.cached_code.add(id(code))
            return _list_cached_results(value)
        elif cls is types.BuiltinFunctionType:
            return [] if isinstance(value.__self__, types.ModuleType) else [value.__self__]
        elif issubclass(cls, _WRAPPERS):
            return gc.get_referents(value)
        elif issubclass(cls, Iterator) and purity.is_built_in(cls):
            self.copies.append(SavedReading(lambda: (repr(value), operator.length_hint(value))))
        return ()

    def _visit_attributes(self, value: Any) -> None:
        """Save an object's attributes. Its class's origin decides whose use of a name counts."""
        cls, origin = type(value), purity.origin_of(type(value))
        is_module = issubclass(cls, nn.Module | torch.distributions.Distribution)
        is_library = origin in (Origin.LIBRARY, Origin.TRACER)
        if id(value) in self._shallow or (is_library and not is_module):
            tier = Tier.EVERYTHING if self._inside_library else Tier.USER
        elif is_module or cls is types.SimpleNamespace:
            tier = Tier.EVERYTHING
        else:
            tier = Tier.SHIPPED if origin is Origin.SHIPPED else Tier.LIBRARY
        if cls.__dictoffset__ and not issubclass(cls, types.MethodType):
            namespace = AttributeMapping(value, ()).get("__dict__", {})
            always = _TENSORDICT_CONTENT if is_tensor_collection(cls) else ()
            self._add_table(value, namespace, origin, tier, Tier.LIBRARY, always)
        if slots := _list_slots(cls):
            self._add_table(value, AttributeMapping(value, slots), origin, tier, Tier.LIBRARY)

    def _visit_module(self, module: types.ModuleType) -> None:
        namespace = vars(module)
        if is_user_code(module):
            self._add_table(module, namespace, Origin.USER, Tier.SHIPPED, Tier.SHIPPED)
        else:
            # A library's names, such as `random` or `time`, are also many harmless attributes'.
            tier = Tier.SHIPPED if purity.origin_of(module) is Origin.SHIPPED else Tier.USER
            self._add_table(module, namespace, None, tier, tier, label=id(namespace))

    def _visit_class(self, cls: type) -> None:
        origin, namespace = purity.origin_of(cls), AttributeMapping.of_class(cls)
        if origin in (Origin.LIBRARY, Origin.TRACER) or purity.is_built_in(cls):
            self.library_classes.add(cls)
            if origin is Origin.LIBRARY:
                self._add_table(cls, namespace, None, Tier.USER, Tier.USER, label=id(cls))
        else:
            widened_as = Origin.USER if is_user_code(cls) else None
            self._add_table(cls, namespace, widened_as, Tier.LIBRARY, Tier.LIBRARY)

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        """Save a function's code, defaults, closure and attributes."""
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        contents = {name: AttributeMapping(cell, ["cell_contents"]) for name, cell in cells.items()}
        values = {name: cell.get("cell_contents") for name, cell in contents.items()}
        origin = purity.origin_of_code(code, function.__globals__)
        if origin is Origin.STDLIB and type(wrapped := inspect.unwrap(function)) is type(function):
            # A decorator of `contextlib`'s holds the state of whoever applied it.
            origin = purity.origin_of_code(wrapped.__code__, wrapped.__globals__)
        if origin not in (Origin.USER, Origin.SHIPPED, Origin.STDLIB):
            # A library's decorator holds the user's function in its closure.
            return [value for value in values.values() if type(value) is types.FunctionType]
        definition = AttributeMapping(function, ["__code__", "__defaults__", "__kwdefaults__"])
        for namespace in (definition, *contents.values()):
            self.copies.append(SavedNamespace(namespace, {}, Tier.EVERYTHING, Tier.EVERYTHING))
        arguments = reversed(code.co_varnames[: code.co_argcount])
        values |= dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        values |= function.__kwdefaults__ or {}
        self._pending += [(value, (code, name)) for name, value in values.items()]
        self._add_table(function, vars(function), origin, Tier.LIBRARY, Tier.LIBRARY)
        return ()

    def _add_table(
        self,
        owner: Any,
        namespace: Any,
        origin: Origin | None,
        tier: Tier,
        immutable_tier: Tier,
        always: Iterable[str] = (),
        label: int | None = None,
    ) -> None:
        """Save a namespace of `owner`, and follow the attributes in it that count."""
        table = SavedNamespace(
            namespace, self.reads.tiers, tier, immutable_tier, origin, set(always)
        )
        table.label = label
        if isinstance(owner, nn.Module):
            table.only_if_named = dict.fromkeys(_LIBRARY_CACHES, Tier.USER)
        self._tables.setdefault(id(owner), table)
        self._widen(table)
        # The caller describes a container's or a tensor's contents, but not its attributes.
        if id(owner) not in self._described or isinstance(owner, (*_CONTAINERS, Tensor)):
            self.copies.append(table)
        self._follow(table, table.saved)

    def _save(self, value: Any, kind: Callable[..., SavedValue], *arguments: Any) -> None:
        if id(value) not in self._described:
            self.copies.append(kind(value, *arguments))


# These only pass a call on to the objects that they hold.
_WRAPPERS: tuple[type, ...] = (
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType, functools.partial),
    *(property, staticmethod, classmethod, type({}.keys()), type({}.values()), type({}.items())),
)


def _is_stdlib_namespace(namespace: dict[str, Any]) -> bool:
    return purity.origin_of_file(namespace.get("__file__") or "") is Origin.STDLIB


def _find_effect_of_using(value: Any) -> str | None:
    """Describe the side effect that calling or using `value` may have, if there is one."""
    cls = type(value)
    if issubclass(cls, types.BuiltinFunctionType):
        return purity.find_possible_effect(value)
    if issubclass(cls, type):
        return purity.find_constructor_effect(value)
    if value is sys.modules:
        return "uses sys.modules, which can reach any value"
    if cls is types.MethodType and isinstance(value.__self__, purity.RANDOM_GENERATORS):
        return purity.find_hidden_effect(type(value.__self__))
    if issubclass(cls, _UNDERSTOOD):
        return None
    return purity.find_hidden_effect(cls)


_UNDERSTOOD = (*_WRAPPERS, types.FunctionType, types.ModuleType, functools._lru_cache_wrapper)


@cached_by_class
def _list_slots(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _list_cached_results(function: Any) -> list[Any]:
    """Return what an `lru_cache` holds: directly if it is bounded, and else through a dict."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    cache = next(part for part in reversed(parts) if type(part) is dict)
    is_bounded = function.cache_info().maxsize is not None
    return [part for part in parts if part is not cache] + ([] if is_bounded else [*cache.values()])
