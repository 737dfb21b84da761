"""Running a compiled graph on tensors at fixed addresses, once or in a routine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import Graph, Layout, find_instances
from benchmarl.compilation.ir.indices import require_valid_arguments
from benchmarl.compilation.runtime.lockstep import run_passes
from benchmarl.compilation.runtime.noise import Noise, RandomInputs
from benchmarl.compilation.runtime.routine import (
    Action,
    Kernel,
    Routine,
    Run,
    StopUnless,
)
from benchmarl.gpu_memory import is_out_of_gpu_memory

_KERNEL_FAILURE = "an operation failed, or met an integer of 2**24 or more"


class Backend(Protocol):
    """A compiled graph, which can be bound to tensors any number of times."""

    graph: Graph
    reads: Collection[int]  # The indices of the graph's inputs that the kernel needs.

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Kernel:
        """Return a kernel that reads `inputs` and writes `outputs` whenever it is called."""

    def make_routine(self, actions: Sequence[Action]) -> Routine:
        """Return the fastest way that this back end has to repeat `actions`."""

    def can_overwrite(self, input_index: int, result_index: int) -> bool:
        """Return whether `bind` may get one contiguous tensor as this input and this result."""

    def describe(self) -> str:
        """Say how the graph is executed, for `BENCHMARL_DEBUG=plan`."""


class GraphInterpreter:
    """The back end in which torch runs the operations one by one, with eager rounding."""

    def __init__(self, graph: Graph):
        self.graph = graph
        copies = {op.results[0]: op.args[0] for op in graph.operations[: len(graph.arguments)]}
        # A trace begins by copying each argument.
        used = {v for op in graph.operations[len(copies) :] for v in op.operands} | {*graph.results}
        used |= {copies[value] for value in used & copies.keys()}
        self.reads: Collection[int] = [i for i, value in enumerate(graph.inputs) if value in used]

    def can_overwrite(self, input_index: int, result_index: int) -> bool:
        return False

    def describe(self) -> str:
        return f"no fused loops: torch runs all {len(self.graph.operations)} operations one by one"

    def make_routine(self, actions: Sequence[Action]) -> Routine:
        return Routine(actions)

    def bind_raising(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Callable[[], None]:
        """Return a function that runs the graph, and lets the operations' errors through."""
        graph, last_uses = self.graph, self.graph.find_last_uses()
        is_on_gpu = any(layout.device.type != "cpu" for layout in graph.layouts)

        @torch.no_grad()
        def run() -> None:
            tensors = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
            for operation, unneeded in zip(graph.operations, last_uses, strict=True):
                args, kwargs = operation.substitute(tensors.__getitem__)
                if is_on_gpu:
                    require_valid_arguments(operation.function, args, kwargs)
                results = find_instances(Tensor, operation.function(*args, **kwargs))
                tensors.update(zip(operation.results, results, strict=True))
                for value in unneeded:
                    del tensors[value]
            for output, value in zip(outputs, graph.results, strict=True):
                output.copy_(tensors[value])

        return run

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Kernel:
        run = self.bind_raising(inputs, outputs)

        def kernel() -> bool:
            try:
                run()
            except (IndexError, RuntimeError) as error:
                if is_out_of_gpu_memory(error):
                    raise
                # Either a guard has failed earlier, or the eager code will raise this too.
                return False
            return True

        return kernel


class PackedTensors:
    """Contiguous tensors that lie side by side in `memory`, so that one copy moves them all."""

    def __init__(self, layouts: Sequence[Layout], device: torch.device):
        self._layouts = layouts
        self._slices: list[slice] = []
        end = 0
        for layout in layouts:
            self._slices.append(
                slice(end, end + torch.Size(layout.shape).numel() * layout.dtype.itemsize)
            )
            end = -(-self._slices[-1].stop // 16) * 16
        self.memory = torch.zeros(end, dtype=torch.uint8, device=device)
        self.tensors = self.unpack(self.memory)

    def unpack(self, memory: Tensor) -> list[Tensor]:
        """Return views of the tensors in a copy of `self.memory`, or in a stack of copies."""
        return [
            memory[..., index].view(layout.dtype).view((*memory.shape[:-1], *layout.shape))
            for index, layout in zip(self._slices, self._layouts, strict=True)
        ]


class Program:
    """A back end bound to its tensors. Fill `arguments`, call `run`, and read `results`.

    Args:
        backend: The compiled graph.
        arguments: Contiguous tensors to read the arguments from. By default they are allocated.
        results: Contiguous tensors to write the results to. By default they are allocated.
        noise: Fills the random inputs. By default torch draws them.

    Attributes:
        reads: The indices of the arguments that the graph reads. The others need not be filled.
        guards: Whether each of the graph's guards held in the last call.
    """

    def __init__(
        self,
        backend: Backend,
        arguments: Sequence[Tensor] | None = None,
        results: Sequence[Tensor] | None = None,
        noise: RandomInputs | None = None,
    ):
        self.backend = backend
        self.graph = graph = backend.graph
        layouts = graph.layouts
        if arguments is None:
            arguments = [layouts[value].zeros() for value in graph.arguments]
        if results is None:
            results = [layouts[value].zeros() for value in graph.results[:-1]]
        self.arguments, self.results = list(arguments), list(results)
        self.reads = [index for index in backend.reads if index < len(arguments)]
        self.guards = layouts[graph.results[-1]].zeros()
        self.failure = _KERNEL_FAILURE  # The reason for the most recent failure of `run`.
        self.noise: RandomInputs = noise or Noise(graph)
        self._passes_ahead = self.noise.capacity
        # An alias keeps the memory alive, even if the tensor's `.data` is replaced.
        captured = [tensor.detach() for tensor in graph.captured.values()]
        inputs = [*arguments, *captured, *self.noise.tensors]
        self.kernel = backend.bind(inputs, [*results, self.guards])
        self._run, self._check = Run(self.kernel), StopUnless(self.guards)

    def run(self) -> bool:
        """Run the graph, and return whether it succeeded with all of its guards holding.

        After a failure the arguments and the random state are unchanged, and the caller has to run
        the eager code.
        """
        restore_rng = self.noise.save_rng()
        self.noise.draw()
        has_run = self.kernel()
        if has_run and all(self.guards.tolist()):
            return True
        # The eager call must get the same noise. New noise would bias it against this branch.
        restore_rng()
        self._record_failure(has_run)
        return False

    def make_routine(self, before: Sequence[Action], after: Sequence[Action]) -> Routine:
        """Return a routine for `repeat`: `before`, the graph, and `after` if its guards hold."""
        call: list[Action] = [*self.noise.read_actions, self._run, self._check]
        return self.backend.make_routine([*before, *call, *after])

    def repeat(self, routine: Routine, first: int, end: int) -> tuple[int, Action | None]:
        """Do the passes of `routine` from `first` up to `end`, or until one of them stops it.

        The random state is left as that many calls of `run` would leave it.

        Returns:
            The number after that of the last pass in which the graph succeeded, and the action of
            `after` that has stopped this pass. If the graph failed, the action is None, the number
            is below `end`, and `failure` says why.
        """
        while first < end:
            last = min(first + self._passes_ahead, end)
            restore_rng = self.noise.save_rng()
            self.noise.draw_ahead(first, last)
            if (stop := run_passes(routine, first, last)) is None:
                first = last
                self._passes_ahead = min(2 * self._passes_ahead, self.noise.capacity)
                continue
            has_failed = stop.action is self._run or stop.action is self._check
            reached = stop.pass_number + (not has_failed)
            if reached < last:
                restore_rng()
                self.noise.draw_ahead(first, reached)
                # Where stops are frequent, this wastes fewer draws.
                self._passes_ahead = max(reached - first, 1)
            if has_failed:
                self._record_failure(has_run=stop.action is self._check)
            return reached, None if has_failed else stop.action
        return end, None

    def _record_failure(self, has_run: bool) -> None:
        messages = self.graph.guard_messages
        self.failure = messages[self.guards.tolist().index(False)] if has_run else _KERNEL_FAILURE
