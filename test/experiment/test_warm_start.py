"""`experiment.init_from` starts a new run from the weights of another, where they fit."""

import shutil

import pytest
import torch

from benchmarl import load_policy
from benchmarl.algorithms import MappoConfig
from benchmarl.cli import commands
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment
from benchmarl.models import MlpConfig
from support.helpers import TINY_COMMAND, assert_same, outcome, tiny, trained, weights
from support.policy_toys import GRU
from support.tiers import parametrize_tiered

SEEN = torch.randn(5, 6, 16, generator=torch.Generator().manual_seed(0))


def actions(run, agents=4):
    path = run.folder_name if run.total_frames else run.save_checkpoint()
    return load_policy(path).act({"agents": SEEN[:, :agents]})["agents"]


@parametrize_tiered("algorithm", ["mappo", "masac", "maddpg", "qmix"], fast=["mappo", "qmix"])
def test_a_new_run_has_the_weights_and_nothing_else(algorithm, capsys):
    old = trained("balance", algorithm, max_n_iters=2, normalize_observations=True)
    new = tiny("balance", algorithm, seed=1, init_from=old.folder_name, normalize_observations=True)
    assert "Not loaded" not in capsys.readouterr().err
    assert torch.equal(actions(new), actions(old))
    state, saved = (run.losses["agents"].state_dict() for run in (new, old))
    for name in (name for name in state if name.endswith(("weight", "bias", "log_alpha"))):
        assert torch.equal(state[name], saved[name.removeprefix("target_")]), name
    assert (new.total_frames, len(new.replay_buffers["agents"])) == (0, 0)
    assert not any(optimizer.state for optimizer in new.optimizers["agents"].values())
    assert all(m.eps == 0.8 for m in new.policy.modules() if hasattr(m, "step"))


def test_more_agents_another_algorithm_and_own_networks_get_what_fits(capsys):
    old = trained(model=GRU, critic=MlpConfig([8]), max_n_iters=1)
    settings = {"model": GRU, "critic": MlpConfig([8]), "init_from": old.folder_name}
    more = tiny("balance", MappoConfig(clip_epsilon=0.3), task_config={"n_agents": 6}, **settings)
    said = capsys.readouterr().err
    assert "Loaded: actor, critic (1 of 2 layers)" in said
    assert "its shape was [8, 64], and is now [8, 96]" in said
    torch.testing.assert_close(actions(more, 6)[:, :4], actions(old))
    assert more.losses["agents"].clip_epsilon == 0.3
    apart = tiny("balance", "isac", share_policy_params=False, **settings)
    assert "Not loaded: qvalue (the checkpoint has no such layer)" in capsys.readouterr().err
    torch.testing.assert_close(actions(apart), actions(old))


def test_groups_can_come_from_different_runs():
    one, two = (trained("simple_tag", seed=seed, max_n_iters=1) for seed in (1, 2))
    sources = {"agent": one.folder_name, "adversary": {"checkpoint": two.folder_name, "best": True}}
    run = tiny("simple_tag", init_from=sources)
    assert_same(
        weights(run), {"agent": weights(one)["agent"], "adversary": weights(two)["adversary"]}
    )


def test_what_cannot_start_a_run_is_named(capsys):
    old = trained(max_n_iters=1, normalize_observations=True).folder_name
    tiny(init_from=old, model=MlpConfig([8], activation_class=torch.nn.ReLU))
    said = capsys.readouterr().err
    assert "set experiment.normalize_observations=true" in said
    assert "model.activation_class was Tanh, and is now ReLU" in said
    for settings, message in [
        ({"model": GRU, "init_from": old}, "No layer of an actor fits"),
        ({"init_from": {"agent": old}}, "Did you mean agents"),
        ({"init_from": {"checkpoint": old, "bets": True}}, "Did you mean best"),
        ({"init_from": 3}, "must be a checkpoint's or a run's path"),
    ]:
        with pytest.raises(ConfigError, match=message):
            tiny(**settings)


@pytest.mark.slow
def test_a_restore_does_not_start_again_and_needs_no_source():
    trained(max_n_iters=1, run_name="é, old")
    command = ["run", *TINY_COMMAND, "experiment.init_from=é, old"]
    commands.main([*command, "experiment.run_name=whole"])
    commands.main([*command, "experiment.run_name=half", "experiment.max_n_iters=2"])
    shutil.rmtree("é, old")
    Experiment.reload_from_file("half", {"max_n_iters": 4}).run()
    assert_same(outcome("whole"), outcome("half"))


def test_the_bounds_of_actions_stay_the_tasks():
    old = trained("balance", "iddpg", max_n_iters=1).folder_name
    run = tiny("multi_give_way", "iddpg", init_from=old)
    (high,) = (value for name, value in run.policy.state_dict().items() if name.endswith("_high"))
    assert torch.equal(high, run.action_spec["agents", "action"].space.high)
    assert high.max() == 0.5
