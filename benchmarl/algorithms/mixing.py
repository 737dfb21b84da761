"""Value decomposition: Q-learning on a team value Q_tot that a mixer makes from the agents' values.

`MixerLoss.forward` is the loss of VDN (Sunehag et al. 2018), QMIX (Rashid et al. 2018) and QPLEX
(Wang et al. 2021), which differ only in the mixer.

Departures from the papers: the default model is feed-forward, and learns from single transitions
and not from whole episodes. If the task has no team reward, the agents' mean reward is used.
"""

import abc
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import LossModule, QMixerLoss, ValueEstimators
from torchrl.objectives.utils import distance_loss

from benchmarl.algorithms.common import SIGNALS, Algorithm, expand_team_signals
from benchmarl.algorithms.components.mixers import build_monotonic_mixer
from benchmarl.algorithms.loss_utils import (
    call_network,
    compute_td_target,
    get_agent_mask,
    get_importance_weights,
    list_parameters,
    masked_mean,
)
from benchmarl.algorithms.networks import FlattenInputs, get_input_spec
from benchmarl.algorithms.q import MIXED_ACTION, QLearner, gather_action_values
from benchmarl.models.recurrent import STEP_MASK

MIXER_STATE = "mixer_state"


class MixerLoss(QMixerLoss):
    """The DQN loss on the team value Q_tot.

    Args:
        double_q: Whether the trained network chooses the next actions (van Hasselt et al. 2016).
        **kwargs: The arguments of TorchRL's `QMixerLoss`, which holds the networks.
    """

    def __init__(self, *, double_q: bool = False, **kwargs: Any):
        super().__init__(**kwargs)
        self.double_q = double_q

    def forward(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Compute the loss, and write the team's squared TD error into `minibatch`.

        Args:
            minibatch: Transitions shaped [batch], or sequences shaped [batch, time].

        Returns:
            The scalar "loss".
        """
        keys, agents, mixer = self.tensor_keys, self.local_value_network, self.mixer_network

        # The next joint action a' is greedy for the target network, or with double Q for Q.
        next_step = minibatch["next"].copy()
        if self.double_q:
            with torch.no_grad():
                next_step[MIXED_ACTION] = agents(next_step.copy())[keys.action]

        # Q_tot(s, a) = mixer(Q_1(o_1, a_1), ..., Q_n(o_n, a_n), s), for the actions taken.
        step = call_network(agents, self.local_value_network_params, minibatch)
        step[MIXED_ACTION] = minibatch[keys.action]
        q_tot = call_network(mixer, self.mixer_network_params, step)[keys.global_value].squeeze(-1)

        # Target: y = r + gamma * Q_tot'(s', a').
        with torch.no_grad():
            next_step = call_network(agents, self.target_local_value_network_params, next_step)
            next_step = call_network(mixer, self.target_mixer_network_params, next_step)
            y = compute_td_target(self, minibatch, next_step[keys.global_value])

        minibatch.set(keys.priority, (q_tot.detach() - y).pow(2).unsqueeze(-1))
        error = distance_loss(q_tot, y, self.loss_function)
        mask = get_team_mask(minibatch, get_agent_mask(self, minibatch))
        return TensorDict(loss=masked_mean(error, mask, get_importance_weights(self, minibatch)))


class Mixing(QLearner):
    """The base class of VDN, QMIX and QPLEX. A subclass implements `get_mixer`."""

    @abc.abstractmethod
    def get_mixer(self, group: str) -> TensorDictModule:
        """Build the mixer of `group`.

        Returns:
            A module that reads each agent's Q-value in `(group, "chosen_action_value")`, shaped
            [..., n_agents, 1], and writes the team's in "chosen_action_value", shaped [..., 1].
        """

    def make_loss(self, **kwargs: Any) -> LossModule:
        """Construct the loss of one group. Override this to use a subclass of `MixerLoss`."""
        return MixerLoss(**kwargs)

    def _construct_loss(self, group: str, **kwargs: Any) -> LossModule:
        return self.make_loss(**kwargs)

    def _get_loss(
        self, group: str, policy_for_loss: TensorDictModule, continuous: bool
    ) -> tuple[LossModule, bool]:
        select_values = SelectAgentValues(group, self.is_intermittent(group))
        loss = self._construct_loss(
            group,
            local_value_network=policy_for_loss,
            mixer_network=TensorDictSequential(select_values, self.get_mixer(group)),
            delay_value=self.delay_value,
            double_q=self.double_q,
            loss_function=self.loss_function,
            action_space="categorical",
        )
        loss.set_keys(
            action=(group, "action"),
            action_value=(group, "action_value"),
            local_value=(group, "chosen_action_value"),
        )
        loss.make_value_estimator(ValueEstimators.TD0, gamma=self.experiment_config.gamma)
        return loss, self.delay_value

    def choose_extensions(self, group: str) -> list[type]:
        """Add CQL's penalty on the team's value, if `cql_weight` asks for it."""
        if not self.cql_weight:
            return []
        from benchmarl.algorithms.conservative import TeamCql

        return [TeamCql]

    def _get_parameters(self, group: str, loss: LossModule) -> dict[str, Iterable[Tensor]]:
        return {"loss": list_parameters(loss.local_value_network_params, loss.mixer_network_params)}

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Give the team one reward and, with `n_step`, make n-step transitions."""
        batch = add_team_signals(batch, group, is_intermittent=self.is_intermittent(group))
        return self._make_n_step(group, batch, "reward")


def build_state_reader(algorithm: Algorithm, group: str) -> FlattenInputs:
    """Build the module that writes `MIXER_STATE`: the global state, or all observations."""
    return FlattenInputs(get_input_spec(algorithm, group, None, centralised=True), MIXER_STATE)


def build_state_and_mixer(
    algorithm: Algorithm, group: str, *, size: int, hypernet_size: int | None
) -> tuple[FlattenInputs, nn.Module]:
    """Build the state's reader, and QMIX's mixer with the sizes of `build_monotonic_mixer`."""
    state, n_agents = build_state_reader(algorithm, group), len(algorithm.group_map[group])
    return state, build_monotonic_mixer(
        n_agents, state.size, size=size, hypernet_size=hypernet_size, device=algorithm.device
    )


def add_team_signals(batch: TensorDictBase, group: str, *, is_intermittent: bool) -> TensorDictBase:
    """Put the team's reward, `done` and `terminated`, each shaped [..., 1], under "next"."""
    for name, pool in (("reward", torch.mean), ("done", torch.any), ("terminated", torch.any)):
        if batch.get(("next", name), None) is None:
            batch["next", name] = pool(batch["next", group, name], dim=-2)
    if is_intermittent:  # The episode may go on after all of this team's agents have ended.
        for name in ("done", "terminated"):
            batch["next", name] = batch["next", name] | batch["next", group, name].all(-2)
    return batch


def share_team_signals(
    batch: TensorDictBase, group: str, *, is_intermittent: bool
) -> TensorDictBase:
    """Replace each agent's reward, `done` and `terminated` by those of `add_team_signals`."""
    batch = add_team_signals(batch, group, is_intermittent=is_intermittent)
    batch["next", group].exclude(*SIGNALS, inplace=True)
    return expand_team_signals(batch, group)


def get_team_mask(minibatch: TensorDictBase, agent_mask: Tensor | None) -> Tensor | None:
    """Return the steps that a team learns from: no padding or burn-in, and some agent has acted."""
    return minibatch.get(STEP_MASK, None) if agent_mask is None else agent_mask.any(-1)


class SelectAgentValues(TensorDictModuleBase):
    """Gives the mixer each agent's Q-value of `MIXED_ACTION`, and 0 for an absent agent."""

    def __init__(self, group: str, is_intermittent: bool):
        super().__init__()
        self.mask_key = (group, "mask") if is_intermittent else None
        self.in_keys = [(group, "action_value")]
        if self.mask_key is not None:
            self.in_keys.append(self.mask_key)
        self.out_keys = [(group, "chosen_action_value")]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = tensordict[self.out_keys[0]]  # The Q-network wrote the greedy action's value.
        if MIXED_ACTION in tensordict:
            values = gather_action_values(tensordict[self.in_keys[0]], tensordict[MIXED_ACTION])
        if self.mask_key is not None:
            values = torch.where(tensordict[self.mask_key].unsqueeze(-1), values, 0)
        return tensordict.set(self.out_keys[0], values)
