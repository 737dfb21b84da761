"""Read what is needed to train a saved run again, and say how the new run will differ from it."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from benchmarl.compilation.api import NUMERICS_VERSION
from benchmarl.configuration.fields import check_value
from benchmarl.errors import CheckpointError, RecordError
from benchmarl.formatting import log_message
from benchmarl.saved_runs import benchmarl_checkpoints
from benchmarl.saved_runs.compatibility import describe_each
from benchmarl.storage.checkpoint import OWN_SECTION
from benchmarl.storage.fingerprint_record import CALLBACK_PREFIX, Fingerprint, summarize
from benchmarl.storage.migrations import FORMAT_VERSION
from benchmarl.storage.provenance_record import Provenance, Start
from benchmarl.storage.run_folder import RunFolder, open_checkpoint
from benchmarl.storage.run_identity import SECTIONS, flatten_config
from benchmarl.storage.status_files import (
    ACCEPTED,
    CONFIG,
    EXTRAS,
    Status,
    read_record,
    read_versioned,
)

_MAX_THREADS = 4096


@dataclasses.dataclass
class PastRun:
    """A saved run, without its state.

    Attributes:
        path: The folder or the checkpoint that the user has named.
        folder: The run's folder, or None for a checkpoint on its own.
        config: Its saved config.
        callbacks: The class names of its callbacks.
        platform: What its bits depend on, as `describe_platform` has it. Empty if unknown.
        first_budget: The budget from which its schedules were derived, or 0 if unknown.
        frames: The frame count that it has reached.
        weights: A digest of its weights at that count, or None if it has no checkpoint of ours.
        config_edits: The names of the settings that its code assigned while it ran.
        starts: Its first start and its resumes before that count, as far as they are recorded.
    """

    path: Path
    folder: Path | None
    config: dict[str, Any]
    callbacks: list[str] = dataclasses.field(default_factory=list)
    platform: dict[str, Any] = dataclasses.field(default_factory=dict)
    first_budget: int = 0
    frames: int = 0
    weights: str | None = None
    config_edits: list[str] = dataclasses.field(default_factory=list)
    starts: list[Start] = dataclasses.field(default_factory=list)

    @classmethod
    def open(cls, source: Path) -> Self:
        """Read a checkpoint, or a run folder, which needs no checkpoint. Nothing is written."""
        if (source / CONFIG).is_file() and not RunFolder(source).checkpoints():
            run, run_id = cls._read_folder(source)
        else:
            run, run_id = cls._read_checkpoint(source)
        try:
            flatten_config(run.config)
            for section in SECTIONS:
                check_value(f"{section}.class", run.config[section]["class"], str, {})
            run.config[ACCEPTED] = [
                {"frames": int(each["frames"]), "changes": list(map(str, each["changes"]))}
                for each in run.config.get(ACCEPTED, ())
            ]
            if run.platform:
                check_value("threads", run.platform["threads"], int, {"at_most": _MAX_THREADS})
                check_value("threads", run.platform["threads"], int, {"at_least": 1})
                check_value("compiled", run.platform["compiled"], bool, {})
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise RecordError(f"The settings of {source} are damaged: {error!r}.") from error
        if run.folder is not None:
            run.starts = _read_starts(run.folder, run_id, run.frames if run.weights else None)
        return run

    @classmethod
    def _read_folder(cls, folder: Path) -> tuple[Self, str | None]:
        if RunFolder(folder).holds_users_records():
            raise CheckpointError(f"{folder} is not a run folder: no run wrote its {CONFIG}.")
        config, status = read_versioned(folder / CONFIG, FORMAT_VERSION), Status.read(folder)
        roots = (Fingerprint.read(config) or Fingerprint()).roots
        callbacks = [
            n.removeprefix(CALLBACK_PREFIX) for n in roots if n.startswith(CALLBACK_PREFIX)
        ]
        if not callbacks and (folder / EXTRAS).exists():  # A sweep of an earlier release.
            listed = read_record(folder / EXTRAS).get("callbacks", ())
            callbacks = [str(next(iter(c)) if isinstance(c, dict) else c) for c in listed]
        run = cls(folder, folder, config, callbacks, status.platform, status.first_budget)
        run.frames = status.frames
        return run, config.get("run_id")

    @classmethod
    def _read_checkpoint(cls, source: Path) -> tuple[Self, str | None]:
        file, checkpoint = open_checkpoint(source, log_message)
        folder = source if source.is_dir() else None
        if file.parent.name == "checkpoints" and RunFolder(file.parents[1]).is_free_or_a_run():
            folder = file.parents[1]
        frames = checkpoint["state"]["total_frames"]
        if (own := checkpoint.get(OWN_SECTION)) is None:
            config = benchmarl_checkpoints.read_hydra_config(file)
            return cls(source, folder, config, frames=frames), None
        run = cls(source, folder, own["config"], list(own["callbacks"]), own["platform"])
        run.first_budget, run.frames = own["first_budget"] or 0, frames
        run.config_edits = list(own.get("config_edits", ()))
        run.weights = digest_weights({g: checkpoint[f"loss_{g}"] for g in own["learners"]})
        return run, own["id"]

    @property
    def last_start(self) -> Start:
        """The start whose code goes with `config`. It is empty if none is recorded."""
        return self.starts[-1] if self.starts else Start()

    def describe_history(self) -> Iterator[str]:
        """Yield a sentence for each event in the run's past that a new run does not repeat."""
        settings = self.config["experiment"]["fields"]
        for each in self.config[ACCEPTED]:
            yield (
                f"The old run had other settings or code before {each['frames']:,} frames: "
                f"{summarize(each['changes'])}. The new run has the later ones from its start."
            )
        if self.starts and self.starts[0].frames and not self.config[ACCEPTED]:
            yield (
                f"The old run's record begins with a checkpoint at {self.starts[0].frames:,} "
                "frames. If it had other settings before that, they are not repeated."
            )
        elif not self.starts and settings.get("restore_file") and not self.config[ACCEPTED]:
            yield "The old run was resumed. If it had other settings before, they are not repeated."
        for before, after in zip(self.starts, self.starts[1:], strict=False):
            if moved := _compare_platforms(before.platform, after.platform):
                yield f"When the old run was resumed at {after.frames:,} frames, {moved}."
        if settings.get("exclude_buffer_from_checkpoint") and self.last_start.frames:
            yield "The old run was resumed from a checkpoint that left out any replay buffer."
        if self.config_edits:
            yield (
                f"The old run's code assigned {', '.join(self.config_edits)} while it ran. The new "
                "run starts with the first values, and only callbacks will assign them again."
            )

    def describe_platform_changes(self, now: Mapping[str, Any]) -> Iterator[str]:
        """Yield a sentence if the platform `now` may round differently than the run's."""
        before = dict(self.platform)
        if before.pop("numerics_version", 1) != NUMERICS_VERSION:
            yield "The old run is from another release, which may round and draw differently."
        if changes := _compare_platforms(before, now):
            yield f"Results may differ from the old run's: {changes}."


def digest_weights(losses: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a digest of the floating-point tensors in the state dict of each group's loss."""
    digest = hashlib.sha256()
    for group in sorted(losses):
        for _, value in sorted(losses[group].items()):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                digest.update(value.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()


def describe_inputs(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield a sentence for each setting of an experiment that reads weights or data from disk."""
    if source := settings["init_from"]:
        yield (
            f"The new run is warm-started from {source}, with the weights that are there now. "
            "Their own training is not repeated."
        )
    if source := settings["offline_data"]:
        yield f"The new run learns from the episodes that are in {source} now."
    for opponent in settings["opponents"].values():
        path = opponent.get("checkpoint") if isinstance(opponent, Mapping) else opponent
        if isinstance(path, str) and Path(path).is_dir():
            yield f"An opponent has the weights that are the newest in {path} now."


def _compare_platforms(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    before, after = {"ranks": 1, **before}, {"ranks": 1, **after}  # One process records none.
    changes = {key: (before[key], new) for key, new in after.items() if before.get(key, new) != new}
    return "; ".join(describe_each(changes))


def _read_starts(folder: Path, run_id: str | None, saved_at: int | None) -> list[Start]:
    """Return the starts of the run `run_id`, without those after its checkpoint at `saved_at`."""
    try:
        record = Provenance.read(folder)
    except RecordError as error:
        log_message(f"Going on without the record of the old run's code: {error}")
        return []
    starts = record.starts if record.run_id == run_id else []
    return [start for start in starts if saved_at is None or start.frames < max(saved_at, 1)]
