"""The CPU back end, which compiles a graph to a plan or finds the plan in the cache."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.disassemble import format_plan
from benchmarl.compilation.backends.cpu.encode import CpuPlan, make_plan
from benchmarl.compilation.backends.cpu.kernels import CpuKernel, LoopRange
from benchmarl.compilation.backends.cpu.product import bind_row_product
from benchmarl.compilation.backends.cpu.routine import NativeRoutine
from benchmarl.compilation.backends.plans import allocate_buffers, load_or_make_plan, view_buffers
from benchmarl.compilation.backends.torch_calls import bind_torch_call, gather, has_traced_dtypes
from benchmarl.compilation.ir.graph import Graph, Operation
from benchmarl.compilation.lanes.indexing import ElementTracker
from benchmarl.compilation.lanes.ir import BufferView, LaneProgram
from benchmarl.compilation.lanes.library import library
from benchmarl.compilation.lanes.lowering import Lowering
from benchmarl.compilation.lanes.overwrites import is_safe_to_overwrite
from benchmarl.compilation.lanes.primitives import Primitives
from benchmarl.compilation.runtime.routine import Action, Kernel, Routine
from benchmarl.compilation.runtime.scan_op import ScanOp

_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


class CpuBackend:
    """Runs a graph as fused loops on the vector machine, with calls to torch between them.

    Args:
        graph: The graph to compile.
        n_units: Given for the step of a recurrent layer. The lanes are then its units in place of
            its rows, and each kernel runs on one thread, beside others.
    """

    def __init__(self, graph: Graph, *, n_units: int | None = None):
        self.graph, self._is_recurrent_step = graph, n_units is not None
        self._library = machine = library()

        def make() -> CpuPlan:
            elements = ElementTracker(LaneProgram(n_units or graph.batch_size), n_units)
            primitives = Primitives(elements, has_bfloat16=machine.has_bfloat16)
            return make_plan(Lowering(graph, primitives), machine)

        identity = graph.digest, n_units, machine.width, machine.has_bfloat16
        self._plan: CpuPlan = load_or_make_plan("cpu", identity, make)
        self.reads: Collection[int] = list(self._plan["inputs"])
        self._last_scratch = torch.zeros(0)

    @property
    def torch_fallbacks(self) -> list[str]:
        """The names of the operations that torch runs because the vector machine lacks them."""
        calls = (step[1] for step in self._plan["steps"] if step[0] == "call")
        return [str(self.graph.operations[index].function) for index in calls]

    def describe(self) -> str:
        return format_plan(self._plan, self.graph, self._library)

    def can_overwrite(self, input_index: int, result_index: int) -> bool:
        loads, stores = self._plan["accesses"]
        return is_safe_to_overwrite(loads.get(input_index), stores.get(result_index))

    def make_routine(self, actions: Sequence[Action]) -> Routine:
        return NativeRoutine(actions, self._library)

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Kernel:
        """Allocate the plan's buffers, and return a kernel that runs its steps on them."""
        plan, threads = self._plan, 1 if self._is_recurrent_step else torch.get_num_threads()
        bound = {buffer: inputs[index] for index, buffer in plan["inputs"].items()}
        bound |= dict(zip(plan["outputs"], outputs, strict=True)) | plan["contents"]
        buffers = allocate_buffers(plan, bound, torch.device("cpu"))
        scratch = self._get_scratch(threads)
        addresses = torch.tensor([buffer.data_ptr() for buffer in buffers])
        parts = plan["loops"], plan["code"], plan["tables"], addresses, scratch
        header = (ctypes.c_int64 * 9)(*(p.data_ptr() for p in parts), *plan["scratch"], threads)
        steps: list[Callable[[], object]] = []
        for name, *detail in plan["steps"]:
            if name == "loops":
                steps.append(LoopRange(self._library, header, *detail))
            elif name == "gather":
                steps.append(functools.partial(gather, *(buffers[i] for i in detail)))
            else:
                index, *sides = detail
                views = ([BufferView(*view) for view in side] for side in sides)
                steps += self._bind_call(self.graph.operations[index], buffers, addresses, *views)
        return CpuKernel(steps, addresses, plan["inputs"], plan["outputs"], alive=(parts, buffers))

    def _get_scratch(self, threads: int) -> Tensor:
        """Return the scratch memory that the kernels of this graph share, if they take turns.

        Torch aligns its allocations well enough for the widest vectors.
        """
        size = threads * sum(self._plan["scratch"]), self._library.width
        if self._last_scratch.shape != size or self._is_recurrent_step:
            self._last_scratch = torch.zeros(size)
        return self._last_scratch

    def _bind_call(
        self,
        operation: Operation,
        buffers: list[Tensor],
        addresses: Tensor,
        operand_views: list[BufferView],
        result_views: list[BufferView],
    ) -> Sequence[Callable[[], object]]:
        """Return the steps of an operation that is not part of a fused loop."""
        operands, results = (view_buffers(buffers, side) for side in (operand_views, result_views))
        function, tensors = operation.function, [*operands, *results]
        if isinstance(function, ScanOp) and has_traced_dtypes(self.graph, operation, tensors):
            return [function.bind(operands, results)]
        dtypes = [each.dtype for each in tensors]
        is_product = function in _PRODUCTS and not operation.kwargs and {*dtypes} == {torch.float32}
        steps = None
        if self._is_recurrent_step and is_product and results[0].is_contiguous():
            steps = bind_row_product(addresses, operand_views, result_views[0])
        return steps or [bind_torch_call(self.graph, operation, operands, results)]
