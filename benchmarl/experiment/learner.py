"""Training one group."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Transform

from benchmarl.algorithms import Algorithm
from benchmarl.compilation.compiler import Compiler
from benchmarl.errors import DivergedError
from benchmarl.experiment.compiled_gradients import CompiledGradients
from benchmarl.experiment.config import ExperimentConfig
from benchmarl.experiment.gradients import Gradients, Objective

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
        unused = [group for group in self._algorithm.group_map if group != self.group]
        unused += ["info", (self.group, "info")]
        batch = batch.exclude(*unused, *(("next", key) for key in unused)).copy()
        batch = self._algorithm.process_batch(self.group, batch.to(self._config.train_device))
        self.buffer.empty()
        self.buffer.extend(batch.reshape(-1))

        rows = []
        self._compiled.look_for_changes()
        for _ in range(self._config.updates_per_iteration(self._algorithm.on_policy)):
            minibatch = self.buffer.sample()
            # A short last minibatch is not worth a compile of its own.
            is_whole = len(minibatch) == self.buffer.batch_size
            result = (is_whole and self._compiled(minibatch)) or self._objective(minibatch)
            self._apply(result)
            rows.append(result.values)
            if after_update is not None:
                for extra in after_update(minibatch):
                    result.values.update({} if extra is None else extra.detach().items(True, True))
                self._compiled.look_for_changes()
        # A callback may return an entry after some updates only.
        common = [key for key in rows[0] if all(key in row for row in rows)]
        return TensorDict(
            {key: torch.stack([row[key] for row in rows]) for key in common}, len(rows)
        )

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
