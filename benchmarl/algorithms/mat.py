"""The Multi-Agent Transformer (Wen et al. 2022), trained by PPO.

An encoder attends over the agents, and a decoder picks their actions in turn. The run's model takes
the place of the paper's embedding of an observation. Unlike in the paper, the critic has an encoder
of its own, and a continuous action's deviation comes from the decoder. Without shared weights,
each agent has its own model and last layer, and attention stays shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torchrl.data import Bounded
from torchrl.modules import ProbabilisticActor
from torchrl.modules.distributions.utils import has_analytic_entropy

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.networks import Gaussian, actor_network, group_model
from benchmarl.algorithms.ppo import Ppo, PpoConfig, PpoFields
from benchmarl.algorithms.recall import recalling
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig
from benchmarl.models.sharing import AgentNetworks
from benchmarl.options import option, redefault


@dataclass(eq=False, repr=False)
class MatFields(PpoFields):
    embed_dim: int = option(64, "Features of an agent's token.", at_least=1)
    n_heads: int = option(1, "Heads of attention.", at_least=1)
    n_blocks: int = option(1, "Blocks in the encoder, and in the decoder.", at_least=1)


class Mat(Ppo, MatFields):
    takes_factored_actions = False

    def _get_policy_for_loss(
        self, group: str, model_config: ModelConfig, continuous: bool
    ) -> TensorDictModule:
        spec, tokens = self.action_spec[group, "action"].to(self.device), (group, "tokens")
        embedding = actor_network(self, group, model_config, output="tokens", size=self.embed_dim)
        shared = self.experiment_config.share_policy_params
        size = spec.shape[-1] if continuous else spec.space.n
        encoder = _Encoder(self)
        # It lies within the encoder so that it is among the actor's weights.
        encoder.decoder = _Decoder(self, size, self._head(group, size * (1 + continuous), shared))
        keywords = {"decoder": encoder.decoder.to(self.device), "gaussian": None}
        if continuous:
            is_squashed = self.use_tanh_normal and isinstance(spec, Bounded)
            bounds = [spec.space.low, spec.space.high] if is_squashed else []
            keywords["gaussian"] = Gaussian(self.scale_mapping, bounds)
        inputs = dict(zip(("tokens", "present"), [tokens, *self._presence(group)], strict=False))
        inputs |= {"allowed": (group, "action_mask")} if self.has_action_mask(group) else {}
        encoding = TensorDictModule(
            encoder.to(self.device), [tokens, *self._presence(group)], [tokens]
        )
        return ProbabilisticActor(
            TensorDictSequential(embedding, encoding),
            spec=spec,
            in_keys=inputs,
            out_keys=[(group, "action")],
            distribution_class=InTurn,
            distribution_kwargs=keywords,
            return_log_prob=True,
            log_prob_key=(group, "log_prob"),
        )

    def get_critic(self, group: str) -> TensorDictModule:
        config, shared, tokens = (
            self.critic_model_config,
            self.share_param_critic,
            (group, "critic_tokens"),
        )
        embedding = group_model(
            self,
            group,
            config,
            output=tokens[1],
            size=self.embed_dim,
            centralised=False,
            share_params=shared,
        )
        encoder = _Encoder(self, self._head(group, 1, shared)).to(self.device)
        values = TensorDictModule(
            encoder, [tokens, *self._presence(group)], [(group, "state_value")]
        )
        return recalling(TensorDictSequential(embedding, values), config.of_group(group))

    def _presence(self, group: str) -> list[tuple[str, str]]:
        return [(group, "mask")] * self.is_intermittent(group)

    def _head(self, group: str, outputs: int, shared: bool) -> AgentNetworks:
        def make(size: int = self.embed_dim) -> nn.Module:
            layers = nn.Linear(size, size), nn.GELU(), nn.LayerNorm(size)
            return nn.Sequential(*layers, nn.Linear(size, outputs))

        return AgentNetworks(make, n_agents=len(self.group_map[group]), share_params=shared)


class InTurn(Distribution):
    """Each agent's action given those of the agents before it. `log_prob` has one for each."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(
        self,
        tokens: Tensor,
        decoder: "_Decoder",
        gaussian: Gaussian | None,
        present: Tensor | None = None,
        allowed: Tensor | None = None,
    ):
        super().__init__(tokens.shape[:-1], validate_args=False)
        self._tokens, self._decoder, self._gaussian = tokens, decoder, gaussian
        self._present, self._allowed = present, allowed
        self._scored: Any = None

    def given(self, actions: Tensor) -> Distribution:
        """Every agent's distribution at once. An agent's ignores its own and later actions."""
        if self._gaussian is None:
            options = torch.arange(self._decoder.action_size, device=actions.device)
            actions = (actions.unsqueeze(-1) == options).to(self._tokens.dtype)
        outputs = self._decoder(self._tokens, actions, self._present)
        if self._gaussian is not None:
            return self._gaussian(outputs)
        logits = outputs if self._allowed is None else outputs.where(self._allowed, -1e9)
        return Categorical(logits=logits, validate_args=False)

    def _in_turn(self, choose: Callable[[Any], Tensor]) -> Tensor:
        is_discrete, n_agents = self._gaussian is None, self._tokens.shape[-2]
        actions = self._tokens.new_zeros(*self._tokens.shape[:-1], self._decoder.action_size)
        actions = actions[..., 0].long() if is_discrete else actions
        places = torch.arange(n_agents, device=actions.device).view(-1, *[1] * (not is_discrete))
        for agent in range(n_agents):
            actions = torch.where(places == agent, choose(self.given(actions)), actions)
        return actions

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._in_turn(lambda each: each.sample()).detach()

    @property
    def deterministic_sample(self) -> Tensor:
        if self._gaussian is None:
            return self._in_turn(lambda each: each.logits.argmax(-1))
        return self._in_turn(lambda each: each.deterministic_sample)

    mode = deterministic_sample

    def log_prob(self, value: Tensor) -> Tensor:
        self._scored = self.given(value)
        return self._scored.log_prob(value)

    def entropy(self) -> Tensor:
        """Of each agent, given the earlier actions that `log_prob` was last asked about."""
        each = self._scored or self.given(self.sample())
        return each.entropy() if has_analytic_entropy(each) else -each.log_prob(each.rsample())


class _Attention(nn.Module):
    """Adds to each asker what it gathers from the tokens that it `sees`, and normalises."""

    def __init__(self, fields: MatFields):
        super().__init__()
        size, self.n_heads = fields.embed_dim, fields.n_heads
        self.query, self.key, self.value, self.out = (nn.Linear(size, size) for _ in range(4))
        self.norm = nn.LayerNorm(size)

    def forward(self, askers: Tensor, tokens: Tensor, sees: Tensor | None) -> Tensor:
        queries, keys, values = (
            x.unflatten(-1, (self.n_heads, -1)).transpose(-2, -3)
            for x in (self.query(askers), self.key(tokens), self.value(tokens))
        )
        scores = queries @ keys.mT / keys.shape[-1] ** 0.5
        scores = scores if sees is None else scores.where(sees.unsqueeze(-3), -1e9)
        gathered = (scores.softmax(-1) @ values).transpose(-2, -3).flatten(-2)
        return self.norm(askers + self.out(gathered))


class _FeedForward(nn.Module):
    def __init__(self, size: int):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, size))
        self.norm = nn.LayerNorm(size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens + self.layers(tokens))


class _Encoder(nn.Module):
    def __init__(self, fields: MatFields, head: AgentNetworks | None = None):
        super().__init__()
        size, blocks = fields.embed_dim, range(fields.n_blocks)
        self.first, self.head = nn.Sequential(nn.GELU(), nn.LayerNorm(size)), head
        self.attentions = nn.ModuleList(_Attention(fields) for _ in blocks)
        self.feeds = nn.ModuleList(_FeedForward(size) for _ in blocks)

    def forward(self, tokens: Tensor, present: Tensor | None = None) -> Tensor:
        tokens, sees = self.first(tokens), None if present is None else present.unsqueeze(-2)
        for attention, feed in zip(self.attentions, self.feeds, strict=True):
            tokens = feed(attention(tokens, tokens, sees))
        return tokens if self.head is None else self.head(tokens, has_agent_dim=True)


class _Decoder(nn.Module):
    def __init__(self, fields: MatFields, action_size: int, head: AgentNetworks):
        super().__init__()
        size, blocks = fields.embed_dim, range(fields.n_blocks)
        self.action_size, self.head = action_size, head
        self.first = nn.Sequential(nn.Linear(action_size, size), nn.GELU(), nn.LayerNorm(size))
        self.among_actions = nn.ModuleList(_Attention(fields) for _ in blocks)
        self.from_tokens = nn.ModuleList(_Attention(fields) for _ in blocks)
        self.feeds = nn.ModuleList(_FeedForward(size) for _ in blocks)

    def forward(self, tokens: Tensor, actions: Tensor, present: Tensor | None) -> Tensor:
        actions = actions if present is None else actions * present.unsqueeze(-1)
        # Place i has the action of agent i - 1, and the first has none.
        earlier = self.first(nn.functional.pad(actions[..., :-1, :], (0, 0, 1, 0)))
        places = torch.arange(tokens.shape[-2], device=tokens.device)
        sees = places <= places.unsqueeze(-1)
        for among, gather, feed in zip(
            self.among_actions, self.from_tokens, self.feeds, strict=True
        ):
            earlier = feed(gather(tokens, among(earlier, earlier, sees), sees))
        return self.head(earlier, has_agent_dim=True)


@dataclass
class MatConfig(MatFields, PpoConfig):
    entropy_coef: float = redefault(PpoConfig, "entropy_coef", 0.01)
    lmbda: float = redefault(PpoConfig, "lmbda", 0.95)
    normalize_advantages: bool = redefault(PpoConfig, "normalize_advantages", True)
    normalize_values: bool = redefault(PpoConfig, "normalize_values", True)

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

    def recommended(self, experiment: Any) -> dict[str, Any]:
        embeddings = {f"{role}.num_cells": [] for role in ("model", "critic_model")}
        return {"experiment.on_policy_n_minibatch_iters": 10, "experiment.lr": 5e-4, **embeddings}
