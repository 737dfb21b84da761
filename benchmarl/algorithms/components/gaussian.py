"""Building a Gaussian policy's distribution from a network's raw outputs."""

from __future__ import annotations

from tensordict.nn import NormalParamExtractor
from torch import Tensor
from torch.distributions import Distribution
from torchrl.data import Bounded, TensorSpec
from torchrl.modules import IndependentNormal, TanhNormal

from benchmarl.algorithms.components.fixed_actions import PartlyFixedNormal, has_fixed_components


class GaussianFactory:
    """Maps outputs [..., 2 * n] to a diagonal Gaussian over n components of an action.

    The first half of the outputs are the means, and the second give the standard deviations.

    Args:
        scale_mapping: The function that makes a standard deviation positive.
        spec: The spec of the whole action.
        squash: Whether tanh squashes the components into their bounds, if they have any.
        first: The index of the first continuous component in the action.
    """

    def __init__(self, scale_mapping: str, spec: TensorSpec, *, squash: bool, first: int = 0):
        self.split = NormalParamExtractor(scale_mapping=scale_mapping)
        self.squash = squash and isinstance(spec, Bounded)
        self.is_partly_fixed = has_fixed_components(spec, first)
        self.bounds = []
        if self.squash or self.is_partly_fixed:
            self.bounds = [spec.space.low[..., first:], spec.space.high[..., first:]]

    def __call__(self, outputs: Tensor, agents: slice = slice(None)) -> Distribution:
        """Return the distribution of `agents`, whose outputs these are."""
        if not self.bounds:
            return IndependentNormal(*self.split(outputs))
        low, high = (bound[agents].to(outputs.device) for bound in self.bounds)
        loc, scale = self.split(outputs)
        if self.is_partly_fixed:
            return PartlyFixedNormal(loc, scale, low, high, self.squash)
        return TanhNormal(loc, scale, low=low, high=high)
