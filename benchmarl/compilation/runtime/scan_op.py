"""The graph operation that stands for a whole loop over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from benchmarl.compilation.runtime.program import Backend
from benchmarl.compilation.runtime.routine import Action, Copy, Kernel, ReadRow, Run, WriteRow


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
        steps = {body: BoundStep(self, body, operands, results) for body in self.bodies}
        routines = [
            (
                body.make_routine(steps[body].start(rows)),
                body.make_routine(steps[body].advance(rows)),
            )
            for rows, body in self.chunks
        ]
        return lambda: (
            not any(
                start.run(0, 1) or any(advance.run(time, time + 1) for time in self.times)
                for start, advance in routines
            )
        )


class BoundStep:
    """A scan's step with tensors of its own, which can take one chunk of rows after another.

    Attributes:
        weights: Those of the scan's operands that every step receives.
        kernel: Takes one step.
    """

    def __init__(
        self, scan: ScanOp, body: Backend, operands: Sequence[Tensor], results: Sequence[Tensor]
    ):
        graph, n_parts, n_per_step = body.graph, scan.n_parts, scan.n_parts + scan.n_inputs
        arguments = [graph.layouts[value].zeros() for value in graph.arguments[:n_per_step]]
        returned = [graph.layouts[value].zeros() for value in graph.results]
        self.weights = operands[n_per_step:]
        self.kernel = body.bind([*arguments, *self.weights], returned)
        self._state, self._next_state = arguments[:n_parts], returned[:n_parts]
        self._initial = operands[:n_parts]
        read = (i for i in body.reads if n_parts <= i < n_per_step)
        self._inputs = [(arguments[i], operands[i]) for i in read]
        self._outputs = list(zip(results, returned[n_parts:-1], strict=True))

    def start(self, rows: slice) -> list[Action]:
        """Return the actions that load the initial state of these rows."""
        return list(map(Copy, self._state, (part[rows] for part in self._initial)))

    def advance(self, rows: slice) -> list[Action]:
        """Return the actions of one time step, whose number is that of the pass."""
        return [
            *(ReadRow(now, always[:, rows]) for now, always in self._inputs),
            Run(self.kernel),
            *(WriteRow(always[:, rows], now) for always, now in self._outputs),
            *map(Copy, self._state, self._next_state),
        ]
