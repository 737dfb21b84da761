"""A preset file repeats the settings that it was made from, and says how much tuning they had."""

import dataclasses
from pathlib import Path

import pytest
import yaml
from torch import nn

from benchmarl.algorithms import IppoConfig, MappoConfig, algorithm_config_registry
from benchmarl.benchmark.jobs import Job
from benchmarl.environments import task_config_registry
from benchmarl.errors import ConfigError
from benchmarl.experiment import ExperimentConfig
from benchmarl.experiment.dotted_fields import list_fields
from benchmarl.experiment.preset_files import make_preset
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from benchmarl.saved_runs.config_io import deserialize_configs
from benchmarl.storage.tuning_record import Tuning, read_tuning

BALANCE, LBF = "vmas/balance", "lbf/foraging_10x10_3p_3f_2s"


def job(algorithm=None, task=BALANCE, model=None, **settings):
    model, critic = model or MlpConfig().mark_placeholder(), MlpConfig().mark_placeholder()
    task, config = task_config_registry[task].get_from_yaml(), ExperimentConfig(**settings)
    made = Job(task, algorithm or MappoConfig(), model, 0, config, critic)
    made.check(runs_here=True)
    return made


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(yaml.safe_dump(content))
    return path


def values(made):
    fields = list_fields(made.configs)
    return {key: field.value for key, field in fields.items() if key != "experiment.preset"}


@pytest.mark.parametrize("name", sorted(algorithm_config_registry.keys() - {"bc"}))
def test_a_preset_repeats_every_value_of_its_run(name):
    cls = algorithm_config_registry[name]
    # A default value that was chosen on purpose has to outrank the algorithm's recommendation.
    for settings in ({"preset": "tuned"}, {"lr": ExperimentConfig.lr, "rewards": {"scale": 2}}):
        original = job(cls(), **settings)
        content, left_out = make_preset({BALANCE: original.configs}, {})
        assert values(job(cls(), preset=save("p.yaml", content))) == values(original)
        assert left_out == []


def test_values_and_models_that_differ_by_task_are_kept_apart():
    originals = {task: job(task=task, preset="tuned") for task in (BALANCE, LBF)}
    save("p.yaml", make_preset({task: j.configs for task, j in originals.items()}, {})[0])
    for task, original in originals.items():
        assert values(job(task=task, preset="p.yaml")) == values(original)
    assert isinstance(job(task=LBF, preset="p.yaml").model_config, GruConfig)


def test_a_sequence_has_to_be_given_again_and_its_layers_are_filled():
    def sequence(**fields):
        return SequenceModelConfig([MlpConfig(), MlpConfig(**fields)], [8])

    original = job(model=sequence(activation_class=nn.ELU), opponents={"agents": "random"})
    content, left_out = make_preset({BALANCE: original.configs}, {})
    assert left_out == ["experiment.opponents"]
    filled = job(model=sequence(), preset=save("p.yaml", content)).model_config
    assert [layer.activation_class for layer in filled.model_configs] == [nn.Tanh, nn.ELU]
    with pytest.raises(ConfigError, match="Choose the model yourself"):
        job(preset="p.yaml")


def test_an_ablation_overrides_a_field_and_neither_path_nor_record_names_a_run():
    content = {"experiment": {"lr": 0.1}, "algorithm": {"lmbda": 0.5}}
    save("a/preset.yaml", content | {"tuning": {"trials": 9}})
    save("my preset.yml", content | {"tuning": {"trials": 18}})
    command = ["algorithm=mappo", f"task={BALANCE}", "algorithm.lmbda=0.9,0.5"]
    jobs = list(compose_jobs([*command, "preset=a,my preset.yml,null"]))
    for each in jobs:
        each.check(runs_here=True)
    assert [(j.algorithm_config.lmbda, j.config.lr) for j in jobs[:3]] == [
        (0.9, 0.1),
        (0.9, 0.1),
        (0.9, 5e-5),
    ]
    assert jobs[0].name == jobs[1].name != jobs[3].name
    assert [j.config.tuning.trials for j in jobs[:3]] == [9, 18, 0]


def test_a_classs_own_default_yields_to_its_own_preset_but_not_to_anothers():
    @dataclasses.dataclass
    class ShortConfig(MappoConfig):
        lmbda: float = 0.1

    for tuned_for, expected in (("short", 0.5), ("mappo", 0.1)):
        save("p.yaml", {"algorithm": {"name": tuned_for, "lmbda": 0.5}})
        made = job(ShortConfig(), preset=Path("p.yaml"))
        assert made.algorithm_config.lmbda == expected
    assert "Untuned: short uses the settings tuned for mappo." in made.startup_messages


def test_a_dataclass_within_a_config_is_filled_and_overridden_key_by_key(monkeypatch):
    @dataclasses.dataclass
    class Bonus:
        weight: float = 0.0
        size: int = 4

    @dataclasses.dataclass
    class BonusConfig(MappoConfig):
        bonus: Bonus = dataclasses.field(default_factory=Bonus)

    monkeypatch.setitem(algorithm_config_registry, "bonus", BonusConfig)
    save("p.yaml", make_preset({BALANCE: job(BonusConfig(bonus=Bonus(0.5, 8))).configs}, {})[0])
    assert job(BonusConfig(), preset="p.yaml").algorithm_config.bonus == Bonus(0.5, 8)
    assert job(BonusConfig(bonus=Bonus()), preset="p.yaml").algorithm_config.bonus == Bonus()
    command = ["algorithm=bonus", f"task={BALANCE}", "preset=p.yaml", "algorithm.bonus.weight=0"]
    (ablation,) = compose_jobs(command)
    ablation.check(runs_here=True)
    assert ablation.algorithm_config.bonus == Bonus(0, 8)


def test_a_folder_of_studies_serves_by_algorithm_and_then_by_task():
    for lr, (name, task) in enumerate([("mappo", BALANCE), ("mappo", LBF), ("ippo", LBF)], 1):
        content = {"tuning": {"tasks": [task]}, "algorithm": {"name": name}}
        save(f"all/{lr}/preset.yaml", content | {"experiment": {"lr": lr}})
    assert [job(task=task, preset="all").config.lr for task in (BALANCE, LBF)] == [1, 2]
    assert job(IppoConfig(), preset="all").config.lr == 3
    with pytest.raises(ConfigError, match="several studies"):
        job(task="vmas/sampling", preset="all")
    with pytest.raises(ConfigError, match="no study that could serve iql"):
        job(algorithm_config_registry["iql"](), preset="all")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("experiment: {lrr: 1}", "Did you mean experiment.lr"),
        ("experimnt: {lr: 1}", "Did you mean experiment"),
        ("experiment: {gamma: 2}", r"p\.yaml: experiment.gamma is 2"),
        ("experiment: 3", "must be a mapping"),
        ("tuning: {tasks: 3}", "must be a list"),
        ("by_task: {vmas/balanse: {experiment: {lr: 1}}}", "Did you mean vmas/balance"),
        ("by_task: {games/bandit: {lr: 1}}", "lr is not a section"),
        ("{tuning: {trials: 1}, experiment: {tuning.trials: 2}}", "two values for tuning.trials"),
        *(
            (f"experiment: {{{name}: {value}}}", rf"sets experiment\.{name}.*neither where")
            for name, value in {
                **dict.fromkeys(("save_folder", "run_name", "record_to", "project_name"), "a"),
                **dict.fromkeys(("restore_file", "init_from"), "a"),
                "loggers": "[tensorboard]",
                "wandb_extra_kwargs": "{entity: other}",
                "resume": "{retrain: true}",
                "evaluation_task_overrides": "{replay_dir: a}",
            }.items()
        ),
        ("experiment: {external: {require_token: false}}", "neither where"),
        ("experiment: {external.host: 0.0.0.0}", "neither where"),
        ("by_task: {vmas/balance: {experiment: {run_name: a}}}", "neither where"),
        ("format_version: 2", "newer release"),
        (None, "neither a file nor a folder"),
    ],
)
def test_a_bad_file_is_named(text, message):
    if text is not None:
        Path("p.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        job(preset="p.yaml")


def test_no_value_of_a_file_is_dropped_without_a_word():
    content = {
        "experiment": {"tuning": {"trials": 12}, "rewards": {"scale": 2}},
        "algorithm": {"name": "ippo"},
        "tuning": {"seeds": [7]},
        "by_task": {
            "VMAS/Balance": {"experiment": {"rewards": {"standardize": "running"}}},
            "lab/maze": {"experiment": {"lr": 1}},
        },
    }
    made = job(preset=save("p.yaml", content))
    assert (made.config.rewards.scale, made.config.rewards.standardize) == (2, "running")
    assert read_tuning(made.saved, "mappo", BALANCE) == Tuning(12, (7,), None, "for ippo", True)
    assert sum("lab/maze, which is no known task" in line for line in made.startup_messages) == 1


def test_a_run_records_which_values_are_not_the_files():
    save("p.yaml", {"experiment": {"lr": 0.1, "gamma": 0.5}, "model": {"name": "gru"}})
    command = ["algorithm=mappo", f"task={BALANCE}", "preset=p.yaml", "experiment.gamma=0.5"]
    changes = [
        "model=layers/mlp",
        "algorithm.lmbda=0.5",
        "experiment.lr=1",
        "experiment.render=false",
    ]
    for words, expected in ([], []), (changes, ["model", "algorithm.lmbda", "experiment.lr"]):
        (made,) = compose_jobs([*command, *words])
        made.check(runs_here=True)
        assert made.saved["experiment"]["fields"]["tuning.overrides"] == expected


def test_a_written_preset_holds_nothing_that_a_preset_may_not_set():
    original = job(resume={"accept_changes": True}, loggers=[], project_name="mine")
    save("p.yaml", make_preset({BALANCE: original.configs}, {})[0])
    assert not job(preset="p.yaml").config.resume.accept_changes


def test_a_file_from_windows_is_read():
    Path("p.yaml").write_bytes("experiment:\r\n  lr: 1e-4\r\n".encode("utf-8-sig"))
    assert job(preset="p.yaml").config.lr == 1e-4


def test_a_saved_config_cannot_make_its_reader_open_a_preset():
    saved = job().saved
    saved["experiment"]["fields"]["preset"] = "theirs.yaml"
    assert deserialize_configs(saved, {})["config"].preset == "from_file"


def test_each_kind_of_run_says_how_much_tuning_it_had():
    def describe(name="mappo", task=BALANCE, **settings):
        saved = job(algorithm_config_registry[name](), task, **settings).saved
        return str(read_tuning(saved, name, task))

    assert describe(max_n_frames=10, evaluation_episodes=3) == "none"
    assert describe(lr=0.1) == "unknown"
    assert describe(preset="tuned").startswith("16 trials, 16 seeds, frames unknown (preset=tuned")
    assert describe(task=LBF, preset="tuned").startswith("16 trials, 2 seeds")
    assert describe("sable", "rware/tiny_4ag", preset="tuned").startswith("4 trials, 1 seed")
    assert describe("vdn", preset="tuned").startswith("none (preset=tuned")
    assert describe(task=LBF, preset="papoudakis2021").startswith("unknown (the published")
    record = {"trials": 27, "seeds": [7, 8], "frames": 5000, "algorithm": "ippo"}
    assert describe(tuning=record) == "27 trials, 2 seeds, 5,000 frames (for ippo)"
    assert str(Tuning()) == "unknown"
