"""`study.yaml`: what a study was asked to do, and all that it has found. It is replaced whole."""

import dataclasses
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.errors import RecordError
from benchmarl.main_metric import measure_excess
from benchmarl.storage.status_files import parse_record, read_versioned, write_record
from benchmarl.storage.tuning_record import STUDY

FORMAT_VERSION = 1
N_FINALISTS = 3

Scores = list[list[float]]  # The main metric, shaped [tasks, seeds].


@dataclass
class Trial:
    """One choice of settings, and how it did.

    Attributes:
        number: Its place in the study. Trial 0 has the settings that the study started from.
        round: The number of the round in which it trained.
        settings: The value of each searched setting, by dotted name.
        state: "running", "stopped" (early), "finished" or "failed".
        scores: The main metric at each rung that it has reached, shaped [rungs, tasks, seeds].
        retest: The same at the full budget on further seeds, if it has been a finalist.
        frames: The frames that each of its runs has trained for, by the name of the run's folder.
        error: Why it failed.
        costs: The episodes' cost beside `scores`, if the study has a cost budget.
        retest_costs: The same beside `retest`.
    """

    number: int
    round: int
    settings: dict[str, Any]
    state: str = "running"
    scores: list[Scores] = field(default_factory=list)
    retest: Scores = field(default_factory=list)
    frames: dict[str, int] = field(default_factory=dict)
    error: str | None = None
    costs: list[Scores] = field(default_factory=list)
    retest_costs: Scores = field(default_factory=list)

    @property
    def latest_scores(self) -> Scores:
        """The scores at its highest rung on all seeds, shaped [tasks, seeds]."""
        return _join_seeds(self.scores[-1], self.retest)

    @property
    def latest_costs(self) -> Scores:
        """The costs beside `latest_scores`, or none."""
        return _join_seeds(self.costs[-1], self.retest_costs) if self.costs else []


def _join_seeds(first: Scores, further: Scores) -> Scores:
    return [own + more for own, more in zip(first, further or [[] for _ in first], strict=True)]


@dataclass
class StudyRecord:
    """The content of `study.yaml`.

    Attributes:
        definition: Everything that decides a trial's score, other than its own settings.
        code: The fingerprint of the user's code, for each task.
        trials: The trials so far.
        notes: Reasons to doubt the result.
        cost_budget: What an episode may cost, if the algorithm learns from a cost. Trials are then
            compared first by how much they exceed it.
    """

    definition: dict[str, Any] = field(default_factory=dict)
    code: list[dict[str, Any]] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cost_budget: float | None = None

    @staticmethod
    def read(folder: Path) -> "StudyRecord":
        """Read the record in `folder`. It is empty if there is no file.

        Raises:
            RecordError: If the file is damaged, has a newer format, or is not a study's.
        """
        if not (path := folder / STUDY).exists():
            return StudyRecord()
        content = read_versioned(path, FORMAT_VERSION)
        if not {"definition", "trials"} <= content.keys():
            raise RecordError(f"{path} was not written by a study. Move it, or use another folder.")
        record = parse_record(StudyRecord, content, path)
        record.trials = [parse_record(Trial, each, path) for each in record.trials]
        return record

    def write(self, folder: Path) -> None:
        """Write this record into the study's `folder`."""
        write_record(folder / STUDY, {"format_version": FORMAT_VERSION} | dataclasses.asdict(self))

    @property
    def frames(self) -> int:
        """The frames that all trials have trained for."""
        return sum(sum(trial.frames.values()) for trial in self.trials)

    def combine(self, scores: Scores) -> float:
        """Return the mean over seeds and tasks, by which trials are compared.

        Several tasks are first put on one scale. There, 0 is the lower quartile of the first rung's
        scores, which a few disasters do not move, and 1 is the highest score at any rung.
        """
        means = np.mean(scores, axis=1)
        if len(means) == 1:
            return float(means[0])
        curves = [[np.mean(rung, axis=1) for rung in t.scores] for t in self.trials if t.scores]
        low = np.quantile([curve[0] for curve in curves], 0.25, axis=0)
        span = np.max(np.concatenate(curves), axis=0) - low
        return statistics.fmean((means - low) / np.where(span > 0, span, 1))

    def rate(self, trial: Trial, rung: int | None = None) -> tuple[float, float]:
        """Return a key that is higher for a better trial: at a rung, or last, on all seeds."""
        scores = trial.latest_scores if rung is None else trial.scores[rung]
        costs = trial.latest_costs if rung is None or not trial.costs else trial.costs[rung]
        excess = sum(measure_excess(statistics.fmean(row), self.cost_budget) for row in costs)
        return -excess, self.combine(scores)

    def predict_final_score(self, trial: Trial) -> float:
        """Return a trial's score at the full budget, or an estimate of it if the trial was stopped.

        The estimate has the same rank among the finished trials' final scores as the trial had
        among their scores when it stopped. With a cost budget, that rank takes the place of the
        score, since no number weighs the excess against the main metric.
        """
        rung, finished = len(trial.scores) - 1, self.rank_finished()
        if self.cost_budget is not None:
            return float(sum(self.rate(t, rung) < self.rate(trial, rung) for t in finished))
        score = self.combine(trial.scores[rung])
        if trial.state == "finished" or not finished:
            return score
        early, final = (sorted(self.combine(t.scores[i]) for t in finished) for i in (rung, -1))
        return float(np.interp(score, early, final))

    def rank_finished(self) -> list[Trial]:
        """Return the trials that have had the full budget, the best first, before any retest."""
        finished = [trial for trial in self.trials if trial.state == "finished"]
        return sorted(finished, key=lambda trial: self.rate(trial, -1), reverse=True)

    def list_finalists(self) -> list[Trial]:
        """Return the few finished trials among which further seeds decide."""
        return self.rank_finished()[:N_FINALISTS]

    def find_winner(self) -> Trial:
        """Return the finalist that is the best over all of its seeds."""
        return max(self.list_finalists(), key=self.rate)
