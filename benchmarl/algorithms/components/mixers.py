"""Networks that turn the agents' Q-values [..., n_agents, 1] and a state into the team's [..., 1].

Each is called as `mixer(values, state)`, where the state is a vector.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules import QMixer

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.networks import FlattenInputs, get_input_spec
from benchmarl.configuration.fields import option

MIXER_STATE = "mixer_state"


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


def build_state_reader(algorithm: Algorithm, group: str) -> FlattenInputs:
    """Build the module that writes `MIXER_STATE`: the global state, or all observations."""
    return FlattenInputs(get_input_spec(algorithm, group, None, centralised=True), MIXER_STATE)


def build_monotonic_mixer(
    algorithm: Algorithm, group: str, *, size: int, hypernet_size: int | None
) -> tuple[FlattenInputs, nn.Module]:
    """Build QMIX's mixer, whose non-negative weights come from hypernetworks of the state.

    Args:
        algorithm: The algorithm, which has the specs and the device.
        group: The name of the group.
        size: The size of the mixer's hidden layer.
        hypernet_size: The size of a hidden layer in the hypernetworks. None makes them linear.

    Returns:
        The module that writes its state, and the mixer.
    """
    state, device = build_state_reader(algorithm, group), algorithm.device
    n_agents = len(algorithm.group_map[group])
    mixer = QMixer(
        state_shape=(state.size,), mixing_embed_dim=size, n_agents=n_agents, device=device
    )
    if hypernet_size is not None:
        mixer.hyper_w_1, mixer.hyper_w_final = (
            _make_mlp(state.size, hypernet_size, layer.out_features).to(device)
            for layer in (mixer.hyper_w_1, mixer.hyper_w_final)
        )
    return state, mixer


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
