"""Reading a journal's episodes in the order of their ends, with a cursor that can be saved."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarl.data.external.journal import JournalError, Record, read_records

_KINDS_BEFORE_END = ("start", "step", "returns")
# A checksum of this many bytes before the cursor shows that a journal is the one that was read.
_CHECKED_BYTES = 4096


class JournalReader:
    """Sorts the records of concurrent clients into episodes.

    Attributes:
        path: The journal, which need not exist until it is read.
        position: The end of the last record that was read.
    """

    def __init__(self, path: Path):
        self.path, self.position = path, 0
        self._starts: dict[str, int] = {}  # The offset of each open episode's first record.
        self._open: dict[str, list[Record]] = {}
        self._saved_checksum: int | None = None  # It is set from a restore until the next read.

    def read_episodes(self) -> Iterator[list[Record]]:
        """Yield the records of each further episode that has ended. Stopping early loses none."""
        self.check_restored()
        for record, end in read_records(self.path, self.position):
            start, self.position = self.position, end
            if record.kind in _KINDS_BEFORE_END:
                self._starts.setdefault(record.episode, start)
                self._open.setdefault(record.episode, []).append(record)
            elif record.kind == "end":
                self._starts.pop(record.episode, None)
                yield [*self._open.pop(record.episode, ()), record]

    def check_restored(self) -> None:
        """After a restore, check the journal, and read the open episodes again.

        Raises:
            JournalError: If the journal is not the one that the cursor was saved with.
        """
        if self._saved_checksum is None:
            return
        if not self.path.is_file() or self._compute_checksum() != self._saved_checksum:
            raise JournalError(
                f"{self.path} is missing, or is not the journal that the checkpoint has read. "
                "Put that journal back, or start a new run with experiment.init_from."
            )
        start = min(self._starts.values(), default=self.position)
        for record, end in read_records(self.path, start):
            if end > self.position:
                break
            if record.kind in _KINDS_BEFORE_END and end > self._starts.get(record.episode, end):
                self._open.setdefault(record.episode, []).append(record)
        self._saved_checksum = None

    def _compute_checksum(self) -> int:
        with self.path.open("rb") as file:
            start = file.seek(max(self.position - _CHECKED_BYTES, 0))
            return zlib.crc32(file.read(self.position - start))

    def state_dict(self) -> dict[str, Any]:
        checksum = self._saved_checksum
        if checksum is None and self.position:
            checksum = self._compute_checksum()
        return {"position": self.position, "starts": dict(self._starts), "checksum": checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a cursor. The journal is not needed yet, so a checkpoint opens without it."""
        self.position, self._starts = state["position"], dict(state["starts"])
        self._open, self._saved_checksum = {}, state["checksum"]
