"""Routines: what each action does, in torch, in the native library and in CUDA kernels."""

import pytest
import torch

from benchmarl.compilation.backends.cpu.routine import NativeRoutine
from benchmarl.compilation.backends.cuda.routine import RoutineMaker
from benchmarl.compilation.lanes.library import library
from benchmarl.compilation.runtime.routine import (
    Copy,
    Gather,
    IfAll,
    ReadRow,
    Routine,
    Run,
    Stop,
    StopIf,
    StopUnless,
    When,
    WriteRow,
)
from support.emulated_cuda import ORDERS, EmulatedDriver


@pytest.fixture(params=["torch", "native", *ORDERS])
def make_routine(request):
    if request.param == "torch":
        return Routine
    if request.param in ORDERS:
        return RoutineMaker(EmulatedDriver(order=request.param))
    return lambda actions: NativeRoutine(actions, library())


@pytest.mark.parametrize("is_contiguous", [True, False])
def test_each_pass_moves_its_own_row(make_routine, is_contiguous):
    rows = torch.arange(30.0).view(5, 6)[:, :: 1 if is_contiguous else 2][:, :3]
    first, second, written = torch.zeros(3), torch.zeros(3), torch.zeros(5, 3)
    actions = [ReadRow(first, rows), Copy(second, first), WriteRow(written, second)]
    assert make_routine(actions).run(1, 4) is None
    assert torch.equal(written[1:4], rows[1:4])
    assert not written[[0, 4]].any()


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 9, 200])
@pytest.mark.parametrize("count", [7, 301])
def test_a_gather_equals_indexing(make_routine, width, count):
    generator = torch.Generator().manual_seed(0)
    source = torch.rand(50, width + 1, generator=generator)[:, :width]
    indices = torch.randint(50, (3, count), generator=generator)
    target, written = torch.zeros(count, width), torch.zeros(3, count, width)
    make_routine([Gather(target, source, indices), WriteRow(written, target)]).run(0, 3)
    assert torch.equal(written, source[indices])


def test_a_negative_index_reads_the_overflow(make_routine):
    source, overflow, target = torch.arange(4.0), torch.tensor([7.0, 8.0]), torch.zeros(3)
    indices = torch.tensor([[3, -2, -1], [0, -3, 0]])
    routine = make_routine([Gather(target, source, indices, overflow)])
    routine.run(0, 1)
    assert target.tolist() == [3, 8, 7]
    with pytest.raises(IndexError):
        routine.run(1, 2)


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_an_error(make_routine, index):
    routine = make_routine([Gather(torch.zeros(1, 2), torch.ones(4, 2), torch.tensor([[index]]))])
    with pytest.raises(IndexError):
        routine.run(0, 1)


def test_rows_are_read_in_a_circle_and_never_written_past_their_end(make_routine):
    value, written = torch.zeros(()), torch.zeros(5)
    routine = make_routine([ReadRow(value, torch.tensor([1.0, 2.0])), WriteRow(written, value)])
    routine.run(0, 5)
    assert written.tolist() == [1, 2, 1, 2, 1]
    with pytest.raises(IndexError):
        routine.run(0, 6)


@pytest.mark.parametrize(("test", "expected"), [(StopUnless, 1), (StopIf, 0)])
def test_a_test_stops_the_routine_before_the_next_action(make_routine, test, expected):
    rows = torch.tensor([[True, True], [True, False], [False, False]])
    flags, reached = torch.zeros(2, dtype=torch.bool), torch.zeros(3)
    actions = [ReadRow(flags, rows), test(flags), WriteRow(reached, torch.ones(()))]
    stop = make_routine(actions).run(0, 3)
    assert stop.pass_number == expected
    assert stop.action is actions[1]
    assert reached.sum() == expected


def test_conditional_actions_run_only_when_a_flag_is_set(make_routine):
    rows = torch.tensor([[False, False], [False, True], [False, False], [True, True]])
    flags, inside, after = torch.zeros(2, dtype=torch.bool), torch.zeros(4), torch.zeros(4)
    outcomes = iter([True, False])
    kernel = Run(lambda: next(outcomes))
    body = [WriteRow(inside, torch.ones(())), kernel]
    actions = [ReadRow(flags, rows), When(flags, body), WriteRow(after, torch.ones(()))]
    assert make_routine(actions).run(0, 4) == Stop(3, kernel)
    assert (inside.tolist(), after.tolist()) == ([0, 1, 0, 1], [1, 1, 1, 0])


def test_one_branch_runs_even_if_it_changes_the_flags(make_routine):
    rows = torch.tensor([[True, True], [False, True], [True, True], [False, False]])
    flags, (then, otherwise) = torch.zeros(2, dtype=torch.bool), torch.zeros(2, 4)
    first = [WriteRow(then, torch.ones(())), Copy(flags, rows[3])]
    actions = [ReadRow(flags, rows), IfAll(flags, first, [WriteRow(otherwise, torch.ones(()))])]
    assert make_routine(actions).run(0, 4) is None
    assert (then.tolist(), otherwise.tolist()) == ([1, 0, 1, 0], [0, 1, 0, 1])


def test_each_copy_sees_what_the_earlier_ones_wrote(make_routine):
    a, b, c = values = torch.arange(3000.0).view(3, 1000)
    expected = torch.stack([b, a, a])
    make_routine([Copy(c, a), Copy(a, b), Copy(b, c)]).run(0, 1)
    assert torch.equal(values, expected)


def test_a_gather_reads_rows_that_are_expanded(make_routine):
    source, target = torch.rand(5, 1, 3).expand(5, 4, 3), torch.zeros(2, 4, 3)
    make_routine([Gather(target, source, torch.tensor([[4, 1]]))]).run(0, 1)
    assert torch.equal(target, source[[4, 1]])
