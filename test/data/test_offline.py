"""Recording episodes, and learning from them."""

import contextlib
import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tensordict import TensorDict

from benchmarl import evaluate_checkpoint
from benchmarl.algorithms import BcConfig, algorithm_config_registry
from benchmarl.cli import commands
from benchmarl.data.offline.format import find_parts
from benchmarl.environments import from_gymnasium, from_pettingzoo
from benchmarl.errors import ConfigError, DataError
from benchmarl.experiment import Callback, Experiment
from support.env_toys import ComeAndGo, Relay, Spaces, box
from support.helpers import (
    LEARNERS,
    ROOT,
    TINY_COMMAND,
    assert_same,
    contents,
    outcome,
    python,
    tiny,
    trained,
)
from support.policy_toys import EVERYTHING, GRU
from support.restoring import RESUME_ALL

OFF_POLICY = [name for name in LEARNERS if not algorithm_config_registry[name].on_policy()]


def read_steps(folder):
    """Read a recording with TensorDict alone, as another tool would."""
    return torch.cat([TensorDict.load_memmap(part) for part in find_parts(Path(folder))])


def read_tensors(folder):
    return {key: tensor.clone() for key, tensor in read_steps(folder).items(True, True)}


class KeepsData(Callback):
    def __init__(self):
        self.batches, self.rollouts = [], []

    def on_batch_collected(self, batch):
        self.batches.append(batch.clone())
        batch["next", "agents", "reward"].zero_()

    def on_evaluation_end(self, rollouts):
        self.rollouts += rollouts


@pytest.mark.slow
def test_whole_episodes_are_recorded_as_the_task_gave_them_and_learning_is_the_same():
    keeps, kinds = KeepsData(), ["training", "evaluation"]
    settings = {"model": GRU, **EVERYTHING}
    run = trained(record_to="dätä", record_episodes=kinds, callbacks=[keeps], **settings)
    collected = torch.cat(keeps.batches, 1).view(2, 3, 8).transpose(0, 1).reshape(-1)
    steps = read_steps("dätä")
    assert len(steps) == 8 * (len(keeps.rollouts) + 6)
    assert set(steps["agents"].keys()) == {"observation", "action", "episode_reward", "info"}
    assert steps["agents"].shape == (len(steps), 4)
    for key, tensor in steps.exclude("collector").items(True, True):
        assert torch.equal(tensor[-48:], collected[key]), key
    assert torch.equal(steps[:8]["agents", "action"], keeps.rollouts[0]["agents", "action"])
    (about,) = Path("dätä").glob("*/recording.json")
    assert json.loads(about.read_text())["task"] == "vmas/balance"
    unrecorded = trained(callbacks=[KeepsData()], **settings)
    assert_same(
        dict(run.losses["agents"].state_dict()), dict(unrecorded.losses["agents"].state_dict())
    )


@pytest.mark.slow
def test_an_evaluation_that_is_repeated_records_nothing_twice_and_a_changed_task_is_logged(capsys):
    folder = str(trained(max_n_iters=1).folder_name)
    for seed, episodes in ((0, 2), (0, 2), (1, 4)):
        commands.main(["evaluate", folder, "--record", "data", f"seed={seed}"])
        assert len(read_steps("data")["agents", "observation"][::8].unique(dim=0)) == episodes
        assert len(read_steps("data")) == 8 * episodes
    tiny("balance", "bc", offline_data="data", task_config={"package_mass": 50.0})
    assert "was recorded with another task.package_mass, 5.0" in capsys.readouterr().err


def test_a_checkpoints_episodes_are_recorded_and_a_changed_task_is_logged(capsys):
    evaluate_checkpoint(ROOT / "test/fixtures/format_4", 3, record="data")
    assert read_steps("data")["next", "done"].sum() == 3
    tiny("balance", "bc", offline_data="data", task_config={"package_mass": 50.0})
    assert "was recorded with another task." in capsys.readouterr().err


def test_a_fraction_is_recorded():
    sizes = {"on_policy_collected_frames_per_batch": 500, "on_policy_n_envs_per_worker": 100}
    trained(
        "games/two_step",
        record_to="data",
        record_fraction=0.25,
        on_policy_minibatch_size=500,
        **sizes,
    )
    ends = read_steps("data")["next", "done"].view(-1, 2)
    assert 200 < len(ends) < 300
    assert ends.tolist() == [[False, True]] * len(ends)


@pytest.mark.slow
def test_a_restored_run_records_no_episode_twice_and_loses_none():
    settings = {"record_episodes": ["training", "evaluation"], "max_n_iters": 6}
    trained("games/memory", record_to="whole", **settings)
    run = trained(
        "games/memory",
        record_to="data",
        checkpoint_interval=12,
        keep_checkpoints_num=None,
        **settings,
    )
    early = run.folder_name / "checkpoints" / "checkpoint_24.pt"
    with contextlib.chdir(run.folder_name):  # The path is relative.
        Experiment.reload_from_file(early).run()
        assert not Path("data").exists()
    assert_same(read_tensors("whole"), read_tensors("data"))
    before = contents("data")
    commands.main(["evaluate", str(run.folder_name)])
    assert contents("data") == before
    Experiment.reload_from_file(early, {"save_folder": "branch"}).run()
    assert contents("data").items() > before.items()


@pytest.mark.parametrize(
    ("field", "on", "off"),
    [("record_episodes", ["training"], ["evaluation"]), ("record_to", "data", None)],
)
def test_an_episode_with_a_gap_is_not_recorded(field, on, off):
    run = tiny("games/memory", record_to="data", task_config={"max_steps": 20})
    for value in (on, off, *[on] * 5):
        setattr(run.config, field, value)
        run.step()
    (path,) = Path("data").glob("*/training_*")
    assert len(TensorDict.load_memmap(path)) == 2 * 20


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Return a folder with six episodes of balance, which must not be changed."""
    folder = tmp_path_factory.mktemp("recording")
    run = tiny(record_to=str(folder / "data"), save_folder=str(folder), evaluation=False)
    with contextlib.closing(run):
        for _ in range(4):
            run.step()
    return folder / "data"


@pytest.fixture
def data(recording):
    """Copy the recording into the working directory, and return its relative path."""
    shutil.copytree(recording, "data")
    return "data"


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(name, marks=[] if name == "iql" else pytest.mark.slow)
        for name in [*OFF_POLICY, "bc"]
    ],
)
def test_each_algorithm_learns_from_data_and_never_steps_the_simulator(algorithm):
    is_continuous = algorithm_config_registry[algorithm].supports_continuous_actions()
    trained(record_to="data", prefer_continuous_actions=is_continuous)
    run = tiny("balance", algorithm, offline_data="data", off_policy_memory_size=48)
    run.collector.collect = None
    run.run()
    stored, recorded = run.replay_buffers["agents"].storage[:], read_steps("data")
    for key in [("agents", "action"), ("agents", "observation")]:  # One pass has each step once.
        assert torch.equal(stored[key].flatten().sort()[0], recorded[key].flatten().sort()[0])
    assert run.results.last_evaluation is not None


def test_the_sources_of_a_batch_stay_as_they_were_built():
    trained("games/bandit", record_to="data", max_n_iters=1)
    run = tiny("games/bandit", "iql", offline_data={"data": 1, "simulator": 1})
    run.config.offline_data = None
    run.step()
    assert len(run.replay_buffers["agents"]) == run.total_frames == 12


def test_sources_have_their_shares_and_the_simulator_is_one():
    for name, length in (("short", 2), ("long", 5)):
        trained(from_pettingzoo(ComeAndGo, length=length), record_to=name)
    sizes = {"off_policy_n_envs_per_worker": 10, "off_policy_collected_frames_per_batch": 800}
    sources = {"short": 1, Path("long"): "3e0", "Simulator": 1}
    run = tiny(from_pettingzoo(ComeAndGo), "iql", offline_data=sources, **sizes)
    batch = run.offline_data.read_batch(run.collector.collect())
    lengths = batch["next", "agent", "observation"][..., 0, 0][batch["next", "done"][..., 0]] - 1
    frames = [lengths[lengths == length].sum() for length in (2, 5, 8)]
    assert frames == pytest.approx([160, 480, 160], abs=25)


def test_the_policys_own_inputs_and_hidden_states_are_those_of_collection():
    settings = {"model": GRU, "lr": 0.0, "observe_agent_id": True, "observe_last_action": True}
    sizes = {"off_policy_n_envs_per_worker": 1, "off_policy_collected_frames_per_batch": 4}
    keeps = KeepsData()
    keeps.on_batch_collected = lambda batch: keeps.batches.append(batch.clone())
    task = from_pettingzoo(ComeAndGo)
    trained(task, "iql", record_to="data", max_n_iters=2, callbacks=[keeps], **settings, **sizes)
    run = tiny(task, "iql", offline_data="data", **settings, **sizes)
    for collected in keeps.batches * 2:
        played = run.offline_data.read_batch(None).exclude("collector")
        assert {"hidden_gru_0", "last_action", "agent_id"} <= set(played["agent"].keys())
        for key, tensor in played.items(True, True):
            torch.testing.assert_close(tensor, collected[key], msg=str(key))


@pytest.mark.parametrize(
    ("make", "algorithm", "settings"),
    [
        pytest.param(
            None, "bc", {"offline_data": "data", "compile": "always"}, marks=pytest.mark.slow
        ),
        pytest.param(
            None,
            "masac",
            {"offline_data": {"data": 1, "simulator": 1}, "model": GRU, **EVERYTHING},
            marks=pytest.mark.slow,
        ),
        (
            Relay,
            "qmix",
            {"offline_data": ["data"], "off_policy_use_prioritized_replay_buffer": True},
        ),
    ],
)
def test_an_offline_run_restores_bit_for_bit_though_the_folder_has_grown(make, algorithm, settings):
    task = from_pettingzoo(make) if make else "balance"
    trained(task, record_to="data")
    whole, half = (trained(task, algorithm, max_n_iters=n, **settings) for n in (6, 2))
    trained(task, record_to="data", seed=1)
    os.chdir(half.folder_name)
    Experiment.reload_from_file(".", {"max_n_iters": 6}, factory=make).run()
    assert_same(outcome(whole.folder_name), outcome(half.folder_name))
    assert ("eager" in whole.learners[next(iter(whole.learners))].report()[0]) == (
        algorithm != "bc"
    )


@pytest.mark.slow
def test_the_command_line_takes_each_form(data):
    parts = ",".join(f"'{part}'" for part in find_parts(Path(data)))
    shutil.copytree(data, "dätä x")
    mixtures = ["{data:0.5,simulator:0.5}", "{'dätä x':1,simulator:1}", "{dätä x: 1, simulator: 1}"]
    for number, value in enumerate([data, f"[{parts}]", *mixtures]):
        settings = [f"experiment.offline_data={value}", f"experiment.run_name={number}"]
        commands.main(["run", *TINY_COMMAND, "algorithm=bc", *settings])
    assert_same(*(outcome(name)["csv"] for name in "01"))
    assert outcome("2")["csv"] == outcome("3")["csv"] == outcome("4")["csv"]
    shutil.rmtree(data)
    commands.main(["evaluate", "0"])


@pytest.mark.parametrize(
    ("task", "algorithm", "settings", "message"),
    [
        ("simple_tag", "bc", {}, "has the groups agents, but the task has adversary, agent"),
        (
            "balance",
            "bc",
            {"task_config": {"n_agents": 3}},
            r"shape \[4, 16\] in .*, but \[3, 16\]",
        ),
        ("balance", "iql", {}, "has continuous actions, but this run's are discrete"),
        ("balance", "mappo", {}, "on-policy, and cannot learn from"),
        ("balance", "bc", {"offline_data": None}, "learns from recorded episodes"),
        ("balance", "bc", {"offline_data": "dat"}, "dat does not exist"),
        ("balance", "bc", {"offline_data": {"data": -1}}, "must be at least 0"),
        ("balance", "bc", {"offline_data": []}, "must be a folder, a list"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_name(data, task, algorithm, settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny(task, algorithm, **{"offline_data": data} | settings)


def test_every_truncated_or_missing_file_is_refused_by_name_and_left_as_it_is(data):
    part = find_parts(Path(data))[1]
    files = ["agents/observation.memmap", "next/done.memmap", "meta.json", "next/agents/meta.json"]
    for file in (part / name for name in files):
        whole = file.read_bytes()
        for content in (whole[:-1], b"", None):
            file.unlink() if content is None else file.write_bytes(content)
            before = contents(data)
            with pytest.raises(DataError, match=part.name):
                tiny("balance", "bc", offline_data=data)
            assert contents(data) == before
        file.write_bytes(whole)


@pytest.mark.slow
def test_a_part_that_is_larger_than_memory_streams():
    make = functools.partial(Spaces, box(2**16), np.ones(2**16, np.float32))
    trained(from_gymnasium(make), record_to="data", max_n_iters=1)
    (part,) = find_parts(Path("data"))
    steps = psutil.virtual_memory().total // 2**17  # Its observations take twice the memory.
    for index in part.rglob("meta.json"):  # The files get holes, and take no disk space.
        about = json.loads(index.read_text())
        for name, entry in [*about.items(), ("", about)]:
            if isinstance(entry, dict) and "shape" in entry:
                if name:
                    file = index.with_name(f"{name}.memmap")
                    os.truncate(file, file.stat().st_size // entry["shape"][0] * steps)
                entry["shape"][0] = steps
        index.write_text(json.dumps(about))
    (part / "next" / "done.memmap").write_bytes(b"\1" * steps)
    run = trained(from_gymnasium(make), "bc", offline_data=[part / "meta.json"], max_n_iters=2)
    assert len(run.replay_buffers["agent"]) == 24
    shutil.rmtree("data")


def test_data_runs_no_code_and_another_tools_part_is_read(data):
    steps = read_steps(data).exclude("collector", ("agents", "info")).clone()
    steps.memmap("theirs")
    tiny("balance", "bc", offline_data="theirs", evaluation=False).step()
    steps["next", "agents", "reward"][5] = torch.nan
    steps.memmap("theirs too")
    with pytest.raises(DataError, match=r"theirs.*reward\.memmap has a value that is not finite"):
        trained("balance", "bc", offline_data="theirs too")
    steps.set_non_tensor("note", os.getcwd).memmap("trap")
    with pytest.raises(DataError, match=r"trap.*pickle"):
        tiny("balance", "bc", offline_data="trap")


def test_the_behavior_cloning_loss_equals_its_formula():
    for make, config in ((False, BcConfig()), (True, BcConfig()), (True, BcConfig("likelihood"))):
        task = from_pettingzoo(ComeAndGo, continuous=make)
        shutil.rmtree("data", ignore_errors=True)
        trained(task, record_to="data")
        run = tiny(task, config, offline_data="data")
        batch = run.offline_data.read_batch(None)
        run.learners["agent"].batches.store(batch)
        shown, own = batch["agent", "action"], run.policy(batch.clone())["agent"]
        if not make:
            errors = -own["logits"].log_softmax(-1).gather(-1, shown[..., None])[..., 0]
        elif config.continuous_loss == "l2":
            errors = (own["loc"].tanh() - shown).square().mean(-1)
        else:
            density = torch.distributions.Normal(own["loc"], own["scale"]).log_prob(shown.atanh())
            errors = -(density - (1 - shown**2).log()).sum(-1)
        loss = run.losses["agent"](run.replay_buffers["agent"].storage[:])["loss_bc"]
        torch.testing.assert_close(loss, errors[batch["agent", "mask"]].mean(), rtol=1e-3, atol=0)


@pytest.mark.slow
def test_qmix_solves_the_two_step_game_from_recorded_random_play_alone():
    start = trained("games/two_step", max_n_iters=1).folder_name
    patch = {"evaluation_opponents": {"agents": "random"}}
    at_random = evaluate_checkpoint(start, 1000, experiment_patch=patch, record="data")
    assert at_random.mean_return < 6
    settings = {
        "off_policy_collected_frames_per_batch": 500,
        "off_policy_memory_size": 2000,
        "off_policy_n_optimizer_steps": 100,
        "off_policy_train_batch_size": 64,
        "polyak_tau": 0.05,
        "max_n_iters": 8,
    }
    run = trained("games/two_step", "qmix", offline_data="data", **settings)
    assert run.results.last_evaluation.mean_return == 8


@pytest.mark.slow
@pytest.mark.parametrize("compile", ["never", "always"])
def test_pools_recordings_and_the_position_in_the_data_restore_in_a_new_process(compile):
    trained("games/two_step", record_to="data")
    playing = {"self_play": True, "self_play_interval": 12, "record_to": "played"}
    cases = [
        ("simple_speaker_listener", "ippo", playing),
        ("games/two_step", "qmix", {"offline_data": {"data": 1, "simulator": 1}}),
    ]
    wholes, halves = (
        [
            trained(task, algorithm, compile=compile, max_n_iters=n, **settings)
            for task, algorithm, settings in cases
        ]
        for n in (4, 2)
    )
    python("-c", RESUME_ALL, *(half.folder_name for half in halves))
    assert_same(read_tensors(wholes[0].recorder.folder), read_tensors(halves[0].recorder.folder))
    for pair in zip(wholes, halves, strict=True):
        outcomes = [outcome(run.folder_name) for run in pair]
        for each in outcomes:  # It has the run's name.
            (each["checkpoint"]["benchmarl"]["recorder"] or {}).pop("name", None)
        assert_same(*outcomes)
