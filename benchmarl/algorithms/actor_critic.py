"""What PPO, A2C and COMA share: a stochastic actor, a critic, and its targets.

Generalized advantage estimation (Schulman et al. 2016) runs once on each collected batch, in
`ActorCritic.process_batch`. With `n_step`, n-step returns from a target critic take its place. The
losses are in `ppo.py`, `a2c.py` and `coma.py`.
"""

import abc
import copy
import functools
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.value import GAE

from benchmarl.algorithms.common import SIGNALS, Algorithm, expand_team_signals
from benchmarl.algorithms.components.n_step_targets import TargetCritic, compute_n_step_returns
from benchmarl.algorithms.components.recurrent import RecurrentWrapper, shift_states_forward
from benchmarl.algorithms.components.running_stats import standardize
from benchmarl.algorithms.loss_utils import call_network, list_parameters
from benchmarl.algorithms.networks import build_stochastic_actor
from benchmarl.compilation.scan import Tensors, scan
from benchmarl.models import ModelConfig
from benchmarl.models.recurrent import KEEP_STATES, stored_key
from benchmarl.provenance import is_core_library_method
from benchmarl.torch_internals import get_module_hooks
from benchmarl.utils import interpolate_schedule

# The critic evaluates a batch in chunks of about this many frames, which bounds its memory.
FRAMES_AT_ONCE = 8192
# A recurrent critic keeps its gates for all frames, so its chunks are only as large as this, or as
# a minibatch.
RECURRENT_FRAMES_AT_ONCE = 2048

Estimator = Callable[[TensorDictBase], TensorDictBase]


class ActorCritic(Algorithm):
    """The base class of PPO, A2C and COMA. A subclass builds the loss and the critic."""

    takes_factored_actions = True
    sequences_only_if_recurrent = True

    # Both families have these config fields.
    lmbda: float
    entropy_coef: float
    normalize_advantages: bool
    scale_mapping: str
    use_tanh_normal: bool
    # These features stay off in an algorithm whose config lacks the field.
    n_step: int | None = None
    minibatch_advantage = False
    normalize_values = False
    critic_sees_all_groups = False
    entropy_schedule = "constant"
    entropy_coef_end = 0.0
    # The number of values that the critic has for each agent. Each has a reward of its own.
    n_values = 1

    @abc.abstractmethod
    def get_critic(self, group: str) -> TensorDictModule:
        """Build the critic V of `group`.

        Returns:
            A module that writes `(group, "state_value")`, shaped [..., n_agents, 1].
        """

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

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return {
            "loss_objective": list_parameters(loss.actor_network_params),
            "loss_critic": list_parameters(loss.critic_network_params),
        }

    def groups_read(self, group: str) -> list[str]:
        """Return all groups if the critic reads them all, and else `group` alone."""
        return list(self.group_map) if self.critic_sees_all_groups else [group]

    @torch.no_grad()
    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Compute each agent's advantages and value targets by GAE.

        ```
        delta_t = r_t + gamma * (1 - terminated_t) * V(s_t+1) - V(s_t)
        A_t     = delta_t + gamma * lambda * (1 - done_t) * A_t+1
        R_t     = A_t + V(s_t)
        ```

        With `n_step`, R is the n-step return of the target critic, and A_t = R_t - V(s_t).

        Args:
            group: The name of the group.
            batch: The collected batch, shaped [n_envs, time].

        Returns:
            The batch with V in `(group, "state_value")`, A in `(group, "advantage")` and R in
            `(group, "value_target")`, each shaped [n_envs, time, n_agents, 1].
        """
        batch = expand_team_signals(batch, group)
        loss, _ = self.get_loss_and_updater(group)
        present = batch[group, "mask"] if self.is_intermittent(group) else None
        has_advantages = self._run_critic(group, batch, loss)
        if not has_advantages:
            estimate = self._make_estimator(group, loss)
            batch = estimate(batch) if present is None else _skip_absences(estimate, batch, group)

        agents = batch[group]
        agents["advantage"] = self.combine_advantages(group, agents["advantage"])
        counted = self.get_loss_mask(group, batch)
        if self.normalize_advantages:
            mask = None if counted is None else counted.unsqueeze(-1)
            agents["advantage"] = standardize(agents["advantage"], dim=(0, 1), mask=mask)
        if self.normalize_values:
            # New statistics change what the critic's outputs mean. Value clipping must measure
            # from the same outputs, so the old values are converted too.
            stats = loss.critic_network[-1].moments
            outputs = stats.normalize(agents["state_value"])
            stats.update_where(agents["value_target"], counted)
            agents["state_value"] = stats.denormalize(outputs)
        return batch

    def combine_advantages(self, group: str, advantages: Tensor) -> Tensor:
        """Turn the advantages [..., n_agents, n_values] into one, before that is normalized."""
        return advantages

    def follow_schedule(self, group: str, progress: float) -> None:
        """Anneal the entropy coefficient, if `entropy_schedule` asks for that."""
        if self.entropy_schedule != "constant":
            first, last = self.entropy_coef, self.entropy_coef_end
            coefficient = interpolate_schedule(self.entropy_schedule, first, last, progress)
            self.get_loss_and_updater(group)[0].entropy_coeff.fill_(coefficient)

    def group_state(self, group: str) -> dict[str, Any]:
        """Return a recurrent critic's hidden state, any target critic, and the entropy schedule."""
        state = {"critic": self._critic_states[group], "entropy_schedule": self.entropy_schedule}
        if self.n_step is not None:
            state["target_critic"] = self._get_target_critic(group).state_dict()
        return state

    def load_group_state(self, group: str, state: dict[str, Any]) -> None:
        """Restore the critics' states, and reset the entropy coefficient if need be."""
        saved = state.get("critic", {})  # A subclass's `group_state` may leave out both entries.
        self._critic_states[group] = {key: value.to(self.device) for key, value in saved.items()}
        if self.n_step is not None and "target_critic" in state:
            self._get_target_critic(group).load_state_dict(state["target_critic"])
        if state.get("entropy_schedule", self.entropy_schedule) != self.entropy_schedule:
            self.get_loss_and_updater(group)[0].entropy_coeff.fill_(self.entropy_coef)

    def _attach_gae(self, loss: LossModule, critic: TensorDictModule) -> None:
        """Give `loss` the GAE estimator that `process_batch` runs."""
        config = self.experiment_config
        envs_per_chunk = math.ceil(config.on_policy_minibatch_size / config.steps_per_batch(True))
        loss.make_value_estimator(
            ValueEstimators.GAE,
            gamma=config.gamma,
            lmbda=self.lmbda,
            value_network=None if _find_state_shapes(critic) else critic,
            value_chunk_size=envs_per_chunk if self.minibatch_advantage else None,
            deactivate_vmap=True,  # Batch norm cannot run under vmap.
        )

    @cached_property
    def _critic_states(self) -> dict[str, dict[NestedKey, Tensor]]:
        """The hidden state of each group's recurrent critic at the end of the last batch."""
        return {group: {} for group in self.group_map}

    @cached_property
    def _values(self) -> dict[str, "CriticPass"]:
        """Each group's `CriticPass`. It is kept because a compiled pass belongs to one module."""
        return {}

    @cached_property
    def _target_critics(self) -> dict[str, TargetCritic]:
        return {}

    def _get_target_critic(self, group: str) -> TargetCritic:
        if group not in self._target_critics:
            loss, _ = self.get_loss_and_updater(group)
            self._target_critics[group] = TargetCritic(loss.critic_network_params)
        return self._target_critics[group]

    def _make_estimator(self, group: str, loss: LossModule) -> Estimator:
        """Return a function that adds A and R to a batch that has V(s_t) and V(s_t+1)."""
        if self.n_step is not None:
            gamma = loss.value_estimator.gamma
            return functools.partial(_add_n_step_targets, group=group, gamma=gamma, n=self.n_step)
        gae = copy.copy(loss.value_estimator)
        gae.value_network = None  # TorchRL's estimator then uses the values in the batch.
        return gae

    def _make_critic_pass(self, group: str, loss: LossModule) -> "CriticPass":
        return CriticPass(loss, group)

    def _run_critic(self, group: str, batch: TensorDictBase, loss: LossModule) -> bool:
        """Write V(s_t) and V(s_t+1) into `batch`, and return whether A and R are written too.

        They are, unless agents may be absent or the loss's value estimator has been customized.

        The critic does not run during collection, so the hidden states of a recurrent one are
        also stored here, and carried from one batch to the next.
        """
        if group not in self._values:
            self._values[group] = self._make_critic_pass(group, loss)
        critic, carried = self._values[group], self._critic_states[group]
        if self.n_step is not None:
            target = self._get_target_critic(group)
            target.update(self.experiment_config)
            critic.use_n_steps(self.n_step, target.weights)
        shapes = critic.state_shapes.items()
        initial = {key: torch.zeros(len(batch), *size, device=self.device) for key, size in shapes}
        # A state does not fit if the number of environments has changed on a resume.
        initial |= {key: state for key, state in carried.items() if len(state) == len(batch)}
        for key, state in initial.items():
            batch[stored_key(key)] = state.unsqueeze(1).expand(*batch.shape, *state.shape[1:])
        estimator = loss.value_estimator
        is_plain = _is_plain_gae(estimator, group, batch) and not self.is_intermittent(group)
        critic.use_gae(estimator if is_plain else None)
        n_envs = estimator.value_chunk_size or self._count_envs_at_once(batch, critic)
        outputs = self.predict(group, critic, self._drop_actor_states(group, batch, critic), n_envs)
        for key, output in outputs.items():
            if key in initial:
                batch[stored_key(key)] = shift_states_forward(output, initial[key])
                carried[key] = output[:, -1].clone()
            else:
                batch.set(key, output)
        return (group, "advantage") in outputs

    def _count_envs_at_once(self, batch: TensorDictBase, critic: "CriticPass") -> int:
        """Return how many environments of the batch the critic evaluates in one chunk."""
        n_envs, n_steps = batch.shape
        frames = FRAMES_AT_ONCE
        if critic.state_shapes:
            frames = max(RECURRENT_FRAMES_AT_ONCE, self.experiment_config.on_policy_minibatch_size)
        most = math.ceil(min(frames, FRAMES_AT_ONCE) / n_steps)
        # Chunks of equal size share one compiled graph.
        return next((n for n in range(most, (most - 1) // 3, -1) if n_envs % n == 0), most)

    def _drop_actor_states(
        self, group: str, batch: TensorDictBase, critic: "CriticPass"
    ) -> TensorDictBase:
        """Leave out a recurrent actor's hidden states, which are most of a batch's memory."""
        if not self.has_rnn or critic.reads_actor_states:
            return batch
        keys = [key for key in self.stored_state_keys(group) if key not in critic.critic.in_keys]
        return batch.exclude(*keys, *(("next", key) for key in keys)) if keys else batch


class CriticPass(nn.Module):
    """Computes V(s_t), V(s_t+1), A, R, and a recurrent critic's hidden state after each step."""

    reads_actor_states = False

    def __init__(self, loss: LossModule, group: str):
        super().__init__()
        self.critic, self.key, self.group = loss.critic_network, loss.tensor_keys.value, group
        self.state_shapes = _find_state_shapes(self.critic)
        self.gae_factors: tuple[Tensor, Tensor] | None = None  # These are gamma and lambda.
        self.n_step: int | None = None
        self.target_weights: TensorDictBase | None = None

    def use_n_steps(self, n_step: int, target_weights: TensorDictBase) -> None:
        """Take V(s_t+1) from the critic with `target_weights`, and compute n-step returns."""
        if self.n_step != n_step:
            self.n_step, self.target_weights = n_step, target_weights

    def use_gae(self, estimator: GAE | None) -> None:
        """Compute GAE with the current gamma and lambda of `estimator`, or not at all."""
        if estimator is None:
            self.gae_factors = None
        elif self.gae_factors is None:
            self.gae_factors = estimator.gamma.clone(), estimator.lmbda.clone()
        else:  # A compiled pass keeps reading the same tensors, even if a schedule assigns others.
            self.gae_factors[0].copy_(estimator.gamma)
            self.gae_factors[1].copy_(estimator.lmbda)

    def get_next_step(self, batch: TensorDictBase) -> TensorDictBase:
        """Return what the critic reads to bootstrap each step of `batch`."""
        return batch["next"].copy()

    def forward(self, batch: TensorDictBase) -> dict[NestedKey, Tensor]:
        now, next_step = batch.copy(), self.get_next_step(batch)
        if self.state_shapes:
            now.set(KEEP_STATES, batch["is_init"])
            next_step.set("is_init", torch.zeros_like(batch["is_init"]))
        online = self.critic(now.copy())
        outputs = {key: online["next", key] for key in self.state_shapes}
        # A recurrent critic takes one step from each hidden state that it has reached.
        bootstrap, reached = self.critic, outputs
        if self.target_weights is not None:
            bootstrap = functools.partial(call_network, self.critic, self.target_weights)
            if self.state_shapes:
                reached = bootstrap(now)["next"].select(*self.state_shapes)
        value, next_value = online[self.key], bootstrap(next_step.update(reached))[self.key]
        outputs |= {self.key: value, ("next", *self.key): next_value}
        reward, done, terminated = signals = [batch["next", self.group, name] for name in SIGNALS]
        if self.gae_factors is None or any(each.shape != value.shape for each in signals):
            return outputs
        gamma, lmbda = self.gae_factors
        if self.n_step is None:
            advantage = compute_gae(value, next_value, reward, done, terminated, gamma, lmbda)
            target = advantage + value
        else:
            target = compute_n_step_returns(
                next_value, reward, done, terminated, gamma, self.n_step
            )
            advantage = target - value
        return outputs | {
            (self.group, "advantage"): advantage,
            (self.group, "value_target"): target,
        }


def compute_gae(
    value: Tensor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: Tensor,
    lmbda: Tensor,
) -> Tensor:
    """Return the advantages. All but `gamma` and `lmbda` are shaped [n_envs, time, ...]."""

    def step_back(later: Tensors, now: Tensors, _: Any) -> Tensors:
        (next_advantage,), (delta, decay) = later, now
        return [delta + decay * next_advantage]

    deltas = reward + gamma * ~terminated * next_value - value
    decays = gamma * lmbda * ~done
    backwards = [each.transpose(0, 1).flip(0) for each in (deltas, decays)]
    (advantages,) = scan(step_back, [torch.zeros_like(deltas[:, 0])], backwards)
    return advantages.flip(0).transpose(0, 1).to(value.dtype)


def _is_plain_gae(estimator: Any, group: str, batch: TensorDictBase) -> bool:
    """Return whether TorchRL's `estimator` would compute what `compute_gae` does."""
    if type(estimator) is not GAE or any(get_module_hooks(estimator)):
        return False
    if not is_core_library_method(estimator.forward):
        return False
    keys = estimator.tensor_keys
    used = keys.reward, keys.done, keys.terminated, keys.value, keys.advantage, keys.value_target
    names = *SIGNALS, "state_value", "advantage", "value_target"
    return (
        used == tuple((group, name) for name in names)
        and not (estimator.average_gae or estimator.auto_reset_env or estimator.skip_existing)
        and estimator.time_dim is None
        and keys.valid is None
        and batch.get(keys.steps_to_next_obs, None) is None
        and estimator.gamma.ndim == estimator.lmbda.ndim == 0
    )


def _add_n_step_targets(batch: TensorDictBase, group: str, gamma: Tensor, n: int) -> TensorDictBase:
    next_value, reward, done, terminated = (
        batch["next", group, k] for k in ("state_value", *SIGNALS)
    )
    target = compute_n_step_returns(next_value, reward, done, terminated, gamma, n)
    batch[group, "advantage"] = target - batch[group, "state_value"]
    return batch.set((group, "value_target"), target)


def _skip_absences(estimate: Estimator, batch: TensorDictBase, group: str) -> TensorDictBase:
    """Estimate along the steps at which each agent acts, as if the others were not there."""
    present = batch[group, "mask"].unsqueeze(-1)
    # Move each agent's own steps to the front, and end its trajectory after the last of them.
    order = (~present).byte().argsort(dim=1, stable=True)
    value, done = (group, "state_value"), ("next", group, "done")
    packed = batch.select(value, ("next", *value), *(("next", group, name) for name in SIGNALS))
    packed[done] = packed[done] | batch["next", "done"].unsqueeze(-2)
    packed = packed.apply(lambda leaf: leaf.gather(1, order.expand_as(leaf)))
    packed[done] |= ~present.gather(1, order).roll(-1, 1)
    packed = estimate(packed)
    for key in ((group, "advantage"), (group, "value_target")):
        values = packed[key]
        batch[key] = torch.zeros_like(values).scatter(1, order.expand_as(values), values) * present
    return batch


def _find_state_shapes(critic: TensorDictModule) -> dict[NestedKey, tuple[int, ...]]:
    """Return the shape of each hidden state of a recurrent critic, for one environment."""
    wrappers = (part for part in critic.modules() if isinstance(part, RecurrentWrapper))
    return {key: shape for wrapper in wrappers for key, shape in wrapper.state_shapes.items()}
