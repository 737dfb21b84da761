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


def compute_p_value(x: np.ndarray, y: np.ndarray) -> float:
    """Return the two-sided p-value for equal means. It is 1 if there are too few seeds."""
    if min(len(x), len(y)) < MIN_SEEDS:
        return 1.0
    if math.isclose(x.mean(), y.mean(), rel_tol=_RELATIVE_TOLERANCE):
        return 1.0
    if np.ptp(x) == np.ptp(y) == 0:
        return 0.0  # The statistic is infinite.
    test = stats.ttest_ind_from_stats(
        x.mean(), x.std(ddof=1), len(x), y.mean(), y.std(ddof=1), len(y), equal_var=False
    )
    return float(test.pvalue)


def compare_all_pairs(scores: Mapping[str, np.ndarray]) -> dict[frozenset[str], float]:
    """Return the corrected p-value of each pair of methods that have enough seeds for a test."""
    testable = [method for method, seeds in scores.items() if len(seeds) >= MIN_SEEDS]
    pairs = list(itertools.combinations(testable, 2))
    corrected = apply_holm_correction([compute_p_value(scores[a], scores[b]) for a, b in pairs])
    return dict(zip(map(frozenset, pairs), corrected.tolist(), strict=True))
