"""The graph operation that stands for a whole loop over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from benchmarl.compilation.runtime.program import Backend
from benchmarl.compilation.runtime.routine import (
    Action,
    Copy,
    Kernel,
    ReadRow,
    Routine,
    Run,
    WriteRow,
)


class Chunk(NamedTuple):
    """Some rows of a scan's batch, and the step that was compiled for that many rows."""

    rows: slice
    body: Backend


class ScanOp:
    """Runs a compiled step once for each time step.

    The step's graph takes the state, the inputs at that time and the weights. It returns the next
    state, followed by its outputs. The operation takes the initial state, the inputs at all times
    and the weights, and returns the outputs at all times.

    Args:
        chunks: The rows of the batch, in parts that are independent of one another.
        n_parts: The number of tensors in the state.
        n_inputs: The number of inputs at each time step.
        times: The time steps, in the order in which they are taken.
    """

    def __init__(self, chunks: Sequence[Chunk], n_parts: int, n_inputs: int, times: range):
        self.chunks, self.n_parts, self.n_inputs, self.times = chunks, n_parts, n_inputs, times
        self.bodies = list(dict.fromkeys(chunk.body for chunk in chunks))

    def __repr__(self) -> str:
        digests = "+".join(body.graph.digest for body in self.bodies)
        return f"scan({digests}, {self.n_parts}, {self.n_inputs}, {self.times})"

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        graph, size = self.bodies[0].graph, (len(self.times), self.chunks[-1].rows.stop)
        results = [
            operands[0].new_empty((*size, *layout.shape[1:]), dtype=layout.dtype)
            for layout in (graph.layouts[value] for value in graph.results[self.n_parts : -1])
        ]
        if not self.bind([operand.contiguous() for operand in operands], results)():
            raise RuntimeError("a recurrent step failed")
        return results

    def bind(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Kernel:
        """Return a kernel that runs the loop on these contiguous tensors."""
        steps = {body: BoundStep(self, body, operands) for body in self.bodies}
        loops: list[tuple[Routine, Routine]] = []
        for rows, body in self.chunks:
            step = steps[body]
            start = list(map(Copy, step.state, (initial[rows] for initial in operands)))
            advance: list[Action] = [
                *map(ReadRow, step.inputs, (each[:, rows] for each in operands[self.n_parts :])),
                Run(step.kernel),
                *map(WriteRow, (each[:, rows] for each in results), step.outputs),
                *map(Copy, step.state, step.next_state),
            ]
            loops.append((body.make_routine(start), body.make_routine(advance)))
        return lambda: (
            not any(
                start.run(0, 1) or any(advance.run(time, time + 1) for time in self.times)
                for start, advance in loops
            )
        )


class BoundStep:
    """A scan's step, bound to the scan's weights and otherwise to tensors of its own."""

    def __init__(self, scan: ScanOp, body: Backend, operands: Sequence[Tensor]):
        graph, n_parts, n_per_step = body.graph, scan.n_parts, scan.n_parts + scan.n_inputs
        arguments = [graph.layouts[value].zeros() for value in graph.arguments[:n_per_step]]
        results = [graph.layouts[value].zeros() for value in graph.results]
        self.kernel = body.bind([*arguments, *operands[n_per_step:]], results)
        self.state, self.inputs = arguments[:n_parts], arguments[n_parts:]
        self.next_state, self.outputs = results[:n_parts], results[n_parts:-1]
