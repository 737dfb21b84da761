"""Which process writes a run's folder. The system frees a lock when its holder dies."""

from __future__ import annotations

from pathlib import Path

import filelock

from benchmarl.errors import FolderInUseError

LOCK = ".lock"
# Longer than `is_locked`, called elsewhere, holds the lock.
_PATIENCE = 0.5


def lock(folder: Path) -> filelock.BaseFileLock:
    held = filelock.FileLock(folder / LOCK, thread_local=False)
    try:
        held.acquire(timeout=_PATIENCE)
    except filelock.Timeout:
        raise FolderInUseError(
            f"Another process is training in {folder}. "
            "Stop it first, or choose another experiment.run_name or experiment.save_folder."
        ) from None
    return held


def taking_turns(folder: Path) -> filelock.BaseFileLock:
    """For a plan or a report, which several sweeps in one folder may write at once."""
    folder.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(folder / ".sweep.lock")


def is_locked(folder: Path) -> bool:
    if not (folder / LOCK).is_file():
        return False
    try:
        with filelock.FileLock(folder / LOCK, timeout=0.05):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # Someone else's folder.
        return False
