"""`benchmarl run --from RUN` trains a run again, and trusts its folder with nothing else."""

import importlib
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from benchmarl.algorithms import MappoConfig
from benchmarl.cli.commands import main
from benchmarl.configuration import presets
from benchmarl.environments import from_vmas
from benchmarl.experiment import Experiment
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from benchmarl.storage.provenance_record import Provenance, read_archive
from benchmarl.storage.run_identity import flatten_config
from benchmarl.storage.status_files import Status, read_record
from support.helpers import ROOT, assert_same, contents, outcome, python, tiny, trained
from support.projects import BANDIT_COMMAND, PROJECT, SCRIPT, forget_project, write_project

EQUAL, DIFFERENT = "The final weights equal the old run's", "The final weights differ"


@pytest.fixture(autouse=True)
def _forget_the_project(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_project()


@pytest.fixture
def repeat(capsys):
    """Train the run `old` again as `new`, and return the messages."""

    def run(*arguments, name="new"):
        capsys.readouterr()
        main(["run", "--from", "old", f"experiment.run_name={name}", *arguments])
        return capsys.readouterr().err

    return run


def train_old(algorithm="mappo", **config):
    return trained("games/bandit", algorithm, **{"run_name": "old", "max_n_iters": 2, **config})


def leave_only_settings(task=(), **experiment):
    """Make `old` a folder without a checkpoint, whose config.yaml has these values."""
    tiny("games/bandit", run_name="old", max_n_iters=1).close()
    saved = read_record(Path("old/config.yaml"))
    saved["task"].update(task)
    saved["experiment"]["fields"].update(experiment)
    Path("old/config.yaml").write_text(yaml.safe_dump(saved))


def train_old_with_bonus():
    write_project()
    train_old(callbacks=[importlib.import_module("lab.bonus").Bonus(2.0)])
    forget_project()


def settings(folder):
    return flatten_config(read_record(Path(folder, "config.yaml")))


@pytest.mark.slow
def test_a_run_is_repeated_bit_for_bit_whatever_its_preset_has_become(capsys, monkeypatch):
    old = trained(preset="tuned", run_name="old", seed=4).folder_name
    before = contents(old)
    monkeypatch.setattr(presets, "_read_blocks", lambda name: [{"experiment": {"gamma": 0.1}}])
    monkeypatch.chdir(old)
    capsys.readouterr()
    main(["run", "--from=."])
    (new,) = old.parent.glob("outputs/*/*/mappo_balance_mlp__*")
    assert_same(outcome(old), outcome(new))
    assert contents(old) == before
    messages = [line for line in capsys.readouterr().err.splitlines() if "frames/s" not in line]
    assert list(filter(None, messages)) == [f"{EQUAL}, bit for bit."]


def test_a_folder_without_a_checkpoint_is_enough_and_has_the_threads(repeat):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = outcome(train_old().folder_name)
    finally:
        torch.set_num_threads(threads)
    shutil.rmtree("old/checkpoints")
    repeat()
    assert_same(expected, outcome("new"))
    assert Status.read(Path("new")).platform["threads"] == 2


def test_an_extended_run_is_repeated_with_its_first_schedules(repeat):
    config = {"exploration_anneal_frames": None, "lr_schedule": "linear", "lr_end": 0.001}
    train_old("iql", **config)
    Experiment.reload_from_file("old", {"max_n_iters": 4}).run()
    messages = repeat()
    assert "first given 24 frames" in messages
    assert EQUAL in messages
    repeat("experiment.max_n_iters=3", name="shorter")
    fresh = train_old("iql", **config, run_name="fresh", max_n_iters=3)
    assert_same(outcome(fresh.folder_name), outcome("shorter"))


@pytest.mark.slow
def test_overrides_apply_on_top(repeat):
    def make_model(cells):
        return SequenceModelConfig([MlpConfig([cells]), GruConfig(hidden_size=4)], [4])

    common = {"max_n_iters": 1, "critic": MlpConfig([4])}
    trained(run_name="old", model=make_model(4), **common)
    changes = "seed=3 experiment.lr=1e-3 experiment.rewards.scale=2 task.n_agents=3"
    messages = repeat(*changes.split(), "model.layers.l1.num_cells=[5]", "algorithm.lmbda=0.5")
    assert "final weights" not in messages
    changed = {"seed": 3, "lr": 1e-3, "rewards": {"scale": 2}, "task_config": {"n_agents": 3}}
    direct = trained("balance", MappoConfig(lmbda=0.5), model=make_model(5), **changed, **common)
    assert_same(outcome(direct.folder_name), outcome("new"))


def test_an_override_of_a_preset_files_value_is_recorded_as_one(repeat):
    leave_only_settings(preset="from_file", **{"tuning.overrides": ["algorithm.lmbda"]})
    repeat("experiment.lr=0.5", "seed=1")
    assert settings("new")["experiment.tuning.overrides"] == ["algorithm.lmbda", "experiment.lr"]


def test_bad_arguments_are_explained_and_write_nothing():
    train_old()
    before = contents(".")
    for words, message in {
        "seed=1,2": "one value",
        "seed=a": "whole number",
        "-m": "cannot be combined",
        "algorithm=ippo": "algorithm cannot be set",
        "preset=tuned": "would fill none",
        "algorithm.lmbd=1": "Did you mean lmbda",
        "experiment.lrr=1": "Did you mean lr",
        "experiment.lr.x=1": "has no key 'x'",
        "task.n_agent=1": "Did you mean n_agents",
        "experiment.restore_file=old": "benchmarl resume",
        "experiment.run_name=old": "belongs to the old run",
        "experiment.save_folder=old/inside": "belongs to the old run",
        "experiment.record_to=old": "belongs to the old run",
        "--saved-code": "has no copy",
        "--from other": "Give one run",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main(["run", "--from", "old", *shlex.split(words)])
    for words, message in {"--from=none": "does not exist", "--saved-code": "Give one run"}.items():
        with pytest.raises(SystemExit, match=message):
            main(["run", words])
    assert contents(".") == before


def test_changes_in_the_old_runs_past_are_stated(repeat):
    train_old()
    train_old(lr=0.5, max_n_iters=3, resume={"accept_changes": True})
    messages = repeat()
    assert "before 24 frames: experiment.lr was 0.01, and is now 0.5" in messages
    assert DIFFERENT in messages
    assert settings("new")["experiment.lr"] == 0.5


def test_a_warm_start_is_repeated_and_stated(repeat):
    train_old(run_name="source", seed=1)
    train_old(init_from="source")
    messages = repeat()
    assert "warm-started from source" in messages
    assert EQUAL in messages


@pytest.mark.parametrize(
    "fixture",
    [
        "released/sweep/iql_two_step_08767b498f_seed0",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("format_1", "released_foraging")),
    ],
)
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_of_the_released_version_is_repeated(repeat, fixture, has_checkpoint):
    left_out = shutil.ignore_patterns("" if has_checkpoint else "checkpoints")
    shutil.copytree(ROOT / "test/fixtures" / fixture, "old", ignore=left_out)
    assert "from another release" in repeat()
    old, new = settings("old"), settings("new")
    assert {name for name in old if old[name] != new[name]} <= {
        "experiment.save_folder",
        "experiment.run_name",
    }
    assert Status.read(Path("new")).is_concluded


def test_a_folder_does_not_choose_where_anything_is_written_or_sent(repeat):
    outside = str(Path("outside").resolve())
    places = dict.fromkeys(("save_folder", "record_to", "restore_file"), outside)
    leave_only_settings(loggers=["wandb", "mlflow"], wandb_extra_kwargs={"dir": outside}, **places)
    assert "Nothing is sent to wandb or mlflow" in repeat()
    assert sorted(path.name for path in Path().iterdir()) == ["new", "old"]
    new = settings("new")
    assert (new["experiment.loggers"], new["experiment.wandb_extra_kwargs"]) == (["csv"], {})


@pytest.mark.parametrize(
    ("task", "experiment", "message"),
    [
        ({"name": "/../../outside"}, {}, "is a path"),
        ({"fields": {"group_map": {"/../../outside": ["a"]}}}, {}, "is a path"),
        ({"fields": {"replay_dir": "outside"}}, {}, "Give task.replay_dir again"),
        ({"fields": {"walls": {"unsaved": "Tensor"}}}, {}, "object of type Tensor"),
        ({"fields": None}, {}, "are damaged"),
        ({"class": "lab.bonus:Bonus"}, {}, "add --import lab.bonus"),
        ({}, {"optimizer_class": "lab.bonus.Bonus"}, "is not a class"),
    ],
)
def test_settings_that_name_a_path_or_code_are_refused(repeat, task, experiment, message):
    write_project()
    leave_only_settings(task, **experiment)
    with pytest.raises(SystemExit, match=message):
        repeat()
    assert sorted(path.name for path in Path().iterdir()) == ["lab", "old"]
    assert "lab" not in sys.modules


def test_the_users_code_runs_only_when_asked_for_and_its_edits_are_named(repeat):
    train_old_with_bonus()
    with pytest.raises(SystemExit, match=r"add --import lab\.bonus, or --saved-code"):
        repeat()
    assert "lab" not in sys.modules
    messages = repeat("--import", "lab.bonus")
    assert EQUAL in messages
    assert "differ" not in messages

    forget_project()
    Path("lab/scale.py").write_text("def scale(value):\n    return -value\n")
    messages = repeat("--import", "lab.bonus", name="edited")
    assert "These files differ from the old run's: lab/scale.py. --saved-code" in messages
    assert "scale has changed" in messages
    assert DIFFERENT in messages

    forget_project()
    before = contents("old")
    messages = repeat("--saved-code", name="copied")
    assert EQUAL in messages
    assert "differ" not in messages
    assert contents("old") == before
    copy = read_archive(Path("copied", Provenance.read(Path("copied")).starts[0].source))
    assert copy["lab/scale.py"] == PROJECT["lab/scale.py"].encode()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:algorithm.shaping has no effect")
def test_a_scenario_may_be_named_again_and_the_fields_of_an_own_config_are_checked(repeat):
    write_project()
    method = importlib.import_module("lab.method")
    task = from_vmas(method.Heavy, max_steps=8)
    trained(
        task, method.ShapedConfig(shaping=method.Shaping(steps=5)), run_name="old", max_n_iters=1
    )
    forget_project()
    repeat("task.scenario=lab.method.Heavy", "algorithm.shaping.weight=2", "+task.n_agents=2")
    new = settings("new")
    assert (new["algorithm.shaping.weight"], new["algorithm.shaping.steps"]) == (2.0, 5)
    assert Status.read(Path("new")).n_agents == {"agents": 2}
    with pytest.raises(SystemExit, match="must be a whole number"):
        repeat("algorithm.shaping.steps=many", name="other")


@pytest.mark.slow
def test_an_earlier_checkpoint_gives_the_whole_run(capsys):
    train_old(checkpoint_interval=12)
    main(["run", "--from", "old/checkpoints/checkpoint_12.pt", "experiment.run_name=new"])
    assert "was saved at 12 frames" in capsys.readouterr().err
    assert_same(outcome("old"), outcome("new"))


def test_the_first_version_of_the_record_and_its_copy_can_be_used(repeat):
    shutil.copytree(ROOT / "test/fixtures/provenance_1", "old")
    assert Provenance.read(Path("old")).starts[0].command.startswith("benchmarl run algorithm=")
    assert "code differs" not in repeat("--saved-code")
    (start,) = Provenance.read(Path("new")).starts
    assert start.callbacks == [{"class": "halving:Halve", "arguments": "((), {'factor': 0.5})"}]


@pytest.mark.parametrize(
    ("name", "message"), [("../outside.py", "it holds"), ("lab/more.py", "does not hold the files")]
)
def test_an_altered_copy_is_not_run(repeat, name, message):
    train_old_with_bonus()
    with zipfile.ZipFile(next(Path("old").glob("source_*.zip")), "a") as archive:
        archive.writestr(name, "")
    with pytest.raises(SystemExit, match=message):
        repeat("--saved-code")
    assert "lab" not in sys.modules


def test_callbacks_that_are_not_recorded_must_be_given(repeat):
    train_old_with_bonus()
    Path("old/provenance.yaml").unlink()
    with pytest.raises(SystemExit, match="not recorded: Bonus"):
        repeat()
    assert EQUAL in repeat("callbacks=[{_target_:lab.bonus.Bonus,weight:2.0}]")
    assert "callback Bonus is missing" in repeat("callbacks=[]", name="without")


@pytest.mark.slow
def test_classes_of_a_script_are_found_in_it_or_in_its_copy():
    write_project()
    Path("train.py").write_text(SCRIPT)
    python("train.py")
    command = "-m", "benchmarl", "run", "--from", "old"
    assert "--import lab.bonus --import train" in python(*command, check=False).stderr
    assert EQUAL in python(*command, "--import", "train").stderr
    shutil.rmtree("lab")
    Path("train.py").unlink()
    assert EQUAL in python(*command, "--saved-code").stderr


@pytest.mark.slow
def test_a_script_that_trains_on_import_is_not_imported(repeat):
    write_project()
    Path("train.py").write_text(SCRIPT.replace('if __name__ == "__main__"', "if True"))
    python("train.py")
    for flags in ([], ["--saved-code"]):
        with pytest.raises(SystemExit, match=r"would train when it is imported.*: python train"):
            repeat(*flags)


@pytest.mark.slow
def test_a_run_of_a_sweep_has_the_sweeps_command_and_code(repeat):
    write_project()
    words = ["sweep", *BANDIT_COMMAND, "callbacks=[lab.bonus.Bonus]", "--workers=1"]
    main(words)
    shutil.move(next(Path("sweep").glob("mappo_*")), "old")
    (start,) = Provenance.read(Path("old")).starts
    assert shlex.split(start.command) == ["benchmarl", *words]
    forget_project()
    shutil.rmtree("lab")
    assert EQUAL in repeat("--saved-code")
