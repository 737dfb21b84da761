"""Check the JSON values of a request against the task's spaces, and convert them to arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, TensorSpec

from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vector.observations import (
    ObservationLeaf,
    SpacePath,
    iterate_leaf_spaces,
)
from benchmarl.environments.vector.specs import GroupSpec
from benchmarl.errors import ConfigError, ObservationError, suggest_nearest
from benchmarl.policies.actor import ACTION_MASK, ACTIVE_MASK
from benchmarl.policies.inputs import encode_space_observations
from benchmarl.policies.specs import TaskSpecs
from benchmarl.serving.messages import LogReturns, Observed
from benchmarl.utils import key_as_tuple

# The arrays of one request, under the keys that they have in a batch and in the journal.
Arrays = dict[tuple[str, ...], np.ndarray]
# A space, or the parts of a `Dict` or `Tuple` by their key or index.
_Tree: TypeAlias = "spaces.Space | dict[Any, _Tree]"

# The square of a squared error would overflow float32 soon after this, and end the run.
LARGEST_IN_TRAINING = 1e8
_LONGEST_QUOTE = 60


class TaskEncoding:
    """Converts between a task's values by agent, as JSON has them, and its arrays by group.

    Its methods raise `ObservationError` or `ConfigError` for values that do not fit.

    Args:
        specs: The task's specs.
        groups: The groups that the policy acts for.
        for_training: Whether the values will be learned from. They must then keep the bounds of
            their spaces, which many simulators do not.
        state: The global state that has to come with all observations, if any.
    """

    def __init__(
        self,
        specs: TaskSpecs,
        groups: Collection[str],
        *,
        for_training: bool,
        state: ObservationLeaf | None = None,
    ):
        self._specs, self._for_training, self._state = specs, for_training, state
        self._groups = {name: specs.spaces.get(name) or _make_group(specs, name) for name in groups}
        self._places = {
            agent: (name, index)
            for name, group in self._groups.items()
            for index, agent in enumerate(group.agents)
        }
        self._observation_trees = {
            name: _make_tree((leaf.path, leaf.space) for leaf in group.leaves)
            for name, group in self._groups.items()
        }
        self._action_trees = {
            name: _make_tree(iterate_leaf_spaces(group.actions.space))
            for name, group in self._groups.items()
        }
        self._largest = LARGEST_IN_TRAINING if for_training else float(np.finfo(np.float32).max)

    def describe(self) -> dict[str, Any]:
        """Return what a client has to send, and what it gets back."""
        groups = {
            name: {
                "agents": group.agents,
                "observation": _describe(self._observation_trees[name]),
                "action": _describe(self._action_trees[name]),
                "action_mask_in": {"info": "action_masks", "observation": "observations"}.get(
                    group.mask_in or ""
                ),
                "agents_may_be_absent": name in self._specs.intermittent_groups,
            }
            for name, group in self._groups.items()
        }
        return {"groups": groups, "state": self._state and _describe(self._state.space)}

    def read_observations(self, request: Observed) -> Arrays:
        """Return the state, and the observations and masks of each group in which an agent acts."""
        self._sort_into_groups(request.action_masks)
        arrays: Arrays = {}
        for name, observations in self._sort_into_groups(request.observations).items():
            encoded = self._read_group(self._groups[name], observations, request.action_masks)
            if encoded[ACTIVE_MASK,].any():
                arrays |= {(name, *key): array for key, array in encoded.items()}
        if self._state is not None and request.observations:
            if request.state is None:
                raise ObservationError("The task has a global state. Send it in state.")
            state = self._read_tree(self._state.space, request.state, "The state")
            if self._state.find_violation(state, "the state"):
                raise ObservationError(f"The state is not in its space, {self._state.space}.")
            arrays["state",] = self._state.read(state, "the state").astype(self._state.dtype)
        return arrays

    def read_actions(self, actions: Mapping[str, Any], observed: Arrays) -> Arrays:
        """Return the actions that were chosen elsewhere for the agents that act in `observed`."""
        acting = self.list_agents(observed, ACTIVE_MASK)
        self._sort_into_groups(actions)
        for agent in {*acting} ^ {*actions}:
            cause = "has no action" if agent in acting else "has an action, but does not act"
            raise ObservationError(f"{agent} {cause}. Log one for each agent that acts.")
        arrays: Arrays = {}
        for agent in acting:
            name, index = self._places[agent]
            group, where = self._groups[name], f"The action of {agent}"
            codec = group.actions
            value = self._read_tree(self._action_trees[name], actions[agent], where)
            action = codec.encode(value, agent)
            if group.mask_in and not codec.are_allowed(
                action[None], observed[name, ACTION_MASK][index][None]
            ):
                raise ObservationError(f"{where} is not legal under its action_mask.")
            empty = np.zeros((len(group.agents), *codec.shape), codec.dtype)
            arrays.setdefault((name, "action"), empty)[index] = action
        return arrays

    def read_returns(self, request: LogReturns) -> Arrays:
        """Return the rewards and terminations of the groups that have any."""
        for agent, reward in request.rewards.items():
            if not abs(reward) <= self._largest:
                raise self._make_range_error(f"The reward of {agent[:_LONGEST_QUOTE]}")
        arrays: Arrays = {}
        for key, values, dtype in (
            ("reward", request.rewards, np.float32),
            ("terminated", request.terminated, bool),
        ):
            for name, given in self._sort_into_groups(values).items():
                agents = self._groups[name].agents
                arrays[name, key] = np.array([given.get(agent, 0) for agent in agents], dtype)
        return arrays

    def write_actions(self, step: Mapping[tuple[str, ...], np.ndarray]) -> dict[str, Any]:
        """Return a value of its action space for each agent that acts in a step."""
        actions: dict[str, Any] = {}
        for name, group in self._groups.items():
            if (name, "action") in step:
                values = group.actions.decode(
                    step[name, "action"].reshape(-1, *group.actions.shape)
                )
                rows = zip(group.agents, values, step[name, ACTIVE_MASK], strict=True)
                actions |= {agent: _to_json(value) for agent, value, acts in rows if acts}
        return actions

    def list_agents(self, arrays: Mapping[tuple[str, ...], np.ndarray], flag: str) -> list[str]:
        """Return the agents for which the array `(group, flag)` is true."""
        return [
            agent
            for name, group in self._groups.items()
            if (name, flag) in arrays
            for agent, is_set in zip(group.agents, arrays[name, flag].tolist(), strict=True)
            if is_set
        ]

    def _sort_into_groups(self, values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        groups: dict[str, dict[str, Any]] = {}
        for agent, value in values.items():
            if agent not in self._places:
                agent = agent[:_LONGEST_QUOTE]
                hint = suggest_nearest(agent, self._places)
                raise ObservationError(f"The policy acts for no agent called {agent!r}. {hint}")
            groups.setdefault(self._places[agent][0], {})[agent] = value
        return groups

    def _read_group(
        self, group: GroupSpec, given: Mapping[str, Any], action_masks: Mapping[str, Any]
    ) -> Arrays:
        observations, masks = {}, {}
        for agent, value in given.items():
            mask = action_masks.get(agent)
            if mask is not None and group.mask_in != "info":
                hint = "is part of its observation" if group.mask_in else "is not part of this task"
                raise ObservationError(f"The mask of {agent} {hint}. Leave out action_masks.")
            if group.mask_in == "observation" and isinstance(value, dict):
                value = dict(value)
                mask = value.pop(ACTION_MASK, None)
            if group.mask_in:
                masks[agent] = _read_mask(group, mask, agent)
            tree = self._observation_trees[group.name]
            observations[agent] = self._read_tree(tree, value, f"The observation of {agent}")
        arrays = encode_space_observations(group, observations, masks)
        for agent, acts in zip(group.agents, arrays[ACTIVE_MASK,].tolist(), strict=True):
            if not acts and group.name not in self._specs.intermittent_groups:
                cause = "no legal action" if agent in given else "no observation"
                raise ObservationError(f"{agent} has {cause}, but it acts in every step.")
            for leaf in group.leaves if acts and self._for_training else ():
                if violation := leaf.find_violation(observations[agent], agent):
                    raise ObservationError(violation)
        return arrays

    def _read_tree(self, tree: _Tree, value: Any, where: str) -> Any:
        """Return `value` as an array of finite numbers, or as nested dicts of such arrays."""
        if isinstance(tree, dict):
            parts = dict(enumerate(value)) if isinstance(value, list) else value
            parts = (
                {str(key): part for key, part in parts.items()} if isinstance(parts, dict) else {}
            )
            if parts.keys() != {*map(str, tree)}:
                raise ObservationError(f"{where} must have exactly the parts {list(tree)}.")
            return {
                key: self._read_tree(part, parts[str(key)], f"{where}[{key!r}]")
                for key, part in tree.items()
            }
        array = _make_array(value)
        if array.dtype.kind not in "biuf":
            raise ObservationError(f"{where} is not an array of numbers of shape {[*tree.shape]}.")
        if array.shape != tree.shape:
            raise ObservationError(
                f"{where} has shape {[*array.shape]}, but needs {[*tree.shape]}."
            )
        if not np.abs(array, dtype=float).max(initial=0) <= self._largest:
            raise self._make_range_error(where)
        return array

    def _make_range_error(self, where: str) -> ObservationError:
        return ObservationError(f"{where} has NaN, infinity, or a number beyond {self._largest:g}.")


def _make_array(value: Any) -> np.ndarray:
    """Return `value` as an array, whose dtype is `object` unless it is an array of numbers."""
    with contextlib.suppress(ValueError):  # Its rows differ in length, or it is nested too deeply.
        # NumPy would give each entry the size of the longest text, which can take gigabytes.
        if str not in map(type, np.array(value, object).ravel()):
            return np.array(value)
    return np.array(None)


def _read_mask(group: GroupSpec, mask: Any, agent: str) -> np.ndarray:
    if not isinstance(mask, list | dict) or not _has_only_flags(mask):
        place = "its observation" if group.mask_in == "observation" else "action_masks"
        raise ObservationError(f"{agent} needs an action_mask of zeros and ones in {place}.")
    try:
        return group.actions.convert_mask(mask, agent)
    except ConfigError:
        raise
    except ValueError:  # NumPy cannot make an array of it.
        raise ObservationError(f"The action_mask of {agent} has an irregular shape.") from None


def _has_only_flags(mask: Any) -> bool:
    if isinstance(mask, list | dict):
        return all(map(_has_only_flags, mask.values() if isinstance(mask, dict) else mask))
    return mask in (0, 1)


def _make_tree(leaves: Iterable[tuple[SpacePath, spaces.Space]]) -> _Tree:
    root: dict[Any, Any] = {}
    for path, space in leaves:
        if not path:
            return space
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = space
    return root


def _describe(tree: _Tree) -> dict[str, Any]:
    """Return a space as a spaces file declares it."""
    if isinstance(tree, dict):
        parts = {str(key): _describe(part) for key, part in tree.items()}
        if list(tree) == list(range(len(tree))):
            return {"type": "Tuple", "spaces": list(parts.values())}
        return {"type": "Dict", "spaces": parts}
    if isinstance(tree, spaces.Discrete):
        start = {"start": int(tree.start)} if tree.start else {}
        return {"type": "Discrete", "n": int(tree.n), **start}
    if isinstance(tree, spaces.MultiDiscrete):
        starts = {"start": tree.start.tolist()} if tree.start.any() else {}
        return {"type": "MultiDiscrete", "nvec": tree.nvec.tolist(), **starts}
    if isinstance(tree, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(tree.n).tolist()}
    assert isinstance(tree, spaces.Box)
    box: dict[str, Any] = {"type": "Box", "shape": list(tree.shape), "dtype": str(tree.dtype)}
    for key, bound in (("low", tree.low), ("high", tree.high)):
        if np.isfinite(bound).any():
            # JSON has no number for infinity.
            values = np.where(np.isfinite(bound), bound.astype(object), bound.astype(str))
            box[key] = values.flat[0] if (bound == bound.flat[0]).all() else values.tolist()
    return box


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _to_json(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _make_group(specs: TaskSpecs, name: str) -> GroupSpec:
    """Describe a group of a task that has only tensor specs, such as VMAS, by Gymnasium spaces."""
    action = specs.action_spec[name, "action"]
    is_index = isinstance(action, Categorical)
    parts = {key_as_tuple(k): spec for k, spec in specs.observation_spec[name].items(True, True)}
    if specs.action_mask_spec is not None and specs.has_action_mask(name) and not is_index:
        parts[ACTION_MASK,] = specs.action_mask_spec[name, ACTION_MASK]  # Only the policy reads it.
    start = int(all(key[0] == "observation" for key in parts))
    leaves = [_make_leaf(k[start:], k, tuple(spec.shape[1:]), spec) for k, spec in parts.items()]
    space: spaces.Space = spaces.Box(-np.inf, np.inf, tuple(action.shape[1:]))
    if is_index:
        space = spaces.Discrete(int(action.space.n))
    elif isinstance(action, Bounded):
        bounds = action.space.low.amin(0), action.space.high.amax(0)
        space = spaces.Box(*(bound.float().numpy() for bound in bounds), space.shape)
    mask_in = "info" if is_index and specs.has_action_mask(name) else None
    return GroupSpec(name, specs.group_map[name], leaves, ActionCodec(space, name), mask_in)


def _make_leaf(
    path: SpacePath, key: tuple[str, ...], shape: tuple[int, ...], spec: TensorSpec
) -> ObservationLeaf:
    dtype = torch.empty(0, dtype=spec.dtype).numpy().dtype
    return ObservationLeaf(path, key, spaces.Box(-np.inf, np.inf, shape), shape, dtype)
