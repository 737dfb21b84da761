"""Minibatches are the same whether they are taken one by one, or drawn ahead for compiled code."""

import pytest
import torch
from torchrl.data import SamplerWithoutReplacement

from benchmarl.training import minibatches
from support.helpers import tiny


def fill(algorithm, **settings):
    run = tiny("games/memory", algorithm, evaluation=False, **settings)
    (learner,) = run.learners.values()
    learner.store(run.collector.collect())
    return learner


def restart(learner):
    torch.manual_seed(0)
    learner.minibatches.start_iteration()
    learner.minibatches.start_round()
    return learner.minibatches


@pytest.mark.parametrize("size", [4, 5, 12])
def test_epochs_draw_what_torchrls_sampler_draws_at_the_same_time(size):
    learner, sampler = fill("ippo", on_policy_minibatch_size=size), SamplerWithoutReplacement()
    epochs = restart(learner)
    actual = [(next(epochs).rows, torch.rand(())) for _ in range(7)]
    torch.manual_seed(0)
    expected = [(sampler.sample(learner.buffer.storage, size)[0], torch.rand(())) for _ in range(7)]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("algorithm", ["ippo", "iql"])
def test_what_is_drawn_ahead_and_not_used_is_taken_back(algorithm, monkeypatch):
    monkeypatch.setattr(minibatches, "MAX_SAMPLED_ELEMENTS", 1)
    learner = fill(algorithm, on_policy_minibatch_size=4)
    for used in range(8):
        source = restart(learner)
        expected = [next(source).gather() for _ in range(used + 1)], torch.rand(())
        source = restart(learner)
        upcoming = source.peek(8, may_draw_ahead=True)
        source.advance(used)
        assert (next(source).gather() == expected[0][-1]).all()
        assert torch.rand(()) == expected[1]
        assert len(upcoming.rows) == 8
        for key, (column, ends) in upcoming.columns.items():
            rows = (upcoming.rows if ends is None else upcoming.links)[used]
            table = column if ends is None else torch.cat([column, ends.flip(0)])
            assert torch.equal(rows if column is None else table[rows], expected[0][-1][key])


@pytest.mark.parametrize("algorithm", ["ippo", "iql"])
def test_columns_are_listed_anew_when_their_memory_moves(algorithm):
    learner = fill(algorithm)

    def list_columns():
        return restart(learner).peek(1, may_draw_ahead=False).columns

    columns = list_columns()
    assert list_columns() is columns
    # Compiled code keeps its addresses for as long as it gets the same dict.
    columns["agents", "observation"].source.share_memory_()
    assert list_columns() is not columns
