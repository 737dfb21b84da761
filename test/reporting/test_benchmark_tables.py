"""The scripts in `benchmarks/` save their figures, and the docs show exactly those figures."""

import dataclasses
import importlib
import re
import runpy
import sys

import pytest

from support.helpers import ROOT

FOLDER = ROOT / "benchmarks"
HELPERS = ("result_files", "tables", "timing", "workloads")
# Three programs that other scripts run, and a scenario.
OTHERS = ("jaxmarl_ippo", "jaxmarl_mappo", "upstream_late", "early_ends")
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
    assert sorted(blocks) == sorted([*files, "headline", "published", "references"])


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
