"""A run's folder: its lock and its checkpoints."""

from __future__ import annotations

import re
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from benchmarl.errors import CheckpointError, ConfigError
from benchmarl.storage.checkpoint import DamagedCheckpointError, read_checkpoint, write_checkpoint
from benchmarl.storage.lock import LOCK, lock

_CHECKPOINT = re.compile(r"checkpoint_(\d+)\.pt")
_HOLDERS: weakref.WeakValueDictionary[Path, RunFolder] = weakref.WeakValueDictionary()


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self.checkpoint_folder = path / "checkpoints"
        self._lock: filelock.BaseFileLock | None = None

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None

    def claim(self) -> None:
        """Create the folder, and keep other processes from writing to it.

        Within a process the newest claim wins, as when a notebook's cell is run again.
        """
        if self.is_claimed:
            return
        if earlier := _HOLDERS.get(self.path):
            if (self.path / LOCK).exists():  # Handed over, so that no process gets in between.
                self._lock, earlier._lock = earlier._lock, None
            earlier.release()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            self._lock = self._lock or lock(self.path)
        except OSError as error:
            raise ConfigError(
                f"The run folder {self.path} cannot be written ({error.strerror}). "
                "Set experiment.save_folder to a folder that can."
            ) from error
        _HOLDERS[self.path] = self

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def checkpoints(self) -> dict[int, Path]:
        """By frames, oldest first."""
        return _checkpoints_in(self.checkpoint_folder)

    def checkpoint_path(self, frames: int) -> Path:
        return self.checkpoint_folder / f"checkpoint_{frames}.pt"

    def save(self, state: dict[str, Any], frames: int, keep: int | None) -> Path:
        path = self.checkpoint_path(frames)
        for left_by_a_kill in self.checkpoint_folder.glob(".*.partial"):
            left_by_a_kill.unlink()
        write_checkpoint(state, path)
        if keep is not None:
            for old in list(self.checkpoints().values())[:-keep]:
                old.unlink()
        return path

    def is_free_or_a_run(self) -> bool:
        if not self.path.is_dir():
            return True
        return (
            (self.path / LOCK).exists() or bool(self.checkpoints()) or not any(self.path.iterdir())
        )


def is_folder_name(name: str) -> bool:
    return name.strip(". ") != "" and not {"/", "\\"} & set(name)


def _checkpoints_in(folder: Path) -> dict[int, Path]:
    matches = (_CHECKPOINT.fullmatch(path.name) for path in folder.glob("checkpoint_*.pt"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def open_checkpoint(source: Path, say: Callable[[str], None]) -> tuple[Path, dict[str, Any]]:
    """A checkpoint file, or the newest good one of a run folder, with its content."""
    if not source.exists():
        raise CheckpointError(f"{source} does not exist. Give a checkpoint or a run folder.")
    if not source.is_dir():
        return source, read_checkpoint(source)
    found = RunFolder(source).checkpoints() or _checkpoints_in(source)
    damaged: list[str] = []
    for path in reversed(found.values()):
        try:
            content = read_checkpoint(path)
        except DamagedCheckpointError:
            damaged.append(path.name)
            continue
        if damaged:
            say(f"Damaged: {', '.join(damaged)}. Stepping back to {path}.")
        return path, content
    if damaged:
        raise CheckpointError(
            f"Every checkpoint in {source} is damaged: {', '.join(damaged)}. "
            "Restore one from a copy, or start a new run in another folder."
        )
    inside = sorted({path.parent for path in source.glob("*/checkpoints")})
    raise CheckpointError(
        f"{source} holds no checkpoint. Give a run folder or a checkpoint file"
        + (f", such as {inside[-1]}." if inside else ".")
    )
