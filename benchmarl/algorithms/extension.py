"""`Extension` adds a loss, an intrinsic reward or logged values to any algorithm.

`benchmarl.training.extensions` calls its hooks, and `docs/methods.md` shows how to write one.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import Categorical
from torchrl.objectives import LossModule

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.components.recurrent import wrap_if_recurrent
from benchmarl.errors import ConfigError
from benchmarl.models import ModelConfig, SequenceModel


class Extension(nn.Module):
    """The base class of an addition to an algorithm, such as a curiosity bonus.

    A subclass creates its networks in its constructor, and overrides any of the hooks. To use it,
    list it in the class attribute `extensions` of an algorithm's config. Each group then gets an
    instance, which is moved to the training device, trained, compiled and saved with the run.

    Args:
        algorithm: The group's algorithm.
        group: The name of the group.

    Attributes:
        algorithm: That algorithm, which has the task's specs and the experiment's settings.
        group: That name.
        config: The algorithm's config, with any fields that you have added to it.
        n_agents: The number of agents in the group.
        lr: The learning rate of the extension's own parameters. If None, it is `experiment.lr`.
            Either way it follows `experiment.lr_schedule`.
        rewards_at_replay: Whether an off-policy algorithm computes the intrinsic reward anew for
            each minibatch, and not once for each collected batch.
    """

    lr: float | None = None
    rewards_at_replay: ClassVar[bool] = False

    def __init__(self, algorithm: Algorithm, group: str):
        super().__init__()
        self.algorithm, self.group = algorithm, group
        self.config: Any = algorithm.experiment.algorithm_config
        self.n_agents = len(algorithm.group_map[group])
        # It has the actor's weights, so it must not become a submodule.
        vars(self)["_encoder"] = _find_encoder(self._policy, algorithm.model_config.of_group(group))

    # The hooks. Only those that a subclass overrides are called.

    def intrinsic_reward(self, batch: TensorDictBase) -> Tensor:
        """Return a reward to add to the task's. It is learned from, but is no part of any return.

        Args:
            batch: A collected batch, shaped [n_envs, time]. Gradients are off.

        Returns:
            Each agent's reward, [n_envs, time, n_agents], or the team's, [n_envs, time]. Either may
            have a last dimension of 1.
        """
        raise NotImplementedError

    def extra_loss(self, minibatch: TensorDictBase) -> Tensor:
        """Return a loss, which trains every network that it depends on, the algorithm's too.

        Args:
            minibatch: What the algorithm's loss receives, shaped [batch], or [batch, time] if a
                model is recurrent.

        Returns:
            The loss of each agent, [..., n_agents], or of each step, [...]. Either may have a last
            dimension of 1. Its mean leaves out absent agents, padding and burn-in.
        """
        raise NotImplementedError

    def logged_values(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        """Return values whose means are logged under `train/<group>/`.

        Args:
            minibatch: As for `extra_loss`. Gradients are off.

        Returns:
            Tensors by name. Each is a scalar, or is shaped and averaged as `extra_loss` is.
        """
        raise NotImplementedError

    def after_update(self) -> None:
        """Act after each optimizer step, for example to move a target network. No gradients."""

    def follow_schedule(self, progress: float) -> None:
        """Anneal a value before an iteration's updates. `progress` goes from 0 to 1."""

    # What the hooks may use.

    @property
    def observation_size(self) -> int:
        """The length of an agent's observation, which has to be one vector."""
        spec = self.algorithm.observation_spec[self.group].get("observation", None)
        if spec is None or len(spec.shape) != 2:
            raise ConfigError(
                f"{type(self).__name__} uses observation_size, but the observations of "
                f"{self.group} are not one vector. Read their shapes from "
                "self.algorithm.observation_spec[self.group]."
            )
        return spec.shape[-1]

    @property
    def action_size(self) -> int:
        """The length of an agent's action in `encode_actions`."""
        spec = self.algorithm.action_spec[self.group, "action"]
        return spec.space.n if isinstance(spec, Categorical) else spec.shape[-1]

    def encode_actions(self, data: TensorDictBase) -> Tensor:
        """Return the actions as floats, [..., n_agents, action_size]. Discrete ones are one-hot."""
        actions = data[self.group, "action"]
        if not actions.is_floating_point() and actions.ndim == data[self.group].ndim:
            actions = actions.unsqueeze(-1) == torch.arange(self.action_size, device=actions.device)
        return actions.to(torch.get_default_dtype())

    @property
    def algorithm_loss(self) -> LossModule:
        """The algorithm's own loss, which holds its critics and target networks."""
        return self.algorithm.get_loss_and_updater(self.group)[0]

    def call_policy(self, data: TensorDictBase) -> TensorDictBase:
        """Return a copy of `data` with the trained policy's outputs, such as its Q-values."""
        return self._policy(data.copy())

    def get_distribution(self, data: TensorDictBase) -> Distribution:
        """Return a stochastic policy's pi(. | o), with batch shape [..., n_agents]."""
        if not hasattr(self._policy, "get_dist"):
            raise ConfigError(
                f"{type(self).__name__} uses get_distribution, but the policy of "
                f"{type(self.algorithm).__name__} is deterministic. Use call_policy."
            )
        return self._policy.get_dist(data.copy())

    @property
    def feature_size(self) -> int:
        """The length of an agent's features in `compute_features`."""
        return self._get_encoder().size

    def compute_features(self, data: TensorDictBase) -> Tensor:
        """Return the input of the last model in the actor's sequence, [..., n_agents, size]."""
        encoder = self._get_encoder()
        return encoder.network(data.copy())[encoder.key]

    @property
    def _policy(self) -> TensorDictModuleBase:
        return self.algorithm.get_policy_for_loss(self.group)

    def _get_encoder(self) -> _Encoder:
        if (encoder := vars(self)["_encoder"]) is None:
            raise ConfigError(
                f"{type(self).__name__} uses the actor's features, which are the input of the last "
                "model in a sequence. Use model=sequence, or a SequenceModelConfig."
            )
        return encoder


@dataclasses.dataclass(frozen=True)
class _Encoder:
    """All but the last model of an actor's sequence, with the key and the size of their output."""

    network: TensorDictModuleBase
    key: NestedKey
    size: int


def _find_encoder(policy: nn.Module, config: ModelConfig) -> _Encoder | None:
    for module in policy.modules():
        if isinstance(module, SequenceModel) and len(module.models) > 1:
            models: list[Any] = list(module.models)[:-1]
            network = wrap_if_recurrent(TensorDictSequential(*models), config)
            return _Encoder(network, models[-1].out_key, models[-1].output_leaf_spec.shape[-1])
    return None
