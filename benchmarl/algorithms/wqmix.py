"""Weighted QMIX (Rashid et al. 2020): QMIX whose loss favors the better joint actions.

A monotonic Q_tot cannot fit every game, and the best fit may rank the wrong joint action first. So
the errors of the joint actions that matter less get a small weight alpha. A second estimate Q*,
which need not be monotonic, gives the TD targets. It has agent networks of its own, which are
built from the actor's model config and are not used for acting.

Departures from the paper, besides those in `mixing.py`: the default mixer of Q* has hidden layers
of 64 and not of 256. As in the authors' code, the trained network chooses the next action (double
Q-learning), and the central weighting compares with the target network of Q*.

Checked against the authors' code (oxwhirl/wqmix), and not against the text of the paper.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor
from torchrl.objectives import LossModule
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.components.mixers import UnrestrictedMixer
from benchmarl.algorithms.loss_utils import (
    call_network,
    compute_td_target,
    get_agent_mask,
    get_importance_weights,
    list_parameters,
    masked_mean,
    mean_for_logging,
)
from benchmarl.algorithms.mixing import (
    MIXED_ACTION,
    MIXER_STATE,
    MixerLoss,
    SelectAgentValues,
    build_state_reader,
    get_team_mask,
)
from benchmarl.algorithms.q import QConfig
from benchmarl.algorithms.qmix import Qmix, QmixFields
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import option, override_default


class WeightedMixerLoss(MixerLoss):
    """The weighted DQN loss on Q_tot, and the plain one on Q*.

    Args:
        central_network: Q*, which writes the team's value of `MIXED_ACTION` as a mixer does.
        weighting: "optimistic" or "central".
        alpha: The weight of the joint actions that the weighting does not favor.
        **kwargs: The arguments of `MixerLoss`.
    """

    central_network: TensorDictModule
    central_network_params: TensorDictBase
    target_central_network_params: TensorDictBase

    def __init__(
        self, *, central_network: TensorDictModule, weighting: str, alpha: float, **kwargs: Any
    ):
        super().__init__(**kwargs)
        self.convert_to_functional(
            central_network, "central_network", create_target_params=self.delay_value
        )
        self.weighting, self.alpha = weighting, alpha

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the losses, and write the squared TD error of Q_tot into `minibatch`.

        Args:
            minibatch: Transitions shaped [batch], or sequences shaped [batch, time].

        Returns:
            The scalars "loss" of Q_tot and "loss_central" of Q*, and the mean "error_weight".
        """
        keys, agents, mixer = self.tensor_keys, self.local_value_network, self.mixer_network
        action, target = minibatch[keys.action], self.target_central_network_params

        # Target: y = r + gamma * Q*'(s', a'), where a' maximizes Q_tot.
        with torch.no_grad():
            chooser = self.local_value_network_params
            if not self.double_q:
                chooser = self.target_local_value_network_params
            next_action = call_network(agents, chooser, minibatch["next"])[keys.action]
            next_value = self.compute_central_value(target, minibatch["next"], next_action)
            y = compute_td_target(self, minibatch, next_value.unsqueeze(-1))

        # Q_tot(s, a) and Q*(s, a), for the actions taken.
        step = call_network(agents, self.local_value_network_params, minibatch)
        step[MIXED_ACTION] = action
        q_tot = call_network(mixer, self.mixer_network_params, step)[keys.global_value].squeeze(-1)
        q_central = self.compute_central_value(self.central_network_params, minibatch, action)

        # w(s, a) is 1 for the favored joint actions, and alpha for the others.
        agent_mask = get_agent_mask(self, minibatch)
        with torch.no_grad():
            if self.weighting == "optimistic":  # Those that Q_tot underestimates.
                is_favored = q_tot < y
            else:  # The greedy one, and those that seem to be better than it.
                greedy = step[keys.action]
                differs = (action != greedy) & (True if agent_mask is None else agent_mask)
                is_better = y > self.compute_central_value(target, minibatch, greedy)
                is_favored = ~differs.any(-1) | is_better
            w = torch.where(is_favored, 1.0, self.alpha)

        minibatch.set(keys.priority, (q_tot.detach() - y).pow(2).unsqueeze(-1))
        mask = get_team_mask(minibatch, agent_mask)
        importance = get_importance_weights(self, minibatch)
        error, central_error = (distance_loss(q, y, self.loss_function) for q in (q_tot, q_central))
        return TensorDict(
            loss=masked_mean(w * error, mask, importance),
            loss_central=masked_mean(central_error, mask, importance),
            error_weight=mean_for_logging(w, mask),
        )

    def compute_central_value(
        self, parameters: TensorDictBase, data: TensorDictBase, action: Tensor
    ) -> Tensor:
        """Return Q*(s, a), shaped [...], for the joint `action` [..., n_agents]."""
        step = call_network(self.central_network, parameters, data.copy().set(MIXED_ACTION, action))
        return step[self.tensor_keys.global_value].squeeze(-1)


@dataclass(eq=False, repr=False)
class WqmixFields(QmixFields):
    """The hyperparameters of Weighted QMIX: those of QMIX, the weighting, and the size of Q*."""

    weighting: str = option(
        "optimistic",
        "Which joint actions get the full weight: optimistic (OW-QMIX), those that Q_tot "
        "underestimates; central (CW-QMIX), the greedy one and those that seem better than it.",
        choices=("optimistic", "central"),
    )
    alpha: float = option(0.1, "Weight of the other joint actions' errors.", above=0, at_most=1)
    central_embed_dim: int = option(
        64, "Size of the hidden layers in the unrestricted mixer of Q*.", at_least=1
    )


class Wqmix(Qmix, WqmixFields):
    """Weighted QMIX. It has the fields of `WqmixConfig` as arguments and attributes."""

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        WqmixFields.__init__(self, *args, **fields)

    def get_central_network(self, group: str) -> TensorDictModule:
        """Build Q*: a second set of agent networks, under a mixer that is not monotonic."""
        config = copy.deepcopy(self.model_config)
        config.is_critic = True  # A recurrent model must not start from the actor's hidden state.
        state, n_agents = build_state_reader(self, group), len(self.group_map[group])
        mixer = UnrestrictedMixer(n_agents, state.size, size=self.central_embed_dim).to(self.device)
        inputs = [(group, "chosen_action_value"), MIXER_STATE]
        return TensorDictSequential(
            self._get_policy_for_loss(group, config, continuous=False),
            SelectAgentValues(group, self.is_intermittent(group)),
            state,
            TensorDictModule(mixer, inputs, ["chosen_action_value"]),
        )

    def make_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to subclass `WeightedMixerLoss`."""
        return WeightedMixerLoss(**kwargs)

    def _construct_loss(self, group: str, **kwargs: Any) -> LossModule:
        central = self.get_central_network(group)
        return self.make_loss(
            central_network=central, weighting=self.weighting, alpha=self.alpha, **kwargs
        )

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        central = list_parameters(loss.central_network_params)
        return super()._get_parameters(group, loss) | {"loss_central": central}


@dataclass
class WqmixConfig(WqmixFields, QConfig):
    """The config of `Wqmix` (`algorithm=wqmix`)."""

    double_q: bool = override_default(QConfig, "double_q", True)

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Wqmix

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend the authors' exploration, since Q* must see the better joint actions."""
        epsilon = {"experiment.exploration_eps_init": 1.0, "experiment.exploration_eps_end": 0.05}
        return super().recommended_settings(experiment) | epsilon
