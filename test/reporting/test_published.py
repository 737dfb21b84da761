"""Published figures stand beside runs on the paper's tasks, and are never ranked with them."""

import pytest

from benchmarl.configuration.fields import read_yaml
from benchmarl.configuration.presets import fine_tuned_folder
from benchmarl.environments import task_config_registry
from benchmarl.reporting import compare_with_published, reference, write_report
from support.results import Page, get_warnings, points, write_family_run, write_json

LBF, COOP, RWARE = "lbf/foraging_10x10_3p_3f", "lbf/foraging_8x8_2p_2f_coop", "rware/tiny_4ag"
T_2 = 4.302653  # Student's 97.5% quantile for three seeds.


@pytest.fixture(autouse=True)
def _with_one_reference_on_another_task(monkeypatch):
    file = reference.get_reference_folder() / "mappo_balance_seed0.json"
    monkeypatch.setattr(reference, "get_reference_folder", lambda: file)


def write_seeds(curves, interval=10_000_000, algorithm="mappo"):
    """Write a run on RWARE for each curve of summed returns."""
    for seed, curve in enumerate(curves):
        node = points([value / 4 for value in curve], interval=interval)
        write_family_run(f"out/{algorithm}{seed}", RWARE, seed, node, algorithm=algorithm)


def test_our_figures_follow_the_papers_protocol():
    # The means are 2, 41, 40 and 37. Each seed peaks elsewhere, and the fifth is past the budget.
    write_seeds([[1, 40, 45, 30, 99], [2, 41, 40, 45, 99], [3, 42, 35, 36, 99]])
    (row,) = compare_with_published("out")
    assert (row.task, row.method, row.metric) == (RWARE, "mappo", "summed_return")
    assert (row.ours.seeds, row.ours.evaluations, row.ours.frames) == (3, 4, 40_000_000)
    assert row.ours.maximum == pytest.approx((41, 41 - T_2 / 3**0.5, 41 + T_2 / 3**0.5))
    # The seeds' averages are 29, 32 and 29, with a standard error of 1.
    assert row.ours.average == pytest.approx((30, 30 - T_2, 30 + T_2))
    assert (row.published.maximum, row.published.average.value) == ((49.42, 48.2, 50.64), 40.17)
    assert row.ours.maximum_by_seed == (40, 41, 42)


def test_seeds_that_are_evaluated_at_nearby_frames_keep_every_evaluation():
    for seed, interval in enumerate((1000, 1004)):
        final = {"frames": 3020, "final_evaluation": {"return": [3]}}
        node = points([0, 3, 3], interval=interval)
        write_family_run(f"out/{seed}", RWARE, seed, node, **final)
    ours = compare_with_published("out")[0].ours
    assert (ours.evaluations, ours.average.value) == (3, pytest.approx(8, abs=0.02))


def test_a_report_shows_them_with_their_source_and_does_not_rank_them():
    write_seeds([[0, 10], [0, 12]])
    write_seeds([[0, 20], [0, 22]], algorithm="happo")
    alone = write_report("out")
    assert (alone.published, "Papoudakis" in Page(alone.page).text) == ([], False)
    report = write_report("out", reference=True)
    assert (report.ranking, report.scores) == (alone.ranking, alone.scores)
    rows = {row.method: row for row in report.published}
    assert (len(rows), rows["happo"].published, rows["ippo"].ours) == (10, None, None)
    assert "mappo (published)  49.42 [48.20, 50.64]" in str(report)
    text = Page(report.page).text
    assert "from Papoudakis et al. 2021, arXiv:2006.07869v4, Tables 3 and 6" in text
    assert "31.82 [21.11, 42.53]" in text


@pytest.mark.parametrize(
    ("task", "changes", "difference"),
    [
        (LBF, {"task.backend": "original"}, None),
        (LBF, {"task.rules": "v3"}, "rules=v3"),
        (LBF, {"task.rules": ..., "task.backend": ...}, "rules=v3"),
        (COOP, {"task.rules": ..., "task.backend": ...}, None),
        (COOP, {"task.max_steps": 100}, "max_steps=100"),
        (RWARE, {"task.fast": True}, "fast=true"),
        (RWARE, {"experiment.evaluation_task_overrides": {"max_steps": 9}}, "max_steps=9"),
    ],
)
def test_they_are_shown_only_on_the_papers_task(task, changes, difference):
    write_family_run("out/r", task, 0, points([0, 1]), changes)
    report = write_report("out", reference=True)
    assert bool(report.published) == (difference is None)
    found = [text.endswith(f"{difference}.") for text in get_warnings(report, "Not published")]
    assert found == [True] * bool(difference)


def test_a_task_with_unknown_options_is_not_taken_for_the_papers():
    write_json("r.json", {("mappo", "tiny_4ag", 0): points([0, 1])}, "rware")
    report = write_report("r.json", reference=True)
    assert (report.published, len(get_warnings(report, "Not published"))) == ([], 1)


def test_the_data_has_nine_algorithms_on_each_of_our_ten_tasks():
    tasks = read_yaml(fine_tuned_folder() / "published.yaml")["tasks"]
    assert len(tasks.keys() & task_config_registry.keys()) == len(tasks) == 10
    for entries in tasks.values():
        assert len(entries) == 9
        for entry in entries.values():
            assert entry["frames"] in (2e6, 4e6, 20e6, 40e6)
            assert entry["average"][0] <= entry["maximum"][0] + 0.01  # Both are rounded.
