"""Replacing the batch that an on-policy buffer holds with the next one."""

from __future__ import annotations

from tensordict import TensorDictBase, is_leaf_nontensor
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)

from benchmarl.tensordict_utils import FlatTensors, get_tensors
from benchmarl.torch_internals import copy_tensors
from benchmarl.torchrl_internals import get_stored_data, restart_sampler, set_stored_length

_USUAL_TYPES = TensorDictReplayBuffer, LazyTensorStorage, SamplerWithoutReplacement


class BatchOverwriter:
    """Does what `buffer.empty()` and `buffer.extend(items)` do, with one copy of each tensor.

    TorchRL's methods take as long as several updates of a small network. They are still used for
    the first batch, for a batch of another form, and for a buffer that has been customized.
    """

    def __init__(self, buffer: ReplayBuffer):
        self._buffer = buffer
        self._stored: TensorDictBase | None = None
        # For each number of items so far: the stored tensors, shaped like those of that batch.
        self._views: dict[int, FlatTensors] = {}

    def write(self, batch: TensorDictBase, item_dims: int) -> None:
        """Make `batch` the buffer's content. Its first `item_dims` dimensions count the items."""
        buffer, tensors = self._buffer, dict(batch.items(True, True, is_leaf=is_leaf_nontensor))
        count = batch.shape[:item_dims].numel()
        if (views := self._views.get(count)) and self._can_overwrite(views, tensors):
            restart_sampler(buffer.sampler)
            copy_tensors([views[key] for key in tensors], list(tensors.values()))
            set_stored_length(buffer, count)
            return
        buffer.empty()
        buffer.extend(batch.reshape(-1, *batch.shape[item_dims:]))
        self._views.pop(count, None)
        if self._is_usual() and len(buffer) == count:
            if (stored := get_stored_data(buffer.storage)) is not self._stored:
                self._stored, self._views = stored, {}
            if {*stored.keys(True, True)} - {"index"} == tensors.keys():
                self._views[count] = {
                    k: stored[k][:count].view(t.shape) for k, t in tensors.items()
                }

    def _can_overwrite(self, views: FlatTensors, tensors: FlatTensors) -> bool:
        if not self._is_usual() or get_stored_data(self._buffer.storage) is not self._stored:
            return False
        stored = get_tensors(self._stored)
        return views.keys() == tensors.keys() and all(
            (tensors[key].shape, tensors[key].requires_grad) == (view.shape, False)
            and key in stored
            and stored[key].data_ptr() == view.data_ptr()
            for key, view in views.items()
        )

    def _is_usual(self) -> bool:
        buffer = self._buffer
        return (
            (type(buffer), type(buffer.storage), type(buffer.sampler)) == _USUAL_TYPES
            and "extend" not in vars(buffer)
            and not len(buffer.transform)
        )
