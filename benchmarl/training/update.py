"""One gradient update: loss, backward pass, clipping, optimizer step, target networks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer
from torchrl.objectives import SoftUpdate

from benchmarl.algorithms import Algorithm
from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_function import CompiledFunction
from benchmarl.compilation.runtime.kernel_replay import KernelReplay
from benchmarl.compilation.trace.purity import Origin, origin_of
from benchmarl.errors import DivergedError
from benchmarl.models.precision import autocast_models
from benchmarl.provenance import is_user_code
from benchmarl.tensordict_utils import FlatTensors, Minibatch, flatten_tensors
from benchmarl.torch_internals import has_step_hooks


class Gradients(NamedTuple):
    """The result of a forward and a backward pass."""

    values: FlatTensors  # The losses and the other logged values.
    td_errors: FlatTensors  # What the loss wrote into its input, for prioritized replay.
    gradients: list[Tensor | None]  # Clipped. The parameters of each optimizer come in turn.
    is_finite: Tensor  # One flag for each optimizer.


class UpdateResult(NamedTuple):
    """The logged values and TD errors of one update, and whether it was applied."""

    values: FlatTensors
    td_errors: FlatTensors
    is_applied: bool  # False if the algorithm ended the iteration's updates, as PPO's KL stop does.


class Update:
    """Applies one gradient update to a group's networks."""

    def __init__(
        self, group: str, algorithm: Algorithm, optimizers: dict[str, Optimizer], compiler: Compiler
    ):
        self._group, self._algorithm, self._optimizers = group, algorithm, optimizers
        _, self._target_updater = algorithm.get_loss_and_updater(group)
        self._has_new_storage = False
        self.eager_gradients = LossGradients(group, algorithm, optimizers)
        self.compute_gradients = CompiledFunction(self.eager_gradients, compiler)
        self.optimizer_replay, self._target_replay = ReplayedStep(), ReplayedStep()

    def __call__(self, minibatch: Minibatch) -> UpdateResult:
        algorithm, group = self._algorithm, self._group

        # Loss, backward pass and clipping. This runs `LossGradients`, or its compiled graph.
        result: Gradients = self.compute_gradients(minibatch)
        values = dict(result.values)
        td_errors = {key: errors.clone() for key, errors in result.td_errors.items()}
        if algorithm.stops_updating(group, values):
            return UpdateResult(values, td_errors, is_applied=False)
        self._require_finite(result)

        # Optimizer step.
        frozen = set(map(id, algorithm.resting_parameters(group)))
        settings = [*self._read_settings(), frozen]
        step = functools.partial(self._step_optimizers, result.gradients, frozen)
        self.optimizer_replay.run(step, result.gradients, settings, self.has_standard_optimizers)
        if self._has_new_storage:  # As after `p.data = ...`. Compiled code reads the old storage.
            self._has_new_storage = False
            self.check_guards()

        # Target networks. Only Polyak averaging can be replayed: others count steps in Python.
        updater: Any = self._target_updater
        if type(updater) is SoftUpdate:
            self._target_replay.run(updater.step, result.gradients, [updater.eps], lambda: True)
        elif updater is not None:
            updater.step()

        algorithm.count_updates(group, 1)
        algorithm.after_update(group)
        return UpdateResult(values, td_errors, is_applied=True)

    def check_guards(self) -> None:
        """Check whether other code, such as a callback, has invalidated the compiled update."""
        self.compute_gradients.check_guards()
        self.discard_replays()

    def discard_replays(self) -> None:
        """Discard the recorded kernels of the optimizer step and of the target update."""
        self.optimizer_replay, self._target_replay = ReplayedStep(), ReplayedStep()

    def has_standard_optimizers(self) -> bool:
        """Return whether every optimizer is a library's, with no hook and no patched `step`."""
        return all(
            "step" not in vars(optimizer)
            and _is_library_optimizer(cast(Hashable, type(optimizer)), type(optimizer).step)
            and not has_step_hooks(optimizer)
            for optimizer in self._optimizers.values()
        )

    def _step_optimizers(self, gradients: list[Tensor | None], frozen: set[int]) -> None:
        remaining = iter(gradients)
        for optimizer in self._optimizers.values():
            parameters = _list_trained_parameters(optimizer)
            for parameter in parameters:
                gradient = next(remaining)
                parameter.grad = None if id(parameter) in frozen else gradient
            addresses = [parameter.data_ptr() for parameter in parameters]
            optimizer.step()
            if addresses != [parameter.data_ptr() for parameter in parameters]:
                self._has_new_storage = True
            for parameter in parameters:
                parameter.grad = None

    def _read_settings(self) -> list[Any]:
        """Return the optimizers' hyperparameters, such as the learning rate, for comparison."""
        groups = [group for each in self._optimizers.values() for group in each.param_groups]
        values = [value for group in groups for value in group.values()]
        return [id(value) if isinstance(value, Tensor | list) else value for value in values]

    def _require_finite(self, result: Gradients) -> None:
        for name, is_finite in zip(self._optimizers, result.is_finite.tolist(), strict=True):
            if not is_finite:
                raise DivergedError(
                    f"{name} of group {self._group!r} is {result.values[name]:g}, and its "
                    f"gradient norm is {result.values[f'grad_norm_{name}']:g}. The update was not "
                    "applied, and the checkpoints are intact. Look for rewards or observations "
                    "that are not finite, or lower experiment.lr."
                )


class LossGradients:
    """Computes the loss of a minibatch, and its clipped gradients.

    Each optimizer minimizes the entry of the loss that has its name. This is the eager definition;
    the compiled update is a trace of `__call__`.
    """

    def __init__(self, group: str, algorithm: Algorithm, optimizers: dict[str, Optimizer]):
        self.module, _ = algorithm.get_loss_and_updater(group)
        self._group, self._algorithm, self._optimizers = group, algorithm, optimizers
        self._config = algorithm.experiment_config

    def __call__(self, sample: TensorDictBase) -> Gradients:
        # Loss.
        precision = autocast_models(True) if self.is_mixed_precision else nullcontext()
        with torch.enable_grad(), precision:
            data = self._algorithm.process_minibatch(self._group, sample)
            losses = self._algorithm.hook_owner.process_loss_vals(self._group, self.module(data))
        values = flatten_tensors(losses.detach())
        td_errors: FlatTensors = {}
        for key in ((self._group, "td_error"), ("td_error",)):
            if (errors := data.get(key, None)) is not None:
                td_errors[key] = errors.detach()

        clipped: list[Tensor | None] = []
        is_finite = []
        for name, optimizer in self._optimizers.items():
            # Backward pass.
            parameters = _list_trained_parameters(optimizer)
            gradients = parameters and list(
                torch.autograd.grad(losses[name], parameters, retain_graph=True, allow_unused=True)
            )
            # Clipping.
            used = [gradient for gradient in gradients if gradient is not None]
            norm = torch.nn.utils.get_total_norm(used, foreach=False).to(values[name].device)
            clipped += [g if g is None else self._clip(g, norm).contiguous() for g in gradients]
            values[f"grad_norm_{name}"] = norm
            is_finite.append((values[name].sum() + norm).isfinite())
        return Gradients(values, td_errors, clipped, torch.stack(is_finite))

    def _clip(self, gradient: Tensor, total_norm: Tensor) -> Tensor:
        limit = self._config.clip_grad_val
        if limit is None:
            return gradient
        if self._config.clip_grad_norm:
            return gradient * (limit / (total_norm + 1e-6)).clamp(max=1)
        return gradient.clamp(-limit, limit)

    # The methods below are the interface that `CompiledFunction` requires.

    @property
    def is_mixed_precision(self) -> bool:
        return self._config.precision == "bfloat16"

    def tensors_to_verify(self, result: Gradients) -> list[Tensor]:
        return [gradient for gradient in result.gradients if gradient is not None]

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        # The optimizers' hyperparameters are not part of a trace, but their parameter lists are.
        trained = tuple(
            (name, *_list_trained_parameters(optimizer))
            for name, optimizer in self._optimizers.items()
        )
        return [self, trained], []


class ReplayedStep:
    """Runs a step that changes tensors in place, and later replays its kernels without Python.

    A compiled update writes its gradients to the same buffers each time, so the kernels of an
    optimizer step are the same from one update to the next. Replaying them gives the same bits.
    """

    def __init__(self) -> None:
        self.kernels: KernelReplay | None = None
        self._buffers: object = None
        self._settings: list[Any] = []

    def run(
        self,
        step: Callable[[], object],
        buffers: object,
        settings: list[Any],
        can_replay: Callable[[], bool],
    ) -> None:
        """Run `step`, or replay it if `buffers` is the same object and `settings` are equal."""
        if buffers is not self._buffers or settings != self._settings:
            self._buffers, self._settings, self.kernels = buffers, settings, None
            step()  # Not recorded, since a first step creates the optimizer's state.
        elif self.kernels is None and can_replay():
            with KernelReplay() as self.kernels:
                step()
        elif self.kernels is not None and self.kernels.is_complete:
            self.kernels()
        else:
            step()


def _list_trained_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


@functools.lru_cache(maxsize=64)
def _is_library_optimizer(cls: type, step: Callable) -> bool:
    return origin_of(cls) is Origin.LIBRARY and not is_user_code(step)
