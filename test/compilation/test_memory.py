"""Compiling and compiled code hold no more memory than they need."""

import itertools
import random

import torch

from benchmarl.compilation.backends.cpu.backend import CpuBackend
from benchmarl.compilation.backends.cpu.memory import ALIGNMENT, place_buffers
from benchmarl.compilation.runtime.program import Program
from benchmarl.compilation.trace.tracer import trace


def test_buffers_overlap_only_if_they_are_never_needed_together():
    rng = random.Random(0)
    sizes = {buffer: rng.choice([0, 1, 64, 100, 1000]) for buffer in range(60)}
    starts = {buffer: rng.randrange(20) for buffer in sizes}
    lifetimes = {buffer: range(t, t + rng.randrange(1, 5)) for buffer, t in starts.items()}
    places = place_buffers(sizes, lifetimes)
    assert all(len(places[b]) == sizes[b] and places[b].start % ALIGNMENT == 0 for b in sizes)
    for a, b in itertools.combinations(sizes, 2):
        assert not ({*lifetimes[a]} & {*lifetimes[b]} and {*places[a]} & {*places[b]})
    assert max(place.stop for place in places.values()) < sum(sizes.values()) / 2


def test_a_kernel_reuses_its_temporary_buffers():
    def function(x):
        for _ in range(8):
            x = x.sin().cumsum(0)
        return x

    x = torch.randn(64, 16, generator=torch.Generator().manual_seed(0)) / 100
    backend = CpuBackend(trace(lambda _, inputs: [function(*inputs)], [x], {}, len(x)))
    program = Program(backend, [x])
    assert program.run()
    torch.testing.assert_close(program.results, [function(x)], rtol=1e-2, atol=1e-2)
    assert len(set(program.kernel.addresses.tolist())) == 5  # Input, result, guards, and two more.
