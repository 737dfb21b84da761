"""Runs are pooled as seeds only if their settings, code and history are the same."""

from pathlib import Path

import pytest
import yaml

from benchmarl.eval_results import (
    get_raw_dict_from_multirun_folder,
)
from benchmarl.experiment import Callback
from benchmarl.reporting import write_report
from support.helpers import ROOT, trained
from support.results import (
    Page,
    grid,
    group_seeds_by_method,
    points,
    read_csv,
    write_json,
    write_run,
)


def test_a_seed_that_is_repeated_on_another_device_is_no_duplicate():
    for device in ("cpu", "cuda"):
        write_run(f"{device}/run", 0, points([0, 1]), {"experiment.train_device": device})
    assert set(write_report("cpu", "cuda").ranking) == {
        "mappo train_device=cpu",
        "mappo train_device=cuda",
    }


def test_runs_that_differ_in_a_setting_are_separate_and_labeled_by_it():
    for name, changes in {
        "base": {},
        "lr": {"experiment.lr": 1e-4},
        "wide": {"model.num_cells": [64, 64]},
        "heavy": {"task.package_mass": 10.0},
    }.items():
        write_run(f"out/{name}", 0, points([0, 1]), changes)
    same = {"experiment.loggers": [], "experiment.num_threads": 7, "task.package_mass": 5}
    write_run("out/logged", 1, points([0, 1]), same)
    base, task = "mappo model.num_cells=[4] lr=0.01", "vmas/balance package_mass=5"
    assert {key[:2]: list(seeds) for key, seeds in write_report("out").scores.items()} == {
        (base, task): ["0", "1"],
        (base, "vmas/balance package_mass=10"): ["0"],
        ("mappo model.num_cells=[4] lr=0.0001", task): ["0"],
        ("mappo model.num_cells=[64,64] lr=0.01", task): ["0"],
    }


def test_a_label_of_many_differences_shows_only_those_that_make_it_unique():
    names = ("gamma", "lr", "adam_eps", "polyak_tau", "off_policy_prb_beta")
    many = {f"experiment.{name}": 0.5 for name in names}
    for name, changes in enumerate([{}, many, many | {"experiment.off_policy_prb_beta": 0.25}]):
        write_run(f"out/run{name}", 0, points([0, 1]), changes)
    assert set(write_report("out").ranking) == {
        "mappo gamma=0.99 lr=0.01 off_policy_prb_beta=0.4 and 2 more",
        "mappo gamma=0.5 lr=0.5 off_policy_prb_beta=0.5 and 2 more",
        "mappo gamma=0.5 lr=0.5 off_policy_prb_beta=0.25 and 2 more",
    }
    assert "polyak_tau=0.5" in Page("out/report.html").text


def test_a_field_that_an_older_run_lacks_is_no_difference():
    config = yaml.safe_load((ROOT / "test/fixtures/format_3/config.yaml").read_text())
    assert "lr_schedule" in config["experiment"]["fields"]
    write_run("out/new", 0, points([0, 1]))
    write_run("out/old", 1, points([0, 1]))
    del config["experiment"]["fields"]["lr_schedule"], config["algorithm"]["fields"]["lmbda"]
    Path("out/old/config.yaml").write_text(yaml.dump(config | {"name": "old"}))
    assert list(write_report("out").ranking) == ["mappo"]


def test_two_implementations_of_one_name_are_not_pooled():
    files = [write_json(name, grid({"qmix": 1})) for name in ("mava.json", "epymarl.json")]
    assert set(write_report(*files).ranking) == {"qmix (mava.json)", "qmix (epymarl.json)"}


def write_run_with_records(name, seed, algorithm="mappo", task="balance", **records):
    write_run(f"out/{name}", seed, points([0, seed]))
    write_json(f"out/{name}/{name}.json", {(algorithm, task, seed): points([0, seed])})
    path = Path(f"out/{name}/config.yaml")
    records["fingerprint_details"] = {"roots": list(records.get("fingerprint", ()))}
    path.write_text(yaml.dump(yaml.safe_load(path.read_text()) | records))


def accepted_change(frames, text):
    return {"accepted_changes": [{"frames": frames, "changes": [text]}]}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"fingerprint": {"mine.Net": "a"}}, {"fingerprint": {"mine.Net": "b"}}),
        ({"fingerprint": {}}, {"fingerprint": {"callback mine.Shaping": "a"}}),
        ({}, accepted_change(100, "experiment.lr")),
        (accepted_change(100, "mine.Net"), accepted_change(200, "mine.Net")),
        (accepted_change(100, "mine.Net"), accepted_change(100, "mine.loss")),
    ],
)
def test_runs_of_other_code_or_with_other_changes_are_not_pooled(one, other):
    for seed in range(4):
        write_run_with_records(f"r{seed}", seed, **(one if seed < 2 else other))
    assert sorted(group_seeds_by_method(write_report("out")).values()) == [["0", "1"], ["2", "3"]]
    with pytest.warns(UserWarning, match="kept apart"):
        merged = get_raw_dict_from_multirun_folder("out")["vmas"]["balance"]
    assert sorted(map(list, merged.values())) == [["seed_0", "seed_1"], ["seed_2", "seed_3"]]


class Counting(Callback):
    def __init__(self, step):
        super().__init__()
        self.step, self.count = step, 0

    def on_batch_collected(self, batch):
        self.count += self.step


def test_trained_runs_are_seeds_only_with_the_same_callbacks_and_history():
    def train(seed, steps=(1,), **fields):
        fields = {"max_n_iters": 2, "save_folder": "out", "run_name": f"r{seed}", **fields}
        trained("games/bandit", seed=seed, callbacks=list(map(Counting, steps)), **fields)

    train(0)
    train(1)
    train(2, steps=[2])
    train(3, steps=[])
    train(4, max_n_iters=1, gamma=0.5)
    train(4, resume={"accept_changes": True})
    result = write_report("out")
    assert sorted(group_seeds_by_method(result).values()) == [["0", "1"], ["2"], ["3"], ["4"]]
    (note,) = [note.text for note in result.notes if note.kind == "Changed"]
    assert "seed 4" in note
    assert "gamma" in note


def test_an_accepted_change_is_shown():
    write_run_with_records("a", 0, **accepted_change(100, "<b>mine.Net"))
    write_run_with_records("b", 0, "ippo")
    result = write_report("out")
    assert "Code or settings changed during the runs of mappo." in result.verdicts
    assert "seed 0: accepted at 100 frames: <b>mine.Net." in str(result)
    assert "accepted at 100 frames: &lt;b&gt;mine.Net" in Path("out/report.html").read_text()
    assert read_csv("out/runs.csv")[0]["accepted_changes"] == "accepted at 100 frames: <b>mine.Net"


def test_a_tasks_code_makes_another_task_and_no_other_method():
    for name, task, digest in [("a", "one", "x"), ("b", "two", "y")]:
        write_run_with_records(name, 0, task=task, fingerprint={f"task: mine.{task}": digest})
    assert list(write_report("out").ranking) == ["mappo"]
    write_run_with_records("c", 0, "ippo", "one", fingerprint={"task: mine.one": "edited"})
    result = write_report("out")
    assert len({task for _, task, _ in result.scores}) == 3
    assert not result.comparisons


def test_an_older_run_joins_the_others_only_if_those_have_one_code():
    write_run_with_records("old", 0)
    write_run_with_records("new", 1, fingerprint={"mine.Net": "a"})
    assert group_seeds_by_method(result := write_report("out")) == {"mappo": ["0", "1"]}
    assert "Unknown code: mappo on vmas/balance, seed 0" in str(result)
    Path("out/old").rename("old")
    write_run_with_records("new", 1, fingerprint={"callback mine.Shaping": "a"})
    assert len(write_report("out", "old").ranking) == 2
    Path("old").rename("out/old")
    write_run_with_records("newer", 2, fingerprint={"mine.Net": "b"})
    assert group_seeds_by_method(write_report("out"))["mappo code=unknown"] == ["0"]


@pytest.mark.parametrize(
    ("path", "places"),
    [
        ("out/{setting}/{seed}/metrics.json", ("high", "low")),
        ("out/{seed}/{setting}.json", ("high.json", "low.json")),
    ],
)
def test_runs_of_one_name_in_other_folders_or_files_are_not_pooled(path, places):
    for setting, mean, seeds in [("high", 9, [0, 1, 2]), ("low", 1, [1, 2, 3])]:
        for key, run in grid({"x": mean}, "a", seeds).items():
            write_json(path.format(setting=setting, seed=key[2]), {key: run})
    expected = {f"x ({places[0]})": list("012"), f"x ({places[1]})": list("123")}
    assert group_seeds_by_method(write_report("out")) == expected
    with pytest.warns(UserWarning, match="kept apart"):
        merged = get_raw_dict_from_multirun_folder("out")["vmas"]["a"]
    assert {name: [seed[-1] for seed in seeds] for name, seeds in merged.items()} == expected


def test_seeds_of_a_users_config_from_before_it_had_its_own_name_are_pooled():
    for seed, name in enumerate(["mappo", "cautious", "mappo"]):
        write_run(f"out/{seed}", seed, points([0, 1]))
        for file in Path(f"out/{seed}").iterdir():
            text = file.read_text().replace('"mappo"', f'"{name}"')
            own = text.replace("benchmarl.algorithms.mappo:MappoConfig", "mine:CautiousConfig")
            file.write_text(own if seed < 2 else text)
    found = {key[0]: sorted(seeds) for key, seeds in write_report("out").scores.items()}
    assert {method: len(seeds) for method, seeds in found.items()} == {"cautious": 2, "mappo": 1}
