"""Train on vmas/balance, or Rainbow and IQN on CartPole, and print the evaluation returns.

    python benchmarks/learning.py [FOLDER] [--algorithms mappo masac maddpg qmix] [--seeds 0 1 2]

MAPPO has all defaults, and so has mappo_bfloat16 but for its precision. A processor without
bfloat16 would compute that one in float32, so there its rounding is emulated, slowly.
Typing the command again resumes it.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

from timing import returns_by_frames

_OFF_POLICY = [
    "experiment.max_n_frames=150000",
    "experiment.evaluation_interval=30000",
    "experiment.gamma=0.9",
    "experiment.lr=5e-4",
    "experiment.normalize_observations=true",
    "experiment.off_policy_n_envs_per_worker=60",
    "experiment.off_policy_n_optimizer_steps=500",
    "experiment.exploration_anneal_frames=100000",
    "experiment.compile=always",
    "model.num_cells=[128,128]",
    "critic_model.num_cells=[128,128]",
]
_ON_POLICY = ["experiment.max_n_frames=240000", "experiment.evaluation_interval=60000"]
_SMALL = ["model.num_cells=[64,64]", "critic_model.num_cells=[64,64]"]
_FRESH = [
    "experiment.max_n_frames=240000",
    "experiment.evaluation_interval=60000",
    "experiment.gamma=0.9",
    "experiment.normalize_observations=true",
    "experiment.on_policy_n_envs_per_worker=60",
    "experiment.compile=always",
]
_CARTPOLE = [
    "task=gymnasium/cartpole",
    "experiment.max_n_frames=60000",
    "experiment.evaluation_interval=20000",
    "experiment.lr=1e-3",
    "experiment.lr_schedule=linear",
    "experiment.polyak_tau=0.02",
    "experiment.normalize_observations=true",
    "experiment.off_policy_collected_frames_per_batch=500",
    "experiment.off_policy_n_optimizer_steps=125",
    "experiment.off_policy_train_batch_size=64",
    "experiment.compile=always",
    "model.num_cells=[64]",
    "algorithm.hidden_size=64",
    "algorithm.n_step=5",
]
SETTINGS = {
    "mappo": _ON_POLICY,
    "mappo_bfloat16": [*_ON_POLICY, "experiment.precision=bfloat16"],
    "masac": [*_OFF_POLICY, "algorithm.alpha_init=0.1"],
    "maddpg": _OFF_POLICY,
    "qmix": [*_OFF_POLICY, "algorithm.double_q=true", "algorithm.n_step=3"],
    "ia2c": [*_FRESH, *_SMALL],
    "maa2c": [*_FRESH, *_SMALL],
    "happo": [*_FRESH, *_SMALL],
    "mat": _FRESH,
    "pqn_vdn": [*_FRESH, *_SMALL],
    "matd3": [
        *_OFF_POLICY,
        "experiment.lr=1e-3",
        "experiment.polyak_tau=0.02",
        "experiment.exploration_eps_end=0.2",
        "algorithm.target_noise=0.1",
    ],
    "qplex": [*_OFF_POLICY, "algorithm.n_step=3"],
    "rainbow": [*_CARTPOLE, "algorithm.v_min=0", "algorithm.v_max=100"],
    "iqn": _CARTPOLE,
}


def train(folder: Path, setting: str, seed: int) -> dict[int, float]:
    name, algorithm = f"{setting}_seed{seed}", setting.removesuffix("_bfloat16")
    overrides = [
        f"algorithm={algorithm}",
        "task=vmas/balance",
        f"seed={seed}",
        *SETTINGS[setting],
        "experiment.evaluation_episodes=200",
        "experiment.render=false",
        f"experiment.run_name={name}",
    ]
    environment = {
        **os.environ,
        "CXX": f"{os.environ.get('CXX', 'g++')} -DEMULATE_BFLOAT16",
        "BENCHMARL_CACHE_DIR": "cache",
    }
    command = [sys.executable, "-m", "benchmarl.run", *overrides]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return returns_by_frames(folder / name / f"{name}.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/learning"))
    parser.add_argument("--algorithms", nargs="+", choices=SETTINGS, default=["mappo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = ["| Algorithm | Frames | Mean | By seed |", "|---|---|---|---|"]
    for algorithm in arguments.algorithms:
        curves = [train(arguments.folder, algorithm, seed) for seed in arguments.seeds]
        for frames in list(curves[0])[1:]:
            returns = [curve[frames] for curve in curves]
            seeds = ", ".join(f"{value:.1f}" for value in returns)
            rows.append(f"| {algorithm} | {frames:,} | {statistics.mean(returns):.1f} | {seeds} |")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
