"""Small tasks whose right answers are known."""

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, VmasEnv
from vmas.simulator.core import Agent, Landmark, World
from vmas.simulator.scenario import BaseScenario

from benchmarl.environments import TaskClass, VmasClass


class Reach(BaseScenario):
    """A VMAS scenario that rewards each agent for pushing toward the goal."""

    def make_world(self, batch_dim, device, n_agents=2):
        world = World(batch_dim, device)
        for i in range(n_agents):
            world.add_agent(Agent(f"agent_{i}", collide=False))
        self.goal = Landmark("goal", collide=False)
        world.add_landmark(self.goal)
        self.scale = 1.0
        return world

    def reset_world_at(self, env_index=None):
        for entity in self.world.entities:
            rows = self.world.batch_dim if env_index is None else 1
            entity.set_pos(torch.rand(rows, 2) * 2 - 1, batch_index=env_index)

    def observation(self, agent):
        return torch.nn.functional.normalize(self.goal.state.pos - agent.state.pos, dim=-1)

    def reward(self, agent):
        return self.scale * (agent.action.u * self.observation(agent)).sum(-1)


class Countdown(Reach):
    """Its episodes last 1 to 6 steps, and its agents observe how many of those are left."""

    def make_world(self, batch_dim, device, **options):
        self.left = torch.zeros(batch_dim, device=device)
        return super().make_world(batch_dim, device, **options)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        if env_index is None:
            self.left = (6 * torch.rand_like(self.left)).floor() + 1
        else:
            self.left[env_index] = (6 * torch.rand((), device=self.left.device)).floor() + 1

    def post_step(self):
        self.left = self.left - 1

    def done(self):
        return self.left == 0  # It is not done again if it is stepped past its end.

    def observation(self, agent):
        return torch.cat([super().observation(agent), self.left[:, None] / 6], -1)

    def reward(self, agent):
        return (agent.action.u * super().observation(agent)).sum(-1)


class ScenarioTask(VmasClass):
    """A user's scenario, wrapped as users of BenchMARL do."""

    def __init__(self, scenario, max_steps=8, **config):
        super().__init__("TOY", {"max_steps": max_steps, **config})
        self.scenario = scenario

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        return lambda: VmasEnv(
            self.scenario(),
            num_envs=num_envs,
            continuous_actions=continuous_actions,
            seed=seed,
            device=device,
            clamp_actions=True,
            **self.config,
        )


class Doors(EnvBase):
    """An unbatched environment with a global state and a shared reward.

    Of its three actions, the last has the highest reward, but is masked.
    """

    def __init__(self, declared_size=3):
        super().__init__()
        agents = Composite(
            observation=Unbounded((2, declared_size)),
            action_mask=Bounded(0, 1, (2, 3), dtype=torch.bool),
            shape=(2,),
        )
        self.observation_spec = Composite(agents=agents, state=Unbounded(5))
        self.action_spec = Composite(agents=Composite(action=Categorical(3, (2,)), shape=(2,)))
        self.reward_spec = Unbounded(1)
        self.generator = torch.Generator()

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _observe(self):
        mask = torch.tensor([[True, True, False]] * 2)
        agents = TensorDict(
            observation=torch.rand(2, 3, generator=self.generator), action_mask=mask, batch_size=2
        )
        return TensorDict(agents=agents, state=torch.ones(5), done=torch.tensor([self.steps == 4]))

    def _reset(self, tensordict):
        self.steps = 0
        return self._observe()

    def _step(self, tensordict):
        assert self.steps < 4, "stepped past its end"
        self.steps += 1
        return self._observe().set("reward", tensordict["agents", "action"].float().mean().view(1))


class DoorsTask(TaskClass):
    """The task of `Doors`, written as a user of BenchMARL would write it."""

    def __init__(self, name="DOORS", config=None):
        super().__init__(name, config)

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        return lambda: Doors(**self.config)

    def supports_continuous_actions(self):
        return False

    def supports_discrete_actions(self):
        return True

    def max_steps(self, env):
        return 4

    def has_render(self, env):
        return False

    def group_map(self, env):
        return {"agents": ["a", "b"]}

    def _of_agents(self, env, key):
        return Composite(agents=Composite({key: env.observation_spec["agents", key]}, shape=(2,)))

    def observation_spec(self, env):
        return self._of_agents(env, "observation")

    def action_mask_spec(self, env):
        return self._of_agents(env, "action_mask")

    def action_spec(self, env):
        return env.full_action_spec

    def state_spec(self, env):
        return Composite(state=env.observation_spec["state"])

    def info_spec(self, env):
        return None

    @staticmethod
    def env_name():
        return "toys"


class Clocked(Reach):
    """Counts each episode's steps in `clock`, so that a subclass can end it early."""

    def make_world(self, batch_dim, device):
        self.clock = torch.zeros(batch_dim)
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.clock[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.clock += 1
