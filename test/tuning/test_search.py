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


def test_the_best_third_goes_on_at_each_rung_and_so_do_the_starting_settings():
    calls = []
    record, winner = search(lambda trial, *_: [trial.number], 9, calls=calls)
    assert calls == [
        (list(range(9)), [100_000], 1),
        ([0, 6, 7, 8], [100_000, 100_001], 3),
        ([0, 8], [100_000, 100_001], 9),
        ([8, 0], [100_002, 100_003], 9),
    ]
    assert winner.number == 8
    assert record.frames == 5 * 1 + 2 * 2 * 3 + 2 * 4 * 9


def test_good_starting_settings_still_have_a_rival_at_the_end():
    record, winner = search(lambda trial, *_: [-trial.number], 3)
    assert [trial.state for trial in record.trials] == ["finished", "finished", "stopped"]
    assert winner.number == 0


def test_no_trial_is_stopped_for_a_tie():
    record, _ = search(lambda trial, seed, parts: [trial.number if parts == 9 else 0], 6)
    assert [trial.state for trial in record.trials] == ["finished"] * 6


def test_luck_on_the_seeds_of_the_search_does_not_win():
    def score(trial, seed, parts):
        return [{1: 10 if seed < 100_002 else 0, 2: 7}.get(trial.number, 0)]

    record, winner = search(score, 4, rungs=1)
    assert [trial.number for trial in record.list_finalists()][:2] == [1, 2]
    assert winner.number == 2


def test_the_winner_is_compared_with_the_start_on_the_seeds_that_both_had():
    def describe(n_trials):
        record, _ = search(lambda t, seed, _: [t.number + seed % 10], n_trials, rungs=1)
        return StudyView(record, SPACE, Schedule(), "mappo", ["a"], ["return"], "", []).verdict

    assert describe(3).endswith("3.5 on 4 tuning seeds. The starting settings had 1.5.")
    assert describe(4).endswith(
        "4.5 on 4 tuning seeds. On the 2 seeds that both had, it had 3.5 and the starting "
        "settings 0.5."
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


def test_later_rounds_draw_near_the_best_and_importance_finds_the_setting_that_matters():
    records = [search(hill, 36, seed=seed)[0] for seed in range(4)]
    errors = [abs(trial.settings["x"] - 0.7) for record in records for trial in record.trials[18:]]
    assert statistics.fmean(errors) < 0.22  # Random draws have 0.29, with a standard error of 0.02.
    assert statistics.fmean(estimate_importances(SPACE, each)["x"] for each in records) > 0.6


def test_a_study_ends_alike_from_every_state_that_it_has_saved_and_when_it_is_extended():
    saved = []
    whole, _ = search(hill, 12, saved=saved, round_size=4)
    assert len(saved) == 3 * 4 + 1
    for state in saved:
        assert search(hill, 12, state, round_size=4)[0] == whole
    extended, _ = search(hill, 12, search(hill, 8, round_size=4)[0], round_size=4)
    assert [(t.settings, t.scores) for t in extended.trials] == [
        (t.settings, t.scores) for t in whole.trials
    ]
    assert search(hill, 12, round_size=4, seed=1)[0].trials[1].settings != whole.trials[1].settings


def test_a_failed_trial_loses_even_in_the_final():
    def score(trial, seed, parts):
        has_failed = trial.number == 1 or (trial.number == 5 and seed == 100_003)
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


def test_leftover_trials_join_the_last_round():
    record, _ = search(hill, 11, round_size=5)
    assert [trial.round for trial in record.trials] == [0] * 5 + [1] * 6


def test_values_are_rounded_to_three_digits_within_their_range():
    assert Interval(1e-4, 1e-2, is_log=True).round(math.pi / 1000) == 0.00314
    assert Interval(0.999, 0.9999).round(0.99912345) == 0.999123
    assert Interval(0, 0.99951).round(0.99951) == 0.99951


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

        record, winner = search(score, 54, space=space, seed=seed)
        draws = propose_settings(space, StudyRecord(), record.frames // 9, 100 + seed)
        rival = max(draws, key=lambda settings: score(Trial(0, 0, settings), 0, 9))
        gains.append(compute_return(winner.settings) - compute_return(rival))
    assert statistics.fmean(gains) > 0.04
