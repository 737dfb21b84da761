"""A run that is restored ends with the same bits as one that never stopped."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from benchmarl.experiment import Callback, Experiment
from benchmarl.models import MlpConfig
from support.helpers import (
    ROOT,
    assert_differ,
    assert_same,
    newest_checkpoint,
    outcome,
    python,
    tiny,
    trained,
    weights,
)
from support.restoring import train_and_restore
from support.toys import Reach, ScenarioTask

# For tests that need no physics. As in a tiny VMAS run, iterations 1 to 3 end in mid-episode.
GAME = {"task": "games/meeting", "task_config": {"max_steps": 8}}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """Return the outcome of an uninterrupted run on `GAME`."""
    return outcome(trained(**GAME, save_folder=tmp_path_factory.mktemp("straight")).folder_name)


@pytest.fixture(scope="module")
def weights_on_discovery(tmp_path_factory):
    """This task draws random numbers in its steps, as well as in its resets."""
    return weights(trained("discovery", save_folder=tmp_path_factory.mktemp("discovery")))


@pytest.mark.parametrize(
    ("n_kills", "min_in_saves", "task"),
    [(4, 1, GAME), pytest.param(20, 3, {}, marks=pytest.mark.slow)],
    ids=["4 kills", "20 kills"],
)
def test_a_run_that_is_killed_again_and_again_ends_in_the_same_bits(n_kills, min_in_saves, task):
    settings = {"max_n_iters": 3 * n_kills, "checkpoint_interval": 12, "keep_checkpoints_num": 1}
    settings |= task
    straight = trained(**settings)
    report = python(ROOT / "test/support/kill_loop.py", n_kills, repr(settings)).stdout
    kills, in_saves = map(int, report.splitlines()[-1].split())
    assert kills == n_kills
    assert in_saves >= min_in_saves
    assert_same(outcome(straight.folder_name), outcome("killed"))


def test_a_new_experiment_takes_over_the_run():
    first = trained(**GAME, max_n_iters=3, save_folder="runs")
    checkpoint = first.folder_name / "checkpoints" / "checkpoint_36.pt"
    assert tiny(**GAME, restore_file=str(checkpoint)).total_frames == 36
    second = tiny(**GAME, max_n_iters=6, restore_file=checkpoint)
    assert_same(dict(first.policy.state_dict()), dict(second.policy.state_dict()))
    assert_same(weights(first), weights(second))
    assert (second.n_iters_performed, second.folder_name) == (3, first.folder_name)
    second.run()
    assert (second.n_iters_performed, second.total_frames) == (6, 72)


def test_a_moved_run_goes_on_where_it_lies(tmp_path, straight):
    moved = tmp_path / "un dossier déplacé"
    shutil.move(trained(**GAME, max_n_iters=2, save_folder="old").folder_name, moved)
    resumed = Experiment.reload_from_file(moved, {"max_n_iters": 4})
    resumed.run()
    assert resumed.folder_name == moved
    assert_same(straight, outcome(moved))
    assert not any((tmp_path / "old").iterdir())


def test_a_checkpoint_alone_is_enough(tmp_path, straight):
    (tmp_path / "mail").mkdir()
    copy = shutil.copy(
        newest_checkpoint(trained(**GAME, max_n_iters=2).folder_name), tmp_path / "mail"
    )
    resumed = Experiment.reload_from_file(copy, {"max_n_iters": 4})
    resumed.run()
    assert resumed.folder_name.parent == tmp_path / "mail"
    for part in ("checkpoint", "json"):
        assert_same(straight[part], outcome(resumed.folder_name)[part])


def test_a_restore_into_another_folder_takes_the_logs_along(straight):
    half = trained(**GAME, max_n_iters=2)
    before = outcome(half.folder_name)
    resumed = trained(**GAME, restore_file=half.folder_name, save_folder="elsewhere")
    assert_same(straight, outcome(resumed.folder_name))
    assert_same(before, outcome(half.folder_name))


def test_an_older_checkpoint_replaces_later_points_and_loses_nothing():
    run = trained(**GAME, checkpoint_interval=12)
    expected = outcome(run.folder_name)
    trained(**GAME, restore_file=run.folder_name / "checkpoints" / "checkpoint_24.pt")
    assert_same(expected, outcome(run.folder_name))
    (kept,) = run.folder_name.glob("superseded_*")
    assert_same(expected, outcome(kept))


def test_a_state_in_memory_rewinds_the_experiment(straight):
    run = tiny(**GAME)
    run.step()
    state = run.state_dict()
    run.step()
    run.step()
    run.load_state_dict(state)
    run.run()
    assert_same(straight, outcome(run.folder_name))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"evaluation": False}, marks=pytest.mark.slow),
        {
            "evaluation_interval": 12,
            "evaluation_deterministic_actions": False,
            "evaluation_episodes": 3,
        },
        pytest.param({"loggers": [], "create_json": False}, marks=pytest.mark.slow),
        {"checkpoint_interval": 12, "log_interval": 30},
        pytest.param({"render": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_watching_a_run_does_not_change_it(settings, weights_on_discovery):
    assert_same(weights_on_discovery, weights(trained("discovery", **settings)))


def test_experiments_in_one_process_do_not_touch_each_other_or_the_globals(weights_on_discovery):
    first, second = tiny("discovery"), tiny("discovery", seed=1)
    for _ in range(4):
        before = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
        first.step()
        second.step()
        second.evaluate()
        assert_same(
            before, (torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate())
        )
        torch.rand(1), np.random.rand(), random.random()
    assert_same(weights_on_discovery, weights(first))
    assert_differ(weights(first), weights(second))


class Meddler(Callback):
    """A callback that has state, draws random numbers, and edits the batch and the run."""

    def on_setup(self):
        self.seen = np.zeros(1)

    def on_batch_collected(self, batch):
        self.seen += 1
        batch["next", "agent", "reward"] += torch.rand(()) + np.random.rand() + self.seen.item()
        run = self.experiment
        if run.n_iters_performed == 1:
            del run.train_group_map["adversary"]
            run.config.clip_grad_val = 0.01
            run.config.lr = 0.5  # This has no effect now, nor may it after a restore.
            run.optimizers["agent"]["loss_critic"].param_groups[0]["lr"] = 0.1
            run.losses["agent"].entropy_coeff.fill_(0.5)
            for env in (run.collector.env, run.test_env):
                env.base_env._env.scenario.shape_agent_rew = True

    def on_state_dict(self, state_dict):
        state_dict["seen"] = self.seen
        torch.rand(1)

    def on_load_state_dict(self, state_dict):
        self.seen = state_dict["seen"]


@pytest.mark.slow
def test_what_callbacks_keep_and_change_is_restored():
    two_agents = {"num_adversaries": 1, "num_good_agents": 1, "num_landmarks": 1}
    straight = trained("simple_tag", task_config=two_agents, callbacks=[Meddler()])
    half = trained("simple_tag", task_config=two_agents, callbacks=[Meddler()], max_n_iters=2)
    resumed = Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4}, [Meddler()])
    resumed.run()
    assert_same(weights(straight), weights(resumed))
    assert_same(outcome(straight.folder_name)["csv"], outcome(half.folder_name)["csv"])
    assert_same(weights(half)["adversary"], weights(resumed)["adversary"])
    with pytest.warns(UserWarning, match="Meddler"):
        Experiment.reload_from_file(half.folder_name)


class Restless(Reach):
    """A scenario that keeps state in the ways that a user's might."""

    def make_world(self, batch_dim, device):
        self.resets, self.past = 0, []
        self.generator = np.random.default_rng(0)
        self.others = np.random.RandomState(0), random.Random(0)
        self.totals = torch.zeros(batch_dim, 2)
        self.first_total = self.totals[:, 0]
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.resets += 1
        self.favorite = random.choice(self.world.agents)

    def reward(self, agent):
        self.totals += self.others[0].rand() + self.others[1].random()
        self.past.append((np.float32(self.generator.random()), np.random.rand(2)))
        extra = (
            self.resets
            + (agent is self.favorite)
            + float(self.past[0][0] + self.past[-1][0] + self.past[-1][1][0])
        )
        return super().reward(agent) + self.first_total + extra


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"task": ScenarioTask(Restless)},
        lambda: {
            **GAME,
            "model": MlpConfig(
                [8],
                activation_class=nn.Dropout,
                norm_class=nn.BatchNorm1d,
                norm_kwargs={"num_features": 8},
            ),
        },
        lambda: {**GAME, "on_policy_collected_frames_per_batch": 13, "on_policy_minibatch_size": 5},
    ],
    ids=["a user's scenario", "dropout and batch norm", "sizes that do not divide"],
)
def test_unusual_parts_restore(make):
    train_and_restore(**make())


def test_a_save_from_a_callback_waits_for_the_end_of_the_iteration():
    class SaveOnEvaluation(Callback):
        def on_evaluation_end(self, rollouts):
            self.path = self.experiment.save_checkpoint()

    saver = SaveOnEvaluation()
    straight = trained(**GAME, callbacks=[saver])
    assert saver.path.name == "checkpoint_36.pt"
    resumed = trained(
        **GAME, callbacks=[SaveOnEvaluation()], restore_file=saver.path, save_folder="other"
    )
    assert_same(outcome(straight.folder_name), outcome(resumed.folder_name))


@pytest.mark.slow
def test_an_attribute_that_newer_code_adds_survives_a_restore():
    class Reach2(Reach):
        def make_world(self, batch_dim, device):
            self.bonus = 0.0
            return super().make_world(batch_dim, device)

        def reward(self, agent):
            return super().reward(agent) + self.bonus

    half = trained(ScenarioTask(Reach), max_n_iters=2)
    resumed = trained(ScenarioTask(Reach2), restore_file=half.folder_name)
    assert_same(weights(trained(ScenarioTask(Reach))), weights(resumed))


def test_threads_and_compile_mode_are_those_of_the_start(capsys):
    class Threads(Callback):
        def on_batch_collected(self, batch):
            self.count = torch.get_num_threads()

    half, threads = trained(**GAME, max_n_iters=1, num_threads=2), Threads()
    longer = tiny(**GAME, restore_file=half.folder_name, max_n_iters=100_000, callbacks=[threads])
    longer.step()
    assert (threads.count, torch.get_num_threads()) == (2, 1)
    assert longer.config.is_worth_compiling(True)
    assert not longer.collector.compiler.enabled
    assert "may differ" not in capsys.readouterr().err
    tiny(**GAME, restore_file=half.folder_name, num_threads=1)
    assert "threads was 2, and is now 1" in capsys.readouterr().err
