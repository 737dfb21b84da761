"""Batches of recorded episodes for offline learning, alone or mixed with collected ones.

Recorded episodes take the place of some or all environments of a batch. The batch then goes into
the replay buffer as usual, so every off-policy algorithm can learn from them.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Bounded, TensorSpec
from torchrl.envs import EnvBase

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.algorithms.common import algorithm_name
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import check_value
from benchmarl.data.offline.dataset import Dataset
from benchmarl.data.offline.format import find_parts, read_metadata
from benchmarl.errors import ConfigError
from benchmarl.formatting import format_count, log_message
from benchmarl.models.recurrent import stored_key
from benchmarl.policies.construction import RunPolicies
from benchmarl.rng import RandomStream, derive_seed
from benchmarl.rollout.batch_source import BatchSource
from benchmarl.rollout.recorder import EPISODE_ID, describe_recording, get_recorded_specs
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs.run_location import resolve_path
from benchmarl.storage.run_identity import drop_digests, to_canonical_json
from benchmarl.tensordict_utils import FlatTensors, flatten_tensors, unflatten_tensors
from benchmarl.utils import eval_mode, key_as_tuple

SIMULATOR = "simulator"
_FIELD = "experiment.offline_data"


def parse_sources(value: Any) -> dict[tuple[str, ...], float]:
    """Parse `experiment.offline_data`, and return each source's share of the frames.

    A source is a tuple of paths that are read as one dataset, or `(SIMULATOR,)` for collection.
    """
    value = SIMULATOR if value is None else value
    is_list = isinstance(value, list) and len(value) > 0
    if is_list and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = dict(value)  # Hydra does not allow every path as a key, so pairs are accepted too.
    paths = value if isinstance(value, list | tuple | Mapping) else [value]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ConfigError(
            f"{_FIELD} is {value!r}, but must be a folder, a list of them, or a mapping of "
            f"folders and `{SIMULATOR}` to weights."
        )
    if not isinstance(value, Mapping):
        return {tuple(map(os.fspath, paths)): 1.0}
    weights = {
        (SIMULATOR if str(path).lower() == SIMULATOR else os.fspath(path),): check_value(
            f"The weight of {path} in {_FIELD}", weight, float, {"at_least": 0}
        )
        for path, weight in value.items()
    }
    if not (total := sum(weights.values())):
        raise ConfigError(f"Every weight in {_FIELD} is 0. Give a source a larger one.")
    return {source: weight / total for source, weight in weights.items() if weight}


def check_offline(config: ExperimentConfig, algorithm: AlgorithmConfig) -> None:
    """Raise `ConfigError` if `offline_data` does not fit the algorithm or the other options."""
    shares, name = parse_sources(config.offline_data), algorithm_name(algorithm)
    has_data = bool(shares.keys() - {(SIMULATOR,)})
    members = getattr(algorithm, "algorithm_configs_map", {name: algorithm}).values()
    if not has_data and any(member.associated_class().needs_offline_data for member in members):
        raise ConfigError(
            f"{name} learns from recorded episodes. Set {_FIELD} to a folder "
            "that experiment.record_to or `benchmarl evaluate --record` has filled."
        )
    if has_data and algorithm.on_policy():
        raise ConfigError(
            f"{name} is on-policy, and cannot learn from {_FIELD}. Use an "
            "off-policy algorithm, or bc and then experiment.init_from."
        )
    if has_data and config.self_play:
        raise ConfigError(f"experiment.self_play cannot be combined with {_FIELD}.")
    if has_data and (SIMULATOR,) in shares and config.off_policy_n_envs_per_worker < 2:
        raise ConfigError(
            "Mixing the simulator with offline data needs at least one environment for each. Set "
            "experiment.off_policy_n_envs_per_worker to 2 or more."
        )


@dataclasses.dataclass
class _Cursor:
    """The position of one replayed environment in its current episode."""

    source: int = 0
    part: int = 0
    step: int = 0  # The index of the next step to read, within the part.
    end: int = 0  # The index after the episode's last step.
    episode_id: int = 0


class OfflineData:
    """Reads batches of recorded episodes, as if environments were playing them.

    Each such replayed environment goes through one episode after another, across batches.

    Args:
        spec: The run's configs, task and seed.
        policies: The run's policies, which recompute the hidden states.
        env: An environment whose specs say what a batch has to contain.
        saved: This object's state in the checkpoint, if the run is being restored.

    Attributes:
        live_envs: The number of a batch's environments that the simulator provides.
        has_data: Whether any of a batch comes from recordings.
    """

    def __init__(
        self, spec: RunSpec, policies: RunPolicies, env: EnvBase, saved: Mapping[str, Any] | None
    ):
        self._spec, self._policies, self._env = spec, policies, env
        shares = parse_sources(spec.config.offline_data)
        live_share = shares.pop((SIMULATOR,), 0)
        n_envs = spec.config.n_envs_per_worker(spec.on_policy)
        self.live_envs = 0
        if live_share:
            most = n_envs - 1 if shares else n_envs
            self.live_envs = min(max(round(live_share * n_envs), 1), most)
        if abs(self.live_envs / n_envs - live_share) > 0.01:
            log_message(
                f"The simulator provides {self.live_envs} of a batch's {n_envs} environments, "
                f"which is as close to its share of {live_share:.0%} as possible."
            )
        self._n_replayed_envs, self.has_data = n_envs - self.live_envs, bool(shares)
        self._shares = np.array([*shares.values()])
        self._specs = self._select_specs() if shares else {}
        self._sources = [list(source) for source in shares]
        self._datasets = [self._open_dataset(i, saved) for i in range(len(shares))]
        self._rewind()

    def read_batch(self, live: TensorDictBase | None) -> TensorDictBase:
        """Return the next batch, shaped [envs, time]. The environments of `live` come first."""
        if live is not None and not self._datasets:
            return live
        tensors = self._read_steps()
        self._clip_actions(tensors)
        self._add_policy_inputs(tensors)
        if live is not None:
            collected = flatten_tensors(live.detach())
            tensors = {
                key: torch.cat([collected[key], tensor.to(collected[key].device)])
                for key, tensor in tensors.items()
                if key in collected
            }
        n_envs, n_steps = tensors[EPISODE_ID].shape
        return unflatten_tensors(tensors, self._env, n_steps, n_envs=n_envs)

    def _select_specs(self) -> dict[NestedKey, TensorSpec]:
        """Return the specs of the recorded entries that learning needs."""
        needed = {}
        for key, spec in get_recorded_specs(self._env).items():
            path = key_as_tuple(key)
            is_next = path[0] == "next"
            # These two are at the root or in a group. Deeper down, they are parts of observations.
            is_for_logs = bool({"info", "episode_reward"} & {*path[: 3 if is_next else 2]})
            is_earlier_done = not is_next and path[-1] in ("done", "terminated", "truncated")
            if not (is_for_logs or is_earlier_done):
                needed[key] = spec
        return needed

    def _open_dataset(self, source: int, saved: Mapping[str, Any] | None) -> Dataset:
        """Open a source, and log its size and any task settings that differ from the run's."""
        parts = self._find_parts(source, saved)
        dataset = Dataset(parts, self._specs, derive_seed(self._spec.seed, "offline", source))
        frames = format_count(sum(dataset.steps), "frame")
        sizes = f"{format_count(len(dataset), 'episode')} of {frames} in all"
        log_message(f"{', '.join(self._sources[source])}: {sizes}.")
        run_metadata = describe_recording(
            self._spec.task, self._policies.inputs.specs.group_map, self._spec.seed
        )
        for folder in dict.fromkeys(part.parent for part in parts):
            if difference := _find_task_difference(read_metadata(folder), run_metadata):
                log_message(f"{folder} was recorded with another {difference}.")
        return dataset

    def _find_parts(self, source: int, saved: Mapping[str, Any] | None) -> list[Path]:
        """Return a source's parts. A restored run keeps its own, even if the folder has grown."""
        roots = [resolve_path(path) for path in self._sources[source]]
        saved_parts = []
        if saved is not None and saved["sources"] == self._sources:
            saved_parts = [Path(path) for path in saved["parts"][source]]
        if saved_parts and not all(map(Path.exists, roots)) and all(map(Path.exists, saved_parts)):
            return saved_parts  # The path is relative, and the working directory has changed.
        parts = list(dict.fromkeys(part for root in roots for part in find_parts(root)))
        saved_names = {part.parts[-2:] for part in saved_parts}
        kept = [part for part in parts if part.parts[-2:] in saved_names]
        return kept if saved_parts and len(kept) == len(saved_parts) else parts

    def _rewind(self) -> None:
        self._episodes_begun = [0] * len(self._datasets)
        self._frames_begun = [0] * len(self._datasets)
        self._cursors = [_Cursor() for _ in range(self._n_replayed_envs)]
        # The hidden states and last actions that the next step begins with.
        self._carried: FlatTensors = {}

    def _read_steps(self) -> FlatTensors:
        """Advance the cursors by one batch, and return its steps, shaped [envs, time, ...]."""
        n_steps = self._spec.config.steps_per_batch(False)
        shape = self._n_replayed_envs, n_steps
        sources, parts, steps, episode_ids = (np.zeros(shape, np.int64) for _ in range(4))
        is_init = np.zeros(shape, bool)
        for env, cursor in enumerate(self._cursors):
            time = 0
            while time < n_steps:
                if cursor.step == cursor.end:
                    cursor = self._cursors[env] = self._begin_episode()
                    is_init[env, time] = True
                length = min(cursor.end - cursor.step, n_steps - time)
                span = env, slice(time, time + length)
                sources[span], parts[span] = cursor.source, cursor.part
                episode_ids[span] = cursor.episode_id
                steps[span] = np.arange(cursor.step, cursor.step + length)
                cursor.step += length
                time += length

        tensors = {
            key: torch.empty(*shape, *spec.shape, dtype=spec.dtype)
            for key, spec in self._specs.items()
        }
        for source, part in set(zip(map(int, sources.flat), map(int, parts.flat), strict=True)):
            in_part = (sources == source) & (parts == part)
            for key, tensor in self._datasets[source].read(part, steps[in_part]).items():
                tensors[key][torch.from_numpy(in_part)] = tensor
        tensors[EPISODE_ID] = torch.from_numpy(episode_ids)
        tensors["is_init"] = torch.from_numpy(is_init[..., None])
        return {key: tensor.to(self._spec.config.train_device) for key, tensor in tensors.items()}

    def _begin_episode(self) -> _Cursor:
        """Take the next episode of the source that is furthest behind its share."""
        source = int(np.argmin(self._frames_begun / self._shares))
        part, start, end = self._datasets[source].locate_episode(self._episodes_begun[source])
        self._episodes_begun[source] += 1
        self._frames_begun[source] += end - start
        # The ids are negative, so that they never equal those of the simulator's episodes.
        return _Cursor(source, part, start, end, episode_id=-sum(self._episodes_begun))

    def _clip_actions(self, tensors: FlatTensors) -> None:
        """Clip continuous actions, as the task did. A learner's policy could never reach others."""
        for key, spec in self._specs.items():
            if key_as_tuple(key)[1:] == ("action",) and isinstance(spec, Bounded):
                space = spec.to(tensors[key].device).space
                tensors[key] = tensors[key].clamp(space.low, space.high)

    @torch.no_grad()
    def _add_policy_inputs(self, tensors: FlatTensors) -> None:
        """Add what recordings lack: agent ids, last actions, and this policy's hidden states."""
        policies, is_init = self._policies, tensors["is_init"]
        augmentations, device = policies.inputs.make_augmentations(), is_init.device
        state_specs = policies.inputs.make_hidden_state_specs(policies.by_group)
        state_specs = {group: spec for group, spec in state_specs.items() if not spec.is_empty()}
        initial_values = {each.key: each.make_initial_value(device) for each in augmentations}
        for group, specs in state_specs.items():
            initial_values |= {(group, key): spec.zero().to(device) for key, spec in specs.items()}
        if not initial_values:
            return

        n_envs, n_steps = is_init.shape[:2]
        added: dict[NestedKey, list[torch.Tensor]] = {}
        for time in range(n_steps):
            at_time = {key: tensor[:, time] for key, tensor in tensors.items()}
            step = unflatten_tensors(at_time, self._env, n_envs=n_envs)
            for key, initial in initial_values.items():
                is_first = is_init[:, time].view(-1, *[1] * initial.ndim)
                carried = self._carried.get(key, initial).to(device)
                step[key] = torch.where(is_first, initial, carried)
                added.setdefault(stored_key(key), []).append(step[key])
            for augmentation in augmentations:
                self._carried[augmentation.key] = next_value = augmentation.make_next_value(step)
                added.setdefault(("next", *augmentation.key), []).append(next_value)
            for group, specs in state_specs.items():
                with eval_mode(policies.by_group[group]):
                    output = policies.by_group[group](step.copy())
                self._carried |= {(group, key): output["next", group, key] for key in specs}
        tensors |= {key: torch.stack(values, 1) for key, values in added.items()}

    def state_dict(self) -> dict[str, Any] | None:
        """Return the position in the data, or None if the run has no offline data."""
        if not self._datasets:
            return None
        return {
            "sources": self._sources,
            "parts": [list(map(str, dataset.parts)) for dataset in self._datasets],
            "steps": [dataset.steps for dataset in self._datasets],
            "begun": list(self._episodes_begun),
            "frames": list(self._frames_begun),
            "places": [list(dataclasses.astuple(cursor)) for cursor in self._cursors],
            "carried": dict(self._carried),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Continue at the saved position, or from the start if the data has changed."""
        self._rewind()
        if state is None or not self._datasets:
            return
        has_same_parts = state["steps"] == [dataset.steps for dataset in self._datasets]
        if not has_same_parts or len(state["places"]) != self._n_replayed_envs:
            log_message(
                "The offline data or its share of a batch has changed, so it is read from the "
                "start."
            )
            return
        self._episodes_begun, self._frames_begun = list(state["begun"]), list(state["frames"])
        self._cursors = [_Cursor(*fields) for fields in state["places"]]
        self._carried = dict(state["carried"])


class OfflineSource:
    """A `BatchSource` that adds recorded episodes to another's batch, or gives only those."""

    def __init__(self, source: BatchSource | None, data: OfflineData, stream: RandomStream):
        self._source, self._data, self._stream = source, data, stream

    def collect(self, *, is_counted: bool = True) -> TensorDictBase:
        live = None if self._source is None else self._source.collect(is_counted=is_counted)
        with self._stream.active():  # Recomputing hidden states runs the policy, which may sample.
            return self._data.read_batch(live)


def _find_task_difference(recording: Mapping[str, Any], run: Mapping[str, Any]) -> str | None:
    """Name the first task setting that differs between a recording's metadata and a run's."""
    if recording.get("task", run["task"]) != run["task"]:
        return f"task, {recording['task']}"
    for key, recorded_value in recording.get("task_config", {}).items():
        run_value = run["task_config"].get(key)
        # Older releases recorded only an object's type, without a digest of its content.
        if recorded_value == drop_digests(recorded_value):
            run_value = drop_digests(run_value)
        if to_canonical_json(recorded_value) != to_canonical_json(run_value):
            return f"task.{key}, {recorded_value}"
    return None
