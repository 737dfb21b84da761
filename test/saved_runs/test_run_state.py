"""A checkpoint holds all that a run changed in Python objects, or says what it lacks."""

import collections
import copy
import dataclasses
import importlib
import io
import itertools
import logging
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, Transform, set_exploration_type

import benchmarl
from benchmarl.algorithms import EnsembleAlgorithmConfig, Ippo, IppoConfig
from benchmarl.configuration.experiment import ResumeConfig
from benchmarl.environments import from_gymnasium, from_vmas
from benchmarl.errors import CheckpointError, ConfigError
from benchmarl.experiment import Callback, Experiment
from benchmarl.models import MlpConfig, Model, ModelConfig
from benchmarl.saved_runs.loading import SavedRun
from support.helpers import (
    assert_differ,
    assert_same,
    contents,
    outcome,
    python,
    tiny,
    trained,
    weights,
)
from support.toys import Reach

GAME = "games/bandit"
WARMTH, NOTES = 1.0, {}


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    reset_globals()


def reset_globals():
    """Reset this module's globals and class attributes, as a new process would find them."""
    global WARMTH
    WARMTH, Wavy.gain, Windy.power = 1.0, 1.0, 1.0
    NOTES.clear()


def check_two_restores(make):
    """Check that a run that is restored twice ends like an uninterrupted one, and return both.

    The second restore shows that a restored run saves the same Python state as an uninterrupted
    one. `make` returns the arguments of `trained`.
    """
    straight = trained(**make())
    reset_globals()
    folder = trained(**make(), max_n_iters=1).folder_name
    for iterations in (2, 4):
        reset_globals()
        resumed = trained(**make(), restore_file=folder, max_n_iters=iterations)
    assert_same(outcome(straight.folder_name), outcome(folder))
    return straight, resumed


def get_reward(batch):
    return next(value for key, value in batch["next"].items(True, True) if key[-1] == "reward")


@dataclasses.dataclass
class Tally:
    total: float = 0.0


class Keeper(Callback):
    def __init__(self):
        self.recent, self.doomed = collections.deque(maxlen=2), True
        self.rng = np.random.default_rng(0)

    def on_setup(self):
        self.network = nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.1)
        self.log, self.lock = logging.getLogger(__name__), threading.Lock()

    def on_batch_collected(self, batch):
        global WARMTH
        run = self.experiment
        if vars(self).pop("doomed", False):
            self.tally = NOTES["tally"] = Tally()
            self.counts = collections.defaultdict(lambda: 0.5)
            self.old_policy = copy.deepcopy(run.policy)
            self.figure, run.visits = Figure(), 0
        self.network(torch.ones(1)).square().backward()
        self.optimizer.step()
        self.tally.total += self.rng.random()
        self.counts[run.n_iters_performed] += 1
        self.recent.append(self.network.bias.item())
        WARMTH *= 0.5
        run.visits += 1
        old = next(self.old_policy.parameters()).sum().item()
        parts = NOTES["tally"].total, *self.counts.values(), *self.recent, WARMTH, run.visits, old
        get_reward(batch).mul_(1 + sum(parts))


def test_a_callback_keeps_networks_containers_aliases_and_globals(capsys):
    _, resumed = check_two_restores(lambda: {"task": GAME, "callbacks": [Keeper()]})
    assert resumed.callbacks[0].tally is NOTES["tally"]
    assert "cannot hold" not in capsys.readouterr().err


def test_a_state_in_memory_rewinds_values_that_changed_after_it_was_taken():
    expected = weights(trained(GAME, callbacks=[Keeper()]))
    reset_globals()
    run = tiny(GAME, callbacks=[keeper := Keeper()])
    held = keeper.recent, keeper.network.bias
    state = run.state_dict()
    run.step()
    run.load_state_dict(state)
    assert held[0] is keeper.recent
    assert held[1] is keeper.network.bias
    run.run()
    assert_same(expected, weights(run))


class Rememberer(Callback):
    def on_setup(self):
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(30))

    def on_batch_collected(self, batch):
        self.buffer.extend(batch.select(("agents", "action")).reshape(-1))
        get_reward(batch).mul_(len(self.buffer) + self.buffer.sample(9)["agents", "action"].sum())


@pytest.mark.slow
def test_a_callbacks_own_replay_buffer_is_restored():
    straight, half = (trained(GAME, callbacks=[Rememberer()], max_n_iters=n) for n in (4, 2))
    resumed = trained(GAME, callbacks=[Rememberer()], restore_file=half.folder_name)
    assert_same(weights(straight), weights(resumed))


class Late(Callback):
    def on_batch_collected(self, batch):
        global WARMTH
        WARMTH = 3.0 if self.experiment.n_iters_performed == 3 else WARMTH
        get_reward(batch).mul_(WARMTH)


def test_an_earlier_checkpoint_undoes_what_the_run_later_did_to_this_process():
    first = trained(GAME, callbacks=[Late()], checkpoint_interval=12)
    again = trained(GAME, callbacks=[Late()], restore_file=first.folder_name / CHECKPOINT)
    assert_same(weights(first), weights(again))


CHECKPOINT = "checkpoints/checkpoint_24.pt"


class RollBack(Callback):
    def on_iteration_end(self, metrics):
        if self.experiment.n_iters_performed == 0:
            self.rollbacks, self.state = 0, self.experiment.state_dict()
        elif self.experiment.n_iters_performed == 2 and not self.rollbacks:
            self.rollbacks += 1
            self.experiment.load_state_dict(self.state)


def test_a_callback_that_rolls_the_run_back_remembers_it():
    straight = trained(GAME, callbacks=[RollBack()])
    half = trained(GAME, callbacks=[RollBack()], max_n_iters=2)
    resumed = trained(GAME, callbacks=[RollBack()], restore_file=half.folder_name)
    assert resumed.callbacks[0].rollbacks == 1
    assert_same(weights(straight), weights(resumed))


class Curious(Ippo):
    def _get_parameters(self, group, loss):
        self._predictor, self.target = nn.Linear(1, 1), torch.randn(())
        self.bonus = self.entropy_coef
        return super()._get_parameters(group, loss) | {"loss_rnd": self._predictor.parameters()}

    def process_loss_vals(self, group, values):
        error = (self._predictor(torch.ones(1)) - self.target).square().sum()
        return super().process_loss_vals(group, values).set("loss_rnd", error)

    def process_batch(self, group, batch):
        self.mean = getattr(self, "mean", 0) * 0.5 + self._predictor.bias.detach()
        get_reward(batch).mul_(1 + self.mean)
        return super().process_batch(group, batch)


@dataclasses.dataclass
class CuriousConfig(IppoConfig):
    @staticmethod
    def associated_class():
        return Curious


@pytest.mark.slow
def test_an_ensembles_member_keeps_its_network_and_tensors():
    def make():
        return {"task": GAME, "algorithm": EnsembleAlgorithmConfig({"agents": CuriousConfig()})}

    check_two_restores(make)


def test_a_value_that_follows_from_a_changed_setting_is_not_put_back():
    half = trained(GAME, CuriousConfig(), max_n_iters=2)
    resumed = tiny(GAME, CuriousConfig(entropy_coef=0.25), restore_file=half.folder_name)
    assert resumed.algorithm.bonus == 0.25
    assert_same(half.algorithm.mean, resumed.algorithm.mean)


class Surgeon(Callback):
    def __init__(self, operation):
        self.operation = operation

    def on_train_end(self, training_td, group):
        optimizers = self.experiment.optimizers[group]
        first = optimizers["loss_objective"]
        parameters = first.param_groups[0]["params"]
        if self.experiment.n_iters_performed > 0:
            if self.operation == "schedule":
                self.scheduler.step()
        elif self.operation == "replace":
            optimizers["loss_objective"] = torch.optim.SGD(parameters[-2:], 0.1, momentum=0.9)
        elif self.operation == "regroup":
            first.state.clear()
            first.add_param_group({"params": [parameters.pop()], "lr": 0.1})
        elif self.operation == "freeze":
            parameters[-1].requires_grad_(False)
        else:
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(first, lambda step: 0.5**step)


@pytest.mark.filterwarnings("ignore:.*(Seems like|Detected call of) `")
@pytest.mark.parametrize(
    "operation",
    [
        "replace",
        pytest.param("schedule", marks=pytest.mark.slow),
        pytest.param("regroup", marks=pytest.mark.slow),
        pytest.param("freeze", marks=pytest.mark.slow),
    ],
)
def test_what_a_callback_does_to_an_optimizer_is_restored(operation):
    straight, _ = check_two_restores(lambda: {"task": GAME, "callbacks": [Surgeon(operation)]})
    assert_differ(weights(straight), weights(trained(GAME)))


class Gusts:
    __slots__ = ("count",)


class Windy(Reach):
    power = 1.0

    def make_world(self, batch_dim, device):
        self.penalty, self.wind, self.figure = 0.0, torch.zeros(batch_dim), Figure()
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        if not hasattr(self, "gusts"):
            self.gusts, self.seen = Gusts(), collections.deque(maxlen=2)
            self.gusts.count, self.rng = 0, np.random.default_rng(0)
        self.gusts.count += 1
        self.seen.append(self.rng.random() * self.gusts.count)
        self.figure.text(0, 0, "")
        return super().reward(agent) * sum(self.seen)


class Drift(Transform):
    def __init__(self):
        super().__init__()
        self._steps = 0

    def _step(self, tensordict, next_tensordict):
        self._steps += 1
        next_tensordict["agents", "reward"] = next_tensordict["agents", "reward"] + self._steps
        return next_tensordict


class Drifting(Ippo):
    def process_env_fun(self, env_fun):
        return lambda: env_fun().append_transform(Drift())


@dataclasses.dataclass
class DriftingConfig(IppoConfig):
    @staticmethod
    def associated_class():
        return Drifting


@pytest.mark.slow
def test_a_scenario_and_a_transform_keep_what_they_made_after_setup():
    check_two_restores(lambda: {"task": from_vmas(Windy, 8), "algorithm": DriftingConfig()})


class Calm(Windy):
    def reward(self, agent):
        return self.wind + self.penalty + self.power


class Harder(Callback):
    def on_setup(self):
        self.experiment.test_env.scenario.penalty = 10.0

    def on_train_end(self, training_td, group):
        self.experiment.test_env.scenario.wind += 100
        Windy.power += 1


@pytest.mark.parametrize("episodes", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_checkpoint_is_evaluated_on_the_task_that_its_curriculum_reached(episodes):
    folder = trained(from_vmas(Calm, 2), callbacks=[Harder()], max_n_iters=2).folder_name
    reset_globals()
    with pytest.warns(UserWarning, match="had the callbacks Harder"):
        played = benchmarl.evaluate_checkpoint(folder, episodes)
    assert played.returns["agents"].tolist() == [2 * (200 + 10 + 3)] * episodes
    assert Windy.power == 1


def rival():
    last = torch.zeros(())

    def act(observations):
        nonlocal last
        last = 0.5 * last + observations.mean()
        return (last + observations[..., :2]).tanh()

    return act


@pytest.mark.slow
def test_an_opponents_closure_is_restored():
    settings = {"task": "simple_tag", "evaluation_interval": 12}
    check_two_restores(lambda: settings | {"opponents": {"agent": rival()}})


class Wavy(Model):
    """A model with a random tensor and two numbers that are not in its state dict."""

    gain = 1.0

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.waves, self.sharpness = 3 * torch.randn(self.input_leaf_spec.shape[-1], 4), 1.0
        self.layer = nn.Linear(4, self.output_leaf_spec.shape[-1])

    def _forward(self, data):
        features = (data[self.in_keys[0]] @ self.waves * self.sharpness).sin()
        return data.set(self.out_key, self.layer(features) * self.gain)


@dataclasses.dataclass
class WavyConfig(ModelConfig):
    @staticmethod
    def associated_class():
        return Wavy


def find_wavy(module):
    return next(part for part in module.modules() if isinstance(part, Wavy))


class Sharpen(Callback):
    """Changes a model's attributes after each iteration, and keeps the last evaluation."""

    def on_train_end(self, training_td, group):
        find_wavy(self.experiment.group_policies[group]).sharpness += 1
        Wavy.gain *= 0.9

    def on_evaluation_end(self, rollouts):
        self.last = rollouts[0]


def compute_action(policy, data):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return policy(data.select(("agents", "observation")))["agents", "action"]


def test_a_loaded_policy_has_the_runs_tensors_and_values_and_leaves_ours_alone():
    run = trained(
        algorithm="ippo",
        model=WavyConfig(),
        callbacks=[Sharpen()],
        max_n_iters=2,
        evaluation_interval=99,
    )
    data = run.callbacks[0].last
    last = compute_action(run.policy, data)
    reset_globals()
    policy = benchmarl.load_policy(run.folder_name)
    torch.testing.assert_close(
        policy.act({"agents": data["agents", "observation"]})["agents"], last
    )
    model = torch.export.load(policy.export("out", "pt2").parent / "agents.pt2").module()
    torch.testing.assert_close(model(data["agents", "observation"])[0], last)
    assert Wavy.gain == 1


@pytest.mark.slow
def test_the_best_policy_has_the_values_of_its_time():
    class Spoil(Sharpen):
        def on_evaluation_end(self, rollouts):
            self.experiment.evaluator.best_return += 1e9

    run = trained(
        algorithm="ippo",
        model=WavyConfig(),
        callbacks=[Spoil()],
        max_n_iters=3,
        evaluation_interval=12,
    )
    policies = [benchmarl.load_policy(run.folder_name, best=best) for best in (True, False)]
    assert [find_wavy(policy.actors["agents"]).sharpness for policy in policies] == [2, 4]


def test_a_file_from_before_format_5_gets_its_random_tensors_from_the_seed():
    run = trained(algorithm="ippo", model=WavyConfig(), seed=3, max_n_iters=1)
    old = dataclasses.replace(SavedRun.open(run.folder_name), values=None)
    assert_same(find_wavy(run.policy).waves, find_wavy(old.load().policies.joint).waves)


def test_a_warm_start_and_a_larger_team_take_the_random_tensors_along():
    source = trained(algorithm="ippo", model=WavyConfig(), callbacks=[Sharpen()], max_n_iters=1)
    settings = {"seed": 1, "task_config": {"n_agents": 5}, "init_from": source.folder_name}
    run = tiny(algorithm="ippo", model=WavyConfig(), **settings)
    guest = SavedRun.open(source.folder_name).build_actor("agents", run.specs, "agents", "cpu")
    for model in (find_wavy(run.policy), find_wavy(guest)):
        assert_same(find_wavy(source.policy).waves, model.waves)
        assert (model.sharpness, model.n_agents) == (2, 5)
    critics = (find_wavy(each.losses["agents"].critic_network) for each in (source, run))
    assert_same(*(critic.waves for critic in critics))


@pytest.mark.slow
def test_snapshots_in_self_play_keep_their_own_values():
    seen = []

    class Watch(Sharpen):
        def on_setup(self):
            model = find_wavy(self.experiment.group_policies["agent"])
            model.register_forward_hook(lambda module, *_: seen.append(module.sharpness))

    settings = {"self_play": True, "self_play_latest": 0.0, "evaluation": False}
    run = tiny("simple_tag", "ippo", model=WavyConfig(), callbacks=[Watch()], **settings)
    played_as = {}
    for _ in range(4):
        seen.clear()
        group = (run.opponents.snapshot_groups[0], run.n_iters_performed)
        run.step()
        played_as[group] = seen[0]
    assert {value for (group, _), value in played_as.items() if group == "agent"} == {1}
    assert find_wavy(run.group_policies["agent"]).sharpness == 3


class Levels(Callback):
    def on_setup(self):
        self.levels = (level for level in range(99))

    def on_batch_collected(self, batch):
        next(self.levels)


def test_state_that_cannot_be_saved_is_named_and_a_resume_needs_consent(capsys):
    first = tiny(GAME, callbacks=[Levels()], max_n_iters=1)
    assert "cannot hold callback Levels.levels" in capsys.readouterr().err
    first.run()
    folder, before = first.folder_name, contents(first.folder_name)
    with pytest.raises(ConfigError, match=r"Levels.levels.*accept_unsaved_state"):
        trained(GAME, callbacks=[Levels()], restore_file=folder)
    assert contents(folder) == before
    Experiment.reload_from_file(folder, {"max_n_iters": 4}, [Levels()]).evaluate()
    consent = ResumeConfig(accept_unsaved_state=True)
    assert (
        trained(GAME, callbacks=[Levels()], restore_file=folder, resume=consent).total_frames == 48
    )


def test_a_state_dict_that_could_not_be_written_is_refused_at_setup():
    class Odd(Wavy):
        def get_extra_state(self):
            return threading.Event()

    @dataclasses.dataclass
    class OddConfig(WavyConfig):
        @staticmethod
        def associated_class():
            return Odd

    with pytest.raises(CheckpointError, match=r"could not be written.*Event"):
        tiny(model=OddConfig(), critic=MlpConfig([8]))


SCRIPT = """
import sys
import lab.settings
from support.helpers import trained
from benchmarl.experiment import Callback

COUNT, RESULTS = 0, ["of another run"]

class Shaper(Callback):
    def on_batch_collected(self, batch):
        global COUNT
        from lab import lazy
        COUNT += 1
        lab.settings.scale *= 2
        lazy.history.append(COUNT)
        batch["next", "agents", "reward"] *= COUNT + lab.settings.scale + sum(lazy.history)

def train(name, iterations):
    RESULTS.append(name)
    return trained("games/bandit", callbacks=[Shaper()], run_name=name, max_n_iters=iterations)

if __name__ == "__main__":
    train("split", 2)
"""


@pytest.mark.slow
def test_a_scripts_state_is_found_when_it_is_imported_and_other_globals_stay_out(monkeypatch):
    Path("lab").mkdir()
    files = {"lab/__init__": "", "lab/settings": "scale = 1", "lab/lazy": "history = []"}
    for name, text in (files | {"study": SCRIPT}).items():
        Path(f"{name}.py").write_text(text)
    python("study.py")
    assert b"of another run" not in Path("split", CHECKPOINT).read_bytes()
    monkeypatch.syspath_prepend(".")
    runs = []
    for name in ("split", "straight"):
        runs.append(importlib.import_module("study").train(name, 4))
        assert sys.modules["lab.lazy"].history == [1, 2, 3, 4]
        for module in ("study", "lab", "lab.settings", "lab.lazy"):
            del sys.modules[module]
    assert_same(*map(weights, runs))


@pytest.mark.slow
def test_an_extended_run_stretches_its_learning_rate_schedule(capsys):
    class Rates(Callback):
        def on_train_end(self, training_td, group):
            rate = self.experiment.optimizers[group]["loss_critic"].param_groups[0]["lr"]
            self.rates = [*getattr(self, "rates", ()), rate]

    for budget in (2, 3, 6):
        settings = {"lr_schedule": "linear", "run_name": "run", "max_n_iters": budget}
        run = trained(GAME, callbacks=[Rates()], **settings)
    assert run.callbacks[0].rates == pytest.approx([0.01, 0.005, 0.005, 0.0025, 0.005, 0.00375])
    assert "stretched to 96 frames" in capsys.readouterr().err


class Growing(Wavy):
    """Adds a layer and a buffer once it has seen some data, and replaces the buffer."""

    def _forward(self, data):
        data = super()._forward(data)
        if hasattr(self, "extra"):
            self.level = self.level * 0.99
            data[self.out_key] = self.extra(data[self.out_key]) * self.level
        return data


@dataclasses.dataclass
class GrowingConfig(ModelConfig):
    @staticmethod
    def associated_class():
        return Growing


@dataclasses.dataclass
class Grow(Callback):
    def on_setup(self):
        find_wavy(self.experiment.policy).register_buffer("level", torch.ones(()))

    def on_train_end(self, training_td, group):
        if self.experiment.n_iters_performed == 0:
            model = find_wavy(self.experiment.policy)
            model.extra = nn.Linear(*[model.layer.out_features] * 2)


@pytest.mark.slow
def test_layers_and_buffers_that_a_run_adds_are_restored_and_loaded():
    settings = {"algorithm": "ippo", "model": GrowingConfig(), "critic": MlpConfig([8])}
    straight, _ = check_two_restores(lambda: settings | {"callbacks": [Grow()]})
    loaded = find_wavy(benchmarl.load_policy(straight.folder_name).actors["agents"])
    assert_same(find_wavy(straight.policy).extra.weight, loaded.extra.weight)
    assert 0 < loaded.level < 1


def test_a_network_that_a_callback_drew_before_the_run_comes_back():
    class Novelty(Callback):
        def __init__(self):
            self.target, self.mask = nn.Linear(2, 2), torch.rand(3)

    first = trained(GAME, callbacks=[Novelty()], max_n_iters=1)
    second = tiny(GAME, callbacks=[Novelty()], restore_file=first.folder_name)
    assert_same(
        *([run.callbacks[0].target.weight, run.callbacks[0].mask] for run in (first, second))
    )


def test_a_hook_that_is_added_during_a_run_is_named(capsys):
    class Watcher(Callback):
        def on_train_end(self, training_td, group):
            self.experiment.policy.register_forward_hook(lambda *_: None)

    trained(GAME, callbacks=[Watcher()], max_n_iters=1)
    assert "a hook that was added or removed" in capsys.readouterr().err


class Shaped(Callback):
    def on_setup(self):
        self.wind = self.experiment.collector.env.scenario.wind

    def on_iteration_end(self, metrics):
        self.wind += 1
        Windy.power *= 2


@pytest.mark.slow
def test_a_compiled_run_restores_a_tensor_that_a_callback_shares_with_the_scenario():
    settings = {"task": from_vmas(Calm, 8), "compile": "always"}
    _, resumed = check_two_restores(lambda: settings | {"callbacks": [Shaped()]})
    assert resumed.callbacks[0].wind.tolist() == [4, 4]


RESULTS = []


class Collect(Callback):
    def __init__(self, into=None):
        self.into = into

    def on_iteration_end(self, metrics):
        row = {"seed": self.experiment.seed, "iteration": self.experiment.n_iters_performed}
        (RESULTS if self.into is None else self.into).append(row)


@pytest.mark.parametrize("is_given", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_restore_keeps_the_entries_that_other_runs_put_in_a_shared_list(is_given):
    rows = [] if is_given else RESULTS

    def script(budget, seeds=(0, 1)):
        for seed in seeds:
            callbacks = [Collect(rows) if is_given else Collect()]
            trained(GAME, callbacks=callbacks, seed=seed, run_name=f"r{seed}", max_n_iters=budget)
        return [(row["seed"], row["iteration"]) for row in rows]

    rows.clear()
    assert script(1) == [(0, 0), (1, 0)]
    assert script(2, [0]) == [(0, 0), (1, 0), (0, 1)]
    rows.clear()
    assert script(2) == [(0, 0), (0, 1), (1, 0), (1, 1)]


class Diary(Callback):
    def on_iteration_end(self, metrics):
        if not hasattr(self, "path"):
            self.path = self.experiment.folder_name / "diary.txt"
            self.names = [f"{self.experiment.folder_name}/other.txt"]
        for path in (self.path, Path(self.names[0])):
            path.write_text(str(self.experiment.total_frames))


def test_paths_into_the_runs_folder_follow_a_run_that_goes_on_elsewhere():
    source = trained(GAME, callbacks=[Diary()], max_n_iters=1).folder_name
    before = contents(source)
    fork = trained(GAME, callbacks=[Diary()], restore_file=source, lr=0.5).folder_name
    assert contents(source) == before
    assert [(fork / name).read_text() for name in ("diary.txt", "other.txt")] == ["48", "48"]


class Flagged(Callback):
    is_open, text = False, None

    def on_iteration_end(self, metrics):
        if not self.is_open:
            self.is_open, self.text = True, io.StringIO()
        self.text.write("x")


class Guarded(Callback):
    count, text = 0, None

    def on_iteration_end(self, metrics):
        self.figure = Figure()
        if self.text is None:
            self.text = io.StringIO()
        self.count += self.text.write(str(self.figure)[0])


@pytest.mark.slow
def test_a_file_that_is_opened_once_is_named_unless_the_code_opens_it_again():
    folder = trained(GAME, callbacks=[Guarded()], max_n_iters=1).folder_name
    assert trained(GAME, callbacks=[Guarded()], restore_file=folder).callbacks[0].count == 4
    folder = trained(GAME, callbacks=[Flagged()], max_n_iters=1).folder_name
    with pytest.raises(ConfigError, match=r"Flagged.text"):
        trained(GAME, callbacks=[Flagged()], restore_file=folder)
    consent = ResumeConfig(accept_unsaved_state=True)
    run = trained(GAME, callbacks=[Flagged()], restore_file=folder, resume=consent)
    assert run.callbacks[0].text.getvalue() == "xxx"


class SavesItself(Callback):
    def __init__(self):
        self.history, self.stages, self.other, self.calls = [], itertools.cycle("abc"), [], 0

    def on_iteration_end(self, metrics):
        self.history.append(next(self.stages))
        self.other.append(self.calls)
        self.calls += 1

    def on_state_dict(self, state_dict):
        state_dict["history"] = list(self.history)

    def on_load_state_dict(self, state_dict):
        self.history.extend(state_dict["history"])
        self._catch_up()

    def _catch_up(self):
        self.seen = self.calls, type(self.other)
        for _ in self.history:
            next(self.stages)


def test_what_a_callback_restores_by_itself_is_left_to_it_and_the_rest_is_not(capsys):
    half = trained(GAME, callbacks=[SavesItself()], max_n_iters=2)
    run = tiny(GAME, callbacks=[callback := SavesItself()], restore_file=half.folder_name)
    run.run()
    assert (callback.history, callback.other) == (list("abca"), [0, 1, 2, 3])
    assert callback.seen[0] == 2
    assert "cannot hold" not in capsys.readouterr().err


def test_a_policy_that_a_callback_replaced_is_loaded_only_with_consent():
    class Wrap(Callback):
        def on_setup(self):
            self.experiment.policy = nn.Sequential(self.experiment.policy)

    folder = trained(GAME, callbacks=[Wrap()], max_n_iters=1).folder_name
    with pytest.raises(CheckpointError, match=r"put in its place.*accept_unsaved_state=True"):
        benchmarl.load_policy(folder)
    with pytest.raises(CheckpointError, match="put in its place"):
        tiny(GAME, evaluation_opponents={"agents": folder})
    policy = benchmarl.load_policy(folder, accept_unsaved_state=True)
    assert len(tiny(GAME, evaluation_opponents={"agents": policy}).opponents.evaluation) == 1


@pytest.mark.slow
def test_the_best_policy_may_be_from_before_a_layer_was_added():
    class GrowLate(Grow):
        def on_train_end(self, training_td, group):
            if self.experiment.n_iters_performed == 1:
                self.experiment.evaluator.best_return = float("inf")
                model = find_wavy(self.experiment.policy)
                model.extra = nn.Linear(*[model.layer.out_features] * 2)

    settings = {"algorithm": "ippo", "model": GrowingConfig(), "critic": MlpConfig([8])}
    run = trained(**settings, callbacks=[GrowLate()], max_n_iters=2)
    best = benchmarl.load_policy(run.folder_name, best=True).actors["agents"]
    assert (hasattr(find_wavy(run.policy), "extra"), hasattr(find_wavy(best), "extra")) == (
        True,
        False,
    )


@pytest.mark.slow
def test_a_gradient_hook_that_is_added_during_a_run_is_named_readably(capsys):
    class Damp(Callback):
        def on_train_end(self, training_td, group):
            next(self.experiment.policy.parameters()).register_hook(lambda gradient: gradient / 2)

    trained(GAME, callbacks=[Damp()], max_n_iters=1)
    said = capsys.readouterr().err
    assert ".weight (a hook that was added" in said
    assert "_modules" not in said


VARIABLE = "STAGE_OF_THE_TEST"


class Staged(Callback):
    def on_batch_collected(self, batch):
        os.environ[VARIABLE] = os.getenv(VARIABLE, "") + os.environ["SECRET_OF_THE_TEST"][0]
        get_reward(batch).mul_(len(os.environ[VARIABLE]))


def test_a_variable_that_the_run_changed_is_restored_and_others_are_not_saved(monkeypatch):
    monkeypatch.setenv("SECRET_OF_THE_TEST", "xylophone")
    monkeypatch.setenv(VARIABLE, "")
    half = trained(GAME, callbacks=[Staged()], max_n_iters=2)
    assert b"xylophone" not in (half.folder_name / CHECKPOINT).read_bytes()
    os.environ[VARIABLE] = ""
    trained(GAME, callbacks=[Staged()], restore_file=half.folder_name)
    assert os.environ[VARIABLE] == "xxxx"


STAIRS = """
import gymnasium
import numpy as np

RESETS = 0

class Stairs(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.level = 0

    def reset(self, *, seed=None, options=None):
        global RESETS
        RESETS += 1
        self.level += 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.level), True, False, {}
"""


@pytest.mark.slow
def test_an_environment_that_is_named_by_a_string_keeps_its_globals_and_its_level(monkeypatch):
    Path("stairs.py").write_text(STAIRS)
    monkeypatch.syspath_prepend(".")
    task = from_gymnasium("stairs.Stairs", max_steps=1)
    folder = trained(task, "ippo", max_n_iters=2, evaluation_interval=12).folder_name
    del sys.modules["stairs"]
    run = Experiment.reload_from_file(folder, factory="stairs.Stairs")
    assert "RESETS" in str(run.state_dict()["benchmarl"]["python_state"]["changes"])
    run.evaluate()
    (level,) = set(*(r.tolist() for r in run.results.last_evaluation.returns.values()))
    played = benchmarl.evaluate_checkpoint(folder, 3, factory="stairs.Stairs")
    assert level > 1
    assert [returns.tolist() for returns in played.returns.values()] == [[level] * 3]
    del sys.modules["stairs"]


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_subclass_of_experiment_keeps_its_counter_or_is_refused(is_set_first, monkeypatch):
    class Counts(Experiment):
        def __init__(self, *arguments):
            if is_set_first:
                self.steps = 0
            super().__init__(*arguments)
            if not is_set_first:
                self.steps = 0

        def step(self):
            self.steps += 1
            super().step()

    monkeypatch.setattr("support.helpers.Experiment", Counts)
    restored = tiny(GAME, restore_file=trained(GAME, max_n_iters=2).folder_name)
    if is_set_first:
        restored.run()
        assert restored.steps == 4
    else:
        with pytest.raises(ConfigError, match=r"steps was restored, and then set again"):
            restored.run()
