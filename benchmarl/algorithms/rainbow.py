"""Rainbow (Hessel et al. 2018), for each agent.

It combines double Q-learning, a dueling network, n-step returns, prioritized replay, categorical
value distributions (C51) and noisy layers. Each of the six can be switched off.

Departures from the paper: the dueling streams share their hidden layer, each sample has noise of
its own, evaluation has none, and the exponent of the importance weights is constant. The learning
rate, the update of the target network and reward clipping are the experiment's.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.components.exploration import NoisyLinear
from benchmarl.algorithms.distributional import (
    ATOMS,
    FEATURES,
    Distributional,
    DistributionalLoss,
    select_action,
)
from benchmarl.algorithms.networks import build_actor_network
from benchmarl.algorithms.options import distance_option
from benchmarl.algorithms.q import Dueling, QConfig, QFields
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import option, override_default
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.models.common import AgentNetworks


class RainbowLoss(DistributionalLoss):
    """The KL divergence of the prediction from the projected target, or else the DQN loss."""

    def __init__(self, algorithm: "Rainbow", group: str, network: TensorDictModule):
        super().__init__(algorithm, group, network)
        self.support, self.loss_function = algorithm.make_support(), algorithm.loss_function

    def compute_errors(
        self, outputs: TensorDictBase, target: TensorDictBase, reward: Tensor, discount: Tensor
    ) -> tuple[Tensor, Tensor]:
        predicted, next_atoms = select_action(outputs, ATOMS), select_action(target, ATOMS)
        if self.support is None:
            q, y = predicted.squeeze(-1), (reward + discount * next_atoms).squeeze(-1)
            return distance_loss(q, y, self.loss_function), (q - y).abs()
        returns = reward + discount * self.support
        target_probs = project_onto_support(returns, next_atoms.exp(), self.support)
        kl = (target_probs * (target_probs.clamp(min=1e-12).log() - predicted)).sum(-1)
        return kl, kl.clamp(min=0)


def project_onto_support(returns: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Share each return's probability between its two nearest atoms (Bellemare et al. 2017).

    Args:
        returns: The possible returns, shaped [..., n_atoms]. They are clamped to the support.
        probs: Their probabilities, in the same shape.
        support: The evenly spaced atoms, shaped [n_atoms].

    Returns:
        The probability of each atom, shaped [..., n_atoms].
    """
    last = len(support) - 1
    position = ((returns - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    lower = position.floor().clamp(max=last - 1)
    upper_share, lower = position - lower, lower.long()
    result = torch.zeros_like(probs).scatter_add(-1, lower, probs * (1 - upper_share))
    return result.scatter_add(-1, lower + 1, probs * upper_share)


@dataclass(eq=False, repr=False)
class RainbowFields(QFields):
    """The hyperparameters of Rainbow: those of Q-learning, of C51 and of the noisy layers."""

    loss_function: str = distance_option("Loss on the TD error, used only if categorical is false")
    categorical: bool = option(
        True, "Learn a categorical distribution of returns (C51). If false, learn their mean."
    )
    n_atoms: int = option(51, "Number of atoms in the distribution's support.", at_least=2)
    v_min: float = option(-10.0, "Lowest discounted return in the support.")
    v_max: float = option(10.0, "Highest discounted return in the support.")
    noisy: bool = option(True, "Explore with noisy linear layers (NoisyNet) in the head.")
    noise_init: float = option(0.5, "Initial scale sigma_0 of the layers' noise.", at_least=0)
    hidden_size: int = option(
        128, "Size of the model's output, and of the hidden layer in the head after it.", at_least=1
    )


class Rainbow(Distributional, RainbowFields):
    """Rainbow. It has the fields of `RainbowConfig` as arguments and attributes."""

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        RainbowFields.__init__(self, *args, **fields)

    def make_support(self) -> Tensor | None:
        """Return the atoms, shaped [n_atoms], or None if `categorical` is false."""
        if not self.categorical:
            return None
        return torch.linspace(self.v_min, self.v_max, self.n_atoms, device=self.device)

    def _build_q_network(self, group: str, config: ModelConfig) -> list[TensorDictModuleBase]:
        size, n_atoms = self.hidden_size, self.n_atoms if self.categorical else 1
        n_actions = self.action_spec[group, "action"].space.n
        n_outputs = n_atoms * (n_actions + 1 if self.dueling else n_actions)

        def make_linear(out_features: int) -> nn.Module:
            if self.noisy:
                return NoisyLinear(size, out_features, self.noise_init)
            return nn.Linear(size, out_features)

        def make_head() -> nn.Module:
            return nn.Sequential(nn.ReLU(), make_linear(size), nn.ReLU(), make_linear(n_outputs))

        heads = self._build_heads(group, make_head)
        head = _CategoricalHead(heads, n_atoms, self.make_support(), self.dueling)
        return [
            build_actor_network(self, group, config, output=FEATURES, size=size),
            TensorDictModule(head, [(group, FEATURES)], [(group, ATOMS), (group, "action_value")]),
        ]

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        return RainbowLoss(self, group, policy_for_loss), self.delay_value

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Make n-step transitions, and warn if their rewards lie outside the support."""
        batch = super().process_batch(group, batch)
        low, high = batch["next", group, "reward"].aminmax()
        must_fit = self.categorical and not self.experiment_config.normalize_rewards
        if must_fit and (low < self.v_min or high > self.v_max):
            warnings.warn(
                f"Rewards of {group} lie outside Rainbow's range of returns, {self.v_min:g} to "
                f"{self.v_max:g}, and are clipped to it. Widen algorithm.v_min and "
                "algorithm.v_max.",
                stacklevel=1,
            )
        return batch

    def follow_schedule(self, group: str, progress: float) -> None:
        """Switch the noise on. It is off in weights that come from a frozen group."""
        for module in self.get_policy_for_loss(group).modules():
            if isinstance(module, NoisyLinear):
                module.loudness.fill_(1)

    def group_state(self, group: str) -> dict[str, Any]:
        """Return the ends of the support, without which the weights have no meaning."""
        return {"range": [self.v_min, self.v_max]}

    def load_group_state(self, group: str, state: dict[str, Any]) -> None:
        """Raise `ConfigError` if the checkpoint was trained with another support."""
        if self.categorical and state["range"] != [self.v_min, self.v_max]:
            raise ConfigError(
                f"The checkpoint's atoms stand for the returns {state['range']}. Use those as "
                "algorithm.v_min and algorithm.v_max, or start a new run."
            )


class _CategoricalHead(nn.Module):
    """Maps features to log-probabilities [..., n_atoms, n_actions] and to Q-values."""

    support: Tensor | None

    def __init__(self, heads: AgentNetworks, n_atoms: int, support: Tensor | None, dueling: bool):
        super().__init__()
        self.heads, self.n_atoms = heads, n_atoms
        self.combine = Dueling() if dueling else nn.Identity()
        self.register_buffer("support", support, persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.heads(features, has_agent_dim=True).unflatten(-1, (self.n_atoms, -1))
        outputs = self.combine(outputs)
        if self.support is None:
            return outputs, outputs.squeeze(-2)
        log_probs = outputs.log_softmax(-2)
        return log_probs, (log_probs.exp() * self.support.unsqueeze(-1)).sum(-2)


@dataclass
class RainbowConfig(RainbowFields, QConfig):
    """The config of `Rainbow` (`algorithm=rainbow`)."""

    double_q: bool = override_default(QConfig, "double_q", True)
    dueling: bool = override_default(QConfig, "dueling", True)
    n_step: int = override_default(QConfig, "n_step", 3)

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.v_min >= self.v_max:
            raise ConfigError(
                f"{where}.v_min is {self.v_min}, but must be below v_max, {self.v_max}."
            )

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Rainbow

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend prioritized replay and, if all groups have noisy layers, no epsilon-greedy."""
        settings = super().recommended_settings(experiment)
        if not experiment.episodes.enabled:  # Whole episodes are sampled uniformly.
            settings |= {
                "experiment.off_policy_use_prioritized_replay_buffer": True,
                "experiment.off_policy_prb_alpha": 0.5,
            }
        overrides: list[dict[str, Any]] = [{}, *experiment.group_overrides.values()]
        fields_by_group = [vars(self) | override for override in overrides]
        has_noise = all(fields["noisy"] and fields["noise_init"] for fields in fields_by_group)
        epsilons = "exploration_eps_init", "exploration_eps_end"
        has_epsilon = any(
            experiment.is_set(name) and getattr(experiment, name) for name in epsilons
        )
        if has_noise and not has_epsilon:
            settings |= {f"experiment.{name}": 0.0 for name in epsilons}
        return settings
