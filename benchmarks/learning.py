"""Train on vmas/balance, or Rainbow and IQN on CartPole, and record the evaluation returns.

    python benchmarks/learning.py [FOLDER] [--algorithms mappo happo qplex] [--seeds 0 1 2]

mappo uses the default settings, and mappo_bfloat16 changes only the precision. A processor without
bfloat16 would compute in float32, so there the script emulates bfloat16's rounding, which is slow.
Running the same command again resumes it.

communication is IPPO with that model. IPPO, MASAC, QMIX and IQL are not here, since
`fine_tuned/reference` has their results.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from result_files import ResultWriter, make_parser
from timing import read_returns

# A run has learned once it beats VMAS's heuristic policy on balance, or nearly solves CartPole.
BALANCE_THRESHOLD, CARTPOLE_THRESHOLD = 13, 450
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
_DEFAULTS = ["experiment.max_n_frames=240000", "experiment.evaluation_interval=60000"]
_SMALL = ["model.num_cells=[64,64]", "critic_model.num_cells=[64,64]"]
_ON_POLICY = [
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
    "mappo": _DEFAULTS,
    "mappo_bfloat16": [*_DEFAULTS, "experiment.precision=bfloat16"],
    "ia2c": [*_ON_POLICY, *_SMALL],
    "maa2c": [*_ON_POLICY, *_SMALL],
    "happo": [*_ON_POLICY, *_SMALL],
    "mat": _ON_POLICY,
    "sable": _ON_POLICY,
    "pqn_vdn": [*_ON_POLICY, *_SMALL],
    "communication": [*_ON_POLICY, "algorithm=ippo", "model=layers/communication", _SMALL[1]],
    "maddpg": [*_OFF_POLICY, "experiment.polyak_tau=0.05"],
    "matd3": [
        *_OFF_POLICY,
        "experiment.lr=1e-3",
        "experiment.polyak_tau=0.05",
        "experiment.exploration_eps_end=0.2",
        "algorithm.target_noise=0.1",
    ],
    "qplex": [*_OFF_POLICY, "algorithm.n_step=3"],
    "wqmix": [*_OFF_POLICY, "algorithm.n_step=3"],
    "facmac": [
        *_OFF_POLICY,
        "experiment.lr=1e-3",
        "experiment.polyak_tau=0.02",
        "experiment.exploration_eps_end=0.2",
    ],
    "hasac": [*_OFF_POLICY, "experiment.lr=1e-3", "experiment.polyak_tau=0.02"],
    "rainbow": [*_CARTPOLE, "algorithm.v_min=0", "algorithm.v_max=100"],
    "iqn": _CARTPOLE,
}


def train(folder: Path, setting: str, seed: int) -> dict[int, float]:
    """Train or resume one run, and return its evaluation returns by frame count."""
    name, algorithm = f"{setting}_seed{seed}", setting.removesuffix("_bfloat16")
    overrides = [
        *([] if algorithm == "communication" else [f"algorithm={algorithm}"]),
        "task=vmas/balance",
        f"seed={seed}",
        *SETTINGS[setting],
        "experiment.evaluation_episodes=200",
        "experiment.render=false",
        f"experiment.run_name={name}",
    ]
    environ = {
        **os.environ,
        "CXX": f"{os.environ.get('CXX', 'g++')} -DEMULATE_BFLOAT16",
        "BENCHMARL_CACHE_DIR": "cache",
    }
    command = [sys.executable, "-m", "benchmarl.run", *overrides]
    subprocess.run(command, cwd=folder, env=environ, check=True)
    return read_returns(folder / name / f"{name}.json")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/learning"))
    parser.add_argument("--algorithms", nargs="+", choices=SETTINGS, default=["mappo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    results = ResultWriter("learning", save=args.save)
    for name in args.algorithms:
        curves = [train(args.folder, name, seed) for seed in args.seeds]
        means = {frames: statistics.fmean(c[frames] for c in curves) for frames in curves[0]}
        threshold = CARTPOLE_THRESHOLD if _CARTPOLE[0] in SETTINGS[name] else BALANCE_THRESHOLD
        end = max(means)
        figures = {"frames": end, "mean_return": means[end], "returns": [c[end] for c in curves]}
        if passing := [frames for frames, mean in means.items() if mean > threshold]:
            figures["frames_to_threshold"] = min(passing)
        results.add(f"`{name}`", **figures)


if __name__ == "__main__":
    main()
