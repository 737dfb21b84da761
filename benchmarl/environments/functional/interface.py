"""The interface of an environment that is written in ordinary batched PyTorch."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from gymnasium import spaces
from torch import Tensor

#: The state of a batch of episodes: tensors of shape `[n_envs, ...]`, by name. The entry "step",
#: of shape `[n_envs]`, is added for you. It counts the steps that each episode has taken.
State = dict[str, Tensor]


class Group(NamedTuple):
    """A group of agents that have the same spaces.

    Attributes:
        n_agents: The number of agents.
        action_space: One agent's actions: a `Discrete` space, or a `Box` with one dimension.
    """

    n_agents: int
    action_space: spaces.Space


class Observation(NamedTuple):
    """What the agents and the critic see of a state. The first four entries are dicts by group.

    Attributes:
        observation: The policies' inputs, `[n_envs, n_agents, ...]`. Every group needs one.
        action_mask: The legal discrete actions, as booleans `[n_envs, n_agents, n_actions]`.
        alive: False for an agent that has died or has yet to join, `[n_envs, n_agents]`.
        acting: False for an agent that waits for its turn, `[n_envs, n_agents]`.
        state: The global state `[n_envs, ...]`, for centralized critics and mixers.
        info: Values to log, by name, each `[n_envs]`. A group's name holds a dict of its agents'
            values instead, each `[n_envs, n_agents]`.
    """

    observation: Mapping[str, Tensor]
    action_mask: Mapping[str, Tensor] | None = None
    alive: Mapping[str, Tensor] | None = None
    acting: Mapping[str, Tensor] | None = None
    state: Tensor | None = None
    info: Mapping[str, Tensor | Mapping[str, Tensor]] | None = None


class Transition(NamedTuple):
    """The result of one step.

    Attributes:
        changes: The entries of the state that have new values, with the old shapes and dtypes.
        reward: Each group's rewards, `[n_envs, n_agents]`, or `[n_envs]` if its agents share one.
        terminated: True where an episode has reached a terminal state, `[n_envs]`.
        truncated: True where an episode is cut short for another reason, `[n_envs]`. Values
            bootstrap there. The limit `max_steps` is applied for you.
    """

    changes: State
    reward: Mapping[str, Tensor]
    terminated: Tensor | None = None
    truncated: Tensor | None = None


class FunctionalEnv(abc.ABC):
    """An environment whose dynamics are functions of a `State`, for a whole batch of episodes.

    The object holds only options. Whatever changes during an episode belongs in the state. A run
    then compiles the steps and resets together with the policy, and a checkpoint restores them
    exactly. `reset` and `step` may draw random numbers from torch, as in `torch.rand`. They come
    from a stream that belongs to this batch of environments.

    Pass the class to `from_functional` to get a task.

    Attributes:
        max_steps: The length of the longest episode. Every subclass has to set it.
        time_limit_terminates: Whether reaching `max_steps` is a termination. By default it is a
            truncation, at which values bootstrap.
    """

    max_steps: int
    time_limit_terminates: ClassVar[bool] = False

    @abc.abstractmethod
    def get_groups(self) -> dict[str, Group]:
        """Return the groups of agents, by name."""

    @abc.abstractmethod
    def reset(self, n_envs: int) -> State:
        """Return the first states of `n_envs` episodes. They are moved to the run's device."""

    @abc.abstractmethod
    def step(self, state: State, actions: Mapping[str, Tensor]) -> Transition:
        """Apply the agents' actions, without changing any tensor of `state` in place.

        Args:
            state: The current state. If an episode in it has already ended, its row of the
                result is ignored.
            actions: Each group's actions. Discrete ones are indices `[n_envs, n_agents]`, and
                continuous ones are `[n_envs, n_agents, action_size]` and within their bounds.
        """

    @abc.abstractmethod
    def observe(self, state: State) -> Observation:
        """Return what is seen of `state`. Noisy observations keep their noise in the state."""

    def render(self, state: State) -> Any:
        """Draw one frame of a video. Without this method, a run records none.

        Args:
            state: One episode's state, on the CPU and without the batch dimension.

        Returns:
            An RGB image `[height, width, 3]` of bytes, as an array, a tensor or a Pillow image.
        """
        raise NotImplementedError(f"{type(self).__name__} has no render method.")
