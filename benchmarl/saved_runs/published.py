"""The policy that a run hands to its server while it trains on the episodes of outside clients."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch

from benchmarl.saved_runs.loading import SavedRun
from benchmarl.storage.atomic_write import atomic_replace

POLICY = "policy.pt"


class Published(NamedTuple):
    """A policy, and its version: the number of iterations that it has been trained for."""

    version: int
    run: SavedRun


def publish(folder: Path, policy: Published) -> None:
    """Replace the policy in `folder`. The trainer does so before it starts a server, too."""
    with atomic_replace(folder / POLICY, is_durable=False) as file:
        torch.save({"version": policy.version, "run": vars(policy.run)}, file)


def read_published(folder: Path) -> Published:
    """Return the newest policy in `folder`, on the CPU."""
    saved = torch.load(folder / POLICY, map_location="cpu", weights_only=True)
    return Published(saved["version"], SavedRun(**saved["run"]))
