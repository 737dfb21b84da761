"""Stepping JaxMARL on the device on which the policy acts, without moving its arrays to the host.

JAX holds the state, and DLPack passes the actions and the outputs between the two libraries. Only
the done flags reach the host, which decides on resets. A checkpoint has the same form as that of
`JaxVectorEnv`, so either class continues from the other's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from benchmarl.environments.jaxmarl.vector_env import GROUP, JaxScenario, JaxVectorEnv
from benchmarl.environments.vector.buffers import Key
from benchmarl.environments.vector.torchrl_env import VectorEnvWrapper
from benchmarl.torch_internals import copy_tensors


def find_jax_gpu(device: torch.device) -> Any:
    """Return JAX's device for the GPU that torch calls `device`, or None if JAX has none."""
    if device.type != "cuda" or jax.default_backend() != "gpu":
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    return next((each for each in jax.local_devices() if each.local_hardware_id == index), None)


class JaxDeviceEnv(JaxVectorEnv):
    """A `JaxVectorEnv` that reads and writes tensors on a device, in place of its NumPy buffers.

    Between snapshots, only "done" is up to date in `outputs`.

    Args:
        scenario: The JaxMARL environment.
        n_envs: The number of sub-environments.
        seed: The seed from which those of the episodes are derived.
        device: The device, as torch names it.
        jax_device: The same device, as JAX names it.

    Attributes:
        action_tensors: The actions of the next step, which the caller fills.
        output_tensors: The outputs. Each step and reset overwrites them.
    """

    def __init__(
        self, scenario: JaxScenario, n_envs: int, seed: int, device: torch.device, jax_device: Any
    ):
        super().__init__(scenario, n_envs, seed)
        self._n_envs, self._jax_device = n_envs, jax_device
        self.action_tensors, self.output_tensors = (
            {key: torch.from_numpy(array.copy()).to(device) for key, array in each.arrays.items()}
            for each in (self.actions, self.outputs)
        )
        # These two are lists of the carry's arrays, followed by the outputs.
        self._arrays = self._upload()
        self._start_arrays = self._arrays

    def _compute_starts(self) -> None:
        reset = self._scenario.compile_reset(self._n_envs, self._jax_device)
        self._start_arrays = reset(self._start_seeds.copy())

    def _copy_starts(self, rows: np.ndarray) -> None:
        is_reset = np.zeros(self._n_envs, bool)
        is_reset[rows] = True
        self._replace_rows(is_reset, self._start_arrays)

    def step(self) -> None:
        step = self._scenario.compile_step(self._n_envs, self._jax_device)
        # JAX takes its arrays to be immutable, so it gets a copy. DLPack makes each library's
        # stream wait for the other's.
        actions = self.action_tensors[GROUP, "action"].to(torch.int32, copy=True)
        with torch.cuda.device_of(actions):  # Torch exports only from its current GPU.
            arguments = *self._arrays[: len(self._carry.arrays)], jax.dlpack.from_dlpack(actions)
        self._replace_rows(self._is_running.copy(), step(*arguments))
        self._is_running &= ~self.outputs.arrays["done",][:, 0]

    def _replace_rows(self, mask: np.ndarray, arrays: Sequence[Any]) -> None:
        self._arrays = arrays if mask.all() else _select_rows(mask, arrays, self._arrays)
        self._write_outputs()

    def _write_outputs(self) -> None:
        outputs = [torch.from_dlpack(array) for array in self._arrays[len(self._carry.arrays) :]]
        copy_tensors([*self.output_tensors.values()], outputs)
        # This waits for the copies, so JAX cannot reuse memory that torch has yet to read.
        self.outputs.arrays["done",][:] = self.output_tensors["done",].cpu().numpy()

    def _list_host_arrays(self) -> list[np.ndarray]:
        return [*self._carry.arrays.values(), *self.outputs.arrays.values()]

    def _upload(self) -> Sequence[Any]:
        return jax.device_put([each.copy() for each in self._list_host_arrays()], self._jax_device)

    def snapshot(self) -> dict[str, Any]:
        for target, array in zip(self._list_host_arrays(), self._arrays, strict=True):
            target[:] = np.asarray(array)
        return super().snapshot()

    def restore(self, snapshot: dict[str, Any]) -> bool:
        if is_restored := super().restore(snapshot):
            self._arrays = self._upload()
            self._write_outputs()
        return is_restored


class JaxDeviceWrapper(VectorEnvWrapper):
    """The TorchRL environment around a `JaxDeviceEnv`."""

    vector_env: JaxDeviceEnv

    def _get_buffers(self) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        return self.vector_env.action_tensors, self.vector_env.output_tensors


@jax.jit
def _select_rows(mask: Any, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Take the rows of `mask` from each array of `chosen`, and the rest from `others`."""
    pairs = zip(chosen, others, strict=True)
    return [jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs]
