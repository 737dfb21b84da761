"""The journal: an append-only file of all that clients have reported about their episodes.

The file begins with `FILE_HEADER`, which has the format's version. Each record then has a marker,
the size of its payload, that size with its bits inverted, and the payload's CRC-32. The payload is
a line of JSON, followed by the bytes of the arrays that the JSON lists. A crash can only leave an
incomplete last record, which readers ignore and the next writer removes.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

import filelock
import numpy as np

from benchmarl.errors import BenchmarlError
from benchmarl.storage.atomic_write import atomic_replace, sync
from benchmarl.storage.lock import make_lock

JOURNAL = "journal.bin"
FILE_HEADER = b"benchmarl episode journal 1\n"
_MARKER = b"\xb7REC"
_RECORD_HEADER = struct.Struct("<4sIII")
_SEARCH_BYTES = 1 << 16
# Seconds to wait for the lock. The server of a killed trainer needs a moment to end.
_LOCK_TIMEOUT = 10


class JournalError(BenchmarlError):
    """Raised when a journal is damaged, is in use, or does not fit its run."""


class Record(NamedTuple):
    """One event of an episode.

    Attributes:
        kind: "start", "step", "returns" or "end". Training ignores other kinds.
        episode: The episode's id, which no other open episode has.
        fields: Values that JSON can hold.
        arrays: Arrays of numbers, under the keys that they have in a batch.
    """

    kind: str
    episode: str
    fields: Mapping[str, Any] = MappingProxyType({})
    arrays: Mapping[tuple[str, ...], np.ndarray] = MappingProxyType({})


class JournalWriter:
    """Appends records to a journal, which it creates if needed. A journal has one writer at most.

    `append` only collects records, so that one `commit` can make those of many clients durable.

    Args:
        path: The journal.
        start: The offset of a record, before which the journal is not checked.
        recover: Is called with each record from `start` on, and the offset of its end.

    Raises:
        JournalError: If the journal is damaged, or has another writer.
    """

    def __init__(
        self, path: Path, start: int = 0, recover: Callable[[Record, int], None] | None = None
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._pending = path, list[bytes]()
        with contextlib.ExitStack() as cleanup:
            lock = make_lock(path.with_name(f".{path.name}.lock"))
            try:
                cleanup.enter_context(lock.acquire(timeout=_LOCK_TIMEOUT))
            except filelock.Timeout:
                raise JournalError(f"Another server is writing {path}. Stop it first.") from None
            if not path.exists():
                create_journal(path)
            self._end = max(start, len(FILE_HEADER))
            for record, end in read_records(path, start):
                self._end = end
                if recover is not None:
                    recover(record, end)
            os.truncate(path, self._end)
            sync(path)  # A killed writer's last records may now be acknowledged to a retry.
            self._file = cleanup.enter_context(path.open("ab"))
            self._cleanup = cleanup.pop_all()

    def append(self, record: Record) -> int:
        """Add a record to the next commit, and return the offset at which it will end."""
        data = _encode(record)
        self._pending.append(data)
        self._end += len(data)
        return self._end

    def commit(self) -> int:
        """Wait until all appended records are on disk, and return the offset of their end."""
        records, self._pending = self._pending, []
        if records:
            self._file.write(b"".join(records))
            self._file.flush()
            sync(self._path)
        return self._end

    def close(self) -> None:
        """Commit, and release the journal."""
        with self._cleanup:
            self.commit()


def create_journal(path: Path, *records: Record) -> None:
    """Write a new journal that begins with `records`. A crash leaves all of it, or no file."""
    with atomic_replace(path) as file:
        file.write(b"".join([FILE_HEADER, *map(_encode, records)]))


def read_records(path: Path, start: int = 0) -> Iterator[tuple[Record, int]]:
    """Yield each complete record from the offset `start` on, with the offset of its end.

    Raises:
        JournalError: If the file is no journal of this version, ends before `start`, or has a
            damaged record before an intact one.
    """
    with path.open("rb") as file:
        if file.read(len(FILE_HEADER)) != FILE_HEADER:
            raise JournalError(f"{path} is no journal of episodes, or has a newer format.")
        size = os.fstat(file.fileno()).st_size
        if start > size:
            raise JournalError(f"{path} has {size:,} bytes, but {start:,} have been read from it.")
        position = file.seek(max(start, len(FILE_HEADER)))
        while (payload := _read_payload(file, size)) is not None:
            position += _RECORD_HEADER.size + len(payload)
            yield _decode(payload), position
    if position < size and _is_damaged(path, position):
        raise JournalError(
            f"{path} is damaged at byte {position:,}. Restore it from a copy, or cut it off there "
            "to give up the later records."
        )


def _read_payload(file: BinaryIO, file_size: int) -> bytes | None:
    """Return the payload of the record at the file's position, or None if it is not intact."""
    if (header := _read_header(file)) is None or header[0] > file_size - file.tell():
        return None
    payload = file.read(header[0])
    return payload if zlib.crc32(payload) == header[1] else None


def _read_header(file: BinaryIO) -> tuple[int, int] | None:
    """Return the size and checksum of the next payload, or None if its header is not intact."""
    header = file.read(_RECORD_HEADER.size)
    if len(header) < _RECORD_HEADER.size:
        return None
    _, size, _, checksum = _RECORD_HEADER.unpack(header)
    return (size, checksum) if header == _pack_header(size, checksum) else None


def _pack_header(size: int, checksum: int) -> bytes:
    return _RECORD_HEADER.pack(_MARKER, size, size ^ 0xFFFFFFFF, checksum)


def _is_damaged(path: Path, position: int) -> bool:
    """Return whether the record at `position` is broken, although an intact one follows it."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(position)
        if _read_payload(file, size) is not None:  # A writer has completed it meanwhile.
            return False
        file.seek(position)
        if (header := _read_header(file)) is not None:  # Its arrays may hold any bytes.
            position = file.tell() + header[0] - 1
        while position + len(_MARKER) < size:
            file.seek(position := position + 1)
            if (found := file.read(_SEARCH_BYTES).find(_MARKER)) < 0:
                position += _SEARCH_BYTES - len(_MARKER)
                continue
            file.seek(position := position + found)
            if _read_payload(file, size) is not None:
                return True
    return False


def _encode(record: Record) -> bytes:
    layout = [(key, array.dtype.str, array.shape) for key, array in record.arrays.items()]
    for key, array in record.arrays.items():
        if array.dtype.kind not in "biuf":
            raise TypeError(f"A journal holds only numbers, but {key} has dtype {array.dtype}.")
    line = json.dumps(
        [record.kind, record.episode, dict(record.fields), layout], separators=(",", ":")
    )
    payload = b"".join([line.encode(), b"\n", *(a.tobytes() for a in record.arrays.values())])
    return _pack_header(len(payload), zlib.crc32(payload)) + payload


def _decode(payload: bytes) -> Record:
    offset = payload.index(b"\n") + 1
    kind, episode, fields, layout = json.loads(payload[:offset])
    arrays = {}
    for key, dtype, shape in layout:
        array = np.frombuffer(payload, dtype, math.prod(shape), offset)
        arrays[tuple(key)], offset = array.reshape(shape), offset + array.nbytes
    return Record(kind, episode, fields, arrays)
