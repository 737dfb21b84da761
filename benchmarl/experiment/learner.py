"""Training one group."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Transform

from benchmarl.algorithms import Algorithm
from benchmarl.compilation.compiler import Compiler
from benchmarl.errors import DivergedError
from benchmarl.experiment.compiled_gradients import CompiledGradients
from benchmarl.experiment.config import ExperimentConfig
from benchmarl.experiment.gradients import Gradients, Minibatch, Objective
from benchmarl.experiment.leaves import Leaves, leaves_of

AfterUpdate = Callable[[TensorDictBase], Iterable[TensorDictBase | None]]


class Learner:
    """Owns a group's loss, optimisers, target updater and buffer."""

    def __init__(
        self,
        group: str,
        algorithm: Algorithm,
        config: ExperimentConfig,
        *,
        buffer_transforms: list[Transform],
        compiler: Compiler,
    ):
        self.group = group
        self.compiler = compiler
        self.loss, self.target_updater = algorithm.get_loss_and_updater(group)
        self.buffer = algorithm.get_replay_buffer(group, buffer_transforms)
        self.optimizers = {
            name: config.make_optimizer([p for p in parameters if p.is_floating_point()])
            for name, parameters in algorithm.get_parameters(group).items()
        }
        self._algorithm = algorithm
        self._config = config
        self._objective = Objective(group, algorithm, config, self.optimizers)
        self._compiled = CompiledGradients(self._objective, compiler)
        self._as_configured = self._hyperparameters()

    def train(self, batch: TensorDictBase, after_update: AfterUpdate | None) -> TensorDictBase:
        """Learn from a collected batch. Returns the values of the updates, stacked."""
        unused: list[Any] = [group for group in self._algorithm.group_map if group != self.group]
        unused += ["info", (self.group, "info")]
        batch = batch.exclude(*unused, *(("next", key) for key in unused)).copy()
        batch = self._algorithm.process_batch(self.group, batch.to(self._config.train_device))
        self.buffer.empty()
        self.buffer.extend(batch.reshape(-1))

        n_updates = self._config.updates_per_iteration(self._algorithm.on_policy)
        # Keeping each update's small tensors would fragment the heap between large ones.
        columns: Leaves = {}
        self._compiled.look_for_changes()
        for update, minibatch in zip(range(n_updates), self._minibatches(), strict=False):
            # A short last minibatch is not worth a compile of its own.
            is_whole = len(minibatch.rows) == self.buffer.batch_size
            result = (is_whole and self._compiled(minibatch)) or self._objective(minibatch)
            self._apply(result)
            if after_update is not None:
                for extra in after_update(minibatch.gather()):
                    result.values.update(
                        {} if extra is None else leaves_of(TensorDict(dict(extra)).detach())
                    )
                self._compiled.look_for_changes()
            for key, value in result.values.items():
                if key not in columns:  # NaN stays where a callback returns nothing.
                    columns[key] = torch.full(
                        (n_updates, *value.shape), torch.nan, device=value.device
                    )
                # An entry for each frame has another shape in a short minibatch.
                fits = value.shape == columns[key].shape[1:]
                columns[key][update] = value if fits else value.float().mean()
        return TensorDict(columns, n_updates)

    def _minibatches(self) -> Iterator[Minibatch]:
        buffer = self.buffer
        stored = buffer.storage[: len(buffer)]
        while True:
            if len(buffer.transform):
                sample = buffer.sample()
                yield Minibatch(sample, torch.arange(len(sample)))
            else:
                yield Minibatch(stored, buffer.sampler.sample(buffer.storage, buffer.batch_size)[0])

    def _apply(self, result: Gradients) -> None:
        for name, is_finite in zip(self.optimizers, result.finite.tolist(), strict=True):
            if not is_finite:
                raise DivergedError(
                    f"{name} of group {self.group!r} is {result.values[name]:g}, and its "
                    f"gradient's norm {result.values[f'grad_norm_{name}']:g}. The update was not "
                    "applied, and the checkpoints are intact. Look for rewards or observations "
                    "that are not finite, or lower experiment.lr."
                )
        gradients = iter(result.gradients)
        for name, optimizer in self.optimizers.items():
            parameters = self._objective.parameters(name)
            for parameter in parameters:
                parameter.grad = next(gradients)
            optimizer.step()
            for parameter in parameters:
                parameter.grad = None
        if self.target_updater is not None:
            self.target_updater.step()

    def _hyperparameters(self) -> dict[str, Any]:
        """The config's values, as the state of the loss and the optimisers repeats them."""
        return {
            "loss": {name: b.item() for name, b in self.loss.named_buffers() if b.ndim == 0},
            "optimizer": dict(next(iter(self.optimizers.values())).defaults),
        }

    def state_dict(self) -> dict[str, Any]:
        """The buffer is not in it: each iteration fills it anew."""
        state = {
            "loss": self.loss.state_dict(),
            "optimizers": {name: value.state_dict() for name, value in self.optimizers.items()},
            "target_updater": self.target_updater and self.target_updater.state_dict(),
            "as_configured": self._as_configured,
            "compiler": self.compiler.state_dict(),
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Saved values win, a schedule's too, except where the config has changed."""
        changed = {
            part: {k: v for k, v in values.items() if state["as_configured"][part].get(k) != v}
            for part, values in self._as_configured.items()
        }
        self.loss.load_state_dict(state["loss"])
        for name, value in changed["loss"].items():
            self.loss.get_buffer(name).fill_(value)
        for name, optimizer in self.optimizers.items():
            saved = copy.deepcopy(state["optimizers"][name])
            for parameter_group in saved["param_groups"]:
                parameter_group.update(changed["optimizer"])
            optimizer.load_state_dict(saved)
        if self.target_updater is not None:
            self.target_updater.load_state_dict(state["target_updater"])
        self.compiler.load_state_dict(state["compiler"])
