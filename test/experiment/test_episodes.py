"""With `experiment.episodes`, a run collects, counts and learns from whole episodes."""

import pytest
import torch

from benchmarl.algorithms import IqlConfig, MappoConfig, QmixConfig
from benchmarl.algorithms.components.recurrent import FOLLOWS_HISTORY
from benchmarl.algorithms.q import QLearner
from benchmarl.data.replay import episodes
from benchmarl.environments import from_pettingzoo, task_config_registry
from benchmarl.errors import ConfigError
from benchmarl.experiment import Callback, Experiment
from benchmarl.models import GruConfig
from benchmarl.models.recurrent import STEP_MASK
from benchmarl.storage.status_files import Status
from support.env_toys import ComeAndGo, Relay, Uneven
from support.helpers import (
    LEARNERS,
    assert_differ,
    assert_same,
    json_points,
    outcome,
    scalars,
    tiny,
    weights,
)
from support.restore_cases import WHOLE_EPISODES
from support.restoring import train_and_restore
from support.toy_learning import gap_closed, start_game
from support.toys import Countdown, DoorsTask, ScenarioTask

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


class Keep(Callback):
    def __init__(self):
        self.batches, self.minibatches, self.ended_envs, self.metrics = [], [], [], []

    def on_batch_collected(self, batch):
        self.batches.append(batch)

    def on_episode_end(self, step, env_index):
        self.ended_envs.append(env_index)

    def on_train_step(self, batch, group):
        self.minibatches.append(batch)

    def on_iteration_end(self, metrics):
        self.metrics.append(metrics)


class CountEpisodes(Callback):
    def __init__(self):
        self.counts = []

    def on_batch_collected(self, batch):
        self.counts.append(len(split_episodes(batch)))


def build(algorithm="mappo", *, task=None, max_steps=8, recurrent=False, **options):
    model = GruConfig(5, mlp_num_cells=[]) if recurrent else None
    task = task or ScenarioTask(Countdown, max_steps)
    options = WHOLE_EPISODES | {"evaluation": False, "prefer_continuous_actions": False} | options
    return tiny(task, algorithm, model=model, **options)


def train(*args, **options):
    kept = Keep()
    run = build(*args, callbacks=[kept], **options)
    while run.frames_left:
        run.step()
    run.close()
    return run, kept


def split_episodes(frames):
    ends = (frames["next", "done"].flatten().nonzero().flatten() + 1).tolist()
    assert ends[-1] == frames.numel()
    return frames.reshape(-1).split(torch.tensor([0, *ends]).diff().tolist())


def count_steps_left(frames):
    return (6 * frames["agents", "observation"][..., 0, -1]).round().long().tolist()


def test_a_batch_is_one_whole_episode_of_each_environment():
    run, kept = train()
    lengths = set()
    for number, batch in enumerate(kept.batches):
        assert len(batch) == 1
        for env, episode in enumerate(split_episodes(batch)):
            assert count_steps_left(episode) == list(range(len(episode), 0, -1))
            assert (episode["collector", "traj_ids"] == 4 * number + env).all()
            returns = episode["next", "agents", "reward"].cumsum(0)
            torch.testing.assert_close(episode["next", "agents", "episode_reward"], returns)
            lengths.add(len(episode))
    assert len(lengths) > 3
    assert kept.ended_envs == [0, 1, 2, 3] * 4
    assert run.total_frames == sum(batch.numel() for batch in kept.batches)


def test_each_epoch_is_one_update_on_exactly_the_collected_frames():
    _, kept = train(on_policy_n_minibatch_iters=3)
    assert len(kept.minibatches) == 3 * len(kept.batches)
    for number, minibatch in enumerate(kept.minibatches):
        frames = minibatch[minibatch[STEP_MASK]], kept.batches[number // 3][0]
        learned, collected = (sorted(each["agents", "observation"].tolist()) for each in frames)
        assert learned == collected
        assert minibatch.numel() - len(learned) < 8


def test_returns_stay_within_their_episode():
    _, kept = train(MappoConfig(lmbda=1), gamma=0.5, max_n_iters=1)
    minibatch = kept.minibatches[0]
    for episode in split_episodes(minibatch[minibatch[STEP_MASK]]):
        discounts = 0.5 ** torch.arange(len(episode)).view(-1, 1, 1)
        expected = (discounts * episode["next", "agents", "reward"]).sum(0)
        torch.testing.assert_close(episode["agents", "value_target"][0], expected)


@pytest.mark.parametrize("recurrent", [True, pytest.param(False, marks=slow)])
def test_replay_waits_for_a_sample_and_returns_the_newest_whole_episodes(recurrent):
    options = {"off_policy_n_envs_per_worker": 1, "off_policy_n_optimizer_steps": 1}
    _, kept = train("qmix", recurrent=recurrent, max_n_iters=14, **options)
    assert len(kept.minibatches) == 14 - 2
    for newest, minibatch in enumerate(kept.minibatches, start=2):
        assert minibatch.ndim == 1 + recurrent
        assert not any("hidden" in str(key) for key in minibatch.keys(True, True))
        sampled = split_episodes(minibatch[minibatch[STEP_MASK]])
        ids = [int(episode["collector", "traj_ids"][0]) for episode in sampled]
        assert len(set(ids)) == 3
        for number, episode in zip(ids, sampled, strict=True):
            assert newest - 5 < number <= newest
            for key in (("agents", "observation"), ("next", "agents", "observation")):
                assert torch.equal(episode[key], kept.batches[number][0][key])


def test_a_recurrent_policy_repeats_in_training_what_it_did_in_collection():
    _, kept = train(recurrent=True, on_policy_n_minibatch_iters=1)
    assert any(len(minibatch) < 4 for minibatch in kept.minibatches)  # Episodes share a row.
    for metrics in kept.metrics:
        assert metrics["train/agents/max_ratio"] == pytest.approx(1, abs=1e-5)
        assert metrics["train/agents/kl_approx"] == pytest.approx(0, abs=1e-6)


PPO = MappoConfig(normalize_advantages=True, normalize_values=True, clip_value=0.01, entropy_coef=1)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {}),
        pytest.param(PPO, {"recurrent": True}, marks=slow),
        pytest.param(MappoConfig(n_step=3, recompute_advantages=True), {}, marks=slow),
        pytest.param(QmixConfig(n_step=2, double_q=True), {"recurrent": True}, marks=slow),
        pytest.param(IqlConfig(), {"rewards": {"standardize": "batch"}}, marks=slow),
        pytest.param("maddpg", {"prefer_continuous_actions": True}, marks=slow),
        pytest.param("happo", {"share_policy_params": False}, marks=slow),
        *(pytest.param(name, {}, marks=slow) for name in ("maa2c", "pqn_vdn", "qplex", "mat")),
    ],
)
def test_more_padding_changes_no_weight_and_no_logged_value(algorithm, options, monkeypatch):
    """SAC, TD3 and COMA are left out, since the noise that they draw depends on the shape."""
    options = {"normalize_observations": True, "adam_eps": 1e-3, "max_steps": 12, **options}
    tight, tight_kept = train(algorithm, **options)
    monkeypatch.setattr(episodes, "MAX_ROW_COUNTS", 1)  # There is always a row for each episode.
    loose, loose_kept = train(algorithm, **options)
    assert tight_kept.minibatches[0].numel() < loose_kept.minibatches[0].numel()
    torch.testing.assert_close(weights(tight), weights(loose), rtol=1e-4, atol=1e-5)
    for expected, actual in zip(tight_kept.metrics, loose_kept.metrics, strict=True):
        for name in (name for name in expected if not name.startswith("timers")):
            assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize("config", [QmixConfig, pytest.param(IqlConfig, marks=slow)])
def test_shifted_q_values_give_the_same_updates_as_a_step_from_each_state(config, monkeypatch):
    # Episodes that are cut at 4 steps show that no target reads the next episode's first value.
    options = {"rewards": {"end_at_time_limit": True}, "bootstrap_time_limit": True}
    options |= {"recurrent": True, "max_steps": 4, "adam_eps": 1e-3, "max_n_iters": 2}
    shifted, kept = train(config(double_q=True), **options)
    processed = shifted.algorithm.process_minibatch("agents", kept.minibatches[0])
    assert ("next", FOLLOWS_HISTORY) in processed
    monkeypatch.delattr(QLearner, "process_minibatch")
    stepped, _ = train(config(double_q=True), **options)
    torch.testing.assert_close(weights(shifted), weights(stepped), rtol=1e-4, atol=1e-6)


def test_seeds_overshoot_differently_but_record_evaluations_at_the_same_frames():
    totals = set()
    for seed in (0, 1):
        budget = {"max_n_iters": None, "max_n_frames": 70, "evaluation_interval": 30}
        run = build(seed=seed, evaluation=True, **budget)
        run.run()
        assert 70 <= run.total_frames < 70 + 4 * 6
        totals.add(run.total_frames)
        points = json_points(run.folder_name)
        assert [points[f"step_{i}"]["step_count"] for i in range(3)] == [0, 30, 60]
        status = Status.read(run.folder_name)
        assert (status.frames, status.budget) == (70, 70)
    assert len(totals) == 2


def test_a_logged_return_is_that_of_all_episodes_since_the_last():
    run, kept = train(log_interval=40, max_n_iters=8)
    logs = scalars(run.folder_name)
    first = 0
    for row, (last, _) in enumerate(logs["counters_iter"]):
        pooled = [e for batch in kept.batches[first : last + 1] for e in split_episodes(batch)]
        returns = torch.stack([each["next", "agents", "reward"].sum(0).mean() for each in pooled])
        for name in ("mean", "min", "max"):
            logged = logs[f"collection_reward_episode_reward_{name}"][row][1]
            assert logged == pytest.approx(getattr(returns, name)().item(), abs=1e-5)
        length = sum(map(len, pooled)) / len(pooled)
        assert logs["collection_reward_episode_len_mean"][row][1] == pytest.approx(length)
        first = last + 1
    assert 2 < len(logs["counters_iter"]) < 6


class ShortDoors(DoorsTask):
    def max_steps(self, env):
        return 3


@slow
def test_an_episode_that_outlasts_max_steps_is_truncated():
    with pytest.warns(UserWarning, match="cut episodes short after 3 steps"):
        run, kept = train(task=ShortDoors())
    assert run.total_frames == 4 * 4 * 3
    assert [len(episode) for episode in split_episodes(kept.batches[-1])] == [3] * 4
    assert not kept.batches[-1]["next", "terminated"].any()


@slow
@pytest.mark.parametrize("compile", ["never", "always"])
@pytest.mark.parametrize("algorithm", ["ippo", "vdn"])
@pytest.mark.parametrize("env", [Uneven, ComeAndGo, Relay, DoorsTask])
def test_other_simulators_play_whole_episodes(env, algorithm, compile):
    task = env() if env is DoorsTask else from_pettingzoo(env, max_steps=20)
    run, kept = train(algorithm, task=task, compile=compile)
    assert all(len(split_episodes(batch)) == 4 for batch in kept.batches)
    assert run.total_frames == sum(batch.numel() for batch in kept.batches)
    assert all(weight.isfinite().all() for each in weights(run).values() for weight in each)


@slow
@pytest.mark.parametrize("name", ["lbf/foraging_8x8_2p_2f_coop", "smax/3m"])
def test_the_fields_benchmarks_play_whole_episodes_and_restore(name):
    task = task_config_registry[name].get_from_yaml()
    options = WHOLE_EPISODES | {"compile": "always", "evaluation_episodes": 4}
    run = train_and_restore(task, callbacks=lambda: [CountEpisodes()], **options)
    assert run.callbacks[0].counts == [4] * 4
    assert run.collector.compiler.active


@slow
def test_a_compiled_run_that_is_extended_equals_one_with_the_whole_budget():
    """The shorter run is rechecked near its end, where the longer one is not."""
    options = {"compile": "always", "evaluation": True, "max_n_iters": None}
    straight = build(max_n_frames=300, **options)
    straight.run()
    first = build(max_n_frames=100, **options)
    first.run()
    rest = build(max_n_frames=300, restore_file=first.folder_name, **options)
    rest.run()
    assert "eager" not in rest.compile_report()
    assert_same(outcome(straight.folder_name), outcome(rest.folder_name))


@slow
@pytest.mark.parametrize("algorithm", ["mappo", "qmix"])
def test_a_recurrent_policy_learns_to_remember_from_whole_episodes(algorithm):
    options = WHOLE_EPISODES | {"episodes": {"enabled": True}, "off_policy_memory_size": 4000}
    options |= {"on_policy_n_envs_per_worker": 100, "off_policy_n_envs_per_worker": 100}
    run = start_game("memory", algorithm, 0, GruConfig(16, mlp_num_cells=[]), **options)
    assert gap_closed(run, iterations=20) > 0.9


@slow
def test_whole_episodes_are_recorded_and_played_against_snapshots():
    run = build(task="simple_tag", self_play=True, self_play_interval=32, record_to="recorded")
    run.run()
    assert run.total_frames == 4 * 4 * 8
    learner = tiny("simple_tag", "iql", offline_data="recorded")
    learner.run()
    assert len(learner.replay_buffers["agent"]) > 0


@pytest.mark.parametrize("name", [pytest.param(name, marks=exhaustive) for name in LEARNERS])
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_algorithm_trains_on_whole_episodes(name, recurrent):
    run = build(name, recurrent=recurrent and name != "mat")
    before = weights(run)
    run.run()
    assert_differ(before, weights(run))


@slow
@pytest.mark.parametrize(("algorithm", "recurrent"), [(PPO, False), (PPO, True), ("qmix", True)])
def test_a_compiled_run_equals_an_eager_one(algorithm, recurrent):
    runs = [
        build(algorithm, recurrent=recurrent, compile=mode, max_n_iters=6, adam_eps=1e-4)
        for mode in ("never", "always")
    ]
    for run in runs:
        run.run()
    assert "eager" not in runs[1].compile_report()
    assert runs[0].total_frames == runs[1].total_frames
    torch.testing.assert_close(*map(weights, runs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_n_frames": None}, "need experiment.max_n_frames"),
        ({"off_policy_use_prioritized_replay_buffer": True}, "not on whole episodes"),
        ({"episodes": {"enabled": True, "buffer_size": 8}}, "buffer_size=8"),
        ({"off_policy_memory_size": 20}, "3 episodes of up to 8 steps"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        build("iql", **options)


@slow
@pytest.mark.parametrize(
    "patch", [{"episodes.buffer_size": 4}, {"rewards.end_at_time_limit": True}]
)
def test_a_resumed_run_empties_a_buffer_whose_episodes_no_longer_fit(patch):
    run = build("iql", task="games/memory")
    run.run()
    resumed = Experiment.reload_from_file(run.folder_name, patch | {"max_n_iters": 5})
    assert len(resumed.replay_buffers["agents"]) == 0
    resumed.run()
    assert resumed.replay_buffers["agents"].sampler.n_episodes == 4


@slow
def test_sizes_without_effect_are_warned_of_and_a_resumed_run_keeps_its_kind_of_batch():
    with pytest.warns(UserWarning, match="on_policy_minibatch_size has no effect"):
        run = build(task="games/matrix", on_policy_minibatch_size=7)
    run.run()
    with pytest.raises(ConfigError, match=r"episodes\.enabled"):
        Experiment.reload_from_file(run.folder_name, {"episodes.enabled": False})
    with pytest.warns(UserWarning, match=r"episodes\.batch_size has no effect"):
        tiny("games/matrix", "iql", episodes={"batch_size": 4}).close()


def test_replay_of_whole_episodes_keeps_the_mask_of_an_unbatched_simulator():
    # Without a callback, replay stores only the keys that it needs.
    task = task_config_registry["gymnasium/cartpole"].get_from_yaml()
    episodes = {"enabled": True, "batch_size": 2}
    run = tiny(task, "iql", episodes=episodes, off_policy_memory_size=2000, max_n_iters=1)
    before = weights(run)
    run.step()
    assert_differ(before, weights(run))
