"""MADDPG (Lowe et al. 2017): DDPG with a centralized critic. The loss is in `ddpg.py`.

The critic reads all actions of the group, and the task's global state or, if there is none, all
observations of the group. Discrete actions reach it as one-hot vectors, and `GumbelLoss`
differentiates through them.

Departures from the paper: the critic does not see other groups, and the actor's loss takes every
agent's action from its current policy, where the paper takes the others' from the replay buffer.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import LossModule

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.ddpg import Ddpg, DdpgConfig, DdpgFields, DdpgLoss
from benchmarl.algorithms.loss_utils import ONE_HOT
from benchmarl.algorithms.networks import (
    FlattenInputs,
    build_continuous_q_critic,
    build_stochastic_actor,
    get_input_spec,
)
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import keyword_only, option
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig


class GumbelLoss(DdpgLoss):
    """DDPG's losses for discrete actions, by the straight-through Gumbel-softmax.

    The TD target takes the most likely actions of a target actor.

    Args:
        group: The name of the group.
        logit_penalty: The weight of the mean squared logit in the actor's loss.
        **kwargs: The arguments of `DdpgLoss`.
    """

    def __init__(self, *, group: str, logit_penalty: float, **kwargs: Any):
        super().__init__(**kwargs)
        self.group, self.logit_penalty = group, logit_penalty

    def act(self, parameters: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
        """Return a copy of `data` with the actor's logits, and its most likely actions."""
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            step = super().act(parameters, data)
        agents = step[self.group]
        agents[ONE_HOT] = encode_actions(agents["action"], agents["logits"].shape[-1], agents)
        return step

    def compute_actor_loss(self, step: TensorDictBase) -> Tensor:
        """Return -Q(s, a) for sampled actions a, plus the penalty on the logits."""
        agents = step[self.group]
        logits = agents["logits"]
        uniform = torch.rand_like(logits).clamp(min=torch.finfo(logits.dtype).tiny)
        scores = logits - (-uniform.log()).log()  # Their argmax is a sample from the policy.
        if "action_mask" in agents:
            scores = scores.where(agents["action_mask"], -1e9)
            logits = logits.where(agents["action_mask"], 0)
        # The critic sees the one-hot sample, and the gradient is that of the softmax.
        soft = scores.softmax(-1)
        hard = encode_actions(scores.argmax(-1), logits.shape[-1], agents)
        agents[ONE_HOT] = hard + (soft - soft.detach()) * hard.sum(-1, keepdim=True)
        return super().compute_actor_loss(step) + self.logit_penalty * logits.square().mean(-1)


def encode_actions(actions: Tensor, n_actions: int, agents: TensorDictBase) -> Tensor:
    """Return one-hot actions, which are all zeros for the agents that `agents` marks as absent."""
    one_hot = actions.unsqueeze(-1) == torch.arange(n_actions, device=actions.device)
    if (present := agents.get("mask", None)) is not None and present.shape == actions.shape:
        one_hot = one_hot & present.unsqueeze(-1)
    return one_hot.to(torch.get_default_dtype())


@dataclass(eq=False, repr=False)
class MaddpgFields(DdpgFields):
    """The hyperparameters of MADDPG: those of DDPG, and two for discrete actions."""

    gumbel_softmax: bool = keyword_only(
        option(
            False,
            "Learn discrete actions, by the Gumbel-softmax, even if the task also has continuous "
            "ones. For MADDPG, this takes the place of experiment.prefer_continuous_actions.",
        )
    )
    logit_penalty: float = keyword_only(
        option(
            0.001,
            "With discrete actions, the weight of the mean squared logit in the actor's loss.",
            at_least=0,
        )
    )


class Maddpg(Ddpg, MaddpgFields):
    """Multi-agent DDPG. It has the fields of `MaddpgConfig` as arguments and attributes."""

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        MaddpgFields.__init__(self, *args, **fields)

    def get_value_module(self, group: str) -> TensorDictModule:
        """Build a critic of the state and of all the group's actions."""
        options: dict[str, Any] = {"centralised": True, "share_params": self.share_param_critic}
        if not self._is_continuous(group):
            inputs = get_input_spec(self, group, self.critic_model_config, centralised=True)
            actions = Composite({ONE_HOT: Unbounded(self.action_spec[group, "action"].space.n)})
            added = Composite({group: actions.expand(len(self.group_map[group]))})
            if group not in inputs:  # The state has no agent dimension, so neither may the actions.
                options["preprocess"] = FlattenInputs(added, "global_action")
                added = options["preprocess"].spec
            options["input_spec"] = inputs.update(added)
        return build_continuous_q_critic(self, group, **options)

    def make_discrete_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss for discrete actions. Override this to subclass `GumbelLoss`."""
        return GumbelLoss(**kwargs)

    def _construct_loss(self, group: str, **kwargs: Any) -> LossModule:
        if self._is_continuous(group):
            return super()._construct_loss(group, **kwargs)
        cls = type(self)
        if (
            cls.make_loss is not Maddpg.make_loss
            and cls.make_discrete_loss is Maddpg.make_discrete_loss
        ):
            raise ConfigError(
                f"{cls.__name__} overrides make_loss, which serves continuous actions, but those "
                f"of {group} are discrete. Override make_discrete_loss too."
            )
        return self.make_discrete_loss(
            group=group, logit_penalty=self.logit_penalty, delay_actor=self.delay_value, **kwargs
        )

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        if continuous:
            return super()._get_policy_for_loss(group, model_config, continuous)
        return build_stochastic_actor(self, group, model_config, continuous=False)

    def _get_policy_for_collection(
        self, policy_for_loss: TensorDictModule, group: str, continuous: bool
    ) -> TensorDictModule:
        if continuous:
            return super()._get_policy_for_collection(policy_for_loss, group, continuous)
        return policy_for_loss  # It explores by sampling.

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Give each agent its own signals and, if it is discrete, its action as a one-hot."""
        batch = super().process_batch(group, batch)
        if not self._is_continuous(group):
            agents, n_actions = batch[group], self.action_spec[group, "action"].space.n
            agents[ONE_HOT] = encode_actions(agents["action"], n_actions, agents)
        return batch


@dataclass
class MaddpgConfig(MaddpgFields, DdpgConfig):
    """The config of `Maddpg` (`algorithm=maddpg`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Maddpg

    @staticmethod
    def has_centralized_critic() -> bool:
        return True

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True

    def prefers_continuous_actions(self, experiment: ExperimentConfig) -> bool:
        """Prefer continuous actions, as DDPG does, unless `gumbel_softmax` is set."""
        return not self.gumbel_softmax
