"""The base class of the toy games: a `FunctionalEnv` whose best play is known."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from benchmarl.configuration.fields import Config
from benchmarl.environments.functional import FunctionalEnv, Group, Observation, State, Transition

GROUP = "agents"
# This info is 1 while an agent has played optimally throughout its episode, and else 0.
OPTIMAL = (GROUP, "info", "optimal")


class GameObservation(NamedTuple):
    """What the agents and the critic see of a game."""

    observation: Tensor  # [n_envs, n_agents, n_features]
    action_mask: Tensor | None = None  # [n_envs, n_agents, n_actions]
    state: Tensor | None = None  # [n_envs, n_features]


class GameTransition(NamedTuple):
    """The result of one step of a game."""

    reward: Tensor  # [n_envs, n_agents]
    optimal: Tensor  # [n_envs, n_agents], true where this step was played optimally.
    changes: State


@dataclasses.dataclass
class Game(Config, FunctionalEnv):
    """A game of one group, with episodes of a fixed length. It tracks who has played optimally."""

    time_limit_terminates: ClassVar[bool] = True

    @abc.abstractmethod
    def get_group(self) -> Group:
        """Return the number of agents, and their actions."""

    @abc.abstractmethod
    def start(self, n_envs: int) -> State:
        """Return the first states of `n_envs` episodes."""

    @abc.abstractmethod
    def view(self, state: State) -> GameObservation:
        """Return the observations, and any action mask and global state."""

    @abc.abstractmethod
    def play(self, state: State, action: Tensor) -> GameTransition:
        """Apply actions of shape `[n_envs, n_agents, ...]`."""

    @abc.abstractmethod
    def random_return(self) -> float:
        """Return an agent's expected return if all take uniformly random legal actions."""

    @abc.abstractmethod
    def optimal_return(self) -> float:
        """Return an agent's expected return under the best joint policy."""

    def get_groups(self) -> dict[str, Group]:
        return {GROUP: self.get_group()}

    def reset(self, n_envs: int) -> State:
        return {**self.start(n_envs), "optimal": torch.ones(n_envs, self.get_group().n_agents)}

    def step(self, state: State, actions: Mapping[str, Tensor]) -> Transition:
        reward, optimal, changes = self.play(state, actions[GROUP])
        return Transition({**changes, "optimal": state["optimal"] * optimal}, {GROUP: reward})

    def observe(self, state: State) -> Observation:
        observation, action_mask, global_state = self.view(state)
        return Observation(
            {GROUP: observation},
            action_mask=None if action_mask is None else {GROUP: action_mask},
            state=global_state,
            info={GROUP: {"optimal": state["optimal"]}},
        )
