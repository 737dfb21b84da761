"""VMAS tasks: `from_vmas`, the checks of options, random streams, restores and heuristics."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from vmas.scenarios.balance import HeuristicPolicy

from benchmarl.cli.commands import main
from benchmarl.environments import GamesTask, VmasTask, from_vmas, task_config_registry
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.vmas.heuristics import make_heuristic_policy
from benchmarl.errors import CheckpointError, ConfigError
from benchmarl.hydra_config import compose_task_and_config
from support.helpers import (
    TINY,
    assert_same,
    json_points,
    newest_checkpoint,
    outcome,
    python,
    tiny,
    trained,
)
from support.toys import Countdown, Reach
from support.vector_envs import check_simulator_restores, open_simulator, play_randomly

SOURCE = """
import torch
from support.toys import Reach

class Scenario(Reach):
    def make_world(self, batch_dim, device, pay=1.0):
        self.pay = pay
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        return torch.ones_like(agent.state.pos[:, 0]) * self.pay {edit}
"""


@pytest.mark.slow
def test_a_scenario_compiles_and_restores_in_a_new_process():
    task = from_vmas(Reach, max_steps=8, n_agents=3)
    straight, half = (trained(task, compile="always", max_n_iters=n) for n in (4, 2))
    assert "eager" not in straight.compile_report()
    assert len(straight.group_map["agents"]) == 3
    assert straight.task_name == "reach"
    assert json_points(straight.folder_name)
    command = ["resume", half.folder_name, "experiment.max_n_iters=4", "--import", "support.toys"]
    python("-m", "benchmarl", *command)
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))


@pytest.mark.slow
def test_an_edited_source_or_argument_meets_no_stale_code(monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def rewards(edit, **keywords):
        Path("my_world.py").write_text(SOURCE.format(edit=edit))
        importlib.invalidate_caches()
        sys.modules.pop("my_world", None)
        task = from_vmas(importlib.import_module("my_world").Scenario, max_steps=8, **keywords)
        assert task.name == "MY_WORLD"
        run = tiny(task, compile="always")
        values = run.collector.collect()["next", "agents", "reward"].unique().tolist()
        assert run.collector.compiler.calls >= 5
        return values

    assert (rewards("+ 2"), rewards("+ 3"), rewards("+ 3", pay=10.0)) == ([3], [4], [13])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((Reach(),), "task.scenario"), ((int,), "BaseScenario"), ((Reach, 0), "task.max_steps")],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        from_vmas(*arguments)


def test_the_command_line_names_a_scenario_by_its_dotted_path():
    own = ["task=vmas/own", "task.scenario=support.toys.Reach", "+task.n_agents=3"]
    task, _ = compose_task_and_config(own)
    assert task == from_vmas(Reach, n_agents=3)
    assert len(VmasTask) == 28
    with pytest.raises(ConfigError, match=r"task\.scenario has no value"):
        tiny("own")


def test_a_keyword_that_make_world_lacks_is_named():
    class Strict(Reach):
        def make_world(self, batch_dim, device): ...

    with pytest.raises(ConfigError, match=r"task\.n_agent is given, but"):
        tiny(from_vmas(Strict, n_agent=3))


def test_a_scenario_in_place_of_a_task_in_the_registry_is_explained(monkeypatch):
    monkeypatch.setitem(task_config_registry, "vmas/reach", Reach)
    with pytest.raises(ConfigError, match=r"must be a task, such as from_vmas"):
        compose_task_and_config(["task=vmas/reach"])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("support.toys.Raech", "cannot be imported.*Did you mean .*support.toys.Reach"),
        ("support/toys.py", "Did you mean .*support.toys.Reach"),
        ("support.toys", "must be a subclass of BaseScenario.*support.toys.Reach"),
        ("no_such_file.Reach", "No module named 'no_such_file'"),
        ("vmas.simulator.scenario.BaseScenario", "does not define make_world, observation"),
        ("os.abort", "must be a subclass of BaseScenario"),
    ],
)
def test_a_wrong_path_is_explained_and_never_called(path, message):
    with pytest.raises(ConfigError, match=message):
        compose_task_and_config(["task=vmas/own", f"task.scenario={path}"])


class Lenient(Reach):
    """Reads its keywords in the usual ways, and ignores the others."""

    def make_world(self, batch_dim, device, **keywords):
        self.size = keywords.get("agent_radius", 0.1)
        self.weights = [value for key, value in keywords.items() if key == "weight"]
        return super().make_world(batch_dim, device, keywords.pop("n_agents", 2))


class Keeping(Reach):
    def make_world(self, batch_dim, device, **keywords):
        self.options = keywords
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        return super().reward(agent) * self.options.get("pay", 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scenario", "read", "unread", "hint"),
    [
        (Lenient, {"agent_radius": 1, "n_agents": 3, "weight": 2}, "n_agent", "mean n_agents"),
        (Lenient, {"grad_enabled": True}, "size", "Check its spelling"),
        (Keeping, {"pay": 2}, "pai", "never reads it"),
        (Countdown, {"n_agents": 3}, None, ""),
    ],
)
def test_a_key_that_the_scenario_never_reads_is_named(scenario, read, unread, hint):
    before = torch.get_rng_state()
    assert from_vmas(scenario, **read).config.items() >= read.items()
    assert torch.equal(before, torch.get_rng_state())
    if unread:
        with pytest.warns(UserWarning, match=f"task.{unread} is given.*{hint}"):
            from_vmas(scenario, **read, **{unread: 1})
        own = ["task=vmas/own", f"task.scenario={__name__}.{scenario.__name__}"]
        with pytest.raises(ConfigError, match=f"task.{unread} is given.*{hint}"):
            compose_task_and_config([*own, f"+task.{unread}=1"])


class Shaped(Reach):
    def make_world(self, batch_dim, device, **keywords):
        self.scale = keywords.get("shaping_scale") if keywords.get("shaping") else 0
        self.masses = [keywords.get(f"mass_{i}") for i in range(2)]
        return super().make_world(batch_dim, device)


@pytest.mark.parametrize("key", ["shaping_scale", "mass_2"])
def test_a_key_that_only_other_settings_read_can_be_swept(key):
    own = ["task=vmas/own", f"task.scenario={__name__}.Shaped", "+task.shaping=false"]
    with pytest.warns(UserWarning, match=f"With these settings, Shaped does not read task.{key}"):
        compose_task_and_config([*own, f"+task.{key}=2"])


@pytest.mark.slow
def test_the_commands_find_a_scenario_in_the_working_folder(monkeypatch, capsys):
    source = SOURCE.format(edit="") + "\n\nclass Other(Scenario):\n    pass\n"
    Path("my_arena.py").write_text(source)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    own = "task.scenario=my_arena.Scenario"
    settings = [f"experiment.{name}={value}" for name, value in TINY.items()]
    command = ["run", "algorithm=ippo", "task=vmas/own", own, "task.max_steps=8", *settings]
    try:
        main([*command, "experiment.run_name=job", "experiment.max_n_iters=1"])
        assert "on vmas/my_arena" in capsys.readouterr().out
        for name in ("resume", "evaluate"):
            del sys.modules["my_arena"]
            with pytest.raises(SystemExit, match="--import my_arena"):
                main([name, "job"])
            assert "my_arena" not in sys.modules
            main([name, "job", own, *(["experiment.max_n_iters=2"] * (name == "resume"))])
        assert newest_checkpoint("job").name == "checkpoint_24.pt"
        with pytest.raises(SystemExit, match=r"scenario is my_arena.Scenario, not my_arena.Other"):
            main(["resume", "job", "task.scenario=my_arena.Other"])
    finally:
        sys.modules.pop("my_arena", None)


@pytest.mark.slow
def test_a_scenario_in_the_working_folder_is_swept_and_resumed():
    Path("my_arena.py").write_text(SOURCE.format(edit=""))
    own = ["task=vmas/own", "task.scenario=my_arena.Scenario", "task.max_steps=8", "+task.pay=2"]
    settings = [f"experiment.{name}={value}" for name, value in TINY.items()]
    command = ["sweep", "--folder", "out", "--workers", "1", "algorithm=ippo", *own, *settings]
    python("-m", "benchmarl", *command)
    (folder,) = (file.parent for file in Path("out").rglob("status.yaml"))
    assert "my_arena" in folder.name
    resume = ["resume", str(folder), "experiment.max_n_iters=5"]
    with pytest.raises(SystemExit, match="--import my_arena"):
        main(resume)
    assert "my_arena" not in sys.modules
    python("-m", "benchmarl", *resume, "--import", "my_arena")


def make_task(name, **config):
    task = VmasTask[name].get_task()
    task.config.update(config)
    return task


def test_a_task_is_named_after_its_class_but_never_like_a_built_in_one():
    names = [from_vmas(type(name, (Reach,), {})).name for name in ("MyWorld2D", "Balance")]
    assert names == ["MY_WORLD2_D", "OWN_BALANCE"]


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("BALANCE", {"n_agent": 3}, "has no key 'n_agent'.*Did you mean n_agents"),
        ("BALANCE", {"package_mass": 0}, "task.package_mass is 0"),
        ("BALANCE", {"n_agents": 0}, "task.n_agents is 0"),
        ("BALANCE", {"n_agents": 1}, r"cannot run vmas/balance with task.n_agents=1 \(Assertion"),
        ("SIMPLE_TAG", {"num_adversaries": 0}, "with task.num_adversaries=0"),
    ],
)
def test_a_bad_option_is_named(name, config, message):
    task = make_task(name, **config)
    with pytest.raises(ConfigError, match=message):
        task.check_config()
        task.check_env(task.get_env_fun(1, True, 0, "cpu")())


def test_specs_are_selected_by_group():
    task = make_task("BALANCE")
    env = task.get_env_fun(2, True, 0, "cpu")()
    assert list(task.observation_spec(env).keys(True, True)) == [("agents", "observation")]
    assert task.observation_spec(env)["agents"].shape == (4,)
    assert {key[:2] for key in task.info_spec(env).keys(True, True)} == {("agents", "info")}


def test_another_batch_of_environments_does_not_change_what_one_draws():
    def draw_starts(*, with_other):
        builder = EnvBuilder(from_vmas(Reach), True, "cpu", 0, False)
        training, other = builder.build(2, "training"), builder.build(2, "evaluation")
        starts = []
        for _ in range(2):
            with training.active(), training.active():
                starts.append(training.env.reset()["agents", "observation"])
            if with_other:
                with other.active():
                    other.env.reset()
        return torch.stack(starts)

    starts = draw_starts(with_other=False)
    assert torch.equal(starts, draw_starts(with_other=True))
    assert not torch.equal(*starts)


def test_the_world_and_the_random_stream_are_restored():
    check_simulator_restores(make_task("BALANCE", max_steps=8), continuous=True)


def test_a_state_that_does_not_fit_the_scenario_is_refused():
    with open_simulator(make_task("BALANCE")) as saved:
        state = saved.state_dict()
    with open_simulator(from_vmas(Reach)) as other, pytest.raises(CheckpointError, match="not fit"):
        other.load_objects(state)


def test_a_rollback_undoes_steps_resets_and_draws():
    with open_simulator(from_vmas(Reach, max_steps=2)) as simulator:
        _, current = play_randomly(simulator.env, 1)
        before = simulator.state_dict()
        with simulator.rollback_on_exit():
            play_randomly(simulator.env, 2, current)
        assert_same(before, simulator.state_dict())


@pytest.mark.parametrize("bootstrap", [False, True])
def test_the_time_limit_is_a_termination_unless_it_is_bootstrapped(bootstrap):
    class FirstIsDone(Reach):
        def done(self):
            return torch.arange(self.world.batch_dim) == 0

    task = from_vmas(FirstIsDone, max_steps=1)
    with open_simulator(task, bootstrap_time_limit=bootstrap) as simulator:
        step = play_randomly(simulator.env, 1)[0]["next"]
    assert step["done"].all()
    assert step["terminated"].flatten().tolist() == [True, not bootstrap]


def test_gradients_reach_actions_until_the_state_is_detached():
    with open_simulator(from_vmas(Reach), continuous=True) as simulator, torch.enable_grad():
        simulator.allow_gradients()
        action = torch.full((2, 2, 2), 0.5, requires_grad=True)
        step = simulator.env.step(simulator.env.reset().set(("agents", "action"), action))
        assert step["next", "agents", "observation"].requires_grad
        simulator.detach_state()
        assert all(tensor.grad_fn is None for tensor in simulator.objects().tensors)


def test_the_scenarios_heuristic_acts_for_each_agent():
    with open_simulator(make_task("BALANCE"), continuous=True) as simulator:
        observations = torch.randn(5, 4, 16)
        actions = make_heuristic_policy(simulator.env, "agents", None, "option")(observations)
    expected = HeuristicPolicy(continuous_action=True).compute_action(observations[:, 2], 1.0)
    assert torch.equal(actions[:, 2], expected)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (GamesTask.BANDIT.get_task(), "not a VMAS scenario"),
        (from_vmas(Reach), "has no HeuristicPolicy"),
        (make_task("BALANCE"), "needs continuous actions"),
    ],
)
def test_a_heuristic_that_cannot_act_is_refused(task, message):
    with open_simulator(task) as simulator, pytest.raises(ConfigError, match=message):
        make_heuristic_policy(simulator.env, "agents", None, "option")
