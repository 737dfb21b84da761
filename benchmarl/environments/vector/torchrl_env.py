"""A vector environment as one batched TorchRL environment."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vector.buffers import Key
from benchmarl.environments.vector.specs import DONE_KEYS
from benchmarl.environments.vector.vector_env import VectorEnv
from benchmarl.utils import DEVICE_TYPING


class VectorEnvWrapper(EnvBase):
    """A TorchRL environment of batch size `[n_envs]` around a `VectorEnv`.

    Each group has a boolean "mask" of shape `[n_envs, n_agents]`, which is true for the agents
    that act. The agents' own done flags are declared as observations, because TorchRL would
    otherwise reset on them, and only the root's "done" ends an episode.

    Attributes:
        vector_env: The wrapped vector environment.
        env_spec: Its spec.
        group_map: The names of the agents in each group.
        outputs: A TensorDict that shares memory with its output buffers, so each step changes it.
    """

    def __init__(self, vector_env: VectorEnv, device: DEVICE_TYPING = "cpu"):
        super().__init__(device=device, batch_size=[len(vector_env.outputs.rows)])
        self.vector_env, self.env_spec = vector_env, vector_env.spec
        self.group_map = {g.name: list(map(str, g.agents)) for g in self.env_spec.groups}
        self._actions, outputs = self._get_buffers()
        self.outputs = TensorDict({}, self.batch_size)
        for name, agents in self.group_map.items():
            self.outputs[name] = TensorDict({}, [*self.batch_size, len(agents)])
        self.outputs.update(outputs)
        self._stubbed_outputs: list[TensorDictBase] = []
        self._make_specs()
        self.is_closed = False

    def _get_buffers(self) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        """Return the tensors that the vector environment reads actions from, and writes to."""
        actions, outputs = self.vector_env.actions.arrays, self.vector_env.outputs.arrays
        return (
            {key: torch.from_numpy(array) for key, array in actions.items()},
            {key: torch.from_numpy(array) for key, array in outputs.items()},
        )

    def _make_specs(self) -> None:
        outputs, device = self.outputs, self.device
        reward_keys = [(group, "reward") for group in self.group_map]
        self.full_observation_spec = infer_spec(outputs.exclude(*reward_keys, *DONE_KEYS), device)
        self.full_reward_spec = infer_spec(outputs.select(*reward_keys), device)
        self.full_done_spec = infer_spec(outputs.select(*DONE_KEYS), device)
        actions = Composite(shape=self.batch_size, device=device)
        for group in self.env_spec.groups:
            shape = outputs[group.name].shape
            spec = make_action_spec(group.actions).to(device).expand(*shape, *group.actions.shape)
            actions[group.name] = Composite(action=spec, shape=shape, device=device)
        self.full_action_spec = actions

    def step_vector_env(self, actions: Mapping[NestedKey, Tensor] | TensorDictBase) -> None:
        """Step the sub-environments without going through TorchRL. The result is in `outputs`."""
        for key, buffer in self._actions.items():
            buffer.copy_(actions[key].detach())
        self.vector_env.step()

    @contextlib.contextmanager
    def stub_simulator(self, outputs: TensorDictBase) -> Iterator[None]:
        """Inside the context, a step or reset returns `outputs`, and leaves the simulator alone.

        This lets the tracer record the transforms that follow a call that it cannot trace.
        """
        self._stubbed_outputs.append(outputs)
        try:
            yield
        finally:
            self._stubbed_outputs.pop()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._stubbed_outputs:
            return self._stubbed_outputs[-1].copy()
        self.step_vector_env(tensordict)
        return self._copy_outputs()

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        if self._stubbed_outputs:
            return self._stubbed_outputs[-1].copy().exclude(*self.reward_keys)
        mask = None if tensordict is None else tensordict.get("_reset", None)
        n_envs = self.batch_size[0]
        self.vector_env.reset(range(n_envs) if mask is None else mask.nonzero()[:, 0].tolist())
        return self._copy_outputs().exclude(*self.reward_keys)

    def _copy_outputs(self) -> TensorDictBase:
        def copy(leaf: Tensor) -> Tensor:
            return leaf.to(self.device, copy=True, memory_format=torch.contiguous_format)

        return self.outputs.apply(copy, device=self.device)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write random actions that the action masks in `tensordict` allow."""
        tensordict = super().rand_action(tensordict)
        for group in self.env_spec.groups:
            if (is_legal := tensordict.get((group.name, "action_mask"), None)) is None:
                continue
            scores = torch.where(is_legal, torch.rand(is_legal.shape, device=is_legal.device), -1)
            if group.actions.is_index:
                tensordict[group.name, "action"] = scores.argmax(-1)
            else:
                for i, component in enumerate(scores.split(group.actions.choices, -1)):
                    tensordict[group.name, "action"][..., i] = component.argmax(-1)
        return tensordict

    def _set_seed(self, seed: int | None) -> None:
        self.vector_env.seed(seed or 0)

    def render(self, **_: Any) -> Any:
        """Return an RGB image of the first sub-environment."""
        return self.vector_env.render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.vector_env.close()
        super().close(raise_if_closed=raise_if_closed)


def infer_spec(data: Any, device: torch.device) -> TensorSpec:
    """Return a spec with the shapes and dtypes of a tensor or a TensorDict."""
    if isinstance(data, TensorDictBase):
        parts = {key: infer_spec(value, device) for key, value in data.items()}
        return Composite(parts, shape=data.shape, device=device)
    if data.dtype == torch.bool:
        return Categorical(2, data.shape, dtype=torch.bool, device=device)
    return Unbounded(data.shape, dtype=data.dtype, device=device)


def make_action_spec(codec: ActionCodec) -> TensorSpec:
    """Return the spec of one agent's action."""
    if codec.is_index:
        return Categorical(codec.n_combinations)
    if np.isfinite(codec.high - codec.low).all():
        return Bounded(torch.tensor(codec.low), torch.tensor(codec.high), codec.shape)
    return Unbounded(codec.shape)
