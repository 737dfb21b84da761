"""Learned communication: CommNet (Sukhbaatar et al. 2016) and TarMAC (Das et al. 2019).

Each agent encodes its input as h. In each round, it sends a message and updates h from what it
hears:

    v_j = W_v h_j
    c_i = the mean of v_j over the others that i hears                               (CommNet)
    c_i = sum_j softmax_j(q_i . k_j / sqrt(key_size)) v_j, over those and i itself   (TarMAC)
    h_i = tanh(W [h_i, c_i] + b)

Messages are continuous, and the receiver's loss trains the sender through them.

Departures from the papers: CommNet's message is h itself, and here a projection of it. TarMAC's
messages arrive at the next step, in a GRU. Here they arrive within the step, and a GRU is another
model in a sequence. Each round has its own weights. Agents that share no other weights still share
W_v and those of q and k, or HAPPO, which freezes all but the receiver, could not train them.

Checked against: TarMAC's abstract, and public implementations of its attention. The papers'
equations were not at hand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from benchmarl.configuration.fields import option
from benchmarl.errors import ConfigError
from benchmarl.models.common import AgentNetworks, Model, ModelConfig
from benchmarl.models.inputs import VECTOR, find_named_input, group_inputs, make_input_error
from benchmarl.models.mlp import build_mlp


class MeanChannel(nn.Module):
    """CommNet's channel: an agent receives the mean of the messages that it hears, or zeros."""

    def __init__(self, hidden_size: int, message_size: int):
        super().__init__()
        self.value = nn.Linear(hidden_size, message_size)

    def forward(self, hidden: Tensor, hears: Tensor) -> Tensor:
        """Map h, [..., n_agents, size], to c. `hears` is shaped [..., receiver, sender]."""
        return self.weigh(hidden, hears) @ self.value(hidden)

    def weigh(self, hidden: Tensor, hears: Tensor) -> Tensor:
        """Return the weight of each message, shaped [..., receiver, sender]."""
        weights = hears.to(hidden.dtype)
        return weights / weights.sum(-1, keepdim=True).clamp(min=1)


class AttentionChannel(MeanChannel):
    """TarMAC's channel: a message counts by how well its key matches the receiver's query."""

    def __init__(self, hidden_size: int, message_size: int, key_size: int):
        super().__init__(hidden_size, message_size)
        self.query = nn.Linear(hidden_size, key_size)
        self.key = nn.Linear(hidden_size, key_size, bias=False)  # The softmax would cancel a bias.

    def weigh(self, hidden: Tensor, hears: Tensor) -> Tensor:
        scores = self.query(hidden) @ self.key(hidden).mT / self.key.out_features**0.5
        itself = torch.eye(hears.shape[-1], dtype=torch.bool, device=hears.device)
        return scores.where(hears | itself, -1e9).softmax(-1)


class Communication(Model):
    """Agents exchange learned messages before each gives its output.

    A centralized model takes the mean of h over the agents that are present. With shared weights,
    none depends on the number of agents.

    The arguments are the fields of `CommunicationConfig`, and those of `Model`.
    """

    def __init__(
        self,
        aggregation: str,
        n_rounds: int,
        message_size: int,
        key_size: int,
        radius: float | None,
        position_key: str | None,
        hidden_size: int,
        encoder_num_cells: Sequence[int],
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        if not self.input_has_agent_dim:
            raise make_input_error(self, "needs an input for each agent, not a global state")
        (self._inputs,) = group_inputs(self, VECTOR, required=True)
        self.radius, self._position = radius, None
        if position_key is not None:
            self._position = find_named_input(self, "position_key", position_key)
        # If the task lists the mask among its observations, it is a feature and not an agent mask.
        self._mask_key = None if (key := (self.agent_group, "mask")) in self.in_keys else key
        if self._mask_key is not None:
            self.in_keys.append(self._mask_key)

        def make_layers(n_in: int, n_out: int, num_cells: Sequence[int] = ()) -> AgentNetworks:
            return AgentNetworks(
                lambda: build_mlp(self, n_in, n_out, num_cells=list(num_cells)),
                n_agents=self.n_agents,
                share_params=self.share_params,
            )

        def make_channel() -> nn.Module:
            if aggregation == "mean":
                return MeanChannel(hidden_size, message_size).to(self.device)
            return AttentionChannel(hidden_size, message_size, key_size).to(self.device)

        self.encoder = make_layers(self._inputs.shape[-1], hidden_size, encoder_num_cells)
        self.channels = nn.ModuleList(make_channel() for _ in range(n_rounds))
        self.updates = nn.ModuleList(
            make_layers(hidden_size + message_size, hidden_size) for _ in range(n_rounds)
        )
        self.head = make_layers(hidden_size, self.output_leaf_spec.shape[-1])

    def _forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = self._inputs.read(tensordict)
        present = None if self._mask_key is None else tensordict.get(self._mask_key, None)
        if present is None:
            present = torch.ones(self.n_agents, dtype=torch.bool, device=inputs.device)
        hears = self._find_links(tensordict, present)

        hidden = self.encoder(inputs, has_agent_dim=True).tanh()
        for channel, update in zip(self.channels, self.updates, strict=True):
            received = channel(hidden, hears)
            hidden = update(torch.cat([hidden, received], -1), has_agent_dim=True).tanh()
        if self.centralised:
            weights = present.unsqueeze(-1).to(hidden.dtype)
            hidden = (hidden * weights).sum(-2) / weights.sum(-2).clamp(min=1)
        return tensordict.set(self.out_key, self.head(hidden, has_agent_dim=not self.centralised))

    def _find_links(self, tensordict: TensorDictBase, present: Tensor) -> Tensor:
        """Return which other agents each one hears, shaped [..., receiver, sender]."""
        itself = torch.eye(self.n_agents, dtype=torch.bool, device=present.device)
        hears = present.unsqueeze(-2) & ~itself
        if self.radius is None or self._position is None:
            return hears
        positions = self._position.read(tensordict).detach()
        offsets = positions.unsqueeze(-2) - positions.unsqueeze(-3)
        return hears & (offsets.square().sum(-1).sqrt() <= self.radius)


@dataclass
class CommunicationConfig(ModelConfig):
    """The config of `Communication` (`model=layers/communication`)."""

    aggregation: str = option(
        "attention",
        "How an agent combines the messages that it hears: mean (CommNet) or attention (TarMAC).",
        choices=("mean", "attention"),
    )
    n_rounds: int = option(1, "Number of rounds of messages in each step.", at_least=1)
    message_size: int = option(32, "Number of values in a message.", at_least=1)
    key_size: int = option(16, "With attention, the size of a key and of a query.", at_least=1)
    radius: float | None = option(
        None,
        "Range: the largest distance over which a message is heard. It needs position_key. With "
        "null, all agents of the group hear each other.",
        at_least=0,
    )
    position_key: str | None = option(
        None, "Name of the agent's position in a dictionary observation, such as pos."
    )
    hidden_size: int = option(128, "Size of each agent's hidden vector.", at_least=1)
    encoder_num_cells: list[int] = option(
        [128], "Size of each hidden layer of the MLP that encodes an agent's input.", at_least=1
    )

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.radius is not None and self.position_key is None:
            raise ConfigError(
                f"{where}.radius is {self.radius}, but distances need positions. Set "
                f"{where}.position_key to the name of the position input."
            )

    @staticmethod
    def associated_class() -> type[Model]:
        return Communication

    @property
    def needs_agent_dim(self) -> bool:
        return True

    @property
    def joins_agents(self) -> bool:
        return True

    @property
    def geometry_keys(self) -> tuple[str, ...]:
        return () if self.position_key is None else (self.position_key,)
