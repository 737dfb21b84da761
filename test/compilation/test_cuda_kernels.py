"""What is particular to the CUDA back end's kernels. `test_lanes.py` has each operation."""

import functools
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from torch.nn import functional as F

from benchmarl.compilation.backends import selection
from benchmarl.compilation.backends.cuda import driver as nvidia
from benchmarl.compilation.backends.cuda.backend import UnfusedCudaBackend
from benchmarl.compilation.backends.cuda.encode import ROUTINE_SOURCE
from benchmarl.compilation.backends.cuda.render import find_dimensions
from benchmarl.compilation.backends.cuda.routine import CudaRoutine
from benchmarl.compilation.backends.cuda.source import add_headers, read_source
from benchmarl.compilation.ir.graph import BackendUnavailable, GraphBreak
from benchmarl.compilation.lanes import threads
from benchmarl.compilation.runtime.keyed_noise import KeyedNoise
from benchmarl.compilation.runtime.program import Program
from benchmarl.compilation.runtime.routine import Passes, ReadRow, WriteRow
from benchmarl.compilation.trace.random_draws import draw_permutations
from benchmarl.compilation.trace.tracer import trace
from benchmarl.models.gru import GruLayers
from support.emulated_cuda import EmulatedDriver

from .test_lanes import (
    DIFFERENTIABLE,
    ELEMENTWISE,
    check,
    compile_function,
    make_mlp,
    make_pairs,
    run_backend,
    with_gradient,
)

pytestmark = pytest.mark.usefixtures("cuda_driver")


def use_every_instruction(a, b):
    results = [function(a, b) for function in ELEMENTWISE.values()]
    results += [
        each(a, b) for each in (torch.ops.aten.tanh_backward, torch.ops.aten.sigmoid_backward)
    ]
    results.append(torch.stack([a, b], dim=1).tanh().norm(dim=1))
    return [x for result in results for x in (result if isinstance(result, list) else [result])]


def test_every_instruction_of_the_table_matches_torch():
    source = check(use_every_instruction, make_pairs).source
    table = re.search(r"#define ARITHMETIC.*?\n\n", add_headers(""), re.DOTALL)[0]
    assert set(re.findall(r"op_(\w+)", source)) == set(re.findall(r"X\((\w+),", table))


def test_no_kernel_depends_on_the_order_of_threads():
    """Threads that shared memory or waited for one another could not be run in turn."""
    text = add_headers(ROUTINE_SOURCE + read_source("random.cuh"))
    assert not re.search("atomic|__sync|__shared__|__shfl|__threadfence", text)


def make_gradients(network):
    def function(x):
        loss = (network(x) - x[..., :1]).square().mean()
        gradients = torch.autograd.grad(loss, list(network.parameters()))
        norm = torch.nn.utils.get_total_norm(gradients, foreach=False)
        return [loss.detach(), *(gradient / norm for gradient in gradients)]

    return function


@pytest.mark.parametrize("rows", [1, 65, 701])
def test_a_small_network_has_a_kernel_for_each_layer_and_little_code(rows):
    backend = check(make_gradients(make_mlp([7, 83, 64, 1])), lambda: [torch.randn(rows, 3, 7)])
    assert backend.source.count("KERNEL(") <= 14
    assert backend.source.count("\n") < 1000  # One line for each weight would be 6,000.


def test_large_products_and_tensors_are_left_to_torch(monkeypatch, tmp_path, cuda_driver):
    monkeypatch.setenv("BENCHMARL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(threads, "MAX_FUSED_PRODUCT", 100_000)
    monkeypatch.setattr(threads, "MAX_FUSED_SIZE", 7000)
    function = make_gradients(make_mlp([7, 83, 64, 1]))
    backend = check(function, lambda: [torch.randn(33, 3, 7)], torch_fallbacks=None)
    names = {name.split(".")[1] for name in backend.torch_fallbacks}
    assert names == {"addmm", "mm", "tanh", "tanh_backward", "sum"}
    assert all(cuda_driver.captures)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5, 3, 40), (700, 2, 70), (2, 3, 600)], ids=str)
@pytest.mark.parametrize("name", [n for n in DIFFERENTIABLE if not hasattr(F, n) or n == "softmax"])
def test_wide_and_long_tensors_match_torch(name, shape):
    function = DIFFERENTIABLE[name]
    if name == "layer norm":
        function = lambda x: F.layer_norm(x, shape[2:], x[0, 0], x[0, 1])  # noqa: E731
    elif name == "moves":
        function = lambda x: torch.cat([x.exp(), x.flip(2)[..., :3] * 2, x], dim=2)  # noqa: E731
    elif name == "standard deviations":
        function = lambda x: x.std(-1) + x.var(0).sum(-1)  # noqa: E731
    torch.manual_seed(0)
    arguments = [torch.randn(shape) / 4]
    backend = compile_function(with_gradient(function), arguments)
    expected = with_gradient(function)(*arguments)
    for actual, wanted in zip(run_backend(backend, arguments), expected, strict=True):
        assert (actual - wanted).norm() <= 2e-4 * wanted.norm() + 1e-6


def test_a_recurrent_layer_is_a_part_of_the_graph_around_it():
    layers = GruLayers(3, 9, 1, True, 0.0)

    def function(x):
        outputs = layers(x, [torch.zeros(6, 1, 9)], torch.ones(4, 6, 1), None)[0]
        return [outputs.detach(), *torch.autograd.grad(outputs.sin().sum(), [*layers.parameters()])]

    backend = check(function, lambda: [torch.randn(4, 6, 3)], torch_fallbacks=None, atol=1e-5)
    assert not Program(backend).make_routine([], []).encoding.torch_calls


@pytest.mark.parametrize("seed", range(20))
def test_offsets_become_a_formula_only_if_it_gives_them_all(seed):
    generator = np.random.default_rng(seed)
    offsets = np.zeros(1, np.int32)
    for size, stride in generator.integers([2, -9], [6, 9], (3, 2)):
        offsets = np.add.outer(np.arange(size) * stride, offsets).ravel()
    rebuilt = np.zeros(1, np.int32)
    for size, stride in find_dimensions(offsets):
        rebuilt = np.add.outer(np.arange(size) * stride, rebuilt).ravel()
    assert rebuilt.tolist() == offsets.tolist()
    offsets[-1] += 1000
    assert find_dimensions(offsets) is None


INDEXING = {
    "index": lambda x, i: x[i, i],
    "index_put": lambda x, i: x.index_put([i], x[:3], accumulate=True),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 2.0),
    "take": lambda x, i: x[0].take(i),
    "embedding": with_gradient(lambda x, i: F.embedding(i, x)),
    "cross entropy": with_gradient(lambda x, i: F.cross_entropy(x[:3], i)),
}


@pytest.mark.parametrize("is_fused", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", INDEXING)
def test_torch_never_gets_an_index_out_of_range(name, is_fused, cuda_driver, monkeypatch):
    """A replay has no `try` around it, so an operator that got one would raise here."""
    monkeypatch.setattr(selection, "MAX_PLANNED_SIZE_ON_GPU", 2**20 if is_fused else 0)
    x, good = torch.randn(70, 70), torch.tensor([69, 0, 5])
    backend = check(INDEXING[name], lambda: [x, good], torch_fallbacks=None)
    assert isinstance(backend, UnfusedCudaBackend) != is_fused
    for bad in (70, -71):
        assert run_backend(backend, [x, torch.tensor([1, bad, 2])]) is None
    assert all(cuda_driver.captures)


@pytest.mark.parametrize(
    "function", [lambda x, i: F.max_unpool1d(x, i, 2), lambda x, i: x.masked_scatter(i > 3, x[0])]
)
def test_an_operator_whose_arguments_cannot_be_checked_is_not_compiled(function):
    with pytest.raises(GraphBreak, match="cannot be checked on a GPU"):
        compile_function(function, [torch.randn(2, 3), torch.tensor([[0, 2, 4]] * 2)])


def test_a_graph_that_has_to_wait_runs_without_being_captured(cuda_driver, capsys):
    backend = check(
        torch.linalg.inv, lambda: [torch.randn(4, 3, 3)], torch_fallbacks=None, rtol=1e-3
    )
    assert not cuda_driver.captures[-1] and "not as a CUDA graph" in capsys.readouterr().err
    assert run_backend(backend, [torch.zeros(4, 3, 3)]) is None


def make_lookups(backend, indices):
    """Return a program, a routine that runs it on each row of `indices`, and its results."""
    program, kept = Program(backend), torch.zeros(len(indices), 2, dtype=torch.float64)
    before = [ReadRow(program.arguments[0], torch.tensor(indices))]
    return program, program.make_routine(before, [WriteRow(kept, program.results[0])]), kept


def test_replicas_share_launches_and_one_that_fails_a_guard_changes_no_other(cuda_driver):
    table = torch.arange(100.0).double() / 7

    def look_up(index):
        return torch.cat([table[index[:1]], table[index[1:]]]) if (index < 100).all() else None

    backend = compile_function(look_up, [torch.tensor([1, 2])])
    cases = [[[1, 2], [3, 4], [5, 6], [7, 8]], [[9, 8], [7, 1000], [6, 5], [4, 3]], [[1, 1]] * 4]
    programs, routines, kept = zip(*(make_lookups(backend, each) for each in cases), strict=True)
    assert len({routine.signature for routine in routines}) == 1
    launches = cuda_driver.launches
    stops = CudaRoutine.run_together([*map(Passes, routines, (0, 0, 1), (4, 4, 3))])

    assert [stop and stop.pass_number for stop in stops] == [None, 1, None]
    assert cuda_driver.launches - launches == 4 * len(
        [*filter(None, routines[0].encoding.launches)]
    )
    expected = [cases[0], [[9, 8], [0, 0], [0, 0], [0, 0]], [[0, 0], [1, 1], [1, 1], [0, 0]]]
    assert torch.equal(torch.stack(kept), table[torch.tensor(expected)])
    assert programs[1].guards.tolist() == [False]
    assert torch.equal(programs[2].results[0], table[[1, 1]])


def test_a_device_whose_routines_are_wrong_is_not_used(monkeypatch):
    class LosesALaunch(EmulatedDriver):
        def launch(self, kernel, blocks, replicas, arguments):
            super().launch(kernel, blocks, 1, arguments)

    driver = LosesALaunch()
    monkeypatch.setattr(selection, "select_driver", lambda _: driver)
    with pytest.raises(BackendUnavailable, match="fail their test on this GPU"):
        compile_function(torch.sin, [torch.ones(2)])


N_DRAWS = 20_000


def draw_everything(_, __):
    return [
        torch.rand(N_DRAWS),
        torch.empty(N_DRAWS).uniform_(-2, 3),
        torch.randn(N_DRAWS),
        torch.empty(N_DRAWS).normal_(1, 0.5),
        torch.empty(N_DRAWS).exponential_(2),
        torch.randint(-2, 5, [N_DRAWS]),
        torch.randint(3, [N_DRAWS]),
        torch.empty(N_DRAWS).bernoulli_(0.2),
        torch.randperm(9),
    ]


def make_keyed_noise(function=draw_everything):
    return KeyedNoise.make(selection.select_backend(trace(function, [torch.ones(1)], {})))


def test_keyed_noise_has_the_distributions_of_torchs():
    torch.manual_seed(0)
    noise = make_keyed_noise()
    noise.draw()
    *drawn, permutation = (tensor.clone() for tensor in noise.tensors)
    for actual, expected in zip(drawn, draw_everything(None, None), strict=False):
        assert scipy.stats.ks_2samp(actual, expected).pvalue > 1e-3
    assert sorted(permutation.tolist()) == list(range(9)) != permutation.tolist()

    restore_rng = noise.save_rng()
    noise.draw()
    second = noise.tensors[0].clone()
    correlations = torch.stack([*drawn, second, second.roll(1)]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 0.03
    restore_rng()
    noise.draw()
    assert torch.equal(noise.tensors[0], second)


def test_keyed_noise_is_philox():
    """Random123 publishes this first word of Philox4x32-10 for a key and a counter of zero."""
    noise = make_keyed_noise(lambda *_: [torch.rand(1)])
    noise.read_actions[0].kernel()
    assert noise.tensors[0].item() == ((0x6627E8D5 >> 9) + 0.5) / 2**23


def test_keyed_permutations_are_uniform():
    def function(tracer, _):
        with torch.utils._python_dispatch._disable_current_modes():
            draw = functools.partial(draw_permutations, 6000, 3, dtype=None, device="cpu")
            return [tracer.recorder.add_random_input(draw)]

    torch.manual_seed(0)
    noise = make_keyed_noise(function)
    noise.draw()
    orders, counts = noise.tensors[0].unique(dim=0, return_counts=True)
    assert len(orders) == 6 and scipy.stats.chisquare(counts).pvalue > 1e-3


def test_noise_that_the_kernel_cannot_draw_is_left_to_torch():
    assert make_keyed_noise(lambda *_: [torch.rand(2), torch.rand(2, dtype=torch.float64)]) is None


def compile_for_gpus(source):
    """Compile with NVRTC, as a run does, and with nvcc if this machine has it."""
    Path("kernels.cu").write_text(add_headers(source))
    for architecture in ("sm_80", "sm_90"):
        assert nvidia.compile_source(source, architecture).startswith(b"\x7fELF")
        if shutil.which("nvcc"):
            command = ["nvcc", "--cubin", f"-arch={architecture}", *nvidia.NVRTC_OPTIONS]
            built = subprocess.run([*command, "kernels.cu"], capture_output=True, text=True)
            assert (built.returncode, built.stderr) == (0, "")


@pytest.mark.slow
def test_the_same_text_compiles_for_gpus(cuda_driver):
    compile_function(use_every_instruction, make_pairs())
    compile_function(make_gradients(make_mlp([7, 83, 64, 1])), [torch.randn(701, 3, 7)])
    make_keyed_noise()
    assert ROUTINE_SOURCE in cuda_driver.sources
    for source in cuda_driver.sources:
        compile_for_gpus(source)


def test_a_failure_of_nvrtc_names_its_log():
    with pytest.raises(BackendUnavailable, match="NVRTC failed") as caught:
        nvidia.compile_source("nonsense", "sm_80")
    assert "nonsense" in Path(str(caught.value).rpartition(" in ")[2]).read_text()
