"""Tell whether torchrun has started this process, and as which rank. This needs no torch."""

from __future__ import annotations

import os


def count_ranks() -> int:
    """Return the number of processes that torchrun has started, or 1 without torchrun."""
    # Schedulers also set WORLD_SIZE for processes that are meant to be separate runs.
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 1
    pid = str(os.getpid())
    return int(os.environ["WORLD_SIZE"]) if os.environ.get(_name_claim(), pid) == pid else 1


def get_rank() -> int:
    """Return this process's number among those, from 0."""
    return int(os.environ["RANK"]) if count_ranks() > 1 else 0


def claim_rank() -> None:
    """Keep this process's children, which inherit torchrun's variables, from counting as ranks."""
    os.environ[_name_claim()] = str(os.getpid())


def _name_claim() -> str:
    """Return a variable's name that differs for a torchrun which such a child starts."""
    return f"BENCHMARL_RANK_PID_{os.environ.get('MASTER_PORT')}"
