"""ISAC: soft actor-critic whose critics see one agent's observation and action."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.networks import action_critic, choice_critic
from benchmarl.algorithms.sac import Sac, SacConfig


class Isac(Sac):
    def get_continuous_value_module(self, group: str) -> TensorDictModule:
        return action_critic(self, group, centralised=False, share_params=self.share_param_critic)

    def get_discrete_value_module(self, group: str) -> TensorDictModule:
        return choice_critic(self, group, centralised=False, share_params=self.share_param_critic)


@dataclass
class IsacConfig(SacConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Isac

    @staticmethod
    def has_independent_critic() -> bool:
        return True
