"""Collectors that step one rank's share of the environments, and return the batch of all ranks."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.collective import Collective
from benchmarl.errors import RankError
from benchmarl.rollout.collector import Collector
from benchmarl.rollout.episode_collector import EpisodeCollector
from benchmarl.tensordict_utils import FlatTensors, flatten_tensors, unflatten_tensors

_EPISODE_IDS = "collector", "traj_ids"
_STARTS = "collector", "episode_starts"


class GatheringCollector(Collector):
    """A `Collector` whose batches hold the environments of rank 0, then those of rank 1, and so on.

    Its `env` is only this rank's share.
    """

    def __init__(self, *args: Any, collective: Collective, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self._collective = collective

    def _assemble_batch(self, chunks: list[FlatTensors]) -> TensorDictBase:
        own = flatten_tensors(super()._assemble_batch(chunks))
        ids, share = own[_EPISODE_IDS], self.env.batch_size[0]
        # As in one process, environment i of n has the episodes i, i + n, i + 2n and so on.
        rounds = ids // share * self._collective.size + self._collective.rank
        own[_EPISODE_IDS] = rounds * share + ids % share
        own[_STARTS] = self.episode_starts.to(ids.device)
        whole = self._gather(own)
        self.episode_starts = whole.pop(_STARTS).cpu()
        n_envs, n_steps = self.episode_starts.shape
        return unflatten_tensors(whole, self.env, n_steps, n_envs=n_envs)

    def _gather(self, own: FlatTensors) -> FlatTensors:
        """Join the ranks' tensors, each shaped [envs, time, ...]."""
        return {key: each.flatten(0, 1) for key, each in _gather_all(own, self._collective).items()}


class GatheringEpisodeCollector(GatheringCollector, EpisodeCollector):
    """The same for whole episodes, of which each rank has another number of frames."""

    def _gather(self, own: FlatTensors) -> FlatTensors:
        length = own[_STARTS].shape[1]
        lengths = self._collective.gather(torch.tensor([length]))
        steps = torch.arange(int(lengths.max()))
        padded = {key: tensor[0, steps.clamp(max=length - 1)] for key, tensor in own.items()}
        parts = _gather_all(padded, self._collective)
        return {key: each[steps < lengths].unsqueeze(0) for key, each in parts.items()}


def _gather_all(tensors: FlatTensors, collective: Collective) -> FlatTensors:
    """Return each tensor of all ranks, shaped [ranks, ...]. They travel as one row of bytes."""
    form = repr([(key, tensor.shape, tensor.dtype) for key, tensor in tensors.items()])
    if len(collective.gather(torch.tensor([zlib.crc32(form.encode())])).unique()) > 1:
        raise RankError(
            "The ranks' environments return different keys, shapes or dtypes, so their batches "
            "cannot be joined. Give every environment the same observations and infos."
        )
    pieces = [_copy_as_row(tensor).view(torch.uint8) for tensor in tensors.values()]
    parts = collective.gather(torch.cat(pieces)).split([len(piece) for piece in pieces], 1)
    return {
        key: _copy_as_row(part).view(tensor.dtype).view(collective.size, *tensor.shape)
        for (key, tensor), part in zip(tensors.items(), parts, strict=True)
    }


def _copy_as_row(tensor: Tensor) -> Tensor:
    """Return a flat copy, whose alignment and stride allow viewing it with another dtype."""
    row = tensor.new_empty(tensor.numel())
    row.view(tensor.shape).copy_(tensor)
    return row
