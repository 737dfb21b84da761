"""Hooks into a run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensordict import TensorDictBase


class Callback:
    """Override the hooks that you need. `experiment` is set before any of them runs."""

    experiment: Any = None

    def on_setup(self) -> None:
        """At the end of construction, before a checkpoint is loaded."""

    def on_batch_collected(self, batch: TensorDictBase) -> None:
        """`batch` is shaped [envs, time]. Changes to it reach training."""

    def on_train_step(self, batch: TensorDictBase, group: str) -> TensorDictBase | None:
        """After each update. What is returned is logged, not minimised."""

    def on_train_end(self, training_td: TensorDictBase, group: str) -> None:
        """`training_td` stacks the values of the iteration's updates."""

    def on_evaluation_end(self, rollouts: list[TensorDictBase]) -> None:
        """One rollout for each episode, cut at its end."""

    def on_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Add entries to a checkpoint: tensors, NumPy arrays and plain data."""

    def on_load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Read those entries back."""


class CallbackNotifier:
    """Calls a hook on every callback, in order."""

    def __init__(self, experiment: Any, callbacks: Iterable[Callback] | None):
        self.callbacks = list(callbacks or ())
        for callback in self.callbacks:
            callback.experiment = experiment

    def _notify(self, hook: str, *args: Any) -> list[Any]:
        return [getattr(callback, hook)(*args) for callback in self.callbacks]

    def _has_hook(self, hook: str) -> bool:
        default = getattr(Callback, hook)
        return any(
            getattr(getattr(c, hook), "__func__", None) is not default for c in self.callbacks
        )
