"""A command imports the large libraries quickly, and no import behaves differently for it."""

import gc
import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarl.startup import defer_imports, preload


@pytest.fixture
def package(monkeypatch):
    """Write a package named `heavy`, which has not been imported."""
    Path("heavy").mkdir()
    Path("heavy/__init__.py").write_text("VALUE = 3")
    Path("heavy/part.py").write_text("from heavy import VALUE")
    monkeypatch.syspath_prepend(".")
    yield
    for name in ("heavy", "heavy.part"):
        sys.modules.pop(name, None)


def test_preload_pauses_the_garbage_collector_only_during_the_import(monkeypatch):
    Path("preloaded.py").write_text("import gc; was_collecting = gc.isenabled()")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(gc, "freeze", lambda: None)
    preload("preloaded")
    assert not sys.modules.pop("preloaded").was_collecting
    assert gc.isenabled()


def test_a_deferred_package_is_loaded_by_its_first_use(package):
    with defer_imports(["heavy", "not_installed"]):
        import heavy

        assert importlib.util.find_spec("heavy") and importlib.util.find_spec("heavy.part")
        assert not importlib.util.find_spec("heavy.absent")
        assert not importlib.util.find_spec("not_installed")
    assert "heavy" not in sys.modules
    assert heavy.VALUE == sys.modules["heavy"].VALUE == 3


def test_a_module_of_a_deferred_package_can_be_imported(package):
    with defer_imports(["heavy"]):
        assert importlib.import_module("heavy.part").VALUE == 3
    assert sys.modules["heavy"].part is sys.modules["heavy.part"]


def test_a_file_that_an_imported_module_leaves_open_is_flushed_at_exit():
    Path("logs.py").write_text("file = open('log.txt', 'w'); file.write('kept')\ndef close(): ...")
    command = [sys.executable, "-m", "benchmarl", "list", "--import", "logs"]
    subprocess.run(command, check=True, capture_output=True)
    assert Path("log.txt").read_text() == "kept"


@pytest.mark.slow
def test_a_run_imports_torch_without_collecting_garbage_and_loads_nothing_unused():
    program = """
import gc, sys
from benchmarl.cli import main

def note(phase, _):
    if "torch" in sys.modules and "benchmarl.algorithms.vdn" not in sys.modules:
        print("collected during the import")

gc.callbacks.append(note)
main(sys.argv[1:])
print("loaded:", list(sys.modules.keys() & {"matplotlib", "mujoco", "pandas", "ray", "scipy"}))
"""
    overrides = ["algorithm=iql", "task=games/bandit", "experiment.max_n_iters=1"]
    overrides += ["experiment.off_policy_collected_frames_per_batch=10", "experiment.loggers=[]"]
    overrides += ["experiment.off_policy_n_optimizer_steps=1", "experiment.evaluation=false"]
    command = [sys.executable, "-c", program, "run", *overrides]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "collected" not in output and "loaded: []" in output
