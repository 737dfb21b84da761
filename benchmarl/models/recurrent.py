"""What the GRU and the LSTM share: recurrent layers, followed by an MLP.

A recurrent model runs in one of two modes:

- **One step**, when acting. The input has the hidden state, and the model writes the new one under
  "next".
- **A sequence**, when training. The input has no hidden state, and its last batch dimension is
  time. The sequence starts from the state that was stored in collection, or else from zeros.

In both, `is_init` resets the hidden state, and an agent whose `mask` is false keeps its state. The
reset is to zeros, or to the state under `carried_key` if the input has one.
"""

import abc
import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import unravel_key
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded

from benchmarl.compilation.scan import Linear, scan
from benchmarl.configuration.fields import keyword_only, option
from benchmarl.errors import ConfigError
from benchmarl.models.common import AgentNetworks, Model, ModelConfig
from benchmarl.models.mlp import build_mlp, pop_prefixed

# The key of the loss mask over steps, shaped [batch, time]. It is false for burn-in and padding.
# TorchRL's losses read the same key.
STEP_MASK = ("collector", "mask")
# If the input has this key, a sequence also writes the hidden state after each step, under "next".
KEEP_STATES = "keep_states"
# Under this key, a group may have the state that its policy carries over from earlier steps of an
# episode. That lets a piece of the episode begin with `is_init`. It is zero at all other steps.
CARRIED = "carried"

# The parts of a hidden state: (h,) for a GRU, and (h, c) for an LSTM.
HiddenState = Sequence[Tensor]


def stored_key(state_key: NestedKey) -> NestedKey:
    """Return where a collected batch has the hidden state before each step.

    That is the model's key without its leading underscore: `_hidden_x` is stored as `hidden_x`.
    """
    *path, name = (state_key,) if isinstance(state_key, str) else unravel_key(state_key)
    return unravel_key((*path, name.removeprefix("_")))


def carried_key(group: str, name: str) -> tuple[str, ...]:
    """Return the key of a carried state: `_hidden_x` is carried as `(CARRIED, "hidden_x")`."""
    return group, CARRIED, name.removeprefix("_")


class RecurrentLayers(nn.Module):
    """A stack of recurrent cells. A subclass gives the cell's equations in `advance`.

    Attributes:
        cell_class: The torch cell that holds one layer's weights.
        state_names: The names of the parts of the hidden state.
        input_layer: A feed-forward module before the first cell, or None.
    """

    cell_class: ClassVar[Any]
    state_names: ClassVar[tuple[str, ...]]

    def __init__(self, input_size: int, size: int, n_layers: int, bias: bool, dropout: float):
        super().__init__()
        input_sizes = [input_size, *[size] * (n_layers - 1)]
        self.cells = nn.ModuleList(self.cell_class(n, size, bias=bias) for n in input_sizes)
        self.dropout = nn.Dropout(dropout)
        self.input_layer: nn.Module | None = None

    @staticmethod
    def advance(from_input: Tensor, from_hidden: Tensor, state: HiddenState) -> HiddenState:
        """Return the next hidden state, whose first part is the cell's output.

        Args:
            from_input: W_ih x + b_ih, shaped [rows, n_gates * size].
            from_hidden: W_hh h + b_hh, in the same shape.
            state: The hidden state before the step, each part shaped [rows, size].
        """
        raise NotImplementedError

    def forward(
        self,
        inputs: Tensor,
        initial: HiddenState,
        not_reset: Tensor,
        loss_mask: Tensor | None,
        present: Tensor | None = None,
        carried: HiddenState = (),
    ) -> tuple[Tensor, list[HiddenState]]:
        """Run all layers over a sequence.

        Args:
            inputs: The features, shaped [time, rows, features].
            initial: The first hidden state, each part shaped [rows, n_layers, size].
            not_reset: 0 where an episode begins, and else 1, shaped [time, rows, 1].
            loss_mask: False at the steps that get no gradient, in the same shape.
            present: False at the steps that leave the state unchanged, in the same shape.
            carried: What a reset sets the state to, if not zeros. Each part is shaped
                [time, rows, n_layers, size], and is zero at the other steps.

        Returns:
            The last layer's outputs, and each layer's hidden states, all shaped [time, rows, size].
        """
        masks = [not_reset]
        if present is not None:
            masks += [torch.ones_like(present) if loss_mask is None else loss_mask, present]
        elif loss_mask is not None:
            masks.append(loss_mask)
        states: list[HiddenState] = []
        if self.input_layer is not None:
            inputs = self.input_layer(inputs)
        cell: Any
        for layer, cell in enumerate(self.cells):
            inputs = self.dropout(inputs) if layer else inputs
            # Only the product with the hidden state depends on the step before, so the product
            # with the input is computed for all steps at once.
            from_input = nn.functional.linear(inputs, cell.weight_ih, cell.bias_ih)
            weights = [w for w in (cell.weight_hh, cell.bias_hh) if w is not None]
            first = [part[:, layer] for part in initial]
            per_step = [*(part[:, :, layer] for part in carried), from_input.to(not_reset.dtype)]
            step = functools.partial(self._step, len(carried))
            states.append(scan(step, first, [*per_step, *masks], [weights]))
            inputs = states[-1][0]
        return inputs, states

    def _step(
        self, n_carried: int, state: HiddenState, inputs: Sequence[Tensor], layers: Sequence[Linear]
    ) -> HiddenState:
        from_input, not_reset, loss_mask, present = (*inputs[n_carried:], None, None)[:4]
        assert from_input is not None and not_reset is not None
        previous = [part * not_reset for part in state]
        if n_carried:
            previous = [a + b for a, b in zip(previous, inputs[:n_carried], strict=True)]
        state = self.advance(from_input, layers[0](previous[0]), previous)
        if present is not None:
            state = [torch.where(present, *pair) for pair in zip(state, previous, strict=True)]
        if loss_mask is not None:  # No gradient flows into the burn-in.
            state = [torch.where(loss_mask, part, part.detach()) for part in state]
        return state


class Recurrent(Model):
    """The base class of `Gru` and `Lstm`. Its arguments are the fields of `RecurrentConfig`.

    It concatenates its inputs, and those of all agents if it is centralized.

    Attributes:
        state_keys: The keys of the hidden state.
        state_shape: The shape of each of them after the batch dimensions: [n_agents, n_layers,
            hidden_size]. A shared centralized model has no agent dimension.
    """

    layers_class: ClassVar[type[RecurrentLayers]]

    def __init__(
        self,
        hidden_size: int,
        n_layers: int,
        bias: bool,
        dropout: float,
        compile: bool,
        input_layer: bool = False,
        **kwargs: Any,
    ):
        mlp_kwargs = pop_prefixed(kwargs, "mlp_")
        super().__init__(**kwargs)
        if compile:
            warnings.warn(
                f"{self.role}.compile has no effect. Use experiment.compile to choose what is "
                "compiled.",
                stacklevel=1,
            )
        self.hidden_size, self.n_layers = hidden_size, n_layers
        self._input_keys = list(self.in_keys)
        self._joins_agents = self.centralised and self.input_has_agent_dim
        input_size = sum(spec.shape[-1] for spec in self.input_spec.values(True, True))
        input_size *= self.n_agents if self._joins_agents else 1

        parent = (self.agent_group,) if self.output_has_agent_dim else ()
        prefix = "_critic" if self.is_critic else ""
        self.state_keys: list[NestedKey] = [
            unravel_key((*parent, f"{prefix}{name}_{self.model_index}"))
            for name in self.layers_class.state_names
        ]
        self.state_shape = (*[self.n_agents] * len(parent), n_layers, hidden_size)
        self.in_keys += ["is_init", STEP_MASK, *self.state_keys, *map(stored_key, self.state_keys)]
        self._carried_keys = [
            carried_key(*key) for key in self.state_keys if parent and not self.is_critic
        ]
        self.in_keys += self._carried_keys
        # If the task lists the mask among its observations, it is a feature and not an agent mask.
        self._mask_key = None if (key := (self.agent_group, "mask")) in self.in_keys else key
        if self._mask_key is not None:
            self.in_keys.append(self._mask_key)

        def make_layers() -> nn.Module:
            size = hidden_size if input_layer else input_size
            layers = self.layers_class(size, hidden_size, n_layers, bias, dropout)
            if input_layer:
                activation = mlp_kwargs.get("activation_class", nn.Tanh)
                layers.input_layer = nn.Sequential(
                    nn.Linear(input_size, size),
                    activation(**mlp_kwargs.get("activation_kwargs") or {}),
                )
            return layers.to(self.device)

        def make_head() -> nn.Module:
            return build_mlp(self, hidden_size, self.output_leaf_spec.shape[-1], **mlp_kwargs)

        self.rnn, self.mlp = (
            AgentNetworks(make, n_agents=self.n_agents, share_params=self.share_params)
            for make in (make_layers, make_head)
        )

    def _perform_checks(self) -> None:
        super()._perform_checks()
        for key, spec in self.input_spec.items(True, True):
            if len(spec.shape) - self.input_has_agent_dim != 1:
                raise ConfigError(
                    f"The {self.role} {type(self).__name__} reads vectors, but its input {key} has "
                    f"shape {list(spec.shape)}. Put a Cnn (for images) or Deepsets (for sets) "
                    "before it in a sequence."
                )

    def _forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        is_step = tensordict.get(self.state_keys[0], None) is not None
        batch = tensordict.batch_size
        n_steps = 1 if is_step else batch[-1]
        n_sequences = math.prod(batch) // n_steps  # `numel` would fix an export's batch size.
        # A model without an agent dimension is treated as one agent.
        n_agents = self.n_agents if self.output_has_agent_dim else 1

        def to_time_major(value: Tensor, *trailing: int) -> Tensor:
            """Reshape to [time, sequences, agents, *trailing]."""
            value = value.reshape(n_sequences, n_steps, -1, *trailing).transpose(0, 1)
            return value.expand(-1, -1, n_agents, *trailing)

        # Gather the features, the masks and the initial state.
        inputs = [tensordict.get(key).to(torch.get_default_dtype()) for key in self._input_keys]
        features = torch.cat(inputs, dim=-1)
        features = features.flatten(-2) if self._joins_agents else features
        features = to_time_major(features, features.shape[-1])
        not_reset = to_time_major(~tensordict.get("is_init"), 1).to(features.dtype)
        loss_mask = None if is_step else tensordict.get(STEP_MASK, None)
        if loss_mask is not None:
            loss_mask = to_time_major(loss_mask, 1)
        present = None if self._mask_key is None else tensordict.get(self._mask_key, None)
        if present is not None:
            present = to_time_major(present.any(-1) if self.centralised else present, 1)
        size = self.n_layers, self.hidden_size
        initial = []
        for key in self.state_keys:
            state = tensordict.get(key if is_step else stored_key(key), None)
            zeros = features.new_zeros(()).expand(*features.shape[1:3], *size)
            initial.append(zeros if state is None else to_time_major(state, *size)[0])
        given = (tensordict.get(key, None) for key in self._carried_keys)
        carried = [to_time_major(part, *size) for part in given if part is not None]

        # Run each network on its agents, as rows beside the sequences.
        writes_states = is_step or KEEP_STATES in tensordict
        masks, results = (not_reset, loss_mask, present), []
        for i, network in enumerate(self.rnn.networks):
            agents = slice(None) if self.share_params else slice(i, i + 1)
            output, states = network(
                features[:, :, agents].flatten(1, 2),
                tuple(part[:, agents].flatten(0, 1) for part in initial),
                *(None if mask is None else mask[:, :, agents].flatten(1, 2) for mask in masks),
                [part[:, :, agents].flatten(1, 2) for part in carried],
            )
            parts = [torch.stack(part, 2) for part in zip(*states, strict=True) if writes_states]
            results.append([x.unflatten(1, (features.shape[1], -1)) for x in (output, *parts)])

        # Restore the batch dimensions.
        shape = (*batch, n_agents) if self.output_has_agent_dim else batch
        output, *new_state = (
            torch.cat(pieces, dim=2).transpose(0, 1).reshape((*shape, *pieces[0].shape[3:]))
            for pieces in zip(*results, strict=True)
        )
        for key, part in zip(self.state_keys, new_state, strict=False):
            tensordict.set(("next", key), part)
        return tensordict.set(self.out_key, self.mlp(output, has_agent_dim=True))


@dataclass
class RecurrentConfig(ModelConfig):
    """The base class of `GruConfig` and `LstmConfig`."""

    hidden_size: int = option(128, "Size of each recurrent layer's hidden state.", at_least=1)
    n_layers: int = option(1, "Number of stacked recurrent layers.", at_least=1)
    bias: bool = option(True, "Give the recurrent layers biases.")
    dropout: float = option(
        0.0, "Dropout probability between recurrent layers, if n_layers > 1.", at_least=0, below=1
    )
    compile: bool = option(
        False, "Accepted for BenchMARL's configs, but has no effect. Use experiment.compile."
    )
    mlp_num_cells: list[int] = option(
        [256, 256], "Size of each hidden layer of the MLP after the recurrent layers.", at_least=1
    )
    mlp_layer_class: type[nn.Module] = option(
        nn.Linear, "Class of the MLP's linear layers.", subclass_of=nn.Module
    )
    mlp_activation_class: type[nn.Module] = option(
        nn.Tanh, "Activation function after each hidden layer of the MLP.", subclass_of=nn.Module
    )
    mlp_activation_kwargs: dict[str, Any] | None = option(
        None, "Keyword arguments of mlp_activation_class."
    )
    mlp_norm_class: type[nn.Module] | None = option(
        None,
        "Normalization layer in the MLP, such as torch.nn.LayerNorm. null adds none.",
        subclass_of=nn.Module,
    )
    mlp_norm_kwargs: dict[str, Any] | None = option(None, "Keyword arguments of mlp_norm_class.")
    input_layer: bool = keyword_only(
        option(
            False,
            "Put a linear layer of hidden_size units, and mlp_activation_class, before the "
            "recurrent layers.",
        )
    )

    @staticmethod
    @abc.abstractmethod
    def associated_class() -> type[Recurrent]:
        """Return `Gru` or `Lstm`."""

    @property
    def is_rnn(self) -> bool:
        return True

    def get_model_state_spec(self, model_index: int = 0) -> Composite:
        """Return the parts of one agent's hidden state, each shaped [n_layers, hidden_size]."""
        names = self.associated_class().layers_class.state_names
        size = self.n_layers, self.hidden_size
        return Composite({f"{name}_{model_index}": Unbounded(size) for name in names})
