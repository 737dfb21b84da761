"""Retention (Sun et al. 2023) over agents and time, in its recurrent and its chunkwise form.

Retention is attention without the softmax, so all that a head has seen fits in one matrix S. With
the agents i of step t as the tokens:

    S_t   = kappa * S_t-1 + sum_i k_ti^T v_ti       S is 0 before an episode's first step
    y_ti  = q_ti S_t

If it is causal, y_ti reads S_t without the terms of the agents after i.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarl.compilation.scan import Tensors, scan

# A causal chunk compares each pair of its tokens, so more agents than this are split.
AGENTS_PER_CHUNK = 32


class Memory(abc.ABC):
    """The matrices S of a network's retention layers, and a way to compute retention from them.

    Attributes:
        states: Each layer's S, shaped [..., n_heads, size, size]. `retain` replaces it.
    """

    states: list[Tensor]

    @abc.abstractmethod
    def retain(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return y for one layer. All four are shaped [..., n_heads, n_agents, size]."""


class RecurrentMemory(Memory):
    """The form for acting, which takes one step. Its agents may come in one call, or in several.

    Args:
        states: Each layer's S_t-1.
        decay: Each head's kappa, or 0 if an episode begins, shaped [..., n_heads].
        writes: The agents whose keys enter S, shaped [..., n_agents] or [..., 1], or None for all.
        causal: Whether an agent reads only those before it, and itself.
    """

    def __init__(
        self, states: Sequence[Tensor], decay: Tensor, writes: Tensor | None, *, causal: bool
    ):
        self.states = [decay[..., None, None] * state for state in states]
        self._writes, self._causal = writes, causal

    def retain(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, at_once, outputs = _silence(k, self._writes), 1 if self._causal else q.shape[-2], []
        for q_i, k_i, v_i in zip(*(x.split(at_once, -2) for x in (q, k, v)), strict=True):
            self.states[layer] = self.states[layer] + k_i.mT @ v_i
            outputs.append(q_i @ self.states[layer])
        return torch.cat(outputs, -2)


class ChunkwiseMemory(Memory):
    """The form for training, in which the last batch dimension is time.

    It is parallel within a chunk, which is a step or a part of one, and recurrent across chunks.
    Its memory is therefore linear in both the agents and the steps. Once a layer has been called,
    its entry of `states` is S after each step.

    Args:
        states: Each layer's S before the first step, without a time dimension.
        decay: As for `RecurrentMemory`, shaped [..., time, n_heads].
        writes: As for `RecurrentMemory`, with a time dimension.
        causal: As for `RecurrentMemory`.
        learns: False at the steps that get no gradient, shaped [..., time], or None.
    """

    def __init__(
        self,
        states: Sequence[Tensor],
        decay: Tensor,
        writes: Tensor | None,
        *,
        causal: bool,
        learns: Tensor | None = None,
    ):
        self.states, self._initial, self._decay = list(states), tuple(states), decay
        self._writes, self._causal, self._learns = writes, causal, learns

    def retain(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k = _silence(k, self._writes)
        if self._learns is not None:  # No gradient flows into the burn-in.
            k, v = (x.where(self._learns[..., None, None, None], x.detach()) for x in (k, v))
        n_agents = q.shape[-2]
        per_step = -(-n_agents // AGENTS_PER_CHUNK) if self._causal else 1
        length = -(-n_agents // per_step)

        def to_chunks(x: Tensor) -> Tensor:
            """Reshape to [chunks, ..., n_heads, length, size]. Zeros fill a step's last chunk."""
            x = nn.functional.pad(x, (0, 0, 0, per_step * length - n_agents))
            return x.unflatten(-2, (per_step, length)).movedim((-5, -3), (0, 1)).flatten(0, 1)

        q, k, v = to_chunks(q), to_chunks(k), to_chunks(v)
        # S decays with time and not with the agents, so only before a step's first chunk.
        decay = nn.functional.pad(self._decay.unsqueeze(-1), (0, per_step - 1), value=1.0)
        decay = decay.movedim((-3, -1), (0, 1)).flatten(0, 1)[..., None, None]
        after = _accumulate(self._initial[layer], decay, k.mT @ v)
        self.states[layer] = after[per_step - 1 :: per_step].movedim(0, -4)
        if self._causal:
            before = decay * torch.cat([self._initial[layer].unsqueeze(0), after[:-1]])
            positions = torch.arange(length, device=q.device)
            y = q @ before + (q @ k.mT).where(positions <= positions.unsqueeze(-1), 0) @ v
        else:
            y = q @ after
        y = y.unflatten(0, (-1, per_step)).movedim((0, 1), (-5, -3))
        return y.flatten(-3, -2)[..., :n_agents, :]

    def rewind(self) -> RecurrentMemory:
        """Return the memory as it was before each step, once all layers have been called."""
        pairs = zip(self._initial, self.states, strict=True)
        states = [torch.cat([s0.unsqueeze(-4), s[..., :-1, :, :, :]], -4) for s0, s in pairs]
        return RecurrentMemory(states, self._decay, self._writes, causal=self._causal)


def _silence(k: Tensor, writes: Tensor | None) -> Tensor:
    return k if writes is None else k.where(writes[..., None, :, None], 0)


def _accumulate(initial: Tensor, decay: Tensor, updates: Tensor) -> Tensor:
    """Return S after each chunk, where S = decay * S + update. The chunks are dimension 0."""

    def step(state: Tensors, now: Tensors, _: Any) -> Tensors:
        return [now[0] * state[0] + now[1]]

    # Each row of each matrix is a row of the scan.
    inputs = [decay.expand(*updates.shape[:-1], 1).flatten(1, -2), updates.flatten(1, -2)]
    return scan(step, [initial.flatten(0, -2)], inputs)[0].reshape(updates.shape)


class Retention(nn.Module):
    """Multi-scale retention, with a residual connection and RMS norm after it.

    Attributes:
        index: The place of this layer's S in a `Memory`. The network's owner sets it.
    """

    def __init__(self, size: int, n_heads: int):
        super().__init__()
        self.n_heads, self.index = n_heads, 0
        layers = [nn.Linear(size, size, bias=False) for _ in range(5)]
        for layer in layers:  # Small weights, since the group norm is steep where y is near 0.
            nn.init.normal_(layer.weight, std=1 / size)
        self.query, self.key, self.value, self.gate, self.out = layers
        self.norm = nn.RMSNorm(size)

    def forward(self, query_tokens: Tensor, tokens: Tensor, memory: Memory) -> Tensor:
        """Let `query_tokens` read what `memory` retains of `tokens`, [..., n_agents, size]."""
        q, k, v = (
            x.unflatten(-1, (self.n_heads, -1)).transpose(-2, -3)
            for x in (self.query(query_tokens), self.key(tokens), self.value(tokens))
        )
        y = memory.retain(self.index, q, k, v).transpose(-2, -3)
        y = nn.functional.layer_norm(y, y.shape[-1:]).flatten(-2)  # A group norm over each head.
        return self.norm(query_tokens + self.out(nn.functional.silu(self.gate(tokens)) * y))


class SwiGlu(nn.Module):
    """A gated MLP (Shazeer 2020), with a residual connection and RMS norm after it."""

    def __init__(self, size: int):
        super().__init__()
        self.gate, self.value, self.out = (nn.Linear(size, size, bias=False) for _ in range(3))
        self.norm = nn.RMSNorm(size)

    def forward(self, tokens: Tensor) -> Tensor:
        gated = nn.functional.silu(self.gate(tokens)) * self.value(tokens)
        return self.norm(tokens + self.out(gated))
