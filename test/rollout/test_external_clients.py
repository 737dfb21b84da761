"""Training from outside with a real server, and with clients in other processes."""

import collections
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import gymnasium
import pytest

import benchmarl
from benchmarl.algorithms import IqlConfig
from benchmarl.benchmark import group, worker
from benchmarl.benchmark.jobs import Job
from benchmarl.client import PolicyClient
from benchmarl.configuration.server import SERVER_PACKAGES, TOKEN_FILE
from benchmarl.data.external.journal import read_records
from benchmarl.errors import BenchmarlError, MissingPackageError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from benchmarl.rollout.external.collector import JournalCollector
from benchmarl.storage.checkpoint import read_checkpoint
from benchmarl.storage.status_files import SweepPlan
from support import sum_game_client
from support.helpers import (
    TINY,
    assert_same,
    json_points,
    newest_checkpoint,
    scalars,
    tiny,
    weights,
)
from support.journals import external_task, interleave, write_journal
from support.manual_pages import ROOT

EXAMPLES = ROOT / "examples" / "external"
RUN, FOLDER = Path("run"), Path("run/external")
SUM_GAME = ["algorithm=mappo", "task.spaces=spaces.json", "experiment.observe_agent_id=true"]


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Return a function that starts Python with some arguments. The test's end kills them all."""
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("spaces.json").write_text(json.dumps(sum_game_client.SPACES))
    with contextlib.ExitStack() as cleanup:

        def start_python(*arguments):
            process = cleanup.enter_context(
                subprocess.Popen([sys.executable, *map(str, arguments)])
            )
            cleanup.callback(process.kill)
            return process

        yield start_python


def train(start, *overrides):
    location = ["experiment.save_folder=.", f"experiment.run_name={RUN}"]
    arguments = ["task=external/own", "experiment.external.port=0", *location, *overrides]
    return start("-m", "benchmarl", "run", *arguments)


def wait_until(condition, trainer=None):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        assert trainer is None or trainer.poll() is None
        time.sleep(0.02)
    return result


def find_server(trainer, other_than=None):
    def read_address():
        with contextlib.suppress(FileNotFoundError):
            address = json.loads((FOLDER / "server.json").read_text())
            return address != other_than and address

    return wait_until(read_address, trainer)


def has_ended(pid):
    """Return whether a process has ended. An orphan may stay a zombie in a container."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def read_weights(folder):
    return read_checkpoint(newest_checkpoint(folder))["loss_players"]


@pytest.mark.slow
def test_a_run_survives_kills_and_stops_and_equals_a_straight_run_on_its_journal(start):
    settings = TINY | {"max_n_iters": 6, "checkpoint_interval": 24, "normalize_observations": True}
    overrides = [*SUM_GAME, "model=layers/gru", "model.hidden_size=4"]
    overrides += [f"experiment.{name}={value}" for name, value in settings.items()]
    played = 0

    def play(server, n_episodes):
        nonlocal played
        client = PolicyClient(server["url"], token_file=TOKEN_FILE, retry_seconds=300)
        for _ in range(n_episodes):
            sum_game_client.play_episode(client)
        played += n_episodes

    # Before any batch is complete, Ctrl-C saves. A killed server has come back on its port by then.
    trainer = train(start, *overrides)
    play(server := find_server(trainer), 1)
    os.kill(server["pid"], signal.SIGKILL)
    play(server, 1)
    server = find_server(trainer)
    trainer.send_signal(signal.SIGINT)
    assert trainer.wait() != 0
    assert newest_checkpoint(RUN).name == "checkpoint_0.pt"
    assert has_ended(server["pid"])

    # A killed trainer takes its server along.
    trainer = start("-m", "benchmarl", "resume", RUN)
    play(server := find_server(trainer), 8)
    wait_until(lambda: newest_checkpoint(RUN).name != "checkpoint_0.pt", trainer)
    trainer.kill()
    wait_until(lambda: has_ended(server["pid"]))

    trainer = start("-m", "benchmarl", "resume", RUN)
    server = find_server(trainer, other_than=server)
    ends = [record for record, _ in read_records(FOLDER / "journal.bin") if record.kind == "end"]
    assert len(ends) == played
    start(sum_game_client.__file__, TOKEN_FILE, "--url", server["url"])
    assert trainer.wait() == 0
    assert newest_checkpoint(RUN).name == "checkpoint_72.pt"

    again = train(
        start, *overrides, f"experiment.external.journal={RUN}", "experiment.run_name=again"
    )
    assert again.wait() == 0
    assert_same(read_weights("again"), read_weights(RUN))
    assert json_points("again").keys() == json_points(RUN).keys()


def replace_server(monkeypatch, code):
    command = sys.executable, "-c", code
    monkeypatch.setattr("benchmarl.rollout.external.server_process._COMMAND", command)


def test_a_server_that_cannot_start_is_an_error_with_its_reason(monkeypatch):
    replace_server(monkeypatch, "raise SystemExit('The port is in use.')")
    with pytest.raises(BenchmarlError, match=r"could not start \(The port is in use\)"):
        tiny(external_task(), "iql").run()


def test_a_server_that_keeps_dying_is_an_error(monkeypatch):
    replace_server(monkeypatch, "import os; os.kill(os.getpid(), 9)")
    with pytest.raises(BenchmarlError, match="signal 9"):
        tiny(external_task(), "iql").run()


def test_a_missing_package_of_the_server_is_named_before_the_run_is_built(monkeypatch):
    monkeypatch.setitem(SERVER_PACKAGES, "missing_server", "missing-server")
    with pytest.raises(MissingPackageError, match="pip install missing-server"):
        tiny(external_task(), "iql")
    tiny(external_task(), "iql", external={"journal": write_journal([])}).close()


def make_attempts(n_seeds, **external):
    SweepPlan().write(Path())
    config = ExperimentConfig(**TINY | {"max_n_iters": 100, "external": external})
    model, attempts = MlpConfig([8]), []
    for seed in range(n_seeds):
        job = Job(external_task(), IqlConfig(), model, seed, config, model, [])
        job.check(runs_here=True)
        folder, pickled = Path(f"seed{seed}").resolve(), cloudpickle.dumps(job)
        attempts.append(worker.Attempt(pickled, folder, job.budget, Path("stop"), Path.cwd()))
    return attempts


@pytest.mark.parametrize("n_seeds", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_sweep_saves_and_stops_runs_that_wait_for_clients(monkeypatch, n_seeds):
    replace_server(monkeypatch, "import sys; sys.stdin.read()")
    attempts, waits = make_attempts(n_seeds), collections.Counter()
    wait_for_batch = JournalCollector.wait_for_batch

    def wait_and_play(collector):
        """Clients play a few batches. The sweep stops once every run waits for more."""
        if not (is_ready := wait_for_batch(collector)):
            waits[path := collector.feed.reader.path] += 1
            assert waits[path] < 20
            if waits[path] == 1:
                write_journal(interleave(n_episodes=8), path)
            if len(waits) == n_seeds and min(waits.values()) > 2:
                Path("stop").touch()
        return is_ready

    monkeypatch.setattr(JournalCollector, "wait_for_batch", wait_and_play)
    results = group.run_group(group.Group(attempts))
    assert [(each.state, each.error) for each in results] == [("stopped", "")] * n_seeds
    for attempt in attempts:
        assert newest_checkpoint(attempt.folder).name == "checkpoint_24.pt"
        hidden = {path.name for path in (attempt.folder / "external").glob(".*")}
        assert hidden <= {".journal.bin.lock"}


@pytest.mark.slow
def test_a_run_of_a_sweep_finishes_at_the_end_of_a_given_journal():
    (attempt,) = make_attempts(1, journal=write_journal(interleave(n_episodes=8)))
    assert worker.run_attempt(attempt).state == "finished"
    assert worker.is_done(attempt.folder, attempt.budget, None)
    assert newest_checkpoint(attempt.folder).name == "checkpoint_24.pt"


def test_another_runs_journal_is_set_aside_and_a_branch_takes_a_copy(monkeypatch):
    replace_server(monkeypatch, "import sys; sys.stdin.read()")

    def open_run(**config):
        run = tiny(external_task(), "iql", save_folder=".", run_name="run", **config)
        assert not run.collector.wait_for_batch()
        return run

    open_run(seed=1).close()
    write_journal(interleave(n_clients=2), FOLDER / "journal.bin")
    earlier = (FOLDER / "journal.bin").read_bytes()
    run = open_run(checkpoint_interval=24)
    assert [path.read_bytes() for path in RUN.glob("superseded*/external/journal.bin")] == [earlier]

    write_journal(interleave(), FOLDER / "journal.bin")
    run.run()
    patch = {"save_folder": ".", "run_name": "branch"}
    branch = Experiment.reload_from_file(RUN / "checkpoints" / "checkpoint_24.pt", patch)
    branch.run()
    assert_same(weights(branch), weights(run))

    # A fork must not be scored by what the later policies of its source have played.
    patch |= {"run_name": "fork", "lr": 0.5}
    fork = Experiment.reload_from_file(RUN / "checkpoints" / "checkpoint_24.pt", patch)
    counts = dict(fork.collector.feed.counts)
    fork.collector.wait_for_batch()
    fork.close()
    assert fork.collector.feed.counts == counts


def train_with_clients(start, overrides, client, n_clients=1):
    """Train to the end, and return the mean return of the clients' episodes at each evaluation."""
    trainer = train(start, *overrides)
    url = find_server(trainer)["url"]
    script, *options = client
    clients = [start(script, TOKEN_FILE, "--url", url, *options) for _ in range(n_clients)]
    assert trainer.wait() == 0
    assert all(each.poll() is None for each in clients)
    counts = {k: v[-1][1] for k, v in scalars(RUN).items() if k.startswith("counters_client")}
    curve = [statistics.fmean(point["return"]) for point in json_points(RUN).values()]
    print(counts, curve)
    return curve, counts


def play_cartpole(policy, seed):
    env, total = gymnasium.make("CartPole-v1"), 0
    (observation, _), ends = env.reset(seed=seed), []
    while not any(ends):
        observation, reward, *ends, _ = env.step(policy.act({"cart": observation[None]})["cart"][0])
        total += reward
    return total


@pytest.mark.exhaustive
@pytest.mark.parametrize(("algorithm", "logged"), [("iql", 0), ("iql", 0.2), ("mappo", 0)])
def test_a_client_trains_cartpole_to_450(start, algorithm, logged):
    overrides = [
        f"algorithm={algorithm}",
        f"task.spaces={EXAMPLES / 'cartpole_spaces.yaml'}",
        f"preset={EXAMPLES / f'cartpole_{algorithm}.yaml'}",
    ]
    client = [EXAMPLES / "cartpole_client.py", "--logged", logged]
    curve, counts = train_with_clients(start, overrides, client)
    share = counts["counters_client_logged_steps"] / counts["counters_client_steps"]
    assert share == pytest.approx(logged, abs=0.02)
    policy = benchmarl.load_policy(RUN)
    greedy = statistics.fmean(play_cartpole(policy, seed) for seed in range(50))
    print(greedy)
    assert curve[0] < 100 < 450 < min(curve[-1], greedy)


@pytest.mark.exhaustive
def test_eight_clients_at_once_train_a_game_for_two(start):
    settings = {
        "max_n_frames": 20_000,
        "on_policy_collected_frames_per_batch": 500,
        "on_policy_minibatch_size": 250,
        "on_policy_n_minibatch_iters": 8,
        "lr": 0.002,
        "gamma": 0.5,
        "evaluation_interval": 2000,
        "evaluation_episodes": 100,
    }
    overrides = [*SUM_GAME, "model.num_cells=[64]", "critic_model.num_cells=[64]"]
    overrides += [f"experiment.{name}={value}" for name, value in settings.items()]
    curve, _ = train_with_clients(start, overrides, [sum_game_client.__file__], n_clients=8)
    assert curve[0] < 1.5 < 4.5 < curve[-1]  # Random play gets 1 of 5.
    open_episodes, most = set(), 0
    for record, _ in read_records(FOLDER / "journal.bin"):
        if record.kind in ("step", "end"):
            (open_episodes.add if record.kind == "step" else open_episodes.remove)(record.episode)
            most = max(most, len(open_episodes))
    assert most == 8
