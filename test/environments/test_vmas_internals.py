"""VMAS still has each undocumented name that `vmas/internals.py` lists."""

import importlib.util
import inspect
import random
import types

import numpy as np
import pytest
import torch
import vmas
from vmas.simulator import utils

from benchmarl.environments.vmas import internals


@pytest.fixture(scope="module")
def env():
    return vmas.make_env("balance", num_envs=2, seed=0)


def test_the_world_and_its_agents_have_the_names(env):
    for name in (internals.APPLY_CONTACT_FORCES, internals.APPLY_JOINT_FORCES):
        assert inspect.ismethod(getattr(env.world, name))
    assert vars(env.agents[0]).keys() >= {
        internals.ACTION_ATTRIBUTE,
        *internals.NON_PHYSICS_ATTRIBUTES,
    }
    assert vars(env).keys() >= set(internals.VIEWER_ATTRIBUTES)
    assert importlib.util.find_spec(internals.STATELESS_MODULES[-1])


def test_the_warnings_begin_as_expected():
    with pytest.warns(UserWarning, match=f"^{internals.UNKNOWN_OPTION_WARNING}.*'typo':"):
        vmas.make_env("balance", num_envs=1, typo=1)
    assert f'"{internals.CROWDED_WORLD_WARNING}' in inspect.getsource(utils)


def test_vmas_draws_from_the_shared_states(env):
    before = internals.snapshot_untraceable_rngs()
    env.seed(12345)
    torch_state, numpy_state, python_state = internals.SHARED_RNG_STATES
    assert torch.equal(torch_state, torch.Generator().manual_seed(12345).get_state())
    assert np.array_equal(numpy_state[1], np.random.RandomState(12345).get_state()[1])
    assert python_state == random.Random(12345).getstate()
    assert internals.snapshot_untraceable_rngs() != before


def test_a_scenarios_globals_are_found(env):
    assert hasattr(
        internals.find_scenario_global(env.scenario, "HeuristicPolicy"), "compute_action"
    )
    assert internals.find_scenario_global(env.scenario, "Missing") is None


def test_overridden_attributes_are_put_back_even_after_an_error():
    target = types.SimpleNamespace(old=1)
    with pytest.raises(KeyError), internals.override_attributes(target, old=2, new=3):
        assert vars(target) == {"old": 2, "new": 3}
        raise KeyError
    assert vars(target) == {"old": 1}
