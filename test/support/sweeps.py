"""Starting and watching sweeps in other processes."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest

TEST = Path(__file__).parents[1]
TOY = [
    "model.num_cells=[8]",
    "critic_model.num_cells=[8]",
    *(
        f"experiment.{setting}"
        for setting in [
            "max_n_iters=6",
            "on_policy_n_envs_per_worker=2",
            "on_policy_collected_frames_per_batch=12",
            "on_policy_minibatch_size=6",
            "on_policy_n_minibatch_iters=2",
            "off_policy_n_envs_per_worker=2",
            "off_policy_collected_frames_per_batch=12",
            "off_policy_train_batch_size=6",
            "off_policy_n_optimizer_steps=2",
            "lr=0.01",
            "evaluation_interval=24",
            "evaluation_episodes=2",
            "render=false",
        ]
    ),
]


class InProcessPool:
    """A pool that trains in this process, which saves the seconds that a worker takes to start."""

    def __init__(self, jobs, workers, gpus_per_run):
        self.size, self.memory_shares = 1, {"cpu": 1.0, "cuda": 1.0}

    def submit(self, job, group):
        from benchmarl.benchmark.group import run_group  # Some users of this file need no torch.

        future = Future()
        future.set_result(run_group(group))
        return future

    def close(self):
        pass


def start(*arguments, log="sweep.log", command="sweep"):
    """Start a sweep or a study in a process group of its own, as a terminal does."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TEST)]))
    with open(log, "a") as file:
        return subprocess.Popen(
            [sys.executable, "-m", "benchmarl", command, *arguments],
            env={**os.environ, "PYTHONPATH": paths},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )


def disturb_on_ray(*arguments):
    """Run `ray_cluster.py` with these arguments, where it can reach nothing but loopback."""
    isolated = ["unshare", "--net", "--map-root-user"]
    is_possible = shutil.which("unshare") and shutil.which("ip")
    if not is_possible or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    script = [*isolated, sys.executable, TEST / "support" / "ray_cluster.py", *arguments]
    variables = {**os.environ, "PYTHONPATH": str(TEST)}
    ended = subprocess.run(script, capture_output=True, text=True, env=variables)
    assert ended.returncode == 0, ended.stderr


def wait_for(condition, process, log="sweep.log"):
    """Poll `condition` and return its first true value. Fail if `process` ends before that."""
    deadline = time.monotonic() + 600
    while not (found := condition()):
        assert process.poll() is None, Path(log).read_text()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def held_workers():
    """Return the worker processes that the `Gate` callback is holding."""
    pids = [int(path.suffix[1:]) for path in Path().glob("held.*")]
    alive = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
