"""A vector environment that steps a JaxMARL environment with `jax.vmap`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces

from benchmarl.environments.jaxmarl.executables import (
    BatchedFunction,
    compile_for_device,
    compile_with_cache,
)
from benchmarl.environments.vector.actions import ActionCodec
from benchmarl.environments.vector.buffers import Buffers, Fields, Key
from benchmarl.environments.vector.observations import ObservationLeaf
from benchmarl.environments.vector.specs import GroupSpec, VectorEnvSpec
from benchmarl.rng import mix_seeds

GROUP = "agents"
# On a CPU, a batch of more than twice this size is computed in blocks of it. Such batches share
# their compiled code, and an evaluation gets cheaper as its episodes end.
BLOCK_SIZE = 128
# A step whose outputs are smaller than this is fastest on one thread.
MIN_BYTES_FOR_THREADS = 4_000_000

_Carry = tuple[Any, Any]  # One sub-environment's PRNG key and JaxMARL state.
_Outputs = dict[Key, Any]  # One sub-environment's row of the output buffers.


@dataclasses.dataclass(eq=False)
class JaxScenario:
    """A JaxMARL environment, with its compiled and batched reset and step.

    Attributes:
        env: The JaxMARL environment.
        has_action_mask: Whether to read its `get_avail_actions`.
        flatten: Whether to flatten observations into vectors.
        is_truncation: Tells from the state whether an episode that is done only ran out of time.
        compute_infos: Returns the infos to log, from the state and the step's own info, which is
            None after a reset.
        compute_bonus: Returns what to add to the agents' rewards, from the step's own info.
    """

    env: Any
    has_action_mask: bool
    flatten: bool
    is_truncation: Callable[[Any], Any]
    compute_infos: Callable[[Any, Any], dict[str, Any]]
    compute_bonus: Callable[[Any], Any] = lambda _: 0.0

    def compile_reset(self, n_envs: int, device: Any = None) -> BatchedFunction:
        """Return the function `(seeds) -> (*carry, *outputs)` for this many sub-environments.

        With a `device` of JAX's, the function runs there, and its results may be passed on to it.
        """
        seed = jax.ShapeDtypeStruct((), np.int32)
        return self._compile("reset", self._reset, n_envs, device, seed)

    def compile_step(self, n_envs: int, device: Any = None) -> BatchedFunction:
        """Return the function `(*carry, actions) -> (*carry, *outputs)`."""
        actions = jax.ShapeDtypeStruct((len(self.env.agents),), np.int32)
        return self._compile("step", self._step, n_envs, device, self.shapes[0], actions)

    def _compile(
        self, name: str, function: Any, n_envs: int, device: Any, *arguments: Any
    ) -> BatchedFunction:
        """Vmap and compile a function, so that it takes and returns the leaves of its trees."""
        n_bytes = n_envs * sum(x.size * x.dtype.itemsize for x in self.shapes[1].values())
        n_threads = torch.get_num_threads() if n_bytes >= MIN_BYTES_FOR_THREADS else 1
        if (key := (name, n_envs, n_threads, device)) in self._compiled:
            return self._compiled[key]
        leaves, tree = jax.tree.flatten(arguments)

        def on_leaves(*values: Any) -> list[Any]:
            carry, outputs = function(*tree.unflatten(values))
            results = [*jax.tree.leaves(carry), *map(outputs.get, self.spec.list_output_fields())]
            dtypes = [leaf.dtype for leaf in jax.tree.leaves(self.shapes[0])]
            dtypes += [dtype for _, dtype in self.spec.list_output_fields().values()]
            return [each.astype(dtype) for each, dtype in zip(results, dtypes, strict=True)]

        batched = [jax.ShapeDtypeStruct((n_envs, *leaf.shape), leaf.dtype) for leaf in leaves]
        if device is None:
            self._compiled[key] = compile_with_cache(jax.vmap(on_leaves), batched, n_threads)
        else:
            self._compiled[key] = compile_for_device(jax.vmap(on_leaves), batched, device)
        return self._compiled[key]

    @functools.cached_property
    def _compiled(self) -> dict[tuple[str, int, int, Any], BatchedFunction]:
        return {}

    @functools.cached_property
    def shapes(self) -> tuple[_Carry, _Outputs]:
        """The shapes and dtypes of one sub-environment's carry and outputs."""
        return jax.eval_shape(self._reset, np.int32(0))

    @functools.cached_property
    def spec(self) -> VectorEnvSpec:
        """The spec of the vector environment. All agents form one group."""

        def make_leaf(name: str, shape: tuple[int, ...], dtype: Any) -> ObservationLeaf:
            space = spaces.Box(0, 1, shape, dtype)  # The bounds are never checked.
            return ObservationLeaf.from_space((), (name,), space, flatten=False)

        outputs, agents = self.shapes[1], list(self.env.agents)
        observation, state = outputs[GROUP, "observation"], outputs.get(("state",))
        group = GroupSpec(
            GROUP,
            agents,
            leaves=[make_leaf("observation", observation.shape[1:], observation.dtype)],
            actions=ActionCodec(spaces.Discrete(self.env.action_space(agents[0]).n), agents[0]),
            mask_in="observation" if self.has_action_mask else None,
            infos=[key[-1] for key in outputs if key[1:2] == ("info",)],
        )
        return VectorEnvSpec(GROUP, [group], state and make_leaf("state", state.shape, state.dtype))

    def stack_agents(self, values: Any) -> jax.Array:
        """Stack a dict that is keyed by agent into an array of shape `[n_agents, ...]`."""
        return jnp.stack([values[agent] for agent in self.env.agents])

    def _reset(self, seed: Any) -> tuple[_Carry, _Outputs]:
        key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
        observations, state = self.env.reset(reset_key)
        return (key, state), self._make_outputs(observations, state, 0.0, jnp.array(False), None)

    def _step(self, carry: _Carry, actions: Any) -> tuple[_Carry, _Outputs]:
        key, step_key = jax.random.split(carry[0])
        by_agent = dict(zip(self.env.agents, actions, strict=True))
        observations, state, rewards, dones, info = self.env.step_env(step_key, carry[1], by_agent)
        rewards = self.stack_agents(rewards) + self.compute_bonus(info)
        outputs = self._make_outputs(observations, state, rewards, dones["__all__"], info)
        return (key, state), outputs

    def _make_outputs(
        self, observations: Any, state: Any, rewards: Any, done: Any, info: Any
    ) -> _Outputs:
        n_agents, truncated = len(self.env.agents), done & self.is_truncation(state)
        flags = {"done": done, "terminated": done & ~truncated, "truncated": truncated}
        scalars: _Outputs = {(name,): v for name, v in {**flags, "reward": rewards}.items()}
        scalars |= {("info", name): v for name, v in self.compute_infos(state, info).items()}
        stacked = self.stack_agents(observations)
        outputs: _Outputs = {
            **{(name,): flag.reshape(1) for name, flag in flags.items()},
            **{(GROUP, *key): jnp.broadcast_to(v, n_agents)[:, None] for key, v in scalars.items()},
            (GROUP, "observation"): stacked.reshape(n_agents, -1) if self.flatten else stacked,
            (GROUP, "mask"): jnp.ones(n_agents, bool),
        }
        if self.has_action_mask:
            outputs[GROUP, "action_mask"] = self.stack_agents(self.env.get_avail_actions(state))
        if "world_state" in observations:
            outputs["state",] = observations["world_state"]
        return outputs


class JaxVectorEnv:
    """A `VectorEnv` whose snapshot is JaxMARL's own state, so a restore needs no replay.

    A compiled reset costs as much for one sub-environment as for all. Since a start depends only on
    its seed, each call therefore prepares the next episode of every sub-environment.
    """

    lost_attributes: Sequence[str] = ()

    def __init__(self, scenario: JaxScenario, n_envs: int, seed: int):
        self._scenario, self.spec = scenario, scenario.spec
        self.outputs = Buffers(self.spec.list_output_fields(), n_envs)
        self.actions = Buffers(self.spec.list_action_fields(), n_envs)
        leaves = jax.tree.leaves(scenario.shapes[0])
        carry_fields: Fields = {(str(i),): (x.shape, x.dtype) for i, x in enumerate(leaves)}
        self._carry = Buffers(carry_fields, n_envs)
        self._is_running = np.zeros(n_envs, bool)
        # The carry and the outputs at the start of each sub-environment's next episode.
        self._starts = (
            Buffers(carry_fields, n_envs),
            Buffers(self.spec.list_output_fields(), n_envs),
        )
        self._start_seeds = np.zeros(n_envs, np.int32)
        has_blocks = n_envs > 2 * BLOCK_SIZE and jax.default_backend() == "cpu"
        self._block_size = BLOCK_SIZE if has_blocks else n_envs
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed, self._n_resets = seed, np.zeros(len(self._is_running), np.int64)
        self._has_start = np.zeros_like(self._is_running)

    def reset(self, indices: Iterable[int]) -> None:
        rows = np.fromiter(indices, np.intp)
        if not self._has_start[rows].all():
            self._prepare_starts()
        self._copy_starts(rows)
        self._n_resets[rows] += 1
        self._has_start[rows], self._is_running[rows] = False, True

    def _copy_starts(self, rows: np.ndarray) -> None:
        for buffers, starts in zip((self._carry, self.outputs), self._starts, strict=True):
            _view_bytes(buffers)[rows] = _view_bytes(starts)[rows]

    def _prepare_starts(self) -> None:
        for index in np.flatnonzero(~self._has_start).tolist():
            self._start_seeds[index] = mix_seeds(self._seed, index, self._n_resets[index] + 1)
        self._compute_starts()
        self._has_start[:] = True

    def _compute_starts(self) -> None:
        # All rows are computed, so that a row's place in its block, and with it the rounding, does
        # not depend on which starts were prepared before a restore.
        reset = self._scenario.compile_reset(self._block_size)
        self._apply(reset, [self._start_seeds], self._starts, np.arange(len(self._has_start)))

    def step(self) -> None:
        step = self._scenario.compile_step(self._block_size)
        actions = self.actions.arrays[GROUP, "action"].astype(np.int32)
        arguments = [*self._carry.arrays.values(), actions]
        self._apply(step, arguments, (self._carry, self.outputs), np.flatnonzero(self._is_running))
        self._is_running &= ~self.outputs.arrays["done",][:, 0]

    def _apply(
        self,
        function: BatchedFunction,
        arguments: list[np.ndarray],
        targets: Iterable[Buffers],
        rows: np.ndarray,
    ) -> None:
        """Call a compiled reset or step on `rows` of the arguments, and write to `targets`."""
        arrays = [array for buffers in targets for array in buffers.arrays.values()]
        for first in range(0, len(rows), self._block_size):
            block = rows[first : first + self._block_size]
            padded = np.resize(block, self._block_size)
            results = function(*(argument.take(padded, 0) for argument in arguments))
            for array, result in zip(arrays, results, strict=True):
                array[block] = np.asarray(result)[: len(block)]

    def render(self) -> Any:
        raise NotImplementedError("JaxMARL tasks cannot be rendered.")

    def close(self) -> None:
        return

    def snapshot(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "resets": self._n_resets,
            "is_running": self._is_running,
            # The arrays are stored as bytes, because torch lacks some of JAX's dtypes.
            "state": [array.flatten().view(np.uint8) for array in self._carry.arrays.values()],
            "seen": self.outputs.rows.view(np.uint8),
        }

    def restore(self, snapshot: dict[str, Any]) -> bool:
        arrays = self._carry.arrays.values()
        saved = [*snapshot["state"], snapshot["seen"]]
        if [x.nbytes for x in saved] != [x.nbytes for x in (*arrays, self.outputs.rows)]:
            return False
        self.seed(snapshot["seed"])
        self._n_resets, self._is_running = snapshot["resets"].copy(), snapshot["is_running"].copy()
        for array, data in zip(arrays, snapshot["state"], strict=True):
            array[:] = data.view(array.dtype).reshape(array.shape)
        self.outputs.rows.view(np.uint8)[:] = snapshot["seen"]
        return True


def _view_bytes(buffers: Buffers) -> np.ndarray:
    """Return the memory, shaped [n_envs, bytes]. NumPy would copy a row field by field."""
    return buffers.rows.view(np.uint8).reshape(len(buffers.rows), -1)
