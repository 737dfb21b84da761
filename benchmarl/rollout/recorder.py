"""Recording whole episodes, as the task gave them, for offline learning and other tools."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import unravel_key
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from benchmarl.data.offline import format
from benchmarl.environments import TaskClass
from benchmarl.environments.transforms import AgentId, LastAction
from benchmarl.errors import ConfigError
from benchmarl.formatting import log_message
from benchmarl.rng import derive_seed
from benchmarl.rollout.batch_source import BatchSource
from benchmarl.rollout.collector import Collector
from benchmarl.saved_runs.config_io import serialize_task
from benchmarl.saved_runs.run_location import resolve_path
from benchmarl.storage.atomic_write import write_text
from benchmarl.storage.fingerprint_record import Fingerprint, hash_texts
from benchmarl.storage.outputs import make_superseded_folder
from benchmarl.tensordict_utils import FlatTensors
from benchmarl.utils import key_as_tuple

EPISODE_ID = "collector", "traj_ids"
# These are not recorded. They belong to a run's policy, and a run that reads the data adds its own.
_POLICY_INPUTS = {"is_init", AgentId.name, LastAction.name}
_OWNER_FILE = ".owner"


def get_recorded_specs(env: EnvBase) -> dict[NestedKey, TensorSpec]:
    """Return the spec of each entry that is recorded for one step, by its key in a batch."""
    observed = env.full_observation_spec_unbatched, env.full_done_spec_unbatched
    composites_by_prefix = {
        (): (*observed, env.full_action_spec_unbatched),
        ("next",): (*observed, env.full_reward_spec_unbatched),
    }
    specs = {}
    for prefix, composites in composites_by_prefix.items():
        for key, spec in (item for composite in composites for item in composite.items(True, True)):
            *parents, name = key_as_tuple(key)
            is_policy_input = name in _POLICY_INPUTS and len(parents) <= 1
            if not (name.startswith("_") or is_policy_input) and spec.dtype is not None:
                specs[unravel_key((*prefix, key))] = spec
    return specs


def describe_recording(
    task: TaskClass, group_map: Mapping[str, list[str]], seed: int
) -> dict[str, Any]:
    """Return what a recording's `recording.json` says about the episodes in it."""
    name, fields = f"{task.env_name()}/{task.name}".lower(), serialize_task(task)["fields"]
    return {"task": name, "task_config": fields, "group_map": group_map, "seed": seed}


class Owner(NamedTuple):
    """Identifies the run that makes a recording, by digests of its folder and of its code."""

    run_folder: str
    code: str

    @classmethod
    def from_run(cls, run_folder: Path, fingerprint: Fingerprint) -> Owner:
        code = sorted(digest.portable for digest in fingerprint.pieces.values())
        return cls(hash_texts([str(run_folder)])[:8], hash_texts(code))


class EpisodeRecorder:
    """Writes the episodes that finish in each batch or evaluation as one part of a recording.

    Running episodes stay in memory, and are part of the checkpoint. Parts are numbered, so a
    restored run knows which ones it is going to record again.

    Args:
        path: The folder that holds recordings, as the user gave it. With None, nothing is recorded.
        name: The name of this recording's folder within `path`.
        fraction: The share of episodes that are recorded, chosen at random.
        metadata: The content of `recording.json`, which includes the run's seed.
    """

    def __init__(self, path: str | None, name: str, fraction: float, metadata: Mapping[str, Any]):
        self._configured_path, self._name = path, name
        self._fraction, self._metadata = fraction, metadata
        self._parent = None if path is None else resolve_path(path)
        self.has_files = True  # Of several ranks, which all see every episode, only one writes.
        self._part_counts = {"training": 0, "evaluation": 0}
        self._running: dict[int, FlatTensors] = {}  # The steps so far, by episode id.

    @property
    def folder(self) -> Path:
        """The folder of this recording."""
        assert self._parent is not None
        return self._parent / self._name

    def start(self, owner: Owner | None = None) -> None:
        """Prepare the folder. This must be called before anything is recorded."""
        if self._parent is None:
            return
        try:
            if owner is not None:
                self._claim_folder(owner)
            self._set_aside_later_parts()
            format.write_metadata(self.folder, dict(self._metadata))
        except OSError as error:
            raise ConfigError(
                f"Episodes cannot be recorded in {self._parent}: {error.strerror}. Choose "
                "another folder."
            ) from error

    def _claim_folder(self, owner: Owner) -> None:
        """Take another name if a run with the same settings but different code records there."""
        record = self.folder / _OWNER_FILE
        found = record.read_text(errors="replace").split() if record.is_file() else ()
        if found and set(found).isdisjoint(owner) and not any(self._part_counts.values()):
            self._name += f"_{owner.run_folder}"
        write_text(self.folder / _OWNER_FILE, " ".join(owner))

    def _set_aside_later_parts(self) -> None:
        """Move the files that this run is going to write again into a `superseded_*` folder."""
        later = [
            path
            for role, count in self._part_counts.items()
            for path in self.folder.glob(f"{role}_{'[0-9]' * 8}")
            if path.name >= _format_part_name(role, count)
        ]
        if format.has_other_metadata(self.folder, dict(self._metadata)):
            later.append(self.folder / format.METADATA_FILE)
        if later:
            aside = make_superseded_folder(self.folder)
            for path in later:
                path.rename(aside / path.name)
            log_message(f"Episodes that were recorded after this point were moved to {aside}.")

    def add_batch(self, batch: TensorDictBase, starts: Tensor, env: EnvBase) -> None:
        """Record a collected batch. An episode whose start was not seen is left out.

        Args:
            batch: The steps, shaped [envs, time].
            starts: Booleans shaped [envs, time] that mark each episode's first step.
            env: The environment whose specs say what is recorded.
        """
        tensors = _select_tensors(batch, get_recorded_specs(env))
        finished, running = [], {}
        ids, done = batch[EPISODE_ID].cpu(), batch["next", "done"].squeeze(-1).cpu()
        for env_index in range(len(batch)):
            episode_ids, lengths = ids[env_index].unique_consecutive(return_counts=True)
            end = 0
            for episode_id, length in zip(episode_ids.tolist(), lengths.tolist(), strict=True):
                start, end = end, end + length
                is_new = bool(starts[env_index, start])
                if is_new and not self._is_sampled("training", episode_id):
                    continue
                if not is_new and episode_id not in self._running:
                    continue
                steps = {key: tensor[env_index, start:end] for key, tensor in tensors.items()}
                if not is_new:
                    steps = _concatenate([self._running[episode_id], steps])
                if done[env_index, end - 1]:
                    finished.append(steps)
                else:  # This copies, so that the rest of the batch can be freed.
                    running[episode_id] = _concatenate([steps])
        self._running = running
        self._write("training", finished, env)

    def add_rollouts(self, rollouts: Sequence[TensorDictBase], env: EnvBase) -> None:
        """Record an evaluation's episodes, each shaped [time], except for unfinished ones."""
        first, finished = self._part_counts["evaluation"] * len(rollouts), []
        keys = get_recorded_specs(env)
        for episode_id, rollout in enumerate(rollouts, start=first):
            if rollout["next", "done"][-1] and self._is_sampled("evaluation", episode_id):
                finished.append(
                    _select_tensors(rollout, keys)
                    | {EPISODE_ID: torch.full([len(rollout)], episode_id)}
                )
        self._write("evaluation", finished, env)

    def _is_sampled(self, role: str, episode_id: int) -> bool:
        """Return whether an episode is in the recorded fraction. This uses no global generator."""
        if self._fraction == 1:
            return True
        seed = derive_seed(self._metadata["seed"], "recording", role, episode_id)
        return random.Random(seed).random() < self._fraction

    def _write(self, role: str, finished: list[FlatTensors], env: EnvBase) -> None:
        """Write these episodes as the next part. Without any, its number stays unused."""
        if finished and self.has_files:
            tensors = _concatenate(finished)
            steps = TensorDict(tensors, [len(tensors[EPISODE_ID])])
            for group, spec in env.full_action_spec_unbatched.items():
                for key in filter(steps.__contains__, (group, ("next", group))):
                    steps[key].batch_size = [*steps.shape, *spec.shape]
            format.write_part(self.folder / _format_part_name(role, self._part_counts[role]), steps)
        self._part_counts[role] += 1

    def skip_batch(self) -> None:
        """Drop the running episodes, because a batch of their steps is not recorded."""
        self._running = {}

    def state_dict(self) -> dict[str, Any] | None:
        if not any(self._part_counts.values()):
            return None
        location = {"given": self._configured_path, "parent": self._parent, "name": self._name}
        return {**location, "counts": dict(self._part_counts), "running": dict(self._running)}

    def load_state_dict(self, state: dict[str, Any] | None, /, branch: Path | None = None) -> None:
        """Load a state. A run that continues in a new folder, `branch`, starts a new recording."""
        if state is not None:
            self._part_counts, self._running = dict(state["counts"]), dict(state["running"])
            self._name = Path(state["name"]).name
            # A relative path keeps its meaning, even if the working directory has changed.
            if (
                self._configured_path
                and self._configured_path == state["given"]
                and state["parent"].is_dir()
            ):
                self._parent = state["parent"]
        if self._parent is None:
            self._running = {}  # Their next steps will not be recorded.
        if branch is not None:
            self._name = f"{branch.name}_{derive_seed(0, str(branch)):08x}"


class RecordingSource:
    """A `BatchSource` that records the training episodes of the source that it wraps."""

    def __init__(
        self, source: BatchSource, collector: Collector, recorder: EpisodeRecorder, *, is_on: bool
    ):
        self._source, self._collector, self._recorder = source, collector, recorder
        self._is_on = is_on  # False while only evaluation episodes are recorded.

    def collect(self, *, is_counted: bool = True) -> TensorDictBase:
        batch = self._source.collect(is_counted=is_counted)
        if self._is_on:
            self._recorder.add_batch(batch, self._collector.episode_starts, self._collector.env)
        else:
            self._recorder.skip_batch()
        return batch


def _format_part_name(role: str, index: int) -> str:
    return f"{role}_{index:08d}"


def _select_tensors(steps: TensorDictBase, keys: Iterable[NestedKey]) -> FlatTensors:
    tensors = dict(steps.detach().cpu().items(True, True))
    return {key: tensors[key] for key in (*keys, EPISODE_ID) if key in tensors}


def _concatenate(parts: list[FlatTensors]) -> FlatTensors:
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
