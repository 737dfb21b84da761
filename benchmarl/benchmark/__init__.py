"""A grid of runs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarl.benchmark.benchmark import Benchmark

__all__ = ["Benchmark"]


def __getattr__(name: str) -> Any:
    # A worker should not wait for the report's libraries.
    if name in (*__all__, "benchmark"):
        import benchmarl.benchmark.benchmark as module

        return module if name == "benchmark" else module.Benchmark
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
