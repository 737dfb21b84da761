"""Adding frames to a replay buffer without TorchRL's bookkeeping, where nothing needs that."""

from __future__ import annotations

import numpy as np
from torchrl.data import (
    RandomSampler,
    ReplayBuffer,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)

from benchmarl.data.replay.episodes import EpisodeSampler
from benchmarl.data.replay.storage import TransitionStorage
from benchmarl.tensordict_utils import FlatTensors
from benchmarl.torchrl_internals import advance_writer, tracks_writes

_USUAL_TYPES = TensorDictReplayBuffer, TransitionStorage, TensorDictRoundRobinWriter


def try_to_append(buffer: ReplayBuffer, frames: FlatTensors, count: int) -> bool:
    """Do what `buffer.extend` does with `count` frames, and return whether that was possible.

    TorchRL's method takes as long as the write itself. It is still needed for the first frames, for
    more than fit, and for a buffer that is prioritized or has been customized.
    """
    storage, writer = buffer.storage, buffer.writer
    is_usual = (
        (type(buffer), type(storage), type(writer)) == _USUAL_TYPES
        and type(buffer.sampler) in (RandomSampler, EpisodeSampler)
        and "extend" not in vars(buffer)
        and not len(buffer.transform)
        and not tracks_writes(buffer)
    )
    if not (is_usual and len(storage) and count <= storage.max_size):
        return False
    first = advance_writer(writer, count, storage.max_size)
    storage.write(np.arange(first, first + count) % storage.max_size, frames)
    return True
