"""`Progress` holds a run's counters: frames, iterations and time."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

# The counters that BenchMARL's checkpoints have too.
COUNTERS = ("total_time", "total_frames", "n_iters_performed", "mean_return")
# How the metrics whose names have these endings are pooled. The others are averaged.
_EXTREMES: dict[str, Callable[[float, float], float]] = {"_min": min, "_max": max}


@dataclasses.dataclass
class Progress:
    """The counters of a run. The trainer advances them, and other parts read them.

    Attributes:
        total_frames: The environment steps so far, summed over the parallel environments.
        n_iters_performed: The number of finished iterations.
        total_time: The seconds that those iterations took.
        mean_return: The mean return of the last collected batch in which an episode ended.
        train_group_map: The agents of each group that is trained. Removing a group freezes it.
        stopped_with: The frame budget under which a callback stopped the run, if one did.
        unlogged: With whole episodes, the collection metrics since the last logged iteration. Each
            is a sum, minimum or maximum, with the number of iterations in it.
    """

    total_frames: int = 0
    n_iters_performed: int = 0
    total_time: float = 0.0
    mean_return: float = 0.0
    train_group_map: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    stopped_with: int | None = None
    unlogged: dict[str, tuple[float, int]] = dataclasses.field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": {name: getattr(self, name) for name in COUNTERS},
            "trained_groups": list(self.train_group_map),
            "stopped_with": self.stopped_with,
            "unlogged": dict(self.unlogged),
        }

    def load_state_dict(
        self, state: Mapping[str, Any], /, *, group_map: Mapping[str, list[str]] | None = None
    ) -> None:
        """Load a state. `group_map` has the agents of every group, including frozen ones."""
        agents = group_map or self.train_group_map
        self.load_counters(state["counters"])
        self.train_group_map = {group: list(agents[group]) for group in state["trained_groups"]}
        self.stopped_with, self.unlogged = state["stopped_with"], dict(state["unlogged"])

    def pool_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add one iteration's collection metrics to `unlogged`."""
        for name, value in metrics.items():
            total, count = self.unlogged.get(name, (float(value), 0))
            if count:
                total = _EXTREMES.get(name[-4:], operator.add)(total, float(value))
            self.unlogged[name] = total, count + 1

    def take_pooled_metrics(self) -> dict[str, float]:
        """Return the mean, minimum or maximum of each metric in `unlogged`, and empty that."""
        pooled, self.unlogged = self.unlogged.items(), {}
        return {name: x if name[-4:] in _EXTREMES else x / count for name, (x, count) in pooled}

    def load_counters(self, counters: Mapping[str, Any]) -> None:
        """Load the counters alone, which is all that a BenchMARL checkpoint has."""
        for name in COUNTERS:
            setattr(self, name, counters[name])
