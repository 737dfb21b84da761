"""Proximal policy optimization (Schulman et al. 2017), for a group of agents.

`PpoLoss.forward` is the loss. The advantages that it reads are computed once for each batch, by
GAE, in `ActorCritic.process_batch` (`actor_critic.py`). MAPPO and IPPO differ only in the critic.

Departures from the paper: each agent has its own probability ratio, and the actor and the critic
each have their own optimizer. Unlike in many implementations, the defaults do not normalize
advantages or clip values, and they treat VMAS's time limit as a termination.

To change the loss, subclass `PpoLoss`, override `policy_objective` or `value_error`, and return it
from `make_loss` in a subclass of `Mappo` or `Ippo`. `docs/losses.md` shows how.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor
from torchrl.objectives import ClipPPOLoss, LossModule
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.actor_critic import ActorCritic
from benchmarl.algorithms.common import SIGNALS, AlgorithmConfig, ExperimentView
from benchmarl.algorithms.components.running_stats import Denormalize
from benchmarl.algorithms.loss_utils import (
    average_loss,
    call_network,
    compute_entropy,
    divide_by_total,
    expand_like,
    get_agent_mask,
    get_policy_distribution,
    make_group_keys,
    masked_mean,
    mean_for_logging,
    refuse_torchrl_options,
    share_denominators,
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
from benchmarl.algorithms.override_checks import check_shape
from benchmarl.configuration.fields import keyword_only, option
from benchmarl.errors import ConfigError
from benchmarl.utils import SCHEDULES


class PpoLoss(ClipPPOLoss):
    """PPO's clipped surrogate loss, entropy bonus and value loss.

    Override `policy_objective` or `value_error` to change a term. Write ordinary PyTorch: the
    override is compiled with the rest of the update.

    Args:
        normalize_values: Whether the critic ends in a `Denormalize` module, in whose normalized
            units the value error is measured.
        recompute_advantages: Whether the advantage is R - V(s) with the critic's present weights,
            and not the one in the minibatch.
        **kwargs: The arguments of TorchRL's `ClipPPOLoss`, which holds the networks and the
            coefficients `clip_epsilon`, `entropy_coeff`, `critic_coeff` and `clip_value`.
    """

    def __init__(
        self, *, normalize_values: bool = False, recompute_advantages: bool = False, **kwargs: Any
    ):
        super().__init__(**kwargs)
        self.normalize_values, self.recompute_advantages = normalize_values, recompute_advantages

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the loss of a minibatch.

        Args:
            minibatch: Frames shaped [batch], or sequences shaped [batch, time], with the
                advantages and value targets that `process_batch` has added.

        Returns:
            The scalars "loss_objective", "loss_entropy" and "loss_critic", and statistics to log.
        """
        refuse_torchrl_options(
            self,
            normalize_advantage=False,
            advantage_norm=None,
            delay_actor=False,
            max_importance_ratio=None,
        )
        keys, agent_mask = self.tensor_keys, get_agent_mask(self, minibatch)
        value, target, advantage = None, minibatch[keys.value_target], minibatch[keys.advantage]
        if self.recompute_advantages:
            value = self._compute_value(minibatch)
            advantage = target - value.detach()

        # Policy loss. The probability ratio is r = pi(a | o) / pi_old(a | o).
        pi = get_policy_distribution(self, minibatch)
        log_ratio = pi.log_prob(minibatch[keys.action]) - minibatch[keys.sample_log_prob]
        log_ratio = log_ratio.unsqueeze(-1)
        if agent_mask is not None:  # An absent agent's action was never taken.
            log_ratio = torch.where(agent_mask.unsqueeze(-1), log_ratio, 0)
        advantage = expand_like(advantage, log_ratio)
        objective = self.policy_objective(log_ratio, advantage)
        check_shape(self, "policy_objective", objective, log_ratio.shape)
        losses = {"loss_objective": -objective}
        stats = self._summarize_ratios(log_ratio.detach(), agent_mask)

        # Entropy bonus. `Ppo.process_loss_vals` adds it to the policy loss.
        if self.entropy_bonus:
            entropy = compute_entropy(pi, self.samples_mc_entropy)
            losses["loss_entropy"] = -self.entropy_coeff * entropy
            stats["entropy"] = mean_for_logging(entropy, agent_mask)

        # Value loss.
        value = self._compute_value(minibatch) if value is None else value
        old_value = minibatch[keys.value] if self.clip_value else None
        if self.normalize_values:
            normalize = self.critic_network[-1].moments.normalize
            target, value = normalize(target), normalize(value)
            old_value = None if old_value is None else normalize(old_value)
        error = self.value_error(value, target, old_value)
        check_shape(self, "value_error", error, value.shape)
        losses["loss_critic"] = self.critic_coeff * error
        stats |= self._summarize_values(value.detach(), target, old_value, agent_mask)

        means = {name: average_loss(self, values, minibatch) for name, values in losses.items()}
        return TensorDict(means | stats)

    def policy_objective(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """Return the surrogate objective min(r * A, clip(r, 1 - epsilon, 1 + epsilon) * A).

        Args:
            log_ratio: log r, shaped [..., n_agents, 1]. Gradients flow through it to the actor.
            advantage: A, in the same shape.

        Returns:
            The objective to maximize for each sample and agent, in the same shape.
        """
        unclipped = log_ratio.exp() * advantage
        clipped = self._clip(log_ratio).exp() * advantage
        # On a tie this gives the whole gradient to one side, where torch.minimum would split it.
        return torch.stack([unclipped, clipped], -1).min(-1).values

    def clip_log_ratio(self, log_ratio: Tensor) -> Tensor:
        """Return log clip(r, 1 - epsilon, 1 + epsilon), given `log_ratio` = log r."""
        return log_ratio.clamp((-self.clip_epsilon).log1p(), self.clip_epsilon.log1p())

    def value_error(self, value: Tensor, target: Tensor, old_value: Tensor | None) -> Tensor:
        """Return the critic's error, by default (V - R)^2.

        With value clipping, it is the larger of that and the error of a value that has moved at
        most `clip_value` from the old one.

        Args:
            value: V(s), shaped [..., n_agents, 1]. Gradients flow through it to the critic.
            target: The return R that GAE estimated, in the same shape.
            old_value: V(s) when the batch was collected, or None without value clipping.

        Returns:
            The error to minimize for each sample and agent, in the same shape.
        """
        error = distance_loss(target, value, self.loss_critic_type)
        if old_value is None:
            return error
        clipped_value = old_value + (value - old_value).clamp(-self.clip_value, self.clip_value)
        return torch.maximum(error, distance_loss(target, clipped_value, self.loss_critic_type))

    def _compute_value(self, minibatch: TensorDictBase) -> Tensor:
        outputs = call_network(self.critic_network, self.critic_network_params, minibatch)
        return outputs[self.tensor_keys.value]

    def _clip(self, log_ratio: Tensor) -> Tensor:
        """Call `clip_log_ratio`, and check what an override returns."""
        return check_shape(self, "clip_log_ratio", self.clip_log_ratio(log_ratio), log_ratio.shape)

    def _summarize_ratios(self, log_ratio: Tensor, agent_mask: Tensor | None) -> dict[str, Tensor]:
        """Measure how far the policy has moved from the one that collected the batch."""
        ratio, log_r = log_ratio.exp(), log_ratio.squeeze(-1)
        stats = {
            "kl_approx": (-log_ratio).mean(),
            "clip_fraction": (self._clip(log_ratio) != log_ratio).to(ratio.dtype).mean(),
            "mean_ratio": ratio.mean(),
            "max_ratio": ratio.max(),
            # The effective sample size (sum r)^2 / sum r^2, as a fraction of the minibatch.
            "ESS": (2 * log_r.logsumexp(0) - (2 * log_r).logsumexp(0)).exp() / len(log_r),
        }
        if agent_mask is not None:  # Absent agents have r = 1. Take them out of the means.
            share = agent_mask.float().mean()
            with share_denominators(None):
                mean, mean_square = (masked_mean(x, agent_mask) for x in (ratio, ratio.square()))
            stats["ESS"] = mean.square() / mean_square.clamp(min=1e-9)
            stats["max_ratio"] = torch.where(agent_mask.unsqueeze(-1), ratio, 0).max()
            for name, if_absent in (("kl_approx", 0), ("clip_fraction", 0), ("mean_ratio", 1)):
                stats[name] = if_absent + divide_by_total(stats[name] - if_absent, share, 1e-9)
        return stats

    def _summarize_values(
        self, value: Tensor, target: Tensor, old_value: Tensor | None, agent_mask: Tensor | None
    ) -> dict[str, Tensor]:
        """Measure how well the critic fits the returns, and how often its values are clipped."""

        def compute_variance(values: Tensor) -> Tensor:
            if agent_mask is None:
                return values.var(0, correction=0)
            with share_denominators(None):
                return masked_mean((values - masked_mean(values, agent_mask)).square(), agent_mask)

        stats = {}
        if self.log_explained_variance:
            unexplained = compute_variance(target - value)
            total = compute_variance(target) + torch.finfo(target.dtype).eps
            stats["explained_variance"] = 1 - unexplained / total
        if old_value is not None:
            is_clipped = (value - old_value).abs() > self.clip_value
            stats["value_clip_fraction"] = masked_mean(is_clipped.to(value.dtype), agent_mask)
        return stats


@dataclass(eq=False, repr=False)
class PpoFields:
    """The hyperparameters of PPO."""

    share_param_critic: bool = shared_critic_option()
    clip_epsilon: float = option(
        0.2,
        "Clipping range epsilon: the probability ratio is clipped to [1 - epsilon, 1 + epsilon].",
        above=0,
        below=1,
    )
    entropy_coef: float = option(0.0, "Coefficient of the entropy bonus in the actor's loss.")
    critic_coef: float = option(1.0, "Coefficient of the value loss.", above=0)
    loss_critic_type: str = distance_option("Value loss")
    lmbda: float = option(
        0.9,
        "Lambda of generalized advantage estimation (GAE). 0 gives one-step TD errors, and 1 "
        "Monte Carlo returns.",
        at_least=0,
        at_most=1,
    )
    scale_mapping: str = scale_mapping_option()
    use_tanh_normal: bool = tanh_option()
    minibatch_advantage: bool = option(
        False,
        "Evaluate the critic for GAE in chunks of the minibatch size, to save memory. If false, "
        "a chunk has about 8,192 frames.",
    )

    normalize_advantages: bool = normalize_advantages_option()
    normalize_values: bool = option(
        False,
        "Value normalization: train the critic on returns that are normalized by their running "
        "mean and standard deviation.",
    )
    clip_value: float | None = option(
        None, "Value clipping range, in the critic's own units. null disables it.", above=0
    )
    target_kl: float | None = option(
        None,
        "Stop an iteration's updates early when the approximate KL divergence from the old "
        "policy exceeds this. null never stops.",
        above=0,
    )
    entropy_schedule: str = option(
        "constant",
        "Schedule that anneals entropy_coef to entropy_coef_end: constant, linear or cosine.",
        choices=SCHEDULES,
    )
    entropy_coef_end: float = option(
        0.0, "Entropy coefficient at the end of entropy_schedule, after experiment.schedule_frames."
    )
    n_step: int | None = n_step_option()
    recompute_advantages: bool = keyword_only(
        option(
            False,
            "In each update, take the value target minus the critic's present value as the "
            "advantage. If false, advantages are computed once for each batch.",
        )
    )


class Ppo(ActorCritic, PpoFields):
    """The base class of MAPPO, IPPO, HAPPO, MAT and Sable. A subclass implements `get_critic`.

    It takes the fields of `PpoFields` as arguments, and has them as attributes.
    """

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment)
        PpoFields.__init__(self, *args, **fields)

    def make_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of `PpoLoss`.

        Args:
            **kwargs: The arguments of `PpoLoss`: the networks and the coefficients.
        """
        return PpoLoss(**kwargs)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        critic, value_key = self.get_critic(group), (group, "state_value")
        if self.normalize_values:
            denormalize = Denormalize(value_key, self.device, self.n_values)
            critic = TensorDictSequential(critic, denormalize)
        loss = self.make_loss(
            actor_network=policy_for_loss,
            critic_network=critic,
            clip_epsilon=self.clip_epsilon,
            entropy_coeff=self.entropy_coef,
            critic_coeff=self.critic_coef,
            loss_critic_type=self.loss_critic_type,
            clip_value=self.clip_value,
            normalize_values=self.normalize_values,
            # A user's `make_loss` may build a loss that lacks this keyword.
            **({"recompute_advantages": True} if self.recompute_advantages else {}),
        )
        loss.set_keys(
            **make_group_keys(group, *SIGNALS, "action", "advantage", "value_target"),
            value=value_key,
            sample_log_prob=(group, "log_prob"),
        )
        self._attach_gae(loss, critic)
        return loss, False

    def process_loss_vals(self, group: str, loss_vals: TensorDictBase) -> TensorDictBase:
        """Add the entropy bonus to "loss_objective", which the actor's optimizer minimizes."""
        actor_loss = loss_vals["loss_objective"] + loss_vals.get("loss_entropy", 0.0)
        return loss_vals.set("loss_objective", actor_loss)

    def stops_updating(self, group: str, loss_vals: Mapping[NestedKey, Tensor]) -> bool:
        """Return whether the policy has moved further than `target_kl`."""
        if self.target_kl is None:
            return False
        # The mean of r - 1 - log r estimates the KL divergence with less variance than -log r.
        return bool(loss_vals["mean_ratio"] - 1 + loss_vals["kl_approx"] > self.target_kl)


@dataclass
class PpoConfig(PpoFields, AlgorithmConfig):
    """The base class of the PPO algorithms' configs."""

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        check_scale_mapping(self.scale_mapping, where)
        if self.recompute_advantages and self.normalize_advantages:
            raise ConfigError(
                f"{where}.recompute_advantages would replace the normalized advantages. "
                "Set normalize_advantages=false."
            )

    @staticmethod
    def on_policy() -> bool:
        return True

    @staticmethod
    def supports_continuous_actions() -> bool:
        return True

    @staticmethod
    def supports_discrete_actions() -> bool:
        return True
