"""Arrange the states of a run's parts into a checkpoint, and take them out again.

Upstream BenchMARL's checkpoints have `state`, `collector`, `loss_<group>` and `buffer_<group>` at
the top level, and users' programs read them there. Everything else is under `OWN_SECTION`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from benchmarl.storage.checkpoint import OWN_SECTION
from benchmarl.storage.migrations import FORMAT_VERSION

_TOP_LEVEL_LEARNER_KEYS = ("loss", "buffer")


def pack_checkpoint(states: Mapping[str, Any], *, has_top_level_collector: bool) -> dict[str, Any]:
    """Return the checkpoint for `states`, which holds the parts' states and the run's details."""
    section = dict(states)
    progress = dict(section.pop("progress"))
    checkpoint = {"format_version": FORMAT_VERSION, "state": progress.pop("counters")}
    section["learners"] = {group: dict(state) for group, state in section["learners"].items()}
    for name in _TOP_LEVEL_LEARNER_KEYS:
        for group, state in section["learners"].items():
            checkpoint[f"{name}_{group}"] = state.pop(name)
    if has_top_level_collector:
        checkpoint["collector"] = section.pop("collector")
    return {**checkpoint, OWN_SECTION: section | progress}


def unpack_checkpoint(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Reverse `pack_checkpoint`. The result shares its tensors with `checkpoint`."""
    section = checkpoint[OWN_SECTION]
    progress = {name: section[name] for name in ("trained_groups", "stopped_with")}
    progress["unlogged"] = section.get("unlogged", {})  # Earlier releases have none.
    learners = {
        group: state | {name: checkpoint[f"{name}_{group}"] for name in _TOP_LEVEL_LEARNER_KEYS}
        for group, state in section["learners"].items()
    }
    return section | {
        "progress": {"counters": checkpoint["state"], **progress},
        "collector": section.get("collector") or checkpoint["collector"],
        "learners": learners,
        "health": section.get("health"),  # Earlier releases have none.
    }
