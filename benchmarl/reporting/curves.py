"""Interpolate the learning curves of runs that were evaluated at different points.

A *series* is one run's curve, shaped [2, evaluations]: the x values (frames or seconds) and the
metric. No series is ever extrapolated past its end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarl.reporting.estimators import Estimate, estimate_mean

_MAX_POINTS = 200
_MAX_BOOTSTRAPPED_POINTS = 30  # Each of these points costs a bootstrap.


class Curve(NamedTuple):
    """A curve with its confidence band.

    Attributes:
        x: The points that all seeds reach.
        y: The estimate at each of those points.
        remainders: The rest of each series that continues after the shortest one has ended.
        standard_error: The standard error at each point, if the curve is a mean over seeds.
    """

    x: np.ndarray
    y: Estimate
    remainders: Sequence[np.ndarray] = ()
    standard_error: np.ndarray | None = None

    def divide_x(self, unit: float) -> Curve:
        """Return the curve with its x values in a larger unit."""
        remainders = [series / [[unit], [1]] for series in self.remainders]
        return self._replace(x=self.x / unit, remainders=remainders)

    def with_standard_error(self) -> Curve:
        """Return the curve with a band of one standard error, if it has one."""
        if (error := self.standard_error) is None:
            return self
        return self._replace(y=Estimate(self.y.value, self.y.value - error, self.y.value + error))


def average_over_seeds(seeds: Sequence[np.ndarray]) -> Curve:
    """Return the mean of the seeds' series, with Student's t interval."""
    points = find_common_points(seeds, _MAX_POINTS)
    if not len(points):
        return Curve(points, Estimate(points, points, points), seeds)
    tails = [np.append(points[-1], x[x > points[-1]]) for x, _ in seeds]
    remainders = [
        np.stack([x, np.interp(x, *series)])
        for x, series in zip(tails, seeds, strict=True)
        if len(x) > 1
    ]
    values = _interpolate(points, seeds)
    error = values.std(-1, ddof=1) / len(seeds) ** 0.5 if len(seeds) > 1 else None
    return Curve(points, estimate_mean(values), remainders, error)


def align_tasks(
    tasks: Sequence[Sequence[np.ndarray]],
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """Interpolate every task's series to the same points.

    Returns:
        The points, and for each task the values there, shaped [points, seeds]. None if the series
        do not overlap.
    """
    all_series = [series for seeds in tasks for series in seeds]
    points = find_common_points(all_series, _MAX_BOOTSTRAPPED_POINTS)
    return (points, [_interpolate(points, seeds) for seeds in tasks]) if len(points) else None


def find_common_points(series: Sequence[np.ndarray], at_most: int) -> np.ndarray:
    """Return the x values within the range that all series cover, thinned evenly to `at_most`."""
    start, end = max(x[0] for x, _ in series), min(x[-1] for x, _ in series)
    points = np.unique(np.concatenate([x[(start <= x) & (x <= end)] for x, _ in series]))
    if len(points) <= at_most:
        return points
    return points[np.linspace(0, len(points) - 1, at_most).round().astype(int)]


def _interpolate(points: np.ndarray, seeds: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack([np.interp(points, *series) for series in seeds], axis=-1)
