"""A report shows costs beside scores, and a method that exceeds its budget does not win."""

import re
from pathlib import Path

import pytest

from benchmarl.reporting import write_report
from support.results import Page, points, read_csv, write_family_run

# Each method's final return and cost, to which a seed adds a little. The budget is 6.
METHODS = {"greedy": (20, 8), "safe": (10, 5), "timid": (5, 1)}
slow = pytest.mark.slow


def write_runs(methods=METHODS, task="balance", n_seeds=5, budget=6):
    for method, (score, cost) in methods.items():
        for seed in range(n_seeds):
            node = points([0, score + seed / 10], best=0, episode_cost=[0, cost + seed * 0.3])
            node["absolute_metrics"]["episode_cost"] = [0]
            changes = {"experiment.cost.info": "wear", "experiment.cost.budget": budget}
            changes["algorithm.entropy_coef"] = list(METHODS).index(method)
            folder = f"runs/{method}_{task}_{seed}"
            write_family_run(folder, f"vmas/{task}", seed, node, changes, method)


def report(**options):
    return write_report("runs", resamples=100, **options)


def list_names(methods):
    return [method.split()[0] for method in methods]


def test_final_policies_are_scored_and_the_best_is_one_that_keeps_its_budget():
    write_runs()
    result = report()
    assert result.score == "final"
    assert result.basis.endswith("Best policies are not scored, since a run has a cost budget.")
    assert list_names(result.ranking) == ["safe", "timid", "greedy"]
    assert list_names(result.table.get_bold("vmas/balance")) == ["safe"]
    assert [cell.mark for cell in result.table.rows[0].cells.values()] == ["‡", "", ""]
    assert not any(re.match(r"greedy.* beats", line) for line in result.verdicts)
    assert any(re.match(r"greedy.* scores better.*but exceeds", line) for line in result.verdicts)
    for text in (str(result), Page(result.page).text, Path("runs/summary.tex").read_text()):
        assert re.search(r"20\.20\b.{,50}8\.60\b.{,50}exceeds 6.{,9}5 of 5", text, re.DOTALL)
        assert re.search(r"10\.20\b.{,50}5\.60\b.{,50}keeps 6.{,9}1 of 5", text, re.DOTALL)
    assert r"\ddagger" in Path("runs/results_table.tex").read_text()
    rows = read_csv("runs/results_table.csv")
    assert [*rows[8].values()][2:] == ["over_budget", "True", "False", "False"]


@slow
def test_best_policies_are_scored_on_request_with_their_own_costs():
    write_runs()
    result = report(score="best")
    assert str(result).count("keeps 6") == 3
    assert "not scored" not in result.basis


@slow
def test_no_method_is_bold_if_none_keeps_its_budget():
    write_runs(budget=0.5)
    result = report(layout={"baseline": "timid"})
    assert not result.table.get_bold("vmas/balance")
    assert {cell.mark for cell in result.table.rows[0].cells.values()} == {"‡"}
    assert "No method keeps its budget, so none is the best." in result.verdicts


@slow
def test_the_ranking_over_tasks_counts_those_with_a_violation():
    write_runs()
    write_runs(METHODS | {"safe": (10, 7)}, "wheel")
    result = report()
    assert list_names(result.ranking) == ["timid", "safe", "greedy"]
    assert re.search(r"exceeded on 1 of 2 tasks +6 of 10", result.overview)


@slow
def test_a_lower_cost_is_better():
    write_runs(budget=None)
    assert list_names(report().ranking) == ["greedy", "safe", "timid"]
    result = report(metric="episode_cost")
    assert list_names(result.ranking) == ["timid", "safe", "greedy"]
    assert list_names(result.table.get_bold("vmas/balance")) == ["timid"]


@slow
@pytest.mark.parametrize("trains_for_budget", [False, True])
def test_return_that_is_given_up_for_a_budget_is_no_collapse(trains_for_budget):
    for seed in range(3):
        node = points([0, 50, 100, 100, 10], episode_cost=[0, 5, 9, 9, 1])
        changes = {"experiment.cost.info": "wear", "experiment.cost.budget": 1}
        write_family_run(
            f"runs/{seed}", "vmas/balance", seed, node, changes, trains_for_budget=trains_for_budget
        )
    assert len(report().collapses) == (0 if trains_for_budget else 3)
