"""bsuite's scores (Osband et al. 2020), from the logs of runs that have had their whole budget.

The package's own analysis is not called: it fails on Deep Sea with pandas 2 or later, and importing
it restyles Matplotlib for the whole process. The tests compare each score with it.
"""

from __future__ import annotations

import collections
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarl.errors import require
from benchmarl.storage.bsuite_logs import Row


class Experiment(NamedTuple):
    """One of bsuite's experiments.

    Attributes:
        settings: The arguments of each setting's environment.
        episodes: The budget of one run.
        capabilities: What the experiment tests, which bsuite calls its tags.
    """

    settings: list[Mapping[str, Any]]
    episodes: int
    capabilities: list[str]


class Log(NamedTuple):
    """A finished run's setting, and its rows up to the last episode of the budget."""

    setting: Mapping[str, Any]
    rows: Sequence[Row]

    def per_episode(self, column: str) -> float:
        """Return the final value of a running total, divided by the number of episodes."""
        return self.rows[-1][column] / self.rows[-1]["episode"]


Scorer = Callable[[Sequence[Log]], float]


@functools.cache
def list_experiments() -> dict[str, Experiment]:
    """Return the experiments by name, as the installed package defines them."""
    require("bsuite", "A report on bsuite runs")
    from bsuite import sweep

    ids = collections.defaultdict(list)
    for bsuite_id in sweep.SWEEP:
        ids[bsuite_id.partition("/")[0]].append(bsuite_id)
    return {
        name: Experiment(
            [sweep.SETTINGS[each] for each in members],
            sweep.EPISODES[members[0]],
            [tag for tag, tagged in sweep.TAGS.items() if members[0] in tagged],
        )
        for name, members in ids.items()
    }


def score_experiment(name: str, logs: Sequence[Log]) -> float:
    """Return an experiment's score, from 0 to 1, given at most one log for each setting."""
    base, _, variation = name.rpartition("_")
    if variation not in ("noise", "scale"):
        return _SCORERS[name](logs)
    levels = collections.defaultdict(list)
    for log in logs:
        levels[log.setting["noise_scale" if variation == "noise" else "reward_scale"]].append(log)
    scores = [_SCORERS[base](members) for members in levels.values()]
    mean = statistics.fmean(scores)
    # Half of the score is lowered by the spread over the levels, which rewards robustness.
    return (_clip(mean) + _clip(mean - statistics.pstdev(scores))) / 2


def _clip(score: float) -> float:
    return min(max(score, 0.0), 1.0)


def _average(logs: Sequence[Log], column: str) -> float:
    return statistics.fmean(log.per_episode(column) for log in logs)


def _score_regret(logs: Sequence[Log], baseline: float) -> float:
    """Return 1 for no regret, and 0 for the `baseline` of a random agent."""
    return _clip(1 - _average(logs, "total_regret") / baseline)


def _score_mnist(logs: Sequence[Log]) -> float:
    """Average the score of the regret and the accuracy in the last tenth of the episodes."""
    regrets = [
        (last["total_regret"] - before["total_regret"]) / (last["episode"] - before["episode"])
        for before, last in (log.rows[-2:] for log in logs)
    ]
    return (_score_regret(logs, 1.8) + 1 - statistics.fmean(regrets) / 2) / 2


def _score_balancing(logs: Sequence[Log], column: str, best: float, good: float) -> float:
    """Average the fraction of the `best` return, and the fraction of runs with a `good` episode."""
    solved = statistics.fmean(log.rows[-1]["best_episode"] > good for log in logs)
    return (_clip(_average(logs, column) / best) + solved) / 2


def _score_deep_sea(logs: Sequence[Log], threshold: float, first_episode: int) -> float:
    """Return the fraction of sizes at which bad episodes became rare sooner than by dithering."""
    return statistics.fmean(
        any(
            first_episode <= row["episode"] < 2 ** log.setting["size"] + 100
            and row["total_bad_episodes"] / row["episode"] < threshold
            for row in log.rows
        )
        for log in logs
    )


def _score_memory(logs: Sequence[Log]) -> float:
    """Return the fraction of settings with less than 75% of a random agent's wrong answers."""
    return statistics.fmean((1 - log.per_episode("total_perfect")) / 0.5 < 0.75 for log in logs)


def _score_umbrella(logs: Sequence[Log]) -> float:
    return statistics.fmean(log.per_episode("total_regret") < 0.5 for log in logs)


_SCORERS: dict[str, Scorer] = {
    "bandit": lambda logs: _score_regret(logs, 0.5),
    "cartpole": lambda logs: _score_balancing(logs, "raw_return", best=1000, good=500),
    "cartpole_swingup": lambda logs: statistics.fmean(
        _score_balancing([log], "total_return", best=700, good=100) for log in logs
    ),
    "catch": lambda logs: _score_regret(logs, 1.6),
    "deep_sea": lambda logs: _score_deep_sea(logs, threshold=0.9, first_episode=1),
    "deep_sea_stochastic": lambda logs: _score_deep_sea(logs, threshold=0.8, first_episode=100),
    "discounting_chain": lambda logs: _clip(1 - 10 * (1.1 - _average(logs, "total_return"))),
    "memory_len": _score_memory,
    "memory_size": _score_memory,
    "mnist": _score_mnist,
    # An episode of 100 steps has no regret, and each step is worth -1.
    "mountain_car": lambda logs: _clip(1 + (100 + _average(logs, "raw_return")) / 1000),
    "umbrella_distract": _score_umbrella,
    "umbrella_length": _score_umbrella,
}
