"""MATD3 (Ackermann et al. 2019): MADDPG with twin critics, target smoothing and a delayed actor.

Departures from the paper: all agents' actions are improved together, and the target networks are
updated at every step, not only when the actor is.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.data import Bounded
from torchrl.objectives import LossModule
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.alternating_updates import CountsUpdates
from benchmarl.algorithms.common import SIGNALS, Algorithm, ExperimentView
from benchmarl.algorithms.ddpg import DdpgConfig, DdpgFields, compute_action_penalty
from benchmarl.algorithms.loss_utils import (
    average_loss,
    call_network,
    get_agent_mask,
    list_parameters,
    mean_for_logging,
)
from benchmarl.algorithms.maddpg import Maddpg
from benchmarl.configuration.fields import option


class Td3Loss(LossModule):
    """TD3's losses. TorchRL's `TD3Loss` cannot show a global state to its target critics.

    Args:
        algorithm: The algorithm whose hyperparameters are copied.
        group: The name of the group.
        actor: The deterministic policy mu.
        critics: The two critics Q_1 and Q_2.
    """

    actor_network: TensorDictModule
    actor_network_params: TensorDictBase
    target_actor_network_params: TensorDictBase
    value_network: TensorDictModule
    value_network_params: TensorDictBase
    target_value_network_params: TensorDictBase
    twin_network: TensorDictModule
    twin_network_params: TensorDictBase
    target_twin_network_params: TensorDictBase

    def __init__(
        self,
        algorithm: "Matd3",
        group: str,
        actor: TensorDictModule,
        critics: list[TensorDictModule],
    ):
        super().__init__()
        for name, network in zip(("actor", "value", "twin"), (actor, *critics), strict=True):
            self.convert_to_functional(
                network, f"{name}_network", create_target_params=algorithm.delay_value
            )
        self.group, self.reduction = group, "mean"
        self.gamma, self.loss_function = algorithm.experiment_config.gamma, algorithm.loss_function
        self.noise, self.noise_clip = algorithm.target_noise, algorithm.target_noise_clip
        self.action_penalty = algorithm.action_penalty
        spec = algorithm.action_spec[group, "action"].to(algorithm.device)
        self.bounds = (spec.space.low, spec.space.high) if isinstance(spec, Bounded) else None
        signals = [("next", group, name) for name in SIGNALS]
        self.in_keys = [*actor.in_keys, *critics[0].in_keys, (group, "action"), *signals]

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the losses, and write each agent's absolute TD error into `minibatch`.

        Args:
            minibatch: Transitions shaped [batch], or sequences shaped [batch, time].

        Returns:
            The scalars "loss_value" and "loss_actor", and the mean Q-value and target.
        """
        group, actor = self.group, self.actor_network
        critic_1, critic_2 = self.value_network, self.twin_network
        action_key, q_key = (group, "action"), (group, "state_action_value")

        # Target: y = r + gamma * min_i Q'_i(s', mu'(o') + noise).
        with torch.no_grad():
            next_step = minibatch["next"].copy()
            mu = call_network(actor, self.target_actor_network_params, next_step)[action_key]
            next_step[action_key] = self._add_smoothing_noise(mu)
            next_q = torch.minimum(
                call_network(critic_1, self.target_value_network_params, next_step)[q_key],
                call_network(critic_2, self.target_twin_network_params, next_step)[q_key],
            )
            y = next_step[group, "reward"] + self.gamma * ~next_step[group, "terminated"] * next_q

        # Critics: sum_i (Q_i(s, a) - y)^2.
        q_1 = call_network(critic_1, self.value_network_params, minibatch)[q_key]
        q_2 = call_network(critic_2, self.twin_network_params, minibatch)[q_key]
        q = torch.stack([q_1, q_2])
        minibatch[group, "td_error"] = (q.detach() - y).abs().amax(0)
        critic_loss = distance_loss(q, y.expand_as(q), self.loss_function).sum(0)

        # Actor: -Q_1(s, mu(o)).
        acted = call_network(actor, self.actor_network_params, minibatch)
        step = minibatch.copy().set(action_key, acted[action_key])
        actor_loss = -call_network(critic_1, self.value_network_params, step)[q_key]
        if self.action_penalty:
            penalty = compute_action_penalty(acted, group).unsqueeze(-1)
            actor_loss = actor_loss + self.action_penalty * penalty

        agent_mask = get_agent_mask(self, minibatch)
        return TensorDict(
            loss_value=average_loss(self, critic_loss, minibatch),
            loss_actor=average_loss(self, actor_loss, minibatch),
            pred_value=mean_for_logging(q.movedim(0, -1), agent_mask),
            target_value=mean_for_logging(y, agent_mask),
        )

    def _add_smoothing_noise(self, actions: Tensor) -> Tensor:
        noise = (self.noise * torch.randn_like(actions)).clamp(-self.noise_clip, self.noise_clip)
        if self.bounds is None:
            return actions + noise
        low, high = self.bounds
        return (actions + noise * (high - low) / 2).clamp(low, high)


@dataclass(eq=False, repr=False)
class Matd3Fields(DdpgFields):
    """The hyperparameters of MATD3: those of DDPG, and TD3's three."""

    target_noise: float = option(
        0.2,
        "Standard deviation of the smoothing noise on target actions, as a fraction of half the "
        "action range.",
        at_least=0,
    )
    target_noise_clip: float = option(
        0.5, "Largest absolute value of the smoothing noise, in the same units.", at_least=0
    )
    actor_interval: int = option(
        2, "Policy delay: the actor is updated once in this many critic updates.", at_least=1
    )


class Matd3(CountsUpdates, Maddpg, Matd3Fields):
    """Multi-agent TD3. It has the fields of `Matd3Config` as arguments and attributes."""

    squares_td_error = False

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        Matd3Fields.__init__(self, *args, **fields)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        critics = [self.get_value_module(group) for _ in range(2)]
        return Td3Loss(self, group, policy_for_loss, critics), self.delay_value

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return {
            "loss_actor": list_parameters(loss.actor_network_params),
            "loss_value": list_parameters(loss.value_network_params, loss.twin_network_params),
        }

    def resting_parameters(self, group: str) -> Collection[Tensor]:
        """Freeze the actor, except in every `actor_interval`-th update."""
        if (self.updates_made[group] + 1) % self.actor_interval == 0:
            return ()
        return list_parameters(self.get_loss_and_updater(group)[0].actor_network_params)


@dataclass
class Matd3Config(Matd3Fields, DdpgConfig):
    """The config of `Matd3` (`algorithm=matd3`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Matd3

    @staticmethod
    def has_centralized_critic() -> bool:
        return True
