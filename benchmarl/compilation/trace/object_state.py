"""Describing a graph of Python objects as serializable data and tensors, and restoring it.

The same description serves as a simulator's saved state and as the inputs of its traced step.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import itertools
import operator
import pathlib
import random
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarl.python_state.allowed_types import is_resource
from benchmarl.rng import load_generator_state
from benchmarl.utils import deserialize_array, serialize_array

_PRIMITIVES = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size}
_CODE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.ModuleType,
    functools.partial,
)
_IMMUTABLE = (torch.device, np.dtype, range, slice, pathlib.PurePath)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SEQUENCES = {"list": list, "set": set, "deque": collections.deque}
_get_tensor_type = operator.attrgetter("shape", "dtype")

# A value is encoded as itself if it is primitive, and else as a tuple that starts with its kind.
# A node is a mutable object that several values may refer to: (kind, class name, entries).
Node = tuple[str, str, list]


class ObjectGraph:
    """A description of everything that is reachable from `roots` at this moment.

    Functions, classes and resources such as files, loggers and figures are opaque: they are neither
    described nor restored.

    Args:
        roots: The objects that correspond to each other in every process, so that references
            between them survive a restore.
        skip: The names of attributes to leave out, by the `id` of their object.
        is_opaque: Says which other classes to treat as opaque.

    Attributes:
        nodes: The serializable description of each of `objects`.
        tensors: The tensors that the objects hold. `nodes` refers to them by index.
        objects: The mutable objects and containers that were reached.
        opaque: The opaque values that were reached.
        unreadable: The class names of the objects whose state is hidden.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        skip: Mapping[int, Collection[str]] | None = None,
        is_opaque: Callable[[type], bool] = lambda _: False,
    ):
        self.nodes: list[Node] = []
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.opaque: list[Any] = []
        self.unreadable: list[str] = []
        self.roots = list(roots)
        self.skipped = skip or {}
        self._is_opaque = is_opaque
        self._codes: dict[int, tuple] = {}
        self._enums: set[type[enum.Enum]] = set()
        self._tensor_count = 0
        self._references: collections.Counter[int] = collections.Counter()  # Counted per tensor.
        self._holders: list[tuple[Any, Any, Any]] = []  # (container, key, code) of each tensor.
        self._arrays: list[tuple[Any, tuple]] = []
        self._has_generator = False
        for root in roots:
            self._encode(root)
        for value in self.objects:  # The list grows as more objects are found.
            self.nodes.append(self._expand(value))
        self._views = [view for value in self.objects for view in _get_live_views(value)]
        self._entries = list(self._read_entries())
        self._sizes = list(map(len, self._views))
        self._tensor_types = list(map(_get_tensor_type, self.tensors))

    def refresh(self) -> bool:
        """Update `tensors` if nothing else has changed, and return whether that was the case.

        This is many times faster than building a new graph, which the caller must do if it returns
        False.
        """
        if self._has_generator or list(map(len, self._views)) != self._sizes:
            return False
        is_untouched = all(map(operator.is_, self._entries, self._read_entries()))
        entries = self._entries if is_untouched else list(self._read_entries())
        tensors = self.tensors if is_untouched else self._find_successors(entries)
        if (
            tensors is None
            or len(set(map(id, tensors))) < len(tensors)
            or list(map(_get_tensor_type, tensors)) != self._tensor_types
            or any(serialize_array(array) != serialized for array, serialized in self._arrays)
        ):
            return False
        self.tensors, self._entries = tensors, entries
        return True

    def _read_entries(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._views)

    def _find_successors(self, entries: list[Any]) -> list[Tensor] | None:
        """Return what stands in place of each tensor in `entries`, or None if more has changed."""
        successors: dict[int, Any] = {}
        moved = 0
        differs = map(operator.is_not, self._entries, entries)
        for old, new in itertools.compress(zip(self._entries, entries, strict=True), differs):
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                moved += 1
                if successors.setdefault(id(old), new) is not new:
                    return None
            elif type(old) not in _PRIMITIVES or type(old) is not type(new) or old != new:
                return None
        references = (
            n
            for n, t in zip(self._references.values(), self.tensors, strict=True)
            if id(t) in successors
        )
        if moved != sum(references):
            return None
        return [successors.get(id(tensor), tensor) for tensor in self.tensors]

    def rebind(self, tensors: Sequence[Tensor]) -> None:
        """Make the objects hold `tensors` wherever they held `self.tensors`."""
        decoder = _GraphDecoder(self.nodes, tensors, dict(enumerate(self.objects)), {}, set())
        for container, key, code in self._holders:
            is_tensor = code[0] == "tensor"
            container[key] = tensors[code[1]] if is_tensor else decoder.value(code, container[key])

    def advance(self, tensors: Sequence[Tensor]) -> None:
        """Do `rebind`, and describe the result, which leaves the next `refresh` little to do.

        Nothing else may have changed since this graph was built or refreshed.
        """
        self.rebind(tensors)
        self.tensors, self._entries = list(tensors), list(self._read_entries())

    def load(
        self, nodes: Sequence[Node], tensors: Sequence[Tensor], *, keep_devices: bool = False
    ) -> None:
        """Restore the objects to what another graph of the same program described.

        Only attributes are set, and only classes that the objects already use are instantiated.
        Tensors are filled in place where possible, because a callback may hold them. An attribute
        that the description lacks is kept, because newer code may have added it. With
        `keep_devices`, a tensor goes to the device of the one that it replaces.
        """
        shared = find_aliased(self.tensors)
        fillable = {id(tensor) for i, tensor in enumerate(self.tensors) if i not in shared}
        self._load(nodes, tensors, fillable, keep_new=True, keep_devices=keep_devices)

    @contextlib.contextmanager
    def rollback_on_exit(self) -> Iterator[None]:
        """Return a context that restores the objects and their tensors on exit."""
        undo = self.make_undo()
        try:
            yield
        finally:
            undo()

    def make_undo(self) -> Callable[[], None]:
        """Return a function that restores the objects and their tensors to their current state."""
        backups = [(tensor.clone(), tensor.data) for tensor in self.tensors]

        def undo() -> None:
            for tensor, (backup, data) in zip(self.tensors, backups, strict=True):
                tensor.data = data
                if 0 not in data.stride() and not torch.equal(data, backup):
                    data.copy_(backup)
            self._load(self.nodes, self.tensors, set(), keep_new=False)

        return undo

    @property
    def code(self) -> list[Any]:
        """The objects' classes, and the opaque values, such as functions, that they hold."""
        return [*dict.fromkeys(map(type, self.objects)), *self.opaque]

    def _load(
        self,
        nodes: Sequence[Node],
        tensors: Sequence[Tensor],
        fillable: set[int],
        *,
        keep_new: bool,
        keep_devices: bool = False,
    ) -> None:
        """Write a description into the objects. `fillable` has the ids of tensors to copy into."""
        classes = {cls.__qualname__: cls for cls in {*map(type, self.objects), *self._enums}}
        known = self.objects if nodes is self.nodes else self.objects[: len(self.roots)]
        decoder = _GraphDecoder(nodes, tensors, dict(enumerate(known)), classes, fillable)
        decoder.keeps_devices = keep_devices
        for index, (kind, _, entries) in enumerate(nodes):
            target = decoder.bound[index]
            if kind in _SEQUENCES:
                items = decoder.values(entries, list(target))
                target.clear()
                (target.update if kind == "set" else target.extend)(items)
                continue
            mapping = target if kind == "dict" else vars(target)
            before = dict(mapping)
            mapping.clear()
            keys = decoder.values([key for key, _ in entries], list(before))
            for key, (_, code) in zip(keys, entries, strict=True):
                if code != ("opaque",) or key in before:
                    mapping[key] = decoder.value(code, before.get(key))
            for key, value in before.items() if kind == "object" else ():
                if keep_new or key in self.skipped.get(id(target), ()):
                    mapping.setdefault(key, value)

    def _encode(self, value: Any) -> Any:
        """Return the code of `value`, and queue any object in it that has not been seen yet."""
        if type(value) in _PRIMITIVES:
            return value
        if isinstance(value, Tensor):
            self._tensor_count += 1
            code = self._number("tensor", value, self.tensors)
            self._references[code[1]] += 1
            return code
        if isinstance(value, enum.Enum):
            self._enums.add(type(value))
            return ("enum", type(value).__qualname__, value.name)
        if isinstance(value, tuple | frozenset):
            kind = "tuple" if isinstance(value, tuple) else "frozenset"
            return (kind, [self._encode(item) for item in _sort_if_set(value)])
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self._arrays.append((value, serialize_array(value)))
            return ("numpy", *self._arrays[-1][1])
        self._has_generator |= isinstance(value, (*GENERATORS, torch.Generator))
        if isinstance(value, np.random.Generator):
            return ("numpy_generator", self._encode(value.bit_generator.state))
        if isinstance(value, np.random.RandomState):
            return ("numpy_legacy_generator", self._encode(value.get_state()))
        if type(value) is random.Random:
            return ("python_generator", self._encode(value.getstate()))
        if isinstance(value, torch.Generator):
            return ("torch_generator", self._encode(value.get_state().numpy()))
        if isinstance(value, list | dict | set | collections.deque):
            return self._number("node", value, self.objects)
        if not (isinstance(value, _CODE + _IMMUTABLE) or self._is_opaque(type(value))):
            is_readable = hasattr(value, "__dict__") and not getattr(value, "__slots__", ())
            if is_readable and not is_resource(type(value)):
                return self._number("node", value, self.objects)
            self.unreadable.append(type(value).__name__)
        self.opaque.append(value)
        return ("opaque",)

    def _number(self, kind: str, value: Any, table: list) -> tuple:
        """Return the code that refers to `value`, appending it to `table` if it is new."""
        code = self._codes.get(id(value))
        if code is None:
            code = self._codes[id(value)] = (kind, len(table))
            table.append(value)
        return code

    def _expand(self, value: Any) -> Node:
        """Return the node of a container or an object."""
        name = type(value).__qualname__
        for kind, cls in _SEQUENCES.items():
            if isinstance(value, cls):
                items = enumerate(_sort_if_set(value))
                return (kind, name, [self._encode_entry(value, i, item) for i, item in items])
        kind, mapping = ("dict", value) if isinstance(value, dict) else ("object", vars(value))
        entries = [
            (self._encode(key), self._encode_entry(mapping, key, item))
            for key, item in mapping.items()
            if kind == "dict" or key not in self.skipped.get(id(value), ())
        ]
        return (kind, name, entries)

    def _encode_entry(self, container: Any, key: Any, value: Any) -> Any:
        """Encode `container[key]`, and remember where it is if it holds a tensor."""
        count_before = self._tensor_count
        code = self._encode(value)
        if self._tensor_count > count_before:
            self._holders.append((container, key, code))
        return code


def find_difference(nodes: Sequence[Node], others: Sequence[Node]) -> str:
    """Return the name of an attribute in which two descriptions differ."""
    for number, (node, (_, _, other_entries)) in enumerate(zip(nodes, others, strict=False)):
        kind, name, entries = node
        if kind == "object":
            for entry in other_entries:
                if entry not in entries:
                    return f"{name}.{entry[0]}"
        elif entries != other_entries:
            return _find_holder(nodes, number) or f"a {kind}"
    return "a class attribute, a global or a tensor's shape"


def _find_holder(nodes: Sequence[Node], number: int) -> str | None:
    """Return the name of an attribute whose value is the node `number`, if there is one."""
    attributes = (
        (name, entry) for kind, name, entries in nodes if kind == "object" for entry in entries
    )
    return next(
        (f"{name}.{key}" for name, (key, code) in attributes if code == ("node", number)), None
    )


def find_aliased(tensors: Sequence[Tensor]) -> set[int]:
    """Return the indices of the tensors that share their storage with another of them."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    counts = collections.Counter(addresses)
    return {i for i, address in enumerate(addresses) if address and counts[address] > 1}


def group_by_storage(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Return the indices of `find_aliased`, with one list for each shared storage."""
    groups = collections.defaultdict(list)
    for i in sorted(find_aliased(tensors)):
        groups[tensors[i].untyped_storage().data_ptr()].append(i)
    return list(groups.values())


def _get_live_views(value: Any) -> list[Collection]:
    """Return views of an object's entries that reflect later changes to it."""
    if isinstance(value, list | set | collections.deque):
        return [value]
    mapping = value if isinstance(value, dict) else vars(value)
    return [mapping.keys(), mapping.values()]


def _sort_if_set(items: Any) -> Any:
    # A set's own order changes from process to process.
    return sorted(items, key=str) if isinstance(items, set | frozenset) else items


class _GraphDecoder:
    """Turns codes back into values, reusing the `current` value of each place where possible."""

    keeps_devices = False

    def __init__(
        self,
        nodes: Sequence[Node],
        tensors: Sequence[Tensor],
        bound: dict[int, Any],
        classes: dict[str, Any],
        fillable: set[int],
    ):
        self.nodes = nodes
        self.tensors = list(tensors)
        self._fillable = fillable
        self._placed = find_aliased(tensors) if fillable else set()
        self.bound = bound
        self.classes = classes
        self._taken = set(map(id, bound.values()))

    def values(self, codes: list, current: Sequence) -> list:
        return [
            self.value(c, current[i] if i < len(current) else None) for i, c in enumerate(codes)
        ]

    def value(self, code: Any, current: Any) -> Any:
        """Return the value for `code`. A generator or an opaque value is `current` itself."""
        if type(code) is not tuple:
            return code
        match code:
            case ("tensor", index):
                return self._tensor(index, current)
            case ("node", index):
                return self._node(index, current)
            case ("tuple", codes):
                items = self.values(codes, current if isinstance(current, tuple) else ())
                return current._make(items) if hasattr(current, "_make") else tuple(items)
            case ("frozenset", codes):
                present = _sort_if_set(current) if isinstance(current, frozenset) else ()
                return frozenset(self.values(codes, present))
            case ("enum", name, member):
                return self._class(name)[member]
            case ("numpy", dtype, shape, data):
                # Keep an array that is already equal, because a tensor may share its memory.
                if isinstance(current, np.ndarray) and ("numpy", *serialize_array(current)) == code:
                    return current
                return deserialize_array(dtype, shape, data)
            case ("numpy_generator", state):
                current.bit_generator.state = self._decode_nested_dict(state)
            case ("numpy_legacy_generator", state):
                current.set_state(self.value(state, None))
            case ("python_generator", state):
                current.setstate(self.value(state, None))
            case ("torch_generator", state):
                load_generator_state(current, torch.from_numpy(self.value(state, None)))
        return current

    def _tensor(self, index: int, current: Any) -> Tensor:
        saved = self.tensors[index]
        if self.keeps_devices and isinstance(current, Tensor):
            saved = self.tensors[index] = saved.to(current.device)
        if index not in self._placed and id(current) in self._fillable:
            layouts = {(t.shape, t.stride(), t.dtype, t.device) for t in (saved, current)}
            if len(layouts) == 1 and 0 not in saved.stride() and not current.requires_grad:
                self._fillable.remove(id(current))
                self.tensors[index] = current.copy_(saved)
        self._placed.add(index)
        return self.tensors[index]

    def _decode_nested_dict(self, code: Any) -> Any:
        """Decode a nested dict at once, where other nodes are filled in later."""
        if type(code) is tuple and code[0] == "node":
            self._node(code[1], None)
            return {key: self._decode_nested_dict(item) for key, item in self.nodes[code[1]][2]}
        return self.value(code, None)

    def _node(self, index: int, current: Any) -> Any:
        if index not in self.bound:
            kind, name, _ = self.nodes[index]
            if type(current).__qualname__ != name or id(current) in self._taken:
                if kind == "object":
                    # Only a built-in `__new__` is called, so that none of the user's code runs.
                    cls = self._class(name)
                    is_namespace = issubclass(cls, types.SimpleNamespace)
                    current = (types.SimpleNamespace if is_namespace else object).__new__(cls)
                else:
                    current = {**_SEQUENCES, "dict": dict}[kind]()
            self.bound[index] = current
            self._taken.add(id(current))
        return self.bound[index]

    def _class(self, name: str) -> Any:
        if name not in self.classes:
            raise ValueError(f"the saved state holds a {name}, but the new objects have none")
        return self.classes[name]
