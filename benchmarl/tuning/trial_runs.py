"""Train the runs of trials on the workers of a sweep, and read their scores.

A run always has the full budget in its config, and is paused at each rung. So its schedules, and
its bits, are those of a run that was never stopped.
"""

from __future__ import annotations

import dataclasses
import math
import shutil
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.algorithms import EnsembleAlgorithmConfig
from benchmarl.benchmark.dispatch import Dispatcher, WorkerPool
from benchmarl.benchmark.jobs import Job
from benchmarl.benchmark.progress import SweepProgress
from benchmarl.benchmark.sweep import WorkerOptions, pickle_job
from benchmarl.benchmark.worker import is_done
from benchmarl.errors import BenchmarlError, ConfigError
from benchmarl.experiment.dotted_fields import set_fields
from benchmarl.main_metric import EPISODE_COST, RETURN
from benchmarl.reporting import marl_eval
from benchmarl.reporting.status import format_findings
from benchmarl.storage.run_folder import RunFolder
from benchmarl.storage.status_files import Status, SweepPlan
from benchmarl.tuning.record import Trial
from benchmarl.tuning.search import N_PARTS, Outcome

# An evaluation has at least this many episodes, unless the user has chosen their number.
MIN_EPISODES = 32
_TRIAL_SETTINGS = {
    "evaluation": True,
    "render": False,
    "checkpoint_at_end": False,  # A pause saves, also at the end.
    "keep_checkpoints_num": 1,
    "exclude_buffer_from_checkpoint": False,
    "tuning.seeds": [],
}


class TrialRuns:
    """Trains trials. Its workers stay until `close`, since starting one takes seconds.

    Args:
        bases: For each task, the checked job with the user's own settings.
        folder: The folder of the runs, which is laid out like a sweep's.
        options: The workers to use.
        most_runs: The most runs that will train at a time, for each task.

    Attributes:
        mixed_groups: The tasks whose score has turned out to be a mean over several groups.
    """

    def __init__(self, bases: Sequence[Job], folder: Path, options: WorkerOptions, most_runs: int):
        self.mixed_groups: dict[str, list[str]] = {}
        self._bases, self._folder, self._options = bases, folder, options
        self._most_runs = most_runs
        self._pool: WorkerPool | None = None

    def make_job(self, base: Job, settings: Mapping[str, Any], **changes: Any) -> Job:
        """Return a checked copy of `base` with other settings, and other fields of `Job`."""
        algorithm, config, model, critic = set_fields(base.configs, settings)
        changes |= {"model_config": model, "critic_model_config": critic}
        job = dataclasses.replace(base, algorithm_config=algorithm, config=config, **changes)
        job.check(runs_here=self._options.ray_address is None)
        return job

    def train(self, trials: Sequence[Trial], seeds: Sequence[int], parts: int) -> list[Outcome]:
        """Train each trial on each task and seed, up to `parts` of the budget's `N_PARTS`.

        Raises:
            BenchmarlError: If a run failed for a reason that says nothing about its settings.
        """
        jobs: dict[int, list[list[Job]]] = {}
        outcomes: dict[int, Outcome] = {}
        for trial in trials:
            try:
                jobs[trial.number] = [
                    [self._make_trial_job(base, trial, seed, parts) for seed in seeds]
                    for base in self._bases
                ]
            except ConfigError as error:  # Values that are allowed alone may exclude each other.
                outcomes[trial.number] = Outcome([], {}, str(error))
        errors = self._dispatch([job for rows in jobs.values() for row in rows for job in row])
        outcomes |= {n: self._read_outcome(rows, parts, errors) for n, rows in jobs.items()}
        return [outcomes[trial.number] for trial in trials]

    def describe_findings(self, trial: Trial) -> list[str]:
        """Return a line for each health check that has fired in a trial's runs."""
        statuses = {name: Status.read_or_failed(self._folder / name) for name in trial.frames}
        return format_findings((n, each) for n in statuses for each in statuses[n].findings)

    def discard_checkpoints(self, trials: Iterable[Trial]) -> None:
        """Delete the checkpoints of these trials. Their logs stay."""
        for name in (name for trial in trials for name in trial.frames):
            # The names come from a file, which may be someone else's.
            if (path := (self._folder / name).resolve()).parent == self._folder.resolve():
                shutil.rmtree(RunFolder(path).checkpoint_folder, ignore_errors=True)

    def close(self) -> None:
        """Stop the workers."""
        if self._pool is not None:
            self._pool.close()

    def _make_trial_job(self, base: Job, trial: Trial, seed: int, parts: int) -> Job:
        config, interval = base.config, max(count_frames(base) // N_PARTS, 1)
        own = _TRIAL_SETTINGS | {"evaluation_interval": interval}
        if not config.is_set("evaluation_episodes"):
            own["evaluation_episodes"] = max(config.evaluation_episodes, MIN_EPISODES)
        settings = {f"experiment.{name}": value for name, value in own.items()}
        # Trial 0 keeps the user's objects, of which its record has only a description.
        settings |= trial.settings if trial.number > 0 else {}
        prefix, is_quiet = f"trial{trial.number:03}_", trial.number > 0
        job = self.make_job(base, settings, seed=seed, name_prefix=prefix, is_quiet=is_quiet)
        job.pause_at = job.budget if parts == N_PARTS else min(parts * interval, job.budget)
        return job

    def _dispatch(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Train the jobs that have not reached their pause, and return errors by their names."""
        waiting = [j for j in jobs if not is_done(self._folder / j.name, j.budget, j.pause_at)]
        if not waiting:
            return {}
        pickled = {job.name: pickle_job(job) for job in waiting}
        plan = SweepPlan.read(self._folder)
        plan.runs |= {job.name: job.planned for job in waiting}
        plan.write(self._folder)
        self._pool = self._pool or self._options.make_pool([*self._bases] * self._most_runs)
        with SweepProgress(self._folder, jobs) as progress:
            dispatcher = Dispatcher(
                self._folder, self._pool, progress, self._options.together, closes_workers=False
            )
            dispatcher.run(waiting, pickled)
        for error in dispatcher.external_errors.values():
            raise BenchmarlError(f"{error} The study is saved. Repeat the command to continue it.")
        return dispatcher.errors

    def _read_outcome(
        self, rows: list[list[Job]], parts: int, errors: Mapping[str, str]
    ) -> Outcome:
        jobs = [job for row in rows for job in row]
        # A failed run counts as far as it was asked to go, since its last status may be old.
        frames = {
            job.name: job.pause_at or 0
            if job.name in errors
            else Status.read(self._folder / job.name).frames
            for job in jobs
        }
        for job in (job for job in jobs if job.name in errors):
            return Outcome([], frames, errors[job.name])
        scores = [[self._read_score(job, parts) for job in row] for row in rows]
        costs = None
        if find_cost_budget(self._bases[0]) is not None:
            costs = [[self._read_score(job, parts, EPISODE_COST) for job in row] for row in rows]
        error = (
            None if np.isfinite(scores + (costs or [])).all() else "Its evaluation was not finite."
        )
        return Outcome(scores, frames, error, costs)

    def _read_score(self, job: Job, parts: int, metric: str | None = None) -> float:
        """Return the mean of `metric`, or of the main one, in the last third of the evaluations.

        A single evaluation would be noisier, and the best one would reward luck.
        """
        folder = self._folder / job.name
        status = Status.read(folder)
        content = marl_eval.read_json(folder / f"{job.name}.json")
        ((_, node),) = marl_eval.iter_nodes_as_written(content)
        evaluations = marl_eval.parse_evaluations(node)
        scored = [g for g in status.groups if f"{g}_return".lower() in evaluations.values]
        if len(scored) > 1 and status.main_metric == RETURN:
            self.mixed_groups[job.pair] = scored
        values = list(evaluations.values.get(metric or status.main_metric.lower(), [math.nan]))
        # A run that has ended early, as a callback may decide, keeps its final score.
        if status.is_concluded and metric is None and status.latest_score is not None:
            values.append(status.latest_score)
        elif status.is_concluded and metric in status.final_evaluation:
            values.append(statistics.fmean(status.final_evaluation[metric]))
        ends = np.arange(math.ceil(2 * parts / 3), parts + 1) * job.config.evaluation_interval
        return statistics.fmean(
            np.take(values, np.searchsorted(evaluations.frames, ends), mode="clip")
        )


def find_cost_budget(job: Job) -> float | None:
    """Return the job's cost budget, if the algorithm of any group learns from a cost."""
    members = [config := job.algorithm_config]
    if isinstance(config, EnsembleAlgorithmConfig):
        members = list(config.algorithm_configs_map.values())
    learns_from_cost = any(member.associated_class().needs_cost for member in members)
    return job.config.cost.budget if learns_from_cost else None


def count_frames(job: Job) -> int:
    """Return a run's budget, before it is rounded up to whole batches."""
    return job.config.get_max_n_frames(job.algorithm_config.on_policy())
