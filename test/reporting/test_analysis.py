"""The ranking and the significance summary say what the runs show, and no more."""

import math
from pathlib import Path

import numpy as np
import pytest

from benchmarl.errors import RecordError
from benchmarl.reporting import write_report
from benchmarl.reporting.analysis import Analysis, AnalysisOptions
from benchmarl.reporting.curves import average_over_seeds
from benchmarl.reporting.grouping import label_runs
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Sources
from support.results import get_warnings, grid, make_labeled_runs, points, read_csv, write_json


def test_the_ranking_is_worked_by_hand_and_only_clear_differences_are_significant():
    result = write_report(write_json("r.json", grid({"slow": 1, "fast": 9.6, "near": 9.55})))
    assert list(result.ranking) == ["fast", "near", "slow"]
    # Each task spans 0 to 10. The IQM of ten runs drops two at each end.
    assert result.ranking["slow"]["IQM"].value == pytest.approx(0.12)
    assert result.ranking["fast"]["Optimality gap"].value == pytest.approx(0.02)
    assert result.verdicts == [
        "fast beats slow more often than not.",
        "near beats slow more often than not.",
        "No other difference between the methods is statistically significant.",
    ]
    (row,) = [r for r in read_csv("summary.csv") if (r["entry"], r["task"]) == ("slow", "vmas/a")]
    assert (float(row["score"]), row["seeds"]) == (pytest.approx(1.2), "0 1 2 3 4")
    assert float(row["high"]) == pytest.approx(1.2 + 2.776445 * 0.025**0.5 / 5**0.5)
    assert not get_warnings(result, "Too few seeds")


def test_many_narrow_wins_against_a_higher_iqm_are_reported_as_such():
    runs = grid({"steady": 5, "spiky": 4.5}, "abcdefg") | grid({"steady": 0, "spiky": 9}, "xyz")
    runs |= {
        (name, task, 9): points([10, ends])
        for name, ends in (("steady", 5), ("spiky", 4.5))
        for task in "abcdefg"
    }
    result = write_report(write_json("r.json", runs))
    assert list(result.ranking) == ["spiky", "steady"]
    assert result.verdicts == ["steady beats spiky (which has the higher IQM) more often than not."]


def test_three_seeds_on_one_task_show_no_difference_and_one_seed_has_no_interval():
    result = write_report(write_json("r.json", grid({"x": 1, "y": 9}, ["a"], range(3))))
    (verdict,) = result.verdicts
    assert "too few seeds to tell" in verdict
    assert "3 seeds" in get_warnings(result, "Too few seeds")[0]
    write_report(write_json("r.json", grid({"x": 1, "y": 9}, seeds=[0])))
    assert {(row["low"], row["high"]) for row in read_csv("summary.csv")} == {("", "")}
    assert "nan" not in Path("summary.tex").read_text() + Path("report.html").read_text()


@pytest.mark.parametrize(
    ("methods", "seeds", "expected"), [("xy", 3, True), ("xy", 5, False), ("x", 5, False)]
)
def test_seeds_are_lacking_if_even_a_clean_sweep_would_not_be_significant(methods, seeds, expected):
    file = write_json("r.json", grid(dict.fromkeys(methods, 1), ["a"], range(seeds)))
    runs, options = (
        Sources([Path(file)], ReportWarnings()).runs,
        AnalysisOptions("return", False, None, 10, None),
    )
    label_runs(runs)
    assert Analysis(runs, options, ReportWarnings()).lacks_seeds() == expected


def test_the_summary_and_the_tables_say_what_they_leave_out():
    runs = grid({"x": 1, "y": 1}, seeds=range(4))
    assert write_report(write_json("r.json", runs)).verdicts == [
        "No difference between the methods is statistically significant."
    ]
    runs = grid({"base": 1, "ours": 2})
    runs |= {("ours", "b", seed): points([0, math.nan]) for seed in range(5)}
    result = write_report(write_json("r.json", runs))
    assert result.verdicts[:2] == [
        "ours beats base more often than not.",
        "The comparison covers 1 of the 2 tasks.",
    ]
    assert result.verdicts[2].endswith("favor their method: 5 runs of ours.")
    for line in [result.basis, *result.verdicts, *map(str, result.notes)]:
        assert line in str(result)
        assert f"% {line}\n" in Path("summary.tex").read_text()
    assert "lower is better" in write_report("r.json", lower_is_better=True).basis
    assert read_csv("summary.csv")[0]["metric"] == "normalised negative return"


def test_the_order_of_files_and_runs_changes_no_number():
    runs = grid({"x": 1, "y": 1.05}, seeds=range(12))
    write_report(write_json("one/r.json", runs))
    for i, (key, run) in enumerate(reversed(runs.items())):
        write_json(f"two/{i}.json", {key: run})
    write_report("two")
    assert Path("one/summary.csv").read_bytes() == Path("two/summary.csv").read_bytes()


def test_the_best_policy_counts_only_for_the_metric_that_chose_it():
    run = points([0, 1], best=2, success=[0, 0.5], raw_return=[0, 7], discounted_return=[0, 3])
    run["absolute_metrics"]["success"] = [0.9]
    write_json("r.json", {("x", "a", 0): run})
    assert write_report("r.json").scores == {("x", "vmas/a", "return"): {"0": 2}}
    assert write_report("r.json", metric="success").scores == {
        ("x", "vmas/a", "success"): {"0": 0.5}
    }


def test_opposing_teams_are_shown_apart_and_their_mean_is_no_score():
    runs = grid({"x": 1, "y": 2}, ["a"])
    for algorithm, _, seed in list(runs):
        own = 5 if algorithm == "x" else 3
        runs[algorithm, "tag", seed] = points([0, 0], red_return=[0, own], blue_return=[0, -own])
        runs[algorithm, "talk", seed] = points([0, own], a_return=[0, own], b_return=[0, own])
    result = write_report(write_json("r.json", runs))
    assert {(row["task"], row["metric"]) for row in read_csv("summary.csv") if row["seeds"]} == {
        ("vmas/a", "return"),
        ("vmas/tag", "red_return"),
        ("vmas/tag", "blue_return"),
        ("vmas/talk", "return"),
    }
    assert "--metric red_return" in get_warnings(result, "Not ranked")[0]
    assert list(write_report("r.json", metric="RED_return").ranking) == ["x", "y"]
    assert list(write_report("r.json", metric="red_return", lower_is_better=True).ranking) == [
        "y",
        "x",
    ]
    with pytest.raises(RecordError, match="Did you mean red_return"):
        write_report("r.json", metric="red_retrun")


def test_methods_are_ranked_on_the_same_tasks():
    runs = grid({"x": 1, "y": 2}, "abc") | grid({"z": 3}, "a")
    result = write_report(write_json("r.json", runs))
    assert list(result.ranking) == ["y", "x"]
    assert get_warnings(result, "Not ranked") == ["z: no score on vmas/b, vmas/c."]
    result = write_report(write_json("r.json", runs | grid({"z": 3}, "b")))
    assert list(result.ranking) == ["z", "y", "x"]
    assert get_warnings(result, "Not ranked")[0].startswith("vmas/c")


def test_a_curve_is_never_continued_past_a_runs_end():
    curve = average_over_seeds([np.array([[0, 10], [0, 2.0]]), np.array([[0, 5, 20], [0, 3, 9.0]])])
    assert (curve.x.tolist(), curve.y.value.tolist()) == ([0, 5, 10], [0, 2, 3.5])
    assert [series.tolist() for series in curve.remainders] == [[[10, 20], [5, 9]]]


def test_the_curves_and_profiles_are_those_of_the_normalized_scores():
    runs = make_labeled_runs(grid({"x": 4, "y": 9.6}))  # Each task spans 0 to 10.
    analysis = Analysis(runs, AnalysisOptions("return", False, None, 10, None), ReportWarnings())
    overall = analysis.compute_overall_curves("frames")["x"]
    assert (overall.x.tolist(), overall.y.value) == ([100, 200], pytest.approx([0, 0.42]))
    on_task = analysis.compute_task_curves("e/a", "return", "frames")["y"]
    assert on_task.y.value == pytest.approx([0, 9.8])
    assert not analysis.compute_overall_curves("seconds")
    assert analysis.compute_profiles()["x"].y.value[[39, 50]].tolist() == [1, 0]


def test_tied_methods_share_a_rank_and_identical_results_get_a_warning():
    # All four best policies are equal, and only a and b also agree at every evaluation.
    curves = {"a": [0, 5], "b": [0, 5], "c": [1, 5], "d": [0, 4]}
    runs = {(name, "t", s): points(ys, best=5) for name, ys in curves.items() for s in range(2)}
    result = write_report(write_json("r.json", runs), resamples=100)
    assert [row.split()[-1] for row in str(result).splitlines()[2:6]] == ["1", "1", "1", "4"]
    assert Path("report.html").read_text().count('<td class="number">1</td></tr>') >= 3
    assert "By final policies the order is: a tied with b tied with c; d." in result.verdicts
    (warning,) = get_warnings(result, "Identical")
    assert warning.startswith("a; b have the same results on every seed of vmas/t.")
