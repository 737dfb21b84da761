"""Running means and standard deviations, for normalizing observations, rewards and values."""

from __future__ import annotations

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import RunningValueNorm


class RunningMeanStd(RunningValueNorm):
    """The mean and standard deviation of all values seen so far, which start as 0 and 1."""

    def update_where(self, values: Tensor, where: Tensor | None) -> None:
        """Add the `values` that the mask `where` selects, or all of them if it is None."""
        if where is None or where.any():
            self.update(values if where is None else values[where])

    def scale(self) -> Tensor:
        """Return the standard deviation."""
        variance = (self.m2 / self.count.clamp(min=1.0)).clamp(min=self.epsilon)
        return torch.where(self.count > 0, variance, 1.0).sqrt()

    def normalize(self, values: Tensor) -> Tensor:
        """Return (values - mean) / std."""
        return (values - self.mean) / self.scale()

    def denormalize(self, values: Tensor) -> Tensor:
        """Return values * std + mean."""
        return values * self.scale() + self.mean


class Denormalize(TensorDictModuleBase):
    """Converts a network's normalized output under `key` to real units, by its own `moments`."""

    def __init__(self, key: NestedKey, device: str, size: int = 1):
        super().__init__()
        self.in_keys = self.out_keys = [key]
        self.moments = RunningMeanStd(shape=size, device=device)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        (key,) = self.in_keys
        return tensordict.set(key, self.moments.denormalize(tensordict[key]))


def standardize(values: Tensor, *, dim: tuple[int, ...], mask: Tensor | None = None) -> Tensor:
    """Give `values` mean 0 and standard deviation 1 along `dim`.

    Entries where `mask` is false are left out of the statistics, and become 0.
    """
    if mask is None:
        std, mean = torch.std_mean(values, dim=dim, correction=0, keepdim=True)
    else:
        weights = mask / mask.sum(dim, keepdim=True).clamp(min=1)
        mean = (values * weights).sum(dim, keepdim=True)
        std = ((values - mean).square() * weights).sum(dim, keepdim=True).sqrt()
        values = torch.where(mask, values, mean)
    return (values - mean) / std.clamp(min=1e-8)
