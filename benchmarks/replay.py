"""Measure replay's bytes a frame beside BenchMARL 1.5.2's, and the memory that saving takes.

    python benchmarks/replay.py

Each side fills a buffer on vmas/balance. Its size is that of the tensors in its checkpoint.
"""

import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import torch
from timing import QUIET, peer

from benchmarl.algorithms import QmixConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig

FRAMES = 18_000


def tensor_bytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(tensor_bytes, value.values()))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def bytes_a_frame(python: str | Path, algorithm: str) -> float:
    overrides = [
        f"algorithm={algorithm}",
        "task=vmas/balance",
        *(override for override in QUIET if "checkpoint" not in override),
        "experiment.checkpoint_at_end=true",
        "experiment.off_policy_n_optimizer_steps=1",
        f"experiment.off_policy_memory_size={FRAMES}",
        f"experiment.max_n_frames={FRAMES}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", "benchmarl.run", *overrides]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        checkpoint = torch.load(next(Path(folder).rglob("checkpoint_*.pt")), weights_only=True)
    return tensor_bytes(checkpoint["buffer_agents"]) / FRAMES


def saving_overhead() -> tuple[int, int]:
    """The bytes of a full default buffer, and how far resident memory rises while it is saved."""
    with tempfile.TemporaryDirectory() as folder:
        config = ExperimentConfig(
            off_policy_n_optimizer_steps=1, evaluation=False, compile="never", save_folder=folder
        )
        run = Experiment(VmasTask.BALANCE.get_from_yaml(), QmixConfig(), MlpConfig(), 0, config)
        run.step()
        buffer, process = run.replay_buffers["agents"], psutil.Process()
        batch = buffer[:]
        while len(buffer) < config.off_policy_memory_size:
            buffer.extend(batch)
        before = peak = process.memory_info().rss
        saver = threading.Thread(target=run.save_checkpoint)
        saver.start()
        while saver.is_alive():
            peak = max(peak, process.memory_info().rss)
        run.close()
    return buffer.storage.nbytes, peak - before


def main() -> None:
    print("| Algorithm | Peer, bytes | Ours, bytes | Ratio |\n|---|---|---|---|")
    for algorithm in ("masac", "qmix", "maddpg"):
        theirs, ours = (bytes_a_frame(python, algorithm) for python in (peer(), sys.executable))
        print(f"| {algorithm} | {theirs:.0f} | {ours:.0f} | {ours / theirs:.2f} |", flush=True)
    size, rise = saving_overhead()
    print(f"Saving a buffer of {size / 1e6:.0f} MB raises resident memory by {rise / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
