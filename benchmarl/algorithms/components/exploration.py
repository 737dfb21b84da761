"""Exploration: random actions, epsilon-greedy, Gaussian action noise and noisy layers.

Our annealing is a function of the frame count. TorchRL's modules subtract a step for each frame, in
Python, which is slow and accumulates rounding errors.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, TensorSpec
from torchrl.envs import ExplorationType, exploration_type

from benchmarl.configuration.experiment import ExperimentConfig


def is_exploring() -> bool:
    """Return whether policies should sample, as in collection, and not act deterministically."""
    return exploration_type() in (ExplorationType.RANDOM, None)


def exploration_level(module: nn.Module) -> Tensor | None:
    """Return the `eps` or `sigma` of an annealed exploration module, or None for any other.

    This recognizes TorchRL's modules and user-defined ones as well as ours.
    """
    level = getattr(module, "eps", getattr(module, "sigma", None))
    return level if isinstance(level, Tensor) and hasattr(module, "step") else None


class RandomActions(TensorDictModuleBase):
    """Replaces each agent's action, with probability `eps`, by a random one that is allowed.

    Args:
        group: The name of the group.
        spec: The spec of the group's action.
        is_masked: Whether `(group, "action_mask")` says which actions are allowed.
        eps: The probability of a random action.
        choices: The sizes of the discrete parts with which a factored action begins.
    """

    eps: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        group: str,
        spec: TensorSpec,
        *,
        is_masked: bool,
        eps: float,
        choices: Sequence[int] = (),
    ):
        super().__init__()
        self.choices = list(choices)
        self.action_key, self.mask_key = (group, "action"), (group, "action_mask")
        self.in_keys = [self.action_key, self.mask_key] if is_masked else [self.action_key]
        self.out_keys = [self.action_key]
        self.n_actions = spec.space.n if isinstance(spec, Categorical) else None
        self.register_buffer("eps", torch.tensor(float(eps), device=spec.device))
        self.is_bounded = isinstance(spec, Bounded)
        if self.is_bounded:
            self.register_buffer("low", spec.space.low.clone(), persistent=False)
            self.register_buffer("high", spec.space.high.clone(), persistent=False)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if is_exploring():
            tensordict.set(self.action_key, self.explore(tensordict[self.action_key], tensordict))
        return tensordict

    def explore(self, action: Tensor, data: TensorDictBase) -> Tensor:
        """Return the exploring counterpart of `action`. `data` holds any action mask."""
        if self.n_actions is not None:
            scores = self._draw_scores((*action.shape, self.n_actions), action.device, data)
            random_action = scores.argmax(-1)
        elif self.is_bounded:
            random_action = torch.lerp(self.low, self.high, torch.rand_like(action))
        else:
            random_action = torch.randn_like(action)
        if self.choices:
            scores = self._draw_scores((*action.shape[:-1], sum(self.choices)), action.device, data)
            indices = torch.stack([part.argmax(-1) for part in scores.split(self.choices, -1)], -1)
            continuous_part = random_action[..., len(self.choices) :]
            random_action = torch.cat([indices.to(random_action.dtype), continuous_part], -1)
        uniform = torch.rand(action.shape[: data.ndim + 1], device=action.device)  # One per agent.
        uniform = uniform.view(*uniform.shape, *[1] * (action.ndim - uniform.ndim))
        return torch.where(uniform < self.get_probability(), random_action, action)

    def get_probability(self) -> Tensor | float:
        """Return the probability of a random action."""
        return self.eps

    def _draw_scores(
        self, shape: Sequence[int], device: torch.device, data: TensorDictBase
    ) -> Tensor:
        """Draw a score for each action, whose argmax is uniform over the allowed ones."""
        scores = torch.rand(shape, device=device)
        is_masked = self.mask_key in self.in_keys
        return torch.where(data[self.mask_key], scores, -1.0) if is_masked else scores


class AnnealedExploration(RandomActions):
    """Anneals `eps` linearly from `exploration_eps_init` to `exploration_eps_end`."""

    frames: Tensor

    def __init__(
        self, group: str, spec: TensorSpec, config: ExperimentConfig, *, is_masked: bool = False
    ):
        super().__init__(group, spec, is_masked=is_masked, eps=config.exploration_eps_init)
        self.eps_init, self.eps_end = config.exploration_eps_init, config.exploration_eps_end
        self.anneal_frames = max(config.get_exploration_anneal_frames(False), 1)
        self.register_buffer("frames", torch.tensor(0, device=spec.device))

    def step(self, frames: int = 1) -> None:
        """Advance the schedule by this many collected frames."""
        self.frames.add_(frames)
        progress = min(int(self.frames) / self.anneal_frames, 1)
        self.eps.fill_(self.eps_init + (self.eps_end - self.eps_init) * progress)


class EpsilonGreedy(AnnealedExploration):
    """Epsilon-greedy exploration, with an annealed probability of a random action.

    Attributes:
        evaluation_eps: The probability in evaluation mode, or None if it is `eps` there too.
    """

    evaluation_eps: float | None = None

    def get_probability(self) -> Tensor | float:
        return self.eps if self.evaluation_eps is None or self.training else self.evaluation_eps


class GaussianNoise(AnnealedExploration):
    """Adds Gaussian noise with an annealed standard deviation, and clamps actions to bounds."""

    @property
    def sigma(self) -> Tensor:
        """The standard deviation of the noise."""
        return self.eps

    def explore(self, action: Tensor, data: TensorDictBase) -> Tensor:
        action = action + self.sigma * torch.randn_like(action)
        return action.clamp(self.low, self.high) if self.is_bounded else action


class NoisyLinear(nn.Linear):
    """A linear layer with factorized Gaussian noise (Fortunato et al. 2018).

    Each row of the input gets new noise. TorchRL's layer keeps one sample in buffers, as state.
    """

    # A factor on the noise: 1, or 0 while the group is frozen. The name is a key in checkpoints.
    loudness: Tensor

    def __init__(self, in_features: int, out_features: int, noise_init: float):
        super().__init__(in_features, out_features)
        self.register_buffer("loudness", torch.tensor(1.0))
        sigma = noise_init / in_features**0.5
        self.weight_noise = nn.Parameter(torch.full_like(self.weight, sigma))
        self.bias_noise = nn.Parameter(torch.full_like(self.bias, sigma))

    def forward(self, inputs: Tensor) -> Tensor:
        means = super().forward(inputs)
        if not is_exploring():
            return means
        eps_in, eps_out = (
            x.sign() * x.abs().sqrt() for x in map(torch.randn_like, (inputs, means))
        )
        noise = nn.functional.linear(inputs * eps_in, self.weight_noise, self.bias_noise)
        return means + self.loudness * eps_out * noise
