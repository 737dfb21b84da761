"""A training server journals each acknowledged request once, whatever happens to it."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarl.client import PolicyClient, RequestError, ServerUnavailableError
from benchmarl.configuration.server import TOKEN_FILE
from benchmarl.data.external.journal import JOURNAL
from benchmarl.data.external.progress import write_progress
from benchmarl.environments import from_pettingzoo
from benchmarl.models import MlpConfig
from benchmarl.saved_runs.loading import SavedRun
from benchmarl.saved_runs.published import Published, publish
from benchmarl.serving.messages import EndEpisode, GetAction, Refused, StartEpisode
from benchmarl.serving.training import TrainingService, TrainingSettings
from support import sum_game_client
from support.env_toys import Toy
from support.helpers import TINY, newest_checkpoint, tiny, trained
from support.journals import declare, external_task
from support.policy_toys import Branching
from support.serving import (
    publish_run,
    read_journal,
    send,
    start_training_process,
    training,
    wait_until,
)

SEEN = {"agent_1": {"observation": [0.5, 0, 1], "action_mask": [1, 1, 0]}}


@pytest.fixture
def folder(recurrent_run):
    return publish_run(recurrent_run, version=7)


def mark_all_as_read(folder):
    write_progress(folder, (folder / JOURNAL).stat().st_size)


def ask(service, name, number, observations=SEEN):
    request = GetAction(request=number, observations=observations)
    return asyncio.run(service.answer(name, request, str(number)))


def end(service, name, number):
    return asyncio.run(service.answer(name, EndEpisode(request=number, truncated=False), "end"))


def test_the_journal_has_each_request_when_it_is_acknowledged(folder):
    with training(folder) as client:
        episode = client.start_episode()
        with pytest.raises(RequestError, match="this episode has none"):
            client.log_returns(episode, {"agent_1": 1})
        action = client.get_action(episode, SEEN)["agent_1"]
        (step,) = read_journal(folder, "step")
        assert (step.fields["version"], step.arrays["agent", "action"][1]) == (7, action)
        assert step.arrays["agent", "mask"].tolist() == [False, True, False]
        assert step.arrays["agent", "observation"].tolist() == [[0] * 3, [0.5, 0, 1], [0] * 3]

        client.log_action(episode, SEEN, {"agent_1": 1})
        logged = read_journal(folder, "step")[1]
        assert (logged.fields["version"], logged.arrays["agent", "action"][1]) == (None, 1)

        with pytest.raises(RequestError, match="beyond 1e"):
            client.log_returns(episode, {"agent_2": 1e30})
        client.log_returns(episode, {"agent_2": 1.5}, terminated={"agent_0": True})
        (returns,) = read_journal(folder, "returns")
        assert returns.arrays["agent", "reward"].tolist() == [0, 0, 1.5]
        assert returns.arrays["agent", "terminated"].tolist() == [True, False, False]

        for _ in range(client.get_spaces()["limits"]["max_steps"] - 2):
            client.get_action(episode, SEEN)
        with pytest.raises(RequestError, match="max_steps"):
            client.get_action(episode, SEEN)
        with pytest.raises(RequestError, match="needs its final observations"):
            client.end_episode(episode, truncated=True)
        client.end_episode(episode, SEEN | {"agent_0": SEEN["agent_1"]}, truncated=True)
        (last,) = read_journal(folder, "end")
        assert last.fields["reason"] == "truncated"
        assert last.arrays["agent", "mask"].tolist() == [False, True, False]


def test_no_agent_may_wait_if_training_would_fail_on_that(folder):
    everyone = {f"agent_{i}": SEEN["agent_1"] for i in range(3)}
    with training(folder, agents_may_wait=False) as client:
        client.get_action(episode := client.start_episode(), everyone)
        client.log_returns(episode, {}, terminated={"agent_0": True})
        with pytest.raises(RequestError, match="agent_2 has not terminated"):
            client.get_action(episode, SEEN)
        with pytest.raises(RequestError, match="agent_2 has not terminated"):
            client.end_episode(episode, SEEN, truncated=True)
        client.get_action(episode, SEEN | {"agent_2": SEEN["agent_1"]})
        client.end_episode(episode, SEEN, truncated=False)


def test_on_policy_steps_have_the_probabilities_of_the_newest_policy(folder, recurrent_run):
    def play(client):
        client.get_action(client.start_episode(), SEEN)
        step = read_journal(folder, "step")[-1]
        action, log_prob = (step.arrays["agent", key][1] for key in ("action", "log_prob"))
        return step.fields["version"], action, np.exp(log_prob)

    with training(folder, on_policy=True) as client:
        with pytest.raises(RequestError, match="on-policy"):
            client.log_action(client.start_episode(), SEEN, {"agent_1": 1})
        probabilities = dict(play(client)[1:] for _ in range(40))
        assert probabilities.keys() == {0, 1}
        assert sum(probabilities.values()) == pytest.approx(1)
        assert probabilities[0] != pytest.approx(0.5)

        run = SavedRun.open(recurrent_run)
        for name, value in run.weights.items():
            if isinstance(value, torch.Tensor) and "mlp" in name:
                value.zero_()
        publish(folder, Published(8, run))
        wait_until(lambda: play(client)[0] == 8)
        assert play(client)[2] == pytest.approx(0.5)


def test_a_new_server_goes_on_with_the_episodes_and_answers_of_the_last(folder):
    service = TrainingService(folder, settings := TrainingSettings(episode_timeout=6))
    for name in ("old", "straight", "open", "ended"):
        asyncio.run(service.start(StartEpisode(episode=name)))
        end(service, name, 1) if name == "old" else None
        for _ in range(130 if name == "old" else 0):
            service.tick()
    answer = ask(service, "open", 1)
    end(service, "ended", 1)
    mark_all_as_read(folder)
    for _ in range(100):  # The server notes where a recovery can begin.
        service.tick()
    state = service._open["open"].state
    service.close()

    service = TrainingService(folder, settings)
    assert (list(service._open), list(service._ended)) == (["straight", "open"], ["ended"])
    np.testing.assert_equal(service._open["open"].state, state)
    assert len(state) == 2  # The hidden state and the last action.
    assert (ask(service, "open", 1), end(service, "ended", 1)) == (answer, {})
    assert [len(read_journal(folder, kind)) for kind in ("step", "end")] == [1, 2]
    service.close()


def test_time_that_clients_must_wait_is_no_timeout(folder):
    service = TrainingService(folder, TrainingSettings(max_backlog=1, episode_timeout=0.5))
    for name, number in itertools.product(("waits", "ends"), (1, 2)):
        if number == 1:
            asyncio.run(service.start(StartEpisode(episode=name)))
        ask(service, name, number)
    end(service, "ends", 3)
    for _ in range(30):
        service.tick()
    with pytest.raises(Refused, match="behind"):
        ask(service, "waits", 3)
    mark_all_as_read(folder)
    service.tick()
    ask(service, "waits", 3)
    for _ in range(30):
        service.tick()
    assert read_journal(folder, "end")[-1].fields == {"reason": "abandoned", "steps": 3}
    service.close()


def test_a_client_waits_while_training_is_behind(folder):
    with training(folder, max_backlog=0) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        episode = client.start_episode()
        client.get_action(episode, SEEN)
        client.end_episode(episode, truncated=False)
        status, _, headers = send(client, "/episodes")
        client.retry_seconds = 0.1  # Waiting has no limit.
        started = pool.submit(client.start_episode)
        has_waited = not concurrent.futures.wait([started], 0.3).done
        mark_all_as_read(folder)
        assert (status, headers["Retry-After"], has_waited) == (429, "1", True)
        assert started.result() == read_journal(folder, "start")[-1].episode


@pytest.mark.slow
@pytest.mark.parametrize("activation", [torch.nn.Tanh, Branching])
def test_exploration_follows_the_published_epsilon(activation):
    model = MlpConfig([8], activation_class=activation)  # A user's class is served eagerly.
    task = from_pettingzoo(Toy)
    run = SavedRun.open(trained(task, "iql", model=model, max_n_iters=1).folder_name)
    (epsilon,) = (value for name, value in run.weights.items() if name.endswith(".eps"))
    publish(folder := Path("shared"), Published(0, run))
    service = TrainingService(folder, TrainingSettings())
    asyncio.run(service.start(StartEpisode(episode="e")))
    for version, expected in enumerate((1, 3, 1)):
        epsilon.fill_(version % 2)
        publish(folder, Published(version, run))
        service.tick()
        numbers = range(40 * version + 1, 40 * version + 41)
        answers = [ask(service, "e", number, {"agent_1": [1, 2, 3]}) for number in numbers]
        assert len({answer["actions"]["agent_1"] for answer in answers}) == expected
    service.close()


@pytest.mark.slow
def test_training_needs_the_global_state_and_values_within_their_bounds():
    box = {"type": "Box", "shape": [3], "low": 0, "high": 100}
    declared = declare(observation=box) | {"state": box | {"shape": [2, 2]}}
    run = tiny(external_task(declared, flatten=True), "qmix")
    run.save_checkpoint()
    run.close()
    with training(folder := publish_run(run.folder_name)) as client:
        assert client.get_spaces()["state"] == declared["state"] | {"dtype": "float32"}
        episode, seen, valid = client.start_episode(), {"a": [0, 0, 0]}, [[1, 2], [3, 4]]
        for state, cause in (
            (None, "has a global state"),
            ([1, 2], "has shape"),
            ("a", "numbers"),
            ([[1, 2], [3, 101]], "The state is not in its space"),
        ):
            with pytest.raises(RequestError, match=cause):
                client.get_action(episode, seen, state=state)
        with pytest.raises(RequestError, match="not in its space"):
            client.get_action(episode, {"a": [0, 0, 101]}, state=valid)
        client.get_action(episode, seen, state=valid)
    assert read_journal(folder, "step")[0].arrays["state",].tolist() == [1, 2, 3, 4]


@pytest.mark.slow
def test_ten_kills_lose_no_acknowledged_step_and_count_none_twice(folder):
    server, url = start_training_process(folder, max_backlog=10**9)
    client = PolicyClient(url, token_file=TOKEN_FILE, retry_seconds=300)
    acknowledged, is_over, numbers = {}, threading.Event(), itertools.count()

    def play():
        while not is_over.is_set():
            episode, events = client.start_episode(), []
            for number in itertools.islice(numbers, 5):
                seen = {"agent_1": SEEN["agent_1"] | {"observation": [number, 0, 0]}}
                events.append(("step", number, client.get_action(episode, seen)["agent_1"]))
                client.log_returns(episode, {"agent_1": number})
                events.append(("returns", number))
            client.end_episode(episode, truncated=False)
            acknowledged[episode] = [("start",), *events, ("end",)]

    with client, concurrent.futures.ThreadPoolExecutor() as pool:
        players, generator = [pool.submit(play) for _ in range(4)], random.Random(0)
        try:
            for _ in range(10):
                count = len(acknowledged) + 4
                wait_until(lambda n=count: len(acknowledged) > n or any(p.done() for p in players))
                time.sleep(generator.uniform(0, 0.2))
                server.kill()
                server.communicate()
                port = int(url.rpartition(":")[2])
                server, _ = start_training_process(folder, port=port, max_backlog=10**9)
        finally:
            is_over.set()
            concurrent.futures.wait(players)
            server.communicate()  # This ends its input.
    assert ([player.result() for player in players], server.returncode) == ([None] * 4, 0)

    journaled = {}
    for kind, episode, _, arrays in read_journal(folder, "start", "step", "returns", "end"):
        keys = [("agent", key) for key in ("observation", "action", "reward")]
        values = (arrays[key][1].flat[0] for key in keys if key in arrays)
        journaled.setdefault(episode, []).append((kind, *values))
    assert len(acknowledged) > 40
    assert journaled == acknowledged


@pytest.mark.slow
def test_a_run_trains_on_among_bad_requests_and_never_writes_its_token_elsewhere():
    Path("spaces.json").write_text(json.dumps(sum_game_client.SPACES))
    settings = TINY | {"save_folder": ".", "run_name": "run", "external.port": 0, "max_n_iters": 2}
    command = ["run", "algorithm=mappo", "task=external/own", "task.spaces=spaces.json"]
    command += [f"experiment.{name}={value}" for name, value in settings.items()]
    address, token_file = Path("run/external/server.json"), Path(TOKEN_FILE).expanduser()
    with open("output", "w") as output:
        trainer = subprocess.Popen(
            [sys.executable, "-m", "benchmarl", *command], stdout=output, stderr=output
        )
    try:
        wait_until(lambda: address.exists() or trainer.poll() is not None)
        client = PolicyClient(json.loads(address.read_text())["url"], token_file=token_file)
        route = f"/episodes/{client.start_episode()}/get_action"
        seen = {"left": {"observation": 0, "action_mask": [1, 1, 1, 1]}}
        with_nan = {"request": 1, "observations": seen, "state": [0, np.nan]}
        statuses = [send(client, route, body)[0] for body in (b"{", b" " * 2**21, with_nan)]
        assert [*statuses, send(client, route, headers={})[0]] == [400, 413, 422, 401]
        client.retry_seconds = 1
        while trainer.poll() is None:
            with contextlib.suppress(ServerUnavailableError):  # The server ends before its run.
                sum_game_client.play_episode(client)
        assert trainer.wait() == 0
    finally:
        trainer.kill()
    assert newest_checkpoint("run").name == "checkpoint_24.pt"
    token, files = token_file.read_bytes().strip(), filter(Path.is_file, Path.home().rglob("*"))
    assert [path for path in files if token in path.read_bytes()] == [token_file]
