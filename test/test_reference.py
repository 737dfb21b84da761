"""Reference results: making them again, reporting over them, and the regression check's band."""

import json
from pathlib import Path

import pytest
from benchmarl.fine_tuned import regression, remake
from helpers import ROOT, TINY_COMMAND

from benchmarl import cli
from benchmarl.hydra_config import jobs_of_sweep
from benchmarl.reporting import exports, reference, write_report
from benchmarl.storage.identity import as_text, identifying

TINY = [*TINY_COMMAND, "seed=0", "experiment.compile=never"]


@pytest.fixture(autouse=True)
def _without_figures(monkeypatch):
    monkeypatch.setattr(exports, "drawings", lambda *_: [])


def test_a_reference_is_made_again_and_a_users_runs_are_ranked_with_it(monkeypatch, capsys):
    monkeypatch.setattr(reference, "reference_folder", lambda: Path("kept"))
    remake.main([*TINY, "--folder", "first", "--out", "kept"])
    file = Path("kept/mappo_balance_seed0.json")
    assert str(Path.cwd()) not in file.read_text()
    remake.main([*TINY, "--folder", "again"])
    assert "mappo_balance_seed0: the same numbers." in capsys.readouterr().out

    for name, more in (("mine/a", "algorithm=happo"), ("mine/b", "task.n_agents=2")):
        folder, run_name = name.split("/")
        where = [f"experiment.save_folder={folder}", f"experiment.run_name={run_name}"]
        cli.main(["run", *TINY, "preset=tuned", more, *where])
    cli.main(["report", "mine/a", "--reference"])
    said = capsys.readouterr().out
    assert "mappo (reference)" in said
    assert "Untuned: happo on vmas/balance" in said
    other = write_report("mine/b", reference=True)
    assert list(other.ranking) == ["mappo"]
    assert "No reference" in [note.kind for note in other.notes]

    data = json.loads(file.read_text())
    data["vmas"]["balance"]["mappo"]["seed_0"]["step_1"]["return"] += 0.001
    file.write_text(json.dumps(data))
    with pytest.raises(SystemExit, match="1"):
        remake.main([*TINY, "--folder", "again"])
    assert "other numbers, on the same platform" in capsys.readouterr().out


def test_the_band_lies_a_quarter_of_the_gain_below_the_worst_seed():
    def runs(*returns):
        nodes = {
            f"seed_{seed}": {
                "step_0": {"step_count": 1, "return": 10},
                "absolute_metrics": {"return": value},
            }
            for seed, value in enumerate(returns)
        }
        Path("r.json").write_text(json.dumps({"vmas": {"balance": {"mappo": nodes}}}))
        return remake.Sources([Path("r.json")], remake.Notes()).runs

    references = runs(40, 50, 60)
    assert [regression.verdict(run, references)[0] for run in runs(29.9, 30, 99)] == [
        False,
        True,
        True,
    ]
    assert not regression.verdict(references[0], [])[0]


def test_the_packaged_references_have_the_present_presets_and_the_manuals_numbers():
    runs = sorted(reference.reference_runs(), key=remake.name_of)
    jobs = list(jobs_of_sweep([f"{key}={values}" for key, values in remake.GRID.items()]))
    for job in jobs:
        job.check(runs_here=True)
    made = [(run.seed, run.frames, as_text(run.settings)) for run in runs]
    planned = [(str(job.seed), job.budget, as_text(identifying(job.saved))) for job in jobs]
    assert sorted(made) == sorted(planned)
    assert remake.table(runs) in (ROOT / "docs" / "presets.md").read_text()
