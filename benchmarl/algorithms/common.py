"""The base classes of all algorithms: `Algorithm` and `AlgorithmConfig`.

An algorithm builds each group's policy and loss, and prepares the group's data. It does not run
the training loop: `benchmarl.training` calls its hooks.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, cast

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from tensordict.utils import unravel_key
from torch import Tensor, nn
from torchrl.data import (
    Categorical,
    Composite,
    LazyTensorStorage,
    OneHot,
    RandomSampler,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import Sampler, Storage
from torchrl.envs import Compose, EnvBase, Transform
from torchrl.objectives import HardUpdate, LossModule, SoftUpdate
from torchrl.objectives.utils import TargetNetUpdater

from benchmarl.algorithms.components.torchrl_modules import adapt_torchrl_modules
from benchmarl.algorithms.override_checks import warn_of_misspelled_overrides
from benchmarl.configuration.added_fields import construct, find_variant_name
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import PathLike, TracksExplicitFields, read_yaml
from benchmarl.data.replay.episodes import EpisodeSampler
from benchmarl.data.replay.prioritized import PriorityTreeSampler
from benchmarl.data.replay.sequences import Sequences
from benchmarl.data.replay.storage import TransitionStorage
from benchmarl.errors import ConfigError
from benchmarl.formatting import to_snake_case
from benchmarl.models import ModelConfig
from benchmarl.models.recurrent import STEP_MASK, stored_key
from benchmarl.provenance import is_shipped

# The name of the loss mask [..., n_agents] in a minibatch of a group whose agents may be absent.
# It is true for the agents and steps that are learned from.
AGENT_MASK = "counts"
# What a step of the environment reports. A task gives each for every agent, or one for the team.
SIGNALS = ("reward", "done", "terminated")


class ExperimentView(Protocol):
    """What an algorithm reads of its experiment.

    In a run this is the `Experiment` itself. When a trained policy is loaded without a run, a
    description of the run stands in for it.
    """

    @property
    def config(self) -> ExperimentConfig:
        """The experiment's settings."""

    @property
    def algorithm_config(self) -> AlgorithmConfig:
        """The config that the algorithm is built from."""

    @property
    def model_config(self) -> ModelConfig:
        """The config of the actor's model."""

    @property
    def critic_model_config(self) -> ModelConfig:
        """The config of the critic's model."""

    @property
    def group_map(self) -> dict[str, list[str]]:
        """The names of the agents in each group."""

    @property
    def observation_spec(self) -> Composite:
        """The observations of each group, without batch dimensions."""

    @property
    def action_spec(self) -> Composite:
        """The actions of each group, without batch dimensions."""

    @property
    def state_spec(self) -> Composite | None:
        """The global state, if the task has one."""

    @property
    def action_mask_spec(self) -> Composite | None:
        """The masks of allowed actions, if the task has any."""

    @property
    def max_steps(self) -> int:
        """The largest number of steps in an episode."""

    @property
    def action_choices(self) -> dict[str, list[int]]:
        """The sizes of the discrete parts with which a group's factored action begins."""

    @property
    def intermittent_groups(self) -> set[str]:
        """The groups whose agents may be absent: dead, not yet there, or waiting for a turn."""

    @property
    def folder_name(self) -> Path:
        """The run's folder. It is read only to put a replay buffer on disk."""


class Algorithm(abc.ABC):
    """The base class of a learning algorithm.

    A subclass takes the fields of its config as keyword arguments, passes `**kwargs` on, and
    implements five hooks: `_get_policy_for_loss`, `_get_policy_for_collection`, `_get_loss`,
    `_get_parameters` and `process_batch`. The other hooks are optional. Each serves one group of
    agents. In one iteration the training loop calls, for each group:

    ```
    follow_schedule
    process_batch                    the result goes into the replay buffer
    for each round of update_rounds:
        for each minibatch:
            process_minibatch, the loss, process_loss_vals, backward
            stops_updating           may end the round here
            optimizer step           skips resting_parameters
            count_updates, after_update
    ```

    Args:
        experiment: The experiment that the algorithm trains in.

    Attributes:
        experiment: That experiment. In a run, any of its attributes can be read.
        experiment_config: The experiment's settings, with the group's overrides if it has any.
        device: The device that networks are trained on.
        buffer_device: The device of an off-policy replay buffer, or "disk".
        model_config: The config of the actor's model.
        critic_model_config: The config of the critic's model.
        group_map: The names of the agents in each group.
        observation_spec: The observations, by group. A leaf is shaped [n_agents, ...].
        action_spec: The actions, under `(group, "action")`.
        state_spec: The global state, or None.
        action_mask_spec: The masks of allowed actions, under `(group, "action_mask")`, or None.
        on_policy: Whether each batch is learned from once and then dropped.
        has_critic: Whether the algorithm builds a model from `critic_model_config`.
        has_rnn: Whether the actor's or the critic's model is recurrent, or the algorithm itself.
        takes_factored_actions: Whether its policy can produce action vectors that begin with
            several discrete choices, as for a `MultiDiscrete` or `Tuple` space.
        needs_offline_data: Whether it learns only from `experiment.offline_data`.
        needs_cost: Whether it learns from `experiment.cost`. `process_batch` then gets the mean of
            the group's costs in `("next", group, "cost")`, shaped [n_envs, time, n_agents, 1].
        sequences_only_if_recurrent: Whether a group with feed-forward models learns from single
            frames even if another group's model is recurrent.
    """

    takes_factored_actions: ClassVar[bool] = False
    needs_offline_data: ClassVar[bool] = False
    needs_cost: ClassVar[bool] = False
    sequences_only_if_recurrent: ClassVar[bool] = False
    # An `EnsembleAlgorithm` sets this on its members.
    _parent_ensemble: Algorithm | None = None

    def __init__(self, experiment: ExperimentView):
        self.experiment = experiment
        self.experiment_config = experiment.config
        self.device = experiment.config.train_device
        self.buffer_device = experiment.config.buffer_device
        self.model_config = experiment.model_config
        self.critic_model_config = experiment.critic_model_config
        self.group_map = experiment.group_map
        self.observation_spec = experiment.observation_spec
        self.action_spec = experiment.action_spec
        self.state_spec = experiment.state_spec
        self.action_mask_spec = experiment.action_mask_spec

        config = experiment.algorithm_config
        self.on_policy = config.on_policy()
        self.has_independent_critic = config.has_independent_critic()
        self.has_centralized_critic = config.has_centralized_critic()
        self.has_critic = config.has_critic()
        self._has_own_state = not config.get_policy_state_spec(1).is_empty()
        self.has_rnn = (
            self._has_own_state
            or self.model_config.is_rnn
            or (self.has_critic and self.critic_model_config.is_rnn)
        )

        # The training loop puts each group's compiled form of `predict` here.
        self.predictors: dict[str, Callable] = {}
        self._losses_and_updaters: dict[str, tuple[LossModule, TargetNetUpdater | None]] = {}
        self._state_keys: dict[str, list[NestedKey]] = {}
        self._policies_for_loss: dict[str, TensorDictModule] = {}
        self._policies_for_collection: dict[str, TensorDictModule] = {}

    # The hooks that every algorithm implements.

    @abc.abstractmethod
    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        """Build the policy that is trained.

        Args:
            group: The name of the group.
            model_config: The config to build the network from, with `model_config.get_model`.
            continuous: Whether the group's actions are continuous.

        Returns:
            A module that reads the group's observation and writes `(group, "action")`, shaped
            [..., n_agents] if actions are discrete and [..., n_agents, action_size] if not.
        """

    @abc.abstractmethod
    def _get_policy_for_collection(
        self, policy_for_loss: TensorDictModule, group: str, continuous: bool
    ) -> TensorDictModule:
        """Add exploration to the trained policy.

        Args:
            policy_for_loss: What `_get_policy_for_loss` returned.
            group: The name of the group.
            continuous: Whether the group's actions are continuous.

        Returns:
            The policy that acts in the environment. It shares the weights of `policy_for_loss`.
            If its last module has a method `step(frames)`, every iteration calls that method.
        """

    @abc.abstractmethod
    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        """Build the loss, together with any critic that it needs.

        Args:
            group: The name of the group.
            policy_for_loss: What `_get_policy_for_loss` returned.
            continuous: Whether the group's actions are continuous.

        Returns:
            A TorchRL `LossModule` that maps a minibatch to a TensorDict of scalar losses, and
            whether it has target networks that must be updated after each optimizer step.
        """

    @abc.abstractmethod
    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        """Say which parameters each entry of the loss trains.

        Args:
            group: The name of the group.
            loss: What `_get_loss` returned.

        Returns:
            Parameters by the name of an entry, such as "loss_actor". Each name gets an optimizer
            of its own. The other entries of the loss are only logged.
        """

    @abc.abstractmethod
    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Prepare a collected batch for training, for example by computing advantages.

        Args:
            group: The name of the group.
            batch: The batch, shaped [n_envs, time], without `info` and without other groups.
                `batch[group]` is shaped [n_envs, time, n_agents]. With `experiment.episodes`, a
                row holds whole episodes and then padding, for which `STEP_MASK` is false.

        Returns:
            What the replay buffer stores, in the same shape. It is then flattened to frames, or
            cut into sequences if a model is recurrent.
        """

    # The optional hooks.

    def process_env_fun(self, env_fun: Callable[[], EnvBase]) -> Callable[[], EnvBase]:
        """Wrap the factory of environments, for example to add a transform.

        Args:
            env_fun: A function that builds one of the task's environments.

        Returns:
            The function to use in its place. By default it is `env_fun` itself.
        """
        return env_fun

    def choose_extensions(self, group: str) -> list[type]:
        """Return the subclasses of `Extension` that an option turns on for `group`.

        They are added to the config's `extensions`, which do not depend on any field's value.
        """
        return []

    def groups_read(self, group: str) -> list[str]:
        """Return the groups whose data `process_batch` gets when it is called for `group`."""
        return [group]

    def keys_read(self, group: str) -> set[NestedKey] | None:
        """Return the keys that off-policy replay must keep for `group`, or None to keep all."""
        return None

    def follow_schedule(self, group: str, progress: float) -> None:
        """Update scheduled hyperparameters before an iteration's updates.

        Args:
            group: The name of the group.
            progress: The fraction of `experiment.schedule_frames` that has passed, from 0 to 1.
        """
        return

    def note_episode_cost(self, group: str, cost: float) -> None:
        """Take an estimate of an episode's cost under the present policy.

        If `needs_cost` is set, this is called before each `process_batch`, once the steps that
        have been collected span an episode.
        """
        return

    def update_rounds(self, group: str, buffer: TensorDictReplayBuffer) -> Iterator[None]:
        """Yield once for each round of updates in an iteration. By default there is one round.

        A round runs all epochs and minibatches. HAPPO has one for the critic and for each agent.

        Args:
            group: The name of the group.
            buffer: The group's replay buffer, which may be changed between rounds.
        """
        yield

    def process_minibatch(self, group: str, minibatch: TensorDictBase) -> TensorDictBase:
        """Prepare a sample from the replay buffer for the loss. This is compiled with the loss.

        Args:
            group: The name of the group.
            minibatch: The sample, shaped [batch], or [batch, time] if a model is recurrent.

        Returns:
            The input of the loss. By default it is `minibatch` itself.
        """
        return minibatch

    def process_loss_vals(self, group: str, loss_vals: TensorDictBase) -> TensorDictBase:
        """Combine or change the entries of the loss. This is compiled with the loss.

        Args:
            group: The name of the group.
            loss_vals: What the loss returned.

        Returns:
            The entries that are minimized and logged. By default they are `loss_vals`.
        """
        return loss_vals

    def stops_updating(self, group: str, loss_vals: Mapping[NestedKey, Tensor]) -> bool:
        """Return whether to drop this update and the rest of its round, as PPO's `target_kl` does.

        Args:
            group: The name of the group.
            loss_vals: What `process_loss_vals` returned for this update, detached.
        """
        return False

    def resting_parameters(self, group: str) -> Collection[Tensor]:
        """Return the parameters to freeze in this update. Their optimizer state is frozen too."""
        return ()

    def count_updates(self, group: str, count: int) -> None:
        """Note that `count` more updates are done, if `resting_parameters` depends on that.

        To plan a round's updates, the training loop counts ahead, and then passes a negative count.
        """
        return

    def after_update(self, group: str) -> None:
        """Act after each optimizer step of `group`, for example to clamp a parameter."""
        return

    def td_errors(self, group: str, minibatch: TensorDictBase) -> Tensor | None:
        """Return the errors from which prioritized replay computes priorities.

        Args:
            group: The name of the group.
            minibatch: The sample, after the loss has seen it.

        Returns:
            A tensor shaped [batch, ...], or None if there is none. By default it is what the loss
            wrote under `(group, "td_error")` or "td_error".
        """
        return minibatch.get((group, "td_error"), minibatch.get("td_error", None))

    def group_state(self, group: str) -> dict[str, Any]:
        """Return what a checkpoint must hold for `group`, besides its loss and its policy.

        Returns:
            A dict of tensors, numbers, strings, lists and dicts.
        """
        return {}

    def load_group_state(self, group: str, state: dict[str, Any]) -> None:
        """Restore the `state` that `group_state` returned for `group`."""
        return

    # What the training loop and subclasses call.

    @property
    def hook_owner(self) -> Algorithm:
        """The algorithm on which to call the five required hooks and `process_loss_vals`.

        That is this algorithm or, if it is a member of an ensemble, the ensemble, so that a
        subclass of `EnsembleAlgorithm` can override these hooks for all of its members.
        """
        return self if self._parent_ensemble is None else self._parent_ensemble.hook_owner

    def of_group(self, group: str) -> Algorithm:
        """Return the algorithm that trains `group`: this one, or a member if it is an ensemble."""
        return self

    def has_action_mask(self, group: str) -> bool:
        """Return whether `(group, "action_mask")` says which actions are allowed."""
        return self.action_mask_spec is not None and group in self.action_mask_spec

    def is_intermittent(self, group: str) -> bool:
        """Return whether the group's agents may be absent. `(group, "mask")` then says who acts."""
        return group in self.experiment.intermittent_groups

    def get_loss_mask(self, group: str, data: TensorDictBase) -> Tensor | None:
        """Return which agents and steps of `data` are learned from, shaped [..., n_agents].

        That leaves out absent agents, padding and burn-in. None means that all are learned from.
        """
        present = data[group, "mask"] if self.is_intermittent(group) else None
        if (steps := data.get(STEP_MASK, None)) is None:
            return present
        steps = steps.unsqueeze(-1)
        return steps.expand(data[group].shape) if present is None else present & steps

    def add_loss_mask(self, group: str, data: TensorDictBase) -> None:
        """Write `get_loss_mask` into `data`, where the loss of `group` reads it."""
        if (mask := self.get_loss_mask(group, data)) is not None:
            data[group, AGENT_MASK] = mask.clone()

    def get_policy_for_loss(self, group: str) -> TensorDictModule:
        """Return the policy of `group` that is trained. It is built at the first call."""
        if group not in self._policies_for_loss:
            self._policies_for_loss[group] = self.hook_owner._get_policy_for_loss(
                group, self.model_config, self._is_continuous(group)
            )
            adapt_torchrl_modules(self._policies_for_loss[group])
        return self._policies_for_loss[group]

    def get_group_policy(self, group: str) -> TensorDictModule:
        """Return the policy with which `group` acts, with its exploration."""
        if group not in self._policies_for_collection:
            self._policies_for_collection[group] = self.hook_owner._get_policy_for_collection(
                self.get_policy_for_loss(group), group, self._is_continuous(group)
            )
            adapt_torchrl_modules(self._policies_for_collection[group])
        return self._policies_for_collection[group]

    def set_group_policy(self, group: str, policy: TensorDictModule) -> None:
        """Replace the policy that `get_group_policy` returns for `group`."""
        self._policies_for_collection[group] = policy

    def get_policy_for_collection(self) -> TensorDictSequential:
        """Return one module that runs the acting policies of all groups in turn."""
        return TensorDictSequential(*map(self.get_group_policy, self.group_map))

    def get_loss_and_updater(self, group: str) -> tuple[LossModule, TargetNetUpdater | None]:
        """Return the loss of `group`, and the updater of its target networks if it has any.

        Both are built at the first call.

        Raises:
            ConfigError: If `_get_loss` does not return a pair.
        """
        if group not in self._losses_and_updaters:
            result = self.hook_owner._get_loss(
                group, self.get_policy_for_loss(group), self._is_continuous(group)
            )
            if not isinstance(result, tuple | list):
                raise ConfigError(
                    f"{type(self).__name__}._get_loss must return the loss, and whether it has "
                    "target networks: `return loss, True`."
                )
            loss, has_targets = result
            warn_of_misspelled_overrides(type(self), ["make_loss"])
            warn_of_misspelled_overrides(type(loss))
            adapt_torchrl_modules(loss)
            has_mask = self.is_intermittent(group) or self.experiment_config.episodes.enabled
            if has_mask and getattr(loss, "loss_mask_key", None) == "auto":
                loss.loss_mask_key = group, AGENT_MASK
            updater = self._make_target_updater(loss) if has_targets else None
            self._losses_and_updaters[group] = loss, updater
        return self._losses_and_updaters[group]

    def get_parameters(self, group: str) -> dict[str, Iterable[Tensor]]:
        """Return the parameters of `group`, by the name of the loss entry that trains them."""
        return self.hook_owner._get_parameters(group, self.get_loss_and_updater(group)[0])

    def get_replay_buffer(
        self, group: str, transforms: list[Transform] | None = None
    ) -> TensorDictReplayBuffer:
        """Build a replay buffer for `group`.

        Args:
            group: The name of the group.
            transforms: TorchRL transforms for the buffer to apply.

        Returns:
            A buffer whose items are frames, or sequences if a model is recurrent. An on-policy
            buffer holds one batch, and samples it without replacement.
        """
        config, sequences = self.experiment_config, self.get_sequences(group)
        length = 1 if sequences is None else sequences.length
        batch_size = math.ceil(config.train_minibatch_size(self.on_policy) / length)
        if config.episodes.enabled:
            storage, sampler, batch_size = self._make_episode_buffer_parts(group, length)
        elif self.on_policy:
            per_env = config.steps_per_batch(True) if sequences is None else sequences.per_env
            size = config.n_envs_per_worker(True) * per_env
            storage = LazyTensorStorage(size, device=self.device)
            sampler, batch_size = SamplerWithoutReplacement(), min(batch_size, size)
        else:
            size = math.ceil(config.off_policy_memory_size / length)
            storage, sampler = self._make_transition_storage(group, size), RandomSampler()
            if config.off_policy_use_prioritized_replay_buffer:
                alpha, beta = config.off_policy_prb_alpha, config.off_policy_prb_beta
                sampler = PriorityTreeSampler(alpha=alpha, beta=beta)
        return TensorDictReplayBuffer(
            storage=storage,
            sampler=sampler,
            batch_size=batch_size,
            collate_fn=_identity,
            transform=Compose(*transforms) if transforms else None,
        )

    def get_sequences(self, group: str) -> Sequences | None:
        """Return how the batches of `group` are cut into sequences, or None if they are not."""
        if not self.has_rnn:
            return None
        if self.sequences_only_if_recurrent and not self._has_recurrent_model(group):
            return None
        config = self.experiment_config
        if config.episodes.enabled:
            return Sequences(self.experiment.max_steps, self.experiment.max_steps, burn_in=0)
        steps = config.steps_per_batch(self.on_policy)
        return Sequences(steps, min(config.sequence_length or steps, steps), config.burn_in)

    def stored_state_keys(self, group: str) -> list[NestedKey]:
        """Return the keys under which a collected batch has the hidden state of the actor."""
        if group not in self._state_keys:  # Each iteration asks, and building a spec is slow.
            specs = (
                self.model_config.of_group(group).get_model_state_spec(),
                self.experiment.algorithm_config.get_policy_state_spec(1),
            )
            keys = (unravel_key((group, key)) for spec in specs for key in spec.keys(True, True))
            self._state_keys[group] = [stored_key(key) for key in keys if stored_key(key) != key]
        return list(self._state_keys[group])

    def predict(
        self, group: str, network: nn.Module, batch: TensorDictBase, envs_at_once: int
    ) -> dict[NestedKey, Tensor]:
        """Run a network on a whole batch without gradients, in chunks that bound the memory.

        The network is compiled if the updates of `group` are.

        Args:
            group: The name of the group.
            network: A module that maps a TensorDict to a dict of tensors.
            batch: The input, shaped [n_envs, time].
            envs_at_once: The number of environments in one chunk.

        Returns:
            The network's outputs, each shaped [n_envs, time, ...].
        """
        n_envs = len(batch)
        chunks = [
            torch.arange(i, min(i + envs_at_once, n_envs)) for i in range(0, n_envs, envs_at_once)
        ]
        with torch.no_grad():
            results = self.predictors.get(group, _predict_eagerly)(network, batch, chunks)
        if len(results) == 1:
            return {key: output.contiguous() for key, output in results[0].items()}
        return {key: torch.cat([result[key] for result in results]) for key in results[0]}

    def _make_episode_buffer_parts(self, group: str, length: int) -> tuple[Storage, Sampler, int]:
        """Return the storage, sampler and batch size for whole episodes in items of `length`."""
        config, max_steps = self.experiment_config, self.experiment.max_steps
        if self.on_policy:
            size = config.n_envs_per_worker(True) * max_steps // length
            return LazyTensorStorage(size, device=self.device), SamplerWithoutReplacement(), size
        episodes = config.episodes
        capacity = min(episodes.buffer_size * max_steps, config.off_policy_memory_size)
        if capacity < episodes.batch_size * max_steps:
            raise ConfigError(
                f"A sample has {episodes.batch_size} episodes of up to {max_steps:,} steps, but "
                f"the replay buffer holds {capacity:,} frames. Lower "
                "experiment.episodes.batch_size, or raise experiment.off_policy_memory_size."
            )
        sampler = EpisodeSampler(
            batch_size=episodes.batch_size,
            buffer_size=episodes.buffer_size,
            capacity=capacity,
            max_steps=max_steps,
            in_rows=self.get_sequences(group) is not None,
        )
        return self._make_transition_storage(group, capacity), sampler, episodes.batch_size

    def _make_transition_storage(self, group: str, size: int) -> TransitionStorage:
        specs = (self.observation_spec, self.state_spec, self.action_mask_spec)
        states = self.stored_state_keys(group)
        on_disk = self.buffer_device == "disk"
        return TransitionStorage(
            size,
            device="cpu" if on_disk else self.buffer_device,
            observed=[key for spec in specs if spec is not None for key in spec.keys(True, True)],
            first_only=[*states, *(("next", *key) for key in states)],
            folder=self.experiment.folder_name / f"buffer_{group}" if on_disk else None,
        )

    def _make_target_updater(self, loss: LossModule) -> TargetNetUpdater:
        config = self.experiment_config
        if config.soft_target_update:
            return SoftUpdate(loss, tau=config.polyak_tau)
        return HardUpdate(loss, value_network_update_interval=config.hard_target_update_frequency)

    def _has_recurrent_model(self, group: str) -> bool:
        if self._has_own_state or self.model_config.of_group(group).is_rnn:
            return True
        return self.has_critic and self.critic_model_config.of_group(group).is_rnn

    def _is_continuous(self, group: str) -> bool:
        return not isinstance(self.action_spec[group, "action"], Categorical | OneHot)


def expand_team_signals(batch: TensorDictBase, group: str) -> TensorDictBase:
    """Give each agent the reward, `done` and `terminated` that the task reports only for the team.

    Args:
        batch: A batch, which is changed in place.
        group: The name of the group.

    Returns:
        `batch`, with each of the three under `("next", group)`, shaped [..., n_agents, 1].
    """
    following, shape = batch.get("next"), batch.get(group).shape
    for name in SIGNALS:
        if following.get((group, name), None) is None:
            following.set((group, name), following[name].unsqueeze(-2).expand(*shape, 1))
    return batch


def _predict_eagerly(network: nn.Module, batch: TensorDictBase, chunks: list[Tensor]) -> list[dict]:
    return [network(batch[env_indices]) for env_indices in chunks]


def _identity(sample: TensorDictBase) -> TensorDictBase:
    return sample


@dataclasses.dataclass
class AlgorithmConfig(TracksExplicitFields, abc.ABC):
    """The base class of an algorithm's hyperparameters.

    A subclass is a dataclass. Its fields reach the constructor of its `associated_class` as keyword
    arguments, and its static methods say what kind of algorithm that is.

    Attributes:
        extensions: The subclasses of `Extension` to add to the algorithm. Assign it in the body of
            the class, without an annotation. They read the fields that the algorithm does not take.
    """

    # An annotation would put it among the dataclass's fields, even as a `ClassVar`.
    extensions = cast(Sequence[type], ())

    @staticmethod
    @abc.abstractmethod
    def associated_class() -> type[Algorithm]:
        """Return the algorithm class that this config builds."""

    @staticmethod
    @abc.abstractmethod
    def on_policy() -> bool:
        """Return whether the experiment's `on_policy_*` settings apply, or its `off_policy_*`."""

    @staticmethod
    @abc.abstractmethod
    def supports_continuous_actions() -> bool:
        """Return whether the algorithm can learn continuous actions."""

    @staticmethod
    @abc.abstractmethod
    def supports_discrete_actions() -> bool:
        """Return whether the algorithm can learn discrete actions."""

    @staticmethod
    def has_independent_critic() -> bool:
        """Return whether the algorithm has a critic that sees one agent."""
        return False

    @staticmethod
    def has_centralized_critic() -> bool:
        """Return whether the algorithm has a critic that sees the state or the whole group."""
        return False

    def has_critic(self) -> bool:
        """Return whether the algorithm builds a model from the critic's model config."""
        return self.has_independent_critic() or self.has_centralized_critic()

    def get_policy_state_spec(self, n_agents: int) -> Composite:
        """Return the spec of a hidden state that the policy has besides its model's, for one agent.

        With one, the algorithm learns from sequences. The policy reads and writes the state as a
        recurrent model does, so its keys must begin with an underscore.

        Args:
            n_agents: The number of agents in the group.
        """
        return Composite()

    def prefers_continuous_actions(self, experiment: ExperimentConfig) -> bool:
        """Return whether to use continuous actions where both kinds are possible."""
        return experiment.prefer_continuous_actions

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Return the settings of the experiment, the models or this config that suit it.

        They are applied only to the fields that the user has not set.

        Args:
            experiment: The experiment's config. It has the values of any preset, for which
                `experiment.is_set(name)` is false.

        Returns:
            Values by dotted name, such as `{"experiment.lr": 1e-3, "model.num_cells": [64]}`.
            A model that lacks such a field ignores it.
        """
        return {}

    def get_algorithm(self, experiment: ExperimentView) -> Algorithm:
        """Build the algorithm, passing it each attribute of this config and `experiment`."""
        keywords = {**vars(self), "experiment": experiment}
        extensions = list_extensions(type(self))
        return construct(self.associated_class(), self, keywords, "algorithm", extensions)

    @classmethod
    def get_from_yaml(cls, path: PathLike | None = None) -> Self:
        """Read the config from a YAML file.

        Args:
            path: The file. By default it is the algorithm's file in `conf/algorithm/`.

        Raises:
            ConfigError: If the file cannot be read, or has an unknown field or an invalid value.
        """
        packaged = f"algorithm/{algorithm_class_name(cls)}"
        config = cls.from_mapping(read_yaml(path, packaged), "algorithm")
        return config.mark_read_from(path)


def list_extensions(config_class: type[AlgorithmConfig]) -> Sequence[Any]:
    """Return the `extensions` of a config's class.

    Raises:
        ConfigError: If they are not a list, or if two bases each have their own.
    """
    if any(field.name == "extensions" for field in dataclasses.fields(config_class)):
        return ()  # It is an option of the user's algorithm.
    owner, *others = (base for base in config_class.__mro__ if "extensions" in vars(base))
    if not isinstance(config_class.extensions, list | tuple):
        raise ConfigError(f"{owner.__name__}.extensions must be a list, such as [Curiosity].")
    for other in others:
        if vars(other)["extensions"] and not issubclass(owner, other):
            raise ConfigError(
                f"{config_class.__name__} inherits `extensions` from both {owner.__name__} and "
                f"{other.__name__}. List all that it should have in its own `extensions`."
            )
    return config_class.extensions


def algorithm_name(config: AlgorithmConfig | type[AlgorithmConfig]) -> str:
    """Return the name that an algorithm has on the command line and in results.

    A registered config that inherits its algorithm class has its name in the registry. If it is
    not registered, but has extensions, it is named after its own class.
    """
    cls = config if isinstance(config, type) else type(config)
    return find_variant_name("algorithm", cls) or unregistered_name(config)


def unregistered_name(config: AlgorithmConfig | type[AlgorithmConfig]) -> str:
    """Return the name that an algorithm would have if it were in no registry."""
    cls = config if isinstance(config, type) else type(config)
    if is_shipped(config.associated_class()) and list_extensions(cls):
        return to_snake_case(cls.__name__.removesuffix("Config"))
    return algorithm_class_name(config)


def algorithm_class_name(config: AlgorithmConfig | type[AlgorithmConfig]) -> str:
    """Return the `name_in_results` of a config's algorithm, or else its class's, in lower case."""
    algorithm = config.associated_class()
    return vars(algorithm).get("name_in_results", algorithm.__name__.lower())
