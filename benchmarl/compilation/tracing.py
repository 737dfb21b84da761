"""Turn one call of a function on tensors into a `Graph`."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarl.compilation import masks
from benchmarl.compilation.branches import Branch, maskable_body
from benchmarl.compilation.graph import Graph, Layout
from benchmarl.compilation.recorder import Recorder, Scalar, Untraceable, calling_line

# These hand a tensor's content to Python without passing torch's dispatcher.
_LEAKS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}


class Tracer(TorchFunctionMode):
    """Rewrites, at Python's level, what would otherwise depend on the data.

    `python_state` returns a comparable picture of the objects that the traced code
    works on. Without it, no `if` is masked: each becomes a guard.
    """

    def __init__(self, recorder: Recorder):
        super().__init__()
        self.recorder = recorder
        self.python_state: Callable[[], object] | None = None
        self._assumed: list[Tensor] | None = None
        self._branches: list[Branch] = []
        recorder.conditions = self.open_conditions

    @contextlib.contextmanager
    def assuming_true(self) -> Iterator[list[Tensor]]:
        """Take every test of a tensor as true. The caller must apply the listed tests."""
        self._assumed = []
        try:
            yield self._assumed
        finally:
            self._assumed = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LEAKS:
            raise Untraceable(f"{calling_line()} reads a tensor with {func.__name__}()")
        if func is Tensor.__bool__ and self._take_branch(args[0], sys._getframe(1)):
            return True
        if func is Tensor.__getitem__ and masks.is_mask(args[1]):
            return masks.Selection(args[0].clone(), args[1])
        if func is Tensor.__setitem__ and masks.is_mask(args[1]):
            return masks.assign(*args)
        return func(*args, **(kwargs or {}))

    def open_conditions(self) -> list[Tensor]:
        """The tests of the masked `if`s that the running line is under."""
        while self._branches and not self._branches[-1].is_running():
            branch = self._branches.pop()
            if self.python_state is None or self.python_state() != branch.python_state:
                name = Path(branch.frame.f_code.co_filename).name
                raise Untraceable(
                    f"{name}:{branch.lines.start} sets an attribute under a tensor's `if`"
                )
        return [branch.condition for branch in self._branches]

    def _take_branch(self, test: Tensor, frame: FrameType) -> bool:
        if self._assumed is not None:
            self._assumed.append(test.reshape(()).bool())
            return True
        if self.python_state is None or (lines := maskable_body(frame)) is None:
            return False
        condition = test.reshape(()).bool().clone()
        self._branches.append(Branch(frame, lines, condition, self.python_state()))
        return True


Traceable = Callable[[Tracer, list[Tensor]], Sequence[Tensor]]


def trace(function: Traceable, arguments: Sequence[Tensor], decisions: dict[str, Scalar]) -> Graph:
    """Record `function(tracer, arguments)`, leaving tensors and random streams as they were.

    The function gets copies of the arguments, and may write into them.
    """
    examples = [tensor.detach().contiguous().clone() for tensor in arguments]
    recorder = Recorder(examples, decisions)
    streams = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), recorder, Tracer(recorder) as tracer:
            results = function(tracer, [example.clone() for example in examples])
            outputs = [t.detach().clone(memory_format=torch.contiguous_format) for t in results]
        if pickle.dumps(streams) != pickle.dumps((random.getstate(), np.random.get_state())):
            raise Untraceable("it draws from Python's or NumPy's random stream")
    except Untraceable:
        raise
    except Exception as error:
        # If the fault is the code's own, the plain path raises it again.
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Untraceable(
            f"{Path(place.filename).name}:{place.lineno} raised {type(error).__name__} "
            f"while it was traced: {str(error).partition(chr(10))[0]}"
        ) from error
    finally:
        random.setstate(streams[0])
        np.random.set_state(streams[1])
        wrote_outside = recorder.undo_writes()
    if wrote_outside:
        raise Untraceable("it writes into a module's buffers or another outside tensor")

    with torch.random.fork_rng(devices=[]):
        noise = [draw() for draw in recorder.draws]
    inputs = {
        f"{kind}{i}": Layout.of(tensor)
        for kind, tensors in (("a", examples), ("c", recorder.captured), ("r", noise))
        for i, tensor in enumerate(tensors)
    }
    guards = ", ".join(recorder.guards.values()) or "torch.full([], True)"
    body = [*recorder.lines, f"return (*{recorder.text(outputs)}, torch.stack([{guards}]))"]
    return Graph(
        source=f"def forward({', '.join(inputs)}):\n    " + "\n    ".join(body) + "\n",
        layouts=list(inputs.values()),
        captured=recorder.captured,
        draws=recorder.draws,
        guard_lines=[site.partition("#")[0] for site in recorder.guards],
    )
