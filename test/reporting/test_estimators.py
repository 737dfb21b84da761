"""The estimators agree with rliable, with SciPy and with values worked by hand."""

import functools
import json

import numpy as np
import pytest
from scipy import stats

from benchmarl.reporting import estimators
from support.helpers import ROOT

RLIABLE = json.loads((ROOT / "test/fixtures/rliable.json").read_text())


X, Y = (list(np.array(RLIABLE[name])) for name in "xy")


@pytest.mark.parametrize("name", ["iqm", "mean", "median", "optimality_gap"])
def test_aggregates_match_rliable(name):
    value, *interval = estimators.bootstrap(getattr(estimators, name), X, resamples=10_000)
    assert value == pytest.approx(RLIABLE[name][0], abs=1e-12)
    assert interval == pytest.approx(RLIABLE[name][1:], abs=0.004)


def test_improvement_and_profile_match_rliable():
    value, *interval = estimators.bootstrap(
        estimators.probability_of_improvement, X, Y, resamples=10_000
    )
    assert value == pytest.approx(RLIABLE["improvement"][0], abs=1e-12)
    assert interval == pytest.approx(RLIABLE["improvement"][1:], abs=0.012)
    above = functools.partial(
        estimators.performance_profile, thresholds=np.array(RLIABLE["thresholds"])
    )
    value, *interval = estimators.bootstrap(above, X, resamples=10_000)
    np.testing.assert_allclose(value, RLIABLE["profile"][0], atol=1e-12)
    np.testing.assert_allclose(interval, RLIABLE["profile"][1:], atol=0.021)  # One run in 50.


@pytest.mark.parametrize("seeds", range(1, 8))
def test_iqm_is_the_trimmed_mean_for_any_count(seeds):
    scores = np.random.default_rng(seeds).normal(size=(3, seeds))
    assert estimators.iqm(list(scores)) == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


@pytest.mark.parametrize("name", estimators.AGGREGATES)
def test_a_task_with_more_seeds_weighs_no_more(name):
    assert estimators.AGGREGATES[name]([np.zeros(2), np.ones(10)]) == pytest.approx(0.5)


def test_resampling_stays_within_tasks_and_is_repeatable():
    assert estimators.bootstrap(estimators.mean, [np.zeros(5), np.ones(5)]) == (0.5, 0.5, 0.5)
    assert estimators.bootstrap(estimators.iqm, X) == estimators.bootstrap(estimators.iqm, X)


def test_a_band_over_3_seeds_has_its_width_from_3_and_one_seed_has_none():
    half = 4.302653 / 3**0.5
    assert estimators.estimate_mean(np.array([1.0, 2, 3])) == pytest.approx((2, 2 - half, 2 + half))
    assert np.isnan(estimators.estimate_mean(np.ones(1))[1:]).all()
    assert np.isnan(estimators.bootstrap(estimators.iqm, [np.ones(1), np.arange(4.0)])[1:]).all()


def test_five_seeds_on_one_task_can_tell_four_methods_apart():
    # Of the 252 ways to split ten runs, two are this extreme. Four methods make six pairs.
    p_value = estimators.p_value([np.arange(5.0) + 10], [np.arange(5.0)])
    assert p_value == pytest.approx(2 / 252) and 6 * p_value < 0.05


def test_the_rank_test_matches_scipy_on_one_task():
    expected = stats.mannwhitneyu(X[1].round(1), Y[1].round(1), method="asymptotic").pvalue
    assert estimators.p_value([X[1].round(1)], [Y[1].round(1)]) == pytest.approx(expected)
    assert estimators.p_value([np.ones(3)], [np.ones(3)]) == 1
    assert estimators.apply_holm_correction([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
