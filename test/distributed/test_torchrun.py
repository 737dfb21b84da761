"""The command under torchrun: its sockets, what it refuses, and ranks that die."""

import collections
import contextlib
import os
import random
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from benchmarl.algorithms import MappoConfig
from benchmarl.benchmark import Benchmark
from benchmarl.cli.commands import main
from benchmarl.environments import GamesTask
from benchmarl.errors import ConfigError
from benchmarl.experiment import ExperimentConfig, requeue
from benchmarl.models import MlpConfig
from benchmarl.monitoring.console import ONE_MACHINE, format_resume_command
from support.helpers import ROOT, TINY_COMMAND, assert_same, outcome, trained
from support.ranks import TEST, list_processes, start_ranks, torchrun

LOST = "another rank has ended or does not answer"


@pytest.fixture
def under_torchrun(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "command",
    [
        ["sweep", *TINY_COMMAND],
        ["sweep", *TINY_COMMAND, "seed=0,1", "--together=2"],
        ["tune", *TINY_COMMAND],
        ["run", "-m", *TINY_COMMAND, "seed=0,1"],
        ["evaluate", "run"],
    ],
)
def test_commands_for_several_runs_are_refused(under_torchrun, command):
    with pytest.raises(SystemExit, match="does not run under torchrun, whose 2 processes"):
        main(command)
    assert not list(Path().iterdir())


def test_a_benchmark_is_refused(under_torchrun):
    tasks = [GamesTask.MATRIX.get_from_yaml()]
    with pytest.raises(ConfigError, match="A sweep does not run under torchrun"):
        Benchmark([MappoConfig()], MlpConfig(), tasks, {0}, ExperimentConfig()).run()


def test_a_schedulers_world_size_alone_makes_no_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    run = trained("games/matrix", max_n_iters=1)
    assert (run.rank, run.n_ranks) == (0, 1)
    assert list(run.folder_name.glob("checkpoints/*.pt"))


@pytest.mark.parametrize(
    ("variables", "is_inherited", "is_job"),
    [
        ({"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "1"}, False, True),
        ({"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "1"}, True, False),
        ({}, False, False),  # Other launchers set the error file too.
    ],
)
def test_one_process_returns_to_a_folder_only_if_torchrun_has_started_it(
    monkeypatch, variables, is_inherited, is_job
):
    variables = variables | {"TORCHELASTIC_ERROR_FILE": "launch/attempt_0/0/error.json"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: variables if is_inherited else {})

    def start_process():
        monkeypatch.setattr(requeue, "_BUILT", collections.Counter())
        return requeue.JobRecord(ExperimentConfig(), "label")

    start_process().remember(Path("first"))
    assert start_process().locate().run_name == ("first" if is_job else None)


def test_the_manual_and_the_hint_to_resume_have_the_command_that_is_tested(under_torchrun):
    page = (ROOT / "docs" / "distributed.md").read_text().replace("\\\n", " ")
    assert ONE_MACHINE.removeprefix("env ") in " ".join(page.split())
    words = shlex.split(format_resume_command(Path("run"), has_callbacks=False))
    assert words == [*ONE_MACHINE.split(), "--nproc-per-node=2", "-m", "benchmarl", "resume", "run"]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, Path("torchrun.log").read_text()
        time.sleep(0.02)


def count_saved_frames():
    saved = Path("outputs").glob("*/*/*/checkpoints/checkpoint_*.pt")
    return max((int(path.stem.split("_")[1]) for path in saved), default=0)


def list_listening_addresses(process):
    sockets = (each for p in list_processes(process) for each in p.net_connections())
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("n_kills", "changes"),
    [
        pytest.param(1, [], marks=pytest.mark.slow),
        pytest.param(10, ["experiment.compile=always"], marks=pytest.mark.exhaustive),
        pytest.param(
            10, ["algorithm=masac", "experiment.compile=never"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_kills_of_a_random_rank_end_in_the_bits_of_a_straight_run(n_kills, changes):
    budget = [f"experiment.max_n_iters={40 * n_kills + 20}", "experiment.checkpoint_interval=60"]
    command = ["-m", "benchmarl.run", *TINY_COMMAND, *budget, *changes]
    torchrun(*command, "experiment.run_name=straight", "hydra.run.dir=hydra")
    generator, killed = random.Random(0), []
    with start_ranks(f"--max-restarts={n_kills}", *command) as process:
        for _ in range(n_kills):
            # After a kill, the other rank may still finish the checkpoint that it is writing.
            frames = count_saved_frames() + 60
            wait_for(lambda frames=frames: count_saved_frames() > frames, process)
            assert list_listening_addresses(process) == {"127.0.0.1"}
            time.sleep(generator.uniform(0, 0.2))
            ranks = sorted(list_processes(process)[1:], key=lambda each: each.environ()["RANK"])
            killed.append(generator.randrange(2))
            ranks[killed[-1]].kill()
        process.wait(timeout=1500)
    output = Path("torchrun.log").read_text()
    assert process.returncode == 0, output
    assert output.count("Restored") == n_kills
    assert "[torchrl]" not in output  # No rank prints its routine messages.
    assert LOST in output
    assert len(set(killed)) == min(n_kills, 2)
    (hydras_folder,) = Path("outputs").glob("*/*")
    (folder,) = hydras_folder.glob("*mlp*")
    assert_same(outcome("straight"), outcome(folder))


@contextlib.contextmanager
def start_without_launcher(*arguments, ranks_per_machine):
    """Start two ranks that no launcher ends, around a store like the one that torchrun hosts."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TEST), os.environ.get("PYTHONPATH")])),
        **{"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": ranks_per_machine, "GLOO_SOCKET_IFNAME": "lo"},
        **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)},
        **{"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0"},
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    command = [sys.executable, "-m", "benchmarl.run", *arguments]
    ranks = [
        subprocess.Popen(command, env=os.environ | variables | {"RANK": r}, stderr=subprocess.PIPE)
        for r in "01"
    ]
    try:
        yield ranks
    finally:
        for each in ranks:
            each.kill()
            each.communicate()


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("per_machine", ["1", "2"], ids=["gloo", "shared_memory"])
def test_a_rank_ends_within_a_minute_of_losing_the_other(how, per_machine):
    callback = f"callbacks=[{{_target_:support.rank_cases.LosesRank,how:{how}}}]"
    with start_without_launcher(*TINY_COMMAND, callback, ranks_per_machine=per_machine) as ranks:
        first = ranks[0]
        _, errors = first.communicate(timeout=600)
        seconds = time.time() - float(Path("lost").read_text())
    print(f"Rank 0 ended {seconds:.0f} s after the {how} of rank 1.")
    assert first.returncode == 1
    assert f"Error: Rank 0 of 2 stops, because {LOST}" in errors.decode()
    assert seconds < 60
