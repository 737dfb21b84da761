"""The groups, spaces and buffer shapes of a vector environment, read from one instance."""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vector.adapters import Adapter, Agent, StepResult
from benchmarl.environments.vector.buffers import Fields
from benchmarl.environments.vector.observations import (
    ObservationLeaf,
    has_action_mask,
    list_observation_leaves,
)
from benchmarl.errors import ConfigError, suggest_nearest

DONE_KEYS = ("done", "terminated", "truncated")
# A batch has these keys at its root, so no group can have such a name.
_RESERVED_NAMES = {*DONE_KEYS, "next", "state", "reward", "info", "collector", "index", "is_init"}


@dataclasses.dataclass
class GroupSpec:
    """A group of agents that have the same observation and action spaces.

    Attributes:
        name: The group's key in a batch.
        agents: The environment's own ids of the agents, in the order of the agent dimension.
        leaves: The parts of one agent's observation.
        actions: Converts a policy's output to a value of the action space.
        mask_in: Where the environment gives action masks: "observation", "info", or None.
        infos: The names of the numeric infos that are logged.
    """

    name: str
    agents: list[Agent]
    leaves: list[ObservationLeaf]
    actions: ActionCodec
    mask_in: str | None
    infos: list[str] = dataclasses.field(default_factory=list)

    def list_output_fields(self) -> Fields:
        """Return the shape `[n_agents, ...]` and dtype of each array that a step fills."""
        per_agent: Fields = {leaf.key: (leaf.shape, leaf.dtype) for leaf in self.leaves}
        per_agent |= {(name,): ((1,), bool) for name in DONE_KEYS}
        per_agent |= {("reward",): ((1,), np.float32), ("mask",): ((), bool)}
        per_agent |= {("info", name): ((1,), np.float32) for name in self.infos}
        if self.mask_in:
            per_agent["action_mask",] = (self.actions.mask_size,), bool
        return {
            (self.name, *key): ((len(self.agents), *shape), dtype)
            for key, (shape, dtype) in per_agent.items()
        }

    def read_action_mask(self, agent: Agent, step: StepResult) -> np.ndarray:
        """Return an agent's action mask as booleans of shape `[actions.mask_size]`."""
        source = step.observations if self.mask_in == "observation" else step.infos
        try:
            return self.actions.convert_mask(source[agent]["action_mask"], str(agent))
        except (KeyError, IndexError, TypeError):
            raise ConfigError(
                f"The {self.mask_in} of {agent} has no action_mask. Give one at every step."
            ) from None

    def list_numeric_infos(self, step: StepResult) -> set[str]:
        """Return the names of the step's infos that can be logged, which are single numbers."""
        return {
            name
            for agent in self.agents
            for name, value in (step.infos.get(agent) or {}).items()
            if is_number(value) and isinstance(name, str) and re.fullmatch(r"[^\W_][\w.]*", name)
        }


@dataclasses.dataclass
class VectorEnvSpec:
    """What all sub-environments of a task have in common.

    Attributes:
        name: The environment's own name.
        groups: The groups of agents.
        state: The global state, if the environment has one.
        step_limit: The environment's own limit on an episode's length, if it shows one.
        truncate_after: The task's `max_steps`, which the vector environment enforces.
        can_render: Whether `render` returns an RGB image.
        is_turn_based: Whether a step is one move of one agent.
        warns_of_late_infos: Whether to warn of an info that the probe did not see.
    """

    name: str
    groups: list[GroupSpec]
    state: ObservationLeaf | None = None
    step_limit: int | None = None
    truncate_after: int | None = None
    can_render: bool = False
    is_turn_based: bool = False
    warns_of_late_infos: bool = False

    def list_output_fields(self) -> Fields:
        """Return the shape and dtype of each array that a step or a reset fills."""
        fields: Fields = {(name,): ((1,), bool) for name in DONE_KEYS}
        if self.state is not None:
            fields["state",] = self.state.shape, self.state.dtype
        for group in self.groups:
            fields |= group.list_output_fields()
        return fields

    def get_action_choices(self) -> dict[str, list[int]]:
        """Return the sizes of the discrete components, for each group whose action is a vector."""
        codecs = {group.name: group.actions for group in self.groups}
        return {name: each.choices for name, each in codecs.items() if each.choices and each.shape}

    def list_action_fields(self) -> Fields:
        """Return the shape and dtype of each group's array of actions."""
        return {
            (group.name, "action"): ((len(group.agents), *group.actions.shape), group.actions.dtype)
            for group in self.groups
        }


def read_env_spec(
    adapter: Adapter,
    first_step: StepResult,
    *,
    group_map: Mapping[str, Sequence[Agent]] | None,
    flatten: bool,
    with_state: bool,
) -> VectorEnvSpec:
    """Read the spec of an environment that has just been reset. Infos are left to the probe.

    Args:
        adapter: The environment.
        first_step: What its reset returned.
        group_map: The user's groups. With None, agents are grouped by their names and spaces.
        flatten: Whether to flatten observations and the state into vectors.
        with_state: Whether to look for a global state.

    Raises:
        ConfigError: If a space is not supported, or `group_map` does not fit the agents.
    """
    per_agent = {
        agent: _read_agent_spec(adapter, agent, first_step, flatten) for agent in adapter.agents
    }
    if group_map is None:
        members = dict(_group_by_name(per_agent))
    else:
        members = _validate_group_map(group_map, per_agent)
    groups = []
    for name, agents in members.items():
        check_group_name(name, "group_map")
        mask_in = next(filter(None, (per_agent[agent].mask_in for agent in agents)), None)
        groups.append(
            dataclasses.replace(per_agent[agents[0]], name=name, agents=agents, mask_in=mask_in)
        )
    return VectorEnvSpec(
        adapter.name,
        groups,
        state=_read_state_spec(adapter, flatten) if with_state else None,
        # The `max_cycles` of a turn-based game counts rounds, and a step here is one move.
        step_limit=None if adapter.is_turn_based else adapter.step_limit,
        can_render=adapter.can_render,
        is_turn_based=adapter.is_turn_based,
    )


def check_group_name(name: str, source: str) -> None:
    """Raise `ConfigError` if `name`, which comes from `source`, cannot be a key of a batch."""
    if name in _RESERVED_NAMES or not re.fullmatch(r"[^_/\\][^/\\]*", name):
        raise ConfigError(f"A group cannot be called {name!r}. Give another name in {source}.")


def is_number(value: Any) -> bool:
    """Return whether `value` is a single real number or boolean, of Python or of NumPy."""
    return isinstance(value, numbers.Real | np.bool_)


def _read_state_spec(adapter: Adapter, flatten: bool) -> ObservationLeaf | None:
    if (state := adapter.get_state()) is None:
        return None
    state = np.asarray(state)
    if state.dtype.kind not in "biuf":
        raise ConfigError(f"{adapter.name}'s state() must return one array of numbers.")
    dtype = np.uint8 if state.dtype == np.uint8 else np.float32
    space = spaces.Box(0, 1, state.shape, dtype)  # The bounds are never checked.
    return ObservationLeaf.from_space((), ("state",), space, flatten=flatten)


def _read_agent_spec(
    adapter: Adapter, agent: Agent, first_step: StepResult, flatten: bool
) -> GroupSpec:
    """Describe one agent, as a group of its own."""
    observation_space, action_space = adapter.get_spaces(agent)
    if agent in first_step.acting and agent in first_step.infos:
        infos = [first_step.infos[agent]]
    else:  # An agent that acts later has no mask yet, and is assumed to be like the others.
        infos = list(first_step.infos.values())
    mask_in = None
    if has_action_mask(observation_space):
        mask_in = "observation"
    elif any("action_mask" in (info or ()) for info in infos):
        mask_in = "info"
    leaves = list_observation_leaves(observation_space, flatten=flatten)
    return GroupSpec(str(agent), [agent], leaves, ActionCodec(action_space, str(agent)), mask_in)


def _have_same_spaces(one: GroupSpec, other: GroupSpec) -> bool:
    leaves = [[(leaf.path, leaf.space) for leaf in group.leaves] for group in (one, other)]
    return leaves[0] == leaves[1] and one.actions.space == other.actions.space


def _group_by_name(per_agent: Mapping[Agent, GroupSpec]) -> Iterator[tuple[str, list[Agent]]]:
    """Yield groups in which the agent `<name>_<number>` belongs to `<name>`.

    If such agents differ in their spaces, they are split, and each part takes its first agent's
    name.
    """
    parts_by_stem: dict[str, list[list[Agent]]] = {}
    for agent, spec in per_agent.items():
        stem = "agent" if spec.name.isdigit() else re.sub(r"(?<=.)_\d+$", "", spec.name)
        parts = parts_by_stem.setdefault(stem, [])
        for part in parts:
            if _have_same_spaces(per_agent[part[0]], spec):
                part.append(agent)
                break
        else:
            parts.append([agent])
    for stem, parts in parts_by_stem.items():
        yield from ((stem if len(parts) == 1 else str(part[0]), part) for part in parts)


def _validate_group_map(
    group_map: Mapping[str, Sequence[Agent]], per_agent: Mapping[Agent, GroupSpec]
) -> dict[str, list[Agent]]:
    """Return the user's groups, if each agent is in exactly one and fits its spaces."""
    members, ungrouped = {}, dict(per_agent)
    for name, agents in group_map.items():
        if isinstance(agents, str) or not isinstance(agents, Sequence) or not agents:
            raise ConfigError(f"group_map.{name} is {agents!r}, but must be a list of agents.")
        for agent in agents:
            if agent not in per_agent:
                hint = suggest_nearest(str(agent), map(str, per_agent))
                raise ConfigError(
                    f"group_map.{name} has {agent!r}, but the environment has no such agent. {hint}"
                )
            if ungrouped.pop(agent, None) is None:
                raise ConfigError(f"group_map has {agent!r} twice. Put each agent in one group.")
            if not _have_same_spaces(per_agent[agents[0]], per_agent[agent]):
                raise ConfigError(
                    f"group_map.{name} has {agents[0]} and {agent}, whose spaces differ. "
                    "Put them in separate groups."
                )
        members[str(name)] = list(agents)
    if ungrouped:
        missing = ", ".join(map(str, ungrouped))
        raise ConfigError(f"group_map lacks {missing}. Give each agent a group.")
    return members
