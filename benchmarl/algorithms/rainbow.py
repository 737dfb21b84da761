"""Rainbow (Hessel et al. 2018), for each agent.

Unlike in the paper, the duelling streams share their hidden layer, each sample has noise of its
own, the exponent of the importance weights is constant, and rewards are not clipped unless
`experiment.reward_clip` says so. Set `v_min` and `v_max` around the task's discounted returns.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.distributional import (
    FEATURES,
    Distributional,
    ReturnsLoss,
    is_drawing,
    of_action,
)
from benchmarl.algorithms.networks import actor_network
from benchmarl.algorithms.q import Dueling, QConfig, QFields
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.models.sharing import AgentNetworks
from benchmarl.options import option, redefault

# Shaped [..., atoms, actions]. Without categorical values there is one atom, which is the value.
ATOMS = "atoms"


@dataclass(eq=False, repr=False)
class RainbowFields(QFields):
    categorical: bool = option(True, "Learn a distribution of returns; if false, their mean.")
    n_atoms: int = option(51, "Returns that the distribution can take.", at_least=2)
    v_min: float = option(-10.0, "The lowest of them.")
    v_max: float = option(10.0, "The highest.")
    noisy: bool = option(True, "Explore by noise in the last two layers' weights.")
    noise_init: float = option(0.5, "The first size of that noise.", at_least=0)
    hidden_size: int = option(128, "Features from the model, and in the layer after.", at_least=1)


class Rainbow(Distributional, RainbowFields):
    def _value_network(self, group: str, config: ModelConfig) -> list[TensorDictModuleBase]:
        size, atoms = self.hidden_size, self.n_atoms if self.categorical else 1
        outputs = atoms * (self.action_spec[group, "action"].space.n + self.dueling)

        def linear(n_out: int) -> nn.Module:
            if self.noisy:
                return NoisyLinear(size, n_out, self.noise_init)
            return nn.Linear(size, n_out)

        heads = self._heads(
            group, lambda: nn.Sequential(nn.ReLU(), linear(size), nn.ReLU(), linear(outputs))
        )
        head = _Head(heads, atoms, self._support(), self.dueling)
        keys = [(group, FEATURES)], [(group, ATOMS), (group, "action_value")]
        return [
            actor_network(self, group, config, output=FEATURES, size=size),
            TensorDictModule(head, *keys),
        ]

    def _support(self) -> Tensor | None:
        if not self.categorical:
            return None
        return torch.linspace(self.v_min, self.v_max, self.n_atoms, device=self.device)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        loss = _RainbowLoss(self, group, policy_for_loss)
        loss.support, loss.distance = self._support(), self.loss_function
        return loss, self.delay_value


class _Head(nn.Module):
    support: Tensor | None

    def __init__(self, heads: AgentNetworks, atoms: int, support: Tensor | None, dueling: bool):
        super().__init__()
        self.heads, self.atoms, self.combine = heads, atoms, Dueling() if dueling else nn.Identity()
        self.register_buffer("support", support, persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.heads(features, has_agent_dim=True).unflatten(-1, (self.atoms, -1))
        outputs = self.combine(outputs)
        if self.support is None:
            return outputs, outputs.squeeze(-2)
        log_masses = outputs.log_softmax(-2)
        return log_masses, (log_masses.exp() * self.support.unsqueeze(-1)).sum(-2)


class _RainbowLoss(ReturnsLoss):
    support: Tensor | None
    distance: str

    def errors(
        self, now: TensorDictBase, later: TensorDictBase, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        predicted, following = of_action(now, ATOMS), of_action(later, ATOMS)
        if self.support is None:
            value, target = predicted.squeeze(-1), (reward + discount * following).squeeze(-1)
            return distance_loss(value, target, self.distance), (value - target).abs()
        target = projected(reward + discount * self.support, following.exp(), self.support)
        divergence = (target * (target.clamp(min=1e-12).log() - predicted)).sum(-1)
        return divergence, divergence.clamp(min=0)


def projected(returns: Tensor, masses: Tensor, support: Tensor) -> Tensor:
    """Each return's mass, shared between its two nearest atoms (Bellemare et al. 2017)."""
    last = len(support) - 1
    places = ((returns - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    below = places.floor().clamp(max=last - 1)
    upper_share, below = places - below, below.long()
    result = torch.zeros_like(masses).scatter_add(-1, below, masses * (1 - upper_share))
    return result.scatter_add(-1, below + 1, masses * upper_share)


class NoisyLinear(nn.Linear):
    """Factorised noise (Fortunato et al. 2018). TorchRL's keeps its own in buffers, as state."""

    def __init__(self, inputs: int, outputs: int, noise_init: float):
        super().__init__(inputs, outputs)
        self.weight_noise = nn.Parameter(torch.full_like(self.weight, noise_init / inputs**0.5))
        self.bias_noise = nn.Parameter(torch.full_like(self.bias, noise_init / inputs**0.5))

    def forward(self, inputs: Tensor) -> Tensor:
        means = super().forward(inputs)
        if not is_drawing():
            return means
        before, after = (x.sign() * x.abs().sqrt() for x in map(torch.randn_like, (inputs, means)))
        noise = nn.functional.linear(inputs * before, self.weight_noise, self.bias_noise)
        return means + after * noise


@dataclass
class RainbowConfig(RainbowFields, QConfig):
    double_q: bool = redefault(QConfig, "double_q", True)
    dueling: bool = redefault(QConfig, "dueling", True)
    n_step: int = redefault(QConfig, "n_step", 3)

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.v_min >= self.v_max:
            raise ConfigError(
                f"{where}.v_min is {self.v_min}, but must be below v_max, {self.v_max}."
            )

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Rainbow

    def recommended(self, experiment: Any) -> dict[str, Any]:
        no_epsilon = {f"experiment.exploration_eps_{end}": 0.0 for end in ("init", "end")}
        return {
            "experiment.off_policy_use_prioritized_replay_buffer": True,
            "experiment.off_policy_prb_alpha": 0.5,
            **(no_epsilon if self.noisy else {}),
        }
