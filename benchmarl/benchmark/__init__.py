"""Sweeps: training a grid of runs in parallel, with a report at the end.

A sweep keeps all its state in its folder, so repeating it is always safe. In the order of events:

- `benchmark` (Python) and the command line list the runs, as `jobs`.
- `sweep` checks them, and `stale` handles runs whose code has changed since they were trained.
- `dispatch` hands the unfinished ones, in groups, to a local `pool` or a Ray `cluster`.
- `group` trains a worker's runs in lockstep, and `process_state` keeps them apart.
- `worker` trains one run; `isolation` undoes what it changed in the process.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarl.benchmark.benchmark import Benchmark

__all__ = ["Benchmark"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a worker does not wait for the report's libraries.
    if name in (*__all__, "benchmark"):
        import benchmarl.benchmark.benchmark as module

        return module if name == "benchmark" else module.Benchmark
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
