"""A run in a group has the bits that it has alone, whatever the others do."""

import functools
import itertools
import os
import signal
import sys
import warnings
from pathlib import Path

import cloudpickle
import pytest
import torch

from benchmarl.algorithms import (
    FacmacConfig,
    HasacConfig,
    IppoConfig,
    IqlConfig,
    MappoLagrangianConfig,
    MasacConfig,
    Matd3Config,
    SableConfig,
    WqmixConfig,
)
from benchmarl.benchmark import Benchmark, group, worker
from benchmarl.benchmark.group_size import count_runs_that_fit
from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.process_state import ProcessState
from benchmarl.benchmark.sweep import sweep
from benchmarl.cli.commands import main
from benchmarl.compilation.backends.cpu.routine import NativeRoutine
from benchmarl.compilation.backends.cuda.routine import CudaRoutine
from benchmarl.cuda_flags import use_cuda_flags, use_tf32
from benchmarl.environments import GamesTask, from_vmas
from benchmarl.errors import ConfigError
from benchmarl.experiment import Callback, ExperimentConfig
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import CommunicationConfig, MlpConfig
from benchmarl.storage.run_folder import RunFolder
from benchmarl.storage.status_files import Status, SweepPlan
from support.emulated_cuda import emulate_on_cpu
from support.helpers import TINY, assert_same, outcome
from support.simulated_gpu import needs_gpu, run_tests_on_simulated_gpu
from support.sweeps import TOY, InProcessPool, held_workers, start, wait_for
from support.tiers import parametrize_tiered
from support.toys import Countdown, Reach

# What the runs do is noted in a file, since a global list would make them train alone.
EVENTS = Path("events")
COMPILED = [*TOY, "task.max_steps=8", "experiment.compile=always"]


@pytest.fixture(autouse=True)
def _in_this_process_without_a_report(monkeypatch):
    monkeypatch.setattr("benchmarl.benchmark.sweep.LocalPool", InProcessPool)
    monkeypatch.setattr("benchmarl.benchmark.sweep._write_report", lambda path: None)
    monkeypatch.setattr(worker, "_unrestorable_changes", [])


class Note(Callback):
    """Notes the order of the iterations, and prints each to the run's log."""

    def on_batch_collected(self, batch):
        with open("events", "a") as file:
            file.write(str(self.experiment.seed))
        print(f"This is seed {self.experiment.seed}.")


def make_job(seed, *callbacks, task=None, algorithm=None, model=None, **fields):
    config = ExperimentConfig(**TINY | {"max_n_iters": 2} | fields)
    task, model = task or GamesTask.MEETING.get_from_yaml(), model or MlpConfig([8])
    hooks = [(callback, {}) for callback in (Note, *callbacks)]
    return Job(task, algorithm or IppoConfig(), model, seed, config, MlpConfig([8]), hooks)


def train(jobs, together, folder="out"):
    """Return the runs' results, and the seeds in the order of their iterations."""
    EVENTS.write_text("")
    return sweep(jobs, folder, 1, None, None, together).runs, EVENTS.read_text()


def assert_equal_alone(jobs, runs):
    for alone, run in zip(train(jobs, 1, "alone")[0], runs, strict=True):
        assert_same(outcome(alone.folder), outcome(run.folder))


def attempt_together(jobs, memory_shares=None):
    """Return the results of one group, without the sweep that would try its runs again."""
    SweepPlan().write(Path())
    attempts = []
    for job in jobs:
        job.check(runs_here=True)
        assert job.code  # The sweep sends it along.
        folder, pickled = Path(job.name).resolve(), cloudpickle.dumps(job)
        attempts.append(worker.Attempt(pickled, folder, job.budget, Path("stop"), Path.cwd()))
    return group.run_group(group.Group(attempts, memory_shares))


def test_runs_that_differ_in_seed_and_real_values_take_turns_and_keep_their_bits_and_logs():
    jobs = [make_job(0), make_job(1, lr=0.1, gamma=0.5, algorithm=IppoConfig(entropy_coef=1))]
    runs, order = train(jobs, 2)
    assert order == "0101"
    for run in runs:
        lines = (run.folder / worker.LOG).read_text().splitlines()
        assert [line for line in lines if "This is" in line] == [f"This is seed {run.seed}."] * 2
    assert_equal_alone(jobs, runs)


@pytest.mark.slow
@parametrize_tiered(
    "config",
    [WqmixConfig, FacmacConfig, HasacConfig],
    fast=[HasacConfig],
    rest=pytest.mark.exhaustive,
)
def test_compiled_off_policy_runs_keep_their_bits(config):
    game = GamesTask.MASKED if config is WqmixConfig else GamesTask.MEETING
    fields = {"compile": "always", "off_policy_n_optimizer_steps": 7}
    jobs = [make_job(s, task=game.get_from_yaml(), algorithm=config(), **fields) for s in (0, 1)]
    runs, order = train(jobs, 2)
    assert order == "0101"
    assert_equal_alone(jobs, runs)


@pytest.mark.slow
def test_sable_and_communication_keep_their_bits_in_a_group():
    model = CommunicationConfig(hidden_size=8, encoder_num_cells=[])
    jobs = [make_job(seed, algorithm=SableConfig(embed_dim=8), model=model) for seed in (0, 1)]
    runs, order = train(jobs, 2)
    assert order == "0101"
    assert_equal_alone(jobs, runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        MappoLagrangianConfig(),
        MasacConfig(cql_weight=1),
        pytest.param(Matd3Config(bc_weight=0.4), marks=pytest.mark.exhaustive),
    ],
    ids=["lagrangian", "cql", "td3_bc"],
)
def test_runs_with_a_budget_or_an_offline_term_keep_their_bits_in_a_group(algorithm):
    settings = {"cost": {"info": "optimal", "budget": 0}, "compile": "always"}
    jobs = [make_job(seed, algorithm=algorithm, **settings) for seed in (0, 1)]
    runs, order = train(jobs, 2)
    assert order == "0101"
    assert_equal_alone(jobs, runs)


def test_other_differences_keep_runs_apart():
    others = {"on_policy_minibatch_size": 4}, {"num_threads": 2}, {"compile": "never"}
    jobs = [make_job(0), *(make_job(0, **fields) for fields in others), make_job(0, Mishaps)]
    assert len({job.kind for job in jobs}) == len(jobs)


class Mishaps(Callback):
    """Makes seed 0 diverge, and stops seed 1 early."""

    def on_batch_collected(self, batch):
        if self.experiment.seed == 0:
            batch["next", "agents", "reward"].fill_(torch.nan)
        if self.experiment.seed == 1:
            self.experiment.stop()


def test_a_run_that_diverges_or_stops_early_leaves_the_others_as_they_are():
    jobs = [make_job(seed, Mishaps) for seed in range(3)]
    runs, order = train(jobs, 3)
    assert (order, [run.frames for run in runs]) == ("0122", [12, 12, 24])
    assert [run.error is None for run in runs] == [False, True, True]
    assert_equal_alone(jobs[2:], runs[2:])


class StopFile(Callback):
    def on_batch_collected(self, batch):
        if (self.experiment.seed, self.experiment.n_iters_performed) == (1, 0):
            Path("stop").touch()


@pytest.mark.slow
def test_the_stop_file_saves_each_run_which_then_resumes_alone_or_in_another_group():
    jobs = [make_job(seed, StopFile) for seed in range(3)]
    assert [result.state for result in attempt_together(jobs)] == ["stopped"] * 3
    assert [list(RunFolder(Path(job.name)).checkpoints()) for job in jobs] == [[12], [12], []]
    runs = [*train(jobs[:1], 1, ".")[0], *train(jobs[1:], 2, ".")[0]]
    assert EVENTS.read_text() == "122"
    assert_equal_alone(jobs[:2], runs[:2])


LEVEL = 0
IDS = itertools.count()
LARGE = torch.zeros(2**20 + 1)


@functools.cache
def draw_bonus():
    return torch.rand(())


class RaisesLevel(Callback):
    """From its second iteration on, seed 0 changes a global that all seeds read."""

    def on_batch_collected(self, batch):
        global LEVEL
        LEVEL += self.experiment.seed == 0 and self.experiment.n_iters_performed > 0
        batch["next", "agents", "reward"].add_(LEVEL)


class CachesBonus(Callback):
    def on_batch_collected(self, batch):
        batch["next", "agents", "reward"].add_(draw_bonus())


class ReadsLargeArray(Callback):
    def on_batch_collected(self, batch):
        batch["next", "agents", "reward"].add_(LARGE[0])


class HandlesSignal(Callback):
    def on_setup(self):
        signal.signal(signal.SIGWINCH, signal.getsignal(signal.SIGWINCH))


@pytest.mark.parametrize(
    ("callback", "order", "reason"),
    [
        (RaisesLevel, "010011", "it has changed test_group.LEVEL"),
        *(
            pytest.param(callback, "000111", reason, marks=pytest.mark.slow)
            for callback, reason in [
                (CachesBonus, "it has changed the cache of test_group.draw_bonus"),
                (ReadsLargeArray, "changes to test_group.LARGE (a large array) cannot be watched"),
                (HandlesSignal, "it needs the main thread"),
            ]
        ),
    ],
)
def test_a_run_that_cannot_share_a_process_trains_alone_and_says_why(
    callback, order, reason, capsys
):
    jobs = [make_job(seed, callback, max_n_iters=3) for seed in range(2)]
    runs, found = train(jobs, 2)
    assert found == order
    assert f"trains alone, not together with others, because {reason}" in capsys.readouterr().err
    assert (LEVEL, draw_bonus.cache_info().currsize) == (0, 0)
    assert_equal_alone(jobs, runs)


class TakesId(Callback):
    def on_batch_collected(self, batch):
        if self.experiment.seed == 1:
            next(IDS)


def test_after_a_change_that_cannot_be_reset_the_others_neither_train_nor_save():
    jobs = [make_job(seed, TakesId) for seed in range(3)]
    results = attempt_together(jobs)
    assert [each.state for each in results] == ["stopped", "finished", "stopped"]
    assert all(each.needs_new_worker for each in results)
    assert "IDS, which cannot be reset" in results[0].messages[0]
    assert (EVENTS.read_text(), RunFolder(Path(jobs[0].name)).checkpoints()) == ("011", {})


@pytest.mark.slow
def test_each_run_has_its_own_copy_of_a_scripts_classes():
    class Curriculum(Reach):
        level = 0

        def reward(self, agent):
            Curriculum.level += 1
            return super().reward(agent) * Curriculum.level

    jobs = [make_job(seed, task=from_vmas(Curriculum, 8)) for seed in range(2)]
    runs, order = train(jobs, 2)
    assert (order, Curriculum.level) == ("0101", 0)
    assert_equal_alone(jobs[1:], runs[1:])


class FillsGpu(Callback):
    def on_setup(self):
        if self.experiment.seed == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")


class Exits(Callback):
    def on_batch_collected(self, batch):
        if self.experiment.seed == 0:
            sys.exit(0)


@pytest.mark.parametrize("size", [1, 2])
def test_a_run_that_calls_sys_exit_fails_and_says_so(size):
    first, *others = attempt_together([make_job(i, Exits, max_n_iters=1) for i in range(size)])
    assert (first.state, first.error) == ("failed", "Its code called sys.exit(0).")
    assert all(each.state == "finished" for each in others)


def test_a_run_that_runs_out_of_memory_is_sent_back_and_has_not_failed():
    jobs = [make_job(seed, FillsGpu, max_n_iters=1) for seed in range(3)]
    results = [(each.state, each.max_group_size) for each in attempt_together(jobs)]
    assert results == [("finished", None), ("finished", None), ("stopped", 1)]
    assert Status.read_or_failed(Path(jobs[2].name)).error is None


@pytest.mark.parametrize(
    ("estimates", "capacities", "count"),
    [
        ({"cuda": 484e6}, {"cuda": 24e9, "cpu": 64e9}, 20),  # (24 - 1) / (2 * 0.484 + 0.15)
        ({"cuda": 484e6, "cpu": 2975e6}, {"cuda": 24e9, "cpu": 64e9}, 10),  # (64 - 2) / 6
        ({"cuda": 1e6}, {"cuda": 80e9, "cpu": 64e9}, 256),
        ({"cuda": 20e9}, {"cuda": 24e9, "cpu": 64e9}, 1),
    ],
)
def test_the_default_size_fills_the_card_or_the_main_memory(estimates, capacities, count):
    assert count_runs_that_fit(estimates, capacities) == count


def test_only_as_many_runs_start_as_the_first_runs_estimates_allow(monkeypatch):
    # This is room for three runs that need nothing, and so for two of these.
    monkeypatch.setattr(group, "get_free_memory", lambda place: (2 * 2.15e9, ""))
    jobs = [make_job(seed, max_n_iters=1) for seed in range(3)]
    results = attempt_together(jobs, {"cpu": 0.5})
    assert [each.max_group_size for each in results] == [None, None, 2]
    assert EVENTS.read_text() == "01"


def test_the_state_of_the_process_is_put_back_whole():
    def read():
        flags = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
        modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
        modes += torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.deterministic
        return torch.rand(()).item(), flags, modes, os.getcwd(), sys.stdout, [*warnings.filters]

    state = ProcessState()
    saved, modes, before = state.get_state(), state.get_numeric_modes(), read()
    try:
        with use_cuda_flags(["cuda"]), use_tf32(True):
            on_gpu, expected = state.get_state(), read()
        state.set_state(on_gpu)
        assert read() == expected != before
        assert state.get_numeric_modes() != modes
        torch.set_default_dtype(torch.float64)
        warnings.simplefilter("error")
        os.chdir("..")
        sys.stdout = None
    finally:
        state.set_state(saved)
    assert (read(), state.get_numeric_modes()) == (before, modes)


def test_the_option_is_checked_and_reaches_the_sweep(capsys):
    task, config = GamesTask.MEETING.get_from_yaml(), ExperimentConfig(**TINY)
    with pytest.raises(ConfigError, match="together is 0"):
        Benchmark([IppoConfig()], None, [task], [0], config).run(together=0)
    grid = ["algorithm=ippo", "task=games/bandit", "seed=0,1", *TOY, "experiment.max_n_iters=1"]
    main(["sweep", *grid, "--together", "2"])
    assert "2 new, in groups of up to 2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["wandb", "mlflow"])
def test_each_run_of_a_group_has_its_own_tracker(logger):
    runs, order = train([make_job(seed, loggers=["csv", logger]) for seed in range(2)], 2)
    assert order == "0101"
    for run in runs:
        name = "train/agents/loss_objective"
        expected = [v for _, v in outcome(run.folder)["csv"][name.replace("/", "_")]]
        if logger == "wandb":
            from benchmarl.monitoring.wandb_tracker import read_history

            (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
            logged = [row[name] for row in read_history(file) if name in row]
        else:
            from mlflow import MlflowClient

            client = MlflowClient(f"sqlite:///{run.folder / 'mlflow.db'}")
            (found,) = client.search_runs([e.experiment_id for e in client.search_experiments()])
            history = client.get_metric_history(found.info.run_id, name.replace("/", "_"))
            logged = [metric.value for metric in history]
        assert logged == expected


@pytest.mark.slow
def test_a_run_that_takes_wandbs_global_run_trains_alone(capsys):
    fields = {"loggers": ["wandb"], "wandb_extra_kwargs": {"reinit": "finish_previous"}}
    _, order = train([make_job(seed, **fields) for seed in range(2)], 2)
    assert order == "0011"
    assert "it has changed wandb.run" in capsys.readouterr().err


@pytest.fixture
def launches(monkeypatch):
    """Give the CPU's routines signatures, and list the number of runs in each launch."""
    sizes = []

    def run_together(cls, work):
        sizes.append(len(work))
        return [routine.run(first, end) for routine, first, end in reversed(work)][::-1]

    signature = property(lambda routine: tuple(map(type, routine.actions)))
    monkeypatch.setattr(NativeRoutine, "signature", signature)
    monkeypatch.setattr(NativeRoutine, "run_together", classmethod(run_together))
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["mappo", "masac"])
def test_a_seed_in_a_group_of_8_that_parks_equals_that_seed_alone(algorithm, launches):
    grid = [f"algorithm={algorithm}", "task=vmas/balance", "seed=range(0,8)", *COMPILED]
    jobs = list(compose_jobs(grid))
    runs, _ = train(jobs, 8)
    assert launches.count(8) >= 10  # At least five rollouts, and five iterations' updates.
    assert_equal_alone(jobs[::7], runs[::7])


@pytest.mark.slow
def test_runs_whose_episodes_end_and_guards_fail_at_other_times_keep_their_bits(launches):
    class Branches(Countdown):
        def reward(self, agent):
            is_rare = (self.left == 1).all()
            return super().reward(agent) * (2 if is_rare else 1)

    fields = {"compile": "always", "max_n_iters": 12}
    jobs = [make_job(seed, task=from_vmas(Branches, 8), **fields) for seed in range(3)]
    runs, _ = train(jobs, 3)
    assert {2, 3} <= set(launches)
    states = [outcome(run.folder)["checkpoint"] for run in runs]
    assert len({state["collector"]["compiler"]["counts"][1] for state in states}) > 1
    assert_equal_alone(jobs, runs)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["mappo", "masac"])
def test_a_group_of_8_that_is_killed_and_interrupted_ends_with_the_same_bits(algorithm):
    grid = [f"algorithm={algorithm}", "task=vmas/balance", *COMPILED]
    grid += ["callbacks=[support.sweep_callbacks.ParkingGate]", "experiment.checkpoint_interval=24"]
    command = [*grid, "seed=range(0,8)", "--folder=out", "--workers=1"]
    gates = [Path("gate_4_3"), Path("gate_4_4")]
    for gate in gates:
        gate.touch()
    first = start(*command, "--together=8")
    wait_for(held_workers, first)[0].kill()
    gates[0].unlink()
    wait_for(lambda: "has lost its worker" in Path("sweep.log").read_text(), first)
    wait_for(held_workers, first)
    os.killpg(first.pid, signal.SIGINT)
    wait_for(lambda: list(Path("out").glob(".stop_*")), first)
    gates[1].unlink()
    assert first.wait() == 130
    saved = [max(RunFolder(folder).checkpoints()) for folder in Path("out").glob("*_seed?")]
    assert saved == [60] * 8

    assert start(*command, "--together=7").wait() == 0, Path("sweep.log").read_text()
    assert start(*grid, "seed=0,4,7", "--folder=alone", "--workers=1").wait() == 0
    for folder in (folders := list(Path("alone").glob("*_seed?"))):
        assert_same(outcome(folder), outcome(Path("out", folder.name)))
    assert len(folders) == 3


@pytest.mark.slow
def test_a_run_that_kills_its_worker_fails_alone():
    Path("trouble").touch()
    grid = ["algorithm=ippo", "task=games/bandit", "seed=0,1,2", *TOY]
    trouble = "callbacks=[support.sweep_callbacks.Trouble]"
    assert start(*grid, trouble, "--folder=out", "--workers=1", "--together=3").wait() == 1
    statuses = [Status.read(folder) for folder in sorted(Path("out").glob("*_seed?"))]
    assert "in my callback" in statuses[0].error
    assert "died 5 times" in statuses[1].error
    assert (statuses[2].error, statuses[2].is_concluded) == (None, True)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [IppoConfig, IqlConfig])
def test_with_the_cuda_back_end_a_group_shares_its_launches(algorithm, monkeypatch):
    driver, sizes, run_together = emulate_on_cpu(monkeypatch), [], CudaRoutine.run_together

    def count_and_run(work):
        if max(end - first for _, first, end in work) > 1:
            sizes.append(len(work))
        return run_together(work)

    monkeypatch.setattr(CudaRoutine, "run_together", staticmethod(count_and_run))
    fields = {"task": from_vmas(Countdown, 8), "compile": "always", "max_n_iters": 5}
    jobs = [
        make_job(seed, algorithm=algorithm(), lr=0.01 * (seed + 1), gamma=0.9 - seed / 10, **fields)
        for seed in range(3)
    ]
    runs, _ = train(jobs, 3)
    assert driver.most_replicas == 3
    assert sizes.count(3) >= 6  # At least three rollouts, and three iterations' updates.
    assert_equal_alone(jobs[1:], runs[1:])


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize("compile", ["never", "always"])
def test_on_a_gpu_runs_form_a_group_by_default_and_keep_their_bits(compile):
    fields = {"device": "cuda", "compile": compile, "max_n_iters": 3}
    fields["task"] = from_vmas(Countdown, 8)
    jobs = [make_job(seed, lr=0.01 * (seed + 1), **fields) for seed in range(3)]
    runs, order = train(jobs, None)
    assert [sorted(order[i : i + 3]) for i in (0, 3, 6)] == [list("012")] * 3
    assert_equal_alone(jobs[::2], runs[::2])


@pytest.mark.slow
@needs_gpu
def test_on_a_gpu_a_run_whose_kernel_asserts_fails_alone():
    grid = ["algorithm=ippo", "task=games/bandit", "seed=0,1,2", *TOY, "experiment.device=cuda"]
    trouble = "callbacks=[support.sweep_callbacks.IndexesOutOfRange]"
    assert start(*grid, trouble, "--folder=out", "--workers=1").wait() == 1
    statuses = [Status.read(folder) for folder in sorted(Path("out").glob("*_seed?"))]
    assert "device-side assert" in statuses[1].error
    assert [(each.error, each.is_concluded) for each in statuses[::2]] == [(None, True)] * 2


@pytest.mark.slow
def test_groups_work_on_the_simulated_device():
    run_tests_on_simulated_gpu(__file__, "-m", "slow", "-k", "on_a_gpu")
