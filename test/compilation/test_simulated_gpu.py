"""The simulated GPU is as strict as a real one. Most of these tests hold for a real one too."""

import copy
import io

import pytest
import torch

from support.simulated_gpu import (
    count_waits,
    limit_memory,
    needs_gpu,
    needs_simulated_gpu,
    run_tests_on_simulated_gpu,
)

pytestmark = pytest.mark.slow


def test_this_file_passes_on_the_simulated_gpu():
    run_tests_on_simulated_gpu(__file__, "-m", "slow")


@needs_gpu
@pytest.mark.parametrize(
    "fault",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: cpu[0].add_(gpu[0]),
        lambda gpu, cpu: torch.stack([gpu[0], cpu[0]]),
        lambda gpu, cpu: torch.where(cpu > 0, gpu, gpu),
        lambda gpu, cpu: cpu[gpu.long()],
        lambda gpu, cpu: cpu.index_put_([gpu.long()], cpu),
        lambda gpu, cpu: gpu.index_put_([gpu.long()], cpu),
        lambda gpu, cpu: gpu.gather(0, cpu.long()),
        lambda gpu, cpu: gpu.numpy(),
        lambda gpu, cpu: gpu.normal_(generator=torch.Generator()),
        lambda gpu, cpu: cpu.normal_(generator=torch.Generator("cuda")),
        lambda gpu, cpu: gpu[None].long() @ gpu[:, None].long(),
        lambda gpu, cpu: cpu.to("cuda:99"),
    ],
)
def test_what_a_gpu_refuses_is_refused(fault):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
        fault(torch.ones(3, device="cuda"), torch.ones(3))


@needs_gpu
def test_numbers_indices_and_copies_may_come_from_the_cpu():
    x = torch.arange(4.0, device="cuda") * torch.tensor(2.0)
    x[torch.tensor([0])] = 7
    x[1:2] = torch.tensor([5.0])
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for same in (x, copy.deepcopy(x), torch.load(file), torch.add(x, 0, out=x.new_empty(0))):
        assert (same.device, same.tolist()) == (torch.device("cuda:0"), [7, 5, 4, 6])


@needs_gpu
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: torch.nn.Linear(3, 2), [4, 3]),
        (lambda: torch.nn.Conv2d(3, 2, 2), [2, 3, 4, 4]),
        (lambda: torch.nn.GRU(3, 2), [4, 2, 3]),
        (lambda: torch.nn.LSTM(3, 2), [4, 2, 3]),
    ],
)
def test_gradients_are_those_of_the_cpu(layer, shape):
    on_cpu, x = layer(), torch.randn(shape)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    on_cpu(x)[0].square().sum().backward()
    on_gpu(x.cuda())[0].square().sum().backward()
    for ours, theirs in zip(on_gpu.parameters(), on_cpu.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.cuda(), rtol=1e-2, atol=1e-2)


@needs_gpu
def test_the_device_draws_from_its_own_generator():
    def draw():
        return torch.nn.functional.dropout(torch.randn(50, device="cuda"))

    torch.manual_seed(0)
    cpu_state, first, state = torch.get_rng_state(), draw(), torch.cuda.get_rng_state()
    second = draw()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(first, second)
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(), second)


@needs_simulated_gpu
def test_sums_with_atomics_vary():
    x = torch.ones(1, device="cuda")
    assert len({x.index_add(0, x.long() - 1, x).item() for _ in range(30)}) > 1


@needs_simulated_gpu
def test_waits_are_counted_and_finish_the_copies_to_the_host():
    x = torch.ones(3, device="cuda")
    with count_waits() as waits:
        x[x > 1] = 0
        early = x.to("cpu", non_blocking=True)
        assert early.tolist() != [1, 1, 1]
        assert x[x > 0].sum().item() == 3
        assert early.tolist() == x.tolist()
    assert waits == {"nonzero": 1, "item": 1, "copy to the host": 1}


@needs_simulated_gpu
def test_memory_runs_out():
    with limit_memory(1000):
        for _ in range(3):
            torch.ones(200, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(300, device="cuda")
