"""Sable (Mahjoub et al. 2025): MAT with retention in place of attention, and so with a memory.

The encoder retains the agents' observations, and the decoder their actions, across the steps of an
episode. They act in retention's recurrent form, and are trained in its chunkwise form with the PPO
loss of `ppo.py`. Memory grows linearly with the agents. `components/retention.py` has both forms.

Departures from the paper: those of `mat.py`, of which the chief one is the critic's own encoder.
A chunk is one step, and an encoder's agent reads all others however many they are. The time step is
not encoded, the agents' order is never shuffled, and only retention and the last layers have Mava's
initialization. The default is four heads, whose states together are a quarter the size of one's.

Checked against: the networks and default settings in Mava, the authors' library. The paper itself
was not at hand.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.data import Composite, Unbounded

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.components.gaussian import GaussianFactory
from benchmarl.algorithms.components.mat_networks import (
    BlockLayers,
    MatDecoder,
    MatEncoder,
    TransformerFields,
)
from benchmarl.algorithms.components.recurrent import RecurrentWrapper
from benchmarl.algorithms.components.retention import Retention, SwiGlu
from benchmarl.algorithms.components.sable_networks import SableActor, SableEncoder, TeamState
from benchmarl.algorithms.mat import Mat, MatConfig, MatFields
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import option, override_default
from benchmarl.errors import ConfigError

# The names of the hidden states. A block of the decoder has two retention layers, and others one.
ENCODER, DECODER, CRITIC = "_hidden_encoder", "_hidden_decoder", "_critic_hidden_encoder"


@dataclass(eq=False, repr=False)
class RetentionFields:
    """What Sable adds to the hyperparameters of MAT."""

    decay_scale: float = option(
        0.8,
        "Factor on each head's decay kappa, by which its memory fades in a step. Without it, the "
        "heads' kappas range from 1 - 1/32 to 1 - 1/512. 0 remembers no earlier step.",
        at_least=0,
        at_most=1,
    )


@dataclass(eq=False, repr=False)
class SableFields(RetentionFields, MatFields):
    """The hyperparameters of Sable."""


class Sable(Mat, SableFields):
    """Sable. It has the fields of `SableConfig` as arguments and attributes."""

    layers = BlockLayers(Retention, SwiGlu, nn.RMSNorm)

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        SableFields.__init__(self, *args, **fields)

    def _make_actor(
        self,
        group: str,
        encoder: TensorDictSequential,
        decoder: MatDecoder,
        gaussian: GaussianFactory | None,
    ) -> TensorDictModule:
        options = self._describe_memory(group, DECODER)
        is_masked = self.has_action_mask(group)
        return SableActor(encoder, decoder, gaussian, is_masked=is_masked, **options)

    def _wrap_encoder(
        self, group: str, encoder: MatEncoder, tokens: str, output: str
    ) -> TensorDictModuleBase:
        options = self._describe_memory(group, CRITIC if output == "state_value" else ENCODER)
        return SableEncoder(encoder.to(self.device), tokens, output, **options)

    def get_critic(self, group: str) -> TensorDictModule:
        """Build MAT's critic with retention, whose hidden state is carried from batch to batch."""
        critic = super().get_critic(group)
        if isinstance(critic, RecurrentWrapper):
            return critic
        if self.critic_model_config.of_group(group).is_rnn:
            raise ConfigError(
                "Sable cannot carry the hidden state of your own recurrent critic_model. Its "
                "critic has a memory already, so use a feed-forward model, a GRU or an LSTM."
            )
        return RecurrentWrapper(critic, reads_actions=False)

    def _describe_memory(self, group: str, name: str) -> dict[str, Any]:
        """Return the hidden state and the decays of one network, as its module takes them."""
        forgetting = torch.logspace(-5, -9, self.n_heads, base=2)
        return {
            "state": _make_state(self, (group, name), len(self.group_map[group])),
            "kappa": (self.decay_scale * (1 - forgetting)).to(self.device),
            "is_intermittent": self.is_intermittent(group),
        }


def _make_state(fields: TransformerFields, key: tuple[str, str], n_agents: int) -> TeamState:
    n_layers = 2 * fields.n_blocks if key[1] == DECODER else fields.n_blocks
    size = fields.embed_dim // fields.n_heads
    return TeamState(key, (n_layers, fields.n_heads, size, size), n_agents)


@dataclass
class SableConfig(RetentionFields, MatConfig):
    """The config of `Sable` (`algorithm=sable`). It has MAT's fields, and the decay."""

    n_heads: int = override_default(MatConfig, "n_heads", 4)

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Sable

    def get_policy_state_spec(self, n_agents: int) -> Composite:
        """Return an agent's slices of the encoder's and the decoder's memory."""
        states = (_make_state(self, ("", name), n_agents) for name in (ENCODER, DECODER))
        return Composite({state.key[1]: Unbounded(state.shape[1]) for state in states})

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend MAT's settings, four epochs, agent ids and sequences of at most 32 steps."""
        settings = super().recommended_settings(experiment)
        settings["experiment.on_policy_n_minibatch_iters"] = 4
        # The team has one memory, in which an agent finds its own past only by its id.
        settings["experiment.observe_agent_id"] = True
        if not experiment.episodes.enabled and experiment.steps_per_batch(True) > 32:
            settings["experiment.sequence_length"] = 32
        return settings
