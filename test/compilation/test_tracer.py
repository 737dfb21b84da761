"""What the tracer makes of small functions, and the two ways to replay them without C++."""

import contextlib
import random
import types

import pytest
import torch

from benchmarl.compilation.backends.python_source import generate_python
from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.runtime.kernel_replay import KernelReplay
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.tracer import trace

WEIGHT = torch.tensor([1.0, 2, 3])


class Holder:
    def __init__(self, total):
        self.total = total


def update_selected_rows(x):
    x[x[:, 0] > 0] += 1
    mask = x[:, 1] < 0
    x[mask, :2] = 3 - x[mask][:, 1:] * 2 / 4
    return x


def write_under_if(x):
    holder = Holder(x.clone())
    if x[0, 0] > 0:
        holder.total[1:] += x[1:]
    return holder.total


def write_through_a_view(x):
    y = x.exp()
    y.t()[0].mul_(2)
    return y + x.clone().view(-1).view(4, 3)


FUNCTIONS = {
    "masks": update_selected_rows,
    "if-conversion": write_under_if,
    "a view": write_through_a_view,
    "reshapes": lambda x: torch.stack([x.t().reshape(4, 3)]).squeeze(0) * WEIGHT.square(),
    "a literal": lambda x: x * torch.tensor([1.0, 0, 2]),
    "a list of elements": lambda x: torch.tensor([[x[0, 0], 1], [x[1, 2] > 0, x[1:2, 1]]]),
    "a list like a tensor": lambda x: x.new_tensor((x.sum(), x.argmax())),
    "normal": lambda x: torch.normal(x, x.abs()),
    "multinomial": lambda x: torch.multinomial(x.abs(), 1),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()) + torch.bernoulli(x.sigmoid().t()).t(),
    "noise": lambda x: torch.rand_like(x) + torch.randn(3) + x.uniform_(),
}


def trace_function(function, example):
    def traced(tracer, inputs):
        tracer.python_state = lambda: None
        return [function(*inputs)]

    return trace(traced, [example], {})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_gives_the_eager_result_on_other_data_with_the_same_random_numbers(name):
    torch.manual_seed(0)
    function, example = FUNCTIONS[name], torch.randn(4, 3)
    graph = trace_function(function, example)

    def interpret(x):
        program = Program(GraphInterpreter(graph), [x])
        return program.results if program.run() else None

    for x in (example, -example):
        results = []
        for run in (lambda x: [function(x)], interpret, generate_python(graph)):
            torch.manual_seed(1)
            results.append((run(x.clone()), torch.rand(1)))
        torch.testing.assert_close(results[1:], [results[0]] * 2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + x.numpy().sum(), r"numpy\(\)"),
        (lambda x: x + sum(x.flatten().tolist()), r"tolist\(\)"),
        (lambda x: x[x > 0].median(), "size varies"),
        (lambda x: torch.Tensor([x[0, 0], x[0, 1]]), "list of tensors"),
        (lambda x: x[:, [x[0, 0].long(), 0]], "list of tensors"),
        (lambda x: x.nonzero(), "fixed shapes"),
        (lambda x: x.view(torch.int32), "fixed shapes"),
        (lambda x: setattr(x, "data", x + 1), r"\.data"),
        (lambda x: x + random.random(), "random stream"),
        (lambda x: x.normal_(generator=torch.Generator()), "draws random numbers with"),
        (lambda x: x[9], r"test_tracer.py:\d+ raised IndexError"),
    ],
)
def test_what_a_graph_cannot_hold_is_a_graph_break(function, reason):
    with pytest.raises(GraphBreak, match=reason):
        trace_function(function, torch.ones(4, 3))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0].max(), "size varies"),
        (lambda x: x.nonzero(), "fixed shapes"),
        (lambda x: x[x.sum().long()[None]], r"test_tracer.py:\d+ raised IndexError"),
        (lambda x: torch.linalg.cholesky(x[:3]), "LinAlgError"),
    ],
)
def test_catching_an_error_that_other_data_would_not_raise_is_a_graph_break(function, reason):
    def catch(x):
        with contextlib.suppress(Exception):
            return function(x)
        return x

    with pytest.raises(GraphBreak, match=reason):
        trace_function(catch, torch.ones(4, 3))


def trace_observed(function, example):
    return trace_function(lambda x: Observer([]).run(function, x), example)


def test_an_if_that_is_entered_again_without_a_tensors_test_is_not_masked():
    def function(x):
        box = types.SimpleNamespace(x=x)
        for test in (x[1] > 2, True):
            if test:
                box.x[0] += 1
        return x

    program = Program(GraphInterpreter(trace_observed(function, torch.zeros(2))), [torch.zeros(2)])
    assert program.run()
    assert program.results[0].tolist() == [1, 0]


def test_changing_a_local_list_under_an_if_is_a_graph_break():
    def function(x):
        box, waiting = types.SimpleNamespace(x=x), [1, 2]
        if x[1] > 2:
            box.x[0] += waiting.pop()
        return x + len(waiting)

    with pytest.raises(GraphBreak, match="changes a Python object"):
        trace_observed(function, torch.zeros(2))


def test_a_failed_guard_leaves_the_arguments_and_the_random_state():
    def function(_, inputs):
        inputs[0] += torch.rand(1)
        return [inputs[0] * 2 if inputs[0] > 0 else inputs[0]]

    argument, rng_state = torch.tensor([-5.0]), torch.get_rng_state()
    program = Program(GraphInterpreter(trace(function, [torch.ones(1)], {})), [argument])
    assert not program.run()
    assert argument.item() == -5
    assert torch.equal(rng_state, torch.get_rng_state())
    with torch.random.fork_rng():
        expected = (3 + torch.rand(1)) * 2
    argument.fill_(3)
    assert program.run()
    assert program.results == [expected]


def test_specialized_values_give_the_same_graph_from_other_data():
    def function(_, inputs):
        return [inputs[0].exp() if inputs[0] > 0 else inputs[0]]

    specialized = {}
    first, again = (trace(function, [torch.tensor(x)], specialized) for x in (1.0, -1.0))
    assert first.digest == again.digest != trace(function, [torch.tensor(-1.0)], {}).digest


def test_the_digest_depends_on_constants_shapes_and_precision():
    def make(value=1.0, rows=2):
        return trace_function(lambda x: x * torch.tensor([value]), torch.ones(rows, 3))

    mixed = make()
    mixed.is_mixed_precision = True
    assert len({graph.digest for graph in (make(), make(), make(2.0), make(rows=3), mixed)}) == 4


def test_tracing_undoes_a_write_to_an_outside_tensor():
    outside = torch.zeros(1)
    with pytest.raises(GraphBreak):
        trace(lambda _, inputs: [outside.add_(inputs[0])], [torch.ones(1)], {})
    assert outside.item() == 0


def test_generated_python_gives_up_when_a_guard_fails_or_a_folded_tensor_changes():
    weight, x = torch.ones(2), torch.ones(2)
    run = generate_python(trace_function(lambda x: x * weight.exp() if x[0] > 0 else x, x))
    assert run(x) is not None
    assert run(-x) is None
    weight.add_(1)
    assert run(x) is None


def test_a_kernel_replay_repeats_writes_and_knows_when_that_is_not_everything():
    x = torch.ones(2)
    with KernelReplay() as replay:
        x[0].mul_(3)
    replay()
    assert (x.tolist(), replay.is_complete) == ([9, 1], True)
    with KernelReplay() as replay:
        x.add_(x * 2)
    assert not replay.is_complete
