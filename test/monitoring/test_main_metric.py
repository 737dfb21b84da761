"""A run reports its task's main metric, and chooses its best policy by it."""

import shutil
import statistics

import pytest
import torch
from tensordict import TensorDict

from benchmarl.cli.commands import main
from benchmarl.environments import from_gymnasium, from_pettingzoo, from_vmas, task_config_registry
from benchmarl.environments.infos import read_infos
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment
from benchmarl.reporting.status import format_status_table
from benchmarl.rollout.evaluation_result import Evaluation
from benchmarl.storage.status_files import Status
from support.env_toys import Toy
from support.helpers import ROOT, json_points, scalars, tiny, trained
from support.toys import Clocked


class Race(Clocked):
    """Environment i ends after i + 2 steps. Only agent 0 succeeds, and only in the first."""

    def done(self):
        return self.clock >= torch.arange(len(self.clock)) + 2

    def info(self, agent):
        success = self.done() & (self.clock == 2) & (agent.name == "agent_0")
        return {"success": success, "step_count": self.clock.clone(), "place": agent.state.pos}


@pytest.fixture
def drawn(monkeypatch):
    """The arguments with which learning curves are drawn."""
    calls = []
    monkeypatch.setattr("benchmarl.monitoring.results.draw_curve", lambda *args: calls.append(args))
    return calls


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("lbf/foraging_10x10_3p_3f", {}, "summed_return"),
        ("rware/tiny_4ag", {}, "summed_return"),
        ("rware/tiny_4ag", {"reward_type": "global"}, "return"),
        ("smax/3m", {}, "win_rate"),
        ("smacv2/zerg_5_vs_5", {}, "win_rate"),
        ("overcooked/cramped_room", {}, "return"),
        ("pettingzoo/simple_spread", {}, "return"),
        ("vmas/balance", {}, "return"),
    ],
)
def test_each_family_is_judged_as_in_its_papers(name, config, expected):
    task = task_config_registry[name].get_from_yaml()
    task.config.update(config)
    assert task.main_metric == expected


@pytest.mark.parametrize("compile", ["never", pytest.param("always", marks=pytest.mark.slow)])
def test_a_scenarios_infos_are_metrics_of_its_episodes(compile, capsys, drawn):
    run = trained(from_vmas(Race, main_metric="success"), max_n_iters=1, compile=compile)
    entry, logged = json_points(run.folder_name)["step_0"], scalars(run.folder_name)
    assert (entry["success"], entry["info_step_count"]) == ([0.5, 0], [2, 3])
    assert (entry["step_count"], "place" in entry) == (12, False)
    assert logged["eval_success"] == [(0, 0.25)]
    # In six steps, three episodes end in the first environment, and two in the second.
    assert logged["collection_info_success"] == [(0, pytest.approx(1.5 / 5))]
    assert run.results.format_latest().startswith("success 0.30, return ")
    assert "Final success:  0.25, return " in capsys.readouterr().out
    assert "success 0.25, return " in format_status_table(run.folder_name)
    assert drawn[0][0]["evaluation"] == {"success": [(12, 0.25)]}


def test_an_episode_that_is_cut_short_has_the_infos_of_its_last_step(monkeypatch):
    task = from_vmas(Race)
    monkeypatch.setattr(type(task), "max_steps", lambda *_: 3)
    run = tiny(task, evaluation_episodes=4)
    with pytest.warns(UserWarning, match="cut episodes short"):
        assert run.evaluator.play(run.policy, 0).extra_metrics["info_step_count"] == [2, 3, 3, 3]


def test_infos_in_several_places_are_named_by_their_group():
    red = TensorDict(
        info={"hits": torch.ones(4, 2, 1), "red_return": torch.ones(4, 2)}, batch_size=[4, 2]
    )
    outcome = TensorDict(
        red=red, info={"hits": torch.ones(4), "return": torch.ones(4, 1)}, batch_size=4
    )
    shapes = {name: tuple(values.shape) for name, values in read_infos(outcome).items()}
    assert shapes == {
        "red_hits": (4, 2),
        "red_red_return": (4, 2),
        "hits": (4, 1),
        "info_return": (4, 1),
    }
    assert list(read_infos(outcome.exclude("info"))) == ["hits", "info_red_return"]


def test_the_summed_return_counts_every_agent_and_leaves_the_mean_as_it_is(capsys):
    groups = {"pair": ["agent_0", "agent_1"], "single": ["agent_2"]}
    task = from_pettingzoo(Toy, group_map=groups, length=3, main_metric="summed_return")
    run = trained(task, "ippo", max_n_iters=1, evaluation_metrics=["agent_returns"])
    entry, logged = json_points(run.folder_name)["step_0"], scalars(run.folder_name)
    a, b, c = (torch.tensor(entry[f"agent_{i}_return"]) for i in range(3))
    assert entry["summed_return"] == (a + b + c).tolist()
    assert entry["return"] == (((a + b) / 2 + c) / 2).tolist()
    pair, single = (logged[f"collection_{g}_reward_episode_reward_mean"][0][1] for g in groups)
    assert logged["collection_summed_return"] == [(0, pytest.approx(2 * pair + single))]
    assert run.results.format_latest() == f"summed return {2 * pair + single:.2f}"
    score = statistics.fmean(entry["summed_return"])
    assert f"Final summed return: {score:.2f} " in capsys.readouterr().out
    status = Status.read(run.folder_name)
    assert (status.main_metric, status.latest_score) == ("summed_return", score)

    main(["evaluate", str(run.folder_name), "task.factory=support.env_toys.Toy"])
    assert (
        f"Summed return of 2 episodes, with its 95% interval: {score:.2f}"
        in capsys.readouterr().out
    )


def test_the_best_policy_has_the_highest_main_metric_and_then_the_highest_return():
    run = tiny(from_vmas(Race, main_metric="success"))
    best_returns = []
    for successes, total in [([], 20), ([0], 9), ([0.5], 1), ([0.25], 5), ([0.5], 2), ([], 30)]:
        metrics = {"success": successes} if successes else {}
        returns = {"agent": torch.tensor([float(total)])}
        run.evaluator.keep_if_best(
            run.policy, Evaluation(returns, torch.ones(1), metrics, 0, "success")
        )
        best_returns.append(run.evaluator.best_return)
    assert best_returns == [20, 9, 1, 1, 2, 2]


def test_an_unknown_main_metric_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"'sucess', but its metrics are return, .*success"):
        tiny(from_vmas(Race, main_metric="sucess"))
    with pytest.raises(ConfigError, match="its metrics are return, summed_return"):
        tiny(from_gymnasium("CartPole-v1", main_metric="height"))


def test_a_resumed_run_of_the_release_has_sums_throughout(drawn):
    pytest.importorskip("lbforaging")
    folder = shutil.copytree(ROOT / "test/fixtures/released_foraging", "foraging")
    before = json_points(folder)["step_2"]
    assert max(before["return"]) > 0
    run = Experiment.reload_from_file(folder, {"max_n_iters": 4})
    old_curve = list(run.logger.history["evaluation"]["agent"])
    run.run()
    entries = json_points(run.folder_name)
    assert entries["step_2"]["return"] == before["return"]
    assert len(entries) == 5
    for entry in entries.values():
        assert entry["summed_return"] == pytest.approx([3 * each for each in entry["return"]])
    curve = drawn[0][0]["evaluation"]["summed return"]
    assert curve[:2] == [(frames, pytest.approx(3 * mean)) for frames, mean in old_curve]
    best = run.evaluator.state_dict()
    assert best["best_scores"] == {"summed_return": pytest.approx(3 * best["best_return"])}
