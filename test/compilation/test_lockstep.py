"""Runs take turns, and their routines are launched together."""

import contextlib
import sys
import threading

import pytest
import torch

from benchmarl.compilation.runtime.lockstep import (
    Abandoned,
    Lockstep,
    as_this_run,
    end_iteration,
    run_passes,
)
from benchmarl.compilation.runtime.routine import Routine, Run


class Variable:
    """A stand-in for the state of a process."""

    value = "outer"

    def get_state(self):
        return self.value

    def set_state(self, value):
        self.value = value

    def get_numeric_modes(self):
        return torch.is_grad_enabled()


@pytest.fixture
def launches():
    """The signature and the names of the routines of each launch, in order."""
    Named.launches = []
    return Named.launches


class Named(Routine):
    def __init__(self, name, signature, kernel=lambda: True):
        super().__init__([Run(as_this_run(kernel))])
        self.name, self.signature = name, signature

    def run(self, first, end):
        self.launches.append(f"{self.signature} {self.name}")
        return super().run(first, end)

    @classmethod
    def run_together(cls, work):
        names = "".join(each.routine.name for each in work)
        cls.launches.append(f"{work[0].routine.signature} {names}")
        return [Routine.run(*each) for each in work]


def make_run(name, *iterations):
    """Return a run whose iterations each repeat routines of the given signatures."""

    def run():
        for signatures in iterations:
            for signature in signatures.split():
                assert run_passes(Named(name, signature), 0, 2) is None
            end_iteration()
        return name

    return run


def test_a_run_that_falls_behind_catches_up_and_one_that_ends_is_left_out(launches):
    runs = [
        make_run("a", "collect update", "collect update"),
        make_run("b", "collect collect update", "collect update evaluate"),
        make_run("c", "collect update"),
    ]
    assert Lockstep(Variable()).run(runs) == ["a", "b", "c"]
    assert launches == [
        *("collect abc", "collect b", "update acb"),
        *("collect ab", "update ab", "evaluate b"),
    ]


@contextlib.contextmanager
def observed():
    sys.setprofile(lambda *_: None)
    yield
    sys.setprofile(None)


@pytest.mark.parametrize(
    ("signature", "passes", "context"),
    [(None, 2, contextlib.nullcontext), ("s", 1, contextlib.nullcontext), ("s", 2, observed)],
)
def test_no_run_parks_without_a_signature_for_one_pass_or_under_an_observer(
    launches, signature, passes, context
):
    def run():
        with context():
            run_passes(Named("x", signature), 0, passes)

    Lockstep(Variable()).run([run, run])
    assert launches == [f"{signature} x"] * 2


def test_runs_in_other_numeric_modes_are_launched_apart(launches):
    runs = [make_run("a", "s"), torch.no_grad()(make_run("b", "s")), make_run("c", "s")]
    Lockstep(Variable()).run(runs)
    assert launches == ["s ac", "s b"]


def test_a_kernel_gets_its_own_runs_thread_and_state_and_fails_only_that_run(launches):
    state = Variable()

    def make(name):
        def run():
            assert state.value == "outer"
            state.value, thread = name, threading.get_ident()

            def kernel():
                assert threading.get_ident() == thread
                state.value += "+"
                if name == "b":
                    raise KeyError(state.value)
                return name != "c"

            stop = run_passes(Named(name, "s", kernel), 3, 5)
            return state.value, stop and stop.pass_number

        return run

    a, b, c, d = Lockstep(state).run([make(name) for name in "abcd"])
    assert (a, repr(b), c, d) == (("a++", None), "KeyError('b+')", ("c+", 3), ("d++", None))
    assert (launches, state.value) == (["s abcd"], "outer")


def test_a_failed_launch_abandons_its_runs_and_no_other(launches):
    def run():
        routine = Named("x", "broken")
        routine.actions = [Run(lambda: [][0])]
        run_passes(routine, 0, 2)

    first, second, third = Lockstep(Variable()).run([run, run, make_run("c", "s", "s")])
    assert (type(first), type(second), third) == (Abandoned, Abandoned, "c")
    assert "IndexError" in str(first)


def test_a_run_that_may_not_switch_keeps_its_turn_to_the_end(launches):
    answers = iter([True, False, *[True] * 9])
    runs = [make_run(name, "s", "s") for name in "abc"]
    Lockstep(Variable(), lambda: next(answers)).run(runs)
    assert launches == ["s b", "s b", "s ac", "s ac"]
