"""Time one run on a PettingZoo task: two ranks on two cores, against one process on one core.

    python benchmarks/distributed.py [--task simple_spread] [--iterations 3] [KEY=VALUE ...]

The run is compiled MAPPO with the default sizes, in which both sides do the same work. They
alternate, and whole iterations are timed after a warm-up. The ranks listen on loopback only.
"""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from result_files import ResultWriter, make_parser
from timing import COMPILED, TRAINING_ONLY, WARM_UP_ITERATIONS, make_environment, read_timer

from benchmarl.monitoring.console import ONE_MACHINE

RUN = ["algorithm=mappo", "experiment.num_threads=1"]


def time_ranks(cores: list[int], overrides: list[str], iterations: int) -> tuple[float, float]:
    """Return the seconds of an iteration and of its collection, with a rank for each core."""
    launcher = [sys.executable]
    if len(cores) > 1:
        launcher = [*shlex.split(ONE_MACHINE), f"--nproc-per-node={len(cores)}"]
    budget = f"experiment.max_n_iters={WARM_UP_ITERATIONS + iterations}"
    command = [*launcher, "-m", "benchmarl.run", *RUN, COMPILED, *TRAINING_ONLY, budget, *overrides]
    environ = make_environment() | {"OMP_NUM_THREADS": "1"}
    environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environ["PATH"]])
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            command,
            cwd=folder,
            env=environ,
            capture_output=True,
            text=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        output = result.stdout + result.stderr
        if result.returncode != 0 or "runs eagerly" in output or "cannot be divided" in output:
            sys.exit(f"{command} did not run as intended:\n{output}")
        return read_timer(folder, "iteration"), read_timer(folder, "collection")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to the run")
    parser.add_argument("--task", default="simple_spread", help="a task of PettingZoo")
    parser.add_argument("--iterations", type=int, default=3, help="timed in each command")
    parser.add_argument("--rounds", type=int, default=2, help="how often each side runs")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[-2:]
    if len(cores) < 2:
        sys.exit("This benchmark needs two cores.")
    os.sched_setaffinity(0, cores)
    results = ResultWriter("distributed", save=args.save)
    overrides = [f"task=pettingzoo/{args.task}", *args.overrides]
    timings = [
        [time_ranks(each, overrides, args.iterations) for each in (cores[-1:], cores)]
        for _ in range(args.rounds)
    ]
    (one, one_collection), (two, two_collection) = (
        map(statistics.mean, zip(*side, strict=True)) for side in zip(*timings, strict=True)
    )
    results.add(
        " ".join([f"MAPPO on {args.task}", *args.overrides]),
        one_seconds=one,
        one_collection_seconds=one_collection,
        two_seconds=two,
        two_collection_seconds=two_collection,
        speedup=one / two,
        rounds=[alone[0] / divided[0] for alone, divided in timings],
    )


if __name__ == "__main__":
    main()
