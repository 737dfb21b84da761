"""Presets fill the fields that the user has left unset, and match the studies that tuned them."""

import json
from pathlib import Path

import pytest
import yaml

from benchmarl.algorithms import (
    EnsembleAlgorithmConfig,
    HappoConfig,
    MappoConfig,
    algorithm_config_registry,
)
from benchmarl.cli import commands
from benchmarl.configuration.presets import is_tuned
from benchmarl.environments import task_config_registry
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.recommended_settings import Configs, apply_recommended_settings
from benchmarl.experiment.validation import check_configs
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import MlpConfig
from benchmarl.reporting import exports, write_report
from benchmarl.storage import run_identity
from support.helpers import LEARNERS, ROOT, TINY_COMMAND, assert_same, outcome, python
from support.results import points, write_json, write_run

TUNED = {
    file.stem: yaml.safe_load(file.read_text()) for file in ROOT.glob("fine_tuned/tuned/vmas/*")
}


def resolve(algorithm, task="vmas/balance", preset="tuned", **settings):
    """Return the configs that a run would use, and the lines that it would print."""
    configs = Configs(
        algorithm, ExperimentConfig(preset=preset, **settings), MlpConfig(), MlpConfig()
    )
    return apply_recommended_settings(configs, task_config_registry[task].get_from_yaml())


def job(*overrides):
    """Return the checked job that the command line makes of these overrides."""
    (made,) = compose_jobs(["algorithm=mappo", "task=vmas/balance", *overrides])
    made.check(runs_here=True)
    return made


def test_the_published_settings_are_those_of_the_paper_and_no_others():
    made = job("preset=BenchMARL_VMAS")
    assert made.config.max_n_frames == 10_000_000
    chosen = run_identity.get_non_default_settings(made.saved)
    assert not [key for key in chosen if key.startswith("algorithm.") or key.endswith("cells")]
    own = {k.removeprefix("experiment."): v for k, v in chosen.items() if "experiment." in k}
    assert own == {
        "preset": "benchmarl_vmas",
        "gamma": 0.9,
        "exploration_anneal_frames": 1_000_000,
        "on_policy_collected_frames_per_batch": 60_000,
        "on_policy_n_envs_per_worker": 600,
        "on_policy_minibatch_size": 4096,
        "off_policy_n_envs_per_worker": 60,
        "evaluation_episodes": 200,
    }


def test_python_and_the_command_line_agree_and_leave_the_users_configs():
    algorithm, made = MappoConfig.get_from_yaml(), job("preset=tuned")
    configs, (line,) = resolve(algorithm)
    assert configs == (
        made.algorithm_config,
        made.config,
        made.model_config,
        made.critic_model_config,
    )
    assert configs.algorithm.lmbda == TUNED["mappo"]["algorithm"]["lmbda"]
    assert algorithm == MappoConfig()
    count = sum(
        value != getattr(type(config)(), name)
        for config in configs
        for name, value in vars(config).items()
        if name != "preset"
    )
    assert line.startswith(f"preset=tuned sets {count} options for mappo.")
    # Typing the preset's values gives the same run.
    typed = job(
        *(
            f"{section}.{name}={value}"
            for section, fields in TUNED["mappo"].items()
            for name, value in fields.items()
        )
    )
    expected = run_identity.flatten_config(made.saved) | {"experiment.preset": None}
    assert run_identity.flatten_config(typed.saved) == expected


def test_a_changed_preset_value_is_printed_beside_the_presets():
    _, (_, line) = resolve(MappoConfig(lmbda=0.5), max_n_frames=200_000)
    assert line == (
        "Your overrides: max_n_frames=200000 (preset: 2400000), algorithm.lmbda=0.5 (preset: 0.95)"
    )


def test_an_override_wins_even_with_the_default_value():
    kept = ["experiment.lr=5e-5", "algorithm.normalize_values=false", "model.num_cells=[256,256]"]
    made = job(*kept, "preset=tuned")
    assert (made.config.lr, made.model_config.num_cells) == (5e-5, [256, 256])
    assert (made.algorithm_config.normalize_values, made.algorithm_config.normalize_advantages) == (
        False,
        True,
    )
    assert made.startup_messages[-1].startswith("Your overrides: lr=5e-05 (preset: 0.0026), ")
    assert not resolve(MappoConfig(normalize_values=False))[0].algorithm.normalize_values


def test_another_algorithm_is_marked_untuned_and_keeps_what_it_recommends():
    (_, config, *_), lines = resolve(HappoConfig())
    assert lines[0] == "Untuned: happo on vmas uses the settings tuned for mappo on VMAS."
    assert (config.lr, config.gamma) == (5e-4, TUNED["mappo"]["experiment"]["gamma"])
    assert not any("stay" in line for line in lines)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("ia2c", "ippo"), ("isac", "masac"), ("matd3", "maddpg"), ("vdn", "qmix"), ("iqn", "iql")],
)
def test_an_untuned_algorithm_borrows_from_the_most_similar_tuned_one(name, nearest):
    assert f"tuned for {nearest} on" in resolve(algorithm_config_registry[name]())[1][0]


def test_another_family_is_marked_untuned_and_keeps_its_environments():
    (_, config, *_), lines = resolve(MappoConfig(), "games/bandit")
    assert lines[0].startswith("Untuned: mappo on games")
    assert (config.on_policy_n_envs_per_worker, config.gamma) == (10, 0.99)
    assert config.lr == TUNED["mappo"]["experiment"]["lr"]
    in_turns = resolve(algorithm_config_registry["iql"](), "pettingzoo/tictactoe")[0]
    assert (in_turns.algorithm.n_step, TUNED["iql"]["algorithm"]["n_step"]) == (1, 3)


@pytest.mark.parametrize("preset", ["tuned", "benchmarl_vmas"])
def test_a_preset_suits_every_algorithm_and_a_second_pass_changes_nothing(preset):
    task = task_config_registry["vmas/balance"].get_from_yaml()
    for name in LEARNERS:
        configs, lines = resolve(algorithm_config_registry[name](), preset=preset)
        check_configs(
            task, configs.algorithm, configs.model, 0, configs.experiment, configs.critic_model
        )
        assert lines[0].startswith("Untuned") == (preset == "tuned" and not is_tuned(name))
        assert apply_recommended_settings(configs, task)[0] == configs


def test_an_algorithm_does_not_take_a_presets_values_for_the_users():
    rainbow, a2c = (algorithm_config_registry[name]() for name in ("rainbow", "maa2c"))
    assert resolve(rainbow)[0].experiment.exploration_eps_end == 0
    assert resolve(rainbow, exploration_eps_end=0.05)[0].experiment.exploration_eps_init == 0.8
    for task, preset, envs in (
        ("vmas/balance", "tuned", 500),
        ("games/bandit", "tuned", 10),
        ("vmas/balance", "benchmarl_vmas", 600),
    ):
        config = resolve(a2c, task, preset)[0].experiment
        assert config.on_policy_collected_frames_per_batch == 20 * envs
        assert config.on_policy_minibatch_size == 20 * envs


def test_an_algorithm_borrows_the_fields_that_it_inherits_also_in_an_ensemble():
    assert resolve(algorithm_config_registry["pqn_vdn"]())[0].algorithm.lmbda == 0.85
    assert resolve(HappoConfig())[0].algorithm.lmbda == TUNED["mappo"]["algorithm"]["lmbda"]
    for name in TUNED:
        member = algorithm_config_registry[name]()
        alone, within = (
            resolve(a)[0] for a in (member, EnsembleAlgorithmConfig({"agents": member}))
        )
        assert within.algorithm.algorithm_configs_map["agents"] == alone.algorithm
        assert within.experiment == alone.experiment


@pytest.mark.parametrize(
    "own", [{"lr": 0}, {"lr_schedule": "constant"}, {"group_overrides": {"agents": {"lr": 1e-5}}}]
)
def test_the_presets_lr_end_is_dropped_for_a_lower_or_constant_learning_rate(own):
    assert resolve(MappoConfig(), **own)[0].experiment.lr_end == 0
    assert resolve(MappoConfig(), lr=1e-3)[0].experiment.lr_end == 5e-5


def test_other_models_and_families_are_told_what_a_preset_was_made_for():
    assert (
        job("preset=tuned", "model=layers/gru")
        .startup_messages[0]
        .startswith("Untuned: these models")
    )
    assert "made for VMAS" in resolve(MappoConfig(), "games/bandit", "benchmarl_vmas")[1][0]


@pytest.mark.parametrize("name", TUNED)
def test_discrete_actions_are_untuned_where_continuous_ones_were_tuned(name, monkeypatch):
    monkeypatch.setattr(exports, "draw_figures", lambda *_: [])
    config = algorithm_config_registry[name]()
    has_a_choice = config.supports_continuous_actions() and config.supports_discrete_actions()
    has_a_choice &= not config.prefers_continuous_actions(
        ExperimentConfig(prefer_continuous_actions=False)
    )
    lines = resolve(config, prefer_continuous_actions=False)[1]
    assert lines[0].startswith("Untuned: discrete actions") == has_a_choice

    changes = {"experiment.preset": "tuned", "experiment.prefer_continuous_actions": False}
    write_run(Path("out/run"), 0, run := points([0, 1]), changes)
    write_json(Path("out/run/run.json"), {(name, "balance", 0): run})
    assert ("Untuned" in {note.kind for note in write_report("out").notes}) == has_a_choice


def test_a_tuned_algorithm_is_one_method_across_families_of_tasks(monkeypatch):
    monkeypatch.setattr(exports, "draw_figures", lambda *_: [])
    for family, gamma in (("vmas", 0.98), ("games", 0.99)):
        for lr in (0.1, 0.2):
            changes = {"experiment.preset": "tuned", "experiment.gamma": gamma, "experiment.lr": lr}
            folder, run = Path(f"out/{family}{lr}"), points([0, lr])
            write_run(folder, 0, run, changes)
            write_json(folder / f"{folder.name}.json", {("mappo", "balance", 0): run}, family)
    result = write_report("out")
    assert list(result.ranking) == ["mappo lr=0.2", "mappo lr=0.1"]
    assert not {"Missing", "Not ranked"} & {note.kind for note in result.notes}


def test_a_misspelled_preset_is_named():
    with pytest.raises(ConfigError, match=r"preset is 'tund'\. Did you mean tuned"):
        job("preset=tund")
    with pytest.raises(ConfigError, match="Did you mean preset"):
        job("presets=tuned")


def test_a_longer_run_says_that_its_schedule_has_ended_and_takes_no_other_preset(capsys):
    command = ["run", *TINY_COMMAND, "preset=tuned", "experiment.compile=never"]
    commands.main([*command, "experiment.run_name=r", "experiment.max_n_iters=1"])
    assert "stays at lr_end" not in capsys.readouterr().err
    commands.main(["resume", "r", "experiment.max_n_iters=2"])
    assert "stays at lr_end after the first budget of 12 frames" in capsys.readouterr().err
    commands.main(["resume", "r", "experiment.max_n_iters=3", "experiment.schedule_frames=36"])
    assert "stays at lr_end" not in capsys.readouterr().err
    with pytest.raises(ConfigError, match="another preset would fill none"):
        Experiment.reload_from_file("r", {"preset": "benchmarl_vmas"})


@pytest.mark.slow
@pytest.mark.parametrize("compile", ["never", "always"])
def test_a_run_with_a_preset_resumes_exactly(compile):
    command = ["run", *TINY_COMMAND, "preset=tuned", f"experiment.compile={compile}"]
    command.append("experiment.schedule_frames=48")
    commands.main([*command, "experiment.run_name=whole"])
    for iterations in (1, 2):
        commands.main(
            [*command, "experiment.run_name=half", f"experiment.max_n_iters={iterations}"]
        )
    python("-m", "benchmarl", "resume", "half", "experiment.max_n_iters=4")
    assert_same(outcome("whole"), outcome("half"))


@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_preset_is_the_best_of_sixteen_trials_on_other_seeds(name):
    lines = (ROOT / "fine_tuned" / "trials" / f"{name}.jsonl").read_text().splitlines()
    trials = list(map(json.loads, lines))
    assert [trial["seed"] for trial in trials] == list(range(100, 116))
    assert TUNED[name] == max(trials, key=lambda trial: trial["score"])["settings"]
