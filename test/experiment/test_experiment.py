"""The order of an iteration, callbacks, evaluation, and grids of runs."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.envs import EnvBase, RewardScaling

from benchmarl.algorithms import IppoConfig, Mappo, MappoConfig
from benchmarl.benchmark import Benchmark
from benchmarl.environments import GamesTask, VmasTask
from benchmarl.errors import BenchmarlError, ConfigError, SimulatorError
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from support.helpers import (
    TINY,
    assert_differ,
    assert_same,
    json_points,
    scalars,
    tiny,
    trained,
    weights,
)
from support.restoring import train_and_restore
from support.toys import Doors, DoorsTask, Reach, ScenarioTask


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def on_setup(self):
        self.calls.append("setup")

    def on_batch_collected(self, batch):
        self.calls.append("batch")
        self.batch = batch

    def on_train_step(self, batch, group):
        self.calls.append(f"step {group}")
        return TensorDict(frames=torch.tensor(float(len(batch))))

    def on_train_end(self, training_td, group):
        self.calls.append(f"end {group}")
        self.training = training_td

    def on_evaluation_end(self, rollouts):
        self.calls.append("evaluation")
        self.rollouts = rollouts


def test_hooks_run_in_order_and_get_what_is_promised():
    recorder = Recorder()
    run = tiny("simple_tag", callbacks=[recorder], on_policy_minibatch_size=8)
    run.step()
    updates = [call for g in ("adversary", "agent") for call in [*[f"step {g}"] * 4, f"end {g}"]]
    assert recorder.calls == ["setup", "batch", *updates, "evaluation"]
    assert (
        recorder.batch["adversary"].shape == recorder.batch["next", "adversary"].shape == (2, 6, 3)
    )
    assert recorder.training["frames"].tolist() == [8, 4, 8, 4]
    assert scalars(run.folder_name)["train_agent_frames"] == [(0, 6.0)]
    assert [rollout.shape for rollout in recorder.rollouts] == [(8,), (8,)]


@pytest.mark.parametrize(("callback", "is_cut"), [(Callback, False), (Recorder, True)])
def test_an_evaluation_is_cut_into_episodes_only_once_they_are_read(callback, is_cut):
    evaluation = trained(
        "games/bandit", callbacks=[callback()], max_n_iters=1
    ).results.last_evaluation
    assert ("rollouts" in vars(evaluation)) == is_cut


def test_an_edit_of_the_batch_reaches_training():
    class NoReward(Callback):
        def on_batch_collected(self, batch):
            batch["next", "agents", "reward"].fill_(7)

    run = trained("games/bandit", callbacks=[NoReward()], max_n_iters=1)
    assert (run.replay_buffers["agents"][:]["next", "agents", "reward"] == 7).all()


def test_a_tasks_buffer_transforms_reach_the_loss():
    class Muted(ScenarioTask):
        def get_replay_buffer_transforms(self, env, group):
            return [RewardScaling(0.0, 1e-6, in_keys=[(group, "advantage")])]

    logged = scalars(trained(Muted(Reach), max_n_iters=1).folder_name)
    assert abs(logged["train_agents_loss_objective"][0][1]) < 1e-5


def test_a_group_deleted_from_the_train_map_is_frozen():
    run = tiny("simple_tag", max_n_iters=1, evaluation=False)
    before = weights(run)
    del run.train_group_map["agent"]
    run.run()
    assert_same(before["agent"], weights(run)["agent"])
    assert_differ(before, weights(run))


def test_construction_steps_no_environment():
    class Counting(Reach):
        steps = 0

        def post_step(self):
            Counting.steps += 1

    run = tiny(ScenarioTask(Counting), evaluation=False)
    assert Counting.steps == 0
    run.step()
    assert Counting.steps == 6


@pytest.mark.parametrize("mode", ["never", pytest.param("always", marks=pytest.mark.slow)])
def test_a_batch_keeps_the_last_observation_of_an_episode(mode):
    batch = tiny(task_config={"max_steps": 4}, compile=mode).collector.collect()
    seen, following = batch["agents", "observation"], batch["next", "agents", "observation"]
    assert (
        batch["next", "done"].squeeze(-1).tolist()
        == [[False, False, False, True, False, False]] * 2
    )
    assert [torch.equal(following[:, t], seen[:, t + 1]) for t in range(5)] == [
        True,
        True,
        True,
        False,
        True,
    ]
    assert batch["collector", "traj_ids"].tolist() == [[0, 0, 0, 0, 2, 2], [1, 1, 1, 1, 3, 3]]
    rewards, sums = batch["next", "agents", "reward"], batch["next", "agents", "episode_reward"]
    torch.testing.assert_close(sums, torch.cat([part.cumsum(1) for part in rewards.split(4, 1)], 1))


@pytest.mark.parametrize(
    ("budget", "iterations"),
    [({"max_n_iters": 2, "max_n_frames": 1000}, 2), ({"max_n_iters": 9, "max_n_frames": 25}, 3)],
)
def test_the_smaller_budget_wins(budget, iterations):
    run = trained("games/bandit", **budget)
    assert run.n_iters_performed == run.config.get_max_n_iters(True) == iterations
    with pytest.raises(BenchmarlError, match="closed"):
        run.step()


def test_all_copies_of_an_unbatched_environment_start_differently():
    recorder = Recorder()
    trained(DoorsTask(), callbacks=[recorder], max_n_iters=1, on_policy_n_envs_per_worker=10)
    starts = [*recorder.batch[:, 0].unbind(0), *(rollout[0] for rollout in recorder.rollouts)]
    assert len({start["agents", "observation"].sum().item() for start in starts}) == 12


def test_an_observation_that_disagrees_with_its_spec_is_named():
    with pytest.raises(ConfigError, match=r"'observation'\) is of shape \[2, 3\].*\[2, 4\]"):
        tiny(DoorsTask(config={"declared_size": 4}))


class Counters(EnvBase):
    """Environments that observe how often they were reset.

    The first one is already done after two of every three resets.
    """

    def __init__(self, batch_size, always):
        super().__init__(batch_size=batch_size)
        one = Doors()
        self.observation_spec = one.observation_spec.expand(batch_size)
        self.full_action_spec = one.full_action_spec.expand(batch_size)
        self.full_reward_spec = one.full_reward_spec.expand(batch_size)
        self.resets, self.always = torch.zeros(*batch_size, 1), always

    def _set_seed(self, seed):
        pass

    def _observe(self, done):
        seen = self.observation_spec.zero().set("done", done)
        seen["agents", "action_mask"].fill_(True)
        seen["agents", "observation"] += self.resets.unsqueeze(-1)
        return seen

    def _reset(self, tensordict):
        self.resets += 1 if tensordict is None else tensordict.get("_reset", 1)
        is_first = torch.arange(self.resets.numel()).view_as(self.resets) == 0
        return self._observe(is_first & (self.resets % 3 != 0) | self.always)

    def _step(self, tensordict):
        return self._observe(self.resets > 0).set("reward", torch.zeros_like(self.resets))


class CountersTask(DoorsTask):
    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        size = (num_envs,) if self.config["batched"] else ()
        return lambda: Counters(size, self.config.get("always", False))

    def _of_agents(self, env, key):
        return super()._of_agents(Doors(), key)

    def action_spec(self, env):
        return super().action_spec(Doors())

    def state_spec(self, env):
        return None


@pytest.mark.parametrize("batched", [True, False])
def test_a_torchrl_environment_that_is_over_at_its_reset_starts_again_alone(batched):
    run = tiny(CountersTask(config={"batched": batched}), on_policy_n_envs_per_worker=4)
    resets = run.collector.collect()["agents", "observation"][..., 0, 0]
    others = [1, 2, 3] if batched else [3, 6, 9]
    assert resets.tolist() == [[3, 6, 9], others, others, others]
    with pytest.raises(SimulatorError, match="Counters was already over after each of 100"):
        tiny(CountersTask(config={"batched": batched, "always": True}))


class Staggered(Reach):
    """A scenario in which environment i lasts i steps, with a reward of 1 for each.

    Environment 0 is therefore done at its reset.
    """

    def make_world(self, batch_dim, device):
        self.age = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.age[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.age += 1

    def reward(self, agent):
        return torch.ones_like(self.age)

    def done(self):
        return self.age >= torch.arange(len(self.age))


def test_evaluation_plays_each_episode_once_and_to_its_end():
    recorder = Recorder()
    run = trained(
        ScenarioTask(Staggered),
        evaluation_episodes=5,
        callbacks=[recorder],
        max_n_iters=1,
        on_policy_n_envs_per_worker=4,
    )
    assert json_points(run.folder_name)["step_0"]["return"] == [1, 1, 2, 3, 4]
    assert [len(rollout) for rollout in recorder.rollouts] == [1, 1, 2, 3, 4]
    assert recorder.batch["next", "done"][3, :, 0].tolist() == [False, False, True]


@pytest.mark.parametrize("static", [True, False])
def test_evaluation_is_in_eval_mode_and_static_on_request(static):
    model = MlpConfig([8], activation_class=nn.Dropout)
    run = trained("games/meeting", model=model, lr=0.0, evaluation_static=static)
    points = json_points(run.folder_name)
    assert (points["step_0"]["return"] == points["step_1"]["return"]) == static
    assert all(module.training for module in run.policy.modules())
    without = trained(
        "games/meeting",
        model=MlpConfig([8], activation_class=nn.Identity),
        lr=0.0,
        evaluation_static=static,
    )
    assert points == json_points(without.folder_name)


def test_absolute_metrics_replay_the_best_policy():
    class Scripted(Callback):
        def on_train_end(self, training_td, group):
            weight, bias = self.experiment.policy.parameters()
            bias.data.zero_()
            weight.data[:2] = torch.eye(2) * (9 if self.experiment.n_iters_performed == 1 else -9)

    run = trained(
        ScenarioTask(Reach, 2), model=MlpConfig([]), callbacks=[Scripted()], evaluation_interval=12
    )
    absolute = json_points(run.folder_name)["absolute_metrics"]["return"]
    assert len(set(absolute)) == 20
    assert min(absolute) > 0 > run.results.last_evaluation.mean_return


def test_a_bare_task_warns_and_takes_its_defaults():
    with pytest.warns(UserWarning, match="get_from_yaml"):
        run = Experiment(VmasTask.BALANCE, MappoConfig(), MlpConfig(), 0, ExperimentConfig(**TINY))
    assert run.task == VmasTask.BALANCE.get_from_yaml()
    with pytest.raises(ValueError, match="get_from_yaml"):
        VmasTask.BALANCE.config  # noqa: B018


def benchmark(algorithms, **config):
    tasks = [task.get_task() for task in (GamesTask.BANDIT, GamesTask.MEMORY)]
    config = ExperimentConfig(**{**TINY, "max_n_iters": 1, "evaluation_episodes": 1, **config})
    return Benchmark(algorithms, MlpConfig([8]), tasks, [0, 1], config)


def test_a_benchmark_runs_its_grid_in_order_and_resumes_by_name(tmp_path):
    grid = benchmark([MappoConfig(), IppoConfig()], run_name="grid")
    grid.run_sequential()
    runs = list(grid.get_experiments())
    assert [(run.algorithm_name, run.task_name, run.seed) for run in runs] == [
        (a, t, s) for a in ("mappo", "ippo") for t in ("bandit", "memory") for s in (0, 1)
    ]
    assert {run.total_frames for run in runs} == {12}
    assert len(list(tmp_path.glob("*/*.json"))) == grid.n_experiments == 8
    assert not grid.model_config.is_critic
    assert runs[0].critic_model_config.is_critic


def test_a_benchmark_finds_its_last_runs_fault_before_its_first_trains(tmp_path):
    with pytest.raises(ConfigError, match=r"algorithm\.lmbda"):
        benchmark([MappoConfig(), IppoConfig(lmbda=2)]).run_sequential()
    assert not any(tmp_path.iterdir())


def test_a_misspelled_hook_is_warned_of():
    class Typo(Callback):
        def on_batch_colected(self, batch):
            pass

    with pytest.warns(UserWarning, match="Did you mean on_batch_collected"):
        tiny(callbacks=[Typo()])


def test_an_observation_that_is_not_finite_is_named():
    class Explodes(Reach):
        def post_step(self):
            self.goal.state.pos = self.goal.state.pos / 0

    with pytest.raises(
        BenchmarlError, match=r"at its step 1 .* the observation of agent_0 .* is nan"
    ):
        trained(ScenarioTask(Explodes))


class WeighsByFrames(Mappo):
    def process_loss_vals(self, group, loss_vals):
        loss_vals = super().process_loss_vals(group, loss_vals)
        weight = 1.0 if self.experiment.total_frames <= 24 else -1.0
        return loss_vals.set("loss_objective", weight * loss_vals["loss_objective"])


class WeighsByFramesConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return WeighsByFrames


def test_a_compiled_loss_follows_the_experiments_counters():
    def train(compile):
        return trained("games/bandit", WeighsByFramesConfig(), compile=compile, evaluation=False)

    compiled = train("always")
    assert "compiled" in compiled.learners["agents"].compiler.report()
    torch.testing.assert_close(weights(compiled), weights(train("never")), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["config", "logger", "task"])
def test_replacing_what_the_parts_share_is_refused(name):
    run = tiny("games/bandit")
    setattr(run, name, getattr(run, name))
    with pytest.raises(ConfigError, match=f"experiment.{name} cannot be replaced"):
        setattr(run, name, object())


def test_assigned_counters_groups_and_callbacks_reach_the_trainer():
    class Counts(Callback):
        batches = 0

        def on_batch_collected(self, batch):
            self.batches += 1

    run, callback = tiny("games/bandit"), Counts()
    before = weights(run)
    run.total_frames, run.train_group_map, run.callbacks = 24, {}, [callback]
    run.step()
    assert (run.total_frames, callback.batches) == (36, 1)
    assert_same(before, weights(run))


def test_a_subclass_may_set_attributes_of_its_own_and_the_policy_before_construction():
    class Mine(Experiment):
        def __init__(self, *arguments):
            self.policy = None
            super().__init__(*arguments)
            self._progress = self._trainer = self._hooks = self._spec = 0.5

    task = GamesTask.BANDIT.get_from_yaml()
    run = Mine(task, MappoConfig(), MlpConfig([8]), 0, ExperimentConfig(**TINY))
    run.step()
    assert (run.total_frames, run.policy is None) == (12, False)


def test_a_subclass_that_saves_only_its_own_group_state_is_restored():
    class Counts(Mappo):
        def group_state(self, group):
            return {"count": 1}

    class CountsConfig(MappoConfig):
        @staticmethod
        def associated_class():
            return Counts

    train_and_restore("games/bandit", CountsConfig())
