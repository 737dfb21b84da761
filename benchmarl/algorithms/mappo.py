"""MAPPO (Yu et al. 2022): PPO with a centralized critic. The loss is in `ppo.py`.

The critic reads the task's global state or, if there is none, all observations of the group.

Departures from the paper: value normalization, value clipping and advantage normalization are off
by default, and a shared critic gives all agents one value unless `value_per_agent` is set.
"""

from dataclasses import dataclass
from typing import Any

from tensordict.nn import TensorDictModule
from torchrl.data import Composite

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.networks import FlattenInputs, build_value_critic
from benchmarl.algorithms.ppo import Ppo, PpoConfig, PpoFields
from benchmarl.configuration.fields import option


@dataclass(eq=False, repr=False)
class MappoFields(PpoFields):
    """The hyperparameters of MAPPO: those of PPO, and two for the centralized critic."""

    value_per_agent: bool = option(
        False,
        "Give a shared critic one output for each agent, and not one for the group. Use this "
        "when the agents get different rewards.",
    )
    critic_sees_all_groups: bool = option(
        False,
        "Give the critic the observations of all groups, and the global state if there is one, "
        "as one flat vector.",
    )


class Mappo(Ppo, MappoFields):
    """Multi-agent PPO. It has the fields of `MappoConfig` as arguments and attributes."""

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        MappoFields.__init__(self, *args, **fields)

    def get_critic(self, group: str) -> TensorDictModule:
        """Build the centralized critic, which writes `(group, "state_value")`."""
        flatten = None
        if self.critic_sees_all_groups:
            everything = Composite({g: self.observation_spec[g].clone() for g in self.group_map})
            flatten = FlattenInputs(everything.update(self.state_spec or {}), "all_observations")
        return build_value_critic(
            self,
            group,
            size=self.n_values,
            centralised=True,
            share_params=self.share_param_critic,
            value_per_agent=self.value_per_agent,
            preprocess=flatten,
            input_spec=None if flatten is None else flatten.spec,
        )


@dataclass
class MappoConfig(MappoFields, PpoConfig):
    """The config of `Mappo` (`algorithm=mappo`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Mappo

    @staticmethod
    def has_centralized_critic() -> bool:
        return True
