"""MAPPO with a curiosity bonus, by random network distillation (Burda et al. 2019)."""

from dataclasses import dataclass

from torchrl.modules import MLP

from benchmarl.algorithms import Extension, MappoConfig, algorithm_config_registry


class Curiosity(Extension):
    def __init__(self, algorithm, group):
        super().__init__(algorithm, group)
        self.predictor = MLP(self.observation_size, 16, num_cells=[64])
        self.target = MLP(self.observation_size, 16, num_cells=[64]).requires_grad_(False)

    def extra_loss(self, minibatch):
        seen = minibatch["next", self.group, "observation"]
        return (self.predictor(seen) - self.target(seen)).square().mean(-1)

    def intrinsic_reward(self, batch):
        return self.config.bonus * self.extra_loss(batch)


@dataclass
class CuriousMappoConfig(MappoConfig):
    bonus: float = 1.0
    extensions = (Curiosity,)


algorithm_config_registry["curious_mappo"] = CuriousMappoConfig
