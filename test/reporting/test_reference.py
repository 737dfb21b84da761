"""Reference results can be remade, ranked with a user's runs, and used to check for regressions."""

import csv
import json
import math
from pathlib import Path

import pytest
from benchmarl.fine_tuned import regression, remake

from benchmarl.cli import commands
from benchmarl.hydra_config import compose_jobs
from benchmarl.reporting import figures, reference, write_report
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Sources
from benchmarl.storage.run_identity import get_identifying_settings, to_canonical_json
from benchmarl.storage.status_files import Finding
from support.helpers import TINY_COMMAND
from support.results import get_warnings, grid, points, write_family_run, write_json, write_run

TINY = [*TINY_COMMAND, "seed=0", "experiment.compile=never"]


@pytest.mark.slow
def test_a_reference_is_made_again_and_a_users_runs_are_ranked_with_it(monkeypatch, capsys):
    monkeypatch.setattr(reference, "get_reference_folder", lambda: Path("kept"))
    remake.main([*TINY, "--out", "kept"])
    file = Path("kept/mappo_balance_seed0.json")
    assert str(Path.cwd()) not in file.read_text()
    remake.main([*TINY, "--folder", "again"])
    assert "mappo_balance_seed0: the same numbers." in capsys.readouterr().out

    runs = {"mine/a": "algorithm=happo", "mine/b": "task.n_agents=2", "mine/c": "algorithm=mappo"}
    for name, more in runs.items():
        folder, run_name = name.split("/")
        where = [f"experiment.save_folder={folder}", f"experiment.run_name={run_name}"]
        commands.main(["run", *TINY, "preset=tuned", "experiment.gamma=0.5", more, *where])
    commands.main(["report", "mine/a", "--reference"])
    printed = capsys.readouterr().out
    assert "mappo (reference)" in printed
    assert "Untuned: happo on vmas/balance" in printed
    write_report("mine/c", reference=True)
    page = Path("mine/c/report.html").read_text(encoding="utf-8")
    assert "<td>gamma=0.5</td>" in page
    assert "<td>preset=tuned gamma=0.98</td>" in page
    assert (
        "mappo (reference)"
        not in write_report("mine/c", reference=True, metric="agents_return").ranking
    )
    other = write_report("mine/b", reference=True)
    assert list(other.ranking) == ["mappo"]
    assert "references have other settings: n_agents=4." in "".join(map(str, other.notes))

    data = json.loads(file.read_text())
    data["vmas"]["balance"]["mappo"]["seed_0"]["step_1"]["return"] += 0.001
    file.write_text(json.dumps(data))
    with pytest.raises(SystemExit, match="1"):
        remake.main([*TINY, "--folder", "again"])
    assert "other numbers, on the same platform" in capsys.readouterr().out


def test_a_run_becomes_a_reference_for_runs_with_the_same_task_settings(monkeypatch):
    write_run("made/r", 0, points([0, 1.234567], best=2), {"experiment.save_folder": "/private"})
    (run,) = Sources([Path("made")], ReportWarnings()).runs
    text = reference.format_reference(run)
    assert "/private" not in text
    Path("kept").mkdir()
    Path("kept/r.json").write_text(text)
    monkeypatch.setattr(reference, "get_reference_folder", lambda: Path("kept"))
    write_run("same/r", 0, points([0, 5], best=5), {"experiment.gamma": 0.5})
    result = write_report("same", reference=True)
    key = "mappo (reference)", "vmas/balance", "return"
    assert (result.scores[key], result.final_scores[key]) == ({"0": 2}, {"0": 1.23457})
    assert "<td>gamma=0.5</td>" in result.page.read_text()

    write_run("other/r", 0, points([0, 5], success=[0, 1]), {"task.package_mass": 10})
    result = write_report("other", reference=True)
    assert list(result.ranking) == ["mappo"]
    assert "other settings: package_mass=5" in get_warnings(result, "No reference")[0]
    result = write_report("other", reference=True, metric="success")
    assert "only the metric return" in get_warnings(result, "No reference")[0]


def test_finished_runs_of_several_presets_and_families_become_references(monkeypatch, capsys):
    tasks = {"lbf/foraging_8x8_2p_2f_coop": 2, "rware/tiny_4ag": 4}
    for task, n_agents in tasks.items():
        for preset, best in (("tuned", 3), ("papoudakis2021", 2)):
            changes = {"experiment.preset": preset, "model.num_cells": [n_agents]}
            status = {"main_metric": "summed_return", "n_agents": {"agent": n_agents}}
            node = points([0, 1], best=best)
            write_family_run(f"made/{preset}{n_agents}", task, 0, node, changes, **status)
        write_family_run(f"mine/{n_agents}", task, 0, points([0, 1], best=1))
    remake.main(["--from", "made", "--out", "kept"])
    assert "preset=tuned on rware, summed_return:" in capsys.readouterr().out
    assert Path("kept/mappo_rware_tiny_4ag_papoudakis2021_seed0.json").exists()
    monkeypatch.setattr(reference, "get_reference_folder", lambda: Path("kept"))
    remake.main(["--from", "made"])
    assert capsys.readouterr().out.count("the same numbers") == 4

    report = write_report("mine", reference=True)
    methods = [f"mappo preset={name} (reference)" for name in ("tuned", "papoudakis2021")]
    assert (list(report.ranking), report.score) == ([*methods, "mappo"], "best")
    assert report.scores[methods[0], "rware/tiny_4ag", "summed_return"] == {"0": 12}


@pytest.mark.parametrize(
    ("changes", "status", "problem"),
    [
        (
            {"experiment.preset": "tuned"},
            {"is_concluded": False},
            "not in the folder of a finished",
        ),
        ({}, {}, "without a preset"),
        ({"experiment.preset": "tuned", "experiment.lr": 1}, {}, "would both be"),
    ],
)
def test_unfit_runs_do_not_become_references(changes, status, problem):
    write_run("made/a", 0, points([0, 1], best=1), {"experiment.preset": "tuned"})
    write_run("made/b", 0, points([0, 1], best=1), changes, **status)
    with pytest.raises(SystemExit, match=problem):
        remake.main(["--from", "made", "--out", "kept"])
    assert not Path("kept").exists()


def curves(*returns):
    runs = {("mappo", "balance", seed): points(own) for seed, own in enumerate(returns)}
    return Sources([Path(write_json("r.json", runs))], ReportWarnings()).runs


def test_the_band_catches_slow_learning_and_a_collapse():
    references = curves([10, 40, 40, 40], [10, 50, 50, 50], [10, 60, 60, 60])
    # The floors are a fifth of the gain below the worst: 32.5 - 6 for the mean, 40 - 8 at the end.
    passing = curves([10, 32.1, 32, 32.1], [10, 99, 99, 99])
    failing = curves(
        [10, 31.8, 32, 32.1], [10, 10, 10, 60], [10, 60, 60, 31.9], [10, 60, 60, math.nan]
    )
    assert all(regression.judge_run(run, references)[0] for run in passing)
    assert not any(regression.judge_run(run, references)[0] for run in failing)
    assert not regression.judge_run(references[0], [])[0]


def test_the_check_fails_if_any_run_does(monkeypatch, capsys):
    monkeypatch.setattr(regression, "load_reference_runs", lambda: curves([10, 50]))
    monkeypatch.setattr(regression, "train", lambda *_: curves([10, 50]))
    regression.main([])
    monkeypatch.setattr(regression, "train", lambda *_: curves([10, 50], [10, 0]))
    with pytest.raises(SystemExit, match="1"):
        regression.main([])
    assert "FAIL mappo on vmas/balance" in capsys.readouterr().out


def test_a_sick_run_fails_the_remake_and_becomes_no_reference(monkeypatch):
    run = reference.load_reference_runs()[0]
    monkeypatch.setattr(remake, "train", lambda *_: [run])
    remake.main([])
    monkeypatch.setattr(run.status, "findings", [Finding("exploding_kl", "agents", 10, "Bad.")])
    with pytest.raises(SystemExit, match=r"(?s)must be healthy.*exploding_kl"):
        remake.main(["--out", "new"])
    assert not Path("new").exists()


def test_each_packaged_seed_is_within_the_band_of_the_other_two():
    runs = [run for run in reference.load_reference_runs() if run.task == regression.GRID["task"]]
    for run in (run for run in runs if run.algorithm in regression.GRID["algorithm"].split(",")):
        passes, line = regression.judge_run(run, [other for other in runs if other is not run])
        assert passes, line


def test_references_change_no_conclusion_about_the_users_methods_and_cause_no_warnings():
    runs = grid({"new": 90, "old": 80}, ["balance"])
    alone, beside = (write_report(write_json("r.json", runs), reference=r) for r in (False, True))
    assert [pair[:2] for pair in beside.comparisons if pair.is_supported] == [("new", "old")]
    assert beside.comparisons[0].p_value == alone.comparisons[0].p_value
    assert len(beside.comparisons) == 1 + 2 * 9
    assert "too few seeds to tell a method from a reference" in beside.verdicts[1]
    assert "from 200 to 2,400,000 frames" in beside.verdicts[2]
    assert [note.kind for note in beside.notes if note not in alone.notes] == [
        "Reference",
        "Scores",
    ]
    assert any("facmac, hasac, wqmix: not tuned" in str(note) for note in beside.notes)
    with open("runs.csv", newline="") as file:  # They ran on another machine.
        assert not any(row["seconds"] for row in csv.DictReader(file))


@pytest.mark.parametrize(
    ("interval", "advice"),
    [(50_000, "--frames 600000 compares"), (330_000, "No evaluation is common")],
)
def test_the_advised_frames_are_a_point_at_which_every_method_was_evaluated(interval, advice):
    runs = {("new", "balance", 0): points(range(660_000 // interval), interval=interval)}
    assert advice in write_report(write_json("r.json", runs), reference=True).verdicts[-1]


def test_a_reference_has_its_algorithms_color_and_is_drawn_faintly():
    algorithms = {"mappo (reference)": "mappo", "ippo (reference)": "ippo", "a": "mappo", "b": "b"}
    styles = figures.assign_styles(algorithms, list(algorithms)[:2])
    assert styles["mappo (reference)"] == styles["a"]._replace(is_faint=True) != styles["a"]
    assert len({style.color for style in styles.values()}) == 3


def test_a_reference_can_be_beaten_on_its_three_tasks_and_displaces_no_method():
    tasks = "balance", "navigation", "sampling"
    result = write_report(write_json("r.json", grid({"new": 99}, tasks)), reference=True)
    assert result.verdicts[0] == "new beats every method below it more often than not."
    runs = grid({"new": 99}, tasks) | grid({"old": 9}, tasks[:2])
    assert {"new", "old"} < write_report(write_json("r.json", runs), reference=True).ranking.keys()


@pytest.mark.slow
def test_the_packaged_references_have_the_present_presets():
    runs = [run for run in reference.load_reference_runs() if run.family == "vmas"]
    jobs = list(compose_jobs([f"{key}={values}" for key, values in remake.GRID.items()]))
    for job in jobs:
        job.check(runs_here=True)
    made = [(run.seed, run.frames, to_canonical_json(run.settings)) for run in runs]
    planned = [
        (str(job.seed), job.budget, to_canonical_json(get_identifying_settings(job.saved)))
        for job in jobs
    ]
    assert sorted(made) == sorted(planned)


@pytest.mark.slow
def test_each_packaged_reference_is_what_its_preset_trains():
    for run in reference.load_reference_runs():
        if run.seed == "0":
            choices = f"algorithm={run.algorithm}", f"task={run.task}", f"preset={run.preset}"
            (job,) = compose_jobs(choices)
            job.check(runs_here=False)
            planned = get_identifying_settings(job.saved)
            assert {name: planned[name] for name in run.settings} == run.settings, run.path
