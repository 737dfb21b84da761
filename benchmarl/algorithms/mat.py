"""The Multi-Agent Transformer (Wen et al. 2022), trained with the PPO loss of `ppo.py`.

An encoder attends over the agents, and a decoder chooses their actions autoregressively. The
experiment's model takes the place of the paper's observation embedding.

Departures from the paper: the critic has an encoder of its own, each agent has the advantage of its
own reward and value, and the decoder also outputs a continuous action's standard deviation. Without
shared weights, each agent has its own model and output layers, while attention stays shared.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.modules import ProbabilisticActor

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.components.gaussian import GaussianFactory
from benchmarl.algorithms.components.mat_networks import (
    TRANSFORMER,
    AutoregressiveDistribution,
    BlockLayers,
    MatDecoder,
    MatEncoder,
    TransformerFields,
)
from benchmarl.algorithms.components.recurrent import wrap_if_recurrent
from benchmarl.algorithms.networks import build_actor_network, build_model
from benchmarl.algorithms.ppo import Ppo, PpoConfig, PpoFields
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.fields import override_default
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.models.common import AgentNetworks


@dataclass(eq=False, repr=False)
class MatFields(TransformerFields, PpoFields):
    """The hyperparameters of MAT: those of PPO, and the size of the transformer."""


class Mat(Ppo, MatFields):
    """The Multi-Agent Transformer. It has the fields of `MatConfig` as arguments and attributes."""

    takes_factored_actions = False
    layers: ClassVar[BlockLayers] = TRANSFORMER

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        MatFields.__init__(self, *args, **fields)

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        spec = self.action_spec[group, "action"].to(self.device)
        action_size = spec.shape[-1] if continuous else spec.space.n
        embedding = build_actor_network(
            self, group, model_config, output="tokens", size=self.embed_dim
        )
        encoder = MatEncoder(self, self.layers)
        n_outputs = 2 * action_size if continuous else action_size
        head = self._build_head(group, n_outputs, self.experiment_config.share_policy_params)
        decoder = MatDecoder(self, self.layers, action_size, head).to(self.device)
        gaussian = None
        if continuous:
            gaussian = GaussianFactory(self.scale_mapping, spec, squash=self.use_tanh_normal)
        tokens = self._wrap_encoder(group, encoder, "tokens", "tokens")
        return self._make_actor(group, TensorDictSequential(embedding, tokens), decoder, gaussian)

    def _make_actor(
        self,
        group: str,
        encoder: TensorDictSequential,
        decoder: MatDecoder,
        gaussian: GaussianFactory | None,
    ) -> TensorDictModule:
        """Join the module that writes `(group, "tokens")` and the decoder into a policy."""
        # The distribution runs the decoder. As a submodule it is among the actor's parameters.
        encoder[-1].module.decoder = decoder
        in_keys = {"tokens": (group, "tokens")}
        if self.is_intermittent(group):
            in_keys["present"] = (group, "mask")
        if self.has_action_mask(group):
            in_keys["allowed"] = (group, "action_mask")
        return ProbabilisticActor(
            encoder,
            spec=self.action_spec[group, "action"].to(self.device),
            in_keys=in_keys,
            out_keys=[(group, "action")],
            distribution_class=AutoregressiveDistribution,
            distribution_kwargs={"decoder": decoder, "gaussian": gaussian},
            return_log_prob=True,
            log_prob_key=(group, "log_prob"),
        )

    def get_critic(self, group: str) -> TensorDictModule:
        """Build a critic that embeds each observation, and then attends over the agents."""
        config, shared = self.critic_model_config, self.share_param_critic
        embedding = build_model(
            self,
            group,
            config,
            output="critic_tokens",
            size=self.embed_dim,
            centralised=False,
            share_params=shared,
        )
        encoder = MatEncoder(self, self.layers, self._build_head(group, 1, shared))
        values = self._wrap_encoder(group, encoder, "critic_tokens", "state_value")
        return wrap_if_recurrent(TensorDictSequential(embedding, values), config.of_group(group))

    def _wrap_encoder(
        self, group: str, encoder: MatEncoder, tokens: str, output: str
    ) -> TensorDictModuleBase:
        """Make `encoder` read `(group, tokens)` and any agent mask, and write `(group, output)`."""
        inputs = [tokens, "mask"] if self.is_intermittent(group) else [tokens]
        in_keys = [(group, name) for name in inputs]
        return TensorDictModule(encoder.to(self.device), in_keys, [(group, output)])

    def _build_head(self, group: str, n_outputs: int, shared: bool) -> AgentNetworks:
        size = self.embed_dim

        def make() -> nn.Module:
            hidden = nn.Linear(size, size), nn.GELU(), self.layers.norm(size)
            # Outputs start near 0. Where rewards are sparse, the policy would otherwise chase the
            # critic's random values, and stop finding any reward.
            last = nn.Linear(size, n_outputs)
            nn.init.orthogonal_(last.weight, gain=0.01)
            nn.init.zeros_(last.bias)
            return nn.Sequential(*hidden, last)

        return AgentNetworks(make, n_agents=len(self.group_map[group]), share_params=shared)


@dataclass
class MatConfig(MatFields, PpoConfig):
    """The config of `Mat` (`algorithm=mat`)."""

    entropy_coef: float = override_default(PpoConfig, "entropy_coef", 0.01)
    lmbda: float = override_default(PpoConfig, "lmbda", 0.95)
    normalize_advantages: bool = override_default(PpoConfig, "normalize_advantages", True)
    normalize_values: bool = override_default(PpoConfig, "normalize_values", True)

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.embed_dim % self.n_heads:
            raise ConfigError(
                f"{where}.embed_dim is {self.embed_dim}, but must be a multiple of n_heads, "
                f"{self.n_heads}."
            )

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Mat

    @staticmethod
    def has_centralized_critic() -> bool:
        return True

    def recommended_settings(self, experiment: ExperimentConfig) -> dict[str, Any]:
        """Recommend linear embeddings, ten epochs, and a learning rate."""
        return {
            "experiment.on_policy_n_minibatch_iters": 10,
            "experiment.lr": 5e-4,
            "model.num_cells": [],
            "critic_model.num_cells": [],
        }
