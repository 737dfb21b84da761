"""Ensure that only one process writes to a run's folder.

The operating system frees a lock when the process that holds it dies, so a killed run can resume.
"""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from benchmarl.errors import FolderInUseError

LOCK = ".lock"
_SWEEPING = ".sweeping_{}.lock"
# Seconds to wait for a lock. This is longer than `is_locked` holds it in another process.
_TIMEOUT = 0.5
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}


def make_lock(path: Path) -> filelock.BaseFileLock:
    """Return an unacquired lock on `path`.

    On a file system without `flock`, a marker file beside `path` serves as the lock. The marker
    names its process, so that another one on the same machine can tell if it has died.
    """
    if _supports_flock(path):
        return filelock.FileLock(path, thread_local=False)
    return filelock.SoftFileLock(path.with_name(f"{path.name}.held"), thread_local=False)


def lock_run_folder(folder: Path) -> filelock.BaseFileLock:
    """Acquire and return the lock of a run's folder.

    Raises:
        FolderInUseError: If another process holds the lock.
    """
    held = make_lock(folder / LOCK)
    try:
        held.acquire(timeout=_TIMEOUT)
    except filelock.Timeout:
        message = (
            f"Another process is training in {folder}. "
            "Stop it first, or choose another experiment.run_name or experiment.save_folder."
        )
        if isinstance(held, filelock.SoftFileLock):
            message += f" If it was killed on another machine, delete {held.lock_file}."
        raise FolderInUseError(message) from None
    return held


def make_sweep_lock(folder: Path) -> filelock.BaseFileLock:
    """Return the unacquired lock for a folder's plan and report, which several sweeps may write."""
    folder.mkdir(parents=True, exist_ok=True)
    return make_lock(folder / ".sweep.lock")


def is_locked(folder: Path) -> bool:
    """Return whether some process is training in `folder`."""
    return _is_held(folder / LOCK)


@contextlib.contextmanager
def mark_sweeping(folder: Path) -> Iterator[None]:
    """Show other processes that a sweep is at work in `folder`, even while no run is."""
    path = folder / _SWEEPING.format(uuid.uuid4().hex)  # Several sweeps may share the folder.
    try:
        with make_lock(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def is_sweeping(folder: Path) -> bool:
    """Return whether a sweep is at work in `folder`. One that was killed is not."""
    return any(map(_is_held, folder.glob(_SWEEPING.format("*"))))


def _is_held(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with make_lock(path).acquire(timeout=0.05):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # The folder belongs to another user.
        return False


def _supports_flock(path: Path) -> bool:
    if os.name != "posix":
        return True  # filelock uses the system's own locks there.
    import fcntl

    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True
