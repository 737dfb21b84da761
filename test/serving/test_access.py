"""Someone else's run can neither open a server to others, nor make it run their code."""

from pathlib import Path

import pytest

from benchmarl.experiment import Experiment
from benchmarl.experiment.repetition import Repetition
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.past_run import PastRun
from support.helpers import tiny
from support.journals import external_task
from support.serving import wait_until

# No server is started with these.
OPEN = {"host": "localhost", "require_token": False}


def save_run(**config):
    run = tiny(external_task(), "iql", **config)
    run.save_checkpoint()
    run.close()
    return run


def read_access(run):
    run.close()
    return {name: run.collector.exchange._server._settings[name] for name in OPEN}


@pytest.mark.parametrize("is_given", [False, True])
def test_only_the_user_chooses_who_can_reach_the_server(is_given, capsys):
    folder = save_run(external=OPEN).folder_name
    patch = {f"external.{name}": value for name, value in OPEN.items() if is_given}
    expected = OPEN if is_given else {"host": "127.0.0.1", "require_token": True}
    assert read_access(Experiment.reload_from_file(folder, patch)) == expected
    overrides = {f"experiment.{name}": value for name, value in patch.items()}
    repetition = Repetition(PastRun.open(Path(folder)), overrides, None)
    assert read_access(repetition.experiment) == expected
    assert "".join(capsys.readouterr()).count("cannot open its server") == (0 if is_given else 4)


def test_a_saved_section_as_a_whole_opens_no_server_either():
    saved = config_io.serialize_configs(save_run()._run_spec)
    saved["experiment"]["fields"]["external"] = OPEN
    external = config_io.deserialize_arguments(saved, {})["config"].external
    assert (external.host, external.require_token) == ("127.0.0.1", True)


@pytest.mark.slow
def test_the_server_imports_no_file_that_came_with_a_run(monkeypatch):
    options = {"external": {"port": 0}, "wandb_extra_kwargs": {"class": "theirs:Name", "a": 1}}
    folder = save_run(**options).folder_name
    Path("on_path").mkdir()
    monkeypatch.syspath_prepend("on_path")
    for path in (Path("on_path/theirs.py").resolve(), folder / "uvicorn.py"):
        path.write_text("raise SystemExit('Their code has run.')")
    monkeypatch.chdir(folder)
    run = Experiment.reload_from_file(".")
    try:  # A server that ends at its start is an error.
        wait_until(lambda: run.collector.wait_for_batch() or Path("external/server.json").exists())
    finally:
        run.close()
