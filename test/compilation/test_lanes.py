"""The vector machine, and the CUDA kernels built as C++, compute what torch computes."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from benchmarl.compilation.backends.selection import select_backend
from benchmarl.compilation.lanes.decompositions import DECOMPOSITIONS
from benchmarl.compilation.lanes.elementwise import ELEMENTWISE_OPS
from benchmarl.compilation.lanes.library import library
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.tracer import trace
from support.emulated_cuda import ORDERS

on_both_backends = pytest.mark.usefixtures("each_backend")
EDGES = torch.tensor([0.0, 1, -1, 0.5, -2.5, 30, -30, 1e-8, torch.inf, -torch.inf, torch.nan])


def compile_function(function, arguments, backend=select_backend, *, is_mixed_precision=False):
    def traced(_, inputs):
        results = function(*inputs)
        return [results] if isinstance(results, torch.Tensor) else results

    graph = trace(traced, arguments, {}, batch_size=len(arguments[0]))
    graph.is_mixed_precision = is_mixed_precision
    return backend(graph)


def run_backend(backend, arguments):
    """Return the results, or None. CUDA kernels have to give the same bits in any order."""

    def run():
        program = Program(backend, [argument.contiguous() for argument in arguments])
        return program.results if program.run() else None

    if not hasattr(backend, "driver"):
        return run()
    outcomes = []
    for backend.driver.order in ORDERS:
        outcomes.append(run())
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)
    return outcomes[0]


def check(function, make, *, torch_fallbacks=(), **tolerances):
    """Trace `function` on one set of random inputs, and compare it with torch on another."""
    torch.manual_seed(0)
    backend, arguments = compile_function(function, make()), make()
    expected = function(*(argument.clone() for argument in arguments))
    expected = [expected] if isinstance(expected, torch.Tensor) else list(expected)
    tolerances = {"rtol": 2e-5, "atol": 2e-6, **tolerances}
    torch.testing.assert_close(
        run_backend(backend, arguments), expected, equal_nan=True, **tolerances
    )
    if torch_fallbacks is not None:
        assert [name.split(".")[1] for name in backend.torch_fallbacks] == list(torch_fallbacks)
    return backend


def with_gradient(function):
    def both(x, *others):
        x = x.detach().requires_grad_()
        y = function(x, *others)
        (gradient,) = torch.autograd.grad((y * y.detach().cos()).sum(), x)
        return y.detach(), gradient

    return both


def make_pairs():
    a, b = (
        torch.cat([edges.flatten(), torch.randn(200) * 3])
        for edges in torch.meshgrid(EDGES, EDGES, indexing="ij")
    )
    return a, b


UNARY = """abs neg exp expm1 log log1p sqrt rsqrt reciprocal sin cos tan asin acos atan atanh erf
tanh floor ceil trunc round sign sgn sigmoid relu isnan isinf logical_not nan_to_num"""
BINARY = """add sub rsub mul div pow atan2 fmod remainder logaddexp maximum minimum clamp_min
clamp_max lt le gt ge eq ne logical_and logical_or logical_xor"""
ELEMENTWISE = {
    **{name: lambda a, _, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    "alpha": lambda a, b: [torch.add(a, b, alpha=2), torch.sub(a, 1, alpha=3), 2 - a, 2**b],
    "powers": lambda a, _: [a**exponent for exponent in (0, 1, 2, 3, -1, -2, 1.5)],
    "floor_divide": lambda a, b: (
        (a.nan_to_num(0, 7, -7) * 3).long() // (b > 0).long().mul(5).sub(2)
    ),
    "addcmul": lambda a, b: [torch.addcmul(a, a, b, value=2), torch.addcdiv(a, a, b, value=2)],
    "lerp": lambda a, b: [torch.lerp(a.tanh(), b.tanh(), weight) for weight in (0.2, a.sigmoid())],
    "where": lambda a, b: [torch.where(a > b, a, 2.0), a.masked_fill(b < 0, 3)],
    "clamp": lambda a, b: [a.clamp(-1, 2), a.clamp(max=b), a.clamp(min=0)],
    "truths": lambda a, b: [
        (a > 0) + (b > 0),
        ~(a > 0) & (b < 1) | (a < b),
        (a > 0) ^ (b > 0),
        a.bool(),
    ],
}


@pytest.mark.parametrize("name", ELEMENTWISE)
@on_both_backends
def test_elementwise_operations_match_torch_on_edge_cases(name):
    check(ELEMENTWISE[name], make_pairs)


@on_both_backends
def test_tanh_keeps_its_precision_near_zero():
    check(
        torch.tanh,
        lambda: [torch.logspace(-20, 2, 5000) * torch.randn(5000).sign()],
        rtol=5e-7,
        atol=0,
    )


def make_indices(x, count=1):
    return (x[..., :count].detach().sin() * 1000).long().remainder(x.shape[-1])


DIFFERENTIABLE = {
    **{
        name: getattr(F, name)
        for name in [
            "tanh",
            "sigmoid",
            "relu",
            "leaky_relu",
            "hardtanh",
            "elu",
            "selu",
            "gelu",
            "silu",
            "softplus",
        ]
    },
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(1),
    "softmax over rows": lambda x: x.softmax(0),
    "logsumexp": lambda x: x.logsumexp(-1) + x.logsumexp(0).sum(-1),
    "sums": lambda x: x.sum(1, keepdim=True) * x.mean((0, 2), keepdim=True) + x.mean(),
    "extremes": lambda x: x.amax(1).sum(-1) + x.amin((1, 2)) + x.max() + x.min(-1).values[:, 0],
    "norms": lambda x: x.norm(dim=-1) + x.norm(p=1, dim=2) + x.norm(),
    "standard deviations": lambda x: x.std(-1) + x.var(1, unbiased=False)[:, :3],
    "layer norm": lambda x: F.layer_norm(x, [5], x[0, 0], x[0, 1]),
    "losses": lambda x: F.mse_loss(x, x.flip(1)) + F.smooth_l1_loss(x, x.flip(2), reduction="none"),
    "gather": lambda x: x.gather(-1, make_indices(x, 2)),
    "scatter": lambda x: (
        x.scatter(-1, make_indices(x), x[..., :1] * 2) + x.scatter(-1, make_indices(x), 1.0)
    ),
    "batched product": lambda x: x @ x.transpose(1, 2),
    "moves": lambda x: torch.cat(
        [x.permute(2, 0, 1).reshape(5, -1).t().exp(), x.repeat(1, 2, 1).view(-1, 5)]
    ),
    "across rows": lambda x: x.exp().roll(1, 0) * x.sin() + x.cos()[0],
    "time first": lambda x: x.exp().transpose(0, 1).flatten(0, 1).tanh().sum(-1),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@on_both_backends
def test_functions_and_their_gradients_match_torch(name):
    check(
        with_gradient(DIFFERENTIABLE[name]),
        lambda: [torch.randn(37, 3, 5) * 2],
        rtol=1e-4,
        atol=2e-4,
    )


@on_both_backends
def test_argmax_takes_the_first_of_equal_values_or_a_nan():
    def function(x):
        return x.argmax(-1), x.argmin(0), *x.max(1), (x > 1).any(), (x > -1).all(1), (x > 0).sum()

    check(function, lambda: [torch.tensor([0, 1, 1, 2, -1, torch.nan])[torch.randint(6, (50, 4))]])


@on_both_backends
def test_pairwise_distances_match_torch():
    def function(x):
        return torch.cdist(x[..., :2], x[:, :1, 2:4]), torch.cdist(x, x[0], p=1)

    check(function, lambda: [torch.randn(37, 3, 5)], rtol=1e-5, atol=1e-5)


def test_every_rule_is_named_for_an_operator():
    for name in [*ELEMENTWISE_OPS, *DECOMPOSITIONS]:
        packet, _, overload = name.partition(".")
        assert not overload or overload in getattr(torch.ops.aten, packet).overloads()
        assert getattr(torch.ops.aten, packet).overloads()


@on_both_backends
def test_writes_reach_every_view():
    def function(x):
        y = torch.zeros(len(x), 4)
        view, before = y[:, 1:3], x.clone()
        view += x[:, :2]
        y[:, torch.tensor([3, 0])] = x[:, 2:]
        x.t().mul_(2).unsqueeze_(0)
        y[0].zero_()
        y[1:].copy_(y[:-1].clone())
        torch.sin(before, out=x)
        return y, view, before, x

    check(function, lambda: [torch.randn(9, 4)], torch_fallbacks=["sin"])


@on_both_backends
def test_what_the_machine_lacks_is_left_to_torch():
    def function(x):
        ordered = x.exp().sort(-1).values
        return ordered.cumsum_(0) * x, (x.double() * 1e-60).log().float(), x.long() & 1

    backend = check(function, lambda: [torch.rand(20, 6) * 9], torch_fallbacks=None)
    assert "aten.sort.default" in backend.torch_fallbacks


def make_mlp(sizes):
    modules = [torch.nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    return torch.nn.Sequential(*(part for module in modules for part in (module, torch.nn.Tanh())))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("rows", [1, 2, 16, 17, 33, 64, 65, 200])
def test_a_networks_gradients_for_any_number_of_rows_and_threads(rows, threads):
    network = make_mlp([7, 83, 64, 1])

    def function(x):
        loss = (network(x) - x[..., :1]).square().mean()
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        norm = torch.nn.utils.get_total_norm(gradients, foreach=False)
        return [loss.detach(), *(gradient / norm for gradient in gradients)]

    torch.set_num_threads(threads)
    try:
        check(function, lambda: [torch.randn(rows, 3, 7)])
    finally:
        torch.set_num_threads(1)


def test_a_layers_own_tanh_is_precise_and_bounded():
    sizes = torch.cat([torch.logspace(-20, 30, 2000), torch.linspace(0, 12, 5000)])
    x = torch.cat([sizes, -sizes, EDGES]).unsqueeze(1)
    weight = torch.ones(1, 1)
    backend = check(lambda x: (x @ weight).tanh(), lambda: [x], rtol=5e-7, atol=0)
    assert "then tanh" in backend.describe()
    (y,) = run_backend(backend, [x])
    assert not (y.abs() > 1).any() and (y[x > 10] == 1).all()


@pytest.mark.parametrize(
    ("use", "is_merged"),
    [
        (lambda h, x: h[:, 3:9].tanh(), True),
        (lambda h, x: h[:, ::2].tanh(), False),
        (lambda h, x: h.tanh() + h, False),
        (lambda h, x: h.tanh() + h[:, :1].mean(), False),
        (lambda h, x: torch.cat([h[:, :5].tanh(), h[:, 5:].sin()], dim=1), False),
        (lambda h, x: torch.ops.aten.tanh_backward(h, x), True),
        (lambda h, x: torch.ops.aten.tanh_backward(x, h), False),
        (lambda h, x: torch.ops.aten.tanh_backward(h, h), False),
        (lambda h, x: torch.ops.aten.tanh_backward(h, x.sin()), False),
    ],
)
def test_a_layer_takes_over_an_activation_only_if_nothing_else_reads_its_outputs(use, is_merged):
    layer = torch.nn.Linear(12, 12).requires_grad_(False)
    backend = check(lambda x: use(layer(x), x), lambda: [torch.randn(21, 12)], atol=1e-5)
    assert ("then tanh" in backend.describe()) == is_merged


@pytest.mark.parametrize("rows", [128, 129, 293, 1000])
@on_both_backends
def test_long_blocks_and_the_short_ones_after_them_match_torch(rows):
    def function(x, n):
        y = (x * n).sin()
        return y - y.mean(0), y.amax(), n + 1, (x > 0).sum(), x.flip(0)

    check(function, lambda: [torch.randn(rows, 19), torch.randint(5, (rows, 1))])


@on_both_backends
def test_a_large_integer_constant_is_not_rounded():
    x = torch.ones(3, 2, dtype=torch.int64)
    backend = compile_function(lambda x: torch.cat([x, torch.full_like(x, 2**24 + 1)], dim=1), [x])
    results = run_backend(backend, [x])
    assert results is None or results[0][0, -1] == 2**24 + 1


@pytest.mark.parametrize("rows", [5, 40, 150])
def test_bfloat16_products_are_near_the_exact_ones(rows, monkeypatch):
    monkeypatch.setattr(library(), "has_bfloat16", True)
    network, x = make_mlp([18, 64, 48, 3]), torch.randn(rows, 2, 18)

    def function(x, *, use_bfloat16=True):
        with torch.autocast("cpu", enabled=use_bfloat16, cache_enabled=False):
            y = network(x).float()
        return [y.detach(), *torch.autograd.grad(y.square().sum(), list(network.parameters()))]

    backend = compile_function(function, [x], is_mixed_precision=True)
    assert not backend.torch_fallbacks
    for actual, exact in zip(
        run_backend(backend, [x]), function(x, use_bfloat16=False), strict=True
    ):
        assert 1e-5 * exact.norm() < (actual - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda n: n + 1, 2**24 + 1),
        (lambda n: n * n, 5000),
        (lambda n: 7 // n, 0),
        (lambda n: (n * torch.ones(3)).gather(1, n), 3),
        (lambda n: torch.arange(3.0)[n], 3),
    ],
)
@on_both_backends
def test_an_inexact_integer_or_a_bad_index_fails_the_call(function, bad):
    good = torch.tensor([[1], [2]])
    backend = compile_function(function, [good])
    torch.testing.assert_close(run_backend(backend, [good]), [function(good)])
    assert run_backend(backend, [torch.tensor([[1], [bad]])]) is None


@on_both_backends
def test_a_cast_is_no_view_where_autograd_is_skipped():
    def function(x):
        with torch.inference_mode():
            casts = [(x > 0).to(torch.float32), x.to(torch.int64), x.type_as(x > 0), x.to(x.dtype)]
        return [torch.bernoulli((x > 0).float()), *casts]

    check(function, lambda: [torch.randn(20, 3) * 3])


@on_both_backends
def test_running_sums_within_a_row_are_fused():
    check(lambda x: [x.cumsum(-1), (x > 0).cumsum(1)], lambda: [torch.randn(20, 3, 5)])


STEPS = [
    lambda a, b: a.transpose(0, -1),
    lambda a, b: a.flatten().view(a.shape[::-1]),
    lambda a, b: a.tanh() * b.mean(),
    lambda a, b: a + a.flip(0),
    lambda a, b: a - a.amax(0),
    lambda a, b: a.sum(-1, keepdim=True).sin() * a,
    lambda a, b: torch.stack([a, a.cos()], dim=1).mean(1),
    lambda a, b: torch.cat([a[1:], a[:1] * b.flatten()[0]]),
    lambda a, b: a @ torch.ones(a.shape[-1], 4).tril() / 4,
    lambda a, b: a.flatten(1).t() @ a.flatten(1) / len(a),
    lambda a, b: a.clone().index_fill_(0, torch.tensor([0]), 1),
    lambda a, b: a.cumsum(0) / len(a),
    lambda a, b: torch.where(a > 0.123, a, (b > 0).any()),
]


@pytest.mark.parametrize("seed", range(40))
@on_both_backends
def test_random_programs_match_torch(seed):
    torch.manual_seed(seed)
    rows, choices = [1, 3, 4, 20][seed % 4], torch.randint(1000, (8, 3)).tolist()

    def function(*values):
        values = list(values)
        for step, a, b in choices:
            values.append(STEPS[step % len(STEPS)](values[-1 - a % 2], values[b % len(values)]))
        return values[-3:]

    def make():
        return [torch.randn(rows, 4, 3), torch.randn(rows, 6)]

    check(function, make, torch_fallbacks=None, rtol=1e-3, atol=1e-4)
    arguments = make()
    replayed = run_backend(compile_function(function, arguments, GraphInterpreter), arguments)
    torch.testing.assert_close(replayed, function(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    "zero",
    [
        lambda n, x: -n,
        lambda n, x: n * -3,
        lambda n, x: (n - 2).fmod(2),
        lambda n, x: n.div(-5, rounding_mode="trunc"),
        lambda n, x: n // -5,
        lambda n, x: (x - 0.5).long(),
        lambda n, x: (-n).amax(-1, keepdim=True),
        lambda n, x: -x + 0,
        lambda n, x: torch.zeros_like(x) + -x,
    ],
)
@on_both_backends
def test_a_zero_has_the_sign_that_torch_gives_it(zero):
    """Integers have no negative zero, and adding zero makes a float's positive."""

    def make():
        return torch.zeros(5, 2, dtype=torch.long), torch.zeros(5, 2)

    check(lambda n, x: torch.atan2(zero(n, x), x - 1), make)
