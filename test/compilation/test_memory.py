"""Compiling and compiled code hold no more memory than they need."""

import itertools
import random
import weakref

import torch

from benchmarl.compilation.backends.cpu.backend import CpuBackend
from benchmarl.compilation.backends.memory import ALIGNMENT, place_buffers
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.tracer import trace
from benchmarl.torch_internals import disable_dispatch_modes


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


def test_tracing_frees_tensors_and_does_not_confuse_them_with_later_ones():
    are_freed, are_written = [], []

    def function(tracer, inputs):
        (x,) = inputs
        for number in range(20):
            storage = weakref.ref((x + 1).mul_(2).untyped_storage())
            are_freed.append(storage() is None)
            # A tensor that the dispatcher has not made may get the id of the freed one.
            with disable_dispatch_modes():
                outside = torch.full((4,), float(number))
            x = x + outside
            are_written.append(tracer.recorder.has_written(x))
        return [x]

    program = Program(GraphInterpreter(trace(function, [torch.zeros(4)], {})))
    assert all(are_freed)
    assert not any(are_written)
    assert program.run()
    assert program.results[0].tolist() == [190] * 4
