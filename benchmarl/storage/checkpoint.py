"""One checkpoint file: tensors and plain data, with a checksum."""

from __future__ import annotations

import collections
import copy
import hashlib
import pickle
import warnings
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from benchmarl.errors import CheckpointError
from benchmarl.storage.files import replacing
from benchmarl.storage.migrations import migrate, refuse_newer
from benchmarl.utils import array_as_plain, array_from_plain

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
# The key of all that BenchMARL's checkpoints lack, so that no callback's entry collides.
OWN = "benchmarl"
_TAG = "__benchmarl__"
_HASHED_AT_ONCE = 2**20  # Values. A whole tensor would be a second copy of a replay buffer.


class DamagedCheckpointError(CheckpointError):
    """The file is not what was written."""


def write_checkpoint(state: dict[str, Any], path: Path) -> None:
    try:
        content = _pack(state)
    except TypeError as error:
        raise CheckpointError(f"{path} was not written. {error}") from error
    content["checksum"] = _checksum(content)
    try:
        with replacing(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"{path} could not be written ({cause}). Earlier checkpoints are intact: "
            "make room, or mend the folder's permissions, and resume."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The state in `path`, in today's format or, without `OWN`, BenchMARL's. Runs no code."""
    foreign = CheckpointError(
        f"{path} is not a checkpoint of this package, or one of BenchMARL's that holds tensors and "
        "plain data alone. Give a checkpoints/checkpoint_<frames>.pt, or a run folder."
    )
    damaged = DamagedCheckpointError(
        f"{path} is cut short, damaged or no checkpoint at all. Give an earlier checkpoint, "
        "or the run folder, whose newest good one is then taken."
    )
    try:
        path.open("rb").close()
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        with warnings.catch_warnings(action="ignore"):
            # Mapped, so that a replay buffer need not fit in memory twice, or at all.
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # Broken bytes raise errors of many kinds.
        holds_objects = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        raise (foreign if holds_objects else damaged) from error
    if not isinstance(content, dict):
        raise foreign
    if not {"format_version", "checksum", OWN} & content.keys():
        has_losses = any(str(key).startswith("loss_") for key in content)
        if not (has_losses and "total_frames" in content.get("state", ())):
            raise foreign
        return content
    refuse_newer(content.get("format_version"), str(path))  # Its checksum may be another kind.
    if content.pop("checksum", None) != _checksum(content):
        raise damaged
    # The rest is copied, so that a run does not depend on the file staying as it is.
    buffers = {key: content.pop(key) for key in list(content) if str(key).startswith("buffer_")}
    return migrate(_unpack(copy.deepcopy(content) | buffers))


def is_storable(value: Any) -> bool:
    try:
        _pack(value)
    except TypeError:
        return False
    return True


def _pack(value: Any) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` opens."""
    if type(value) in _PLAIN or type(value) in (torch.Tensor, torch.nn.Parameter):
        return value
    if isinstance(value, dict):
        return _like(value, {_pack(key): _pack(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_pack, value))
    if isinstance(value, set):
        return {_TAG: "set", "items": _pack(sorted(value, key=repr))}
    if isinstance(value, collections.deque):
        return {_TAG: "deque", "items": _pack(list(value)), "maxlen": value.maxlen}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        dtype, shape, data = array_as_plain(value)
        return {_TAG: "numpy", "dtype": dtype, "shape": shape, "data": data}
    if isinstance(value, PurePath):
        return {_TAG: "path", "text": str(value)}
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")


def _like(original: dict, items: dict) -> dict:
    """A module's state carries its layers' versions in an attribute."""
    if not hasattr(original, "_metadata"):
        return items
    state: Any = collections.OrderedDict(items)
    state._metadata = original._metadata
    return state


def _unpack(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpack, value))
    if not isinstance(value, dict):
        return value
    value = _like(value, {key: _unpack(item) for key, item in value.items()})
    match value.get(_TAG):
        case "set":
            return set(value["items"])
        case "deque":
            return collections.deque(value["items"], value["maxlen"])
        case "numpy":
            return array_from_plain(value["dtype"], value["shape"], value["data"])
        case "path":
            return Path(value["text"])
    return value


def _checksum(content: Any) -> str:
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            digest.update(f"{value.dtype}{list(value.shape)}".encode())
            for part in value.detach().reshape(-1).split(_HASHED_AT_ONCE):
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
