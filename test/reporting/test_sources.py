"""Results are read from old run folders and other libraries' files, and damage is reported."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from benchmarl.errors import RecordError
from benchmarl.reporting import marl_eval, write_report
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Sources
from benchmarl.storage.status_files import SECONDS
from support.helpers import ROOT, contents
from support.results import get_warnings, grid, points, write_json, write_run


def test_returns_of_training_and_of_tests_are_not_mixed():
    run = {f"step_{i}": {"step_count": i, "return_mean": [2]} for i in range(2)}
    assert (
        "while exploring"
        in get_warnings(write_report(write_json("r.json", {("x", "a", 0): run})), "Scores")[0]
    )
    run["step_0"]["test_return_mean"] = [11]
    with pytest.raises(RecordError, match="no finite return at the end"):
        write_report(write_json("r.json", {("x", "a", 0): run}))


@pytest.mark.parametrize(("version", "name"), [(1, "mappo"), (2, "qmix"), (3, "mappo")])
def test_run_folders_of_earlier_formats_are_reported_and_left_as_they_are(version, name):
    shutil.copytree(ROOT / f"test/fixtures/format_{version}", "moved")
    before = contents("moved")
    assert list(write_report("moved", output="elsewhere").ranking) == [name]
    assert contents("moved") == before


def test_other_libraries_results_sit_beside_ours_on_equal_terms():
    write_run("out/ours", 0, points([0, 4], best=6))
    assert write_report("out").scores["mappo", "vmas/balance", "return"] == {"0": 6}
    assert write_report("out", score="final").scores["mappo", "vmas/balance", "return"] == {"0": 4}

    for job, lr in enumerate([0.1, 0.2]):
        luckiest = points([0, 3]) | {"absolute_metrics": {"return": [4]}}
        write_json(f"peer/{job}/name/name.json", {("mappo", "balance", 0): luckiest})
        task = yaml.safe_load(Path("out/ours/config.yaml").read_text())["task"]["fields"]
        Path(f"peer/{job}/.hydra").mkdir()
        config = {"experiment": {"lr": lr, "loggers": [job]}, "task": task}
        Path(f"peer/{job}/.hydra/config.yaml").write_text(yaml.dump(config))
    mava = {
        "absolute_metrics": {"mean_episode_return": [8.0]},
        "step_1": {"step_count": 200, "elapsed_time": 2.5, "mean_episode_return": [7.0]},
        "step_0": {"step_count": 100, "elapsed_time": 1.5, "mean_episode_return": [9.0]},
    }
    write_json("metrics.json", {("ff_mappo", "balance", 42): mava}, "VMAS")
    epymarl = {"STEP_1": {"step_count": 200, "test_return_mean": 5.0}}
    Path("e.json").write_text(json.dumps({"vmas": {"Balance": {"MAPPO": {"run_1": epymarl}}}}))
    result = write_report("out", "peer", "metrics.json", "e.json")
    assert {method: seeds for (method, _, _), seeds in result.scores.items()} == {
        "mappo": {"0": 4},
        "mappo lr=0.1 (BenchMARL)": {"0": 3},
        "mappo lr=0.2 (BenchMARL)": {"0": 3},
        "ff_mappo": {"42": 7},
        "mappo (other library)": {"1": 5},
    }
    assert len(result.ranking) == 4  # EPyMARL's return is a sum, and the others are means.
    assert "mappo (other library) is a sum" in get_warnings(result, "Kept apart")[0]
    assert "final policy" in get_warnings(result, "Scores")[0]


def test_other_damaged_and_huge_files_are_named(monkeypatch):
    text = Path(write_json("out/good.json", grid({"x": 1}))).read_text()
    monkeypatch.setattr(marl_eval, "MAX_MEGABYTES", 0.1)
    bad = {
        "cut": text[:-9],
        "empty": "",
        "deep": "[" * 50_000,
        "huge": text + " " * 100_000,
        "twice": text.replace("seed_1", "seed_0"),
        "uncounted": '{"e": {"t": {"a": {"seed_0": {"step_0": {"return": [1]}}}}}}',
    }
    for name, content in {**bad, "package": '{"name": "x"}', "list": "[1]"}.items():
        Path(f"out/{name}.json").write_text(content)
    result = write_report("out")
    assert {re.search(r"(\w+)\.json", text)[1] for text in get_warnings(result, "Not read")} == set(
        bad
    )
    (skipped,) = get_warnings(result, "Skipped")
    assert skipped.startswith("out/list.json; out/package.json:")
    assert list(result.ranking) == ["x"]
    with pytest.raises(RecordError, match=r"cut\.json is damaged"):
        write_report("out/cut.json")
    with pytest.raises(RecordError, match="nowhere does not exist"):
        write_report("out", "nowhere")


@pytest.mark.parametrize("name", ["status.yaml", "config.yaml", "../sweep.yaml"])
@pytest.mark.parametrize("text", ["{", "3", "{frames: x, runs: [1], run_id: a, name: r}"])
def test_a_damaged_record_is_named(name, text):
    write_run("out/r", 0, points([0, 1]))
    Path("out/r", name).write_text(text)
    assert Path(name).name in get_warnings(write_report("out"), "Damaged")[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_numbers(encoding):
    runs = grid({"é": 1, "y": 2})
    expected = write_report(write_json("r.json", runs)).scores
    text = json.dumps(json.loads(Path("r.json").read_text()), indent=1, ensure_ascii=False)
    Path("mes résultats [1]").mkdir()
    Path("mes résultats [1]/R.JSON").write_text(text, encoding=encoding, newline="\r\n")
    assert write_report("mes résultats [1]").scores == expected


def test_our_runs_get_their_last_evaluation_and_their_times_from_the_files_beside_the_json():
    write_run("out/r", 0, points([0, 1]), frames=250, seconds=9.0, final_evaluation={"return": [7]})
    Path("out/r/r").mkdir()
    Path("out/r/r", SECONDS).write_text("100,1.500\n200,4.000\n")
    write_run("out/r/superseded_1/r", 1, points([0, 99]))
    (run,) = Sources([Path("out")], ReportWarnings()).runs
    assert run.evaluations.frames.tolist() == [100, 200, 250]
    assert run.evaluations.values["return"].tolist() == [0, 1, 7]
    assert run.evaluations.seconds.tolist() == [1.5, 4, 9]
