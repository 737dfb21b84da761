"""Keep a few hundred points of each logged value, however long the run is."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

# Frames are divided into spans, each of which ends 2% later than the one before. So the first 50
# iterations have a span each, and 100,000 iterations have about 430. Unlike a fixed stride, this
# needs no budget, and cannot keep meeting the same phase of the episodes.
SPAN_GROWTH = 1.02
MAX_NAMES = 300  # A callback may put a counter into its names.
_LOG_GROWTH = math.log(SPAN_GROWTH)
# The learning curve has the returns, and times would make two equal runs' checkpoints differ.
_LEFT_OUT = ("timers/", "counters/")
_RETURNS = "/reward/episode_reward_"


def find_span(frames: int) -> int:
    """Return the number of the span that a frame count lies in."""
    return int(math.log1p(frames) / _LOG_GROWTH)


def is_scalar(value: Any) -> bool:
    """Return whether a logged value is one number, and not an object such as a histogram."""
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)


class Traces:
    """The first value that each name was given in each span of frames.

    Attributes:
        points: The (frames, value) points, by name. Values that are not finite are left out.
    """

    def __init__(self) -> None:
        self.points: dict[str, list[tuple[int, float]]] = {}
        self._spans: dict[str, int] = {}  # The span in which each name was last given.

    def add(self, frames: int, values: Mapping[str, Any]) -> None:
        """Add those of the scalars among `values` whose names have no point in this span yet."""
        span, spans = find_span(frames), self._spans
        for name, value in values.items():
            if spans.get(name) == span or not (is_scalar(value) and math.isfinite(value)):
                continue
            if name in self.points or len(self.points) < MAX_NAMES:
                spans[name] = span
                if not name.startswith(_LEFT_OUT) and _RETURNS not in name:
                    self.points.setdefault(name, []).append((frames, float(value)))

    def state_dict(self) -> dict[str, Any]:
        """Return the points as one tensor, which loads far faster than thousands of tuples."""
        rows = [point for points in self.points.values() for point in points]
        return {
            "lengths": {name: len(points) for name, points in self.points.items()},
            "points": torch.tensor(rows, dtype=torch.float64, device="cpu"),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Load a state. None stands for a checkpoint of a release that kept no traces."""
        self.points, self._spans = {}, {}
        if state is not None:
            rows = iter(state["points"].tolist())
            for name, length in state["lengths"].items():
                for _ in range(length):
                    frames, value = next(rows)
                    self.add(int(frames), {name: value})
