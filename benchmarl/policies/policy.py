"""The trained policy that `benchmarl.load_policy` returns."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarl.configuration.fields import PathLike
from benchmarl.errors import ExportError, ObservationError, suggest_nearest
from benchmarl.policies.actor import Actor
from benchmarl.policies.export import export_actors
from benchmarl.policies.inputs import (
    ActorInputs,
    read_agent_observations,
    read_group_observation,
    read_space_observations,
)
from benchmarl.policies.specs import TaskSpecs
from benchmarl.policies.traced_actor import TracedActor

COST_CAVEAT = (
    "An export takes the most likely actions, and may exceed the cost budget: the run was trained "
    "and evaluated with sampled ones. Measure its cost with benchmarl evaluate RUN "
    "experiment.evaluation_deterministic_actions=true."
)


class Policy:
    """A trained policy that acts without its experiment or simulator.

    Get one from `benchmarl.load_policy`. It takes raw observations, and normalizes them and adds
    agent ids and last actions as its run did. It carries hidden states and last actions from one
    call of `act` to the next, so call `reset` before each episode.

    Example:
        ```python
        policy = benchmarl.load_policy("my_run")
        policy.reset()
        actions = policy.act({"agents": np.zeros((4, 16))})  # {"agents": an array shaped [4, 2]}
        ```

    Attributes:
        group_map: The agents of each group, in the order of the agent dimension. A group that an
            opponent played in training has no policy, and is left out.
        deterministic: The default for the argument of `act` with this name.
        needs_sampling: Whether its run learned from a cost, and was evaluated by sampling. The
            deterministic policy may then exceed the budget that the run kept.
        device: The device that the networks run on.
        actors: Each group's network, as an `nn.Module` that takes and returns tensors.
        state: For each group that has acted since the last reset, its hidden states and last
            action, each shaped [batch, agents, ...].
        record: The serializable data that the policy was built from.
    """

    def __init__(
        self,
        actors: dict[str, Actor],
        specs: TaskSpecs,
        record: dict[str, Any],
        *,
        device: str,
        deterministic: bool,
        needs_sampling: bool = False,
    ):
        self.needs_sampling = needs_sampling
        self.actors, self.record, self.deterministic = actors, record, deterministic
        self.group_map = {group: actor.agents for group, actor in actors.items()}
        self.device = torch.device(device)
        self.state: dict[str, list[Tensor]] = {}
        self._specs = specs
        self._traced_actors = {group: TracedActor(actor) for group, actor in actors.items()}
        self._agent_groups = {
            agent: group for group, agents in specs.group_map.items() for agent in agents
        }

    def act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        *,
        deterministic: bool | None = None,
    ) -> dict[Any, Any]:
        """Choose the actions of one step.

        Args:
            observations: A mapping in one of these forms. Groups may be left out.

                - By group: a tensor or an array shaped [..., agents, features], with any batch
                  dimensions in front. If the observation has several parts, or the task masks
                  actions, give a dict of such values, with `action_mask` shaped
                  [..., agents, actions]. An optional `mask`, shaped [..., agents], is false for
                  agents that are absent.
                - A TensorDict from the task's TorchRL environment.
                - By agent, for PettingZoo and Gymnasium tasks: what one environment returns.
                  Agents that do not act in this step may be left out.
                - By agent, for VMAS and other vectorized tasks: a value shaped [..., features]
                  for every agent of a group.
            infos: The environment's infos by agent. They are needed only if they hold the action
                masks.
            deterministic: Whether to take each distribution's mode or the greedy action. If false,
                the policy samples and explores as it did in collection, with PyTorch's global
                random number generator. The default is `self.deterministic`.

        Returns:
            The actions, under the keys of `observations`: tensors if tensors were given, and else
            arrays. A group's action is shaped [..., agents, size], or [..., agents] if it is
            discrete. An agent of a PettingZoo or Gymnasium task gets a value of its action space,
            or no entry if it has no allowed action.

        Raises:
            ObservationError: If a key, shape or value does not fit the policy, or if the batch
                size differs from that of the carried state.
        """
        if not hasattr(observations, "keys"):
            example = f"{{{next(iter(self.actors))!r}: observations}}"
            raise ObservationError(f"act takes a dict by group or by agent, such as {example}.")
        if hasattr(observations, "batch_size"):  # A TensorDict has other entries, such as "done".
            observations = {g: observations[g] for g in self.actors if g in observations}
        deterministic = self.deterministic if deterministic is None else deterministic

        if (by_group := self._read_by_group(observations)) is not None:
            return {
                group: inputs.format_actions(self._run_actor(group, inputs, deterministic))
                for group, inputs in by_group.items()
            }
        actions: dict[Any, Any] = {}
        for group, inputs in self._read_by_agent(observations, infos or {}).items():
            group_actions = inputs.format_actions(self._run_actor(group, inputs, deterministic))
            actions |= self._split_by_agent(group, inputs, group_actions)
        return actions

    def reset(self, done: Any = None) -> None:
        """Clear the hidden states and last actions, to begin new episodes.

        Args:
            done: Booleans with one value for each environment of the batch, as a tensor, an array
                or a list. Only the environments where it is true are reset. By default all are,
                and the next call of `act` may have another batch size.

        Raises:
            ObservationError: If `done` is not boolean, or does not match the batch.
        """
        if done is None:
            self.state = {}
            return
        done = torch.as_tensor(done, device=self.device).flatten()
        for group, state in self.state.items():
            if done.dtype != torch.bool or len(done) != len(state[0]):
                raise ObservationError(
                    f"reset takes {len(state[0])} booleans, one for each environment of the batch, "
                    f"but got {len(done)} of {done.dtype}."
                )
            self.state[group] = [part.index_put((done,), part.new_zeros(())) for part in state]

    def export(self, folder: PathLike, format: str = "onnx") -> Path:
        """Write the deterministic policy as model files that run without this package.

        The folder gets `<group>.onnx` or `<group>.pt2` for each group, and `policy.json`, which
        lists each model's agents, inputs and outputs. A model takes raw observations shaped
        [batch, agents, ...] and its state, and returns the action and the next state. Each model
        is read back and compared with the policy before anything is written.

        Args:
            folder: The folder to write to. It is created if needed.
            format: "onnx", which needs the packages onnx, onnxscript and onnxruntime, or "pt2",
                the format of `torch.export`.

        Returns:
            The path of `policy.json`.

        Raises:
            ExportError: If a model cannot be exported, or its export acts differently. Also if the
                policy `needs_sampling`, unless it has been made `deterministic`.
            ConfigError: If `format` is unknown.
        """
        if self.needs_sampling and not self.deterministic:
            raise ExportError(
                f"Nothing is exported. {COST_CAVEAT} To sample, use load_policy or benchmarl "
                "serve. To export it anyway, pass --deterministic, or deterministic=True to "
                "load_policy."
            )
        caveat = COST_CAVEAT if self.needs_sampling else None
        return export_actors(self.actors, self._specs, Path(folder).expanduser(), format, caveat)

    def __repr__(self) -> str:
        return f"Policy({self.record['path']!r}, groups={list(self.actors)})"

    def _run_actor(self, group: str, inputs: ActorInputs, deterministic: bool) -> Tensor:
        """Return a group's actions, shaped [batch, agents, ...], and advance its state."""
        actor, batch_size = self.actors[group], inputs.tensors[0].shape[0]
        state = self.state.get(group) or actor.initial_state(batch_size, self.device)
        if state and len(state[0]) != batch_size:
            raise ObservationError(
                f"{group} carries state for a batch of {len(state[0])}, but is now given a batch "
                f"of {batch_size}. Call reset() when the batch size changes."
            )
        action, *state = self._traced_actors[group]([*inputs.tensors, *state], deterministic)
        if not state:
            return action
        self.state[group] = state
        return action.clone()  # The state may hold it, and the caller may scale it in place.

    def _read_by_group(self, observations: Mapping[Any, Any]) -> dict[str, ActorInputs] | None:
        """Return each group's inputs, or None if the keys are agents.

        If a name is both a group's and an agent's, the shapes decide.
        """
        if not all(key in self.actors for key in observations):
            return None
        try:
            return {
                group: read_group_observation(self.actors[group], value, self.device)
                for group, value in observations.items()
            }
        except ObservationError:
            if all(key in self._agent_groups for key in observations):
                return None
            raise

    def _read_by_agent(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> dict[str, ActorInputs]:
        """Return the inputs of each group that has an agent in `observations`."""
        inputs = {}
        for group, by_agent in self._sort_into_groups(observations).items():
            actor, spaces = self.actors[group], self._specs.spaces.get(group)
            if spaces is None:
                inputs[group] = read_agent_observations(actor, by_agent, self.device)
            else:
                inputs[group] = read_space_observations(actor, spaces, by_agent, infos, self.device)
        return inputs

    def _sort_into_groups(self, observations: Mapping[Any, Any]) -> dict[str, dict[Any, Any]]:
        groups: dict[str, dict[Any, Any]] = {}
        for agent, value in observations.items():
            group = self._agent_groups.get(str(agent), agent)
            if group in self._specs.group_map and group not in self.actors:
                raise ObservationError(
                    f"{group} was played by an opponent, so this policy cannot act for {agent}. "
                    f"Give only the observations of {', '.join(self.actors)}."
                )
            if str(agent) in self._agent_groups:
                groups.setdefault(group, {})[agent] = value
            elif agent not in self.actors:
                hint = suggest_nearest(str(agent), [*self.actors, *self._agent_groups])
                raise ObservationError(f"{agent!r} is neither a group nor an agent. {hint}")
        if sum(map(len, groups.values())) < len(observations):
            raise ObservationError(
                "The observations mix groups and agents. Key them all by group, or all by agent."
            )
        return groups

    def _split_by_agent(self, group: str, inputs: ActorInputs, actions: Any) -> dict[Any, Any]:
        """Return the action of each active agent, as a value of its action space if it has one."""
        if group in self._specs.spaces:
            decoded = self._specs.spaces[group].actions.decode(actions)
            return {agent: decoded[index] for agent, index in inputs.active_agents.items()}
        batch_slices = [slice(None)] * len(inputs.batch_shape)
        return {
            agent: actions[*batch_slices, index] for agent, index in inputs.active_agents.items()
        }
