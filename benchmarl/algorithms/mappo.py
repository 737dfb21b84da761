"""MAPPO (Yu et al. 2022): PPO whose critic sees the state, or the whole group."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.networks import value_critic
from benchmarl.algorithms.ppo import Ppo, PpoConfig


class Mappo(Ppo):
    def get_critic(self, group: str) -> TensorDictModule:
        return value_critic(self, group, centralised=True, share_params=self.share_param_critic)


@dataclass
class MappoConfig(PpoConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Mappo

    @staticmethod
    def has_centralized_critic() -> bool:
        return True
