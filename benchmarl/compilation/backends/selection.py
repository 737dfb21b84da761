"""The choice of a back end, which depends on the graph alone so that it is reproducible."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.backend import CpuBackend
from benchmarl.compilation.backends.cpu.scan import NativeScanOp, split_rows
from benchmarl.compilation.backends.cuda.backend import CudaBackend, UnfusedCudaBackend
from benchmarl.compilation.backends.cuda.driver import Driver, find_driver
from benchmarl.compilation.backends.cuda.scan import CudaScanOp
from benchmarl.compilation.ir.graph import BackendUnavailable, Graph
from benchmarl.compilation.runtime.program import Backend, GraphInterpreter
from benchmarl.compilation.runtime.scan_op import Chunk, ScanOp
from benchmarl.compilation.trace.unobserved import unobserved

# Lowering needs eight bytes for each element of a tensor. With larger tensors, as in convolutions,
# the time is spent in torch's kernels anyway.
MAX_PLANNED_SIZE, MAX_PLANNED_SIZE_ON_GPU = 2**24, 2**25


@unobserved  # A scan is compiled in the middle of a trace.
def select_backend(graph: Graph) -> Backend:
    """Compile `graph` for its device."""
    if (driver := select_driver({layout.device for layout in graph.layouts})) is not None:
        is_huge = _is_huge(graph, MAX_PLANNED_SIZE_ON_GPU)
        return (UnfusedCudaBackend if is_huge else CudaBackend)(graph, driver)
    return GraphInterpreter(graph) if _is_huge(graph) else CpuBackend(graph)


@unobserved
def select_driver(devices: set[torch.device]) -> Driver | None:
    """Return the driver for a graph with values on these devices, or None for the CPU."""
    others = sorted((device for device in devices if device.type != "cpu"), key=str)
    if len(others) > 1:
        raise BackendUnavailable(f"it uses both {others[0]} and {others[1]}")
    if others and others[0].type != "cuda":
        raise BackendUnavailable(f"the device {others[0].type} has no compiler back end")
    return find_driver(others[0]) if others else None


def compile_scan(
    trace_step: Callable[[int], Graph],
    start: Sequence[Tensor],
    n_inputs: int,
    times: range,
    n_units: int | None,
) -> ScanOp:
    """Compile a loop over time for its device.

    Args:
        trace_step: Returns the graph of one step, for the given number of rows.
        start: The initial state.
        n_inputs: The number of inputs at each time step.
        times: The time steps, in the order in which they are taken.
        n_units: The size of the hidden state, if the step has linear layers.
    """
    all_rows, signature = slice(0, len(start[0])), (len(start), n_inputs, times)
    trace_step = functools.cache(trace_step)
    if select_driver({start[0].device}) is not None:
        return CudaScanOp([Chunk(all_rows, select_backend(trace_step(all_rows.stop)))], *signature)
    parts = [all_rows] if n_units is None else split_rows(all_rows.stop)
    if _is_huge(trace_step(parts[0].stop)):
        return ScanOp([Chunk(all_rows, GraphInterpreter(trace_step(all_rows.stop)))], *signature)
    compile_step = functools.cache(lambda n_rows: CpuBackend(trace_step(n_rows), n_units=n_units))
    chunks = [Chunk(rows, compile_step(rows.stop - rows.start)) for rows in parts]
    return NativeScanOp(chunks, *signature)


def _is_huge(graph: Graph, limit: int = MAX_PLANNED_SIZE) -> bool:
    return any(math.prod(layout.shape) > limit for layout in graph.layouts)
