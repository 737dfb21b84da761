"""The parts of a checkpoint of which each rank of a data-parallel run has its own.

The checkpoint is rank 0's. What the other ranks need besides is in a list under `OTHER_RANKS`, so
whatever reads a checkpoint of one process reads this one too.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from benchmarl.collective import Collective
from benchmarl.formatting import format_count
from benchmarl.rng import RandomStream, name_role
from benchmarl.saved_runs.checkpoint_layout import unpack_checkpoint
from benchmarl.storage.checkpoint import OWN_SECTION

OTHER_RANKS = "other_ranks"
# The ranks compile for different shares of the data, so their guards fail at different times.
_OF_LEARNERS = ("compiler", "step_compilers")


def extract_rank_state(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is this rank's own in its checkpoint. Nothing of rank 0's has to be sent."""
    saved = unpack_checkpoint(checkpoint)
    if saved["rank"] == 0:
        return {}
    learners = saved["learners"].items()
    return {
        **{name: saved[name] for name in ("rank", "collector", "python_state", "unsaved")},
        "learners": {group: {key: each[key] for key in _OF_LEARNERS} for group, each in learners},
    }


def add_rank_states(checkpoint: dict[str, Any], states: list[dict[str, Any]]) -> None:
    """Add the results of `extract_rank_state`, in the order of the ranks, to a checkpoint."""
    checkpoint[OWN_SECTION][OTHER_RANKS] = states[1:]


def select_rank_state(saved: dict[str, Any], collective: Collective) -> tuple[dict[str, Any], bool]:
    """Return an unpacked checkpoint as this rank loads it, and whether it has the rank's state."""
    rank = collective.rank
    if _count_saved_ranks(saved) == collective.size:
        if saved.get("rank", 0) == rank:
            return saved, True
        if OTHER_RANKS in saved:
            own = saved[OTHER_RANKS][rank - 1]
            learners = {g: each | own["learners"][g] for g, each in saved["learners"].items()}
            return saved | own | {"learners": learners}, True
    collector = saved["collector"] | {"episode_ids": _bound_episode_ids(saved)}
    if rank > 0:  # It must not explore with the same numbers as rank 0.
        role = name_role("exploration", rank), collector["frames"]
        collector["stream"] = RandomStream(saved["config"]["seed"], *role).state_dict()
    return saved | {"collector": collector}, False


def describe_other_ranks(saved: Mapping[str, Any], collective: Collective) -> str:
    """Say what restarts when a run continues on another number of ranks."""
    before, now = (format_count(n, "rank") for n in (_count_saved_ranks(saved), collective.size))
    return (
        f"The run was saved on {before}, and continues on {now}. Its running episodes restart, "
        "in new environments, so results will differ from an uninterrupted run's. The weights, "
        "optimizers, normalizers, replay buffers and schedules carry over."
    )


def _bound_episode_ids(saved: Mapping[str, Any]) -> Tensor:
    """Return ids that no episode of the run exceeds. Each rank has counted only its own."""
    ids, n_ranks = saved["collector"]["episode_ids"], _count_saved_ranks(saved)
    if n_ranks == 1:
        return ids
    ranks = saved, *saved.get(OTHER_RANKS, ())
    largest = max(int(each["collector"]["episode_ids"].max()) for each in ranks)
    return ids.new_full(ids.shape, (largest + len(ids)) * n_ranks)


def _count_saved_ranks(saved: Mapping[str, Any]) -> int:
    return saved["platform"].get("ranks", 1)
