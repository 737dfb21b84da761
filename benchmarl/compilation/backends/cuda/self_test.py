"""A test of the device's routines against their definition in torch, before any is relied on.

Each graph is verified against the eager code, but only one call at a time. This covers the rest:
the moves, the branches, the stops, the replays of a CUDA graph, and the replicas.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from benchmarl.compilation.backends.cuda.driver import Driver
from benchmarl.compilation.backends.cuda.routine import CudaRoutine, RoutineMaker
from benchmarl.compilation.ir.graph import BackendUnavailable
from benchmarl.compilation.runtime.routine import (
    Action,
    Copy,
    Gather,
    IfAll,
    Passes,
    ReadRow,
    Routine,
    StopIf,
    When,
    WriteRow,
)
from benchmarl.gpu_memory import is_out_of_gpu_memory

_N_PASSES = 8


def require_working_routines(driver: Driver) -> None:
    """Raise `BackendUnavailable` unless the device does what `Routine` defines."""
    if (fault := _find_fault(driver)) is not None:
        raise BackendUnavailable(f"our kernels fail their test on this GPU ({fault})")


@functools.cache
def _find_fault(driver: Driver) -> str | None:
    outcomes = []
    for kind in (Routine, CudaRoutine):
        make = Routine if kind is Routine else RoutineMaker(driver)
        cases = [_make_case(driver.device, stop_at) for stop_at in (5, _N_PASSES)]
        try:
            stops = kind.run_together([Passes(make(each), 1, _N_PASSES) for each, _ in cases])
        except RuntimeError as error:
            if is_out_of_gpu_memory(error):
                raise
            return str(error).partition("\n")[0]
        results = [tensor.tolist() for _, tensors in cases for tensor in tensors]
        outcomes.append(([stop and stop.pass_number for stop in stops], results))
    return None if outcomes[0] == outcomes[1] else "they give wrong results"


def _make_case(device: torch.device, stop_at: int) -> tuple[list[Action], list[Tensor]]:
    """Return actions of every kind, and the tensors that they fill."""
    passes = torch.arange(_N_PASSES, device=device)
    data = torch.arange(_N_PASSES * 100.0, device=device).view(_N_PASSES, 100) + stop_at
    indices = torch.stack([passes.flip(0), -1 - passes], dim=1)
    flag_rows = torch.stack([passes % 2 == 0, passes % 3 == 0, passes == stop_at], dim=1)
    flags, last, gathered = flag_rows[0].clone(), *data.new_zeros(2, 2, 100)
    results = list(data.new_zeros(3, _N_PASSES, 2, 100))
    branches = IfAll(flags[:2], [WriteRow(results[0], gathered)], [WriteRow(results[1], last)])
    actions: list[Action] = [
        ReadRow(flags, flag_rows),
        Gather(gathered, data, indices, -data),
        When(flags[:2], [branches]),
        StopIf(flags[2:]),
        Copy(last, gathered),
        WriteRow(results[2], last),
    ]
    return actions, results
