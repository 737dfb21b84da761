"""bsuite's log of a run: running totals, written down at logarithmically spaced episodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from benchmarl.environments.bsuite.internals import is_logged


class EpisodeLog:
    """Builds the rows that bsuite's `Logging` wrapper would, from episodes of many environments.

    Attributes:
        rows: The rows so far, with bsuite's column names.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self._totals: dict[str, float] = {}

    def add(self, length: int, episode_return: float, info: Mapping[str, float]) -> None:
        """Count a finished episode. `info` is the `bsuite_info` of that episode alone."""
        totals = self._totals
        for name, value in {"steps": length, "episode": 1, "total_return": episode_return}.items():
            totals[name] = totals.get(name, 0) + value
        totals |= {"episode_len": length, "episode_return": episode_return}
        for name, value in info.items():
            before = totals.get(name, 0)
            totals[name] = max(before, value) if name == "best_episode" else before + value
        if is_logged(int(totals["episode"])):
            self.rows.append(dict(totals))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": [dict(row) for row in self.rows], "totals": dict(self._totals)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows, self._totals = [dict(row) for row in state["rows"]], dict(state["totals"])
