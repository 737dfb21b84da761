"""What a sweep runs, skips, extends and refuses."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
import yaml

from benchmarl.algorithms import IddpgConfig, IqlConfig, MappoConfig
from benchmarl.benchmark import Benchmark, dispatch
from benchmarl.benchmark.jobs import deduplicate_jobs
from benchmarl.benchmark.pool import LocalPool
from benchmarl.cli.commands import main
from benchmarl.configuration import field_roles
from benchmarl.environments import from_vmas, task_config_registry
from benchmarl.errors import ConfigError
from benchmarl.experiment import ExperimentConfig
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import MlpConfig
from benchmarl.reporting import exports
from benchmarl.storage import run_identity
from benchmarl.storage.provenance_record import Provenance
from benchmarl.storage.status_files import Status
from support.helpers import TINY, assert_same, contents, outcome, python, trained
from support.sweeps import TEST, TOY, InProcessPool
from support.toys import Reach

BANDIT = ["algorithm=mappo", "task=games/bandit"]


@pytest.fixture(autouse=True)
def _without_figures(monkeypatch):
    monkeypatch.setattr(exports, "draw_figures", lambda *_: [])


def make_benchmark(algorithms, seeds=(0,), **config):
    task = task_config_registry["games/bandit"].get_from_yaml()
    config = ExperimentConfig(**{**TINY, **config})
    return Benchmark(algorithms, MlpConfig([8]), [task], seeds, config)


def get_folder_names(*arguments):
    """Return the folder name of each run that a sweep with these overrides would train."""
    jobs = list(compose_jobs([*BANDIT, *arguments]))
    for job in jobs:
        job.check(runs_here=True)
    return [job.name for job in jobs]


def test_a_repeat_skips_a_larger_budget_extends_and_only_new_runs_start(monkeypatch, capsys):
    monkeypatch.setattr("benchmarl.benchmark.sweep.LocalPool", InProcessPool)
    algorithms = [MappoConfig(), IqlConfig(), IddpgConfig()]
    first = make_benchmark(algorithms, max_n_iters=2).run(1, folder="é [1]")
    assert first.skipped == ["iddpg on games/bandit"]
    assert [(run.frames, run.error) for run in first.runs] == [(24, None)] * 2
    assert set(first.report.ranking) == {"mappo", "iql"}
    assert "Skipped: iddpg on games/bandit" in str(first.report)

    before = [contents(run.folder) for run in first.runs]
    again = make_benchmark(algorithms, max_n_iters=1, loggers=[], save_folder="é [1]").run()
    assert "2 finished, 0 to resume, 0 new" in capsys.readouterr().err
    assert [contents(run.folder) for run in again.runs] == before

    (first.runs[0].folder / "status.yaml").write_text("{")
    mended = make_benchmark(algorithms, max_n_iters=2, create_json=False).run(folder="é [1]")
    assert (mended.runs, mended.report.scores) == (first.runs, first.report.scores)

    Path("é [1]").rename("moved")
    longer = make_benchmark(algorithms, seeds=[0, 1]).run(1, folder="moved")
    assert "0 finished, 2 to resume, 2 new" in capsys.readouterr().err
    for run in longer.runs:
        alone = trained("games/bandit", run.label.split()[0], seed=run.seed)
        assert_same(outcome(alone.folder_name), outcome(run.folder))
        assert run.returns == pytest.approx(alone.results.last_evaluation.mean_returns)
        (seconds,) = run.folder.glob("*/evaluation_seconds.csv")
        assert [row.split(",")[0] for row in seconds.read_text().split()] == ["12", "36"]
    assert "Extended" not in str(longer.report)


@pytest.mark.parametrize(
    ("algorithm", "config", "unlike"),
    [
        ("iql", {"exploration_anneal_frames": None}, ["exploration"]),
        ("mappo", {"exploration_anneal_frames": None}, []),
        ("mappo", {"lr_schedule": "linear", "lr_end": 0.001}, ["lr_schedule"]),
        ("mappo", {"lr_schedule": "linear", "schedule_frames": 99}, []),
        (MappoConfig(entropy_schedule="cosine"), {}, ["entropy_schedule"]),
    ],
)
def test_an_extended_run_knows_what_its_first_budget_set(algorithm, config, unlike):
    for iterations in (1, 2):
        trained("games/bandit", algorithm, max_n_iters=iterations, run_name="run", **config)
        assert Status.read(Path("run")).unlike_fresh == (unlike if iterations == 2 else [])


def test_a_worker_process_gives_the_bits_of_a_plain_run_and_a_failure_sets_the_exit_status(
    monkeypatch, capsys
):
    monkeypatch.syspath_prepend(TEST)
    Path("trouble").touch()
    callbacks = "callbacks=[support.sweep_callbacks.Trouble]"
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["sweep", *BANDIT, *TOY, "seed=0,2", callbacks, "--workers", "1", "--folder", "out"])
    main(["status", "out"])
    assert capsys.readouterr().out.endswith("1 failed, 1 finished\n")
    (folder,) = Path("out").glob("*_seed2")
    alone = trained("games/bandit", seed=2, max_n_iters=6, evaluation_interval=24)
    assert_same(outcome(alone.folder_name)["json"], outcome(folder)["json"])


@pytest.mark.slow
def test_failures_are_recorded_the_rest_continue_and_a_repeat_tries_again(monkeypatch, capsys):
    monkeypatch.syspath_prepend(TEST)
    monkeypatch.setattr(dispatch, "MAX_WORKER_DEATHS", 2)
    command = ["sweep", *BANDIT, *TOY, "seed=0,1,2", "callbacks=[support.sweep_callbacks.Trouble]"]
    command += ["experiment.checkpoint_interval=24", "--workers", "1"]
    Path("trouble").touch()
    with pytest.raises(SystemExit, match=r"^1$"):
        main(command)
    main(["status"])
    printed = capsys.readouterr().out
    assert re.search(r"Failed: mappo on games/bandit, seed 0: .*ZeroDivisionError: in my", printed)
    assert re.search(r"Failed: mappo on games/bandit, seed 1: .*worker died 2 times", printed)
    assert printed.endswith("2 failed, 1 finished\n")
    assert "sweep_callbacks.py" in next(Path("sweep").glob("*seed0/log.txt")).read_text()
    Path("trouble").unlink()
    main(command)
    main(["status", "sweep"])
    assert "Failed" not in (printed := capsys.readouterr().out)
    assert printed.endswith("3 finished\n")


@pytest.mark.slow
@pytest.mark.draws_figures
def test_a_script_needs_no_main_guard_and_may_define_its_own_classes():
    Path("script.py").write_text(
        (TEST / "support" / "toys.py").read_text()
        + """
from benchmarl.algorithms import IppoConfig
from benchmarl.benchmark import Benchmark
from benchmarl.environments import from_vmas
from benchmarl.experiment import ExperimentConfig
from benchmarl.models import MlpConfig
from support.helpers import TINY
config = ExperimentConfig(**{**TINY, "compile": "always", "render": True})
Benchmark([IppoConfig()], MlpConfig([8]), [from_vmas(Reach, 8)], [0], config).run()
"""
    )
    printed = python("script.py")
    assert "runs eagerly" not in printed.stderr
    assert "Warning" not in printed.stderr
    page = Path("sweep/report.html").read_text()
    assert "data:video/mp4" in page
    assert "compiled True" in page
    assert Path("sweep/figures/task_vmas_reach_seconds.pdf").exists()


def test_a_run_is_identified_by_what_it_learns_from():
    (name,) = get_folder_names()
    assert name == "mappo_bandit_2387c3b061_seed0"  # Folders of earlier releases must be found.
    same = ["max_n_frames=1e4", "loggers=[]", "checkpoint_interval=5", "num_threads=2", "lr=5E-5"]
    assert get_folder_names(*(f"experiment.{setting}" for setting in same)) == [name]
    config = ExperimentConfig()
    task = task_config_registry["games/bandit"].get_from_yaml()
    job = dataclasses.replace(
        next(compose_jobs(BANDIT)), task=task, config=config, model_config=MlpConfig()
    )
    assert job.name == name
    others = get_folder_names(
        "experiment.lr=1e-3,1e-2", "model=layers/mlp,layers/gru", "seed=range(0,2)"
    )
    others += get_folder_names("task.n_agents=3,4", "model.num_cells=[8],[8,8]")
    others += get_folder_names("experiment.evaluation_episodes=3") + get_folder_names(
        "algorithm.lmbda=0.5"
    )
    others += get_folder_names("callbacks=[benchmarl.experiment.Callback]")
    assert len({name, *others}) == 1 + 8 + 4 + 3
    assert all(map(field_roles.is_runtime_only, field_roles.NOT_IDENTIFYING))

    older = yaml.safe_load(yaml.dump(job.saved))
    del older["experiment"]["fields"]["lr_schedule"], older["model"]["fields"]["norm_kwargs"]
    assert run_identity.get_non_default_settings(older) == run_identity.get_non_default_settings(
        job.saved
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["algorithm=mappo,qmux"], "Did you mean qmix"),
        (["experiment.lr=0.1,-1"], "experiment.lr is -1"),
        (
            ["algorithm=mappo,qmix", "algorithm.lmbda=0.5"],
            "With algorithm=qmix: There is no key 'algorithm.lmbda'",
        ),
        (["seed=0,x"], "seed is 'x'"),
        (["seed=range(0,0)"], "no value"),
        (["experiment.lr=interval(0,1)"], "does not list its values"),
        (["experiment.compile=never,always"], "differ only in experiment.compile"),
        (["experiment.restore_file=x"], "finds each run's checkpoint itself"),
        (["experiment.max_n_iters=0"], "0 frames"),
        (["algorithm=qmix", "task=games/meeting"], "has no run"),
        (["--workers", "0"], "at least 1"),
        (["--ray-address", "local"], "not HOST:PORT"),
        (["--ray-address", ""], "not HOST:PORT"),
        (["--folder", __file__], "is a file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, cause):
    given = {argument.partition("=")[0] for argument in arguments}
    with pytest.raises(SystemExit, match=cause):
        main(["sweep", *(a for a in BANDIT if a.partition("=")[0] not in given), *arguments])
    assert not list(Path().iterdir())


def test_values_that_are_not_plain_data_tell_runs_apart_or_are_refused():
    def jobs(*goals):
        base = next(compose_jobs(BANDIT))
        return [dataclasses.replace(base, task=from_vmas(Reach, goal=goal)) for goal in goals]

    goals = torch.zeros(2), torch.ones(2), {1, 2}, {1}, min, max
    assert len(deduplicate_jobs(jobs(*goals))) == len(goals)
    assert jobs(torch.zeros(2))[0].name == jobs(torch.zeros(2))[0].name
    for alike in [(lambda: 1, lambda: 2), (type("Same", (), {}), type("Same", (), {}))]:
        with pytest.raises(ConfigError, match=r"different objects as task\.goal"):
            deduplicate_jobs(jobs(*alike))


def test_a_config_that_cannot_reach_a_worker_is_refused():
    with open(__file__, "rb", buffering=0) as file, pytest.raises(ConfigError, match="sent to a"):
        make_benchmark([MappoConfig()], wandb_extra_kwargs={"file": file}).run()


@pytest.mark.parametrize(
    ("overrides", "workers", "share", "gpus"),
    [
        ([], None, None, [None] * 8),
        (["experiment.num_threads=3"], 5, None, [None] * 2),
        (["experiment.train_device=cuda"], None, None, ["4", "6"]),
        (["experiment.train_device=cuda"], None, 0.5, ["4", "6"] * 2),
        (["experiment.train_device=cuda"], 3, None, ["4", "6", "4"]),
        (["experiment.train_device=cuda:1"], None, None, [None]),
    ],
)
def test_workers_share_8_cores_and_2_gpus(monkeypatch, overrides, workers, share, gpus):
    monkeypatch.setattr("loky.cpu_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    pool = LocalPool(list(compose_jobs([*BANDIT, "seed=range(0,9)", *overrides])), workers, share)
    assert [pool._get_environment(i).get("CUDA_VISIBLE_DEVICES") for i in range(pool.size)] == gpus


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_hydras_launchers_give_the_bits_of_a_plain_run(launcher):
    Path("mine.py").write_text("import os; open(f'imported.{os.getpid()}', 'w').close()")
    python(
        *("-m", "benchmarl", "run", "-m", *BANDIT, *TOY, f"hydra/launcher={launcher}", "seed=0,1"),
        "experiment.run_name=job${seed}",
        "--import=mine",
    )
    assert len(list(Path().glob("imported.*"))) > 1
    alone = trained("games/bandit", seed=1, max_n_iters=6, evaluation_interval=24)
    assert_same(outcome(alone.folder_name)["json"], outcome("job1")["json"])
    command = Provenance.read(Path("job1")).starts[0].command
    assert command.startswith("benchmarl run algorithm=")
    assert " seed=1 " in command
    assert command.endswith(" --import=mine")


@pytest.mark.slow
def test_a_sweeper_is_given_the_final_return_also_of_a_run_that_had_ended():
    Path("returned.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Print(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        print(job_return.return_value, file=open('returned', 'a'), flush=True)\n"
    )
    for _ in range(2):
        python(
            *("-m", "benchmarl", "run", "-m", *BANDIT, *TOY, "experiment.gamma=0.5,0.9"),
            "+hydra.callbacks.print._target_=returned.Print",
            "experiment.run_name=trial${hydra:job.num}",
        )
    finals = [Status.read(Path(f"trial{i}")).latest_returns["agents"] for i in (0, 1)]
    assert list(map(float, Path("returned").read_text().split())) == pytest.approx(finals * 2)


def test_a_finished_run_without_checkpoints_is_stale_once_its_code_has_changed(monkeypatch):
    class Scaled(Reach):
        scale = 1.0

    def sweep():
        config = ExperimentConfig(**{**TINY, "max_n_iters": 1, "checkpoint_at_end": False})
        tasks = [from_vmas(Scaled, max_steps=2)]
        Benchmark([MappoConfig()], MlpConfig([8]), tasks, [0], config).run(folder="out")

    monkeypatch.setattr("benchmarl.benchmark.sweep.LocalPool", InProcessPool)
    sweep()
    assert not list(Path("out").rglob("checkpoint_*.pt"))
    Scaled.scale = 2.0
    with pytest.raises(ConfigError, match=r"Scaled\.scale has changed"):
        sweep()
