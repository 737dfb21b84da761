"""Laying out whole episodes for an update, and sampling them from a replay buffer.

Episodes differ in length, whereas a compiled graph has one shape. They are therefore packed into
rows of the task's `max_steps`, several to a row where they fit, and the rows are padded to one of
a few counts. Padding repeats the last step of an episode, so it is valid input for any network,
and no return is carried across it.
"""

from __future__ import annotations

import bisect
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import Sampler, Storage

from benchmarl.models.recurrent import STEP_MASK

# Each row count is about this fraction of the next larger one, and needs a graph of its own.
ROW_COUNT_RATIO, MAX_ROW_COUNTS = 0.75, 8


class PaddedFrames(NamedTuple):
    """Indices of frames, and a mask in the same shape that is false for the padding."""

    indices: Tensor
    mask: Tensor


class EpisodeLayout:
    """Arranges up to `n_episodes` episodes, none of which has more than `max_steps` steps.

    Attributes:
        row_counts: The numbers of rows that a result can have, in rising order.
    """

    def __init__(self, n_episodes: int, max_steps: int):
        self.max_steps, self.row_counts = max_steps, [n_episodes]
        while self.row_counts[0] > 1 and len(self.row_counts) < MAX_ROW_COUNTS:
            smallest = self.row_counts[0]
            self.row_counts.insert(0, min(math.ceil(ROW_COUNT_RATIO * smallest), smallest - 1))

    def pack(self, starts: list[int], lengths: list[int]) -> PaddedFrames:
        """Return the frames of these episodes, shaped [rows, max_steps]. No episode is split."""
        width, last = self.max_steps, starts[-1] + lengths[-1] - 1
        indices = np.full(self.row_counts[-1] * width, last)
        mask = np.zeros(len(indices), dtype=bool)
        waiting, n_rows = sorted(zip(lengths, starts, strict=True)), 0
        assert waiting[-1][0] <= width
        while waiting:
            position, n_rows = n_rows * width, n_rows + 1
            # A row takes the longest episode that still fits, until none does.
            while n_fitting := bisect.bisect(waiting, (n_rows * width - position, math.inf)):
                length, start = waiting.pop(n_fitting - 1)
                place = slice(position, position := position + length)
                indices[place], mask[place] = np.arange(start, start + length), True
        size = self._round_up(n_rows) * width
        return PaddedFrames(
            *(torch.from_numpy(a[:size].reshape(-1, width)) for a in (indices, mask))
        )

    def pad(self, frames: np.ndarray) -> PaddedFrames:
        """Return the indices `frames` in one dimension, padded with the last of them."""
        size = self._round_up(math.ceil(len(frames) / self.max_steps)) * self.max_steps
        indices = np.full(size, frames[-1])
        indices[: len(frames)] = frames
        return PaddedFrames(*map(torch.from_numpy, (indices, np.arange(size) < len(frames))))

    def _round_up(self, n_rows: int) -> int:
        return self.row_counts[bisect.bisect_left(self.row_counts, n_rows)]


class EpisodeSampler(Sampler):
    """Samples whole episodes uniformly and without replacement, from a ring buffer of frames.

    A sample has one dimension, and its `STEP_MASK` is false for the padding.

    Args:
        batch_size: The number of episodes in a sample.
        buffer_size: The number of the newest episodes that are sampled from.
        capacity: The number of frames that the storage holds.
        max_steps: The largest number of steps in an episode.
        in_rows: Whether a sample must be divisible into rows of `max_steps` that split no episode.
    """

    def __init__(
        self, *, batch_size: int, buffer_size: int, capacity: int, max_steps: int, in_rows: bool
    ):
        super().__init__()
        self.batch_size, self.buffer_size, self.capacity = batch_size, buffer_size, capacity
        self.layout, self.in_rows = EpisodeLayout(batch_size, max_steps), in_rows
        self._empty()

    def _empty(self) -> None:
        # Episode i lies between the bounds i and i + 1, which count all frames ever written.
        self._bounds = np.zeros(1, dtype=np.int64)

    @property
    def n_episodes(self) -> int:
        """The number of episodes that can be sampled."""
        return len(self._bounds) - 1

    def add_episodes(self, lengths: list[int]) -> None:
        """Note that episodes of these lengths have been written, and forget the oldest."""
        bounds = np.concatenate([self._bounds, self._bounds[-1] + np.cumsum(lengths)])
        first_intact = int(bounds.searchsorted(bounds[-1] - self.capacity))
        self._bounds = bounds[max(first_intact, len(bounds) - 1 - self.buffer_size) :]

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Tensor]]:
        """Return the frames of `self.batch_size` episodes. The argument counts no episodes."""
        if not self.n_episodes:
            raise RuntimeError("The replay buffer has no episode to sample.")
        chosen = torch.randperm(self.n_episodes)[: self.batch_size].numpy()
        starts, ends = self._bounds[chosen], self._bounds[chosen + 1]
        if self.in_rows:
            indices, mask = self.layout.pack(starts.tolist(), (ends - starts).tolist())
        else:
            indices, mask = self.layout.pad(np.concatenate([*map(np.arange, starts, ends)]))
        return indices.flatten() % self.capacity, {STEP_MASK: mask.flatten()}

    def fits(self, state_dict: dict[str, Any]) -> bool:
        """Return whether `state_dict` is that of a sampler whose episodes this one can lay out."""
        if "bounds" not in state_dict or state_dict["capacity"] != self.capacity:
            return False
        return bool((state_dict["bounds"].diff() <= self.layout.max_steps).all())

    def state_dict(self) -> dict[str, Any]:
        return {"bounds": torch.tensor(self._bounds), "capacity": self.capacity}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._bounds = np.array(state_dict["bounds"].tolist()[-1 - self.buffer_size :])

    def dumps(self, path: Any) -> None:
        torch.save(self.state_dict(), f"{path}.pt")

    def loads(self, path: Any) -> None:
        self.load_state_dict(torch.load(f"{path}.pt", weights_only=True))
