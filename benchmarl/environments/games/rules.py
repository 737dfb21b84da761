"""The rules of the toy games. Each one isolates a skill that an algorithm or a model needs."""

import dataclasses
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from benchmarl.configuration.fields import option
from benchmarl.environments.functional import Group, State
from benchmarl.environments.games.game import Game, GameObservation, GameTransition
from benchmarl.errors import ConfigError


def _n_agents_option(at_least: int = 1) -> Any:
    return option(2, "Number of agents.", at_least=at_least)


def _max_steps_option(default: int, at_least: int = 1) -> Any:
    return option(default, "Number of steps in an episode.", at_least=at_least)


def _make_agent_ids(n_envs: int, n_agents: int) -> Tensor:
    """Return one-hot ids `[n_envs, n_agents, n_agents]`, which tell the agents apart."""
    return torch.eye(n_agents).expand(n_envs, -1, -1)


def _one_hot(index: Tensor, n: int) -> Tensor:
    return (index.unsqueeze(-1) == torch.arange(n, device=index.device)).float()


def _gather_last(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)


def _look_up_payoff(payoffs: Tensor, action: Tensor) -> Tensor:
    """Return the entry that two agents' actions select in each matrix, as `[n_envs, 2]`."""
    entry = action[:, :1] * payoffs.shape[-1] + action[:, 1:]
    return payoffs.flatten(1).gather(1, entry).expand(-1, 2)


def _require_square(name: str, payoff: list[list[float]]) -> None:
    if len(payoff) < 2 or any(len(row) != len(payoff) for row in payoff):
        raise ConfigError(f"{name} is {payoff}, but must be a square matrix of at least 2 rows.")


@dataclasses.dataclass
class Bandit(Game):
    """A multi-armed bandit for each agent, which tests learning from noisy rewards.

    An agent's best arm pays 1 on average, and its other arms pay from 0 to 0.5.
    """

    n_agents: int = _n_agents_option()
    n_arms: int = option(4, "Number of arms that each agent chooses from.", at_least=2)
    noise: float = option(0.1, "Standard deviation of the noise on each reward.", at_least=0)

    max_steps = 1

    def get_group(self) -> Group:
        return Group(self.n_agents, Discrete(self.n_arms))

    def _make_arm_means(self) -> Tensor:
        return torch.cat([torch.linspace(0, 0.5, self.n_arms - 1), torch.ones(1)])

    def start(self, n_envs: int) -> State:
        # Agent i's best arm is number n_arms - 1 - i, modulo n_arms.
        arms = (torch.arange(self.n_arms) + torch.arange(self.n_agents).unsqueeze(1)) % self.n_arms
        return {
            "identity": _make_agent_ids(n_envs, self.n_agents),
            "means": self._make_arm_means()[arms].expand(n_envs, -1, -1),
            "noise": self.noise * torch.randn(n_envs, self.n_agents),
        }

    def view(self, state: State) -> GameObservation:
        return GameObservation(state["identity"])

    def play(self, state: State, action: Tensor) -> GameTransition:
        mean = _gather_last(state["means"], action)
        return GameTransition(mean + state["noise"], mean == 1, {})

    def random_return(self) -> float:
        return self._make_arm_means().mean().item()

    def optimal_return(self) -> float:
        return 1.0


@dataclasses.dataclass
class Matrix(Game):
    """A one-step cooperative matrix game, which tests coordination.

    One agent picks a row and the other a column. The default payoffs are from Son et al. 2019.
    """

    payoff: list[list[float]] = option(
        [[8.0, -12.0, -12.0], [-12.0, 0.0, 0.0], [-12.0, 0.0, 0.0]],
        "Reward of both agents. The first one picks the row, and the second one the column.",
    )

    max_steps = 1

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        _require_square(f"{where}.payoff", self.payoff)

    def get_group(self) -> Group:
        return Group(2, Discrete(len(self.payoff)))

    def start(self, n_envs: int) -> State:
        payoff = torch.tensor(self.payoff).expand(n_envs, -1, -1)
        return {"identity": _make_agent_ids(n_envs, 2), "payoff": payoff}

    def view(self, state: State) -> GameObservation:
        return GameObservation(state["identity"])

    def play(self, state: State, action: Tensor) -> GameTransition:
        reward = _look_up_payoff(state["payoff"], action)
        return GameTransition(reward, reward == self.optimal_return(), {})

    def random_return(self) -> float:
        return sum(map(sum, self.payoff)) / len(self.payoff) ** 2

    def optimal_return(self) -> float:
        return max(map(max, self.payoff))


@dataclasses.dataclass
class TwoStep(Game):
    """The two-step game of Rashid et al. 2018, which tells value factorizations apart.

    The first agent's first action chooses which matrix game both agents play in the second step.
    """

    safe_payoff: float = option(
        7.0, "Reward of the second step, if the first agent began with action 0."
    )
    risky_payoff: list[list[float]] = option(
        [[0.0, 1.0], [1.0, 8.0]],
        "The 2 by 2 matrix of rewards for the second step, if it began with action 1.",
    )

    max_steps = 2

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if [len(row) for row in self.risky_payoff] != [2, 2]:
            raise ConfigError(f"{where}.risky_payoff is {self.risky_payoff}, but must be 2 by 2.")

    def get_group(self) -> Group:
        return Group(2, Discrete(2))

    def start(self, n_envs: int) -> State:
        return {
            "identity": _make_agent_ids(n_envs, 2),
            "payoff": torch.tensor(self.risky_payoff).expand(n_envs, -1, -1),
            "stage": torch.zeros(n_envs, 1, dtype=torch.long),  # It becomes 1 (safe) or 2 (risky).
        }

    def view(self, state: State) -> GameObservation:
        stage = _one_hot(state["stage"], 3)
        observation = torch.cat([stage.expand(-1, 2, -1), state["identity"]], -1)
        return GameObservation(observation, state=stage.squeeze(1))

    def play(self, state: State, action: Tensor) -> GameTransition:
        stage, first = state["stage"], state["stage"] == 0
        paid = torch.where(stage == 1, self.safe_payoff, _look_up_payoff(state["payoff"], action))
        return GameTransition(
            torch.where(first, 0.0, paid),
            first | (paid == self.optimal_return()),
            {"stage": torch.where(first, action[:, :1] + 1, stage)},
        )

    def random_return(self) -> float:
        return (self.safe_payoff + Matrix(self.risky_payoff).random_return()) / 2

    def optimal_return(self) -> float:
        return max(self.safe_payoff, Matrix(self.risky_payoff).optimal_return())


@dataclasses.dataclass
class Meeting(Game):
    """A game in which agents gather on a plane, which tests continuous control.

    Agents start in [-1, 1]^2 and move by their action, so one step can bring them together. A step
    pays each agent 1 minus its squared distance from the agents' mean position.
    """

    n_agents: int = _n_agents_option(at_least=2)
    max_steps: int = _max_steps_option(3)
    radius: float = option(
        0.2, "Distance from the mean position within which a step counts as a success.", above=0
    )

    def get_group(self) -> Group:
        return Group(self.n_agents, Box(-1, 1, (2,)))

    def start(self, n_envs: int) -> State:
        return {"position": torch.rand(n_envs, self.n_agents, 2) * 2 - 1}

    @staticmethod
    def _compute_offsets(position: Tensor) -> Tensor:
        """Return the vector from each agent to the agents' mean position."""
        return position.mean(1, keepdim=True) - position

    def view(self, state: State) -> GameObservation:
        return GameObservation(
            torch.cat([state["position"], self._compute_offsets(state["position"])], -1)
        )

    def play(self, state: State, action: Tensor) -> GameTransition:
        position = state["position"] + action.clamp(-1, 1)
        squared = self._compute_offsets(position).square().sum(-1)
        return GameTransition(1 - squared, squared <= self.radius**2, {"position": position})

    def random_return(self) -> float:
        # The start and each move add a variance of 1/3 on each of the two axes.
        variances = (2 * (1 + moves) / 3 for moves in range(1, self.max_steps + 1))
        return sum(1 - variance * (1 - 1 / self.n_agents) for variance in variances)

    def optimal_return(self) -> float:
        return float(self.max_steps)


@dataclasses.dataclass
class Memory(Game):
    """A recall game, which only a recurrent policy can solve.

    Each agent sees a cue of its own at the first step, and gets 1 for naming it at the last step.
    """

    n_agents: int = _n_agents_option()
    n_cues: int = option(3, "Number of possible cues, and so of actions.", at_least=2)
    max_steps: int = _max_steps_option(4, at_least=2)

    def get_group(self) -> Group:
        return Group(self.n_agents, Discrete(self.n_cues))

    def start(self, n_envs: int) -> State:
        return {"cue": torch.randint(self.n_cues, (n_envs, self.n_agents))}

    def view(self, state: State) -> GameObservation:
        # An agent sees its cue, then zeros, and at last an extra feature that asks for the answer.
        step = state["step"].unsqueeze(-1)
        later = torch.where(step == self.max_steps - 1, self.n_cues, -1)
        return GameObservation(
            _one_hot(torch.where(step == 0, state["cue"], later), self.n_cues + 1)
        )

    def play(self, state: State, action: Tensor) -> GameTransition:
        asked, right = state["step"].unsqueeze(-1) == self.max_steps - 1, action == state["cue"]
        return GameTransition((asked & right).float(), right | ~asked, {})

    def random_return(self) -> float:
        return 1 / self.n_cues

    def optimal_return(self) -> float:
        return 1.0


@dataclasses.dataclass
class Signal(Game):
    """A one-step game in which only one agent sees the goal, so that it takes communication.

    Every agent gets the same reward: the fraction of those who name the goal without seeing it.
    """

    n_agents: int = _n_agents_option(at_least=2)
    n_goals: int = option(4, "Number of possible goals, and so of actions.", at_least=2)

    max_steps = 1

    def get_group(self) -> Group:
        return Group(self.n_agents, Discrete(self.n_goals))

    def start(self, n_envs: int) -> State:
        speaker = _one_hot(torch.randint(self.n_agents, (n_envs,)), self.n_agents)
        return {"goal": torch.randint(self.n_goals, (n_envs, 1)), "speaker": speaker}

    def view(self, state: State) -> GameObservation:
        goal = _one_hot(state["goal"], self.n_goals)
        return GameObservation(goal * state["speaker"].unsqueeze(-1))

    def play(self, state: State, action: Tensor) -> GameTransition:
        listens, right = state["speaker"] == 0, action == state["goal"]
        reward = (listens & right).sum(-1, keepdim=True) / (self.n_agents - 1)
        return GameTransition(reward.expand(-1, self.n_agents), right | ~listens, {})

    def random_return(self) -> float:
        return 1 / self.n_goals

    def optimal_return(self) -> float:
        return 1.0


@dataclasses.dataclass
class Masked(Game):
    """A game that tests action masks.

    At each step the actions above a random limit are illegal, and action `a` pays `a / limit`.
    """

    n_agents: int = _n_agents_option()
    n_actions: int = option(
        4, "Number of actions. At least two of them are legal at each step.", at_least=3
    )
    max_steps: int = _max_steps_option(3)

    def get_group(self) -> Group:
        return Group(self.n_agents, Discrete(self.n_actions))

    def start(self, n_envs: int) -> State:
        shape = (n_envs, self.n_agents, self.max_steps + 1)
        return {"limits": torch.randint(1, self.n_actions, shape)}

    def _get_limit(self, state: State) -> Tensor:
        return _gather_last(state["limits"], state["step"].unsqueeze(-1).expand(-1, self.n_agents))

    def view(self, state: State) -> GameObservation:
        limit = self._get_limit(state).unsqueeze(-1)
        allowed = torch.arange(self.n_actions, device=limit.device) <= limit
        return GameObservation(allowed.float(), action_mask=allowed)

    def play(self, state: State, action: Tensor) -> GameTransition:
        limit = self._get_limit(state)
        if (action > limit).any():
            raise ValueError("An agent took an action that its action_mask forbids.")
        return GameTransition(action / limit, action == limit, {})

    def random_return(self) -> float:
        return self.max_steps / 2

    def optimal_return(self) -> float:
        return float(self.max_steps)
