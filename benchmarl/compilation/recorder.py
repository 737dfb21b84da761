"""Write down the tensor operations of one call as straight-line Python.

Nothing that a tensor holds is frozen. A tensor from outside becomes an input, a random
draw becomes an input, and a value that Python reads becomes a guard that the graph
checks on every call.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
Scalar = bool | int | float

# Compile time grows faster than the graph; past this it is many minutes.
MAX_OPERATIONS = 8000

_PLUMBING = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
# Random operations that take only the shape of their first argument.
_FILLS = {"normal_", "uniform_", "exponential_", "bernoulli_", "random_"}
_LIKES = {"rand_like", "randn_like", "randint_like"}


class Untraceable(Exception):
    """The code cannot be turned into a graph that always does the same."""


class Unavailable(Untraceable):
    """The code is not at fault: this machine or device cannot compile."""


def calling_line() -> str:
    """The innermost line on the stack that is neither torch's nor the tracer's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class Recorder(TorchDispatchMode):
    """Runs each operation, and appends it to `lines`.

    `decisions` holds, by line of code, what Python read from tensors. Those that are
    given are replayed, so that tracing again from another state gives the same graph.
    """

    def __init__(self, arguments: Sequence[Tensor], decisions: dict[str, Scalar]):
        super().__init__()
        self.lines: list[str] = []
        self.decisions = decisions
        self.captured: list[Tensor] = []
        self.draws: list[Callable[[], Tensor]] = []
        self.guards: dict[str, str] = {}
        # Asked before each operation: the conditions under which its writes count.
        self.conditions: Callable[[], list[Tensor]] = list
        self._names = {id(tensor): f"a{i}" for i, tensor in enumerate(arguments)}
        self._alive = list(arguments)  # An id is unique only while its tensor lives.
        self._own_memory = {_memory(tensor) for tensor in arguments}
        self._outside_memory: set[int] = set()
        self._backups: list[tuple[Tensor, int]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise every operation pays for switching Dynamo off.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(self.lines) > MAX_OPERATIONS:
            raise Untraceable(f"it has more than {MAX_OPERATIONS:,} operations")
        if func is aten._local_scalar_dense.default:
            return self._guard(args[0])
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._draw(func, args, kwargs)
        if func.namespace != "aten" or _depends_on_values(func, args):
            raise Untraceable(f"{calling_line()} calls {func}, which has no fixed graph")

        words = [self.text(value) for value in args]
        words += [f"{key}={self.text(value)}" for key, value in kwargs.items()]
        conditions = self.conditions()
        if not (conditions and func._schema.is_mutable):
            conditions = []
        elif "out" in kwargs or not isinstance(args[0], Tensor):
            raise Untraceable(f"{calling_line()} calls {func} under a tensor's `if`")
        else:
            self.lines.append(f"before = {words[0]}.clone()")
        result = func(*args, **kwargs)
        self._assign(result, f"{func}({', '.join(words)})")
        for condition in conditions:
            kept = f"torch.where({self.text(condition)}, {words[0]}, before)"
            self.lines.append(f"{words[0]}.copy_({kept})")
        return result

    def text(self, value: Any) -> str:
        """`value` as an expression of the recorded source."""
        if isinstance(value, Tensor):
            return self._names.get(id(value)) or self._capture(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if isinstance(
            value, Scalar | str | torch.dtype | torch.layout | torch.memory_format | None
        ):
            return repr(value)
        raise Untraceable(f"{calling_line()} passes a {type(value).__name__} to torch")

    def undo_writes(self) -> bool:
        """Put back the outside tensors that the call changed; whether there were any."""
        changed = False
        for tensor, (backup, version) in zip(self.captured, self._backups, strict=True):
            # Batch norm writes its statistics without raising their version.
            if tensor._version != version or not torch.allclose(tensor, backup, 0, 0, True):
                tensor.data.copy_(backup)
                changed = True
        return changed

    def _capture(self, tensor: Tensor) -> str:
        if tensor.numel() and _memory(tensor) in self._own_memory:
            raise Untraceable(f"{calling_line()} uses a tensor made behind torch's back")
        self._names[id(tensor)] = name = f"c{len(self.captured)}"
        self.captured.append(tensor)
        self._outside_memory.add(_memory(tensor))
        self._backups.append((tensor.detach().clone(), tensor._version))
        return name

    def _literal(self, tensor: Tensor) -> Tensor:
        """The result of `torch.tensor(...)`."""
        if tensor.ndim == 0:
            self._assign(tensor, f"torch.full([], {tensor.item()!r}, dtype={tensor.dtype})")
        else:
            self._assign(tensor, f"{self.text(tensor.clone())}.clone()")
        return tensor

    def _assign(self, result: Any, expression: str) -> None:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        several = isinstance(result, list | tuple)
        for i, tensor in enumerate(result if several else [result]):
            if isinstance(tensor, Tensor):
                self._names[id(tensor)] = f"{name}[{i}]" if several else name
                self._alive.append(tensor)
                if _memory(tensor) not in self._outside_memory:
                    self._own_memory.add(_memory(tensor))

    def _guard(self, tensor: Tensor) -> Scalar:
        line = calling_line()
        site = f"{line}#{sum(site.startswith(line + '#') for site in self.guards)}"
        value = self.decisions.setdefault(site, tensor.item())
        self.guards[site] = name = f"g{len(self.guards)}"
        self.lines.append(f"{name} = ({self.text(tensor)} == {self.text(value)}).reshape(())")
        return value

    def _draw(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        name = func.overloadpacket.__name__
        rest = [*args[1:], *kwargs.values()]
        if kwargs.get("generator") is None:
            # The first two use the random stream exactly as torch's own kernels do.
            if func is aten.normal.Tensor_Tensor:
                with self:
                    mean, deviation = torch.broadcast_tensors(*args)
                    return mean.new_empty(mean.shape).normal_() * deviation + mean
            if func is aten.multinomial.default and args[1] == 1:
                with self:
                    race = args[0] / torch.empty_like(args[0]).exponential_()
                    return race.argmax(-1, keepdim=True)
            if not any(isinstance(value, Tensor) for value in rest):
                if name in _FILLS | _LIKES:
                    args, target = (torch.empty_like(args[0]), *args[1:]), args[0]
                    noise = self._hoist(functools.partial(func, *args, **kwargs))
                    with self:
                        return target.copy_(noise) if name in _FILLS else noise.clone()
                if not isinstance(args[0], Tensor):
                    noise = self._hoist(functools.partial(func, *args, **kwargs))
                    with self:
                        return noise.clone()
        raise Untraceable(f"{calling_line()} draws with {func}")

    def _hoist(self, draw: Callable[[], Tensor]) -> Tensor:
        noise = draw()
        self._names[id(noise)] = f"r{len(self.draws)}"
        self._alive.append(noise)
        self.draws.append(draw)
        return noise


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _depends_on_values(func: Any, args: Any) -> bool:
    """Whether the result's shape, or a Python value, follows from a tensor's content."""
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*func.tags})
