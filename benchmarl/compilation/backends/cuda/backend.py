"""The GPU back end, which renders a graph as CUDA kernels or finds them in the cache."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from benchmarl.compilation.backends.cuda.driver import Driver
from benchmarl.compilation.backends.cuda.noise import bind_noise
from benchmarl.compilation.backends.cuda.render import CudaPlan, make_plan
from benchmarl.compilation.backends.cuda.routine import CudaKernel, RoutineMaker
from benchmarl.compilation.backends.cuda.self_test import require_working_routines
from benchmarl.compilation.backends.cuda.steps import BoundSteps, Launch, Step, TorchCall
from benchmarl.compilation.backends.plans import allocate_buffers, load_or_make_plan, view_buffers
from benchmarl.compilation.backends.torch_calls import bind_torch_call, gather, has_traced_dtypes
from benchmarl.compilation.ir.graph import Graph, Layout, Operation, view_memory
from benchmarl.compilation.ir.indices import check_calls, make_safe
from benchmarl.compilation.lanes.lowering import Lowering
from benchmarl.compilation.lanes.threads import ThreadPrimitives
from benchmarl.compilation.runtime.program import GraphInterpreter, PackedTensors
from benchmarl.compilation.runtime.routine import Action, Copy, Kernel, Routine, StopIf
from benchmarl.compilation.runtime.scan_op import ScanOp
from benchmarl.torch_internals import find_out_variant


class _DeviceBackend:
    """What the back ends of a GPU share. Tensors that are elsewhere are copied to it and back."""

    reads: Collection[int]

    def __init__(self, graph: Graph, driver: Driver):
        require_working_routines(driver)
        self.graph, self.driver = graph, driver
        self._on_device = graph.to(driver.device)
        self._make_routine = RoutineMaker(driver)

    def can_overwrite(self, input_index: int, result_index: int) -> bool:
        return False

    def make_routine(self, actions: Sequence[Action]) -> Routine:
        return self._make_routine(actions)

    def bind_noise(self, key: Tensor, tensors: Sequence[Tensor]) -> Kernel | None:
        bound = bind_noise(self.graph, key, tensors, self.driver)
        return bound and CudaKernel(bound, self._make_routine)

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> CudaKernel:
        device, inputs, outputs = self.driver.device, list(inputs), list(outputs)
        uploads, downloads = [], []
        for i in (i for i in self.reads if inputs[i].device != device):
            # Torch refuses to write to an element several times, so the whole span is copied.
            source = view_memory(inputs[i])
            uploads.append(Copy(torch.zeros_like(source, device=device), source))
            inputs[i] = uploads[-1].target.as_strided(inputs[i].shape, inputs[i].stride())
        for i in (i for i, output in enumerate(outputs) if output.device != device):
            downloads.append(Copy(outputs[i], torch.zeros_like(outputs[i], device=device)))
            outputs[i] = downloads[-1].source
        steps, alive = self._bind_steps(inputs, outputs)
        return CudaKernel(BoundSteps(steps, uploads, downloads, alive), self._make_routine)

    def _bind_steps(self, inputs: list[Tensor], outputs: list[Tensor]) -> tuple[list[Step], object]:
        """Return the steps for tensors that are on the device, and what has to be kept alive."""
        raise NotImplementedError


class CudaBackend(_DeviceBackend):
    """Runs a graph as a few fused kernels, with calls to torch and cuBLAS between them."""

    def __init__(self, graph: Graph, driver: Driver):
        super().__init__(graph, driver)

        def make() -> CudaPlan:
            on_host = graph.to(torch.device("cpu"))
            return make_plan(Lowering(on_host, ThreadPrimitives(graph.batch_size)))

        plan: CudaPlan = load_or_make_plan("cuda", graph.digest, make)
        self._plan, self.source, self.reads = plan, plan["source"], list(plan["inputs"])
        self._calls = [graph.operations[step[1]] for step in plan["steps"] if step[0] == "call"]
        check_calls(graph, self._calls)
        self._contents = {i: each.to(driver.device) for i, each in plan["contents"].items()}
        names = (step[1] for step in plan["steps"] if step[0] == "launch")
        self._kernels = {name: driver.find_kernel(self.source, name) for name in names}

    @property
    def torch_fallbacks(self) -> list[str]:
        """The names of the operations that torch runs."""
        return [str(operation.function) for operation in self._calls]

    def describe(self) -> str:
        lines = [f"kernels: {len(self._kernels)}, left to torch: {len(self._calls)}"]
        for name, *detail in self._plan["steps"]:
            if name == "launch":
                lines.append(f"launch {detail[0]} (blocks: {detail[1]})")
            else:
                what = self.graph.operations[detail[0]].function if name == "call" else name
                lines.append(f"left to torch: {what}")
        return "\n".join([*lines, self.source])

    def _bind_steps(self, inputs: list[Tensor], outputs: list[Tensor]) -> tuple[list[Step], object]:
        plan, device = self._plan, self.driver.device
        bound = {buffer: inputs[index] for index, buffer in plan["inputs"].items()}
        bound |= dict(zip(plan["outputs"], outputs, strict=True)) | self._contents
        # Torch's kernels run after a stop too, and must then leave the outputs as they are.
        gathered = {step[-1] for step in plan["steps"] if step[0] == "gather"}
        staged = {i: Copy(bound[i], torch.zeros_like(bound[i])) for i in gathered & bound.keys()}
        bound |= {i: copy.source for i, copy in staged.items()}
        starts = [torch.full(plan["buffers"][i][:1], x) for i, x in plan["flags"].items()]
        clear, (failed, *flags) = _make_flags(starts, device)
        buffers = allocate_buffers(
            plan, bound | dict(zip(plan["flags"], flags, strict=True)), device
        )

        addresses, steps = tuple(buffer.data_ptr() for buffer in buffers), list[Step]()
        for name, *detail in plan["steps"]:
            if name == "launch":
                steps.append(Launch(self._kernels[detail[0]], detail[1], addresses))
            elif name == "gather":
                steps.append(
                    TorchCall(functools.partial(gather, *(buffers[i] for i in detail)), failed)
                )
            else:
                operands, results = (view_buffers(buffers, side) for side in detail[1:])
                steps += self._bind_call(
                    self._on_device.operations[detail[0]], operands, results, failed, buffers
                )
        if len(plan["steps"]) > len(self._kernels):
            steps = [clear, *steps, StopIf(failed), *staged.values()]
        elif flags:
            steps = [clear, *steps]
        return steps, buffers

    def _bind_call(
        self,
        operation: Operation,
        operands: list[Tensor],
        results: list[Tensor],
        failed: Tensor,
        alive: list,
    ) -> list[Step]:
        graph, function = self._on_device, operation.function
        if has_traced_dtypes(graph, operation, [*operands, *results]):
            if isinstance(function, ScanOp):
                kernel = function.bind(operands, results)
                assert isinstance(kernel, CudaKernel)
                alive.append(kernel)
                return kernel.bound.steps
            if (write_into := find_out_variant(function)) is not None:
                tensors = dict(zip(operation.operands, operands, strict=True))
                args, kwargs = operation.substitute(tensors.__getitem__)
                return [
                    TorchCall(
                        functools.partial(write_into, *args, **kwargs, out=results[0]), failed
                    )
                ]
        safe = make_safe(function, failed)
        return [TorchCall(bind_torch_call(graph, operation, operands, results, safe), failed)]


class UnfusedCudaBackend(_DeviceBackend):
    """Runs a graph as torch's own kernels, which are still replayed without Python."""

    def __init__(self, graph: Graph, driver: Driver):
        super().__init__(graph, driver)
        check_calls(graph, graph.operations)
        self.reads = GraphInterpreter(graph).reads

    def describe(self) -> str:
        return f"no fused kernels: torch runs all {len(self.graph.operations)} operations"

    def _bind_steps(self, inputs: list[Tensor], outputs: list[Tensor]) -> tuple[list[Step], object]:
        graph, device = self.graph.to(self.driver.device), self.driver.device
        clear, (failed,) = _make_flags([], device)
        graph.operations = [
            each._replace(function=make_safe(each.function, failed)) for each in graph.operations
        ]
        inputs = [x if i in self.reads else x.to(device) for i, x in enumerate(inputs)]
        staged = list(map(torch.zeros_like, outputs))
        run = TorchCall(GraphInterpreter(graph).bind_raising(inputs, staged), failed)
        return [clear, run, StopIf(failed), *map(Copy, outputs, staged)], None


def _make_flags(starts: list[Tensor], device: torch.device) -> tuple[Copy, list[Tensor]]:
    """Return the copy that sets flags to `starts`, and the flags. One for failure comes first."""
    starts = [torch.zeros(1, dtype=torch.bool), *(start.float() for start in starts)]
    packed = PackedTensors(list(map(Layout.of, starts)), torch.device("cpu"))
    for tensor, start in zip(packed.tensors, starts, strict=True):
        tensor.copy_(start)
    clear = Copy(torch.zeros_like(packed.memory, device=device), packed.memory.to(device))
    return clear, packed.unpack(clear.target)
