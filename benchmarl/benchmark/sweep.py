"""Runs a sweep: checks the jobs, trains those that its folder lacks, and writes the report."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Sequence
from pathlib import Path

import cloudpickle

from benchmarl.benchmark.cluster import Cluster
from benchmarl.benchmark.dispatch import Dispatcher, WorkerPool
from benchmarl.benchmark.jobs import Job, deduplicate_jobs
from benchmarl.benchmark.pool import LocalPool
from benchmarl.benchmark.progress import SweepProgress
from benchmarl.benchmark.stale import handle_stale_runs
from benchmarl.collective import refuse_under_torchrun
from benchmarl.configuration.fields import PathLike, check_value
from benchmarl.configuration.limits import check_run_count
from benchmarl.environments import TaskClass
from benchmarl.errors import ConfigError, DownloadError, RecordError
from benchmarl.formatting import format_count, log_message
from benchmarl.reporting.report import Report, write_sweep_report
from benchmarl.reporting.status import format_findings
from benchmarl.storage.lock import make_sweep_lock
from benchmarl.storage.status_files import PLAN, Finding, Status, SweepPlan, has_keys, label_runs


@dataclasses.dataclass
class RunResult:
    """The result of one run of a sweep.

    Attributes:
        label: The algorithm and the task, with the settings that set this run apart.
        seed: The run's seed.
        folder: The run's folder.
        frames: The frames that it has trained for.
        returns: Each group's mean return in the final evaluation, or else in training.
        error: Why the run failed, or None.
        main_metric: The name of the metric by which the task is judged, such as "win_rate".
        score: Its mean, from the same episodes as `returns`, or None if there is none yet.
        findings: What the run's health checks have found.
    """

    label: str
    seed: int
    folder: Path
    frames: int
    returns: dict[str, float]
    error: str | None
    main_metric: str
    score: float | None
    findings: list[Finding] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class SweepResults:
    """The results of a sweep.

    Attributes:
        folder: The sweep's folder.
        runs: One result for each run that this sweep asked for.
        skipped: The pairs of an algorithm and a task that have no action type in common, or whose
            task needs a download that has failed.
        report: The report on the whole folder, or None if no run has been evaluated.
    """

    folder: Path
    runs: list[RunResult]
    skipped: list[str]
    report: Report | None

    @property
    def failed(self) -> list[RunResult]:
        """The runs that ended with an error."""
        return [run for run in self.runs if run.error is not None]


@dataclasses.dataclass
class WorkerOptions:
    """Where runs train, and how many at a time. `Benchmark.run` documents each option."""

    workers: int | None = None
    ray_address: str | None = None
    gpus_per_run: float | None = None
    together: int | None = None

    def __post_init__(self) -> None:
        self.workers = check_value("workers", self.workers, int | None, {"at_least": 1})
        self.together = check_value("together", self.together, int | None, {"at_least": 1})
        self.gpus_per_run = check_value(
            "gpus_per_run", self.gpus_per_run, float | None, {"above": 0, "at_most": 1}
        )

    def make_pool(self, jobs: Sequence[Job]) -> WorkerPool:
        """Return enough workers for `jobs`, on this machine or on the cluster."""
        if self.ray_address is None:
            return LocalPool(jobs, self.workers, self.gpus_per_run)
        return Cluster(jobs, self.ray_address, self.workers, self.gpus_per_run)


def sweep(
    jobs: Sequence[Job],
    folder: PathLike | None,
    workers: int | None,
    ray_address: str | None,
    gpus_per_run: float | None,
    together: int | None = None,
) -> SweepResults:
    """Train the jobs that `folder` lacks, and report. `Benchmark.run` documents the arguments."""
    refuse_under_torchrun("A sweep")
    options = WorkerOptions(workers, ray_address, gpus_per_run, together)
    jobs, unavailable = _check_jobs(jobs, runs_here=ray_address is None)
    jobs, skipped = _select_jobs(jobs)
    path = _choose_folder(folder, jobs[0])
    _read_plan(path)  # Refuse a foreign sweep.yaml before any stale run is moved.
    handle_stale_runs(path, jobs)
    statuses = {job.name: Status.read_or_failed(path / job.name) for job in jobs}
    unfinished = [job for job in jobs if not statuses[job.name].is_finished(job.budget)]
    pickled = {job.name: pickle_job(job) for job in unfinished}
    n_begun = sum(statuses[job.name].frames > 0 for job in unfinished)
    n_finished, n_new = len(jobs) - len(unfinished), len(unfinished) - n_begun
    counts = f"{n_finished} finished, {n_begun} to resume, {n_new} new"
    errors: dict[str, str] = {}
    if unfinished:
        pool = options.make_pool(unfinished)
        counts += f", {_describe_groups(unfinished, options.together)}{pool}"
    run_labels = label_runs(_extend_plan(path, jobs, skipped, unavailable).runs)
    log_message(f"{format_count(len(jobs), 'run')} in {path}: {counts}.")
    if unfinished:
        with SweepProgress(path, jobs) as progress:
            dispatcher = Dispatcher(path, pool, progress, options.together)
            dispatcher.run(unfinished, pickled)
        errors = dispatcher.errors
    runs = [
        _read_result(job, path / job.name, run_labels[job.name], errors.get(job.name))
        for job in jobs
    ]
    results = SweepResults(path, runs, skipped + unavailable, _write_report(path))
    _log_findings(results)
    if errors:
        log_message(
            f"{len(errors)} of {len(jobs)} runs failed. Repeating the sweep tries them again."
        )
    return results


def _describe_groups(jobs: Sequence[Job], together: int | None) -> str:
    """Return the words on groups for the sweep's first line, if there can be any."""
    if len(jobs) == 1 or together == 1:
        return ""
    if together is None:
        return "in groups that fit a GPU, " if any(job.needs_gpu for job in jobs) else ""
    if len({job.kind for job in jobs}) == len(jobs):
        return "each alone, since all differ in more than seeds and real-valued settings, "
    return f"in groups of up to {together}, "


def _select_jobs(jobs: Sequence[Job]) -> tuple[list[Job], list[str]]:
    """Return the checked jobs to train, and the algorithm-task pairs that are skipped."""
    for line in dict.fromkeys(line for job in jobs for line in job.startup_messages):
        log_message(line)
    skipped = list(dict.fromkeys(job.pair for job in jobs if not job.has_common_action_type))
    for pair in skipped:
        log_message(f"Skipping {pair}: they have no action type in common.")
    if not (possible := [job for job in jobs if job.has_common_action_type]):
        raise ConfigError(
            "The sweep has no run. Give a seed, and an algorithm and a task that have an "
            "action type (continuous or discrete) in common."
        )
    if len(kept := deduplicate_jobs(possible)) < len(possible):
        log_message("Runs that are listed twice train once, to the larger budget.")
    return kept, skipped


def _check_jobs(jobs: Sequence[Job], *, runs_here: bool) -> tuple[list[Job], list[str]]:
    """Return a checked job for each variant of a task, and the pairs whose download has failed."""
    checked: list[Job] = []
    failures: dict[str, DownloadError] = {}  # By the task's name, so that it is tried only once.
    unavailable: dict[str, DownloadError] = {}
    for job in _expand_variants(jobs):
        if not failures or job.task.name not in failures:
            try:
                job.check(runs_here=runs_here)
                checked.append(job)
                continue
            except DownloadError as error:
                failures[job.task.name] = error
        unavailable[job.pair] = failures[job.task.name]
    if failures and not checked:
        raise next(iter(failures.values()))
    for pair, failure in unavailable.items():
        log_message(f"Skipping {pair}: {failure}")
    return checked, list(unavailable)


def _expand_variants(jobs: Sequence[Job]) -> list[Job]:
    """Replace each job by one for each variant of its task, such as bsuite's settings."""
    expanded = []
    for job in jobs:
        # `Job.check` explains what is wrong with anything that is no task.
        tasks = job.task.list_sweep_variants() if isinstance(job.task, TaskClass) else [job.task]
        expanded += [job if t is job.task else dataclasses.replace(job, task=t) for t in tasks]
        check_run_count({"task": len(expanded)})
    return expanded


def _choose_folder(folder: PathLike | None, job: Job) -> Path:
    """Return the sweep's folder: the one given, or the one that the job's config names."""
    named = [part for part in (job.config.save_folder, job.config.run_name) if part is not None]
    path = Path(*(named or ["sweep"]) if folder is None else [folder]).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise ConfigError(f"{path} is a file. Give the sweep a folder.")
    return path


def pickle_job(job: Job) -> bytes:
    """Serialize a job for a worker, with the fingerprint that the worker's code has to match."""
    _ = job.code
    try:
        return cloudpickle.dumps(job)  # Unlike pickle, this can send the classes of a script.
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(
            f"The config of {job.pair} cannot be sent to a worker ({error}). Keep open files and "
            "the like out of it, or use run_sequential()."
        ) from error


def _read_plan(path: Path) -> SweepPlan:
    """Read `sweep.yaml`, the list of all runs that were ever asked for in this folder."""
    try:
        plan = SweepPlan.read(path)
    except RecordError as error:
        raise RecordError(
            f"{error} Delete it or move it away, and the sweep will write a new one."
        ) from error
    if (path / PLAN).exists() and not has_keys(path / PLAN, {"runs", "skipped"}):
        raise ConfigError(
            f"{path / PLAN} was not written by a sweep, and would be replaced. Move it, or sweep "
            "in another folder."
        )
    return plan


def _extend_plan(
    path: Path, jobs: Sequence[Job], skipped: list[str], unavailable: list[str]
) -> SweepPlan:
    """Add the jobs to `sweep.yaml`. Earlier runs stay, so the report notices missing ones."""
    with make_sweep_lock(path):
        plan = _read_plan(path)
        plan.runs |= {job.name: job.planned for job in jobs}
        plan.skipped = list(dict.fromkeys(plan.skipped + skipped))
        earlier = set(plan.unavailable) - {job.pair for job in jobs}
        plan.unavailable = sorted({*earlier, *unavailable})
        plan.write(path)
    if others := len(plan.runs) - len(jobs):
        log_message(
            f"Earlier commands have asked for {format_count(others, 'more run')} in this folder. "
            "The report covers them too."
        )
    return plan


def _read_result(job: Job, folder: Path, label: str, error: str | None) -> RunResult:
    status = Status.read_or_failed(folder)
    returns, metric, score = status.latest_returns, status.main_metric, status.latest_score
    return RunResult(
        label, job.seed, folder, status.frames, returns, error, metric, score, status.findings
    )


def _log_findings(results: SweepResults) -> None:
    """Print the findings that the report has not: it may leave out a run, or not exist."""
    reported = " ".join(map(str, results.report.notes)) if results.report else ""
    for line in format_findings(
        (run.folder.name, finding)
        for run in results.runs
        for finding in run.findings
        if run.error or finding.check not in reported
    ):
        log_message(line)


def _write_report(path: Path) -> Report | None:
    try:
        report = write_sweep_report(path)
    except (RecordError, ConfigError) as error:  # A mistake in report.yaml must not lose results.
        log_message(f"No report: {error}")
        return None
    print(report)
    return report
