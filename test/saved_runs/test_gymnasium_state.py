"""The attributes of Gymnasium environments are restored, and carried over to an evaluation."""

import gymnasium
import numpy as np
import pytest

import benchmarl
from benchmarl.environments import from_gymnasium
from benchmarl.experiment import Experiment
from support.helpers import assert_same, trained, weights
from support.restoring import train_and_restore


class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-99, 99, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    table_size = 6

    def __init__(self):
        self.episodes, self.visits = 0, dict.fromkeys(range(self.table_size), 1)

    def reset(self, seed=None, options=None):
        self.episodes, self.time = self.episodes + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        self.visits[self.time] += 1
        reward = self.episodes + 1 / self.visits[self.time]
        return np.float32([self.time + action]), reward, False, self.time == 5, {}


class LargeWalk(Walk):
    table_size = 3000


def make_normalized(cls=Walk):
    return gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(cls()))


def make_large_normalized():
    return make_normalized(LargeWalk)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        make_normalized,
        pytest.param(LargeWalk, marks=pytest.mark.slow),
        pytest.param(make_large_normalized, marks=pytest.mark.slow),
    ],
)
def test_a_large_table_and_gymnasiums_normalizers_are_restored(make):
    train_and_restore(from_gymnasium(make))


class Counting(Walk):
    steps = 0

    def step(self, action):
        Counting.steps += 1
        seen, reward, *rest = super().step(action)
        return seen, reward + Counting.steps, *rest


@pytest.mark.slow
def test_a_reward_that_follows_a_class_counter_is_restored():
    def train(name, budget):
        Counting.steps = 0  # As in a new process.
        return weights(trained(task, run_name=name, max_n_iters=budget))

    task = from_gymnasium(Counting)
    train("stopped", 2)
    assert_same(train("stopped", 3), train("straight", 3))


def test_a_checkpoint_is_evaluated_at_its_environments_stage():
    folder = trained(from_gymnasium(Walk), max_n_iters=2, evaluation_interval=12).folder_name
    run = Experiment.reload_from_file(folder, factory=Walk)
    run.evaluate()
    run.close()
    expected = run.results.last_evaluation.mean_return
    assert expected > 10
    for episodes in (2, 3):
        found = benchmarl.evaluate_checkpoint(folder, episodes, factory=Walk).mean_return
        assert found == pytest.approx(expected)
