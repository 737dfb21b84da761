"""The hint that a run on the CPU would probably be faster on a GPU that is idle.

The thresholds are estimates from the amount of arithmetic, and not measurements. The GPUs are read
from `nvidia-smi`, in another process, since asking torch could initialize CUDA in this one.
"""

from __future__ import annotations

import os
import subprocess

from benchmarl.environments.simulator import TensorSimulator
from benchmarl.experiment.parts import RunParts
from benchmarl.formatting import log_message
from benchmarl.models import Cnn
from benchmarl.run_spec import RunSpec
from benchmarl.training.learner import Learner

# This counts weights times the rows of a minibatch. Each takes six operations, so an update takes
# tens of milliseconds on a CPU, which is far more than launching its kernels on a GPU.
MIN_PRODUCTS_PER_UPDATE = 10**9
MIN_ENVS = 1_000
# A GPU that only drives a screen stays below both.
MAX_IDLE_PERCENT = 10
MAX_IDLE_MEMORY_SHARE = 0.2
_QUERY = "--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total,name"
_QUERY_SECONDS = 5


def mention_idle_gpu(run: RunSpec, parts: RunParts) -> None:
    """Print one line if the user has chosen no device, the run is large, and a GPU is idle."""
    config = run.config
    has_chosen = any(map(config.is_set, ("device", "sampling_device", "train_device")))
    if has_chosen or not config.is_worth_compiling(run.on_policy):
        return
    is_in_torch = isinstance(parts.collector.stepper.simulator, TensorSimulator)
    if is_in_torch and (n_envs := config.n_envs_per_worker(run.on_policy)) >= MIN_ENVS:
        reason = f"{n_envs:,} environments"
    elif any(isinstance(module, Cnn) for module in parts.policies.joint.modules()):
        reason = "convolutions"
    elif max(map(_count_products, parts.learners.values())) >= MIN_PRODUCTS_PER_UPDATE:
        reason = "updates this large"
    else:
        return
    if gpu := find_idle_gpu():
        device, name = gpu
        log_message(
            f"This run is on the CPU, and a GPU is idle ({name}). With {reason}, "
            f"experiment.{'device' if is_in_torch else 'train_device'}={device} is likely to be "
            "faster. That is an estimate from the run's sizes. experiment.device=cpu hides it."
        )


def _count_products(learner: Learner) -> int:
    """Return a group's trained weights times the rows that an update passes through them."""
    algorithm, config = learner.algorithm, learner.algorithm.experiment_config
    frames = config.train_minibatch_size(algorithm.on_policy)
    if config.episodes.enabled:
        episodes = config.episodes.batch_size
        episodes = config.n_envs_per_worker(True) if algorithm.on_policy else episodes
        frames = episodes * algorithm.experiment.max_steps
    elif algorithm.on_policy:
        frames = min(frames, config.frames_per_batch(True))
    agents = len(algorithm.group_map[learner.group]) if config.share_policy_params else 1
    groups = (group for each in learner.optimizers.values() for group in each.param_groups)
    return frames * agents * sum(weight.numel() for group in groups for weight in group["params"])


def find_idle_gpu() -> tuple[str, str] | None:
    """Return the torch device and the name of a GPU that is visible and idle, if there is one."""
    try:
        command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
        answer = subprocess.run(command, capture_output=True, timeout=_QUERY_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    rows = [line.split(", ", 5) for line in answer.stdout.decode(errors="replace").splitlines()]
    rows = [row for row in rows if len(row) == 6]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(row[0] for row in rows))
    for place, entry in enumerate(map(str.strip, visible.split(","))):
        is_uuid = entry.startswith("GPU-")
        found = [row for row in rows if (row[1].startswith(entry) if is_uuid else row[0] == entry)]
        if not found:  # CUDA also ignores the list from its first invalid entry on.
            break
        _, _, *amounts, name = found[0]
        if all(map(str.isdecimal, amounts)):  # A GPU may answer "[N/A]".
            percent, used, total = map(int, amounts)
            if percent <= MAX_IDLE_PERCENT and used <= MAX_IDLE_MEMORY_SHARE * total:
                return f"cuda:{place}" if place else "cuda", name
    return None
