"""Soft actor-critic (Haarnoja et al. 2018; discrete: Christodoulou 2019), for a group of agents.

`ContinuousSacLoss.forward` and `DiscreteSacLoss.forward` are the losses. MASAC and ISAC differ only
in what the critics see.

Departures from the papers: each agent's soft value counts its own entropy only, and a group has
one temperature alpha. The default entropy target for discrete actions is 0.2 of the maximum.
"""

import abc
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules.distributions.utils import rsample_and_log_prob
from torchrl.objectives import DiscreteSACLoss, LossModule, SACLoss, ValueEstimators
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.common import SIGNALS, ExperimentView
from benchmarl.algorithms.components.fixed_actions import count_free_components
from benchmarl.algorithms.loss_utils import (
    average_loss,
    call_critics,
    compute_td_target,
    get_agent_mask,
    get_policy_distribution,
    list_parameters,
    make_group_keys,
    mean_for_logging,
    refuse_torchrl_options,
    select_inputs,
)
from benchmarl.algorithms.networks import build_stochastic_actor
from benchmarl.algorithms.off_policy import OffPolicy, OffPolicyConfig
from benchmarl.algorithms.options import (
    check_scale_mapping,
    cql_option,
    distance_option,
    scale_mapping_option,
    shared_critic_option,
    tanh_option,
)
from benchmarl.algorithms.override_checks import check_shape
from benchmarl.configuration.fields import check_value, option
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig


class _AgentValues:
    """What both losses share."""

    def get_next_values(self, values: Tensor, next_step: TensorDictBase) -> Tensor:
        """Return the soft values to bootstrap from, [..., n_agents, 1]. Here each has its own."""
        return values


class ContinuousSacLoss(_AgentValues, SACLoss):
    """SAC's losses for continuous actions. It takes the arguments of TorchRL's `SACLoss`."""

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the losses, and write each agent's absolute TD error into `minibatch`.

        Args:
            minibatch: Transitions shaped [batch], or sequences shaped [batch, time].

        Returns:
            The scalars "loss_qvalue", "loss_actor" and "loss_alpha", and "alpha" and "entropy".
        """
        refuse_torchrl_options(self, skip_done_states=False, min_log_alpha=None, max_log_alpha=None)
        keys, alpha = self.tensor_keys, self.log_alpha.detach().exp()
        q_key, critic_inputs = (
            keys.state_action_value,
            select_inputs(self.qvalue_network, minibatch),
        )

        # Target: y = r + gamma * (min_i Q'_i(s', a') - alpha * log pi(a' | o')), with a' ~ pi.
        with torch.no_grad():
            next_action, next_log_prob = self.sample_action(minibatch["next"])
            check_shape(self, "sample_action", next_log_prob, next_action.shape[:-1])
            next_step = minibatch["next"].copy().set(keys.action, next_action)
            next_q = call_critics(self, self.target_qvalue_network_params, next_step, q_key)
            next_log_prob = self.get_soft_log_probs(next_log_prob, next_step)
            next_value = (next_q - alpha * next_log_prob.unsqueeze(-1)).min(0).values
            y = compute_td_target(self, minibatch, self.get_next_values(next_value, next_step))

        # Critics: sum_i (Q_i(s, a) - y)^2.
        q = call_critics(self, self.qvalue_network_params, critic_inputs, q_key).squeeze(-1)
        critic_loss = distance_loss(q, y.expand_as(q), self.loss_function).sum(0)
        minibatch.set(keys.priority, (q.detach() - y).abs().max(0).values)

        # Actor: alpha * log pi(a | o) - min_i Q_i(s, a), with a ~ pi reparameterized.
        action, log_prob = self.sample_action(minibatch)
        check_shape(self, "sample_action", log_prob, action.shape[:-1])
        critic_inputs.set(keys.action, action)
        new_q = call_critics(self, self.qvalue_network_params.detach(), critic_inputs, q_key)
        soft_log_prob = self.get_soft_log_probs(log_prob, minibatch)
        actor_loss = alpha * soft_log_prob - new_q.min(0).values.squeeze(-1)

        # Temperature: alpha rises while the entropy -log pi is below its target.
        alpha_loss = -self.log_alpha * (log_prob.detach() + self.target_entropy)

        return TensorDict(
            loss_qvalue=average_loss(self, critic_loss, minibatch),
            loss_actor=average_loss(self, actor_loss, minibatch),
            loss_alpha=average_loss(self, alpha_loss, minibatch),
            alpha=alpha,
            entropy=mean_for_logging(-log_prob, get_agent_mask(self, minibatch)),
        )

    def sample_action(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Draw a reparameterized action for each agent from the current policy.

        Returns:
            The actions [..., n_agents, action_size] and their log-probabilities [..., n_agents].
        """
        with set_exploration_type(ExplorationType.RANDOM):
            return rsample_and_log_prob(get_policy_distribution(self, data))

    def get_soft_log_probs(self, log_probs: Tensor, data: TensorDictBase) -> Tensor:
        """Return the log pi in each agent's soft value, [..., n_agents]. Here it is its own."""
        return log_probs


class DiscreteSacLoss(_AgentValues, DiscreteSACLoss):
    """SAC's losses for discrete actions, in which expectations over actions are exact sums.

    It takes the arguments of TorchRL's `DiscreteSACLoss`.
    """

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the losses, and write each agent's absolute TD error into `minibatch`.

        Args:
            minibatch: Transitions shaped [batch], or sequences shaped [batch, time].

        Returns:
            The scalars "loss_qvalue", "loss_actor" and "loss_alpha", and "alpha" and "entropy".
        """
        refuse_torchrl_options(self, skip_done_states=False, min_log_alpha=None, max_log_alpha=None)
        keys, alpha = self.tensor_keys, self.log_alpha.detach().exp()
        q_key, critic = keys.action_value, self.qvalue_network

        # Target: y = r + gamma * sum_a' pi(a' | o') * (min_i Q'_i(s', a') - alpha * log pi).
        with torch.no_grad():
            next_step = self.resample_actions(minibatch["next"])
            next_probs = get_policy_distribution(self, next_step).probs
            next_log_probs = torch.where(next_probs == 0, 1e-8, next_probs).log()
            next_q = call_critics(self, self.target_qvalue_network_params, next_step, q_key)
            next_log_probs = self.get_soft_log_probs(next_log_probs, next_step)
            soft_q = next_q.min(0).values - alpha * next_log_probs
            next_value = (next_probs * soft_q).sum(-1).unsqueeze(-1)
            y = compute_td_target(self, minibatch, self.get_next_values(next_value, next_step))

        # Critics: sum_i (Q_i(s, a) - y)^2.
        inputs = select_inputs(critic, minibatch)
        all_q = call_critics(self, self.qvalue_network_params, inputs, q_key)
        action = minibatch[keys.action].expand(all_q.shape[:-1])
        q = all_q.gather(-1, action.unsqueeze(-1)).squeeze(-1)
        critic_loss = distance_loss(q, y.expand_as(q), self.loss_function).sum(0)
        minibatch.set(keys.priority, (q.detach() - y).abs().max(0).values)

        # Actor: sum_a pi(a | o) * (alpha * log pi(a | o) - min_i Q_i(s, a)).
        step = self.resample_actions(minibatch)
        pi = get_policy_distribution(self, step)
        probs, log_probs = pi.probs, pi.logits
        inputs = select_inputs(critic, step)
        new_q = call_critics(self, self.qvalue_network_params.detach(), inputs, q_key)
        actor_loss = (probs * (alpha * log_probs - new_q.min(0).values)).sum(-1)

        # Temperature: alpha rises while the entropy is below its target.
        entropy = -(log_probs * probs).sum(-1).detach()
        alpha_loss = -self.log_alpha * (self.target_entropy - entropy)

        return TensorDict(
            loss_qvalue=average_loss(self, critic_loss, minibatch),
            loss_actor=average_loss(self, actor_loss, minibatch),
            loss_alpha=average_loss(self, alpha_loss, minibatch),
            alpha=alpha,
            entropy=mean_for_logging(entropy, get_agent_mask(self, minibatch)),
        )

    def resample_actions(self, data: TensorDictBase) -> TensorDictBase:
        """Return `data` with the actions that the critics should assume of the other agents.

        These critics read no actions, so `data` is returned as it is. See `DecoupledSacLoss`.
        """
        return data

    def get_soft_log_probs(self, log_probs: Tensor, data: TensorDictBase) -> Tensor:
        """Return the log pi in the target, [..., n_agents, n_actions]. Here it is the agent's."""
        return log_probs


@dataclass(eq=False, repr=False)
class SacFields:
    """The hyperparameters of SAC."""

    share_param_critic: bool = shared_critic_option()
    num_qvalue_nets: int = option(
        2, "Number of Q-networks. Targets and the actor use their minimum.", at_least=1
    )
    loss_function: str = distance_option("Loss on the critics' TD error")
    delay_qvalue: bool = option(
        True, "Compute TD targets with target networks, which are delayed copies of the critics."
    )
    target_entropy: Any = option(
        "auto",
        "Entropy of each agent's policy, in nats, that the temperature is tuned to reach. auto is "
        "minus the action's size for continuous actions, and for discrete ones "
        "discrete_target_entropy_weight * log(number of actions).",
    )
    discrete_target_entropy_weight: float = option(
        0.2,
        "With discrete actions and target_entropy=auto, the target as a fraction of a uniform "
        "policy's entropy.",
        at_least=0,
    )
    alpha_init: float = option(
        1.0, "Initial temperature alpha, the coefficient of the entropy.", above=0
    )
    min_alpha: float | None = option(
        None, "Lower bound on the temperature. null sets none.", at_least=0
    )
    max_alpha: float | None = option(
        None, "Upper bound on the temperature. null sets none.", above=0
    )
    fixed_alpha: bool = option(False, "Keep the temperature at alpha_init, and do not learn it.")
    scale_mapping: str = scale_mapping_option()
    use_tanh_normal: bool = tanh_option()
    cql_weight: float = cql_option()


class Sac(OffPolicy, SacFields):
    """The base class of MASAC, ISAC and HASAC. A subclass builds the critics.

    It takes the fields of `SacFields` as arguments, and has them as attributes.
    """

    squares_td_error = False

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment)
        SacFields.__init__(self, *args, **fields)

    @abc.abstractmethod
    def get_continuous_value_module(self, group: str) -> TensorDictModule:
        """Build a critic Q(s, a) for continuous actions. The loss makes the further copies.

        Returns:
            A module that writes `(group, "state_action_value")`, shaped [..., n_agents, 1].
        """

    @abc.abstractmethod
    def get_discrete_value_module(self, group: str) -> TensorDictModule:
        """Build a critic for discrete actions. The loss makes the further copies.

        Returns:
            A module that writes `(group, "action_value")`, shaped [..., n_agents, n_actions].
        """

    def make_loss(self, continuous: bool, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of either loss.

        Args:
            continuous: Whether the group's actions are continuous.
            **kwargs: The arguments of `ContinuousSacLoss` if so, and else of `DiscreteSacLoss`.
        """
        return ContinuousSacLoss(**kwargs) if continuous else DiscreteSacLoss(**kwargs)

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        return build_stochastic_actor(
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
        spec, is_auto = self.action_spec[group, "action"], self.target_entropy == "auto"
        alpha_init = min(max(self.alpha_init, self.min_alpha or 0), self.max_alpha or math.inf)
        common = {
            "actor_network": policy_for_loss,
            "num_qvalue_nets": self.num_qvalue_nets,
            "loss_function": self.loss_function,
            "delay_qvalue": self.delay_qvalue,
            "alpha_init": alpha_init,
            "fixed_alpha": self.fixed_alpha,
            "deactivate_vmap": True,  # Batch norm and GNNs cannot run under vmap.
        }
        if continuous:
            loss = self.make_loss(
                continuous,
                **common,
                qvalue_network=self.get_continuous_value_module(group),
                target_entropy=-count_free_components(spec) if is_auto else self.target_entropy,
            )
            loss.target_entropy  # noqa: B018 (The first read makes it a buffer, which is saved.)
        else:
            loss = self.make_loss(
                continuous,
                **common,
                qvalue_network=self.get_discrete_value_module(group),
                action_space="categorical",
                num_actions=spec.space.n,
                target_entropy=self.target_entropy,
                target_entropy_weight=self.discrete_target_entropy_weight,
            )
        value_name = "state_action_value" if continuous else "action_value"
        keys = make_group_keys(group, *SIGNALS, "action", value_name)
        loss.set_keys(**keys, priority=(group, "td_error"))
        loss.make_value_estimator(ValueEstimators.TD0, gamma=self.experiment_config.gamma)
        return loss, self.delay_qvalue

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        parameters: dict[str, Iterable[Tensor]] = {
            "loss_actor": list_parameters(loss.actor_network_params),
            "loss_qvalue": list_parameters(loss.qvalue_network_params),
        }
        if not self.fixed_alpha:
            parameters["loss_alpha"] = [loss.log_alpha]
        return parameters

    def choose_extensions(self, group: str) -> list[type]:
        """Add CQL's penalty on the critics, if `cql_weight` asks for it."""
        if not self.cql_weight:
            return []
        from benchmarl.algorithms.conservative import ContinuousSacCql, DiscreteSacCql

        return [ContinuousSacCql if self._is_continuous(group) else DiscreteSacCql]

    def after_update(self, group: str) -> None:
        """Clamp the temperature. The loss cannot, since a compiled loss changes no parameter."""
        if self.min_alpha or self.max_alpha:
            low = math.log(self.min_alpha) if self.min_alpha else None
            high = math.log(self.max_alpha) if self.max_alpha else None
            with torch.no_grad():
                self.get_loss_and_updater(group)[0].log_alpha.clamp_(low, high)


@dataclass
class SacConfig(SacFields, OffPolicyConfig):
    """The base class of the SAC algorithms' configs."""

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        check_scale_mapping(self.scale_mapping, where)
        if str(self.target_entropy).lower() == "auto":
            self.target_entropy = "auto"
        else:
            name = f"{where}.target_entropy, unless it is auto,"
            self.target_entropy = check_value(name, self.target_entropy, float, {})
        if (self.min_alpha or 0) > (self.max_alpha or math.inf):
            raise ConfigError(
                f"{where}.min_alpha is {self.min_alpha}, above max_alpha, {self.max_alpha}. "
                "Lower min_alpha or raise max_alpha."
            )

    @staticmethod
    def supports_continuous_actions() -> bool:
        return True

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True
