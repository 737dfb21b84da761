"""Proximal policy optimisation (Schulman et al. 2017) with GAE, for a group of agents.

Each agent has its own probability ratio, and actor and critic each have their own optimiser.
Unlike in many implementations, the defaults standardise no advantages and clip no values,
and count VMAS's time limit as the end of the return.
"""

import abc
import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss, LossModule, ValueEstimators

from benchmarl.algorithms.built_in import (
    SIGNALS,
    BuiltIn,
    distance_option,
    in_group,
    shared_critic_option,
    tanh_option,
    weights_of,
)
from benchmarl.algorithms.moments import Denormalised, standardised
from benchmarl.algorithms.recall import Recalling, before, with_history
from benchmarl.algorithms.sampling import Sampling, SamplingConfig, scale_mapping_option
from benchmarl.models.recurrent import stored_key
from benchmarl.options import option
from benchmarl.utils import SCHEDULES, scheduled

# The critic values a batch in parts of about this size, which bounds the memory that it takes.
FRAMES_AT_ONCE = 8192


@dataclass(eq=False, repr=False)
class PpoFields:
    share_param_critic: bool = shared_critic_option()
    clip_epsilon: float = option(
        0.2, "How far the probability ratio may leave 1 and still be rewarded.", above=0, below=1
    )
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.")
    critic_coef: float = option(1.0, "Weight of the critic's loss.", above=0)
    loss_critic_type: str = distance_option("The critic's loss.")
    lmbda: float = option(0.9, "GAE's lambda.", at_least=0, at_most=1)
    scale_mapping: str = scale_mapping_option()
    use_tanh_normal: bool = tanh_option()
    minibatch_advantage: bool = option(False, "Whether GAE runs in chunks, to save memory.")

    normalize_advantages: bool = option(
        False, "Give each agent's advantages in a batch mean 0 and deviation 1."
    )
    normalize_values: bool = option(
        False, "The critic learns returns in units of their running mean and deviation."
    )
    clip_value: float | None = option(
        None, "How far a value may move from the batch's and still gain; null: any way.", above=0
    )
    target_kl: float | None = option(
        None, "End an iteration's updates when the policy's KL passes this; null: never.", above=0
    )
    entropy_schedule: str = option(
        "constant", "How the entropy's weight moves: constant, linear or cosine.", choices=SCHEDULES
    )
    entropy_coef_end: float = option(0.0, "That weight after experiment.schedule_frames.")


@dataclass
class PpoConfig(PpoFields, SamplingConfig):
    @staticmethod
    def on_policy() -> bool:
        return True


class Ppo(Sampling, BuiltIn, PpoFields):
    """A subclass chooses the critic."""

    takes_factored_actions = True

    @abc.abstractmethod
    def get_critic(self, group: str) -> TensorDictModule:
        """A module that writes `(group, "state_value")`."""

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        critic, value = self.get_critic(group), (group, "state_value")
        if self.normalize_values:
            critic = TensorDictSequential(critic, Denormalised(value, self.device))
        loss = (_NormalisedLoss if self.normalize_values else _PpoLoss)(
            actor_network=policy_for_loss,
            critic_network=critic,
            clip_epsilon=self.clip_epsilon,
            entropy_coeff=self.entropy_coef,
            critic_coeff=self.critic_coef,
            loss_critic_type=self.loss_critic_type,
            clip_value=self.clip_value,
        )
        loss.set_keys(
            **in_group(group, *SIGNALS, "action", "advantage", "value_target"),
            value=value,
            sample_log_prob=(group, "log_prob"),
        )
        config = self.experiment_config
        envs_a_chunk = -(-config.on_policy_minibatch_size // config.steps_per_batch(True))
        loss.make_value_estimator(
            ValueEstimators.GAE,
            gamma=config.gamma,
            lmbda=self.lmbda,
            value_network=None if _memory_of(critic) else critic,
            value_chunk_size=envs_a_chunk if self.minibatch_advantage else None,
            deactivate_vmap=True,  # Batch norm cannot run under vmap.
        )
        return loss, False

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return {
            "loss_objective": weights_of(loss.actor_network_params),
            "loss_critic": weights_of(loss.critic_network_params),
        }

    @torch.no_grad()
    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        batch = super().process_batch(group, batch)
        loss, _ = self.get_loss_and_updater(group)
        self._add_values(group, batch, loss)
        from_values = copy.copy(loss.value_estimator)
        from_values.value_network = None
        moves = batch[group, "mask"] if self.is_intermittent(group) else None
        batch = from_values(batch) if moves is None else _over_own_moves(from_values, batch, group)
        own = batch[group]
        if self.normalize_advantages:
            where = moves if moves is None else moves.unsqueeze(-1)
            own["advantage"] = standardised(own["advantage"], over=(0, 1), where=where)
        if self.normalize_values:
            moments = loss.critic_network[-1].moments
            outputs = moments.normalize(own["state_value"])
            moments.update_where(own["value_target"], moves)
            own["state_value"] = moments.denormalize(outputs)  # What clipping measures from.
        return batch

    def process_loss_vals(self, group: str, loss_vals: TensorDictBase) -> TensorDictBase:
        with_entropy = loss_vals["loss_objective"] + loss_vals["loss_entropy"]
        return loss_vals.set("loss_objective", with_entropy)

    def stops_updating(self, group: str, loss_vals: Mapping[NestedKey, Tensor]) -> bool:
        if self.target_kl is None:
            return False
        # The mean of ratio - 1 - log(ratio), which varies far less than the logged estimate.
        return bool(loss_vals["mean_ratio"] - 1 + loss_vals["kl_approx"] > self.target_kl)

    def follow_schedule(self, group: str, progress: float) -> None:
        if self.entropy_schedule != "constant":
            ends = self.entropy_coef, self.entropy_coef_end
            weight = scheduled(self.entropy_schedule, *ends, progress)
            self.get_loss_and_updater(group)[0].entropy_coeff.fill_(weight)

    @cached_property
    def _critic_states(self) -> dict[str, dict[NestedKey, Tensor]]:
        """By group, the recurrent critic's state at the end of the last batch."""
        return {group: {} for group in self.group_map}

    @cached_property
    def _values(self) -> dict[str, "_Values"]:
        return {}

    def _add_values(self, group: str, batch: TensorDictBase, loss: LossModule) -> None:
        """A critic does not act, so a recurrent one's state is stored here, not in collection."""
        if group not in self._values:
            self._values[group] = _Values(loss.critic_network, loss.tensor_keys.value)
        network, carried = self._values[group], self._critic_states[group]
        starts = {key: state for key, state in carried.items() if len(state) == len(batch)}
        for key, start in starts.items():
            batch[stored_key(key)] = start.unsqueeze(1).expand(*batch.shape, *start.shape[1:])
        envs = loss.value_estimator.value_chunk_size or -(-FRAMES_AT_ONCE // batch.shape[1])
        for key, output in self.predict(group, network, batch, envs).items():
            if key in network.state_keys:
                batch[stored_key(key)] = before(output, starts.get(key))
                carried[key] = output[:, -1].clone()
            else:
                batch[key] = output

    def group_state(self, group: str) -> dict[str, Any]:
        return {"critic": self._critic_states[group], "entropy_schedule": self.entropy_schedule}

    def load_group_state(self, group: str, state: dict[str, Any]) -> None:
        saved = state.get("critic", {})
        self._critic_states[group] = {key: value.to(self.device) for key, value in saved.items()}
        if state.get("entropy_schedule", "constant") != self.entropy_schedule:
            self.get_loss_and_updater(group)[0].entropy_coeff.fill_(self.entropy_coef)


class _Values(nn.Module):
    """The critic's values before and after each step, and a recurrent one's states after it."""

    def __init__(self, critic: TensorDictModule, key: tuple[str, ...]):
        super().__init__()
        self.critic, self.key, self.memory = critic, key, _memory_of(critic)
        self.state_keys = self.memory.state_keys if self.memory else []

    def forward(self, envs: TensorDictBase) -> dict[NestedKey, Tensor]:
        following = (with_history(envs.copy()) if self.memory else envs.copy())["next"]
        return {
            **(self.memory.states_after(envs) if self.memory else {}),
            self.key: self.critic(envs.copy())[self.key],
            ("next", *self.key): self.critic(following)[self.key],
        }


class _PpoLoss(ClipPPOLoss):
    """Leaves absent agents out of the ratio's statistics, by which `target_kl` goes."""

    def _log_weight(self, tensordict: TensorDictBase, *args: Any, **kwargs: Any) -> Any:
        log_ratio, distribution, kl, *rest = super()._log_weight(tensordict, *args, **kwargs)
        if self.loss_mask_key != "auto":
            counts = tensordict[self.loss_mask_key].unsqueeze(-1)
            log_ratio, kl = (torch.where(counts, value, 0) for value in (log_ratio, kl))
        return log_ratio, distribution, kl, *rest

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = super().forward(tensordict)
        if self.loss_mask_key != "auto":
            share = tensordict[self.loss_mask_key].float().mean().clamp(min=1e-9)
            for name, if_absent in (("kl_approx", 0), ("clip_fraction", 0), ("mean_ratio", 1)):
                values[name] = if_absent + (values[name] - if_absent) / share
        return values


class _NormalisedLoss(_PpoLoss):
    """Measures the critic's error, and clips it, in the units of the critic's own output."""

    def _critic_loss_inputs(self, *values: Tensor | None) -> tuple[Tensor | None, ...]:
        moments = self.critic_network[-1].moments
        return tuple(value if value is None else moments.normalize(value) for value in values)


def _over_own_moves(estimator: nn.Module, batch: TensorDictBase, group: str) -> TensorDictBase:
    """The advantages along each agent's own moves, as if its absences were not there."""
    moves = batch[group, "mask"].unsqueeze(-1)
    order = (~moves).byte().argsort(dim=1, stable=True)
    value, done = (group, "state_value"), ("next", group, "done")
    packed = batch.select(value, ("next", *value), *(("next", group, name) for name in SIGNALS))
    packed[done] = packed[done] | batch["next", "done"].unsqueeze(-2)
    packed = packed.apply(lambda leaf: leaf.gather(1, order))
    packed[done] |= ~moves.gather(1, order).roll(-1, 1)
    packed = estimator(packed)
    for key in ((group, "advantage"), (group, "value_target")):
        batch[key] = torch.zeros_like(packed[key]).scatter(1, order, packed[key]) * moves
    return batch


def _memory_of(critic: TensorDictModule) -> Recalling | None:
    return next((module for module in critic.modules() if isinstance(module, Recalling)), None)
