"""IA2C: A2C whose critic sees one agent's observation."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule

from benchmarl.algorithms.a2c import A2c, A2cConfig
from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.networks import value_critic


class Ia2c(A2c):
    def get_critic(self, group: str) -> TensorDictModule:
        return value_critic(self, group, centralised=False, share_params=self.share_param_critic)


@dataclass
class Ia2cConfig(A2cConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Ia2c

    @staticmethod
    def has_independent_critic() -> bool:
        return True
