"""Cutting a batch into the sequences that recurrent models learn from."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase

from benchmarl.models.recurrent import STEP_MASK


@dataclass
class Sequences:
    """Describes how a batch is cut into training sequences for a recurrent model.

    Each frame enters the loss in exactly one sequence, and no sequence is padded. At the edges of
    the batch a sequence's window is shifted inward, and the loss mask `STEP_MASK` leaves out the
    steps that belong to its neighbor.

    Attributes:
        steps: The number of steps that each environment contributes to a batch.
        length: The number of steps of a sequence that enter the loss.
        burn_in: The number of steps before those, which only warm up the hidden state.
    """

    steps: int
    length: int
    burn_in: int

    @property
    def per_env(self) -> int:
        """The number of sequences that each environment's steps are cut into."""
        return math.ceil(self.steps / self.length)

    @property
    def width(self) -> int:
        """The number of steps in a stored sequence, including the burn-in."""
        return min(self.length + self.burn_in, self.steps)

    def cut(self, batch: TensorDictBase) -> TensorDictBase:
        """Cut a batch shaped [envs, time] into sequences shaped [envs * per_env, width].

        If each environment gives one sequence, the result shares the batch's tensors.
        """
        loss_starts = torch.arange(0, self.steps, self.length, device=batch.device).unsqueeze(1)
        starts = (loss_starts - self.burn_in).clamp(0, self.steps - self.width)
        times = starts + torch.arange(self.width, device=batch.device)
        windows = batch.apply(
            lambda tensor: tensor if self.per_env == 1 else tensor[:, times].flatten(0, 1),
            batch_size=[len(batch) * self.per_env, self.width],
            names=None,
        )
        for key, nested in batch.items(True):
            if isinstance(nested, TensorDictBase):
                windows[key].batch_size = [*windows.shape, *nested.shape[2:]]
        if times.numel() > self.steps:
            loss_mask = (loss_starts <= times) & (times < loss_starts + self.length)
            windows[STEP_MASK] = loss_mask.repeat(len(batch), 1)
        return windows
