"""Weighted QMIX's losses have hand-worked values, and it solves a game that QMIX cannot."""

import pytest

from benchmarl.algorithms import QmixConfig, WqmixConfig
from benchmarl.models import GruConfig, MlpConfig
from support.hand_set import copy_to_targets, make_transitions, set_layers
from support.helpers import tiny
from support.tiers import parametrize_tiered
from support.toy_learning import gap_closed, greedy_return, seeds, start_game

ZERO, ONE, IDENTITY = (0.0, 0.0), (0.0, 1.0), (1.0, 0.0)


def make_table(first, second):
    """Return the layer that gives two agents, who observe their ids, these Q-values."""
    return [*zip(first, second, strict=True)], 0.0


@pytest.mark.parametrize(
    ("options", "errors", "weights", "central_errors"),
    [
        ({}, [2.5, 2, 3, 0.5], [0.1, 1, 1, 1], [1.5, 0, 0, 5.5]),
        ({"weighting": "central"}, [2.5, 2, 3, 0.5], [1, 0.1, 1, 0.1], [1.5, 0, 0, 5.5]),
        ({"double_q": False, "alpha": 0.5}, [3, 2, 3, 0.5], [0.5, 1, 1, 1], [2, 0, 0, 5.5]),
    ],
)
def test_the_losses_have_hand_worked_values(options, errors, weights, central_errors):
    config = WqmixConfig(mixing_embed_dim=1, central_embed_dim=1, **options)
    run = tiny("games/matrix", config, model=MlpConfig([]), gamma=0.5)
    loss = run.losses["agents"]

    def set_central(state_value):  # Q* = max(U_1 - U_2, 0) + V.
        difference = [0, 0, 0, 0, 1, -1], 0.0
        advantage, value = (difference, IDENTITY, IDENTITY), (ZERO, (0.0, state_value))
        set_layers(loss.central_network, make_table([5, 8, 1], [1, 2, 3]), *advantage, *value)

    set_layers(loss.local_value_network, make_table([3, 1, 2], [4, 1, 2]))
    set_central(2)
    copy_to_targets(loss, "local_value_network", "central_network")
    set_layers(loss.local_value_network, make_table([1, 3, 2], [2, 1, 4]))
    set_central(1)
    set_layers(loss.mixer_network, ONE, ONE, ZERO, ZERO, ZERO)  # Q_tot = Q_1 + Q_2.

    # The greedy action is (1, 2), and Q*' of it is 7. The target's is (0, 0), with 6. So y is
    # 4.5 (or 4), 5, 8 and 6.5, where Q_tot is 7, 3, 5 and 6, and Q* is 6, 5, 8 and 1.
    data = make_transitions(
        run,
        action=[[1, 2], [0, 0], [1, 0], [2, 2]],
        reward=[[0, 2], [5, 5], [8, 8], [6.5, 6.5]],
        terminated=[False, True, True, True],
    )
    losses, squares = loss(data), [error**2 for error in errors]
    weighted = sum(w * square for w, square in zip(weights, squares, strict=True))
    assert losses["loss"].item() == pytest.approx(weighted / 4)
    assert losses["loss_central"].item() == pytest.approx(sum(e**2 for e in central_errors) / 4)
    assert losses["error_weight"].item() == pytest.approx(sum(weights) / 4)
    assert data["td_error"].flatten().tolist() == squares


@seeds
@parametrize_tiered(
    ("algorithm", "expected"),
    [
        (WqmixConfig(), 8),
        (WqmixConfig(weighting="central"), 8),
        (WqmixConfig(alpha=1), 0),
        (QmixConfig(), 0),
    ],
    ids=["optimistic", "central", "unweighted", "qmix"],
    fast=lambda case: case[0] == WqmixConfig(),
)
def test_the_weights_find_the_optimum_that_qmix_misses(algorithm, expected, seed):
    uniform = {"exploration_eps_init": 1, "exploration_eps_end": 1}
    run = start_game("matrix", algorithm, seed, **uniform)
    gap_closed(run, 6)
    assert greedy_return(run) == expected


@pytest.mark.slow
@seeds
def test_q_star_remembers_if_the_actor_does(seed):
    run = start_game("memory", WqmixConfig(), seed, GruConfig(16, mlp_num_cells=[]))
    assert gap_closed(run, 10) >= 0.95
    # Without the cues, the error is the variance of the reward, about 0.03 for each step.
    assert run.learners["agents"].train(run.collector.collect(), None)["loss_central"][-1] < 0.01
