"""Learn vmas/balance from a narrow recording, with and without CQL or TD3+BC's term.

    python benchmarks/offline.py [FOLDER] [--algorithms qmix masac] [--seeds 0 1 2]

A MAPPO teacher trains briefly, and 300 of its episodes are recorded without exploration. There is
one recording with discrete actions, and one with continuous ones. Running the same command again
resumes it.
"""

import statistics
import subprocess
import sys
from pathlib import Path

from result_files import ResultWriter, make_parser
from tensordict import TensorDict

from benchmarl.data.offline.format import find_parts
from benchmarl.storage.status_files import Status

TEACHER_FRAMES, FRAMES = 200_000, 80_000
# Each algorithm's kind of action, and its option for offline data.
SETTINGS = {
    "iql": ("discrete", "cql_weight=1"),
    "qmix": ("discrete", "cql_weight=1"),
    "masac": ("continuous", "cql_weight=1"),
    "matd3": ("continuous", "bc_weight=0.4"),
}


def call(folder: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "benchmarl", *arguments], cwd=folder, check=True)


def train(folder: Path, name: str, actions: str, *overrides: str) -> float:
    """Train or resume one run, and return the mean return of its final policy."""
    if not Status.read(folder / name).is_concluded:
        call(
            folder,
            *("run", "task=vmas/balance", "preset=tuned", f"experiment.run_name={name}"),
            f"experiment.prefer_continuous_actions={actions == 'continuous'}",
            *overrides,
        )
    return statistics.fmean(Status.read(folder / name).final_evaluation["return"])


def record(folder: Path, actions: str) -> float:
    """Make the recording with this kind of action unless it exists, and return its mean return."""
    if not (folder / actions).exists():
        teacher = f"teacher_{actions}"
        budget = f"experiment.max_n_frames={TEACHER_FRAMES}"
        train(folder, teacher, actions, "algorithm=mappo", "seed=100", budget)
        call(folder, "evaluate", teacher, "--episodes", "300", "--record", actions)
    parts = [TensorDict.load_memmap(part)["next"] for part in find_parts(folder / actions)]
    total = sum(part["agents", "reward"].mean(-2).sum().item() for part in parts)
    return total / sum(part["done"].sum().item() for part in parts)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("outputs/offline"))
    parser.add_argument("--algorithms", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    results = ResultWriter("offline", save=args.save)
    for algorithm in args.algorithms:
        actions, option = SETTINGS[algorithm]
        recorded = record(args.folder, actions)
        shared = [
            f"algorithm={algorithm}",
            f"experiment.offline_data={actions}",
            f"experiment.max_n_frames={FRAMES}",
        ]
        figures = {}
        for kind, extra in {"plain": [], "offline": [f"algorithm.{option}"]}.items():
            figures[f"{kind}_returns"] = [
                train(args.folder, f"{algorithm}_{kind}_{s}", actions, f"seed={s}", *shared, *extra)
                for s in args.seeds
            ]
        results.add(f"`{algorithm}`, `{option}`", recorded=recorded, **figures)


if __name__ == "__main__":
    main()
