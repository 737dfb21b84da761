"""Reading the file that declares the groups, agents and spaces of an outside environment."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarl.configuration.fields import check_value
from benchmarl.configuration.limits import MAX_SPACE_VALUES
from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vector.observations import ObservationLeaf, list_observation_leaves
from benchmarl.environments.vector.specs import GroupSpec, VectorEnvSpec, check_group_name
from benchmarl.errors import ConfigError, suggest_nearest

# The required and the optional keys of each type of space, named as Gymnasium's arguments are.
_KEYS = {
    "Box": (("shape",), ("low", "high", "dtype")),
    "Discrete": (("n",), ("start",)),
    "MultiDiscrete": (("nvec",), ()),
    "MultiBinary": (("n",), ()),
    "Dict": (("spaces",), ()),
    "Tuple": (("spaces",), ()),
}
_DTYPES = ("float32", "float64", "uint8", "int32", "int64")


def make_env_spec(declared: Any, *, name: str, flatten: bool) -> VectorEnvSpec:
    """Return the spec that the content of a spaces file declares.

    Raises:
        ConfigError: If the content is invalid. The message names the key.
    """
    _check_keys(declared, "task.spaces", ["groups"], ["state"])
    if not (by_name := check_value("task.spaces.groups", declared["groups"], dict, {})):
        raise ConfigError("task.spaces.groups is empty. Declare at least one group.")
    groups = [_make_group(str(group), fields, flatten) for group, fields in by_name.items()]
    agents = [agent for group in groups for agent in group.agents]
    if len(set(agents)) < len(agents):
        twice = next(agent for agent in agents if agents.count(agent) > 1)
        raise ConfigError(f"task.spaces has the agent {twice!r} twice. Put each in one group.")
    state = None
    if declared.get("state") is not None:
        space = _make_space(declared["state"], "task.spaces.state")
        if not isinstance(space, spaces.Box):
            raise ConfigError("task.spaces.state must be a Box.")
        state = ObservationLeaf.from_space((), ("state",), space, flatten=flatten)
    return VectorEnvSpec(name, groups, state)


def _make_group(name: str, fields: Any, flatten: bool) -> GroupSpec:
    where = f"task.spaces.groups.{name}"
    check_group_name(name, "task.spaces")
    _check_keys(fields, where, ["agents", "observation", "action"], ["action_mask"])
    agents = fields["agents"]
    if not (isinstance(agents, list) and agents and all(type(a) in (str, int) for a in agents)):
        raise ConfigError(f"{where}.agents is {agents!r}, but must be a list of names.")
    observation = _make_space(fields["observation"], f"{where}.observation")
    if isinstance(observation, spaces.Dict) and "action_mask" in observation.spaces:
        raise ConfigError(
            f"Take action_mask out of {where}.observation, and set it to true beside."
        )
    actions = ActionCodec(_make_space(fields["action"], f"{where}.action"), name)
    is_masked = check_value(f"{where}.action_mask", fields.get("action_mask", False), bool, {})
    if is_masked:
        if not actions.choices:
            raise ConfigError(f"{where}.action_mask is true, but only discrete actions have masks.")
        mask = spaces.MultiBinary(actions.mask_size)
        observation = spaces.Dict({"observation": observation, "action_mask": mask})
    leaves = list_observation_leaves(observation, flatten=flatten)
    return GroupSpec(
        name, [*map(str, agents)], leaves, actions, "observation" if is_masked else None
    )


def _make_space(fields: Any, where: str) -> spaces.Space:
    kind = fields.get("type") if isinstance(fields, Mapping) else None
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ConfigError(
            f"{where} must be a space such as {{type: Discrete, n: 2}}, whose type is one of "
            f"{', '.join(_KEYS)}."
        )
    required, optional = _KEYS[kind]
    _check_keys(fields, where, ["type", *required], optional)
    if kind in ("Dict", "Tuple"):
        parts = check_value(
            f"{where}.spaces", fields["spaces"], dict if kind == "Dict" else list, {}
        )
        if not parts:
            raise ConfigError(f"{where}.spaces is empty.")
        items = parts.items() if kind == "Dict" else enumerate(parts)
        made = {str(key): _make_space(part, f"{where}.spaces.{key}") for key, part in items}
        return spaces.Dict(made) if kind == "Dict" else spaces.Tuple(made.values())
    key = required[0]
    given = fields[key] if kind in ("Box", "MultiDiscrete") else [fields[key]]
    if not (isinstance(given, list) and all(type(size) is int and size > 0 for size in given)):
        form = "a positive integer" if key == "n" else "a list of positive integers"
        raise ConfigError(f"{where}.{key} is {fields[key]!r}, but must be {form}.")
    if not 0 < (math.prod(given) if kind == "Box" else sum(given)) <= MAX_SPACE_VALUES:
        raise ConfigError(f"{where} must have between 1 and {MAX_SPACE_VALUES:,} values.")
    if kind == "Discrete":
        start = check_value(f"{where}.start", fields.get("start", 0), int, {})
        return spaces.Discrete(given[0], start=start)
    if kind == "MultiBinary":
        return spaces.MultiBinary(given[0])
    return spaces.MultiDiscrete(given) if kind == "MultiDiscrete" else _make_box(fields, where)


def _make_box(fields: Mapping[str, Any], where: str) -> spaces.Box:
    dtype = check_value(f"{where}.dtype", fields.get("dtype", "float32"), str, {"choices": _DTYPES})
    shape, is_float = tuple(fields["shape"]), np.dtype(dtype).kind == "f"
    if not is_float and not {"low", "high"} <= fields.keys():
        raise ConfigError(f"{where} holds integers, so it needs low and high.")
    try:
        # NumPy also reads the text that YAML makes of 1e3 and inf.
        low, high = (
            np.broadcast_to(np.array(fields.get(key, default), float), shape)
            for key, default in (("low", -np.inf), ("high", np.inf))
        )
    except (ValueError, TypeError):
        raise ConfigError(
            f"{where}.low and high must each be a number, or an array of shape {list(shape)}."
        ) from None
    if not (low <= high).all():
        raise ConfigError(f"{where}.low must not be above {where}.high.")
    with np.errstate(invalid="ignore"):
        bounds = np.array([low, high]).astype(dtype)
    if not is_float and not np.array_equal(bounds, [low, high]):
        raise ConfigError(f"{where}.low and high must be values of {dtype}.")
    return spaces.Box(bounds[0, ...], bounds[1, ...], shape, bounds.dtype.type)


def _check_keys(
    fields: Any, where: str, required: Collection[str], optional: Collection[str]
) -> None:
    if not isinstance(fields, Mapping):
        raise ConfigError(f"{where} is {fields!r}, but must have the keys {', '.join(required)}.")
    for key in fields:
        if key not in (known := [*required, *optional]):
            raise ConfigError(f"{where} has no key {key!r}. {suggest_nearest(str(key), known)}")
    if missing := [key for key in required if key not in fields]:
        raise ConfigError(f"{where} lacks {' and '.join(missing)}.")
