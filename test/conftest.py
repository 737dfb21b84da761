"""Set up the environment and the fixtures that apply to every test."""

import gc
import os
import sys

# Before torch is imported. Tests run two at a time, and nothing may leave the machine.
os.environ.update(
    OMP_NUM_THREADS="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
)
os.environ.pop("MLFLOW_TRACKING_URI", None)

import pytest
from hydra.core.hydra_config import HydraConfig


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that the imported libraries hold."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)  # Libraries that tests import later make each full scan take seconds.


@pytest.fixture(autouse=True)
def _forget_hydras_last_config():
    """Hydra keeps it after a command, and later runs would go to that command's folder."""
    yield
    HydraConfig.instance().cfg = None


@pytest.fixture(autouse=True)
def _without_figures_and_fsync(request, monkeypatch):
    """Skip the two costs of a tiny run that few tests are about."""
    if not request.node.get_closest_marker("syncs_files"):
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if not request.node.get_closest_marker("draws_figures"):
        monkeypatch.setattr("benchmarl.monitoring.results.draw_curve", lambda *arguments: None)


@pytest.fixture(autouse=True)
def _keep_absl_off_the_captured_stream():
    """Stop absl, which JAX's libraries import, from closing pytest's capture of stderr.

    Its handler keeps the stream that it found on import, and closes it when Hydra sets up logging.
    """
    if (absl_logging := sys.modules.get("absl.logging")) is not None:
        absl_logging.get_absl_handler().python_handler.stream = sys.__stderr__
