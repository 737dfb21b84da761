"""The scripts in `benchmarks/` save their figures, and the docs show exactly those figures."""

import dataclasses
import importlib
import os
import re
import runpy
import sys
import time
import types

import pytest

from support.helpers import ROOT

FOLDER = ROOT / "benchmarks"
HELPERS = ("result_files", "tables", "time_limits", "timing", "workloads")
# Three programs that other scripts run, a scenario, and a callback.
OTHERS = ("jaxmarl_ippo", "jaxmarl_mappo", "upstream_late", "early_ends", "iteration_clock")
SCRIPTS = {path.stem for path in FOLDER.glob("*.py")} - {*HELPERS, *OTHERS} | {"tables"}


@pytest.fixture(autouse=True)
def _import_from_benchmarks(monkeypatch):
    # It goes last, since `algorithms.py` has the name of a test package.
    monkeypatch.setattr(sys, "path", [*sys.path, str(FOLDER)])
    yield
    for name in HELPERS:
        sys.modules.pop(name, None)


@pytest.fixture
def tables():
    return importlib.import_module("tables")


@pytest.fixture
def result_files(tables, monkeypatch, tmp_path):
    """Return the helper module, with an empty results folder and one page, in the test's folder."""
    module = importlib.import_module("result_files")
    monkeypatch.setattr(module, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    monkeypatch.setattr(tables, "PAGES", ["page.md"])
    return module


def test_the_docs_show_every_results_file_once_and_are_up_to_date(tables):
    tables.main(["--check"])
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in tables.PAGES)
    files = [path.stem for path in FOLDER.glob("results/*.json")]
    blocks = re.findall(r"<!-- generated: (\w+) -->", text)
    assert sorted(blocks) == sorted({*files, "gpu", "headline", "published", "references"})


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_each_script_imports_and_parses_its_arguments(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert "usage:" in capsys.readouterr().out


def test_a_new_row_replaces_only_the_same_row_from_the_same_processor(result_files):
    result_files.ResultWriter("report", save=False).add("a", seconds=1)
    assert not result_files.FOLDER.exists()
    writer = result_files.ResultWriter("report", save=True)
    writer.add("a", seconds=1)
    writer.add("b", seconds=2)
    (saved,) = result_files.read_measurements("report")
    assert saved.processor
    assert saved.cores >= 1
    assert "torch" in saved.versions
    older = dataclasses.replace(saved, commit="older")
    elsewhere = dataclasses.replace(older, processor="another")
    result_files.write_measurements("report", [older, elsewhere])
    writer.add("a", seconds=3)
    assert [(each.commit, each.rows) for each in result_files.read_measurements("report")] == [
        (saved.commit, {"a": {"seconds": 3}}),
        ("older", {"b": {"seconds": 2}}),
        ("older", {"a": {"seconds": 1}, "b": {"seconds": 2}}),
    ]


def test_a_stale_page_fails_the_check_until_it_is_rendered(tables, result_files, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text.\n<!-- generated: report -->\nold\n<!-- end generated -->\nMore.\n")
    result_files.ResultWriter("report", save=True).add("a", seconds=24.6)
    with pytest.raises(SystemExit, match=r"page\.md is out of date"):
        tables.main(["--check"])
    tables.main([])
    tables.main(["--check"])
    table = "| Report | Seconds |\n| --- | --- |\n| a | 25 |\n"
    assert page.read_text().endswith(f"{table}\n<!-- end generated -->\nMore.\n")


def test_the_gpus_table_shows_problems_but_no_trial_on_smaller_sizes(tables, result_files):
    writer = result_files.ResultWriter("gpu", save=True)
    writer.add("a (scaled down, on cpu)", frames_per_second=5.0, result="ran")
    assert tables.render_results("gpu") == "*This has not been measured yet.*"
    writer.add("a", frames_per_second=2e6, result="JAX: not run")
    table = "| Result |\n| --- | --- | --- |\n| a | 2,000,000 | JAX: not run |"
    assert tables.render_results("gpu").endswith(table)


def test_seeds_are_timed_only_while_all_of_them_train():
    measure = runpy.run_path(str(FOLDER / "gpu.py"))["measure_shared_rate"]
    assert measure([[0, 10, 13, 16, 99], [1, 11, 14, 18]], iterations=2) == 4 / 7
    assert measure([[0, 1, 2, 3], [4, 5, 6, 7]], iterations=2) is None
    assert measure([[0, 1, 2, 3], [0]], iterations=2) is None


@pytest.mark.slow
def test_a_part_that_fails_or_hangs_is_reported():
    part = importlib.import_module("time_limits").Part
    later = time.monotonic() + 60
    # `sys.exit` cannot be sent to the process if an earlier test has let wandb replace it.
    code = """raise SystemExit("KeyError: 'a'\\nA hint.")"""
    assert part(exec, code).wait(later).problem == "failed (KeyError: 'a')"
    assert part(os._exit, 1).wait(later).problem == "its process died"
    assert part(time.sleep, 600).wait(time.monotonic() + 0.5).problem == "out of time"


def test_a_row_whose_peer_is_missing_still_has_our_figure_and_says_why(monkeypatch):
    gpu = importlib.import_module("gpu")
    measured = gpu.Outcome({"frames_per_second": 3.0})
    monkeypatch.setattr(gpu, "Part", lambda *_: types.SimpleNamespace(wait=lambda _: measured))
    setup, missing = gpu.Setup("cuda", FOLDER, FOLDER), gpu.Outcome(problem="failed (no network)")
    figures = gpu.run_race(gpu.RACES["wide"], setup, missing, gpu.Schedule(1))
    assert figures["frames_per_second"] == 3
    assert figures["result"] == "JAX: not run, since its installation failed (no network)"
