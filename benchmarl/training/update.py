"""One gradient update: loss, backward pass, clipping, optimizer step, target networks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer
from torchrl.objectives import HardUpdate, SoftUpdate

from benchmarl.algorithms import Algorithm
from benchmarl.algorithms.common import AGENT_MASK
from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_function import CompiledFunction
from benchmarl.errors import BenchmarlError, DivergedError
from benchmarl.models.precision import autocast_models
from benchmarl.models.recurrent import STEP_MASK
from benchmarl.rollout.non_finite import REFUSALS
from benchmarl.tensordict_utils import FlatTensors, Minibatch, flatten_tensors
from benchmarl.training.compiled_hooks import CompiledHook
from benchmarl.training.compiled_step import CompiledStep
from benchmarl.training.divergence import explain_failed_loss, explain_update
from benchmarl.training.extensions import GroupExtensions
from benchmarl.training.optimizers import (
    ReplayedStep,
    is_standard,
    list_trained_parameters,
    step_optimizers,
)
from benchmarl.training.rewards import standardize_rewards


class Gradients(NamedTuple):
    """The result of a forward and a backward pass."""

    values: FlatTensors  # The losses and the other logged values.
    td_errors: FlatTensors  # What the loss wrote into its input, for prioritized replay.
    gradients: list[Tensor | None]  # Clipped. The parameters of each optimizer come in turn.
    is_finite: Tensor  # One flag for each optimizer.


class Losses(NamedTuple):
    """The result of a forward pass. The first two fields are those of `Gradients`."""

    values: FlatTensors
    td_errors: FlatTensors
    objectives: dict[str, list[Tensor]]  # For each optimizer, the terms whose sum it minimizes.


class UpdateResult(NamedTuple):
    """The logged values and TD errors of one update, and whether it was applied."""

    values: FlatTensors
    td_errors: FlatTensors
    is_applied: bool  # False if the algorithm ended the iteration's updates, as PPO's KL stop does.


class Update:
    """Applies one gradient update to a group's networks.

    The gradients, the step and the algorithm's two hooks each run as a compiled graph if they can.
    `CompiledUpdates` repeats those same graphs, so that it gives the same bits.
    """

    obstacle: str | None = None  # Why `CompiledUpdates` cannot do that, in a subclass.

    def __init__(
        self,
        group: str,
        algorithm: Algorithm,
        extensions: GroupExtensions,
        optimizers: dict[str, Optimizer],
        compiler: Compiler,
    ):
        self._group, self._algorithm, self._optimizers = group, algorithm, optimizers
        self._compiler = compiler
        _, self._target_updater = algorithm.get_loss_and_updater(group)
        self._has_new_storage = False
        self.eager_gradients = LossGradients(group, algorithm, extensions, optimizers)
        self.compute_gradients = CompiledFunction(self.eager_gradients, compiler)
        # The keys are part of the checkpoint format.
        self.compilers = {
            name: compiler.for_part(f"{compiler.part} ({name})")
            for name in ("stops_updating", "optimizer step", "after_update")
        }
        self.step = CompiledStep(optimizers, self._target_updater, self.compilers["optimizer step"])
        self.stops_updating, self.after_update = (
            CompiledHook(name, group, algorithm, extending, self.compilers[name])
            for name, extending in (
                ("stops_updating", []),
                ("after_update", extensions.with_after_update),
            )
        )
        self._procedures = [
            p.procedure for p in (self.stops_updating, self.step, self.after_update)
        ]
        self.optimizer_replay, self._target_replay = ReplayedStep(), ReplayedStep()

    def __call__(self, minibatch: Minibatch, result: Gradients | None = None) -> UpdateResult:
        """Update on `minibatch`. `result` has its gradients, if they are computed already."""
        algorithm, group = self._algorithm, self._group

        # Loss, backward pass and clipping. This runs `LossGradients`, or its compiled graph.
        try:
            result = result or self.compute_gradients(minibatch)
        except REFUSALS as error:
            loss = self.eager_gradients.module
            if text := explain_failed_loss(group, minibatch.gather(), loss, algorithm.group_map):
                raise DivergedError(text) from error
            raise
        values = dict(result.values)
        td_errors = {key: errors.clone() for key, errors in result.td_errors.items()}
        may_compile = self._may_compile_step(result)
        if self.stops_updating(values, may_compile=may_compile):
            return UpdateResult(values, td_errors, is_applied=False)
        self._require_finite(result, minibatch)

        # Optimizer step and target networks. One graph does both, or else torch and TorchRL do.
        frozen = frozenset(map(id, algorithm.resting_parameters(group)))
        if not (may_compile and self.step.run(result.gradients, frozen)):
            self._step_optimizers(result.gradients, frozen)
            self._update_targets(result.gradients)

        algorithm.count_updates(group, 1)
        self.after_update(may_compile=may_compile)
        return UpdateResult(values, td_errors, is_applied=True)

    def check_guards(self) -> None:
        """Check whether other code, such as a callback, has invalidated the compiled update."""
        self.compute_gradients.check_guards()
        for procedure in self._procedures:  # They check their other guards whenever they are used.
            procedure.check_libraries()
        self.discard_replays()

    def finish_restore(self) -> None:
        """Forget what was derived from the state that a checkpoint has replaced."""
        self.discard_replays()

    def discard_replays(self) -> None:
        """Discard the recorded kernels of the optimizer step and of the target update."""
        self.optimizer_replay, self._target_replay = ReplayedStep(), ReplayedStep()

    def has_standard_optimizers(self) -> bool:
        """Return whether every optimizer is a library's, with no hook and no patched `step`."""
        return all(map(is_standard, self._optimizers.values()))

    def find_graph_break(self) -> str | None:
        """Say which of the step and the hooks has fallen back to eager, and why, if one has."""
        for name, compiler in self.compilers.items():
            if compiler.graph_break_reason is not None:
                return f"its {name} cannot be compiled: {compiler.graph_break_reason}"
        return None

    @property
    def has_counters(self) -> bool:
        """Whether each update changes a count in Python, which a user's code might read."""
        counts = type(self._algorithm).count_updates is not Algorithm.count_updates
        return counts or type(self._target_updater) is HardUpdate

    @contextmanager
    def count_ahead(self) -> Iterator[None]:
        """Advance those counts inside the block, so that a guard on one of them fails."""
        updater: Any = self._target_updater
        self._algorithm.count_updates(self._group, 1)
        if is_hard := type(updater) is HardUpdate:
            updater.counter += 1
        try:
            yield
        finally:
            self._algorithm.count_updates(self._group, -1)
            if is_hard:
                updater.counter -= 1

    def can_repeat(self) -> bool:
        """Return whether the graphs that are compiled may be run by other code than `__call__`."""
        if not self._compiler.active or self._compiler.is_recheck_due:
            return False
        return all(p.compiler.active and not p.is_recheck_due for p in self._procedures)

    def record_repeats(self, n_gradients: int, n_steps: int, *, needs_hook: bool) -> None:
        """Count what a routine has done. `needs_hook` says that its last `after_update` failed."""
        self.compute_gradients.record_repeats(n_gradients)
        self.step.count_steps(n_steps)
        self.step.procedure.record_calls(n_steps)
        self._algorithm.count_updates(self._group, n_steps)
        for hook, calls in (
            (self.stops_updating, n_steps),
            (self.after_update, n_steps - needs_hook),
        ):
            if hook.is_defined:
                hook.procedure.record_calls(calls)
        if needs_hook:
            self.after_update(may_compile=False)
            self.check_guards()

    def _may_compile_step(self, result: Gradients) -> bool:
        """Return whether the step can be compiled, and `result` is in memory that it can read."""
        return self.compute_gradients.has_returned(result) and self.step.can_compile()

    def _step_optimizers(self, gradients: list[Tensor | None], frozen: frozenset[int]) -> None:
        def step() -> None:
            self._has_new_storage = step_optimizers(self._optimizers.values(), gradients, frozen)

        settings = [*self._read_settings(), frozen]
        self.optimizer_replay.run(step, gradients, settings, self.has_standard_optimizers)
        if self._has_new_storage:  # As after `p.data = ...`. Compiled code reads the old storage.
            self._has_new_storage = False
            self.check_guards()

    def _update_targets(self, gradients: list[Tensor | None]) -> None:
        updater: Any = self._target_updater
        # Only Polyak averaging can be replayed: others count steps in Python.
        if type(updater) is SoftUpdate:
            self._target_replay.run(updater.step, gradients, [updater.eps], lambda: True)
        elif updater is not None:
            updater.step()

    def _read_settings(self) -> list[Any]:
        """Return the optimizers' hyperparameters, such as the learning rate, for comparison."""
        groups = [group for each in self._optimizers.values() for group in each.param_groups]
        values = [value for group in groups for value in group.values()]
        return [id(value) if isinstance(value, Tensor | list) else value for value in values]

    def _require_finite(self, result: Gradients, minibatch: Minibatch) -> None:
        for name, is_finite in zip(self._optimizers, result.is_finite.tolist(), strict=True):
            if not is_finite:
                eager, names = self.eager_gradients, self._algorithm.group_map
                sample, group = minibatch.gather(), self._group
                raise DivergedError(
                    explain_update(name, group, result.values, sample, eager.module, names, eager)
                )


class LossGradients:
    """Computes the loss of a minibatch, and its clipped gradients.

    Each optimizer minimizes the entry of the loss that has its name, plus the extensions' losses.
    This is the eager definition; the compiled update is a trace of `__call__`.
    """

    def __init__(
        self,
        group: str,
        algorithm: Algorithm,
        extensions: GroupExtensions,
        optimizers: dict[str, Optimizer],
    ):
        self.module, _ = algorithm.get_loss_and_updater(group)
        self._group, self._algorithm, self._optimizers = group, algorithm, optimizers
        self._config, self._extensions = algorithm.experiment_config, extensions

    def __call__(self, sample: TensorDictBase) -> Gradients:
        values, td_errors, objectives = self.compute_losses(sample)
        clipped: list[Tensor | None] = []
        is_finite = []
        for name, terms in objectives.items():
            gradients = self.backward(name, terms)
            norm = self.measure(name, gradients, values)
            clipped += [g if g is None else self.clip(g, norm).contiguous() for g in gradients]
            is_finite.append(self.check_finite(name, values))
        return Gradients(values, td_errors, clipped, torch.stack(is_finite))

    def compute_losses(self, sample: TensorDictBase) -> Losses:
        """Run the forward pass of the algorithm's loss, and of the extensions'."""
        extensions = self._extensions
        sample, reward_means = extensions.add_replayed_rewards(sample)
        if self._config.rewards.standardize == "batch" and not self._algorithm.on_policy:
            mask = sample.get((self._group, AGENT_MASK), sample.get(STEP_MASK, None))
            sample = standardize_rewards(sample, self._group, mask)
        precision = autocast_models(True) if self.is_mixed_precision else nullcontext()
        with torch.enable_grad(), precision:
            data = self._algorithm.process_minibatch(self._group, sample)
            untouched = data.copy() if extensions else data  # A loss may write into its input.
            losses = self.module(data)
            flags = self._flag_detached_losses(losses)
            losses = self._algorithm.hook_owner.process_loss_vals(self._group, losses)
            values = flatten_tensors(losses.detach()) | reward_means | flags
            extra_losses = extensions.compute_losses(untouched, values)
            values |= {name: loss.detach() for name, loss in extra_losses.items()}
            values |= extensions.compute_logs(untouched, values)
        td_errors: FlatTensors = {}
        for key in ((self._group, "td_error"), ("td_error",)):
            if (errors := data.get(key, None)) is not None:
                td_errors[key] = errors.detach()
        objectives = {
            name: [*([] if name in extra_losses else [losses[name]]), *extra_losses.values()]
            for name in self._optimizers
        }
        return Losses(values, td_errors, objectives)

    def backward(self, name: str, terms: list[Tensor]) -> list[Tensor | None]:
        """Return the gradient of the sum of `terms`, for each parameter of the optimizer `name`."""
        if not (parameters := list_trained_parameters(self._optimizers[name])):
            return []
        if not all(term.requires_grad for term in terms):
            raise BenchmarlError(
                f"No gradient reaches the weights that {name} of group {self._group!r} trains. "
                "Look for a detach(), no_grad(), argmax() or sample() between the network and "
                "the loss."
            )
        return list(torch.autograd.grad(terms, parameters, retain_graph=True, allow_unused=True))

    def measure(self, name: str, gradients: list[Tensor | None], values: FlatTensors) -> Tensor:
        """Return the norm of the gradients of the optimizer `name`, and add it to `values`."""
        used = [gradient for gradient in gradients if gradient is not None]
        norm = torch.nn.utils.get_total_norm(used, foreach=False).to(values[name].device)
        values[f"grad_norm_{name}"] = norm
        return norm

    def check_finite(self, name: str, values: FlatTensors) -> Tensor:
        """Return whether the loss `name` and its gradients are finite, once those are measured."""
        return (values[name].sum() + values[f"grad_norm_{name}"]).isfinite()

    def _flag_detached_losses(self, losses: TensorDictBase) -> FlatTensors:
        """Return a value to log for each loss that has no gradient, which a health check reads.

        The gradient's norm would not show it, once an entropy bonus is added to that loss.
        """
        return {
            f"detached_{name}": loss.new_ones(())
            for name, optimizer in self._optimizers.items()
            if isinstance(loss := losses.get(name, None), Tensor)
            and not loss.requires_grad
            and list_trained_parameters(optimizer)
        }

    def clip(self, gradient: Tensor, total_norm: Tensor) -> Tensor:
        """Return a gradient clipped by value, or by the norm of all of its optimizer's."""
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
        optimizers = self._optimizers.items()
        trained = [
            part for name, each in optimizers for part in (name, *list_trained_parameters(each))
        ]
        return [self, *trained], []
