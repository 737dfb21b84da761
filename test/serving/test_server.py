"""A served policy acts as the loaded one does, and refuses bad requests by naming their cause."""

import asyncio
import concurrent.futures
import functools
import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from benchmarl import load_policy
from benchmarl.cli.commands import main
from benchmarl.client import PolicyClient, RequestError
from benchmarl.configuration.server import TOKEN_FILE, ServerSettings
from benchmarl.environments import from_gymnasium, from_pettingzoo
from benchmarl.environments.external.spaces import _make_space
from benchmarl.environments.vector.observations import iterate_leaf_spaces
from benchmarl.errors import ConfigError
from benchmarl.serving.encoding import _describe, _make_tree
from benchmarl.serving.messages import GetAction, Refused, StartEpisode
from benchmarl.serving.server import Server, load_service
from benchmarl.serving.tokens import load_token
from support.env_toys import MIXED, NESTED, VALUE, ComeAndGo, Spaces
from support.helpers import ROOT, trained
from support.manual_pages import read_blocks
from support.policy_toys import EVERYTHING, GRU, MODELS
from support.serving import send, serving, wait_until

BALANCE_RUN = ROOT / "test/fixtures/format_3"
BALANCE = {f"agent_{i}": [0.1 * i] * 16 for i in range(4)}
SEEN = {"observation": [1, 2, 3], "action_mask": [1, 1, 0]}


@pytest.fixture(scope="module")
def client(recurrent_run, tmp_path_factory):
    token_file = tmp_path_factory.mktemp("server") / "token"
    with serving(recurrent_run, token_file, max_request_bytes=5000) as client:
        yield client


@pytest.fixture(scope="module")
def continuous_run(tmp_path_factory):
    """Return a recurrent run whose agents come and go. Its actions show any wrong state."""
    task = from_pettingzoo(functools.partial(ComeAndGo, continuous=True))
    folder = str(tmp_path_factory.mktemp("continuous"))
    settings = {"max_n_iters": 1, "evaluation": False, "save_folder": folder, **EVERYTHING}
    return trained(task, model=GRU, **settings).folder_name


def make_episode(seed, length=6):
    """Return the observations of an episode, from which random agents are absent."""
    random = np.random.default_rng(seed)
    return [
        {
            f"agent_{i}": random.normal(size=3)
            for i in random.permutation(3)[: random.integers(1, 4)]
        }
        for _ in range(length)
    ]


def play_locally(policy, episode):
    policy.reset()
    return [policy.act(observations) for observations in episode]


def assert_same_actions(served, local):
    assert len(served) == len(local)
    for ours, theirs in zip(served, local, strict=True):
        assert ours.keys() == theirs.keys()
        for agent in ours:
            np.testing.assert_allclose(ours[agent], theirs[agent], atol=1e-5)


def test_concurrent_episodes_each_have_their_own_state(continuous_run):
    episodes = [make_episode(seed) for seed in range(8)]
    with serving(continuous_run) as client, concurrent.futures.ThreadPoolExecutor(8) as pool:

        def play(episode):
            name = client.start_episode()
            return [client.get_action(name, observations) for observations in episode]

        served = list(pool.map(play, episodes))
    policy = load_policy(continuous_run)
    for actions, episode in zip(served, episodes, strict=True):
        assert_same_actions(actions, play_locally(policy, episode))


def test_simultaneous_requests_share_a_call_and_a_failing_one_spoils_no_other(continuous_run):
    service, sizes = load_service(continuous_run, ServerSettings()), []
    traced = service._policy._traced["agent"]

    def fail_on_marked(tensors, deterministic):
        sizes.append(len(tensors[0]))
        if (tensors[0] == 888).any():
            raise IndexError("index out of range")  # As an embedding does.
        action, *state = traced(tensors, deterministic)
        return action.masked_fill(tensors[0][..., :1] == 777, np.nan), *state

    async def ask(observations):
        name = (await service.start(StartEpisode()))["episode"]
        lists = {agent: list(value) for agent, value in observations.items()}
        return (await service.answer(name, GetAction(request=1, observations=lists), ""))["actions"]

    async def ask_all(steps):
        return await asyncio.gather(*map(ask, steps), return_exceptions=True)

    service._policy._traced["agent"] = fail_on_marked
    steps, policy = [make_episode(seed, 1)[0] for seed in range(70)], load_policy(continuous_run)
    expected = [play_locally(policy, [step])[0] for step in steps]
    assert_same_actions(asyncio.run(ask_all(steps)), expected)
    assert sizes == [64, 16]
    for mark, cause in ((777, "output is not finite"), (888, "index out of range")):
        failure, *others = asyncio.run(ask_all([{"agent_0": [mark, 0, 0]}, *steps[:3]]))
        assert cause in str(failure)
        assert_same_actions(others, expected[:3])


def test_a_retry_gets_the_same_answer_and_advances_the_state_once(continuous_run):
    service, steps = load_service(continuous_run, ServerSettings()), make_episode(0, 2)
    lists = [{agent: list(value) for agent, value in step.items()} for step in steps]
    first, second = (GetAction(request=n + 1, observations=lists[n]) for n in range(2))

    async def play():
        await service.start(StartEpisode(episode="e"))
        await service.start(StartEpisode(episode="e"))
        answers = await asyncio.gather(*(service.answer("e", first, "a") for _ in range(2)))
        with pytest.raises(Refused, match="has had request 1"):
            await service.answer("e", first, "another content")
        with pytest.raises(Refused, match="belongs to another episode"):
            await service.start(StartEpisode(episode="e"))
        return [*answers, await service.answer("e", second, "b")]

    original, *answers = (answer["actions"] for answer in asyncio.run(play()))
    assert original == answers[0]
    assert_same_actions(answers, play_locally(load_policy(continuous_run), steps))


def test_a_logged_action_becomes_the_last_action(continuous_run):
    first, second = ({"agent_0": [step, 1, 2]} for step in (0, 1))
    chosen, expected = play_locally(load_policy(continuous_run), [first, second])
    with serving(continuous_run) as client:

        def act_after(actions):
            episode = client.start_episode()
            client.log_action(episode, first, actions)
            return client.get_action(episode, second)

        assert_same_actions([act_after(chosen)], [expected])
        assert not np.allclose(act_after({"agent_0": [1, -1]})["agent_0"], expected["agent_0"])


def test_actions_are_legal_and_an_agent_without_one_waits(client):
    episode = client.start_episode()
    for legal in (0, 1, 2, 1):
        waiting, acting = (
            SEEN | {"action_mask": [0, 0, 0]},
            SEEN | {"action_mask": np.eye(3)[legal]},
        )
        actions = client.get_action(episode, {"agent_0": waiting, "agent_2": acting})
        assert actions == {"agent_2": legal}
    client.log_returns(episode, {"agent_2": 1}, terminated={"agent_2": True, "agent_0": False})
    with pytest.raises(RequestError, match="agent_2 has terminated"):
        client.get_action(episode, {"agent_2": SEEN})
    assert client.get_action(episode, {"agent_0": SEEN}).keys() == {"agent_0"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "algorithm"),
    [("simple_tag", "maddpg"), ("simple_tag", "qmix"), ("balance", "mat"), ("games/matrix", "iql")],
)
def test_a_task_with_only_tensor_specs_is_played_as_in_its_evaluation(task, algorithm):
    run = trained(task, algorithm, max_n_iters=1, **EVERYTHING)
    with serving(run.folder_name) as client:
        episode = client.start_episode()
        for step in run.results.last_evaluation.rollouts[0].unbind(0):
            observations, expected = (
                {
                    a: step[g, key][i]
                    for g, agents in run.group_map.items()
                    for i, a in enumerate(agents)
                }
                for key in ("observation", "action")
            )
            assert_same_actions([client.get_action(episode, observations)], [expected])
        absent = observations.popitem()[0] if len(run.group_map) == 1 else None
        if absent:
            with pytest.raises(RequestError, match=f"{absent} has no observation"):
                client.get_action(episode, observations)


@pytest.mark.slow
def test_nested_spaces_are_encoded_and_decoded_as_in_training():
    task = from_gymnasium(functools.partial(Spaces, NESTED, VALUE, MIXED))
    run = trained(task, model=MODELS["cnn"], max_n_iters=1)
    expected = load_policy(run.folder_name).act({"agent_0": VALUE})["agent_0"]
    with serving(run.folder_name) as client:
        episode = client.start_episode()
        assert_same_actions([client.get_action(episode, {"agent_0": VALUE})["agent_0"]], [expected])
        client.log_action(episode, {"agent_0": VALUE}, {"agent_0": expected})
        for change, cause in (({"room": 4}, "not in its space"), ({"camera": 0.5}, "has shape")):
            with pytest.raises(RequestError, match=cause):
                client.get_action(episode, {"agent_0": VALUE | change})


@pytest.mark.slow
def test_sampled_actions_vary():
    with serving(BALANCE_RUN, deterministic=False) as client:
        episode = client.start_episode()
        assert client.get_action(episode, BALANCE) != client.get_action(episode, BALANCE)


def step_with(**parts):
    return {"request": 2, "observations": {"agent_0": SEEN | parts}}


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("get_action", b'{"request": 2', 400, "Invalid JSON"),
        ("get_action", b"\x80\x04K\x01.", 400, "Invalid JSON"),
        ("get_action", b'{"state":' + b"[" * 2000 + b"]" * 2000 + b"}", 400, "recursion limit"),
        ("get_action", b"[]", 422, "should be an object"),
        ("get_action", {"observations": {}}, 422, "request: Field required"),
        ("get_action", step_with() | {"reward": 1}, 422, "reward: Extra inputs"),
        ("get_action", step_with() | {"request": 1, "state": 0}, 409, "has had request 1"),
        ("get_action", step_with(observation=[1, 2]), 422, "has shape [2], but needs [3]"),
        ("get_action", step_with(observation=[1, 2, np.nan]), 422, "NaN"),
        ("get_action", step_with(observation=[1, 2, -np.inf]), 422, "infinity"),
        ("get_action", step_with(observation=[1, 2, 1e39]), 422, "beyond"),
        ("get_action", step_with(observation=[1, 2, 10**400]), 422, "not an array of numbers"),
        ("get_action", step_with(observation=[1, 2, "3"]), 422, "not an array of numbers"),
        ("get_action", step_with(observation=[1, 2, [3]]), 422, "not an array of numbers"),
        ("get_action", step_with(observation=json.loads("[" * 99 + "]" * 99)), 422, "not an array"),
        ("get_action", step_with(extra=1), 422, "exactly the parts"),
        ("get_action", step_with(action_mask=[0, 0, 0]), 422, "a legal action"),
        ("get_action", step_with(action_mask=[1, 1]), 422, "each of the 3 actions"),
        ("get_action", step_with(action_mask=[1, [1, [1]]]), 422, "action_mask of agent_0"),
        ("get_action", step_with(action_mask=[1, "no", 0]), 422, "zeros and ones"),
        ("get_action", step_with(action_mask=None), 422, "needs an action_mask"),
        ("get_action", {"request": 2, "observations": {"agent0": SEEN}}, 422, "Did you mean"),
        ("get_action", step_with(observation=[0] * 5000), 413, "max_request_bytes"),
        ("get_action", [b" " * 1000] * 6, 413, "max_request_bytes"),  # A list is sent in chunks.
        ("log_action", step_with() | {"actions": {"agent_0": 2}}, 422, "not legal"),
        ("log_action", step_with() | {"actions": {"agent_0": 3}}, 422, "not in its space"),
        ("log_action", step_with() | {"actions": {"agent_0": 0.5}}, 422, "not in its space"),
        ("log_action", step_with() | {"actions": {}}, 422, "agent_0 has no action"),
        ("log_returns", {"request": 2, "rewards": {"agent_0": np.nan}}, 422, "NaN"),
        ("log_returns", {"request": 2, "rewards": {"agent_0": "1"}}, 422, "valid number"),
        ("end_episode", {"request": 2}, 422, "truncated: Field required"),
        ("act", step_with(), 404, "/docs lists the routes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause_and_has_no_effect(client, route, body, status, cause):
    episode = client.start_episode()
    client.get_action(episode, {"agent_0": SEEN})
    got, answer, _ = send(client, f"/episodes/{episode}/{route}", body)
    assert (got, cause in answer["error"]) == (status, True), answer
    assert client.get_action(episode, {"agent_0": SEEN}).keys() == {"agent_0"}


def test_text_among_numbers_is_refused_before_each_number_takes_its_size(client):
    episode, seen = client.start_episode(), SEEN | {"observation": ["x" * 2000, *[0] * 1000]}
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="not an array of numbers"):
            client.get_action(episode, {"agent_0": seen})
        assert tracemalloc.get_traced_memory()[1] < 2000 * 1000  # As text, it takes 4 times that.
    finally:
        tracemalloc.stop()


def test_a_body_may_have_a_byte_order_mark_and_headers_have_a_limit(client):
    assert send(client, "/episodes", b'\xef\xbb\xbf{"episode": "a"}\r\n')[1] == {"episode": "a"}
    with socket.create_connection(("127.0.0.1", int(client.url.rpartition(":")[2])), 60) as raw:
        raw.sendall(b"POST /episodes HTTP/1.1\r\nLong: ".ljust(2**16 + 1, b"x"))
        assert re.match(rb"HTTP/1.1 400.*headers are larger", raw.makefile("rb").read(), re.S)


@pytest.mark.parametrize(
    ("header", "cause"), [("", "missing"), ("Basic x", "missing"), ("Bearer \xe9", "wrong")]
)
def test_every_route_needs_the_token(client, header, cause):
    paths = send(client, "/openapi.json", verb="GET", headers={})[1]["paths"]
    assert len(paths) == 6
    for path, (verb,) in paths.items():
        status, answer, _ = send(client, path, verb=verb.upper(), headers={"Authorization": header})
        assert (status, cause in answer["error"]) == (401, True)


def test_the_openapi_page_needs_no_other_host(client):
    page = send(client, "/docs", verb="GET", headers={})[1].decode()
    assert "://" not in page
    files = re.findall(r'(?:src|href)="(.*?)"', page)
    assert files
    assert {send(client, file, verb="GET", headers={})[0] for file in files} == {200}
    assert client.get_spaces()["groups"]["agent"]["action"] == {"type": "Discrete", "n": 3}


def test_the_openapi_page_lists_the_routes_in_the_order_of_their_use(client):
    paths = send(client, "/openapi.json", verb="GET", headers={})[1]["paths"]
    names = [path.rpartition("/")[2] for path in paths]
    assert (names[:3], names[-1]) == (["spaces", "episodes", "get_action"], "end_episode")


def test_spaces_are_described_as_a_spaces_file_declares_them():
    half_open = spaces.Box(np.float32([-np.inf, 0.1]), np.float32([2, np.inf]))
    seen = spaces.Dict(**NESTED, half_open=half_open, free=spaces.Box(-np.inf, np.inf, ()))
    described = _describe(_make_tree(iterate_leaf_spaces(seen)))
    assert _make_space(json.loads(json.dumps(described, allow_nan=False)), "space") == seen
    camera = {"type": "Box", "shape": [5, 5, 3], "dtype": "uint8", "low": 0, "high": 255}
    assert described["spaces"]["camera"] == camera


def test_open_episodes_are_limited_and_abandoned_ones_time_out():
    service = load_service(BALANCE_RUN, ServerSettings(max_open_episodes=2, episode_timeout=1))

    async def play():
        for name in ("kept", "left"):
            await service.start(StartEpisode(episode=name))
        with pytest.raises(Refused, match="2 episodes are open"):
            await service.start(StartEpisode())
        for number in range(1, 60):
            service.tick()
            await service.answer("kept", GetAction(request=number, observations=BALANCE), "")
        with pytest.raises(Refused, match="timed out after 1 s"):
            await service.answer("left", GetAction(request=1, observations=BALANCE), "")
        assert (list(service._open), list(service._ended)) == (["kept"], [])
        await service.start(StartEpisode())

    asyncio.run(play())


def test_the_token_is_private_and_stays_the_same(monkeypatch):
    token, _ = load_token(path := Path("token"))
    assert (stat.S_IMODE(path.stat().st_mode), os.listdir()) == (0o600, ["token"])
    path.write_bytes(b"\xef\xbb\xbf" + token.encode() + b"\r\n")
    assert load_token(path) == (token, "token")
    path.chmod(0o644)
    with pytest.raises(ConfigError, match="Other users have access"):
        load_token(path)
    monkeypatch.setenv("BENCHMARL_TOKEN", "short")
    with pytest.raises(ConfigError, match="at least 16"):
        load_token(path)


def test_a_server_without_a_token_stays_on_loopback_and_refuses_web_pages():
    with serving(BALANCE_RUN, require_token=False) as client:
        assert client.url.startswith("http://127.0.0.1:")
        assert send(client, "/episodes", headers={"Origin": client.url})[0] == 200
        assert send(client, "/episodes", headers={"Origin": "null"})[0] == 403
        taken = ServerSettings(port=int(client.url.rpartition(":")[2]))
        with pytest.raises(ConfigError, match="Address already in use"):
            Server(None, taken, Path("token"))
    with pytest.raises(ConfigError, match="needs a token"):  # It is refused before it listens.
        Server(None, ServerSettings("0.0.0.0", 0, require_token=False), Path("token"))
    with pytest.raises(SystemExit, match="episode_timeout is nan"):
        main(["serve", str(BALANCE_RUN), "--episode-timeout", "nan"])


@pytest.mark.slow
def test_the_manuals_clients_play_an_episode_with_the_command():
    blocks = read_blocks("docs/serving.md")
    (script,) = (block.code for block in blocks if block.language == "sh" and "curl" in block.code)
    (program,) = (block.code for block in blocks if block.language == "python")
    command = [sys.executable, "-m", "benchmarl", "serve", BALANCE_RUN, "--port", "0"]
    with open("output", "w") as output:
        server = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            # A shell's background job ignores SIGINT, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        wait_until(lambda: "Serving" in Path("output").read_text() or server.poll() is not None)
        url = re.search(r"Serving at (\S+),", Path("output").read_text())[1]
        script, program = (code.replace(PolicyClient().url, url) for code in (script, program))
        printed = subprocess.check_output(["bash", "-ec", script], text=True)
        answers = [json.loads(line) for line in printed.splitlines()]
        seen = {agent: np.zeros(16) for agent in BALANCE}
        assert_same_actions([answers[0]["actions"]], [load_policy(BALANCE_RUN).act(seen)])
        assert answers[1::2] == [{}] * 3
        assert answers[6:] == [{}]
        # -S hides all installed packages, so the copied file has only the standard library.
        shutil.copy(ROOT / "benchmarl/client.py", "client.py")
        program = program.replace("benchmarl.client", "client")
        assert "agent_0" in subprocess.check_output([sys.executable, "-Sc", program], text=True)
    finally:
        server.send_signal(signal.SIGINT)
        assert server.wait() == 130
    assert Path(TOKEN_FILE).expanduser().read_text().strip() not in Path("output").read_text()
    assert "Traceback" not in Path("output").read_text()
