"""Tell whether torchrun has started this process, and as which rank. This needs no torch."""

from __future__ import annotations

import os


def count_ranks() -> int:
    """Return the number of processes that torchrun has started, or 1 without torchrun."""
    # Schedulers also set WORLD_SIZE for processes that are meant to be separate runs.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def get_rank() -> int:
    """Return this process's number among those, from 0."""
    return int(os.environ["RANK"]) if count_ranks() > 1 else 0
