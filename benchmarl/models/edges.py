"""Which agents hear which. All graphs of a batch make one graph, of graphs x agents nodes."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

TOPOLOGIES = ("full", "empty", "from_pos")


@dataclasses.dataclass(frozen=True)
class Topology:
    """Only a radius makes the number of edges depend on the data, which no trace can hold."""

    name: str
    self_loops: bool
    radius: float | None = None
    k_nearest: int | None = None

    def edges(self, nodes: Tensor, positions: Tensor | None) -> Tensor:
        """[2, edges], senders and receivers, for `nodes` and `positions` [graphs, agents, _]."""
        n_graphs, n_agents, _ = nodes.shape
        agents = torch.arange(n_agents, device=nodes.device)
        # Each agent lists itself, and then the others in turn.
        offsets = agents[int(not self.self_loops) : 1 if self.name == "empty" else None]
        senders = (agents[:, None] + offsets) % n_agents
        distances = None
        if self.name == "from_pos":
            assert positions is not None
            distances = (positions[:, senders] - positions[:, :, None]).detach().norm(dim=-1)
            if self.k_nearest is not None:
                # A stable sort settles ties, and keeps a self-loop first.
                distances, order = (
                    column[..., : self.k_nearest + self.self_loops]
                    for column in distances.sort(dim=-1, stable=True)
                )
                senders = senders.expand(n_graphs, -1, -1).gather(-1, order)
        first = n_agents * torch.arange(n_graphs, device=nodes.device)[:, None, None]
        ends = torch.broadcast_tensors(first + senders, first + agents[:, None])
        edges = torch.stack(ends).flatten(1)
        if distances is None or self.radius is None:
            return edges
        return edges[:, (distances <= self.radius).flatten()]


def edge_features(edges: Tensor, positions: Tensor | None, velocities: Tensor | None) -> Tensor:
    """The sender's position, distance and velocity, relative to the receiver."""

    def relative(values: Tensor) -> Tensor:
        senders, receivers = (values.flatten(0, 1).index_select(0, end) for end in edges)
        return senders - receivers

    features = []
    if positions is not None:
        offsets = relative(positions)
        features += [offsets, offsets.norm(dim=-1, keepdim=True)]
    if velocities is not None:
        features.append(relative(velocities))
    return torch.cat(features, dim=-1)
