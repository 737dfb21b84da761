"""An algorithm's recommendations reach the fields that the user has not set, and no others."""

from pathlib import Path

import pytest
from helpers import TINY, TINY_COMMAND, assert_same, outcome
from torch import nn

from benchmarl import cli
from benchmarl.algorithms import HappoConfig, Ia2cConfig, PqnVdnConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.advice import advised
from benchmarl.hydra_config import jobs_of_sweep
from benchmarl.models import GruConfig, MlpConfig


def is_shared(config):
    return advised(HappoConfig(), config, MlpConfig(), MlpConfig())[0].share_policy_params


def test_in_python_a_field_is_set_by_keyword_by_assignment_or_in_an_own_file():
    assigned = ExperimentConfig.get_from_yaml()
    assert not is_shared(assigned)
    assert not is_shared(ExperimentConfig(lr=0.1))
    assigned.share_policy_params = True
    Path("mine.yaml").write_text("share_policy_params: true")
    own = ExperimentConfig.get_from_yaml("mine.yaml")
    assert all(map(is_shared, [assigned, own, ExperimentConfig(share_policy_params=True)]))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=0", False),
        ("experiment.share_policy_params=true", True),
        ("experiment={share_policy_params:true}", True),
        ("experiment=mine", True),
        ("experiment=other", False),
    ],
)
def test_in_hydra_a_field_is_set_by_an_override_or_in_an_own_file(override, expected):
    Path("conf/experiment").mkdir(parents=True)
    for name, line in (("mine", "share_policy_params: true"), ("other", "gamma: 0.5")):
        Path(f"conf/experiment/{name}.yaml").write_text(
            f"defaults: [base_experiment, _self_]\n{line}"
        )
    (job,) = jobs_of_sweep(
        ["algorithm=happo", "task=vmas/balance", override], Path("conf").absolute()
    )
    job.check(runs_here=True)
    assert job.saved["experiment"]["fields"]["share_policy_params"] == expected


def test_they_are_printed_and_leave_the_users_configs_as_they_were(capsys):
    config, model = ExperimentConfig(**TINY), MlpConfig([8, 4], activation_class=nn.Tanh)
    run = Experiment(VmasTask.BALANCE.get_from_yaml(), PqnVdnConfig(), model, 0, config)
    expected = "model.norm_class=torch.nn.LayerNorm experiment.exploration_eps_init=1"
    assert f"As pqn_vdn recommends: {expected}\n" in capsys.readouterr().err
    assert (config, model.norm_class) == (ExperimentConfig(**TINY), None)
    norms = [m.normalized_shape for m in run.policy.modules() if isinstance(m, nn.LayerNorm)]
    assert norms == [(8,), (4,)]
    _, recurrent, *_ = advised(PqnVdnConfig(), config, GruConfig(), model)
    assert recurrent.mlp_norm_class is nn.LayerNorm


def test_a2c_makes_one_update_of_the_batch_that_the_user_has_chosen():
    for settings, frames in (({}, 200), ({"on_policy_collected_frames_per_batch": 6000}, 6000)):
        config, *_ = advised(Ia2cConfig(), ExperimentConfig(**settings), MlpConfig(), MlpConfig())
        assert (config.frames_per_batch(True), config.updates_per_iteration(True)) == (frames, 1)


def test_a_named_run_goes_on_with_them(capsys):
    command = ["run", *TINY_COMMAND, "algorithm=happo"]
    cli.main([*command, "experiment.run_name=whole"])
    assert "As happo recommends: experiment.share_policy_params=false\n" in capsys.readouterr().err
    cli.main([*command, "experiment.run_name=half", "experiment.max_n_iters=1"])
    cli.main([*command, "experiment.run_name=half", "experiment.max_n_iters=2"])
    cli.main(["resume", "half", "experiment.max_n_iters=4"])
    assert_same(outcome("whole"), outcome("half"))
