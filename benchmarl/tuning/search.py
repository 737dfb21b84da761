"""Decide which trials train and for how long: rounds with early stopping, and then a final.

The first round trains to the end. That shows how low an early score can be in a trial that ends
well, and only later trials below that are stopped. Successive halving would keep a fixed share, but
in reinforcement learning the best settings often start slowly.

A rung ends only when all of its runs have, so no decision depends on which run was faster. A study
therefore has the same trials with any number of workers, and however often it is interrupted.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarl.configuration.fields import check_value
from benchmarl.errors import BenchmarlError
from benchmarl.formatting import format_count, log_message
from benchmarl.tuning.record import Scores, StudyRecord, Trial
from benchmarl.tuning.sampling import N_RANDOM_TRIALS, propose_settings
from benchmarl.tuning.space import Space

# Each rung trains this many times as long as the last.
FACTOR = 3
MAX_RUNGS = 3
# The budget has this many equal parts, each of which ends with an evaluation.
N_PARTS = FACTOR ** (MAX_RUNGS - 1)
# Tuning seeds start above any that a sweep of `seed=range(0,N)` can have.
FIRST_SEED, SEEDS_PER_STUDY = 100_000, 1000


@dataclasses.dataclass
class Schedule:
    """How a study spends its frames. `tune` documents each option."""

    seeds: int = 1
    rungs: int = 2
    round_size: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        for name, rules in {
            "seeds": {"at_least": 1, "at_most": SEEDS_PER_STUDY // 3},
            "rungs": {"at_least": 1, "at_most": MAX_RUNGS},
            "round_size": {"at_least": 1},
            "seed": {"at_least": 0, "at_most": 1_000_000},
        }.items():
            setattr(self, name, check_value(name, getattr(self, name), int, rules))

    @property
    def parts(self) -> list[int]:
        """For each rung, the number of the budget's `N_PARTS` that have been trained by its end."""
        return [FACTOR**rung for rung in range(MAX_RUNGS)][-self.rungs :]

    @property
    def search_seeds(self) -> list[int]:
        """The seeds of every trial."""
        first = FIRST_SEED + SEEDS_PER_STUDY * self.seed
        return list(range(first, first + self.seeds))

    @property
    def retest_seeds(self) -> list[int]:
        """The further seeds of the finalists."""
        first = self.search_seeds[-1] + 1
        return list(range(first, first + 2 * self.seeds))


class Outcome(NamedTuple):
    """The result of training a trial up to a rung: its scores and any costs, or else an error."""

    scores: Scores
    frames: dict[str, int]
    error: str | None = None
    costs: Scores | None = None


# Trains trials on these seeds, until so many of the budget's parts are done.
Train = Callable[[Sequence[Trial], Sequence[int], int], list[Outcome]]


@dataclasses.dataclass
class Search:
    """Continues a study from its record.

    Attributes:
        record: The study so far, which is changed in place.
        space: The ranges of the searched settings.
        start: Their values in the user's own configs, which trial 0 has.
        schedule: The rungs and the seeds.
        train: Trains trials.
        save: Stores the record. The study can continue from any state that this has been given.
    """

    record: StudyRecord
    space: Space
    start: dict[str, Any]
    schedule: Schedule
    train: Train
    save: Callable[[], None]

    def run(self, n_trials: int) -> Trial:
        """Go on until the study has `n_trials`, and return its winner.

        Raises:
            BenchmarlError: If no trial has reached the end of its budget.
        """
        self._finish_round()
        while len(self.record.trials) < n_trials and self._start_round(n_trials):
            self._finish_round()
        self._retest_finalists()
        if not self.record.list_finalists():
            failed = next(trial for trial in self.record.trials if trial.state == "failed")
            raise BenchmarlError(
                f"No trial has reached the end of its budget. Trial {failed.number} failed with: "
                f"{failed.error} Add trials, or search other ranges in a new folder."
            )
        return self.record.find_winner()

    def _start_round(self, n_trials: int) -> bool:
        """Add a round's trials to the record. Return False if the space has no new settings."""
        trials = self.record.trials
        number = trials[-1].round + 1 if trials else 0
        end = min(max(len(trials) + self.schedule.round_size, N_RANDOM_TRIALS), n_trials)
        if not trials:
            trials.append(Trial(0, number, self.start))
        count = end - len(trials)
        for settings in propose_settings(self.space, self.record, count, self.schedule.seed):
            trials.append(Trial(len(trials), number, settings))
        if trials[-1].round < number:
            log_message(
                f"The space has no settings left after {format_count(len(trials), 'trial')}."
            )
            return False
        self.save()
        return True

    def _finish_round(self) -> None:
        while running := [trial for trial in self.record.trials if trial.state == "running"]:
            rung = len(running[0].scores)
            seeds, parts = self.schedule.search_seeds, self.schedule.parts[rung]
            for trial, outcome in self._train(
                f"Round {running[0].round + 1}", running, seeds, parts
            ):
                trial.scores.append(outcome.scores)
                trial.costs += [outcome.costs] if outcome.costs else []
            if not any(trial.scores for trial in self.record.trials):
                # Most likely the cause is in all of them, so the folder stays free for a fix.
                self.record.trials.clear()
                self.save()
                raise BenchmarlError(f"Every trial has failed. Trial 0: {running[0].error}")
            self._promote(running, rung)
            self.save()

    def _promote(self, entrants: Sequence[Trial], rung: int) -> None:
        """Stop the trials that are behind where each of the best third of the finished ones was."""
        ranked = self.record.rank_finished()
        leaders = ranked[: math.ceil(len(ranked) / 3)]
        bar = min((self.record.rate(trial, rung) for trial in leaders), default=None)
        for trial in (trial for trial in entrants if trial.state == "running"):
            if rung == self.schedule.rungs - 1:
                trial.state = "finished"
            elif bar is not None and self.record.rate(trial, rung) < bar:
                trial.state = "stopped"

    def _retest_finalists(self) -> None:
        """Train the finalists on further seeds, since the best of many scores is partly luck."""
        while len(finalists := self.record.list_finalists()) > 1:
            if not (untested := [trial for trial in finalists if not trial.retest]):
                return
            seeds = self.schedule.retest_seeds
            for trial, outcome in self._train("Final", untested, seeds, N_PARTS):
                trial.retest, trial.retest_costs = outcome.scores, outcome.costs or []
            self.save()

    def _train(
        self, stage: str, trials: Sequence[Trial], seeds: Sequence[int], parts: int
    ) -> list[tuple[Trial, Outcome]]:
        """Train the trials, mark those that fail, and return the others with their outcomes."""
        log_message(
            f"{stage}: {format_count(len(trials), 'trial')} on {format_count(len(seeds), 'seed')}, "
            f"to {describe_parts(parts)}."
        )
        scored = []
        for trial, outcome in zip(trials, self.train(trials, seeds, parts), strict=True):
            trial.frames |= outcome.frames
            if outcome.error is None:
                scored.append((trial, outcome))
            else:
                trial.state, trial.error = "failed", outcome.error
        return scored


def describe_parts(parts: int) -> str:
    """Return words such as `1/3 of the budget`."""
    return "the full budget" if parts == N_PARTS else f"1/{N_PARTS // parts} of the budget"
