"""Explains a loss or a gradient that is not finite. Nothing here runs until one has been found."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.overrides import TorchFunctionMode

from benchmarl.provenance import is_user_file
from benchmarl.rng import local_seed
from benchmarl.rollout.non_finite import (
    describe_huge_input,
    explain_weights,
    find_holder,
    list_causes,
)
from benchmarl.tensordict_utils import FlatTensors, get_tensors
from benchmarl.utils import key_as_tuple

# What algorithms add to a batch, in the order in which each is computed from those before it.
_DERIVED = ("log_prob", "state_value", "value_target", "advantage")
_NOT_APPLIED = "The update was not applied, and the checkpoints are intact."


def explain_update(
    name: str,
    group: str,
    values: FlatTensors,
    sample: TensorDictBase,
    loss: nn.Module,
    group_map: Mapping[str, list[str]],
    compute_gradients: Callable[[TensorDictBase], Any],
) -> str:
    """Say what first held the value that is not finite: a weight, an input, a loss or a gradient.

    Args:
        name: The loss term whose optimizer has met the value.
        group: The group that was being trained.
        values: The losses and the other logged values of the update.
        sample: The minibatch.
        loss: The module with the group's networks.
        group_map: The names of each group's agents.
        compute_gradients: Repeats the forward and the backward pass eagerly.
    """
    entries = {"/".join(key_as_tuple(key)): value.sum().item() for key, value in values.items()}
    faulty = [k for k, v in entries.items() if not abs(v) < torch.inf and "grad_norm" not in k]
    # An extension's loss is added to every optimizer's, so it may be the cause of this one's.
    losses = [key for key in faulty if key.startswith("loss")]
    if losses:
        name = name if name in losses else losses[0]
        text = f"{name} of group {group!r} is {entries[name]:g}."
    else:
        text = (
            f"{name} of group {group!r} is finite ({entries[name]:g}), but its gradient norm is "
            f"{entries[f'grad_norm_{name}']:g}."
        )

    if not (cause := _find_earlier_cause(sample, loss, group_map)):
        cause = "The weights and the minibatch are finite."
        if others := [key for key in faulty if key != name]:
            cause += f" Also not finite: {', '.join(others)}."
        if huge := describe_huge_input(get_tensors(sample)):
            cause += f" {huge}. Scale it down in the task."
        elif operation := not losses and _find_faulty_derivative(compute_gradients, sample):
            cause += f" {operation} Look for a root, a norm, a logarithm or a division at 0."
        else:
            cause += " Look for a division by zero or a logarithm of it, or lower experiment.lr."
    return f"{text} {cause} {_NOT_APPLIED}"


def explain_failed_loss(
    group: str, sample: TensorDictBase, loss: nn.Module, group_map: Mapping[str, list[str]]
) -> str | None:
    """Name a value that is not finite, and on which a loss has raised an error, if there is one."""
    cause = _find_earlier_cause(sample, loss, group_map)
    return cause and f"The loss of group {group!r} cannot be computed. {cause} {_NOT_APPLIED}"


def _find_earlier_cause(
    sample: TensorDictBase, loss: nn.Module, group_map: Mapping[str, list[str]]
) -> str | None:
    """Search the collected entries, the weights, and then what is computed from both."""
    tensors, batch_dims = get_tensors(sample), sample.ndim
    for key, tensor in list_causes(tensors):
        if holder := find_holder(key, tensor):
            return (
                f"In the minibatch, {holder.describe(group_map, batch_dims)}. If the task did not "
                "give that, a callback, process_batch, a normalizer or the saved buffer did."
            )
    if weights := explain_weights(loss):
        return f"Before that, {weights}. Lower experiment.lr."
    for name in _DERIVED:
        for path, tensor in tensors.items():
            if key_as_tuple(path)[-1] == name and (holder := find_holder(path, tensor)):
                return (
                    "The minibatch's observations, actions and rewards are finite, but "
                    f"{holder.describe(group_map, batch_dims)}. Look at the network that computes "
                    "it, or lower experiment.lr."
                )
    return None


def _find_faulty_derivative(
    compute_gradients: Callable[[TensorDictBase], Any], sample: TensorDictBase
) -> str | None:
    """Name the operation whose derivative is first not finite, and the user's line that has it."""
    watch = _BackwardWatch()
    with (
        warnings.catch_warnings(action="ignore"),
        local_seed(),
        contextlib.suppress(Exception),  # The explanation can do without this.
        torch.autograd.detect_anomaly(check_nan=False),  # This records each operation's stack.
        watch,
    ):
        compute_gradients(sample)
    if not watch.faulty:
        return None
    node = watch.faulty[0]
    stack = "".join(node.metadata.get("traceback_", ())).partition("_find_faulty_derivative")[2]
    lines = re.findall(r'File "([^"]+)", line (\d+)', stack)
    own = [f" at {Path(file).name}:{line}" for file, line in lines if is_user_file(file)]
    operation = node.name().partition("Backward")[0]
    return f"The first derivative that is not finite is that of {operation}{''.join(own[-1:])}."


class _BackwardWatch(TorchFunctionMode):
    """Lists the nodes of backward passes whose results are not finite, in the order of running."""

    def __init__(self) -> None:
        super().__init__()
        self.faulty: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            waiting, seen = [loss.grad_fn for loss in args[0]], {None}
            for node in waiting:
                if node not in seen:
                    seen.add(node)
                    node.register_hook(functools.partial(self._note, node))
                    waiting += [following for following, _ in node.next_functions]
        return func(*args, **(kwargs or {}))

    def _note(self, node: Any, results: Any, _: Any) -> None:
        if not all(result is None or result.isfinite().all() for result in results):
            self.faulty.append(node)
