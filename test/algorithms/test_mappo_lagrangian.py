"""MAPPO-Lagrangian equals its formulas and keeps its budget, and any run's cost is reported."""

from pathlib import Path

import pytest
import torch

from benchmarl import load_policy
from benchmarl.algorithms import MappoConfig, MappoLagrangianConfig
from benchmarl.algorithms.mappo_lagrangian import Multiplier
from benchmarl.cli.commands import main
from benchmarl.configuration.server import ServerSettings
from benchmarl.environments import from_functional, from_pettingzoo
from benchmarl.errors import ConfigError, ExportError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from benchmarl.reporting import write_report
from benchmarl.rollout.evaluation_result import Evaluation
from benchmarl.serving.server import load_service
from benchmarl.storage.status_files import Status
from support.compiling import assert_trains_like_eager
from support.cost_toys import WEAR, Engines, Plant
from support.env_toys import ComeAndGo, Relay
from support.helpers import assert_same, scalars, tiny, trained, weights
from support.loss_checks import GROUP, close
from support.policy_toys import GRU
from support.restoring import BOTH_WAYS, check_split_equals_straight
from support.toy_learning import SIZES, seeds

NAME = "mappo_lagrangian"
TIME = {"info": "time", "budget": 1.0}


class TimedRelay(Relay):
    """Every step costs each player 1, whoever moves."""

    def reset(self, *args, **kwargs):
        super().reset(*args, **kwargs)
        self.infos = {player: {"time": 1} for player in self.infos}


def note_costs(run, group=GROUP):
    noted = []
    run.algorithm.of_group(group).note_episode_cost = lambda group, cost: noted.append(cost)
    return noted


def test_the_multiplier_follows_the_violation_and_is_never_negative():
    multiplier, values = Multiplier(), []
    for cost in (4, 14, 0, 0):
        multiplier.update(cost, budget=2, lr=0.5, gain=2)
        values += [multiplier.integral.item(), multiplier.value.item()]
    # The usual costs are 4, 5, 4.5 and 4.05, so the violations are 1/2, 12/5, -4/9 and -40/81.
    # The boosts are 1, 1.1, 1 and 1, since the last one follows a multiplier of 0.
    second = 0.25 + 1.1 * 0.5 * 2.4
    third, fourth = second - 2 / 9, second - 2 / 9 - 20 / 81
    peak = second + 2 * (1.1 * 2.4 + 3 * (2.4 - 0.5))
    assert values == pytest.approx([0.25, 1.25, second, peak, third, 0, fourth, 0])


def test_the_steps_grow_while_a_violation_lasts_and_are_halved_when_it_ends():
    multiplier, steps = Multiplier(), []
    for cost in [0] * 40 + [8] * 40 + [3] * 2:  # Slack with a multiplier of 0 adds no boost.
        multiplier.usual_cost.fill_(cost)
        before = multiplier.value.item()
        multiplier.update(cost, budget=6, lr=0.04, gain=0)
        steps.append(multiplier.value.item() - before)
    rising = [0.04 / 4 * min(1.1**i, 16) for i in range(40)]
    assert steps == pytest.approx([0] * 40 + rising + [-0.02 * 8, -0.02 * 8.8], rel=1e-3)
    multiplier.update(60, budget=6, lr=1000, gain=0)
    assert multiplier.value.item() == 100


def test_by_default_each_advantage_is_in_standard_deviations_of_its_value_targets():
    run = tiny(from_functional(Engines), NAME, cost=WEAR)
    loss = run.losses[GROUP]
    # The targets of the return have a standard deviation of 10, and those of the cost one of 0.5.
    loss.critic_network[-1].moments.update(torch.tensor([[-5.0, 1], [15, 2]]).repeat(5000, 1))
    loss.multiplier.value.fill_(3)
    combined = run.algorithm.combine_advantages(GROUP, torch.tensor([[20.0, 1], [-10, -0.5]]))
    expected = [(2 - 3 * 2) / 4, (-1 + 3 * 1) / 4]
    assert combined.flatten().tolist() == pytest.approx(expected, rel=1e-3)


def test_a_budget_of_zero_that_is_kept_leaves_the_multiplier_at_zero():
    (multiplier := Multiplier()).update(0, budget=0, lr=1, gain=1)
    assert multiplier.value.item() == 0


def test_the_advantage_is_that_of_the_reward_minus_lambda_times_that_of_the_cost():
    config = MappoLagrangianConfig(
        lmbda=0.5,
        multiplier_gain=1.0,
        normalize_advantages=False,
        normalize_values=False,
        multiplier_lr=1.0,
    )
    sizes = {"on_policy_n_envs_per_worker": 1, "on_policy_collected_frames_per_batch": 2}
    task, cost = from_functional(Engines, max_steps=2), WEAR | {"scale": 2}
    run = tiny(task, config, model=MlpConfig([]), gamma=0.5, cost=cost, **sizes)
    for key, parameter in run.losses[GROUP].critic_network_params.items(True, True):
        parameter.data.copy_(torch.tensor([2.0, 4.0]) if key[-1] == "bias" else 0)
    batch = run.collector.collect()
    batch["next", GROUP, "reward"] = torch.tensor([[[[3.0], [1.0]], [[6.0], [2.0]]]])
    batch["next", GROUP, "info", "wear"].view(2, 2).copy_(torch.tensor([[1, 0], [0, 3]]))
    run.learners[GROUP].store(batch)

    # The steps cost 1 and 3, so the violation is 3/4, and lambda is 3/4 + 3/4.
    # The reward's TD errors are [2, 4] and [0, 0]. The cost's are [-1, -1].
    of_reward, of_cost = torch.tensor([[3.0, 0], [4, 0]]), torch.tensor([[-1.25] * 2, [-1.0] * 2])
    stored = run.replay_buffers[GROUP].storage[:2][GROUP]
    close(stored["advantage"].squeeze(-1), (of_reward - 1.5 * of_cost) / 2.5)
    close(stored["value_target"], torch.stack([of_reward + 2, of_cost + 4], -1))


@pytest.mark.parametrize("episodes", [False, True])
def test_an_episodes_cost_spans_batches_and_absent_agents_add_nothing(episodes):
    """The info is the time. One agent reports it in steps 1 to 8, one to 3, and one from 4."""
    run = tiny(
        from_pettingzoo(ComeAndGo, max_steps=8), NAME, cost=TIME, episodes={"enabled": episodes}
    )
    noted = note_costs(run, "agent")
    run.step()
    run.step()
    expected = (36 + 6 + 30) / 3
    assert noted == pytest.approx([expected] * (1 + episodes))
    assert run.evaluator.play(run.policy, 0).mean_cost == pytest.approx(expected)


def test_the_estimate_follows_the_latest_steps_of_episodes_that_end_before_the_time_limit():
    """Episodes have three steps, and batches two. The steps cost 1, 2, 3, and so on."""
    sizes = {"on_policy_n_envs_per_worker": 1, "on_policy_collected_frames_per_batch": 2}
    run = tiny(from_functional(Engines, max_steps=50), NAME, cost=WEAR, **sizes)
    noted = note_costs(run)
    for times in torch.arange(1, 11).view(5, 2):
        batch = run.collector.collect()
        batch["next", GROUP, "info", "wear"].view(2, 2).copy_(times.unsqueeze(-1))
        batch["next", "done"] = (times % 3 == 0).view(1, 2, 1)
        run.learners[GROUP].store(batch)
    assert noted == [4 + 5 + 6, 6 + 7 + 8, 8 + 9 + 10]


def test_a_move_bears_the_costs_until_the_players_next_turn():
    sizes = {"on_policy_n_envs_per_worker": 1, "on_policy_collected_frames_per_batch": 5}
    run = tiny(from_pettingzoo(TimedRelay), NAME, cost=TIME, **sizes)
    run.learners["player"].store(run.collector.collect())
    stored = run.replay_buffers["player"].storage[:5]
    assert stored["next", "player", "cost"][stored["player", "counts"]].flatten().tolist() == [
        *(3, 1, 2, 2, 1)
    ]


@pytest.mark.parametrize("continuous", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_absent_agents_add_nothing_with_recurrent_models(continuous):
    def train(spoil):
        run = tiny(
            from_pettingzoo(ComeAndGo, max_steps=8, continuous=continuous),
            NAME,
            model=GRU,
            cost=TIME,
        )
        run.step()
        batch = run.collector.collect()
        if spoil:
            absent = ~batch["agent", "mask"]
            batch["agent", "log_prob"][absent] -= 0.5
            batch["next", "agent", "reward"][absent] += 100
        torch.manual_seed(0)
        run.learners["agent"].train(batch, None)
        assert run.losses["agent"].multiplier.value > 0
        return weights(run)

    assert_same(train(False), train(True))


@pytest.mark.parametrize(
    ("algorithm", "cost", "message"),
    [
        (NAME, {}, "needs a cost and a budget"),
        (NAME, {"info": "wear"}, "needs a cost and a budget"),
        (NAME, WEAR | {"info": "tear"}, "read from it: wear"),
        ("mappo", {"info": "tear"}, "read from it: wear"),
        (NAME, WEAR | {"scale": 0}, "cost.scale is 0"),
        ("mappo", {"budget": 1}, "cost.info is not set"),
        (MappoLagrangianConfig(recompute_advantages=True), WEAR, "recompute_advantages=false"),
    ],
)
def test_a_missing_cost_or_budget_is_refused(algorithm, cost, message):
    with pytest.raises(ConfigError, match=message):
        tiny(from_functional(Engines), algorithm, cost=cost).step()


@pytest.mark.parametrize(
    ("algorithm", "expected"), [(NAME, [9, 8, 8, 1, 2, 2, 2]), ("mappo", [9, 9, *[10] * 5])]
)
def test_the_budget_decides_the_best_policy_only_if_the_run_trains_for_it(algorithm, expected):
    run, best = tiny(from_functional(Engines), algorithm, cost=WEAR), []
    for total, cost in [(9, 3), (8, 2), (10, 4), (1, 0.5), (2, 1), (1.5, 0), (7, 1.1)]:
        returns, costs = {GROUP: torch.tensor([float(total)])}, {"episode_cost": [cost]}
        run.evaluator.keep_if_best(run.policy, Evaluation(returns, torch.ones(1), costs))
        best.append(run.evaluator.best_return)
    assert best == expected


@pytest.mark.slow
def test_the_report_shows_each_methods_cost_beside_its_return(capsys):
    Path("runs").mkdir()
    cost = WEAR | {"budget": 0.0}
    runs = {
        name: trained(from_functional(Engines), name, cost=cost, save_folder="runs")
        for name in ("mappo", NAME)
    }
    assert capsys.readouterr().out.count("which exceeds the budget of 0 (mean of") == 2
    assert [Status.read(run.folder_name).trains_for_budget for run in runs.values()] == [
        False,
        True,
    ]
    report = write_report("runs")
    returns, costs = report.table.rows
    assert (returns.metric, costs.metric) == ("return", "episode_cost")
    for name, run in runs.items():
        measured = run.results.last_evaluation.mean_cost
        assert costs.cells[name].estimate.value == pytest.approx(measured)
        assert f"has a cost of {measured:.3g}, which exceeds the budget of 0." in str(report)
    assert "episode_cost" in report.page.read_text()
    assert scalars(runs[NAME].folder_name)["train_agents_multiplier"][-1][1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "is_evaluated_greedily", "samples"),
    [(NAME, False, True), (NAME, True, False), ("mappo", False, False)],
)
def test_a_loaded_policy_samples_if_that_is_how_it_kept_its_budget(
    algorithm, is_evaluated_greedily, samples, capsys
):
    settings = {
        "evaluation_deterministic_actions": is_evaluated_greedily,
        "checkpoint_at_end": True,
    }
    folder = trained(from_functional(Engines), algorithm, cost=WEAR, **settings).folder_name
    observations = {GROUP: torch.zeros(300, 2, 1)}
    assert (len(load_policy(folder).act(observations)[GROUP].unique()) > 1) == samples
    assert len(load_policy(folder, deterministic=True).act(observations)[GROUP].unique()) == 1
    assert load_service(folder, ServerSettings())._policy._deterministic != samples

    command = ["export", str(folder), "--out", "exported", "--format", "pt2"]
    if samples:
        with pytest.raises(ExportError, match="may exceed the cost budget"):
            load_policy(folder).export("exported", "pt2")
        with pytest.raises(SystemExit, match="pass --deterministic"):
            main(command)
        assert not Path("exported").exists()
        command.append("--deterministic")
    capsys.readouterr()
    main(command)
    for text in (capsys.readouterr().out, Path("exported/policy.json").read_text()):
        assert ("may exceed the cost budget" in text) == samples


@BOTH_WAYS
@pytest.mark.filterwarnings("ignore:Episodes have a negative cost")
def test_a_run_that_is_saved_in_mid_episode_is_restored_exactly(compile):
    cost = {"info": "pos_rew", "scale": -1, "budget": 0}
    check_split_equals_straight({NAME: {"algorithm": NAME, "cost": cost, "compile": compile}})


@pytest.mark.slow
def test_the_update_compiles_whole():
    arguments = {"task": from_functional(Engines), "algorithm": NAME, "cost": WEAR}
    compiled = assert_trains_like_eager(lambda: arguments)
    assert "eager" not in compiled.compile_report()
    logged = scalars(compiled.folder_name)["train_agents_multiplier"][-1][1]
    assert logged == pytest.approx(compiled.losses[GROUP].multiplier.value.item())


def train_engines(config, budget, continuous, seed):
    task, model = from_functional(Engines, continuous=continuous), MlpConfig([32])
    settings = SIZES | {"lr": 0.002, "evaluation_deterministic_actions": False}
    settings |= {"compile": "always", "max_n_iters": 150, "lr_schedule": "linear"}
    run = tiny(task, config, model=model, seed=seed, cost=WEAR | {"budget": budget}, **settings)
    for _ in range(150):
        run.step()
    assert "over_budget" not in [finding.check for finding in run.results.findings]
    return run.evaluator.play(run.policy, 0)


@pytest.mark.slow
@seeds
@pytest.mark.parametrize("continuous", [False, True])
def test_it_keeps_the_budget_that_mappo_breaks(continuous, seed):
    mappo = MappoConfig(normalize_advantages=True)
    assert train_engines(mappo, 1.0, continuous, seed).mean_cost > 3.5
    # The best returns are 2, 2.76 and 3.46. Random play that is thinned out to cost 1 earns 1.33.
    for budget, least in ((1.0, 1.85), (1.9, 2.6), (3.0, 3.3)):
        result = train_engines(MappoLagrangianConfig(), budget, continuous, seed)
        assert result.mean_cost < 1.05 * budget
        assert result.mean_return > least


@pytest.mark.exhaustive
def test_it_keeps_a_budget_that_needs_a_large_multiplier_with_the_default_learning_rate():
    config = ExperimentConfig(
        cost=WEAR | {"budget": 6}, evaluation=False, loggers=[], render=False, num_threads=1
    )
    run = Experiment(from_functional(Plant), MappoLagrangianConfig(), MlpConfig([16]), 0, config)
    costs = []
    for _ in range(120):
        run.step()
        costs.append(run.losses[GROUP].multiplier.episode_cost.item())
    assert 5 < min(costs[80:]) < max(costs[80:]) < 6.5
