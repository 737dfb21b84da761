"""A traced scan computes what the eager loop over time computes."""

import pytest
import torch

from benchmarl.compilation.backends.cpu.backend import CpuBackend
from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.scan import scan
from benchmarl.compilation.trace.tracer import trace
from benchmarl.models.gru import GruLayers
from benchmarl.models.lstm import LstmLayers


def trace_function(function, arguments):
    batch_size = arguments[0].shape[:2].numel()
    return trace(lambda _, inputs: function(*inputs), arguments, {}, batch_size)


def check(function, make, backend=CpuBackend, weights=()):
    """Trace on one set of inputs and weights, compare on another, and return the program."""
    program = Program(backend(trace_function(function, make())), make())
    for _ in range(2):
        for weight in weights:
            weight.detach().mul_(0.9)
        assert program.run()
        torch.testing.assert_close(
            program.results, list(function(*program.arguments)), rtol=1e-4, atol=1e-4
        )
    return program


def is_native(program):
    return program.make_routine([], []).is_native


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    yield
    torch.set_num_threads(1)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layers_class", "rows", "size", "bias", "threads"),
    [
        (GruLayers, 19, 21, True, 3),
        (LstmLayers, 1, 16, False, 1),
        slow(GruLayers, 4, 64, False, 2),
        slow(GruLayers, 6, 1, True, 1),
        slow(LstmLayers, 30, 40, True, 2),
    ],
)
def test_recurrent_layers_and_their_gradients_match_the_eager_loop_without_python(
    layers_class, rows, size, bias, threads
):
    network = layers_class(3, size, 2, bias, 0.0)
    weights = list(network.parameters())

    def function(x, first, not_reset, loss_mask, present):
        initial = [first] * len(network.state_names)
        output, states = network(x, initial, not_reset.float(), loss_mask, present)
        loss = output.sin().sum() + states[0][-1].square().sum()
        return output.detach(), *torch.autograd.grad(loss, weights)

    def make():
        masks = torch.rand(3, 7, rows, 1) > 0.2
        return [torch.randn(7, rows, 3), torch.randn(rows, 2, size), *masks]

    torch.set_num_threads(threads)
    assert is_native(check(function, make, weights=weights))


def test_a_scan_under_autocast_is_near_the_exact_one_and_needs_no_python():
    network, ones = GruLayers(16, 16, 1, True, 0.0), torch.ones(6, 4, 1)

    def function(x, *, use_bfloat16=True):
        with torch.autocast("cpu", enabled=use_bfloat16, cache_enabled=False):
            output, _ = network(x, [x.new_zeros(4, 1, 16)], ones, None)
        return torch.autograd.grad(output.square().sum(), list(network.parameters()))

    x = torch.randn(6, 4, 16)
    graph = trace_function(function, [x])
    graph.is_mixed_precision = True
    program = Program(CpuBackend(graph), [x])
    assert program.run()
    assert is_native(program)
    for actual, exact in zip(program.results, function(x, use_bfloat16=False), strict=True):
        assert (actual - exact).norm() < 0.02 * exact.norm()


def make_function(step, layers):
    weights = [weight for layer in layers for weight in layer]

    def function(x):
        x = x.detach().requires_grad_()
        a, b = scan(step, [x.detach()[0], x.detach()[1]], [x], layers)
        gradients = torch.autograd.grad((a * b).sum(), [x, *weights], materialize_grads=True)
        return a.detach(), *gradients

    return function


def make_layers():
    return [list(torch.nn.Linear(*sizes).parameters()) for sizes in ((4, 4), (4, 1), (4, 4))]


def step_with_any_calls(state, now, layers):
    """Call one layer twice, one on an input alone, and one never."""
    mixed = layers[0](layers[0](state[0]).tanh_()) + layers[1](now[0].detach())
    return [(mixed + now[0]).tanh() * state[1], state[1].sigmoid() + state[0]]


@pytest.mark.parametrize("backend", [CpuBackend, GraphInterpreter])
def test_a_step_may_call_its_layers_in_any_way(backend):
    function = make_function(step_with_any_calls, make_layers())
    check(function, lambda: [torch.randn(5, 3, 4) / 2], backend)


def test_the_graph_does_not_grow_with_the_sequence():
    function = make_function(step_with_any_calls, make_layers())
    short, long = (trace_function(function, [torch.randn(n, 3, 4)]) for n in (2, 12))
    assert len(short.operations) == len(long.operations)


def test_a_step_without_layers_runs_without_python():
    function = make_function(lambda state, now, _: [state[0] * now[0], state[1] + state[0]], [])
    assert is_native(check(function, lambda: [torch.randn(5, 20, 4)]))


def test_a_step_may_leave_an_operation_to_torch():
    def step(state, now, layers):
        return [layers[0](state[0]).cumsum(1).tanh(), state[1] + now[0]]

    assert not is_native(check(make_function(step, make_layers()), lambda: [torch.randn(5, 3, 4)]))


def test_a_step_that_fails_fails_the_call():
    def function(x):
        return scan(lambda state, now, _: [state[0] * now[0]], [x[0]], [x])

    program = check(function, lambda: [torch.full((4, 3), 2)])
    program.arguments[0][:, 1] = 100  # The product reaches 2**24.
    assert not program.run()


def test_a_second_derivative_is_a_graph_break():
    def function(x):
        x = x.detach().requires_grad_()
        (y,) = scan(lambda state, now, _: [state[0] * now[0]], [x.detach()[0]], [x])
        return torch.autograd.grad(y.sum(), x, create_graph=True)

    with pytest.raises(GraphBreak, match="second derivative"):
        trace_function(function, [torch.randn(4, 3)])
