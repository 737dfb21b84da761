"""A bsuite run plays the package's environment for its budget of episodes, and keeps its log."""

import shutil
import types

import bsuite
import dm_env
import numpy as np
import pytest
from bsuite import sweep
from bsuite.utils import wrappers

from benchmarl.algorithms import IqlConfig, MappoConfig, algorithm_config_registry
from benchmarl.environments import BsuiteTask
from benchmarl.environments.bsuite import internals
from benchmarl.environments.bsuite.vector_env import BsuiteVectorEnv
from benchmarl.errors import ConfigError, DownloadError
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import GruConfig, MlpConfig
from benchmarl.storage import bsuite_logs
from support.bsuite_runs import go_offline
from support.bsuite_runs import mnist as mnist
from support.helpers import assert_differ, assert_same, outcome, weights

slow = pytest.mark.slow
NAMES = [task.name.lower() for task in BsuiteTask]


def make_task(name, setting=None):
    return BsuiteTask[name.upper()].get_task({"setting": setting})


def make_envs(name, n_envs, seed=0, setting=None):
    return make_task(name, setting).get_env_fun(n_envs, False, seed, "cpu")().vector_env


def play(envs, generator):
    """Play one episode in each copy, at random, and return each one's actions and rewards."""
    arrays, n_actions = envs.outputs.arrays, envs.spec.groups[0].actions.n_combinations
    episodes = [[] for _ in envs.outputs.rows]
    envs.reset(range(len(episodes)))
    while len(running := np.flatnonzero(~arrays["done",])):
        actions = generator.integers(n_actions, size=len(episodes))
        envs.actions.arrays["agent", "action"][:, 0] = actions
        envs.step()
        for i in running:
            episodes[i].append((int(actions[i]), arrays["agent", "reward"][i].item()))
    return episodes


def build(name, algorithm=None, *, setting=None, model=None, seed=0, callbacks=(), **config):
    defaults = {
        "off_policy_n_envs_per_worker": 4,
        "off_policy_n_optimizer_steps": 1,
        "on_policy_n_envs_per_worker": 4,
        "on_policy_n_minibatch_iters": 1,
        "episodes": {"batch_size": 4},
        "compile": "never",
        "lr": 0.01,
    }
    config = ExperimentConfig(**defaults | config)
    task, model = make_task(name, setting), model or MlpConfig([8])
    return Experiment(task, algorithm or IqlConfig(), model, seed, config, callbacks=callbacks)


def read_log(run):
    return bsuite_logs.read_log(bsuite_logs.find_log(run.folder_name, run.task.bsuite_id))


def test_the_tasks_are_the_packages_experiments_and_a_sweep_has_all_their_settings():
    variants = [each for name in NAMES for each in make_task(name).list_sweep_variants()]
    assert sorted(task.bsuite_id for task in variants) == sorted(sweep.SWEEP)
    assert [task.bsuite_id for task in make_task("catch", 0).list_sweep_variants()] == ["catch/0"]


@pytest.mark.parametrize("name", NAMES)
def test_the_log_is_what_the_packages_own_wrapper_writes_for_the_same_episodes(name, monkeypatch):
    seeds, forget = [], internals.forget_episodes
    monkeypatch.setattr(
        internals, "forget_episodes", lambda env, seed: (seeds.append(seed), forget(env, seed))
    )
    envs, generator = make_envs(name, 3, setting=5), np.random.default_rng(0)
    n_rounds = 1 if name.startswith(("mountain", "cartpole_swingup")) else 5
    episodes = [episode for _ in range(n_rounds) for episode in play(envs, generator)]

    # One environment of the package plays them one after another, and never forgets its totals.
    rows, raw = [], bsuite.load(name, sweep.SETTINGS[f"{name}/5"])
    logged = wrappers.Logging(raw, types.SimpleNamespace(write=rows.append))
    for seed, episode in zip(seeds, episodes, strict=True):
        layers = internals.list_layers(raw)
        for depth, layer in enumerate(layers if name != "discounting_chain" else []):
            layer._rng.seed(len(layers) * seed + depth)
        logged.reset()
        steps = [logged.step(action) for action, _ in episode]
        assert [step.last() for step in steps] == [False] * (len(steps) - 1) + [True]
        assert [np.float32(step.reward) for step in steps] == [reward for _, reward in episode]
    assert [list(row) for row in envs.log.rows] == [list(row) for row in rows]
    for ours, theirs in zip(envs.log.rows, rows, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-12)
    longest = make_task(name, 5).max_steps(None)
    assert max(map(len, episodes)) == longest or name.startswith("cartpole")


def test_a_pole_that_never_falls_takes_the_tasks_max_steps():
    env = bsuite.load("cartpole", {"height_threshold": -2, "x_threshold": 1e9})
    env.reset()
    n_steps = 1
    while not env.step(1).last():
        n_steps += 1
    assert n_steps == make_task("cartpole").max_steps(None)


@pytest.mark.parametrize("name", ["bandit_noise", "deep_sea_stochastic", "memory_len", "mnist"])
def test_the_seed_decides_the_episodes_and_the_copies_differ(name):
    def list_rewards(seed):
        # Each copy gets the same actions, so only its own random numbers set it apart.
        same = types.SimpleNamespace(integers=lambda n, size: np.full(size, generator.integers(n)))
        envs, generator = make_envs(name, 2, seed), np.random.default_rng(0)
        return list(zip(*(play(envs, same) for _ in range(30)), strict=True))

    first, second = list_rewards(1)
    assert [first, second] == list_rewards(1) != list_rewards(2)
    assert first != second


@pytest.mark.parametrize("name", ["catch", "catch_noise"])
def test_equal_settings_play_different_episodes_under_one_seed(name):
    plays = [play(make_envs(name, 20, setting=i), np.random.default_rng(0)) for i in range(4)]
    assert len(set(map(repr, plays))) == 4


@pytest.mark.parametrize(("discount", "ending"), [(0.0, "terminated"), (1.0, "truncated")])
def test_the_last_steps_discount_tells_termination_from_truncation(discount, ending):
    def make_env():
        env = bsuite.load("bandit", {"mapping_seed": 0})
        observation = np.full((1, 1), 7, np.float32)
        env._step = lambda action: dm_env.truncation(1.0, observation, discount)
        return env

    envs = BsuiteVectorEnv(make_env, 1, seed=0)
    play(envs, np.random.default_rng(0))
    flags = {
        key for key, array in envs.outputs.arrays.items() if array.dtype == bool and array.all()
    }
    assert flags == {("done",), (ending,), ("agent", "done"), ("agent", ending)}
    assert envs.outputs.arrays["agent", "observation"].item() == 7


def test_a_snapshot_in_mid_episode_goes_on_with_the_same_outputs_and_log():
    envs, restored = make_envs("cartpole_noise", 4), make_envs("cartpole_noise", 4, seed=1)
    envs.reset(range(4))
    while not envs.outputs.arrays["done",].any():
        envs.step()
    assert restored.restore(envs.snapshot())
    running = ~envs.outputs.arrays["done",][:, 0]
    assert running.any()
    for _ in range(100):
        envs.step()
        restored.step()
        assert (envs.outputs.rows[running] == restored.outputs.rows[running]).all()
    assert restored.log.rows == envs.log.rows
    assert len(envs.log.rows) == 4


class SumEpisodes(Callback):
    episodes, reward = 0, 0.0

    def on_batch_collected(self, batch):
        self.episodes += batch["next", "done"].sum().item()
        self.reward += batch["next", "agent", "reward"].double().sum().item()


@pytest.mark.parametrize(
    ("name", "algorithm", "n_envs", "budget"),
    [
        ("bandit", IqlConfig(), 500, 10_000),
        pytest.param("cartpole", MappoConfig(), 200, 1000, marks=slow),
    ],
)
def test_a_run_sees_exactly_the_budget_of_episodes(name, algorithm, n_envs, budget):
    seen = SumEpisodes()
    counts = {"on_policy_n_envs_per_worker": n_envs, "off_policy_n_envs_per_worker": n_envs}
    run = build(name, algorithm, callbacks=[seen], **counts)
    run.run()
    last = read_log(run)[-1]
    assert last["episode"] == seen.episodes == budget
    assert last["steps"] == run.total_frames
    assert last["total_return"] == pytest.approx(seen.reward)


def test_evaluation_changes_neither_the_log_nor_the_weights():
    plain = build("catch", max_n_iters=3)
    evaluated = build("catch", max_n_iters=3, evaluation=True, evaluation_interval=36)
    plain.run()
    evaluated.run()
    assert plain.results.last_evaluation is None
    assert evaluated.results.last_evaluation is not None
    assert read_log(plain) == read_log(evaluated)
    assert read_log(plain)[-1]["episode"] == 12
    assert_same(weights(plain), weights(evaluated))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("catch_noise", {}),
        pytest.param("memory_len", {"model": GruConfig(8), "compile": "always"}, marks=slow),
        pytest.param("cartpole", {"algorithm": MappoConfig()}, marks=slow),
    ],
)
def test_a_restored_run_ends_with_the_same_bits_and_the_same_log(name, options):
    run = build(name, setting=3, max_n_iters=5, evaluation=True, **options)
    run.step()
    run.step()
    saved = run.save_checkpoint()
    run.run()
    # The copy's log is ahead of the checkpoint, as it is after a kill.
    copy = shutil.copytree(run.folder_name, f"copy/{run.name}")
    restored = Experiment.reload_from_file(f"{copy}/checkpoints/{saved.name}")
    restored.step()
    restored.save_checkpoint()
    assert read_log(restored)[-1]["episode"] == 12
    restored.run()
    assert restored.folder_name != run.folder_name
    assert read_log(restored) == read_log(run)
    assert_same(outcome(run.folder_name), outcome(restored.folder_name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setting": 20}, "task.setting is 20"),
        ({"setting": "first"}, "task.setting"),
        ({"off_policy_n_envs_per_worker": 48}, "off_policy_n_envs_per_worker=50"),
        ({"max_n_iters": 2501}, "at most 2,500"),
        ({"episodes": {"enabled": False}}, "enabled has to be true"),
        ({"exclude_buffer_from_checkpoint": True}, "would take more"),
    ],
)
def test_settings_that_would_break_the_budget_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        build("catch", **options)


def test_a_shorter_run_has_a_smaller_budget_of_frames_so_that_a_sweep_extends_it():
    jobs = compose_jobs(["algorithm=iql", "task=bsuite/catch", "experiment.max_n_iters=3,1000"])
    for job, episodes in zip(jobs, (30, 10_000), strict=True):
        job.check(runs_here=True)
        assert job.budget == 9 * episodes


@pytest.mark.parametrize(
    "name", ["rainbow", *(pytest.param(n, marks=slow) for n in ("ia2c", "isac", "iqn", "pqn_vdn"))]
)
def test_an_algorithms_recommended_settings_allow_for_whole_episodes(name):
    run = build("catch", algorithm_config_registry[name](), max_n_iters=2)
    before = weights(run)
    run.run()
    assert read_log(run)[-1]["episode"] == 8
    assert_differ(before, weights(run))


def test_several_ranks_are_refused(monkeypatch):
    monkeypatch.setattr("benchmarl.environments.bsuite.common.count_ranks", lambda: 2)
    with pytest.raises(ConfigError, match="without torchrun"):
        build("catch")


def test_a_resume_that_would_lose_the_log_is_refused():
    run = build("catch", max_n_iters=1)
    run.run()
    patch = {"off_policy_n_envs_per_worker": 2, "max_n_iters": 2}
    with pytest.raises(ConfigError, match="its log would start again"):
        Experiment.reload_from_file(run.folder_name, patch)
    assert read_log(run)[-1]["episode"] == 4


def test_a_failed_download_is_one_clear_error(mnist):
    go_offline(mnist)
    with pytest.raises(DownloadError, match=r"could not download or read MNIST.*no network"):
        build("mnist_scale")


@slow
@pytest.mark.parametrize(("model", "low", "high"), [(GruConfig(), 0.8, 1), (MlpConfig(), 0.4, 0.6)])
def test_only_a_recurrent_policy_learns_to_remember(model, low, high):
    config = ExperimentConfig(preset="tuned", max_n_iters=100)
    run = Experiment(make_task("memory_len", 3), IqlConfig(), model, 0, config)
    run.run()
    last = read_log(run)[-1]
    assert low < last["total_perfect"] / last["episode"] < high
