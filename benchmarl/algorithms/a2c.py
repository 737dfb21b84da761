"""Advantage actor-critic (Mnih et al. 2016), for a group of agents.

`A2cLoss.forward` is the loss. Its advantages come from `ActorCritic.process_batch`
(`actor_critic.py`). Without a baseline this is REINFORCE (Williams 1992), on returns that stop at
the end of the batch.

Departures from the paper: it is synchronous, so one update on each batch replaces the asynchronous
workers. The optimizer is the experiment's, and a batch has 20 steps of each environment, not 5.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.objectives import A2CLoss, LossModule
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.actor_critic import ActorCritic
from benchmarl.algorithms.common import SIGNALS, AlgorithmConfig, ExperimentView
from benchmarl.algorithms.loss_utils import (
    average_loss,
    call_network,
    compute_entropy,
    get_agent_mask,
    get_policy_distribution,
    make_group_keys,
    mean_for_logging,
    refuse_torchrl_options,
    select_inputs,
)
from benchmarl.algorithms.options import (
    check_scale_mapping,
    distance_option,
    n_step_option,
    normalize_advantages_option,
    scale_mapping_option,
    shared_critic_option,
    tanh_option,
)
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import option
from benchmarl.errors import ConfigError

RECOMMENDED_STEPS_PER_BATCH = 20


class A2cLoss(A2CLoss):
    """The policy gradient loss, entropy bonus and value loss. It takes TorchRL's arguments."""

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the loss of a minibatch, shaped [batch] or [batch, time].

        Returns:
            The scalar "loss_objective"; "loss_entropy" and "entropy" if there is an entropy bonus;
            and "loss_critic" if there is a baseline.
        """
        refuse_torchrl_options(self, advantage_norm=None, clip_value=None)
        keys, stats = self.tensor_keys, {}

        # Policy loss: -log pi(a | o) * A.
        pi = get_policy_distribution(self, select_inputs(self.actor_network, minibatch))
        log_prob = pi.log_prob(minibatch[keys.action]).unsqueeze(-1)
        losses = {"loss_objective": -(log_prob * minibatch[keys.advantage])}

        # Entropy bonus. `A2c.process_loss_vals` adds it to the policy loss.
        if self.entropy_bonus:
            entropy = compute_entropy(pi, self.samples_mc_entropy)
            losses["loss_entropy"] = -self.entropy_coeff * entropy
            stats["entropy"] = mean_for_logging(entropy, get_agent_mask(self, minibatch))

        # Value loss: (V - R)^2.
        if self.critic_coeff is not None:
            critic, target = self.critic_network, minibatch[keys.value_target]
            outputs = call_network(
                critic, self.critic_network_params, select_inputs(critic, minibatch)
            )
            error = distance_loss(target, outputs[keys.value], self.loss_critic_type)
            losses["loss_critic"] = self.critic_coeff * error

        means = {name: average_loss(self, values, minibatch) for name, values in losses.items()}
        return TensorDict(means | stats)


@dataclass(eq=False, repr=False)
class A2cFields:
    """The hyperparameters of A2C."""

    share_param_critic: bool = shared_critic_option()
    baseline: bool = option(
        True, "Use the critic as a baseline. If false, no critic is trained, which is REINFORCE."
    )
    entropy_coef: float = option(0.01, "Coefficient of the entropy bonus in the actor's loss.")
    critic_coef: float = option(0.5, "Coefficient of the value loss.", above=0)
    loss_critic_type: str = distance_option("Value loss")
    lmbda: float = option(
        1.0,
        "Lambda of generalized advantage estimation (GAE). 1 gives the paper's n-step returns.",
        at_least=0,
        at_most=1,
    )
    normalize_advantages: bool = normalize_advantages_option()
    scale_mapping: str = scale_mapping_option()
    use_tanh_normal: bool = tanh_option()
    n_step: int | None = n_step_option()


class A2c(ActorCritic, A2cFields):
    """The base class of IA2C and MAA2C. A subclass implements `get_critic`.

    It takes the fields of `A2cFields` as arguments, and has them as attributes.
    """

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment)
        A2cFields.__init__(self, *args, **fields)

    def make_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of `A2cLoss`."""
        return A2cLoss(**kwargs)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        critic = self.get_critic(group)
        loss = self.make_loss(
            actor_network=policy_for_loss,
            critic_network=critic,
            entropy_coeff=self.entropy_coef,
            critic_coeff=self.critic_coef if self.baseline else None,
            loss_critic_type=self.loss_critic_type,
        )
        keys = make_group_keys(group, *SIGNALS, "action", "advantage", "value_target")
        loss.set_keys(**keys, value=(group, "state_value"))
        if not self.baseline:
            self.lmbda = 1.0
        self._attach_gae(loss, critic)
        return loss, False

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        parameters = super()._get_parameters(group, loss)
        return parameters if self.baseline else {"loss_objective": parameters["loss_objective"]}

    def process_loss_vals(self, group: str, loss_vals: TensorDictBase) -> TensorDictBase:
        """Add the entropy bonus to "loss_objective", which the actor's optimizer minimizes."""
        actor_loss = loss_vals["loss_objective"] + loss_vals.get("loss_entropy", 0.0)
        return loss_vals.set("loss_objective", actor_loss)

    def _run_critic(self, group: str, batch: TensorDictBase, loss: LossModule) -> bool:
        if self.baseline:
            return super()._run_critic(group, batch, loss)
        # With V = 0 and lambda = 1, the advantage is the return.
        zeros = torch.zeros_like(batch["next", group, "reward"])
        batch[group, "state_value"] = batch["next", group, "state_value"] = zeros
        return False


@dataclass
class A2cConfig(A2cFields, AlgorithmConfig):
    """The base class of the A2C algorithms' configs."""

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        check_scale_mapping(self.scale_mapping, where)
        if self.n_step is not None and not self.baseline:
            raise ConfigError(f"{where}.n_step needs a critic. Set baseline=true.")

    @staticmethod
    def on_policy() -> bool:
        return True

    @staticmethod
    def supports_continuous_actions() -> bool:
        return True

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend short batches, one update on each whole batch, and a learning rate."""
        return recommend_one_update(experiment, is_short=self.baseline) | {"experiment.lr": 7e-4}


def recommend_one_update(experiment: ExperimentConfig, *, is_short: bool) -> dict[str, Any]:
    """Return the settings for one update on each whole batch, and for short batches if asked."""
    settings = {"experiment.on_policy_n_minibatch_iters": 1}
    if experiment.episodes.enabled:
        return settings
    n_envs = experiment.on_policy_n_envs_per_worker
    frames = experiment.on_policy_collected_frames_per_batch
    if is_short and not experiment.is_set("on_policy_collected_frames_per_batch"):
        frames = RECOMMENDED_STEPS_PER_BATCH * n_envs
    steps = math.ceil(frames / n_envs)
    length = min(experiment.sequence_length or steps, steps)
    padded_frames = n_envs * math.ceil(steps / length) * length
    return {
        "experiment.on_policy_collected_frames_per_batch": frames,
        "experiment.on_policy_minibatch_size": padded_frames,
        **settings,
    }
