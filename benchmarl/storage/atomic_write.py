"""Write files so that a crash leaves either the old version or the new one."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# These errors mean that the file system has no fsync. Others, such as EIO or ENOSPC, mean that data
# was lost, and are raised.
_UNSUPPORTED = {
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.ENOTTY,
    errno.EPERM,
}
# A folder has to be opened for reading, which some file systems refuse or will not sync.
_UNSUPPORTED_FOR_FOLDERS = _UNSUPPORTED | {errno.EACCES, errno.EBADF, errno.EISDIR, errno.EROFS}


@contextlib.contextmanager
def atomic_replace(path: Path, *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to `path` once it is complete and on disk.

    If the block raises, `path` stays as it was. Missing parent folders are created. Unless
    `is_durable`, nothing waits for the disk, which suits a file that only live processes read.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        if is_durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if is_durable:
        sync(path.parent)


def write_text(path: Path, text: str) -> None:
    """Replace the file `path` atomically with `text`, encoded as UTF-8."""
    with atomic_replace(path) as file:
        file.write(text.encode())


def sync(path: Path) -> None:
    """Wait until the file or folder is on disk, if its file system supports fsync."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (_UNSUPPORTED_FOR_FOLDERS if is_folder else _UNSUPPORTED):
            raise
