"""Train on vmas/balance, and print the evaluation returns.

    python benchmarks/learning.py [FOLDER] [--algorithms mappo masac maddpg qmix] [--seeds 0 1 2]

MAPPO has all defaults. Typing the command again resumes it.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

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
SETTINGS = {
    "mappo": ["experiment.max_n_frames=240000", "experiment.evaluation_interval=60000"],
    "masac": [*_OFF_POLICY, "algorithm.alpha_init=0.1"],
    "maddpg": _OFF_POLICY,
    "qmix": [*_OFF_POLICY, "algorithm.double_q=true", "algorithm.n_step=3"],
}


def train(folder: Path, algorithm: str, seed: int) -> dict[int, float]:
    name = f"{algorithm}_seed{seed}"
    overrides = [
        f"algorithm={algorithm}",
        "task=vmas/balance",
        f"seed={seed}",
        *SETTINGS[algorithm],
        "experiment.evaluation_episodes=200",
        "experiment.render=false",
        f"experiment.run_name={name}",
    ]
    subprocess.run([sys.executable, "-m", "benchmarl.run", *overrides], cwd=folder, check=True)
    results = json.loads((folder / name / f"{name}.json").read_text())
    points = results["vmas"]["balance"][algorithm][f"seed_{seed}"].values()
    return {p["step_count"]: statistics.mean(p["return"]) for p in points if "step_count" in p}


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
