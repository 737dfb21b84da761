"""The dispatcher, with workers whose results are scripted, and a worker in this process."""

import pickle
import signal
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarl.benchmark import dispatch, worker
from benchmarl.benchmark.progress import SweepProgress
from benchmarl.benchmark.worker import Attempt, AttemptResult
from benchmarl.experiment import Callback
from benchmarl.hydra_config import compose_jobs
from benchmarl.storage.run_folder import RunFolder
from benchmarl.storage.status_files import PLAN, Status
from support.sweeps import TOY

FINISHED, DIED = AttemptResult("finished"), RuntimeError("killed")


class ScriptedPool:
    """One worker whose attempts end, in turn, with the given results, errors or functions."""

    def __init__(self, *script):
        self.size, self.memory_shares = 1, {"cpu": 1.0, "cuda": 1.0}
        self.script, self.submitted, self.is_closed = list(script), [], False

    def submit(self, job, group):
        self.submitted.append("".join(attempt.folder.name for attempt in group.attempts))
        future, step = Future(), self.script.pop(0)
        if isinstance(step, Exception):
            future.set_exception(step)
        else:
            future.set_result([step(each) if callable(step) else step for each in group.attempts])
        return future

    def close(self):
        self.is_closed = True


def dispatch_jobs(pool, names="ab", together=None, needs_gpu=False):
    """Return the errors of the jobs with these names. Those in capitals are of another kind."""
    alike = {"budget": 10, "startup_messages": ["Known."], "needs_gpu": needs_gpu}
    alike |= {"pause_at": None, "is_quiet": False}
    jobs = [SimpleNamespace(name=name, kind=name.isupper(), **alike) for name in names]
    with SweepProgress(Path(), jobs) as progress:
        dispatcher = dispatch.Dispatcher(Path.cwd(), pool, progress, together)
        dispatcher.run(jobs, dict.fromkeys(names, b""))
    return dispatcher.errors


def test_a_job_is_retried_first_until_five_workers_have_died():
    pool = ScriptedPool(*[DIED] * 5, FINISHED)
    errors = dispatch_jobs(pool)
    assert (pool.submitted, pool.is_closed) == (list("aaaaab"), True)
    assert errors == {"a": Status.read(Path("a")).error}
    assert "died 5 times" in errors["a"]


def test_a_new_checkpoint_restarts_the_count_of_deaths():
    def save(attempt):
        (attempt.folder / "checkpoints").mkdir(parents=True)
        RunFolder(attempt.folder).checkpoint_path(5).touch()
        return AttemptResult("stopped")

    assert not dispatch_jobs(ScriptedPool(*[DIED] * 4, save, *[DIED] * 4, FINISHED, FINISHED))


def test_a_group_has_jobs_of_one_kind_and_by_default_only_a_gpu_has_groups():
    def list_groups(workers, **options):
        pool = ScriptedPool(*[FINISHED] * 6)
        pool.size = workers
        assert not dispatch_jobs(pool, "aBcdEf", **options)
        return pool.submitted

    assert list_groups(1, together=3) == ["acd", "BE", "f"]
    assert list_groups(1) == list_groups(1, together=1, needs_gpu=True) == list("aBcdEf")
    assert list_groups(1, needs_gpu=True) == ["acdf", "BE"]
    assert list_groups(3, needs_gpu=True) == ["ac", "BE", "df"]


def test_a_group_that_keeps_dying_is_halved_until_only_the_culprit_fails():
    class Pool(ScriptedPool):
        def submit(self, job, group):
            has_culprit = any(attempt.folder.name == "c" for attempt in group.attempts)
            self.script = [DIED if has_culprit else FINISHED]
            return super().submit(job, group)

    pool = Pool()
    assert list(dispatch_jobs(pool, "abcd", together=4)) == ["c"]
    assert pool.submitted == ["abcd", "abcd", "ab", "cd", *"cccccd"]


def test_runs_that_a_worker_sends_back_form_groups_of_the_size_that_it_names():
    def admit_two(attempt):
        return (
            FINISHED if attempt.folder.name in "ab" else AttemptResult("stopped", max_group_size=2)
        )

    pool = ScriptedPool(admit_two, FINISHED, FINISHED)
    assert not dispatch_jobs(pool, "abcde", needs_gpu=True)
    assert pool.submitted == ["abcde", "cd", "e"]


def test_a_locked_run_waits_behind_the_others_and_each_message_is_printed_once(monkeypatch, capsys):
    monkeypatch.setattr(dispatch, "SECONDS_BEFORE_RETRYING_LOCK", 0)
    warned = AttemptResult("finished", messages=["Careful.", "Known."])
    pool = ScriptedPool(AttemptResult("in use"), warned, warned)
    assert not dispatch_jobs(pool)
    assert pool.submitted == list("aba")
    printed = capsys.readouterr().err
    counts = [printed.count(text) for text in ("is training a", "Careful.", "Known.")]
    assert counts == [1, 1, 0]


def test_a_signal_starts_no_further_run_and_exits(capsys):
    def terminate(attempt):
        signal.raise_signal(signal.SIGTERM)
        return AttemptResult("stopped")

    pool = ScriptedPool(terminate)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        dispatch_jobs(pool)
    assert (pool.submitted, pool.is_closed) == (["a"], True)
    assert "Runs are saved" in capsys.readouterr().err
    assert not list(Path().glob(".stop_*"))


class Interrupt(Callback):
    """Stops the run in its second iteration, and fails it in its fourth."""

    def on_batch_collected(self, batch):
        if self.experiment.n_iters_performed == 1:
            Path("stop").touch()
        if self.experiment.n_iters_performed == 3:
            raise ZeroDivisionError("in my callback")


def test_a_worker_saves_at_the_stop_file_and_turns_an_error_into_a_result():
    (job,) = compose_jobs(["algorithm=mappo", "task=games/bandit", *TOY])
    job.callbacks = [(Interrupt, {})]
    folder = Path("run").resolve()
    attempt = Attempt(pickle.dumps(job), folder, job.budget, Path("stop"), Path.cwd())
    assert "a folder that all machines share" in worker.run_attempt(attempt).error

    Path(PLAN).touch()
    assert worker.run_attempt(attempt).state == "stopped"
    assert list(RunFolder(folder).checkpoints()) == [24]

    Path("stop").unlink()
    result = worker.run_attempt(attempt)
    assert result == AttemptResult("failed", "ZeroDivisionError: in my callback", messages=[])
    assert "Traceback" in (folder / worker.LOG).read_text()
