"""The rollout loop: stepping a policy in a simulator, compiled where possible and else eagerly.

Collection and evaluation both iterate over a `Rollout`. A step is defined once, in
`Stepper.step_function`, and the compiled path is a trace of that function.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, exploration_type

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_loop import VERIFICATION_STEPS, CompiledLoop
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.simulator import Simulator, TensorSimulator
from benchmarl.environments.vector.simulator import VectorSimulator
from benchmarl.rng import local_seed
from benchmarl.rollout.host_stepper import HostStepper
from benchmarl.rollout.non_finite import REFUSALS, FailedStepError, explain_failed_step
from benchmarl.rollout.resetter import Resetter, find_finished
from benchmarl.tensordict_utils import (
    FlatTensors,
    flatten_tensors,
    replace_tensors,
    unflatten_tensors,
)

TensorDictFunction = Callable[[TensorDictBase], TensorDictBase]


class Rollout:
    """Takes `n_steps` steps in all environments, and yields them in chunks.

    A chunk is either one eager step, or compiled steps up to the first end of an episode. When a
    chunk is yielded, the simulator is in the state after its last step, and is not yet reset. With
    a `Resetter`, however, a chunk goes on through all resets that are compiled.

    Args:
        stepper: The policy and the simulator.
        current: The input of the first step, shaped [envs].
        n_steps: The number of steps to take in each environment.
        reset: Resets the environments that are done, and returns the next step's input. With None,
            they are stepped past their end.
        buffer_steps: The number of compiled steps after which their output buffer is reused. By
            default it holds the whole rollout.

    Attributes:
        current: The input of the next step.
        single_step: While this is true, every chunk has one step, as recording a video requires.
    """

    def __init__(
        self,
        stepper: Stepper,
        current: TensorDictBase,
        n_steps: int,
        *,
        reset: Resetter | TensorDictFunction | None,
        buffer_steps: int | None = None,
    ):
        self.current = current
        self.single_step = False
        self._stepper = stepper
        self._n_steps = n_steps
        self._reset = reset
        self._buffer_steps = buffer_steps or n_steps

    def __iter__(self) -> Iterator[CompiledChunk | EagerChunk]:
        stepper = self._stepper
        resetter = self._reset if isinstance(self._reset, Resetter) else None
        steps_left, buffer_left = self._n_steps, 0
        while steps_left:
            if not buffer_left:
                stepper.begin()
                buffer_left = self._buffer_steps
            max_steps = 1 if self.single_step else min(steps_left, buffer_left)

            chunk: CompiledChunk | EagerChunk
            if compiled := stepper.step_compiled(self.current, max_steps, resetter):
                tensors, self.current = compiled
                chunk = CompiledChunk(tensors, stepper.simulator.env)
                buffer_left -= chunk.n_steps
            else:
                step, self.current = stepper.step_eagerly(self.current)
                chunk = EagerChunk(step)
            steps_left -= chunk.n_steps
            yield chunk

            is_reset = compiled and resetter is not None and stepper.has_handled_last_step
            if self._reset is not None and not is_reset:
                self.current = self._reset(self.current)


class CompiledChunk:
    """Consecutive compiled steps, which lie in the compiled loop's output buffer."""

    def __init__(self, tensors: FlatTensors, env: EnvBase):
        self.n_steps = tensors["next", "done"].shape[1]
        self._tensors, self._env = tensors, env

    def to_tensors(self) -> FlatTensors:
        """Return views shaped [envs, time, ...], which are valid until the buffer is reused."""
        return self._tensors

    def to_steps(self) -> Sequence[TensorDictBase]:
        """Return a copy of each step, shaped [envs]."""
        copies = {key: tensor.clone() for key, tensor in self._tensors.items()}
        return unflatten_tensors(copies, self._env, self.n_steps).unbind(1)


class EagerChunk:
    """One eager step, with the interface of a `CompiledChunk`."""

    n_steps = 1

    def __init__(self, step: TensorDictBase):
        self._step = step

    def to_tensors(self) -> FlatTensors:
        """Return the step's tensors, shaped [envs, 1, ...]."""
        return {key: tensor.unsqueeze(1) for key, tensor in flatten_tensors(self._step).items()}

    def to_steps(self) -> Sequence[TensorDictBase]:
        """Return the step, shaped [envs], in a list."""
        return [self._step]


class Stepper:
    """Steps a policy in a simulator, in the fastest way that the simulator allows.

    If the simulator is written in PyTorch, the whole step is compiled; after a graph break, its
    physics alone may still be. If it runs on NumPy arrays, the code before and after it is
    compiled (`HostStepper`). Any other environment is stepped eagerly.

    Args:
        simulator: The environments.
        policy: A module that contains all that `act` reads. Compiled steps are guarded on it.
        act: Returns a step's input with the actions added.
        compiler: Compiles the step, and keeps the record of graph breaks.
        postprocess: Is applied to each step that is returned, but not to the next step's input.
        waits_for_all: Whether "done" stays set in the inputs of an environment that is stepped
            past its end, and compiled steps go on until it is set for all.
    """

    def __init__(
        self,
        simulator: Simulator,
        policy: nn.Module,
        act: TensorDictFunction,
        compiler: Compiler,
        postprocess: TensorDictFunction | None = None,
        *,
        waits_for_all: bool = False,
    ):
        self.simulator = simulator
        self.compiler, self._policy = compiler, policy
        self.agent_names = getattr(simulator.env, "group_map", None)  # By group, for messages.
        self.physics_compiler = compiler.for_part(f"{compiler.part}'s physics")
        self._act, self._postprocess, self._waits_for_all = act, postprocess, waits_for_all
        self._compiled_loop: CompiledLoop | None = None
        self._host_stepper: HostStepper | None = None
        self._compiled_physics = None
        # The latest compiled steps, shaped [time, envs, ...] and [envs, time, ...].
        self._time_major: FlatTensors = {}
        self._env_major: FlatTensors = {}
        if isinstance(simulator, VectorSimulator):
            self._host_stepper = HostStepper(simulator.env, policy, act, self._step_env, compiler)
        if isinstance(simulator, TensorSimulator):
            self._loop_body = _StepLoopBody(simulator, policy, self.step_function, waits_for_all)
            self._compiled_loop = CompiledLoop(self._loop_body, compiler)
            self._compiled_physics = simulator.compiled_physics(self.physics_compiler)

    def step_function(self, current: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Act and step once. Return the step and the next step's input, both shaped [envs]."""
        return self._step_env(self._act(current))

    def _step_env(self, with_actions: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        env = self.simulator.env
        was_done = with_actions["done"] if self._waits_for_all else None
        step = env.step(with_actions)
        returned = step if self._postprocess is None else self._postprocess(step)
        next_input = env.step_mdp(step)
        if was_done is not None:
            next_input.set("done", next_input["done"] | was_done)
        return returned, next_input

    def begin(self) -> None:
        """Check the guards and release the output buffer, so earlier compiled steps are invalid."""
        if self._compiled_loop is not None:
            self._compiled_loop.begin()
        elif self._host_stepper is not None:
            self._host_stepper.begin()
        elif self.compiler.active:
            self.compiler.fall_back_to_eager("a TorchRL environment of your own is not traced")

    def step_compiled(
        self, current: TensorDictBase, max_steps: int, resetter: Resetter | None = None
    ) -> tuple[FlatTensors, TensorDictBase] | None:
        """Take up to `max_steps` compiled steps, and stop early when any episode ends.

        With a `resetter`, the steps go on if it can make the reset inside the compiled loop.

        Returns:
            The steps, shaped [envs, time, ...], and the next step's input. None means that no step
            was taken, and that the caller has to take an eager one.
        """
        if not self.compiler.active:
            return None
        if self._host_stepper is not None:
            host_resetter = None if resetter is None else resetter.host
            with self._explain_failure(current):
                return self._host_stepper.run(current, max_steps, host_resetter)
        if self._compiled_loop is None:
            return None
        self._loop_body.template = current
        resets = None if resetter is None else resetter.compiled
        try:
            result = self._compiled_loop.run(flatten_tensors(current), max_steps, resets)
        except REFUSALS:
            self._look_ahead_for_nan(current)
            raise
        if result is None:
            return None
        time_major, next_input = result
        # The loop returns the same dict for as long as it fills the same memory.
        if time_major is not self._time_major:
            self._time_major = time_major
            self._env_major = {key: tensor.transpose(0, 1) for key, tensor in time_major.items()}
        return dict(self._env_major), replace_tensors(current, next_input)

    def step_eagerly(self, current: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Call `step_function`. After a graph break, the physics within it may run compiled."""
        physics = None
        if self._has_graph_break and self.physics_compiler.active:
            physics = self._compiled_physics
        replay = self._compiled_loop and self._compiled_loop.replay_failed_step
        with self._explain_failure(current), (physics or replay or contextlib.nullcontext)():
            return self.step_function(current)

    def _look_ahead_for_nan(self, current: TensorDictBase) -> None:
        """Raise `FailedStepError` if one of the next eager steps does.

        A graph is verified on steps that are then undone, so a NaN may first be met in those.
        """
        chunks: list[FlatTensors] = []
        with self._loop_body.rollback_on_exit(), local_seed(), contextlib.suppress(*REFUSALS):
            try:
                for _ in range(VERIFICATION_STEPS + 1):
                    with self._explain_failure(current):
                        step, current = self.step_function(current)
                    chunks.append(EagerChunk(step).to_tensors())
                    current = self.simulator.env.maybe_reset(current)
            except FailedStepError as error:
                error.chunks[:0] = chunks
                raise

    def _explain_failure(self, current: TensorDictBase) -> contextlib.AbstractContextManager:
        return explain_failed_step(
            self.compiler.part, current, self._policy, self._act, self.agent_names
        )

    @property
    def has_handled_last_step(self) -> bool:
        """Whether the last compiled step has ended no episode, or was followed by its reset."""
        return self._compiled_loop is not None and not self._compiled_loop.has_stopped

    @property
    def traces_the_simulator(self) -> bool:
        """Whether a compiled step includes the simulator, and not only the code around it."""
        return self._compiled_loop is not None

    @property
    def _has_graph_break(self) -> bool:
        return self.compiler.graph_break_reason is not None and not self.compiler.was_unavailable

    def report(self) -> list[str]:
        """Return lines that say what has run compiled, and why the rest has not."""
        lines = [self.compiler.report()]
        if self._has_graph_break and self._compiled_physics and self.physics_compiler.enabled:
            lines.append(self.physics_compiler.report())
        return lines

    def state_dict(self) -> dict[str, Any]:
        return {
            "compiler": self.compiler.state_dict(),
            "physics": self.physics_compiler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.compiler.load_state_dict(state["compiler"])
        self.physics_compiler.load_state_dict(state["physics"])


class _StepLoopBody:
    """Adapts a step function to `CompiledLoop`, which passes flat dicts of tensors."""

    template: TensorDictBase  # Has the nested structure of a step's input.

    def __init__(
        self,
        simulator: TensorSimulator,
        policy: nn.Module,
        step_function: Callable[[TensorDictBase], tuple[TensorDictBase, TensorDictBase]],
        waits_for_all: bool,
    ):
        self.batch_size = simulator.env.batch_size.numel()
        self._simulator, self._policy, self._step_function = simulator, policy, step_function
        self._done_keys, self._waits_for_all = list(simulator.env.done_keys), waits_for_all

    def objects(self) -> ObjectGraph:
        return self._simulator.objects()

    def step(self, inputs: FlatTensors) -> tuple[FlatTensors, FlatTensors, Tensor]:
        """Return the step, the next input, and whether to stop because episodes have ended."""
        step, next_input = self._step_function(replace_tensors(self.template, inputs))
        self.template = next_input
        inputs = flatten_tensors(next_input)
        finished = find_finished(inputs, self._done_keys)
        should_stop = finished.all() if self._waits_for_all else finished.any()
        return flatten_tensors(step), inputs, should_stop

    def reset_after_stop(self, inputs: FlatTensors) -> FlatTensors:
        self.template = self._simulator.env.maybe_reset(replace_tensors(self.template, inputs))
        return flatten_tensors(self.template)

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        env = self._simulator.env
        return [self._policy, env.transform, exploration_type()], [env]

    def patch_for_tracing(self, tracer: Tracer) -> contextlib.AbstractContextManager:
        return self._simulator.patch_for_tracing(tracer)

    @contextlib.contextmanager
    def rollback_on_exit(self) -> Iterator[None]:
        template = self.template
        try:
            with self._simulator.rollback_on_exit():
                yield
        finally:
            self.template = template
