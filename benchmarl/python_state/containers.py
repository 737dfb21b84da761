"""Read, write and create mutable objects of any supported type through one interface: slots.

A slot is an attribute, an item of a mapping, or a part of an object's built-in content, such as a
list's items or a tensor's data. These functions go through the built-in base classes, so they never
call a method that the user has overridden.
"""

from __future__ import annotations

import array
import collections
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import io
import itertools
import json
import multiprocessing
import os
import pickle
import queue
import random
import sys
import types
import typing
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from benchmarl.provenance import IMMUTABLE_TYPE, cached_by_class
from benchmarl.python_state.allowed_types import SEQUENCE_ITERATORS
from benchmarl.python_state.constants import parse_torch_dtype
from benchmarl.rng import load_generator_state
from benchmarl.storage.checkpoint import compute_digest
from benchmarl.torch_internals import (
    MODULE_HOOK_TABLES,
    get_gradient_hooks,
    get_post_accumulate_hooks,
    make_tensor_subclass,
)
from benchmarl.utils import deserialize_array, serialize_array

# The kinds of slot. A slot is a pair of its kind and a key, such as (ATTRIBUTE, "level").
ATTRIBUTE, ITEM, CONTENT = "attribute", "item", "content"
# Keys of CONTENT slots. OPAQUE marks an object whose internals cannot be restored.
DATA, OPAQUE, ORDER, POSITION = "data", "hidden state", "order", "position"
HOOKS = "hooks"  # The hooks of a module or a tensor are inspected, but never restored.
Slot = tuple[str, Any]

_GENERATORS = (
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
    *(random.Random, torch.Generator),
)
_SEQUENCES = (list, set, collections.deque)
_BUFFER_TYPES = (Tensor, np.ndarray, bytearray, array.array, Synchronized)
_TRANSPARENT_BASES = (
    *_SEQUENCES,
    dict,
    collections.OrderedDict,
    collections.defaultdict,
    types.SimpleNamespace,
)
_MAX_INLINE_ELEMENTS = 16  # A tensor with at most this many elements is stored inside its encoding.
_INLINE_DTYPES = {torch.float32: "<f4", torch.float64: "<f8", torch.int64: "<i8", torch.bool: "?"}
_MAX_CATCH_UP = 10**9  # The most steps by which a restore advances an `itertools.count`.


@dataclasses.dataclass(eq=False)
class ModuleGlobals:
    """The global variables of one of the user's modules, treated as an object's attributes."""

    values: dict[str, Any]

    def module(self) -> types.ModuleType:
        """Return the module that these globals belong to."""
        return sys.modules[self.values["__name__"]]


class EnvironmentVariables:
    """A stand-in for `os.environ`, whose items are the environment variables."""


ENVIRONMENT = EnvironmentVariables()


class ArrayData:
    """The contents of a tensor or an array. Two of these are compared by their digests."""

    def __init__(self, data: Any):
        """Wrap `data`, which a checkpoint can hold and which may share memory with its owner."""
        self.data = data

    @property
    def inline_form(self) -> tuple[str, torch.Size, bytes] | None:
        """The dtype, shape and bytes of a tiny tensor, or None for any other data."""
        data = self.data
        if (
            type(data) is not Tensor
            or data.dtype not in _INLINE_DTYPES
            or data.numel() > _MAX_INLINE_ELEMENTS
        ):
            return None
        if data.layout != torch.strided or data.is_meta:
            return None
        return str(data.dtype), data.shape, data.numpy(force=True).tobytes()

    @functools.cached_property
    def digest(self) -> str | None:
        """A hash of the data, or None if a checkpoint cannot hold the data."""
        try:
            return compute_digest(self.data)[:32]
        except (TypeError, RuntimeError):
            return None


def decode_small_tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> Tensor:
    """Rebuild a tensor from its `ArrayData.inline_form`."""
    kind = _INLINE_DTYPES[parse_torch_dtype(dtype)]
    return torch.from_numpy(np.frombuffer(data, kind).reshape(shape).copy())


def read(owner: Any) -> dict[Slot, Any]:
    """Return the current value of every slot of `owner`."""
    if type(owner) is dict or owner is ENVIRONMENT:
        owner = os.environ if owner is ENVIRONMENT else owner
        return {(ITEM, key): value for key, value in owner.items()}
    slots: dict[Slot, Any] = {(CONTENT, name): value for name, value in _read_content(owner)}
    if type(owner) is Tensor:
        return slots
    if isinstance(owner, ModuleGlobals):
        return {(ATTRIBUTE, name): value for name, value in owner.values.items()}
    if isinstance(owner, TensorDictBase):
        return slots | {(ITEM, key): value for key, value in owner.items()}
    if isinstance(owner, dict):
        slots |= {(ITEM, key): value for key, value in _get_dict_base(owner).items(owner)}
    if (CONTENT, OPAQUE) in slots or isinstance(owner, (*_BUFFER_TYPES, queue.Queue, io.IOBase)):
        return slots
    for name, member in _find_declared_slots(type(owner)).items():
        with contextlib.suppress(AttributeError):  # The slot has not been assigned yet.
            slots[ATTRIBUTE, name] = member.__get__(owner)
    return slots | {(ATTRIBUTE, name): value for name, value in _get_attributes(owner).items()}


def _read_content(owner: Any) -> Iterator[tuple[str, Any]]:
    """Yield the key and the value of each CONTENT slot of `owner`."""
    if isinstance(owner, type | ModuleGlobals):
        return
    if isinstance(owner, Tensor):
        data = owner.detach()
        yield DATA, ArrayData(data if type(data) is Tensor else data.as_subclass(Tensor))
        tensor_tables = get_gradient_hooks(owner), get_post_accumulate_hooks(owner)
        if hooked := [table for table in tensor_tables if table]:
            yield HOOKS, tuple(hook for table in hooked for hook in table.values())
        yield "device", owner.device.type
        yield "requires_grad", owner.requires_grad and owner.is_leaf
        grad = owner.grad if owner.is_leaf else None
        yield "grad", None if grad is None else ArrayData(grad.detach())
    elif isinstance(owner, np.ndarray) and owner.dtype.hasobject:
        yield from (("shape", owner.shape), ("items", tuple(owner.flat)))
    elif isinstance(owner, np.ndarray):
        dtype, shape, memory = serialize_array(owner)
        yield DATA, ArrayData((dtype, shape, _bytes_to_tensor(memory)))
    elif isinstance(owner, bytearray | array.array):
        yield from (("typecode", getattr(owner, "typecode", None)), (DATA, bytes(owner)))
    elif isinstance(owner, Synchronized):  # TorchRL's replay buffers count in these.
        yield from (("typecode", vars(type(owner.get_obj()))["_type_"]), ("value", owner.value))
    elif isinstance(owner, TensorDictBase):
        yield "layout", (tuple(owner.batch_size), tuple(owner.names), owner.device is not None)
    elif isinstance(owner, torch.nn.Module):
        tables = (vars(owner).get(name, {}) for name in MODULE_HOOK_TABLES)
        yield HOOKS, tuple(hook for table in tables for hook in table.values())
    elif isinstance(owner, _GENERATORS):
        yield "state", _get_generator_state(owner)
    elif isinstance(owner, _SEQUENCES):
        if isinstance(owner, collections.deque):
            yield "maxlen", owner.maxlen
        items = tuple(_get_sequence_base(owner).__iter__(owner))
        # A set's iteration order differs between processes.
        yield "items", tuple(sorted(items, key=_sort_key)) if isinstance(owner, set) else items
    elif isinstance(owner, collections.defaultdict):
        yield "default_factory", owner.default_factory
    elif isinstance(owner, queue.Queue):
        yield from (("maxsize", owner.maxsize), ("items", tuple(owner.queue)))
    elif isinstance(owner, types.CellType):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield "value", owner.cell_contents
    elif isinstance(owner, types.FunctionType):
        yield from (("code", owner.__code__), ("closure", owner.__closure__))
        yield "defaults", (owner.__defaults__, tuple((owner.__kwdefaults__ or {}).items()))
    elif type(owner) is itertools.count:
        first, _, step = repr(owner)[len("count(") : -1].partition(",")
        yield "count", (first, step or "1")
    elif type(owner) in SEQUENCE_ITERATORS:
        _, (sequence,), *index = owner.__reduce__()
        # An exhausted iterator no longer refers to its sequence.
        yield from (
            ("sequence", sequence if index else ()),
            (POSITION, index[0] if index else None),
        )
    elif isinstance(owner, io.IOBase):
        yield _read_file_position(owner)
    elif not _is_transparent(type(owner)):
        yield OPAQUE, _digest_opaque(owner)


def write(owner: Any, slot: Slot, value: Any) -> None:
    """Set a slot of `owner` in place. Raise `ValueError` if that is not possible."""
    kind, key = slot
    if owner is ENVIRONMENT:
        os.environ[key] = value
    elif kind == CONTENT:
        _write_content(owner, key, value)
    elif kind == ITEM and isinstance(owner, TensorDictBase):
        with owner.unlock_() if owner.is_locked else contextlib.nullcontext():
            owner.set(key, value)
    elif kind == ITEM:
        _get_dict_base(owner).__setitem__(owner, key, value)
    elif isinstance(owner, type):
        type.__setattr__(owner, key, value)
    elif key in _find_declared_slots(type(owner)):
        _find_declared_slots(type(owner))[key].__set__(owner, value)
    else:
        _get_attributes(owner)[key] = value


def remove(owner: Any, slot: Slot) -> None:
    """Delete a slot of `owner`, if it has that slot."""
    kind, key = slot
    with contextlib.suppress(AttributeError, KeyError):
        if owner is ENVIRONMENT:
            del os.environ[key]
        elif kind == ITEM and isinstance(owner, TensorDictBase):
            owner.del_(key)
        elif kind == ITEM:
            _get_dict_base(owner).__delitem__(owner, key)
        elif isinstance(owner, types.CellType):
            del owner.cell_contents
        elif isinstance(owner, type):
            type.__delattr__(owner, key)
        elif key in _find_declared_slots(type(owner)):
            _find_declared_slots(type(owner))[key].__delete__(owner)
        elif kind == ATTRIBUTE:
            del _get_attributes(owner)[key]


def _write_content(owner: Any, name: str, value: Any) -> None:
    """Set a CONTENT slot. Slots that only describe the object, such as its device, are skipped."""
    match owner, name:
        case Tensor(), "data":
            _fill_tensor(owner, value.data)
        case Tensor(), "requires_grad" if owner.is_leaf:
            owner.requires_grad_(value)
        case Tensor(), "grad" if owner.is_leaf:
            owner.grad = None if value is None else value.data.to(owner.device, copy=True)
        case np.ndarray(), "data":
            if (saved := _to_numpy(value)).shape != owner.shape:
                raise ValueError("the array's shape has changed")
            np.copyto(owner, saved, "no")
        case np.ndarray(), "items":
            for place, item in zip(np.ndindex(owner.shape), value, strict=True):
                owner[place] = item
        case bytearray(), "data":
            owner[:] = value
        case array.array(), "data":
            owner[:] = array.array(owner.typecode, value)
        case Synchronized(), "value":
            owner.value = value
        case queue.Queue(), "items":
            owner.queue.clear()
            owner.queue.extend(value)
        case list() | set() | collections.deque(), "items":
            cls = _get_sequence_base(owner)
            cls.clear(owner)
            getattr(cls, "update" if cls is set else "extend")(owner, value)
        case dict(), "order":
            cls = _get_dict_base(owner)
            for key in value:
                item = dict.__getitem__(owner, key)
                cls.__delitem__(owner, key)
                cls.__setitem__(owner, key, item)
        case collections.defaultdict(), "default_factory":
            owner.default_factory = value
        case types.CellType(), "value":
            owner.cell_contents = value
        case itertools.count(), "count":
            (now, step), target = (
                map(_parse_number, read(owner)[CONTENT, name]),
                _parse_number(value[0]),
            )
            if not 0 <= (steps := round((target - now) / (step or 1))) <= _MAX_CATCH_UP:
                raise ValueError("the counter is already past the saved value")
            collections.deque(itertools.islice(owner, steps), 0)
        case io.IOBase(), "position":
            owner.seek(value)
        case _, "position" if type(owner) in SEQUENCE_ITERATORS:
            if value is None:
                collections.deque(owner, 0)
            elif read(owner)[CONTENT, POSITION] is None:
                raise ValueError("the iterator is already exhausted")
            else:
                owner.__setstate__(value)
        case _, "hidden state":
            raise ValueError("the object's internals cannot be set")
        case _, "state" if isinstance(owner, _GENERATORS):
            _set_generator_state(owner, value)


def create(cls: type, content: Callable[[str], Any], device: torch.device) -> Any:
    """Create an instance of `cls` without calling the user's `__init__`, for `write` to fill.

    Args:
        cls: A class for which `can_create` is true.
        content: A function that returns the saved value of a CONTENT slot by its key.
        device: Where to put a tensor or a generator that was not on the CPU.
    """
    if issubclass(cls, Tensor):
        data = content(DATA).data.to("cpu" if content("device") == "cpu" else device, copy=True)
        return data if cls is Tensor else make_tensor_subclass(cls, data)
    if issubclass(cls, np.ndarray):
        data = content(DATA)
        return (np.empty(content("shape"), object) if data is None else _to_numpy(data)).view(cls)
    if issubclass(cls, TensorDictBase):
        size, names, has_device = content("layout")
        names = list(names) if any(names) else None
        return TensorDict({}, size, device if has_device else None, names)
    if cls in (np.random.Generator, np.random.RandomState):
        bits = vars(np.random)[json.loads(content("state"))["bit_generator"]]
        if not issubclass(bits, np.random.BitGenerator):
            raise ValueError("the state does not name a NumPy bit generator")
        return cls(bits(0))
    if cls is torch.Generator:
        return torch.Generator("cpu" if content("state")[0] == "cpu" else device)
    if cls is types.CellType or issubclass(cls, np.random.BitGenerator):
        return cls()
    if cls in SEQUENCE_ITERATORS:
        sequence = content("sequence")
        if type(sequence) not in (list, tuple, range):
            raise ValueError("the iterator is not over a list, a tuple or a range")
        return iter(sequence)
    if cls is itertools.count:
        return itertools.count(*map(_parse_number, content("count")))
    if cls is Synchronized:
        return multiprocessing.Value(content("typecode"))
    if cls is array.array:
        return array.array(content("typecode"))
    if issubclass(cls, queue.Queue):
        instance = object.__new__(cls)
        queue.Queue.__init__(instance, content("maxsize"))
        return instance
    instance = _find_native_base(cls).__new__(cls)
    if isinstance(instance, collections.deque):
        collections.deque.__init__(instance, (), content("maxlen"))
    return instance


def can_create(cls: type) -> bool:
    """Return whether `create` can safely make an instance of `cls`."""
    bases = (*_GENERATORS, *_BUFFER_TYPES, TensorDict, queue.Queue)
    if issubclass(cls, bases) or cls in (types.CellType, itertools.count, *SEQUENCE_ITERATORS):
        return True
    # A finalizer would run with whatever attributes a checkpoint gave the object.
    is_inert = not hasattr(cls, "__del__") and not issubclass(cls, TensorDictBase)
    return _is_transparent(cls) and is_inert


def is_file_being_read(value: Any) -> bool:
    """Return whether `value` is a file that is open for reading, whose position can be restored."""
    is_file = isinstance(value, io.TextIOWrapper | io.BufferedReader) and not value.closed
    return is_file and value is not sys.stdin and not value.writable() and value.seekable()


def _read_file_position(file: io.IOBase) -> tuple[str, Any]:
    """Return the CONTENT slot of a file: its position, or OPAQUE if that is unknown."""
    try:
        return POSITION, 0 if file.closed else file.tell()
    except OSError:  # `tell` is disabled while a text file is being iterated over.
        return OPAQUE, None


def _digest_opaque(value: Any) -> str | None:
    """Summarize an object whose internals cannot be restored, so that a change can be detected.

    Return None if even that is impossible, in which case the object always counts as changed.
    """
    if inspect.isgenerator(value):
        return "new" if inspect.getgeneratorstate(value) == inspect.GEN_CREATED else None
    if type(value).__module__ == "_hashlib":
        return value.hexdigest()
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except Exception:  # Unpicklable objects raise errors of many types.
        is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        is_harmless = callable(value) or (is_standard and not _is_foreign_memory(value))
        return "constant" if is_harmless and not isinstance(value, Iterator) else None


def _is_foreign_memory(value: Any) -> bool:
    """Return whether `value` is a `ctypes` object, whose memory can change unnoticed."""
    return any(base.__module__ == "_ctypes" for base in type(value).__mro__)


@cached_by_class
def _find_native_base(cls: type) -> Any:
    """Return the base class, written in C, that allocates instances of `cls`."""
    allocators = (base for base in cls.__mro__ if inspect.isbuiltin(vars(base).get("__new__")))
    return next(allocators, object)


@cached_by_class
def _is_transparent(cls: type) -> bool:
    """Return whether attributes and items are all that an instance of `cls` holds."""
    native = {base for base in cls.__mro__ if base.__flags__ & IMMUTABLE_TYPE}
    return {*native, _find_native_base(cls)} <= {object, typing.Generic, *_TRANSPARENT_BASES}


@cached_by_class
def _find_declared_slots(cls: type) -> dict[str, Any]:
    """Return the descriptors of the names in the `__slots__` of `cls` and its bases."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _get_attributes(owner: Any) -> Any:
    """Return the mapping that holds the attributes of `owner`, bypassing `__getattr__`."""
    if isinstance(owner, ModuleGlobals):
        return owner.values
    if isinstance(owner, type):
        return vars(owner)
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else {}


def _get_dict_base(owner: dict) -> Any:
    return collections.OrderedDict if isinstance(owner, collections.OrderedDict) else dict


def _get_sequence_base(owner: Any) -> Any:
    return next(cls for cls in _SEQUENCES if isinstance(owner, cls))


def _sort_key(item: Any) -> str:
    """Return a key that orders the items of a set in the same way in every process."""
    if isinstance(item, frozenset):
        return str(sorted(map(_sort_key, item)))
    if isinstance(item, tuple):
        return str(list(map(_sort_key, item)))
    if isinstance(item, int):
        return hex(item)
    has_text = type(item).__repr__ is not object.__repr__
    return repr(item) if has_text else str(_get_attributes(item).get("_name", type(item).__name__))


def _parse_number(text: str) -> float:
    return int(text) if text.strip().lstrip("-").isdigit() else float(text)


def _bytes_to_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _to_numpy(contents: ArrayData) -> np.ndarray:
    dtype, shape, data = contents.data
    return deserialize_array(dtype, shape, data.numpy().tobytes())


def _fill_tensor(tensor: Tensor, saved: Tensor) -> None:
    """Copy `saved` into `tensor`. If the shape or dtype differs, replace the tensor's data."""
    is_alike = (tensor.shape, tensor.dtype) == (saved.shape, saved.dtype)
    if is_alike and tensor.layout == torch.strided:
        # `copy_` rejects an expanded tensor, so write only the first index of each stride-0 axis.
        once = tuple(slice(0, 1) if step == 0 else slice(None) for step in tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach()[once].copy_(saved[once])
    else:
        tensor.data = saved.to(tensor.device, copy=True)


def _get_generator_state(generator: Any) -> Any:
    """Return the serializable state of a Python, NumPy or PyTorch random generator."""
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = getattr(generator, "bit_generator", generator).state
    return json.dumps(state, default=lambda array: array.tolist())


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.SystemRandom):
        return
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, torch.Generator):
        load_generator_state(generator, _bytes_to_tensor(state[1]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state))
    else:
        getattr(generator, "bit_generator", generator).state = json.loads(state)
