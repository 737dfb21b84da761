"""The tolerances within which a compiled step must agree with the eager one."""

import pytest
import torch

from benchmarl.compilation.runtime.verify import MismatchCounter

ZEROS = torch.zeros(4)


@pytest.mark.parametrize(("key", "tolerance"), [("observation", 1e-5), ("reward", 1e-3)])
@pytest.mark.parametrize("scale", [1, 100])
def test_each_output_has_its_tolerance(key, tolerance, scale):
    for factor, expected in ((0.9, None), (1.1, key)):
        counter = MismatchCounter(scale)
        counter.add_outputs({key: ZEROS + factor * tolerance * scale}, {key: ZEROS})
        assert counter.find_mismatch() == expected


@pytest.mark.parametrize(("read", "tolerance"), [([0], 1e-3), ([], 2e-2)])
def test_state_that_no_step_reads_has_a_wider_tolerance(read, tolerance):
    for factor, expected in ((0.9, None), (1.1, "its state")):
        counter = MismatchCounter()
        counter.add_state([ZEROS + factor * tolerance], [ZEROS], read)
        assert counter.find_mismatch() == expected


@pytest.mark.parametrize(
    ("wrong_rays", "wrong_rewards", "overall", "systematic"),
    [(10, 0, None, None), (11, 0, "rays", None), (0, 1, None, None), (0, 2, "reward", "reward")],
)
def test_a_few_outliers_are_allowed_unless_they_fill_a_tensor(
    wrong_rays, wrong_rewards, overall, systematic
):
    eager = {"rays": torch.zeros(10_000), "reward": ZEROS}
    compiled = {key: value.clone() for key, value in eager.items()}
    compiled["rays"][:wrong_rays] = compiled["reward"][:wrong_rewards] = 1
    counter = MismatchCounter()
    counter.add_outputs(compiled, eager)
    assert (counter.find_mismatch(), counter.find_systematic_mismatch()) == (overall, systematic)


def test_a_value_may_differ_by_what_the_last_bits_of_the_state_change_in_that_value():
    compiled, nudged = torch.tensor([0.0, 0.0]), [[torch.tensor([0.01, 0.0])]]
    for eager, expected in (([0.02, 0], None), ([0.03, 0], "its state"), ([0, 0.02], "its state")):
        counter = MismatchCounter()
        counter.add_state([compiled], [torch.tensor(eager)], [0], nudged)
        assert counter.find_mismatch() == expected


def test_a_nudge_changes_only_the_last_bit_and_leaves_counts_alone():
    values = torch.tensor([0.0, 7.0, 0.3, -1.7])
    nudged = MismatchCounter().nudge(values)
    assert (nudged != values).tolist() == [False, False, True, True]
    assert torch.equal(nudged.nextafter(values), values)
