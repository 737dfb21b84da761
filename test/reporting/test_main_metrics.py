"""A report ranks each task by its main metric, and never a mean against a sum."""

import json
import shutil
from pathlib import Path

import pytest

from benchmarl.environments import task_config_registry
from benchmarl.reporting import write_report
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Sources
from benchmarl.reporting.status import format_status_table
from support.results import (
    ROOT,
    Page,
    get_warnings,
    points,
    read_csv,
    write_family_run,
    write_json,
    write_run,
)

RELEASED = ROOT / "test/fixtures/released_foraging"
LBF, COOP, RWARE = "lbf/foraging_10x10_3p_3f", "lbf/foraging_8x8_2p_2f_coop", "rware/tiny_4ag"
OLD_LBF = {"task.rules": ..., "task.backend": ...}
SUMS = {"main_metric": "summed_return", "n_agents": {"agent": 4}}
WINS = {"main_metric": "win_rate", "n_agents": {"agents": 3}}


def battles(returns, win_rates):
    best = {"absolute_metrics": {"return": [returns[-1]], "win_rate": [win_rates[-1]]}}
    return points(returns, win_rate=win_rates) | best


def test_the_means_of_a_released_run_are_converted_by_its_number_of_agents():
    shutil.copytree(RELEASED, "out/foraging")
    report = write_report("out")
    # The best policy's 80 episodes have a mean over three agents of 1/3 or 0.
    stored = json.loads(Path("out/foraging/foraging.json").read_text())
    means = stored["lbf"]["foraging_10x10_3p_3f"]["mappo"]["seed_0"]["absolute_metrics"]["return"]
    cleared = sum(mean > 0 for mean in means) / 80
    assert cleared > 0
    assert report.scores["mappo", LBF, "summed_return"] == {"0": pytest.approx(cleared)}
    assert report.scores["mappo", LBF, "return"] == {"0": pytest.approx(cleared / 3)}
    assert report.final_scores["mappo", LBF, "summed_return"] == {"0": pytest.approx(0.5)}
    assert report.basis == "A score is the summed_return of a run's best policy."

    write_family_run("out/new", RWARE, 0, points([0, 1]), score=4, returns={"agent": 1}, **SUMS)
    table = format_status_table("out")
    assert ("  return 0.17 " in table, "  summed return 4.00 " in table) == (True, True)


def test_old_means_and_new_sums_are_ranked_on_one_scale_whatever_the_back_end():
    write_family_run("out/old", RWARE, 0, points([0, 3]), {"task.backend": ...}, "ippo")
    new = points([0, 2], summed_return=[0, 8])
    write_family_run("out/new", RWARE, 0, new, {"task.backend": "torch"}, **SUMS)
    report = write_report("out")
    assert list(report.ranking) == ["ippo", "mappo"]
    assert report.scores["ippo", RWARE, "summed_return"] == {"0": 12}
    means = write_report("out", metric="return").scores
    assert means == {("ippo", RWARE, "return"): {"0": 3}, ("mappo", RWARE, "return"): {"0": 2}}


def test_groups_of_unequal_size_are_summed_by_their_agents():
    changes = {"task.group_map": {"a": ["agent_0"], "b": ["agent_1", "agent_2", "agent_3"]}}
    write_family_run("out/r", RWARE, 0, points([3], a_return=[5], b_return=[1]), changes)
    assert write_report("out").scores["mappo", RWARE, "summed_return"] == {"0": 8}


def test_a_seed_that_is_repeated_on_the_other_back_end_is_another_method():
    for backend in ("torch", "original"):
        write_family_run(f"out/{backend}", RWARE, 0, points([0, 1]), {"task.backend": backend})
    assert set(write_report("out").ranking) == {"mappo backend=torch", "mappo backend=original"}


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (LBF, {f"{LBF} rules=v3": ["0", "1"], f"{LBF} rules=paper": ["2"]}),
        (COOP, {COOP: ["0", "1", "2"]}),
    ],
)
def test_the_food_rules_are_different_tasks_where_they_differ(task, expected):
    for seed, changes in enumerate([OLD_LBF, {"task.rules": "v3"}, {"task.rules": "paper"}]):
        write_family_run(f"out/{seed}", task, seed, points([0, 1]), changes)
    scores = write_report("out").scores
    assert {label: list(seeds) for (_, label, _), seeds in scores.items()} == expected


def test_other_libraries_returns_join_ours_only_on_a_known_scale():
    write_family_run("out/ours", RWARE, 0, points([0, 2]))
    runs = {
        ("epymarl", "tiny_4ag", 0): {"step_0": {"step_count": 200, "test_return_mean": [7]}},
        ("unknown", "tiny_4ag", 0): points([0, 5]),
    }
    write_json("out/others.json", runs, "rware")
    report, apart = write_report("out"), f"{RWARE} (return as written)"
    assert list(report.ranking) == ["mappo", "epymarl"]
    assert report.scores["epymarl", RWARE, "summed_return"] == {"0": 7}
    assert report.scores["unknown", apart, "return"] == {"0": 5}
    assert "unknown cannot be converted" in get_warnings(report, "Kept apart")[0]

    report = write_report("out", metric="return")
    assert list(report.ranking) == ["unknown", "mappo"]
    assert report.scores["epymarl", apart, "return"] == {"0": 7}


def test_a_json_file_without_its_folder_is_not_taken_for_a_sum():
    write_family_run("out/new", LBF, 1, points([0, 0.1]))
    shutil.copy(RELEASED / "foraging.json", "out/alone.json")
    tasks = {(task, metric) for _, task, metric in write_report("out").scores}
    assert tasks == {
        (LBF, "summed_return"),
        (LBF, "return"),
        (f"{LBF} (return as written)", "return"),
    }


@pytest.mark.draws_figures
@pytest.mark.slow
def test_figures_are_drawn_for_tasks_with_different_metrics():
    write_family_run("out/a", "smax/3m", 0, battles([0, 2], [0, 1]), **WINS)
    write_family_run("out/b", RWARE, 0, points([0, 1], best=1))
    write_report("out")
    assert Path("out/figures/overall_frames.png").exists()


def test_each_task_is_ranked_by_its_own_metric():
    write_family_run("out/a", "smax/3m", 0, battles([0, 9], [0, 0.25]), **WINS)
    write_family_run("out/b", "smax/3m", 0, battles([0, 1], [0, 0.75]), algorithm="ippo", **WINS)
    write_family_run("out/c", RWARE, 0, points([0, 1], best=1))
    write_family_run("out/d", RWARE, 0, points([0, 1], best=1), algorithm="ippo")
    report = write_report("out")
    assert (list(report.ranking), report.score) == (["ippo", "mappo"], "best")
    assert "main metric (summed_return or win_rate)" in report.basis
    rows = read_csv("out/summary.csv")
    on_smax = {
        r["metric"]: r["score"] for r in rows if (r["entry"], r["task"]) == ("mappo", "smax/3m")
    }
    assert on_smax == {"win_rate": "0.25", "return": "9.0"}
    by_return = write_report("out/a", "out/b", metric="return")
    assert (list(by_return.ranking), by_return.score) == (["mappo", "ippo"], "final")


def test_an_old_battle_is_scored_by_what_it_recorded():
    write_family_run("new", "smax/3m", 0, battles([0, 2], [0, 1]), **WINS)
    write_family_run("with_wins", "smax/3m", 1, battles([0, 1], [0, 0.5]))
    write_family_run("without", "smax/3m", 2, points([0, 1], best=1))
    # The old run chose its best policy by the return.
    assert write_report("new", "with_wins").basis.endswith("win_rate of a run's final policy.")
    report = write_report("new", "without")
    assert report.scores == {("mappo", "smax/3m", "return"): {"0": 2, "2": 1}}
    assert "have no win_rate" in get_warnings(report, "Other metric")[0]


def test_the_page_shows_a_scenarios_infos():
    write_run("out/r", 0, points([0, 1], success=[0, 0.625]))
    text = Page(write_report("out").page).text
    assert "Other metrics of the final policies: success" in text
    assert "0.62" in text


def test_old_runs_are_judged_as_new_runs_of_their_task_are():
    tasks = {name.partition("/")[0]: name for name in sorted(task_config_registry, reverse=True)}
    cases = [*((name, {}) for name in tasks.values()), (RWARE, {"reward_type": "global"})]
    for i, (name, options) in enumerate(cases):
        task = task_config_registry[name].get_from_yaml()
        task.config.update(options)
        write_family_run(f"{i}", name, 0, points([1]), {f"task.{k}": v for k, v in options.items()})
        (run,) = Sources([Path(f"{i}")], ReportWarnings()).runs
        assert run.main_metric == task.main_metric, name


def test_a_preset_is_one_method_although_its_models_differ_by_family():
    preset = {"experiment.preset": "papoudakis2021"}
    write_family_run("out/a", COOP, 0, points([0, 1]), preset | {"model.norm_class": ...})
    write_family_run("out/b", RWARE, 0, points([0, 1]), preset | {"model.num_cells": [64]})
    assert {method for method, _, _ in write_report("out").scores} == {"mappo"}
