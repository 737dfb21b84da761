"""PPO learns from every step of a long episode, with the state that the server had at that step."""

import asyncio
import contextlib
import itertools
import shutil
import sys

import numpy as np
import pytest
import torch

from benchmarl.callbacks import Callback
from benchmarl.experiment import Experiment
from benchmarl.models import GruConfig, LstmConfig, MlpConfig, SequenceModelConfig
from benchmarl.serving.messages import EndEpisode, GetAction, LogReturns, StartEpisode
from benchmarl.serving.training import TrainingService, TrainingSettings
from support.helpers import assert_same, tiny, weights
from support.journals import declare, external_task
from support.model_toys import LeakyConfig

GRU = GruConfig(hidden_size=4, mlp_num_cells=[4])
LSTM = LstmConfig(hidden_size=4, n_layers=2, mlp_num_cells=[4])
# The policy version of each step of each episode. The third takes longer than the lag allows, and
# the fourth begins with 5 steps that are too old.
EPISODES = [0] * 3, [0], [0] * 29, [0] * 5 + [4] * 9, [5] * 20, [5] * 20
SETTINGS = {
    "external": {"max_policy_lag": 1},
    "on_policy_n_envs_per_worker": 2,
    "on_policy_collected_frames_per_batch": 8,
    "max_n_iters": 7,
    "observe_last_action": True,
    "save_folder": ".",
    "run_name": "run",
}
slow = pytest.mark.slow


class Watch(Callback):
    def __init__(self):
        super().__init__()
        self.steps, self.divergences = [], []

    def on_batch_collected(self, batch):
        numbers = (batch["agent", "observation"][..., 0].amax(-1) * 64).round().int()
        self.steps += numbers[batch["agent", "mask"].any(-1)].tolist()

    def on_train_end(self, values, group):
        self.divergences += values["kl_approx"].tolist()


@pytest.fixture(autouse=True)
def _without_a_server_process(monkeypatch):
    command = sys.executable, "-c", "import sys; sys.stdin.read()"
    monkeypatch.setattr("benchmarl.rollout.external.server_process._COMMAND", command)


def start_run(algorithm="mappo", takes_turns=False, size=2, state=None, **config):
    """Return a run whose first policy has played `EPISODES`. Observations number the steps."""
    run = tiny(external_task(declare("xy", size, state=state)), algorithm, **SETTINGS | config)
    assert not run.collector.wait_for_batch()
    generator, numbers = np.random.default_rng(0), itertools.count(1)

    async def play(service, name, versions):
        await service.start(StartEpisode(episode=name))
        for time, service._version in enumerate(versions):
            agents, number = "xy"[time % 2] if takes_turns else "xy", next(numbers)
            seen = {a: [number / 64, *generator.normal(0, 3, size - 1).tolist()] for a in agents}
            asked = GetAction(
                request=2 * time + 1, observations=seen, state=state and [number / 64]
            )
            await service.answer(name, asked, "")
            await service.answer(name, LogReturns(request=2 * time + 2, rewards={"x": 1.0}), "")
        await service.answer(name, EndEpisode(request=1000, truncated=False), "")

    settings = TrainingSettings(max_backlog=1000, on_policy=True)
    with contextlib.closing(TrainingService(run.folder_name / "external", settings)) as service:
        for index, versions in enumerate(EPISODES):
            asyncio.run(play(service, str(index), versions))
    return run


@pytest.mark.parametrize(
    "case",
    [
        {"model": GRU},
        *(
            pytest.param(case, marks=slow)
            for case in [
                {"model": MlpConfig([8])},
                {"model": GRU, "compile": "always"},
                {"model": LSTM, "takes_turns": True, "sequence_length": 2, "burn_in": 1},
                {"model": SequenceModelConfig([MlpConfig([4]), GRU], [4]), "algorithm": "ippo"},
                {"model": GRU, "algorithm": "happo", "share_policy_params": False},
            ]
        ),
    ],
)
def test_each_recent_step_is_learned_once_with_the_probability_that_the_server_gave(case):
    run = start_run(**case, callbacks=[watch := Watch()], lr=1e-12)
    run.run()
    assert sorted(watch.steps)[:42] == [*range(1, 34), *range(39, 48)]
    assert run.collector.feed.counts["stale_steps"] == 5
    # The weights stay as they are, so only a wrong state can change a probability.
    torch.testing.assert_close(watch.divergences, [0.0] * len(watch.divergences), rtol=0, atol=1e-6)
    assert len(watch.divergences) >= 7
    if "compile" in case:
        assert "eager" not in run.compile_report()


class WatchTargets(Callback):
    """Notes the reward of each action of x, and the steps between the critic's two inputs."""

    def __init__(self, key):
        super().__init__()
        self.key, self.pairs = key, set()

    def on_train_end(self, values, group):
        for frame in self.experiment.learners[group].buffer[:]:
            after = frame["next", group][0]
            if frame[group, "mask"][0] and not after["terminated"]:
                steps = 64 * (frame["next"][self.key] - frame[self.key]).flatten()[0]
                self.pairs.add((after["reward"].item(), round(steps.item())))


@slow
@pytest.mark.parametrize(
    ("algorithm", "key", "expected"),
    [("mappo", "state", {(1, 1), (2, 2)}), ("ippo", ("agent", "observation"), {(2, 2)})],
)
def test_a_reward_counts_once_if_an_agent_waits_at_a_cut(algorithm, key, expected):
    watch = WatchTargets(key)
    start_run(algorithm, takes_turns=True, state=1, callbacks=[watch]).run()
    assert watch.pairs == expected  # x earns 1 in every step, and acts in every other one.


@slow
def test_a_users_recurrent_model_gets_whole_episodes():
    settings = {"observe_last_action": False, "external": {"max_policy_lag": 3}, "max_n_iters": 8}
    watch, critic = Watch(), MlpConfig([8])
    run = start_run(model=LeakyConfig(), size=16, critic=critic, callbacks=[watch], **settings)
    run.run()
    assert sorted(watch.steps)[:47] == [*range(1, 48)]
    assert run.collector.feed.counts["stale_steps"] == 0


@slow
def test_a_run_is_resumed_exactly_among_the_pieces():
    run = start_run(model=GRU, checkpoint_interval=8)
    run.step()
    half = shutil.copytree(run.folder_name, "half/run")
    run.run()
    (resumed := Experiment.reload_from_file(half)).run()
    assert_same(weights(resumed), weights(run))
