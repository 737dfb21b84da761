"""The published presets have their authors' values, and presets may choose the models."""

import dataclasses

import pytest
from torch import nn

from benchmarl.algorithms import MappoConfig, QmixConfig, algorithm_config_registry
from benchmarl.benchmark import Benchmark
from benchmarl.configuration import presets
from benchmarl.configuration.fields import flatten_nested_configs
from benchmarl.configuration.presets import PUBLISHED, TUNED, TaskPreset, is_tuned, list_families
from benchmarl.environments import task_config_registry
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.experiment.recommended_settings import Configs, apply_recommended_settings
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import GruConfig, MlpConfig, model_config_registry
from support.helpers import assert_same, weights

LBF = "lbf/foraging_8x8_2p_2f_coop"
TASKS = {
    "bsuite": "bsuite/catch",
    "lbf": LBF,
    "rware": "rware/tiny_2ag",
    "mpe": "pettingzoo/simple_spread",
    "smax": "smax/3m",
    "overcooked": "overcooked/cramped_room",
}
COVERED = [
    (preset, TASKS[family], algorithm)
    for preset in (*PUBLISHED, TUNED)
    for family in list_families(preset)
    for algorithm in TaskPreset(preset, TASKS[family]).list_algorithms()
]


def resolve(algorithm, task=LBF, preset="papoudakis2021", model=None, **task_config):
    """Return the configs that a run would use, and the lines that it would print."""
    if isinstance(algorithm, str):
        algorithm = algorithm_config_registry[algorithm]()
    models = model or MlpConfig().mark_placeholder(), MlpConfig().mark_placeholder()
    task = task_config_registry[task].get_from_yaml()
    task.config.update(task_config)
    configs = Configs(algorithm, ExperimentConfig(preset=preset), *models)
    return apply_recommended_settings(configs, task)


def job(*overrides):
    (made,) = compose_jobs(["algorithm=qmix", f"task={LBF}", "preset=papoudakis2021", *overrides])
    made.check(runs_here=True)
    return made


def test_every_value_of_every_preset_reaches_a_valid_field():
    of_models = {
        name for cls in model_config_registry.values() for name in cls.__dataclass_fields__
    }
    for preset, task, algorithm in COVERED:
        configs, lines = resolve(algorithm, task, preset)
        assert not [line for line in lines if line.startswith(("Untuned", "Your"))]
        for config in configs:
            config.check_fields(f"{preset} {task} {algorithm}")
        task_config = task_config_registry[task].get_from_yaml().config
        for key, value in TaskPreset(preset, task, task_config).read(algorithm).items():
            section, _, name = key.partition(".")
            if section in ("experiment", "algorithm"):
                assert flatten_nested_configs(vars(getattr(configs, section)))[name] == value, key
            elif section.endswith("model"):
                assert name in {*of_models, "name"}, key


@pytest.mark.parametrize("family", ["lbf", "rware", "mpe"])
def test_the_paper_has_nine_algorithms_each_with_41_evaluations_of_100_episodes(family):
    names = TaskPreset("papoudakis2021", TASKS[family]).list_algorithms()
    assert names == ["coma", "ia2c", "ippo", "iql", "maa2c", "maddpg", "mappo", "qmix", "vdn"]
    for name in names:
        (algorithm, config, *_), _ = resolve(name, TASKS[family])
        budget = (20 if algorithm.on_policy() else 2) * (2 if family == "rware" else 1) * 10**6
        assert (config.max_n_frames, config.evaluation_episodes) == (budget, 100)
        assert config.evaluation_interval * 40 == budget
        assert not algorithm.prefers_continuous_actions(config)


def test_mappo_on_the_warehouse_has_the_papers_values():
    (algorithm, config, model, critic), _ = resolve("mappo", "rware/tiny_4ag")
    assert (config.lr, config.soft_target_update, config.polyak_tau) == (5e-4, True, 0.01)
    assert (config.rewards.team_sum, config.rewards.standardize) == (True, None)
    assert (algorithm.entropy_coef, algorithm.n_step) == (0.001, 10)
    assert model == critic == MlpConfig([128, 128], activation_class=nn.ReLU)


def test_a_preset_chooses_the_model_alike_on_the_command_line_and_in_python():
    expected = GruConfig(64, mlp_num_cells=[], mlp_activation_class=nn.ReLU, input_layer=True)
    assert job().model_config == expected
    task = task_config_registry[LBF].get_from_yaml()
    benchmark = Benchmark(
        [QmixConfig()], None, [task], [0], ExperimentConfig(preset="papoudakis2021")
    )
    (run,) = benchmark.get_experiments()
    assert (run.model_config, run.model_name, run.config) == (expected, "gru", job().config)
    run.close()


@pytest.mark.parametrize("choice", ["model=layers/mlp", "model.num_cells=[256,256]"])
def test_a_chosen_model_stays_and_is_named(choice):
    made = job(choice)
    assert made.model_config == MlpConfig(activation_class=nn.ReLU)
    assert "Your model is mlp, where the preset's is gru." in made.startup_messages
    assert resolve("qmix", model=MlpConfig())[0].model == made.model_config


def test_a_nested_option_that_the_user_names_wins():
    rewards = job("experiment.rewards.team_sum=false").config.rewards
    assert (rewards.team_sum, rewards.standardize) == (False, "batch")


@pytest.mark.parametrize(
    ("algorithm", "task", "preset", "message"),
    [
        ("masac", LBF, "papoudakis2021", "On lbf, it covers coma, ia2c"),
        ("happo", LBF, "papoudakis2021", "no published settings for happo"),
        ("mappo", "vmas/balance", "papoudakis2021", "covers the families lbf, mpe, rware"),
        ("mappo", "overcooked/cramped_room", "jaxmarl", "it covers ippo, iql, pqn_vdn, vdn"),
    ],
)
def test_a_combination_that_was_never_published_is_refused(algorithm, task, preset, message):
    with pytest.raises(ConfigError, match=message):
        resolve(algorithm, task, preset)


def test_a_users_variant_gets_the_settings_of_the_algorithm_that_it_extends():
    @dataclasses.dataclass
    class VariantConfig(MappoConfig):
        pass

    assert resolve(VariantConfig())[0].experiment == resolve("mappo")[0].experiment


def test_a_task_that_differs_from_the_published_one_is_named_and_left_as_it_is():
    hint = "A preset leaves the task as it is. For its own, add task.max_cycles=25."
    assert hint in resolve("mappo", TASKS["mpe"])[1]
    assert hint not in resolve("mappo", TASKS["mpe"], max_cycles=25)[1]
    for flatten, name in ((True, "MlpConfig"), (False, "CnnConfig")):
        configs, _ = resolve("ippo", TASKS["overcooked"], "jaxmarl", flatten=flatten)
        assert type(configs.model).__name__ == type(configs.critic_model).__name__ == name


def test_a_tuned_family_has_values_by_task_and_lends_them_to_similar_algorithms(monkeypatch):
    blocks = [
        {"algorithms": ["mappo"], "experiment": {"lr": 0.1}, "model": {"name": "gru"}},
        {"tasks": ["tiny_4ag"], "experiment": {"lr": 0.2}},
    ]
    read = presets._read_blocks
    monkeypatch.setattr(
        presets, "_read_blocks", lambda n: blocks if n == "tuned/rware" else read(n)
    )
    for task, lr in (("rware/tiny_2ag", 0.1), ("rware/tiny_4ag", 0.2)):
        configs, lines = resolve("mappo", task, TUNED)
        assert (configs.experiment.lr, type(configs.model), len(lines)) == (lr, GruConfig, 1)
    assert is_tuned("mappo", "rware/tiny_2ag", ["GruConfig", "MlpConfig"])
    assert not is_tuned("mappo", "rware/tiny_2ag", ["MlpConfig", "MlpConfig"])
    assert resolve("happo", "rware/tiny_2ag", TUNED)[1][0].endswith("tuned for mappo on rware.")
    assert resolve("qmix", "rware/tiny_2ag", TUNED)[1][0].endswith("tuned for qmix on VMAS.")


@pytest.mark.slow
@pytest.mark.parametrize("name", TaskPreset("papoudakis2021", LBF).list_algorithms())
def test_a_run_with_the_papers_settings_resumes_exactly(name):
    def start():
        config = ExperimentConfig(
            preset="papoudakis2021", evaluation=False, compile="never", episodes={"batch_size": 2}
        )
        task = task_config_registry[LBF].get_from_yaml()
        return Experiment(task, algorithm_config_registry[name](), None, 0, config)

    run = start()
    for _ in range(2):
        run.step()
    resumed = Experiment.reload_from_file(run.save_checkpoint(), {"save_folder": "copy"})
    for each in (run, resumed) * 2:
        each.step()
    assert_same(weights(run), weights(resumed))
