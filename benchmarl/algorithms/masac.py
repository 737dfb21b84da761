"""MASAC: soft actor-critic (Haarnoja et al. 2018) with centralized critics.

The critics read the task's global state or, if there is none, all observations of the group. With
continuous actions they also read all actions of the group, as in MADDPG (Lowe et al. 2017). The
losses, and their departures from the paper, are in `sac.py`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import LossModule

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.networks import (
    build_continuous_q_critic,
    build_counterfactual_critic,
    build_discrete_q_critic,
)
from benchmarl.algorithms.sac import DiscreteSacLoss, Sac, SacConfig, SacFields
from benchmarl.configuration.fields import option


@dataclass(eq=False, repr=False)
class MasacFields(SacFields):
    """The hyperparameters of MASAC: those of SAC, and the form of its discrete critics."""

    coupled_discrete_values: bool = option(
        True,
        "With discrete actions, compute all agents' Q-values in one pass that reads no actions. "
        "If false, each agent's Q-values are conditioned on the other agents' actions.",
    )


class Masac(Sac, MasacFields):
    """Multi-agent SAC. It has the fields of `MasacConfig` as arguments and attributes."""

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        MasacFields.__init__(self, *args, **fields)

    def get_continuous_value_module(self, group: str) -> TensorDictModule:
        """Build a critic of the state and of all the group's actions."""
        shared = self.share_param_critic
        return build_continuous_q_critic(self, group, centralised=True, share_params=shared)

    def get_discrete_value_module(self, group: str) -> TensorDictModule:
        """Build the coupled or the decoupled critic, as `coupled_discrete_values` says."""
        if self.coupled_discrete_values:
            return self.get_discrete_value_module_coupled(group)
        return self.get_discrete_value_module_decoupled(group)

    def get_discrete_value_module_coupled(self, group: str) -> TensorDictModule:
        """Build a critic that maps the state to all Q-values, [..., n_agents, n_actions]."""
        shared = self.share_param_critic
        return build_discrete_q_critic(self, group, centralised=True, share_params=shared)

    def get_discrete_value_module_decoupled(self, group: str) -> TensorDictModule:
        """Build a critic of each agent's actions, given the state and the others' actions."""
        return build_counterfactual_critic(self, group, share_params=self.share_param_critic)

    def make_loss(self, continuous: bool, **kwargs: Any) -> LossModule:
        """Construct SAC's loss, or `DecoupledSacLoss` if the discrete critics read actions."""
        if continuous or self.coupled_discrete_values:
            return super().make_loss(continuous, **kwargs)
        return DecoupledSacLoss(**kwargs)


@dataclass
class MasacConfig(MasacFields, SacConfig):
    """The config of `Masac` (`algorithm=masac`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Masac

    @staticmethod
    def has_centralized_critic() -> bool:
        return True


class DecoupledSacLoss(DiscreteSacLoss):
    """Discrete SAC's losses for critics that read the other agents' actions."""

    @torch.no_grad()
    def resample_actions(self, data: TensorDictBase) -> TensorDictBase:
        """Return a copy of `data` in which every agent has acted by its current policy."""
        with set_exploration_type(ExplorationType.RANDOM):
            return self.actor_network(data.copy())
