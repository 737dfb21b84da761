"""A user's own algorithm, model, task and callback, with no edit to the package."""

import copy
import dataclasses
import importlib
import pickle
import runpy
import sys
from pathlib import Path
from unittest import mock

import hydra
import omegaconf
import pytest
from hydra.core.config_store import ConfigStore

from benchmarl import environments, hydra_config
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.cli.commands import main
from benchmarl.errors import ConfigError
from benchmarl.experiment import Callback
from benchmarl.models import MlpConfig, model_config_registry
from support.helpers import ROOT, python, scalars, tiny

EXAMPLES = ROOT / "examples" / "extending"
CONF = ["--config-dir", str(EXAMPLES / "conf")]
OWN = ["algorithm=dqn", "task=corridor/middle", "model=layers/residual", "experiment=short"]
CALLBACKS = "callbacks=[{_target_:my_callback.BestReward,group:walkers}]"


def forget_examples():
    for file in EXAMPLES.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture(autouse=True)
def _nothing_stays_registered(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    store = ConfigStore.instance().repo
    for group in ("algorithm", "task"):
        monkeypatch.setitem(store, group, copy.copy(store[group]))
    with (
        mock.patch.dict(algorithm_config_registry),
        mock.patch.dict(model_config_registry),
        mock.patch.dict(environments.task_config_registry),
        mock.patch.dict(environments._task_class_registry.data),
    ):
        yield
    forget_examples()


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert not list(Path().rglob("*.csv"))
    return stop.value.code


@pytest.mark.parametrize(
    ("name", "at_least"),
    [("my_algorithm", 2.9), ("my_model", 2.7), ("my_task", 4.0), ("my_callback", 0.85)],
)
def test_an_example_learns(name, at_least):
    experiment = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["experiment"]
    assert experiment.results.last_evaluation.mean_return > at_least


def test_a_hydra_script_uses_all_four():
    python(EXAMPLES / "my_run.py", "experiment.run_name=job")
    (first, *_, last) = scalars("job")["best_reward"]
    assert last[1] > first[1] + 0.3


def test_the_commands_use_all_four(capsys):
    job = ["experiment.run_name=job", "experiment.max_n_iters=1", CALLBACKS]
    main(["run", *OWN, "--import", "my_run", *CONF, *job])
    assert "dqn on corridor/middle" in capsys.readouterr().out

    forget_examples()
    with pytest.raises(SystemExit, match=r"--import my_algorithm"):
        main(["resume", "job"])
    assert "my_algorithm" not in sys.modules
    with pytest.warns(UserWarning, match="had the callbacks BestReward"):
        main(["evaluate", "job", "--import=my_run"])
    assert "my_callback" not in sys.modules

    resume = ["resume", "job", "--import", "my_run", "experiment.max_n_iters=2", CALLBACKS]
    with pytest.raises(SystemExit, match="lacks the running episodes"):
        main(resume)
    main([*resume, "experiment.resume.accept_unsaved_state=true"])
    assert len(scalars("job")["best_reward"]) == 2


@pytest.mark.slow
def test_a_sweep_is_checked_before_it_trains():
    sweep = ["run", "-m", "--import", "my_run", *CONF, *OWN[1:], "algorithm=ippo,dqn"]
    assert "gamma is 2" in refusal(*sweep, "experiment.gamma=0.9,2")
    assert "cannot be imported" in refusal(*sweep, "callbacks=[],[my_callback.Best]")
    main([*sweep, "experiment.max_n_iters=1", CALLBACKS])
    assert len(list(Path("multirun").rglob("best_reward.csv"))) == 2


def test_a_module_is_found_in_the_working_directory():
    Path("beside.py").write_text("")
    with mock.patch.dict(sys.modules):
        main(["list", "--import", "beside"])


@pytest.mark.parametrize("flags", [CONF, ["--import", "my_run"]])
def test_list_shows_them(flags, capsys):
    main(["list", *flags])
    printed = capsys.readouterr().out
    assert all(name in printed for name in (" dqn", "layers/residual", "corridor/middle"))
    assert "Tasks of corridor (task=...), your own" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*CONF, "algorithm=dqn"], "must be in algorithm_config_registry: --import"),
        ([*CONF, "task=corridor/middle"], "must be in task_config_registry: --import"),
        ([*CONF, "model=layers/residual"], "must be in model_config_registry: --import"),
        (["--import=my_run", "algorithm=dqnn"], "Did you mean dqn"),
        (["--import=my_run", "model=residual"], "Did you mean layers/residual"),
        ([*CONF, "task=corridor/midle"], "Did you mean corridor/middle"),
        (["--import=my_run", *CONF, *OWN, "model.with=3"], "Did you mean width"),
        (["--import=my_run", *CONF, *OWN, "algorithm.los_function=3"], "mean loss_function"),
        (["--import=my_run", *CONF, *OWN, "model.activation_class=no.Such"], "be imported"),
    ],
)
def test_what_is_missing_is_named(arguments, message):
    assert message in refusal("run", "algorithm=ippo", "task=games/bandit", *arguments)


@pytest.mark.parametrize("command", ["run", "run -m", "sweep", "check"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"lr: 1\ngamma 2\nlmbda: 3", 'mine.yaml", line 2'),
        (b"lr: 1\nlr: 2", "duplicate key lr"),
        (b"lr: !!python/name:os.getcwd", "could not determine a constructor"),
        (b"defaults: base_experiment", "'experiment/mine', defaults must be a list"),
        (b"3", "A YAML file cannot be read"),
        ("# café".encode("cp1252"), "conf is not UTF-8"),
        ("lr: 1".encode("utf-16"), "conf is not UTF-8"),
    ],
)
def test_a_users_yaml_that_cannot_be_read_gets_one_message(command, content, message):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_bytes(content)
    chosen = ["algorithm=ippo", "task=games/bandit", "experiment=mine"]
    assert message in refusal(*command.split(), "--config-dir=conf", *chosen)


def test_a_fault_in_training_is_not_blamed_on_a_file(monkeypatch):
    monkeypatch.setattr(hydra_config, "Experiment", mock.Mock(side_effect=ValueError("mine")))
    with pytest.raises(ValueError, match=r"^mine$"):
        main(["run", "algorithm=ippo", "task=games/bandit"])


def test_only_a_callback_is_called():
    Path("kept").touch()
    for target in ("os.remove", "pathlib.Path"):
        arguments = ["algorithm=ippo", "task=games/bandit"]
        said = refusal("run", *arguments, f"callbacks=[{{_target_:{target},path:kept}}]")
        assert "must be a subclass of Callback" in said
    assert Path("kept").exists()


def compose(files, *overrides):
    """Compose a config in a user's project, whose root config lacks the key `callbacks`."""
    root = """
        defaults: [{experiment: base_experiment}, {algorithm: ippo}, {task: games/bandit},
          {model: layers/mlp}, {model@critic_model: layers/mlp}, _self_]
        hydra: {searchpath: [pkg://benchmarl/conf]}
        seed: 0
    """
    for name, text in {"config": root, **files}.items():
        Path(f"conf/{name}").parent.mkdir(parents=True, exist_ok=True)
        Path(f"conf/{name}.yaml").write_text(text)
    with hydra.initialize_config_dir(str(Path("conf").resolve()), version_base=None):
        return hydra.compose("config", list(overrides))


@pytest.mark.parametrize("missing", [dataclasses.MISSING, omegaconf.MISSING], ids=["py", "hydra"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_required_field_of_an_algorithm(stored, missing):
    @dataclasses.dataclass
    class Mine(algorithm_config_registry["ippo"]):
        weight: float = missing

    if stored:
        ConfigStore.instance().store(name="mine_config", group="algorithm", node=Mine)
    else:
        algorithm_config_registry["mine"] = Mine
    files = {"algorithm/mine": "defaults: [mine_config, _self_]\nlmbda: 0.5"}
    cfg = compose(files, "algorithm=mine", "algorithm.weight=2")
    assert hydra_config.load_algorithm_config_from_hydra(cfg.algorithm) == Mine(lmbda=0.5, weight=2)
    with pytest.raises(omegaconf.MissingMandatoryValue, match="weight"):
        hydra_config.load_algorithm_config_from_hydra(compose(files, "algorithm=mine").algorithm)


@pytest.mark.parametrize("missing", [dataclasses.MISSING, omegaconf.MISSING], ids=["py", "hydra"])
def test_a_required_field_of_a_model(missing):
    @dataclasses.dataclass
    class Mine(MlpConfig):
        head_class: type = missing

    model_config_registry["mine"] = Mine
    files = {"model/layers/mine": "name: mine"}
    cfg = compose(files, "model=layers/mine", "+model.head_class=pathlib.Path")
    assert hydra_config.load_model_config_from_hydra(cfg.model) == Mine(head_class=Path)
    with pytest.raises(ConfigError, match="head_class"):
        hydra_config.load_model_config_from_hydra(compose(files, "model=layers/mine").model)


@pytest.mark.parametrize("stored", [False, True])
def test_a_task_may_have_a_schema(stored):
    @dataclasses.dataclass
    class TaskConfig:
        n_agents: int = dataclasses.MISSING
        max_steps: int = 7

    member = importlib.import_module("my_task").CorridorTask.MIDDLE
    if stored:
        ConfigStore.instance().store(name="corridor_middle_config", group="task", node=TaskConfig)
    else:
        environments._task_class_registry["corridor_middle"] = TaskConfig
    files = {"task/corridor/middle": "defaults: [corridor_middle_config, _self_]\nn_agents: 3"}
    cfg = compose(files, "task=corridor/middle")
    task = hydra_config.load_task_config_from_hydra(cfg.task, "corridor/middle")
    assert task == member.get_task({"n_agents": 3, "max_steps": 7})
    with pytest.raises(hydra.errors.HydraException, match="n_agents"):
        compose(files, "task=corridor/middle", "task.n_agents=many")


def test_a_family_in_tasks_is_found():
    family = importlib.import_module("my_task").CorridorTask
    del environments.task_config_registry["corridor/middle"]
    with mock.patch.object(hydra_config, "tasks", [*environments.tasks, family]):
        task = hydra_config.load_task_config_from_hydra(omegaconf.DictConfig({}), "corridor/middle")
    assert task == family.MIDDLE.get_task({})


@pytest.mark.parametrize(
    ("overrides", "passed", "expected"),
    [
        ([], [], []),
        (["+callbacks=[my_callback.BestReward]"], [], ["BestReward"]),
        (["+callbacks=[my_callback.BestReward]"], [Callback()], ["Callback"]),
        (["+callbacks={plot:true}"], [], []),
    ],
)
def test_callbacks_are_optional_in_a_root_config(overrides, passed, expected):
    run = hydra_config.load_experiment_from_hydra(compose({}, *overrides), "games/bandit", passed)
    run.close()
    assert [type(callback).__name__ for callback in run.callbacks] == expected


def test_the_schemas_reach_a_launcher_in_another_process():
    importlib.import_module("my_algorithm")
    schemas = pickle.loads(pickle.dumps(ConfigStore.instance().repo))["algorithm"]
    assert schemas["dqn_config.yaml"].node.loss_function == "l2"


def corridor_run(**changes):
    """Build the example's run, replacing methods of its environment, task, model or algorithm."""
    task, model, algorithm = map(importlib.import_module, ("my_task", "my_model", "my_algorithm"))
    owners = (task.CorridorClass, task.Corridor, model.Residual, algorithm.Dqn)
    for name, wrap in changes.items():
        owner = next(owner for owner in owners if name in vars(owner))
        plain = getattr(owner, name)
        setattr(owner, name, lambda *args, wrap=wrap, plain=plain: wrap(plain(*args)))
    corridor = task.CorridorTask.MIDDLE.get_task({"n_agents": 2, "max_steps": 5})
    tiny(corridor, algorithm.DqnConfig(), model=model.ResidualConfig()).step()


REWARD = ("walkers", "reward")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_step": lambda data: data.exclude(REWARD)}, "reward .* is missing"),
        ({"_step": lambda data: data.set(REWARD, data[REWARD][..., 0])}, r"\[2, 2\], but its"),
        ({"group_map": lambda groups: {"agents": groups["walkers"]}}, "group_map gives 'agents'"),
        ({"group_map": lambda _: {"walkers": list("abc")}}, "'walkers' 3 agents"),
        ({"_forward": lambda _: None}, "_forward returns a NoneType"),
        ({"_get_loss": lambda made: made[0]}, "_get_loss must return"),
        ({"process_batch": lambda _: None}, "process_batch must return"),
    ],
)
def test_a_mistake_in_an_extension_is_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        corridor_run(**changes)


def test_evaluation_says_when_it_cuts_episodes_short():
    with pytest.warns(UserWarning, match="cut episodes short after 2 steps"):
        corridor_run(max_steps=lambda _: 2)
