"""`from_pettingzoo` and `from_gymnasium`: groups, spaces, messages, restores and `check`."""

import functools
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import check_env_specs

from benchmarl.cli import commands
from benchmarl.environments import from_gymnasium, from_pettingzoo, task_config_registry
from benchmarl.errors import CheckpointError, ConfigError, MissingPackageError, SimulatorError
from benchmarl.evaluation.check_task import inspect_task
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import CnnConfig, MlpConfig
from support import env_toys
from support.env_toys import (
    MIXED,
    NESTED,
    VALUE,
    GlobalDraws,
    OftenOver,
    Spaces,
    Toy,
    Unseeded,
    box,
)
from support.helpers import TINY, assert_same, outcome, python, tiny, trained

SMALL = [f"experiment.{name}={value}" for name, value in TINY.items()]


def make_toy_with_agents(*agents, wide=()):
    class Named(Toy):
        possible_agents = agents

        def action_space(self, agent):
            return spaces.Discrete(5 if agent in wide else 3)

    return Named


@pytest.mark.parametrize(
    ("make", "groups"),
    [
        (
            make_toy_with_agents("red_0", "blue_0", "red_10"),
            {"red": ["red_0", "red_10"], "blue": ["blue_0"]},
        ),
        (
            make_toy_with_agents("big_cat_1", "alice"),
            {"big_cat": ["big_cat_1"], "alice": ["alice"]},
        ),
        (make_toy_with_agents(0, 1), {"agent": ["0", "1"]}),
        (
            make_toy_with_agents("a_0", "a_1", "a_2", wide=["a_1"]),
            {"a_0": ["a_0", "a_2"], "a_1": ["a_1"]},
        ),
    ],
)
def test_groups_follow_names_and_spaces(make, groups):
    task = from_pettingzoo(make)
    assert task.group_map(task.get_env_fun(1, False, 0, "cpu")()) == groups


@pytest.mark.parametrize(
    "make",
    [
        make_toy_with_agents("a_0", "a_1", "a_2", wide=["a_1"]),
        pytest.param(make_toy_with_agents(0, 1), marks=pytest.mark.slow),
        pytest.param(make_toy_with_agents("big_cat_1", "alice"), marks=pytest.mark.slow),
    ],
)
def test_any_such_groups_are_trained(make):
    assert trained(from_pettingzoo(make), max_n_iters=1).total_frames == 12


def test_the_step_limit_is_the_smaller_of_the_tasks_and_the_environments():
    tasks = [from_gymnasium("CartPole-v1", max_steps=steps) for steps in (None, 7, 900)]
    assert [task.max_steps(None) for task in (*tasks, from_pettingzoo(Toy))] == [
        500,
        7,
        500,
        10_000,
    ]


def test_the_action_type_follows_the_space():
    tasks = [from_pettingzoo(Toy, continuous=continuous) for continuous in (False, True)]
    assert [task.supports_continuous_actions() for task in tasks] == [False, True]
    assert [task.supports_discrete_actions() for task in tasks] == [True, False]


def test_a_bug_in_the_environment_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        from_pettingzoo(make_sloppy_toy("step", lambda *_: 1 / 0))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"group_map": {"a": ["agent_0"]}}, "lacks agent_1, agent_2"),
        ({"group_map": {"a": ["agent0"]}}, "Did you mean agent_0"),
        ({"group_map": {"a": ["agent_0"], "b": ["agent_0"]}}, "twice"),
        ({"group_map": {"a": "agent_0"}}, "must be a list"),
        ({"group_map": {"next": Toy.possible_agents}}, "cannot be called 'next'"),
        ({"max_steps": 0}, "task.max_steps is 0"),
        ({"lenght": 3}, "unexpected keyword argument 'lenght'"),
    ],
)
def test_bad_options_are_named(keywords, message):
    with pytest.raises(ConfigError, match=message):
        from_pettingzoo(Toy, **keywords)


def test_a_wrong_factory_is_named():
    shared = Toy()
    for call, message in [
        (lambda: from_pettingzoo(lambda: shared), "the same environment each time"),
        (lambda: from_pettingzoo(env_toys), "env_toys is a module"),
        (lambda: from_pettingzoo(Toy()), "a run needs several"),
        (lambda: from_pettingzoo(Spaces), "from_gymnasium"),
        (lambda: from_gymnasium(Toy), "from_pettingzoo"),
        (lambda: from_pettingzoo("support.env_toys"), "cannot be called"),
        (lambda: from_pettingzoo("support.env_toys.Nothing"), "cannot be imported"),
        (lambda: from_gymnasium("CartPol-v1"), "Did you mean CartPole-v1"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    assert from_gymnasium("cartpole-V1").name == "CARTPOLE_V1"
    assert from_pettingzoo(Toy, name="simple spread").name == "OWN_SIMPLE_SPREAD"


def make_sloppy_toy(method, change):
    """Return a `Toy` class in which the results of `method` go through `change`."""

    def answer(self, *args, **kwargs):
        return change(*getattr(Toy, method)(self, *args, **kwargs))

    return type("Sloppy", (Toy,), {method: answer})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (type("Old", (Toy,), {"reset": lambda self: None}), r"Old\.reset takes no seed"),
        (make_sloppy_toy("reset", lambda seen, _: seen), r"Sloppy\.reset returns one value"),
        (make_sloppy_toy("step", lambda *parts: parts[:4]), r"Sloppy\.step returns 4 values"),
        (
            make_sloppy_toy("step", lambda o, _, *rest: (o, 1.0, *rest)),
            "rewards.*must be a dict by agent",
        ),
        (
            make_sloppy_toy("step", lambda o, _, *rest: (o, {0: 1}, *rest)),
            "have 0, which is not among",
        ),
        (
            make_sloppy_toy("step", lambda o, r, _, *rest: (o, r, {"__all__": True}, *rest)),
            "'__all__'",
        ),
        (
            make_sloppy_toy("step", lambda o, r, *rest: (o, dict.fromkeys(r), *rest)),
            "agent_0 is None",
        ),
        (
            make_sloppy_toy("step", lambda o, r, *rest: (o, dict.fromkeys(r, np.nan), *rest)),
            "is nan",
        ),
    ],
)
def test_a_result_of_the_wrong_form_is_named_before_training(make, message):
    with pytest.raises(ConfigError, match=message):
        from_pettingzoo(make)


def test_an_environment_needs_no_metadata():
    members = {name: value for name, value in vars(Toy).items() if name != "metadata"}
    bare = type("Bare", Toy.__bases__, members)
    assert trained(from_pettingzoo(bare), max_n_iters=1).task_name == "bare"


@pytest.mark.parametrize("reward", [1.0, [1.0, 1.0]])
def test_a_gymnasium_team_plays_until_its_last_agent_has_ended(reward):
    class Team(Spaces):
        n_agents = 2

        def __init__(self):
            pair = spaces.Tuple([box(1)] * 2), spaces.Tuple([spaces.Discrete(2)] * 2)
            super().__init__(pair[0], np.ones((2, 1), np.float32), pair[1])

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return super().reset()

        def step(self, action):
            self.time += 1
            return self.value, reward, [self.time >= 1, self.time >= 3], [False, False], {}

    run = tiny(from_gymnasium(Team))
    played = run.evaluator.play(run.policy, 0)
    assert (played.lengths.tolist(), played.mean_return) == ([3, 3], 3)


def test_the_environment_keeps_to_its_specs_and_sub_environments_start_apart():
    run = tiny(from_pettingzoo(Toy), on_policy_n_envs_per_worker=6)
    starts = [
        env.reset()["agent", "observation"][:, 0, 2] for env in (run.collector.env, run.test_env)
    ]
    assert len(set(torch.cat(starts).tolist())) == 8
    check_env_specs(from_gymnasium("CartPole-v1").get_env_fun(3, False, 0, "cpu")())


def test_a_limit_truncates_an_episode_and_keeps_its_last_observation():
    batch = tiny(from_pettingzoo(Toy, max_steps=4)).collector.collect()[0]
    assert batch["next", "truncated"].flatten().tolist() == [0, 0, 0, 1, 0, 0]
    assert not batch["next", "terminated"].any()
    assert batch["next", "agent", "observation"][:, 0, 0].tolist() == [2, 3, 4, 5, 2, 3]
    assert batch["next", "agent", "info", "time"][:, 0, 0].tolist() == [1, 2, 3, 4, 1, 2]


def test_nested_observations_and_an_image_reach_the_model_intact():
    task = from_gymnasium(functools.partial(Spaces, NESTED, VALUE))
    with pytest.raises(ConfigError, match="Use CnnConfig"):
        tiny(task)
    run, given = tiny(task, model=CnnConfig([2], mlp_num_cells=[4], image_scale=0.5)), []
    (network,) = next(m for m in run.policy.modules() if hasattr(m, "cnn")).cnn.networks
    network.register_forward_pre_hook(lambda _, inputs: given.append(inputs))
    run.run()
    image, vector = (part[0] for part in given[0])
    assert torch.equal(image * 2, torch.tensor(VALUE["camera"]).float())
    assert sorted(vector.tolist()) == sorted([0, 1, 0, 70_001, 0, 1, 0, 0, 1, 1, 0, 1, 0.25, -3])
    seen = run.collector.collect()[0, 0]["agent", "observation"][0]
    assert (seen["room"].tolist(), seen["body", "0"].tolist()) == ([0, 1, 0], [0, 1, 0, 0, 1])
    assert seen["camera"].dtype == torch.uint8
    trained(from_gymnasium(functools.partial(Spaces, NESTED, VALUE), flatten=True), "iql")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"camera": np.zeros((1, 3))}, r"\['camera'\] of agent_0 has shape \[1, 3\].*\[5, 5, 3\]"),
        ({"body": ([1, 2],)}, r"\['body'\]\[1\] of agent_0 is missing"),
        ({"room": 2}, r"\['room'\] of agent_0 is 2, which is not in its space"),
    ],
)
def test_an_observation_that_disagrees_with_its_space_is_named_before_training(change, message):
    with pytest.raises(ConfigError, match=message):
        from_gymnasium(functools.partial(Spaces, NESTED, VALUE | change))


def score_action(action):
    """Return the fraction of an action's components that are close to 1."""
    parts = action.values() if isinstance(action, dict) else [action]
    return np.mean([np.mean(np.abs(np.asarray(part) - 1.0) < 0.3) for part in parts])


MANY = spaces.MultiDiscrete([5] * 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "algorithm"),
    [
        (spaces.MultiDiscrete([3, 4], start=[0, -2]), "iql"),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(2)), "isac"),
        (spaces.Dict(a=spaces.Box(0, 4, (1,)), b=spaces.Box(-4, 2, (1, 2))), "ippo"),
        (spaces.Box(-np.inf, np.inf, (1,)), "ippo"),
        (MANY, "mappo"),
        (MIXED, "ippo"),
    ],
    ids=lambda value: re.sub(r"\W+", "_", str(value))[:30],
)
def test_actions_of_several_parts_are_learned(space, algorithm):
    def pay(action):
        parts = action.values() if isinstance(action, dict) else [action]
        return score_action(action) - 0.3 * sum(
            np.abs(np.asarray(part) - 1.0).mean() for part in parts
        )

    sizes = {"n_envs_per_worker": 32, "collected_frames_per_batch": 256}
    run = trained(
        from_gymnasium(functools.partial(Spaces, chosen=space, pay=pay)),
        algorithm,
        **{f"{kind}_policy_{name}": n for kind in ("on", "off") for name, n in sizes.items()},
        on_policy_minibatch_size=128,
        off_policy_train_batch_size=128,
        off_policy_n_optimizer_steps=20,
        off_policy_memory_size=4000,
        exploration_anneal_frames=4000,
        max_n_iters=16,
        lr=0.02,
        evaluation_interval=10**6,
    )
    assert run.results.last_evaluation.mean_return > 0.8


@pytest.mark.parametrize(
    ("space", "algorithm"), [(MANY, "qmix"), (MIXED, "masac"), (MIXED, "iddpg")]
)
def test_an_algorithm_that_cannot_make_an_action_names_one_that_can(space, algorithm):
    with pytest.raises(ConfigError, match=r"mappo (or|and) ippo"):
        tiny(from_gymnasium(functools.partial(Spaces, chosen=space)), algorithm)


def test_a_sub_environment_that_is_done_at_its_reset_starts_again_and_leaves_the_others_alone():
    def first_draws(share):
        run = tiny(from_pettingzoo(OftenOver, share=share), on_policy_n_envs_per_worker=12)
        batch = run.collector.collect()
        assert batch["agent", "mask"].all()
        return batch["agent", "observation"][:, 0, 0, 2]

    assert 0 < (first_draws(0.4) == first_draws(0)).sum() < 12
    with pytest.raises(SimulatorError, match="already over after each of 100 resets"):
        from_pettingzoo(OftenOver, share=1)


@pytest.mark.parametrize("make", [pytest.param(Toy, marks=pytest.mark.slow), GlobalDraws])
def test_a_restore_needs_the_factory_again_and_is_exact(make):
    whole, half = (trained(from_pettingzoo(make), max_n_iters=n) for n in (4, 2))
    with (
        mock.patch.object(make, "__init__", side_effect=AssertionError),
        pytest.raises(CheckpointError, match=f"came from '{make.__name__}'.*task.factory="),
    ):
        Experiment.reload_from_file(half.folder_name)
    Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4}, factory=make).run()
    assert_same(outcome(whole.folder_name), outcome(half.folder_name))


def test_a_simulator_that_does_not_repeat_itself_restarts_and_says_so(capsys):
    half = trained(from_pettingzoo(Unseeded), max_n_iters=2)
    run = Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4}, factory=Unseeded)
    assert "Episodes restart, since the simulator did not repeat" in capsys.readouterr().err
    assert run.collector.collect()["agent", "observation"][:, 0, 0, 0].tolist() == [1, 1]
    with pytest.raises(ConfigError, match=r"did not repeat.*accept_unsaved_state"):
        run.run()


@pytest.mark.slow
def test_the_command_line_takes_a_dotted_path_in_the_working_folder():
    shutil.copy(env_toys.__file__, "my_env.py")
    task = ["task=pettingzoo/own", "task.factory=my_env.ComeAndGo", "+task.length=7"]
    task.append("task.group_map={a:[agent_0],b:[agent_1,agent_2]}")
    command = ["-m", "benchmarl", "run", "algorithm=mappo", *task, *SMALL]
    python(*command, "experiment.run_name=r", "experiment.max_n_iters=2")
    resume = ["resume", "r", "experiment.max_n_iters=4"]
    with pytest.raises(SystemExit, match=r"came from 'my_env\.ComeAndGo'"):
        commands.main(resume)
    with pytest.raises(SystemExit, match=r"came from 'my_env\.ComeAndGo'"):
        commands.main([*resume, "task.factory="])
    commands.main([*resume, "task.factory=support.env_toys.ComeAndGo"])
    groups = {"a": ["agent_0"], "b": ["agent_1", "agent_2"]}
    task = from_pettingzoo(env_toys.ComeAndGo, length=7, group_map=groups)
    assert_same(outcome(trained(task, model=MlpConfig()).folder_name), outcome("r"))


def test_check_tells_what_a_task_is(capsys):
    commands.main(["check", "task=pettingzoo/own", "task.factory=support.env_toys.WaitsByMask"])
    printed = capsys.readouterr().out
    for line in [
        r"Group agent: +3 agents: agent_0, agent_1, agent_2",
        r"observes +observation \[3\] float32",
        r"acts +discrete, 3, masked",
        r"Algorithms: +mappo ippo maddpg masac isac qmix vdn iql ia2c maa2c happo mat qplex "
        r"pqn_vdn\s+rainbow\s+iqn\s+coma\s+wqmix\s+hasac\s+sable\n",
        r"Models: +mlp gnn gru lstm communication\n",
        r"Speed: +[\d,]+ steps a second",
        r"Random play: +return 3[67]\.\d+ over 10 episodes",  # 1 + ... + 8, and actions of 1/2.
        r"Compiled: +all but the simulator itself",
        r"Exact restore: +yes",
    ]:
        assert re.search(line, printed), line


@pytest.mark.slow
def test_check_names_what_is_wrong():
    def check(task):
        return inspect_task(task, ExperimentConfig())

    assert check(from_pettingzoo(Unseeded)).lines["Exact restore"].startswith("no: ")
    beyond = functools.partial(Spaces, spaces.Box(0, 1, (2,)), np.array([0.5, 7.0]), MIXED)
    found = check(from_gymnasium(beyond))
    assert found.lines["Algorithms"] == "mappo ippo ia2c maa2c happo"
    (fault,) = found.faults
    assert fault.startswith("The observation of agent_0 is 0.5 to 7, which is not in its space")
    found = check(task_config_registry["games/bandit"].get_from_yaml())
    assert (found.lines["Compiled"], found.lines["Exact restore"]) == ("yes", "yes")


def test_a_missing_simulator_is_one_line_with_its_command(capsys):
    task = task_config_registry["rware/tiny_2ag"].get_from_yaml()
    with mock.patch("importlib.util.find_spec", lambda name: name != "rware" or None):
        with pytest.raises(MissingPackageError, match=r"^[^\n]*Run: pip install rware$"):
            tiny(task, task_config={"backend": "original"})
        tiny(task, task_config={"backend": "torch"})
        commands.main(["list"])
    printed = capsys.readouterr().out
    assert "built in; for task.backend=original not installed: pip install rware" in printed
    assert re.search("Tasks of smacv2.*experimental", printed)
