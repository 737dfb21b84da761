"""Helpers and scenarios that the tests of the compiler share."""

import contextlib
import linecache
import re
from pathlib import Path

import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.runtime.padded_noise import replay_noise
from benchmarl.compilation.runtime.program import GraphInterpreter
from benchmarl.experiment import Callback
from benchmarl.tensordict_utils import flatten_tensors
from support.helpers import trained, weights
from support.toys import Reach

TESTS = Path(__file__).parents[1]


def make_compiler(**settings):
    defaults = {"enabled": True, "retry_unavailable": False, "log": lambda _: None}
    return Compiler("Part", **defaults | settings)


def make_faulty_backend(get_factor):
    """Return a back end that multiplies its floating-point results by `get_factor()`."""

    class FaultyBackend(GraphInterpreter):
        def bind(self, inputs, outputs):
            kernel = super().bind(inputs, outputs)

            def faulty_kernel():
                succeeded = kernel()
                for output in filter(torch.is_floating_point, outputs):
                    output.mul_(get_factor())
                return succeeded

            return faulty_kernel

    return FaultyBackend


def find_source_line(message):
    """Return the text of the first line of a test's code that `message` names."""
    for name, number in re.findall(r"(\w+\.py):(\d+)", str(message)):
        for path in (TESTS / "compilation" / name, TESTS / "support" / name):
            if path.exists():
                return linecache.getline(str(path), int(number))
    raise AssertionError(f"no line of the tests is named in: {message}")


def slow(*values, **keywords):
    """Return a test parameter that belongs to the slow tier."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


def split_tiers(cases, *fast):
    """Return `cases` as test parameters, of which only those in `fast` are in the fast tier."""
    return [case if case in fast else slow(case) for case in cases]


def assert_trains_like_eager(make_arguments, **settings):
    """Train eagerly and compiled on fresh `make_arguments()`, and return the compiled run."""
    eager, compiled = (
        trained(**make_arguments(), compile=mode, max_n_iters=8, evaluation=False, **settings)
        for mode in ("never", "always")
    )
    torch.testing.assert_close(weights(eager), weights(compiled), rtol=1e-4, atol=1e-5)
    return compiled


def check_steps_agree(run, n_steps, *, is_stiff=False, is_strict=False):
    """Compare compiled and eager steps from the same state and noise, and return the eager ones.

    With `is_stiff`, the state may differ by as much as the eager step's does when the positions
    change in their last bit. With `is_strict`, only observations may have outliers.
    """
    collector = run.collector
    simulator, stepper = collector._simulator, collector.stepper
    compiler = stepper.compiler if stepper.compiler.active else stepper.physics_compiler
    current, rows, off, total, calls = collector._current, [], 0, 0, compiler.calls

    def bodies():
        states = [entity.state for entity in simulator._vmas.world.entities]
        return torch.cat([t for s in states for t in (s.pos, s.vel, s.rot, s.ang_vel)], dim=-1)

    def nudged(direction):
        with simulator.rollback_on_exit(), torch.random.fork_rng():
            for i, entity in enumerate(simulator._vmas.world.entities):
                entity.state.pos = entity.state.pos.nextafter((-1) ** i * torch.tensor(direction))
            collector.stepper.step_function(current)
            return bodies()

    def use_the_compiled_noise():
        inputs = flatten_tensors(current)
        pads_noise = stepper.compiler.active and "pads_noise" in stepper.compiler.extra_state
        if not (found := pads_noise and stepper._compiled_loop._prepare(inputs)):
            return contextlib.nullcontext()
        return replay_noise(found[0].loop.program, [*found[1].tensors, *inputs.values()])

    with (
        simulator.active(),
        torch.no_grad(),
        torch.random.fork_rng(),
        set_exploration_type(ExplorationType.RANDOM),
    ):
        torch.manual_seed(0)
        for _ in range(n_steps):
            stepper.begin()
            with simulator.rollback_on_exit(), torch.random.fork_rng():
                if made := stepper.step_compiled(current, 1):
                    actual = {key: leaf[:, 0] for key, leaf in made[0].items()}
                else:  # Only the physics is compiled, or this step is not.
                    actual = flatten_tensors(stepper.step_eagerly(current)[0].clone())
                state = bodies()
            # Along one direction, the changes in x and y can cancel.
            others = [nudged(each) for each in ([9.0, 9.0], [9.0, -9.0]) if is_stiff]
            with use_the_compiled_noise():
                eager, current = collector.stepper.step_function(current)
            rows.append(eager)
            assert actual.keys() == flatten_tensors(eager).keys()
            pairs = [(value, eager[key], "observation" in key) for key, value in actual.items()]
            if is_stiff:
                spread = (torch.stack(others) - bodies()).abs().amax((0, -1)).unsqueeze(-1)
                state = state - (state - bodies()).clamp(-spread, spread)
            # A lidar's ray may graze a body.
            for value, expected, is_state in [*pairs, (state, bodies(), True)]:
                off += (~torch.isclose(value, expected, 1e-5, 1e-5 if is_state else 1e-3)).sum()
                total += value.numel() * is_state
            torch.testing.assert_close(state, bodies(), rtol=0, atol=1e-2)
            if is_strict:
                torch.testing.assert_close(state, bodies(), rtol=1e-5, atol=1e-5)
                for value, expected, is_observation in pairs:
                    if not is_observation:
                        torch.testing.assert_close(value, expected, rtol=1e-5, atol=1e-3)
            current = collector.env.maybe_reset(current)
    collector._current = current
    assert compiler.active
    assert compiler.calls - calls >= 0.9 * n_steps
    assert off < 0.001 * total
    return torch.stack(rows)


class ChangeAfterIterations(Callback):
    """Calls `change(experiment)` after the training of each of the given iterations."""

    def __init__(self, iterations, change):
        self.iterations, self.change = iterations, change

    def on_train_end(self, training_td, group):
        if self.experiment.n_iters_performed in self.iterations:
            self.change(self.experiment)


class CountsInPython(Reach):
    count = 0

    def reward(self, agent):
        self.count += 1
        return super().reward(agent) + self.count


class DrawsWithTorch(Reach):
    def reward(self, agent):
        return super().reward(agent) + torch.rand(self.world.batch_dim)


class EndsUnevenly(Reach):
    def done(self):
        return self.world.agents[0].state.vel[:, 0] > 0.05


class WithClock(Reach):
    """A scenario that counts its steps in a tensor."""

    def make_world(self, batch_dim, device):
        self.clock = torch.zeros(batch_dim)
        self.extra = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device)

    def post_step(self):
        self.clock += 1


class BranchesLate(WithClock):
    """A scenario whose reward takes another branch after 40 steps."""

    def reward(self, agent):
        if (self.clock > 40).any():
            return -super().reward(agent)
        return super().reward(agent)
