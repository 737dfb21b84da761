"""Configs: one declaration, the same from Python and Hydra, and clear errors."""

import dataclasses
import json
import re
from pathlib import Path

import hydra
import pytest
import yaml
from omegaconf import OmegaConf, ValidationError
from torch import nn

from benchmarl import hydra_config
from benchmarl.algorithms import MappoConfig, algorithm_config_registry
from benchmarl.cli.write_defaults import render_defaults
from benchmarl.configuration.field_roles import NOT_IDENTIFYING, is_runtime_only
from benchmarl.configuration.fields import flatten_nested_configs
from benchmarl.configuration.option_help import describe_options
from benchmarl.configuration.registry import conf_folder, list_choices
from benchmarl.environments import VmasTask, _task_class_registry, task_config_registry
from benchmarl.errors import ConfigError, MissingPackageError
from benchmarl.experiment import Callback, ExperimentConfig
from benchmarl.models import MlpConfig, model_config_registry
from support import sum_game_client
from support.helpers import tiny

CONFIGS = {
    "experiment/base_experiment": ExperimentConfig,
    **{f"algorithm/{name}": config for name, config in algorithm_config_registry.items()},
    **{f"model/layers/{name}": config for name, config in model_config_registry.items()},
}


@pytest.mark.parametrize(("file", "config"), CONFIGS.items())
def test_the_packaged_yaml_gives_the_defaults_of_the_dataclass(file, config):
    assert config.get_from_yaml() == config()
    keys = yaml.safe_load((conf_folder() / f"{file}.yaml").read_text()).keys()
    assert keys - {"defaults", "name"} == {field.name for field in dataclasses.fields(config)}


def test_the_generated_yaml_files_are_up_to_date():
    rendered = render_defaults()
    assert rendered.keys() == {conf_folder() / f"{file}.yaml" for file in CONFIGS}
    stale = [path.name for path, text in rendered.items() if path.read_text() != text]
    assert not stale, "Run: python -m benchmarl.cli.write_defaults"


def test_an_option_is_described_with_its_type_default_range_and_section():
    options = {option.name: option for option in describe_options(ExperimentConfig)}
    gamma, frames = options["gamma"], options["max_n_frames"]
    assert (gamma.type, gamma.default, gamma.allowed) == ("float", 0.99, "at least 0, at most 1")
    assert (frames.type, options["compile"].allowed) == ("int | None", "auto, always, never")
    assert (options["lr"].heading, options["lr_end"].heading) == ("Optimizer", None)
    assert list(options).index("lr_end") < list(options).index("polyak_tau")
    assert options["resume"].children[0].name == "accept_changes"
    assert all(option.help.endswith(".") for option in options.values())


def test_the_roles_of_fields_name_real_fields():
    fields = {f"experiment.{name}" for name in ExperimentConfig.__dataclass_fields__}
    nested = flatten_nested_configs(vars(ExperimentConfig()))
    fields |= {f"experiment.{name}" for name in nested}
    assert fields >= NOT_IDENTIFYING
    scoring = set(filter(is_runtime_only, fields)) - NOT_IDENTIFYING
    assert scoring == {name for name in fields if name.startswith("experiment.evaluation")}
    assert not is_runtime_only("experiment.lr")


@pytest.mark.parametrize(
    ("method", "on_policy", "off_policy"),
    [
        ("collected_frames_per_batch", 10, 7),
        ("n_envs_per_worker", 4, 3),
        ("steps_per_batch", 3, 3),
        ("frames_per_batch", 12, 9),
        ("train_batch_size", 10, 16),
        ("train_minibatch_size", 4, 16),
        ("n_optimizer_steps", 2, 5),
        ("updates_per_iteration", 6, 5),
        ("replay_buffer_memory_size", 10, 99),
        ("get_max_n_frames", 45, 42),
        ("get_max_n_iters", 5, 6),
        ("frames_at_end", 48, 45),
        ("get_exploration_anneal_frames", 15, 14),
    ],
)
def test_derived_sizes_match_hand_worked_values(method, on_policy, off_policy):
    config = ExperimentConfig(
        max_n_frames=45,
        max_n_iters=6,
        on_policy_collected_frames_per_batch=10,
        on_policy_n_envs_per_worker=4,
        on_policy_minibatch_size=4,
        on_policy_n_minibatch_iters=2,
        off_policy_collected_frames_per_batch=7,
        off_policy_n_envs_per_worker=3,
        off_policy_train_batch_size=16,
        off_policy_n_optimizer_steps=5,
        off_policy_memory_size=99,
    )
    assert [getattr(config, method)(kind) for kind in (True, False)] == [on_policy, off_policy]


def test_auto_compiles_from_five_thousand_steps_and_updates():
    # An iteration has 600 steps and 45 * 15 updates.
    worth = [ExperimentConfig(max_n_iters=n).is_worth_compiling(True) for n in (3, 4)]
    assert worth == [False, True]


def test_the_optimizer_gets_its_keywords_in_order_of_precedence():
    def get_settings(**fields):
        return ExperimentConfig(**fields).make_optimizer([nn.Parameter()]).defaults

    adam = get_settings(lr=0.5, adam_eps=0.1, adam_extra_kwargs={"weight_decay": 0.2})
    assert [adam[key] for key in ("lr", "eps", "weight_decay", "fused")] == [0.5, 0.1, 0.2, True]
    adam = get_settings(adam_eps=0.1, optimizer_kwargs={"eps": 0.3, "foreach": True})
    assert (adam["eps"], adam["fused"]) == (0.3, None)


def test_a_group_override_reaches_only_its_group_and_survives_later_edits():
    config = ExperimentConfig(group_overrides={"a": {"lr": "1e-3", "lmbda": 0.5}})
    config.validate(on_policy=True)
    of_a = config.of_group("a")
    assert config.group_overrides["a"]["lr"] == 0.001
    assert config.of_group("b") is config
    assert config.algorithm_of_group("a", MappoConfig()) == MappoConfig(lmbda=0.5)
    config.lr, config.gamma = 0.5, 0.25
    config.copy_edits_to(of_a, "a")
    assert (of_a.lr, of_a.gamma) == (0.001, 0.25)


def test_restore_map_location_warns_that_it_has_no_effect():
    with pytest.warns(UserWarning, match="restore_map_location has no effect"):
        ExperimentConfig(restore_map_location="cpu").validate(on_policy=True)


def compose(*overrides):
    with hydra.initialize_config_module("benchmarl.conf", version_base=None):
        return hydra.compose("config", list(overrides))


def test_a_tasks_schema_takes_its_values_and_types_from_its_yaml():
    assert list_choices("task") == sorted(task_config_registry)
    cfg = compose("algorithm=ippo", "task=vmas/balance", "task.package_mass=2")
    task = hydra_config.load_task_config_from_hydra(cfg.task, "vmas/balance")
    expected = {"max_steps": 100, "n_agents": 4, "random_package_pos_on_line": True}
    assert task.config == expected | {"package_mass": 2}
    schema = OmegaConf.structured(_task_class_registry["vmas_balance"])
    with pytest.raises(ValidationError):
        schema.n_agents = "many"


@pytest.mark.slow
def test_every_task_is_the_same_from_hydra_and_from_python():
    Path("spaces.json").write_text(json.dumps(sum_game_client.SPACES))
    for name, task in task_config_registry.items():
        from_python, overrides = task.get_from_yaml(), []
        if name == "external/own":  # It has no default spaces.
            from_python.config["spaces"] = sum_game_client.SPACES
            overrides = ["task.spaces=spaces.json"]
        cfg = compose("algorithm=ippo", f"task={name}", *overrides)
        assert hydra_config.load_task_config_from_hydra(cfg.task, name) == from_python


def test_hydra_overrides_reach_the_experiment():
    cfg = compose(
        "algorithm=ippo",
        "task=vmas/navigation",
        "task.n_agents=2",
        "+task.n_lidar_rays=3",
        "seed=5",
        "experiment.lr=3e-2",
        "experiment.render=false",
        "model.activation_class=torch.nn.ReLU",
        "critic_model.num_cells=[4]",
        "algorithm.lmbda=1",
    )
    run = hydra_config.load_experiment_from_hydra(cfg, "vmas/navigation")
    assert (run.algorithm_name, run.seed, run.config.lr, run.algorithm.lmbda) == (
        "ippo",
        5,
        0.03,
        1,
    )
    assert run.observation_spec["agents", "observation"].shape == (2, 9)
    assert run.model_config == MlpConfig(activation_class=nn.ReLU)
    assert run.critic_model_config == MlpConfig(num_cells=[4])


def test_an_outside_project_composes_on_ours(tmp_path):
    (tmp_path / "task" / "vmas").mkdir(parents=True)
    (tmp_path / "task/vmas/wheel.yaml").write_text(
        "defaults: [vmas_wheel_config, _self_]\nn_agents: 2"
    )
    (tmp_path / "mine.yaml").write_text(
        "defaults: [{experiment: base_experiment}, {algorithm: mappo}, {task: vmas/wheel},"
        " _self_]\n"
        "hydra: {searchpath: [pkg://benchmarl/conf]}\nexperiment: {lr: 1e-4}"
    )
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        cfg = hydra.compose("mine")
    assert hydra_config.load_experiment_config_from_hydra(cfg.experiment) == ExperimentConfig(
        lr=1e-4
    )
    assert hydra_config.load_algorithm_config_from_hydra(cfg.algorithm) == MappoConfig()
    assert (cfg.task.n_agents, cfg.task.line_mass) == (2, 30)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    path = Path("mes réglages.yaml")
    path.write_text(
        "lr: 1e-4\nmax_n_frames: 3e5\ncompile: Never\nrun_name: été\n", encoding, newline=newline
    )
    expected = ExperimentConfig(lr=0.0001, max_n_frames=300_000, compile="never", run_name="été")
    config = ExperimentConfig.get_from_yaml(path)
    assert config == expected
    assert type(config.max_n_frames) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama: 0.9", "no field 'gama'. Did you mean gamma"),
        ("LR: 0.9", "no field 'LR'. Did you mean lr"),
        ("lr: 0,1", "experiment.lr is '0,1', but must be a finite number"),
        ("lr: 1\nlr: 2", "duplicate key"),
        ("lr: [", "bad.yaml cannot be read"),
        ("- lr", "not a list"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        ExperimentConfig.get_from_yaml("bad.yaml")


@pytest.mark.parametrize(
    ("config", "typo", "meant"),
    [
        (ExperimentConfig, "max_n_iter", "max_n_iters"),
        (MappoConfig, "lambda_", "lmbda"),
        (MlpConfig, "num_cell", "num_cells"),
    ],
)
def test_a_mistyped_attribute_is_refused_with_the_nearest_name(config, typo, meant):
    with pytest.raises(ConfigError, match=f"no field '{typo}'. Did you mean {meant}"):
        setattr(config(), typo, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "experiment.gamma is 1.5, but must be at most 1"),
        ({"lr": float("nan")}, "experiment.lr is nan"),
        ({"max_n_iters": 2.5}, "experiment.max_n_iters is 2.5, but must be a whole number"),
        ({"max_n_iters": None, "max_n_frames": None}, "Set one of them"),
        ({"render": "no"}, "experiment.render is 'no', but must be true or false"),
        ({"keep_checkpoints_num": 0}, "keep_checkpoints_num is 0, but must be at least 1"),
        ({"loggers": "csv"}, "experiment.loggers is 'csv', but must be a list"),
        ({"loggers": ["tensorbord"]}, "'tensorbord'. Did you mean tensorboard"),
        ({"train_device": "cuda:99"}, "experiment.train_device is 'cuda:99'"),
        ({"sampling_device": "gpu"}, "Set experiment.sampling_device=cpu"),
        ({"adam_extra_kwargs": {"beta": 1}}, "experiment.adam_extra_kwargs is {'beta': 1}"),
        ({"group_overrides": {"agents": {"render": True}}}, "render cannot differ by group"),
        ({"group_overrides": {"agents": {"self_play": True}}}, "self_play cannot differ by group"),
        ({"group_overrides": {"agents": 1}}, "Give fields by group"),
        ({"burn_in": 1}, "Set a shorter experiment.sequence_length"),
        ({"resume": {"retrain": True, "accept_changes": True}}, "Set only one of"),
        ({"run_name": ".."}, "experiment.run_name is '..'"),
        ({"run_name": "a/b"}, "experiment.run_name is 'a/b'"),
        ({"save_folder": "/dev/null/runs"}, "/dev/null/runs"),
        ({"wandb_extra_kwargs": {"project": "other"}}, "experiment.project_name"),
        ({"callbacks": [Callback]}, "must be like [MyCallback()]"),
        ({"callbacks": Callback()}, "must be like [MyCallback()]"),
        ({"task_config": {"package_mass": 0}}, "task.package_mass is 0, but must be above 0"),
        ({"task": "simple_tag", "task_config": {"num_adversaries": 0}}, "task.num_adversaries=0"),
        ({"max_n_frame": 3}, "Did you mean max_n_frames"),
        ({"seed": "one"}, "seed is 'one'"),
        ({"algorithm": MappoConfig(scale_mapping="x")}, "algorithm.scale_mapping is 'x'"),
        ({"model": MlpConfig([0])}, "model.num_cells is 0, but must be at least 1"),
        ({"model": MlpConfig(layer_class=dict)}, "must be a subclass of Module"),
        ({"model": MlpConfig(activation_class="torch.nn.Relu")}, "'torch.nn.Relu'"),
        ({"model": MlpConfig(norm_class=nn.GroupNorm)}, "norm_kwargs=None"),
        ({"model": MlpConfig(num_feature_dims=2)}, "Set num_feature_dims=1"),
        ({"task_config": {"n_agent": 3}}, "no key 'n_agent'. Did you mean n_agents"),
        ({"task_config": {"n_agents": 1}}, "task.n_agents=1"),
        ({"task_config": {"max_steps": 0}}, "task.max_steps is 0"),
        ({"task": VmasTask.BALANCE.get_task({})}, "task.max_steps is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=re.escape(message)):
        tiny(**settings)
    assert not any(tmp_path.iterdir())


def test_a_missing_logger_is_named_with_its_own_package(monkeypatch):
    monkeypatch.setattr("benchmarl.errors.is_installed", lambda _: False)
    with pytest.raises(MissingPackageError, match=r"Run: pip install wandb$"):
        tiny(loggers=["wandb"])
