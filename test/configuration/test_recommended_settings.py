"""An algorithm's recommendations reach the fields that the user has not set, and no others."""

import dataclasses
from pathlib import Path

import hydra
import pytest
from torch import nn

from benchmarl.algorithms import (
    EnsembleAlgorithmConfig,
    HappoConfig,
    Ia2cConfig,
    MappoConfig,
    MatConfig,
    PqnVdnConfig,
    RainbowConfig,
)
from benchmarl.cli import commands
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.recommended_settings import Configs, apply_recommended_settings
from benchmarl.hydra_config import compose_jobs, load_experiment_config_from_hydra
from benchmarl.models import EnsembleModelConfig, GruConfig, MlpConfig, SequenceModelConfig
from support.helpers import TINY, TINY_COMMAND, assert_same, outcome

BALANCE = VmasTask.BALANCE.get_from_yaml()


def resolve(algorithm, config=None, model=None):
    """Return the configs that a run would use."""
    return apply_recommended_settings(
        Configs(algorithm, config or ExperimentConfig(), model or MlpConfig(), MlpConfig()), BALANCE
    )[0]


def is_shared(config):
    """Return whether parameter sharing stays on, which HAPPO recommends turning off."""
    return resolve(HappoConfig(), config).experiment.share_policy_params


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
    (job,) = compose_jobs(
        ["algorithm=happo", "task=vmas/balance", override], Path("conf").absolute()
    )
    job.check(runs_here=True)
    assert job.saved["experiment"]["fields"]["share_policy_params"] == expected


def test_recommendations_are_printed_and_leave_the_users_configs_unchanged(capsys):
    config, model = ExperimentConfig(**TINY), MlpConfig([8, 4], activation_class=nn.Tanh)
    run = Experiment(BALANCE, PqnVdnConfig(), model, 0, config)
    expected = "model.norm_class=torch.nn.LayerNorm, exploration_eps_init=1"
    assert f"Using the settings that pqn_vdn recommends: {expected}\n" in capsys.readouterr().err
    assert (config, model.norm_class) == (ExperimentConfig(**TINY), None)
    norms = [m.normalized_shape for m in run.policy.modules() if isinstance(m, nn.LayerNorm)]
    assert norms == [(8,), (4,)]


def test_a_declined_recommendation_is_printed_beside_the_users_value():
    config = ExperimentConfig(share_policy_params=True)
    _, (_, line) = apply_recommended_settings(
        Configs(HappoConfig(), config, MlpConfig(), MlpConfig()), BALANCE
    )
    assert line == "Your overrides: share_policy_params=true (recommended: false)"


def test_a_default_of_a_subclass_and_an_edit_in_place_count_as_set():
    @dataclasses.dataclass
    class Mine(ExperimentConfig):
        lr: float = 0.01

    model = MlpConfig()
    model.num_cells[0] = 32
    configs = resolve(MatConfig(), Mine(), model)
    assert (configs.experiment.lr, configs.model.num_cells) == (0.01, [32, 256])


def test_recommendations_reach_the_members_of_sequences_and_ensembles():
    sequence = SequenceModelConfig([MlpConfig(norm_class=None), GruConfig()], [4])
    model = resolve(
        PqnVdnConfig(), model=EnsembleModelConfig({"a": sequence, "b": MlpConfig()})
    ).model
    (first, second), other = model.of_group("a").model_configs, model.of_group("b")
    assert (first.norm_class, second.mlp_norm_class) == (None, nn.LayerNorm)
    assert (other.norm_class, sequence.model_configs[1].mlp_norm_class) == (nn.LayerNorm, None)
    config = resolve(EnsembleAlgorithmConfig({"a": HappoConfig(), "b": MatConfig()})).experiment
    assert (config.lr, config.on_policy_n_minibatch_iters) == (5e-4, 45)

    command = "algorithm=pqn_vdn task=games/bandit model=sequence model.intermediate_sizes=[4]"
    layers = [f"model/layers@model.layers.l{i}=mlp" for i in (1, 2)]
    (job,) = compose_jobs([*command.split(), *layers, "model.layers.l1.norm_class=null"])
    job.check(runs_here=True)
    assert [m.norm_class for m in job.model_config.model_configs] == [None, nn.LayerNorm]


def test_an_ensemble_names_what_only_one_member_recommends_unless_it_is_set():
    def describe(**fields):
        members = EnsembleAlgorithmConfig({"a": HappoConfig(), "b": MappoConfig()})
        configs = Configs(members, ExperimentConfig(**fields), MlpConfig(), MlpConfig())
        return apply_recommended_settings(configs, BALANCE)[1]

    (line,) = describe(on_policy_n_minibatch_iters=3, group_overrides={"a": {"lr": 0.1}})
    assert line.startswith("happo of a runs without")
    assert ": share_policy_params=false. Set" in line
    own = {"share_policy_params": False, "lr": 5e-4, "on_policy_n_minibatch_iters": 5}
    assert not describe(group_overrides={"a": own})


def test_a_projects_own_root_config_sets_fields():
    Path("conf").mkdir()
    Path("conf/base.yaml").write_text("experiment: {lr: 0.00005}")
    Path("conf/mine.yaml").write_text(
        "defaults: [config, base, _self_]\nexperiment: {share_policy_params: true}\n"
        "hydra: {searchpath: [pkg://benchmarl/conf]}"
    )
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base=None):
        cfg = hydra.compose(
            "mine", ["algorithm=happo", "task=vmas/balance"], return_hydra_config=True
        )
    config = resolve(HappoConfig(), load_experiment_config_from_hydra(cfg.experiment)).experiment
    assert (config.lr, config.share_policy_params, config.on_policy_n_minibatch_iters) == (
        5e-5,
        True,
        5,
    )


@pytest.mark.parametrize(
    ("algorithm", "settings", "first"),
    [
        ({}, {}, 0),
        ({}, {"exploration_eps_end": 0}, 0),
        ({"noisy": False}, {}, 0.8),
        ({"noise_init": 0}, {}, 0.8),
        ({}, {"exploration_eps_end": 0.05}, 0.8),
        ({}, {"group_overrides": {"agents": {"noisy": False}}}, 0.8),
    ],
)
def test_rainbow_gives_up_epsilon_only_for_noise(algorithm, settings, first):
    config = resolve(RainbowConfig(**algorithm), ExperimentConfig(**settings)).experiment
    assert config.exploration_eps_init == first


def test_a2c_makes_one_update_of_the_batch_that_the_user_has_chosen():
    for settings, frames in (({}, 200), ({"on_policy_collected_frames_per_batch": 6000}, 6000)):
        config = resolve(Ia2cConfig(), ExperimentConfig(**settings)).experiment
        assert (config.frames_per_batch(True), config.updates_per_iteration(True)) == (frames, 1)


@pytest.mark.parametrize("model", [MlpConfig([4]), GruConfig(4)], ids=["mlp", "gru"])
def test_a2cs_update_has_the_whole_of_a_batch_that_does_not_divide(model):
    sizes = {"on_policy_n_envs_per_worker": 4, "on_policy_collected_frames_per_batch": 41}
    config = ExperimentConfig(**sizes, sequence_length=8 if model.is_rnn else None, render=False)
    run = Experiment(BALANCE, Ia2cConfig(), model, 0, config)
    buffer = run.replay_buffers["agents"]
    assert (buffer.batch_size, run.config.updates_per_iteration(True)) == (
        buffer.storage.max_size,
        1,
    )


@pytest.mark.slow
def test_a_named_run_resumes_with_its_recommended_settings(capsys):
    command = ["run", *TINY_COMMAND, "algorithm=happo"]
    commands.main([*command, "experiment.run_name=whole"])
    assert "happo recommends: share_policy_params=false\n" in capsys.readouterr().err
    commands.main([*command, "experiment.run_name=half", "experiment.max_n_iters=1"])
    commands.main([*command, "experiment.run_name=half", "experiment.max_n_iters=2"])
    commands.main(["resume", "half", "experiment.max_n_iters=4"])
    assert_same(outcome("whole"), outcome("half"))


@pytest.mark.filterwarnings("ignore:.*is not available")
def test_a_package_in_the_search_path_may_be_missing():
    command = ["algorithm=happo", "task=vmas/balance", "hydra.searchpath=['pkg://not_installed']"]
    (job,) = compose_jobs(command)
    assert not is_shared(job.config)
