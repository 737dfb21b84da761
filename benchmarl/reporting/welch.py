"""Test which methods differ on one task, by Welch's t-test with Holm's correction.

The rank test of the overall comparison cannot serve here: on one task with three seeds, its
smallest p-value is 0.1. The correction covers every pair of methods, because the best one is chosen
after seeing the scores.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np
from scipy import stats

from benchmarl.reporting.estimators import apply_holm_correction

# With two seeds, a method that succeeds half of the time often seems to have no variance at all.
MIN_SEEDS = 3
_RELATIVE_TOLERANCE = 1e-6  # Scores are computed in float32.


def compute_p_value(x: np.ndarray, y: np.ndarray, task_std: float = 0.0) -> float:
    """Return the two-sided p-value for equal means.

    If neither sample varies, the t statistic is infinite. But on a task that is either solved or
    not, three seeds often agree by chance. Such samples are therefore given `task_std`, the largest
    standard deviation of any method on the task.
    """
    if math.isclose(x.mean(), y.mean(), rel_tol=_RELATIVE_TOLERANCE):
        return 1.0
    stds, limit = (_compute_std(x), _compute_std(y)), 1.0
    if not any(stds):
        if not task_std:
            return 0.0
        # This is the highest probability with which one coin gives all heads to one sample, and
        # all tails to the other.
        share = len(x) / (len(x) + len(y))
        stds, limit = (task_std, task_std), 2 * share ** len(x) * (1 - share) ** len(y)
    test = stats.ttest_ind_from_stats(
        x.mean(), stds[0], len(x), y.mean(), stds[1], len(y), equal_var=False
    )
    return min(float(test.pvalue), limit)


def compare_all_pairs(scores: Mapping[str, np.ndarray]) -> dict[frozenset[str], float]:
    """Return the corrected p-value of each pair of methods that have enough seeds for a test."""
    testable = [method for method, seeds in scores.items() if len(seeds) >= MIN_SEEDS]
    task_std = max((_compute_std(scores[method]) for method in testable), default=0.0)
    pairs = list(itertools.combinations(testable, 2))
    p_values = [compute_p_value(scores[a], scores[b], task_std) for a, b in pairs]
    corrected = apply_holm_correction(p_values)
    return dict(zip(map(frozenset, pairs), corrected.tolist(), strict=True))


def _compute_std(scores: np.ndarray) -> float:
    """Return the standard deviation over seeds, or 0 if it is only rounding."""
    std = float(scores.std(ddof=1))
    return std if std > _RELATIVE_TOLERANCE * abs(scores.mean()) else 0.0
