"""Decide which trials train and for how long: rounds of successive halving, and then a final.

This is BOHB's scheme (Falkner et al. 2018) with a single bracket. A rung ends only when all of its
runs have, so no decision depends on which run was faster. A study therefore has the same trials
with any number of workers, and however often it is interrupted.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarl.configuration.fields import check_value
from benchmarl.errors import BenchmarlError
from benchmarl.formatting import format_count, log_message
from benchmarl.tuning.record import Scores, StudyRecord, Trial
from benchmarl.tuning.sampling import propose_settings
from benchmarl.tuning.space import Space

# Each rung trains this many times as long as the last, and keeps one in so many trials.
FACTOR = 3
MAX_RUNGS = 3
# The budget has this many equal parts, each of which ends with an evaluation.
N_PARTS = FACTOR ** (MAX_RUNGS - 1)
# Tuning seeds start above any that a sweep of `seed=range(0,N)` can have.
FIRST_SEED, SEEDS_PER_STUDY = 100_000, 1000


@dataclasses.dataclass
class Schedule:
    """How a study spends its frames. `tune` documents each option."""

    seeds: int = 2
    rungs: int = MAX_RUNGS
    round_size: int = 9
    seed: int = 0

    def __post_init__(self) -> None:
        for name, rules in {
            "seeds": {"at_least": 1, "at_most": SEEDS_PER_STUDY // 2},
            "rungs": {"at_least": 1, "at_most": MAX_RUNGS},
            "round_size": {"at_least": 1},
            "seed": {"at_least": 0, "at_most": 1_000_000},
        }.items():
            setattr(self, name, check_value(name, getattr(self, name), int, rules))

    @property
    def parts(self) -> list[int]:
        """For each rung, the number of the budget's `N_PARTS` that have been trained by its end."""
        return [FACTOR**rung for rung in range(MAX_RUNGS)][-self.rungs :]

    def get_seeds(self, rung: int) -> list[int]:
        """Return a rung's seeds. One is enough to weed out the poorest trials."""
        first = FIRST_SEED + SEEDS_PER_STUDY * self.seed
        return list(range(first, first + (1 if self.parts[rung] == 1 else self.seeds)))

    @property
    def retest_seeds(self) -> list[int]:
        """The further seeds of the finalists."""
        return [seed + self.seeds for seed in self.get_seeds(-1)]


class Outcome(NamedTuple):
    """The result of training a trial up to a rung: its scores, or else an error."""

    scores: Scores
    frames: dict[str, int]
    error: str | None = None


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
        trials, size = self.record.trials, self.schedule.round_size
        number = trials[-1].round + 1 if trials else 0
        # A few trials that are left over join the last round, in which they have competition.
        end = n_trials if n_trials - len(trials) < 1.5 * size else len(trials) + size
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
            seeds, parts = self.schedule.get_seeds(rung), self.schedule.parts[rung]
            for trial, scores in self._train(
                f"Round {running[0].round + 1}", running, seeds, parts
            ):
                trial.scores.append(scores)
            if not any(trial.scores for trial in self.record.trials):
                # Most likely the cause is in all of them, so the folder stays free for a fix.
                self.record.trials.clear()
                self.save()
                raise BenchmarlError(f"Every trial has failed. Trial 0: {running[0].error}")
            self._promote(running, rung)
            self.save()

    def _promote(self, entrants: Sequence[Trial], rung: int) -> None:
        """Keep the best third of a rung's trials running, with all that are tied with them."""
        alive = [trial for trial in entrants if trial.state == "running"]
        if rung == self.schedule.rungs - 1:
            for trial in alive:
                trial.state = "finished"
            return
        # Trial 0 always runs to the end, so that a winner has beaten the untuned settings. It takes
        # no other trial's place.
        rivals = [trial for trial in alive if trial.number > 0]
        scores = [self.record.combine(trial.scores[rung]) for trial in rivals]
        quota = max(round(len(entrants) / FACTOR), 1)
        for trial, score in zip(rivals, scores, strict=True):
            if sum(other > score for other in scores) >= quota:
                trial.state = "stopped"

    def _retest_finalists(self) -> None:
        """Train the finalists on further seeds, since the best of many scores is partly luck."""
        while len(finalists := self.record.list_finalists()) > 1:
            if not (untested := [trial for trial in finalists if not trial.retest]):
                return
            seeds = self.schedule.retest_seeds
            for trial, scores in self._train("Final", untested, seeds, N_PARTS):
                trial.retest = scores
            self.save()

    def _train(
        self, stage: str, trials: Sequence[Trial], seeds: Sequence[int], parts: int
    ) -> list[tuple[Trial, Scores]]:
        """Train the trials, mark those that fail, and return the others with their scores."""
        log_message(
            f"{stage}: {format_count(len(trials), 'trial')} on {format_count(len(seeds), 'seed')}, "
            f"to {describe_parts(parts)}."
        )
        scored = []
        for trial, outcome in zip(trials, self.train(trials, seeds, parts), strict=True):
            trial.frames |= outcome.frames
            if outcome.error is None:
                scored.append((trial, outcome.scores))
            else:
                trial.state, trial.error = "failed", outcome.error
        return scored


def describe_parts(parts: int) -> str:
    """Return words such as `1/3 of the budget`."""
    return "the full budget" if parts == N_PARTS else f"1/{N_PARTS // parts} of the budget"
