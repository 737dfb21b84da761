"""FACMAC (Peng et al. 2021): DDPG whose critic is factored, as QMIX's Q-function is.

The critic is Q_tot(s, a) = mixer(Q_1(o_1, a_1), ..., Q_n(o_n, a_n), s). It learns the team's
reward, and the actors climb it together, with every action taken from a current policy. That is the
paper's centralized policy gradient, and the loss is DDPG's, in `ddpg.py`.

Departures from the paper: only continuous actions and the monotonic mixer are supported. If the
task has no team reward, the agents' mean reward is used, and a step counts once for each agent that
is present. The authors' code penalizes the squared action. Here that penalty comes before the tanh,
where it can still free an action that is stuck at its bound.

Checked against the authors' code (oxwhirl/facmac), and not against the text of the paper.
"""

from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.objectives import LossModule

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.components.mixers import hypernet_size_option, mixer_size_option
from benchmarl.algorithms.ddpg import Ddpg, DdpgConfig, DdpgFields
from benchmarl.algorithms.mixing import MIXER_STATE, build_state_and_mixer, share_team_signals
from benchmarl.algorithms.networks import build_continuous_q_critic
from benchmarl.configuration.experiment import ExperimentConfig


@dataclass(eq=False, repr=False)
class FacmacFields(DdpgFields):
    """The hyperparameters of FACMAC: those of DDPG, and the size of the mixer."""

    mixing_embed_dim: int = mixer_size_option()
    hypernet_hidden_dim: int | None = hypernet_size_option(64)


class Facmac(Ddpg, FacmacFields):
    """FACMAC. It has the fields of `FacmacConfig` as arguments and attributes."""

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        FacmacFields.__init__(self, *args, **fields)

    def get_value_module(self, group: str) -> TensorDictModule:
        """Build a critic of each agent's own observation and action, and mix their values."""
        shared, q_key = self.share_param_critic, (group, "state_action_value")
        critic = build_continuous_q_critic(self, group, centralised=False, share_params=shared)
        state, mixer = build_state_and_mixer(
            self, group, size=self.mixing_embed_dim, hypernet_size=self.hypernet_hidden_dim
        )
        inputs = [q_key, MIXER_STATE, *([(group, "mask")] if self.is_intermittent(group) else [])]
        return TensorDictSequential(
            critic, state, TensorDictModule(_TeamValue(mixer), inputs, [q_key])
        )

    def _construct_loss(self, group: str, **kwargs: Any) -> LossModule:
        return self.make_loss(delay_actor=self.delay_value, **kwargs)

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        """Give each agent the team's reward, `done` and `terminated`."""
        return share_team_signals(batch, group, is_intermittent=self.is_intermittent(group))


class _TeamValue(nn.Module):
    """Replaces each agent's Q-value by Q_tot. An absent agent enters the mixer as 0."""

    def __init__(self, mixer: nn.Module):
        super().__init__()
        self.mixer = mixer

    def forward(self, values: Tensor, state: Tensor, present: Tensor | None = None) -> Tensor:
        if present is not None:
            values = values.where(present.unsqueeze(-1), 0)
        return self.mixer(values, state).unsqueeze(-2).expand_as(values)


@dataclass
class FacmacConfig(FacmacFields, DdpgConfig):
    """The config of `Facmac` (`algorithm=facmac`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Facmac

    @staticmethod
    def has_independent_critic() -> bool:
        return True  # The critic's model sees one agent. Only the mixer reads the state.

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend the authors' learning rate, and a penalty on large actions."""
        return {"experiment.lr": 1e-3, "algorithm.action_penalty": 0.01}
