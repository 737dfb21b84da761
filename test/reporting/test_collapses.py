"""A collapse is reported beside the best policy's score, and noise is not taken for one."""

from pathlib import Path

import numpy as np
import pytest

from benchmarl.reporting import write_report
from benchmarl.reporting.collapses import find_collapses
from benchmarl.reporting.grouping import group_by, label_runs
from benchmarl.reporting.reference import load_reference_runs
from support.results import make_labeled_runs, points, read_csv, write_json


def curves(name, curve, seeds=range(5), *, has_best=True):
    return {
        (name, "a", s): points(
            [v + s / 10 for v in curve], max(curve) + s / 10 if has_best else None
        )
        for s in seeds
    }


def test_the_final_ranking_stands_beside_the_best_everywhere_and_a_collapse_is_named():
    write_json("r.json", curves("brittle", [0, 60, 90, 5]) | curves("calm", [0, 40, 60, 70]))
    final = write_report("r.json", score="final", output="final")
    result = write_report("r.json")
    assert (list(result.ranking), list(final.ranking)) == (["brittle", "calm"], ["calm", "brittle"])
    assert (result.final_ranking, result.final_scores) == (final.ranking, final.scores)
    assert result.final_comparisons == final.comparisons
    assert result.verdicts == [
        "By best policies: brittle beats calm more often than not.",
        "By final policies: calm beats brittle more often than not.",
        "By final policies the order is: calm; brittle.",
        "brittle collapsed on vmas/a in 5 of 5 seeds, from 90.2 to 5.2 at the end, which its "
        "best-policy score hides.",
    ]
    assert "brittle collapsed" in final.verdicts[-1]
    for text in (str(result), Path("report.html").read_text(), Path("summary.tex").read_text()):
        assert "5.20" in text
        assert "brittle collapsed" in text
    assert "$90.20$" in Path("tasks.tex").read_text()
    assert "$5.20$" in Path("tasks.tex").read_text()
    ours, theirs = read_csv("summary.csv"), read_csv("final/summary.csv")
    assert sorted(row["final_score"] for row in ours) == sorted(row["score"] for row in theirs)
    assert {(row["entry"], row["collapsed"]) for row in ours} == {("brittle", "5"), ("calm", "0")}
    assert [
        float(row["final_score"]) for row in read_csv("runs.csv") if row["collapsed"] == "True"
    ] == [pytest.approx(5 + seed / 10) for seed in range(5)]


@pytest.mark.parametrize("seeds", [1, 2, 6])
def test_one_collapsed_seed_of_the_only_method_is_named(seeds):
    runs = curves("x", [0, 8, 10], range(seeds)) | curves("x", [0, 10, 1], [0])
    result = write_report(write_json("r.json", runs))
    assert [(each.seed, each.best, each.final) for each in result.collapses] == [("0", 10, 1)]
    assert f"x collapsed on vmas/a in 1 of {seeds} seed" in result.verdicts[0]


def test_seeds_that_collapse_at_different_times_are_not_taken_for_noise():
    runs = curves("x", [0, 100, -500, -500], [0, 2]) | curves("x", [0, 50, 100, -500], [1, 3])
    assert len(find_collapses(make_labeled_runs(runs), "return", lower_is_better=False)) == 4


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e5, -3e7), (-1, 50)])
def test_a_collapse_depends_on_no_scale_and_on_no_other_methods_fall(scale, shift):
    shapes = {"falls": [0, 90, 100, 20], "abyss": [0, 50, 60, -9999], "dips": [0, 90, 100, 85]}
    shapes |= {"flat": [1, 1, 2, 0], "recovers": [0, 90, -50, 95]}
    nodes = {
        (name, "a", seed): {
            f"step_{i}": {"step_count": i, "return": [scale * (value + seed / 10) + shift]}
            for i, value in enumerate(shape)
        }
        for name, shape in shapes.items()
        for seed in range(3)
    }
    found = find_collapses(make_labeled_runs(nodes), "return", lower_is_better=scale < 0)
    assert [each.method for each in found] == ["falls"] * 3 + ["abyss"] * 3


@pytest.mark.parametrize(
    ("seeds", "evaluations", "episodes"), [(1, 2, 10), (1, 40, 1), (5, 6, 1), (3, 20, 10)]
)
def test_noise_alone_is_no_collapse(seeds, evaluations, episodes):
    rng = np.random.default_rng(4)

    def played():
        return rng.normal(size=episodes).tolist()

    for _ in range(25):
        nodes = {
            ("x", "a", seed): {"absolute_metrics": {"return": played()}}
            | {f"step_{i}": {"step_count": i, "return": played()} for i in range(evaluations)}
            for seed in range(seeds)
        }
        assert not find_collapses(make_labeled_runs(nodes), "return", lower_is_better=False)


def test_no_reference_has_collapsed_and_each_would_if_it_ended_where_it_began():
    runs = load_reference_runs()
    label_runs(runs)
    for own in group_by(runs, lambda run: run.task).values():
        assert not find_collapses(own, "return", lower_is_better=False)
        leader = max(own, key=lambda run: run.evaluations.best["return"])
        leader.evaluations.values["return"][-1] = leader.evaluations.values["return"].min()
        (found,) = find_collapses(own, "return", lower_is_better=False)
        assert (found.method, found.seed) == (leader.method, leader.seed)


@pytest.mark.parametrize(("successes", "collapses"), [(1, 0), (90, 2)])
def test_a_rare_success_of_the_best_policy_is_no_collapse(successes, collapses):
    node = {f"step_{i}": {"step_count": i, "return": [0] * 10} for i in range(2)}
    node["absolute_metrics"] = {"return": [1] * successes + [0] * (100 - successes)}
    runs = make_labeled_runs({("x", "a", seed): node for seed in range(2)})
    assert len(find_collapses(runs, "return", lower_is_better=False)) == collapses
