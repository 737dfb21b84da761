"""IPPO (de Witt et al. 2020): PPO whose critic sees one agent's observation."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.networks import value_critic
from benchmarl.algorithms.ppo import Ppo, PpoConfig


class Ippo(Ppo):
    def get_critic(self, group: str) -> TensorDictModule:
        return value_critic(self, group, centralised=False, share_params=self.share_param_critic)


@dataclass
class IppoConfig(PpoConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Ippo

    @staticmethod
    def has_independent_critic() -> bool:
        return True
