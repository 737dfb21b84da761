"""Independent Q-learning (Tan 1993): each agent runs DQN (Mnih et al. 2015) on its own reward.

`IqlLoss.forward` is the loss. The policy, and the departures from DQN, are in `q.py`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.objectives import DQNLoss, LossModule, ValueEstimators
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.common import SIGNALS, Algorithm
from benchmarl.algorithms.loss_utils import (
    average_loss,
    call_network,
    compute_td_target,
    list_parameters,
    make_group_keys,
)
from benchmarl.algorithms.q import QConfig, QLearner, gather_action_values
from benchmarl.data.replay.n_step import STEPS


class IqlLoss(DQNLoss):
    """The DQN loss of each agent. It takes the arguments of TorchRL's `DQNLoss`."""

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the loss, and write each agent's squared TD error into `minibatch`.

        Args:
            minibatch: Transitions shaped [batch], or sequences shaped [batch, time].

        Returns:
            The scalar "loss".
        """
        keys, network, next_step = self.tensor_keys, self.value_network, minibatch["next"]
        online, target = self.value_network_params, self.target_value_network_params

        # Q(o, a) of the actions that were taken.
        all_q = call_network(network, online, minibatch)[keys.action_value]
        q = gather_action_values(all_q, minibatch[keys.action]).squeeze(-1)

        # Target: y = r + gamma * Q'(o', a'). The action a' is greedy for Q', or in double
        # Q-learning (van Hasselt et al. 2016) for Q. The network never chooses a masked action.
        with torch.no_grad():
            if self.double_dqn:
                next_action = call_network(network, online, next_step)[keys.action]
                all_next_q = call_network(network, target, next_step)[keys.action_value]
                next_q = gather_action_values(all_next_q, next_action)
            else:
                next_q = call_network(network, target, next_step)[keys.value]
            y = compute_td_target(self, minibatch, next_q)

        minibatch.set(keys.priority, (q.detach() - y).pow(2).unsqueeze(-1))
        error = distance_loss(q, y, self.loss_function)
        return TensorDict(loss=average_loss(self, error, minibatch))


class Iql(QLearner):
    """Independent Q-learning. It has the fields of `IqlConfig` as arguments and attributes."""

    def make_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of `IqlLoss`."""
        return IqlLoss(**kwargs)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        loss = self.make_loss(
            value_network=policy_for_loss,
            delay_value=self.delay_value,
            double_dqn=self.double_q,
            loss_function=self.loss_function,
            action_space="categorical",
        )
        keys = make_group_keys(group, *SIGNALS, "action", "action_value")
        loss.set_keys(**keys, value=(group, "chosen_action_value"), priority=(group, "td_error"))
        loss.make_value_estimator(ValueEstimators.TD0, gamma=self.experiment_config.gamma)
        loss.value_estimator.set_keys(steps_to_next_obs=(group, STEPS))
        return loss, self.delay_value

    def choose_extensions(self, group: str) -> list[type]:
        """Add CQL's penalty on each agent's values, if `cql_weight` asks for it."""
        if not self.cql_weight:
            return []
        from benchmarl.algorithms.conservative import IndependentCql

        return [IndependentCql]

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return {"loss": list_parameters(loss.value_network_params)}

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Give each agent its own reward and, with `n_step`, make n-step transitions."""
        batch = self._make_n_step(group, super().process_batch(group, batch), (group, "reward"))
        if STEPS in batch:  # The TD target needs n in the shape of the reward.
            batch[group, STEPS] = batch[STEPS].unsqueeze(-2).expand(*batch[group].shape, 1)
        return batch


@dataclass
class IqlConfig(QConfig):
    """The config of `Iql` (`algorithm=iql`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Iql
