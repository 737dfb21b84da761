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
    """Return the two-sided p-value for equal means.

    If neither sample varies, the t statistic is infinite. But on a task that is either solved or
    not, three seeds often agree by chance. The p-value is then the highest probability with which
    one coin gives all heads to one sample, and all tails to the other.
    """
    if is_tie(x.mean(), y.mean()):
        return 1.0
    if is_constant(x) and is_constant(y):
        share = len(x) / (len(x) + len(y))
        return 2 * share ** len(x) * (1 - share) ** len(y)
    test = stats.ttest_ind_from_stats(
        x.mean(), x.std(ddof=1), len(x), y.mean(), y.std(ddof=1), len(y), equal_var=False
    )
    return float(test.pvalue)


def compare_all_pairs(scores: Mapping[str, np.ndarray]) -> dict[frozenset[str], float]:
    """Return the corrected p-value of each pair of methods that have enough seeds for a test."""
    testable = [method for method, seeds in scores.items() if len(seeds) >= MIN_SEEDS]
    pairs = list(itertools.combinations(testable, 2))
    p_values = [compute_p_value(scores[a], scores[b]) for a, b in pairs]
    corrected = apply_holm_correction(p_values)
    return dict(zip(map(frozenset, pairs), corrected.tolist(), strict=True))


def is_tie(first: float, second: float) -> bool:
    """Return whether two means differ only by rounding."""
    return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)


def is_constant(scores: np.ndarray) -> bool:
    """Return whether the scores of several seeds differ only by rounding."""
    return bool(scores.std(ddof=1) <= _RELATIVE_TOLERANCE * abs(scores.mean()))
