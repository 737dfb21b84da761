"""HASAC (Liu et al. 2024): soft actor-critic in which the agents are updated one after another.

The critics learn the team's soft value, in which the entropy is that of the joint policy. Each
agent in turn, in a random order, minimizes alpha * log pi_i - Q(s, a). The agents before it already
act by their new policies, and those after it by their old ones. The losses are SAC's, in `sac.py`.

Departures from the paper: an agent's turn is one update, with a minibatch of its own and a step of
the critics, where the authors have one of each for all turns. All seeds have the same sequence of
orders. With a shared policy there are no turns. A group has one temperature. Targets sum one
reward, which is the agents' mean if the task has no team reward. With discrete actions, an agent's
loss sums exactly over its own actions, where the authors' code uses the Gumbel-softmax.

Checked against the authors' code (PKU-MARL/HARL), and not against the text of the paper.
"""

import random
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.objectives import LossModule

from benchmarl.algorithms.alternating_updates import (
    CountsUpdates,
    list_other_agents_parameters,
    warn_of_mingled_weights,
)
from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.masac import DecoupledSacLoss
from benchmarl.algorithms.mixing import share_team_signals
from benchmarl.algorithms.networks import build_continuous_q_critic, build_counterfactual_critic
from benchmarl.algorithms.sac import ContinuousSacLoss, Sac, SacConfig
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import override_default


class _TeamLoss:
    """What both losses share. `mask_key` says where the agents' presence is, if it varies."""

    mask_key: NestedKey | None = None

    def sum_over_agents(self, values: Tensor, data: TensorDictBase) -> Tensor:
        """Sum `values` [..., n_agents] over the agents that are present in `data`, to [..., 1]."""
        if self.mask_key is not None:
            values = values.where(data[self.mask_key], 0)
        return values.sum(-1, keepdim=True)

    def get_next_values(self, values: Tensor, next_step: TensorDictBase) -> Tensor:
        """Give an agent that has left the mean value of those that remain, [..., n_agents, 1].

        The team's return goes on without it, but its own critic learns nothing of such steps.
        """
        if self.mask_key is None:
            return values
        present = next_step[self.mask_key].unsqueeze(-1)
        count = present.sum(-2, keepdim=True)
        mean = values.where(present, 0).sum(-2, keepdim=True) / count.clamp(min=1)
        return values.where(present | (count == 0), mean)


class ContinuousHasacLoss(_TeamLoss, ContinuousSacLoss):
    """SAC's losses for continuous actions, with the entropy of the joint policy."""

    def get_soft_log_probs(self, log_probs: Tensor, data: TensorDictBase) -> Tensor:
        """Return log pi(a | o) = sum_i log pi_i(a_i | o_i) for each agent, [..., n_agents]."""
        return self.sum_over_agents(log_probs, data).expand_as(log_probs)


class DiscreteHasacLoss(_TeamLoss, DecoupledSacLoss):
    """SAC's losses for discrete actions, with the entropy of the joint policy."""

    def get_soft_log_probs(self, log_probs: Tensor, data: TensorDictBase) -> Tensor:
        """Return log pi_i(a_i | o_i) minus the others' entropies, [..., n_agents, n_actions]."""
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return log_probs - (self.sum_over_agents(entropy, data) - entropy).unsqueeze(-1)


def choose_agent(update: int, n_agents: int) -> int:
    """Return whose turn an update is. Each run of `n_agents` updates has them in a new order.

    The order follows from the count alone, since compiled updates are planned ahead.
    """
    sweep, turn = divmod(update, n_agents)
    generator = random.Random(sweep)
    return sorted(range(n_agents), key=lambda _: generator.random())[turn]


class Hasac(CountsUpdates, Sac):
    """Heterogeneous-agent SAC. It has the fields of `HasacConfig` as arguments and attributes."""

    def get_continuous_value_module(self, group: str) -> TensorDictModule:
        """Build a critic of the state and of all the group's actions."""
        shared = self.share_param_critic
        return build_continuous_q_critic(self, group, centralised=True, share_params=shared)

    def get_discrete_value_module(self, group: str) -> TensorDictModule:
        """Build a critic of each agent's actions, given the state and the others' actions."""
        return build_counterfactual_critic(self, group, share_params=self.share_param_critic)

    def make_loss(self, continuous: bool, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of either loss."""
        return ContinuousHasacLoss(**kwargs) if continuous else DiscreteHasacLoss(**kwargs)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        warn_of_mingled_weights(self, group, "HASAC", "all agents are updated at once")
        self._frozen_in_turn[group] = [
            list_other_agents_parameters(self, group, agent)
            for agent in range(len(self.group_map[group]))
        ]
        loss, has_targets = super()._get_loss(group, policy_for_loss, continuous)
        loss.mask_key = (group, "mask") if self.is_intermittent(group) else None
        return loss, has_targets

    @cached_property
    def _frozen_in_turn(self) -> dict[str, list[list[Tensor]]]:
        """The parameters that are frozen in each agent's turn, by group."""
        return {}

    def resting_parameters(self, group: str) -> Collection[Tensor]:
        """Freeze the policies of all agents but the one whose turn it is."""
        frozen = self._frozen_in_turn[group]
        return frozen[choose_agent(self.updates_made[group], len(frozen))]

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Give each agent the team's reward, `done` and `terminated`."""
        return share_team_signals(batch, group, is_intermittent=self.is_intermittent(group))


@dataclass
class HasacConfig(SacConfig):
    """The config of `Hasac` (`algorithm=hasac`). It has SAC's fields, with a lower temperature."""

    alpha_init: float = override_default(SacConfig, "alpha_init", 0.1)

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Hasac

    @staticmethod
    def has_centralized_critic() -> bool:
        return True

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend a policy for each agent, and the authors' learning rate."""
        return {"experiment.share_policy_params": False, "experiment.lr": 5e-4}
