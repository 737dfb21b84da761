"""Train MAPPO on vmas/balance with all defaults, and print the evaluation returns.

    python benchmarks/learning.py [FOLDER] [--seeds 0 1 2]

Typing the command again resumes it.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

# BenchMARL 1.5.2's mean over 3 seeds, by frames.
PEER = {60_000: 30, 120_000: 44, 240_000: 50}


def train(folder: Path, seed: int) -> dict[int, float]:
    name = f"seed{seed}"
    overrides = [
        "algorithm=mappo",
        "task=vmas/balance",
        f"seed={seed}",
        f"experiment.max_n_frames={max(PEER)}",
        f"experiment.evaluation_interval={min(PEER)}",
        "experiment.evaluation_episodes=200",
        f"experiment.run_name={name}",
    ]
    subprocess.run([sys.executable, "-m", "benchmarl.run", *overrides], cwd=folder, check=True)
    results = json.loads((folder / name / f"{name}.json").read_text())
    points = results["vmas"]["balance"]["mappo"][f"seed_{seed}"].values()
    return {p["step_count"]: statistics.mean(p["return"]) for p in points if "step_count" in p}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/learning"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    curves = [train(arguments.folder, seed) for seed in arguments.seeds]
    print("| Frames | Peer, mean | Ours, mean | Ours, by seed |\n|---|---|---|---|")
    for frames, peer in PEER.items():
        returns = [curve[frames] for curve in curves]
        seeds = ", ".join(f"{value:.1f}" for value in returns)
        print(f"| {frames:,} | {peer} | {statistics.mean(returns):.1f} | {seeds} |")


if __name__ == "__main__":
    main()
