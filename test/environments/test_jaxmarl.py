"""The vector environment around JaxMARL, and the cache of its compiled code."""

import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from benchmarl.environments import task_config_registry
from benchmarl.environments.jaxmarl import executables, on_device, vector_env
from benchmarl.environments.jaxmarl.executables import compile_with_cache
from benchmarl.environments.jaxmarl.internals import get_cpu_device
from benchmarl.environments.jaxmarl.vector_env import JaxScenario, JaxVectorEnv
from benchmarl.environments.vector.torchrl_env import VectorEnvWrapper
from benchmarl.rng import mix_seeds
from support.helpers import assert_same, tiny, trained, weights

VALUES = np.array([1, 2, 3], np.float32)


class Walk:
    """One agent adds its action and some noise to a random start, and is done beyond 3."""

    agents = ("walker",)

    def action_space(self, agent):
        return types.SimpleNamespace(n=3)

    def reset(self, key):
        position = jax.random.uniform(key, (1,))
        return {"walker": position}, position

    def step_env(self, key, position, actions):
        position += actions["walker"] + jax.random.uniform(key) / 8
        dones = {"__all__": position[0] > 3}
        return {"walker": position}, position, {"walker": position[0]}, dones, {}


WALK = JaxScenario(Walk(), False, False, lambda _: False, lambda *_: {})


def observe(env):
    return env.outputs.arrays["agents", "observation"].flatten()


def play(env, n_steps):
    """Let environment i take the action i % 3, and return the observations around each reset."""
    env.actions.arrays["agents", "action"][:, 0] = np.arange(len(env.outputs.rows)) % 3
    seen = []
    for _ in range(n_steps):
        env.step()
        seen.append(observe(env))
        env.reset(np.flatnonzero(env.outputs.arrays["done",]))
        seen.append(observe(env))
    return np.stack(seen)


def start_walks(n_envs, seed=7):
    env = JaxVectorEnv(WALK, n_envs, seed)
    env.reset(range(n_envs))
    return env


def test_an_episode_starts_from_its_own_seed_whenever_it_was_prepared():
    def get_start(seed, index, episode):
        key = jax.random.split(jax.random.PRNGKey(mix_seeds(seed, index, episode)))[1]
        return jax.random.uniform(key, (1,)).item()

    env, episodes = start_walks(3), np.ones(3, int)
    for indices in ([1], [1], [0, 2], [], [1, 2], [0, 1, 2]):
        env.reset(indices)
        episodes[indices] += 1
        assert observe(env).tolist() == [get_start(7, i, n) for i, n in enumerate(episodes)]
    env.reset([0])  # This leaves starts that were prepared from the old seed.
    env.seed(8)
    env.reset([1])
    assert observe(env)[1] == get_start(8, 1, 1)


def test_one_compiled_reset_serves_an_episode_of_each_environment(monkeypatch):
    calls, compile_reset = [], WALK.compile_reset
    env = start_walks(3)
    monkeypatch.setattr(WALK, "compile_reset", lambda n: calls.append(n) or compile_reset(n))
    for index in range(3):
        env.reset([index])
    assert calls == [3]


def test_blocks_give_the_same_steps_and_leave_finished_episodes_alone(monkeypatch):
    whole = play(start_walks(7), 6)
    monkeypatch.setattr(vector_env, "BLOCK_SIZE", 3)
    env = start_walks(7)
    assert np.array_equal(play(env, 6), whole)
    calls, step = [], WALK.compile_step(3)
    for _ in range(4):
        env.step()
    before = observe(env)
    assert env.outputs.arrays["done",][:, 0].tolist() == [i % 3 > 0 for i in range(7)]
    monkeypatch.setattr(WALK, "compile_step", lambda _: lambda *a: calls.append(1) or step(*a))
    env.step()
    assert (observe(env) == before).tolist() == [i % 3 > 0 for i in range(7)]
    assert len(calls) == 1


def test_a_restore_forgets_the_starts_that_were_prepared():
    saved, restored = start_walks(3), start_walks(3, seed=1)
    play(saved, 5)
    play(restored, 2)
    assert restored.restore(saved.snapshot())
    assert np.array_equal(play(restored, 6), play(saved, 6))


def wrap_walks(*, is_on_device, seed=7):
    """Return five walks as a TorchRL environment. JAX's CPU stands in for the GPU."""
    if not is_on_device:
        return VectorEnvWrapper(JaxVectorEnv(WALK, 5, seed))
    env = on_device.JaxDeviceEnv(WALK, 5, seed, torch.device("cpu"), jax.devices()[0])
    return on_device.JaxDeviceWrapper(env)


def play_wrapped(env, n_steps):
    """Return the outputs after each step. Only every third step is followed by resets."""
    seen = []
    for step in range(n_steps):
        env.step_vector_env({("agents", "action"): torch.arange(5).unsqueeze(1) % 3})
        seen.append(env.outputs.clone().to_dict())
        if step % 3 == 2:
            env.vector_env.reset(np.flatnonzero(env.vector_env.outputs.arrays["done",]))
            seen.append(env.outputs.clone().to_dict())
    return seen


def test_arrays_that_stay_on_the_device_give_the_same_steps():
    host, device = wrap_walks(is_on_device=False), wrap_walks(is_on_device=True)
    assert_same(device.reset().to_dict(), host.reset().to_dict())
    expected = play_wrapped(host, 8)
    assert {int(outputs["done"].sum()) for outputs in expected} >= {0, 1, 3}
    assert_same(play_wrapped(device, 8), expected)
    assert not observe(device.vector_env).any()  # The observations never came to the host.


@pytest.mark.parametrize(("was_on_device", "is_on_device"), [(0, 1), (1, 0), (1, 1)])
def test_a_snapshot_moves_between_the_host_and_the_device(was_on_device, is_on_device):
    saved = wrap_walks(is_on_device=was_on_device)
    restored = wrap_walks(is_on_device=is_on_device, seed=1)
    for env, n_steps in ((saved, 5), (restored, 3)):
        env.reset()
        play_wrapped(env, n_steps)
    assert restored.vector_env.restore(saved.vector_env.snapshot())
    assert_same(restored.outputs.to_dict(), saved.outputs.to_dict())
    assert_same(play_wrapped(restored, 7), play_wrapped(saved, 7))


def test_xla_knows_the_options_that_make_a_gpu_repeatable():
    doubled = jax.jit(lambda x: 2 * x).lower(VALUES).compile(executables._GPU_OPTIONS)(VALUES)
    assert doubled.tolist() == [2, 4, 6]


@pytest.mark.slow
def test_a_compiled_run_on_the_device_has_the_hosts_bits_and_restores(monkeypatch):
    def get_task():
        task = task_config_registry["smax/3m"].get_from_yaml()
        task.config["max_steps"] = 7
        return task

    host = trained(get_task(), compile="always")
    monkeypatch.setattr(on_device, "find_jax_gpu", lambda _: jax.devices()[0])
    half = trained(get_task(), compile="always", max_n_iters=2)
    resumed = tiny(get_task(), compile="always", restore_file=half.folder_name)
    resumed.run()
    assert isinstance(resumed.collector.env.base_env, on_device.JaxDeviceWrapper)
    assert "eager" not in resumed.compile_report()
    assert_same(weights(resumed), weights(host))
    assert resumed.results.last_evaluation.mean_return == host.results.last_evaluation.mean_return


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Use an empty cache, and return a list that grows whenever XLA compiles one of ours."""
    monkeypatch.setenv("BENCHMARL_CACHE_DIR", str(tmp_path / "cache"))
    calls, compile_lowered = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *a: calls.append(a[1:]) or compile_lowered(*a)
    )
    return calls


def scale(factors):
    (result,) = compile_with_cache(lambda x: [x * factors], [VALUES], 1)(VALUES)
    return result.tolist()


def test_code_is_compiled_once_and_anew_if_a_constant_changes(compilations):
    settings, variables = dict(jax.config.values), dict(os.environ)
    assert scale(VALUES) == scale(VALUES) == [1, 4, 9]
    assert len(compilations) == 1  # An option that XLA refused would make it two.
    assert scale(VALUES[::-1]) == [3, 4, 3]
    assert len(compilations) == 2
    assert (jax.config.values, os.environ) == (settings, variables)


def test_a_damaged_or_unusable_cache_changes_no_result(compilations, monkeypatch, tmp_path):
    scale(VALUES)
    (entry,) = (path for path in tmp_path.glob("cache/*") if path.suffix != ".lock")
    entry.write_bytes(entry.read_bytes()[:100])
    assert scale(VALUES) == [1, 4, 9]
    monkeypatch.setenv("BENCHMARL_CACHE_DIR", str(entry / "below_a_file"))
    assert scale(VALUES) == [1, 4, 9]
    assert len(compilations) == 3


def test_our_device_is_not_the_one_that_the_users_code_gets():
    assert get_cpu_device(1).client is not jax.devices("cpu")[0].client


@pytest.mark.slow
def test_smax_is_the_task_of_jaxmarls_baselines():
    """Follow JaxMARL's own code, with the options of its baselines, from each of our states."""
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

    options = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
    original = HeuristicEnemySMAX(scenario=map_name_to_scenario("3m"), **options)

    @jax.jit
    @jax.vmap
    def step_original(carry, actions):
        by_agent = dict(zip(original.agents, actions, strict=True))
        key = jax.random.split(carry[0])[1]
        seen, state, rewards, dones, _ = original.step_env(key, carry[1], by_agent)
        masks = original.get_avail_actions(state)
        return {
            ("agents", "observation"): jnp.stack([seen[agent] for agent in original.agents]),
            ("agents", "action_mask"): jnp.stack([masks[agent] for agent in original.agents]),
            ("agents", "reward"): jnp.stack([rewards[agent] for agent in original.agents])[:, None],
            ("state",): seen["world_state"],
            ("done",): dones["__all__"][None],
        }

    n_envs, task = 32, task_config_registry["smax/3m"].get_from_yaml()
    env = task.get_env_fun(n_envs, False, 0, "cpu")().vector_env
    env.reset(range(n_envs))
    # A checkpoint has the bytes of each leaf of the key and JaxMARL's state, in JAX's order.
    key = jax.random.PRNGKey(0)
    leaves, tree = jax.tree.flatten((key, jax.eval_shape(original.reset, key)[1]))
    outputs, wins = env.outputs.arrays, []
    for _ in range(60):
        pairs = zip(env.snapshot()["state"], leaves, strict=True)
        carry = tree.unflatten([a.view(b.dtype).reshape(n_envs, *b.shape) for a, b in pairs])
        # Attack the last enemy in range, or else walk east, or else stop.
        actions = (outputs["agents", "action_mask"] * [1, 3, 1, 1, 2, 4, 5, 6]).argmax(-1)
        env.actions.arrays["agents", "action"][:] = actions
        env.step()
        for name, expected in step_original(carry, actions).items():
            np.testing.assert_allclose(outputs[name], expected, atol=1e-4, err_msg=str(name))
        # JaxMARL's baselines count an episode as won if its last reward is at least 1.
        ended = np.flatnonzero(outputs["done",])
        is_won = outputs["agents", "info", "battle_won"][ended]
        assert np.array_equal(is_won, outputs["agents", "reward"][ended] >= 1)
        wins += is_won[:, 0, 0].tolist()
        env.reset(ended)
    assert 0 < sum(wins) < len(wins)
