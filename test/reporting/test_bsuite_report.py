"""A report has bsuite's own scores, and never shows an incomplete one as complete."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from bsuite import sweep

from benchmarl.cli.commands import main
from benchmarl.environments.bsuite.internals import is_logged
from benchmarl.reporting import figures, write_report
from benchmarl.reporting.bsuite_results import BsuiteResults, Score
from benchmarl.reporting.bsuite_scores import Log, list_experiments, score_experiment
from benchmarl.storage import bsuite_logs
from benchmarl.storage.status_files import Status
from support.bsuite_runs import go_offline, score_with_bsuite
from support.bsuite_runs import mnist as mnist
from support.results import points, write_run

LOGGED = np.array([episode for episode in range(1, 10_001) if is_logged(episode)])


def invent_log(name, generator):
    """Return the rows of an agent of random skill, which straddles the thresholds of the scores."""
    episodes = LOGGED[: LOGGED.searchsorted(sweep.EPISODES[f"{name}/0"]) + 1]
    skill = generator.uniform() * generator.uniform(0.6, 1, len(episodes)) * (episodes > 30)
    wins = (skill * np.diff(episodes, prepend=0)).cumsum()
    columns = {
        "episode": episodes,
        "total_regret": (episodes - wins) * (0.6 if name.startswith("bandit") else 1),
        "raw_return": 1000 * (wins - episodes if name.startswith("mountain") else wins),
        "total_return": episodes + wins / 10
        if name == "discounting_chain"
        else 1000 * wins - 200 * episodes,
        "best_episode": 1000 * np.maximum.accumulate(skill),
        "total_perfect": (episodes + wins) / 2,
        "total_bad_episodes": episodes - wins / 2,
    }
    if name == "deep_sea_stochastic":  # An early streak of luck must not count.
        columns["total_bad_episodes"] = np.where(episodes < 100, 0, columns["total_bad_episodes"])
    return [
        dict(zip(columns, row, strict=True)) for row in np.array([*columns.values()]).T.tolist()
    ]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_all_scores_equal_those_of_the_packages_analysis_on_the_same_logs(seed):
    generator, folder, scores = np.random.default_rng(seed), Path("logs"), {}
    for name, experiment in list_experiments().items():
        logs = []
        for index, setting in enumerate(experiment.settings):
            bsuite_logs.write_log(folder, f"{name}/{index}", invent_log(name, generator))
            path = bsuite_logs.find_log(folder, f"{name}/{index}")
            logs.append(Log(setting, bsuite_logs.read_log(path)))
        scores[name] = Score(score_experiment(name, logs), len(logs), len(logs))
    capabilities = BsuiteResults.from_experiments({"a": scores}).capabilities["a"]

    by_experiment, by_capability = score_with_bsuite(folder)
    assert len(by_experiment) == 23
    assert all(0 < value < 1 for value in by_experiment.values())  # No clipping hides a mistake.
    for ours, theirs in ((scores, by_experiment), (capabilities, by_capability)):
        assert {name: s.value for name, s in ours.items()} == pytest.approx(theirs, abs=1e-12)


def write_memory_run(index, *, seed=0, correct=1.0, episodes=10_000, lr=0.1, parent="out"):
    """Write the folder of a run on memory_size, which has 17 settings."""
    folder = Path(parent, f"{lr}_{index}_{seed}")
    config = {
        "run_id": folder.name,
        "seed": seed,
        "task": {"class": "m:BsuiteClass", "name": "MEMORY_SIZE", "fields": {"setting": index}},
        "algorithm": {"class": "m:IqlConfig", "fields": {}},
        **{name: {"class": "m:MlpConfig", "fields": {}} for name in ("model", "critic_model")},
        "experiment": {"class": "m:ExperimentConfig", "fields": {"lr": lr}},
    }
    rows = [{"episode": episodes, "total_perfect": correct * episodes}]
    bsuite_logs.write_log(folder, f"memory_size/{index}", rows)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    Status(is_concluded=True).write(folder)
    return bsuite_logs.find_log(folder, f"memory_size/{index}")


def test_only_finished_runs_count_and_whatever_is_missing_is_marked():
    for index in range(17):
        write_memory_run(index, correct=1 if index < 4 else 0.5)
        write_memory_run(index, lr=0.2, episodes=9000 if index == 0 else 10_000)
    write_memory_run(0, lr=0.3, episodes=9000)
    report = write_report("out")
    scores = {method: each["memory_size"] for method, each in report.bsuite.experiments.items()}
    assert {method: str(score) for method, score in scores.items()} == {
        "iql lr=0.1": "0.24",
        "iql lr=0.2": "1.00* (16 of 17)",
        "iql lr=0.3": "none* (0 of 17)",
    }
    assert str(report.bsuite.capabilities["iql lr=0.1"]["memory"]) == "0.24* (1 of 2)"
    for text in (str(report), report.page.read_text(encoding="utf-8")):
        assert "1.00* (16 of 17)" in text
        assert text.count("Its brackets count") == 1
        assert "no run has finished on 22 experiments of bsuite: bandit," in text
    with Path("out/bsuite.csv").open(encoding="utf-8") as file:
        complete = [row for row in csv.DictReader(file) if row["complete"] == "True"]
    assert [(row["entry"], row["name"], float(row["score"])) for row in complete] == [
        ("iql lr=0.1", "memory_size", 4 / 17)
    ]
    assert Path("out/figures/bsuite_radar.pdf").is_file()


@pytest.mark.slow
def test_seeds_are_scored_apart_and_copies_and_damaged_logs_are_named():
    write_memory_run(0, seed=0)
    write_memory_run(0, seed=0, parent="out/copy")
    with_bom = write_memory_run(0, seed=1, correct=0.5)
    with_bom.write_bytes(b"\xef\xbb\xbf" + with_bom.read_bytes().replace(b"\n", b"\r\n"))
    write_memory_run(1, seed=1, correct=0.5)
    write_memory_run(2, seed=1).write_text("episode,total_perfect\n10000")
    write_memory_run(3, seed=1).write_text("episode\n10000")
    report = write_report("out", "out")
    assert report.bsuite.experiments["iql"]["memory_size"] == Score(0.5, 3, 34, seeds=2)
    kinds = [note.kind for note in report.notes if note.kind != "Incomplete"]
    assert sorted(kinds) == ["Duplicate", "Not read", "Not read"]


@pytest.mark.slow
def test_bsuite_runs_stand_beside_other_runs_and_take_the_layouts_names():
    write_memory_run(0)
    write_run("out/balance", 0, points([0, 1]))
    report = write_report("out", resamples=100, layout={"methods": {"iql": "<b>Mine</b>"}})
    assert list(report.ranking) == ["mappo"]
    assert list(report.bsuite.experiments) == ["<b>Mine</b>"]
    page = report.page.read_text(encoding="utf-8")
    assert 'id="ranking"' in page
    assert 'id="bsuite-experiment"' in page
    assert "<b>Mine" not in page


def test_the_radar_plot_fills_only_the_markers_of_complete_scores():
    scores = {"basic": (0.5, True), "memory": (0.25, False), "noise": (None, False)}
    (axes,) = figures.plot_radar({"iql": scores}, figures.assign_styles({"iql": "iql"})).axes
    hollow, filled = axes.lines
    assert hollow.get_markerfacecolor() == "white"
    np.testing.assert_equal(hollow.get_ydata(), [0.5, 0.25, np.nan, 0.5])
    assert list(filled.get_ydata()) == [0.5]
    labels = [label.get_text() for label in axes.get_xticklabels()]
    assert labels == ["basic", "memory\n(incomplete)", "noise\n(not run)"]


@pytest.mark.slow
def test_one_sweep_plays_every_setting_skips_a_failed_download_and_ends_in_the_scores(
    mnist, capsys
):
    go_offline(mnist)
    command = ["sweep", "algorithm=iql", "task=bsuite/mnist*,bsuite/bandit", "--workers=1"]
    command += ["experiment.off_policy_n_envs_per_worker=500", "model.num_cells=[8]"]
    command += ["experiment.off_policy_n_optimizer_steps=2", "experiment.lr=0.03"]
    main([*command, "experiment.compile=never"])
    printed = "".join(capsys.readouterr())
    assert mnist.call_count == 3  # Once for each experiment, and not for each of its settings.
    assert "Skipping iql on bsuite/mnist_noise: bsuite could not download" in printed
    assert "iql on bsuite/mnist_scale: the task's data could not be downloaded" in printed
    main(["status", "sweep"])
    assert "Skipped: iql on bsuite/mnist, whose download failed" in capsys.readouterr().out

    Path("logs").mkdir()
    for path in Path("sweep").glob("*/bsuite_id*.csv"):
        shutil.copy(path, "logs")
    expected = score_with_bsuite("logs")[0]["bandit"]
    assert 0 < expected < 1
    results = write_report("sweep").bsuite
    assert results.experiments["iql"]["bandit"] == (pytest.approx(expected, abs=1e-12), 20, 20, 1)
    assert f"{expected:.2f}* (1 of 5)" in printed
