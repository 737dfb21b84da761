"""`CompiledLoop`, on a simulator so small that compiling it takes no time."""

import contextlib

import pytest
import torch

from benchmarl.compilation import api
from benchmarl.compilation.api import RecheckSchedule
from benchmarl.compilation.compiled_loop import CompiledLoop
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.python_guards import Guards
from support.compiling import find_source_line, make_compiler, make_faulty_backend
from support.emulated_cuda import emulate_on_cpu

SETTINGS = {"bonus": 0.0}


class Walk:
    """A random walk that stops at every seventh step."""

    batch_size = 2

    def __init__(self):
        self.position, self.clock, self.speed = torch.zeros(2), torch.zeros(()), 1.0

    def move(self):
        self.position = self.position + self.speed * torch.rand(2)

    def step(self, inputs):
        self.clock += 1
        self.move()
        outputs = {"observation": self.position + inputs["total"] + SETTINGS["bonus"]}
        return outputs, {"total": inputs["total"] + 1}, self.clock % 7 == 0

    def reset_after_stop(self, inputs):
        return inputs

    def objects(self):
        return ObjectGraph([self])

    def guarded_objects(self):
        return [], []

    def patch_for_tracing(self, tracer):
        return contextlib.nullcontext()

    def rollback_on_exit(self):
        return self.objects().rollback_on_exit()


def roll_out(walk, compiler, steps=40, at_stop=lambda walk: None):
    """Return the observations of `steps` steps, and one more random number."""
    torch.manual_seed(0)
    loop, inputs, observations = CompiledLoop(walk, compiler), {"total": torch.zeros(2)}, []
    while len(observations) < steps:
        if result := loop.run(inputs, steps - len(observations)):
            outputs, inputs = result
            observations += outputs["observation"]
        else:
            outputs, inputs, _ = walk.step(inputs)
            observations.append(outputs["observation"])
        if walk.clock % 7 == 0:
            at_stop(walk)
    return torch.stack(observations), walk.position, torch.rand(1)


def check_equals_eager(cls, compiler=None, **settings):
    """Check a compiled rollout against an eager one, and return its compiler."""
    compiler, results = compiler or make_compiler(), []
    for each in (compiler, make_compiler(enabled=False)):
        SETTINGS["bonus"] = 0.0
        results.append(roll_out(cls(), each, **settings))
    torch.testing.assert_close(*results)
    return compiler


class Branches(Walk):
    def move(self):
        if self.clock < 32:
            return super().move()
        self.position = self.position - torch.rand(2)
        return None


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_steps_stop_where_asked_and_where_a_guard_fails(backend, monkeypatch):
    if backend == "cuda":
        emulate_on_cpu(monkeypatch)
    compiler = check_equals_eager(Branches, steps=60, at_stop=lambda walk: walk.position.zero_())
    assert (compiler.calls, compiler.guard_failures) == (40, 20)
    assert "self.clock < 32" in find_source_line(compiler.last_guard_failure)


@pytest.mark.parametrize(
    "change",
    [lambda walk: setattr(walk, "speed", 2.0), lambda _: SETTINGS.update(bonus=1.0)],
    ids=["an attribute", "a global"],
)
def test_a_value_that_changes_between_calls_gets_a_new_graph(change):
    compiler = check_equals_eager(Walk, at_stop=change)
    assert compiler.report() == "Part: compiled (2 graph(s), 40 calls)."


def test_a_mutated_tensor_keeps_its_identity_and_a_replaced_one_its_values():
    walk = Walk()
    clock, position = walk.clock, walk.position
    roll_out(walk, make_compiler(), steps=3)
    assert walk.clock is clock
    assert (clock.item(), position.tolist()) == (3, [0, 0])


def test_a_step_that_sets_an_attribute_once_runs_eagerly_once():
    class Starts(Walk):
        def move(self):
            super().move()
            self.speed = 3.0

    assert check_equals_eager(Starts).calls == 39


def test_a_step_that_counts_in_python_is_a_graph_break_at_that_line():
    class Counts(Walk):
        def move(self):
            self.speed += 1
            super().move()

    reason = check_equals_eager(Counts).graph_break_reason
    assert "Counts.speed keeps changing" in reason
    assert "self.speed += 1" in find_source_line(reason)


def test_a_graph_that_disagrees_with_the_eager_step_is_not_used(monkeypatch):
    monkeypatch.setattr(api, "select_backend", make_faulty_backend(lambda: 1.001))
    assert "disagrees with the eager one" in check_equals_eager(Walk).graph_break_reason


@pytest.mark.parametrize("fault", [None, "a guard", "the back end"])
def test_a_recheck_finds_what_goes_wrong_after_verification(fault, monkeypatch):
    done, error = 0, 1.0

    def go_wrong(_):
        nonlocal done, error
        done, error = 1, 1.05 if fault == "the back end" else 1.0
        SETTINGS["bonus"] = float(fault == "a guard")

    monkeypatch.setattr(Guards, "hold", lambda *_: True)
    monkeypatch.setattr(api, "select_backend", make_faulty_backend(lambda: error))
    compiler = make_compiler(rechecks=RecheckSchedule(1, 1, lambda: done, lambda: 2))
    check_equals_eager(Walk, compiler, at_stop=go_wrong)
    assert compiler.calls == (7 if fault else 40)
    assert bool(compiler.doubt) == bool(fault)
