"""Time and memory of `wide` at ten times the environments and ten times the frames.

    python benchmarks/scaling.py

The step size is 0. Otherwise larger runs would have learned more, and so reset more often.
"""

import sys

from timing import COMPILED, measure, print_row
from workloads import WORKLOADS, sizes

SIZES = [(600, 60_000), (6000, 60_000), (600, 600_000), (6000, 600_000)]
TIMED_FRAMES = 1_800_000  # The same for all, since a few seconds would time the machine's drift.


def main() -> None:
    header = "Environments", "Frames a batch", "Iteration, s", "Times", "Peak, MB", "Times"
    print_row(*header, is_header=True)
    first = None
    for envs, frames in SIZES:
        overrides = [*WORKLOADS["wide"], *sizes(envs, frames, epochs=4, minibatch=4096), COMPILED]
        overrides.append("experiment.lr=0")
        measured = measure(sys.executable, overrides, TIMED_FRAMES // frames)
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
