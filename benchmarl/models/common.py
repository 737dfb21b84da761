"""The base classes of all models, `Model` and `ModelConfig`, and parameter sharing among agents.

A model is the network inside an actor or a critic: a TensorDict module with one output. An
algorithm asks the model's config for it, and says what it must read and write.
"""

from __future__ import annotations

import abc
import dataclasses
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from benchmarl.configuration.added_fields import construct, find_variant_name
from benchmarl.configuration.fields import PathLike, TracksExplicitFields, read_yaml
from benchmarl.errors import ConfigError
from benchmarl.models.precision import USE_BFLOAT16, run_in_bfloat16
from benchmarl.utils import DEVICE_TYPING, eval_mode

# BenchMARL has these classes here. Their modules import this one, so they are imported lazily.
_LAZY_CLASSES = {
    "SequenceModel": "sequence",
    "SequenceModelConfig": "sequence",
    "EnsembleModelConfig": "ensemble",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_CLASSES:
        return pkgutil.resolve_name(f"benchmarl.models.{_LAZY_CLASSES[name]}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def output_has_agent_dim(share_params: bool, centralised: bool) -> bool:
    """Return whether a model has an output for each agent.

    Only a model that is both shared and centralized does not: it gives one output for the group.
    """
    return not (share_params and centralised)


def parse_model_config(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a model's YAML into its config's keyword arguments.

    This drops `name`, and imports the dotted path in each field whose name ends in "class".
    """
    return {
        key: pkgutil.resolve_name(value)
        if key.endswith("class") and isinstance(value, str)
        else value
        for key, value in cfg.items()
        if key != "name"
    }


class Model(TensorDictModuleBase, abc.ABC):
    """The base class of a network for an actor or a critic.

    A subclass takes the fields of its config as keyword arguments, passes `**kwargs` on, and
    implements `_forward`. Each argument below is also an attribute. The shapes are these, where
    `...` stands for the batch dimensions:

    | `input_has_agent_dim` | `centralised` | Input | Output, shared | Output, not shared |
    |---|---|---|---|---|
    | True | False | [..., n_agents, F] | [..., n_agents, O] | [..., n_agents, O] |
    | True | True | [..., n_agents, F] | [..., O] | [..., n_agents, O] |
    | False | True | [..., F] | [..., O] | [..., n_agents, O] |

    Args:
        input_spec: The inputs, without batch dimensions. It may have several leaves.
        output_spec: The one output, without batch dimensions.
        agent_group: The name of the group.
        input_has_agent_dim: Whether there is an input for each agent. If not, the input is a
            global state.
        n_agents: The number of agents in the group.
        centralised: Whether each output may depend on all agents' inputs.
        share_params: Whether the agents share one set of weights. `AgentNetworks` handles both.
        device: The device to put the weights on.
        action_spec: The actions of all groups.
        model_index: The position of the model in a `SequenceModel`, or 0.
        is_critic: Whether the model is part of a critic.

    Attributes:
        in_keys: The keys of the leaves of `input_spec`.
        out_key: The key of the output.
        output_leaf_spec: The spec of the output, whose last dimension is its number of features.
    """

    def __init__(
        self,
        input_spec: Composite,
        output_spec: Composite,
        agent_group: str,
        input_has_agent_dim: bool,
        n_agents: int,
        centralised: bool,
        share_params: bool,
        device: DEVICE_TYPING,
        action_spec: Composite,
        model_index: int,
        is_critic: bool,
    ):
        super().__init__()
        self.input_spec = input_spec
        self.output_spec = output_spec
        self.agent_group = agent_group
        self.input_has_agent_dim = input_has_agent_dim
        self.n_agents = n_agents
        self.centralised = centralised
        self.share_params = share_params
        self.device = device
        self.action_spec = action_spec
        self.model_index = model_index
        self.is_critic = is_critic

        self.in_keys = list(input_spec.keys(True, True))
        self.out_keys = list(output_spec.keys(True, True))
        self.out_key = self.out_keys[0]
        self.output_leaf_spec = output_spec[self.out_key]
        self._perform_checks()

    @property
    def output_has_agent_dim(self) -> bool:
        """Whether the output is shaped [..., n_agents, features], and not [..., features]."""
        return output_has_agent_dim(self.share_params, self.centralised)

    @property
    def role(self) -> str:
        """The model's name in a config and in messages: "model" or "critic_model"."""
        return "critic_model" if self.is_critic else "model"

    @property
    def in_key(self) -> NestedKey:
        """The key of the only input. It raises `ValueError` if there are several."""
        if len(self.in_keys) != 1:
            raise ValueError(f"The model has several inputs: {self.in_keys}. Use in_keys.")
        return self.in_keys[0]

    @property
    def input_leaf_spec(self) -> TensorSpec:
        """The spec of the only input. It raises `ValueError` if there are several."""
        return self.input_spec[self.in_key]

    def _perform_checks(self) -> None:
        """Raise an error if the model cannot work with its specs.

        The base constructor calls this. An override should call `super()._perform_checks()` too.
        """
        if not self.input_has_agent_dim and not self.centralised:
            raise ValueError(
                "A model whose input has no agent dimension must be centralised. "
                "Pass centralised=True."
            )
        if len(self.out_keys) != 1:
            raise ValueError(f"A model has one output, but its output_spec has {self.out_keys}.")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Call `_forward`, in the precision that `experiment.precision` asks for."""
        if USE_BFLOAT16.get():
            return run_in_bfloat16(self._forward, tensordict, torch.device(self.device))
        return self._forward(tensordict)

    @abc.abstractmethod
    def _forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Compute the model's output.

        Args:
            tensordict: The inputs under `self.in_keys`, with any number of batch dimensions.

        Returns:
            The same TensorDict, with the output under `self.out_key`, shaped
            `[*tensordict.shape, *self.output_leaf_spec.shape]`.
        """

    def share_params_with(self, other_model: Model) -> None:
        """Make `other_model`, which must have the same layers, use this model's parameters."""
        TensorDict.from_module(self).to_module(other_model, preserve_module_state=False)


class AgentNetworks(nn.Module):
    """One network that all agents share, or one network for each agent.

    Args:
        make: A function that builds one network. The network gets its inputs with all leading
            dimensions flattened into one, and maps [rows, in_features] to [rows, out_features].
        n_agents: The number of agents.
        share_params: Whether to build one network for all.

    Attributes:
        networks: The one network, or the `n_agents` networks.
    """

    def __init__(self, make: Callable[[], nn.Module], *, n_agents: int, share_params: bool):
        super().__init__()
        self.share_params = share_params
        self.networks = nn.ModuleList(make() for _ in range(1 if share_params else n_agents))

    def forward(self, *inputs: Tensor, has_agent_dim: bool, feature_dims: int = 1) -> Tensor:
        """Run each agent's network.

        Args:
            *inputs: The arguments of a network, each shaped [..., n_agents, in_features], or
                [..., in_features] if all agents read the same.
            has_agent_dim: Whether the inputs have the agent dimension.
            feature_dims: The number of dimensions that `in_features` stands for in the first
                input, such as 3 for an image. Further inputs may have any number.

        Returns:
            The outputs, shaped [..., n_agents, out_features]. If the network is shared and the
            inputs have no agent dimension, they are shaped [..., out_features].
        """
        batch_shape = inputs[0].shape[:-feature_dims]
        if self.share_params:
            return _call_flattened(self.networks[0], inputs, batch_shape)
        agent_inputs = [inputs] * len(self.networks)
        if has_agent_dim:
            batch_shape = batch_shape[:-1]
            agent_inputs = list(zip(*(x.unbind(len(batch_shape)) for x in inputs), strict=True))
        pairs = zip(self.networks, agent_inputs, strict=True)
        return torch.stack([_call_flattened(net, x, batch_shape) for net, x in pairs], dim=-2)


def _call_flattened(network: nn.Module, inputs: Sequence[Tensor], batch: torch.Size) -> Tensor:
    outputs = network(*(x.reshape(-1, *x.shape[len(batch) :]) for x in inputs))
    return outputs.reshape(*batch, outputs.shape[-1])


class ExpandToAgents(nn.Module):
    """Gives the output of a shared centralized model an agent dimension: [..., n_agents, size].

    An input [..., size] is repeated for all agents, and one [..., n_agents * size] is split.
    """

    def __init__(self, n_agents: int, size: int):
        super().__init__()
        self.n_agents, self.size = n_agents, size

    def forward(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, self.size)).expand(*values.shape[:-1], self.n_agents, -1)


@dataclasses.dataclass
class ModelConfig(TracksExplicitFields, abc.ABC):
    """The base class of a model's hyperparameters.

    A subclass is a dataclass. Its fields reach the constructor of its `associated_class` as keyword
    arguments. In YAML, a field whose name ends in "class" is given as a dotted path.
    """

    @staticmethod
    @abc.abstractmethod
    def associated_class() -> type[Model]:
        """Return the model class that this config builds."""

    @property
    def is_rnn(self) -> bool:
        """Whether the model is recurrent. If so, override `get_model_state_spec` too."""
        return False

    @property
    def is_critic(self) -> bool:
        """Whether this config builds a critic's model. The experiment sets it."""
        return getattr(self, "_is_critic", False)

    @is_critic.setter
    def is_critic(self, value: bool) -> None:
        self._is_critic = value

    @property
    def needs_agent_dim(self) -> bool:
        """Whether the model needs an input for each agent, and so cannot read a global state."""
        return False

    @property
    def joins_agents(self) -> bool:
        """Whether an agent's output depends on the others' inputs even if it is not centralized."""
        return False

    @property
    def geometry_keys(self) -> tuple[str, ...]:
        """The names or glob patterns of inputs, such as positions, that must not be normalized."""
        return ()

    def of_group(self, group: str) -> ModelConfig:
        """Return the config of the model of `group`: this one, or a member if it is an ensemble."""
        return self

    def get_model_state_spec(self, model_index: int = 0) -> Composite:
        """Return the spec of one agent's hidden state, which is empty for a feed-forward model.

        Args:
            model_index: The position of the model in a sequence. Put it in the keys, so that they
                are unique. The keys must begin with an underscore.
        """
        return Composite()

    def get_model(
        self,
        input_spec: Composite,
        output_spec: Composite,
        agent_group: str,
        input_has_agent_dim: bool,
        n_agents: int,
        centralised: bool,
        share_params: bool,
        device: DEVICE_TYPING,
        action_spec: Composite,
        model_index: int = 0,
    ) -> Model:
        """Build the model, and check the shape of its output.

        Args:
            input_spec: The inputs, without batch dimensions.
            output_spec: The one output, without batch dimensions.
            agent_group: The name of the group.
            input_has_agent_dim: Whether the inputs are shaped [..., n_agents, features].
            n_agents: The number of agents in the group.
            centralised: Whether each output may depend on all agents' inputs.
            share_params: Whether the agents share one set of weights.
            device: The device to put the weights on.
            action_spec: The actions of all groups.
            model_index: The position of the model in a sequence.

        Returns:
            An instance of `associated_class`, built from these arguments and this config's fields.

        Raises:
            ConfigError: If the model cannot read these inputs, or writes the wrong shape.
        """
        keywords = dict(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)},
            input_spec=input_spec,
            output_spec=output_spec,
            agent_group=agent_group,
            input_has_agent_dim=input_has_agent_dim,
            n_agents=n_agents,
            centralised=centralised,
            share_params=share_params,
            device=device,
            action_spec=action_spec,
            model_index=model_index,
            is_critic=self.is_critic,
        )
        where = "critic_model" if self.is_critic else "model"
        model = construct(self.associated_class(), self, keywords, where)
        _check_output(model, is_rnn=self.is_rnn)
        return model

    @classmethod
    def get_from_yaml(cls, path: PathLike | None = None) -> Self:
        """Read the config from a YAML file.

        Args:
            path: The file. By default it is the model's file in `conf/model/layers/`.

        Raises:
            ConfigError: If the file cannot be read, or has an unknown field or an invalid value.
        """
        values = read_yaml(path, f"model/layers/{cls.associated_class().__name__.lower()}")
        # The fields that `option` declares import their own classes, and explain a failure.
        declared = {field.name for field in dataclasses.fields(cls) if field.metadata}
        others = parse_model_config({k: v for k, v in values.items() if k not in declared})
        config = cls.from_mapping(
            {k: values[k] for k in declared & values.keys()} | others, "model"
        )
        return config.mark_read_from(path)


def model_name(config: ModelConfig) -> str:
    """Return the name that a model has in results, by the same rule as `algorithm_name`."""
    return find_variant_name("model", type(config)) or config.associated_class().__name__.lower()


def _check_output(model: Model, *, is_rnn: bool) -> None:
    """Run the model on zeros, since a loss would silently broadcast a wrongly shaped output."""
    # The batch's sizes are small, and cannot be mistaken for the number of agents.
    size = model.n_agents + 1 if model.n_agents < 8 else 2
    batch = [size, size + 1] if is_rnn else [size]
    data = model.input_spec.zero(batch)
    data["is_init"] = torch.zeros(*batch, 1, dtype=torch.bool, device=model.device)
    try:
        with torch.no_grad(), eval_mode(model):
            returned = model(data)
    except Exception:
        return  # The model may need more than zeros. A real fault raises at the first step.
    if not isinstance(returned, TensorDictBase):
        raise ConfigError(
            f"The {model.role} {type(model).__name__}'s _forward returns a "
            f"{type(returned).__name__}. End it with `return tensordict.set(self.out_key, ...)`."
        )
    output = returned.get(model.out_key, None)
    expected = [*batch, *model.output_leaf_spec.shape]
    if output is None or list(output.shape) != expected:
        found = "nothing" if output is None else f"the shape {list(output.shape)}"
        raise ConfigError(
            f"The {model.role} {type(model).__name__} writes {found} under {model.out_key} for a "
            f"batch of {batch}, but must write the shape {expected}. See its output_leaf_spec "
            "and output_has_agent_dim."
        )
