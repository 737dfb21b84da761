"""What a run records of its command, the user's commit and the user's source files."""

import contextlib
import importlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarl.cli.commands import main
from benchmarl.errors import RecordError
from benchmarl.experiment import Callback, Experiment
from benchmarl.saved_runs.command_line import declare_command, describe_command
from benchmarl.saved_runs.git_state import read_git_state
from benchmarl.storage.provenance_record import PROVENANCE, Provenance, read_archive
from support.helpers import contents, python, tiny, trained
from support.projects import BANDIT_COMMAND, PROJECT, SCRIPT, forget_project, write_project


@pytest.fixture(autouse=True)
def _forget_the_project(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, os.getcwd()])
    yield
    forget_project()


def git(*arguments):
    author = "-c", "user.name=A", "-c", "user.email=a@example.invalid", "-c", "commit.gpgsign=false"
    result = subprocess.run(["git", *author, *arguments], capture_output=True, check=True)
    return result.stdout.decode().strip()


def commit_all():
    git("init", "-q")
    git("add", "-A", "--", ".", ":!*__pycache__*")
    git("commit", "-qm", "Save")
    return git("rev-parse", "HEAD")


def start_with_bonus(**config):
    """Build a run with the project's callback, and return its record."""
    callback = importlib.import_module("lab.bonus").Bonus(2.0)
    run = tiny("games/bandit", callbacks=[callback], **config)
    run.close()
    return run.folder_name, Provenance.read(run.folder_name).starts[-1]


def test_the_command_can_be_pasted_and_a_resume_adds_its_own():
    words = ["run", *BANDIT_COMMAND, "experiment.run_name=it's $HOME é"]
    main(words)
    main(["resume", "it's $HOME é", "experiment.max_n_iters=3"])
    first, second = Provenance.read(Path("it's $HOME é")).starts
    assert shlex.split(first.command) == ["benchmarl", *words]
    assert f"    {first.command}\n" in Path("it's $HOME é", PROVENANCE).read_text()
    assert (first.frames, second.frames) == (0, 24)
    assert shlex.split(second.command)[:3] == ["benchmarl", "resume", "it's $HOME é"]
    assert (first.commit, first.is_dirty, first.source, first.files) == (None, None, None, {})


@pytest.mark.parametrize(
    ("typed", "recorded"),
    [
        ("--wandb-key abc --seed 1", "--wandb-key HIDDEN --seed 1"),
        ("--key=abc +hf_token=a,c", "--key=HIDDEN +hf_token=HIDDEN"),
        ("'x={settings:{api_key:abc,mode:a}}'", "'x={settings:{api_key:HIDDEN,mode:a}}'"),
        ("""'{"API_KEY": "a,b"}'""", """'{"API_KEY": HIDDEN}'"""),
        ("uri=https://me:p@ss@example.invalid/a", "uri=https://HIDDEN@example.invalid/a"),
        (f"wandb_v1_{'a' * 70}", "HIDDEN"),
        ("model.position_key=pos task.use_token=true task.n_tokens=3", None),
        ("--openai_key sk-abc --api-keys X", "--openai_key HIDDEN --api-keys HIDDEN"),
        ("--passphrase=1234 --pwd a --auth b", "--passphrase=HIDDEN --pwd HIDDEN --auth HIDDEN"),
        (f"--wandb {'a' * 40} x={'b' * 40}", "--wandb HIDDEN x=HIDDEN"),
        (f"--groq-key {'a1' * 10}", "--groq-key HIDDEN"),
        (
            "--to https://hooks.example.invalid/T0/B0/xyz",
            "--to https://hooks.example.invalid/HIDDEN",
        ),
        (
            f"to=https://example.invalid/api/webhooks/12/{'x' * 20}",
            "to=https://example.invalid/api/webhooks/HIDDEN",
        ),
        (
            "'u=https://example.invalid/?token=a&b=1'",
            "'u=https://example.invalid/?token=HIDDEN&b=1'",
        ),
        (f"--commit {'a' * 40} data=snapshots/{'a' * 40}/x", None),
        ("model.cls_token=3 task.n_token=4 model.pad_token=pad --sort-key name", None),
        ("'model={position_key:pos,velocity_key:agent_0_velocity}' --monkey a", None),
        ("--use-token --lr 1 model@critic_model=layers/gru", None),
    ],
)
def test_credentials_are_left_out_of_the_command(typed, recorded):
    with declare_command(shlex.split(typed)):
        assert describe_command() == (recorded or typed)


def test_the_copy_has_the_reached_files_and_nothing_else(monkeypatch):
    write_project()
    monkeypatch.setenv("WANDB_API_KEY", "key-in-the-environment")
    commit = commit_all()
    git("remote", "add", "origin", "https://me:key-in-the-remote@example.invalid/a.git")
    importlib.import_module("lab.plots")
    folder, start = start_with_bonus()
    copy = read_archive(folder / start.source)
    reached = ["lab/__init__.py", "lab/bonus.py", "lab/scale.py"]
    assert copy == {name: PROJECT[name].encode() for name in reached}
    assert (start.commit, start.is_dirty, start.directory) == (commit, False, ".")
    assert not any(b"key-in-the" in content for content in contents(folder).values())
    assert not list(folder.rglob("*.py"))


def test_the_copy_can_be_switched_off(monkeypatch):
    write_project()
    monkeypatch.setenv("BENCHMARL_COPY_SOURCE", "0")
    folder, start = start_with_bonus()
    assert (start.source, list(folder.glob("*.zip"))) == (None, [])
    assert "lab/bonus.py" in start.files


def test_a_later_run_of_a_process_copies_the_text_that_was_imported():
    write_project()
    start_with_bonus()
    Path("lab/scale.py").write_text("def scale(value):\n    return 0\n")
    commit_all()
    folder, start = start_with_bonus()
    assert read_archive(folder / start.source)["lab/scale.py"] == PROJECT["lab/scale.py"].encode()
    assert (start.is_dirty, start.changed_files, start.edited_files) == (True, ["lab/scale.py"], [])


def test_an_edit_between_the_import_and_the_copy_is_named():
    write_project()
    importlib.import_module("lab.bonus")
    Path("lab/scale.py").write_text("def scale(value):\n    return 0\n")
    assert start_with_bonus()[1].edited_files == ["lab/scale.py"]


def test_only_changes_to_the_users_files_make_a_repository_dirty():
    write_project()
    sources = [Path("lab/bonus.py")]
    git("init", "-q")
    assert read_git_state(sources)[1:] == (None, ["lab/bonus.py"])
    run = trained("games/bandit", run_name="kept", max_n_iters=1)
    commit = commit_all()
    Experiment.reload_from_file(run.folder_name, {"max_n_iters": 2}).run()
    Path("notes.txt").touch()
    assert "kept/status.yaml" in git("--no-optional-locks", "status", "--short")
    assert read_git_state(sources)[1:] == (commit, [])
    Path("lab/plots.py").write_text("# Edited.\n")
    Path("new [1].py").touch()
    assert read_git_state([Path("new [1].py")])[1:] == (commit, ["lab/plots.py", "new [1].py"])


def test_code_outside_the_repository_is_not_described_by_its_commit(monkeypatch):
    write_project()
    Path("work").mkdir()
    monkeypatch.chdir("work")
    Path("notes.txt").touch()
    commit, start = commit_all(), start_with_bonus()[1]
    assert (start.commit, start.is_dirty) == (commit, True)
    assert "bonus.py" in start.changed_files


def test_a_repository_that_came_with_a_run_is_not_read(monkeypatch):
    monkeypatch.chdir(trained("games/bandit", max_n_iters=1).folder_name)
    commit_all()
    assert read_git_state([]) is None


@pytest.mark.parametrize(
    "setting",
    ["filter.x.clean", "filter.x.process", "filter.x=y.clean", "core.fsmonitor", "core.hooksPath"],
)
@pytest.mark.parametrize("place", [".", "inner"])
def test_recording_a_commit_starts_no_program_that_a_repository_names(setting, place, tmp_path):
    marker, program = tmp_path / "started", tmp_path / "post-index-change"
    program.write_text(f"#!/bin/sh\ntouch {shlex.quote(str(marker))}\n")
    program.chmod(0o755)
    for folder in (Path("project/inner"), Path("project")):
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(folder):
            Path("a.py").write_text("1")
            Path(".gitmodules").touch()
            Path(".gitattributes").write_text(f"a.py filter={'x=y' if '=' in setting else 'x'}")
            commit = commit_all()
    folder = Path("project", place)
    git("-C", folder, "config", setting, tmp_path if "hooks" in setting else program)
    (folder / "a.py").write_text("2")
    os.utime(folder / ".gitattributes", (0, 0))  # Git would now refresh its index.
    state = read_git_state([Path("project/a.py")])
    assert not marker.exists()
    if "=" in setting:
        assert state is None
    else:
        assert state[1:] == (commit, ["a.py" if place == "." else "inner"])
    subprocess.run(["git", "-C", folder, "status"], capture_output=True, check=False)
    assert marker.exists()


def test_a_missing_object_is_not_fetched(tmp_path, monkeypatch):
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)
    write_project()
    commit_all()
    tree = git("rev-parse", "HEAD^{tree}")
    Path(".git/objects", tree[:2], tree[2:]).unlink()
    for name, value in {
        "url": tmp_path,
        "promisor": "true",
        "uploadpack": "touch started #",
    }.items():
        git("config", f"remote.origin.{name}", value)
    assert read_git_state([]) is None
    assert not Path("started").exists()
    subprocess.run(["git", "status"], capture_output=True, check=False)
    assert Path("started").exists()


def test_a_missing_git_is_no_error(monkeypatch):
    write_project()
    commit_all()
    monkeypatch.setenv("PATH", "")
    assert start_with_bonus()[1].commit is None


def test_a_branch_keeps_the_record_and_a_new_run_begins_its_own():
    write_project()
    bonus = importlib.import_module("lab.bonus").Bonus
    source = trained("games/bandit", callbacks=[bonus()], max_n_iters=1).folder_name
    for name, patch, frames in (("branch", {}, [0, 12]), ("fork", {"lr": 0.5}, [12])):
        patch |= {"run_name": name, "max_n_iters": 2}
        Experiment.reload_from_file(source, patch, [bonus()]).run()
        starts = Provenance.read(Path(name)).starts
        assert [start.frames for start in starts] == frames
        assert all(Path(name, start.source).exists() for start in starts)


@pytest.mark.parametrize("edit", ["# My note.\n{}", "mine: [", "format_version: 9\n"])
def test_a_record_that_the_user_has_edited_is_kept(edit):
    folder = trained("games/bandit", max_n_iters=1).folder_name
    text = edit.format((folder / PROVENANCE).read_text())
    (folder / PROVENANCE).write_text(text)
    Experiment.reload_from_file(folder, {"max_n_iters": 2}).run()
    assert [path.read_text() for path in folder.glob(f"superseded_*/{PROVENANCE}")] == [text]
    assert Provenance.read(folder).starts[-1].frames == 12


class Takes(Callback):
    def __init__(self, value=None, password=None):
        pass


def test_only_harmless_arguments_of_callbacks_are_recorded():
    given = [
        Takes((1, "agents")),
        Takes("https://example.invalid/T0"),
        Takes(1, "word"),
        Callback(),
    ]
    run = tiny("games/bandit", callbacks=given)
    run.close()
    arguments = [c.get("arguments") for c in Provenance.read(run.folder_name).starts[0].callbacks]
    assert arguments == ["(((1, 'agents'),), {})", None, None, "((), {})"]


def test_a_record_cannot_name_a_file_outside_its_folder():
    Path(PROVENANCE).write_text("starts: [{source: ../source.zip}]")
    with pytest.raises(RecordError, match="not an archive's name"):
        Provenance.read(Path())


def test_each_job_of_a_multirun_has_a_command_of_its_own():
    Path("conf").mkdir()
    named = "experiment.run_name=run${hydra:job.num}"
    main(["run", "-m", *BANDIT_COMMAND, "seed=5,6", named, "--config-dir=conf", "--import=json"])
    words = shlex.split(Provenance.read(Path("run1")).starts[0].command)
    assert words[:2] == ["benchmarl", "run"]
    expected = [
        "experiment.run_name='run1'",
        f"--config-dir={Path.cwd() / 'conf'}",
        "--import=json",
    ]
    assert words[-4:] == ["seed=6", *expected]


@pytest.mark.slow
def test_a_script_is_copied_as_it_was_when_it_started():
    edit = "import benchmarl\nopen(__file__, 'a').write('# Edited.')\n"
    write_project()
    Path("train.py").write_text(edit + SCRIPT)
    python("train.py", "--token", "abc")
    (start,) = Provenance.read(Path("old")).starts
    assert (start.command, start.script) == ("python train.py --token HIDDEN", "train.py")
    assert read_archive(Path("old", start.source))["train.py"].decode() == edit + SCRIPT
