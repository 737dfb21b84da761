"""Compare two methods by a rank test on the probability of improvement.

The statistic is the Mann-Whitney U of each task, divided by that task's number of pairs of seeds
and averaged over tasks. The direction, the confidence interval and the p-value all come from this
one statistic, so they cannot contradict each other, and every task has the same weight in each.
"""

from __future__ import annotations

import collections
import dataclasses
import fractions
import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

Scores = Sequence[np.ndarray]  # One array per task, with the seeds along its last axis.
MAX_RUNS_FOR_EXACT_TEST = 40  # Of both methods together. Beyond that, the approximation is good.


@dataclasses.dataclass(frozen=True)
class RankTest:
    """A two-sided test of whether `probability` is one half.

    It is exact on one task without ties, and otherwise uses the normal approximation.

    Attributes:
        probability: The probability that a run of the first method beats one of the second.
        standard_deviation: The standard deviation of `probability` if the methods are equal.
        continuity_correction: Half of what one pair of seeds adds to `probability`.
        p_value: The p-value, before any correction for multiple comparisons.
    """

    probability: float
    standard_deviation: float
    continuity_correction: float
    p_value: float

    @staticmethod
    def compute(first: Scores, second: Scores) -> RankTest:
        """Test the scores of two methods on the same tasks."""
        excess = variance = variance_without_ties = continuity = 0.0  # `excess` is over one half.
        observed_probability = fractions.Fraction(1)
        for x, y in zip(first, second, strict=True):
            ranks, n_pairs = stats.rankdata(np.concatenate([x, y])), len(x) * len(y)
            weight = 1 / n_pairs / len(first)
            excess += weight * (ranks[: len(x)] - ranks.mean()).sum()
            variance += weight**2 * n_pairs * ranks.var(ddof=1) / len(ranks)
            variance_without_ties += weight**2 * n_pairs * (len(ranks) + 1) / 12
            continuity = max(continuity, weight / 2)
            observed_probability *= _compute_split_probability(x, y)
        std = math.sqrt(variance or variance_without_ties)
        p_value = 2 * stats.norm.sf(max(abs(excess) - continuity, 0) / std)
        # With many ties the normal approximation gives too small a p-value. A tail contains the
        # observed outcome, so it is at least as likely as that outcome.
        p_value = min(max(float(p_value), float(2 * observed_probability)), 1.0)
        if len(first) == 1 and len(set(ranks)) == len(ranks) <= MAX_RUNS_FOR_EXACT_TEST:
            p_value = float(stats.mannwhitneyu(first[0], second[0], method="exact").pvalue)
            if p_value < 1 and abs(excess) > continuity:  # The interval must follow this p-value.
                std = (abs(excess) - continuity) / float(stats.norm.isf(p_value / 2))
        return RankTest(0.5 + float(excess), std, continuity, p_value)

    def compute_interval(self, significance: float) -> tuple[float, float]:
        """Return the range of probabilities that the test does not reject at `significance`.

        The range contains one half whenever `p_value` is not significant. As in Wilson's score
        interval, the variance at a probability q is taken to be proportional to q(1 - q).
        """
        spread = (2 * float(stats.norm.isf(significance / 2)) * self.standard_deviation) ** 2

        def solve_for_end(sign: int) -> float:
            q = min(max(self.probability + sign * self.continuity_correction, 0.0), 1.0)
            half_width = math.sqrt(spread * (q * (1 - q) + spread / 4))
            return min(max((q + spread / 2 + sign * half_width) / (1 + spread), 0.0), 1.0)

        low = min(solve_for_end(-1), self.probability)
        high = max(solve_for_end(1), self.probability)
        if self.p_value >= significance:
            return min(low, 0.5), max(high, 0.5)
        return low, high


def _compute_split_probability(x: np.ndarray, y: np.ndarray) -> fractions.Fraction:
    """Return the probability that a random split of the pooled scores reproduces `x` and `y`."""
    counts, pooled_counts = collections.Counter(x.tolist()), collections.Counter([*x, *y])
    ways = math.prod(math.comb(pooled_counts[score], count) for score, count in counts.items())
    return fractions.Fraction(ways, math.comb(len(x) + len(y), len(x)))


def compute_holm_levels(
    corrected: Sequence[float], p_values: Sequence[float], level: float
) -> np.ndarray:
    """Return the significance level at which Holm's procedure tested each p-value.

    The procedure stops at its first failure. Later p-values get the level of that step.
    """
    n_rejected = np.count_nonzero(np.asarray(corrected) < level)
    ranks = np.argsort(np.argsort(p_values))
    return level / (len(p_values) - np.minimum(ranks, n_rejected))
