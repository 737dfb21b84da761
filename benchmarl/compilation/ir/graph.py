"""A traced function, as a straight-line sequence of operations on numbered values.

The exceptions with which tracing and compiling can fail are defined here too.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarl.rng import RngState


class GraphBreak(Exception):
    """The code cannot be compiled faithfully, so it has to run eagerly from now on."""


class PythonStateChange(GraphBreak):
    """The code changes a Python value, or draws from a random generator that is not torch's."""


class SideEffect(GraphBreak):
    """The code was stopped before it did something that a graph can neither guard nor repeat."""


class GuardFailure(Exception):
    """This call does not match what was traced, so it has to run eagerly. Later calls may match."""


class TraceAgain(GuardFailure):
    """The trace tried a conversion that this code does not allow. The next trace will not."""


class BackendUnavailable(GraphBreak):
    """This machine or device cannot compile, although the code could be compiled elsewhere."""


class Layout(NamedTuple):
    """Everything that compiled code assumes about a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        """Return zeros of this shape and dtype. They are contiguous, whatever the strides are."""
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def count_span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """Return the number of elements in memory from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))


def view_memory(tensor: Tensor) -> Tensor:
    """Return the memory from a tensor's first element to its last, in one dimension."""
    return tensor.as_strided([count_span(tensor.shape, tensor.stride())], [1])


class Value(int):
    """The number of a tensor in its graph."""

    def __repr__(self) -> str:
        return f"v{int(self)}"


class Operation(NamedTuple):
    """One call in a graph. Its arguments hold a `Value` wherever the call had a tensor."""

    function: Any  # An ATen operator, or a callable whose `repr` identifies what it computes.
    args: list
    kwargs: dict[str, Any]
    results: list[Value]

    @property
    def operands(self) -> list[Value]:
        return find_instances(Value, [self.args, list(self.kwargs.values())])

    def substitute(self, lookup: Callable[[Value], Any]) -> tuple[list, dict[str, Any]]:
        """Return `args` and `kwargs`, with each value replaced by `lookup(value)`."""
        args, values = replace_instances(Value, [self.args, list(self.kwargs.values())], lookup)
        return args, dict(zip(self.kwargs, values, strict=True))


class RandomInput(NamedTuple):
    """Noise that the traced code drew. It is drawn again before each call and passed in."""

    function: Callable[[], Tensor]
    stream: RngState | None  # This replaces torch's global random state during the draw.


class EagerDraw(NamedTuple):
    """Says which part of a graph's noise the eager code would draw with one call."""

    distribution: str
    noise: Value
    guards: list[Value]  # Those since the last draw. If one fails, the eager code goes elsewhere.
    conditions: list[Value]  # The call is made only if all of these are true.
    rows: list[Value]  # At most one mask, which selects from the noise along `axis`.
    axis: int
    # If the graph makes a call for many rows at once, each of those calls makes this draw. The set
    # then has those of the values above whose first dimension runs over the calls.
    per_call: frozenset[Value] | None = None


@dataclasses.dataclass
class Graph:
    """The operations of one traced call.

    A graph mutates none of its inputs. Its last result is a boolean tensor that says for each guard
    whether it held, and the other results are valid only if all of them did.
    """

    operations: list[Operation]
    layouts: list[Layout]  # Indexed by value.
    arguments: list[Value]
    captured: dict[Value, Tensor]  # Tensors from outside, such as parameters. Each call reads them.
    random_inputs: dict[Value, RandomInput]
    constants: dict[Value, Tensor]
    results: list[Value]
    guard_messages: list[str]  # For each guard, what the user is told if it fails.
    batch_size: int  # The number of environments or samples in the arguments.
    # If true, bfloat16 is there only to save time, and a back end may use float32 instead.
    is_mixed_precision: bool = False
    # The eager code's draws in order, if the graph draws other amounts of noise than that code.
    eager_draws: list[EagerDraw] = dataclasses.field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return [*self.arguments, *self.captured, *self.random_inputs]

    @property
    def pads_noise(self) -> bool:
        """Whether the graph draws numbers that the eager code would not, or in another order."""
        return any(d.conditions or d.rows or d.per_call is not None for d in self.eager_draws)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of what the graph computes. It is the same in every process."""
        constants = {value: tensor.tolist() for value, tensor in self.constants.items()}
        parts = self.operations, self.layouts, self.arguments, self.inputs, constants, self.results
        return hashlib.sha256(
            repr((parts, self.batch_size, self.is_mixed_precision)).encode()
        ).hexdigest()[:32]

    def to(self, device: torch.device) -> Graph:
        """Return the graph that does the same, with all of its inputs and values on `device`."""

        def move(argument: Any) -> Any:
            return device if isinstance(argument, torch.device) else argument

        operations = [
            Operation(
                function, [*map(move, args)], {k: move(v) for k, v in kwargs.items()}, results
            )
            for function, args, kwargs, results in self.operations
        ]
        return dataclasses.replace(
            self,
            operations=operations,
            layouts=[layout._replace(device=device) for layout in self.layouts],
            constants={value: tensor.to(device) for value, tensor in self.constants.items()},
        )

    def find_last_uses(self) -> list[list[Value]]:
        """Return for each operation the values that are no longer needed after it."""
        later = set(self.results)
        uses = []
        for operation in reversed(self.operations):
            uses.append(list({*operation.operands, *operation.results} - later))
            later.update(uses[-1])
        return uses[::-1]


def find_instances(kind: type, tree: Any) -> list[Any]:
    """Return the instances of `kind` in nested lists and tuples."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, list | tuple):
        return [item for branch in tree for item in find_instances(kind, branch)]
    return []


def replace_instances(kind: type, tree: Any, replace: Callable[[Any], Any]) -> Any:
    """Return `tree` as nested lists, with `replace` applied to each instance of `kind`."""
    if isinstance(tree, kind):
        return replace(tree)
    if isinstance(tree, list | tuple):
        return [replace_instances(kind, branch, replace) for branch in tree]
    return tree
