"""Compare 16 `small` runs as one group with 16 separate `benchmarl run` commands.

    python benchmarks/together.py [--runs 16] [--frames 200000] [--cores 1] [--no-wall-time]

Both sides have a warm cache, the same cores, and a thread on each, so the separate commands run one
after another. Whole commands are timed, and both sides end with a report. Memory is the sum of the
peak resident memory of all processes, which is what the separate runs take if they train at once.
On a busy machine, pass --no-wall-time and go by the CPU time.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from result_files import ResultWriter, make_parser
from timing import COMPILED
from workloads import WORKLOADS


class Cost(NamedTuple):
    """What a command has taken, with all of its child processes."""

    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(folder: str, *arguments: str) -> Cost:
    """Run a `benchmarl` command in `folder`, and stop if it does not run as intended."""
    words, environ = [sys.executable, "-m", "benchmarl", *arguments], dict(os.environ)
    environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    child_peaks: dict[int, int] = {}
    with open(Path(folder, "log"), "wb") as log:
        start = time.perf_counter()
        process = subprocess.Popen(words, cwd=folder, env=environ, stdout=log, stderr=log)
        own_peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error, OSError):
                own_peak = max(own_peak, read_peak_kilobytes(process.pid))
                for child in psutil.Process(process.pid).children(recursive=True):
                    peak = read_peak_kilobytes(child.pid)
                    child_peaks[child.pid] = max(peak, child_peaks.get(child.pid, 0))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        output = Path(log.name).read_text(encoding="utf-8", errors="replace")
    _, status, usage = ended
    if status != 0 or "runs eagerly" in output or "trains alone" in output:
        sys.exit(f"{words} did not run as intended:\n{output}")
    megabytes = (own_peak + sum(child_peaks.values())) / 1024
    return Cost(seconds, usage.ru_utime + usage.ru_stime, megabytes)


def read_peak_kilobytes(pid: int) -> int:
    """Return the most resident memory that a process has had, or 0 if it has ended."""
    lines = Path(f"/proc/{pid}/status").read_text(encoding="utf-8").splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("VmHWM:")), 0)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=16, help="the number of seeds")
    parser.add_argument("--frames", type=int, default=200_000, help="the frames of each run")
    parser.add_argument("--cores", type=int, default=1, help="the cores, and threads of a run")
    parser.add_argument("--no-wall-time", action="store_true", help="report only the CPU time")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
    results = ResultWriter("together", save=args.save)
    small = [*WORKLOADS["small"], COMPILED, "experiment.render=false"]
    small.append(f"experiment.num_threads={args.cores}")
    budget, seeds = f"experiment.max_n_frames={args.frames}", range(args.runs)
    with tempfile.TemporaryDirectory() as folder:

        def run_alone(seed: int) -> Cost:
            return measure(
                folder, "run", *small, budget, f"seed={seed}", "experiment.save_folder=alone"
            )

        measure(folder, "sweep", *small, "experiment.max_n_frames=8192", "--folder=warm_up")
        # The group comes in the middle, so that a drift in the machine's speed affects both sides.
        costs = [run_alone(seed) for seed in seeds[::2]]
        together = f"seed=range(0,{args.runs})", f"--together={args.runs}"
        group = measure(folder, "sweep", *small, budget, *together)
        costs += [run_alone(seed) for seed in seeds[1::2]]
        # The report comes after the runs, so its memory does not add to theirs.
        costs.append(measure(folder, "report", "alone")._replace(megabytes=0))
    separate = Cost(*map(sum, zip(*costs, strict=True)))
    wall_times = {
        "separate_seconds": separate.seconds,
        "seconds": group.seconds,
        "relative_time": group.seconds / separate.seconds,
    }
    results.add(
        f"{args.runs} of {args.frames:,} frames",
        **({} if args.no_wall_time else wall_times),
        separate_cpu_seconds=separate.cpu_seconds,
        cpu_seconds=group.cpu_seconds,
        relative_cpu_time=group.cpu_seconds / separate.cpu_seconds,
        separate_megabytes=separate.megabytes,
        megabytes=group.megabytes,
        relative_memory=group.megabytes / separate.megabytes,
    )


if __name__ == "__main__":
    main()
