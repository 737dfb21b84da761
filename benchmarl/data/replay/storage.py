"""A storage for TorchRL's replay buffers that holds each observation once."""

from __future__ import annotations

import math
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import expand_right, unravel_key
from torch import Tensor
from torchrl.data.replay_buffers import Storage

from benchmarl.data.replay.n_step import STEPS
from benchmarl.tensordict_utils import Column, FlatTensors, get_tensors

# This column holds the index of the frame whose observation is each frame's next observation.
# A value of -1 - k means that the next observation is `_ends[k]`.
_LINKS = "_links"
# An observation of this name is a frame stack: images along the last dimension, oldest first.
STACK = "frames"
# This column holds the index of the frame whose stack continues each frame's stack.
# A value of -1 - k means that `_ends[k]` holds the frame's whole stack.
_STACK_LINKS = "_rests"


class TransitionStorage(Storage):
    """A ring buffer of items, which are frames (transitions) or sequences of frames.

    Each key is stored as one tensor, called a column. A frame's next observation is nearly always
    the observation of a later frame, and is then stored as a link to that frame. The remaining
    next observations, at the ends of episodes and of batches, go into a separate table, `_ends`.
    Links are found by comparing values, so a read always returns what was written. In the same
    way, a frame stores only the oldest image of its frame stack, and a link to the rest.

    Args:
        max_size: The capacity, in items.
        device: The device of the columns.
        observed: The keys that have a counterpart under "next".
        first_only: The keys that are stored only for a sequence's first step, such as hidden
            states.
        folder: If given, the columns are memory-mapped files in this folder.
    """

    def __init__(
        self,
        max_size: int,
        *,
        device: str,
        observed: Collection[NestedKey],
        first_only: Collection[NestedKey] = (),
        folder: Path | None = None,
    ):
        super().__init__(max_size)
        self.device = torch.device(device)
        self.folder = folder
        self._observed, self._first_only = observed, first_only
        self._n_files = 0
        self._empty()

    def _empty(self) -> None:
        self._length = 0
        self._item_shape: list[int] = []
        self._nested_shapes: dict[NestedKey, list[int]] = {}
        self._columns: dict[NestedKey, Tensor] = {}
        self._ends: dict[NestedKey, Tensor] = {}
        # Whether a frame links to each row of `_ends`. None means that the links have to be read.
        self._is_end_taken: np.ndarray | None = None
        # A loaded state is not copied until the first write, so evaluating a run needs no copy.
        self._shares_loaded_state = False

    def __len__(self) -> int:
        return self._length

    def contains(self, item: int) -> bool:
        return 0 <= item < self._length

    @property
    def nbytes(self) -> int:
        """The number of bytes in the filled part."""
        columns = (column[: self._length] for column in self._columns.values())
        return sum(tensor.nbytes for tensor in (*columns, *self._ends.values()))

    def get_shapes(self) -> dict[NestedKey, list[int]]:
        """Return the shape of each tensor of one stored item."""
        return {key: list(tensor.shape[1:]) for key, tensor in self.get([0]).items(True, True)}

    def forget(self, keys: Collection[NestedKey]) -> None:
        """Drop these keys from all stored items, and do not store them from now on."""
        linked = {key: unravel_key(("next", key)) for key in self._ends}
        self._ends = {k: v for k, v in self._ends.items() if not {k, linked[k]} & {*keys}}
        self._columns = {key: value for key, value in self._columns.items() if key not in keys}

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        """Write the items of `data` at the indices `cursor`. TorchRL's writer calls this."""
        if not set_cursor:
            raise TypeError(
                "Frames in the replay buffer share observations, so they cannot be edited in "
                "place. Add new ones with extend()."
            )
        if isinstance(cursor, int):
            cursor, data = torch.tensor([cursor]), data.unsqueeze(0)
        if len(data) > self.max_size:
            cursor, data = cursor[-self.max_size :], data[-self.max_size :]
        if not self._columns:
            self._allocate_columns(data)
        self.write(cursor.numpy(force=True), get_tensors(data))

    def write(self, indices: np.ndarray, tensors: FlatTensors) -> None:
        """Do the work of `set`, once that has allocated the columns, for `max_size` items at most.

        The indices are an array, since NumPy is several times as fast as torch on so few numbers.
        """
        tensors = {key: tensor.detach().to(self.device) for key, tensor in tensors.items()}
        if self._shares_loaded_state:
            # An earlier release stored a task's values without casting them to their specs.
            for stored in (self._columns, self._ends):
                stored |= {k: v.to(tensors[k].dtype) for k, v in stored.items() if k in tensors}
            self._copy_loaded_state()
        first, count = int(indices[0]), len(indices)
        is_range = indices.tobytes() == np.arange(first, first + count).tobytes()
        rows = slice(first, first + count) if is_range else self._to_tensor(indices)
        self._unlink_items(indices[indices < self._length])
        self._length = max(self._length, int(indices.max()) + 1)
        links = self._link_frames(indices, tensors)
        for key, column in self._columns.items():
            if key in (_LINKS, _STACK_LINKS):
                column[rows] = links.get(key, 0)
            else:
                column[rows] = self._select_stored_part(key, tensors[key])

    def get(self, index: Any) -> TensorDictBase:
        """Return the items at `index`, with their next observations and whole frame stacks."""
        if isinstance(index, slice):
            index = torch.arange(*index.indices(self._length))
        indices = torch.as_tensor(index, dtype=torch.long)
        if indices.numel() and not -self._length <= indices.min() <= indices.max() < self._length:
            raise IndexError(f"The index is out of range: the buffer holds {self._length} items.")
        if not self._columns:
            return TensorDict(batch_size=[0])
        indices = indices.to(self._columns[_LINKS].device) % self._length
        shape = [*indices.shape, *self._item_shape]
        tensors = {key: column[indices] for key, column in self._columns.items()}
        links = tensors.pop(_LINKS)
        is_end, later, end = links < 0, links.clamp(min=0), (-1 - links).clamp(min=0)
        if tensors.pop(_STACK_LINKS, None) is not None:
            frames_per_item = math.prod(self._item_shape)
            positions = indices.unsqueeze(-1) * frames_per_item + torch.arange(
                frames_per_item, device=indices.device
            )
            tensors |= {
                key: self._read_observations(key, positions.view(shape)) for key in self._stack_keys
            }
        for key, ends in self._ends.items():
            linked = self._read_observations(key, later)
            tensors["next", key] = torch.where(
                expand_right(is_end, linked.shape), ends[end], linked
            )
        for key in tensors.keys() & self._first_only:
            tensors[key] = tensors[key].expand(*shape, *tensors[key].shape[len(shape) :])
        data = TensorDict(tensors, shape, device=indices.device)
        for key, nested in self._nested_shapes.items():
            if (nested_data := data.get(key, None)) is not None:
                nested_data.batch_size = [*shape, *nested]
        return data

    @property
    def is_plain(self) -> bool:
        """Whether the items are single frames without stacks, which `list_columns` can describe."""
        is_split = self._item_shape or self._first_only or _STACK_LINKS in self._columns
        return not is_split

    def list_columns(self) -> dict[NestedKey, Column]:
        """Say where the entries of a sample are: those that `get` returns, and "index"."""
        columns = {key: Column(column) for key, column in self._columns.items() if key != _LINKS}
        for key, ends in self._ends.items():
            columns[unravel_key(("next", key))] = Column(self._columns[key], ends)
        return {**columns, "index": Column(None)}

    def list_tensors(self) -> list[Tensor]:
        """Return the tensors that hold the items. `list_columns` changes only when these do."""
        return [*self._columns.values(), *self._ends.values()]

    def get_links(self, indices: Tensor) -> Tensor:
        """Return the links from these frames to their next observations. See `Column`."""
        return self._columns[_LINKS].take(indices).long()

    @property
    def _stack_keys(self) -> list[NestedKey]:
        return [key for key in self._ends if is_stack(key)]

    def _select_stored_part(self, key: NestedKey, tensor: Tensor) -> Tensor:
        if key in self._first_only:
            return tensor[:, :1]
        return tensor[..., :1] if is_stack(key) and key in self._ends else tensor

    def _read_observations(self, key: NestedKey, frames: Tensor) -> Tensor:
        """Return the observations of these frames, assembling a stack by following its links."""
        column = self._columns[key].flatten(0, len(self._item_shape))
        if not is_stack(key):
            return column[frames]
        ends, stack_links, positions = (
            self._ends[key],
            self._columns[_STACK_LINKS].flatten(),
            frames.flatten(),
        )
        stacks, depth = ends.new_empty(len(positions), *ends.shape[1:]), ends.shape[-1]
        unfinished = torch.arange(len(positions), device=positions.device)
        for i in range(depth):
            stacks[unfinished, ..., i] = column[positions, ..., 0]
            links = stack_links[positions].long()
            is_end = links < 0
            stacks[unfinished[is_end], ..., i:] = ends[-1 - links[is_end], ..., : depth - i]
            unfinished, positions = unfinished[~is_end], links[~is_end]
        return stacks.view(*frames.shape, *ends.shape[1:])

    def _allocate_columns(self, data: TensorDictBase) -> None:
        """Allocate the columns for items like those of `data`, the first that are written."""
        self._item_shape = list(data.shape[1:])
        self._nested_shapes = {
            key: list(value.shape[data.ndim :])
            for key, value in data.items(True)
            if isinstance(value, TensorDictBase) and value.ndim > data.ndim
        }
        tensors = dict(sorted(data.exclude("index").items(True, True), key=lambda kv: str(kv[0])))
        for key in self._observed:
            next_key = unravel_key(("next", key))
            value, next_value = tensors.get(key), tensors.get(next_key)
            if value is None or next_value is None:
                continue
            if (value.shape, value.dtype) != (next_value.shape, next_value.dtype):
                continue
            del tensors[next_key]
            self._ends[key] = self._allocate(1, value.flatten(0, data.ndim - 1)).zero_()
        tensors[_LINKS] = torch.zeros(data.shape, dtype=torch.int32)
        if self._stack_keys:
            tensors[_STACK_LINKS] = tensors[_LINKS]
        for key, tensor in tensors.items():
            self._columns[key] = self._allocate(
                self.max_size, self._select_stored_part(key, tensor)
            )

    def _link_frames(self, indices: np.ndarray, tensors: FlatTensors) -> FlatTensors:
        """Return the new items' links. An observation that has none is stored in `_ends`."""
        shape, per_item = (len(indices), *self._item_shape), math.prod(self._item_shape)
        positions = (indices[:, None] * per_item + np.arange(per_item)).ravel()

        def get_frames(*key: NestedKey) -> Tensor:
            return tensors[unravel_key(key)].flatten(0, len(shape) - 1)

        def link(steps: Any, pairs: list[tuple[Tensor, Tensor]], unlinked: FlatTensors) -> Tensor:
            """Link each frame whose first tensor of all `pairs` equals a later frame's second."""
            later = np.minimum(np.arange(len(positions)) + steps, len(positions) - 1)
            is_end = np.zeros(len(later), dtype=bool)
            for wanted, offered in pairs:
                is_end |= _find_unequal_rows(
                    wanted, offered.index_select(0, self._to_tensor(later))
                )
            # A link never dangles: its target was written later, and so is overwritten later.
            links = positions[later].astype(np.int32)
            if len(ending := is_end.nonzero()[0]):
                slots = self._reserve_end_slots(len(ending))
                links[ending] = -1 - slots
                for key, ends in self._ends.items():
                    values = unlinked[key].index_select(0, self._to_tensor(ending))
                    ends.index_copy_(0, self._to_tensor(slots), values)
            return self._to_tensor(links.reshape(shape))

        now = {key: get_frames(key) for key in self._ends}
        following = {key: get_frames("next", key) for key in self._ends}
        steps = get_frames(STEPS).numpy(force=True).ravel() if STEPS in tensors else 1
        links: FlatTensors = {_LINKS: link(steps, [(following[k], now[k]) for k in now], following)}
        if stacks := [now[key] for key in self._stack_keys]:
            links[_STACK_LINKS] = link(1, [(s[..., 1:], s[..., :-1]) for s in stacks], now)
        return links

    def _unlink_items(self, indices: np.ndarray) -> None:
        """Free the rows of `_ends` that these items link to, since they are overwritten."""
        if not self._ends:
            return
        if self._is_end_taken is None:
            self._is_end_taken = np.zeros(len(next(iter(self._ends.values()))), dtype=bool)
            self._is_end_taken[self._find_end_slots(np.arange(self._length))] = True
        if len(indices):
            self._is_end_taken[self._find_end_slots(indices)] = False

    def _find_end_slots(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows of `_ends` that these items link to."""
        rows, names = self._to_tensor(indices), self._columns.keys() & {_LINKS, _STACK_LINKS}
        links = np.array([self._columns[n].index_select(0, rows).numpy(force=True) for n in names])
        return -1 - links[links < 0]

    def _reserve_end_slots(self, count: int) -> np.ndarray:
        """Return `count` rows of `_ends` that no frame links to, growing the table if needed."""
        assert self._is_end_taken is not None
        size, needed = len(self._is_end_taken), np.count_nonzero(self._is_end_taken) + count
        if size < needed:
            size = max(int(needed), size + size // 4)
            self._ends = {key: self._resize(ends, size) for key, ends in self._ends.items()}
            self._is_end_taken = np.pad(self._is_end_taken, (0, size - len(self._is_end_taken)))
        slots = (~self._is_end_taken).nonzero()[0][:count]
        self._is_end_taken[slots] = True
        return slots

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def _copy_loaded_state(self) -> None:
        """Copy a loaded state into columns of full capacity, which this storage may write to."""
        for key, column in self._columns.items():
            self._columns[key] = self._allocate(self.max_size, column)
            self._columns[key][: self._length] = column
        self._ends = {key: self._resize(ends, len(ends)) for key, ends in self._ends.items()}
        self._shares_loaded_state = False

    def _resize(self, tensor: Tensor, length: int) -> Tensor:
        """Return a copy of `tensor` that is padded with zeros, and delete the original's file."""
        copy = self._allocate(length, tensor)
        copy[: len(tensor)], copy[len(tensor) :] = tensor, 0
        if (name := tensor.untyped_storage().filename) and Path(name).parent == self.folder:
            Path(name).unlink(missing_ok=True)
        return copy

    def _allocate(self, length: int, like: Tensor) -> Tensor:
        """Return an uninitialized column. It takes no memory or disk until it is written."""
        shape = (length, *like.shape[1:])
        if self.folder is None:
            return torch.empty(shape, dtype=like.dtype, device=self.device)
        if self._n_files == 0:  # A killed run may have left files behind.
            shutil.rmtree(self.folder, ignore_errors=True)
        self._n_files += 1
        self.folder.mkdir(parents=True, exist_ok=True)
        path = str(self.folder / f"{self._n_files}.memmap")
        return torch.from_file(path, True, math.prod(shape), dtype=like.dtype).view(shape)

    def close(self) -> None:
        """Delete the memory-mapped files."""
        # If this storage made none, the files may belong to a run that is still training.
        if self.folder is not None and self._n_files:
            shutil.rmtree(self.folder, ignore_errors=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the filled part. The tensors share the storage's memory."""
        return {
            "length": self._length,
            "item_shape": self._item_shape,
            "nested_shapes": self._nested_shapes,
            "columns": {key: _take_prefix(c, self._length) for key, c in self._columns.items()},
            "ends": dict(self._ends),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._length, self._item_shape = state_dict["length"], state_dict["item_shape"]
        self._nested_shapes = state_dict["nested_shapes"]
        self._columns, self._ends = dict(state_dict["columns"]), dict(state_dict["ends"])
        self._shares_loaded_state, self._is_end_taken = bool(self._columns), None


def is_stack(key: NestedKey) -> bool:
    """Return whether `key` names a frame stack."""
    return key[-2:] == ("observation", STACK)


def _find_unequal_rows(first: Tensor, second: Tensor) -> np.ndarray:
    """Return whether the tensors differ at each index of their first dimension."""
    if first.is_cpu and first.dtype == second.dtype == torch.float32:
        differs = first.numpy() != second.numpy()  # Torch's comparison is not vectorized.
    else:
        differs = (first != second).numpy(force=True)
    return differs.reshape(len(differs), -1).any(-1)


def _take_prefix(column: Tensor, length: int) -> Tensor:
    """Return `column[:length]` such that `torch.save` leaves out the rest of the column."""
    part = column[:length]
    return part.new_empty(0).set_(
        part.untyped_storage()[: part.nbytes], 0, part.shape, part.stride()
    )
