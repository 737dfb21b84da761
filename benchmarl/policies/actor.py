"""One group's policy as a stateless function of tensors, which can be traced and exported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from benchmarl.environments.transforms import LastAction, ObservationAugmentation
from benchmarl.policies.specs import TaskSpecs
from benchmarl.utils import key_as_tuple

# The key of the mask that says which actions are allowed.
ACTION_MASK = "action_mask"
# The key of the mask that says which agents act in a step.
ACTIVE_MASK = "mask"


class Port(NamedTuple):
    """Describes one input or output tensor of an `Actor`.

    Attributes:
        path: The tensor's key within its group.
        shape: Its shape without the batch dimension, [agents, ...].
        dtype: Its dtype.
    """

    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def from_spec(cls, key: NestedKey, spec: TensorSpec) -> Port:
        return cls(key_as_tuple(key), tuple(spec.shape), spec.dtype)

    @property
    def name(self) -> str:
        """The tensor's name in an exported model and in messages."""
        return ".".join(self.path).lstrip("_")


class Actor(nn.Module):
    """Wraps a group's policy as a function `(*inputs, *state) -> (action, *next_state)`.

    All tensors are shaped [batch, agents, ...]. The state is zeros at the start of an episode.

    Args:
        group: The group's name.
        module: The group's policy, which works on TensorDicts.
        specs: The task's specs.
        augmentations: What the run adds to the observations, such as agent ids and last actions.
            The actor adds those of its group itself.
        hidden_state_spec: The hidden state of the policy's recurrent models, if any.

    Attributes:
        agents: The names of the group's agents, in the order of the agent dimension.
        inputs: The ports of the observations, followed by those of any masks.
        state: The ports of the hidden states, followed by that of any last action.
        action: The port of the action.
        returns_log_prob: Whether the action's log-probability follows the next state, as one more
            output. It is false at first.
    """

    def __init__(
        self,
        group: str,
        module: nn.Module,
        specs: TaskSpecs,
        augmentations: Sequence[ObservationAugmentation],
        hidden_state_spec: Composite,
    ):
        super().__init__()
        self.group, self.module = group, module
        self.agents = specs.group_map[group]
        self.action_spec = specs.action_spec[group, "action"]
        self.action = Port.from_spec("action", self.action_spec)
        self.returns_log_prob = False

        self._augmentations = [each for each in augmentations if each.group == group]
        self._last_actions = [each for each in self._augmentations if isinstance(each, LastAction)]
        self._hidden_ports = _list_ports(hidden_state_spec)
        dtype = torch.get_default_dtype()
        last_action_ports = [Port((each.name,), each.shape, dtype) for each in self._last_actions]
        self.state = [*self._hidden_ports, *last_action_ports]

        self.inputs = _list_ports(specs.observation_spec[group])
        if specs.action_mask_spec is not None and specs.has_action_mask(group):
            mask_spec = specs.action_mask_spec[group, ACTION_MASK]
            self.inputs.append(Port.from_spec(ACTION_MASK, mask_spec))
        module_reads_mask = (group, ACTIVE_MASK) in getattr(module, "in_keys", ())
        if group in specs.intermittent_groups and (self._last_actions or module_reads_mask):
            self.inputs.append(Port((ACTIVE_MASK,), (len(self.agents),), torch.bool))

    def initial_state(self, batch_size: int, device: torch.device | str = "cpu") -> list[Tensor]:
        """Return the state at the start of an episode: zeros for each port in `state`."""
        return [
            torch.zeros(batch_size, *port.shape, dtype=port.dtype, device=device)
            for port in self.state
        ]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Map a tensor for each of `inputs` and `state` to the action and the next state."""
        batch_size, device = tensors[0].shape[0], tensors[0].device
        group_data = TensorDict({}, [batch_size, len(self.agents)])
        for augmentation in self._augmentations:
            value = augmentation.make_initial_value(device)
            group_data[augmentation.name] = value.expand(batch_size, -1, -1)
        for port, tensor in zip([*self.inputs, *self.state], tensors, strict=True):
            group_data[port.path] = tensor
        data = TensorDict({self.group: group_data}, [batch_size])
        if self._hidden_ports:
            hidden = torch.cat([group_data[port.path].flatten(1) for port in self._hidden_ports], 1)
            data["is_init"] = (hidden == 0).all(1, keepdim=True)
        data = self.module(data)
        return (
            data[self.group, "action"],
            *(data["next", self.group, port.path] for port in self._hidden_ports),
            *(last_action.make_next_value(data) for last_action in self._last_actions),
            *([data[self.group, "log_prob"]] if self.returns_log_prob else []),
        )

    def has_log_prob(self) -> bool:
        """Return whether the policy is a distribution, whose actions have a log-probability."""
        modules = self.module.modules()
        return any((self.group, "log_prob") in getattr(m, "out_keys", ()) for m in modules)

    def make_last_actions(
        self, action: Tensor, active: Tensor, state: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return the last entries of the next state, if the `active` agents take `action`."""
        before = state[len(self._hidden_ports) :]
        step = {each.name: value for each, value in zip(self._last_actions, before, strict=True)}
        data = TensorDict({self.group: step | {"action": action, ACTIVE_MASK: active}})
        return [last_action.make_next_value(data) for last_action in self._last_actions]


def _list_ports(specs: Composite) -> list[Port]:
    return [Port.from_spec(key, spec) for key, spec in specs.items(True, True)]
