"""Which changes of the config a checkpoint can be restored under."""

import pytest
import torch

from benchmarl.algorithms import MappoConfig
from benchmarl.errors import ConfigError
from benchmarl.models import MlpConfig
from benchmarl.saved_runs import compatibility
from benchmarl.storage.checkpoint import read_checkpoint
from support.helpers import (
    assert_differ,
    contents,
    newest_checkpoint,
    tiny,
    trained,
    weights,
)
from support.toys import DoorsTask

GAME = "games/bandit"


@pytest.fixture(scope="module")
def balance_run(tmp_path_factory):
    """Return the folder of a one-iteration IPPO run on `vmas/balance`, which no test may change."""
    run = tiny(algorithm="ippo", save_folder=str(tmp_path_factory.mktemp("runs")))
    run.step()
    run.save_checkpoint()
    run.close()
    return run.folder_name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task_config": {"n_agents": 6}}, "task.n_agents was 4, and is now 6"),
        ({"model": MlpConfig([9])}, r"model.num_cells was \[8\], and is now \[9\]"),
        ({"share_policy_params": False}, "share_policy_params was True, and is now False"),
        ({"prefer_continuous_actions": False}, "prefer_continuous_actions was True"),
        ({"algorithm": "mappo"}, "algorithm was IppoConfig, and is now MappoConfig"),
        ({"task": "wheel"}, "task was BALANCE, and is now WHEEL"),
    ],
)
def test_a_config_that_changes_shapes_is_refused_and_nothing_is_touched(
    change, message, balance_run
):
    folder = balance_run
    before = contents(folder)
    with pytest.raises(ConfigError, match=message):
        tiny(**{"algorithm": "ippo", **change}, restore_file=folder)
    assert contents(folder) == before


def test_changed_settings_take_effect_and_are_announced(capsys):
    folder = trained(max_n_iters=2).folder_name
    run = tiny(
        algorithm=MappoConfig(clip_epsilon=0.5),
        task_config={"package_mass": 9},
        lr=0.25,
        gamma=0.5,
        on_policy_n_envs_per_worker=3,
        restore_file=folder,
    )
    run.run()
    loss = run.losses["agents"]
    assert run.optimizers["agents"]["loss_critic"].param_groups[0]["lr"] == 0.25
    assert (loss.clip_epsilon.item(), loss.value_estimator.gamma.item()) == (0.5, 0.5)
    assert run.collector.env.base_env._env.scenario.package.mass == 9
    said = capsys.readouterr().err
    assert "experiment.lr was 0.01, and is now 0.25" in said
    assert "Episodes restart" in said


def test_a_simulator_that_cannot_be_saved_is_named_and_restarts_only_with_consent(capsys):
    half = trained(DoorsTask(), max_n_iters=2)
    assert "cannot hold the running episodes" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="accept_unsaved_state"):
        trained(DoorsTask(), restore_file=half.folder_name)
    consent = {"accept_unsaved_state": True}
    resumed = trained(DoorsTask(), restore_file=half.folder_name, resume=consent)
    assert "Episodes restart, since this simulator cannot be saved" in capsys.readouterr().err
    assert_differ(weights(half), weights(resumed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer_class": torch.optim.SGD}, "optimizer_class of agents"),
        ({"normalize_rewards": True}, "normalize_rewards of agents was False"),
        ({"normalize_observations": True}, "exists in only one of the two"),
    ],
)
def test_an_option_that_the_saved_state_depends_on_cannot_change(change, message, balance_run):
    with pytest.raises(ConfigError, match=message):
        tiny(algorithm="ippo", **change, restore_file=balance_run)


def test_a_change_of_platform_is_reported(capsys):
    saved = {"platform": {"threads": 1, "torch": "2.0"}}
    compatibility.report_changes(saved, {"platform": saved["platform"] | {"added_later": 1}}, {})
    assert not capsys.readouterr().err
    compatibility.report_changes(saved, {"platform": {"threads": 4, "torch": "2.0"}}, {})
    assert "threads was 1, and is now 4." in capsys.readouterr().err


@pytest.mark.parametrize("compiled", [True, False])
def test_a_run_that_another_release_saved_is_told_that_rounding_differs(compiled, capsys):
    now = compatibility.describe_platform(threads=1, compiled=compiled, devices=("cpu", "cpu"))
    compatibility.report_changes({"platform": now}, {"platform": now}, {})
    assert not capsys.readouterr().err
    released = {key: value for key, value in now.items() if key != "numerics_version"}
    compatibility.report_changes({"platform": released}, {"platform": now}, {})
    assert "Rounding differs from here on" in capsys.readouterr().err


def test_another_seed_is_another_run_by_name_but_not_by_restore_file(balance_run):
    saved = read_checkpoint(newest_checkpoint(balance_run))["benchmarl"]["config"]
    other = {**saved, "seed": 1}
    assert compatibility.check_config(saved, other, by_name=False) == {"seed": (0, 1)}
    with pytest.raises(ConfigError, match="seed was 0, and is now 1"):
        compatibility.check_config(saved, other, by_name=True)
