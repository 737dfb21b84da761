"""Shared or per-agent weights, for any network."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class AgentNetworks(nn.Module):
    """One network for all agents, or one for each. A network maps [rows, in] to [rows, out]."""

    def __init__(self, make: Callable[[], nn.Module], *, n_agents: int, share_params: bool):
        super().__init__()
        self.share_params = share_params
        self.networks = nn.ModuleList(make() for _ in range(1 if share_params else n_agents))

    def forward(self, *inputs: Tensor, has_agent_dim: bool, feature_dims: int = 1) -> Tensor:
        """An input is [..., n_agents, in], or [..., in] when all agents read the same.

        `in` is `feature_dims` dimensions in the first input, and any number in further ones.
        The result has an agent dimension, unless both input and network are shared.
        """
        rows = inputs[0].shape[:-feature_dims]
        if self.share_params:
            return _on_rows(self.networks[0], inputs, rows)
        each = [inputs] * len(self.networks)
        if has_agent_dim:
            rows = rows[:-1]
            each = list(zip(*(x.unbind(len(rows)) for x in inputs), strict=True))
        outputs = [_on_rows(net, own, rows) for net, own in zip(self.networks, each, strict=True)]
        return torch.stack(outputs, dim=-2)


def _on_rows(network: nn.Module, inputs: Sequence[Tensor], rows: torch.Size) -> Tensor:
    outputs = network(*(x.reshape(-1, *x.shape[len(rows) :]) for x in inputs))
    return outputs.reshape(*rows, outputs.shape[-1])
