"""Training on a journal, with no server. `test_external_clients.py` has the real clients."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import benchmarl
from benchmarl.callbacks import Callback
from benchmarl.data.external.journal import JournalError, Record, read_records
from benchmarl.environments import from_pettingzoo
from benchmarl.errors import CheckpointError, ConfigError
from benchmarl.experiment import Experiment
from benchmarl.models import GruConfig
from benchmarl.reporting import write_report
from benchmarl.rng import RandomStream
from benchmarl.rollout.external.origin import Origin
from benchmarl.saved_runs import config_io
from support.env_toys import ComeAndGo, Relay, Toy, WaitsByMask, box
from support.helpers import assert_same, json_points, scalars, tiny, trained, weights
from support.journals import (
    declare,
    end,
    external_task,
    interleave,
    play,
    returns,
    step,
    write_journal,
)
from support.restoring import check_split_equals_straight, train_and_restore

ONE_ENV = {"on_policy_n_envs_per_worker": 1, "off_policy_n_envs_per_worker": 1}
TOY_AGENTS = Toy.possible_agents
slow = pytest.mark.slow


class KeepBatches(Callback):
    def __init__(self):
        super().__init__()
        self.batches = []

    def on_batch_collected(self, batch):
        self.batches.append(batch.clone())


class WithState(ComeAndGo):
    def state(self):
        return np.array([self.time, -self.time], np.float32)


class Continuous(ComeAndGo):
    def __init__(self):
        super().__init__(continuous=True)


class TeamRelay(Relay):
    possible_agents = ("agent_0", "agent_1")

    def observation_space(self, agent):
        return box(1)

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agent_selection = "agent_0"

    def step(self, action):
        super().step(action)
        self.rewards = dict(zip(self.possible_agents, self.rewards.values(), strict=True))


def report_as_client(batches):
    """Yield the records that a server would have written for the batches of one environment."""

    def observe(data):
        keys = [("agent", name) for name in ("observation", "mask", "action_mask")] + [("state",)]
        return {key: data[key].numpy() for key in keys if key in data}

    for version, batch in enumerate(batches):
        for frame in batch[0].unbind(0):
            name, group, after = (
                str(frame["collector", "traj_ids"].item()),
                frame["agent"],
                frame["next"],
            )
            chosen = {("agent", k): group[k].numpy() for k in ("action", "log_prob") if k in group}
            yield Record("step", name, {"version": version}, observe(frame) | chosen)
            outcome = {
                ("agent", k): after["agent", k][:, 0].numpy() for k in ("reward", "terminated")
            }
            yield Record("returns", name, {}, outcome)
            if after["truncated"]:
                yield Record("end", name, {"reason": "truncated"}, observe(after))
            elif after["done"]:
                yield Record("end", name, {"reason": "terminated"})


RECURRENT = {
    "model": GruConfig(hidden_size=4, mlp_num_cells=[4]),
    "observe_last_action": True,
    "normalize_observations": True,
}
BOX = {"type": "Box", "shape": [2], "low": -1, "high": 1}


@pytest.mark.parametrize(
    ("env", "spaces", "algorithm", "config"),
    [
        (WithState, declare(TOY_AGENTS, 3, state=2), "mappo", RECURRENT),
        (WaitsByMask, declare(TOY_AGENTS, 3, action_mask=True), "iql", {}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (WithState, declare(TOY_AGENTS, 3, state=2), "qmix", RECURRENT),
                (
                    WithState,
                    declare(TOY_AGENTS, 3, state=2),
                    "happo",
                    {"share_policy_params": False},
                ),
                (WaitsByMask, declare(TOY_AGENTS, 3, action_mask=True), "ippo", {}),
                (TeamRelay, declare(TOY_AGENTS[:2], 1, {"type": "Discrete", "n": 2}), "iql", {}),
                (Continuous, declare(TOY_AGENTS, 3, BOX), "ippo", {}),
                (Continuous, declare(TOY_AGENTS, 3, BOX), "isac", {}),
            ]
        ),
    ],
)
def test_a_journal_of_a_simulators_episodes_teaches_what_the_simulator_did(
    env, spaces, algorithm, config
):
    kept = KeepBatches()
    settings = {**ONE_ENV, **config, "evaluation": False, "max_n_iters": 3}
    simulated = tiny(from_pettingzoo(env), algorithm, callbacks=[kept], **settings)
    for _ in range(3):
        simulated.step()
    expected = weights(simulated)
    simulated.step()  # The last episode has to end.
    simulated.close()
    external = {"journal": write_journal(report_as_client(kept.batches))}
    run = tiny(external_task(spaces), algorithm, external=external, **settings)
    # With the simulator's random numbers, the policy would repeat the journal's actions by itself.
    run.collector._stream.load_state_dict(RandomStream(1, "other").state_dict())
    run.run()
    torch.testing.assert_close(weights(run), expected, rtol=0, atol=1e-6)
    name = "collection_reward_episode_reward_mean"
    assert scalars(run.folder_name)[name] == scalars(simulated.folder_name)[name][:3]


def collect(records, frames, algorithm="iql", spaces=None, lag=3, iterations=1, **config):
    """Return a run, and its first frames as one row."""
    sizes = {f"{kind}_policy_collected_frames_per_batch": frames for kind in ("on", "off")}
    external = {"journal": write_journal(records), "max_policy_lag": lag}
    run = tiny(external_task(spaces), algorithm, external=external, **ONE_ENV, **sizes, **config)
    batch = torch.cat([run.collector.collect()[0] for _ in range(iterations)])
    run.close()
    return run, batch


def read(batch, *key):
    return batch[key].squeeze().tolist()


def test_only_a_termination_stops_bootstrapping_and_an_abandoned_episode_loses_its_last_step():
    records = [
        *play("a", [0, None]),
        *play("b", [0, 0], "truncated"),
        *play("c", [0, 0, 0], "abandoned"),
        *play("no complete step", [0], "abandoned"),
        end("no step", "terminated"),
        *play("a", [0]),
    ]
    run, batch = collect(records, 6)
    assert read(batch, "agent", "observation") == [1, 2, 1, 2, 1, 2]
    assert read(batch, "agent", "action") == [1, 2, 1, 2, 1, 2]
    assert read(batch, "next", "agent", "observation") == [2, 0, 2, 3, 2, 3]
    for prefix in (["next"], ["next", "agent"]):
        assert read(batch, *prefix, "terminated") == [0, 1, 0, 0, 0, 0]
        assert read(batch, *prefix, "truncated") == [0, 0, 0, 1, 0, 1]
    counts = {"episodes": 6, "abandoned_episodes": 2, "steps": 7, "logged_steps": 1}
    assert run.collector.feed.counts == counts | {"stale_steps": 0}


def test_a_waiting_player_of_an_abandoned_game_bootstraps_from_its_last_observation():
    records = []
    for time, seen in enumerate([(1, None), (None, 2), (3, None), (None, 4), (5, None)]):
        records += [step("a", *seen), returns("a", 10**time, 0), returns("a", 0, 10**time)]
    records += [end("a", "abandoned"), step("b", 1, 1), end("b", "terminated")]
    _, batch = collect(records, 4, spaces=declare("xy"))
    # The second player never saw what its second move led to.
    assert read(batch, "agent", "mask") == [[1, 0], [0, 1], [1, 0], [0, 0]]
    assert read(batch, "next", "agent", "reward") == [[1, 1], [10, 10], [100, 100], [1000, 0]]
    assert read(batch[-1], "next", "agent", "observation") == [5, 4]
    assert read(batch[-1], "next", "agent", "truncated") == [True, True]


def test_ppo_learns_an_episode_from_its_first_recent_step_to_its_end():
    records = [
        *play("long", [0] * 7),
        *play("too early", [0, 0]),
        *play("begins too early", [0, 0, 1, 1, 2]),
        *play("recent", [2] * 5),
    ]
    run, batch = collect(records, 3, "mappo", lag=1, iterations=4)
    assert read(batch, "agent", "observation") == [1, 2, 3, 4, 5, 6, 7, 3, 4, 5, 1, 2]
    assert read(batch, "agent", "log_prob") == [-1] * 12
    assert read(batch, "next", "terminated") == [0] * 6 + [1, 0, 0, 1, 0, 0]
    assert read(batch[9], "next", "agent", "episode_reward") == 5  # The return is still whole.
    assert run.collector.get_counters()["counters/client_stale_steps"] == 4


def test_ppo_reaches_the_end_of_an_episode_that_is_too_long_for_one_environment():
    records = [*play("long", [0] * 10), *play("a", [1] * 5), *play("b", [2] * 5)]
    external = {"journal": write_journal(records), "max_policy_lag": 1}
    sizes = {"on_policy_n_envs_per_worker": 2, "on_policy_collected_frames_per_batch": 6}
    run = tiny(external_task(), "mappo", external=external, **sizes)
    batch = torch.cat([run.collector.collect() for _ in range(2)], 1)
    run.close()
    assert read(batch, "agent", "observation") == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 1, 2]]
    assert read(batch, "next", "truncated") == [[0, 0, 0, 0, 0, 1], [0] * 6]
    assert read(batch, "next", "terminated") == [[0] * 6, [0, 0, 0, 1, 0, 0]]
    assert read(batch[0, 5], "next", "agent", "observation") == 7
    assert run.collector.feed.counts["stale_steps"] == 0


def test_a_player_who_waits_at_a_cut_keeps_its_move_and_what_that_leads_to():
    records = []
    for time, seen in enumerate([(1, None), (None, 2), (3, None), (None, 4), (None, 5), (None, 6)]):
        records += [step("a", *seen), returns("a", 10**time, 10**time)]
    records += [end("a", "terminated"), *[step("b", 1, 1, version=1), end("b", "terminated")] * 3]
    external = {"journal": write_journal(records), "max_policy_lag": 0}
    sizes = {"on_policy_n_envs_per_worker": 3, "on_policy_collected_frames_per_batch": 6}
    run = tiny(external_task(declare("xy")), "mappo", external=external, **sizes)
    batch = run.collector.collect()
    run.close()
    assert read(batch, "agent", "mask") == [[[1, 0], [0, 1]]] * 2 + [[[0, 1], [0, 1]]]
    last = batch["next", "agent"][:2, -1]
    assert read(last, "observation") == [[3, 4], [0, 5]]
    assert read(last, "reward") == [[10, 110], [111_000, 1000]]
    assert read(last, "terminated") == [[0, 0], [1, 0]]
    assert read(last, "truncated") == [[1, 1], [0, 1]]


@pytest.mark.parametrize(("algorithm", "may_wait"), [("iql", True), ("rainbow", False)])
def test_the_server_is_told_whether_agents_may_wait(algorithm, may_wait):
    (run := tiny(external_task(), algorithm)).close()
    assert run.collector.exchange._server._settings["agents_may_wait"] == may_wait


def test_a_journal_of_the_first_format_is_still_read():
    stored = Path(__file__).parents[1] / "fixtures" / "journal_1" / "journal.bin"
    _, batch = collect([record for record, _ in read_records(stored)], 3)
    assert read(batch, "agent", "action") == [1, 2, 1]
    assert read(batch, "next", "agent", "observation") == [2, 0, 2]


def test_ppo_refuses_logged_actions():
    with pytest.raises(JournalError, match="PPO cannot learn from them"):
        collect(play("a", [0, None, 0]), 2, "mappo")


@pytest.mark.parametrize(
    ("algorithm", "config", "message"),
    [
        ("maa2c", {}, "needs the actions of its present policy"),
        pytest.param("coma", {}, "needs the actions of its present policy", marks=slow),
        pytest.param("pqn_vdn", {}, "needs the actions of its present policy", marks=slow),
        pytest.param("sable", {}, "may hold the actions that it chose", marks=slow),
        ("iql", {"off_policy_init_random_frames": 5}, "off_policy_init_random_frames"),
        ("iql", {"exclude_buffer_from_checkpoint": True}, "refill the buffer"),
        ("iql", {"episodes": {"enabled": True}}, "episodes.enabled"),
        ("mappo", {"self_play": True}, "self_play"),
        ("iql", {"external": {"journal": "nowhere"}}, "neither a journal nor"),
    ],
)
def test_what_cannot_be_right_without_a_simulator_is_refused(algorithm, config, message):
    with pytest.raises(ConfigError, match=message):
        tiny(external_task(), algorithm, **config)


def create_journal_of(run, path="journal.bin"):
    Origin.of_run(config_io.serialize_configs(run._run_spec)).create_journal(Path(path))
    run.close()


@pytest.mark.parametrize("compile", ["never", pytest.param("always", marks=slow)])
def test_a_resumed_run_equals_a_straight_one_while_episodes_are_open(compile):
    cases = {}
    for algorithm, config in {"mappo": RECURRENT, "iql": {}}.items():
        case = {"task": external_task(), "algorithm": algorithm, "compile": compile, **config}
        create_journal_of(tiny(**case), algorithm)
        cases[algorithm] = case | {"external": {"journal": write_journal(interleave(), algorithm)}}
    runs = check_split_equals_straight(cases)
    assert ("Collection: compiled" in runs["iql"].compile_report()) == (compile == "always")


@slow
def test_a_run_with_a_callback_is_resumed_exactly():
    create_journal_of(tiny(external_task(), "iql"))
    external = {"journal": write_journal(interleave())}
    train_and_restore(external_task(), "iql", lambda: [KeepBatches()], external=external)


def test_the_result_does_not_depend_on_when_records_arrive_or_where_waiting_is_saved():
    records = interleave()
    expected = trained(external_task(), "iql", external={"journal": write_journal(records, "all")})
    run = tiny(external_task(), "iql", external={"journal": write_journal([])})
    for index in range(0, len(records), 7):
        write_journal(records[index : index + 7])
        while run.frames_left and run.collector.feed.fill(run.n_iters_performed):
            run.step()
        run.collector.load_state_dict(run.collector.state_dict())
    run.close()
    assert_same(weights(run), weights(expected))


def test_a_checkpoint_refuses_another_journal():
    external = {"journal": write_journal(interleave())}
    run = trained(external_task(), "iql", external=external, max_n_iters=1)
    Path("journal.bin").unlink()
    write_journal(interleave(n_clients=2))
    with pytest.raises(JournalError, match="not the journal that the checkpoint has read"):
        Experiment.reload_from_file(run.folder_name, {"max_n_iters": 2}).run()


def test_another_runs_journal_gives_no_score_and_is_refused_for_ppo_or_other_spaces(capsys):
    create_journal_of(tiny(external_task(), "mappo"))
    external = {"journal": write_journal(interleave())}
    tiny(external_task(), "mappo", external=external).close()
    other = trained(external_task(), "iql", external=external, max_n_iters=1)
    assert other.results.last_evaluation is None
    assert "not measured" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="another seed or other settings"):
        tiny(external_task(), "mappo", external=external, seed=1)
    with pytest.raises(JournalError, match=r"other task\.spaces"):
        tiny(external_task(declare(action={"type": "Discrete", "n": 2})), "iql", external=external)


def test_a_run_ends_with_its_journal_and_says_whose_episodes_it_reports(capsys):
    records = [record for n in range(2, 12) for record in play(str(n), [None] * n)]
    records[-1:] = [end("11", "abandoned")]
    Path("spaces.json").write_text(json.dumps(declare()))
    task = external_task("spaces.json", name="robot")
    create_journal_of(tiny(task, "iql", **ONE_ENV))
    external = {"journal": write_journal(records)}
    run = trained(task, "iql", external=external, **ONE_ENV, max_n_iters=100)
    assert run.total_frames == 60
    output = "".join(capsys.readouterr())
    assert "too few steps for a batch after 60 frames" in output
    assert "9.5" in output.partition("Final return")[2].partition("(mean of the clients' last 2")[0]
    assert "clients' episodes" in run.results.format_latest()
    points = json_points(run.folder_name)
    assert [(p["return"], p["client_logged_fraction"]) for p in points.values()] == [
        ([4, 5], [1, 1]),
        ([8, 9], [1, 1]),
    ]
    report = write_report(run.folder_name)
    assert "clients' episodes" in str(report)

    # The checkpoint needs neither file.
    folder = shutil.copytree(run.folder_name, "moved")
    Path("spaces.json").unlink()
    Path("journal.bin").unlink()
    assert benchmarl.load_policy(folder).act({"a": [1.0]})["a"] in range(3)
    with pytest.raises(CheckpointError, match="no best policy"):
        benchmarl.load_policy(folder, best=True)


@slow
def test_the_policy_is_exported_and_is_not_evaluated_without_a_simulator():
    run = trained(external_task(), "mappo", external={"journal": write_journal(interleave())})
    assert benchmarl.load_policy(run.folder_name).export("exported", "pt2").is_file()
    with pytest.raises(ConfigError, match="has no simulator"):
        benchmarl.evaluate_checkpoint(run.folder_name)
    with pytest.raises(ConfigError, match="has no simulator"):
        Experiment.reload_from_file(run.folder_name).evaluate()
