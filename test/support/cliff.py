"""A task in which speed pays until it is too high, and recordings that never show that."""

import dataclasses

import torch
from gymnasium.spaces import Box, Discrete

from benchmarl.environments import from_functional
from benchmarl.environments.functional import FunctionalEnv, Group, Observation, Transition
from support.helpers import trained

# The returns of the recorded play, and of the best play that the recording has an example of.
RECORDED, BEST = -6.8, -4.0


@dataclasses.dataclass
class Cliff(FunctionalEnv):
    """A step costs 2 minus the agent's speed. Above a speed of 1, it costs 10.

    A discrete action is the speed itself, and a continuous one in [-1, 1] is a quarter of it.
    """

    continuous: bool = False
    max_steps: int = 4
    time_limit_terminates = True

    def get_groups(self):
        return {"agents": Group(2, Box(-1, 1, (1,)) if self.continuous else Discrete(5))}

    def reset(self, n_envs):
        return {"noise": torch.rand(n_envs, 2, 1)}

    def step(self, state, actions):
        speed = 4 * actions["agents"][..., 0] if self.continuous else actions["agents"].float()
        return Transition({}, {"agents": torch.where(speed > 1, -10, speed - 2)})

    def observe(self, state):
        time = (state["step"] / self.max_steps).view(-1, 1, 1).expand(-1, 2, 1)
        return Observation({"agents": torch.cat([time, state["noise"]], -1)})


def mostly_wait(observations):
    return (torch.rand(observations.shape[:-1]) < 0.3).long()


def creep(observations):
    return 0.15 * torch.rand(*observations.shape[:-1], 1)


def record_cliff(continuous, folder="data"):
    """Record 250 episodes at a mean speed of 0.3, and return the task."""
    task = from_functional(Cliff, continuous=continuous)
    trained(
        task,
        max_n_iters=1,
        evaluation_opponents={"agents": creep if continuous else mostly_wait},
        evaluation_episodes=250,
        record_to=folder,
        record_episodes=["evaluation"],
        loggers=[],
    )
    return task
