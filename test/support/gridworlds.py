"""Reading the states of lbforaging and rware, and stepping rware beside our warehouse."""

import collections

import numpy as np
import pytest
import torch

from benchmarl.environments import task_config_registry
from benchmarl.environments.gridworlds.warehouse import FORWARD


def make_pair(name, options):
    """Return our environment, and a factory of the package's."""
    pytest.importorskip("lbforaging" if name.startswith("lbf") else "rware")
    task = task_config_registry[name].get_from_yaml()
    task.config.update(options)
    task.check_config()
    keywords = {k: v for k, v in task.config.items() if k not in ("backend", "max_steps")}
    return task.make_rules(), lambda: type(task).make_original(**keywords)


def read_foraging(env):
    cells = np.argwhere(env.field).tolist()
    cells += [[0, 0]] * (env.max_num_food - len(cells))
    state = {
        "players": [player.position for player in env.players],
        "player_levels": [player.level for player in env.players],
        "food": cells[::-1],  # Our state may have the food in any order.
        "food_levels": [env.field[row, column] for row, column in cells[::-1]],
        "total_food": env.field.sum(),
    }
    return {key: torch.tensor(np.float32(value)) for key, value in state.items()}


def read_warehouse(env):
    def describe(shelf):
        return 0 if shelf is None else 1 + (shelf in env.request_queue)

    carried = [agent.carrying_shelf for agent in env.agents]
    standing = {(shelf.y, shelf.x): shelf for shelf in env.shelfs if shelf not in carried}
    state = {
        "robots": [(agent.y, agent.x) for agent in env.agents],
        "directions": [agent.dir.value for agent in env.agents],
        "loads": list(map(describe, carried)),
        "racks": [describe(standing.get(tuple(cell))) for cell in np.argwhere(env.highways == 0)],
        "messages": [agent.message for agent in env.agents],
        "idle_steps": env._cur_inactive_steps if env.max_inactivity_steps else 0,
    }
    state = {key: torch.tensor(np.float32(value)) for key, value in state.items()}
    return state | {"has_delivered": torch.tensor([agent.has_delivered for agent in env.agents])}


def has_tie(cells, wanted):
    """Return whether the longest queues behind some cell are two of equal length."""

    def list_queues(cell, passed):
        robots = [c for c, w in zip(cells, wanted, strict=True) if w == cell and c not in passed]
        return sorted(1 + max(list_queues(c, {*passed, c}), default=0) for c in robots)

    queues = (list_queues(cell, {cell}) for cell in wanted)
    return any(len(lengths) > 1 and lengths[-1] == lengths[-2] for lengths in queues)


def step_warehouses(rules, originals, n_steps):
    """Step both from the package's states, and assert that they agree.

    Returns:
        The numbers of steps, of deliveries, of ties, and of ties that came out differently.
    """
    counts, generator = collections.Counter(), np.random.default_rng(0)
    for env in originals * n_steps:
        state = {key: value[None] for key, value in read_warehouse(env).items()}
        moves = generator.choice(5, rules.n_agents, p=[0.02, 0.58, 0.1, 0.1, 0.2])
        bits = generator.integers(2, size=(rules.n_agents, rules.msg_bits))
        index = np.ravel_multi_index([moves, *bits.T], [5] + [2] * rules.msg_bits)
        ours = rules.step(state, {"agent": torch.tensor(index)[None]})

        cells = [(agent.x, agent.y) for agent in env.agents]
        wanted = [_find_wanted_cell(env, *each) for each in zip(env.agents, moves, strict=True)]
        seen, rewards, is_over, *_ = env.step(np.c_[moves, bits] if rules.msg_bits else moves)
        theirs = {key: value[None] for key, value in read_warehouse(env).items()}
        assert np.array_equal(rules.observe(theirs).observation["agent"][0], seen)
        counts.update(step=1, tie=has_tie(cells, wanted))
        state |= ours.changes
        if not torch.equal(state["robots"], theirs["robots"]):
            assert has_tie(cells, wanted)
            counts["other outcome"] += 1
            continue
        if env._cur_inactive_steps == 0:  # Each has drawn its own new request.
            counts["delivery"] += 1
            for each in (state, theirs):
                assert (each["racks"] == 2).sum() + (
                    each["loads"] == 2
                ).sum() == rules.request_queue_size
                each |= {key: each[key].clamp(max=1) for key in ("racks", "loads")}
            goals = [(y, x) for x, y in env.goals]
            on_goals = sum(
                tuple(c) in goals for c in state["robots"][0][state["loads"][0] > 0].tolist()
            )
            if on_goals > 1:  # The new request may be the shelf on the next goal.
                continue
        for key, value in theirs.items():
            assert torch.equal(state[key], value), key
        assert ours.reward["agent"][0].expand(rules.n_agents).tolist() == rewards
        assert bool(ours.terminated) == is_over
    return counts


def _find_wanted_cell(env, agent, move):
    from rware.warehouse import Action

    agent.req_action = Action(move)
    x, y = agent.req_location(env.grid_size)
    loaded = {(other.x, other.y) for other in env.agents if other.carrying_shelf}
    is_stopped = agent.carrying_shelf and env.grid[1, y, x] and (x, y) not in loaded
    return (x, y) if move == FORWARD and not is_stopped else (agent.x, agent.y)
