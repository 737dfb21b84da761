"""HAPPO (Kuba et al. 2022): MAPPO in which the agents are updated one after another.

An agent's advantages are weighted by the product of the ratios that those before it have reached.
Unlike in the paper, each agent has the advantage of its own reward, and the critic is updated
along with the last agent. With a shared policy, each turn moves every agent's.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from benchmarl.algorithms.built_in import weights_of
from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.mappo import Mappo, MappoConfig
from benchmarl.models.sharing import AgentNetworks
from benchmarl.options import redefault

# What each agent's advantage is multiplied by. It is 0 for all but the one whose turn it is.
WEIGHT = "advantage_weight"


class Happo(Mappo):
    @cached_property
    def _resting(self) -> dict[str, list[Tensor]]:
        return {}

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        batch = super().process_batch(group, batch)
        return batch.set((group, WEIGHT), torch.ones_like(batch[group, "advantage"]))

    def rounds(self, group: str, buffer: TensorDictReplayBuffer) -> Iterator[None]:
        frames, n_agents = buffer.storage[: len(buffer)], len(self.group_map[group])
        weights, loss = frames[group, WEIGHT], self.get_loss_and_updater(group)[0]
        product = torch.ones_like(weights[..., 0, :])
        for turn, agent in enumerate(torch.randperm(n_agents).tolist(), start=1):
            weights.zero_()[..., agent, :] = product
            self._resting[group] = self._weights_of_others(group, agent)
            if turn < n_agents:
                self._resting[group] += weights_of(loss.critic_network_params)
            yield
            if turn < n_agents:
                product = product * self._ratios(group, buffer[: len(buffer)])[..., agent, None]

    def resting(self, group: str) -> Collection[Tensor]:
        return self._resting[group]

    def process_minibatch(self, group: str, minibatch: TensorDictBase) -> TensorDictBase:
        # The loss is a mean over the agents, of which one counts.
        scale = minibatch[group, WEIGHT] * len(self.group_map[group])
        return minibatch.copy().set((group, "advantage"), minibatch[group, "advantage"] * scale)

    @torch.no_grad()
    def _ratios(self, group: str, frames: TensorDictBase) -> Tensor:
        """Of each action's probability now to that when it was taken; 1 for an absent agent."""
        policy = self.get_policy_for_loss(group).get_dist(frames.copy())
        ratios = (policy.log_prob(frames[group, "action"]) - frames[group, "log_prob"]).exp()
        return ratios.where(frames[group, "mask"], 1) if self.is_intermittent(group) else ratios

    def _weights_of_others(self, group: str, agent: int) -> list[Tensor]:
        modules = self.get_policy_for_loss(group).modules()
        lists = [m.networks for m in modules if isinstance(m, AgentNetworks) and not m.share_params]
        others = (own for networks in lists for i, own in enumerate(networks) if i != agent)
        return [weight for network in others for weight in network.parameters()]


@dataclass
class HappoConfig(MappoConfig):
    entropy_coef: float = redefault(MappoConfig, "entropy_coef", 0.01)
    lmbda: float = redefault(MappoConfig, "lmbda", 0.95)
    normalize_advantages: bool = redefault(MappoConfig, "normalize_advantages", True)
    normalize_values: bool = redefault(MappoConfig, "normalize_values", True)

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Happo

    def recommended(self, experiment: Any) -> dict[str, Any]:
        return {
            "experiment.share_policy_params": False,
            "experiment.on_policy_n_minibatch_iters": 5,
            "experiment.lr": 5e-4,
        }
