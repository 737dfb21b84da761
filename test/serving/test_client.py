"""The client needs no torch, and numbers its requests so that each counts once."""

import json

import pytest

from benchmarl.client import PolicyClient, ServerUnavailableError
from support.helpers import python
from support.serving import publish_run, read_journal, training

SEEN = {"agent_1": {"observation": [0, 0, 1], "action_mask": [1, 1, 0]}}


def test_importing_the_client_imports_neither_torch_nor_numpy():
    code = "import sys, benchmarl.client; print({'torch', 'numpy', 'fastapi'} & {*sys.modules})"
    assert python("-c", code, cold=True).stdout == "set()\n"


def test_a_call_whose_answer_is_lost_counts_once(recurrent_run, monkeypatch):
    with training(folder := publish_run(recurrent_run)) as client:
        episode, exchange, losses = client.start_episode(), client._exchange, [1]

        def lose_answers(*request):
            answer = exchange(*request)
            if losses:
                raise ConnectionResetError(losses.pop())
            return answer

        monkeypatch.setattr(client, "_exchange", lose_answers)
        client.get_action(episode, SEEN)
        client.retry_seconds, losses = 0, [1]
        with pytest.raises(ServerUnavailableError, match="has not answered"):
            client.log_returns(episode, {"agent_1": 1})
        for _ in range(2):  # The first repeats the lost call, and the second is a new one.
            client.log_returns(episode, {"agent_1": 1})
    assert [record.fields["request"] for record in read_journal(folder, "step", "returns")] == [
        1,
        2,
        3,
    ]


def test_a_call_that_a_proxy_gives_up_on_is_repeated_and_counts_once(recurrent_run, monkeypatch):
    with training(folder := publish_run(recurrent_run)) as client:
        episode, exchange, statuses = client.start_episode(), client._exchange, [502, 504]

        def answer_as_proxy(*request):
            response, data = exchange(*request)
            response.status = statuses.pop() if statuses else response.status
            return response, data

        monkeypatch.setattr(client, "_exchange", answer_as_proxy)
        action = client.get_action(episode, SEEN)["agent_1"]
    assert [step.arrays["agent", "action"][1] for step in read_journal(folder, "step")] == [action]


def test_a_missing_token_file_is_explained():
    with pytest.raises(FileNotFoundError, match=r"no token file absent\. Wait until the server"):
        PolicyClient(token_file="absent")


def test_a_bad_address_or_token_is_refused_without_showing_the_token():
    with pytest.raises(ValueError, match="no address"):
        PolicyClient("localhost:8765")
    with pytest.raises(ValueError, match="one line") as caught:
        PolicyClient(token="first\nsecret")
    assert "secret" not in json.dumps(caught.value.args)
