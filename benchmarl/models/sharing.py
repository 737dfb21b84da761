"""Shared or per-agent weights, for any network."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn


class AgentNetworks(nn.Module):
    """One network for all agents, or one for each. A network maps [rows, in] to [rows, out]."""

    def __init__(self, make: Callable[[], nn.Module], *, n_agents: int, share_params: bool):
        super().__init__()
        self.share_params = share_params
        self.networks = nn.ModuleList(make() for _ in range(1 if share_params else n_agents))

    def forward(self, inputs: Tensor, *, has_agent_dim: bool) -> Tensor:
        """`inputs` is [..., n_agents, in], or [..., in] when all agents read the same.

        The result has an agent dimension, unless both input and network are shared.
        """
        if self.share_params:
            return _on_rows(self.networks[0], inputs)
        each = inputs.unbind(-2) if has_agent_dim else [inputs] * len(self.networks)
        outputs = [_on_rows(net, x) for net, x in zip(self.networks, each, strict=True)]
        return torch.stack(outputs, dim=-2)


def _on_rows(network: nn.Module, inputs: Tensor) -> Tensor:
    outputs = network(inputs.reshape(-1, inputs.shape[-1]))
    return outputs.reshape(*inputs.shape[:-1], outputs.shape[-1])
