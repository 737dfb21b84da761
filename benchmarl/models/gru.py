"""Gated recurrent units (Cho et al. 2014), with the equations of `torch.nn.GRU`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarl.models.recurrent import Layers, Recurrent, RecurrentConfig, State


class GruLayers(Layers):
    cell_class = nn.GRUCell
    state_names = ("_hidden_gru",)

    @staticmethod
    def advance(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        (hidden,) = state
        sizes = [2 * hidden.shape[-1], hidden.shape[-1]]
        gates_x, new_x = from_input.split(sizes, dim=-1)
        gates_h, new_h = from_hidden.split(sizes, dim=-1)
        reset, update = (gates_x + gates_h).sigmoid().chunk(2, dim=-1)
        return (torch.lerp((new_x + reset * new_h).tanh(), hidden, update),)


class Gru(Recurrent):
    layers_class = GruLayers


@dataclass
class GruConfig(RecurrentConfig):
    @staticmethod
    def associated_class() -> type[Recurrent]:
        return Gru
