"""Callbacks: the user's hooks into a run."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.errors import ConfigError
from benchmarl.storage.checkpoint import OWN_SECTION, is_storable

if TYPE_CHECKING:
    from benchmarl.experiment import Experiment


class Callback:
    """The base class of callbacks. Override the hooks that you need.

    A callback's attributes are saved in checkpoints, and restored when the run resumes.

    Attributes:
        experiment: The running `Experiment`. It is set before any hook is called.

    Example:
        ```python
        class PrintReturn(Callback):
            def on_iteration_end(self, metrics):
                print(self.experiment.total_frames, self.experiment.mean_return)
        ```
    """

    experiment: Experiment = None  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        callback = super().__new__(cls)
        vars(callback)["_constructor_arguments"] = args, kwargs  # For the run's fingerprint.
        return callback

    def on_setup(self) -> None:
        """Run once, after the experiment is built and before a checkpoint is loaded."""

    def on_batch_collected(self, batch: TensorDictBase) -> None:
        """Run after each batch is collected, before training.

        Args:
            batch: The collected frames, shaped `[envs, time]`. Changes to it reach training.
                With `experiment.episodes`, it is one row of whole episodes, `[1, frames]`.
        """

    def on_episode_start(self, step: TensorDictBase, env_index: int) -> None:
        """Run for the first frame of each training episode, once its batch is collected.

        Args:
            step: The frame, without batch dimensions.
            env_index: The index of the parallel environment that plays the episode.
        """

    def on_episode_step(self, step: TensorDictBase, env_index: int) -> None:
        """Run for every collected frame in the order of time, including first and last frames.

        Args:
            step: The frame, without batch dimensions.
            env_index: The index of the parallel environment that plays the episode.
        """

    def on_episode_end(self, step: TensorDictBase, env_index: int) -> None:
        """Run for the last frame of each training episode.

        Args:
            step: The frame. `step["next", group, "episode_reward"]` holds the agents' returns,
                shaped `[n_agents, 1]`.
            env_index: The index of the parallel environment that played the episode.
        """

    def on_train_step(self, batch: TensorDictBase, group: str) -> TensorDictBase | None:
        """Run after each gradient update.

        Args:
            batch: The minibatch of that update.
            group: The group that was updated.

        Returns:
            Values to log under `train/<group>/`, or None. They are not minimized.
        """

    def on_train_end(self, training_td: TensorDictBase, group: str) -> None:
        """Run after all of a group's updates in an iteration.

        Args:
            training_td: The losses and other logged values, shaped `[n_updates]`.
            group: The group that was trained.
        """

    def on_evaluation_end(self, rollouts: list[TensorDictBase]) -> None:
        """Run after each evaluation.

        Args:
            rollouts: One TensorDict for each episode, shaped `[episode length]`.
        """

    def on_iteration_end(self, metrics: dict[str, float]) -> None:
        """Run at the end of each iteration, before a checkpoint is saved.

        Args:
            metrics: The iteration's logged values by name, including an evaluation's.
        """

    def on_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Add entries to a checkpoint. The callback's attributes are saved without this hook.

        Args:
            state_dict: The checkpoint. Add tensors, NumPy arrays, numbers, text, lists or dicts.
        """

    def on_load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Read back the entries that `on_state_dict` added.

        Args:
            state_dict: The checkpoint that the run is restored from.
        """


class CallbackDispatcher:
    """Calls a hook on every callback, in order."""

    def __init__(self, callbacks: list[Callback]):
        self.callbacks = callbacks

    def call(self, hook: str, *args: Any) -> list[Any]:
        """Call the method named `hook` on each callback, and return their results."""
        return [getattr(callback, hook)(*args) for callback in self.callbacks]

    def has_hook(self, hook: str) -> bool:
        """Return whether any callback overrides the method named `hook`."""
        default = getattr(Callback, hook)
        methods = (getattr(callback, hook) for callback in self.callbacks)
        return any(getattr(method, "__func__", None) is not default for method in methods)

    def call_episode_hooks(
        self, batch: TensorDictBase, starts: Tensor, *, is_one_row: bool = False
    ) -> None:
        """Call the episode hooks for a batch. `starts` marks first frames, shaped [envs, time].

        With `is_one_row`, the batch has one episode of each environment, all in the same row.
        """
        ends = batch["next", "done"].squeeze(-1).cpu()
        frames_by_hook = {
            "on_episode_start": starts,
            "on_episode_step": torch.ones_like(ends),
            "on_episode_end": ends,
        }
        # Indexing a TensorDict is slow, so only the frames that some hook wants are indexed.
        hooks = list(filter(self.has_hook, frames_by_hook))
        if hooks:
            due = torch.stack([frames_by_hook[hook].T for hook in hooks], dim=-1)
            envs = (starts[0].cumsum(0) - 1).tolist()
            for time, row, hook in due.nonzero().tolist():
                self.call(hooks[hook], batch[row, time], envs[time] if is_one_row else row)

    def add_checkpoint_entries(self, checkpoint: dict[str, Any]) -> None:
        """Call `on_state_dict`, and drop the entries that a checkpoint cannot hold."""
        built_in_keys = set(checkpoint)
        for callback in self.callbacks:
            before = dict(checkpoint)
            callback.on_state_dict(checkpoint)
            for key in before.keys() & checkpoint.keys():
                if checkpoint[key] is not before[key]:
                    warnings.warn(
                        f"{type(callback).__name__} overwrites the checkpoint's entry {key!r}. "
                        "Give each callback keys of its own.",
                        stacklevel=1,
                    )
        for key in checkpoint.keys() - built_in_keys:
            if not is_storable(checkpoint[key]):
                del checkpoint[key]  # Losing the whole checkpoint over it would be worse.
                checkpoint[OWN_SECTION]["unsaved"].append(f"the entry {key!r} of on_state_dict")
                warnings.warn(
                    f"The checkpoint leaves out its entry {key!r}. In on_state_dict, save tensors, "
                    "NumPy arrays, numbers, text, lists and dicts, not other objects.",
                    stacklevel=1,
                )


class CallbackNotifier:
    """The base class of `Experiment`, which holds its callbacks."""

    def __init__(self, experiment: CallbackNotifier, callbacks: Iterable[Callback] | None):
        listed = list(callbacks) if isinstance(callbacks, Iterable) else []
        is_single_callback = isinstance(callbacks, Callback | type)
        if is_single_callback or not all(isinstance(callback, Callback) for callback in listed):
            raise ConfigError(f"callbacks is {callbacks!r}, but must be like [MyCallback()].")
        self._callback_dispatcher = CallbackDispatcher(listed)
        for callback in listed:
            _warn_of_misspelled_hooks(callback)
            callback.experiment = cast("Experiment", experiment)

    @property
    def callbacks(self) -> list[Callback]:
        """The callbacks, in the order in which they are called."""
        return self._callback_dispatcher.callbacks

    @callbacks.setter
    def callbacks(self, callbacks: list[Callback]) -> None:
        # A subclass may assign them before it calls `super().__init__`.
        vars(self).setdefault("_callback_dispatcher", CallbackDispatcher([])).callbacks = callbacks


def _warn_of_misspelled_hooks(callback: Callback) -> None:
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for name in set(dir(callback)) - set(hooks):
        if name.startswith("on_") and (close := difflib.get_close_matches(name, hooks, 1, 0.85)):
            warnings.warn(f"{name} is not a hook. Did you mean {close[0]}?", stacklevel=4)
