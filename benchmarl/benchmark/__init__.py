"""A grid of runs."""

from benchmarl.benchmark.benchmark import Benchmark

__all__ = ["Benchmark"]
