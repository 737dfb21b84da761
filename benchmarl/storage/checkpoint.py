"""Write and read one checkpoint file.

A checkpoint holds only tensors and built-in data, so `torch.load(weights_only=True)` opens it, and
opening it cannot run code. Other supported values, such as sets and NumPy arrays, are *packed* into
tagged dicts. A SHA-256 checksum of the contents detects a damaged file.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import hashlib
import io
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from benchmarl.errors import CheckpointError
from benchmarl.storage.atomic_write import atomic_replace
from benchmarl.storage.migrations import check_format_version, migrate
from benchmarl.utils import deserialize_array, serialize_array

_SAFE_TYPES = {
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    torch.dtype,
    torch.device,
    torch.Size,
}
# Everything that upstream BenchMARL's checkpoints lack is stored under this one key, so that it
# cannot collide with an entry that a callback adds.
OWN_SECTION = "benchmarl"
_TAG = "__benchmarl__"  # The key that marks a dict as the packed form of another type.
_MAX_INT_BITS = 2000  # With weights_only, torch reads integers of at most 255 bytes.
_MAX_DEPTH = 100  # Writing and reading both recurse.
_HASH_CHUNK_SIZE = 2**20  # Elements. Hashing a tensor in one go would copy a whole replay buffer.


class DamagedCheckpointError(CheckpointError):
    """A checkpoint file is truncated or corrupted."""


def write_checkpoint(state: dict[str, Any], path: Path) -> None:
    """Write `state` to `path` atomically, with a checksum.

    Raises:
        CheckpointError: If `state` holds an unsupported object, or the file cannot be written.
    """
    try:
        content = _separate_dtypes(_pack(state))
    except TypeError as error:
        raise CheckpointError(f"{path} was not written. {error}") from error
    content["checksum"] = _compute_checksum(content)
    try:
        with atomic_replace(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"{path} could not be written ({cause}). Earlier checkpoints are intact: "
            "free some disk space or fix the folder's permissions, and then resume the run."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, and upgrade it to the current format.

    A checkpoint of upstream BenchMARL is returned as it is. It has no `OWN_SECTION`.

    Raises:
        DamagedCheckpointError: If the file is truncated or fails its checksum.
        CheckpointError: If it is unreadable, is not a checkpoint, or has a newer format.
    """
    foreign = CheckpointError(
        f"{path} is not a checkpoint of this package. (A checkpoint of upstream BenchMARL can be "
        "read only if it holds no pickled objects.) Pass a run folder, or a file named "
        "checkpoints/checkpoint_<frames>.pt."
    )
    damaged = DamagedCheckpointError(
        f"{path} is truncated, damaged or no checkpoint at all. Pass an earlier checkpoint, or "
        "pass the run folder to use its newest intact one."
    )
    try:
        path.open("rb").close()
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        with warnings.catch_warnings(action="ignore"), _allow_empty_bytes():
            # The file is memory-mapped, so that a replay buffer need not fit in memory.
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # Broken bytes raise errors of many kinds.
        holds_objects = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        raise (foreign if holds_objects else damaged) from error
    if not isinstance(content, dict):
        raise foreign
    if not {"format_version", "checksum", OWN_SECTION} & content.keys():
        has_losses = any(str(key).startswith("loss_") for key in content)
        if not (has_losses and "total_frames" in content.get("state", ())):
            raise foreign
        return content
    # This comes first, because a newer format may compute its checksum differently.
    check_format_version(content.get("format_version"), str(path))
    if content.pop("checksum", None) != _compute_checksum(content):
        raise damaged
    # All but the replay buffers is copied, so that a run does not depend on the mapped file.
    buffers = {key: content.pop(key) for key in list(content) if str(key).startswith("buffer_")}
    return migrate(_unpack(copy.deepcopy(content) | buffers))


def _allow_empty_bytes() -> contextlib.AbstractContextManager:
    """Let `torch.load` call `bytes()` without arguments, as files before format 5 require."""

    def empty_bytes() -> bytes:
        return b""

    return torch.serialization.safe_globals([(empty_bytes, "builtins.bytes")])


def encode_state(state: Any) -> bytes:
    """Return `state` as bytes. Raise `TypeError` if a checkpoint cannot hold it."""
    file = io.BytesIO()
    torch.save(_separate_dtypes(_pack(state)), file)
    return file.getvalue()


def decode_state(data: bytes) -> Any:
    """Reverse `encode_state`, onto the CPU. This runs no code that `data` names."""
    return _unpack(torch.load(io.BytesIO(data), "cpu", weights_only=True))


def check_round_trip(state: dict[str, Any]) -> None:
    """Write `state` to memory and read it back. Raise `CheckpointError` if either fails."""
    try:
        decode_state(encode_state(state))
    except (TypeError, RuntimeError, pickle.PickleError) as error:
        raise CheckpointError(f"This run's checkpoints could not be written. {error}") from error


def compute_digest(value: Any) -> str:
    """Return the SHA-256 of `value`. Raise `TypeError` if a checkpoint cannot hold it."""
    return _compute_checksum(_pack(value))


def is_checkpoint(value: dict) -> bool:
    """Return whether a dict is what `Experiment.state_dict` returns."""
    return "format_version" in value and isinstance(value.get(OWN_SECTION), dict)


def drop_held_checkpoints(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` without the earlier experiment states that its callbacks were holding.

    A callback may keep a state in order to roll the run back. If each state contained the one
    before, checkpoints would grow without limit.
    """
    if not (values := state[OWN_SECTION].get("python_state")):
        return state
    arrays = {
        digest: data
        for digest, data in values["bulks"].items()
        if not (isinstance(data, dict) and is_checkpoint(data))
    }
    return {
        **state,
        OWN_SECTION: {**state[OWN_SECTION], "python_state": {**values, "bulks": arrays}},
    }


def is_storable(value: Any) -> bool:
    """Return whether a checkpoint can hold `value`."""
    try:
        _pack(value)
    except TypeError:
        return False
    return True


def _pack(value: Any, depth: int = 0) -> Any:
    """Convert `value` to the types that `torch.load(weights_only=True)` opens."""
    if type(value) is int and value.bit_length() > _MAX_INT_BITS:
        return {_TAG: "int", "text": hex(value)}
    if type(value) is bytes and not value:  # Pickle would write a call of `bytes`.
        return {_TAG: "empty bytes"}
    if type(value) in _SAFE_TYPES:
        return value
    if depth > _MAX_DEPTH:
        raise TypeError(
            "A checkpoint cannot hold data that contains itself, or is nested this deeply."
        )
    pack = functools.partial(_pack, depth=depth + 1)
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return _pack_tensor(value)
    if isinstance(value, dict):
        pairs = [(pack(key), pack(item)) for key, item in value.items()]
        if all(_is_safe_key(key) for key, _ in pairs):
            return _copy_metadata(value, dict(pairs), pack)
        return {_TAG: "dict", "items": pairs}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(pack, value))
    if isinstance(value, set | frozenset):
        kind = "set" if isinstance(value, set) else "frozenset"
        return {_TAG: kind, "items": sorted(map(pack, value), key=repr)}
    if isinstance(value, collections.deque):
        return {_TAG: "deque", "items": pack(list(value)), "maxlen": value.maxlen}
    if isinstance(value, bytearray):
        return {_TAG: "bytearray", "data": pack(bytes(value))}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        if isinstance(value, np.ma.MaskedArray):
            return {_TAG: "masked", "data": pack(value.data), "mask": pack(value.mask)}
        dtype, shape, data = serialize_array(value)
        return {_TAG: "numpy", "dtype": pack(dtype), "shape": shape, "data": pack(data)}
    if isinstance(value, PurePath):
        return {_TAG: "path", "text": str(value)}
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def _is_safe_key(key: Any) -> bool:
    """Return whether a packed key can be the key of a dict in the file."""
    if isinstance(key, tuple):
        return all(map(_is_safe_key, key))
    return type(key) in _SAFE_TYPES and key != _TAG


def _pack_tensor(tensor: torch.Tensor) -> Any:
    """Pack a dense or sparse COO tensor. Raise `TypeError` for any other kind."""
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        raise TypeError("A checkpoint cannot hold a meta, quantized or nested tensor.")
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        if tensor.layout != torch.sparse_coo:
            raise TypeError(f"A checkpoint cannot hold a tensor of layout {tensor.layout}.")
        parts = [sparse.indices(), sparse.values(), list(sparse.shape)]
        return {_TAG: "sparse", "parts": parts}
    if vars(tensor):  # Drop its Python attributes, which `torch.save` would pickle.
        return tensor.detach().requires_grad_(tensor.requires_grad)
    return tensor


def _separate_dtypes(content: Any) -> Any:
    """Clone the tensors that view one storage with another dtype, which `torch.save` rejects."""
    dtypes: dict[int, torch.dtype] = {}

    def separate(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            first = dtypes.setdefault(value.untyped_storage().data_ptr(), value.dtype)
            return value if first == value.dtype else value.detach().clone()
        if isinstance(value, dict):
            value.update({key: separate(item) for key, item in value.items()})
        elif type(value) in (list, tuple):
            return type(value)(map(separate, value))
        return value

    return separate(content)


def _copy_metadata(original: dict, items: dict, convert: Callable[[Any], Any]) -> dict:
    """Return `items` with the `_metadata` of `original`, in which a state dict has versions."""
    if "_metadata" not in getattr(original, "__dict__", ()):
        return items
    state: Any = collections.OrderedDict(items)
    state._metadata = convert(vars(original)["_metadata"])
    return state


def _unpack(value: Any) -> Any:
    """Reverse `_pack`."""
    if type(value) in (list, tuple):
        return type(value)(map(_unpack, value))
    if not isinstance(value, dict):
        return value
    value = _copy_metadata(value, {key: _unpack(item) for key, item in value.items()}, _unpack)
    match value.get(_TAG):
        case "int":
            return int(value["text"], 16)
        case "empty bytes":
            return b""
        case "dict":
            return dict(value["items"])
        case "set":
            return set(value["items"])
        case "frozenset":
            return frozenset(value["items"])
        case "deque":
            return collections.deque(value["items"], value["maxlen"])
        case "bytearray":
            return bytearray(value["data"])
        case "masked":
            return np.ma.MaskedArray(value["data"], value["mask"])
        case "numpy":
            return deserialize_array(value["dtype"], value["shape"], value["data"])
        case "sparse":
            return torch.sparse_coo_tensor(*value["parts"], check_invariants=True).coalesce()
        case "path":
            return Path(value["text"])
    return value


def _compute_checksum(content: Any) -> str:
    """Return the SHA-256 of packed data, which does not depend on strides or devices."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            digest.update(f"{value.dtype}{list(value.shape)}".encode())
            for part in value.detach().reshape(-1).split(_HASH_CHUNK_SIZE):
                dense = torch.empty(part.shape, dtype=part.dtype).copy_(part)
                digest.update(dense.view(torch.uint8).numpy().data)
        elif isinstance(value, dict | list | tuple):
            digest.update(f"[{len(value)}".encode())
            for item in value.items() if isinstance(value, dict) else value:
                add(item)
        else:
            digest.update(f"{value!a},".encode())

    add(content)
    return digest.hexdigest()
