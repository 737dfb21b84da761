"""Q-learning under a mixer, which makes the team's value from the agents'.

It learns from the team's reward, which is the agents' mean unless the task has one of its own.
"""

import abc
from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor
from torchrl.objectives import LossModule, QMixerLoss, ValueEstimators

from benchmarl.algorithms.built_in import weights_of
from benchmarl.algorithms.q import QLearner
from benchmarl.models.recurrent import LEARNED

# The actions whose values are mixed, where they may not be the greedy ones.
CHOICE = "mixed_action"


class Mixing(QLearner):
    """A subclass chooses the mixer."""

    mixer_reads_actions = False

    @abc.abstractmethod
    def get_mixer(self, group: str) -> TensorDictModule:
        """From `(group, "chosen_action_value")` to the team's `chosen_action_value`."""

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        mixer = self.get_mixer(group)
        loss = _MixerLoss(
            policy_for_loss,
            TensorDictSequential(_ValueOfChoice(group, self.is_intermittent(group)), mixer),
            delay_value=self.delay_value,
            loss_function=self.loss_function,
            action_space="categorical",
        )
        loss.double_q, loss.mixer_reads_actions = self.double_q, self.mixer_reads_actions
        loss.set_keys(
            action=(group, "action"),
            action_value=(group, "action_value"),
            local_value=(group, "chosen_action_value"),
        )
        loss.make_value_estimator(ValueEstimators.TD0, gamma=self.experiment_config.gamma)
        return loss, self.delay_value

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return {"loss": weights_of(loss.local_value_network_params, loss.mixer_network_params)}

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        batch = with_team_signals(batch, group, is_intermittent=self.is_intermittent(group))
        return self._n_step(group, batch, "reward")


def with_team_signals(
    batch: TensorDictBase, group: str, *, is_intermittent: bool
) -> TensorDictBase:
    """The team's reward and ends, at the root."""
    for name, pool in (("reward", torch.mean), ("done", torch.any), ("terminated", torch.any)):
        if batch.get(("next", name), None) is None:
            batch["next", name] = pool(batch["next", group, name], dim=-2)
    if is_intermittent:  # The game may go on without this team.
        for name in ("done", "terminated"):
            batch["next", name] = batch["next", name] | batch["next", group, name].all(-2)
    return batch


class _MixerLoss(QMixerLoss):
    """Adds double Q (van Hasselt et al. 2016), and leaves out burn-in and steps with no move."""

    double_q = mixer_reads_actions = False

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        data, keys = tensordict.copy(), self.tensor_keys
        if self.mixer_reads_actions:  # TorchRL overwrites them with the greedy ones.
            data[CHOICE] = data[keys.action]
        if self.double_q:
            with torch.no_grad():
                data["next", CHOICE] = self.local_value_network(data["next"].copy())[keys.action]
        learned, any_move = data.get(LEARNED, None), None
        if self.loss_mask_key != "auto":
            any_move = (moves := data[self.loss_mask_key].any(-1)).any()
            learned = moves | ~any_move  # Weights that are all zero would give NaN.
        if learned is not None:
            data[keys.priority_weight] = learned * data.get(keys.priority_weight, 1.0)
        losses = super().forward(data)
        tensordict.set(keys.priority, data[keys.priority])
        return losses if any_move is None else losses.set("loss", losses["loss"] * any_move)


class _ValueOfChoice(TensorDictModuleBase):
    """Where double Q has made a choice of actions, the mixer gets their values.

    For an agent that is absent it gets 0.
    """

    def __init__(self, group: str, is_intermittent: bool):
        super().__init__()
        self.in_keys = [(group, "action_value"), *[(group, "mask")] * is_intermittent]
        self.out_keys = [(group, "chosen_action_value")]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if CHOICE in tensordict:
            values = tensordict[self.in_keys[0]].gather(-1, tensordict[CHOICE].unsqueeze(-1))
            tensordict.set(self.out_keys[0], values)
        for mask in self.in_keys[1:]:
            values = torch.where(tensordict[mask].unsqueeze(-1), tensordict[self.out_keys[0]], 0)
            tensordict.set(self.out_keys[0], values)
        return tensordict
