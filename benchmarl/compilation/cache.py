"""Compiled code on disk, shared by runs, seeds and processes."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock

from benchmarl.compilation.graph import Unavailable

Loaded = TypeVar("Loaded")

DEFAULT_MEGABYTES = 1000
_ENTRIES = "[0-9a-f]" * 64 + ".*"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "benchmarl")
    return Path(os.environ.get("BENCHMARL_CACHE_DIR") or default).expanduser().absolute()


def processor() -> str:
    """A name for the processor's model and features, which decide the kernels."""
    features = dict(torch.cpu.get_capabilities())
    flags = sorted(name for name, present in features.items() if present is True)
    digest = hashlib.sha256(" ".join(flags).encode()).hexdigest()[:8]
    return f"{features.get('cpu_name')} ({torch.backends.cpu.get_cpu_capability()}, {digest})"


def cached(
    identity: object, write: Callable[[Path], None], read: Callable[[Path], Loaded]
) -> Loaded:
    """What `read` makes of the file for `identity`. One process alone will `write` it.

    A file's name holds its checksum, so that a damaged one is written again.
    """
    key = _digest(repr((identity, torch.__version__, processor())).encode())
    folder, limit = cache_folder(), _limit()
    try:
        if (path := _intact(folder, key)) is None:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{key[:2]}.lock"):
                path = _intact(folder, key) or _add(folder / f"{key}.partial", write)
            _prune(folder, limit, keep=path)
        with contextlib.suppress(OSError):  # A cache may be read-only.
            os.utime(path)
        return read(path)
    except OSError as error:
        raise Unavailable(f"{error}; set BENCHMARL_CACHE_DIR to another folder") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _limit() -> float:
    given = os.environ.get("BENCHMARL_CACHE_MB") or DEFAULT_MEGABYTES
    try:
        return float(given) * 1e6
    except ValueError as error:
        raise Unavailable(f"BENCHMARL_CACHE_MB is {given!r}, which is no number") from error


def _intact(folder: Path, key: str) -> Path | None:
    for path in folder.glob(f"{key}.*"):
        with contextlib.suppress(FileNotFoundError):
            if path.suffix[1:] == _digest(path.read_bytes())[:16]:
                return path
    return None


def _add(partial: Path, write: Callable[[Path], None]) -> Path:
    write(partial)
    return partial.replace(partial.with_suffix(f".{_digest(partial.read_bytes())[:16]}"))


def _prune(folder: Path, limit: float, keep: Path) -> None:
    """Deletes the files that were used longest ago."""
    entries = []
    for path in folder.glob(_ENTRIES):
        with contextlib.suppress(FileNotFoundError):  # Another process prunes too.
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        limit -= status.st_size
        if limit < 0 and path != keep:
            path.unlink(missing_ok=True)
