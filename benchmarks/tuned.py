"""Measure how soon MAPPO learns with `preset=tuned`, in seconds from the command's launch.

    python benchmarks/tuned.py balance [--seeds 0 1 2]
    python benchmarks/tuned.py navigation sampling [--seeds 0]

On balance, it times how long a return of 50 takes, against BenchMARL 1.5.2. On other tasks, it
compares the preset's best return within 2 minutes with that of the defaults within 10 minutes.
Every evaluation has 200 episodes.
"""

import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from result_files import ResultWriter, make_parser
from tables import TUNED_COLD, TUNED_WARM, UPSTREAM_DEFAULTS, UPSTREAM_TUNED
from timing import ensure_upstream, read_returns

from benchmarl.configuration.presets import TaskPreset
from benchmarl.errors import RecordError
from benchmarl.storage.run_identity import to_canonical_json

TARGET_RETURN = 50
TIMEOUT_SECONDS = 1800
TUNED = "preset=tuned"
# These intervals are short enough to time the target, and are multiples of the batch sizes.
TUNED_INTERVAL = "experiment.evaluation_interval=40000"
DEFAULT_INTERVAL = "experiment.evaluation_interval=24000"
LONG_INTERVAL = "experiment.evaluation_interval=60000"
UPSTREAM_FIELDS = ("gamma", "lr", "lmbda", "clip_epsilon", "scale_mapping", "use_tanh_normal")


class TimedEvaluation(NamedTuple):
    """An evaluation, with the time from the command's launch until it appeared."""

    seconds: float
    frames: int
    mean_return: float


def follow_evaluations(
    python: str | Path, overrides: list[str], max_seconds: float, cache: str = "cache"
) -> Iterator[TimedEvaluation]:
    """Train MAPPO, and yield each evaluation when it appears in the run's JSON file.

    A relative `cache` lies in a new temporary folder, so by default the cache is cold.
    """
    command = [python, "-m", "benchmarl.run", "algorithm=mappo", *overrides]
    command += ["experiment.evaluation_episodes=200", "experiment.loggers=[csv]"]
    command.append("experiment.render=false")
    print(*command, file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        environ = os.environ | {"PYTHONPATH": "", "BENCHMARL_CACHE_DIR": str(Path(folder, cache))}
        start, n_seen, is_running = time.perf_counter(), 0, True
        process = subprocess.Popen(command, cwd=folder, env=environ, stdout=log, stderr=log)
        try:
            while is_running and (seconds := time.perf_counter() - start) < max_seconds:
                is_running = process.poll() is None
                for frames, mean_return in _read_evaluations(folder)[n_seen:]:
                    n_seen += 1
                    print(f"{seconds:.1f} s, {frames:,} frames: {mean_return:.4g}", file=sys.stderr)
                    yield TimedEvaluation(seconds, frames, mean_return)
                time.sleep(0.2 + seconds / 500)  # Polling uses the cores that are being timed.
            if process.returncode:
                output = Path(log.name).read_text(encoding="utf-8", errors="replace")
                sys.exit(f"{command} failed:\n{output}")
        finally:
            process.kill()
            process.wait()


def _read_evaluations(folder: str) -> list[tuple[int, float]]:
    # The file may not exist yet, or may be half written.
    with contextlib.suppress(StopIteration, ValueError, RecordError):
        return [*read_returns(next(Path(folder).glob("outputs/*/*/*/*.json"))).items()]
    return []


def time_target(python: str | Path, overrides: list[str], cache: str = "cache") -> float:
    """Return the seconds until an evaluation reaches the target, or infinity after the timeout."""
    with contextlib.closing(follow_evaluations(python, overrides, TIMEOUT_SECONDS, cache)) as seen:
        return next((each.seconds for each in seen if each.mean_return >= TARGET_RETURN), math.inf)


def find_best_return(max_seconds: float, overrides: list[str]) -> float:
    evaluations = follow_evaluations(sys.executable, overrides, max_seconds)
    return max(each.mean_return for each in evaluations)


def make_upstream_overrides() -> list[str]:
    """Return those of the preset's settings that BenchMARL has."""
    return [
        f"{key}={to_canonical_json(value)}"
        for key, value in TaskPreset("tuned", "vmas").read("mappo").items()
        if key.partition(".")[2] in UPSTREAM_FIELDS
        or "on_policy" in key
        or key.endswith("num_cells")
    ]


def compare_times(seeds: list[int], results: ResultWriter) -> None:
    """Time the target return on balance, in both libraries."""
    labels = UPSTREAM_DEFAULTS, UPSTREAM_TUNED, TUNED_COLD, TUNED_WARM
    seconds: dict[str, list[float]] = {label: [] for label in labels}
    for seed in seeds:
        task, upstream = ["task=vmas/balance", f"seed={seed}"], ensure_upstream()
        with tempfile.TemporaryDirectory() as cache:
            for label in (TUNED_COLD, TUNED_WARM):
                overrides = [*task, TUNED, TUNED_INTERVAL]
                seconds[label].append(time_target(sys.executable, overrides, cache))
        seconds[UPSTREAM_DEFAULTS].append(time_target(upstream, [*task, DEFAULT_INTERVAL]))
        overrides = [*task, *make_upstream_overrides(), TUNED_INTERVAL]
        seconds[UPSTREAM_TUNED].append(time_target(upstream, overrides))
    for label, by_seed in seconds.items():
        median = statistics.median(by_seed)
        speedup = statistics.median(seconds[UPSTREAM_DEFAULTS]) / median
        results.add(label, median_seconds=median, seconds=by_seed, speedup=speedup)


def compare_returns(task: str, seeds: list[int], results: ResultWriter) -> None:
    """Compare the best returns that the preset and the defaults reach within their time limits."""
    tuned, default = [], []
    for seed in seeds:
        # Both get the same episodes: on navigation, start positions matter more than the policy.
        overrides = [f"task=vmas/{task}", f"seed={seed}", "experiment.evaluation_static=true"]
        tuned.append(find_best_return(120, [*overrides, TUNED]))
        default.append(find_best_return(600, [*overrides, LONG_INTERVAL]))
    results.add(f"`{task}`", tuned_returns=tuned, default_returns=default)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="VMAS tasks, such as balance")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for task in args.tasks:
        if task == "balance":
            compare_times(args.seeds, ResultWriter("tuned_time", save=args.save))
        else:
            compare_returns(task, args.seeds, ResultWriter("tuned_return", save=args.save))


if __name__ == "__main__":
    main()
