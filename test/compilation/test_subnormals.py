"""Subnormals count as zero in updates and in compiled code, on every thread, and nowhere else."""

import sys

import pytest
import torch

from benchmarl.compilation.backends.cpu.backend import CpuBackend
from benchmarl.compilation.runtime.program import Program
from benchmarl.compilation.trace.tracer import trace
from benchmarl.experiment import Callback
from benchmarl.subnormals import flush_subnormals
from support.helpers import tiny

SMALL = 1e-20  # Its square is subnormal.
SIZE = 200_000  # Torch and the machine both share this many elements among their threads.


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def count_subnormal_squares():
    """Count by the bits, since a comparison may treat subnormals as zero too."""
    return int(torch.full([SIZE], SMALL).square().view(torch.int32).count_nonzero())


def test_the_machine_flushes_and_then_restores_each_threads_mode(threads):
    weight = torch.full([1, 3], SMALL)

    def multiply(_, inputs):
        (x,) = inputs
        return [x * x, x @ weight, x.t() @ x, (x * x).sum(), x * 2]

    x = torch.full([SIZE // 10, 1], SMALL)
    program = Program(CpuBackend(trace(multiply, [x], {}, batch_size=len(x))), [x])
    assert program.run()
    *squares, doubled = program.results
    assert not any(square.view(torch.int32).any() for square in squares)
    assert doubled.equal(2 * x)
    assert count_subnormal_squares() == SIZE


def test_torch_flushes_on_all_threads_only_inside_the_block(threads):
    with pytest.raises(KeyError), flush_subnormals():
        assert count_subnormal_squares() == 0
        with flush_subnormals(False):
            assert count_subnormal_squares() == SIZE
        assert count_subnormal_squares() == 0
        raise KeyError
    assert count_subnormal_squares() == SIZE


def test_an_eager_update_flushes_while_callbacks_do_not():
    class Watcher(Callback):
        def on_train_step(self, batch, group):
            assert sys.float_info.min / 2 > 0

    experiment = tiny(callbacks=[Watcher()], compile="never")
    is_flushing = []
    for optimizer in experiment.learners["agents"].optimizers.values():
        optimizer.register_step_pre_hook(lambda *_: is_flushing.append(sys.float_info.min / 2 == 0))
    experiment.step()
    experiment.close()
    assert is_flushing and all(is_flushing)
    assert count_subnormal_squares() == SIZE


def test_a_callback_keeps_flushing_if_the_program_does():
    seen = []

    class Watcher(Callback):
        def on_train_step(self, batch, group):
            seen.append(sys.float_info.min / 2)

    with flush_subnormals():
        tiny("games/bandit", callbacks=[Watcher()], compile="never").step()
    assert seen and not any(seen)
