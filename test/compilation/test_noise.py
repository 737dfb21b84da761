"""However noise is drawn ahead, it is what the eager code draws, call by call."""

import pytest
import torch

from benchmarl.compilation.runtime.noise import Noise
from benchmarl.compilation.runtime.routine import perform
from benchmarl.compilation.trace.tracer import trace

# Each function's draws, and whether one call to torch can make those of many passes.
DRAWS = {
    "uniform": (lambda: [torch.rand(10, 4, 9), torch.rand_like(torch.empty(7))], True),
    "normal": (lambda: [torch.randn(10, 8), torch.empty(16).normal_()], True),
    "few normal": (lambda: [torch.randn(3)], False),
    "normal with a remainder": (lambda: [torch.randn(24)], False),
    "other parameters": (lambda: [torch.rand(16), torch.empty(16).uniform_(-1, 2)], False),
    "mixed": (lambda: [torch.rand(16), torch.randn(16), torch.randint(5, (3,))], False),
    "two dtypes": (lambda: [torch.rand(4), torch.rand(4, dtype=torch.float64)], False),
    "transposed": (lambda: [torch.empty(4, 8).T.normal_(), torch.empty(3, 5).T.uniform_()], False),
    "exponential": (lambda: [torch.empty(16, 3, 5).exponential_()], None),
}


@pytest.mark.parametrize(("draw", "is_at_once"), DRAWS.values(), ids=DRAWS)
def test_noise_equals_the_eager_draws(draw, is_at_once):
    graph = trace(lambda *_: draw(), [torch.zeros(1)], {})
    torch.manual_seed(1)
    expected = [draw() for _ in range(141)]
    final_state = torch.get_rng_state()

    torch.manual_seed(1)
    noise = Noise(graph)
    for first, end in ((0, 1), (1, 100), (100, 100), (100, 140)):  # The last one wraps around.
        noise.draw_ahead(first, end)
        for number in range(first, end):
            for action in noise.read_actions:
                perform(action, number)
            assert all(map(torch.equal, noise.tensors, expected[number]))
    noise.draw()
    assert all(map(torch.equal, noise.tensors, expected[-1]))
    assert torch.equal(torch.get_rng_state(), final_state)
    assert is_at_once in (noise._by_stream[None]._can_fill_at_once, None)
