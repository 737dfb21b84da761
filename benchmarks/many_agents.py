"""Measure the memory that Sable and MAT take to train ever larger teams, on Linux.

    python benchmarks/many_agents.py [--algorithms sable mat] [--agents 26 260] [--compile never]

Each team trains in a process of its own, for two iterations of `games/meeting`, with the
algorithm's recommended settings. The figure is the peak resident memory, less that of the process
after the same run with two agents and a tiny batch, which has loaded all libraries.
"""

import concurrent.futures
import multiprocessing
import resource
import tempfile

from memory import read_resident_megabytes
from result_files import ResultWriter, make_parser

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import GamesTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

STEPS = 32


def train(algorithm: str, n_agents: int, n_envs: int, mode: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = ExperimentConfig(
            on_policy_n_envs_per_worker=n_envs,
            on_policy_collected_frames_per_batch=n_envs * STEPS,
            on_policy_minibatch_size=n_envs * STEPS,
            on_policy_n_minibatch_iters=1,
            max_n_iters=2,
            evaluation=False,
            checkpoint_at_end=False,
            compile=mode,
            num_threads=1,
            save_folder=folder,
        )
        task = GamesTask.MEETING.get_task({"n_agents": n_agents, "max_steps": STEPS})
        experiment = Experiment(
            task, algorithm_config_registry[algorithm](), MlpConfig(), 0, config
        )
        experiment.step()
        experiment.step()
        experiment.close()


def measure_megabytes(algorithm: str, n_agents: int, mode: str) -> float:
    train(algorithm, 2, 1, mode)
    before = read_resident_megabytes()
    train(algorithm, n_agents, 8, mode)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--algorithms", nargs="+", default=["sable"])
    parser.add_argument("--agents", nargs="+", type=int, default=[26, 260])
    parser.add_argument("--compile", choices=("never", "always"), default="never")
    args = parser.parse_args()
    results = ResultWriter("many_agents", save=args.save)
    for algorithm in args.algorithms:
        figures: list[float] = []
        for n_agents in args.agents:
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                job = pool.submit(measure_megabytes, algorithm, n_agents, args.compile)
                figures.append(job.result())
            way = "eager" if args.compile == "never" else "compiled"
            results.add(
                f"`{algorithm}`, {way}, {n_agents} agents",
                megabytes=figures[-1],
                relative_memory=figures[-1] / figures[0],
            )


if __name__ == "__main__":
    main()
