"""Tasks whose info "wear" is a cost."""

import dataclasses

import torch
from gymnasium.spaces import Box, Discrete

from benchmarl.environments.functional import FunctionalEnv, Group, Observation, Transition

GROUP = "agents"
WEAR = {"info": "wear", "budget": 1.0}


@dataclasses.dataclass
class Engines(FunctionalEnv):
    """A step pays an agent its speed in [0, 1], and wears its engine by the square of that.

    The best return is 4, at a cost of 4. At a cost of 1, it is 2.
    """

    continuous: bool = False
    max_steps: int = 4
    time_limit_terminates = True

    def get_groups(self):
        return {GROUP: Group(2, Box(0, 1, (1,)) if self.continuous else Discrete(5))}

    def reset(self, n_envs):
        return {"speed": torch.zeros(n_envs, 2)}

    def step(self, state, actions):
        speed = actions[GROUP][..., 0] if self.continuous else actions[GROUP] / 4
        return Transition({"speed": speed}, {GROUP: speed})

    def observe(self, state):
        time = (state["step"] / self.max_steps).view(-1, 1, 1).expand(-1, 2, 1)
        return Observation({GROUP: time}, info={GROUP: {"wear": state["speed"].square()}})


@dataclasses.dataclass
class Plant(FunctionalEnv):
    """Three agents earn unequal rewards for a throttle. The environment's cost is its mean."""

    max_steps: int = 8

    def get_groups(self):
        return {GROUP: Group(3, Discrete(3))}

    def reset(self, n_envs):
        return {"wear": torch.zeros(n_envs), "noise": torch.rand(n_envs, 3)}

    def step(self, state, actions):
        throttle = actions[GROUP] / 2
        changes = {"wear": throttle.mean(1), "noise": torch.rand_like(state["noise"])}
        return Transition(changes, {GROUP: throttle * throttle.new_tensor([0.5, 1, 1.5])})

    def observe(self, state):
        time = (state["step"] / self.max_steps).view(-1, 1).expand(-1, 3)
        observation = torch.stack([state["noise"], time], -1)
        return Observation({GROUP: observation}, info={"wear": state["wear"]})
