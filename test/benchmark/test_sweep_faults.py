"""A sweep that is killed, interrupted or started twice ends as an undisturbed one does."""

import os
import signal
from pathlib import Path

import pytest

from benchmarl.reporting.status import format_status_table
from benchmarl.storage.run_folder import RunFolder
from benchmarl.storage.status_files import Status
from support.helpers import assert_same, outcome
from support.sweeps import TOY, disturb_on_ray, held_workers, start, wait_for

pytestmark = pytest.mark.slow

SAVING = "experiment.checkpoint_interval=24"
GRIDS = {
    "small": ["algorithm=mappo,qmix", "task=vmas/balance", "seed=0,1,2"],
    "full": ["algorithm=mappo,qmix,masac", "task=vmas/balance,vmas/navigation", "seed=0,1,2"],
}
SIZES = ["small", pytest.param("full", marks=pytest.mark.exhaustive)]
_REFERENCES = {}


def make_command(size):
    gate = "callbacks=[support.sweep_callbacks.Gate]"
    return [*GRIDS[size], *TOY, "task.max_steps=8", gate, "--folder", "out", "--workers", "2"]


def finish(*arguments):
    """Run a sweep to its end in another process."""
    assert start(*arguments).wait() == 0, Path("sweep.log").read_text()


def assert_equals_undisturbed_sweep(size):
    """Compare the sweep in `out` with a reference, which is trained once for each size."""
    if size not in _REFERENCES:
        finish(*make_command(size), "--folder", "reference", "--workers", "1")
        _REFERENCES[size] = Path("reference").resolve()
    reference = _REFERENCES[size]
    assert Path("out/summary.csv").read_bytes() == (reference / "summary.csv").read_bytes()
    folders = [path.parent for path in reference.glob("*/status.yaml")]
    assert len(folders) == {"small": 6, "full": 18}[size]
    for folder in folders:
        assert_same(outcome(folder), outcome(Path("out", folder.name)))
        assert Status.read(Path("out", folder.name)).platform["threads"] == 1


@pytest.mark.parametrize("size", SIZES)
def test_three_kills_of_the_whole_sweep_change_no_bit(size):
    # Before a first checkpoint, past one, and in the last iteration.
    for gate in map(Path, ["gate_0_1", "gate_1_3", "gate_2_5"]):
        gate.touch()
        sweep = start(*make_command(size), SAVING)
        wait_for(held_workers, sweep)
        os.killpg(sweep.pid, signal.SIGKILL)
        sweep.wait()
        gate.unlink()
    finish(*make_command(size), SAVING)
    assert_equals_undisturbed_sweep(size)


def test_ctrl_c_saves_every_run_and_a_second_sweep_waits_for_the_first():
    gates = [Path("gate_0_2"), Path("gate_1_2")]
    for gate in gates:
        gate.touch()
    first = start(*make_command("small"))
    wait_for(lambda: len(held_workers()) == 2, first)
    assert format_status_table("out").endswith("2 running, 4 waiting")
    os.killpg(first.pid, signal.SIGINT)
    wait_for(lambda: list(Path("out").glob(".stop_*")), first)
    for gate in gates:
        gate.unlink()
    assert first.wait() == 130
    assert "Traceback" not in Path("sweep.log").read_text()
    assert [list(RunFolder(f).checkpoints()) for f in Path("out").glob("*_seed?")] == [[36], [36]]
    assert format_status_table("out").count("stopped  36/72") == 2

    # Its worker outlives a sweep that is killed alone, and saves.
    Path("gate_0_4").touch()
    second = start(*make_command("small"), "--workers", "1")
    (orphan,) = wait_for(held_workers, second)
    second.kill()
    third = start(*make_command("small"), log="third.log")
    wait_for(lambda: "Another process" in Path("third.log").read_text(), third, "third.log")
    Path("gate_0_4").unlink()
    assert third.wait() == 0
    assert not orphan.is_running() or orphan.status() == "zombie"
    assert any("at 60 frames" in log.read_text() for log in Path("out").glob("*/log.txt"))
    assert not list(Path("out").glob("*/superseded_*"))
    assert_equals_undisturbed_sweep("small")


@pytest.mark.parametrize("size", SIZES)
def test_on_ray_a_killed_worker_and_ctrl_c_change_no_bit(size):
    disturb_on_ray(*make_command(size), SAVING)
    assert "on the Ray cluster" in Path("sweep.log").read_text()
    assert_equals_undisturbed_sweep(size)
