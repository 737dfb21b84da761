"""Sable's hidden states, and the modules that run its encoder and decoder from them.

Like a recurrent model (`models/recurrent.py`), they take one step if their input has the hidden
state, and otherwise run over a sequence, from the state that was stored in collection.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType, exploration_type

from benchmarl.algorithms.components.gaussian import GaussianFactory
from benchmarl.algorithms.components.mat_networks import (
    AutoregressiveDistribution,
    MatDecoder,
    MatEncoder,
)
from benchmarl.algorithms.components.recurrent import RecurrentModule
from benchmarl.algorithms.components.retention import (
    ChunkwiseMemory,
    Memory,
    RecurrentMemory,
    Retention,
)
from benchmarl.models.recurrent import KEEP_STATES, STEP_MASK, stored_key


@dataclass(frozen=True)
class TeamState:
    """How the matrices S of a network are kept in a TensorDict.

    A run carries a hidden state for each agent, but S belongs to the whole team. So each agent
    carries a slice of it, and the size of a frame's state does not grow with the team.

    Attributes:
        key: The key of the state while acting.
        matrices: The shape of all S: [n_layers, n_heads, size, size].
        n_agents: The number of agents.
    """

    key: tuple[str, str]
    matrices: tuple[int, int, int, int]
    n_agents: int

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the state after the batch dimensions: [n_agents, slice]."""
        return self.n_agents, math.ceil(math.prod(self.matrices) / self.n_agents)

    def pack(self, states: list[Tensor]) -> Tensor:
        """Turn each layer's S into one tensor, shaped [..., *shape]."""
        flat = torch.cat([state.flatten(-3) for state in states], -1)
        flat = nn.functional.pad(flat, (0, math.prod(self.shape) - flat.shape[-1]))
        return flat.unflatten(-1, self.shape)

    def unpack(self, packed: Tensor) -> list[Tensor]:
        """Undo `pack`."""
        flat = packed.flatten(-2)[..., : math.prod(self.matrices)]
        return list(flat.unflatten(-1, self.matrices).unbind(-4))


class _Retentive(RecurrentModule):
    """Holds an encoder or a decoder, and reads its `Memory` from a TensorDict."""

    causal: bool
    kappa: Tensor

    def __init__(self, network: Any, state: TeamState, kappa: Tensor, *, is_intermittent: bool):
        super().__init__()
        self.network, self.state, self.group = network, state, state.key[0]
        self.register_buffer("kappa", kappa, persistent=False)
        self.state_keys, self.state_shape = [state.key], state.shape
        self._mask_key = (self.group, "mask") if is_intermittent else None
        self.in_keys: list[NestedKey] = ["is_init", STEP_MASK, state.key, stored_key(state.key)]
        self.in_keys += [] if self._mask_key is None else [self._mask_key]
        for index, layer in enumerate(m for m in network.modules() if isinstance(m, Retention)):
            layer.index = index

    def get_present(self, data: TensorDictBase) -> Tensor | None:
        """Return the agents that act, shaped [..., n_agents], or None if all always do."""
        return None if self._mask_key is None else data[self._mask_key]

    def read_memory(self, data: TensorDictBase) -> Memory:
        """Return the recurrent form for a step, and the chunkwise form for a sequence."""
        kappa, writes = self.kappa, self.get_present(data)
        if writes is not None:  # A step in which no agent of the group acts leaves S as it is.
            anyone = writes.any(-1, keepdim=True)
            kappa, writes = kappa.where(anyone, 1.0), anyone if self.causal else writes
        decay = kappa * ~data["is_init"]
        if (packed := data.get(self.state.key, None)) is not None:
            return RecurrentMemory(self.state.unpack(packed), decay, writes, causal=self.causal)
        if (stored := data.get(stored_key(self.state.key), None)) is None:
            packed = decay.new_zeros(*data.shape[:-1], *self.state.shape)
        else:
            packed = stored[..., 0, :, :]
        learns = data.get(STEP_MASK, None)
        states = self.state.unpack(packed)
        return ChunkwiseMemory(states, decay, writes, causal=self.causal, learns=learns)

    def write_memory(self, data: TensorDictBase, memory: Memory) -> None:
        """Write the new state under "next", after a step or if the input asks for it."""
        if self.state.key in data or KEEP_STATES in data:
            data["next", self.state.key] = self.state.pack(memory.states)


class SableEncoder(_Retentive):
    """Runs retention over all agents' tokens, and over those of the episode's earlier steps.

    Args:
        network: The encoder's layers.
        tokens: The name of its input in the group.
        output: The name of its output in the group.
        **options: The `state`, each head's `kappa`, and whether the group `is_intermittent`.
    """

    causal = False

    def __init__(self, network: MatEncoder, tokens: str, output: str, **options: Any):
        super().__init__(network, **options)
        self.in_keys, self.out_keys = [(self.group, tokens), *self.in_keys], [(self.group, output)]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        memory = self.read_memory(data)
        data[self.out_keys[0]] = self.network.encode(data[self.in_keys[0]], memory)
        self.write_memory(data, memory)
        return data


class SableActor(_Retentive):
    """Encodes the observations, and decodes one agent's action after another.

    Args:
        encoder: The module that writes `(group, "tokens")`.
        decoder: The decoder's layers.
        gaussian: What makes a continuous action's distribution, or None for discrete actions.
        is_masked: Whether the group has an action mask.
        **options: Those of `SableEncoder`.
    """

    causal = True

    def __init__(
        self,
        encoder: TensorDictModuleBase,
        decoder: MatDecoder,
        gaussian: GaussianFactory | None,
        *,
        is_masked: bool,
        **options: Any,
    ):
        super().__init__(decoder, **options)
        self.encoder, self._gaussian = encoder, gaussian
        self._allowed_key = (self.group, "action_mask") if is_masked else None
        in_keys = [*encoder.in_keys, *self.in_keys, self._allowed_key]
        self.in_keys = [key for key in dict.fromkeys(in_keys) if key is not None]
        self.out_keys = [(self.group, "action"), (self.group, "log_prob")]

    def get_dist(self, data: TensorDictBase) -> RetentiveDistribution:
        """Return the policy at a step or, given the actions that were taken, in a sequence."""
        tokens, present = self.encoder(data).pop((self.group, "tokens")), self.get_present(data)
        if present is not None:
            tokens = tokens.where(present.unsqueeze(-1), 0)
        return RetentiveDistribution(
            tokens,
            self.network,
            self._gaussian,
            present,
            None if self._allowed_key is None else data[self._allowed_key],
            read_memory=functools.partial(self.read_memory, data),
            taken=data.get((self.group, "action"), None),
        )

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        pi = self.get_dist(data)
        actions, log_probs, memory = pi.decode(
            explores=exploration_type() == ExplorationType.RANDOM
        )
        self.write_memory(data, memory)
        return data.set(self.out_keys[0], actions).set(self.out_keys[1], log_probs)


class RetentiveDistribution(AutoregressiveDistribution):
    """A joint action that is also conditioned on the episode's earlier steps.

    Args:
        *args: Those of `AutoregressiveDistribution`.
        read_memory: A function that returns the decoder's memory, before it has seen the tokens.
        taken: In a sequence, the actions that were taken. New draws follow on from their history.
    """

    def __init__(self, *args: Any, read_memory: Callable[[], Memory], taken: Tensor | None):
        super().__init__(*args)
        self._read_memory, self._taken = read_memory, taken

    def decode(self, *, explores: bool) -> tuple[Tensor, Tensor, Memory]:
        """Choose the actions in the recurrent form.

        Returns:
            The actions, their log-probabilities, and the memory after them.
        """
        memory = self._read_memory()
        if isinstance(memory, ChunkwiseMemory):
            assert self._taken is not None
            self._decoder.decode(self._tokens, self._to_vectors(self._taken), memory)
            memory = memory.rewind()
        earlier = self._tokens.new_zeros(*self._tokens.shape[:-2], 1, self._decoder.action_size)
        actions, log_probs = [], []
        for agent in range(self._tokens.shape[-2]):
            own = slice(agent, agent + 1)
            outputs = self._decoder.decode_agent(agent, self._tokens[..., own, :], earlier, memory)
            pi = self._make_distribution(outputs, own)
            actions.append(self._choose(pi, explores=explores))
            log_probs.append(pi.log_prob(actions[-1]))
            earlier = self._to_vectors(actions[-1], own)
        return torch.cat(actions, self._tokens.ndim - 2), torch.cat(log_probs, -1), memory

    def _decode(self, *, explores: bool) -> Tensor:
        return self.decode(explores=explores)[0]

    def _compute_outputs(self, actions: Tensor) -> Tensor:
        return self._decoder.decode(self._tokens, actions, self._read_memory())
