"""Time a sweep of 8 `small` runs with 1 worker and with 2, each of one thread.

    python benchmarks/sweep.py [--frames 200000] [--rounds 1]

Times are of the whole command, with start-up and the report. Use a quiet machine.
"""

import argparse
import subprocess
import sys
import tempfile
import time

from timing import COMPILED, print_row
from workloads import WORKLOADS


def seconds(workers: int, frames: int, runs: int = 8) -> float:
    overrides = [*WORKLOADS["small"], COMPILED, "experiment.render=false"]
    overrides += [f"seed=range(0,{runs})", f"experiment.max_n_frames={frames}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarl", "sweep", *overrides, f"--workers={workers}"]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    seconds(1, 4096, runs=1)  # Fills the cache.
    print_row("1 worker, s", "2 workers, s", "Ratio", is_header=True)
    for _ in range(arguments.rounds):
        one, two = (seconds(workers, arguments.frames) for workers in (1, 2))
        print_row(f"{one:.0f}", f"{two:.0f}", f"{one / two:.2f}")


if __name__ == "__main__":
    main()
