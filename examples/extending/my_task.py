"""A task of your own: a batched TorchRL environment, its TaskClass and its enum."""

from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from benchmarl.algorithms import IppoConfig
from benchmarl.environments import Task, TaskClass, task_config_registry
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import MlpConfig


class Corridor(EnvBase):
    """Walkers step left, stay or step right, and get 1 for each step that ends in the middle."""

    def __init__(self, n_envs, seed, device, n_agents, max_steps):
        super().__init__(device=device, batch_size=[n_envs])
        self.n_agents, self.max_steps = n_agents, max_steps
        self.generator = torch.Generator(self.device)
        self._set_seed(seed)
        shape = (n_envs, n_agents)
        self.places = torch.zeros(shape, dtype=torch.long, device=self.device)
        self.steps = torch.zeros(n_envs, 1, dtype=torch.long, device=self.device)

        def of_walkers(**specs):
            return Composite(walkers=Composite(specs, shape=shape), shape=[n_envs])

        self.observation_spec = of_walkers(observation=Unbounded((*shape, 1)))
        self.action_spec = of_walkers(action=Categorical(3, shape))
        self.reward_spec = of_walkers(reward=Unbounded((*shape, 1)))

    def _set_seed(self, seed):
        if seed is not None:
            self.generator.manual_seed(seed)

    def _reset(self, tensordict=None):
        # `_reset` marks the environments whose episodes have ended. Without it, all restart.
        ended = torch.ones_like(self.steps, dtype=torch.bool)
        if tensordict is not None:
            ended = tensordict.get("_reset", ended)
        starts = torch.empty_like(self.places).random_(-2, 3, generator=self.generator)
        self.places = torch.where(ended, starts, self.places)
        self.steps = torch.where(ended, 0, self.steps)
        return self._observe()

    def _step(self, tensordict):
        self.places = self.places + tensordict["walkers", "action"] - 1
        self.steps = self.steps + 1
        return self._observe().set(("walkers", "reward"), (self.places == 0).float().unsqueeze(-1))

    def _observe(self):
        walkers = TensorDict({"observation": self.places.float().unsqueeze(-1)}, self.places.shape)
        done = self.steps >= self.max_steps
        values = {"walkers": walkers, "done": done, "terminated": done.clone()}
        return TensorDict(values, self.batch_size, device=self.device)


class CorridorClass(TaskClass):
    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        return lambda: Corridor(num_envs, seed, device, **self.config)

    def supports_continuous_actions(self):
        return False

    def supports_discrete_actions(self):
        return True

    def has_render(self, env):
        return False

    def max_steps(self, env):
        return env.max_steps

    def group_map(self, env):
        return {"walkers": [f"walker_{i}" for i in range(env.n_agents)]}

    def observation_spec(self, env):
        return env.full_observation_spec_unbatched

    def action_spec(self, env):
        return env.full_action_spec_unbatched

    def state_spec(self, env):
        return None

    def info_spec(self, env):
        return None

    def action_mask_spec(self, env):
        return None

    @staticmethod
    def env_name():
        return "corridor"


class CorridorTask(Task):
    MIDDLE = None

    @staticmethod
    def associated_class():
        return CorridorClass


task_config_registry["corridor/middle"] = CorridorTask.MIDDLE  # Only Hydra needs this.

if __name__ == "__main__":
    config = ExperimentConfig(
        max_n_iters=10,
        lr=0.01,
        on_policy_n_envs_per_worker=200,
        on_policy_collected_frames_per_batch=1000,
        on_policy_n_minibatch_iters=3,
        save_folder="outputs",
    )
    task = CorridorTask.MIDDLE.get_from_yaml(
        Path(__file__).parent / "conf/task/corridor/middle.yaml"
    )
    experiment = Experiment(task, IppoConfig(), MlpConfig(num_cells=[32]), seed=0, config=config)
    experiment.run()
    print("The best play gets 4.6 on average.")
