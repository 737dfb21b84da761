"""Gather the evidence for a group's health checks, from its batches and its updates' values.

Nearly all of it is read from metrics that the run computes anyway. The batch itself is read only
while every reward has been the same, or all agents have, which is usually just the first one.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Bounded

from benchmarl.algorithms import Extension
from benchmarl.algorithms.mat import Mat
from benchmarl.monitoring.health_rules import Evidence, Setting
from benchmarl.policies.construction import RunPolicies
from benchmarl.provenance import is_user_code
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs.named_code import find_task_code
from benchmarl.training.learner import Learner

# The values of a loss that the rules read.
_SAMPLED = ("kl_approx", "entropy", "explained_variance", "alpha")
# A model may tell agents apart by itself, as with an embedding for each. These outputs show that.
_POLICY_OUTPUTS = ("logits", "loc", "param", "action_value")
# Episodes that end early are unlike those that reach the time limit. So a mean return waits for a
# whole time limit in every environment, or for this many episodes in each.
_EPISODES_PER_ENV = 5


def describe_setting(spec: RunSpec, policies: RunPolicies, group: str) -> Setting:
    """Return what the rules need to know about the task and the actions of `group`."""
    specs = policies.inputs.specs
    task, action = spec.task, specs.action_spec[group, "action"]
    code = [type(task), *find_task_code(task).values(), *filter(callable, task.config.values())]
    is_own = any(map(is_user_code, code))
    n_actions, half_ranges = 0, []
    if not action.dtype.is_floating_point:
        choices = specs.action_choices.get(group) or [getattr(action.space, "n", 0)]
        n_actions = math.prod(choices)
    elif isinstance(action, Bounded):
        halves = ((action.high - action.low) / 2)[0].flatten().tolist()
        half_ranges = [half if half < 1e6 else 1.0 for half in halves if half > 0]
    else:
        half_ranges = [1.0] * math.prod(action.shape[1:])
    # A time limit of 1 is a design in a game, but a mistake in a simulation of physics.
    may_be_game = task.env_name() == "games" or (is_own and task.env_name() != "vmas")
    return Setting(
        max_steps=specs.max_steps,
        is_one_step_game=specs.max_steps == 1 and may_be_game,
        is_own_task=is_own,
        n_actions=n_actions,
        is_masked=specs.has_action_mask(group),
        half_ranges=half_ranges,
        updates_per_iteration=spec.config.of_group(group).updates_per_iteration(spec.on_policy),
        budget=spec.config.cost.budget if policies.algorithm.of_group(group).needs_cost else None,
    )


@dataclasses.dataclass
class _Pending:
    """What is kept between iterations, until it becomes evidence."""

    frames: int = 0  # Since the last mean return.
    episodes: int = 0
    sum_of_returns: float = 0.0
    watches_rewards: bool = True
    first_rewards: Tensor | None = None  # Each agent's, while none has changed.
    has_reward_changed: Tensor | None = None  # It stays on its device until it is needed.
    watches_agents: bool = True
    sum_of_weights: float | None = None


class GroupObserver:
    """Turns one group's batches and updates into `Evidence`.

    Args:
        policy: The group's acting policy.
        learner: The group's learner.
        n_agents: The number of agents in the group.
        n_envs: The number of parallel environments.
    """

    def __init__(
        self,
        group: str,
        setting: Setting,
        policy: TensorDictModuleBase,
        learner: Learner,
        *,
        n_agents: int,
        n_envs: int,
    ):
        self.setting, self.evidence, self._pending = setting, Evidence(), _Pending()
        self._group, self._policy, self._learner, self._n_envs = group, policy, learner, n_envs
        algorithm = learner.algorithm
        self._may_be_alike = (
            n_agents > 1
            and algorithm.experiment_config.share_policy_params
            and not isinstance(algorithm, Mat)  # Its agents see the actions of those before them.
        )
        self._has_intrinsic_reward = any(
            type(each).intrinsic_reward is not Extension.intrinsic_reward
            for each in learner.extensions.by_name.values()
        )
        self._return_names = [
            f"{group}/reward/episode_reward_{statistic}" for statistic in ("min", "mean", "max")
        ]

    def add_batch(self, batch: TensorDictBase, metrics: Mapping[str, float], episodes: int) -> None:
        """Add a collected batch, with its metrics and the number of episodes that end in it."""
        evidence, pending, frames = self.evidence, self._pending, batch.numel()
        evidence.frames += frames
        evidence.episodes += episodes
        pending.frames += frames
        self._add_returns(metrics, "collection", episodes)
        if pending.watches_rewards and not self._has_intrinsic_reward:
            self._compare_rewards(batch)

    def sample_batch(self, batch: TensorDictBase, metrics: Mapping[str, float]) -> None:
        """Turn what `add_batch` has gathered into evidence. This may wait for a GPU."""
        evidence, pending = self.evidence, self._pending
        if pending.watches_rewards and pending.first_rewards is not None:
            if pending.has_reward_changed:
                pending.watches_rewards, evidence.constant_reward = False, None
                pending.first_rewards = pending.has_reward_changed = None
            else:
                evidence.constant_reward = pending.first_rewards.mean().item()
        if pending.watches_agents:
            is_alike = self._may_be_alike and self._are_agents_alike(batch)
            evidence.are_agents_alike = pending.watches_agents = is_alike
        low, mean, high = (metrics[f"collection/reward/reward_{s}"] for s in ("min", "mean", "max"))
        self._add_sample("reward_density", (mean - low) / (high - low) if high > low else 0.0)
        if (
            pending.frames >= self._n_envs * self.setting.max_steps
            or pending.episodes >= self._n_envs * _EPISODES_PER_ENV
        ):
            self._close_mean_return()

    def add_evaluation(self, metrics: Mapping[str, float], episodes: int) -> None:
        """Take an evaluation's return for the group's, in a run that collects no episodes."""
        self._add_returns(metrics, "eval", episodes)
        self._close_mean_return()

    def sample_updates(self, metrics: Mapping[str, float]) -> None:
        """Add the means of an iteration's updates, which are named as in the logs."""
        prefix = f"train/{self._group}/"
        for name in _SAMPLED:
            self._add_sample(name, metrics.get(prefix + name, math.nan))
        self._add_sample("actor_gradient", self._read_actor_gradient(metrics, prefix))
        if (costs := self._learner.batches.costs) is not None:
            self._add_sample("episode_cost", costs.estimate)

    def state_dict(self) -> dict[str, Any]:
        return {
            "evidence": dataclasses.asdict(self.evidence),
            "pending": dataclasses.asdict(self._pending),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Load a state, or forget everything if it is None."""
        self.evidence, self._pending = Evidence(), _Pending()
        if state is not None:
            self.evidence = Evidence(**copy.deepcopy(state["evidence"]))
            self._pending = _Pending(**state["pending"])

    def _add_sample(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.evidence.samples.setdefault(name, []).append(value)

    def _add_returns(self, metrics: Mapping[str, float], source: str, episodes: int) -> None:
        if not episodes:
            return
        low, mean, high = (metrics.get(f"{source}/{n}", math.nan) for n in self._return_names)
        if math.isfinite(mean):
            evidence, pending = self.evidence, self._pending
            evidence.worst_return = min(evidence.worst_return, low)
            evidence.best_return = max(evidence.best_return, high)
            pending.episodes += episodes
            pending.sum_of_returns += episodes * mean

    def _close_mean_return(self) -> None:
        if (pending := self._pending).episodes:
            self.evidence.returns.append(pending.sum_of_returns / pending.episodes)
            self.evidence.episode_counts.append(pending.episodes)
            pending.frames, pending.episodes, pending.sum_of_returns = 0, 0, 0.0

    def _compare_rewards(self, batch: TensorDictBase) -> None:
        """Compare each agent's own rewards, since their mean is constant in a zero-sum game."""
        pending, rewards = self._pending, batch.get(("next", self._group, "reward"), None)
        rewards = batch.get(("next", "reward")) if rewards is None else rewards
        rewards = rewards.reshape(batch.numel(), -1)
        if pending.first_rewards is None:
            pending.first_rewards = rewards[0].clone()
        has_changed = (rewards != pending.first_rewards.to(rewards.device)).any()
        if pending.has_reward_changed is not None:
            has_changed |= pending.has_reward_changed.to(rewards.device)
        pending.has_reward_changed = has_changed

    def _are_agents_alike(self, batch: TensorDictBase) -> bool:
        """Return whether the policy's inputs and outputs are equal for all agents in each step."""
        group, dim = self._group, batch.ndim
        inputs = [key for key in self._policy.in_keys if isinstance(key, tuple) and key[0] == group]
        keys = [*inputs, *((group, name) for name in _POLICY_OUTPUTS)]
        values = [value for key in keys if (value := batch.get(key, None)) is not None]
        return bool(values) and all(
            isinstance(value, Tensor) and value.ndim > dim and _is_constant_along(value, dim)
            for value in values
        )

    def _read_actor_gradient(self, metrics: Mapping[str, float], prefix: str) -> float:
        """Return the gradient norm of the optimizer that trains the policy, or NaN if unknown."""
        weights = [weight for weight in self._policy.parameters() if weight.requires_grad]
        addresses = {weight.data_ptr() for weight in weights}
        names = [
            name
            for name, optimizer in self._learner.optimizers.items()
            if any(p.data_ptr() in addresses for g in optimizer.param_groups for p in g["params"])
        ]
        if names and all(f"{prefix}detached_{name}" in metrics for name in names):
            return 0.0  # Whatever gradient there is comes from a bonus, and not from the objective.
        if names:
            return max(metrics.get(f"{prefix}grad_norm_{name}", math.nan) for name in names)
        if not weights:  # The policy is scripted, or was frozen on purpose.
            return math.nan
        # No optimizer has the policy. It may still be updated in another way, as a copy is.
        before = self._pending.sum_of_weights
        total = self._pending.sum_of_weights = sum(w.detach().sum().item() for w in weights)
        return math.nan if before is None else abs(total - before)


def _is_constant_along(values: Tensor, dim: int) -> bool:
    """Compare up to rounding, since a network may round equal rows of its input differently."""
    # Parts keep the temporary tensors small, and the first one nearly always settles the matter.
    parts = (part.float() for part in values.chunk(8))
    return all(torch.allclose(p, p.narrow(dim, 0, 1), rtol=1e-4, atol=1e-5) for p in parts)
