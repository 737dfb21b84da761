"""The table of tasks by methods is bold where the scores justify it, and nowhere else."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

from benchmarl.reporting import welch, write_report
from benchmarl.storage.status_files import PlannedRun, SweepPlan
from support.results import Page, grid, points, read_csv, write_json, write_run


def report_on(scores, **options):
    runs = {
        (method, "a", seed): points([0, score])
        for method, seeds in scores.items()
        for seed, score in enumerate(seeds)
    }
    return write_report(write_json("r.json", runs), resamples=100, **options)


def test_the_p_value_is_welchs_with_holms_correction():
    # Both variances are 1, so t = 3 / sqrt(2 / 3) with 4 degrees of freedom. That distribution's
    # two tails hold 1 - u (3 - u^2) / 2, with u^2 = t^2 / (4 + t^2).
    x, u = np.array([0, 1, 2.0]), math.sqrt(13.5 / 17.5)
    expected = 1 - u * (3 - u * u) / 2
    assert welch.compute_p_value(x, x + 3) == pytest.approx(expected)
    # Against a constant there are 2 degrees of freedom, and the tails hold 1 - t / sqrt(2 + t^2).
    assert welch.compute_p_value(x, np.full(5, 4.0)) == pytest.approx(1 - math.sqrt(27 / 29))
    p_values = welch.compare_all_pairs({"a": x, "b": x + 3, "c": x + 100, "lone": x[:1]})
    assert len(p_values) == 3
    assert p_values[frozenset("ab")] == pytest.approx(expected)
    assert p_values[frozenset("ac")] == pytest.approx(3 * welch.compute_p_value(x, x + 100))


@pytest.mark.parametrize(
    ("scores", "bold", "bold_if_lower_is_better"),
    [
        ({"a": [9, 10, 11], "b": [8, 9, 11], "c": [0, 1, 2]}, "ab", "c"),
        ({"a": [1] * 4, "b": [1] * 4, "c": [0] * 4}, "ab", "c"),
        ({"a": [1, 1, 1], "b": [1, 1, 1], "c": [0, 0, 0]}, "abc", "abc"),
        ({"a": [1, 1, 1], "b": [0, 0, 0]}, "a", "b"),
        ({"a": [1, 1, 1], "b": [0.99999994] * 3}, "ab", "ab"),
        ({"a": [1] * 4, "b": [0, 0, 0, 0.01], "c": [0] * 4}, "a", "bc"),
        ({"a": [1, 1, 1], "b": [0, 1, 1], "c": [0, 0, 0]}, "abc", "abc"),
        ({"a": [1] * 5, "b": [0, 0, 1, 1, 1], "c": [0] * 5}, "ab", "bc"),
        ({"a": [20], "b": [9, 10, 11], "c": [0, 1, 2]}, "a", "c"),
        ({"a": [100], "b": [0]}, "a", "b"),
        ({"a": [100, 100], "b": [0, 0]}, "a", "b"),
        ({"a": [1], "b": [0.99999994]}, "ab", "ab"),
        ({"a": [9, 10, 11], "b": [5], "c": [0, 1, 2]}, "a", "c"),
        ({"a": [0, 10, 20], "b": [9.5, 10, 10.5], "c": [5, 5, 5]}, "ab", "ac"),
    ],
)
def test_the_best_and_those_that_cannot_be_told_from_it_are_bold(
    scores, bold, bold_if_lower_is_better
):
    assert report_on(scores).table.get_bold("vmas/a") == list(bold)
    table = report_on(scores, lower_is_better=True).table
    assert table.get_bold("vmas/a") == list(bold_if_lower_is_better)
    assert "lower is better" in table.caption
    assert ("fewer than 3 seeds" in table.caption) == (min(map(len, scores.values())) < 3)


def test_results_without_variance_have_the_p_value_of_a_coin():
    assert welch.compute_p_value(np.ones(3), np.zeros(3)) == 2 / 2**6
    assert welch.compute_p_value(np.ones(3), np.zeros(6)) == pytest.approx(2 * 2**6 / 3**9)
    scores = {"a": np.ones(5), "b": np.zeros(5), "c": np.linspace(-50, 50, 5)}
    assert welch.compare_all_pairs(scores)[frozenset("ab")] == 3 * 2 / 2**10
    assert "one coin" in report_on(scores).table.caption
    assert "one coin" not in report_on({"a": [1, 1, 1], "b": [0, 1, 2]}).table.caption


@pytest.mark.parametrize(
    ("loss", "n_lost", "mean", "bold"),
    [
        ("failed", 3, 2, "whole"),
        ("failed", 2, 300, "lossy"),
        ("failed before its first evaluation", 2, 300, "lossy"),
        ("planned", 1, 2, "whole"),
    ],
)
def test_a_result_that_lost_seeds_has_a_dagger_and_is_not_bold_for_it(loss, n_lost, mean, bold):
    plan, failure = SweepPlan(), {"error": "NaN", "is_concluded": False, "budget": 200}
    for seed in range(5):
        write_run(f"out/whole{seed}", seed, points([0, 200 + seed / 10]), {"experiment.lr": 1})
        name, changes = f"lossy{seed}", {"experiment.lr": 2}
        plan.runs[name] = PlannedRun("mappo on vmas/balance", seed, 200, changes)
        if seed >= n_lost:
            write_run(f"out/{name}", seed, points([0, mean + seed / 10]), changes)
        elif loss != "planned":
            write_run(f"out/{name}", seed, points([0]), changes, **failure)
            if loss != "failed":
                Path("out", name, f"{name}.json").unlink()
    if loss == "planned":
        plan.write(Path("out"))
    layout = {"methods": {"mappo lr=1": "whole", "mappo lr=2": "lossy"}}
    report = write_report("out", layout=layout, resamples=100)
    assert report.table.get_bold("vmas/balance") == [bold]
    assert [cell.mark for cell in report.table.rows[0].cells.values()] == ["", "†"]
    assert "†: seeds that failed" in report.table.caption
    # One is in the cell, and one in the caption.
    assert Path("out/results_table.tex").read_text().count(r"\dagger") == 2
    assert Page(report.page).text.count("†") == 2
    rows = {row["statistic"]: row for row in read_csv("out/results_table.csv")}
    assert (rows["lost_seeds"]["whole"], rows["lost_seeds"]["lossy"]) == ("0", str(n_lost))


def count_rejections(means, deviations, seeds, repeats):
    """Return the fraction of simulated tasks on which some method is told from the best one."""
    rng, count = np.random.default_rng(0), 0
    for _ in range(repeats):
        draws = map(rng.normal, means, deviations, seeds)
        scores = {str(i): each for i, each in enumerate(draws)}
        best = max(scores, key=lambda method: scores[method].mean())
        count += any(
            p < 0.05 for pair, p in welch.compare_all_pairs(scores).items() if best in pair
        )
    return count / repeats


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deviations", "seeds"),
    [([1, 1], [3, 3]), ([1] * 4, [3] * 4), ([1] * 4, [5] * 4), ([1, 2, 4], [5, 5, 5])],
)
def test_equal_methods_are_told_apart_on_about_one_task_in_twenty_at_most(deviations, seeds):
    repeats = 2000
    rate = count_rejections(itertools.repeat(0), deviations, seeds, repeats)
    assert rate < 0.05 + 2 * math.sqrt(0.05 * 0.95 / repeats)


@pytest.mark.parametrize("n_methods", [2, 3, 4])
def test_the_error_rate_holds_for_three_seeds_that_succeed_or_fail(n_methods):
    outcomes = {wins: (np.arange(3) < wins).astype(float) for wins in range(4)}
    rate = 0.0
    for wins in itertools.product(outcomes, repeat=n_methods):
        p_values = welch.compare_all_pairs({str(i): outcomes[n] for i, n in enumerate(wins)})
        if min(p_values.values()) < 0.05:
            rate += math.prod(math.comb(3, n) / 8 for n in wins)
    assert rate == pytest.approx(1 / 32 if n_methods == 2 else 0)


def test_a_difference_of_three_standard_deviations_is_found_with_five_seeds():
    assert count_rejections([0, 3], [1, 1], [5, 5], 200) > 0.93


def test_the_latex_and_the_csv_agree_and_mark_differences_from_the_baseline():
    scores = {"a": [9, 10, 11], "b": [-21, -20, -19], "c": [0, 1, 2]}
    report = report_on(scores, layout={"baseline": "c"})
    latex = Path("results_table.tex").read_text()
    up, down = (rf"\ensuremath{{\{x}arrow}}" for x in ("up", "down"))
    spread = r" & \scriptsize$\pm2.5$"  # 4.303 / sqrt(3)
    assert rf"a & \boldmath$10.0${spread}{up} & $-20.0${spread}{down} & $1.0${spread} \\" in latex
    assert "Welch's t-test at the 5\\% level, with Holm's correction" in latex
    assert f"% {report.table.caption}\n" in Path("results_tabular.tex").read_text()
    rows = {row["statistic"]: row for row in read_csv("results_table.csv")}
    assert [rows["bold"][method] for method in "abc"] == ["True", "False", "False"]
    assert [float(rows["mean"][method]) for method in "abc"] == [10, -20, 1]
    assert rows["p_against_baseline"]["a"] == rows["p_against_best"]["c"] != ""


def test_a_plain_mean_never_looks_like_the_bold_one():
    (row,) = report_on({"a": [0.9992] * 3, "b": [0.9986] * 3}).table.rows
    assert [row.format_cell(method)[0] for method in "ab"] == ["0.9992", "0.9986"]


def test_opposing_groups_and_a_method_without_a_rival_are_not_bold():
    runs = grid({"x": 1, "y": 2}, ["a"]) | grid({"x": 1}, ["b"])
    for method, seed in itertools.product("xy", range(3)):
        runs[method, "tag", seed] = points([0, 0], red_return=[0, 5], blue_return=[0, -5])
    table = write_report(write_json("r.json", runs), resamples=100).table
    assert [row.label for row in table.rows][2:] == [
        "vmas/tag (red return)",
        "vmas/tag (blue return)",
    ]
    assert [table.get_bold(f"vmas/{task}") for task in ("a", "b", "tag")] == [["y"], [], []]


def test_a_wide_table_is_turned_if_it_then_fits_a_column():
    methods = {f"method {i}": i for i in range(6)}
    for tasks, start, corner in [("a", "{table}", "Method"), ("abcdef", "{table*}", "Task")]:
        write_report(write_json("r.json", grid(methods, tasks)), resamples=100)
        latex = Path("results_table.tex").read_text()
        assert rf"\begin{start}" in latex
        assert f"\\toprule\n{corner} & " in latex


def test_one_task_shows_raw_means_and_is_ranked_by_them():
    report = report_on({"steady": [5, 5, 5, 5], "lucky": [4, 4, 4, 40]})
    header, first, second = report.overview.splitlines()
    assert header.split() == ["Method", "Mean", "return", "on", "vmas/a"]
    assert (first.split()[:2], second.split()[:2]) == (["lucky", "13.00"], ["steady", "5.00"])
    for name in ("summary.tex", "report.html"):
        text = Path(name).read_text()
        assert "13.00" in text
        assert "IQM" not in text
