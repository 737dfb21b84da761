"""How far training has read the journal, which tells the server when clients have to wait."""

from __future__ import annotations

import json
from pathlib import Path

from benchmarl.storage.atomic_write import atomic_replace

PROGRESS = "progress.json"


def read_progress(folder: Path) -> int:
    """Return the offset in the journal up to which training has read, or 0 if it has not said."""
    try:
        return json.loads((folder / PROGRESS).read_bytes())["position"]
    except FileNotFoundError:
        return 0


def write_progress(folder: Path, position: int) -> None:
    """Replace the progress in `folder`. The trainer does so before it starts a server, too."""
    with atomic_replace(folder / PROGRESS, is_durable=False) as file:
        file.write(json.dumps({"position": position}).encode())
