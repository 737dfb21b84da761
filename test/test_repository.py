"""Rules that hold for the whole repository, and CI's choice of tests."""

import re
import runpy

import pytest

from support.helpers import ROOT

SOURCES = sorted((ROOT / "benchmarl").rglob("*.py"))
FOLDERS = {path.parent.name for path in ROOT.glob("test/*/test_*.py")}
CI = runpy.run_path(str(ROOT / ".ci" / "affected_tests.py"))


def find_lines(pattern, files):
    return [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in files
        for line in path.read_text(encoding="utf-8").splitlines()
        if re.search(pattern, line)
    ]


def test_the_product_does_not_import_unittest():
    assert find_lines(r"^\s*(from|import) unittest", SOURCES) == []


def test_no_part_takes_the_experiment_as_any():
    assert find_lines(r"\b_?(experiment|run): Any\b", SOURCES) == []


def test_no_test_file_imports_another():
    assert find_lines(r"^\s*from \w+\.test_\w+ import", ROOT.glob("test/**/*.py")) == []


def test_the_test_folders_mirror_the_package():
    packages = {path.parent.name for path in ROOT.glob("benchmarl/*/__init__.py")}
    assert packages | {"manual"} == FOLDERS


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (
            ["benchmarl/reporting/page.py"],
            {"reporting", "benchmark", "evaluation", "tuning", "manual"},
        ),
        (["README.md", "test/models/test_models.py"], {"manual", "models"}),
        (["docs/index.md", "benchmarl/compilation/api.py"], FOLDERS),
        (["test/support/helpers.py"], FOLDERS),
        (["constraints.txt"], FOLDERS),
        ([], set()),
    ],
)
def test_ci_runs_the_slow_tests_that_a_change_can_affect(changed, expected):
    assert CI["find_affected_folders"](changed, FOLDERS) == expected


def test_ci_names_only_test_folders_that_exist():
    named = [*CI["OUTER_PACKAGES"].values(), *CI["OTHER_FOLDERS"].values()]
    assert {folder for folders in named for folder in folders} <= FOLDERS
