"""Define performance collapse, which both a run's health check and a report look for.

A policy has collapsed if it has lost most of what it had learned, and by more than noise.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable

# A collapse is a drop from the best score to the final one that exceeds all three thresholds.
FRACTION_OF_OWN_GAIN = 0.5
FRACTION_OF_LARGEST_GAIN = 0.1  # A run that never learned cannot collapse.
STANDARD_DEVIATIONS = 4.0  # Of the difference between two scores.
_MAD_TO_STD = 1.4826  # Converts a normal variable's median absolute deviation.


def is_collapse(
    *, untrained: float, peak: float, final: float, largest_gain: float, noise: float
) -> bool:
    """Return whether the drop from `peak` to `final` is a collapse.

    Args:
        untrained: The score before learning.
        peak: The best score.
        final: The latest score.
        largest_gain: The most that is known to be gained on this task.
        noise: The standard deviation of one score.
    """
    return peak - final > max(
        FRACTION_OF_OWN_GAIN * (peak - untrained),
        FRACTION_OF_LARGEST_GAIN * largest_gain,
        STANDARD_DEVIATIONS * noise * 2**0.5,
        1e-6 * abs(peak),  # A smaller drop is rounding error.
    )


def estimate_std(deviations: Iterable[float]) -> float:
    """Estimate a standard deviation from deviations around 0, by a median that ignores outliers."""
    return _MAD_TO_STD * statistics.median_low([abs(each) for each in deviations] or [0.0])
