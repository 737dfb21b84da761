"""Proximal policy optimisation (Schulman et al. 2017) with GAE, for a group of agents.

Each agent has its own probability ratio. Unlike in many implementations, advantages are
not standardised, values are not clipped, actor and critic each have their own optimiser,
and a time limit counts as the end of the return.
"""

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.objectives import ClipPPOLoss, LossModule, ValueEstimators

from benchmarl.algorithms.common import Algorithm, AlgorithmConfig
from benchmarl.algorithms.networks import stochastic_actor
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.options import option


@dataclass
class PpoConfig(AlgorithmConfig):
    share_param_critic: bool = option(True, "Whether a group's agents share one critic.")
    clip_epsilon: float = option(
        0.2, "How far the probability ratio may leave 1 and still be rewarded.", above=0, below=1
    )
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.")
    critic_coef: float = option(1.0, "Weight of the critic's loss.", above=0)
    loss_critic_type: str = option("l2", "The critic's loss.", choices=("l1", "l2", "smooth_l1"))
    lmbda: float = option(0.9, "GAE's lambda.", at_least=0, at_most=1)
    scale_mapping: str = option(
        "biased_softplus_1.0",
        "Makes a deviation positive: softplus, exp, relu or biased_softplus_<its value at 0>.",
    )
    use_tanh_normal: bool = option(True, "Whether tanh squashes actions into their bounds.")
    minibatch_advantage: bool = option(False, "Whether GAE runs in chunks, to save memory.")

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        try:
            NormalParamExtractor(scale_mapping=self.scale_mapping)
        except (NotImplementedError, ValueError) as error:
            raise ConfigError(
                f"{where}.scale_mapping is {self.scale_mapping!r}. "
                "Use softplus, exp, relu or a name such as biased_softplus_1.0."
            ) from error

    @staticmethod
    def on_policy() -> bool:
        return True

    @staticmethod
    def supports_continuous_actions() -> bool:
        return True

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True


class Ppo(Algorithm):
    """A subclass chooses the critic."""

    def __init__(
        self,
        share_param_critic: bool,
        clip_epsilon: float,
        entropy_coef: float,
        critic_coef: float,
        loss_critic_type: str,
        lmbda: float,
        scale_mapping: str,
        use_tanh_normal: bool,
        minibatch_advantage: bool,
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        self.share_param_critic = share_param_critic
        self.clip_epsilon = clip_epsilon
        self.entropy_coef = entropy_coef
        self.critic_coef = critic_coef
        self.loss_critic_type = loss_critic_type
        self.lmbda = lmbda
        self.scale_mapping = scale_mapping
        self.use_tanh_normal = use_tanh_normal
        self.minibatch_advantage = minibatch_advantage

    @abc.abstractmethod
    def get_critic(self, group: str) -> TensorDictModule:
        """A module that writes `(group, "state_value")`."""

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        return stochastic_actor(
            self,
            group,
            model_config,
            continuous=continuous,
            scale_mapping=self.scale_mapping,
            use_tanh_normal=self.use_tanh_normal,
        )

    def _get_policy_for_collection(
        self, policy_for_loss: TensorDictModule, group: str, continuous: bool
    ) -> TensorDictModule:
        return policy_for_loss  # It explores by sampling.

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        loss = ClipPPOLoss(
            actor_network=policy_for_loss,
            critic_network=self.get_critic(group),
            clip_epsilon=self.clip_epsilon,
            entropy_coeff=self.entropy_coef,
            critic_coeff=self.critic_coef,
            loss_critic_type=self.loss_critic_type,
        )
        names = ("reward", "action", "done", "terminated", "advantage", "value_target")
        loss.set_keys(
            **{name: (group, name) for name in names},
            value=(group, "state_value"),
            sample_log_prob=(group, "log_prob"),
        )
        config = self.experiment_config
        envs_a_chunk = -(-config.on_policy_minibatch_size // config.steps_per_batch(True))
        loss.make_value_estimator(
            ValueEstimators.GAE,
            gamma=config.gamma,
            lmbda=self.lmbda,
            value_chunk_size=envs_a_chunk if self.minibatch_advantage else None,
            deactivate_vmap=True,  # Batch norm cannot run under vmap.
        )
        return loss, False

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[torch.Tensor]]:
        return {
            "loss_objective": list(loss.actor_network_params.values(True, True)),
            "loss_critic": list(loss.critic_network_params.values(True, True)),
        }

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        for name in ("reward", "done", "terminated"):
            if batch.get(("next", group, name), None) is None:
                of_all = batch["next", name].unsqueeze(-2)
                batch["next", group, name] = of_all.expand(*batch[group].shape, 1)

        loss, _ = self.get_loss_and_updater(group)
        with torch.no_grad():
            return loss.value_estimator(batch)

    def process_loss_vals(self, group: str, loss_vals: TensorDictBase) -> TensorDictBase:
        with_entropy = loss_vals["loss_objective"] + loss_vals["loss_entropy"]
        return loss_vals.set("loss_objective", with_entropy)
