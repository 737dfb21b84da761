"""The CPU back end, which compiles a graph to a plan or finds the plan in the cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarl.compilation.backends.cpu.disassemble import format_plan
from benchmarl.compilation.backends.cpu.encode import CpuPlan, make_plan
from benchmarl.compilation.backends.cpu.kernels import CpuKernel, LoopRange
from benchmarl.compilation.backends.cpu.product import bind_row_product
from benchmarl.compilation.backends.cpu.routine import NativeRoutine
from benchmarl.compilation.cache import load_or_build
from benchmarl.compilation.ir.graph import Graph, Operation, Value, find_instances
from benchmarl.compilation.lanes.ir import BufferView
from benchmarl.compilation.lanes.library import library
from benchmarl.compilation.lanes.lowering import Lowering, find_mutated_arguments
from benchmarl.compilation.lanes.overwrites import is_safe_to_overwrite
from benchmarl.compilation.runtime.routine import Action, Kernel, Routine
from benchmarl.compilation.runtime.scan_op import ScanOp
from benchmarl.provenance import PACKAGE

_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


@functools.cache
def _hash_planner_source() -> str:
    """Hash the code that makes and reads plans, so that editing it invalidates the cache."""
    folders = [Path(__file__).parent, PACKAGE / "compilation" / "lanes"]
    files = sorted(path for folder in folders for path in folder.iterdir() if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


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

        def write(path: Path) -> None:
            with torch.no_grad():
                lowering = Lowering(graph, has_bfloat16=machine.has_bfloat16, n_units=n_units)
                plan = make_plan(lowering, machine)
            with path.open("wb") as file:
                torch.save(plan, file)

        source = _hash_planner_source()
        identity = graph.digest, n_units, source, machine.width, machine.has_bfloat16
        self._plan: CpuPlan = load_or_build(
            identity, write, functools.partial(torch.load, weights_only=True)
        )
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
        shared = torch.zeros(plan["shared_bytes"], dtype=torch.uint8)
        buffers = [
            bound[i].as_strided([size], [1])
            if i in bound
            else shared[plan["offsets"][i] :][: size * dtype.itemsize].view(dtype)
            for i, (size, dtype) in enumerate(plan["buffers"])
        ]
        scratch = self._get_scratch(threads)
        addresses = torch.tensor([buffer.data_ptr() for buffer in buffers])
        parts = plan["loops"], plan["code"], plan["tables"], addresses, scratch
        header = (ctypes.c_int64 * 9)(*(p.data_ptr() for p in parts), *plan["scratch"], threads)
        steps: list[Callable[[], object]] = []
        for name, *detail in plan["steps"]:
            if name == "loops":
                steps.append(LoopRange(self._library, header, *detail))
            elif name == "gather":
                steps.append(functools.partial(_gather, *(buffers[i] for i in detail)))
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
        operands, results = (
            [_make_view(buffers, *view) for view in side] for side in (operand_views, result_views)
        )
        function, dtypes = operation.function, [each.dtype for each in (*operands, *results)]
        if isinstance(function, ScanOp):
            values = *operation.operands, *operation.results
            if dtypes == [self.graph.layouts[value].dtype for value in values]:
                return [function.bind(operands, results)]
        is_product = function in _PRODUCTS and not operation.kwargs and {*dtypes} == {torch.float32}
        steps = None
        if self._is_recurrent_step and is_product and results[0].is_contiguous():
            steps = bind_row_product(addresses, operand_views, result_views[0])
        return steps or [self._bind_torch_call(operation, operands, results)]

    def _bind_torch_call(
        self, operation: Operation, operands: list[Tensor], results: list[Tensor]
    ) -> Callable[[], None]:
        """Return a step that runs `operation` in torch and copies its outputs to `results`."""
        layouts = self.graph.layouts
        written = find_instances(
            Value, find_mutated_arguments(operation.function, operation.args, operation.kwargs)
        )
        bound = dict(zip(operation.operands, operands, strict=True))
        # Copy the operands that the operator mutates, and those that are stored as another dtype.
        copies = {
            value: layouts[value].zeros()
            for value, tensor in bound.items()
            if value in written or tensor.dtype != layouts[value].dtype
        }
        args, kwargs = operation.substitute((bound | copies).__getitem__)

        def call() -> None:
            for value, copy in copies.items():
                copy.copy_(bound[value])
            returned = find_instances(Tensor, operation.function(*args, **kwargs))
            for result, tensor in zip(
                results, [copies[v] for v in written] or returned, strict=True
            ):
                result.copy_(tensor)

        return call


def _gather(source: Tensor, offsets: Tensor, places: Tensor, target: Tensor) -> None:
    target.index_copy_(0, places, source.index_select(0, offsets).to(target.dtype))


def _make_view(
    buffers: list[Tensor], number: int, shape: tuple, stride: tuple, offset: int
) -> Tensor:
    return buffers[number].as_strided(shape, stride, buffers[number].storage_offset() + offset)
