"""The rules of the health checks, on series that are made by hand or come from the references."""

import math
import random

import pytest

from benchmarl.monitoring.health_rules import Evidence, Setting, diagnose
from benchmarl.monitoring.traces import MAX_NAMES, Traces, find_span
from benchmarl.reporting.reference import load_reference_runs

SETTING = Setting(max_steps=100, n_actions=4, updates_per_iteration=10)
FLAT, RISING = [0.0, 0.1, 0.0, -0.1, 0.0, 0.1], [0.0, 2.0, 4.0, 5.0, 5.0, 5.0]


def make_evidence(returns=FLAT, samples=(), **fields):
    defaults = {"frames": 200_000, "episodes": 2000, "iterations": 100}
    defaults |= {"worst_return": -1.0, "best_return": 10.0}
    return Evidence(returns=list(returns), samples=dict(samples), **defaults | fields)


def find(*arguments, setting=SETTING, is_final=False, **fields):
    groups = {"agents": (make_evidence(*arguments, **fields), setting)}
    return [check for check, _, _ in diagnose(groups, is_final=is_final)]


def test_progress_is_the_share_of_the_way_to_the_best_episode():
    assert make_evidence(RISING).measure_progress() == 0.5
    assert make_evidence([-10, -8, -5], best_return=10).measure_progress() == 0.25


@pytest.mark.parametrize(
    ("kl", "returns", "is_sick"),
    [
        ([0.6] * 5, FLAT, True),
        ([0.4] * 5, FLAT, False),
        ([0.6] * 5, RISING, False),
        ([6.0] * 5, RISING, True),
        ([0.0, 0.0, 0.9, 0.9, 0.0], FLAT, False),
        ([1.1, 0.0, 0.0, 0.0, 0.0], FLAT, True),
        ([9.0, 0.0, 0.0, 0.0, 0.0], RISING, False),
    ],
)
def test_a_large_kl_divergence_has_to_last_or_to_have_done_harm(kl, returns, is_sick):
    assert find(returns, {"kl_approx": kl}) == ["exploding_kl"] * is_sick


@pytest.mark.parametrize(
    ("setting", "floor"),
    [
        (SETTING, 0.03 * math.log(4)),
        (Setting(100, n_actions=4, is_masked=True), 0.03 * 0.2),
        (Setting(100, half_ranges=(1, 1)), -6),
        (Setting(100, half_ranges=(0.01,)), -3 + math.log(0.01)),
    ],
)
def test_low_entropy_is_measured_by_the_actions_and_counts_only_without_progress(setting, floor):
    low, high = ({"entropy": [0.2, *[floor + step] * 5]} for step in (-0.001, 0.001))
    assert find(FLAT, low, setting=setting) == ["collapsed_entropy"]
    assert find(FLAT, high, setting=setting) == find(RISING, low, setting=setting) == []
    assert find(FLAT, low, setting=setting, has_moving_opponents=True) == []


def test_a_critic_is_useless_only_if_it_has_something_to_explain_and_is_not_learning_it():
    def judge(variance, density=0.5, returns=RISING, **fields):
        samples = {"explained_variance": variance, "reward_density": [density] * 30}
        return find(returns, samples, **fields)

    assert judge([0.01] * 30) == ["useless_critic"]
    assert judge([0.01] * 29) == judge([0.06] * 30) == judge([0.01] * 30, density=0.001) == []
    assert judge([0.001 * i for i in range(30)]) == judge([0.5, 0.0, 0.0] * 10) == []
    assert judge([0.01] * 30, returns=[0, 9, 9, 9]) == judge([0.01] * 30, iterations=10) == []
    assert judge([0.01] * 8, is_final=True) == ["useless_critic"]


def test_a_constant_reward_gets_time_to_be_found_unless_the_run_ends():
    def judge(frames, episodes, is_own_task=False, best_return=0.0, **fields):
        setting = Setting(100, is_own_task=is_own_task)
        fields |= {"worst_return": 0.0, "best_return": best_return, "constant_reward": 0.0}
        return bool(find([0.0] * 5, setting=setting, frames=frames, episodes=episodes, **fields))

    assert judge(250_000, 2500) and judge(1000, 10, is_own_task=True, is_final=True)
    assert not judge(240_000, 2400, is_own_task=True) and not judge(100_000, 1000, is_final=True)
    assert not judge(250_000, 2500, best_return=5.0)  # It is paid for each step that it survives.


def test_a_return_has_collapsed_if_it_stays_down_and_no_opponent_has_gained():
    fallen, passing = [*RISING, *[1.0] * 10], [*RISING, *[1.0] * 9, 5.0]
    assert find(fallen) == find(fallen[:9], is_final=True) == ["collapsed_return"]
    assert find(passing) == find(fallen[:-1]) == find([*RISING, *[3.0] * 10]) == []
    for other, count in (([0.0] * 6 + [5.0] * 10, 0), (fallen, 2)):
        groups = {"a": (make_evidence(fallen), SETTING), "b": (make_evidence(other), SETTING)}
        assert len(list(diagnose(groups, is_final=False))) == count


def test_a_few_lucky_episodes_under_a_sparse_reward_are_no_peak():
    curve, ends = [0, 0, 1, 1, *[0] * 10], {"worst_return": 0, "best_return": 1}
    # Four standard errors are at most 4 * 0.5 / sqrt(3 * n), which is below 1 from n = 2 on.
    assert find(curve, episode_counts=[1] * 14, **ends) == []
    assert find(curve, episode_counts=[2] * 14, **ends) == ["collapsed_return"]


def test_noise_alone_is_no_collapse():
    generator = random.Random(0)
    for _ in range(20):
        curve = [generator.gauss(0, 1) for _ in range(100)]
        for end in range(5, 100):
            assert not find(curve[:end], best_return=max(curve[:end]), is_final=end >= 20)


def test_no_reference_curve_ever_collapses_and_each_would_if_it_fell_back():
    for run in load_reference_runs():
        curve = list(run.evaluations.values[run.main_metric])
        for end in range(2, len(curve) + 1):
            assert not find(curve[:end], best_return=max(curve), is_final=True), (run.path, end)
        fallen = [*curve, *[curve[0]] * 10]
        assert find(fallen, best_return=max(curve)) == ["collapsed_return"], run.path


def test_a_long_run_is_sampled_a_few_hundred_times_at_every_phase_of_its_episodes():
    sampled = [i for i in range(1, 100_001) if find_span(200 * i) != find_span(200 * (i - 1))]
    assert sampled[:50] == list(range(1, 51)) and len(sampled) < 450
    assert {i % 4 for i in sampled[-30:]} == {0, 1, 2, 3}


def test_traces_are_bounded_and_go_on_alike_after_a_restore():
    straight, restored = Traces(), Traces()
    for frames in range(1000, 2000):
        if frames == 1500:
            restored.load_state_dict(straight.state_dict())
        for traces in (straight, restored):
            traces.add(frames, {"a": frames / 3, "nan": math.nan, f"step {frames}": 0})
    assert straight.points == restored.points
    assert (len(straight.points), len(straight.points["a"])) == (MAX_NAMES, 36)


@pytest.mark.parametrize(
    ("costs", "during", "at_end"),
    [
        ([8] * 50, True, True),
        ([8] * 49, False, True),
        ([8] * 19, False, False),
        ([6.5] * 50, False, False),
        ([8, 8, 8, 6] * 15, False, False),
        ([12 - i / 10 for i in range(50)], False, True),
    ],
)
def test_a_cost_has_to_stay_well_above_its_budget(costs, during, at_end):
    setting, samples = Setting(100, budget=6), {"episode_cost": costs}
    for is_final, is_found in ((False, during), (True, at_end)):
        found = find(RISING, samples, setting=setting, is_final=is_final)
        assert found == ["over_budget"] * is_found
    assert not find(RISING, samples, is_final=True)
