"""Runs that are broken in the ways that researchers break them, and their healthy twins."""

import dataclasses

import torch

from benchmarl.algorithms import Mappo, MappoConfig
from benchmarl.algorithms.ppo import PpoLoss
from benchmarl.callbacks import Callback
from benchmarl.environments import from_vmas
from benchmarl.models import MlpConfig
from support.helpers import tiny
from support.toys import Reach

# An iteration has 200 frames and four updates, and takes a few milliseconds on a toy game.
SMALL = {
    "max_n_iters": 10,
    "on_policy_n_envs_per_worker": 50,
    "on_policy_collected_frames_per_batch": 200,
    "on_policy_minibatch_size": 200,
    "on_policy_n_minibatch_iters": 4,
    "off_policy_n_envs_per_worker": 50,
    "off_policy_collected_frames_per_batch": 200,
    "off_policy_train_batch_size": 64,
    "off_policy_n_optimizer_steps": 4,
    "off_policy_memory_size": 10_000,
    "exploration_anneal_frames": 1000,
    "evaluation_interval": 1_000_000,
    "compile": "never",
}
# The settings of a run that has `exploding_kl` from its fifth iteration on.
UNSTABLE = {"task": "games/meeting", "lr": 0.5}


def small(task, algorithm="mappo", **config):
    """Build an experiment as `tiny` does, but one that is large enough to be judged."""
    return tiny(task, algorithm, model=MlpConfig([32]), **SMALL | config)


def scenario(cls, max_steps=4):
    return from_vmas(cls, max_steps=max_steps)


class DetachedLoss(PpoLoss):
    """A new objective that clips the ratio by hand, and forgets the term that has the gradient."""

    def policy_objective(self, log_ratio, advantage):
        return log_ratio.exp().detach().clamp(0.8, 1.2) * advantage


class Detached(Mappo):
    def make_loss(self, **kwargs):
        return DetachedLoss(**kwargs)


@dataclasses.dataclass
class DetachedConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return Detached


class ActorLeftOut(Mappo):
    """It gives the critic's parameters to both optimizers."""

    def _get_parameters(self, group, loss):
        critic = list(super()._get_parameters(group, loss)["loss_critic"])
        return {"loss_objective": critic, "loss_critic": critic}


@dataclasses.dataclass
class ActorLeftOutConfig(MappoConfig):
    @staticmethod
    def associated_class():
        return ActorLeftOut


class ShapedByNothing(Reach):
    """It updates the last distance before it has used it."""

    def reward(self, agent):
        distance = (self.goal.state.pos - agent.state.pos).norm(dim=-1)
        agent.last_distance = distance
        return agent.last_distance - distance


class DoneAtOnce(Reach):
    """Its comparison is the wrong way around."""

    def done(self):
        return (self.goal.state.pos - self.world.agents[0].state.pos).norm(dim=-1) > 0.01


class GlobalView(Reach):
    """Every agent observes all positions, in the same order."""

    def observation(self, agent):
        return torch.cat([entity.state.pos for entity in self.world.entities], -1)

    def reward(self, agent):
        return -(self.goal.state.pos - agent.state.pos).norm(dim=-1)


class Tug(Reach):
    """A zero-sum game within one group, whose mean reward is always 0."""

    def reward(self, agent):
        first, second = (each.action.u[:, 0] for each in self.world.agents)
        return first - second if agent is self.world.agents[0] else second - first


class WrongSchedule(Callback):
    """A schedule of the learning rate that goes below 0, and so undoes what was learned."""

    def on_batch_collected(self, batch):
        if self.experiment.n_iters_performed >= 12:
            optimizer = self.experiment.optimizers["agents"]["loss_objective"]
            optimizer.param_groups[0]["lr"] = -0.02
