"""How many runs fill a GPU, by the estimates of `experiment.memory_checks`."""

from __future__ import annotations

from collections.abc import Mapping

# More runs gain little, since each has its own Python work, and a dead worker would lose them all.
MAX_DEFAULT_SIZE = 256
# The estimates are lower bounds. They leave out temporary tensors, and what the allocator caches.
ESTIMATE_FACTOR = 2
# What a run needs whatever its sizes: Python objects and traces, or compiled code, its noise, and
# the cuBLAS workspace of its thread.
BYTES_PER_RUN = {"cpu": 50e6, "cuda": 150e6}
# What a worker needs without any run: the libraries, or CUDA's context.
BYTES_PER_WORKER = {"cpu": 2e9, "cuda": 1e9}


def count_runs_that_fit(estimates: Mapping[str, float], capacities: Mapping[str, float]) -> int:
    """Return how many runs one worker can hold, from 1 to `MAX_DEFAULT_SIZE`.

    Args:
        estimates: The bytes that one run needs at least, on "cpu" and on "cuda".
        capacities: The bytes that the worker may use on each of those that it has.
    """
    counts = (
        (capacity - BYTES_PER_WORKER[kind])
        // (ESTIMATE_FACTOR * estimates.get(kind, 0) + BYTES_PER_RUN[kind])
        for kind, capacity in capacities.items()
    )
    return max(int(min(MAX_DEFAULT_SIZE, *counts)), 1)
