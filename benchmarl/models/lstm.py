"""Long short-term memory (Hochreiter and Schmidhuber 1997), as in `torch.nn.LSTM`."""

from dataclasses import dataclass

from torch import Tensor, nn

from benchmarl.models.recurrent import Layers, Recurrent, RecurrentConfig, State


class LstmLayers(Layers):
    cell_class = nn.LSTMCell
    state_names = ("_hidden_lstm_h", "_hidden_lstm_c")

    @staticmethod
    def advance(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        write, forget, new, read = (from_input + from_hidden).chunk(4, dim=-1)
        cell = forget.sigmoid() * state[1] + write.sigmoid() * new.tanh()
        return read.sigmoid() * cell.tanh(), cell


class Lstm(Recurrent):
    layers_class = LstmLayers


@dataclass
class LstmConfig(RecurrentConfig):
    @staticmethod
    def associated_class() -> type[Recurrent]:
        return Lstm
