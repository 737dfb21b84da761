"""An environment that is written as batched functions trains, compiles whole and is restored."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Discrete, MultiDiscrete
from scipy import stats
from torchrl.envs import check_env_specs

from benchmarl.cli import commands
from benchmarl.environments import from_functional, task_config_registry
from benchmarl.environments.functional import Group, Observation, choose_among, sample_distinct
from benchmarl.errors import CheckpointError, ConfigError, SimulatorError
from benchmarl.experiment import Experiment
from benchmarl.models import GruConfig
from benchmarl.storage.run_identity import get_non_default_settings
from benchmarl.storage.status_files import Status
from benchmarl.tensordict_utils import flatten_tensors
from support.functional_toys import Duel, Glide, Walk, by_team
from support.helpers import ROOT, TINY_COMMAND, assert_same, tiny, trained
from support.restoring import check_split_equals_straight, train_and_restore

GRID_WORLDS = [name for name in task_config_registry if name.startswith(("lbf/", "rware/"))]


def make_task(source, **options):
    if not isinstance(source, str):
        return from_functional(source, **options)
    task = task_config_registry[source].get_from_yaml()
    task.config.update({"max_steps": 8, **options})
    return task


def make_env(source, n_envs=64, seed=0, **options):
    return make_task(source, **options).get_env_fun(n_envs, False, seed, "cpu")()


def play(env, n_steps, **actions):
    """Step without any reset, and return the outputs as `[n_envs, n_steps]`."""
    current, outputs = env.reset(), []
    for _ in range(n_steps):
        current = env.rand_action(current)
        for group, action in actions.items():
            current[group, "action"] = torch.full_like(current[group, "action"], action)
        step = env.step(current)
        outputs.append(step["next"])
        current = env.step_mdp(step)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("source", [Walk, Glide, Duel, GRID_WORLDS[0], GRID_WORLDS[-1]])
def test_specs_describe_the_environment(source):
    check_env_specs(make_env(source, 3))


def test_an_early_end_is_a_termination_that_lasts_and_pays_once():
    steps = play(make_env(Walk, slip=0.0, max_steps=3), 5, agents=1)
    terminated = steps["terminated"][..., 0]
    assert terminated.sum(1).unique().tolist() == [3, 4, 5]
    assert terminated[:, 2:].all()
    assert not steps["truncated"].any()  # Not even for those that end at the limit.
    assert (steps["agents", "reward"].sum(1) == 1).all()
    assert torch.equal(steps["info", "success"].bool(), steps["terminated"])


def test_the_limit_truncates_unless_the_environment_says_otherwise():
    class Timed(Walk):
        time_limit_terminates = True

    cut, ended = (play(make_env(cls, slip=0.0, max_steps=3), 4, agents=0) for cls in (Walk, Timed))
    assert cut["truncated"][0, :, 0].tolist() == [False, False, True, True]
    assert not cut["terminated"].any()
    assert torch.equal(ended["terminated"], cut["truncated"])


def test_continuous_actions_are_clipped_and_an_episode_may_truncate_itself():
    steps = play(make_env(Glide), 5, agents=9)
    assert (steps["agents", "reward"][:, 0] == 2).all()
    assert torch.equal(steps["truncated"], steps["state"] > 2)
    assert not steps["terminated"].any()
    assert steps["state"].max() < 5  # A finished episode does not move on.


def test_waiting_and_dead_agents_are_masked():
    steps = play(make_env(Duel, risk=0.0), 7, red=0, blue=0)
    assert steps["red", "mask"][0, :, 0].tolist() == [False, True] * 3 + [True]
    assert steps["blue", "mask"][0, :, 0].tolist() == [True, False] * 3 + [True]
    assert torch.equal(steps["red", "observation"][..., 0] > 0, steps["red", "mask"])
    assert steps["red", "action_mask"][~steps["red", "mask"]].all()
    assert steps["red", "truncated"][:, -1].all()

    steps = play(make_env(Duel, risk=1.0), 3, red=1, blue=1)
    assert steps["red", "terminated"].all()
    assert not steps["red", "mask"].any()
    assert steps["blue", "terminated"][0, :, 0, 0].tolist() == [False, True, True]
    assert steps["terminated"][0, :, 0].tolist() == [False, True, True]  # Nobody is left.


@pytest.mark.parametrize("mode", ["never", pytest.param("always", marks=pytest.mark.slow)])
def test_paying_a_dead_agent_is_an_error(mode):
    class Generous(Duel):
        def step(self, state, actions):
            return super().step(state, actions)._replace(reward=by_team(state["mood"]))

    with pytest.raises(SimulatorError, match="that are not alive"):
        trained(from_functional(Generous, risk=1.0), compile=mode)


@pytest.mark.parametrize("mode", ["never", pytest.param("always", marks=pytest.mark.slow)])
def test_a_callback_may_change_the_rules_but_not_lengthen_the_episodes(mode):
    run = tiny(from_functional(Walk, length=50), compile=mode, evaluation=False)
    run.step()
    run.collector.env.rules.max_steps = 1
    assert run.collector.collect()["next", "truncated"].all()
    run.collector.env.rules.max_steps = 9
    with pytest.raises(SimulatorError, match="risen from 8 to 9"):
        run.collector.collect()


def test_an_optional_key_at_its_default_makes_no_other_task():
    tasks = [make_task(GRID_WORLDS[0], **extra) for extra in ({}, {"normalize_reward": True})]
    tasks[1].check_config()
    assert tasks[0] == tasks[1]


def test_the_environment_has_its_own_random_stream():
    def walk(seed, global_seed):
        env = make_env(Walk, seed=seed, slip=0.5)
        torch.manual_seed(global_seed)
        return play(env, 4, agents=1)["agents", "observation"]

    assert torch.equal(walk(0, 0), walk(0, 1))
    assert not torch.equal(walk(0, 0), walk(1, 0))


@pytest.mark.parametrize(
    "source",
    [
        Walk,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (Glide, Duel, *GRID_WORLDS)),
    ],
)
def test_compiled_steps_and_resets_equal_eager_ones(source):
    options = {"field_size": [4, 4], "max_steps": 20} if "coop" in str(source) else {}
    sizes = {"on_policy_n_envs_per_worker": 20, "on_policy_collected_frames_per_batch": 500}
    eager, compiled = (
        tiny(make_task(source, **options), compile=mode, evaluation=False, **sizes).collector
        for mode in ("never", "always")
    )
    for _ in range(3):
        batches = (flatten_tensors(each.collect()) for each in (eager, compiled))
        torch.testing.assert_close(*batches, rtol=1e-4, atol=1e-4)
    lines = [*compiled.stepper.report(), *compiled.resets.report()]
    assert len(lines) > 1
    assert all(": compiled" in line for line in lines), lines


@pytest.mark.parametrize(
    ("cls", "algorithm", "options"),
    [
        (Walk, "mappo", {}),
        pytest.param(Walk, "mappo", {"compile": "always"}, marks=pytest.mark.slow),
        pytest.param(Glide, "masac", {}, marks=pytest.mark.slow),
        pytest.param(Duel, "qmix", {}, marks=pytest.mark.slow),
        pytest.param(
            Duel, "mappo", {"compile": "always", "model": GruConfig(8)}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_is_restored_exactly(cls, algorithm, options):
    train_and_restore(from_functional(cls), algorithm, **options)


def test_the_grid_worlds_are_restored_exactly():
    check_split_equals_straight(
        {n: {"task": make_task(n)} for n in GRID_WORLDS[:: len(GRID_WORLDS) - 1]}
    )


@pytest.mark.slow
def test_every_grid_world_is_restored_exactly_when_compiled_and_in_a_new_process():
    cases = {name: {"task": make_task(name), "compile": "always"} for name in GRID_WORLDS}
    check_split_equals_straight(cases, new_process=True)


def test_mappo_learns_to_walk():
    sizes = {"on_policy_collected_frames_per_batch": 800, "on_policy_minibatch_size": 400}
    run = trained(
        from_functional(Walk, length=6, main_metric="success"),
        on_policy_n_envs_per_worker=100,
        evaluation_episodes=100,
        evaluation_interval=8000,
        evaluation_deterministic_actions=False,
        max_n_iters=10,
        lr=0.03,
        **sizes,
    )
    final = Status.read(run.folder_name).final_evaluation
    assert np.mean(final["success"]) > 0.8  # Random play has under 0.2.


def test_the_command_line_runs_it_and_a_checkpoint_does_not_call_it():
    task = ["task=functional/own", "task.factory=support.functional_toys.Walk", "+task.length=2"]
    commands.main(["run", TINY_COMMAND[0], *TINY_COMMAND[3:], *task, "experiment.run_name=walk"])
    with pytest.raises(CheckpointError, match="name it again"):
        Experiment.reload_from_file("walk")
    run = Experiment.reload_from_file("walk", factory=Walk)
    assert (run.task.env_name(), run.task.name) == ("functional", "WALK")
    assert run.test_env.rules.length == 2


def break_walk(method, change):
    """Return a `Walk` in which `change(result, *arguments)` replaces one method's result."""

    def broken(self, *arguments):
        return change(getattr(Walk, method)(self, *arguments), *arguments)

    return type("Broken", (Walk,), {method: broken})


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("get_groups", lambda _: {"next": Group(2, Discrete(2))}, "cannot be called 'next'"),
        ("get_groups", lambda _: {"a": Group(2, MultiDiscrete([2]))}, "Use Gymnasium's Discrete"),
        ("reset", lambda s, _: {**s, "size": 3}, "'size' as a int, not a tensor"),
        ("reset", lambda s, _: {**s, "map": torch.zeros(4)}, r"shape \[4\].*must be \[1, ...\]"),
        ("reset", lambda s, n: {**s, "step": torch.zeros(n)}, "counted for you"),
        ("observe", lambda o, _: Observation(o.observation["agents"]), "by group, as in"),
        ("observe", lambda _, s: Observation({"agents": s["position"]}), "no features"),
        ("observe", lambda o, _: (torch.rand(1), o)[1], "draws random numbers"),
        ("step", lambda t, s, _: (s["position"].add_(1), t)[1], r"\['position'\] in place"),
        ("step", lambda t, s, _: (s["position"].add_(0), t)[1], r"\['position'\] in place"),
        (
            "step",
            lambda t, s, _: (s.update(t.changes), t._replace(changes={}))[1],
            r"assigns state\['position'\], which has no effect",
        ),
        (
            "observe",
            lambda o, s: o._replace(alive={"agents": s["position"] > 0}),
            "pays agents of agents that are not alive",
        ),
        ("step", lambda t, *_: t._replace(reward={"agent": None}), "Did you mean agents"),
        ("step", lambda t, *_: t._replace(terminated=t.terminated.any()), "terminated with shape"),
        ("step", lambda t, *_: t._replace(changes={"pos": None}), "reset does not return"),
        (
            "step",
            lambda t, s, _: t._replace(changes={"position": s["position"] / 2}),
            "as torch.float32, but it must be torch.int64",
        ),
    ],
)
def test_a_mistake_is_named_at_once(method, change, message):
    with pytest.raises(ConfigError, match=message):
        from_functional(break_walk(method, change))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Walk, {"lenght": 3}, "unexpected keyword argument 'lenght'"),
        (Walk, {"max_steps": 0}, "max_steps is 0"),
        (dict, {}, "not a FunctionalEnv"),
        (GRID_WORLDS[0], {"backend": "jax"}, "task.backend is 'jax'"),
        (GRID_WORLDS[0], {"rules": "v2", "backend": "original"}, "task.rules is 'v2'"),
        (GRID_WORLDS[0], {"render_mode": "human"}, "set task.backend=original"),
        (GRID_WORLDS[0], {"players": 65}, "fewer cells"),
        (GRID_WORLDS[0], {"max_player_level": [1, 2, 3]}, "but players is 2"),
        (GRID_WORLDS[2], {"min_food_level": 4}, "no food above 3"),
        (GRID_WORLDS[-1], {"shelf_columns": 4}, "must be odd"),
        (GRID_WORLDS[-1], {"request_queue_size": 32}, "number of shelves, 32"),
        (GRID_WORLDS[-1], {"layout": "xx\n.."}, "at least one g"),
    ],
)
def test_a_bad_option_is_named(source, options, message):
    with pytest.raises(ConfigError, match=message):
        tiny(make_task(source, **options))


@pytest.mark.parametrize(
    ("name", "shape"), [(GRID_WORLDS[0], (256, 256)), ("rware/tiny_2ag", (352, 320))]
)
def test_a_grid_world_records_videos(name, shape):
    run = trained(make_task(name), render=True, max_n_iters=1)
    assert list(run.folder_name.rglob("*.mp4"))
    envs = [make_env(name, seed=seed) for seed in (0, 0, 1)]
    frames = [(env.reset(), np.asarray(env.render()))[1] for env in envs]
    assert frames[0].shape == (*shape, 3)
    assert [np.array_equal(frames[0], frame) for frame in frames] == [True, True, False]


def test_a_stored_run_keeps_its_back_end_its_rule_and_its_name():
    pytest.importorskip("lbforaging")
    folder = shutil.copytree(ROOT / "test/fixtures/released_foraging", "foraging")
    stored = yaml.safe_load((Path(folder) / "config.yaml").read_text())
    run = Experiment.reload_from_file(folder, {"max_n_iters": 3})
    assert (run.task.config["backend"], run.task.config["rules"]) == ("original", "v3")
    run.run()
    assert run.folder_name.samefile(folder)

    def identify(**options):
        task = {**stored["task"], "fields": {**stored["task"]["fields"], **options}}
        return get_non_default_settings({**stored, "task": task})

    assert "task.backend" not in identify()
    assert identify(backend="original", rules="v3") == identify()
    assert identify(backend="torch", rules="v3") != identify()
    assert identify(backend="original", rules="paper") != identify()


def test_distinct_samples_are_uniform_over_all_orders():
    torch.manual_seed(0)
    samples, counts = sample_distinct(6000, 5, 3).unique(dim=0, return_counts=True)
    assert list(map(tuple, samples.tolist())) == list(itertools.permutations(range(5), 3))
    assert stats.chisquare(counts).pvalue > 1e-3
    assert sample_distinct(2, 5, 0).shape == (2, 0)


def test_a_choice_is_uniform_among_the_candidates():
    torch.manual_seed(0)
    candidates = torch.tensor([[False, True, True, False, True], [False] * 5]).repeat(3000, 1, 1)
    chosen = choose_among(candidates)
    assert_same(chosen.sum(-1), torch.tensor([1, 0]).expand(3000, 2))
    assert not (chosen & ~candidates).any()
    assert stats.chisquare(chosen[:, 0, [1, 2, 4]].sum(0)).pvalue > 1e-3
