"""How far training has read the journal, which tells the server when clients have to wait."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from benchmarl.storage.atomic_write import atomic_replace

PROGRESS = "progress.json"


class ReadProgress(NamedTuple):
    """Offsets in the journal.

    Attributes:
        position: The end of the last record that training has read.
        oldest_open: No episode that is still open at `position` has a record before this.
    """

    position: int = 0
    oldest_open: int = 0


def read_progress(folder: Path) -> ReadProgress:
    """Return what the trainer last wrote to `folder`, or the journal's start if it has not."""
    try:
        return ReadProgress(**json.loads((folder / PROGRESS).read_bytes()))
    except FileNotFoundError:
        return ReadProgress()


def write_progress(folder: Path, progress: ReadProgress) -> None:
    """Replace the progress in `folder`. The trainer does so before it starts a server, too."""
    with atomic_replace(folder / PROGRESS, is_durable=False) as file:
        file.write(json.dumps(progress._asdict()).encode())
