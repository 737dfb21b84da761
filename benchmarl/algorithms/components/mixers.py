"""Networks that turn the agents' Q-values [..., n_agents, 1] and a state into the team's [..., 1].

Each is called as `mixer(values, state)`, where the state is a vector.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules import QMixer

from benchmarl.configuration.fields import option


def mixer_size_option() -> Any:
    """Declare `mixing_embed_dim`, the `size` of the monotonic mixer."""
    return option(32, "Size of the mixing network's hidden layer.", at_least=1)


def hypernet_size_option(default: int | None) -> Any:
    """Declare `hypernet_hidden_dim`, the `hypernet_size` of the monotonic mixer."""
    return option(
        default,
        "Size of a hidden layer in the hypernetworks that compute the mixer's weights. null makes "
        "them linear.",
        at_least=1,
    )


def build_monotonic_mixer(
    n_agents: int, state_size: int, *, size: int, hypernet_size: int | None, device: str
) -> nn.Module:
    """Build QMIX's mixer, whose non-negative weights come from hypernetworks of the state.

    Args:
        n_agents: The number of agents.
        state_size: The length of the state.
        size: The size of the mixer's hidden layer.
        hypernet_size: The size of a hidden layer in the hypernetworks. None makes them linear.
        device: The device of the weights.
    """
    mixer = QMixer(
        state_shape=(state_size,), mixing_embed_dim=size, n_agents=n_agents, device=device
    )
    if hypernet_size is not None:
        mixer.hyper_w_1, mixer.hyper_w_final = (
            _make_mlp(state_size, hypernet_size, layer.out_features).to(device)
            for layer in (mixer.hyper_w_1, mixer.hyper_w_final)
        )
    return mixer


class UnrestrictedMixer(nn.Module):
    """Computes f(s, Q_1, ..., Q_n) + V(s), where f has two hidden layers of `size` and V has one.

    It need not be monotonic, so the agents' greedy actions need not maximize it.
    """

    def __init__(self, n_agents: int, state_size: int, *, size: int):
        super().__init__()
        self.advantage = _make_mlp(state_size + n_agents, size, size, 1)
        self.state_value = _make_mlp(state_size, size, 1)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return self.advantage(torch.cat([state, values.squeeze(-1)], -1)) + self.state_value(state)


def _make_mlp(*sizes: int) -> nn.Sequential:
    """Build linear layers between these sizes, with a ReLU after each but the last."""
    layers = [(nn.Linear(n_in, n_out), nn.ReLU()) for n_in, n_out in itertools.pairwise(sizes)]
    return nn.Sequential(*[module for layer in layers for module in layer][:-1])
