"""Tracing one call of a function on tensors into a `Graph`."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarl.compilation.ir.graph import Graph, GraphBreak, PythonStateChange
from benchmarl.compilation.trace import masked_indexing
from benchmarl.compilation.trace.dispatch_recorder import DispatchRecorder, Scalar, locate_caller
from benchmarl.compilation.trace.if_conversion import Branch, find_maskable_body
from benchmarl.rng import local_seed
from benchmarl.torch_internals import set_tensor_data

# These hand a tensor's values to Python without going through torch's dispatcher.
_LEAKS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
# `tolist()` is allowed up to this length, with a guard on each number.
_SHORT_LIST = 4


class Tracer(TorchFunctionMode):
    """Rewrites data-dependent Python constructs, such as boolean masks and `if`, while tracing.

    Attributes:
        recorder: Records the operations that reach torch's dispatcher.
        python_state: Returns a comparable description of the objects that the traced code works on.
            Without it, no `if` on a tensor is converted to masked writes, and each becomes a guard.
    """

    def __init__(self, recorder: DispatchRecorder):
        super().__init__()
        self.recorder = recorder
        self.python_state: Callable[[], object] | None = None
        self._assumed: dict[CodeType, list[Tensor]] = {}
        self._branches: list[Branch] = []
        recorder.conditions = self.find_open_conditions

    @contextlib.contextmanager
    def assume_true(self, code: CodeType) -> Iterator[list[Tensor]]:
        """Treat every `if` on a tensor in `code` as true, and yield the list of their conditions.

        The caller has to apply those conditions itself.
        """
        try:
            yield self._assumed.setdefault(code, [])
        finally:
            del self._assumed[code]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist and args[0].ndim == 1 and len(args[0]) <= _SHORT_LIST:
            return [number.item() for number in args[0]]
        if func in _LEAKS:
            raise GraphBreak(f"{locate_caller()} reads a tensor with {func.__name__}()")
        if func == set_tensor_data:
            raise GraphBreak(f"{locate_caller()} assigns to a tensor's .data")
        if func is Tensor.__bool__ and self._take_branch(args[0], sys._getframe(1)):
            return True
        if func in (Tensor.__getitem__, Tensor.__setitem__) and masked_indexing.has_mask(args[1]):
            selection = masked_indexing.MaskedSelection.of(args[0], args[1], self.recorder)
            return selection.copy() if func is Tensor.__getitem__ else selection.assign(args[2])
        return func(*args, **(kwargs or {}))

    def find_open_conditions(self) -> list[Tensor]:
        """Return the conditions of the converted `if` statements around the running line."""
        while self._branches and not self._branches[-1].is_running():
            branch = self._branches.pop()
            if self.python_state is None or self.python_state() != branch.python_state:
                name = Path(branch.frame.f_code.co_filename).name
                raise GraphBreak(
                    f"{name}:{branch.lines.start} sets an attribute under a tensor's `if`"
                )
        return [branch.condition for branch in self._branches]

    def _take_branch(self, test: Tensor, frame: FrameType) -> bool:
        """Enter the body of the `if` that `frame` is testing, if no guard is needed for that."""
        if frame.f_code in self._assumed:
            self._assumed[frame.f_code].append(test.reshape(()).bool())
            return True
        if self.python_state is None or (lines := find_maskable_body(frame)) is None:
            return False
        condition = test.reshape(()).bool().clone()
        self._branches.append(Branch(frame, lines, condition, self.python_state()))
        return True


Traceable = Callable[[Tracer, list[Tensor]], Sequence[Tensor]]


def trace(
    function: Traceable,
    arguments: Sequence[Tensor],
    specialized_values: dict[str, Scalar],
    batch_size: int = 1,
    *,
    may_write_outside: bool = False,
) -> Graph:
    """Record `function(tracer, arguments)`, and leave tensors and random states as they were.

    Args:
        function: Receives copies of the arguments, which it may mutate, and returns tensors.
        arguments: Example inputs.
        specialized_values: What Python is to read from tensors, by source line. See
            `DispatchRecorder`.
        batch_size: The number of environments or samples in the arguments.
        may_write_outside: Whether the call may mutate tensors that are not its arguments. The graph
            then mutates those inputs, which the caller has to deal with.

    Raises:
        GraphBreak: If the call cannot be represented as a graph, or raises an exception.
    """
    examples = [tensor.detach().contiguous().clone() for tensor in arguments]
    recorder = DispatchRecorder(examples, specialized_values)
    rng_states = _serialize_python_rngs()
    try:
        with local_seed(), recorder, Tracer(recorder) as tracer:
            results = function(tracer, [example.clone() for example in examples])
            guards = [test.reshape(()).to(examples[0].device) for _, test in recorder.guards]
            guards_held = torch.stack(guards or [examples[0].new_ones((), dtype=torch.bool)])
            if rng_states != _serialize_python_rngs():
                raise PythonStateChange("it draws from Python's or NumPy's random stream")
        outputs = [recorder.value_of(tensor) for tensor in (*results, guards_held)]
    except GraphBreak:
        raise
    except Exception as error:
        # If the code itself is at fault, the eager call raises the error again.
        origin = traceback.extract_tb(error.__traceback__)[-1]
        raise GraphBreak(
            f"{Path(origin.filename).name}:{origin.lineno} raised {type(error).__name__} "
            f"while it was traced: {str(error).partition(chr(10))[0]}"
        ) from error
    finally:
        wrote_outside = recorder.undo_writes()
    if wrote_outside and not may_write_outside:
        raise GraphBreak("it writes into a module's buffer or another tensor that is not its input")

    return Graph(
        operations=recorder.operations,
        layouts=recorder.layouts,
        arguments=recorder.arguments,
        captured=recorder.captured,
        random_inputs=recorder.random_inputs,
        constants=recorder.constants,
        results=outputs,
        guard_lines=[line for line, _ in recorder.guards],
        batch_size=batch_size,
    )


def _serialize_python_rngs() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
