"""Resetting the environments whose episode has ended, compiled where possible and else eagerly."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_reset import CompiledResets
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.simulator import Simulator, TensorSimulator
from benchmarl.environments.vector.simulator import VectorSimulator
from benchmarl.rollout.host_stepper import HostResetter
from benchmarl.tensordict_utils import (
    FlatTensors,
    Unflattener,
    flatten_tensors,
    unflatten_tensors,
)
from benchmarl.torchrl_internals import skip_needless_done_check

# A reset is compiled when it is first needed, or else in the first batch after the run's first that
# reaches this step. So a run starts quickly, and does not pause much later.
STEPS_BEFORE_COMPILING_AHEAD = 32


class Resetter:
    """Does what TorchRL's `maybe_reset` does. Resets are compiled as long as the steps are.

    Args:
        simulator: The environments.
        step_compiler: Compiles the steps between the resets.

    Attributes:
        host: For a vector environment, the resets that a `HostStepper` can make without stopping.
    """

    def __init__(self, simulator: Simulator, step_compiler: Compiler):
        self._env, self._step_compiler = simulator.env, step_compiler
        self._compilers: dict[str, Compiler] = {}
        self._compiled: CompiledResets | None = None
        self.host: HostResetter | None = None
        self._build_input = Unflattener(simulator.env)
        if isinstance(simulator, TensorSimulator):
            # An eager reset costs little in most runs, so it is left for the report to mention.
            self._compilers = {
                case: step_compiler.for_part(f"Resets of {case} environments", is_quiet=True)
                for case in ("all", "some")
            }
            self._body = _ResetBody(simulator)
            self._compiled = CompiledResets(self._body, *self._compilers.values())
        elif isinstance(simulator, VectorSimulator):
            compiler = step_compiler.for_part("Resets of some environments", is_quiet=True)
            self._compilers, self.host = {"some": compiler}, HostResetter(simulator.env, compiler)

    @property
    def compiled(self) -> CompiledResets | None:
        """The compiled resets, which a `CompiledLoop` can make without stopping."""
        return self._compiled if self._step_compiler.active else None

    def begin(self, current: TensorDictBase, n_steps: int) -> None:
        """Start a batch whose first step has the input `current`.

        `n_steps` is the number of its steps that a reset may follow. With 0, no reset is compiled
        before it is needed.
        """
        if self.host is not None:
            self.host.begin()
        if (compiled := self.compiled) is None:
            return
        compiled.begin()
        taken = self._step_compiler.calls
        if not (taken and n_steps) or taken + n_steps < STEPS_BEFORE_COMPILING_AHEAD:
            return
        may_be_partial = self._body.batch_size > 1 and self._body.resets.may_end_early
        for case, compiler in self._compilers.items():
            is_new = compiler.active and not compiler.extra_state
            if is_new and (case == "all" or may_be_partial):
                compiled.compile_ahead(flatten_tensors(current), is_partial=case == "some")

    def __call__(self, current: TensorDictBase) -> TensorDictBase:
        """Reset the environments whose episode is done, and return the next step's input."""
        if (compiled := self.compiled) is None:
            return self._env.maybe_reset(current)
        inputs = flatten_tensors(current)
        if not self._body.find_finished(inputs).any():
            return current
        return self._build_input(compiled.run(inputs))

    def report(self) -> list[str]:
        """Return a line for each kind of reset that the run has tried to compile."""
        compilers = self._compilers.values() if self._step_compiler.active else ()
        return [compiler.report() for compiler in compilers if compiler.has_run]

    def state_dict(self) -> dict[str, Any]:
        return {case: compiler.state_dict() for case, compiler in self._compilers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for case, compiler in self._compilers.items():
            compiler.load_state_dict(state.get(case))


def find_finished(inputs: FlatTensors, done_keys: Sequence[NestedKey]) -> Tensor:
    """Return for each environment whether any of its done flags in a step's input is set."""
    flags = [inputs[key] for key in done_keys if isinstance(key, str) and key in inputs]
    return functools.reduce(operator.or_, flags).view(-1)


class _ResetBody:
    """Adapts `maybe_reset` to `CompiledResets`, which passes flat dicts of tensors."""

    def __init__(self, simulator: TensorSimulator):
        self.batch_size = simulator.env.batch_size.numel()
        self.resets = resets = simulator.traceable_resets()
        self.resets_rows_singly = resets.resets_rows_singly
        self.reset_row, self.replace_row_resets = resets.reset_row, resets.replace_row_resets
        self.speed_up_full_reset = resets.speed_up_full_reset
        self._simulator, self._done_keys = simulator, list(simulator.env.done_keys)

    def objects(self) -> ObjectGraph:
        return self._simulator.objects()

    def step(self, inputs: FlatTensors) -> tuple[FlatTensors, FlatTensors, Tensor]:
        env = self._simulator.env
        # The order of the keys shows in the graph, and this one is the same after a restore.
        with self.resets.keep_sharing():
            current = env.maybe_reset(unflatten_tensors(inputs, env))
        should_stop = torch.zeros((), dtype=torch.bool, device=env.device)
        return {}, flatten_tensors(current), should_stop

    def reset_after_stop(self, inputs: FlatTensors) -> FlatTensors:
        return inputs

    def find_finished(self, inputs: FlatTensors) -> Tensor:
        return find_finished(inputs, self._done_keys)

    def mark_finished(self, inputs: FlatTensors, mask: Tensor) -> FlatTensors:
        marked = {key: inputs[key] & mask.unsqueeze(-1) for key in inputs.keys() & self._done_keys}
        return inputs | marked | {"done": mask.unsqueeze(-1).clone()}

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        env = self._simulator.env
        return [env.transform], [env, *self.resets.guarded_objects()]

    @contextlib.contextmanager
    def patch_for_tracing(self, tracer: Tracer) -> Iterator[None]:
        tracer.recorder.may_pad_noise = True  # An eager reset that follows replays the noise.
        with (
            self._simulator.patch_for_tracing(tracer),
            self.resets.patch(tracer),
            skip_needless_done_check(self._simulator.env),
        ):
            yield

    def patch_for_replay(self) -> contextlib.AbstractContextManager:
        return self.resets.patch(None)

    def rollback_on_exit(self) -> contextlib.AbstractContextManager:
        return self._simulator.rollback_on_exit()
