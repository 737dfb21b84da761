"""A report says how much tuning each method had, and keeps a study's own runs out."""

from pathlib import Path

import pytest

from benchmarl.reporting import write_report
from support.results import (
    Page,
    get_warnings,
    points,
    read_csv,
    write_family_run,
    write_run,
)


def tuned(trials, lr=0.5):
    record = {"trials": trials, "seeds": [7, 8], "frames": 1000 * trials}
    changes = {f"experiment.tuning.{name}": value for name, value in record.items()}
    return changes | {"experiment.preset": "from_file", "experiment.lr": lr}


def test_unequal_tuning_and_a_test_on_a_tuning_seed_are_named():
    for seed in (0, 7):
        write_run(f"out/tuned{seed}", seed, points([0, 2]), tuned(27))
        write_run(f"out/plain{seed}", seed, points([0, 1]))
    methods = {"mappo preset=from_file": "Tuned", "mappo": "Plain"}
    report = write_report("out", layout={"methods": methods}, resamples=100)
    effort = "27 trials, 2 seeds, 27,000 frames"
    assert report.tuning == {"Tuned": effort, "Plain": "unknown"}
    assert get_warnings(report, "Unequal tuning") == [f"Tuned: {effort}. Plain: unknown."]
    assert get_warnings(report, "Tuning seeds")[0].startswith("Tuned on vmas/balance, seed 7:")
    assert {row["tuning"] for row in read_csv("out/runs.csv")} == {effort, "unknown"}
    assert Path("out/results_table.tex").read_text().count(effort) == 1


def test_a_study_for_each_task_makes_one_method():
    tasks = "rware/tiny_2ag", "rware/tiny_4ag"
    for i, task in enumerate(tasks):
        write_family_run(f"out/r{i}", task, 0, points([0, 1]), tuned(9 + i, lr=i + 0.5))
    report = write_report("out")
    text = f"9 trials, 2 seeds, 9,000 frames on {tasks[0]}; 10 trials, 2 seeds, 10,000 frames on "
    assert report.tuning == {"mappo": text + tasks[1]}
    assert text in Page(report.page).text
    assert not get_warnings(report, "Unequal tuning")


def test_the_trials_of_a_study_count_only_if_they_are_asked_for():
    write_run("out/run", 0, points([0, 1]))
    write_run("out/study/trials/run", 7, points([0, 9]))
    Path("out/study/study.yaml").touch()
    for source, seed in [("out", "0"), ("out/study/trials", "7")]:
        assert list(write_report(source).scores["mappo", "vmas/balance", "return"]) == [seed]


@pytest.mark.parametrize(
    ("record", "is_unequal"),
    [
        ({"algorithm": "mappo"}, True),
        ({"tasks": ["rware/tiny_4ag"]}, True),
        ({"algorithm": "IPPO", "tasks": ["RWARE/tiny_2ag"]}, False),
    ],
)
def test_trials_for_another_algorithm_or_task_count_as_none(record, is_unequal):
    changes = tuned(27) | {f"experiment.tuning.{name}": value for name, value in record.items()}
    write_family_run("out/m", "rware/tiny_2ag", 0, points([0, 2]), tuned(27))
    write_family_run("out/i", "rware/tiny_2ag", 0, points([0, 1]), changes, algorithm="ippo")
    assert bool(get_warnings(write_report("out", resamples=100), "Unequal tuning")) == is_unequal


@pytest.mark.parametrize("n_ablated_tasks", [1, 2])
def test_an_ablation_of_a_setting_that_was_tuned_for_each_task_is_one_more_method(n_ablated_tasks):
    tasks = "rware/tiny_2ag", "rware/tiny_4ag"
    for i, task in enumerate(tasks):
        filled = tuned(9, lr=i + 0.5) | {"experiment.gamma": 0.8 + i / 10}
        write_family_run(f"out/tuned{i}", task, 0, points([0, 2]), filled)
        if i < n_ablated_tasks:
            ablated = {"experiment.lr": 0.25, "experiment.tuning.overrides": ["experiment.lr"]}
            write_family_run(f"out/ablated{i}", task, 0, points([0, 1]), filled | ablated)
    layout = {"methods": {"mappo": "Tuned", "mappo lr=0.25": "Ablated"}}
    report = write_report("out", layout=layout, resamples=100)
    expected = {("Tuned", t) for t in tasks} | {("Ablated", t) for t in tasks[:n_ablated_tasks]}
    assert {cell[:2] for cell in report.scores} == expected
    assert len(get_warnings(report, "Missing")) == 2 - n_ablated_tasks
