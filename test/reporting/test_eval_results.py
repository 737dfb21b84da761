"""BenchMARL's `eval_results` interface. Expected numbers are those that marl-eval 0.0.4 gives."""

import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot

from benchmarl.errors import ConfigError, RecordError
from benchmarl.eval_results import (
    Plotting,
    get_raw_dict_from_multirun_folder,
    load_and_merge_json_dicts,
)
from benchmarl.reporting import marl_eval
from benchmarl.reporting.reference import get_reference_folder
from support.results import grid, points, write_json, write_run


@pytest.fixture
def raw():
    for a, t, seed in np.ndindex(2, 2, 3):
        base = a + 10 * t + seed
        run = {
            f"step_{k}": {"step_count": 100 * (k + 1), "return": [base + 2 * k, base + 2 * k + 1]}
            for k in range(2)
        }
        run["absolute_metrics"] = {"return": [base + 4, base + 6]}
        write_json(f"out/{a}{t}{seed}/run.json", {(f"Alg{a}", f"t{t}", seed): run}, "VMAS")
    Path("out/wandb-summary.json").write_text('{"loss": 1}')
    yield get_raw_dict_from_multirun_folder("out")
    pyplot.close("all")


def test_data_and_matrices_match_marl_eval(raw):
    data = Plotting.process_data(raw)
    step = data["vmas"]["t1"]["alg1"]["seed_1"]["step_0"]
    assert (step["mean_return"], step["norm_return"]) == (12.5, pytest.approx([2 / 9, 3 / 9]))
    assert data["extra"]["evaluation_interval"] == {"vmas": 100}
    comparison, efficiency = Plotting.create_matrices(data, env_name="vmas")
    np.testing.assert_allclose(comparison["mean_norm_return"]["alg0"] * 9, [[5, 5], [6, 6], [7, 7]])
    np.testing.assert_allclose(efficiency["mean_norm_return"]["alg1"][1, 1] * 9, [2.5, 4.5])


def test_every_plot_draws_both_algorithms(raw):
    data = Plotting.process_data(raw)
    comparison, efficiency = Plotting.create_matrices(data, "vmas")
    _, scores, intervals = Plotting.aggregate_scores(comparison, legend_map={"alg1": "Mine"})
    assert scores["ALG0"]["IQM"] == pytest.approx(6 / 9)
    assert intervals["Mine"]["IQM"][0] < scores["Mine"]["IQM"] < intervals["Mine"]["IQM"][1]
    assert "0.67" in Path("aggregated_score_return.csv").read_text()
    assert "Mine" in Path("aggregated_score_return_latex.txt").read_text()
    overall, iqm, _ = Plotting.environemnt_sample_efficiency_curves(
        sample_effeciency_matrix=efficiency
    )
    assert iqm["ALG0"] * 9 == pytest.approx([1.5, 3.5])
    of_task = Plotting.task_sample_efficiency_curves(data, "t1", "vmas", metrics_to_normalize=[])
    assert of_task.axes[0].lines[0].get_xydata().tolist() == [[100, 11.5], [200, 13.5]]
    for figure in (overall, of_task, Plotting.performance_profile_figure(comparison)):
        assert [text.get_text() for text in figure.legends[0].texts] == ["ALG0", "ALG1"]
    better = Plotting.probability_of_improvement(comparison, [["alg1", "alg0"]])
    assert better.axes[0].lines[0].get_xdata()[0] == pytest.approx(7 / 9)
    assert len(pyplot.get_fignums()) == 5


def test_a_missing_run_is_warned_of_and_not_made_up(raw):
    del raw["VMAS"]["t0"]["Alg0"]["seed_0"]
    with pytest.warns(UserWarning, match="Not every algorithm has 3 runs"):
        comparison, _ = Plotting.create_matrices(Plotting.process_data(raw), "vmas")
    means = [5.5 / 8, 6 / 9]  # The missing run had the first task's worst episode.
    assert Plotting.aggregate_scores(comparison)[1]["ALG0"]["Mean"] == pytest.approx(sum(means) / 2)
    del raw["VMAS"]["t0"]["Alg0"]
    with pytest.raises(RecordError, match="alg0 has no run on t0"):
        Plotting.create_matrices(Plotting.process_data(raw), "vmas")


def test_a_run_that_shares_its_names_with_an_earlier_one_is_kept_apart():
    files = [write_json(f"{i}.json", {("x", "a", 0): points([i])}) for i in (1, 2)]
    with pytest.warns(UserWarning, match="kept apart: a/x as a/x #2"):
        merged = load_and_merge_json_dicts(files, "all.json")
    assert merged["vmas"]["a"] == {"x": {"seed_0": points([1])}, "x #2": {"seed_0": points([2])}}
    assert json.loads(Path("all.json").read_text()) == merged


def all_returns(data):
    nodes = (node for names, node in marl_eval.iter_nodes(data) if names[0] != "extra")
    return sorted(node["step_0"]["return"][0] for node in nodes)


def test_eval_results_keeps_every_run_whatever_names_it_shares():
    rng = np.random.default_rng(5)
    names = list(itertools.product(["x", "X", "x ", "x #2"], ["a", "A"], [0, 1]))
    for case in range(30):
        values = itertools.count(1)
        files = [
            write_json(
                f"{case}/{rng.integers(2)}/{i}.json",
                {names[j]: points([next(values)]) for j in rng.permutation(16)[: 1 + case % 6]},
                rng.choice(["vmas", "VMAS"]).item(),
            )
            for i in range(3)
        ]
        expected = list(range(next(values) - 1))
        with warnings.catch_warnings(action="ignore"):
            merged = load_and_merge_json_dicts(files)
            assert all_returns(merged) == all_returns(Plotting.process_data(merged)) == expected
            alone = json.loads(Path(files[0]).read_text())
            assert all_returns(Plotting.process_data(alone)) == all_returns(alone)


def test_copies_and_parts_of_one_run_are_merged_into_it():
    whole = points([1, 2, 3], best=3)
    parts = [dict(list(whole.items())[part]) for part in (slice(2), slice(1, 4), slice(4))]
    files = [write_json(f"{i}.json", {("x", "a", 0): part}) for i, part in enumerate(parts)]
    assert load_and_merge_json_dicts(files) == {"vmas": {"a": {"x": {"seed_0": whole}}}}
    write_run("out/r", 0, whole)
    merged = load_and_merge_json_dicts(["out/r/r.json"], "out/all.json")
    assert get_raw_dict_from_multirun_folder("out") == merged


def test_eval_results_does_not_compare_a_single_episode_with_a_mean():
    lucky = points([0, 3]) | {"absolute_metrics": {"return": [4]}}
    raw = {"e": {"a": {"peer": {"seed_0": lucky}, "ours": {"seed_0": points([0, 3.5], 3.5)}}}}
    with pytest.warns(UserWarning, match="single best episodes"):
        scores = Plotting.create_matrices(Plotting.process_data(raw, []), "e", [])[0]["mean_return"]
    assert {name: own.item() for name, own in scores.items()} == {"peer": 3, "ours": 3.5}


def test_eval_results_refuses_what_would_hide_a_run():
    text = Path(write_json("r.json", grid({"x": 1}))).read_text()
    Path("twice.json").write_text(text.replace("seed_1", "seed_0"))
    with pytest.raises(RecordError, match="appears twice"):
        load_and_merge_json_dicts(["twice.json"])
    data = Plotting.process_data(get_raw_dict_from_multirun_folder(get_reference_folder()))
    with pytest.warns(UserWarning, match="differ in length"):
        comparison, _ = Plotting.create_matrices(data, "vmas")
    labels = dict.fromkeys(["mappo", "ippo"], "PPO")
    with pytest.raises(ConfigError, match="2 algorithms would be shown as 'PPO'"):
        Plotting.aggregate_scores(comparison, legend_map=labels)


def test_a_methods_name_is_the_same_on_all_tasks_and_ignores_other_environments():
    """The reference results have MAPPO with two presets on LBF, and with one on VMAS."""
    with pytest.warns(UserWarning, match="kept apart"):
        raw = get_raw_dict_from_multirun_folder(get_reference_folder())
    assert all("mappo" in methods for methods in raw["vmas"].values())
    tuned = [
        [name for name in methods if "preset=tuned" in name] for methods in raw["lbf"].values()
    ]
    assert len(tuned[0]) == 1 and tuned == tuned[:1] * len(tuned)
