"""PettingZoo's two interfaces and Gymnasium's, as one."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import gymnasium
from gymnasium import spaces

from benchmarl.errors import ConfigError

Agent = Any


class Step(NamedTuple):
    """What follows a reset or a move, by agent. An agent may be missing from each."""

    observations: Mapping[Agent, Any]
    infos: Mapping[Agent, Any]
    playing: Collection[Agent]  # Those in the game. With none, the episode is over.
    movers: Collection[Agent]  # Those of them whose turn it is.
    rewards: Mapping[Agent, Any] = {}
    terminations: Mapping[Agent, Any] = {}
    truncations: Mapping[Agent, Any] = {}


class Adapter(abc.ABC):
    agents: list[Agent]
    # Whether it may draw from Python's or torch's global generator, which are slow to swap.
    may_draw_globally = True

    def __init__(self, env: Any):
        self.env = env

    @abc.abstractmethod
    def reset(self, seed: int) -> Step: ...

    @abc.abstractmethod
    def step(self, actions: dict[Agent, Any]) -> Step: ...

    def spaces_of(self, agent: Agent) -> tuple[spaces.Space, spaces.Space]:
        """Of its observations and its actions."""
        return self.env.observation_space(agent), self.env.action_space(agent)

    def state(self) -> Any:
        """The global state, or None."""
        try:
            return self.env.state()
        except NotImplementedError:
            return None

    @property
    def name(self) -> str:
        inner = self.env.unwrapped
        return getattr(inner, "metadata", {}).get("name") or type(inner).__name__

    @property
    def step_limit(self) -> int | None:
        """The environment's own, where it shows one."""
        return getattr(self.env.unwrapped, "max_cycles", None)

    @property
    def renders(self) -> bool:
        return getattr(self.env.unwrapped, "render_mode", None) == "rgb_array"

    def close(self) -> None:
        self.env.close()


class Simultaneous(Adapter):
    """PettingZoo's `ParallelEnv`."""

    def __init__(self, env: Any):
        super().__init__(env)
        self.agents = list(env.possible_agents)

    def reset(self, seed: int) -> Step:
        observations, infos = self.env.reset(seed=seed)
        return Step(observations, infos, playing := list(self.env.agents), playing)

    def step(self, actions: dict[Agent, Any]) -> Step:
        observations, rewards, ended, cut, infos = self.env.step(actions)
        # Some environments leave a finished agent in their list.
        playing = [agent for agent in self.env.agents if not (ended.get(agent) or cut.get(agent))]
        return Step(observations, infos, playing, playing, rewards, ended, cut)


class InTurns(Adapter):
    """PettingZoo's `AECEnv`. A step is one move."""

    def __init__(self, env: Any):
        super().__init__(env)
        self.agents = list(env.possible_agents)

    def reset(self, seed: int) -> Step:
        self.env.reset(seed=seed)
        return self._up_to_a_move({})

    def step(self, actions: dict[Agent, Any]) -> Step:
        self.env.step(actions.get(self.env.agent_selection))
        return self._up_to_a_move(dict(self.env.rewards))

    def _up_to_a_move(self, rewards: dict[Agent, Any]) -> Step:
        env = self.env
        ended, cut, infos = dict(env.terminations), dict(env.truncations), dict(env.infos)
        observations = {agent: env.observe(agent) for agent in env.agents if cut[agent]}
        playing = [agent for agent in env.agents if not (ended[agent] or cut[agent])]
        for _ in range(len(env.agents) if playing else 0):
            if env.agent_selection in playing:
                break
            env.step(None)  # A finished agent has to be stepped out of the game.
        movers = [env.agent_selection] if playing else []
        observations |= {agent: env.observe(agent) for agent in movers}
        return Step(observations, infos, playing, movers, rewards, ended, cut)

    @property
    def step_limit(self) -> int | None:
        return None  # max_cycles counts rounds.


class _Gymnasium(Adapter):
    def state(self) -> None:
        return None

    @property
    def name(self) -> str:
        return type(self.env.unwrapped).__name__ if self.env.spec is None else self.env.spec.id

    @property
    def step_limit(self) -> int | None:
        return self.env.spec and self.env.spec.max_episode_steps


class Independent(_Gymnasium):
    """Each agent has a Gymnasium environment to itself. The episode ends with the last."""

    def __init__(self, envs: list[gymnasium.Env]):
        super().__init__(envs[0])
        self._envs = {f"agent_{i}": env for i, env in enumerate(envs)}
        self.agents = list(self._envs)

    def spaces_of(self, agent: Agent) -> tuple[spaces.Space, spaces.Space]:
        return self.env.observation_space, self.env.action_space

    def reset(self, seed: int) -> Step:
        observations, infos = {}, {}
        for i, (agent, env) in enumerate(self._envs.items()):
            observations[agent], infos[agent] = env.reset(seed=seed + i)
        return Step(observations, infos, self.agents, self.agents)

    def step(self, actions: dict[Agent, Any]) -> Step:
        results = zip(*(self._envs[agent].step(a) for agent, a in actions.items()), strict=True)
        observations, rewards, ended, cut, infos = (
            dict(zip(actions, column, strict=True)) for column in results
        )
        playing = [agent for agent in actions if not (ended[agent] or cut[agent])]
        return Step(observations, infos, playing, playing, rewards, ended, cut)

    def close(self) -> None:
        for env in self._envs.values():
            env.close()


class Tupled(_Gymnasium):
    """One Gymnasium environment with an entry for each agent in its Tuples and its rewards."""

    def __init__(self, env: gymnasium.Env):
        super().__init__(env)
        self.agents = [f"agent_{i}" for i in range(len(self.env.action_space))]

    def spaces_of(self, agent: Agent) -> tuple[spaces.Space, spaces.Space]:
        place = self.agents.index(agent)
        return self.env.observation_space[place], self.env.action_space[place]

    def reset(self, seed: int) -> Step:
        return Step(self._by_agent(self.env.reset(seed=seed)[0]), {}, self.agents, self.agents)

    def step(self, actions: dict[Agent, Any]) -> Step:
        observations, rewards, *ends, info = self.env.step(tuple(actions.values()))
        playing = [] if any(ends) else self.agents
        ended, cut, infos = (dict.fromkeys(self.agents, value) for value in (*ends, info))
        seen, earned = self._by_agent(observations), self._by_agent(rewards)
        return Step(seen, infos, playing, playing, earned, ended, cut)

    def _by_agent(self, values: Any) -> dict[Agent, Any]:
        return dict(zip(self.agents, values, strict=True))


def of_pettingzoo(make_env: Callable[[], Any]) -> Adapter:
    from pettingzoo import AECEnv, ParallelEnv
    from pettingzoo.utils import aec_to_parallel

    env = make_env()
    if not isinstance(env, AECEnv | ParallelEnv):
        raise _wrong_kind(env, "PettingZoo's ParallelEnv or AECEnv")
    if not getattr(env, "possible_agents", None):
        raise ConfigError(
            f"{type(env).__name__} has no possible_agents. List every agent that may ever join."
        )
    if isinstance(env, ParallelEnv):
        return Simultaneous(env)
    in_rounds = getattr(env, "metadata", {}).get("is_parallelizable")
    return Simultaneous(aec_to_parallel(env)) if in_rounds else InTurns(env)


def of_gymnasium(make_env: Callable[[], Any], independent_agents: int = 1) -> Adapter:
    env = make_env()
    if not isinstance(env, gymnasium.Env):
        raise _wrong_kind(env, "Gymnasium's Env")
    both = env.observation_space, env.action_space
    n_agents = getattr(env.unwrapped, "n_agents", None)
    if all(isinstance(space, spaces.Tuple) and len(space) == n_agents for space in both):
        if independent_agents > 1:
            raise ConfigError("independent_agents is for an environment of one agent.")
        return Tupled(env)
    return Independent([env, *(make_env() for _ in range(independent_agents - 1))])


def _wrong_kind(env: Any, expected: str) -> ConfigError:
    return ConfigError(
        f"The factory returned a {type(env).__name__}, which is not {expected}. PettingZoo "
        "takes from_pettingzoo (task=pettingzoo/own), and Gymnasium from_gymnasium "
        "(task=gymnasium/own)."
    )
