"""MAT's encoder and decoder, and the autoregressive distribution of a joint action.

Sable builds the same blocks from other layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torchrl.modules.distributions.utils import has_analytic_entropy

from benchmarl.algorithms.components.gaussian import GaussianFactory
from benchmarl.configuration.fields import option
from benchmarl.models.common import AgentNetworks


@dataclass(eq=False, repr=False)
class TransformerFields:
    """The size of MAT's transformer."""

    embed_dim: int = option(64, "Embedding size of each agent's token.", at_least=1)
    n_heads: int = option(1, "Number of attention heads. It must divide embed_dim.", at_least=1)
    n_blocks: int = option(
        1, "Number of transformer blocks in the encoder, and in the decoder.", at_least=1
    )


class _Attention(nn.Module):
    """Multi-head attention, with a residual connection and layer norm after it."""

    def __init__(self, size: int, n_heads: int):
        super().__init__()
        self.n_heads = n_heads
        self.query, self.key, self.value, self.out = (nn.Linear(size, size) for _ in range(4))
        self.norm = nn.LayerNorm(size)

    def forward(self, query_tokens: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """Let `query_tokens` attend to `tokens` where `mask`, [..., query, key], is true."""
        queries, keys, values = (
            x.unflatten(-1, (self.n_heads, -1)).transpose(-2, -3)
            for x in (self.query(query_tokens), self.key(tokens), self.value(tokens))
        )
        scores = queries @ keys.mT / keys.shape[-1] ** 0.5
        scores = scores if mask is None else scores.where(mask.unsqueeze(-3), -1e9)
        attended = (scores.softmax(-1) @ values).transpose(-2, -3).flatten(-2)
        return self.norm(query_tokens + self.out(attended))


class _FeedForward(nn.Module):
    """The MLP of a transformer block, with a residual connection and layer norm after it."""

    def __init__(self, size: int):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, size))
        self.norm = nn.LayerNorm(size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens + self.layers(tokens))


class BlockLayers(NamedTuple):
    """The classes of a block's layers.

    Attributes:
        mixer: The layer among the agents, given the size and the number of heads. It is called with
            the queries' tokens, the keys' tokens and a context, such as an attention mask.
        feed_forward: The layer for each agent, given the size.
        norm: The normalization of embeddings, given the size.
    """

    mixer: Callable[[int, int], nn.Module]
    feed_forward: Callable[[int], nn.Module]
    norm: Callable[[int], nn.Module]


TRANSFORMER = BlockLayers(_Attention, _FeedForward, nn.LayerNorm)


class MatEncoder(nn.Module):
    """Self-attention over the tokens [..., n_agents, embed_dim] of the agents that are present."""

    def __init__(
        self, fields: TransformerFields, layers: BlockLayers, head: AgentNetworks | None = None
    ):
        super().__init__()
        size, blocks = fields.embed_dim, range(fields.n_blocks)
        self.first, self.head = nn.Sequential(nn.GELU(), layers.norm(size)), head
        self.attentions = nn.ModuleList(layers.mixer(size, fields.n_heads) for _ in blocks)
        self.feeds = nn.ModuleList(layers.feed_forward(size) for _ in blocks)

    def forward(self, tokens: Tensor, present: Tensor | None = None) -> Tensor:
        return self.encode(tokens, None if present is None else present.unsqueeze(-2))

    def encode(self, tokens: Tensor, context: Any) -> Tensor:
        """Run the blocks and any head. Each mixer gets `context`."""
        tokens = self.first(tokens)
        for attention, feed in zip(self.attentions, self.feeds, strict=True):
            tokens = feed(attention(tokens, tokens, context))
        return tokens if self.head is None else self.head(tokens, has_agent_dim=True)


class MatDecoder(nn.Module):
    """Computes each agent's logits or Gaussian parameters from the actions of those before it.

    It reads the encoder's tokens, and actions shaped [..., n_agents, action_size], which are
    one-hot if they are discrete. A causal mask hides an agent's own action and all later ones.
    """

    def __init__(
        self, fields: TransformerFields, layers: BlockLayers, action_size: int, head: AgentNetworks
    ):
        super().__init__()
        size, blocks = fields.embed_dim, range(fields.n_blocks)
        self.action_size, self.head = action_size, head
        self.first = nn.Sequential(nn.Linear(action_size, size), nn.GELU(), layers.norm(size))
        self.among_actions = nn.ModuleList(layers.mixer(size, fields.n_heads) for _ in blocks)
        self.from_tokens = nn.ModuleList(layers.mixer(size, fields.n_heads) for _ in blocks)
        self.feeds = nn.ModuleList(layers.feed_forward(size) for _ in blocks)

    def forward(self, tokens: Tensor, actions: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[-2], device=tokens.device)
        return self.decode(tokens, actions, positions <= positions.unsqueeze(-1))

    def decode(self, tokens: Tensor, actions: Tensor, context: Any) -> Tensor:
        """Return the outputs of all agents. Each mixer gets `context`, which must be causal."""
        # Shift right: position i has the action of agent i - 1, and the first has zeros.
        earlier = nn.functional.pad(actions[..., :-1, :], (0, 0, 1, 0))
        return self.head(self._run_blocks(tokens, earlier, context), has_agent_dim=True)

    def decode_agent(self, agent: int, token: Tensor, earlier: Tensor, context: Any) -> Tensor:
        """Return one agent's output, from the action before its own and a `context` with memory."""
        head = self.head.networks[0 if self.head.share_params else agent]
        return head(self._run_blocks(token, earlier, context))

    def _run_blocks(self, tokens: Tensor, earlier: Tensor, context: Any) -> Tensor:
        x = self.first(earlier)
        for self_attention, cross_attention, feed in zip(
            self.among_actions, self.from_tokens, self.feeds, strict=True
        ):
            x = feed(cross_attention(tokens, self_attention(x, x, context), context))
        return x


class AutoregressiveDistribution(Distribution):
    """A joint action in which each agent's action is conditioned on those of the agents before it.

    `log_prob` and `entropy` return one value for each agent.

    Args:
        tokens: The encoder's output, shaped [..., n_agents, embed_dim].
        decoder: The decoder.
        gaussian: What makes a continuous action's distribution, or None for discrete actions.
        present: The agents that act, shaped [..., n_agents].
        allowed: The action mask, shaped [..., n_agents, n_actions].
    """

    arg_constraints: ClassVar[dict] = {}

    def __init__(
        self,
        tokens: Tensor,
        decoder: MatDecoder,
        gaussian: GaussianFactory | None,
        present: Tensor | None = None,
        allowed: Tensor | None = None,
    ):
        super().__init__(tokens.shape[:-1], validate_args=False)
        self._tokens, self._decoder, self._gaussian = tokens, decoder, gaussian
        self._present, self._allowed = present, allowed
        self._last_conditioned: Any = None

    def condition_on(self, actions: Tensor) -> Distribution:
        """Return all agents' distributions, each conditioned on the earlier agents' `actions`."""
        return self._make_distribution(self._compute_outputs(self._to_vectors(actions)))

    def _compute_outputs(self, actions: Tensor) -> Tensor:
        return self._decoder(self._tokens, actions)

    def _to_vectors(self, actions: Tensor, agents: slice = slice(None)) -> Tensor:
        """Return the actions of `agents` as the decoder reads them. An absent agent's is zeros."""
        if self._gaussian is None:
            options = torch.arange(self._decoder.action_size, device=actions.device)
            actions = (actions.unsqueeze(-1) == options).to(self._tokens.dtype)
        return actions if self._present is None else actions * self._present[..., agents, None]

    def _make_distribution(self, outputs: Tensor, agents: slice = slice(None)) -> Distribution:
        if self._gaussian is not None:
            return self._gaussian(outputs, agents)
        if self._allowed is not None:
            outputs = outputs.where(self._allowed[..., agents, :], -1e9)
        return Categorical(logits=outputs, validate_args=False)

    def _choose(self, pi: Any, *, explores: bool) -> Tensor:
        if explores:
            return pi.sample()
        return pi.logits.argmax(-1) if self._gaussian is None else pi.deterministic_sample

    def _decode(self, *, explores: bool) -> Tensor:
        """Decode the agents one by one, drawing each action or taking the most likely one."""
        is_discrete, n_agents = self._gaussian is None, self._tokens.shape[-2]
        actions = self._tokens.new_zeros(*self._tokens.shape[:-1], self._decoder.action_size)
        actions = actions[..., 0].long() if is_discrete else actions
        positions = torch.arange(n_agents, device=actions.device)
        positions = positions if is_discrete else positions.unsqueeze(-1)
        for agent in range(n_agents):
            chosen = self._choose(self.condition_on(actions), explores=explores)
            actions = torch.where(positions == agent, chosen, actions)
        return actions

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._decode(explores=True).detach()

    @property
    def deterministic_sample(self) -> Tensor:
        return self._decode(explores=False)

    mode = deterministic_sample

    def log_prob(self, value: Tensor) -> Tensor:
        self._last_conditioned = self.condition_on(value)
        return self._last_conditioned.log_prob(value)

    def entropy(self) -> Tensor:
        """Return each agent's entropy, conditioned on the actions last passed to `log_prob`."""
        pi = self._last_conditioned or self.condition_on(self.sample())
        return pi.entropy() if has_analytic_entropy(pi) else -pi.log_prob(pi.rsample())
