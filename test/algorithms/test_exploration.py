"""Exploration is annealed, begins at random if asked to, and respects action masks."""

import pytest
import torch

from benchmarl.algorithms import IqlConfig
from benchmarl.experiment import Experiment
from support.algorithm_toys import Batches
from support.helpers import tiny
from support.tiers import parametrize_tiered
from support.toys import DoorsTask


@pytest.mark.parametrize(("name", "level"), [("iql", "eps"), ("iddpg", "sigma")])
def test_exploration_is_annealed_over_a_third_of_the_first_budget(name, level):
    settings = {"exploration_anneal_frames": None, "exploration_eps_end": 0.2}
    run = tiny(algorithm=name, max_n_iters=9, **settings, evaluation=False)
    run.step()
    run = Experiment.reload_from_file(run.save_checkpoint(), {"max_n_iters": 100})
    levels = []
    for _ in range(4):
        levels.append(getattr(run.group_policies["agents"][-1], level).item())
        run.step()
    assert levels == pytest.approx([0.6, 0.4, 0.2, 0.2])
    assert run.config.exploration_anneal_frames is None


@parametrize_tiered("name", ["iql", "iddpg", "isac"], fast=["iql", "iddpg"])
def test_the_warm_up_acts_at_random_and_then_the_policy_takes_over(name):
    spy, quiet = Batches(), {"exploration_eps_init": 0, "exploration_eps_end": 0, "lr": 0}
    run = tiny(
        algorithm=name, callbacks=[spy], off_policy_init_random_frames=13, **quiet, evaluation=False
    )
    *_, bias = run.policy.parameters()
    bias.data[:2] = torch.tensor([50.0, 40])
    run.run()
    follows = [
        (b["agents", "action"].float() - int(name != "iql")).abs().max() < 0.01 for b in spy.seen
    ]
    assert follows == [False, False, True, True]


@parametrize_tiered("name", ["iql", "qmix", "isac", "masac"], fast=["iql", "isac"])
def test_a_forbidden_action_is_never_taken_however_good_it_looks(name):
    spy = Batches()
    run = tiny(DoorsTask(), name, callbacks=[spy], off_policy_init_random_frames=12)
    *_, bias = run.policy.parameters()
    bias.data[:] = torch.tensor([0.0, 5, 500])
    run.run()
    assert torch.cat(spy.seen)["agents", "action"].unique().tolist() == [0, 1]
    assert run.results.last_evaluation.mean_return == 4


@pytest.mark.parametrize(("training", "evaluation"), [(0, 0.6), (1, 0)])
def test_evaluation_has_an_epsilon_of_its_own(training, evaluation):
    settings = {"exploration_eps_init": training, "exploration_eps_end": training}
    if not evaluation:
        settings["evaluation_deterministic_actions"] = False
    config = IqlConfig(evaluation_epsilon=evaluation)
    run = tiny("games/bandit", config, evaluation_episodes=1000, **settings)
    *_, weight, bias = run.policy.parameters()
    weight.data.zero_()
    bias.data[0] = 9
    rollouts = run.evaluator.play(run.policy, 0).rollouts
    others = 1 - 1 / len(bias)  # The share of random actions that are not the greedy one.
    share = (torch.cat(rollouts)["agents", "action"] != 0).float().mean()
    assert share == pytest.approx(evaluation * others, abs=0.05)
    assert run.collector.collect()["agents", "action"].any() == training
