"""The GPU back end, which uses CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import BackendUnavailable
from benchmarl.compilation.runtime.program import GraphInterpreter
from benchmarl.compilation.runtime.routine import Kernel


class CudaGraph(GraphInterpreter):
    """Captures the interpreter's kernels once, and then launches them all with one call."""

    def describe(self) -> str:
        return f"no fused loops: one CUDA graph replays {len(self.graph.operations)} operations"

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Kernel:
        # A replay would not repeat what the CPU computed during the capture.
        if any(not inputs[place].is_cuda for place in self.reads):
            raise BackendUnavailable("it reads tensors of both the CPU and the GPU")
        interpret = super().bind(inputs, outputs)
        captured, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(outputs[-1].device)
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        try:
            with torch.cuda.stream(stream):
                interpret()  # Libraries allocate in their first call, which a capture forbids.
                with torch.cuda.graph(captured, stream=stream):
                    if not interpret():
                        raise RuntimeError("an operation failed")
        except RuntimeError as error:
            raise BackendUnavailable(
                f"CUDA cannot capture it ({str(error).splitlines()[0]})"
            ) from error
        torch.cuda.current_stream(stream.device).wait_stream(stream)

        # The default argument keeps the captured tensors alive.
        def kernel(_alive: object = interpret) -> bool:
            captured.replay()
            return True

        return kernel
