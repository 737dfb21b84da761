"""Time collection on PettingZoo's simple_spread with 10 copies, beside the bare simulator.

    python benchmarks/unbatched.py [--pairs 40] [--no-peer]

The bare simulator steps and resets 10 copies with actions that were drawn before. It does
not compute the state that MAPPO's critic reads. The two take turns, an episode each, so that
a machine's drift cancels. Use a quiet machine.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
from mpe2 import simple_spread_v4
from timing import measure, peer, print_row

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import PettingZooTask, TaskClass, from_pettingzoo
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

COPIES, EPISODE = 10, 100
KEYWORDS = {"max_cycles": EPISODE, "continuous_actions": True}
# The last release in which the peer finds the particle games.
PEERS_PETTINGZOO = "pettingzoo[mpe]==1.24.3"
PEERS_COMMAND = [
    "algorithm=mappo",
    "task=pettingzoo/simple_spread",
    f"experiment.on_policy_collected_frames_per_batch={COPIES * EPISODE}",
    "experiment.on_policy_n_minibatch_iters=1",  # Updates are not timed.
]


def bare_simulator() -> Callable[[], None]:
    envs = [simple_spread_v4.parallel_env(**KEYWORDS) for _ in range(COPIES)]
    agents = envs[0].possible_agents
    draws = np.random.default_rng(0).random((EPISODE, len(agents), 5), np.float32)
    actions = [dict(zip(agents, draw, strict=True)) for draw in draws]

    def play() -> None:
        for seed, env in enumerate(envs):
            env.reset(seed=seed)
        for action in actions:
            for env in envs:
                env.step(action)

    return play


@contextlib.contextmanager
def collection(task: TaskClass, **settings: object) -> Iterator[Callable[[], object]]:
    with tempfile.TemporaryDirectory() as folder:
        frames = {"on_policy_collected_frames_per_batch": COPIES * EPISODE}
        config = ExperimentConfig(save_folder=folder, evaluation=False, **frames, **settings)
        run = Experiment(task, MappoConfig(), MlpConfig.get_from_yaml(), 0, config)
        with contextlib.closing(run):
            run.collector.collect()  # It compiles.
            yield run.collector.collect


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def print_ratios(name: str, ratios: list[float]) -> None:
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    print_row(name, f"{median:.2f} ({low:.2f} to {high:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    bare, task = bare_simulator(), PettingZooTask.SIMPLE_SPREAD.get_from_yaml()
    own = from_pettingzoo(simple_spread_v4.parallel_env, **KEYWORDS)
    ways = {
        "Compiled": collection(task, compile="always"),
        "With 2 workers": collection(
            task, compile="always", parallel_collection=True, num_threads=2
        ),
        "As a user's own environment": collection(own, compile="always"),
        "Not compiled": collection(task, compile="never"),
    }
    print_row("Collection", "Times the bare simulator's: median (quartiles)", is_header=True)
    for name, way in ways.items():
        with way as collect:
            print_ratios(name, [seconds(collect) / seconds(bare) for _ in range(arguments.pairs)])
    if not arguments.no_peer:
        subprocess.run([peer(), "-m", "pip", "install", "--quiet", PEERS_PETTINGZOO], check=True)
        times = (measure(peer(), PEERS_COMMAND, 2).collecting for _ in range(5))
        print_ratios("The peer", [theirs / seconds(bare) for theirs in times])


if __name__ == "__main__":
    main()
