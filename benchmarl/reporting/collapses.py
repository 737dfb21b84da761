"""Detect performance collapse: a final policy that has lost most of what the best one learned."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarl.collapse import estimate_std, is_collapse
from benchmarl.reporting.grouping import group_by
from benchmarl.reporting.sources import Run

# With fewer evaluations, the changes along a single seed's curve are mostly learning, not noise.
_MIN_EVALUATIONS_FOR_ONE_SEED = 8


class Collapse(NamedTuple):
    """A run whose performance collapsed.

    Attributes:
        method: The label of the run's method.
        task: The label of the run's task.
        metric: The metric that dropped.
        seed: The run's seed.
        best: The score of the best policy, or else of the best evaluation.
        final: The score of the last evaluation.
    """

    method: str
    task: str
    metric: str
    seed: str
    best: float
    final: float


def find_collapses(runs: Sequence[Run], metric: str, *, lower_is_better: bool) -> list[Collapse]:
    """Return the collapses among the runs of one task.

    The result does not change if the metric is shifted or scaled.
    """
    sign = -1 if lower_is_better else 1
    curves = {run: sign * _get_finite_values(run, metric) for run in runs}
    runs = [run for run in runs if curves[run].size]
    if not runs:
        return []
    # A run selects its best policy by one metric. For the others, the peak of the curve takes the
    # place of that policy's score.
    best_scores = {
        run: run.evaluations.best[metric]
        for run in runs
        if run.has_best(metric) and run.chose_best_by(metric) and not lower_is_better
    }
    peaks = {run: best_scores.get(run, curves[run].max()) for run in runs}
    untrained = statistics.median(curves[run][0] for run in runs)
    largest_gain = max(peaks.values()) - untrained

    collapses = []
    for seeds in group_by(runs, lambda run: run.method).values():
        # Seeds that collapse at different times look like noise, but their best scores agree.
        std_bound = _bound_std([best_scores[run] for run in seeds if run in best_scores])
        noise_across_seeds = min(_estimate_noise([curves[run] for run in seeds]), std_bound)
        for run in seeds:
            peak, final = float(peaks[run]), float(curves[run][-1])
            noise = max(noise_across_seeds, run.evaluations.standard_errors.get(metric, 0.0))
            start = min(untrained, curves[run][0])
            if is_collapse(
                untrained=start, peak=peak, final=final, largest_gain=largest_gain, noise=noise
            ):
                names = run.method, run.task_variant, metric, run.seed
                collapses.append(Collapse(*names, sign * peak, sign * final))
    return collapses


def _get_finite_values(run: Run, metric: str) -> np.ndarray:
    values = np.asarray(run.evaluations.values.get(metric, []), dtype=float)
    return values[np.isfinite(values)]


def _bound_std(scores: Sequence[float]) -> float:
    """Return an upper 99% confidence limit for the standard deviation of the scores."""
    if (dof := len(scores) - 1) < 1:
        return np.inf
    return float(np.std(scores, ddof=1) * (dof / stats.chi2.ppf(0.01, dof)) ** 0.5)


def _estimate_noise(curves: Sequence[np.ndarray]) -> float:
    """Estimate the standard deviation of one evaluation, by a median that a collapse cannot move.

    It takes each seed's changes between evaluations, and subtracts those of another seed. That
    cancels both the learning progress that the seeds share and the offset between them.
    """
    changes = [np.diff(curve) for curve in curves]
    if len(curves) > 1:
        noise = [(a[: len(b)] - b[: len(a)]) / 2 for a, b in itertools.pairwise(changes)]
    elif len(curves[0]) >= _MIN_EVALUATIONS_FOR_ONE_SEED:
        noise = [changes[0] / 2**0.5]
    else:
        noise = []
    return estimate_std(np.concatenate([[], *noise]).tolist())
