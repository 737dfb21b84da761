"""`CompiledProcedure`, and the proof that lets it write over its inputs."""

import pytest
import torch

from benchmarl.compilation import api
from benchmarl.compilation.compiled_procedure import CompiledProcedure
from benchmarl.compilation.runtime.routine import Copy
from support.compiling import make_faulty_backend


def compile_and_run(function, tensors, calls=3):
    """Call `function(*tensors)` as a run would, compare with eager calls, and return the part."""
    compiler = api.Compiler("Part", enabled=True, retry_unavailable=False, log=lambda _: None)
    procedure = CompiledProcedure(compiler, cannot_fail=True)
    expected = [tensor.clone() for tensor in tensors]

    def call():
        function(*tensors)

    for _ in range(calls):
        function(*expected)
        if not procedure.run(None, [], call):
            call()
    torch.testing.assert_close(tensors, expected)
    return procedure


def make_tensors(size):
    return [
        each.clone() for each in torch.rand(2, size, generator=torch.Generator().manual_seed(0))
    ]


def count_copies(procedure):
    return sum(isinstance(action, Copy) for action in procedure.find(None, []).routine.actions)


def descend(x, y):
    x.sub_(y.lerp_(x, 0.5), alpha=0.1)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def reverse(x, y):
    x.copy_(x.flip(0) + y)


def center(x, y):
    x.sub_(x.mean() * y)


@pytest.mark.parametrize(
    ("function", "size", "copies"),
    [(descend, 5, 0), (descend, 300, 0), (swap, 300, 1), (reverse, 300, 1), (center, 300, 1)],
)
def test_a_result_is_written_over_its_input_only_where_that_is_safe(function, size, copies):
    assert count_copies(compile_and_run(function, make_tensors(size))) == copies


def test_two_tensors_with_the_same_memory_see_each_others_writes():
    x, y = make_tensors(40)
    aliases = {id(x): x.detach()}

    def write_and_read(x, y):
        x.add_(1)
        y.add_(aliases.get(id(x), x))

    assert compile_and_run(write_and_read, [x, y]).compiler.calls == 3


def test_tensors_that_overlap_in_part_are_refused():
    x, y = make_tensors(40)
    parts = {id(x): x[:10]}

    def write_and_read(x, y):
        x.add_(1)
        y.add_(parts.get(id(x), x[:10]).sum())

    assert "overlaps" in compile_and_run(write_and_read, [x, y]).compiler.graph_break_reason


def test_a_wrong_back_end_is_noticed_before_it_changes_anything(monkeypatch):
    monkeypatch.setattr(api, "select_backend", make_faulty_backend(lambda: 1.01))
    assert "disagree" in compile_and_run(descend, make_tensors(40)).compiler.graph_break_reason
