"""Checking the observations that a user gives to `Policy.act`, and converting them to tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarl.environments.vector.adapters import StepResult
from benchmarl.environments.vector.specs import GroupSpec
from benchmarl.errors import ConfigError, ObservationError
from benchmarl.policies.actor import ACTION_MASK, ACTIVE_MASK, Actor, Port


class ActorInputs(NamedTuple):
    """The inputs of one actor, and what is needed to return its actions in the caller's format.

    Attributes:
        tensors: One tensor for each of the actor's inputs, shaped [batch, agents, ...].
        batch_shape: The caller's batch dimensions, which `tensors` have flattened into one.
        is_torch: Whether the caller gave tensors, and not arrays.
        active_agents: If the caller named agents, the index of each one that acts.
    """

    tensors: list[Tensor]
    batch_shape: tuple[int, ...]
    is_torch: bool
    active_agents: dict[Any, int]

    def format_actions(self, actions: Tensor) -> Any:
        """Give actions shaped [batch, agents, ...] the caller's type and batch dimensions."""
        converted = actions if self.is_torch else actions.cpu().numpy()
        return converted.reshape(*self.batch_shape, *converted.shape[1:])


def read_group_observation(actor: Actor, observation: Any, device: torch.device) -> ActorInputs:
    """Convert a group's observation: an array shaped [..., agents, features], or a dict of such."""
    values = [_find_value(actor, observation, port, actor.group) for port in actor.inputs]
    return _make_inputs(actor, values, isinstance(values[0], Tensor), {}, device)


def read_agent_observations(
    actor: Actor, observations: Mapping[Any, Any], device: torch.device
) -> ActorInputs:
    """Stack the observations of all of a group's agents, which may be batched, as in VMAS."""
    by_name = {str(agent): value for agent, value in observations.items()}
    if missing := [agent for agent in actor.agents if agent not in by_name]:
        raise ObservationError(
            f"{missing[0]} has no observation. Give one for every agent of {actor.group}."
        )
    values: list[Tensor | None] = []
    for port in actor.inputs:
        per_agent = [_find_value(actor, by_name[agent], port, agent) for agent in actor.agents]
        if per_agent[0] is None:
            values.append(None)
            continue
        agent_port = port._replace(shape=port.shape[1:])
        checked = [
            _check_value(value, agent_port, agent)
            for agent, value in zip(actor.agents, per_agent, strict=True)
        ]
        if len({tuple(value.shape) for value in checked}) > 1:
            raise ObservationError(
                f"The agents of {actor.group} have different batch dimensions. "
                "Give every agent's observation the same ones."
            )
        values.append(torch.stack([*map(torch.as_tensor, checked)], -1 - len(agent_port.shape)))
    first_value = _find_value(actor, by_name[actor.agents[0]], actor.inputs[0], "")
    active_agents = {agent: actor.agents.index(str(agent)) for agent in observations}
    return _make_inputs(actor, values, isinstance(first_value, Tensor), active_agents, device)


def read_space_observations(
    actor: Actor,
    group: GroupSpec,
    observations: Mapping[Any, Any],
    infos: Mapping[Any, Any],
    device: torch.device,
) -> ActorInputs:
    """Encode one environment's observations, which are values of its Gymnasium spaces.

    Agents that are missing from `observations`, or that have no allowed action, are inactive.
    """
    step, action_masks = StepResult(dict(observations), dict(infos), [], []), {}
    try:
        for agent in observations if group.mask_in is not None else ():
            if group.mask_in == "info" and agent not in infos:
                raise ObservationError(
                    f"The action_mask of {agent} is in its info. Call act(observations, infos)."
                )
            action_masks[agent] = group.read_action_mask(agent, step)
        arrays = encode_space_observations(group, observations, action_masks)
    except ConfigError as error:
        raise ObservationError(str(error)) from None
    indices = {agent: actor.agents.index(str(agent)) for agent in observations}
    active_agents = {agent: i for agent, i in indices.items() if arrays[ACTIVE_MASK,][i]}
    values = [arrays[port.path] for port in actor.inputs]
    return _make_inputs(actor, values, False, active_agents, device)


def encode_space_observations(
    group: GroupSpec, observations: Mapping[Any, Any], action_masks: Mapping[Any, np.ndarray]
) -> dict[tuple[str, ...], np.ndarray]:
    """Return a group's observations and masks as arrays shaped [agents, ...], by their keys.

    Raises:
        ConfigError: If an observation does not fit its space.
    """
    n_agents = len(group.agents)
    arrays = {leaf.key: np.zeros((n_agents, *leaf.shape), leaf.dtype) for leaf in group.leaves}
    arrays[ACTIVE_MASK,] = np.zeros(n_agents, bool)
    if group.mask_in is not None:
        arrays[ACTION_MASK,] = np.ones((n_agents, group.actions.mask_size), bool)
    for agent, observation in observations.items():
        index = group.agents.index(str(agent))
        if group.mask_in is not None:
            if not action_masks[agent].any():
                continue  # An empty mask marks an agent that waits for its turn.
            arrays[ACTION_MASK,][index] = action_masks[agent]
        for leaf in group.leaves:
            arrays[leaf.key][index] = leaf.read(observation, str(agent))
        arrays[ACTIVE_MASK,][index] = True
    return arrays


def _find_value(actor: Actor, observation: Any, port: Port, owner: str) -> Any:
    """Return the part of `observation` that feeds `port`, or None for an omitted active mask.

    The caller may leave out the outer key "observation". `owner` is named in an error.
    """
    paths = [port.path, port.path[1:]] if port.path[0] == "observation" else [port.path]
    if not hasattr(observation, "keys") and port is actor.inputs[0]:
        return observation
    for path in paths:
        value = observation
        for key in path:
            value = value.get(key, None) if hasattr(value, "keys") else None
        if value is not None and not hasattr(value, "keys"):
            return value
    if port.path == (ACTIVE_MASK,):
        return None
    required = (each for each in actor.inputs if each.path != (ACTIVE_MASK,))
    entries = ", ".join(f"{each.name} {list(each.shape)}" for each in required)
    raise ObservationError(f"{owner} has no {port.name}. Give a dict with: {entries}.")


def _check_value(value: Any, port: Port, owner: str) -> Any:
    """Return `value` as a tensor or an array whose last dimensions are those of `port`.

    An array is not converted yet, since a NumPy call costs a fraction of a PyTorch call.
    """
    if isinstance(value, Tensor):
        value = value.detach()
    else:
        try:
            # This copies, because PyTorch cannot share a read-only or reversed array.
            value = np.array(value, order="C")
        except ValueError:
            value = np.array(None)
        if value.dtype.kind not in "biuf":
            raise ObservationError(f"The {port.name} of {owner} is not an array of numbers.")
    if value.shape[max(value.ndim - len(port.shape), 0) :] != port.shape:
        raise ObservationError(
            f"The {port.name} of {owner} has shape {list(value.shape)}, but the policy needs "
            f"{list(port.shape)}, with any batch dimensions in front."
        )
    return value


def _make_inputs(
    actor: Actor,
    values: list[Any],
    is_torch: bool,
    active_agents: dict[Any, int],
    device: torch.device,
) -> ActorInputs:
    """Check that `values`, one for each input, share their batch dimensions, and convert them."""
    tensors, batch_shape = [], None
    for port, value in zip(actor.inputs, values, strict=True):
        if value is None:  # Without an active mask, every agent acts.
            value = np.ones((*(batch_shape or ()), *port.shape), bool)
        value = _check_value(value, port, actor.group)
        leading_shape = tuple(value.shape[: value.ndim - len(port.shape)])
        if batch_shape is None:
            batch_shape = leading_shape
        if leading_shape != batch_shape:
            raise ObservationError(
                f"The {port.name} of {actor.group} has the batch dimensions {list(leading_shape)}, "
                f"but its {actor.inputs[0].name} has {list(batch_shape)}."
            )
        if 0 in batch_shape:
            raise ObservationError(f"The {port.name} of {actor.group} is an empty batch.")
        tensors.append(_to_tensor(value, port, actor.group, device))
    return ActorInputs(tensors, batch_shape or (), is_torch, active_agents)


def _to_tensor(value: Any, port: Port, group: str, device: torch.device) -> Tensor:
    """Return `value` shaped [batch, *port.shape] with the port's dtype, unless that loses data."""
    # A discrete action chosen from NaN would look like any other. Only vectors are checked,
    # because the padding in a set of entities may be NaN.
    if len(port.shape) == 2 and not math.isfinite(value.sum()):
        raise ObservationError(f"The {port.name} of {group} is not finite: it has NaN or inf.")
    value = value.reshape(-1, *port.shape)
    tensor = value.contiguous() if isinstance(value, Tensor) else torch.from_numpy(value)
    if port.dtype == torch.uint8 and tensor.is_floating_point():
        raise ObservationError(
            f"The {port.name} of {group} holds floats, but the policy learned from "
            "bytes. Give it as uint8, from 0 to 255."
        )
    is_integer = not (port.dtype.is_floating_point or port.dtype == torch.bool)
    if is_integer and tensor.dtype != port.dtype and (tensor.to(port.dtype) != tensor).any():
        raise ObservationError(
            f"The {port.name} of {group} has values that {port.dtype}, which the policy "
            "learned from, cannot hold."
        )
    is_ready = tensor.dtype == port.dtype and tensor.device == device
    return tensor if is_ready else tensor.to(device, port.dtype)
