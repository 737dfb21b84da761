"""Functional environments that use every part of the interface."""

import dataclasses

import torch
from gymnasium.spaces import Box, Discrete

from benchmarl.environments.functional import FunctionalEnv, Group, Observation, Transition


@dataclasses.dataclass
class Walk(FunctionalEnv):
    """Two agents walk on a slippery line. The episode ends when both are at its right end."""

    length: int = 3
    slip: float = 0.1
    max_steps: int = 8

    def get_groups(self):
        return {"agents": Group(2, Discrete(2))}

    def reset(self, n_envs):
        return {"position": torch.randint(self.length, (n_envs, 2))}

    def step(self, state, actions):
        holds = torch.rand_like(state["position"].float()) >= self.slip
        position = (state["position"] + (2 * actions["agents"] - 1) * holds).clamp(0, self.length)
        has_arrived = (position == self.length).all(1)
        return Transition({"position": position}, {"agents": has_arrived.float()}, has_arrived)

    def observe(self, state):
        position = state["position"]
        success = (position == self.length).all(1)
        return Observation({"agents": position.unsqueeze(-1)}, info={"success": success})


class Glide(FunctionalEnv):
    """An agent is paid its continuous action, and is truncated when it has gone too far."""

    max_steps = 5

    def get_groups(self):
        return {"agents": Group(1, Box(-1, 2, (1,)))}

    def reset(self, n_envs):
        return {"x": torch.randn(n_envs, 1, 1)}

    def step(self, state, actions):
        x = state["x"] + actions["agents"]
        return Transition({"x": x}, {"agents": actions["agents"][..., 0]}, None, x[:, 0, 0] > 2)

    def observe(self, state):
        return Observation({"agents": state["x"]}, state=state["x"][:, 0])


class Duel(FunctionalEnv):
    """Two teams take turns. Action 1, if it is legal, is paid and may cost the agent its life."""

    max_steps = 7

    def __init__(self, risk=0.4):
        self.risk = risk

    def get_groups(self):
        return {"red": Group(2, Discrete(3)), "blue": Group(1, Discrete(3))}

    def reset(self, n_envs):
        return {"alive": torch.ones(n_envs, 3, dtype=torch.bool), "mood": torch.rand(n_envs, 3)}

    def _has_turn(self, state):
        is_red = state["alive"].new_tensor([True, True, False])
        return (state["step"].unsqueeze(1) % 2 == 0) == is_red

    def step(self, state, actions):
        action = torch.cat([actions["red"], actions["blue"]], 1)
        dares = (action == 1) & state["alive"] & self._has_turn(state)
        mood = torch.rand_like(state["mood"])
        changes = {"alive": state["alive"] & ~(dares & (mood < self.risk)), "mood": mood}
        return Transition(changes, by_team(dares.float()))

    def observe(self, state):
        mood = state["mood"].unsqueeze(-1)
        return Observation(
            by_team(mood + 1),
            action_mask=by_team(mood > mood.new_tensor([-1, 0.1, 0.5])),
            alive=by_team(state["alive"]),
            acting=by_team(self._has_turn(state)),
            info={"red": {"mood": state["mood"][:, :2]}},
        )


def by_team(values):
    return {"red": values[:, :2], "blue": values[:, 2:]}
