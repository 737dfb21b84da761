"""Time collection alone on the VMAS tasks, in 10 environments, against BenchMARL 1.5.2.

python benchmarks/collection.py [TASK ...]
"""

import statistics

from result_files import ResultWriter, make_parser
from timing import ensure_upstream, time_compiled, time_training
from workloads import make_size_overrides

from benchmarl.environments import VmasTask

ENVS, STEPS, ITERATIONS = 10, 100, 4


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("tasks", nargs="*", help="VMAS tasks, such as balance; default: all")
    args = parser.parse_args()
    results, speedups = ResultWriter("collection", save=args.save), []
    sizes = make_size_overrides(ENVS, frames=ENVS * STEPS, epochs=1, minibatch=ENVS * STEPS)
    for task in args.tasks or [task.name.lower() for task in VmasTask]:
        overrides = ["algorithm=mappo", f"task=vmas/{task}", *sizes]
        upstream = time_training(ensure_upstream(), overrides, ITERATIONS)
        ours = time_compiled(overrides, ITERATIONS)
        speedups.append(upstream.collection_seconds / ours.collection_seconds)
        results.add(
            f"`{task}`",
            upstream_milliseconds=1000 * upstream.collection_seconds / STEPS,
            milliseconds=1000 * ours.collection_seconds / STEPS,
            speedup=speedups[-1],
        )
    if not args.tasks:
        results.add("Median of all tasks", speedup=statistics.median(speedups))


if __name__ == "__main__":
    main()
