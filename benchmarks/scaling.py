"""Time and memory of `wide` at ten times the environments and ten times the frames.

python benchmarks/scaling.py
"""

import sys

from timing import COMPILED, measure, print_row
from workloads import WORKLOADS, sizes

SIZES = [(600, 60_000), (6000, 60_000), (600, 600_000), (6000, 600_000)]


def main() -> None:
    header = "Environments", "Frames a batch", "Iteration, s", "Times", "Peak, MB", "Times"
    print_row(*header, is_header=True)
    first = None
    for envs, frames in SIZES:
        overrides = [*WORKLOADS["wide"], *sizes(envs, frames, epochs=4, minibatch=4096), COMPILED]
        measure(sys.executable, overrides, 1)  # Fills the cache.
        measured = measure(sys.executable, overrides, 5)
        first = first or measured
        print_row(
            f"{envs:,}",
            f"{frames:,}",
            f"{measured.seconds:.2f}",
            f"{measured.seconds / first.seconds:.1f}",
            f"{measured.peak_megabytes:.0f}",
            f"{measured.peak_megabytes / first.peak_megabytes:.1f}",
        )


if __name__ == "__main__":
    main()
