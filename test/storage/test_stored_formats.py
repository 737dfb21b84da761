"""Files that earlier code wrote still open, and their runs go on to the same numbers.

`test/fixtures/make_fixtures.py` says how the fixtures were made.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from tensordict import TensorDict

import benchmarl
from benchmarl.algorithms import IqlConfig
from benchmarl.benchmark import Benchmark
from benchmarl.environments import task_config_registry
from benchmarl.errors import CheckpointError, RecordError
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from benchmarl.reporting.crossplay_matrix import CrossplayMatrix
from benchmarl.storage import migrations
from benchmarl.storage.checkpoint import read_checkpoint, write_checkpoint
from benchmarl.storage.run_identity import get_non_default_settings
from benchmarl.storage.status_files import CONFIG, PLAN, STATUS, Status, SweepPlan, read_record
from support.helpers import ROOT, TINY, assert_same, scalars, tiny, weights

FIXTURES = ROOT / "test" / "fixtures"
RELEASED = FIXTURES / "released"
SWEPT_RUN = "iql_two_step_08767b498f_seed0"


def assert_reached_stored_weights(run, name):
    """Compare within a tenth of one optimizer step, as another processor rounds differently."""
    own = FIXTURES / name / "resumed_weights.pt"
    stored = torch.load(own) if own.exists() else torch.load(RELEASED / own.name)[name]
    torch.testing.assert_close(weights(run), stored, rtol=0, atol=1e-3)


# The run of format 3 is compiled.
@pytest.mark.parametrize(
    "version",
    [1, 2, pytest.param(3, marks=pytest.mark.slow), *range(4, migrations.FORMAT_VERSION + 1)],
)
def test_a_run_of_each_checkpoint_format_resumes_to_the_stored_weights(version, capsys):
    shutil.copytree(FIXTURES / f"format_{version}", "run")
    saved = torch.load("run/checkpoints/checkpoint_24.pt", weights_only=True)
    assert saved["format_version"] == version
    run = Experiment.reload_from_file("run", {"max_n_iters": 4})
    assert (run.n_iters_performed, run.task.config["max_steps"]) == (2, 8)
    notices = capsys.readouterr().err
    assert "could not" not in notices
    assert "Rounding differs from here on" in notices

    state, learner = run.state_dict(), saved["benchmarl"]["learners"]["agents"]
    for part, value in learner.items():
        restored = state["benchmarl"]["learners"]["agents"][part]
        if part in ("compiler", "predictor"):  # Today's compiler makes its own decisions.
            assert restored["counts"] == value.get("counts", (0, 0, None))
        else:
            assert_same(value, restored)
    assert_same(saved["buffer_agents"], state["buffer_agents"])
    assert_same(*(each["collector"]["env_state_dict"]["tensors"] for each in (saved, state)))
    assert_same(saved["loss_agents"], dict(state["loss_agents"]))

    assert list(benchmarl.load_policy("run").actors) == ["agents"]
    run.run()
    assert [step for step, _ in scalars("run")["counters_iter"]] == [0, 1, 2, 3]
    assert_reached_stored_weights(run, f"format_{version}")


def test_migrations_run_in_order_and_newer_formats_are_refused(monkeypatch):
    write_checkpoint({"format_version": 1, "trail": ""}, Path("old.pt"))
    write_checkpoint({"format_version": 4}, Path("new.pt"))
    monkeypatch.setattr(migrations, "FORMAT_VERSION", 3)
    steps = {n: lambda c, n=n: {**c, "trail": c["trail"] + str(n)} for n in (1, 2)}
    monkeypatch.setattr(migrations, "MIGRATIONS", steps)
    assert read_checkpoint(Path("old.pt")) == {"format_version": 3, "trail": "12"}
    with pytest.raises(CheckpointError, match=r"version 4.*newer release"):
        read_checkpoint(Path("new.pt"))


def test_migrations_fill_in_the_options_that_old_runs_had_switched_off():
    section = read_checkpoint(FIXTURES / "format_1/checkpoints/checkpoint_24.pt")["benchmarl"]
    algorithm = section["learners"]["agents"]["algorithm"]
    assert algorithm == {"critic": {}, "entropy_schedule": "constant"}
    off = {"optimizer_class": None, "normalize_rewards": False, "frozen_groups": []}
    assert off.items() <= section["config"]["experiment"]["fields"].items()


def test_a_field_that_an_older_config_lacks_takes_its_default():
    state = read_checkpoint(FIXTURES / "format_4/checkpoints/checkpoint_24.pt")
    fields = state["benchmarl"]["config"]["experiment"]["fields"]
    assert fields.pop("evaluation_interval") == 36
    write_checkpoint(state, Path("old.pt"))
    run = Experiment.reload_from_file("old.pt")
    assert run.config.evaluation_interval == ExperimentConfig().evaluation_interval


@pytest.mark.parametrize(("cls", "name"), [(Status, STATUS), (SweepPlan, PLAN)])
def test_a_status_and_a_plan_carry_a_version_and_a_newer_one_is_refused(cls, name):
    cls().write(Path())
    content = yaml.safe_load(Path(name).read_text())
    assert content["format_version"] == 1
    Path(name).write_text(yaml.safe_dump(content | {"added_later": 1}))
    assert cls.read(Path()) == cls()
    for version, message in ((2, r"format version 2.*newer release"), ("two", "damaged")):
        Path(name).write_text(yaml.safe_dump(content | {"format_version": version}))
        with pytest.raises(RecordError, match=message):
            cls.read(Path())


def test_a_newer_status_is_not_taken_for_a_damaged_one():
    Path(STATUS).write_text("frames: many")
    assert "damaged" in Status.read_or_failed(Path()).error
    Path(STATUS).write_text("format_version: 2")
    with pytest.raises(RecordError, match="newer release"):
        Status.read_or_failed(Path())


def test_a_released_status_and_plan_have_no_version_and_open():
    status = Status.read(RELEASED / "sweep" / SWEPT_RUN)
    assert (status.frames, status.latest_returns) == (24, {"agents": 8.0})
    assert (status.is_finished(24), status.is_finished(25)) == (True, False)
    ((name, run),) = SweepPlan.read(RELEASED / "sweep").runs.items()
    assert (name, run.pair, run.budget) == (SWEPT_RUN, "iql on games/two_step", 24)
    saved = read_record(RELEASED / "sweep" / name / CONFIG)
    assert get_non_default_settings(saved) == run.settings  # The folder's name is their hash.


@pytest.mark.slow
def test_a_released_sweep_goes_on_in_the_same_folders():
    shutil.copytree(RELEASED / "sweep", "sweep")
    config = ExperimentConfig(**TINY, loggers=[])
    tasks = [task_config_registry["games/two_step"].get_from_yaml()]
    result = Benchmark([IqlConfig()], MlpConfig([4]), tasks, [0], config).run(1, folder="sweep")
    (run,) = result.runs
    assert (run.folder.name, run.frames, result.failed) == (SWEPT_RUN, 48, [])
    assert not list(Path("sweep").rglob("superseded_*"))
    assert_reached_stored_weights(Experiment.reload_from_file(run.folder), "sweep")


def test_a_released_evaluation_record_gains_a_line_with_the_same_content():
    shutil.copytree(RELEASED / "sweep" / SWEPT_RUN, "run")
    run = Experiment.reload_from_file("run")
    run.evaluate()
    run.close()
    old, new = Path("run/evaluations/evaluation_24.jsonl").read_text().splitlines()
    assert json.loads(old) | {"success": [1, 1]} == json.loads(new)


def test_a_released_recording_is_learned_from():
    (part,) = (RELEASED / "recording").glob("*/evaluation_*")
    recorded = TensorDict.load_memmap(part)
    run = tiny("games/two_step", "iql", offline_data=str(RELEASED / "recording"))
    run.step()
    replay = run.replay_buffers["agents"].storage[:]
    assert len(replay) == 12
    for key in [("agents", "observation"), ("agents", "action"), ("next", "agents", "reward")]:
        assert torch.equal(replay[key].unique(dim=0), recorded[key].unique(dim=0))


def test_a_released_export_acts_like_its_checkpoint_and_is_kept_when_exporting_again():
    shutil.copytree(RELEASED / "export", "out")
    policy, observations = benchmarl.load_policy(FIXTURES / "format_4"), torch.randn(3, 4, 16)
    (actions,) = torch.export.load("out/agents.pt2").module()(observations)
    torch.testing.assert_close(actions, policy.act({"agents": observations})["agents"])

    policy.export("out", "pt2")
    (old,) = Path("out").glob("superseded_*/agents.pt2")
    assert old.read_bytes() == (RELEASED / "export/agents.pt2").read_bytes()
    before, after = (
        json.loads((folder / "policy.json").read_text())["groups"]["agents"]
        for folder in (RELEASED / "export", Path("out"))
    )
    del before["largest_error"]
    assert before.items() <= after.items()


def test_a_released_crossplay_matrix_has_todays_fields_and_is_kept_when_replaced():
    shutil.copytree(RELEASED / "crossplay", "out")
    text = Path("out/crossplay.json").read_text()
    fields = json.loads(text)
    returns = {group: np.array(values) + 1 for group, values in fields["returns"].items()}
    CrossplayMatrix(**fields | {"returns": returns}).write("out")
    assert [path.read_text() for path in Path("out").glob("superseded_*/*.json")] == [text]
    assert fields.keys() <= json.loads(Path("out/crossplay.json").read_text()).keys()


def test_no_fixture_holds_an_absolute_path():
    files = [path for path in FIXTURES.rglob("*") if path.is_file() and "py" not in path.suffix]
    pattern = re.compile(rb"(?<![\w.])/(tmp|home|root|work|Users)/")
    assert [path for path in files if pattern.search(path.read_bytes())] == []
