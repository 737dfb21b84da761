"""IDDPG: DDPG whose critic sees one agent's observation and action."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.ddpg import Ddpg, DdpgConfig
from benchmarl.algorithms.networks import action_critic


class Iddpg(Ddpg):
    def get_value_module(self, group: str) -> TensorDictModule:
        return action_critic(self, group, centralised=False, share_params=self.share_param_critic)


@dataclass
class IddpgConfig(DdpgConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Iddpg

    @staticmethod
    def has_independent_critic() -> bool:
        return True
