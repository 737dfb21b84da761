"""Policies that play a group without learning: at random, by a function, or as a trained actor."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import TensorDictPrimer, Transform

from benchmarl.algorithms.components.exploration import (
    EpsilonGreedy,
    NoisyLinear,
    RandomActions,
    exploration_level,
)
from benchmarl.errors import ConfigError
from benchmarl.policies.actor import ACTION_MASK, Actor
from benchmarl.policies.specs import TaskSpecs


class NoPolicy(TensorDictModuleBase):
    """Does nothing. It is the placeholder in a run's policy for a group that an opponent plays."""

    def __init__(self) -> None:
        super().__init__()
        self.in_keys, self.out_keys = list[str](), list[str]()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict


class OpponentPolicy(nn.Module):
    """The base class of policies that write one group's actions into a step's input.

    Attributes:
        group: The group that it plays.
        first_agent: The index of the first agent that it plays. The agents before that keep the
            actions that they already have, which lets cross-play mix two policies in one group.
    """

    def __init__(self, group: str):
        super().__init__()
        self.group = group
        self.first_agent = 0

    def choose_actions(self, data: TensorDictBase) -> Tensor:
        """Return the group's actions, shaped [envs, agents, ...], for `data` shaped [envs]."""
        raise NotImplementedError

    def get_state_specs(self) -> dict[str, Unbounded]:
        """Return the specs of the hidden state that the environment carries for this policy."""
        return {}

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        key, action = (self.group, "action"), self.choose_actions(data)
        if self.first_agent:
            action = torch.cat([data[key][:, : self.first_agent], action[:, self.first_agent :]], 1)
        return data.set(key, action)


class RandomOpponent(OpponentPolicy):
    """Chooses uniformly among the allowed actions."""

    def __init__(self, group: str, specs: TaskSpecs):
        super().__init__(group)
        spec = specs.action_spec[group, "action"]
        self._action_shape, self._action_dtype = spec.shape, spec.dtype
        is_masked, choices = specs.has_action_mask(group), specs.action_choices.get(group, [])
        self._sampler = RandomActions(group, spec, is_masked=is_masked, eps=1, choices=choices)

    def choose_actions(self, data: TensorDictBase) -> Tensor:
        shape, device = (*data.shape, *self._action_shape), self._sampler.eps.device
        placeholder = torch.zeros(shape, dtype=self._action_dtype, device=device)
        return self._sampler.explore(placeholder, data)


class FunctionOpponent(OpponentPolicy):
    """Plays a user's function, and checks the actions that it returns.

    The function gets the group's observations, shaped [envs, agents, ...], and the action mask if
    the group has one. Continuous actions are clipped to their bounds.
    """

    low: Tensor | None
    high: Tensor | None

    def __init__(self, group: str, specs: TaskSpecs, function: Callable[..., Any]):
        super().__init__(group)
        spec = specs.action_spec[group, "action"]
        self.function = function
        self._action_shape, self._action_dtype = spec.shape, spec.dtype
        self._observation_keys = list(specs.observation_spec[group].keys())
        self._is_masked = specs.has_action_mask(group)
        self._choices = specs.action_choices.get(group, [])
        self._n_actions = spec.space.n if isinstance(spec, Categorical) else None
        for name in ("low", "high"):
            bound = getattr(spec.space, name).clone() if isinstance(spec, Bounded) else None
            self.register_buffer(name, bound, persistent=False)

    def choose_actions(self, data: TensorDictBase) -> Tensor:
        group_data, keys = data[self.group], self._observation_keys
        observation = group_data[keys[0]] if len(keys) == 1 else group_data.select(*keys)
        arguments = [observation, group_data[ACTION_MASK]] if self._is_masked else [observation]
        result = self.function(*(value.clone() for value in arguments))
        if result is None:
            raise ConfigError(
                f"The function that plays {self.group} returns nothing. Return its actions."
            )
        action = torch.as_tensor(result, device=group_data.device)
        shape, dtype = (*data.shape, *self._action_shape), self._action_dtype
        can_cast = dtype.is_floating_point or not action.is_floating_point()
        if action.shape != shape or not can_cast:
            raise ConfigError(
                f"The function that plays {self.group} returns {action.dtype} of shape "
                f"{list(action.shape)}, but must return {dtype} of shape {list(shape)}: "
                "an action for each environment and agent."
            )
        action = action.detach().to(dtype)
        self._check_legal(action, group_data)
        return action if self.low is None else action.clamp(self.low, self.high)

    def _check_legal(self, action: Tensor, group_data: TensorDictBase) -> None:
        """Raise `ConfigError` if an action is masked, out of range or not finite."""
        is_legal, problem = action.isfinite(), "is not finite"
        if self._n_actions is not None:
            one_hot = action.unsqueeze(-1) == torch.arange(self._n_actions, device=action.device)
            is_legal = (one_hot & group_data[ACTION_MASK] if self._is_masked else one_hot).any(-1)
            problem = f"is masked, or not one of 0 to {self._n_actions - 1}"
        if self._choices and self._is_masked:  # The action has several discrete parts.
            problem = "is masked, or not finite"
            for i, mask in enumerate(group_data[ACTION_MASK].split(self._choices, -1)):
                options = torch.arange(mask.shape[-1], device=action.device)
                is_legal[..., i] &= ((action[..., i, None] == options) & mask).any(-1)
        if not is_legal.all():
            raise ConfigError(
                f"The function that plays {self.group} chose an action that {problem}."
            )


class ActorOpponent(OpponentPolicy):
    """Plays a trained actor.

    A stochastic actor samples whenever the run's own policy does. Epsilon-greedy exploration and
    action noise are switched off, unless `explores` is true.
    """

    def __init__(self, group: str, actor: Actor, *, explores: bool = False):
        super().__init__(group)
        self.actor = actor.eval()
        if not explores:
            stop_exploring(actor)

    def get_state_specs(self) -> dict[str, Unbounded]:
        # Checkpoints hold these keys. The index keeps two policies of one group apart.
        return {
            f"_player{self.first_agent}_{port.name}": Unbounded(port.shape, dtype=port.dtype)
            for port in self.actor.state
        }

    def choose_actions(self, data: TensorDictBase) -> Tensor:
        state_keys = [(self.group, name) for name in self.get_state_specs()]
        inputs = [data[self.group, port.path] for port in self.actor.inputs]
        action, *next_state = self.actor(*inputs, *(data[key] for key in state_keys))
        for key, tensor in zip(state_keys, next_state, strict=True):
            data["next", key] = tensor.detach()
        return action.detach()


class JointPolicy(nn.Sequential):
    """The opponents, which act in order after a run's policy and overwrite its actions."""

    def __init__(self, opponents: Iterable[OpponentPolicy] = ()):
        super().__init__(*opponents)

    def make_transforms(self, specs: TaskSpecs) -> list[Transform]:
        """Return the environment transforms that carry and reset the opponents' hidden states."""
        state_specs = Composite()
        opponent: Any
        for opponent in self:
            group = opponent.group
            for name, spec in opponent.get_state_specs().items():
                if group not in state_specs:
                    state_specs[group] = Composite(shape=[len(specs.group_map[group])])
                state_specs[group, name] = spec
        if state_specs.is_empty():
            return []
        return [TensorDictPrimer(state_specs, reset_key="_reset", expand_specs=True)]


def stop_exploring(policy: nn.Module) -> None:
    """Set a policy's epsilon and noise to zero.

    A policy that does not learn has no use for exploration, and its schedule would never anneal.
    """
    for module in policy.modules():
        if (level := exploration_level(module)) is not None:
            level.zero_()
            if isinstance(module, EpsilonGreedy):
                module.evaluation_eps = None
        elif isinstance(module, NoisyLinear):
            module.loudness.zero_()
