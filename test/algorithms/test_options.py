"""The options that change how an algorithm learns do what their help says."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl.data import Unbounded
from torchrl.envs import TensorDictPrimer

from benchmarl.algorithms import (
    EnsembleAlgorithmConfig,
    IddpgConfig,
    IqlConfig,
    MappoConfig,
    MasacConfig,
    MatConfig,
    QmixConfig,
    RainbowConfig,
)
from benchmarl.errors import ConfigError, DivergedError
from benchmarl.experiment import Callback, Experiment
from benchmarl.models import (
    EnsembleModelConfig,
    GnnConfig,
    GruConfig,
    MlpConfig,
    SequenceModelConfig,
)
from support.algorithm_toys import Batches, Constant, FarAway
from support.helpers import (
    LEARNERS,
    assert_differ,
    assert_same,
    json_points,
    tiny,
    trained,
    weights,
)
from support.tiers import parametrize_tiered
from support.toys import Reach, ScenarioTask


@pytest.mark.parametrize(("bootstrap", "value"), [(True, 2), (False, 1)])
@parametrize_tiered("name", ["ippo", "iql"], fast=["ippo"])
def test_values_bootstrap_at_a_time_limit_only_on_request(name, bootstrap, value):
    task = ScenarioTask(Constant, max_steps=1)
    settings = {"on_policy_n_minibatch_iters": 8, "off_policy_n_optimizer_steps": 20}
    run = tiny(
        task,
        name,
        gamma=0.5,
        polyak_tau=0.2,
        bootstrap_time_limit=bootstrap,
        **settings,
        evaluation=False,
    )
    for _ in range(8):
        run.step()
    loss, data = run.losses["agents"], run.replay_buffers["agents"][:]
    if name == "iql":
        values = loss.value_network(data)["agents", "chosen_action_value"]
    else:
        values = loss.critic_network(data)["agents", "state_value"]
    assert values.mean().item() == pytest.approx(value, abs=0.25)


def test_a_scenarios_own_end_is_not_bootstrapped():
    class FirstEnds(Reach):
        def done(self):
            started = self.world.agents[0].state.vel.any(-1)
            return started & (torch.arange(self.world.batch_dim) == 0)

    batch = tiny(
        ScenarioTask(FirstEnds, max_steps=1), bootstrap_time_limit=True
    ).collector.collect()
    assert batch["next", "done"].all()
    assert batch["next", "terminated"].squeeze(-1).tolist() == [[True] * 6, [False] * 6]


@parametrize_tiered("name", ["mappo", "masac", "qmix"], fast=["mappo", "qmix"])
def test_networks_see_normalized_values_and_logs_the_true_ones(name):
    spy, inputs = Batches(), []
    options = {"normalize_observations": True, "normalize_rewards": True, "gamma": 0.5}
    run = tiny(ScenarioTask(FarAway), name, callbacks=[spy], **options)
    run.step(), run.step()
    first = next(module for module in run.policy.modules() if isinstance(module, nn.Linear))
    first.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    run.step()
    assert 0.3 < torch.cat([x.flatten() for x in inputs]).abs().mean() < 3
    assert spy.seen[-1]["agents", "observation"].min() > 900
    assert run.results.last_evaluation.rollouts[0]["agents", "observation"].min() > 900

    batch = torch.cat(spy.seen, dim=1)
    sums, total = [], 0
    for step in batch["next"].unbind(1):
        sums.append(0.5 * total + step["agents", "reward"])
        total = sums[-1] * ~step["done"].unsqueeze(-1)
    scaled = batch["next", "agents", "reward"] / torch.stack(sums).std(correction=0)
    learned = spy.sampled[-1]["next", "agents", "reward"].reshape(-1, 1)
    assert torch.isclose(learned, scaled.flatten(), rtol=1e-4).any(1).all()


@pytest.mark.parametrize("continuous", [True, False])
def test_agents_see_their_id_and_last_action(continuous):
    options = {"observe_agent_id": True, "observe_last_action": True}
    run = tiny(ScenarioTask(Reach, max_steps=4), prefer_continuous_actions=continuous, **options)
    own = run.collector.collect()["agents"]
    assert (own["agent_id"] == torch.eye(2)).all()
    actions = own["action"] if continuous else nn.functional.one_hot(own["action"], 9).float()
    assert_same(own["last_action"][:, [1, 2, 3, 5]], actions[:, [0, 1, 2, 4]])
    assert not own["last_action"][:, [0, 4]].any()
    assert next(run.policy.parameters()).shape[1] == 2 + 2 + actions.shape[-1]


def test_clipped_rewards_are_learned_and_true_ones_logged():
    run = tiny(ScenarioTask(Constant, max_steps=4), "iql", reward_clip=0.25)
    run.step()
    assert (run.replay_buffers["agents"][:]["next", "agents", "reward"] == 0.25).all()
    assert run.mean_return == run.results.last_evaluation.mean_return == 4


def test_another_optimizer_is_used_saved_and_checked():
    settings = {"optimizer_class": "torch.optim.RMSprop", "optimizer_kwargs": {"alpha": 0.9}}
    straight, half = (
        trained(**settings, task="games/bandit"),
        trained(**settings, max_n_iters=2, task="games/bandit"),
    )
    optimizer = straight.optimizers["agents"]["loss_critic"]
    assert (type(optimizer), optimizer.defaults["alpha"]) == (torch.optim.RMSprop, 0.9)
    with pytest.raises(ConfigError, match="optimizer_class"):
        tiny(restore_file=half.folder_name, task="games/bandit")
    resumed = Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4})
    resumed.run()
    assert_same(weights(straight), weights(resumed))


@pytest.mark.parametrize(
    ("kind", "shares"),
    [("linear", [1, 0.75, 0.5, 0.25, 0, 0]), ("cosine", [1, 0.8536, 0.5, 0.1464, 0, 0])],
)
def test_schedules_follow_the_frames_and_keep_their_first_span(kind, shares):
    class Rates(Callback):
        def on_train_end(self, training_td, group):
            rates.append(self.experiment.optimizers[group]["loss_critic"].param_groups[0]["lr"])
            entropies.append(self.experiment.losses[group].entropy_coeff.item())

    rates, entropies = [], []
    algorithm = MappoConfig(entropy_coef=1, entropy_schedule=kind)
    run = trained(
        algorithm=algorithm,
        lr_schedule=kind,
        lr=0.03,
        lr_end=0.01,
        callbacks=[Rates()],
        task="games/bandit",
    )
    Experiment.reload_from_file(run.folder_name, {"max_n_iters": 6}, [Rates()]).run()
    assert rates == pytest.approx([0.01 + 0.02 * share for share in shares], abs=1e-5)
    assert entropies == pytest.approx(shares, abs=1e-4)


@pytest.mark.parametrize("soft", [True, False])
def test_targets_follow_softly_or_by_copies(soft):
    class Weights(Callback):
        def on_train_step(self, batch, group):
            loss = self.experiment.losses[group]
            trees = loss.value_network_params, loss.target_value_network_params
            seen.append([next(iter(tree.values(True, True))).clone() for tree in trees])

    seen = []
    settings = {"soft_target_update": soft, "polyak_tau": 0.25, "hard_target_update_frequency": 3}
    trained(algorithm="iql", callbacks=[Weights()], **settings, task="games/bandit")
    for update in range(1, 8):
        (online, target), before = seen[update], seen[update - 1][1]
        hard = online if update % 3 == 2 else before
        assert_close(target, 0.75 * before + 0.25 * online if soft else hard)


def test_evaluation_can_play_a_variant_and_report_more():
    settings = {"evaluation_task_overrides": {"max_steps": 5}, "evaluation_episodes": 4}
    run = trained("games/masked", evaluation_metrics=["info", "agent_returns"], **settings)
    assert run.results.last_evaluation.lengths.tolist() == [5] * 4
    assert_same(weights(run), weights(trained("games/masked")))
    for name, point in json_points(run.folder_name).items():
        each = torch.tensor([point["agent_0_return"], point["agent_1_return"]])
        assert each.shape == (2, 40 if name == "absolute_metrics" else 4)
        assert each.mean(0).tolist() == pytest.approx(point["return"])
        assert point["success"] == [float(total == 5) for total in point["return"]]


class Chronicle(Callback):
    def __init__(self):
        self.events, self.metrics = [], []

    def on_episode_start(self, step, env_index):
        self.events.append((env_index, "start"))

    def on_episode_step(self, step, env_index):
        self.events.append((env_index, "step"))

    def on_episode_end(self, step, env_index):
        self.events.append((env_index, step["next", "agents", "episode_reward"].mean().item()))

    def on_iteration_end(self, metrics):
        self.metrics.append(metrics)


@parametrize_tiered("restored_at", [1, 2], fast=[1])
def test_episode_hooks_tell_each_episode_once_across_batches_and_restores(restored_at):
    chronicle = Chronicle()
    settings = {"task": ScenarioTask(Constant, max_steps=4), "callbacks": [chronicle]}
    half = trained(**settings, max_n_iters=restored_at)
    trained(**settings, restore_file=half.folder_name)
    for env in (0, 1):
        events = [event for index, event in chronicle.events if index == env]
        assert events == ["start", *["step"] * 4, 4.0] * 6
    assert [m["counters/total_frames"] for m in chronicle.metrics] == [12, 24, 36, 48]
    assert ["eval/reward/episode_reward_mean" in m for m in chronicle.metrics] == [1, 0, 1, 0]


def test_a_callback_stops_the_run_until_it_gets_another_budget(capsys):
    class Enough(Callback):
        def on_iteration_end(self, metrics):
            if metrics["counters/total_frames"] == 24:
                self.experiment.stop()

    run = trained(callbacks=[Enough()], task="games/bandit")
    assert run.total_frames == 24
    assert "absolute_metrics" in json_points(run.folder_name)
    assert (
        trained(
            callbacks=[Enough()], restore_file=run.folder_name, task="games/bandit"
        ).total_frames
        == 24
    )
    assert "A callback has stopped this run" in capsys.readouterr().err
    longer = trained(
        callbacks=[Enough()], restore_file=run.folder_name, max_n_iters=5, task="games/bandit"
    )
    assert_same(weights(longer), weights(trained(max_n_iters=5, task="games/bandit")))


@parametrize_tiered("name", ["ippo", "iddpg"], fast=["ippo"])
def test_collecting_with_gradients_lets_a_callback_differentiate_the_simulator(name):
    class Pusher(Callback):
        def on_batch_collected(self, batch):
            moved = batch["next", "agents", "observation"][:, -1].sum()
            (gradient,) = torch.autograd.grad(moved, next(self.experiment.policy.parameters()))
            norms.append(gradient.norm().item())

    norms = []
    settings = {"task": "simple_spread", "algorithm": name, "collect_with_grad": True}
    straight = trained(**settings, callbacks=[Pusher()], evaluation=False)
    assert len(norms) == 4
    assert all(0 < norm < math.inf for norm in norms)
    half = trained(**settings, max_n_iters=2, evaluation=False)
    assert "collector" not in half.state_dict()
    assert half.rollout_env.batch_size == (2,)
    assert_same(
        weights(straight),
        weights(trained(**settings, restore_file=half.folder_name, evaluation=False)),
    )


@parametrize_tiered("name", LEARNERS, fast=["ippo", "masac", "iddpg", "qmix", "iqn", "pqn_vdn"])
@parametrize_tiered(("envs", "agents", "steps"), [(1, 1, 1), (3, 5, 7)], fast=[(3, 5, 7)])
@parametrize_tiered(
    "model",
    [MlpConfig([11]), GruConfig(11, mlp_num_cells=[])],
    ids=["mlp", "gru"],
    fast=lambda model: not model.is_rnn,
)
def test_no_algorithm_drops_or_broadcasts_a_dimension(name, envs, agents, steps, model, recwarn):
    sizes = {
        f"{side}_policy_{field}": value
        for side in ("on", "off")
        for field, value in (
            ("n_envs_per_worker", envs),
            ("collected_frames_per_batch", envs * steps),
        )
    }
    spy = Batches()
    for continuous in (True, False) if name.endswith("sac") else (True,):
        task = ScenarioTask(Reach, n_agents=agents)
        settings = {"prefer_continuous_actions": continuous, "evaluation": False, **sizes}
        settings["off_policy_use_prioritized_replay_buffer"] = False  # It would give a warning.
        run = tiny(task, name, model=model, callbacks=[spy], **settings)
        before = weights(run)
        run.step()
        assert_differ(before, weights(run))
        sample = spy.sampled[0]
        if name in ("qmix", "vdn", "qplex", "pqn_vdn", "wqmix"):
            assert sample["value_target" if run.on_policy else "td_error"].shape == (
                *sample.shape,
                1,
            )
        else:
            errors = sample["agents", "advantage" if run.on_policy else "td_error"]
            assert errors.shape in ((*sample.shape, agents), (*sample.shape, agents, 1))
    assert not [w for w in recwarn if "size" in str(w.message)]


@pytest.mark.parametrize("name", ["maddpg", "masac", "qmix"])
def test_a_central_network_reads_the_state_if_there_is_one(name):
    class WithState(ScenarioTask):
        def get_env_transforms(self, env):
            return [TensorDictPrimer(state=Unbounded(7), expand_specs=True)]

        def state_spec(self, env):
            spec = env.full_observation_spec_unbatched.clone()
            del spec["agents"]
            return spec

    run = tiny(WithState(Reach), name, evaluation=False)
    run.step()
    sizes = {p.shape[-1] for key, p in run.losses["agents"].named_parameters() if "weight" in key}
    assert (7 if name == "qmix" else 7 + 2 * 2) in sizes


@parametrize_tiered("name", ["iql", "isac", "iddpg"], fast=["iql"])
def test_an_off_policy_loss_that_is_not_finite_is_named_and_not_applied(name):
    class Poison(Callback):
        def on_batch_collected(self, batch):
            batch["next", "agents", "reward"].fill_(torch.inf)

    run = tiny(algorithm=name, callbacks=[Poison()], off_policy_use_prioritized_replay_buffer=True)
    before = weights(run)
    with pytest.raises(DivergedError, match=r"loss\w* of group 'agents'"):
        run.run()
    assert_same(before, weights(run))


def two(first, second):
    return EnsembleAlgorithmConfig({"agent": first, "adversary": second})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_overrides": {"agnets": {"lr": 1}}}, "Did you mean agents"),
        ({"group_overrides": {"agents": {"gama": 1}}}, "agents.gama .* Did you mean gamma"),
        ({"group_overrides": {"agents": {"gamma": 2}}}, "group_overrides.agents.gamma is 2"),
        ({"group_overrides": {"agents": {"lmbda": 2}}}, "group_overrides.agents.lmbda is 2"),
        ({"group_overrides": {"agents": {"max_n_iters": 2}}}, "cannot differ by group"),
        ({"group_overrides": {"lr": 0.1}}, "Give fields by group"),
        ({"evaluation_task_overrides": {"n_agents": 6}}, r"overrides: .*\[6, 16\].*\[4, 16\]"),
        ({"evaluation_task_overrides": {"package_mas": 6}}, "overrides: .*package_mass"),
        ({"optimizer_class": "torch.optim.LBFGS"}, "LBFGS cannot take a step"),
        ({"optimizer_class": "torch.nn.ReLU"}, "subclass of Optimizer"),
        ({"algorithm": IqlConfig(double_q=True, delay_value=False)}, "delay_value=true"),
        ({"algorithm": MappoConfig(scale_mapping="square")}, "scale_mapping is 'square'"),
        ({"algorithm": MasacConfig(min_alpha=2, max_alpha=1)}, "Lower min_alpha"),
        ({"algorithm": RainbowConfig(v_min=1, v_max=1)}, "must be below v_max"),
        ({"algorithm": MatConfig(n_heads=5)}, "a multiple of n_heads"),
        ({"algorithm": MasacConfig(target_entropy="high")}, "unless it is auto"),
        ({"algorithm": "iql", "buffer_device": "floppy"}, "buffer_device is 'floppy'"),
        ({"algorithm": "iddpg", "task": "games/bandit"}, "no action type in common"),
        ({"algorithm": two(IqlConfig(), QmixConfig())}, r"groups are \['agents'\]"),
        ({"model": EnsembleModelConfig({"others": MlpConfig()})}, "the group 'agents'"),
        ({"model": SequenceModelConfig([MlpConfig()], [3])}, "one size between each two"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        tiny(**copy.deepcopy(settings))
    assert not any(tmp_path.iterdir())


def test_what_excludes_each_other_raises_the_errors_of_benchmarl():
    with pytest.raises(ValueError, match="all on-policy or all off-policy"):
        two(MappoConfig(), IqlConfig())
    with pytest.raises(ValueError, match="no action type in common"):
        two(IddpgConfig(), IqlConfig())
    with pytest.raises(TypeError, match="cannot be a layer"):
        SequenceModelConfig([EnsembleModelConfig({})], [])
    with pytest.raises(TypeError, match="init_random_frames=0"):
        tiny(algorithm="iql", collect_with_grad=True, off_policy_init_random_frames=1)


@pytest.mark.parametrize(
    "change",
    [
        {"normalize_observations": True},
        {"normalize_rewards": True},
        {"algorithm": MappoConfig(normalize_values=True)},
        {"group_overrides": {"agents": {"optimizer_class": "torch.optim.SGD"}}},
    ],
)
def test_a_restore_refuses_an_option_that_adds_state(change):
    with pytest.raises(ConfigError, match=r"was (False, and is now True|None, and is now .*SGD)"):
        tiny(
            restore_file=trained(max_n_iters=1, task="games/bandit").folder_name,
            **change,
            task="games/bandit",
        )


def test_a_schedule_that_has_run_out_says_so_and_can_be_switched_off(capsys):
    algorithm = MappoConfig(entropy_coef=1, entropy_schedule="linear")
    folder = trained(
        algorithm=algorithm, lr_schedule="linear", max_n_iters=2, task="games/bandit"
    ).folder_name
    Experiment.reload_from_file(folder, {"max_n_iters": 3}).run()
    assert "learning rate of agents has come down to 0" in capsys.readouterr().err
    run = trained(algorithm=MappoConfig(entropy_coef=1), restore_file=folder, task="games/bandit")
    assert run.optimizers["agents"]["loss_critic"].param_groups[0]["lr"] == 0.01
    assert run.losses["agents"].entropy_coeff == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_length": 3}, "sequence_length has no effect without a recurrent"),
        ({"model": GruConfig(4, compile=True)}, "model.compile has no effect"),
        ({"lr_end": 0.001}, "lr_end has no effect"),
        ({"model": GruConfig(4), "sequence_length": 7}, "batches of at least"),
        (
            {"algorithm": IqlConfig(n_step=2), "model": GruConfig(4), "sequence_length": 1},
            "n_step has no effect",
        ),
        ({"algorithm": MappoConfig(entropy_coef_end=1)}, "entropy_coef_end has no effect"),
        ({"model": GnnConfig(k_nearest=2)}, "no effect without topology=from_pos"),
        (
            {
                "algorithm": "iql",
                "model": GruConfig(4),
                "off_policy_use_prioritized_replay_buffer": True,
            },
            "weights of prioritized replay have no effect",
        ),
        (
            {
                "algorithm": MappoConfig(target_kl=1e-6),
                "model": MlpConfig([8], activation_class=nn.Dropout),
            },
            "before its first update",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_does_nothing_is_warned_of(settings, message):
    with pytest.warns(UserWarning, match=message):
        tiny(**settings, evaluation=False).step()
