"""A resumed run equals an uninterrupted one bit for bit, across algorithms and models."""

import pytest
import torch

from benchmarl.algorithms import MappoConfig, MasacConfig, algorithm_config_registry
from benchmarl.environments.vmas.spawning import patch_spawning
from benchmarl.rollout.resetter import Resetter
from benchmarl.storage.status_files import Status
from support import sick_runs
from support.extension_toys import SurprisedMappoConfig, SurprisedQmixConfig
from support.helpers import LEARNERS, assert_differ, tiny, trained, weights
from support.model_toys import seeing, small_gnn
from support.restore_cases import MODELS, TASKS, WHOLE_EPISODES, stateful_settings
from support.restoring import check_split_equals_straight, train_and_restore
from support.tiers import parametrize_tiered
from support.toys import Countdown, ScenarioTask

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

TASK_VARIANTS = [
    {},
    {"algorithm": "ippo", "prefer_continuous_actions": False},
    {"share_policy_params": False, "prefer_continuous_actions": False},
    {"algorithm": "ippo", "share_policy_params": False},
]
# One algorithm of each family, and each kind of model state.
COVERING = [("mappo", "gru", 0), ("masac", "mlp", 1), ("qmix", "lstm", 0), ("matd3", "cnn", 0)]
COVERING += [("maa2c", "gru", 1)]
COMPILED = [
    pytest.param("masac", "mlp", marks=slow),
    pytest.param("qmix", "gru", marks=slow),
    pytest.param("happo", "mlp", marks=slow),
    pytest.param("sable", "mlp", marks=slow),
    pytest.param("coma", "gru", marks=slow),
    pytest.param("wqmix", "gru", marks=exhaustive),
    pytest.param("facmac", "gru", marks=exhaustive),
    pytest.param("hasac", "mlp", marks=slow),
    *(
        pytest.param(*pair, marks=exhaustive)
        for pair in [("maddpg", "lstm"), ("iql", "cnn"), ("mappo", "gru")]
    ),
    *(
        pytest.param(name, "mlp", marks=exhaustive)
        for name in ["ia2c", "maa2c", "mat", "matd3", "qplex", "pqn_vdn", "rainbow", "iqn"]
    ),
]


def check_tasks(tasks, **settings):
    def is_in_mid_episode(run):
        assert (run.collector.env.base_env._env.steps > 0).any()

    cases = {task: {"task": task, **settings} for task in tasks}
    check_split_equals_straight(cases, new_process=True, at_half=is_in_mid_episode)


def check_algorithms(triples, **settings):
    cases = {triple: stateful_settings(*triple) | settings for triple in triples}
    return check_split_equals_straight(cases, new_process=True, imports=["support.model_toys"])


@pytest.mark.parametrize("mode", ["never", pytest.param("always", marks=slow)])
def test_extensions_restore(mode):
    cases = {
        name: stateful_settings(name, "gru", 0) | {"algorithm": config(), "compile": mode}
        for name, config in (("mappo", SurprisedMappoConfig), ("qmix", SurprisedQmixConfig))
    }
    check_split_equals_straight(cases, new_process=True, imports=["support.extension_toys"])


def test_tasks_with_sensors_and_python_goals_restore():
    check_tasks(["navigation", "simple_reference"])


@pytest.mark.parametrize(
    ("quarter", "variant"),
    [
        pytest.param(quarter, variant, marks=slow if quarter == variant else exhaustive)
        for quarter in range(4)
        for variant in range(4)
    ],
)
def test_every_vmas_task_restores(quarter, variant):
    assert len(TASKS) == 28
    check_tasks(TASKS[quarter::4], **TASK_VARIANTS[variant])


@parametrize_tiered("cases", [COVERING[:2], COVERING[2:]], fast=[COVERING[:2]])
def test_each_family_restores_with_all_stateful_options(cases):
    check_algorithms(cases)


@pytest.mark.parametrize(
    ("algorithm", "model", "compile"),
    [
        ("qmix", "gru", "never"),
        pytest.param("mappo", "gru", "never", marks=slow),
        pytest.param("masac", "mlp", "never", marks=slow),
        pytest.param("mappo", "mlp", "always", marks=slow),
        pytest.param("qmix", "gru", "always", marks=slow),
    ],
)
def test_a_run_of_whole_episodes_restores(algorithm, model, compile):
    settings = stateful_settings(algorithm, model, 0) | WHOLE_EPISODES
    settings |= {"off_policy_use_prioritized_replay_buffer": False, "sequence_length": None}
    settings |= {"burn_in": 0, "log_interval": 35, "compile": compile, "max_n_iters": 6}
    # The replay buffer wraps around, and the halves have batches of different shapes.
    settings |= {"task": ScenarioTask(Countdown), "off_policy_memory_size": 30}
    train_and_restore(**settings)


@slow
def test_the_curve_and_the_best_score_of_a_main_metric_restore():
    run = train_and_restore(
        "balance", task_config={"main_metric": "pos_rew"}, evaluation_interval=12
    )
    assert list(run.evaluator.state_dict()["best_scores"]) == ["pos_rew"]
    assert len(run.logger.history["evaluation_scores"]["pos_rew"]) == 4


@slow
def test_the_evidence_and_the_findings_of_the_health_checks_restore():
    # The first is found before the restore, and the others depend on what was seen before it.
    cases = {
        name: {
            "task": sick_runs.scenario(getattr(sick_runs, name)),
            "on_policy_minibatch_size": 300,
        }
        | {"on_policy_n_envs_per_worker": 100, "on_policy_collected_frames_per_batch": 300}
        for name in ("DoneAtOnce", "GlobalView", "ShapedByNothing")
    }
    for run in check_split_equals_straight(cases).values():
        assert len(Status.read(run.folder_name).findings) == 1


@slow
def test_every_algorithm_restores():
    def make_case(name):
        is_discrete = algorithm_config_registry[name].supports_discrete_actions()
        task = "games/memory" if is_discrete else "games/meeting"
        return {"task": task, "algorithm": name}

    check_split_equals_straight({name: make_case(name) for name in LEARNERS})


@pytest.mark.parametrize("variant", [pytest.param(0, marks=slow), pytest.param(1, marks=slow)])
def test_each_algorithm_and_each_model_restores(variant):
    models = list(MODELS)
    check_algorithms(
        [(name, models[(i + 4 * variant) % 7], variant) for i, name in enumerate(LEARNERS)]
    )


@exhaustive
@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_algorithm_restores_with_every_model(algorithm):
    check_algorithms([(algorithm, model, variant) for model in MODELS for variant in (0, 1)])


@pytest.mark.parametrize(("algorithm", "model"), COMPILED)
def test_a_compiled_run_equals_an_eager_one_and_restores(algorithm, model, monkeypatch):
    # Attention and hypernetworks have gradients near 0, whose rounding Adam magnifies.
    settings = {"adam_eps": 1e-4} if algorithm in ("mat", "facmac", "sable") else {}
    if algorithm == "sable":  # At 0.01, even two eager runs that differ by a rounding diverge.
        settings["lr"] = 1e-4
    (compiled,) = check_algorithms([(algorithm, model, 0)], compile="always", **settings).values()
    assert all(learner.compiler.active for learner in compiled.learners.values())
    assert compiled.collector.compiler.active
    reset = Resetter.__call__

    def reset_with_the_same_samples(*arguments):
        with patch_spawning(None):
            return reset(*arguments)

    monkeypatch.setattr(Resetter, "__call__", reset_with_the_same_samples)
    eager = trained(**stateful_settings(algorithm, model, 0), compile="never", **settings)
    torch.testing.assert_close(weights(compiled), weights(eager), rtol=1e-4, atol=1e-5)


@slow
def test_compiled_hooks_and_optimizer_steps_restore():
    hard = {"soft_target_update": False, "hard_target_update_frequency": 3}
    cases = {
        "stops_updating": {"task": "games/bandit", "algorithm": MappoConfig(target_kl=1e-3)},
        "after_update": {"task": "games/bandit", "algorithm": MasacConfig(min_alpha=0.97)},
        "target critic": {
            "task": "games/memory",
            "algorithm": MappoConfig(n_step=2, recompute_advantages=True),
            "rewards": {"standardize": "batch"},
            **hard,
        },
        "kinds of steps": {"task": "games/meeting", "algorithm": "matd3", **hard},
    }
    settings = {"compile": "always", "lr_schedule": "linear"}
    check_split_equals_straight({name: case | settings for name, case in cases.items()})


@pytest.mark.parametrize(
    "algorithm",
    ["masac", *(pytest.param(n, marks=slow) for n in ["maddpg", "iddpg", "isac", "mappo", "ippo"])],
)
@pytest.mark.parametrize("continuous", [True, pytest.param(False, marks=slow)])
def test_a_gnn_is_a_critic_that_learns(algorithm, continuous):
    run = tiny(
        seeing("geometry"), algorithm, critic=small_gnn(), prefer_continuous_actions=continuous
    )
    optimizer = list(run.optimizers["agents"].values())[1]
    before = [p.clone() for p in optimizer.param_groups[0]["params"]]
    run.step()
    assert_differ({0: before}, {0: optimizer.param_groups[0]["params"]})
