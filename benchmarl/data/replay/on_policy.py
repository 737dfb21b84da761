"""Replacing the batch that an on-policy buffer holds with the next one."""

from __future__ import annotations

import torch
from tensordict import NestedKey, TensorDictBase, is_leaf_nontensor
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)

from benchmarl.tensordict_utils import FlatTensors, get_tensors
from benchmarl.torch_internals import copy_tensors
from benchmarl.torchrl_internals import get_stored_data, restart_sampler

_USUAL_TYPES = TensorDictReplayBuffer, LazyTensorStorage, SamplerWithoutReplacement


class BatchOverwriter:
    """Does what `buffer.empty()` and `buffer.extend(items)` do, with one copy of each tensor.

    TorchRL's methods take as long as several updates of a small network. They are still used for
    the first batch, for a batch of another form, and for a buffer that has been customized.
    """

    def __init__(self, buffer: ReplayBuffer):
        self._buffer = buffer
        self._stored: TensorDictBase | None = None
        self._views: FlatTensors = {}  # The stored tensors, shaped like those of the last batch.
        self._form: dict[NestedKey, tuple[torch.Size, bool]] = {}  # Shapes, and no `requires_grad`.

    def write(self, batch: TensorDictBase, item_dims: int) -> None:
        """Make `batch` the buffer's content. Its first `item_dims` dimensions count the items."""
        buffer, tensors = self._buffer, dict(batch.items(True, True, is_leaf=is_leaf_nontensor))
        if self._can_overwrite(tensors):
            restart_sampler(buffer.sampler)
            copy_tensors([self._views[key] for key in tensors], list(tensors.values()))
            return
        buffer.empty()
        buffer.extend(batch.reshape(-1, *batch.shape[item_dims:]))
        self._stored = None
        if self._is_usual_and_full() and len(buffer) == batch.shape[:item_dims].numel():
            stored = get_stored_data(buffer.storage)
            if {*stored.keys(True, True)} - {"index"} == tensors.keys():
                self._stored = stored
                self._views = {key: stored[key].view(t.shape) for key, t in tensors.items()}
                self._form = {key: (tensor.shape, False) for key, tensor in tensors.items()}

    def _can_overwrite(self, tensors: FlatTensors) -> bool:
        if self._stored is None or not self._is_usual_and_full():
            return False
        stored = get_tensors(self._stored)
        return (
            get_stored_data(self._buffer.storage) is self._stored
            and {key: (t.shape, t.requires_grad) for key, t in tensors.items()} == self._form
            and all(
                k in stored and stored[k].data_ptr() == v.data_ptr() for k, v in self._views.items()
            )
        )

    def _is_usual_and_full(self) -> bool:
        buffer, storage = self._buffer, self._buffer.storage
        return (
            (type(buffer), type(storage), type(buffer.sampler)) == _USUAL_TYPES
            and "extend" not in vars(buffer)
            and not len(buffer.transform)
            and len(storage) == storage.max_size
        )
