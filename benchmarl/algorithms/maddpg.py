"""MADDPG (Lowe et al. 2017): DDPG whose critic sees the state and the whole group's actions."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.ddpg import Ddpg, DdpgConfig
from benchmarl.algorithms.networks import action_critic


class Maddpg(Ddpg):
    def get_value_module(self, group: str) -> TensorDictModule:
        return action_critic(self, group, centralised=True, share_params=self.share_param_critic)


@dataclass
class MaddpgConfig(DdpgConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Maddpg

    @staticmethod
    def has_centralized_critic() -> bool:
        return True
