"""Lock a run's folder, and save, prune and find its checkpoints."""

from __future__ import annotations

import contextlib
import re
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch

from benchmarl.errors import CheckpointError, ConfigError
from benchmarl.storage.checkpoint import (
    OWN_SECTION,
    DamagedCheckpointError,
    read_checkpoint,
    write_checkpoint,
)
from benchmarl.storage.lock import LOCK, lock_run_folder
from benchmarl.storage.status_files import CONFIG, STATUS, has_keys

# The subfolder that a run shares with the server of its outside clients.
EXTERNAL = "external"
_CHECKPOINT = re.compile(r"checkpoint_(\d+)\.pt")
# The keys by which this package's files are told from a user's files of the same names.
_RECORD_KEYS = {CONFIG: {"format_version", "run_id"}, STATUS: {"frames", "budget", "is_concluded"}}
# The object in this process that has claimed each folder.
_CLAIMS: weakref.WeakValueDictionary[Path, RunFolder] = weakref.WeakValueDictionary()


class RunFolder:
    """The folder of one run. Creating this object does not touch the disk."""

    def __init__(self, path: Path):
        self.path = path
        self.checkpoint_folder = path / "checkpoints"
        self.is_claimed = False  # Whether this object holds the folder's lock.
        self._lock: filelock.BaseFileLock | None = None
        self._authors: dict[tuple[Path, int, int], str | None] = {}

    def claim(self) -> None:
        """Create the folder, and lock it against other processes.

        Within one process the newest claim wins, so that a notebook's cell can be run again.

        Raises:
            FolderInUseError: If another process holds the lock.
            ConfigError: If the folder is not writable.
        """
        if self.is_claimed:
            return
        if earlier := _CLAIMS.get(self.path):
            if (self.path / LOCK).exists():  # Hand it over, so no other process can take it.
                self._lock, earlier._lock = earlier._lock, None
            earlier.release()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            self._lock = self._lock or lock_run_folder(self.path)
        except OSError as error:
            raise ConfigError(
                f"The run folder {self.path} cannot be written ({error.strerror}). "
                "Set experiment.save_folder to a writable folder."
            ) from error
        _CLAIMS[self.path], self.is_claimed = self, True

    def release(self) -> None:
        """Release the lock, if this object holds it."""
        self.is_claimed = False
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def checkpoints(self) -> dict[int, Path]:
        """Return the paths of the checkpoints by their frame count, oldest first."""
        return _list_checkpoints(self.checkpoint_folder)

    def checkpoint_path(self, frames: int) -> Path:
        """Return the path that the checkpoint at `frames` has, or would have."""
        return self.checkpoint_folder / f"checkpoint_{frames}.pt"

    def save(self, state: dict[str, Any], frames: int, keep: int | None) -> Path:
        """Write a checkpoint, and then delete all but the run's newest `keep` checkpoints.

        A file that another run wrote is never overwritten or deleted. If `keep` is None, nothing is
        deleted. Return the path of the new checkpoint.
        """
        path = self.checkpoint_path(frames)
        run_id = state[OWN_SECTION]["id"]
        for leftover in self.checkpoint_folder.glob(".checkpoint_*.pt.partial"):
            leftover.unlink()
        if path.exists() and self._find_author(path) != run_id:
            path.rename(path.with_name(f"{path.stem}_{uuid.uuid4().hex[:8]}.kept.pt"))
        write_checkpoint(state, path)
        self._authors[_read_stamp(path)] = run_id
        if keep is not None and len(found := self.checkpoints().values()) > keep:
            for old in [each for each in found if self._find_author(each) == run_id][:-keep]:
                old.unlink()
        return path

    def _find_author(self, path: Path) -> str | None:
        """Return the id of the run that wrote a checkpoint, which the user may have copied here."""
        if (stamp := _read_stamp(path)) not in self._authors:
            self._authors[stamp] = None
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                content = torch.load(path, "cpu", weights_only=True, mmap=True)
                self._authors[stamp] = content[OWN_SECTION]["id"]
        return self._authors[stamp]

    def is_free_or_a_run(self) -> bool:
        """Return whether a run can be written here without overwriting a file of the user's."""
        if not self.path.is_dir():
            return True
        names = {each.name for each in self.path.iterdir()}
        if names & _RECORD_KEYS.keys():
            return not self.holds_users_records()
        return LOCK in names or not names or (names == {"checkpoints"} and bool(self.checkpoints()))

    def holds_users_records(self) -> bool:
        """Return whether the folder's `config.yaml` or `status.yaml` belongs to the user.

        If either file is recognizably this package's, both count as such.
        """
        found = {name: keys for name, keys in _RECORD_KEYS.items() if (self.path / name).exists()}
        return bool(found) and not any(has_keys(self.path / n, keys) for n, keys in found.items())


def _read_stamp(path: Path) -> tuple[Path, int, int]:
    """Return a cache key that changes whenever the file does."""
    status = path.lstat()
    return path, status.st_size, status.st_mtime_ns


def _list_checkpoints(folder: Path) -> dict[int, Path]:
    matches = (_CHECKPOINT.fullmatch(path.name) for path in folder.glob("checkpoint_*.pt"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def open_checkpoint(source: Path, log: Callable[[str], None]) -> tuple[Path, dict[str, Any]]:
    """Read a checkpoint file, or the newest intact checkpoint of a run folder.

    Args:
        source: The file or the folder.
        log: Is called with a message if damaged checkpoints are skipped.

    Returns:
        The path of the checkpoint that was read, and its contents.
    """
    if not source.exists():
        raise CheckpointError(f"{source} does not exist. Pass a checkpoint or a run folder.")
    if not source.is_dir():
        return source, read_checkpoint(source)
    found = RunFolder(source).checkpoints() or _list_checkpoints(source)
    damaged: list[str] = []
    for path in reversed(found.values()):
        try:
            content = read_checkpoint(path)
        except DamagedCheckpointError:
            damaged.append(path.name)
            continue
        if damaged:
            log(f"Damaged: {', '.join(damaged)}. Using the earlier checkpoint {path}.")
        return path, content
    if damaged:
        raise CheckpointError(
            f"Every checkpoint in {source} is damaged: {', '.join(damaged)}. "
            "Restore one from a backup, or start a new run in another folder."
        )
    inside = sorted({path.parent for path in source.glob("*/checkpoints")})
    raise CheckpointError(
        f"{source} holds no checkpoint. Pass a run folder or a checkpoint file"
        + (f", such as {inside[-1]}." if inside else ".")
    )
