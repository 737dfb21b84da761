"""MAA2C (Papoudakis et al. 2021): A2C whose critic sees the state, or the whole group."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule

from benchmarl.algorithms.a2c import A2c, A2cConfig
from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.networks import value_critic


class Maa2c(A2c):
    def get_critic(self, group: str) -> TensorDictModule:
        return value_critic(self, group, centralised=True, share_params=self.share_param_critic)


@dataclass
class Maa2cConfig(A2cConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Maa2c

    @staticmethod
    def has_centralized_critic() -> bool:
        return True
