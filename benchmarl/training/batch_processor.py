"""Preprocess one group's batches, and store them in its replay buffer."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Collection
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_right, unravel_key
from torch import Tensor, nn
from torchrl.data import PrioritizedSampler
from torchrl.envs import Transform

from benchmarl.algorithms import Algorithm
from benchmarl.algorithms.common import AGENT_MASK
from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_function import CompiledFunction
from benchmarl.data.replay.episodes import EpisodeLayout, EpisodeSampler
from benchmarl.data.replay.n_step import STEPS
from benchmarl.data.replay.off_policy import try_to_append
from benchmarl.data.replay.on_policy import BatchOverwriter
from benchmarl.data.replay.prioritized import PriorityTreeSampler
from benchmarl.data.replay.storage import TransitionStorage
from benchmarl.data.replay.turn_based import TurnBasedTransitions
from benchmarl.errors import ConfigError
from benchmarl.formatting import log_message
from benchmarl.models.recurrent import STEP_MASK
from benchmarl.policies.normalization import (
    ObservationNormalizer,
    RewardNormalizer,
    get_reward_keys,
)
from benchmarl.progress import Progress
from benchmarl.tensordict_utils import (
    FlatTensors,
    Minibatch,
    copy_without,
    get_tensors,
    take_frames,
)
from benchmarl.torch_internals import clone_tensors
from benchmarl.torchrl_internals import (
    BUFFER_BATCH_SIZE,
    BUFFER_SAMPLER,
    BUFFER_STORAGE,
)
from benchmarl.training.costs import CostMeter
from benchmarl.training.extensions import GroupExtensions
from benchmarl.training.rewards import (
    RunningRewardStandardizer,
    standardize_rewards,
    transform_rewards,
)

# These keys change what the other entries of a frame mean, so they are always stored.
_MARKERS = {STEPS, STEP_MASK}
# These options take effect before a frame is stored.
_REWARD_OPTIONS = (
    "reward_clip",
    "rewards.team_sum",
    "rewards.shaping_frames",
    "rewards.scale",
    "rewards.end_at_time_limit",
)


class BatchProcessor:
    """Prepares a group's batches, and stores them in its buffer.

    Args:
        group: The group's name.
        algorithm: The group's algorithm, whose `process_batch` adds advantages or targets.
        transforms: The task's transforms for the replay buffer.
        progress: The run's frame count.
        extensions: The group's extensions, which may add intrinsic rewards.
        keep_all: Whether to store every key, because a callback or a user's model may read a
            minibatch. Otherwise, off-policy replay stores only the keys that the loss reads.
        observations: The group's observation normalizer, if it has one.
    """

    def __init__(
        self,
        group: str,
        algorithm: Algorithm,
        transforms: list[Transform],
        *,
        progress: Progress,
        extensions: GroupExtensions,
        keep_all: bool,
        observations: ObservationNormalizer | None = None,
    ):
        config = algorithm.experiment_config
        self.buffer = algorithm.get_replay_buffer(group, transforms)
        self.stored_keys = None
        if not (algorithm.on_policy or keep_all or transforms or extensions.may_read_any_key):
            self.stored_keys = algorithm.keys_read(group)
            if config.episodes.enabled and algorithm.is_intermittent(group) and self.stored_keys:
                # The loss's mask is made from it each time that episodes are sampled.
                self.stored_keys = self.stored_keys | {(group, "mask")}
        self.observations, self.extensions, self._progress = observations, extensions, progress
        self.rewards: RewardNormalizer | RunningRewardStandardizer | None = None
        if config.normalize_rewards:
            self.rewards = RewardNormalizer(group, config.gamma, algorithm.device)
        elif config.rewards.standardize == "running":
            self.rewards = RunningRewardStandardizer(group, algorithm.device)
        # An on-policy algorithm's `n_step` applies to its value targets, and not to the buffer.
        self.sums_rewards = not algorithm.on_policy and getattr(algorithm, "n_step", 1) > 1
        if config.rewards.standardize and self.sums_rewards:
            raise ConfigError(
                "Replay holds sums of rewards, which experiment.rewards.standardize cannot "
                "center. Set algorithm.n_step=1."
            )
        self.normalizers = [part for part in (self.observations, self.rewards) if part is not None]
        self._group, self._algorithm, self._config = group, algorithm, config
        self._turns = TurnBasedTransitions(group) if algorithm.is_intermittent(group) else None
        self.costs = CostMeter(group, algorithm) if algorithm.needs_cost else None
        self._overwriter = BatchOverwriter(self.buffer)
        self._state_keys = algorithm.stored_state_keys(group) if algorithm.has_rnn else []
        self._layout: EpisodeLayout | None = None
        if config.episodes.enabled:
            n_episodes = config.n_envs_per_worker(algorithm.on_policy)
            self._layout = EpisodeLayout(n_episodes, algorithm.experiment.max_steps)
        self._refill_to = 0
        self._is_restored = False

    @property
    def can_sample(self) -> bool:
        """Whether the buffer has enough episodes for a sample, if it is sampled in episodes."""
        sampler = self.buffer.sampler
        return not isinstance(sampler, EpisodeSampler) or sampler.n_episodes >= sampler.batch_size

    @property
    def needs_refill(self) -> bool:
        """Whether the buffer is smaller than it was at a checkpoint that left it out."""
        target = self._refill_to
        return target > 0 and len(self.buffer) < min(target, self.buffer.storage.max_size)

    def store(self, batch: TensorDictBase) -> None:
        """Process a batch shaped [envs, time], and add its frames or sequences to the buffer."""
        if self._layout is not None:
            self._store_episodes(batch, self._layout)
            return
        algorithm, sequences = self._algorithm, self._algorithm.get_sequences(self._group)
        batch = self._process(self._prepare(batch))
        items = batch if sequences is None else sequences.cut(batch)
        if self._turns is not None:
            algorithm.add_loss_mask(self._group, items)
        if algorithm.on_policy:
            self._overwriter.write(items, item_dims=items.ndim if sequences is None else 1)
        else:
            self._extend_replay(items, are_frames=sequences is None)

    def _store_episodes(self, batch: TensorDictBase, layout: EpisodeLayout) -> None:
        """Do the work of `store` for a batch of whole episodes, shaped [1, frames]."""
        algorithm, group, device = self._algorithm, self._group, self._config.train_device
        ids = batch.get(("collector", "traj_ids")).numpy(force=True)[0]
        bounds = [0, *((ids[1:] != ids[:-1]).nonzero()[0] + 1).tolist(), len(ids)]
        lengths = [end - start for start, end in itertools.pairwise(bounds)]
        batch = self._prepare(batch)
        if states := self._state_keys:  # An episode starts from the zero state, so none is kept.
            batch = copy_without(batch, {*states, *(unravel_key(("next", key)) for key in states)})
        indices, is_real = layout.pack(bounds[:-1], lengths)
        items = self._process(take_frames(batch, indices).set(STEP_MASK, is_real.to(device)))

        real_frames = is_real.numpy().ravel().nonzero()[0]
        if not algorithm.on_policy:
            in_order = real_frames[indices.numpy().ravel()[real_frames].argsort()]
            items = take_frames(copy_without(items, {STEP_MASK}), torch.from_numpy(in_order))
            self._extend_replay(items, are_frames=True)
            self.buffer.sampler.add_episodes(lengths)
            return
        if algorithm.get_sequences(group) is None:  # Single frames need less padding than rows.
            indices, is_real = layout.pad(real_frames)
            items = take_frames(items, indices).set(STEP_MASK, is_real.to(device))
        algorithm.add_loss_mask(group, items)
        self._overwriter.write(items, item_dims=1)

    def _process(self, batch: TensorDictBase) -> TensorDictBase:
        algorithm = self._algorithm
        if (processed := algorithm.hook_owner.process_batch(self._group, batch)) is None:
            raise ConfigError(f"{type(algorithm).__name__}.process_batch must return the batch.")
        return processed

    def _extend_replay(self, items: TensorDictBase, *, are_frames: bool) -> None:
        if self._is_restored:
            self._fit_restored_replay(items.reshape(-1) if are_frames else items)
        if not are_frames:
            self.buffer.extend(self._select_keys(self.stored_keys, items))
        elif not try_to_append(self.buffer, self._list_frames(items), items.numel()):
            self.buffer.extend(self._select_keys(self.stored_keys, items).reshape(-1))
        if not self.needs_refill:
            self._refill_to = 0

    def _list_frames(self, batch: TensorDictBase) -> FlatTensors:
        """Return the tensors of `batch` that are stored, in one dimension of frames."""
        tensors, last_dim = get_tensors(batch), batch.ndim - 1
        kept = tensors if self.stored_keys is None else self._add_markers(self.stored_keys)
        return {key: tensor.flatten(0, last_dim) for key, tensor in tensors.items() if key in kept}

    def skip_batch(self) -> None:
        """Drop the pending turn-based transitions, whose next states are in the skipped batch."""
        if self._turns is not None:
            self._turns.load_state_dict({})

    def _select_keys(self, keys: set[NestedKey] | None, items: TensorDictBase) -> TensorDictBase:
        if keys is None:
            return items
        kept = self._add_markers(keys)
        return items.select(*(key for key in items.keys(True, True) if key in kept))

    def _add_markers(self, keys: set[NestedKey]) -> Collection[Any]:
        return keys | _MARKERS | {(self._group, STEPS), (self._group, AGENT_MASK)}

    def _prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """Drop the other groups' keys, join turns into transitions, and clip and normalize."""
        group, algorithm = self._group, self._algorithm
        batch = transform_rewards(batch, group, self._config.rewards, self._progress.total_frames)
        if self.costs is not None:
            batch = self.costs.add_costs(batch)
        read = algorithm.groups_read(group)
        unused: list[NestedKey] = [g for g in algorithm.group_map if g not in read]
        if not self.extensions.may_read_any_key:  # These may learn from infos, such as a cost.
            unused += ["info", *((g, "info") for g in read)]
        batch = copy_without(batch, {*unused, *(unravel_key(("next", key)) for key in unused)})
        if batch.device != torch.device(self._config.train_device):
            batch = batch.to(self._config.train_device)
        if self._turns is not None:
            if self.sums_rewards and self._turns.has_waits(batch):
                raise ConfigError(
                    f"The agents of {group} wait for their turn, so a transition already spans "
                    "several steps. Set algorithm.n_step=1."
                )
            batch = self._turns(batch)
            if algorithm.on_policy and self._turns.delay > batch.shape[1]:
                warnings.warn(
                    f"An agent of {group} has waited for longer than a batch for its turn, so the "
                    "group learns from the actions of older policies. Raise "
                    "experiment.on_policy_collected_frames_per_batch.",
                    stacklevel=1,
                )
        if algorithm.get_sequences(group) is not None:
            # For a loss that runs a network over "next" as a sequence of its own.
            for key in ("is_init", *self._state_keys):
                batch["next", key] = batch[key]
        if (limit := self._config.reward_clip) is not None:
            for key in filter(batch.__contains__, get_reward_keys(group)):
                batch[key] = batch[key].clamp(-limit, limit)
        self.extensions.add_rewards(batch, self.observations)

        active = None if self._turns is None else batch[group, "mask"]
        if algorithm.on_policy and self._config.rewards.standardize == "batch":
            batch = standardize_rewards(batch, group, active)
        if self.rewards is not None:
            self.rewards.update(batch, active)
        # On-policy, the networks must see the observations as the policy saw them when it acted.
        is_normalized = algorithm.on_policy and self.normalizers
        prepared = self.normalize(batch.copy()) if is_normalized else batch
        if self.observations is not None:
            self.observations.update(batch)
        return prepared

    def normalize(self, data: TensorDictBase) -> TensorDictBase:
        """Replace the observations and rewards of `data` with normalized ones, if that is on."""
        for normalizer in self.normalizers:
            data = normalizer(data)
        return data

    @property
    def is_prioritized(self) -> bool:
        """Whether the buffer uses prioritized experience replay."""
        return isinstance(self.buffer.sampler, PriorityTreeSampler | PrioritizedSampler)

    def update_priorities(self, sample: TensorDictBase) -> None:
        """Set each sampled item's priority to its largest TD error over agents and steps."""
        errors = self._algorithm.td_errors(self._group, sample)
        if errors is None:
            raise ConfigError(
                f"Prioritized replay needs the loss to write ({self._group!r}, 'td_error') into "
                "its input. Give that key to the loss's set_keys(priority=...), or set "
                "experiment.off_policy_use_prioritized_replay_buffer=false."
            )
        mask = sample.get((self._group, AGENT_MASK), sample.get(STEP_MASK, None))
        if mask is not None:
            is_per_team = errors.shape[: mask.ndim] != mask.shape
            errors = errors * expand_right(mask.any(-1) if is_per_team else mask, errors.shape)
        index = sample["index"].reshape(len(sample), -1)[:, 0]
        self.buffer.update_priority(index, errors.abs().reshape(len(sample), -1).amax(1))

    def _fit_restored_replay(self, items: TensorDictBase) -> None:
        """Reduce a restored buffer to the keys that this run stores. Empty it if it lacks one."""
        self._is_restored, storage = False, self.buffer.storage
        if not (isinstance(storage, TransitionStorage) and len(storage)):
            return
        saved = storage.get_shapes()
        for keys in (self.stored_keys, self._algorithm.keys_read(self._group)):
            now = dict(self._select_keys(keys, items).items(True, True))
            fits = all(saved.get(key) == list(leaf.shape[1:]) for key, leaf in now.items())
            if fits and not (saved.keys() - now.keys()) & _MARKERS:
                storage.forget(saved.keys() - now.keys())
                if keys != self.stored_keys:
                    log_message(
                        f"The saved replay buffer of {self._group} has only the keys that the "
                        "algorithm reads, so minibatches have no others."
                    )
                self.stored_keys = keys
                return
        self._discard_restored_replay()

    def _discard_restored_replay(self) -> None:
        log_message(
            f"The saved replay buffer of {self._group} lacks data that this run needs. "
            "It is emptied."
        )
        self.buffer.empty()

    def close(self) -> None:
        if isinstance(self.buffer.storage, TransitionStorage):
            self.buffer.storage.close()

    def buffer_state_dict(self) -> dict[str, Any] | None:
        """Return the buffer's state without copying it, or None if it is not to be saved."""
        is_saved = not (self._algorithm.on_policy or self._config.exclude_buffer_from_checkpoint)
        return self.buffer.state_dict() if is_saved and len(self.buffer) else None

    def state_dict(self) -> dict[str, Any]:
        """Return the state apart from the buffer. The policy holds the observation statistics."""
        length = 0 if self._algorithm.on_policy else max(len(self.buffer), self._refill_to)
        rewards = None if self.rewards is None else copy.deepcopy(self.rewards.state_dict())
        held = {} if self._turns is None else {"held": self._turns.state_dict()}
        costs = {} if self.costs is None else {"costs": self.costs.state_dict()}
        return {"length": length, "rewards": rewards, **held, **costs}

    def load_state_dict(
        self, state: dict[str, Any], buffer: dict[str, Any] | None, changed_fields: Collection[str]
    ) -> None:
        """Restore the results of `state_dict` and `buffer_state_dict`.

        `changed_fields` names the config fields that differ from the saved run's.
        """
        if self.rewards is not None and state["rewards"] is not None:
            self.rewards.load_state_dict(state["rewards"])
        if self._turns is not None:
            self._turns.load_state_dict(state.get("held", {}))
        if self.costs is not None and "costs" in state:
            self.costs.load_state_dict(state["costs"])
        self._refill_to, self._is_restored = state["length"] if buffer is None else 0, True
        if buffer is not None:
            self._load_buffer(buffer, set(changed_fields))
            return
        self.buffer.empty()
        if self._refill_to:
            log_message(
                f"The checkpoint has no replay buffer for {self._group}. Before the next update, "
                "it is refilled to its former size with the current policy; those frames are not "
                "counted. Results will differ from an uninterrupted run's."
            )

    def import_replay(self, frames: TensorDictBase | None, collected: int) -> None:
        """Load the buffer of a BenchMARL checkpoint, or schedule a refill of `collected` frames."""
        sequences = self._algorithm.get_sequences(self._group)
        if frames is not None and frames.ndim == 1 and sequences is None:
            self.buffer.extend(self._select_keys(self.stored_keys, frames.exclude("index")))
            self._is_restored = True  # The next batch shows whether any needed key is missing.
        else:
            length = collected // (1 if sequences is None else sequences.length)
            self.load_state_dict({"length": length, "rewards": None}, None, ())

    def _load_buffer(self, buffer: dict[str, Any], changed: set[str]) -> None:
        if isinstance(self.buffer.sampler, EpisodeSampler):
            has_other_ends = "rewards.end_at_time_limit" in changed
            if has_other_ends or not self.buffer.sampler.fits(buffer[BUFFER_SAMPLER]):
                self._discard_restored_replay()
                return
        elif (sequences := self._algorithm.get_sequences(self._group)) is not None:
            same_width = buffer[BUFFER_STORAGE].get("item_shape") in (None, [sequences.width])
            if changed & {"sequence_length", "burn_in"} or not same_width:
                self._discard_restored_replay()
                return
        sums_rewards = STEPS in buffer[BUFFER_STORAGE].get("columns", ())
        for name in sorted(changed & {*_REWARD_OPTIONS, *(["gamma"] if sums_rewards else [])}):
            log_message(
                f"The saved replay buffer of {self._group} keeps the rewards that were computed "
                f"with the old {name}."
            )
        current = self.buffer.state_dict()
        was_prioritized = self._layout is None and bool(buffer[BUFFER_SAMPLER])
        sampler = (
            buffer[BUFFER_SAMPLER]
            if was_prioritized == self.is_prioritized
            else current[BUFFER_SAMPLER]
        )
        if buffer[BUFFER_STORAGE].get("length", 0) > self.buffer.storage.max_size:
            raise ConfigError(
                f"The saved replay buffer of {self._group} does not fit "
                f"experiment.off_policy_memory_size={self._config.off_policy_memory_size}. "
                "Use the saved size, or a larger one."
            )
        self.buffer.load_state_dict(
            {**buffer, BUFFER_SAMPLER: sampler, BUFFER_BATCH_SIZE: current[BUFFER_BATCH_SIZE]}
        )
        if self.is_prioritized and not was_prioritized:
            self.buffer.mark_update(torch.arange(len(self.buffer)))


class ValuePass:
    """Runs a network over a whole batch, as `Algorithm.predict` does for the values in GAE."""

    def __init__(self, compiler: Compiler):
        self.compiler = compiler
        self._functions: dict[nn.Module, CompiledFunction] = {}

    def __call__(
        self, network: nn.Module, batch: TensorDictBase, parts: list[Tensor]
    ) -> list[FlatTensors]:
        """Return the network's outputs for each chunk of `batch`. `parts` has their indices."""
        if network not in self._functions:
            self._functions[network] = CompiledFunction(_NoGradForward(network), self.compiler)
        function = self._functions[network]
        function.check_guards()
        results = (function(Minibatch(batch, rows)) for rows in parts)
        copies = [dict(zip(each, clone_tensors([*each.values()]), strict=True)) for each in results]
        function.release_inputs()
        return copies


class _NoGradForward:
    """A network's forward pass, in the form that `CompiledFunction` compiles."""

    is_mixed_precision = False

    def __init__(self, module: nn.Module):
        self.module = module

    @torch.no_grad()
    def __call__(self, sample: TensorDictBase) -> FlatTensors:
        return self.module(sample)

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        return [self.module], []

    def tensors_to_verify(self, result: FlatTensors) -> list[Tensor]:
        return [value.float() for value in result.values()]
