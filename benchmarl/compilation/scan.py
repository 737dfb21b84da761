"""A loop over time, like `jax.lax.scan`, whose traced graph does not grow with the sequence."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarl.compilation.backends.selection import compile_scan
from benchmarl.compilation.ir.graph import Graph, GraphBreak
from benchmarl.compilation.trace.dispatch_recorder import DispatchRecorder
from benchmarl.compilation.trace.tracer import Tracer, trace
from benchmarl.torch_internals import (
    DisableTorchFunction,
    disable_dispatch_modes,
    get_current_dispatch_mode,
)

Tensors = Sequence[Tensor]
Linear = Callable[[Tensor], Tensor]
Step = Callable[[Tensors, Tensors, Sequence[Linear]], Tensors]
# A step as the graph has it: from the state, inputs and weights to the next state and the outputs.
_Body = Callable[[Tensors, Tensors, Tensors], Tensors]


def scan(
    step: Step, start: Tensors, inputs: Tensors, layers: Sequence[Tensors] = ()
) -> list[Tensor]:
    """Apply `state = step(state, inputs at that time, linear layers)` at each time step.

    Args:
        step: Must treat each row independently, draw no random numbers, and read no tensors other
            than its arguments. It receives each layer as a function.
        start: The tensors of the initial state, each shaped [batch, ...].
        inputs: Tensors shaped [time, batch, ...].
        layers: For each linear layer, its weight and then its bias, if it has one.

    Returns:
        The state after each step, as tensors shaped [time, batch, ...].
    """
    recorder = get_current_dispatch_mode()
    is_long = len(inputs[0]) > 1
    if (
        isinstance(recorder, DispatchRecorder)
        and is_long
        and not any(s.requires_grad for s in start)
    ):
        return _TracedScan(recorder, step, start, inputs, layers).record()
    linears = [functools.partial(_apply_linear, layer) for layer in layers]
    states = [start]
    for now in zip(*(tensor.unbind() for tensor in inputs), strict=True):
        states.append(step(states[-1], now, linears))
    return [torch.stack(part) for part in zip(*states[1:], strict=True)]


def _apply_linear(layer: Tensors, x: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, *layer).to(x.dtype)


class _TracedScan:
    """Records a scan and its backward pass as a fixed number of operations.

    The forward loop saves the state before each step, and the outputs of the layers. From those,
    the backward loop repeats only the step's cheap, elementwise part. It leaves the gradients of
    the weights to one product over all time steps.
    """

    def __init__(
        self,
        recorder: DispatchRecorder,
        step: Step,
        start: Tensors,
        inputs: Tensors,
        layers: Sequence[Tensors],
    ):
        self._recorder, self._step = recorder, step
        self._start, self._inputs, self._layers = start, inputs, layers
        self._weights = [weight for layer in layers for weight in layer]
        self._called: list[int] = []  # The layers that a step calls, in order.
        device = start[0].device.type
        # The backward pass does not inherit the autocast settings.
        dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._autocast = functools.partial(torch.autocast, device, dtype, enabled, False)

    def record(self) -> list[Tensor]:
        """Record the forward loop, and return the states after each step."""
        differentiable = *self._inputs, *self._weights
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in differentiable):
            through_time: Any = _ThroughTime.apply
            return list(through_time(self, *differentiable))
        return self.record_forward(saves=False)[0]

    def record_forward(self, *, saves: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Return the states after each step, and what the backward pass needs, if it `saves`."""

        def step_forward(state: Tensors, now: Tensors, weights: Tensors) -> Tensors:
            layers, products = self._group(weights), []
            self._called.clear()

            def call_layer(index: int, x: Tensor) -> Tensor:
                self._called.append(index)
                products.append(_apply_linear(layers[index], x))
                return products[-1].clone()

            before = [part.clone() for part in state]
            after = self._step(state, now, self._make_linears(call_layer))
            return [*after, *after, *([*before, *products] if saves else [])]

        times = range(len(self._inputs[0]))
        outputs = self._record_loop(step_forward, self._start, self._inputs, times)
        return outputs[: len(self._start)], outputs[len(self._start) :]

    def record_backward(self, direct: Tensors, saved: Tensors) -> list[Tensor | None]:
        """Return the gradients for the inputs and the weights, given those for the states."""
        n_parts, n_calls = len(self._start), len(self._called)
        wanted = [tensor.requires_grad for tensor in self._inputs]

        def step_back(later: Tensors, now: Tensors, weights: Tensors) -> Tensors:
            """Return the gradients for the state, inputs and products, and the layers' inputs."""
            direct, state, products, arguments = _split(now, n_parts, n_parts, n_calls, len(wanted))
            layers = self._group(weights)
            layer_inputs: list[Tensor] = []
            sources = [*state, *itertools.compress(arguments, wanted), *products]
            for source in sources:
                source.requires_grad_()

            def call_layer(index: int, x: Tensor) -> Tensor:
                layer_inputs.append(x.detach().clone())
                known: Any = _KnownProduct.apply
                return known(x, layers[index][0], products[len(layer_inputs) - 1])

            with torch.enable_grad():
                after = self._step(state, arguments, self._make_linears(call_layer))
            totals = [a + b for a, b in zip(direct, later, strict=True)]
            gradients = torch.autograd.grad(after, sources, totals, materialize_grads=True)
            return [*gradients, *layer_inputs]

        zeros = [torch.zeros_like(part) for part in self._start]
        times = range(len(self._inputs[0]))[::-1]
        with self._autocast():
            outputs = self._record_loop(step_back, zeros, [*direct, *saved, *self._inputs], times)
            for_inputs, for_products, layer_inputs = _split(outputs, sum(wanted), n_calls, n_calls)
            for_weights = self._sum_weight_gradients(for_products, layer_inputs)
        return [*(for_inputs.pop(0) if is_wanted else None for is_wanted in wanted), *for_weights]

    def _sum_weight_gradients(self, for_products: Tensors, inputs: Tensors) -> list[Tensor | None]:
        """Return the gradient of each weight and bias, summed over all steps, rows and calls."""
        terms: list[list[Tensor]] = [[] for _ in self._weights]
        by_layer = self._group(terms)
        for index, gradient, x in zip(self._called, for_products, inputs, strict=True):
            gradient, (of_weight, *of_biases) = gradient.flatten(0, -2), by_layer[index]
            of_weight.append((gradient.t() @ x.flatten(0, -2)).to(x.dtype))
            for of_bias in of_biases:
                of_bias.append(gradient.sum(0))
        return [functools.reduce(torch.add, each) if each else None for each in terms]

    def _group(self, by_weight: Sequence) -> list[list]:
        return _split(by_weight, *map(len, self._layers))

    def _make_linears(self, call_layer: Callable[[int, Tensor], Tensor]) -> list[Linear]:
        return [functools.partial(call_layer, index) for index in range(len(self._layers))]

    def _record_loop(
        self, body: _Body, start: Tensors, inputs: Tensors, times: range
    ) -> list[Tensor]:
        """Record a loop as one operation, and return the body's outputs at each time step."""
        sizes, device = (len(start), len(inputs), len(self._weights)), start[0].device

        def step_once(_: Tracer, arguments: list[Tensor]) -> Tensors:
            return body(*_split(arguments, *sizes))

        def trace_step(n_rows: int) -> Graph:
            first = [tensor[:n_rows] for tensor in (*start, *(each[0] for each in inputs))]
            graph = trace(step_once, [*first, *self._weights], {}, n_rows)
            graph.is_mixed_precision = torch.is_autocast_enabled(device.type)
            if graph.captured or graph.random_inputs or graph.guard_messages:
                raise GraphBreak(
                    "a recurrent step draws random numbers, branches on a tensor, "
                    "or reads a tensor that is not its argument"
                )
            if any(graph.layouts[value].shape[:1] != (n_rows,) for value in graph.results[:-1]):
                raise GraphBreak("a recurrent step gives a layer an input without one row each")
            return graph

        with _pause_tracing():
            n_units = start[0].shape[-1] if self._layers else None
            loop = compile_scan(trace_step, start, len(inputs), times, n_units)
            return self._recorder.call(loop, *start, *inputs, *self._weights)


class _ThroughTime(torch.autograd.Function):
    """A `_TracedScan` as a function of its inputs and weights."""

    @staticmethod
    def forward(ctx: Any, scan: _TracedScan, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.scan = scan
        states, ctx.saved = scan.record_forward(saves=True)
        return tuple(states)

    @staticmethod
    def backward(ctx: Any, *direct: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GraphBreak("it takes a second derivative through a recurrent layer")
        return None, *ctx.scan.record_backward(direct, ctx.saved)


class _KnownProduct(torch.autograd.Function):
    """A linear layer whose output was saved, so that only its backward pass is computed."""

    @staticmethod
    def forward(ctx: Any, _x: Tensor, weight: Tensor, output: Tensor) -> Tensor:
        ctx.weight = weight
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        return (gradient @ ctx.weight).to(gradient.dtype), None, gradient


def _split(items: Sequence, *sizes: int) -> list[list]:
    remaining = iter(items)
    return [list(itertools.islice(remaining, size)) for size in sizes]


@contextlib.contextmanager
def _pause_tracing() -> Iterator[None]:
    with disable_dispatch_modes(), DisableTorchFunction(), torch.no_grad():
        yield
