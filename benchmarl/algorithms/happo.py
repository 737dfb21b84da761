"""HAPPO (Kuba et al. 2022): MAPPO in which the agents are updated one after another.

An agent's advantages are multiplied by the product of the probability ratios that the agents before
it have reached. The loss itself is PPO's, in `ppo.py`.

Departures from the paper: each agent has the advantage of its own reward, and the critic is updated
before the agents, which changes no advantage. With a shared policy, each turn moves all agents.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer
from torchrl.objectives import LossModule

from benchmarl.algorithms.alternating_updates import (
    list_other_agents_parameters,
    warn_of_mingled_weights,
)
from benchmarl.algorithms.common import AGENT_MASK, Algorithm
from benchmarl.algorithms.loss_utils import list_parameters
from benchmarl.algorithms.mappo import Mappo, MappoConfig
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import override_default
from benchmarl.errors import ConfigError
from benchmarl.models.recurrent import STEP_MASK

# The factor on each agent's advantage, [..., n_agents, 1]. In an agent's turn the others have 0.
ADVANTAGE_WEIGHT = "advantage_weight"


class Happo(Mappo):
    """Heterogeneous-agent PPO. It has the fields of `HappoConfig` as arguments and attributes."""

    @cached_property
    def _frozen(self) -> dict[str, list[Tensor]]:
        """The parameters of each group that are frozen in the current round."""
        return {}

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        loss, has_targets = super()._get_loss(group, policy_for_loss, continuous)
        loss.loss_mask_key = group, AGENT_MASK
        effect = "the optimizer's momentum moves an agent in the others' turns"
        warn_of_mingled_weights(self, group, "HAPPO", effect)
        return loss, has_targets

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Compute the advantages as PPO does, and give each a weight of 1."""
        batch = super().process_batch(group, batch)
        return batch.set((group, ADVANTAGE_WEIGHT), torch.ones_like(batch[group, "advantage"]))

    def update_rounds(self, group: str, buffer: TensorDictReplayBuffer) -> Iterator[None]:
        """Yield one round for the critic, and then one for each agent in a random order."""
        loss, n_agents = self.get_loss_and_updater(group)[0], len(self.group_map[group])
        # The critic's round comes first, where `target_kl` cannot end it.
        self._frozen[group] = list_parameters(loss.actor_network_params)
        yield
        weights = buffer.storage[: len(buffer)][group, ADVANTAGE_WEIGHT]  # A view into the buffer.
        product = torch.ones_like(weights[..., 0, :])
        for turn, agent in enumerate(torch.randperm(n_agents).tolist(), start=1):
            weights.zero_()[..., agent, :] = product
            others = list_other_agents_parameters(self, group, agent)
            self._frozen[group] = others + list_parameters(loss.critic_network_params)
            yield
            if turn < n_agents:
                ratios = self._compute_ratios(group, buffer[: len(buffer)])
                product = product * ratios[..., agent, None]

    def resting_parameters(self, group: str) -> Collection[Tensor]:
        """Return all parameters but those of the critic or the agent whose round it is."""
        return self._frozen[group]

    def process_minibatch(self, group: str, minibatch: TensorDictBase) -> TensorDictBase:
        """Weight the advantages, and mask out all agents but the one whose turn it is."""
        data, weights = minibatch.copy(), minibatch[group, ADVANTAGE_WEIGHT]
        mask = (weights != 0).squeeze(-1) & data.get((group, AGENT_MASK), True)
        data[group, AGENT_MASK] = (
            mask & data[STEP_MASK].unsqueeze(-1) if STEP_MASK in data else mask
        )
        return data.set((group, "advantage"), data[group, "advantage"] * weights)

    @torch.no_grad()
    def _compute_ratios(self, group: str, frames: TensorDictBase) -> Tensor:
        """Return pi(a | o) / pi_old(a | o), shaped [..., n_agents]. An absent agent's is 1."""
        pi = self.get_policy_for_loss(group).get_dist(frames.copy())
        ratios = (pi.log_prob(frames[group, "action"]) - frames[group, "log_prob"]).exp()
        return ratios.where(frames[group, "mask"], 1) if self.is_intermittent(group) else ratios


@dataclass
class HappoConfig(MappoConfig):
    """The config of `Happo` (`algorithm=happo`). It has MAPPO's fields, with other defaults."""

    entropy_coef: float = override_default(MappoConfig, "entropy_coef", 0.01)
    lmbda: float = override_default(MappoConfig, "lmbda", 0.95)
    normalize_advantages: bool = override_default(MappoConfig, "normalize_advantages", True)
    normalize_values: bool = override_default(MappoConfig, "normalize_values", True)

    def check_fields(self, where: str) -> None:
        if self.recompute_advantages:
            raise ConfigError(
                f"HAPPO weights the batch's advantages. Set {where}.recompute_advantages=false."
            )
        super().check_fields(where)

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Happo

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend a policy for each agent, five epochs, and a learning rate."""
        return {
            "experiment.share_policy_params": False,
            "experiment.on_policy_n_minibatch_iters": 5,
            "experiment.lr": 5e-4,
        }
