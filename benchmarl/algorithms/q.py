"""Deep Q-learning (Mnih et al. 2015) for a group of agents, alone or under a mixer.

Each agent acts greedily on its own action values, and explores by epsilon-greedy. A mixer
learns from the team's reward, which is the agents' mean unless the task has one of its own.
"""

import abc
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import QValueModule
from torchrl.objectives import LossModule, QMixerLoss, ValueEstimators

from benchmarl.algorithms.built_in import OffPolicy, OffPolicyConfig, distance_option, weights_of
from benchmarl.algorithms.exploration import EpsilonGreedy
from benchmarl.algorithms.networks import actor_network
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.models.recurrent import LEARNED
from benchmarl.options import option
from benchmarl.replay.n_step import n_step_transitions


@dataclass(eq=False, repr=False)
class QFields:
    delay_value: bool = option(True, "Whether targets come from a delayed copy of the networks.")
    loss_function: str = distance_option("The loss of the error in value.")

    double_q: bool = option(
        False, "The trained network picks the next action, and the delayed one values it."
    )
    dueling: bool = option(
        False, "An action's value is the observation's value plus the action's centred advantage."
    )
    n_step: int = option(1, "Rewards that a target sums before it bootstraps.", at_least=1)


@dataclass
class QConfig(QFields, OffPolicyConfig):
    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.double_q and not self.delay_value:
            raise ConfigError(f"{where}.double_q needs a delayed network. Set delay_value=true.")

    @staticmethod
    def supports_continuous_actions() -> bool:
        return False

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True


class QLearner(OffPolicy, QFields):
    """A subclass chooses the loss."""

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        values, size = (group, "action_value"), self.action_spec[group, "action"].space.n
        return TensorDictSequential(
            actor_network(self, group, model_config, output=values[1], size=size + self.dueling),
            *[TensorDictModule(_Dueling(), [values], [values])] * self.dueling,
            QValueModule(
                action_space="categorical",
                action_value_key=values,
                action_mask_key=None if self.action_mask_spec is None else (group, "action_mask"),
                out_keys=[(group, "action"), values, (group, "chosen_action_value")],
            ),
        )

    def _get_policy_for_collection(
        self, policy_for_loss: TensorDictModule, group: str, continuous: bool
    ) -> TensorDictModule:
        spec, is_masked = self.action_spec[group, "action"], self.action_mask_spec is not None
        explorer = EpsilonGreedy(group, spec, self.experiment_config, is_masked=is_masked)
        return TensorDictSequential(*policy_for_loss, explorer.to(self.device))

    def _n_step(self, batch: TensorDictBase, reward: NestedKey) -> TensorDictBase:
        if self.n_step == 1:
            return batch
        # A recurrent target needs the state at the last step, which must be in its sequence.
        stretch = batch.shape[1] if self.sequences is None else self.sequences.length
        gamma = self.experiment_config.gamma
        return n_step_transitions(
            batch, n=self.n_step, gamma=gamma, rewards=[reward], stretch=stretch
        )


class Mixing(QLearner):
    """A subclass chooses the mixer."""

    @abc.abstractmethod
    def get_mixer(self, group: str) -> TensorDictModule:
        """From `(group, "chosen_action_value")` to the team's `chosen_action_value`."""

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        mixer = self.get_mixer(group)
        loss = _MixerLoss(
            policy_for_loss,
            TensorDictSequential(_ValueOfChoice(group), mixer),
            delay_value=self.delay_value,
            loss_function=self.loss_function,
            action_space="categorical",
        )
        loss.double_q = self.double_q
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
        for name, pool in (("reward", torch.mean), ("done", torch.any), ("terminated", torch.any)):
            if batch.get(("next", name), None) is None:
                batch["next", name] = pool(batch["next", group, name], dim=-2)
        return self._n_step(batch, "reward")


class _Dueling(nn.Module):
    """Wang et al. 2016. The model's last output is the value, and the rest are advantages."""

    def forward(self, outputs: Tensor) -> Tensor:
        advantages, value = outputs[..., :-1], outputs[..., -1:]
        return value + advantages - advantages.mean(-1, keepdim=True)


class _MixerLoss(QMixerLoss):
    """Adds double Q (van Hasselt et al. 2016), and leaves out the steps of a burn-in."""

    double_q = False

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        data, keys = tensordict.copy(), self.tensor_keys
        if self.double_q:
            with torch.no_grad():
                data["next", "choice"] = self.local_value_network(data["next"].copy())[keys.action]
        if (learned := data.get(LEARNED, None)) is not None:
            data[keys.priority_weight] = learned * data.get(keys.priority_weight, 1.0)
        losses = super().forward(data)
        tensordict.set(keys.priority, data[keys.priority])
        return losses


class _ValueOfChoice(TensorDictModuleBase):
    """Where double Q has made a `choice` of actions, the mixer gets their values."""

    def __init__(self, group: str):
        super().__init__()
        self.in_keys = [(group, "action_value")]
        self.out_keys = [(group, "chosen_action_value")]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if "choice" in tensordict:
            values = tensordict[self.in_keys[0]].gather(-1, tensordict["choice"].unsqueeze(-1))
            tensordict.set(self.out_keys[0], values)
        return tensordict
