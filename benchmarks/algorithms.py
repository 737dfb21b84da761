"""Measure the frames per second of every online algorithm on one workload.

    python benchmarks/algorithms.py [NAME ...]

Each algorithm makes 24 updates of 1,000 frames after each batch of 6,000, so the figures compare
the cost of a step and of an update. HAPPO makes that many for its critic, and for each agent.
"""

import sys

from result_files import ResultWriter, make_parser
from tables import UPSTREAM_MAPPO
from timing import COMPILED, ensure_upstream, time_training
from workloads import make_size_overrides

from benchmarl.configuration.registry import list_choices

ITERATIONS, FRAMES_PER_BATCH = 8, 6000
WORKLOAD = [
    "task=vmas/balance",
    "model.num_cells=[64,64]",
    "critic_model.num_cells=[64,64]",
    *make_size_overrides(envs=60, frames=FRAMES_PER_BATCH, epochs=4, minibatch=1000),
    "experiment.off_policy_n_envs_per_worker=60",
    "experiment.off_policy_n_optimizer_steps=24",
    "experiment.off_policy_train_batch_size=1000",
    "experiment.lr=0",  # This keeps the number of resets alike among the algorithms.
]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("names", nargs="*", help="the algorithms; default: all that need no more")
    args = parser.parse_args()
    results = ResultWriter("algorithms", save=args.save)
    commands = {
        f"`{name}`": (sys.executable, [f"algorithm={name}", COMPILED])
        for name in args.names
        or sorted(set(list_choices("algorithm")) - {"bc", "mappo_lagrangian"})
    }
    commands[UPSTREAM_MAPPO] = ensure_upstream(), ["algorithm=mappo"]
    for label, (python, overrides) in commands.items():
        seconds = time_training(python, [*overrides, *WORKLOAD], ITERATIONS).seconds
        results.add(label, frames_per_second=round(FRAMES_PER_BATCH / seconds, -2))


if __name__ == "__main__":
    main()
