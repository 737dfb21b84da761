"""Compiled steps around a simulator that cannot be traced, such as a PettingZoo environment.

A step is two graphs: the policy before the simulator, and the environment's transforms after it.
Each PyTorch call between them costs as much as a whole graph, so a step's tensors are packed into
one tensor for each dtype. A third graph has the transforms that follow the reset of some
environments, which in a large batch comes after nearly every step.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import unravel_key
from torch import Tensor, nn
from torchrl.envs import InitTracker, RewardSum, TensorDictPrimer, TransformedEnv, exploration_type

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_function import CompiledFunction
from benchmarl.compilation.ir.graph import SideEffect
from benchmarl.compilation.trace.observer import dry_run
from benchmarl.environments.transforms import ObservationAugmentation
from benchmarl.tensordict_utils import (
    FlatTensors,
    Minibatch,
    Unflattener,
    flatten_tensors,
    unflatten_tensors,
)
from benchmarl.torch_internals import copy_tensors

# These transforms neither change an action nor step the simulator themselves.
_PASSIVE_TRANSFORMS = (RewardSum, InitTracker, TensorDictPrimer, ObservationAugmentation)
# If one environment's step is larger than this, compiling takes long, and Python's overhead is
# small beside the model anyway.
MAX_STEP_BYTES = 20_000

# One tensor shaped [envs, size] for each dtype, under the keys and shapes of what it contains.
_PackedTensors = dict[tuple[tuple[NestedKey, tuple[int, ...]], ...], Tensor]


class HostStepper:
    """Alternates between the compiled policy, the simulator, and the compiled transforms.

    Args:
        env: A transformed `VectorEnvWrapper`.
        policy: A module that contains all that `act` reads.
        act: Returns a step's input with the actions added.
        step_env: Steps `env` with the result of `act`, and returns the step and the next input.
        compiler: Compiles both graphs.
    """

    def __init__(
        self,
        env: TransformedEnv,
        policy: nn.Module,
        act: Callable[[TensorDictBase], TensorDictBase],
        step_env: Callable[[TensorDictBase], tuple[TensorDictBase, TensorDictBase]],
        compiler: Compiler,
    ):
        def before_simulator(current: TensorDictBase) -> tuple[FlatTensors, _PackedTensors]:
            return flatten_tensors(act(current)), {}

        def after_simulator(with_actions: TensorDictBase) -> tuple[FlatTensors, _PackedTensors]:
            step, next_input = map(flatten_tensors, step_env(with_actions))
            return next_input, _pack(step)

        self._env, self._compiler = env, compiler
        self._before_simulator = _CompiledHalfStep(
            before_simulator, lambda: ([policy, exploration_type()], []), env, compiler
        )
        guarded = [env.transform], [env, env.base_env]
        self._after_simulator = _CompiledHalfStep(
            after_simulator, lambda: guarded, env, compiler, env.base_env.outputs
        )
        self._buffer: _PackedTensors = {}  # The steps since `begin`, shaped [time, envs, size].
        self._n_buffered = 0
        self._build_input = Unflattener(env)

    def begin(self) -> None:
        """Release the buffer, check the guards, and turn eager if compiling would gain nothing."""
        self._n_buffered = 0
        if not self._compiler.active:
            return
        self._before_simulator.check_guards()
        self._after_simulator.check_guards()
        if others := [t for t in self._env.transform if not isinstance(t, _PASSIVE_TRANSFORMS)]:
            self._compiler.fall_back_to_eager(
                f"{type(others[0]).__name__} may change how the simulator steps"
            )
        elif self._env.base_env.vector_env.outputs.rows.itemsize > MAX_STEP_BYTES:
            self._compiler.fall_back_to_eager(
                "its observations are so large that little would be gained"
            )

    def run(
        self, current: TensorDictBase, max_steps: int, resetter: HostResetter | None = None
    ) -> tuple[FlatTensors, TensorDictBase]:
        """Take up to `max_steps` steps, and stop early when an episode ends.

        With a `resetter`, the steps go on unless all episodes end at once. The last step is never
        followed by its reset.

        Returns:
            The steps, shaped [envs, time, ...], and the next step's input. The steps are valid
            until `begin`.
        """
        base_env, next_input = self._env.base_env, flatten_tensors(current)
        # This is a view, which each step overwrites.
        done = base_env.vector_env.outputs.arrays["done",][:, 0]
        n_done_before = np.count_nonzero(done)  # Evaluation does not reset its environments.
        for n_steps in range(1, max_steps + 1):
            with_actions, _ = self._before_simulator.run(next_input)
            base_env.step_vector_env(with_actions)
            next_input, packed_step = self._after_simulator.run(with_actions)
            if n_steps == 1:
                free = self._find_free_space(packed_step, max_steps)
            copy_tensors([each[n_steps - 1] for each in free.values()], [*packed_step.values()])
            n_done = np.count_nonzero(done)
            if n_done == len(done) or n_steps == max_steps:
                break
            if n_done > n_done_before:
                if resetter is None or not resetter.compiler.active:
                    break
                next_input = resetter.run(next_input)
        self._n_buffered += n_steps
        steps = {layout: each[:n_steps].transpose(0, 1) for layout, each in free.items()}
        next_input = {key: tensor.clone() for key, tensor in next_input.items()}
        return _unpack(steps), self._build_input(next_input)

    def _find_free_space(self, step: _PackedTensors, n_steps: int) -> _PackedTensors:
        """Return the buffer's unused part, which has room for `n_steps` steps like `step`."""
        is_alike = [*self._buffer] == [*step]
        if not is_alike or len(next(iter(self._buffer.values()))) < self._n_buffered + n_steps:
            self._buffer = {key: t.new_empty(n_steps, *t.shape) for key, t in step.items()}
            self._n_buffered = 0
        return {layout: each[self._n_buffered :] for layout, each in self._buffer.items()}


class HostResetter:
    """Resets some environments: the simulator first, and then the transforms, compiled.

    Args:
        env: A transformed `VectorEnvWrapper`.
        compiler: Compiles what TorchRL's `maybe_reset` does around the simulator's reset.
    """

    def __init__(self, env: TransformedEnv, compiler: Compiler):
        def after_simulator(current: TensorDictBase) -> tuple[FlatTensors, _PackedTensors]:
            return flatten_tensors(env.maybe_reset(current)), {}

        self.compiler = compiler
        self._vector_env = env.base_env.vector_env
        guarded = [env.transform], [env, env.base_env]
        self._after_simulator = _CompiledHalfStep(
            after_simulator, lambda: guarded, env, compiler, env.base_env.outputs
        )

    def begin(self) -> None:
        """Check the guards."""
        self._after_simulator.check_guards()

    def run(self, inputs: FlatTensors) -> FlatTensors:
        """Reset the environments that are done. The next call overwrites the returned input."""
        self._vector_env.reset(np.flatnonzero(self._vector_env.outputs.arrays["done",]).tolist())
        return self._after_simulator.run(inputs)[0]


class _CompiledHalfStep:
    """The part of a step or reset before or after the simulator, compiled for each set of keys.

    For the part after the simulator, `simulator_output` is the TensorDict that the simulator
    writes into. It is a further input of the graph, and stands in for the simulator in a trace.
    """

    is_mixed_precision = False

    def __init__(
        self,
        function: Callable[[TensorDictBase], tuple[FlatTensors, _PackedTensors]],
        guarded_objects: Callable[[], tuple[list[Any], list[Any]]],
        env: TransformedEnv,
        compiler: Compiler,
        simulator_output: TensorDictBase | None = None,
    ):
        self.guarded_objects = guarded_objects
        self._function, self._env, self._compiler = function, env, compiler
        self._simulator_output = simulator_output
        # For each set of input keys: the compiled function, and the order in which it takes them.
        self._compiled: dict[frozenset, tuple[CompiledFunction, list[NestedKey]]] = {}
        self._simulator_tensors = [*flatten_tensors(self._make_sample({})).values()]

    def check_guards(self) -> None:
        for compiled, _ in self._compiled.values():
            compiled.check_guards()

    def run(self, inputs: FlatTensors) -> tuple[FlatTensors, _PackedTensors]:
        """Call the function. The next call overwrites the results."""
        if (keys := frozenset(inputs)) not in self._compiled:
            sample = self._make_sample(inputs)
            if self._simulator_output is not None:
                # TorchRL fills caches in its first step, which a trace would take for side effects.
                with contextlib.suppress(SideEffect), dry_run(*self.guarded_objects()) as observer:
                    observer.run(self, sample.clone())
            order = [unravel_key(key[1:]) for key in flatten_tensors(sample.select("given"))]
            self._compiled[keys] = CompiledFunction(self, self._compiler), order
        compiled, order = self._compiled[keys]
        return compiled.call_on_columns(
            [*map(inputs.__getitem__, order), *self._simulator_tensors],
            lambda: Minibatch(self._make_sample(inputs), torch.arange(self._env.batch_size[0])),
        )

    def _make_sample(self, inputs: FlatTensors) -> TensorDictBase:
        # `run` relies on "given" sorting before "outcome".
        sample = TensorDict(
            given=unflatten_tensors(inputs, self._env), batch_size=self._env.batch_size
        )
        if self._simulator_output is not None:
            sample.set("outcome", self._simulator_output)
        return sample

    def __call__(self, sample: TensorDictBase) -> tuple[FlatTensors, _PackedTensors]:
        if self._simulator_output is None:
            return self._function(sample["given"].copy())
        with self._env.base_env.stub_simulator(sample["outcome"].to(self._env.device)):
            return self._function(sample["given"].copy())

    def tensors_to_verify(self, result: tuple[FlatTensors, _PackedTensors]) -> list[Tensor]:
        tensors, packed = result
        return [tensor.float() for tensor in (*tensors.values(), *_unpack(packed).values())]


def _pack(tensors: FlatTensors) -> _PackedTensors:
    """Flatten tensors shaped [envs, ...], and concatenate those that share a dtype."""
    by_dtype: dict[torch.dtype, FlatTensors] = {}
    for key, tensor in tensors.items():
        by_dtype.setdefault(tensor.dtype, {})[key] = tensor
    packed = {}
    for members in by_dtype.values():
        layout = tuple((key, tuple(tensor.shape[1:])) for key, tensor in members.items())
        packed[layout] = torch.cat([t.reshape(len(t), -1) for t in members.values()], -1)
    return packed


def _unpack(packed: _PackedTensors) -> FlatTensors:
    """Undo `_pack`. The packed tensors may have gained batch dimensions."""
    tensors = {}
    for layout, concatenated in packed.items():
        parts = concatenated.split([math.prod(shape) for _, shape in layout], -1)
        for (key, shape), part in zip(layout, parts, strict=True):
            tensors[key] = part.reshape(*concatenated.shape[:-1], *shape)
    return tensors
