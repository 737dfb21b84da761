"""Recording the tensor operations of one call.

No value that a tensor holds is frozen into the graph. A tensor from outside becomes an input, and
so does a random draw. A value that Python reads from a tensor becomes a guard, which the graph
checks on every call.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from benchmarl.compilation.ir.graph import (
    EagerDraw,
    GraphBreak,
    Layout,
    Operation,
    RandomInput,
    TraceAgain,
    Value,
    find_instances,
    replace_instances,
)
from benchmarl.compilation.ir.indices import require_valid_arguments
from benchmarl.compilation.trace.random_draws import describe_distribution, widen_draw
from benchmarl.compilation.trace.source_lines import locate_caller
from benchmarl.compilation.trace.unobserved import unobserved
from benchmarl.rng import RngState
from benchmarl.torch_internals import (
    DisableTorchDispatch,
    FastDispatchMode,
    get_current_dispatch_mode,
    get_schema,
    get_version,
)

aten = torch.ops.aten
Scalar = bool | int | float

# This limit ends a `while` loop that a specialized value would keep running forever.
MAX_OPERATIONS = 200_000
# In loops, equal draws are made this many at a time, since each call has a fixed cost.
DRAWS_PER_POOL = 24
BRANCHES = " branches on a tensor's value"

_ALLOWED_ARGUMENT = (
    Scalar | str | torch.dtype | torch.device | torch.layout | torch.memory_format | None
)
# These random operators use only the shape of their first argument.
_FILLS = {"normal_", "uniform_", "exponential_", "bernoulli_", "random_"}
_LIKES = {"rand_like", "randn_like", "randint_like", "dropout_mask_like"}
# The results of these depend on how a tensor is laid out in memory.
_LAYOUT_DEPENDENT = {aten.view.dtype, aten.as_strided.default, aten.as_strided_.default}


class Condition(NamedTuple):
    """A test under which the code runs, in a converted `if` or in a round of an unrolled loop."""

    test: Tensor
    start: int  # Memory that this operation or a later one allocates needs no masking.
    is_loop: bool


class Placeholder(Tensor):
    """Stands in for a value that no graph can hold. Only the tracer's rules can compute with it."""

    @classmethod
    def make(cls, **attributes: Any) -> Self:
        with DisableTorchDispatch():
            placeholder = torch.zeros((), dtype=torch.int64).as_subclass(cls)
        vars(placeholder).update(attributes)
        return placeholder

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise GraphBreak(f"{locate_caller()} uses a masked selection whose size varies")


class DispatchRecorder(FastDispatchMode):
    """Runs each ATen operation and appends it to `operations`.

    Args:
        arguments: The tensors that become the graph's arguments.
        specialized_values: What Python read from tensors with `bool()` or `item()`, by source line.
            New entries are added. Existing ones are returned in place of the real values, so that
            tracing again from another state gives the same graph.

    Attributes:
        may_pad_noise: Whether the graph may draw more than the eager code: under a condition, or
            for all rows of a masked selection. The caller then has to use `replay_noise`.
        eager_draws: What the eager code would draw, in order.
        retry: Set if the trace has to be discarded, even if the traced code swallows exceptions.
        error: The first exception that the eager code might not get with other data, or at all.
            Code that catches it takes a path which no guard protects.
    """

    def __init__(self, arguments: Sequence[Tensor], specialized_values: dict[str, Scalar]):
        super().__init__()
        self.operations: list[Operation] = []
        self.layouts: list[Layout] = []
        self.specialized_values = specialized_values
        self.max_operations = MAX_OPERATIONS
        self.captured: dict[Value, Tensor] = {}
        self.random_inputs: dict[Value, RandomInput] = {}
        self.constants: dict[Value, Tensor] = {}
        self.guards: list[tuple[str, Tensor]] = []
        self.stream: RngState | None = None  # The state that draws use now, if not the global one.
        # Returns the conditions under which an in-place operation takes effect.
        self.conditions: Callable[[], list[Condition]] = list
        self.may_pad_noise = False
        self.eager_draws: list[EagerDraw] = []
        self.retry: TraceAgain | None = None
        self.error: Exception | None = None
        self._drawn_rows: tuple[list[Tensor], int] = [], 0  # As in `EagerDraw`.
        self._pools: dict[Any, list[Tensor]] = {}
        self._guards_before_draw = 0
        # Returns whether other code relies on ids and addresses being unique. If not, tensors are
        # freed as in an eager call, since those of one update can take hundreds of megabytes.
        self.keeps_tensors: Callable[[], bool] = bool
        self._kept: list[Tensor] = []
        # An id or an address may be reused, so each counts only while its weak reference lives.
        self._values: dict[int, tuple[Value, weakref.ref]] = {}
        self._storages: dict[int, weakref.ref] = {}
        self._own_memory: dict[int, int] = {}  # The operation that allocated each address.
        self._outside_memory: set[int] = set()
        self._written: collections.Counter[int] = collections.Counter()
        self._backups: list[tuple[Tensor, int]] = []
        self.arguments = [self._assign_value(tensor) for tensor in arguments]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            # A tensor subclass or another mode may run the user's code, which has to be observed.
            if types or get_current_dispatch_mode() is not None:
                return self._record(func, args, kwargs or {})
            return self._record_unobserved(func, args, kwargs or {})
        except Exception as error:
            if not func.is_view:  # A view fails because of shapes, which never change.
                self.error = self.error or error
            raise

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Record one operation. Under a converted `if`, mask its writes with the conditions."""
        if len(self.operations) > self.max_operations:
            raise GraphBreak(f"it has more than {self.max_operations:,} operations")
        if func is aten._local_scalar_dense.default:
            return self._specialize(args[0])
        if func is aten.lift_fresh.default:
            return self._record_literal(args[0])
        if func.overloadpacket in (aten.to, aten.type_as):
            # These arrive whole where autograd is skipped. They may copy, and would pass for views.
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._record_random(func, args, kwargs)
        if func.namespace != "aten" or func in _LAYOUT_DEPENDENT or _depends_on_values(func, args):
            raise GraphBreak(
                f"{locate_caller()} calls {func}, which a graph of fixed shapes cannot hold"
            )

        if mutates_values(func):
            self._written.update(
                map(get_address, find_instances(Tensor, [args[0], kwargs.get("out")]))
            )
        conditions = self.conditions()
        if not (conditions and get_schema(func).is_mutable):
            return self.call(func, *args, **kwargs)
        if "out" in kwargs or not isinstance(args[0], Tensor):
            raise GraphBreak(f"{locate_caller()} calls {func} under a tensor's `if`")
        allocated = self._own_memory.get(get_address(args[0]), -1)
        if not (conditions := [each for each in conditions if allocated < each.start]):
            return self.call(func, *args, **kwargs)
        if not mutates_values(func):
            raise GraphBreak(f"{locate_caller()} changes a tensor's layout under a tensor's `if`")
        before = self.call(aten.clone.default, args[0])
        result = self.call(func, *args, **kwargs)
        for condition in conditions:
            kept = self.call(aten.where.self, condition.test, args[0], before)
            self.call(aten.copy_.default, args[0], kept)
        return result

    _record_unobserved = unobserved(_record)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Run and record one operation. The recorder must not be the active mode meanwhile."""
        operands, keywords = replace_instances(Tensor, [args, list(kwargs.values())], self.value_of)
        for item in _flatten([operands, keywords]):
            if not isinstance(item, _ALLOWED_ARGUMENT):
                raise GraphBreak(f"{locate_caller()} passes a {type(item).__name__} to torch")
        require_valid_arguments(function, args, kwargs)
        result = function(*args, **kwargs)
        results = [self._assign_value(tensor) for tensor in find_instances(Tensor, result)]
        named = dict(zip(kwargs, keywords, strict=True))
        self.operations.append(Operation(function, operands, named, results))
        return result

    def value_of(self, tensor: Tensor) -> Value:
        """Return the graph's value for `tensor`, capturing it as an input if it is new."""
        known = self._values.get(id(tensor))
        return known[0] if known and known[1]() is tensor else self._capture(tensor)

    def has_written(self, tensor: Tensor) -> bool:
        """Return whether the tensor's memory was mutated, even through `.data`."""
        return self.count_writes(tensor) > 0

    def count_writes(self, tensor: Tensor) -> int:
        """Return how many operations have mutated the tensor's memory so far."""
        return self._written[get_address(tensor)] if tensor.numel() else 0

    def has_made(self, tensor: Tensor) -> bool:
        """Return whether the tensor's memory was allocated by a recorded operation."""
        return self._owns(get_address(tensor))

    def peek(self, flag: Tensor) -> bool:
        """Return a flag's value without a guard. It may decide only what cannot change results."""
        with DisableTorchDispatch():
            return bool(flag)

    def make_condition(self, test: Tensor, *, is_loop: bool = False) -> Condition:
        """Return a condition for the code that runs next. `test` must never be mutated."""
        return Condition(test, len(self.operations), is_loop)

    @contextlib.contextmanager
    def draw_rows(self, mask: Tensor, axis: int) -> Iterator[None]:
        """Note that the eager code would draw only these rows of the noise drawn in the context."""
        self._drawn_rows = [mask], axis
        try:
            yield
        finally:
            self._drawn_rows = [], 0

    def require(self, condition: Tensor, failure: str | None = None) -> None:
        """Add a guard: the graph is valid only for inputs on which `condition` is true.

        `failure` is what the user is told if it is not. By default, the running line is a branch.
        """
        for each in self.conditions():
            condition = condition | ~each.test
        self.guards.append((failure or locate_caller() + BRANCHES, condition))

    def undo_writes(self) -> bool:
        """Restore the outside tensors that the call mutated, and return whether there were any."""
        changed = False
        # An alias that was captured after a write has a backup with that write in it.
        pairs = zip(self.captured.values(), self._backups, strict=True)
        for tensor, (backup, version) in reversed([*pairs]):
            # Batch norm writes its statistics without incrementing their version.
            if get_version(tensor) != version or not torch.allclose(tensor, backup, 0, 0, True):
                tensor.data.copy_(backup)
                changed = True
        return changed

    def _assign_value(self, tensor: Tensor) -> Value:
        if tensor.layout != torch.strided:
            raise GraphBreak(f"{locate_caller()} uses a sparse tensor")
        value, address = Value(len(self.layouts)), get_address(tensor)
        self._values[id(tensor)] = value, weakref.ref(tensor)
        self.layouts.append(Layout.of(tensor))
        if self.keeps_tensors():
            self._kept.append(tensor)
        if address not in self._outside_memory and not self._owns(address):
            self._own_memory[address] = len(self.operations)
            self._storages[address] = weakref.ref(tensor.untyped_storage())
            del self._written[address]  # Any write was into memory that has since been freed.
        return value

    def _owns(self, address: int) -> bool:
        return address in self._storages and self._storages[address]() is not None

    def _capture(self, tensor: Tensor) -> Value:
        if isinstance(tensor, Placeholder):
            tensor.__torch_function__()
        if tensor.numel() and self.has_made(tensor):
            raise GraphBreak(
                f"{locate_caller()} uses a tensor that was made outside torch's dispatcher"
            )
        self._outside_memory.add(get_address(tensor))
        value = self._assign_value(tensor)
        self.captured[value] = tensor
        self._backups.append((tensor.detach().clone(), get_version(tensor)))
        return value

    def _record_literal(self, tensor: Tensor) -> Tensor:
        """Record the result of `torch.tensor(...)` as a copy of a constant."""
        constant = tensor.clone()
        self.constants[value := self._assign_value(constant)] = constant
        self.operations.append(
            Operation(aten.clone.default, [value], {}, [self._assign_value(tensor)])
        )
        return tensor

    def _specialize(self, tensor: Tensor) -> Scalar:
        """Return the scalar that Python reads from `tensor`, and guard that it stays the same."""
        line = locate_caller()
        count, value = sum(line + BRANCHES == other for other, _ in self.guards), tensor.item()
        if not all(self.peek(each.test) for each in self.conditions()):
            # The eager code would not get here now, so the last round's value is the better guess.
            value = self.specialized_values.get(f"{line}#{count - 1}", value)
        value = self.specialized_values.setdefault(f"{line}#{count}", value)
        is_same = self.call(aten.eq.Scalar, tensor, value)
        with self:
            self.require(is_same)
        return value

    def _record_random(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Rewrite a random operator as noise that depends on no tensor, followed by arithmetic."""
        name = func.overloadpacket.__name__
        rest = [*args[1:], *kwargs.values()]
        if self.conditions() and not self.may_pad_noise:
            raise GraphBreak(f"{locate_caller()} draws random numbers under a tensor's `if`")
        if self._drawn_rows[0] and not self.may_pad_noise:
            raise GraphBreak(f"{locate_caller()} draws for a masked selection whose size varies")
        if kwargs.get("generator") is None:
            if rewritten := rewrite_random_operator(func, args, kwargs):
                with self:
                    return rewritten()
            if not any(isinstance(value, Tensor) for value in rest):
                if name in _FILLS | _LIKES:
                    args, target = (torch.empty_like(args[0]), *args[1:]), args[0]
                    noise = self._draw_noise(functools.partial(func, *args, **kwargs))
                    with self:
                        return target.copy_(noise) if name in _FILLS else noise.clone()
                if not (args and isinstance(args[0], Tensor)):
                    noise = self._draw_noise(functools.partial(func, *args, **kwargs))
                    with self:
                        return noise.clone()
        raise GraphBreak(f"{locate_caller()} draws random numbers with {func}")

    def _draw_noise(self, draw: functools.partial) -> Tensor:
        """Return the noise of one draw, and note which part of it the eager code would draw."""
        conditions = self.conditions()
        distribution = describe_distribution(draw.func, draw.args, draw.keywords)
        is_repeated = any(each.is_loop for each in conditions)
        if not is_repeated or (wide := widen_draw(draw, DRAWS_PER_POOL)) is None:
            noise = self.add_random_input(draw)
        else:
            key = distribution, repr(replace_instances(Tensor, draw.args, Layout.of)), self.stream
            if not self._pools.get(key):
                self._pools[key] = self.call(aten.unbind.int, self.add_random_input(wide), -1)
            noise, *self._pools[key] = self._pools[key]
        rows, axis = self._drawn_rows
        guards = [test for _, test in self.guards[self._guards_before_draw :]]
        self._guards_before_draw = len(self.guards)
        tensors = [noise, guards, [each.test for each in conditions], rows]
        values = replace_instances(Tensor, tensors, self.value_of)
        self.eager_draws.append(EagerDraw._make([distribution, *values, axis, None]))
        return noise

    def add_random_input(self, draw: Callable[[], Tensor]) -> Tensor:
        """Return noise that is drawn anew for each call. The recorder must not be active."""
        noise = draw().clone()
        self.random_inputs[self._assign_value(noise)] = RandomInput(draw, self.stream)
        return noise


# On a GPU, dropout is one kernel that draws and multiplies. This operator is only its draw.
_LIBRARY = torch.library.Library("benchmarl", "FRAGMENT")
_LIBRARY.define(
    "dropout_mask_like(Tensor like, float p) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_LIBRARY.impl(
    "dropout_mask_like",
    lambda like, p: torch.native_dropout(like, p, True)[1],
    "CompositeExplicitAutograd",
)


def rewrite_random_operator(func: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """Return a draw that depends on tensors as plain noise followed by arithmetic, if possible.

    The function consumes random numbers exactly as torch's own kernel does.
    """

    def draw_normal() -> Tensor:
        mean, std = torch.broadcast_tensors(*args)
        return mean.new_empty(mean.shape).normal_() * std + mean

    def draw_category() -> Tensor:
        return (args[0] / torch.empty_like(args[0]).exponential_()).argmax(-1, keepdim=True)

    def draw_bernoulli() -> Tensor:
        return (args[0].new_empty(args[0].shape).uniform_() < args[0]).to(args[0].dtype)

    def draw_dropout() -> tuple[Tensor, Tensor]:
        is_kept = torch.ops.benchmarl.dropout_mask_like(*args[:2])
        return args[0] * is_kept * (1 / (1 - args[1])), is_kept

    if kwargs.get("generator") is not None:
        return None
    if func is aten.native_dropout.default and args[1] < 1 and args[2]:
        return draw_dropout
    if func is aten.bernoulli.default and args[0].is_cpu and args[0].dtype == torch.float32:
        return draw_bernoulli
    if func is aten.multinomial.default and args[1] == 1:
        return draw_category
    return draw_normal if func is aten.normal.Tensor_Tensor else None


def _flatten(tree: list) -> list:
    return [leaf for item in tree for leaf in (_flatten(item) if type(item) is list else [item])]


def mutates_values(func: Any) -> bool:
    """Return whether an operator writes into memory, and does not just change a tensor's layout."""
    return get_schema(func).is_mutable and torch.Tag.inplace_view not in func.tags


def get_address(tensor: Tensor) -> int:
    """Return the address of a tensor's memory, which its views share."""
    return tensor.untyped_storage().data_ptr()


def _depends_on_values(func: Any, args: Any) -> bool:
    """Return whether the result's shape, or a Python value, depends on a tensor's values."""
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*func.tags})
