"""Groups that opponents play, frozen groups, and self-play."""

import shutil
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torchrl.modules import EGreedyModule
from vmas.scenarios.balance import HeuristicPolicy
from vmas.simulator.heuristic_policy import RandomPolicy

from benchmarl import load_policy
from benchmarl.algorithms import EnsembleAlgorithmConfig, IqlConfig
from benchmarl.algorithms.iql import Iql
from benchmarl.benchmark.jobs import Job
from benchmarl.cli import commands
from benchmarl.crossplay import crossplay
from benchmarl.environments import from_pettingzoo, task_config_registry
from benchmarl.errors import CheckpointError, ConfigError, ObservationError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from benchmarl.reporting.grouping import label_runs
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Sources
from support.env_toys import Relay, WaitsByMask
from support.helpers import (
    ROOT,
    TINY_COMMAND,
    assert_same,
    json_points,
    outcome,
    scalars,
    tiny,
    trained,
    weights,
)
from support.policy_toys import EVERYTHING, GRU
from support.restoring import BOTH_WAYS
from support.results import points, write_run

SIDES = {"first": ["player_0"], "second": ["player_1"]}


def flee(observations):
    return -observations[..., :2].tanh()


def tictactoe():
    return task_config_registry["pettingzoo/tictactoe"].get_from_yaml()


@BOTH_WAYS
def test_a_function_plays_its_group_and_only_the_learners_are_scored(compile):
    run = tiny("simple_tag", opponents={"agent": flee}, max_n_iters=3, compile=compile)
    batch = run.collector.collect()
    torch.testing.assert_close(batch["agent", "action"], flee(batch["agent", "observation"]))
    run.run()
    assert list(run.losses) == ["adversary"]
    assert not [name for name in scalars(run.folder_name) if "_agent_reward" in name]
    point = json_points(run.folder_name)["step_1"]
    assert point.keys() == {"step_count", "return", "adversary_return"}
    assert point["return"] == point["adversary_return"]
    with pytest.raises(CheckpointError, match="which a checkpoint may not call"):
        Experiment.reload_from_file(run.folder_name)
    assert ("eager" in run.compile_report()) == (compile == "never")
    with pytest.raises(ObservationError, match="played by an opponent"):
        load_policy(run.folder_name).act({"agent": torch.zeros(1, 14)})


def test_a_checkpoint_plays_as_it_was_trained_with_its_own_hidden_state_and_inputs():
    runner = trained("simple_tag", "iddpg", model=GRU, max_n_iters=1, **EVERYTHING).folder_name
    run = tiny("simple_tag", opponents={"agent": runner}, on_policy_collected_frames_per_batch=24)
    batch, policy = run.collector.collect(), load_policy(runner)
    for step in batch.unbind(1):  # The run explores, and its opponent adds no noise.
        expected = policy.act({"agent": step["agent", "observation"]})["agent"]
        torch.testing.assert_close(step["agent", "action"], expected)
        policy.reset(step["next", "done"])
    assert batch["next", "done"].any()


def test_random_actions_are_allowed_ones_in_evaluation_too():
    groups = {"own": ["agent_0"], "others": ["agent_1", "agent_2"]}
    task = from_pettingzoo(WaitsByMask, group_map=groups)
    run = trained(task, opponents={"others": "Random"}, evaluation_episodes=20)
    episodes = torch.stack(run.results.last_evaluation.rollouts)
    actions = episodes["others", "action"][episodes["others", "mask"]]
    assert 0.3 < actions.float().mean() < 0.7  # The environment asserts that none is 2.


def test_a_vmas_heuristic_can_play_in_evaluation_alone():
    run = tiny(evaluation_opponents={"agents": "heuristic"})
    (episode, _) = run.evaluator.play(run.policy, 0).rollouts
    observations, actions = (episode["agents", key][:, 0] for key in ("observation", "action"))
    expected = HeuristicPolicy(continuous_action=True).compute_action(observations, u_range=1.0)
    torch.testing.assert_close(actions, expected)
    assert len(run.opponents.training) == 0


@pytest.mark.slow
def test_evaluation_can_have_its_own_opponents_and_vmas_its_heuristic():
    def played(**settings):
        run = tiny(task_config={"max_steps": 100}, evaluation_episodes=50, **settings)
        return run.evaluator.play(run.policy, 0).mean_return

    by_heuristic = played(evaluation_opponents={"agents": "heuristic"})
    assert by_heuristic > 5 > 0 > played(evaluation_opponents={"agents": RandomPolicy})
    baseline = trained("simple_tag")
    tested = trained("simple_tag", evaluation_opponents={"agent": "random"})
    assert_same(weights(baseline), weights(tested))
    assert list(tested.results.last_evaluation.returns) == ["adversary"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opponents": {"agnet": "random"}}, "Did you mean agent"),
        ({"opponents": {"agent": "random", "adversary": "random"}}, "none is left to learn"),
        ({"opponents": {"agent": "randm"}}, "no such path exists. Give random"),
        ({"opponents": {"agent": "rollout.test_opponents.nothing"}}, "cannot be imported"),
        ({"opponents": {"agent": "heuristic"}}, "has no HeuristicPolicy"),
        ({"opponents": {"agent": 3}}, "must be a checkpoint's or a run's path"),
        ({"opponents": {"agent": lambda: 0}}, r"must be a function of \(observations\)"),
        (
            {"opponents": {"agent": lambda seen: seen}},
            r"must return torch.float32 of shape \[2, 1, 2",
        ),
        ({"opponents": {"agent": lambda seen: None}}, "returns nothing"),
        ({"opponents": {"agent": lambda seen: seen[..., :2] / 0}}, "is not finite"),
        ({"opponents": {"agent": "adversary"}}, "For groups that differ, set experiment.self_play"),
        ({"opponents": {"agent": "random"}, "self_play": True}, "needs two groups that learn"),
        ({"frozen_groups": ["agents"]}, "Did you mean agent"),
    ],
)
def test_an_invalid_opponent_is_explained(settings, message):
    with pytest.raises(ConfigError, match=message):
        trained("simple_tag", **settings)


def test_a_checkpoint_that_does_not_fit_is_explained():
    other = ROOT / "test/fixtures/format_4"  # It was trained on balance.
    with pytest.raises(ConfigError, match=r"does not fit agent.*\[4, 16\].*\[1, 14\]"):
        tiny("simple_tag", opponents={"agent": other})
    with pytest.raises(
        ConfigError, match="actions that are continuous, but those of agent are disc"
    ):
        tiny("simple_tag", "qmix", opponents={"agent": other})


@pytest.mark.slow
def test_a_restore_needs_no_opponents_file_and_calls_no_function_unasked():
    runner = trained("simple_tag", model=GRU, max_n_iters=1, run_name="my runner").folder_name
    command = [c for c in TINY_COMMAND if not c.startswith("task=")] + ["task=vmas/simple_tag"]
    command += ["experiment.opponents.agent=my runner"]
    command += ["experiment.evaluation_opponents={agent:rollout.test_opponents.flee}"]
    commands.main(["run", *command, "experiment.run_name=whole"])
    commands.main(["run", *command, "experiment.run_name=half", "experiment.max_n_iters=2"])
    shutil.rmtree(runner)
    with pytest.raises(CheckpointError, match=r"may not call.*evaluation_opponents.agent=rollout"):
        Experiment.reload_from_file("half")
    patch = {"max_n_iters": 4, "evaluation_opponents.agent": flee}
    Experiment.reload_from_file("half", patch).run()
    assert_same(outcome("whole"), outcome("half"))


@pytest.mark.slow
def test_a_frozen_group_keeps_its_weights_and_does_not_explore_until_it_is_unfrozen():
    settings = {"frozen_groups": ["agent"], "off_policy_init_random_frames": 12, **EVERYTHING}
    run = tiny("simple_tag", "iql", max_n_iters=2, **settings)
    first = {
        g: {k: v.clone() for k, v in p.state_dict().items()} for g, p in run.group_policies.items()
    }
    batch = run.collector.collect()
    assert torch.equal(batch["agent", "action"], batch["agent", "action_value"].argmax(-1))
    run.run()
    assert_same(first["agent"], dict(run.group_policies["agent"].state_dict()))
    assert list(Experiment.reload_from_file(run.folder_name).train_group_map) == ["adversary"]
    thawed = Experiment.reload_from_file(run.folder_name, {"frozen_groups": [], "max_n_iters": 3})
    thawed.run()
    assert not torch.equal(weights(thawed)["agent"][0], weights(run)["agent"][0])


def last_bias(policy):
    return [*policy.parameters()][-1]


def test_self_play_meets_the_snapshots_of_the_pool_and_no_others():
    settings = {"self_play_interval": 24, "self_play_pool_size": 2, "self_play_latest": 0}
    run = tiny(tictactoe(), opponents={"player_2": "player_1"}, **settings)
    history, met = [], []
    for _ in range(16):
        history.append(last_bias(run.group_policies["player_1"]).clone())
        run.step()
        copied_bias = last_bias(run.opponents.training)
        met.append(max(i for i, bias in enumerate(history) if torch.equal(bias, copied_bias)))
    ages = [i // 2 - at // 2 for i, at in enumerate(met)]
    assert all(at % 2 == 0 for at in met)
    assert set(ages) == {0, 1}
    assert len(run.opponents.pools["player_1"]) == 2


def test_different_groups_take_turns_against_each_others_snapshots():
    run = tiny("simple_tag", "iddpg", self_play=True, self_play_latest=0, exploration_eps_end=0.8)
    start, batches = load_policy(run.save_checkpoint()), []
    collect = run.collector.collect
    run.collector.collect = lambda **kwargs: batches.append(collect(**kwargs)) or batches[-1]
    order = []
    for _ in range(8):
        before, (snapshot,), (learner,) = (
            weights(run),
            run.opponents.snapshot_groups,
            [g for g in run.group_policies if g not in run.opponents.snapshot_groups],
        )
        order.append(learner)
        run.step()
        assert_same(before[snapshot], weights(run)[snapshot])
        assert not torch.equal(before[learner][0], weights(run)[learner][0])
        actions = start.act(batches[-1])
        torch.testing.assert_close(batches[-1][snapshot, "action"], actions[snapshot])
        assert not torch.allclose(batches[-1][learner, "action"], actions[learner])
    assert all(
        {*pair} == {"adversary", "agent"} for pair in zip(order[::2], order[1::2], strict=True)
    )
    assert len({*order[::2]}) == 2  # Otherwise one might never see an episode end.


@pytest.mark.parametrize(
    ("task", "algorithm", "settings"),
    [
        pytest.param(
            tictactoe,
            "mappo",
            {"opponents": {"player_2": "player_1"}, "model": GRU, **EVERYTHING},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: "simple_tag",
            "masac",
            {"self_play": True, "compile": "always"},
            marks=pytest.mark.exhaustive,
        ),
        (lambda: from_pettingzoo(Relay, group_map=SIDES), "iql", {"self_play": True}),
    ],
)
def test_a_self_play_run_restores_bit_for_bit(task, algorithm, settings):
    settings = {
        "self_play_interval": 12,
        "self_play_latest": 0.2,
        "model": MlpConfig([8]),
    } | settings
    whole, half = (trained(task(), algorithm, max_n_iters=n, **settings) for n in (8, 3))
    factory = Relay if algorithm == "iql" else None
    moved = Path(half.folder_name).rename("moved")
    Experiment.reload_from_file(moved, {"max_n_iters": 8}, factory=factory).run()
    saved = outcome(whole.folder_name)
    assert_same(saved, outcome(moved))
    assert min(map(len, saved["checkpoint"]["benchmarl"]["opponents"]["pools"].values())) >= 8


@pytest.mark.slow
def test_runs_of_self_play_meet_on_both_sides_and_are_evaluated_without_their_functions(capsys):
    settings = {"opponents": {"player_2": "player_1"}, "max_n_iters": 1}
    runs = [trained(tictactoe(), seed=seed, run_name=f"{seed}", **settings) for seed in (0, 1)]
    pairings = crossplay("0", "1", episodes=2)
    assert pairings.rows == pairings.columns == ["0", "1"]
    assert pairings.returns["player_1"][0, 0, 0] == runs[0].results.last_evaluation.mean_return
    run = trained("simple_tag", opponents={"agent": flee}, max_n_iters=1)
    commands.main(
        ["evaluate", str(run.folder_name), "experiment.evaluation_opponents.agent=random"]
    )
    assert "interval:\n  adversary" in capsys.readouterr().out


@pytest.mark.slow
def test_the_best_and_the_last_policy_of_a_run_stay_apart_in_a_restore():
    source = tiny("simple_tag", max_n_iters=2)
    source.step()
    source.evaluator.best_return = torch.inf
    source.run()
    best, last = ({"agent": load_policy(source.folder_name, best=b)} for b in (True, False))
    run = trained("simple_tag", opponents=best, evaluation_opponents=last, max_n_iters=1)
    again = Experiment.reload_from_file(run.folder_name).opponents
    for opponents, policy in ((again.training, best), (again.evaluation, last)):
        assert torch.equal(last_bias(opponents), last_bias(policy["agent"].actors["agent"]))


class WithTorchrls(Iql):
    def _get_policy_for_collection(self, policy_for_loss, group, continuous):
        assert self.experiment.task.name == "SIMPLE_TAG"
        levels = self.experiment_config.exploration_eps_init, 0.01
        keys = {"action_key": (group, "action")}
        explorer = EGreedyModule(self.action_spec[group, "action"], *levels, **keys)
        return TensorDictSequential(*policy_for_loss, explorer)


class WithTorchrlsConfig(IqlConfig):
    associated_class = staticmethod(lambda: WithTorchrls)


@pytest.mark.slow
def test_torchrls_exploration_is_recognised_and_an_ensemble_needs_no_algorithm_for_an_opponent():
    def levels(module):
        return [part.eps.item() for part in module.modules() if isinstance(part, EGreedyModule)]

    old = trained("simple_tag", WithTorchrlsConfig(), max_n_iters=1).folder_name
    settings = {"init_from": old, "frozen_groups": ["agent"], "exploration_eps_init": 0.5}
    assert levels(tiny("simple_tag", WithTorchrlsConfig(), **settings).policy) == [0.5, 0]
    algorithm = EnsembleAlgorithmConfig({"adversary": IqlConfig()})
    run = trained("simple_tag", algorithm, opponents={"agent": old}, max_n_iters=1)
    assert levels(run.opponents.training) == [0]
    assert list(load_policy(run.folder_name).actors) == ["adversary"]


@BOTH_WAYS
def test_a_function_may_not_choose_a_forbidden_action(compile):
    def corner(observations, action_mask):
        return torch.zeros(action_mask.shape[:-1], dtype=torch.long)

    with pytest.raises(ConfigError, match="chose an action that is masked"):
        trained(tictactoe(), opponents={"player_2": corner}, compile=compile)


@pytest.mark.slow
def test_a_sweep_never_pools_or_ranks_runs_that_met_different_opponents():
    def job():
        task, model = task_config_registry["vmas/simple_tag"].get_from_yaml(), MlpConfig()
        config = ExperimentConfig(opponents={"agent": "runner"})
        return Job(task, IqlConfig(), model, 0, config, model)

    trained("simple_tag", "iql", run_name="runner", max_n_iters=1)
    name = job().name
    assert job().name == name
    Experiment.reload_from_file("runner", {"max_n_iters": 2}).run()
    assert job().name != name
    cases = [("random", {}), ("runner", {}), ("runner", {"agent": "random"})]
    for i, (opponent, others) in enumerate(cases):
        changes = {"opponents": {"agent": opponent}, "evaluation_opponents": others}
        write_run(f"out/{i}", 0, points([1]), {f"experiment.{k}": v for k, v in changes.items()})
    runs = sorted(Sources([Path("out")], ReportWarnings()).runs, key=lambda run: str(run.source))
    label_runs(runs)
    assert runs[0].task_variant == runs[2].task_variant != runs[1].task_variant
    assert runs[0].method == runs[1].method != runs[2].method
