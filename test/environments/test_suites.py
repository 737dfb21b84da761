"""The built-in suites, each through its real package."""

import contextlib
import pickle
import random

import numpy as np
import pytest
import torch

from benchmarl.environments import task_config_registry
from benchmarl.errors import ConfigError, MissingPackageError
from benchmarl.models import CnnConfig
from support.helpers import json_points, scalars, tiny, trained
from support.restoring import check_split_equals_straight
from support.vector_envs import check_simulator_restores, open_simulator, play_randomly

CNN = CnnConfig([2], 3, 2, mlp_num_cells=[4])
TESTED_ELSEWHERE = ("bsuite/", "vmas/", "games/", "smacv2/", "meltingpot/", "pettingzoo/waterworld")
# One task of each kind, with the options that make it small and the settings that train it.
CASES = {
    "pettingzoo/simple_spread": ({"max_cycles": 8}, {"algorithm": "maddpg"}),
    "pettingzoo/simple_world_comm": ({"max_cycles": 8}, {"algorithm": "qmix"}),
    "pettingzoo/multiwalker": ({"max_cycles": 8}, {}),
    "pettingzoo/pursuit": ({"max_cycles": 8, "n_pursuers": 2}, {"model": CNN}),
    "pettingzoo/tictactoe": ({}, {"algorithm": "iql"}),
    "pettingzoo/connect_four": ({"flatten": False}, {"model": CNN}),
    "magent/adversarial_pursuit": ({"max_cycles": 8, "map_size": 12}, {"model": CNN}),
    "mamujoco/hopper_3x1": ({"max_steps": 8}, {"algorithm": "masac"}),
    "gymnasium/cartpole": ({"independent_agents": 2, "max_episode_steps": 8}, {}),
    "lbf/foraging_8x8_2p_2f_coop": ({"max_steps": 8, "backend": "original"}, {"algorithm": "vdn"}),
    "rware/tiny_2ag": ({"max_steps": 8, "backend": "original"}, {}),
    "atari/pong": ({"max_steps": 8}, {"algorithm": "iql", "model": CNN}),
    "smax/3m": ({"max_steps": 7}, {}),
    "overcooked/cramped_room": ({"max_steps": 8}, {}),
}


def make_task(name, **config):
    task = task_config_registry[name].get_from_yaml()
    task.config.update(config)
    return task


def mark_slow(names, *, fast):
    return [name if name in fast else pytest.param(name, marks=pytest.mark.slow) for name in names]


def check_run_restores(name, **options):
    config, settings = CASES[name]
    case = {"task": make_task(name, **config), **settings}
    return check_split_equals_straight({name: case}, **options)[name]


@pytest.mark.parametrize(
    ("name", "group", "shape"),
    [
        ("pettingzoo/simple_spread", "agent", (3, 18)),
        ("pettingzoo/tictactoe", "player_2", (1, 18)),
        ("magent/adversarial_pursuit", "prey", (3, 9, 9, 5)),
        ("mamujoco/hopper_3x1", "agent_1", (1, 9)),
        ("gymnasium/cartpole", "agent", (2, 4)),
        ("lbf/foraging_8x8_2p_2f_coop", "agent", (2, 12)),
        ("rware/tiny_2ag", "agent", (2, 71)),
        pytest.param("overcooked/cramped_room", "agents", (2, 520), marks=pytest.mark.slow),
    ],
)
def test_a_suite_steps_and_its_simulator_is_restored(name, group, shape):
    task = make_task(name, **CASES[name][0])
    task.check_simulator()
    steps = check_simulator_restores(task, continuous=not task.supports_discrete_actions())
    assert steps[group, "observation"].shape == (2, 7, *shape)
    assert steps["next", "done"].any()


@pytest.mark.slow
def test_smax_masks_actions_and_truncates_a_battle_that_nobody_wins():
    task = make_task("smax/3m", max_steps=2)
    with open_simulator(task) as simulator:
        steps, _ = play_randomly(simulator.env, task.max_steps(simulator.env))
    assert steps["next", "truncated"][0].flatten().tolist() == [0, 0, 1]
    assert not steps["agents", "action_mask"].all()
    assert steps["state"].any()
    assert task.log_info(steps) == {"collection/info/win_rate": 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_suite_trains_and_restores_in_mid_episode(name):
    run = check_run_restores(name)
    if name == "smax/3m":
        assert json_points(run.folder_name)["step_1"]["win_rate"] == [0, 0]
        assert "collection_info_win_rate" in scalars(run.folder_name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_a_suite_restores_in_a_new_process(name):
    check_run_restores(name, new_process=True)


@pytest.mark.parametrize(
    "name",
    mark_slow(
        [name for name in CASES if not name.startswith(("smax", "overcooked"))],
        fast=["lbf/foraging_8x8_2p_2f_coop"],
    ),
)
def test_an_episode_does_not_depend_on_the_one_before(name):
    """A restore relies on this. It takes many seeds, since a leak may show in only a few."""

    def play_opening(adapter, seed):
        np.random.seed(seed)
        steps = [adapter.reset(seed)]
        seen = [pickle.dumps(steps[0].observations)]
        while steps[-1].alive and len(steps) < 3:
            actions = {}
            for agent in steps[-1].acting:
                (space := adapter.get_spaces(agent)[1]).seed(seed + len(steps))
                own = steps[-1].observations[agent]
                mask = own.get("action_mask") if isinstance(own, dict) else None
                actions[agent] = space.sample() if mask is None else space.sample(mask)
            steps.append(adapter.step(actions))
            seen.append(pickle.dumps(steps[-1].observations))
        return seen

    seeds = range(10 if name.startswith("atari") else 100)  # Atari loads its game at each seed.
    with contextlib.closing(make_task(name, **CASES[name][0]).make_adapter(False)()) as adapter:
        forwards, backwards = (
            {s: play_opening(adapter, s) for s in each} for each in (seeds, seeds[::-1])
        )
    assert [seed for seed in seeds if forwards[seed] != backwards[seed]] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [n for n in task_config_registry if not n.startswith(TESTED_ELSEWHERE) and "/own" not in n],
)
def test_every_task_collects_with_its_defaults(name):
    has_images = name.startswith(("magent", "atari", "pettingzoo/pursuit"))
    run = tiny(make_task(name), model=CNN if has_images else None)
    batch = run.collector.collect()
    assert all(batch[group, "observation"].any() for group in run.group_map)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("pettingzoo/simple_spread", {"n": 3}, "unexpected keyword argument 'n'"),
        ("pettingzoo/simple_spread", {"task": "os"}, "write task=pettingzoo/own"),
        ("atari/pong", {"game": "Pongg"}, "Did you mean pong"),
        ("rware/tiny_2ag", {"reward_type": "globl"}, "Did you mean global"),
        ("overcooked/cramped_room", {"layout": "cramped"}, "Did you mean cramped_room"),
    ],
)
def test_a_bad_config_is_named(name, config, message):
    with pytest.raises(ConfigError, match=message):
        make_task(name, **config).check_simulator()


@pytest.mark.parametrize("backend", ["torch", "original"])
def test_the_limit_of_foraging_is_a_truncation(backend):
    sizes = {"on_policy_collected_frames_per_batch": 120, "on_policy_minibatch_size": 60}
    batch = tiny(
        make_task("lbf/foraging_15x15_4p_5f", backend=backend), **sizes
    ).collector.collect()
    assert batch["next", "truncated"].nonzero()[:, 1].tolist() == [49, 49]
    assert not batch["next", "terminated"].any()


def test_an_old_version_suffix_is_taken_and_waterworld_names_its_pettingzoo():
    task = make_task("pettingzoo/simple_spread", task="simple_spread_v3")
    assert task.probe().state.shape == (54,)
    with pytest.raises(MissingPackageError, match=r"pettingzoo\[sisl\]==1.25.0"):
        make_task("pettingzoo/waterworld").check_simulator()


@pytest.mark.parametrize("name", [n for n in task_config_registry if "pettingzoo/simple" in n])
def test_the_shortcuts_for_the_particle_games_hold(name):
    with contextlib.closing(make_task(name, max_cycles=3).make_adapter(True)()) as adapter:
        python_state, torch_state = random.getstate(), torch.get_rng_state()
        step = adapter.reset(0)
        while step.alive:
            step = adapter.step(
                {agent: adapter.get_spaces(agent)[1].sample() for agent in step.acting}
            )
            assert np.array_equal(adapter.get_state(), adapter.env.state())
    assert random.getstate() == python_state
    assert torch.equal(torch.get_rng_state(), torch_state)


@pytest.mark.parametrize(
    "name",
    mark_slow(
        ["pettingzoo/simple_spread", "gymnasium/cartpole", "atari/pong"],
        fast=["gymnasium/cartpole"],
    ),
)
def test_a_video_needs_no_display(name):
    config, settings = CASES[name]
    run = trained(make_task(name, **config), **settings, max_n_iters=1, render=True)
    assert next(run.folder_name.glob("*/videos/*.mp4")).stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["rainbow", "iqn"])
@pytest.mark.parametrize(("name", "model"), [("gymnasium/cartpole", None), ("atari/pong", CNN)])
def test_distributions_of_returns_are_learned_on_single_agent_suites(algorithm, name, model):
    run = tiny(make_task(name, **CASES[name][0]), algorithm, model=model, max_n_iters=2)
    before = [weights.clone() for weights in run.policy.parameters()]
    run.run()
    for old, new in zip(before, run.policy.parameters(), strict=True):
        assert new.isfinite().all()
        assert not torch.equal(old, new)


def test_atari_replay_keeps_each_image_once_as_bytes():
    sizes = {"off_policy_collected_frames_per_batch": 200, "off_policy_memory_size": 200}
    run = tiny(make_task("atari/breakout"), "iql", model=CNN, **sizes)
    batch, key = run.collector.collect(), ("agent", "observation", "frames")
    run.learners["agent"].batches.store(batch)
    storage = run.replay_buffers["agent"].storage
    assert (batch[key].shape[2:], batch[key].dtype) == ((1, 84, 84, 4), torch.uint8)
    for each in (key, ("next", *key)):
        assert torch.equal(storage[:200][each], batch[each].flatten(0, 1))
    assert storage.nbytes < 1.2 * 200 * 84 * 84
