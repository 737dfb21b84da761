"""A registered algorithm, model or task needs no YAML file."""

import dataclasses
import pickle
from pathlib import Path
from typing import Literal
from unittest import mock

import pytest
import yaml
from torch import nn

from benchmarl.algorithms import (
    Ippo,
    IppoConfig,
    MappoConfig,
    Qmix,
    QmixConfig,
    algorithm_config_registry,
)
from benchmarl.cli.commands import main
from benchmarl.configuration.fields import option
from benchmarl.environments import (
    Task,
    VmasClass,
    VmasTask,
    from_vmas,
    task_config_registry,
    task_schema_registry,
)
from benchmarl.errors import ConfigError
from benchmarl.experiment import Experiment
from benchmarl.hydra_config import compose_jobs
from benchmarl.models import MlpConfig, model_config_registry
from benchmarl.reporting import write_report
from support.helpers import TINY, python, tiny
from support.toys import Reach

SETTINGS = [f"experiment.{name}={value}" for name, value in {**TINY, "max_n_iters": 1}.items()]


@dataclasses.dataclass
class Bonus:
    weight: float = option(0.1, "The weight.", at_least=0)
    sizes: tuple[int, int] = (4, 4)


class Curious(Ippo):
    def __init__(self, bonus, kind, head_class, steps, **kwargs):
        super().__init__(**kwargs)
        self.bonus = bonus


@dataclasses.dataclass
class CuriousConfig(IppoConfig):
    bonus: Bonus = dataclasses.field(default_factory=lambda: Bonus(sizes=(8, 8)))
    kind: Literal["rnd", "icm"] = "rnd"
    head_class: type[nn.Module] = nn.Tanh
    steps: "int | None" = None

    @staticmethod
    def associated_class():
        return Curious


@dataclasses.dataclass
class CautiousConfig(MappoConfig):
    clip_epsilon: float = 0.05


@dataclasses.dataclass
class WideConfig(MlpConfig):
    num_cells: list[int] = dataclasses.field(default_factory=lambda: [16])


@pytest.fixture(autouse=True)
def _registered():
    with (
        mock.patch.dict(algorithm_config_registry, curious=CuriousConfig, cautious=CautiousConfig),
        mock.patch.dict(model_config_registry, wide=WideConfig),
        mock.patch.dict(task_config_registry, {"vmas/reach": from_vmas(Reach, max_steps=8)}),
        mock.patch.dict(task_schema_registry.data),
    ):
        yield


def compose(*overrides, config_dir=None):
    return list(compose_jobs(["algorithm=curious", "task=vmas/reach", *overrides], config_dir))


def test_fields_are_swept_without_a_plus_and_get_their_types():
    jobs = compose(
        *("algorithm.bonus.weight=0,1e-2", "algorithm.kind=icm", "algorithm.steps=1e3"),
        *("algorithm.head_class=torch.nn.ReLU", "algorithm.lmbda=0.5", "task.n_agents=3"),
        *("model@critic_model=layers/wide", "critic_model.activation_class=torch.nn.ELU"),
    )
    assert [job.algorithm_config for job in jobs] == [
        CuriousConfig(lmbda=0.5, bonus=Bonus(w, (8, 8)), kind="icm", head_class=nn.ReLU, steps=1000)
        for w in (0, 0.01)
    ]
    assert jobs[0].name != jobs[1].name
    assert jobs[0].critic_model_config == WideConfig(activation_class=nn.ELU)
    assert jobs[0].task == from_vmas(Reach, max_steps=8, n_agents=3)
    assert task_config_registry["vmas/reach"] == from_vmas(Reach, max_steps=8)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.bonus.weight=-1", "algorithm.bonus.weight is -1, but must be at least 0"),
        ("algorithm.bonus.wieght=1", "Did you mean weight"),
        ("algorithm.steps=0.5", "algorithm.steps is 0.5, but must be a whole number"),
        ("task.n_agents=many", "task.n_agents is 'many'"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("algorithm.bonus.sizes=[1]", "must have 2 items"),
                ("algorithm.kind=rdn", "Did you mean rnd"),
                ("algorithm.head_class=pathlib.Path", "must be a subclass of Module"),
                ("algorithm.lmbda=2", "algorithm.lmbda is 2"),
                ("+algorithm.knd=icm", "has no field 'knd'. Did you mean kind"),
                ("task.scenario=support.toys.Countdown", "is fixed for vmas/reach"),
                ("task=vmas/raech", "Did you mean vmas/reach"),
            ]
        ),
    ],
)
def test_a_bad_value_is_named(override, message):
    with pytest.raises(ConfigError, match=message):
        compose(override)


def test_a_registered_model_is_a_layer_and_a_required_field_is_asked_for():
    @dataclasses.dataclass
    class NeedyConfig(MlpConfig):
        size: int

    model_config_registry["needy"] = NeedyConfig
    layers = ["model/layers@model.layers.l1=wide", "model/layers@model.layers.l2=needy"]
    sequence = ["model=sequence", *layers, "model.intermediate_sizes=[4]"]
    (job,) = compose(*sequence, "model.layers.l2.size=3")
    assert job.model_config.model_configs == [WideConfig(), NeedyConfig(size=3)]
    with pytest.raises(SystemExit, match=r"model.size has no value"):
        main(["sweep", "algorithm=ippo", "task=vmas/reach", "model=layers/needy"])


def test_a_task_takes_its_options_from_its_dataclass():
    class Mine(Task):
        BALANCE = None

        @staticmethod
        def associated_class():
            return VmasClass

    @dataclasses.dataclass
    class Options:
        max_steps: int = 5
        n_agents: int = option(2, "The number of agents.", at_most=6)

    task_config_registry["mine/small"], task_schema_registry["mine_small"] = Mine.BALANCE, Options
    (job,) = compose("task=mine/small", "task.n_agents=3")
    assert job.task.config == {"max_steps": 5, "n_agents": 3}
    with pytest.raises(ConfigError, match=r"task.n_agents is 7, but must be at most 6"):
        compose("task=mine/small", "task.n_agents=7")
    task_config_registry["mine/alias"] = VmasTask.BALANCE
    assert compose("task=mine/alias")[0].task == VmasTask.BALANCE.get_from_yaml()


@pytest.mark.filterwarnings("error")
def test_a_yaml_file_of_the_same_name_takes_precedence():
    Path("conf/algorithm").mkdir(parents=True)
    Path("conf/algorithm/cautious.yaml").write_text("defaults: [cautious_config, _self_]\nlmbda: 0")
    Path("conf/algorithm/keen.yaml").write_text("defaults: [curious, _self_]\nkind: icm")
    jobs = compose("algorithm=cautious,keen", config_dir=Path("conf").resolve())
    expected = [CautiousConfig(lmbda=0), CuriousConfig(kind="icm")]
    assert [job.algorithm_config for job in jobs] == expected


def test_hydra_prints_the_fields(capsys):
    main(["run", "algorithm=curious", "task=vmas/reach", "algorithm.kind=icm", "--cfg", "job"])
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["algorithm"]["kind"] == "icm"
    assert printed["algorithm"]["bonus"] == {"weight": 0.1, "sizes": [8, 8]}
    assert printed["task"]["n_agents"] == 2


def test_a_subclass_gets_the_preset_of_its_base_but_keeps_its_own_defaults():
    class Mine(Qmix):
        pass

    @dataclasses.dataclass
    class MineConfig(QmixConfig):
        @staticmethod
        def associated_class():
            return Mine

    algorithm_config_registry["mine"] = MineConfig
    jobs = compose("algorithm=qmix,mine,mappo,cautious", "task=vmas/balance", "preset=tuned")
    for job in jobs:
        job.check(runs_here=True)
    qmix, mine, mappo, cautious = jobs
    assert (mine.config, vars(mine.algorithm_config)) == (qmix.config, vars(qmix.algorithm_config))
    assert cautious.config == mappo.config != qmix.config
    assert vars(cautious.algorithm_config) == vars(mappo.algorithm_config) | {"clip_epsilon": 0.05}


def test_a_variant_has_its_own_name_also_in_a_worker_that_has_not_registered_it():
    (job,) = compose("algorithm=cautious", "model=layers/wide")
    sent, folder = pickle.dumps(job), job.name
    del algorithm_config_registry["cautious"], model_config_registry["wide"], vars(job)["name"]
    assert (job.algorithm_name, job.name) == ("mappo", folder)
    names = pickle.loads(sent).spec.names
    assert (names["algorithm_name"], names["model_name"]) == ("cautious", "wide")


@pytest.mark.filterwarnings("error:.*algorithm.pace")
def test_a_variant_may_add_fields_and_is_warned_of_one_that_nothing_reads():
    @dataclasses.dataclass
    class PacedConfig(IppoConfig):
        pace: float = 0.5
        unused: float = 0.0

        def recommended_settings(self, experiment):
            return {"experiment.gamma": self.pace}

    algorithm_config_registry["paced"] = PacedConfig
    with pytest.warns(UserWarning, match="algorithm.unused has no effect") as warned:
        run = tiny("games/bandit", PacedConfig(pace=0.25))
    assert not any("algorithm.pace" in str(each.message) for each in warned)
    assert (run.algorithm_name, run.config.gamma) == ("paced", 0.25)


@pytest.mark.slow
def test_a_multirun_is_resumed_and_reported_by_its_nested_field():
    chosen = ["algorithm=curious", "task=games/bandit", "model=layers/wide", *SETTINGS]
    main(["run", "-m", *chosen, "algorithm.bonus.weight=0.5,2"])
    assert {"curious bonus.weight=0.5", "curious bonus.weight=2"} == set(
        write_report("multirun", resamples=100).ranking
    )
    folder = max(Path("multirun").rglob("status.yaml")).parent
    resumed = Experiment.reload_from_file(folder, {"max_n_iters": 2})
    assert resumed.algorithm.bonus.weight == 2
    resumed.run()
    assert (resumed.folder_name, resumed.total_frames) == (folder.resolve(), 24)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [None, "joblib"])
def test_a_sweep_of_registered_choices_runs_in_workers(launcher):
    command = ["sweep", "--folder=out", "--workers=1"]
    if launcher:
        pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
        command = [
            "run",
            "-m",
            "hydra.sweep.dir=out",
            "hydra/launcher=joblib",
            "hydra.launcher.n_jobs=2",
        ]
    Path("mine.py").write_text(
        f"from {__name__} import *\n"
        "algorithm_config_registry.update(curious=CuriousConfig, cautious=CautiousConfig)\n"
        "task_config_registry['mine/reach'] = from_vmas(Reach, max_steps=8)\n"
    )
    chosen = ["algorithm=curious,cautious", "task=mine/reach", "task.n_agents=2,3", *SETTINGS]
    python("-m", "benchmarl", *command, "--import=mine", *chosen)
    tasks = "vmas/reach", "vmas/reach n_agents=3"
    cells = {key[:2] for key in write_report("out", resamples=100).scores}
    assert cells == {(name, task) for name in ("cautious", "curious") for task in tasks}
