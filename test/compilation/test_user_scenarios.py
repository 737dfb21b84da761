"""A user's VMAS scenario gives the eager results when it is compiled, or breaks the graph."""

import collections
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from vmas.simulator.core import Agent, Landmark, World

from benchmarl.compilation import api
from benchmarl.experiment import Callback
from benchmarl.models import MlpConfig
from support.compiling import (
    BranchesLate,
    ChangeAfterIterations,
    CountsInPython,
    DrawsWithTorch,
    EndsUnevenly,
    WithClock,
    assert_trains_like_eager,
    find_source_line,
    make_faulty_backend,
    slow,
    split_tiers,
)
from support.helpers import assert_same, outcome, tiny, trained, weights
from support.toys import Reach, ScenarioTask

BONUS = {"value": 0.0}
CHANCE, TICKS = np.random.default_rng(), itertools.count()
LEVELS = itertools.cycle([0, 1])
LEVEL_QUEUE, RESETS = collections.deque(), torch.zeros(1)


def bonus():
    return BONUS["value"] + bonus.value


bonus.value = 0.0


def compare_with_eager(make_arguments):
    """Compare with an eager run, starting both from the same values of this module's globals."""

    def reset_and_make():
        BONUS["value"], CountsInItsClass.count, bonus.value = 0.0, 0, 0.0
        CHANCE.bit_generator.state = np.random.default_rng(0).bit_generator.state
        return make_arguments()

    return assert_trains_like_eager(reset_and_make)


class CountsInAGlobal(Reach):
    def reward(self, agent):
        BONUS["value"] += 1
        return super().reward(agent) + BONUS["value"]


class CountsInItsClass(Reach):
    count = 0

    def reward(self, agent):
        CountsInItsClass.count += 1
        return super().reward(agent) + self.count


class CountsInAnIterator(Reach):
    def reward(self, agent):
        return super().reward(agent) + (next(TICKS) > 10**9)


class ReadsACycle(Reach):
    def reward(self, agent):
        return super().reward(agent) + next(LEVELS)


class DrawsFromAGlobal(Reach):
    def reward(self, agent):
        return super().reward(agent) + 100 * (CHANCE.random() < 0.01)


class ResetsFromAGlobal(Reach):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.goal.state.pos += CHANCE.random()


class DrawsWithPython(Reach):
    def reward(self, agent):
        return super().reward(agent) + random.random()


class CallsItem(Reach):
    def reward(self, agent):
        return super().reward(agent) + agent.state.pos.sum().item()


class CallsNumpy(Reach):
    def reward(self, agent):
        return super().reward(agent) + float(agent.state.pos.numpy().sum())


class WritesUnderIf(WithClock):
    def reward(self, agent):
        if (self.clock % 3 == 0).any():
            near = agent.state.pos[:, 0] > -0.5
            self.extra[near] += 1
        return super().reward(agent) + self.extra


class RebindsUnderIf(WithClock):
    def raise_extra(self):
        self.extra = self.extra + 1

    def reward(self, agent):
        if (self.clock % 3 == 0).any():
            _ = self.raise_extra()
        return super().reward(agent) + self.extra


class KeepsAView(WithClock):
    def make_world(self, batch_dim, device):
        world = super().make_world(batch_dim, device)
        self.view = self.clock[:]
        return world

    def reward(self, agent):
        return super().reward(agent) + self.view


class WritesThroughData(WithClock):
    def reward(self, agent):
        self.extra.data.add_(1)
        return super().reward(agent) + self.extra


class AssignsData(WithClock):
    def reward(self, agent):
        self.extra.data = self.extra.data + 1e-5
        return super().reward(agent) + 1e4 * self.extra


class ResetsThroughAView(WithClock):
    def make_world(self, batch_dim, device):
        self.pairs = torch.zeros(batch_dim, 2)
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.pairs[env_index] = 0

    def reward(self, agent):
        reward = super().reward(agent) + self.extra
        self.pairs = self.pairs + 1
        self.extra = self.pairs[:, 1]
        return reward


class SharesWithNumpy(Reach):
    def make_world(self, batch_dim, device):
        self.array = np.zeros(batch_dim, np.float32)
        self.shared = torch.from_numpy(self.array)
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.array[env_index] = 0

    def reward(self, agent):
        self.shared += 1
        return super().reward(agent) + self.shared


class CountsASelection(Reach):
    def reward(self, agent):
        return super().reward(agent) + len(agent.state.pos[agent.state.pos > 0])


class DrawsRarely(Reach):
    def make_world(self, batch_dim, device):
        self.chance = np.random.RandomState(0)
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        return super().reward(agent) + 100 * (self.chance.rand() < 0.03)


class Slots:
    __slots__ = ("value",)


class HoldsSlots(Reach):
    def make_world(self, batch_dim, device):
        self.hidden = Slots()
        return super().make_world(batch_dim, device)


class SwapsGoals(Reach):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.goal = random.choice(self.world.entities)


@pytest.mark.usefixtures("compile_only_steps")
@pytest.mark.parametrize(
    "scenario",
    [
        slow(Reach),
        slow(BranchesLate),
        WritesUnderIf,
        EndsUnevenly,
        slow(DrawsWithTorch),
        SwapsGoals,
        slow(ResetsFromAGlobal),
        slow(WritesThroughData),
        slow(ResetsThroughAView),
        slow(SharesWithNumpy),
    ],
)
def test_a_scenario_is_traced_faithfully(scenario):
    compiler = compare_with_eager(lambda: {"task": ScenarioTask(scenario)}).collector.compiler
    assert compiler.active
    assert compiler.calls >= 30


@pytest.mark.usefixtures("compile_only_steps")
@pytest.mark.parametrize(
    ("scenario", "reason", "line"),
    [
        slow(CountsInPython, "CountsInPython.count keeps changing", "self.count += 1"),
        (CountsInAGlobal, "changes a Python value", '["value"] += 1'),
        slow(DrawsWithPython, "random stream", "random.random()"),
        slow(CallsItem, "a tensor's value", ".item()"),
        slow(CallsNumpy, "numpy()", ".numpy()"),
        (RebindsUnderIf, "sets an attribute under", "raise_extra()"),
        slow(CountsASelection, "size varies", "pos > 0"),
        (KeepsAView, "view", None),
        slow(DrawsRarely, "draws from a generator", "self.chance.rand()"),
        slow(DrawsFromAGlobal, "draws from a generator", "CHANCE.random()"),
        slow(CountsInItsClass, "changes a Python value", "count += 1"),
        slow(CountsInAnIterator, "an iterator", "next(TICKS)"),
        slow(ReadsACycle, "an iterator", "next(LEVELS)"),
        slow(AssignsData, "a tensor's .data", "self.extra.data ="),
        (HoldsSlots, "holds a Slots", None),
    ],
)
def test_a_graph_break_in_a_scenario_is_explained_and_its_physics_is_compiled(
    scenario, reason, line, capsys
):
    run = compare_with_eager(lambda: {"task": ScenarioTask(scenario)})
    collection, physics, *_ = run.compile_report().splitlines()
    assert reason in collection
    assert line is None or line in find_source_line(collection)
    assert physics.startswith("Collection's physics: compiled")
    assert capsys.readouterr().err.count("runs eagerly") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_branch_that_first_flips_after_thousands_of_steps_is_taken():
    class BranchesVeryLate(WithClock):
        def reward(self, agent):
            if self.clock[0] > 3000:
                return torch.ones_like(self.clock)
            return torch.zeros_like(self.clock)

    task = ScenarioTask(BranchesVeryLate, max_steps=500)
    run = tiny(task, compile="always", on_policy_collected_frames_per_batch=2 * 3300)
    rewards = run.collector.collect()["next", "agents", "reward"][0, :, 0, 0]
    assert rewards.tolist() == [0] * 3000 + [1] * 300
    assert run.collector.compiler.calls > 3200


class SpeaksAndCounts(CountsInPython):
    def make_world(self, batch_dim, device):
        world = World(batch_dim, device, dim_c=2)
        world.add_agent(Agent("agent_0", collide=False, silent=False))
        self.goal = Landmark("goal", collide=False)
        world.add_landmark(self.goal)
        return world

    def reward(self, agent):
        self.count += 1
        return agent.state.c.sum(-1)


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_physics_that_is_compiled_alone_passes_messages_on():
    run = compare_with_eager(lambda: {"task": ScenarioTask(SpeaksAndCounts)})
    assert run.collector.stepper.physics_compiler.calls >= 20


class ChoosesAGoal(Reach):
    def make_world(self, batch_dim, device):
        world = super().make_world(batch_dim, device)
        world.add_landmark(Landmark("other", collide=False))
        return world

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.goal = random.choice(self.world.landmarks)

    def reward(self, agent):
        return -self.world.get_distance(agent, self.goal)


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_goal_that_is_passed_to_the_simulator_needs_one_graph():
    compiler = compare_with_eager(lambda: {"task": ScenarioTask(ChoosesAGoal)}).collector.compiler
    assert "compiled (1 graph(s)" in compiler.report()
    assert "exact" not in compiler.extra_state


class ReadsAGlobal(Reach):
    def make_world(self, batch_dim, device):
        self.levels, self.squash = range(1), torch.tanh
        self.noise = torch.distributions.Normal(0.0, 0.1)
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        return self.squash(super().reward(agent)) + bonus() + len(self.levels) + self.noise.sample()


def get_scenario(run):
    return run.collector.env.base_env._env.scenario


def double_scale(run):
    get_scenario(run).scale *= 2


CHANGES = {
    "an attribute": double_scale,
    "a global": lambda run: BONUS.update(value=3.0),
    "a function's attribute": lambda run: setattr(bonus, "value", 3.0),
    "a range": lambda run: setattr(get_scenario(run), "levels", range(3)),
    "a function of torch": lambda run: setattr(get_scenario(run), "squash", torch.relu),
    "a distribution": lambda run: setattr(
        get_scenario(run), "noise", torch.distributions.Normal(3.0, 0.1)
    ),
    "a method": lambda run: setattr(
        get_scenario(run), "reward", lambda agent: agent.state.pos[:, 0]
    ),
    "a body's mass": lambda run: setattr(get_scenario(run).world.agents[0], "mass", 0.1),
    "the learning rate": lambda run: (
        run.optimizers["agents"]["loss_critic"].param_groups[0].update(lr=0.3)
    ),
    "a loss's buffer": lambda run: run.losses["agents"].entropy_coeff.fill_(0.5),
    "a loss's attribute": lambda run: setattr(run.losses["agents"], "loss_critic_type", "l1"),
    "the clipping": lambda run: setattr(run.config, "clip_grad_val", 0.01),
    "a frozen layer": lambda run: next(run.policy.parameters()).requires_grad_(False),
    "dropout's mode": lambda run: run.policy.eval(),
}


@pytest.mark.parametrize(
    "change",
    split_tiers(CHANGES, "a body's mass", "a loss's attribute"),
)
def test_what_a_callback_changes_reaches_the_graphs(change):
    def make():
        model = MlpConfig([8], norm_class=nn.Dropout, norm_kwargs={"p": 0.1})
        return {
            "task": ScenarioTask(ReadsAGlobal),
            "model": model,
            "callbacks": [ChangeAfterIterations([2], CHANGES[change])],
        }

    run = compare_with_eager(make)
    assert run.collector.compiler.active
    assert run.learners["agents"].compiler.active


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_value_that_keeps_changing_ends_compiling_at_the_same_point_after_a_restore(monkeypatch):
    monkeypatch.setattr(api, "INITIAL_RECOMPILE_LIMIT", 3)

    def run(**settings):
        callbacks = [ChangeAfterIterations(range(8), double_scale)]
        return trained(ScenarioTask(Reach), callbacks=callbacks, compile="always", **settings)

    straight, half = run(max_n_iters=6), run(max_n_iters=2)
    assert half.collector.compiler.active
    assert "keeps changing" in straight.collector.compiler.graph_break_reason
    run(max_n_iters=6, restore_file=half.folder_name)
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_restore_past_a_flipped_branch_makes_the_same_choices():
    def run(**settings):
        return trained(ScenarioTask(BranchesLate), compile="always", **settings).folder_name

    straight, half = run(max_n_iters=12), run(max_n_iters=8)
    run(max_n_iters=12, restore_file=half)
    assert_same(outcome(straight), outcome(half))


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_restore_where_the_traced_branch_would_raise_stays_compiled():
    class ReadsATable(WithClock):
        def reward(self, agent):
            if (self.clock % 48 < 36).all():
                return torch.arange(36.0)[self.clock.long() % 48]
            return super().reward(agent)

    def run(**settings):
        return trained(ScenarioTask(ReadsATable), compile="always", **settings)

    straight = run(max_n_iters=10)
    restored = run(max_n_iters=10, restore_file=run(max_n_iters=6).folder_name)
    assert restored.collector.compiler.active
    assert_same(weights(straight), weights(restored))


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_global_that_a_reset_changes_is_seen():
    class Levels(ReadsAGlobal):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            if (self.clock > 40).all():
                BONUS["value"] = 5.0

    class Scenario(Levels, WithClock):
        pass

    run = tiny(ScenarioTask(Scenario), compile="always", on_policy_collected_frames_per_batch=120)
    run.collector.stepper._compiled_loop._find_mismatch = lambda *_: None
    BONUS["value"] = 0.0
    rewards = run.collector.collect()["next", "agents", "reward"]
    assert run.collector.compiler.active
    assert rewards[:, :48].max() < 3.5 < rewards[:, 48:].min()


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_tensor_that_a_callback_holds_stays_shared_with_the_scenario():
    class Holder(Callback):
        def on_setup(self):
            scenario = get_scenario(self.experiment)
            self.extra, self.clock = scenario.extra, scenario.clock

        def on_batch_collected(self, batch):
            self.extra += self.clock

    def make():
        return {"task": ScenarioTask(WritesUnderIf), "callbacks": [Holder()]}

    straight = compare_with_eager(make)
    assert straight.collector.compiler.active
    half = trained(**make(), compile="always")
    resumed = trained(**make(), compile="always", max_n_iters=8, restore_file=half.folder_name)
    assert_same(weights(straight), weights(resumed))


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_branch_that_has_flipped_for_good_is_traced_again():
    run = trained(ScenarioTask(BranchesLate), compile="always", max_n_iters=12)
    state = run.collector.compiler.state_dict()
    assert (len(state["trusted"]), state["misses"], state["refusal"]) == (2, 0, None)


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_rare_change_of_a_python_value_is_handled_the_same_way_after_a_restore():
    class Promotes(WithClock):
        def post_step(self):
            super().post_step()
            if self.clock[0] == 37:
                self.scale = 2.0

    def run(**settings):
        return trained(ScenarioTask(Promotes), compile="always", **settings).folder_name

    straight, half = run(max_n_iters=8), run(max_n_iters=6)
    run(max_n_iters=8, restore_file=half)
    assert_same(outcome(straight), outcome(half))


@pytest.mark.slow
def test_a_graph_that_disagrees_is_not_used(monkeypatch):
    monkeypatch.setattr(api, "select_backend", make_faulty_backend(lambda: 1.05))
    run = compare_with_eager(lambda: {"task": ScenarioTask(Reach)})
    assert "disagree" in run.collector.compiler.graph_break_reason
    assert "disagree" in run.learners["agents"].compiler.graph_break_reason


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_the_scenarios_own_collision_test_is_kept():
    """Navigation punishes a near miss only while two agents overlap in some environment."""
    run = tiny("navigation", compile="always")
    collector = run.collector
    collector.collect()
    first, second, third = collector._simulator._vmas.world.agents
    for gaps, punished in (([0.003, 0.5], [False, False]), ([0.003, -0.001], [True, True])):
        for agent in (first, second, third):
            agent.state.vel = torch.zeros(2, 2)
        first.state.pos, third.state.pos = torch.zeros(2, 2), torch.ones(2, 2)
        second.state.pos = torch.tensor([[0.2 + gap, 0] for gap in gaps])
        for agent in (first, second, third):
            agent.mass = 1e9
        with collector._simulator.active():
            collector.stepper.begin()
            row, _ = collector.stepper.step_compiled(collector._current, 1)
        assert (
            row["next", "agents", "info", "agent_collisions"][:, 0, 0, 0] < 0
        ).tolist() == punished


class Logs(WithClock):
    """Logs each reset, and each step on which something rare happens."""

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        RESETS.add_(1)
        self.extra[:] = LEVEL_QUEUE.popleft()
        with open("log", "a") as file:
            file.write("reset\n")

    def post_step(self):
        super().post_step()
        if self.clock[0] % 12 == 1:
            with open("log", "a") as file:
                file.write(f"step {self.clock[0]}\n")


@pytest.mark.usefixtures("compile_only_steps")
def test_side_effects_of_resets_and_rare_steps_happen_once_in_a_compiled_run():
    def effects(mode):
        (
            LEVEL_QUEUE.clear(),
            LEVEL_QUEUE.extend(range(100)),
            RESETS.zero_(),
            Path("log").write_text(""),
        )
        run = trained(ScenarioTask(Logs), compile=mode, max_n_iters=8, evaluation=False)
        assert (run.collector.compiler.calls > 40) == (mode == "always")
        return Path("log").read_text(), len(LEVEL_QUEUE), RESETS.item()

    assert effects("always") == effects("never")


class Prints(WithClock):
    def post_step(self):
        super().post_step()
        if self.clock[0] % 12 == 1:
            print("a rare step")


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_a_restore_just_before_a_rare_side_effect_is_exact():
    def run(**settings):
        return trained(ScenarioTask(Prints), compile="always", evaluation=False, **settings)

    straight, restored = run(), run(restore_file=run(max_n_iters=2).folder_name)
    assert restored.collector.compiler.calls == straight.collector.compiler.calls > 15
    assert_same(weights(straight), weights(restored))


class NamedLikeTheViewer(Reach):
    def make_world(self, batch_dim, device):
        self.viewer = self.headless = 0.0
        return super().make_world(batch_dim, device)

    def reward(self, agent):
        return super().reward(agent) * (1 - self.viewer)


@pytest.mark.slow
@pytest.mark.usefixtures("compile_only_steps")
def test_an_attribute_is_guarded_whatever_its_name():
    def flip(run):
        run.collector.env.base_env._env.scenario.viewer = 2.0

    task = ScenarioTask(NamedLikeTheViewer)
    run = compare_with_eager(
        lambda: {"task": task, "callbacks": [ChangeAfterIterations([2], flip)]}
    )
    assert run.collector.compiler.active


@pytest.mark.usefixtures("compile_only_steps")
def test_resets_cause_no_new_trace(monkeypatch):
    """The scenario here calls one of VMAS's own methods."""

    class Ends(Reach):
        def done(self):
            return super().done()

    traces, trace = [], api.Compiler.trace
    monkeypatch.setattr(api.Compiler, "trace", lambda *all: traces.append(1) or trace(*all))
    run = tiny(ScenarioTask(Ends), compile="always", evaluation=False)
    for _ in range(4):
        run.collector.collect()
    assert len(traces) <= len(run.collector.compiler.extra_state["forms"])
