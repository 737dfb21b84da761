"""Means and deviations."""

from __future__ import annotations

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import RunningValueNorm


class Moments(RunningValueNorm):
    """Of all values so far. Before the first, normalising changes nothing."""

    def _var(self) -> Tensor:
        return torch.where(self.count > 0, super()._var(), 1.0)


class Denormalised(TensorDictModuleBase):
    """Turns a network's output under `key` from the units of `moments` into plain ones."""

    def __init__(self, key: NestedKey, device: str):
        super().__init__()
        self.in_keys = self.out_keys = [key]
        self.moments = Moments(device=device)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        (key,) = self.in_keys
        return tensordict.set(key, self.moments.denormalize(tensordict[key]))


def standardised(values: Tensor, *, over: tuple[int, ...]) -> Tensor:
    deviation, mean = torch.std_mean(values, dim=over, correction=0, keepdim=True)
    return (values - mean) / deviation.clamp(min=1e-8)
