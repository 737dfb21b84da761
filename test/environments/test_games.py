"""The toy games: their specs, their stated returns, their resets and their snapshots."""

import dataclasses

import pytest
import torch
from torchrl.envs import TransformedEnv, check_env_specs

from benchmarl.environments import GamesTask, task_schema_registry
from benchmarl.environments.functional.simulator import FunctionalSimulator
from benchmarl.environments.games.common import RULES
from benchmarl.errors import ConfigError
from support.helpers import assert_same
from support.simulated_gpu import needs_gpu, run_tests_on_simulated_gpu

ACTION, OBSERVATION = ("agents", "action"), ("agents", "observation")
SUCCESS = "collection/info/success"

every_game = pytest.mark.parametrize("name", GamesTask.__members__)
VARIANTS = [
    *((name, {}) for name in GamesTask.__members__),
    ("BANDIT", {"n_agents": 5, "n_arms": 4, "noise": 0.3}),
    ("MASKED", {"n_agents": 1, "n_actions": 6, "max_steps": 2}),
    ("MATRIX", {"payoff": [[0.7, -1], [0, 0.1]]}),
    ("MEETING", {"n_agents": 4, "max_steps": 2}),
    ("MEMORY", {"n_agents": 3, "n_cues": 5, "max_steps": 2}),
    ("SIGNAL", {"n_agents": 4, "n_goals": 3}),
    ("TWO_STEP", {"safe_payoff": -1, "risky_payoff": [[3, 0], [2, 3.1]]}),
]


def make(name, n_envs, seed=0, device="cpu", **config):
    task = GamesTask[name].get_task(config)
    return task, task.get_env_fun(n_envs, name == "MEETING", seed, device)()


def make_optimal_policy(name):
    """Return a policy that plays the game optimally from the agents' observations alone."""
    seen = []

    def act(tensordict):
        now = tensordict[OBSERVATION]
        seen.append(now)
        shape = now.shape[:2]
        tensordict[ACTION] = {
            "BANDIT": lambda: (3 - now.argmax(-1)) % 4,
            "MASKED": lambda: now.sum(-1).long() - 1,
            "MATRIX": lambda: torch.zeros(shape, dtype=torch.long),
            "MEETING": lambda: -now[..., :2],
            "MEMORY": lambda: seen[0].argmax(-1),
            "SIGNAL": lambda: now.sum(1, keepdim=True).argmax(-1).expand(shape),
            "TWO_STEP": lambda: torch.ones(shape, dtype=torch.long),
        }[name]()
        return tensordict

    return act


def assert_mean_return(episodes, expected):
    returns = episodes["next", "agents", "reward"].sum(1).mean((1, 2))
    error = returns.std().item() / len(returns) ** 0.5
    assert returns.mean().item() == pytest.approx(expected, abs=4 * error + 1e-5)


@every_game
def test_specs_describe_the_game(name):
    task, env = make(name, 3)
    check_env_specs(env)
    assert list(task.observation_spec(env).keys(True, True)) == [OBSERVATION]
    assert task.observation_spec(env)["agents"].shape == (2,)
    assert task.action_spec(env)[ACTION].shape == ((2, 2) if name == "MEETING" else (2,))
    assert (task.state_spec(env) is not None) == (name == "TWO_STEP")
    assert (task.action_mask_spec(env) is not None) == (name == "MASKED")


@every_game
def test_the_yaml_and_the_schema_hold_the_defaults(name):
    defaults = dataclasses.asdict(RULES[name]())
    assert GamesTask[name].get_from_yaml().config == defaults
    assert dataclasses.asdict(task_schema_registry[f"games_{name.lower()}"]()) == defaults


@pytest.mark.parametrize(("name", "config"), VARIANTS)
def test_measured_play_has_the_stated_returns(name, config):
    torch.manual_seed(0)
    task, env = make(name, 10_000, **config)
    at_random, best = env.rollout(100), env.rollout(100, make_optimal_policy(name))
    assert best.shape == (10_000, task.max_steps(env))
    assert_mean_return(at_random, task.random_return)
    assert_mean_return(best, task.optimal_return)
    assert task.log_info(at_random)[SUCCESS] < 0.3
    assert task.log_info(best) == task.log_info(best[0]) == {SUCCESS: 1.0}
    assert task.log_info(best[:, :-1]) == {}


def test_the_two_step_game_is_the_published_one():
    _, env = make("TWO_STEP", 8)
    choice, *joint = torch.cartesian_prod(*[torch.arange(2)] * 3).T
    first = env.step(env.reset().set(ACTION, torch.stack([choice, joint[0]], 1)))
    second = env.step(env.step_mdp(first).set(ACTION, torch.stack(joint, 1)))
    assert not first["next", "agents", "reward"].any()
    assert second["state"].argmax(-1).tolist() == [1] * 4 + [2] * 4
    assert second["next", "agents", "reward"][:, 0, 0].tolist() == [7, 7, 7, 7, 0, 1, 1, 8]


def test_only_the_first_observation_shows_the_cue():
    episodes = make("MEMORY", 50)[1].rollout(100)
    later = episodes["next"][OBSERVATION]
    assert (later == later[:1, :, :1]).all()
    assert episodes["agents", "info", "optimal"].all()


def test_a_forbidden_action_is_an_error():
    _, env = make("MASKED", 20)
    with pytest.raises(ValueError, match="action_mask forbids"):
        env.step(env.reset().set(ACTION, torch.full((20, 2), 3)))


@every_game
def test_a_partial_reset_leaves_the_other_episodes(name):
    _, env = make(name, 4)
    current = env.step_mdp(env.rand_step(env.reset()))
    before = dict(env.state)
    env.reset(current.set("_reset", torch.tensor([[True], [False], [False], [True]])))
    assert env.state["step"].tolist() == [0, 1, 1, 0]
    for key, value in before.items():
        assert_same(env.state[key][1:3], value[1:3])


@every_game
def test_an_ended_episode_stays_done_and_pays_nothing(name):
    _, env = make(name, 4)
    row = env.rollout(100)[:, -1]
    for _ in range(3):
        row = env.rand_step(env.step_mdp(row))
        assert row["next", "done"].all()
        assert not row["next", "agents", "reward"].any()


@every_game
def test_a_snapshot_continues_with_the_same_bits(name, tmp_path):
    def go_on(simulator, current):
        torch.manual_seed(0)
        return simulator.env.rollout(
            9, tensordict=current.clone(), auto_reset=False, break_when_any_done=False
        ).to_dict()

    saved, other = (FunctionalSimulator(TransformedEnv(make(name, 5, seed)[1])) for seed in (1, 2))
    current = saved.env.step_and_maybe_reset(saved.env.rand_action(saved.env.reset()))[1]
    torch.save(saved.state_dict(), tmp_path / "snapshot")
    other.load_state_dict(torch.load(tmp_path / "snapshot", weights_only=True))
    assert not saved.objects().unreadable
    assert_same(go_on(saved, current), go_on(other, current))


@every_game
@needs_gpu
def test_a_gpu_plays_the_same_episodes(name):
    on_cpu, on_gpu = (make(name, 3, device=device)[1] for device in ("cpu", "cuda"))
    assert_same(on_cpu.reset().to_dict(), on_gpu.reset().cpu().to_dict())
    check_env_specs(on_gpu)


@pytest.mark.slow
def test_the_games_pass_on_the_simulated_gpu():
    run_tests_on_simulated_gpu(__file__, "-k", "a_gpu_plays")


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("BANDIT", {"n_arms": 1}, "task.n_arms is 1, but must be at least 2"),
        ("BANDIT", {"arms": 3}, "Did you mean n_arms"),
        ("MATRIX", {"payoff": [[1, 2], [3]]}, "square matrix"),
        ("MATRIX", {"payoff": [1, 2]}, "task.payoff is 1, but must be a list"),
        ("MEMORY", {"max_steps": 1}, "at least 2"),
        ("TWO_STEP", {"risky_payoff": [[1]]}, "2 by 2"),
    ],
)
def test_a_bad_config_is_named(name, config, message):
    with pytest.raises(ConfigError, match=message):
        GamesTask[name].get_task(config).check_config()
