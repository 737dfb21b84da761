"""A graph that draws more than the eager code has the same distribution, and restores exactly."""

import pytest
import torch

from benchmarl.compilation import api
from support.compiling import make_compiler, make_faulty_backend
from support.stepping import Toy, observe, observe_split


class Rejects(Toy):
    def advance(self):
        x = torch.rand(4)
        while (x < 0.4).any():
            x = torch.where(x < 0.4, torch.rand(4), x)
        return x


class DrawsForASelection(Toy):
    def advance(self):
        x = torch.rand(4)
        low = x < 0.4
        x[low] = 0.4 + 0.6 * torch.rand(x[low].shape[0])
        return x


class DrawsUnderIf(Toy):
    def __init__(self):
        super().__init__()
        self.x = torch.zeros(4)

    def advance(self):
        self.x[:] = torch.rand(4)
        if (self.x < 0.4).any():
            self.x[self.x < 0.4] = torch.empty_like(self.x[self.x < 0.4]).uniform_(0.4, 1)
        return self.x + 0 * torch.randn(4)


class BranchesOnLateNoise(Toy):
    """The graph and the eager code would find this noise at different places of the stream."""

    def advance(self):
        torch.rand_like(self.clock.expand(4)[torch.arange(4) < 1])
        if torch.rand(()) > 0.96:
            return torch.ones(4)
        return torch.zeros(4)


@pytest.mark.parametrize("cls", [Rejects, DrawsForASelection, DrawsUnderIf])
def test_resampling_is_compiled_and_has_the_eager_distribution(cls):
    torch.manual_seed(0)
    compiler = make_compiler()
    samples = observe(cls(), compiler, 1000).flatten()
    assert compiler.calls > 995
    # Kolmogorov and Smirnov's test against the uniform distribution, at a level of 0.1%.
    distance = (samples.sort().values - torch.linspace(0.4, 1, len(samples))).abs().max() / 0.6
    assert distance < 1.95 / len(samples) ** 0.5


def test_a_step_that_fails_a_guard_on_noise_takes_the_branch_that_the_noise_chose():
    torch.manual_seed(0)
    compiler = make_compiler()
    branches = observe(BranchesOnLateNoise(), compiler, 400)[:, 0]
    assert branches.sum() == compiler.guard_failures > 5


class HasAShortLoopLater(Rejects):
    """The loop of the second episode makes the tracer discard what it chose in the first."""

    def reset(self):
        self.is_odd = int(self.clock) % 10 == 5

    def advance(self):
        for _ in range(3 * self.is_odd):
            if self.clock > 0:
                break
        size = 2.0 ** (12 - self.clock)
        while size > 1:
            size = size / 2 + 0 * torch.rand(())
        return super().advance() + 0 * torch.randn(4)


@pytest.mark.parametrize("cls", [Rejects, BranchesOnLateNoise, HasAShortLoopLater])
def test_a_restored_loop_draws_the_same_numbers(cls):
    torch.manual_seed(0)
    straight = observe(cls(), make_compiler(), 100)
    torch.manual_seed(0)
    assert torch.equal(observe_split(cls, make_compiler, 100, split_at=33)[0], straight)


class RejectsMoreLater(Toy):
    def advance(self):
        x, bound = torch.rand(4), torch.where(self.clock < 40, 0.05, 0.7)
        while (x < bound).any():
            x = torch.where(x < bound, torch.rand(4), x)
        return x


def test_a_restore_remembers_how_often_a_loop_was_too_short():
    torch.manual_seed(0)
    straight = observe(RejectsMoreLater(), compiler := make_compiler(), 130)
    assert "2 graph(s)" in compiler.report()  # The fourth failure, at step 97, lengthens the loop.
    torch.manual_seed(0)
    assert torch.equal(observe_split(RejectsMoreLater, make_compiler, 130, 85)[0], straight)


STATISTICS = {}


class CountsRoundsInAGlobal(Toy):
    def advance(self):
        x, STATISTICS["rounds"] = torch.rand(4), 0
        while (x < 0.4).any():
            x = torch.where(x < 0.4, torch.rand(4), x)
            STATISTICS["rounds"] += 1
        return x


def test_a_count_of_rounds_is_not_frozen():
    torch.manual_seed(0)
    observe(CountsRoundsInAGlobal(), compiler := make_compiler(), 1)
    assert "changes a Python value" in compiler.graph_break_reason


def test_verification_still_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(api, "select_backend", make_faulty_backend(lambda: 1.001))
    compiler = make_compiler()
    observe(Rejects(), compiler, 1)
    assert "disagrees" in compiler.graph_break_reason
