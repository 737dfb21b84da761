"""Ranges are read as people write them, and a bad one is refused before anything trains."""

import dataclasses
from pathlib import Path

import pytest

from benchmarl.algorithms import MappoConfig, QmixConfig, algorithm_config_registry
from benchmarl.cli.commands import main
from benchmarl.errors import ConfigError, MissingPackageError
from benchmarl.experiment import ExperimentConfig
from benchmarl.experiment.dotted_fields import Configs, list_fields, set_fields
from benchmarl.models import GruConfig, MlpConfig, SequenceModelConfig
from benchmarl.tuning import sampling, study
from benchmarl.tuning.default_spaces import get_default_ranges
from benchmarl.tuning.space import Choice, Interval, parse_space

COMMAND = ["tune", "algorithm=mappo", "task=games/bandit"]


@dataclasses.dataclass
class OwnConfig(MappoConfig):
    beta: float = 1
    depth: int = 2


def make_configs(algorithm, model=None, **settings):
    return Configs(algorithm, ExperimentConfig(**settings), model or MlpConfig(), MlpConfig())


class Checked(Exception):
    pass


@pytest.fixture
def searched(monkeypatch):
    """Return a function that gives the space of a command, as texts."""

    def stop(record, space, *_):
        raise Checked({key: str(kind) for key, kind in space.items()})

    def run(*arguments):
        with pytest.raises(Checked) as raised:
            main([*COMMAND, *arguments])
        return raised.value.args[0]

    monkeypatch.setattr(study, "Search", stop)
    return run


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("experiment.lr", "tag(log, interval(1e-4, 1e-2))", Interval(1e-4, 1e-2, True)),
        ("algorithm.beta", "interval(0,2)", Interval(0, 2)),
        ("algorithm.depth", "interval(1,4)", Interval(1, 4, step=1)),
        ("algorithm.depth", "range(4,12,2)", Interval(4, 10, step=2)),
        ("algorithm.beta", "0,0.5,0.5", Choice([0, 0.5])),
        ("model.num_cells", "[8],[8,8]", Choice([[8], [8, 8]])),
        ("model.num_cells", [(8,), (8, 8)], Choice([[8], [8, 8]])),
        ("experiment.rewards.standardize", "null,batch", Choice([None, "batch"])),
    ],
)
def test_a_range_is_read(key, given, expected):
    assert parse_space({key: given}, list_fields(make_configs(OwnConfig()))) == {key: expected}


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("experiment.lrr", [1], "Did you mean experiment.lr"),
        ("task.n_agents", [2, 3], "leaves the task as it is"),
        ("experiment.max_n_frames", [10, 20], "the same in all trials"),
        ("experiment.lr", 0.1, "Write interval"),
        ("experiment.lr", "interval(1", "cannot be read"),
        ("experiment.lr", "tag(log,interval(0,1))", "0 < A < B"),
        ("experiment.lr", "tag(ln,interval(1,2))", "other than log"),
        ("experiment.lr", [], "at least one value"),
        ("algorithm.depth", "interval(0.5,2)", "whole number"),
    ],
)
def test_a_bad_range_is_named(key, given, message):
    with pytest.raises(ConfigError, match=message):
        parse_space({key: given}, list_fields(make_configs(OwnConfig())))


@pytest.mark.parametrize("name", algorithm_config_registry)
def test_a_default_space_has_only_values_that_its_algorithm_allows(name):
    configs = make_configs(algorithm_config_registry[name]())
    space = parse_space(get_default_ranges(configs), list_fields(configs))
    assert len(space) >= (1 if name == "bc" else 4)
    for end in (0, -1):
        changed = set_fields(configs, {key: kind.extremes[end] for key, kind in space.items()})
        changed.algorithm.check_fields("algorithm")
        changed.experiment.check_fields("experiment")


def test_a_subclass_has_its_familys_space_and_idle_settings_are_left_out():
    ranges = get_default_ranges(make_configs(MappoConfig()))
    assert get_default_ranges(make_configs(OwnConfig())) == ranges
    assert ranges.keys() - get_default_ranges(make_configs(OwnConfig(n_step=5))) == {
        "algorithm.lmbda"
    }
    assert "experiment.polyak_tau" in get_default_ranges(make_configs(QmixConfig()))
    hard = make_configs(QmixConfig(), soft_target_update=False)
    assert "experiment.polyak_tau" not in get_default_ranges(hard)


def test_a_layer_is_changed_in_a_copy():
    model = SequenceModelConfig([MlpConfig(), GruConfig(hidden_size=4)], [8])
    changed = set_fields(make_configs(MappoConfig(), model), {"model.layers.l2.hidden_size": 16})
    assert [m.model_configs[1].hidden_size for m in (model, changed.model)] == [4, 16]


def test_an_override_fixes_replaces_or_adds_a_range(searched):
    space = searched("experiment.gamma=0.99", "experiment.lr=1e-3,3e-3", "model.num_cells=[4],[8]")
    assert "experiment.gamma" not in space
    assert space["experiment.lr"] == "choice(0.001,0.003)"
    assert space["model.num_cells"] == "choice([4],[8])"
    assert "algorithm.clip_epsilon" in space
    assert searched("experiment.lr=interval(0,1)", "--space", "none") == {
        "experiment.lr": "interval(0,1)"
    }


def test_a_file_replaces_the_default_space_however_it_was_saved(searched):
    text = (
        "experiment:\r\n  lr: [1e-4, 3e-4]\r\n  gamma: 0.5,0.9\r\nalgorithm.lmbda: interval(0, 1)"
    )
    Path("space.yaml").write_bytes(text.encode("utf-8-sig"))
    assert searched("--space", "space.yaml", "experiment.gamma=0.8") == {
        "algorithm.lmbda": "interval(0,1)",
        "experiment.lr": "choice(0.0001,0.0003)",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["experiment.gamma=interval(0.5,2)"], r"range experiment.gamma=.*at most 1"),
        (["algorithm=mappo,ippo"], "folder of its own"),
        (["seed=0,1"], "--seeds"),
        (["--space", "none"], "nothing to search"),
        (["--rungs", "0"], "rungs is 0"),
        (
            ["experiment.max_n_iters=9", "experiment.on_policy_collected_frames_per_batch=10,20"],
            "would change a trial's budget",
        ),
    ],
)
def test_a_bad_command_is_refused_before_it_makes_a_folder(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main([*COMMAND, *arguments])
    assert not Path("study").exists()


def test_the_old_optuna_of_hydras_sweeper_is_named(monkeypatch):
    monkeypatch.setattr(sampling.metadata, "version", lambda name: "2.10.1")
    with pytest.raises(MissingPackageError, match=r"2\.10\.1 is installed"):
        sampling.require_optuna()
