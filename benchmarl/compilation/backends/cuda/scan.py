"""Running a loop over time on a GPU, as the steps of each time in turn."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from benchmarl.compilation.backends.cuda.backend import CudaBackend, UnfusedCudaBackend
from benchmarl.compilation.backends.cuda.routine import CudaKernel, RoutineMaker
from benchmarl.compilation.backends.cuda.steps import BoundSteps, Step
from benchmarl.compilation.runtime.routine import Copy
from benchmarl.compilation.runtime.scan_op import BoundStep, ScanOp
from benchmarl.compilation.trace.unobserved import unobserved


class CudaScanOp(ScanOp):
    """A scan of one chunk, whose steps become a part of the CUDA graph around it."""

    __call__ = unobserved(ScanOp.__call__)  # A trace calls this, and need not watch the driver.

    def bind(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> CudaKernel:
        ((_, body),) = self.chunks
        step = BoundStep(self, body, operands)
        assert isinstance(body, CudaBackend | UnfusedCudaBackend)
        assert isinstance(step.kernel, CudaKernel)
        series = operands[self.n_parts : self.n_parts + self.n_inputs]
        steps: list[Step] = [*map(Copy, step.state, operands)]
        for time in self.times:
            steps += map(Copy, step.inputs, (each[time] for each in series))
            steps += step.kernel.bound.steps
            steps += map(Copy, (each[time] for each in results), step.outputs)
            steps += map(Copy, step.state, step.next_state)
        # On its own, a scan is called only while it is traced.
        maker = RoutineMaker(body.driver, captures=False)
        return CudaKernel(BoundSteps(steps, [], [], alive=step), maker)
