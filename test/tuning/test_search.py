"""A study spends its frames on the promising trials, and is not fooled by luck or by scale."""

import copy
import math
import statistics

import numpy as np
import pytest

from benchmarl.errors import BenchmarlError
from benchmarl.tuning.page import StudyView
from benchmarl.tuning.record import StudyRecord, Trial
from benchmarl.tuning.sampling import estimate_importances, propose_settings
from benchmarl.tuning.search import Outcome, Schedule, Search
from benchmarl.tuning.space import Choice, Interval

SPACE = {"x": Interval(0, 1), "idle": Interval(1e-4, 1, is_log=True)}
START = {"x": 0.0, "idle": 0.0}


def hill(trial, seed, parts):
    return [parts / 9 - abs(trial.settings["x"] - 0.7)]


def search(score, n_trials, record=None, space=SPACE, saved=None, calls=None, **schedule):
    """Run a study whose runs are `score(trial, seed, parts)`, which is None for a failure."""
    record = record or StudyRecord()

    def train(trials, seeds, parts):
        if calls is not None:
            calls.append(([trial.number for trial in trials], list(seeds), parts))
        scores = [[score(trial, seed, parts) for seed in seeds] for trial in trials]
        frames = {str(seed): parts for seed in seeds}
        return [
            Outcome([], frames, "NaN")
            if None in each
            else Outcome([*map(list, zip(*each, strict=True))], frames)
            for each in scores
        ]

    def save():
        if saved is not None:
            saved.append(copy.deepcopy(record))

    start = START if space is SPACE else {key: kind.extremes[0] for key, kind in space.items()}
    return record, Search(record, space, start, Schedule(**schedule), train, save).run(n_trials)


def test_after_a_whole_first_round_trials_behind_the_best_third_stop():
    calls, later = [], {8: 4.9, 9: 5, 10: 20, 11: 0}
    record, winner = search(lambda t, *_: [later.get(t.number, t.number)], 12, calls=calls)
    assert calls == [
        (list(range(8)), [100_000], 3),
        (list(range(8)), [100_000], 9),
        ([8, 9, 10, 11], [100_000], 3),
        ([9, 10], [100_000], 9),
        ([10, 7, 6], [100_001, 100_002], 9),
    ]
    assert winner.number == 10
    assert record.frames == 2 * 3 + 7 * 9 + 3 * 3 * 9


@pytest.mark.parametrize("rungs", [2, 3])
@pytest.mark.parametrize("early", [0, -1])
def test_no_trial_is_stopped_where_early_scores_say_nothing_or_mislead(rungs, early):
    def score(trial, seed, parts):
        quality = trial.number if trial.number < 8 else 6.5
        return [quality if parts == 9 else early * quality]

    record, _ = search(score, 12, rungs=rungs)
    assert [trial.state for trial in record.trials] == ["finished"] * 12


def test_a_stopped_trial_is_predicted_to_keep_its_rank():
    curves = [[1, 10], [2, 40], [3, 20]]
    trials = [Trial(i, 0, {}, "finished", [[[a]], [[b]]]) for i, (a, b) in enumerate(curves)]
    trials += [Trial(3, 1, {}, "stopped", [[[early]]]) for early in (1.5, -7)]
    predicted = map(StudyRecord(trials=trials).predict_final_score, trials)
    assert list(predicted) == [10, 40, 20, 15, 10]


def test_luck_on_the_seeds_of_the_search_does_not_win():
    def score(trial, seed, parts):
        return [{1: 10 if seed < 100_001 else 0, 2: 7}.get(trial.number, 0)]

    record, winner = search(score, 4, rungs=1)
    assert [trial.number for trial in record.list_finalists()][:2] == [1, 2]
    assert winner.number == 2


def test_the_winner_is_compared_with_the_start_on_the_seeds_that_both_had():
    def describe(n_trials):
        record, _ = search(lambda t, seed, _: [t.number + seed % 10], n_trials, rungs=1)
        return StudyView(record, SPACE, Schedule(), "mappo", ["a"], ["return"], "", []).verdict

    assert describe(3).endswith("3 on 3 tuning seeds. The starting settings had 1.")
    assert describe(4).endswith(
        "4 on 3 tuning seeds. On the 1 seed that both had, it had 3 and the starting settings 0."
    )


def test_an_error_is_quoted_with_its_own_trial():
    trials = [Trial(i, 0, {}, "failed", error=error) for i, error in enumerate(["", "Other."])]
    with pytest.raises(BenchmarlError, match="Trial 0 failed with:  Add"):
        search(hill, 2, StudyRecord(trials=trials))


def test_tasks_count_equally_whatever_their_scale():
    scores = [[0, 0], [1000, 0], [900, 0.9], [0, 1], [0, 0]]
    record, winner = search(lambda trial, *_: scores[trial.number], 5, rungs=1)
    assert winner.number == 2
    assert record.combine([[500, 700], [0.2, 0.2]]) == pytest.approx((0.6 + 0.2) / 2)


def test_one_disaster_does_not_flatten_its_task():
    firsts = [[-1e6, 0], [0, 0], [0, 0], [0, 0], [10, 1]]
    trials = [Trial(i, 0, {}, scores=[[[a], [b]]]) for i, (a, b) in enumerate(firsts)]
    assert StudyRecord(trials=trials).combine([[5], [0]]) == pytest.approx(0.25)


@pytest.mark.parametrize("disaster", [None, -1e9])
def test_the_model_draws_near_the_best_despite_failures_and_disasters(disaster):
    values = {x: -abs(x - 0.7) for x in (0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 0.9, 1.0)} | {0.0: disaster}
    trials = [
        Trial(i, 0, {"x": x}, *(["failed"] if value is None else ["finished", [[[value]]]]))
        for i, (x, value) in enumerate(values.items())
    ]
    (settings,) = propose_settings({"x": SPACE["x"]}, StudyRecord(trials=trials), 1, 0)
    assert settings["x"] == pytest.approx(0.7, abs=0.03)


@pytest.mark.slow
def test_a_study_ends_near_the_best_and_importance_finds_the_setting_that_matters():
    for seed in range(3):
        record, winner = search(hill, 20, seed=seed)
        assert winner.settings["x"] == pytest.approx(0.7, abs=0.01)
        assert estimate_importances(SPACE, record)["x"] > 0.6


def test_a_study_ends_alike_from_every_state_that_it_has_saved_and_when_it_is_extended():
    saved = []
    whole, _ = search(hill, 12, saved=saved, round_size=2)
    assert len(saved) == 3 * 3 + 1
    for state in saved:
        assert search(hill, 12, state, round_size=2)[0] == whole
    extended, _ = search(hill, 12, search(hill, 10, round_size=2)[0], round_size=2)
    assert [(t.settings, t.scores) for t in extended.trials] == [
        (t.settings, t.scores) for t in whole.trials
    ]
    assert search(hill, 2, seed=1)[0].trials[1].settings != whole.trials[1].settings


def test_a_failed_trial_loses_even_in_the_final():
    def score(trial, seed, parts):
        has_failed = trial.number == 1 or (trial.number == 5 and seed == 100_002)
        return None if has_failed else [trial.number]

    record, winner = search(score, 6, rungs=1)
    assert [trial.number for trial in record.trials if trial.state == "failed"] == [1, 5]
    assert winner.number == 4
    assert all(trial.retest for trial in record.list_finalists())


def test_if_everything_fails_at_once_nothing_is_recorded():
    saved = []
    with pytest.raises(BenchmarlError, match=r"Every trial has failed\. Trial 0: NaN"):
        search(lambda *_: None, 3, saved=saved)
    assert saved[-1].trials == []
    with pytest.raises(BenchmarlError, match="No trial has reached the end"):
        search(lambda trial, seed, parts: None if parts == 9 else [1], 3)


def test_no_settings_are_tried_twice(capsys):
    space = {"x": Choice([0.1, 0.7]), "cells": Choice([[8], [8, 8]])}
    record, winner = search(hill, 20, space=space)
    assert len({str(trial.settings) for trial in record.trials}) == len(record.trials) == 4
    assert winner.settings["x"] == 0.7
    assert "no settings left after 4 trials" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "rounds"), [(2, [8, 2, 1]), (9, [9, 2])])
def test_the_first_round_has_enough_trials_for_the_model(size, rounds):
    record, _ = search(hill, 11, round_size=size)
    assert np.bincount([trial.round for trial in record.trials]).tolist() == rounds


def test_values_are_rounded_to_three_digits_within_their_range():
    assert Interval(1e-4, 1e-2, is_log=True).round(math.pi / 1000) == 0.00314
    assert Interval(0.999, 0.9999).round(0.99912345) == 0.999123
    assert Interval(0, 0.99951).round(0.99951) == 0.99951


@pytest.mark.slow
def test_a_study_beats_random_search_with_as_many_frames_on_made_up_learning_curves():
    space = {**dict.fromkeys("abcde", Interval(0, 1)), "n": Choice([4, 8, 16])}
    gains = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        best, weights = rng.uniform(0.1, 1, 6), rng.uniform(0.3, 1.5, 6)

        def compute_return(settings, best=best, weights=weights):
            x = np.array([*map(settings.get, "abcde"), math.log2(settings["n"] / 4) / 2])
            return math.exp(-(weights * (x - best) ** 2).sum())

        def score(trial, _, parts, rng=rng, compute_return=compute_return):
            return [parts / 9 * compute_return(trial.settings) + rng.normal(0, 0.02)]

        record, winner = search(score, 27, space=space, seed=seed)
        draws = propose_settings(space, StudyRecord(), record.frames // 9, 100 + seed)
        rival = max(draws, key=lambda settings: score(Trial(0, 0, settings), 0, 9))
        gains.append(compute_return(winner.settings) - compute_return(rival))
    assert statistics.fmean(gains) > 0.04


def test_with_a_cost_budget_trials_are_ranked_first_by_their_excess():
    # A trial's score is its number. Trial 3 keeps the budget only on the seed of the search.
    costs = {0: 1, 1: 5, 2: 2, 3: 5, 4: 6, 5: 5.5, 8: 9}

    def train(trials, seeds, parts):
        return [
            Outcome(
                [[t.number] * len(seeds)],
                {},
                costs=[[costs.get(t.number, 7) + (t.number == 3 and s > 100_000) for s in seeds]],
            )
            for t in trials
        ]

    record = StudyRecord(cost_budget=5)
    winner = Search(record, SPACE, START, Schedule(), train, lambda: None).run(9)
    assert [trial.number for trial in record.rank_finished()] == [3, 2, 1, 0, 5, 4, 7, 6]
    assert list(map(record.predict_final_score, record.trials)) == [4, 5, 6, 7, 2, 3, 0, 1, 0]
    assert (winner.number, record.trials[8].state) == (2, "stopped")
    view = StudyView(record, SPACE, Schedule(), "mappo", ["a"], ["return"], "", [])
    assert "The winner has a cost of 2, which keeps the budget of 5." in view.verdict
