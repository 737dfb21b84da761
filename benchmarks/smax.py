"""Time MAPPO on SMAX 2s3z against a pure JAX loop with the same networks and settings.

    python benchmarks/smax.py [--parts gru mlp start] [--pairs 6]

The sizes are those of JaxMARL's MAPPO: 128 environments, 128 steps, and 4 epochs of 4 minibatches.
`gru` has its layers too, and `mlp` has two layers of 128 units, beside which collection weighs
more. Our iterations alternate with those of `jaxmarl_mappo.py`, so that the machine's drift
cancels. `start` times the start-up with MLPs, with an empty cache and a filled one. Use an idle
machine.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from result_files import ResultWriter, make_parser
from timing import WARM_UP_ITERATIONS, time_compiled
from torch import nn
from workloads import make_size_overrides

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import SmaxTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig

MAP, ENVS, FRAMES, EPOCHS, MINIBATCH = "2s3z", 128, 128 * 128, 4, 32 * 128
MODELS = {
    "gru": GruConfig(input_layer=True, mlp_num_cells=[128], mlp_activation_class=nn.ReLU),
    "mlp": MlpConfig([128, 128], activation_class=nn.ReLU),
}
ALGORITHM = MappoConfig(lmbda=0.95, critic_coef=0.5, clip_value=0.2, normalize_advantages=True)
SETTINGS = {
    "gamma": 0.99,
    "lr": 2e-3,
    "adam_eps": 1e-5,
    "clip_grad_val": 0.25,
    "on_policy_n_envs_per_worker": ENVS,
    "on_policy_collected_frames_per_batch": FRAMES,
    "on_policy_n_minibatch_iters": EPOCHS,
    "on_policy_minibatch_size": MINIBATCH,
    "compile": "always",
    "loggers": ["csv"],
    "evaluation": False,
    "render": False,
    "checkpoint_at_end": False,
}


def time_iterations(model: str, pairs: int) -> dict[str, float]:
    """Alternate between our iterations and the JAX loop's, and return the figures of a row."""
    command = [sys.executable, Path(__file__).with_name("jaxmarl_mappo.py"), MAP, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, **pipes) as jax_loop:
        config = ExperimentConfig(**SETTINGS, save_folder=folder)
        task = SmaxTask[MAP.upper()].get_from_yaml()
        with contextlib.closing(Experiment(task, ALGORITHM, MODELS[model], 0, config)) as run:
            for _ in range(WARM_UP_ITERATIONS + pairs):
                start = time.perf_counter()
                run.step()
                ours.append(time.perf_counter() - start)
                print(file=jax_loop.stdin, flush=True)
                # JaxMARL prints lines of its own.
                replies = (line for line in jax_loop.stdout if line.startswith("seconds"))
                if (reply := next(replies, None)) is None:
                    sys.exit("The JAX loop has failed.")
                theirs.append(float(reply.split()[1]))
            if "eager" in run.compile_report():
                sys.exit(f"{model} was not compiled:\n{run.compile_report()}")
    ours, theirs = ours[WARM_UP_ITERATIONS:], theirs[WARM_UP_ITERATIONS:]
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return {
        "frames_per_second": FRAMES / statistics.mean(ours),
        "jax_frames_per_second": FRAMES / statistics.mean(theirs),
        "ratio": sum(ours) / sum(theirs),
        "ratio_min": min(ratios),
        "ratio_max": max(ratios),
    }


def time_starts() -> dict[str, float]:
    """Return the start-up time of the `mlp` workload's command, first with an empty cache."""
    overrides = [
        "algorithm=mappo",
        f"task=smax/{MAP}",
        *(f"{role}.num_cells=[128,128]" for role in ("model", "critic_model")),
        *make_size_overrides(ENVS, FRAMES, EPOCHS, MINIBATCH),
    ]
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, BENCHMARL_CACHE_DIR=cache),
    ):
        names = "cold_start_seconds", "warm_start_seconds"
        return {name: time_compiled(overrides, 2).startup_seconds for name in names}


def main() -> None:
    parser = make_parser(__doc__)
    parts = [*MODELS, "start"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--pairs", type=int, default=6, help="how often the two alternate")
    args = parser.parse_args()
    results = ResultWriter("smax", save=args.save)
    for part in args.parts:
        if part == "start":
            results.add("MLP, start-up", **time_starts())
        else:
            results.add(part.upper(), **time_iterations(part, args.pairs))


if __name__ == "__main__":
    main()
