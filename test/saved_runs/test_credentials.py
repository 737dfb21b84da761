"""Keys in the user's source files and settings stay out of a run's folder."""

import importlib
import sys
from pathlib import Path

import pytest

from benchmarl.cli.commands import main
from benchmarl.saved_runs.credentials import holds_secret
from benchmarl.storage.provenance_record import Provenance, hash_source, read_archive
from benchmarl.storage.status_files import read_record
from support.helpers import ROOT, contents, trained
from support.projects import PROJECT, forget_project, write_project

HEX = "0123abcd" * 5


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('WANDB_API_KEY = "made-up"', True),
        ("db_password: str = 'made-up'", True),
        ('os.environ["HF_TOKEN"] = "made-up"', True),
        ('os.environ.setdefault("WANDB_API_KEY", "made-up")', True),
        ('parser.add_argument("--api-key", default="made-up")', True),
        ('headers = {"Authorization": "Bearer made-up"}', True),
        (f'wandb.login(key="{HEX}")', True),
        (f'login("{HEX}")', True),
        (f"# login('hf_{'a' * 34}')", True),
        ('URL = "https://hooks.example.invalid/T0/B0/xyz"', True),
        ('URI = "postgresql://me:made-up@example.invalid/a"', True),
        ('WANDB_API_KEY = os.environ["WANDB_API_KEY"]', False),
        ('API_KEY = ""; TOKEN = "<your token>"; api_key = "WANDB_API_KEY"', False),
        ('key = "observation"; position_key = "agent_0_position"; cls_token = "[CLASS]"', False),
        ('batch.get(("secret", "message")); keys = ("api_key_file", "other")', False),
        (f'load(revision="{HEX}")  # https://example.invalid/blob/{HEX}/a.py', False),
        ('uri = f"https://{user}:{password}@example.invalid"', False),
    ],
)
def test_a_secret_in_source_code_is_told_from_ordinary_code(line, expected):
    assert holds_secret(line.encode()) == expected


def test_none_of_our_own_models_and_algorithms_would_be_withheld():
    files = [f for name in ("models", "algorithms") for f in ROOT.glob(f"benchmarl/{name}/*.py")]
    assert len(files) > 20
    assert [file.name for file in files if holds_secret(file.read_bytes())] == []


def test_a_file_with_a_key_is_not_copied_and_has_to_be_supplied(monkeypatch, capsys, request):
    request.addfinalizer(forget_project)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    write_project()
    file, text = Path("lab/scale.py"), PROJECT["lab/scale.py"] + f'WANDB_API_KEY = "{HEX}"\n'
    file.write_text(text)
    bonus = importlib.import_module("lab.bonus").Bonus(2.0)
    trained("games/bandit", run_name="old", max_n_iters=1, callbacks=[bonus])
    assert capsys.readouterr().err.count("scale.py, which may hold a key") == 1
    (start,) = Provenance.read(Path("old")).starts
    assert sorted(read_archive(Path("old", start.source))) == ["lab/__init__.py", "lab/bonus.py"]
    assert start.files["lab/scale.py"] == hash_source(text.encode())

    forget_project()
    file.unlink()
    command = ["run", "--from", "old", "--saved-code", "experiment.run_name=new"]
    with pytest.raises(SystemExit, match=r"leaves out lab/scale\.py.*Put your own"):
        main(command)
    file.write_text(text)
    main(command)
    messages = capsys.readouterr().err
    assert "Using your own lab/scale.py" in messages
    assert "The final weights equal" in messages


def test_a_key_for_wandb_is_in_no_file_of_the_run():
    settings = {"api_key": HEX, "https_proxy": f"http://me:{HEX}@example.invalid", "quiet": True}
    kwargs = {"entity": "lab", "settings": settings}
    run = trained("games/bandit", max_n_iters=1, wandb_extra_kwargs=kwargs)
    assert run.config.wandb_extra_kwargs["settings"]["api_key"] == HEX
    assert list(run.folder_name.glob("checkpoints/*.pt"))
    assert not any(HEX.encode() in content for content in contents(run.folder_name).values())
    saved = read_record(run.folder_name / "config.yaml")["experiment"]["fields"]
    assert saved["wandb_extra_kwargs"] == {"entity": "lab", "settings": {"quiet": True}}
