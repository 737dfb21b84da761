"""Tracing one call of a function on tensors into a `Graph`."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarl.compilation.ir.graph import (
    Graph,
    GraphBreak,
    PythonStateChange,
    TraceAgain,
    find_instances,
)
from benchmarl.compilation.trace.dispatch_recorder import Condition, DispatchRecorder, Scalar
from benchmarl.compilation.trace.if_conversion import Branch, find_maskable_body
from benchmarl.compilation.trace.loop_exits import LoopExit, find_loop_exit
from benchmarl.compilation.trace.loop_unrolling import UnrolledLoop, name_loop
from benchmarl.compilation.trace.masked_indexing import (
    MaskedIndexer,
    Selection,
    VaryingSize,
    break_graph,
    has_mask,
)
from benchmarl.compilation.trace.masked_operations import call_with_selections
from benchmarl.compilation.trace.source_lines import locate_caller, locate_error
from benchmarl.gpu_memory import is_out_of_gpu_memory
from benchmarl.rng import local_seed
from benchmarl.torch_internals import DisableTorchDispatch, is_dispatch_excluded, set_tensor_data

# These hand a tensor's values to Python without going through torch's dispatcher.
_LEAKS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
# These copy the numbers of any tensors in a list, which the dispatcher does not see either.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_SCALAR_READS = {Tensor.__bool__, Tensor.__float__, Tensor.__index__, Tensor.__int__, Tensor.item}
# `tolist()` is allowed up to this length, with a guard on each number.
_SHORT_LIST = 4


class Tracer(TorchFunctionMode):
    """Rewrites data-dependent Python constructs, such as masks, `if` and `while`, in a trace.

    Attributes:
        recorder: Records the operations that reach torch's dispatcher.
        python_state: Returns a comparable description of the objects that the traced code works on.
            Without it, no `if` or loop on a tensor is converted, and each test becomes a guard.
    """

    def __init__(self, recorder: DispatchRecorder):
        super().__init__()
        self.recorder = recorder
        self.python_state: Callable[[], object] | None = None
        self._assumed: dict[CodeType, list[Tensor]] = {}
        self._blocks: list[Branch | UnrolledLoop] = []  # Those that are running, outermost first.
        self._loop_numbers = itertools.count()
        self._indexer = MaskedIndexer(recorder)
        recorder.conditions = self.find_open_conditions
        recorder.keeps_tensors = lambda: self.python_state is not None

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
        try:
            return self._call(func, types, args, kwargs or {}, caller=sys._getframe(1))
        except GraphBreak as error:
            self.recorder.error = self.recorder.error or error
            raise

    def _call(self, func: Any, types: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        if Selection in types or VaryingSize in types or _makes_selection(func, args, kwargs):
            return call_with_selections(self._indexer, func, args, kwargs)
        if self._indexer.adds_size_comparisons(func, args):
            break_graph()
        if func is Tensor.tolist and args[0].ndim == 1 and len(args[0]) <= _SHORT_LIST:
            return [number.item() for number in args[0]]
        if func in _CONSTRUCTORS and (built := _stack_tensors(func, args, kwargs)) is not None:
            return built
        if (func in _SCALAR_READS and is_dispatch_excluded()) or (
            func in _INDEXING and _has_tensor_in_list(args[1])
        ):
            raise GraphBreak(f"{locate_caller()} copies numbers from a list of tensors")
        if func in _LEAKS:
            raise GraphBreak(f"{locate_caller()} reads a tensor with {func.__name__}()")
        if func == set_tensor_data:
            raise GraphBreak(f"{locate_caller()} assigns to a tensor's .data")
        if func is Tensor.__bool__ and (truth := self._convert(args[0], caller)) is not None:
            return truth
        return func(*args, **kwargs)

    def find_open_conditions(self) -> list[Condition]:
        """Return the conditions of the converted statements around the running line."""
        while self._blocks and not self._blocks[-1].is_running():
            block = self._blocks.pop()
            if isinstance(block, UnrolledLoop):
                block.handle_other_exit()
            line = f"{Path(block.frame.f_code.co_filename).name}:{block.lines.start}"
            if self.python_state is None or self.python_state() != block.python_state:
                raise GraphBreak(f"{line} sets an attribute under a tensor's `if`")
            if block.changes_variables:
                raise GraphBreak(f"{line} changes a Python object under a tensor's `if`")
        return [block.condition for block in self._blocks if block.condition is not None]

    def check_for_retry(self) -> None:
        """Raise `TraceAgain` if the trace is void, or has failed in a loop's added rounds."""
        if self.recorder.retry is not None:
            raise self.recorder.retry
        for block in reversed(self._blocks):
            if isinstance(block, UnrolledLoop) and block.is_new:
                block.give_up()

    def _convert(self, test: Tensor, frame: FrameType) -> bool | None:
        """Return the truth value to give to `frame`, or None if the test needs a guard."""
        if frame.f_code in self._assumed:
            self._assumed[frame.f_code].append(test.reshape(()).bool())
            return True
        if self.python_state is None:
            return None
        if (loop_exit := find_loop_exit(frame)) is not None:
            return self._unroll(test, frame, loop_exit, self.python_state)
        if (lines := find_maskable_body(frame)) is None:
            return None
        condition = self.recorder.make_condition(test.reshape(()).bool().clone())
        self._blocks.append(Branch(frame, lines, condition, self.python_state()))
        return True

    def _unroll(
        self,
        test: Tensor,
        frame: FrameType,
        loop_exit: LoopExit,
        python_state: Callable[[], object],
    ) -> bool | None:
        """Do what `_convert` does, for a test that could end a loop."""
        if self.recorder.specialized_values.get(name_loop(frame, loop_exit)) == 0:
            return None
        stays = test.reshape(()).bool()
        stays = stays if loop_exit.stays_if else ~stays
        self.find_open_conditions()
        loop = self._blocks[-1] if self._blocks else None
        if not (isinstance(loop, UnrolledLoop) and loop.is_tested_by(frame, loop_exit)):
            number = next(self._loop_numbers)
            loop = UnrolledLoop(frame, loop_exit, number, self.recorder, python_state())
            self._blocks.append(loop)
        if loop.should_continue(stays, loop_exit):
            return loop_exit.stays_if
        self._blocks.pop()
        loop.finish(python_state())
        return not loop_exit.stays_if


def _stack_tensors(constructor: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Make a call such as `torch.tensor([x[0], 1])` of operations, if its list holds a tensor."""
    position = int(constructor is Tensor.new_tensor)
    data = args[position] if len(args) > position else kwargs.get("data", kwargs.get("obj"))
    if isinstance(data, Tensor) or not find_instances(Tensor, data):
        return None
    with DisableTorchDispatch():
        like = constructor(*args, **kwargs)

    def flatten(item: Any) -> list[Tensor]:
        if isinstance(item, list | tuple):
            return [part for each in item for part in flatten(each)]
        return [torch.as_tensor(item, dtype=like.dtype, device=like.device).detach().reshape(-1)]

    return torch.cat(flatten(data)).view(like.shape).requires_grad_(like.requires_grad)


def _has_tensor_in_list(index: Any) -> bool:
    parts = index if isinstance(index, tuple | list) else ()
    return any(isinstance(x, list | tuple) and find_instances(Tensor, x) for x in parts)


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
        TraceAgain: If a loop could not be unrolled. `specialized_values` then says so.
    """
    examples = [tensor.detach().contiguous().clone() for tensor in arguments]
    recorder = DispatchRecorder(examples, specialized_values)
    rng_states = _serialize_python_rngs()
    try:
        with local_seed(), recorder, Tracer(recorder) as tracer, _discard_if_void(tracer):
            results = function(tracer, [example.clone() for example in examples])
            devices = (each.device for each in recorder.layouts if each.device.type != "cpu")
            device = next(devices, examples[0].device)
            guards = [test.reshape(()).to(device) for _, test in recorder.guards]
            guards = guards or [examples[0].new_ones((), dtype=torch.bool, device=device)]
            guards_held = torch.stack(guards)
            if rng_states != _serialize_python_rngs():
                raise PythonStateChange("it draws from Python's or NumPy's random stream")
        outputs = [recorder.value_of(tensor) for tensor in (*results, guards_held)]
    except (GraphBreak, TraceAgain):
        raise
    except Exception as error:
        if is_out_of_gpu_memory(error):
            raise
        # If the code itself is at fault, the eager call raises the error again.
        summary = str(error).partition("\n")[0]
        raise GraphBreak(
            f"{locate_error(error)} raised {type(error).__name__} while it was traced: {summary}"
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
        guard_messages=[message for message, _ in recorder.guards],
        batch_size=batch_size,
        eager_draws=recorder.eager_draws,
    )


def _makes_selection(func: Any, args: Any, kwargs: Any) -> bool:
    """Return whether a call on ordinary tensors selects a number of rows that varies."""
    if func in _INDEXING:
        return has_mask(args[1])
    is_nonzero = (func is torch.where and not kwargs) or func in (torch.nonzero, Tensor.nonzero)
    return is_nonzero and len(args) == 1 and args[0].ndim == 1


@contextlib.contextmanager
def _discard_if_void(tracer: Tracer) -> Iterator[None]:
    """Raise on exit if the trace cannot be used, even if the traced code has caught the reason."""
    try:
        yield
    except Exception as error:
        if not is_out_of_gpu_memory(error):
            tracer.check_for_retry()
        raise
    tracer.check_for_retry()
    if tracer.recorder.error is not None:
        raise tracer.recorder.error


def _serialize_python_rngs() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
