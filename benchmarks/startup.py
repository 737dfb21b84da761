"""Time each workload's warm start against importing torch, TorchRL and VMAS.

    python benchmarks/startup.py [WORKLOAD ...] [--rounds 3]

A start is the whole command's time, minus its iterations at their steady pace. So it includes
imports, building, tracing, the checks against the eager code, the learning curve and the exit. It
is warm because an earlier process has filled the cache of compiled code. Use an idle machine.
"""

import subprocess
import sys
import time
from statistics import median

from result_files import ResultWriter, make_parser
from timing import time_compiled
from workloads import TIMED_ITERATIONS, WORKLOADS


def time_imports() -> float:
    """Return the seconds of a process that only imports the three libraries."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch, torchrl, vmas"], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="how often each process is timed")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    results = ResultWriter("startup", save=args.save)
    for name in args.workloads or WORKLOADS:
        time_compiled(WORKLOADS[name], 1)  # This fills the cache.
        imports, starts = [], []
        for _ in range(args.rounds):
            imports.append(time_imports())
            starts.append(time_compiled(WORKLOADS[name], TIMED_ITERATIONS[name]).startup_seconds)
        results.add(
            f"`{name}`",
            import_seconds=median(imports),
            warm_start_seconds=median(starts),
            extra_seconds=median(starts) - median(imports),
        )


if __name__ == "__main__":
    main()
