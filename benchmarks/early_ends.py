"""A scenario as a user would write it, whose episodes end early, for the workload `late`.

It imports nothing of this library, so that BenchMARL 1.5.2 can run it too.
"""

import math

import torch
from torch import Tensor
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils


class EarlyEnds(BaseScenario):
    """Each agent moves toward its own goal, and avoids the others.

    Each step ends an episode with the probability `end_probability`. This stands in for a trained
    policy that reaches its goals, and keeps the share of resets the same in both libraries.
    """

    def make_world(self, batch_dim: int, device: torch.device, **kwargs: float) -> World:
        self.end_probability = kwargs.get("end_probability", 0.03)
        world = World(batch_dim, device, x_semidim=1, y_semidim=1)
        for number in range(3):
            agent = Agent(f"agent_{number}", shape=Sphere(0.05), collide=True)
            agent.goal = Landmark(f"goal_{number}", collide=False)
            world.add_agent(agent)
            world.add_landmark(agent.goal)
        self.steps_left = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index: int | None = None) -> None:
        ScenarioUtils.spawn_entities_randomly(
            self.world.entities,
            self.world,
            env_index,
            min_dist_between_entities=0.15,
            x_bounds=(-1, 1),
            y_bounds=(-1, 1),
        )
        rows = slice(None) if env_index is None else env_index
        # The length of an episode is geometric, and infinite if the probability is 0.
        rate = abs(math.log1p(-self.end_probability))
        self.steps_left[rows] = -torch.rand_like(self.steps_left[rows]).log() / rate

    def post_step(self) -> None:
        self.steps_left -= 1

    def observation(self, agent: Agent) -> Tensor:
        position = agent.state.pos
        others = [other.state.pos - position for other in self.world.agents if other is not agent]
        return torch.cat([position, agent.state.vel, agent.goal.state.pos - position, *others], -1)

    def reward(self, agent: Agent) -> Tensor:
        reward = -torch.linalg.vector_norm(agent.state.pos - agent.goal.state.pos, dim=-1)
        for other in self.world.agents:
            if other is not agent:
                reward = reward - self.world.is_overlapping(agent, other).float()
        return reward

    def done(self) -> Tensor:
        return self.steps_left <= 0
