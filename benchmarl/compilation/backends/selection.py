"""The choice of a back end, which depends on the graph alone so that it is reproducible."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from torch import Tensor

from benchmarl.compilation.backends.cpu.backend import CpuBackend
from benchmarl.compilation.backends.cpu.scan import NativeScanOp, split_rows
from benchmarl.compilation.backends.cuda_graph import CudaGraph
from benchmarl.compilation.ir.graph import BackendUnavailable, Graph
from benchmarl.compilation.runtime.program import Backend, GraphInterpreter
from benchmarl.compilation.runtime.scan_op import Chunk, ScanOp

# Lowering needs eight bytes for each element of a tensor. With larger tensors, as in convolutions,
# the time is spent in torch's kernels anyway.
MAX_PLANNED_SIZE = 2**24


def select_backend(graph: Graph) -> Backend:
    """Compile `graph` for its device."""
    devices = {layout.device.type for layout in graph.layouts}
    if others := devices - {"cpu", "cuda"}:
        raise BackendUnavailable(f"the device {others.pop()} has no compiler back end")
    if "cuda" in devices:
        return CudaGraph(graph)
    return GraphInterpreter(graph) if _is_huge(graph) else CpuBackend(graph)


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
    parts = [all_rows] if n_units is None else split_rows(all_rows.stop)
    if not start[0].is_cpu or _is_huge(trace_step(parts[0].stop)):
        return ScanOp([Chunk(all_rows, GraphInterpreter(trace_step(all_rows.stop)))], *signature)
    compile_step = functools.cache(lambda n_rows: CpuBackend(trace_step(n_rows), n_units=n_units))
    chunks = [Chunk(rows, compile_step(rows.stop - rows.start)) for rows in parts]
    return NativeScanOp(chunks, *signature)


def _is_huge(graph: Graph) -> bool:
    return any(math.prod(layout.shape) > MAX_PLANNED_SIZE for layout in graph.layouts)
