"""A sequence of models, each of which reads the output of the one before it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tensordict import TensorDictBase
from torch import nn
from torchrl.data import Composite, Unbounded

from benchmarl.configuration.fields import PathLike, check_value
from benchmarl.errors import ConfigError
from benchmarl.models.common import Model, ModelConfig, output_has_agent_dim
from benchmarl.models.ensemble import EnsembleModelConfig
from benchmarl.utils import DEVICE_TYPING


class SequenceModel(Model):
    """Runs several models in turn.

    Args:
        models: The layers, which are kept in the attribute `models`.
    """

    def __init__(self, models: Sequence[Model]):
        first = models[0]
        super().__init__(
            input_spec=first.input_spec,
            output_spec=models[-1].output_spec,
            agent_group=first.agent_group,
            input_has_agent_dim=first.input_has_agent_dim,
            n_agents=first.n_agents,
            centralised=any(model.centralised for model in models),
            share_params=first.share_params,
            device=first.device,
            action_spec=first.action_spec,
            model_index=first.model_index,
            is_critic=first.is_critic,
        )
        self.models = nn.ModuleList(models)
        self._intermediate_keys = [model.out_key for model in models[:-1]]
        inputs = (
            key for model in models for key in model.in_keys if key not in self._intermediate_keys
        )
        self.in_keys = list(dict.fromkeys(inputs))

    def _forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for model in self.models:
            tensordict = model(tensordict)
        return tensordict.exclude(*self._intermediate_keys, inplace=True)


@dataclass
class SequenceModelConfig(ModelConfig):
    """The config of a `SequenceModel` (`model=sequence`).

    In a centralized sequence, one layer combines the agents: the last that needs the agent
    dimension, such as a GNN, or else the first. The layers before it see one agent each.

    Args:
        model_configs: The configs of the layers, in order.
        intermediate_sizes: The number of features between each two layers.
    """

    model_configs: Sequence[ModelConfig]
    intermediate_sizes: Sequence[int]

    def __post_init__(self) -> None:
        if any(isinstance(config, EnsembleModelConfig) for config in self.model_configs):
            raise TypeError("An ensemble cannot be a layer. Make an ensemble of sequences.")

    def check_fields(self, where: str) -> None:
        self.__post_init__()
        name = f"{where}.intermediate_sizes"
        self.intermediate_sizes = check_value(
            name, self.intermediate_sizes, list[int], {"at_least": 1}
        )
        if len(self.intermediate_sizes) != len(self.model_configs) - 1:
            raise ConfigError(
                f"{name} is {self.intermediate_sizes}, but needs one size between each two of "
                f"the sequence's {len(self.model_configs)} models."
            )
        for number, config in enumerate(self.model_configs, start=1):
            if not isinstance(config, ModelConfig) or isinstance(config, SequenceModelConfig):
                raise ConfigError(
                    f"Layer {number} of {where} is {config!r}, but must be the config of a single "
                    "model, such as MlpConfig()."
                )
            config.check_fields(f"{where}.layers.l{number}")

    @staticmethod
    def associated_class() -> type[Model]:
        return SequenceModel

    @property
    def is_rnn(self) -> bool:
        return any(config.is_rnn for config in self.model_configs)

    @property
    def needs_agent_dim(self) -> bool:
        return any(config.needs_agent_dim for config in self.model_configs)

    @property
    def joins_agents(self) -> bool:
        return any(config.joins_agents for config in self.model_configs)

    @property
    def geometry_keys(self) -> tuple[str, ...]:
        return tuple(key for config in self.model_configs for key in config.geometry_keys)

    def get_model_state_spec(self, model_index: int = 0) -> Composite:
        spec = Composite()
        for index, config in enumerate(self.model_configs):
            spec.update(config.get_model_state_spec(model_index=index))
        return spec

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
        """Build each layer, with specs that connect it to the next. See `ModelConfig`."""
        agent_layers = [i for i, config in enumerate(self.model_configs) if config.needs_agent_dim]
        central_index = max(agent_layers, default=0) if input_has_agent_dim else 0
        inputs, has_agent_dim = input_spec, input_has_agent_dim
        models: list[Model] = []
        for index, config in enumerate(self.model_configs):
            is_centralised = (centralised and index == central_index) or not has_agent_dim
            keeps_agent_dim = output_has_agent_dim(share_params, is_centralised)
            outputs = output_spec
            if index < len(self.intermediate_sizes):
                prefix = f"_{agent_group}_critic" if self.is_critic else f"_{agent_group}"
                name = f"{prefix}_intermediate_{index}"
                outputs = Composite({name: Unbounded(self.intermediate_sizes[index])})
                if keeps_agent_dim:
                    outputs = Composite({agent_group: outputs.expand(n_agents)})
            if index > 0:
                inputs = _add_leaves(inputs.clone().to(device), input_spec, config.geometry_keys)
            layer = copy.copy(config)  # The actor may use the same config.
            layer.is_critic = self.is_critic
            models.append(
                layer.get_model(
                    input_spec=inputs,
                    output_spec=outputs,
                    agent_group=agent_group,
                    input_has_agent_dim=has_agent_dim,
                    n_agents=n_agents,
                    centralised=is_centralised,
                    share_params=share_params,
                    device=device,
                    action_spec=action_spec,
                    model_index=index,
                )
            )
            inputs, has_agent_dim = outputs, keeps_agent_dim
        return SequenceModel(models)

    @classmethod
    def get_from_yaml(cls, path: PathLike | None = None) -> Self:
        """Raise `NotImplementedError`. From YAML, a sequence is composed by Hydra."""
        raise NotImplementedError("Build a SequenceModelConfig from its layers' configs.")


def _add_leaves(spec: Composite, source: Composite, names: tuple[str, ...]) -> Composite:
    """Add the leaves of `source` with these names to `spec`, so that a later layer sees them."""
    for key, leaf in source.items(True, True):
        if (key if isinstance(key, str) else key[-1]) in names:
            spec[key] = leaf.clone()
    return spec
