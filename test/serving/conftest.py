import contextlib

import pytest

from benchmarl.environments import from_pettingzoo
from support.env_toys import WaitsByMask
from support.helpers import trained
from support.policy_toys import EVERYTHING, GRU


@pytest.fixture(autouse=True)
def _without_the_users_token(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("BENCHMARL_TOKEN", raising=False)


@pytest.fixture(scope="session")
def recurrent_run(tmp_path_factory):
    """Return the folder of a recurrent MAPPO run on a game of three agents with action masks."""
    with contextlib.chdir(tmp_path_factory.mktemp("recurrent")):
        settings = {"max_n_iters": 1, "evaluation": False, **EVERYTHING}
        task = from_pettingzoo(WaitsByMask, max_steps=8)
        return trained(task, model=GRU, **settings).folder_name.resolve()
