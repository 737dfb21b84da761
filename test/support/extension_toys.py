"""Extensions for the tests, and configs that add them to built-in algorithms."""

import copy
import dataclasses

import torch
from torch import nn

from benchmarl.algorithms import Extension, algorithm_config_registry


class Surprise(Extension):
    """A forward model with a target network. It uses every hook, and has state of every kind."""

    lr = 0.02

    def __init__(self, algorithm, group):
        super().__init__(algorithm, group)
        size = self.observation_size
        self.model = nn.Sequential(
            nn.Linear(size + self.action_size, 6), nn.Tanh(), nn.Linear(6, size)
        )
        self.target = copy.deepcopy(self.model).requires_grad_(False)
        self.register_buffer("weight", torch.ones(()))

    def compute_error(self, model, data):
        inputs = torch.cat([data[self.group, "observation"], self.encode_actions(data)], -1)
        return (model(inputs) - data["next", self.group, "observation"]).square().mean(-1)

    def intrinsic_reward(self, batch):
        return self.config.bonus * self.weight * self.compute_error(self.target, batch)

    def extra_loss(self, minibatch):
        return self.compute_error(self.model, minibatch)

    def logged_values(self, minibatch):
        return {"target_error": self.compute_error(self.target, minibatch), "weight": self.weight}

    def after_update(self):
        for target, online in zip(self.target.parameters(), self.model.parameters(), strict=True):
            target.lerp_(online, 0.1)

    def follow_schedule(self, progress):
        self.weight.fill_(1 - progress / 2)


def extend(name, *extensions, **fields):
    """Return a built-in algorithm's config with `extensions`, and any `bonus` that they read."""
    cls = dataclasses.make_dataclass(
        f"Extended{name.capitalize()}Config",
        [("bonus", float, 0.5)] * (Surprise in extensions),
        bases=(algorithm_config_registry[name],),
        namespace={"extensions": extensions, "__module__": __name__},
    )
    return cls(**fields)


@dataclasses.dataclass
class SurpriseFields:
    bonus: float = 0.5
    extensions = (Surprise,)


@dataclasses.dataclass
class SurprisedMappoConfig(SurpriseFields, algorithm_config_registry["mappo"]):
    pass


@dataclasses.dataclass
class SurprisedQmixConfig(SurpriseFields, algorithm_config_registry["qmix"]):
    pass
