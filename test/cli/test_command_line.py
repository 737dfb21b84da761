"""The commands, as a user types them."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from benchmarl import evaluate_checkpoint
from benchmarl.cli.commands import main
from benchmarl.cli.parser import build_parser, parse_arguments
from benchmarl.experiment import Experiment
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from benchmarl.reporting.crossplay_matrix import format_returns_with_intervals
from benchmarl.storage.status_files import Status
from support.helpers import (
    ROOT,
    TINY_COMMAND,
    assert_same,
    contents,
    outcome,
    python,
    scalars,
    tiny,
    trained,
)

SEQUENCE = [
    *(argument for argument in TINY_COMMAND if "num_cells" not in argument),
    "model=sequence",
    "model/layers@model.layers.l1=mlp",
    "model/layers@model.layers.l2=GRU",
]


@pytest.mark.draws_figures
def test_a_run_prints_its_results_and_no_library_noise():
    result = python(ROOT / "benchmarl" / "run.py", *TINY_COMMAND, "experiment.render=true")
    (folder,) = Path("outputs").glob("*/*/mappo_*")
    assert re.fullmatch(
        r"mappo_balance_mlp__[0-9a-f]{8}_(\d\d_){2}\d\d-(\d\d_){2}\d\d", folder.name
    )
    starts = [
        "Training mappo on vmas/balance with seed 0, for 48 frames.",
        "Writing to",
        "Final return",
        "Run folder",
        "Learning curve",
        "Diagnostics",
    ]
    assert all(map(str.startswith, result.stdout.splitlines(), starts))
    assert len(result.stdout.splitlines()) == 6
    assert (folder.parent / "run.log").exists()
    assert all("frames/s" in line for line in result.stderr.splitlines() if line)
    assert_same(outcome(folder), outcome(trained(render=True).folder_name))


def test_resume_and_evaluate_need_only_the_checkpoint():
    half = trained(max_n_iters=2).folder_name
    python(
        ROOT / "benchmarl" / "resume.py",
        half / "checkpoints/checkpoint_24.pt",
        "experiment.max_n_iters=4",
    )
    assert_same(outcome(trained().folder_name), outcome(half))
    printed = python(
        ROOT / "benchmarl" / "evaluate.py", half, "experiment.evaluation_episodes=3"
    ).stdout
    assert re.search(r"Return at 48 frames: -?\d+\.\d\d \(mean of 3 ", printed)


@pytest.mark.slow
def test_a_multirun_makes_a_folder_for_each_run(tmp_path):
    main(
        [
            "run",
            "-m",
            *TINY_COMMAND[1:],
            "algorithm=MAPPO,ippo",
            "seed=0,1",
            "experiment.max_n_iters=1",
            "experiment.run_name=run${hydra:job.num}",
        ]
    )
    folders = [file.parent for file in tmp_path.glob("run?/*.json")]
    losses = {scalars(folder)["train_agents_loss_critic"][0] for folder in folders}
    assert len(losses) == len(folders) == 4


def test_paths_and_numbers_are_taken_as_people_type_them():
    command = [
        "run",
        *TINY_COMMAND,
        "experiment.save_folder=mes résultats (1), l'été",
        "experiment.run_name=007",
    ]
    main([*command, "experiment.max_n_frames=2.4e1"])
    main(command)
    assert len(scalars("mes résultats (1), l'été/007")["counters_iter"]) == 4


@pytest.mark.slow
def test_sequences_are_built_from_their_layers():
    main(
        [
            "run",
            *SEQUENCE,
            "+model/layers@model.layers.l3=mlp",
            "model.intermediate_sizes=[6,5]",
            "model.layers.l3.num_cells=[3]",
            "model@critic_model=sequence",
            "model/layers@critic_model.layers.l1=mlp",
            "model/layers@critic_model.layers.l2=mlp",
            "critic_model.intermediate_sizes=[4]",
            "experiment.max_n_iters=1",
            "experiment.run_name=job",
        ]
    )
    run = Experiment.reload_from_file("job")
    run.close()
    assert run.model_config == SequenceModelConfig(
        [MlpConfig(), GruConfig(), MlpConfig([3])], [6, 5]
    )
    assert run.critic_model_config == SequenceModelConfig([MlpConfig(), MlpConfig()], [4])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run algorithm=mapo task=vmas/balance", "no algorithm 'mapo'. Did you mean mappo"),
        ("run algorithm=mappo task=balance", "no task 'balance'. Did you mean vmas/balance"),
        ("run algorithm=mappo", "No task is given"),
        ("run @ model=mlp", "Did you mean layers/mlp"),
        ("run @ experiment.gama=1", "no key 'experiment.gama'. Did you mean gamma"),
        ("run @ lr=1", "Did you mean experiment.lr"),
        ("run @ task.n_agent=3", "Did you mean n_agents"),
        ("run @ +model.num_cell=3", "Did you mean num_cells"),
        ("run @ experiment.lr=fast", "experiment.lr has the wrong type: Value 'fast'"),
        ("run @ experiment.loggers=csv", "'csv' is not a list; write [csv]"),
        ("run @ experiment.adam_extra_kwargs.amsgrad=true", "write +experiment.adam_extra"),
        ("run -m @ seed=0,1 experiment.run_name=same", "for several runs"),
        ("run @ experiment.group_overrides.agents.lr=1", "write +experiment.group_overrides"),
        ("run @ experiment.group_overides.agents.lr=1", "Did you mean group_overrides"),
        ("run @ +experiment.group_overides.agents.lr=1", "Did you mean group_overrides"),
        ("run @ +experiment.group_overrides.agents.gama=1", "Did you mean gamma"),
        ("run @ +experiment.group_overrides.agent.lr=1", "Did you mean agents"),
        ("run @ experiment.evaluation_task_overrides.package_mass=1", "write +experiment.eval"),
        ("run @ +experiment.evaluation_task_overrides.pakage_mass=1", "Did you mean package_mass"),
        ("run @ model=sequence", "No model/layers@model.layers.l"),
        ("run @ model@critic_model=sequence", "like: model@critic_model=sequence model/layers@c"),
        ("run @ model/layers@model.layers.l1=mlp", "like: model=sequence"),
        ("run SEQUENCE", "model.intermediate_sizes has no value"),
        ("run SEQUENCE model.intermediate_sizes=4", "must be a list"),
        ("run SEQUENCE model.intermediate_sizes=[4,4]", "one size between each two"),
        ("run SEQUENCE model/layers@model.layers.l3=mlp", "needs a plus"),
        ("run SEQUENCE +model/layers@model.layers.l3=mpl", "no layer 'mpl'. Did you mean mlp"),
        ("run SEQUENCE +model/layers@model.layers.l3=layers/gru", "Did you mean gru"),
        (
            "run SEQUENCE +model/layers@model.layers.l4=mlp model.intermediate_sizes=[4,4]",
            "model.layers.l3 is not a model",
        ),
        ("run SEQUENCE model.layers.l2.hiden_size=4", "Did you mean hidden_size"),
        ("run SEQUENCE model.hidden_size=4", "Did you mean model.layers.l2.hidden_size"),
        ("run @ callbacks=my.Callback", "must be a list"),
        ("run @ callbacks=[nowhere.Callback]", "cannot be imported"),
        ("run @ callbacks=[{every:3}]", "has no _target_"),
        ("run @ callbacks=[{_target_:benchmarl.experiment.Callback,x:1}]", "keyword argument 'x'"),
        ("run @ experiment={nothing:1}", "not set yet"),
        ("run @ critic_model=layers/gur", "Did you mean layers/gru"),
        ("run @ ++critic_model=gru", "model@critic_model=layers/gru"),
        ("run @ experiment.group_overrides={agents:{gamma:2}}", "agents.gamma is 2"),
        ("run @ experiment.group_overrides={agents:{algorithm:vdn}}", "EnsembleAlgorithmConfig"),
        ("run @ experiment.optimizer_kwargs={speed:2}", "cannot take a step"),
        ("run @ --preset tuned", "Write preset=tuned"),
        ("sweep @ --seed=0,1", "Write seed=0,1"),
        ("check --task vmas/balance", "Write task=vmas/balance"),
        ("run @ --import nowhere", "--import nowhere failed"),
        ("run @ --import mine.py", "takes a name such as"),
        ("run @ --import", "--import needs a value"),
        ("run @ --config-dir nowhere", "nowhere is not a folder"),
        ("run @ experiment.gamma=2", "experiment.gamma is 2.0, but must be at most 1"),
        ("run @ experiment.lr", "'experiment.lr' cannot be read"),
        ("run @ seed=0,1", "--multirun"),
        ("run -m @ experiment.gamma=0.9,2", "experiment.gamma is 2.0"),
        ("run @ experiment.restore_file=gone.pt", "gone.pt does not exist"),
        ("run @ hydra.run.dir=/dev/null/x", "/dev/null"),
        ("resume gone", "gone does not exist"),
        ("resume . seed=1", "experiment.FIELD=VALUE"),
        ("evaluate . --best callbacks=[]", "Callbacks need the run as it was"),
        ("run @ -cd . -cd .", "Give one --config-dir"),
        ("evaluate .", "holds no checkpoint"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, tmp_path):
    short = {"@": TINY_COMMAND, "SEQUENCE": SEQUENCE}
    with pytest.raises(SystemExit) as stop:
        main([part for word in arguments.split() for part in short.get(word, [word])])
    assert stop.value.code.startswith("Error: ")
    assert message in stop.value.code
    assert "\n" not in stop.value.code
    assert not list(tmp_path.rglob("*.csv"))


def test_a_second_process_on_one_folder_is_refused():
    first = tiny(run_name="job", checkpoint_interval=12)
    first.step()
    before = contents("job")
    result = python("-m", "benchmarl", "run", *TINY_COMMAND, "experiment.run_name=job", check=False)
    assert result.returncode == 1
    assert "Error: Another process is training in" in result.stderr
    assert "Traceback" not in result.stderr
    assert contents("job") == before
    first.run()
    assert len(scalars("job")["counters_iter"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_continues(number):
    overrides = [*TINY_COMMAND, "experiment.max_n_iters=30", "experiment.run_name=my job"]
    process = subprocess.Popen(
        [sys.executable, "-m", "benchmarl.run", *overrides],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("my job/my job/scalars/counters_iter.csv").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(number)
    printed = process.communicate()[1]
    assert process.returncode == 128 + number
    assert "Traceback" not in printed
    assert len(scalars("my job")["counters_iter"]) < 30
    subprocess.run(shlex.split(printed.splitlines()[-1]), check=True)
    assert_same(outcome(trained(max_n_iters=30).folder_name), outcome("my job"))


def test_list_and_help_do_not_import_torch():
    script = """
import contextlib, sys
from benchmarl.cli import main
for command in (["list"], ["--help"], ["run", "--help"]):
    with contextlib.suppress(SystemExit):
        main(command)
assert not {"torch", "benchmarl.client", "benchmarl.serving"} & sys.modules.keys()
"""
    printed = python("-c", script, cold=True).stdout
    for text in ("ippo", "layers/mlp", "vmas/wind_flocking", "csv: installed", "--import MODULE"):
        assert text in printed
    assert "Tasks of games (task=...), built in" in printed
    assert "Tasks of smacv2 (task=...), experimental" in printed
    assert "continue a run from its checkpoint" in printed


def test_every_command_and_argument_has_help():
    (commands,) = (action for action in build_parser()._actions if action.dest == "command")
    for parser in commands.choices.values():
        assert parser.description
        assert all(action.help for action in parser._actions)


def test_overrides_may_follow_a_flag_and_unknown_flags_are_refused(capsys):
    parsed = parse_arguments(["sweep", "a=1", "--workers", "2", "b=2"])
    assert (parsed.overrides, parsed.workers) == (["a=1", "b=2"], 2)
    for arguments in (["sweep", "--worker", "2"], ["status", "a", "b"]):
        with pytest.raises(SystemExit):
            parse_arguments(arguments)
        assert "unrecognized arguments" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["--out", "--output"])
def test_each_flag_of_report_reaches_its_keyword(out, monkeypatch):
    calls = []
    monkeypatch.setattr("benchmarl.reporting.write_report", lambda *a, **k: calls.append((a, k)))
    flags = "--metric m --lower-is-better --score final --frames 3 --resamples 7"
    flags += " --layout names.yaml --plot entropy --plot kl --columns 2"
    main(["report", "a", *flags.split(), out, "there", "b"])
    keywords = {"metric": "m", "lower_is_better": True, "score": "final", "frames": 3}
    keywords |= {"layout": "names.yaml", "plots": ["entropy", "kl"], "columns": 2}
    assert calls == [
        (("a", "b"), keywords | {"resamples": 7, "output": "there", "reference": False})
    ]


def test_evaluate_passes_on_the_seed_the_episodes_and_the_tasks_settings(capsys):
    folder = trained(max_n_iters=1).folder_name
    expected = evaluate_checkpoint(folder, 3, seed=5, task_overrides={"package_mass": 1})
    capsys.readouterr()
    main(["evaluate", str(folder), "--episodes", "3", "seed=5", "task.package_mass=1"])
    returns = {group: values.numpy() for group, values in expected.returns.items()}
    assert capsys.readouterr().out.strip() == format_returns_with_intervals(returns)


def test_run_leaves_sys_argv_and_the_environment_as_they_were():
    before = list(sys.argv), dict(os.environ)
    main(["run", "algorithm=mappo", "task=games/bandit", "--cfg", "job"])
    assert (sys.argv, dict(os.environ)) == before


@pytest.mark.slow
def test_a_wheel_holds_everything_and_runs_outside_the_checkout(tmp_path):
    shutil.copytree(
        ROOT,
        "source",
        ignore=shutil.ignore_patterns(
            ".*", "*.egg-info", "build", "outputs", "multirun", "__pycache__"
        ),
    )
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    (wheel,) = Path("dist").iterdir()
    for folder, inside in (("benchmarl", "."), ("conf", "conf"), ("fine_tuned", "fine_tuned")):
        files = {
            Path("benchmarl", inside, path.relative_to(f"source/{folder}")).as_posix()
            for path in contents(f"source/{folder}")
        }
        assert files <= set(zipfile.ZipFile(wheel).namelist())
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    python(
        "site/bin/benchmarl",
        "run",
        *TINY_COMMAND,
        "experiment.run_name=job",
        env={"PYTHONPATH": str(tmp_path / "site")},
    )
    assert_same(outcome(trained().folder_name), outcome("job"))


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_trains_to_the_end_and_prints_its_final_return(example):
    printed = re.findall(r"^Final return.*?: +(-?\d+\.\d+)", python(example).stdout, re.MULTILINE)
    returns = list(map(float, printed))
    statuses = [Status.read(path.parent) for path in Path().rglob("status.yaml")]
    assert statuses
    for status in statuses:
        assert status.is_concluded and status.frames > 0
        (final_return,) = status.latest_returns.values()
        assert pytest.approx(final_return, abs=0.005) in returns


@pytest.mark.parametrize("command", ["evaluate", "resume"])
def test_only_the_checkpoint_is_called_required(command, capsys):
    with pytest.raises(SystemExit):
        main([command])
    assert capsys.readouterr().err.endswith("are required: checkpoint\n")
