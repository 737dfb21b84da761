"""The optimizer step and the target update as one graph, traced from torch's and TorchRL's code.

The graph works on the optimizers' own state, so checkpoints and callbacks see what they would see
after `optimizer.step()`. The learning rate and the step count are tensors in it, so neither causes
a new trace.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.autograd.graph import increment_version
from torch.overrides import TorchFunctionMode
from torchrl.objectives import HardUpdate, SoftUpdate

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_procedure import CompiledProcedure
from benchmarl.provenance import is_core_library_method
from benchmarl.torch_internals import LIST_OPERATORS
from benchmarl.torchrl_internals import get_step_methods, list_updated_tensors
from benchmarl.training.optimizers import is_standard, list_trained_parameters, step_optimizers

# The formulas of these are elementwise, and do not branch on the step count.
OPTIMIZERS = (
    *(optim.Adam, optim.AdamW, optim.NAdam, optim.Adamax),
    *(optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
)
# With more weights, planning takes seconds, and Python's share of an update is negligible anyway.
MAX_WEIGHTS = 2**22


class StepKind(NamedTuple):
    """What differs between one update's step and another's. Each kind has a graph of its own."""

    frozen: tuple[int, ...]  # The positions of the resting parameters among the trained ones.
    moves_targets: bool


class CompiledStep:
    """Applies compiled gradients to a group's parameters, and then updates its target networks."""

    def __init__(self, optimizers: dict[str, optim.Optimizer], updater: Any, compiler: Compiler):
        self.procedure = CompiledProcedure(compiler, cannot_fail=True)
        self._optimizers, self._updater = optimizers, updater
        self._is_usual_updater = type(updater) in (SoftUpdate, HardUpdate)
        self._targets = list_updated_tensors(updater) if self._is_usual_updater else []
        self._weights_obstacle = _find_obstacle_in_weights(self._list_parameters())
        self._device = next((p.device for p in self._list_parameters()), torch.device("cpu"))
        self._learning_rates: list[Tensor] = []  # One for each parameter group.
        self._filled_rates: list[float] = []
        # What the graphs have frozen, and how often that has changed.
        self._description: tuple[str, list[Any]] | None = None
        self._version = 0

    def can_compile(self) -> bool:
        """Return whether `run` may be called."""
        return self.procedure.compiler.active and self.find_obstacle() is None

    def find_obstacle(self) -> str | None:
        """Say why the step cannot be compiled as things are, if it cannot."""
        if self._weights_obstacle is not None:
            return self._weights_obstacle
        for name, optimizer in self._optimizers.items():
            if type(optimizer) not in OPTIMIZERS:
                return f"the optimizer {type(optimizer).__name__} has no compiled step"
            if not is_standard(optimizer):
                return f"the optimizer of {name} has a step hook, a scheduler or a patched `step`"
            for group in optimizer.param_groups:
                if Tensor in map(type, (*group.values(), *group.get("betas", ()))):
                    return f"a hyperparameter of the optimizer of {name} is a tensor"
        updater = self._updater
        if updater is not None and not (
            self._is_usual_updater and all(map(is_core_library_method, get_step_methods(updater)))
        ):
            return "the target updater is not TorchRL's own SoftUpdate or HardUpdate"
        if isinstance(getattr(updater, "eps", None), Tensor):
            return "the target updater's eps is a tensor"
        return None

    def run(self, gradients: list[Tensor | None], frozen: frozenset[int]) -> bool:
        """Take the step compiled, or return False. `frozen` has the ids of resting parameters."""
        (kind,) = self.plan([frozen])
        roots = self.prepare(gradients)
        if self.procedure.find(kind, roots) is None and self._lacks_state(gradients, frozen):
            return False  # Torch's first step creates the state, and may have another formula.
        step = functools.partial(self._step, self._optimizers.values(), gradients, frozen, kind)
        traced = functools.partial(self._step_on_tensors, gradients, frozen, kind)
        if has_run := self.procedure.run(kind, roots, step, traced):
            self.count_steps(1)
        return has_run

    def plan(self, frozen_sets: list[frozenset[int]]) -> list[StepKind]:
        """Return the kinds of the next steps, given the parameters that rest in each."""
        steps = [*zip(frozen_sets, self._plan_targets(len(frozen_sets)), strict=True)]
        parameters = self._list_parameters() if any(frozen_sets) else []
        kinds = {
            (frozen, moves): StepKind(
                tuple(index for index, p in enumerate(parameters) if id(p) in frozen), moves
            )
            for frozen, moves in set(steps)
        }
        return [kinds[step] for step in steps]

    def prepare(self, gradients: list[Tensor | None]) -> list[Any]:
        """Pass the learning rates on, and return the roots whose change invalidates a graph."""
        rates, tensors = [], [*self._targets, *gradients]
        settings: list[Any] = [getattr(self._updater, "eps", None)]
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                rates.append(group["lr"])
                settings += type(optimizer), [group.get(k) for k in optimizer.defaults if k != "lr"]
                # Which gradient and which learning rate belong to a parameter depends on this.
                settings.append([parameter.requires_grad for parameter in group["params"]])
                tensors += group["params"]
            for parameter, state in optimizer.state.items():
                if not parameter.is_cpu:
                    _move_counters(state, parameter.device)
                tensors += state.values()
        if rates != self._filled_rates:
            while len(self._learning_rates) < len(rates):
                self._learning_rates.append(torch.zeros((), device=self._device))
            for tensor, rate in zip(self._learning_rates, rates, strict=False):
                tensor.fill_(rate)
            self._filled_rates = rates
        description = (
            repr(settings),
            [t.data_ptr() if isinstance(t, Tensor) else None for t in tensors],
        )
        if description != self._description:
            self._description, self._version = description, self._version + 1
        return [self._version]

    def count_steps(self, count: int) -> None:
        """Do what `count` eager steps would have done apart from their arithmetic."""
        if count:
            parameters = self._list_parameters()
            increment_version(parameters)
            for parameter in parameters:  # A callback may have run a backward pass of its own.
                parameter.grad = None
        if type(updater := self._updater) is HardUpdate:
            for moves in self._plan_targets(count):
                updater.counter = 0 if moves else updater.counter + 1

    def _plan_targets(self, count: int) -> list[bool]:
        """Return whether the target networks change, for each of the next steps."""
        if type(updater := self._updater) is not HardUpdate:
            return [updater is not None] * count
        counter, plan = updater.counter, []
        for _ in range(count):
            plan.append(counter + 1 >= updater.value_network_update_interval)
            counter = 0 if plan[-1] else counter + 1
        return plan

    def _list_parameters(self) -> list[Tensor]:
        return [p for each in self._optimizers.values() for p in list_trained_parameters(each)]

    def _lacks_state(self, gradients: list[Tensor | None], frozen: Collection[int]) -> bool:
        """Return whether a parameter that is about to move has yet to get its optimizer state."""
        remaining = iter(gradients)
        for optimizer in self._optimizers.values():
            is_sgd = type(optimizer) is optim.SGD  # Without momentum, it has no state at all.
            groups = [group for group in optimizer.param_groups if not is_sgd or group["momentum"]]
            stateful = {id(p) for group in groups for p in group["params"]}.difference(frozen)
            for parameter in list_trained_parameters(optimizer):
                moves = next(remaining) is not None and id(parameter) in stateful
                if moves and not optimizer.state.get(parameter):
                    return True
        return False

    def _step(
        self,
        optimizers: Collection[optim.Optimizer],
        gradients: list[Tensor | None],
        frozen: Collection[int],
        kind: StepKind,
    ) -> None:
        """Do to the tensors what an eager update does, but leave a hard updater's counter alone."""
        step_optimizers(optimizers, gradients, frozen)
        if kind.moves_targets:
            copy.copy(self._updater).step()

    def _step_on_tensors(
        self, gradients: list[Tensor | None], frozen: Collection[int], kind: StepKind
    ) -> None:
        """Do the same with torch's formulas for single tensors, and with no Python number."""
        rates, stand_ins = iter(self._learning_rates), []
        for optimizer in self._optimizers.values():
            stand_ins.append(stand_in := object.__new__(type(optimizer)))
            vars(stand_in).update(vars(optimizer))
            plain = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
            stand_in.param_groups = [
                {**group, **plain, "lr": next(rates)} for group in optimizer.param_groups
            ]
        with _KeepTensors():
            self._step(stand_ins, gradients, frozen, kind)


class _KeepTensors(TorchFunctionMode):
    """Lets an optimizer's formulas use tensors where they expect Python numbers.

    It also splits the operators on lists of tensors, and those with `out`, into plain ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_power: tuple[Tensor, float, Tensor] | None = None  # Result, base and exponent.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.item:
            return args[0].clone()
        # Python computes Adam's `1 - beta**step` in float64. In float32, that form loses 3 digits.
        if func is Tensor.__rpow__ and isinstance(args[1], float) and args[1] > 0:
            self._last_power = func(*args), args[1], args[0]
            return self._last_power[0]
        if func is Tensor.__rsub__ and self._last_power and args[0] is self._last_power[0]:
            _, base, exponent = self._last_power
            return args[1] - 1 - torch.expm1(exponent * math.log(base))
        if func in LIST_OPERATORS:
            for target, source in zip(*args[:2], strict=True):
                LIST_OPERATORS[func](target, source, *args[2:], **kwargs)
            return args[0]
        if (out := kwargs.pop("out", None)) is not None:
            return out.copy_(func(*args, **kwargs))
        if isinstance(factor := kwargs.get("alpha", kwargs.get("value")), Tensor):
            if func is Tensor.add_:
                return args[0].add_(factor * args[1])
            if func is Tensor.addcdiv_:
                return args[0].add_(factor * args[1] / args[2])
        return func(*args, **kwargs)


def _move_counters(state: dict[str, Any], device: torch.device) -> None:
    """Move the step count, which torch keeps on the CPU, to where a graph can advance it."""
    for name, value in state.items():
        if isinstance(value, Tensor) and value.device != device:
            state[name] = value.to(device)


def _find_obstacle_in_weights(parameters: list[Tensor]) -> str | None:
    if len({parameter.device for parameter in parameters}) > 1:
        return "its parameters are on several devices"
    if not all(p.dtype == torch.float32 and p.is_contiguous() for p in parameters):
        return "a parameter is not a contiguous float32 tensor"
    if sum(parameter.numel() for parameter in parameters) > MAX_WEIGHTS:
        return f"torch's own optimizer step is as fast with more than {MAX_WEIGHTS:,} weights"
    return None
