"""Recomputing the hidden states of recurrent networks inside a loss.

A loss evaluates networks on the next observations, and critics on actions that were not taken. If
these ran as sequences of their own, the former would never see an episode's first observation, and
the latter would remember a past that did not happen. So the network first runs over the sequence
that really happened, with the parameters that the loss has loaded. It then takes one step from each
hidden state that it reached.
"""

from __future__ import annotations

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from benchmarl.data.replay.n_step import STEPS
from benchmarl.models import ModelConfig, SequenceModelConfig
from benchmarl.models.recurrent import KEEP_STATES, Recurrent, RecurrentConfig

# The keys of the history from which hidden states are recomputed: under "next", and at the root.
NEXT_HISTORY, HISTORY = "up_to_next", "up_to_now"
# If "next" has this key, its observations are those of the following steps, except where no output
# is needed. The outputs of the history are then shifted, which spares a step from each state.
FOLLOWS_HISTORY = "follows_history"


def add_history(sequences: TensorDictBase) -> TensorDictBase:
    """Add the history that a `RecurrentWrapper` reads to [batch, time] data, copying no tensor."""
    history = sequences.exclude("next").copy()
    return sequences.set(HISTORY, history).set(("next", NEXT_HISTORY), history)


def wrap_if_recurrent(
    network: TensorDictModuleBase, config: ModelConfig, *, reads_actions: bool = False
) -> TensorDictModuleBase:
    """Put `network` in a `RecurrentWrapper` if it has recurrent models, and all are built in."""
    layers = config.model_configs if isinstance(config, SequenceModelConfig) else [config]
    if config.is_rnn and all(isinstance(c, RecurrentConfig) for c in layers if c.is_rnn):
        return RecurrentWrapper(network, reads_actions=reads_actions)
    return network


class RecurrentModule(TensorDictModuleBase):
    """A module other than a model that keeps a hidden state as `Recurrent` does.

    Attributes:
        state_keys: The keys of the hidden state.
        state_shape: The shape of each of them after the batch dimensions.
    """

    state_keys: list[NestedKey]
    state_shape: tuple[int, ...]


class RecurrentWrapper(TensorDictModuleBase):
    """Runs a recurrent network from the hidden states of the history, if its input has one.

    Args:
        network: An actor or a critic that contains `Recurrent` models or `RecurrentModule`s.
        reads_actions: Whether it is a critic of actions, which a loss may replace by new ones.
    """

    def __init__(self, network: TensorDictModuleBase, *, reads_actions: bool):
        super().__init__()
        self.network = network
        self.reads_actions = reads_actions
        history_keys = [NEXT_HISTORY, HISTORY if reads_actions else FOLLOWS_HISTORY]
        self.in_keys = [*network.in_keys, *history_keys]
        self.out_keys = list(network.out_keys)
        models = (m for m in network.modules() if isinstance(m, Recurrent | RecurrentModule))
        self.state_shapes = {key: each.state_shape for each in models for key in each.state_keys}

    def compute_hidden_states(self, sequences: TensorDictBase) -> dict[NestedKey, Tensor]:
        """Return the hidden states after each step of `sequences`, shaped [batch, time, ...]."""
        data = sequences.select(*self.network.in_keys, strict=False)
        data = self.network(data.set(KEEP_STATES, sequences["is_init"]))
        return {key: data["next", key] for key in self.state_shapes}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if FOLLOWS_HISTORY in tensordict and not self.reads_actions:
            history = tensordict[NEXT_HISTORY].select(*self.network.in_keys, strict=False)
            outputs = self.network(history).select(*self.out_keys)
            return tensordict.update(outputs.apply(lambda t: torch.cat([t[:, 1:], t[:, -1:]], 1)))
        if NEXT_HISTORY in tensordict:  # The input is the "next" of a minibatch.
            history = tensordict[NEXT_HISTORY]
            states = self.compute_hidden_states(history)
            if STEPS in history:  # In an n-step transition, "next" lies n steps ahead.
                states = {key: _look_ahead(s, history[STEPS] - 1) for key, s in states.items()}
            is_init = torch.zeros_like(history["is_init"])
        elif self.reads_actions and HISTORY in tensordict:
            history = tensordict[HISTORY]
            states = self.compute_hidden_states(history)
            states = {key: shift_states_forward(state) for key, state in states.items()}
            is_init = history["is_init"]
        else:
            return self.network(tensordict)
        step = tensordict.select(*self.network.in_keys, strict=False).update(states)
        step = self.network(step.set("is_init", is_init))
        return tensordict.update(step.select(*self.out_keys))


def shift_states_forward(states_after: Tensor, initial: Tensor | None = None) -> Tensor:
    """Turn the hidden states after each step, [batch, time, ...], into those before each step.

    The state before the first step is `initial`, or zeros.
    """
    first = torch.zeros_like(states_after[:, 0]) if initial is None else initial
    return torch.cat([first.unsqueeze(1), states_after[:, :-1]], dim=1)


def _look_ahead(states: Tensor, offsets: Tensor) -> Tensor:
    """Return `states[b, t + offsets[b, t]]`, stopping at the last step."""
    n_sequences, n_steps = states.shape[:2]
    times = torch.arange(n_steps, device=states.device) + offsets.squeeze(-1)
    sequences = torch.arange(n_sequences, device=states.device).unsqueeze(1)
    return states[sequences, times.clamp(max=n_steps - 1)]
