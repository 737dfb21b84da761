"""A trace never freezes something that changes: it gives the plain result, or is refused."""

import random

import numpy as np
import pytest
import torch
from helpers import assert_same, outcome, tiny, trained, weights
from test_compiled import check_steps_agree
from test_exact_restore import TASKS
from torch import nn
from toys import Reach, ScenarioTask

from benchmarl.algorithms import Mappo, MappoConfig
from benchmarl.compilation.graph import Program
from benchmarl.compilation.recorder import Untraceable
from benchmarl.compilation.tracing import trace
from benchmarl.experiment import Callback
from benchmarl.models import MlpConfig

pytestmark = pytest.mark.usefixtures("interpreted")
BONUS = {"value": 0.0}


def assert_as_plain(make, **settings):
    """Trains traced and plain, and returns the traced run."""
    runs = []
    for mode in ("never", "always"):
        BONUS["value"] = 0.0
        runs.append(trained(**make(), compile=mode, max_n_iters=8, evaluation=False, **settings))
    torch.testing.assert_close(weights(runs[0]), weights(runs[1]), rtol=1e-4, atol=1e-5)
    return runs[1]


class CountsInPython(Reach):
    count = 0

    def reward(self, agent):
        self.count += 1
        return super().reward(agent) + self.count


class DrawsWithTorch(Reach):
    def reward(self, agent):
        return super().reward(agent) + torch.rand(self.world.batch_dim)


class DrawsWithPython(Reach):
    def reward(self, agent):
        return super().reward(agent) + random.random()


class CallsItem(Reach):
    def reward(self, agent):
        return super().reward(agent) + agent.state.pos.sum().item()


class CallsNumpy(Reach):
    def reward(self, agent):
        return super().reward(agent) + float(agent.state.pos.numpy().sum())


class WithClock(Reach):
    def make_world(self, batch_dim, device):
        self.clock = torch.zeros(batch_dim)
        self.extra = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device)

    def post_step(self):
        self.clock += 1


class BranchesLate(WithClock):
    def reward(self, agent):
        if (self.clock > 40).any():
            return -super().reward(agent)
        return super().reward(agent)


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


class SumsASelection(Reach):
    def reward(self, agent):
        return super().reward(agent) + agent.state.pos[agent.state.pos > 0].sum()


class EndsUnevenly(Reach):
    def done(self):
        return self.world.agents[0].state.vel[:, 0] > 0.05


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


@pytest.mark.parametrize(
    ("scenario", "refusal"),
    [
        (Reach, None),
        (BranchesLate, None),
        (WritesUnderIf, None),
        (EndsUnevenly, None),
        (CountsInPython, "CountsInPython.count keeps changing"),
        (DrawsWithTorch, "draws random numbers"),
        (DrawsWithPython, "draws random numbers"),
        (CallsItem, "test_tracing.py"),
        (CallsNumpy, "numpy()"),
        (RebindsUnderIf, "sets an attribute under"),
        (KeepsAView, "view"),
        (SumsASelection, "size varies"),
        (DrawsRarely, "keeps changing"),
        (HoldsSlots, "holds a Slots"),
        (SwapsGoals, "a reset changes SwapsGoals.goal"),
    ],
)
def test_a_scenario_is_traced_faithfully_or_refused_with_a_reason(scenario, refusal, capsys):
    run = assert_as_plain(lambda: {"task": ScenarioTask(scenario)})
    if refusal is None:
        assert run.collector.compiler.active
    else:
        assert refusal in run.collector.compiler.refusal
        assert capsys.readouterr().err.count("runs plain") == 1


class ReadsAGlobal(Reach):
    def reward(self, agent):
        return super().reward(agent) + BONUS["value"]


class At(Callback):
    def __init__(self, iterations, change):
        self.iterations, self.change = iterations, change

    def on_train_end(self, training_td, group):
        if self.experiment.n_iters_performed in self.iterations:
            self.change(self.experiment)


def scenario_of(run):
    return run.collector.env.base_env._env.scenario


def double_scale(run):
    scenario_of(run).scale *= 2


CHANGES = {
    "an attribute": double_scale,
    "a global": lambda run: BONUS.update(value=3.0),
    "a method": lambda run: setattr(
        scenario_of(run), "reward", lambda agent: agent.state.pos[:, 0]
    ),
    "a body's mass": lambda run: setattr(scenario_of(run).world.agents[0], "mass", 0.1),
    "the rate": lambda run: run.optimizers["agents"]["loss_critic"].param_groups[0].update(lr=0.3),
    "a loss's buffer": lambda run: run.losses["agents"].entropy_coeff.fill_(0.5),
    "a loss's attribute": lambda run: setattr(run.losses["agents"], "loss_critic_type", "l1"),
    "the clipping": lambda run: setattr(run.config, "clip_grad_val", 0.01),
    "a frozen layer": lambda run: next(run.policy.parameters()).requires_grad_(False),
    "dropout's mode": lambda run: run.policy.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_reaches_the_graphs(change):
    def make():
        model = MlpConfig([8], norm_class=nn.Dropout, norm_kwargs={"p": 0.1})
        return {
            "task": ScenarioTask(ReadsAGlobal),
            "model": model,
            "callbacks": [At([2], CHANGES[change])],
        }

    run = assert_as_plain(make)
    assert run.collector.compiler.active
    assert run.learners["agents"].compiler.active


def test_a_value_that_keeps_changing_ends_compiling_at_the_same_point_after_a_restore():
    def run(**settings):
        callbacks = [At(range(8), double_scale)]
        return trained(ScenarioTask(Reach), callbacks=callbacks, compile="always", **settings)

    straight, half = run(max_n_iters=6), run(max_n_iters=2)
    assert half.collector.compiler.active
    assert "keeps changing" in straight.collector.compiler.refusal
    run(max_n_iters=6, restore_file=half.folder_name)
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))


def test_a_restore_past_a_flipped_branch_makes_the_same_choices():
    def run(**settings):
        return trained(ScenarioTask(BranchesLate), compile="always", **settings).folder_name

    straight, half = run(max_n_iters=12), run(max_n_iters=8)
    run(max_n_iters=12, restore_file=half)
    assert_same(outcome(straight), outcome(half))


class CountingLinear(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize(
    "model",
    [
        MlpConfig([8], layer_class=CountingLinear),
        MlpConfig([8], norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 8}),
    ],
)
def test_a_model_with_side_effects_runs_plain(model):
    run = trained(ScenarioTask(Reach), model=model, compile="always")
    assert not run.collector.compiler.active
    assert not run.learners["agents"].compiler.active


class Annealed(Mappo):
    def process_loss_vals(self, group, loss_vals):
        weight = 1 if self.experiment.n_iters_performed < 3 else -1
        return loss_vals.set("loss_objective", weight * loss_vals["loss_objective"])


class AnnealedConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return Annealed


def test_a_users_loss_may_read_the_experiment():
    run = assert_as_plain(lambda: {"task": ScenarioTask(Reach), "algorithm": AnnealedConfig()})
    assert run.learners["agents"].compiler.active


def test_a_global_that_a_reset_changes_is_seen():
    class Levels(ReadsAGlobal):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            if (self.clock > 40).all():
                BONUS["value"] = 5.0

    class Scenario(Levels, WithClock):
        pass

    run = tiny(ScenarioTask(Scenario), compile="always", on_policy_collected_frames_per_batch=120)
    run.collector._compiled._try_out = lambda *_: None  # It would meet the change too.
    BONUS["value"] = 0.0
    rewards = run.collector.collect()["next", "agents", "reward"]
    assert run.collector.compiler.active
    assert rewards[:, :48].max() < 2 < rewards[:, 48:].min()


def test_a_tensor_that_a_callback_holds_stays_the_scenarios():
    class Holder(Callback):
        def on_setup(self):
            scenario = scenario_of(self.experiment)
            self.extra, self.clock = scenario.extra, scenario.clock

        def on_batch_collected(self, batch):
            self.extra += self.clock

    def make():
        return {"task": ScenarioTask(WritesUnderIf), "callbacks": [Holder()]}

    straight = assert_as_plain(make)
    assert straight.collector.compiler.active
    half = trained(**make(), compile="always")
    resumed = trained(**make(), compile="always", max_n_iters=8, restore_file=half.folder_name)
    assert_same(weights(straight), weights(resumed))


def test_a_branch_that_has_flipped_for_good_is_traced_again():
    run = trained(ScenarioTask(BranchesLate), compile="always", max_n_iters=12)
    state = run.collector.compiler.state_dict()
    assert (len(state["trusted"]), state["misses"], state["refusal"]) == (2, 0, None)


def test_a_rare_change_of_a_python_value_is_met_alike_after_a_restore():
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


def test_a_change_after_each_update_is_seen():
    class Flip(Callback):
        def on_train_step(self, batch, group):
            loss = self.experiment.losses[group]
            loss.loss_critic_type = "l1" if loss.loss_critic_type == "l2" else "l2"

    run = assert_as_plain(lambda: {"task": ScenarioTask(Reach), "callbacks": [Flip()]})
    assert run.learners["agents"].compiler.active


def test_a_graph_that_disagrees_is_not_trusted(monkeypatch):
    call = Program.__call__

    def off_by_a_little(self, arguments):
        return [t * 1.05 if t.is_floating_point() else t for t in call(self, arguments)]

    monkeypatch.setattr(Program, "__call__", off_by_a_little)
    run = assert_as_plain(lambda: {"task": ScenarioTask(Reach)})
    assert "disagree" in run.collector.compiler.refusal
    assert "disagree" in run.learners["agents"].compiler.refusal


def test_the_scenarios_own_test_of_closeness_is_kept():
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
            (row,), _ = collector._compiled.run(collector._current, 1)
        assert (row["next", "agents", "info", "agent_collisions"][:, 0, 0] < 0).tolist() == punished


def test_a_failed_guard_leaves_the_arguments_and_the_random_stream():
    def function(_, inputs):
        inputs[0] += torch.rand(1)
        return [inputs[0] * 2 if inputs[0] > 0 else inputs[0]]

    graph = trace(function, [torch.ones(1)], {})
    program, negative, stream = (
        Program(graph, graph.interpreted()),
        torch.tensor([-5.0]),
        torch.get_rng_state(),
    )
    assert program([negative]) is None
    assert negative.item() == -5
    assert torch.equal(stream, torch.get_rng_state())
    with torch.random.fork_rng():
        expected = (3 + torch.rand(1)) * 2
    assert program([torch.tensor([3.0])]) == [expected]


def test_tracing_undoes_a_write_to_an_outside_tensor():
    outside = torch.zeros(1)
    with pytest.raises(Untraceable):
        trace(lambda _, inputs: [outside.add_(inputs[0])], [torch.ones(1)], {})
    assert outside.item() == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_traced_faithfully_or_refused_and_restores(task, continuous, capsys):
    settings = {"compile": "always", "prefer_continuous_actions": continuous}
    straight, half = trained(task, **settings), trained(task, **settings, max_n_iters=2)
    trained(task, **settings, restore_file=half.folder_name)
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))
    assert all(learner.compiler.active for learner in straight.learners.values())
    if straight.collector.compiler.active:
        check_steps_agree(straight, 40)
    else:
        assert "Collection runs plain" in capsys.readouterr().err
