"""Our Level-Based Foraging and RWARE against the packages, step by step from the same states."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarl.environments.gridworlds.traffic import find_movers
from support.gridworlds import (
    make_pair,
    read_foraging,
    read_warehouse,
    step_warehouses,
)
from support.tiers import parametrize_tiered

FORAGING = {
    "coop": ("8x8_2p_2f_coop", {}),
    "short sight": ("10x10_3p_3f_2s", {}),
    "large": ("15x15_4p_5f", {"rules": "v3"}),
    "crowded": ("10x10_3p_3f_2s", {"field_size": [5, 5], "players": 9, "max_num_food": 4}),
    "no room for food": ("10x10_3p_3f", {"field_size": [3, 3], "players": 4, "sight": 1}),
    "largest": ("15x15_4p_5f", {"field_size": [19, 19], "players": 9, "max_num_food": 9}),
    "options": (
        "8x8_2p_2f_coop_2s",
        {
            **{"field_size": [6, 6], "players": 3, "force_coop": False, "penalty": 0.1},
            **{"min_player_level": [1, 1, 3], "max_player_level": [1, 2, 4]},
            **{"min_food_level": [1, 3], "max_food_level": [2, 5]},
            **{"normalize_reward": False, "observe_agent_levels": False},
        },
    ),
}
SMALL_FLOOR = {"layout": "x.x.\n.xx.\ngg..", "request_queue_size": 2}
WAREHOUSES = {
    "tiny": ("tiny_4ag", {}),
    "small": ("small_4ag", {"sensor_range": 2, "normalised_coordinates": True}),
    "large": ("tiny_4ag", {"shelf_rows": 3, "shelf_columns": 5, "n_agents": 19}),
    "alone": (
        "tiny_2ag",
        {**SMALL_FLOOR, "n_agents": 1, "request_queue_size": 3, "max_inactivity_steps": 9},
    ),
    "crowded": ("tiny_4ag", {**SMALL_FLOOR, "n_agents": 9}),
    "global": ("tiny_4ag", {**SMALL_FLOOR, "reward_type": "global", "msg_bits": 2}),
    "two stages": ("tiny_4ag", {**SMALL_FLOOR, "reward_type": "two_stage"}),
}


def stack(states):
    return {key: torch.stack([state[key] for state in states]) for key in states[0]}


@pytest.mark.parametrize("case", FORAGING)
def test_foraging_steps_as_the_package_does(case):
    name, options = FORAGING[case]
    rules, make_original = make_pair(f"lbf/foraging_{name}", options)
    originals, generator = [make_original() for _ in range(12)], np.random.default_rng(0)
    seen = [env.reset(seed=i)[0] for i, env in enumerate(originals)]
    state, n_rewards = stack([read_foraging(env) for env in originals]), 0
    for _ in range(40):
        assert np.array_equal(rules.observe(state).observation["agent"], seen)
        actions = generator.choice(6, (12, rules.players), p=[0.04, *[0.14] * 4, 0.4])
        seen, rewards, ends, *_ = zip(*map(lambda e, a: e.step(a), originals, actions), strict=True)
        changes, reward, terminated, _ = rules.step(state, {"agent": torch.tensor(actions)})
        state = state | changes
        assert np.array_equal(reward["agent"], np.float32(rewards))
        assert terminated.tolist() == list(ends)
        n_rewards += int((reward["agent"] > 0).sum())
    assert n_rewards or rules.force_coop


def test_players_that_load_together_share_the_reward():
    rules, _ = make_pair("lbf/foraging_8x8_2p_2f_coop", {})
    state = {
        "players": torch.tensor([[[2.0, 3], [3, 4]]]),
        "player_levels": torch.tensor([[1.0, 2]]),
        "food": torch.tensor([[[3.0, 3], [6, 6]]]),
        "food_levels": torch.tensor([[3.0, 3]]),
        "total_food": torch.tensor([6.0]),
    }
    together, alone = (rules.step(state, {"agent": torch.tensor([[5, a]])}) for a in (5, 0))
    assert together.reward["agent"][0].tolist() == pytest.approx([1 / 6, 2 / 6])
    assert together.changes["food_levels"].tolist() == [[0, 3]]
    assert not alone.reward["agent"].any()


@parametrize_tiered("case", WAREHOUSES, fast=["tiny", "small", "large", "two stages"])
def test_the_warehouse_steps_as_the_package_does(case):
    name, options = WAREHOUSES[case]
    rules, make_original = make_pair(f"rware/{name}", options)
    is_small = "layout" in options
    originals = [make_original() for _ in range(8 if is_small else 3)]
    for i, env in enumerate(originals):
        env.reset(seed=i)
    counts = step_warehouses(rules, originals, 120 if is_small else 40)
    assert counts["other outcome"] <= counts["tie"] < counts["step"] / 2
    assert counts["delivery"] > 0 or not is_small


def test_rings_turn_and_only_the_longest_queue_moves_up():
    def movers(cells, wanted):
        return find_movers(torch.tensor([cells]).float(), torch.tensor([wanted]).float())[
            0
        ].tolist()

    assert movers([0, 1], [1, 0]) == [False, False]
    assert movers([0, 1, 2, 3, 9], [1, 2, 3, 0, 0]) == [True] * 4 + [False]
    assert movers([0, 1, 2], [5, 5, 1]) == [False, True, True]
    assert movers([0, 1, 2], [1, 2, 2]) == [False] * 3
    assert movers([0, 1, 2, 3], [5, 5, 1, 0]) == [True, False, False, True]  # A tie.
    for length in range(1, 11):
        cells = list(range(length))
        assert all(movers(cells, [*cells[1:], length]))
        assert not any(movers(cells, [*cells[1:], length - 1]))


def assert_same_distributions(ours, theirs):
    """Compare each column's histogram. The threshold is corrected for the number of columns."""
    for mine, other in zip(ours.T.numpy(), theirs.T.numpy(), strict=True):
        table = [[np.sum(side == v) for v in np.union1d(mine, other)] for side in (mine, other)]
        assert stats.chi2_contingency(table).pvalue > 1e-3 / ours.shape[1]


def sample_starts(rules, original, read, n):
    torch.manual_seed(0)
    original.reset(seed=0)
    theirs = []
    for _ in range(n):
        original.reset()
        theirs.append(read(original))
    return rules.reset(10 * n), stack(theirs)


@parametrize_tiered(
    "case",
    ["coop", "short sight", "large", "crowded", "options"],
    fast=lambda case: case != "crowded",
)
def test_foraging_starts_as_the_package_does(case):
    name, options = FORAGING[case]
    rules, make_original = make_pair(f"lbf/foraging_{name}", options)

    def describe(state):
        is_there = state["food_levels"] > 0
        gaps = (state["food"][:, None] - state["food"][:, :, None]).abs().sum(-1)
        gaps = gaps.where(is_there[:, None] & is_there[:, :, None] & (gaps > 0), 99)
        spare = state["player_levels"].sum(1) - state["food_levels"].amax(1)
        together = torch.stack([gaps.amin((1, 2)), spare, state["total_food"]], 1)
        return torch.cat([rules.observe(state).observation["agent"].flatten(1), together], 1)

    assert_same_distributions(
        *map(describe, sample_starts(rules, make_original(), read_foraging, 600))
    )


@pytest.mark.parametrize(("rules_name", "spare"), [("paper", 1), ("v3", 0)])
def test_the_food_rule_bounds_the_levels(rules_name, spare):
    rules, _ = make_pair("lbf/foraging_15x15_4p_5f", {"rules": rules_name})
    torch.manual_seed(0)
    state = rules.reset(500)
    weakest = state["player_levels"].sort().values[:, :3].sum(1, keepdim=True)
    assert (weakest - state["food_levels"]).min() == spare
    assert state["food_levels"].min() == 1


@pytest.mark.parametrize("case", ["tiny", "crowded"])
def test_the_warehouse_starts_as_the_package_does(case):
    name, options = WAREHOUSES[case]
    rules, make_original = make_pair(f"rware/{name}", options)
    starts = sample_starts(rules, make_original(), read_warehouse, 600)
    keys = "robots", "directions", "loads", "racks"
    assert_same_distributions(*(torch.cat([s[k].flatten(1) for k in keys], 1) for s in starts))
    for i, j in itertools.combinations(range(rules.n_agents), 2):
        assert (starts[0]["robots"][:, i] != starts[0]["robots"][:, j]).any(1).all()


def test_a_delivery_requests_any_other_shelf_with_equal_odds():
    rules, _ = make_pair("rware/tiny_2ag", {})
    torch.manual_seed(0)
    state = {
        key: rows.expand(3000, *rows.shape[1:]).clone() for key, rows in rules.reset(1).items()
    }
    state["robots"][:] = torch.tensor([[10.0, 4], [0, 0]])
    state["loads"][:] = torch.tensor([2.0, 1])
    state["racks"][:] = torch.tensor([0.0, 0, 2] + [1] * 29)
    changes, reward, *_ = rules.step(state, {"agent": torch.zeros(3000, 2, dtype=torch.long)})
    assert (reward["agent"] == torch.tensor([1, 0])).all()
    counts = (torch.cat([changes["loads"], changes["racks"]], 1) == 2).sum(0).tolist()
    assert [counts[0], *counts[2:5]] == [0, 0, 0, 3000]
    assert sum(counts) == 6000
    assert stats.chisquare([counts[1], *counts[5:]]).pvalue > 1e-3
