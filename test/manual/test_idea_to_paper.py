"""The tutorial from an idea to a paper is short and public, and its code compiles and resumes.

`test_pages.py` follows the page itself, with its commands.
"""

import ast
import importlib
import sys
from pathlib import Path

import pytest

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import from_vmas
from support.helpers import assert_differ, trained, weights
from support.manual_pages import read_blocks
from support.restoring import train_and_restore

BLOCKS = [block for block in read_blocks("docs/idea_to_paper.md") if block.language != "text"]


def test_the_reader_types_under_80_lines_and_imports_nothing_private():
    assert sum(len(block.code.splitlines()) - bool(block.file_name) for block in BLOCKS) < 80
    trees = [ast.parse(block.code) for block in BLOCKS if block.language == "python"]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and "benchmarl" in n.module]
    assert imports
    for node in imports:
        assert {alias.name for alias in node.names} <= {
            *importlib.import_module(node.module).__all__
        }
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in attributes if name.startswith("_")} == {"__init__"}


@pytest.mark.slow
def test_the_task_and_the_method_compile_whole_and_resume_exactly(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(algorithm_config_registry, "explorer", None)
    for block in BLOCKS:
        if block.language == "python":
            Path(block.file_name).write_text(block.code)
            monkeypatch.setitem(sys.modules, name := Path(block.file_name).stem, None)
            del sys.modules[name]
    task = from_vmas(importlib.import_module("treasure").Treasure, max_steps=8)
    config = importlib.import_module("explorer").ExplorerConfig

    run = train_and_restore(task, config(), compile="always")
    report = run.compile_report()
    assert "eager" not in report and "in one call" in report
    assert "The explorer reward of agents: compiled" in report
    for switch in ("curious", "smooth"):
        without = trained(task, config(**{switch: False}), compile="always")
        assert_differ(weights(run), weights(without))
