"""The on-disk cache of compiled code, which runs, seeds and processes share."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from benchmarl.compilation.ir.graph import BackendUnavailable
from benchmarl.storage.lock import make_lock

Loaded = TypeVar("Loaded")

DEFAULT_MEGABYTES = 1000
_ENTRY = re.compile(r"[0-9a-f]{64}\.")
_BUILDER_DIGITS = 16


class Unloadable(BackendUnavailable):
    """A file that was just built cannot be loaded, so building it again would not help."""


def cache_folder() -> Path:
    """Return `BENCHMARL_CACHE_DIR`, or else `benchmarl` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "benchmarl")
    return Path(os.environ.get("BENCHMARL_CACHE_DIR") or default).expanduser().absolute()


def describe_processor() -> str:
    """Return a name for the processor's model and features, which decide the kernels."""
    features = dict(torch.cpu.get_capabilities())
    flags = sorted(name for name, present in features.items() if present is True)
    digest = hashlib.sha256(" ".join(flags).encode()).hexdigest()[:8]
    return f"{features.get('cpu_name')} ({torch.backends.cpu.get_cpu_capability()}, {digest})"


def load_or_build(
    identity: object,
    write: Callable[[Path], None],
    read: Callable[[Path], Loaded],
    *,
    builder: object = "",
) -> Loaded:
    """Return a cached file as `read` loads it, and build the file first if there is none.

    A lock makes sure that only one process builds it. Each file's name holds its checksum, so a
    damaged file is never read. A file on which `read` fails is deleted and built again.

    Args:
        identity: Its `repr` is the cache key, with the processor, torch's version and libc's.
        write: Builds the file at the given path.
        read: Loads the file at the given path.
        builder: Describes the tool that `write` runs, and is part of the key. With None, as when
            the tool is missing, a file from any builder is accepted.

    Raises:
        BackendUnavailable: If the folder cannot be written, or the new file does not load.
    """
    system = torch.__version__, describe_processor(), platform.libc_ver(), platform.mac_ver()[0]
    stem = _digest(repr((identity, *system)).encode())[:-_BUILDER_DIGITS]
    key = stem + _digest(repr(builder).encode())[:_BUILDER_DIGITS]
    prefix = stem if builder is None else f"{key}."
    folder, limit = cache_folder(), _read_size_limit()
    try:
        for loaded in _load_existing(folder, prefix, read):
            return loaded
        folder.mkdir(parents=True, exist_ok=True)
        with make_lock(folder / f"{key[:2]}.lock"):
            for loaded in _load_existing(folder, prefix, read):
                return loaded
            path = _add(folder / f"{key}.partial", write)
            try:
                loaded = read(path)
            except Exception as error:
                path.unlink(missing_ok=True)
                raise Unloadable(
                    f"the compiled code does not load ({error}); check CXX, and that programs "
                    f"may run from {folder}, or set BENCHMARL_CACHE_DIR to another folder"
                ) from error
        _prune(folder, limit, keep=path)
        return loaded
    except OSError as error:
        raise BackendUnavailable(f"{error}; set BENCHMARL_CACHE_DIR to another folder") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_size_limit() -> float:
    megabytes = os.environ.get("BENCHMARL_CACHE_MB") or DEFAULT_MEGABYTES
    try:
        return float(megabytes) * 1e6
    except ValueError as error:
        raise BackendUnavailable(
            f"BENCHMARL_CACHE_MB is {megabytes!r}, but must be a number of megabytes"
        ) from error


def _list_names(folder: Path) -> list[str]:
    """List a folder that may not exist. `Path.glob` is slow on thousands of files."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _load_existing(folder: Path, prefix: str, read: Callable[[Path], Loaded]) -> Iterator[Loaded]:
    """Yield the loaded contents of the intact files, starting with the most recently used."""
    intact = []
    for path in (folder / name for name in _list_names(folder) if name.startswith(prefix)):
        with contextlib.suppress(FileNotFoundError):
            if path.suffix[1:] == _digest(path.read_bytes())[:16]:
                intact.append((path.stat().st_mtime, path))
    for _, path in sorted(intact, reverse=True):
        try:
            loaded = read(path)
        except Exception:
            path.unlink(missing_ok=True)
            continue
        with contextlib.suppress(OSError):  # A cache may be read-only.
            os.utime(path)
        yield loaded


def _add(partial: Path, write: Callable[[Path], None]) -> Path:
    """Build a file under a temporary name, and rename it to end in its checksum."""
    write(partial)
    return partial.replace(partial.with_suffix(f".{_digest(partial.read_bytes())[:16]}"))


def _prune(folder: Path, limit: float, keep: Path) -> None:
    """Delete the least recently used files until the cache fits in `limit` bytes."""
    entries = []
    for name in filter(_ENTRY.match, _list_names(folder)):
        with contextlib.suppress(FileNotFoundError):  # Another process may be pruning too.
            entries.append((os.stat(os.path.join(folder, name)), name))
    for status, name in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        limit -= status.st_size
        if limit < 0 and name != keep.name:
            (folder / name).unlink(missing_ok=True)
