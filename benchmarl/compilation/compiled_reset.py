"""Compiling the resets between the steps of a `CompiledLoop`, so that the loop need not stop.

A reset has the same state as a step, so it is traced, guarded and verified in the same way. A
simulator may reset all of its environments differently than some, and each case has its own graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_loop import (
    ComparisonEvents,
    CompiledLoop,
    CompiledStep,
    FlatTensors,
    SignatureChanged,
    Steppable,
)
from benchmarl.compilation.ir.graph import Graph, GraphBreak, SideEffect, Value
from benchmarl.compilation.runtime.loop import Loop, LoopWiring, Reset, StopHandler
from benchmarl.compilation.runtime.padded_noise import replay_noise
from benchmarl.compilation.runtime.verify import MismatchCounter
from benchmarl.compilation.trace.object_state import ObjectGraph, find_difference
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.row_index import RowIndex
from benchmarl.compilation.trace.saved_values import ValueComparer
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.compilation.trace.vectorize import RowFunction

# A reset of some environments is traced and verified on this many. That shows whether their resets
# affect one another, and each costs an observed eager call.
VERIFIED_ROWS = 3


class Resettable(Steppable, Protocol):
    """What `CompiledResets` can compile. Its `step` resets the environments that are finished."""

    # Whether some environments are reset by a call of `reset_row` for each.
    resets_rows_singly: bool

    def find_finished(self, inputs: FlatTensors, /) -> Tensor:
        """Return a boolean for each environment that says whether `step` would reset it."""

    def mark_finished(self, inputs: FlatTensors, mask: Tensor, /) -> FlatTensors:
        """Return a copy of `inputs` in which just the environments in `mask` are finished."""

    def speed_up_full_reset(self, notes: dict[str, Any], /) -> contextlib.AbstractContextManager:
        """Return a context for a reset of all that cannot be compiled. `notes` are saved."""

    def reset_row(self, index: int, /) -> None:
        """Reset the state of one environment."""

    def replace_row_resets(
        self, reset_rows: Callable[[Tensor], None], /
    ) -> contextlib.AbstractContextManager:
        """Return a context in which `step` calls `reset_rows(mask)` to change the state."""

    def patch_for_replay(self) -> contextlib.AbstractContextManager:
        """Return a context in which an eager `step` draws what a traced one does."""


class CompiledResets:
    """Makes each reset with the graph for its case, or else eagerly.

    Args:
        target: The environments.
        for_all: Compiles the reset of all environments.
        for_some: Compiles the reset of only some.
    """

    def __init__(self, target: Resettable, for_all: Compiler, for_some: Compiler):
        self._target = target
        self._all = _CompiledReset(target, for_all, is_partial=False)
        self._some = _CompiledReset(target, for_some, is_partial=True)

    def begin(self) -> None:
        """Start a batch, before which a library may have been patched."""
        self._all.may_be_patched = self._some.may_be_patched = True

    def compile_ahead(self, inputs: FlatTensors, *, is_partial: bool) -> None:
        """Compile one of the two cases now, although no environment may be finished."""
        (self._some if is_partial else self._all).compile_ahead(inputs)

    def run(self, inputs: FlatTensors) -> FlatTensors:
        """Reset the finished environments, of which there is at least one."""
        return self._choose(inputs).reset(inputs)

    def make_stop_handler(
        self, loop: Loop, objects: ObjectGraph, signature: str, inputs: FlatTensors
    ) -> StopHandler:
        """Return what makes the resets inside one run of `loop`, if they have valid graphs.

        Such a reset is exactly the one that `run` would make, so it does not matter which does it.
        """
        running = dict(zip(inputs, loop.program.arguments[len(objects.tensors) :], strict=True))

        @functools.cache  # No Python value changes while the loop runs, so guards are checked once.
        def find_reset(case: _CompiledReset) -> Reset | None:
            found = case.find_valid_loop(objects, signature)
            return None if found is None else Reset(found, case.count_call)

        return _ResetsInLoop(
            loop,
            running["done"],
            find_due=lambda: find_reset(self._choose(running)),
            list_resets=lambda: [find_reset(self._all), find_reset(self._some)],
        )

    def _choose(self, inputs: FlatTensors) -> _CompiledReset:
        is_finished = self._target.find_finished(inputs).numpy(force=True)
        return self._all if all(is_finished) else self._some  # This stops at the first False.


@dataclasses.dataclass
class _ResetsInLoop:
    """The `StopHandler` for one run of `loop`."""

    loop: Loop
    done: Tensor
    find_due: Callable[[], Reset | None]
    list_resets: Callable[[], list[Reset | None]]

    def __call__(self) -> bool:
        if (reset := self.find_due()) is None or not self.loop.insert(reset.loop):
            return False
        reset.count_call()
        return True


class _CompiledReset(CompiledLoop):
    """The reset of all environments, or that of some, as a loop that takes one step at a time."""

    # The first reset may set an attribute. If the second does too, so will the rest.
    max_signature_changes = 1
    generalizes, is_reset = False, True
    _target: Resettable

    def __init__(self, target: Resettable, compiler: Compiler, *, is_partial: bool):
        super().__init__(target, compiler)
        self.may_be_patched = True
        self._is_partial = is_partial

    def reset(self, inputs: FlatTensors) -> FlatTensors:
        self._notice_patches()
        self._used_bytes = 0
        if (found := self._prepare(inputs)) is None:
            with contextlib.ExitStack() as stack:
                if not (self._is_partial or self._compiler.active):
                    notes = self._compiler.extra_state
                    stack.enter_context(self._target.speed_up_full_reset(notes))
                return self._target.step(inputs)[1]
        if result := self._take_steps(*found, inputs, 1):
            return result[1]
        with self._replay_noise(found[0].loop, found[1], inputs, has_failed=True):
            return self._target.step(inputs)[1]

    def compile_ahead(self, inputs: FlatTensors) -> None:
        if not self._compiler.extra_state.get("forms"):
            self._prepare(self._choose_example(inputs))

    def find_valid_loop(self, objects: ObjectGraph, signature: str) -> Loop | None:
        """Return the loop that `reset` would run without further ado, if there is one."""
        self._notice_patches()
        traced, compiler = self._traces.get(signature), self._compiler
        if not compiler.active or compiler.is_recheck_due or not isinstance(traced, CompiledStep):
            return None
        return traced.loop if traced.guards.hold(*self._get_scope(objects)) else None

    def count_call(self) -> None:
        """Record a compiled reset as `reset` does, since the record is part of the checkpoint."""
        self._compiler.extra_state["unsettled"] = 0
        self._record_steps(1, "")

    def _notice_patches(self) -> None:
        if self.may_be_patched:
            self.may_be_patched = False
            self.begin()

    def _choose_example(self, inputs: FlatTensors) -> FlatTensors:
        """Return inputs of this case that are cheap to reset, preferring finished environments."""
        is_finished = self._target.find_finished(inputs)
        mask = torch.ones_like(is_finished)
        if self._is_partial:
            rows = (~is_finished).int().argsort(stable=True)
            mask[rows[min(VERIFIED_ROWS, len(mask) - 1) :]] = False
        return self._target.mark_finished(inputs, mask)

    @contextlib.contextmanager
    def _replay_noise(
        self, loop: Loop, objects: ObjectGraph, inputs: FlatTensors, *, has_failed: bool = False
    ) -> Iterator[None]:
        """Give an eager reset the noise that the next call of `loop` would get."""
        rows = self._target.find_finished(inputs).nonzero().flatten().tolist()
        state = [*objects.tensors, *inputs.values()]
        replay = replay_noise(loop.program, state, has_failed=has_failed, called_rows=rows)
        with self._target.patch_for_replay(), replay:
            yield

    def _warm_up(self, inputs: FlatTensors) -> None:
        # A side effect is left for the trace to find, which takes the same branches every time.
        target = self._target
        skip_state: contextlib.AbstractContextManager = contextlib.nullcontext()
        if target.resets_rows_singly:
            skip_state = target.replace_row_resets(lambda _: None)
        with (
            contextlib.suppress(SideEffect),
            self._dry_run(self._choose_example(inputs)) as (observer, copies),
            skip_state,
        ):
            observer.run(target.step, copies)

    def _trace(
        self, objects: ObjectGraph, signature: str, inputs: FlatTensors, observer: Observer
    ) -> tuple[Graph, LoopWiring, list[Tensor]]:
        target, inputs = self._target, self._choose_example(inputs)
        if not (self._is_partial and target.resets_rows_singly):
            return super()._trace(objects, signature, inputs, observer)
        row = int(target.find_finished(inputs).int().argmax())
        with target.rollback_on_exit():
            reset_row = self._trace_row(objects, row, observer)

        def reset_rows(mask: Tensor) -> None:
            now = target.objects()
            now.rebind(reset_row.apply(now.tensors, mask))

        with target.replace_row_resets(reset_rows):
            return super()._trace(objects, signature, inputs, observer)

    def _trace_row(self, objects: ObjectGraph, row: int, observer: Observer) -> RowFunction:
        """Trace the reset of one environment, with `row` as the example."""
        target, row_views = self._target, set[Value]()
        changed_attribute = None

        def reset(tracer: Tracer, before: list[Tensor]) -> list[Tensor]:
            nonlocal changed_attribute
            objects.rebind(before)
            tracer.python_state = self._get_python_state
            index = RowIndex(row, lambda view: row_views.add(tracer.recorder.value_of(view)))
            with target.patch_for_tracing(tracer), observer.watch_calls(index.watch):
                observer.run(target.reset_row, index)
            if index.misuse:
                raise GraphBreak(index.misuse)
            now = target.objects()
            types = [[(t.shape, t.dtype) for t in each] for each in (before, now.tensors)]
            is_alike = (objects.nodes, types[0]) == (now.nodes, types[1])
            if not (is_alike and ValueComparer().are_same(objects.code, now.code)):
                changed_attribute = find_difference(objects.nodes, now.nodes)
            return now.tensors

        graph = self._compiler.trace(reset, objects.tensors, target.batch_size)
        if changed_attribute is not None:
            raise SignatureChanged(changed_attribute, observer)
        return RowFunction(graph, row_views)

    def _find_changing_line(self, inputs: FlatTensors) -> str | None:
        return super()._find_changing_line(self._choose_example(inputs))

    def _compare_steps(
        self,
        compiled: CompiledStep,
        signature: str,
        inputs: FlatTensors,
        counter: MismatchCounter,
        steps: int,
    ) -> ComparisonEvents:
        """Try the graph on `steps` samples of noise, and compare the first that its guards pass."""
        target, loop, failures = self._target, compiled.loop, 0
        memory = torch.empty_like(loop.outputs.memory).unsqueeze(0)
        is_recheck = steps == 1
        is_known_pure = is_recheck and not compiled.guards.saw_user_code
        example = self._choose_example(inputs)
        with self._dry_run(example, is_known_pure=is_known_pure) as (observer, example):
            self._description = None
            objects, _ = self._describe(example)
            # How often the guards fail depends on how many environments are really finished.
            for _ in range(steps - 1):
                if not loop.run([*objects.tensors, *inputs.values()], memory):
                    loop.program.noise.draw()
                    failures += 1
            before = [tensor.clone() for tensor in (*objects.tensors, *example.values())]
            for _ in range(steps):
                restore_rng = loop.program.noise.save_rng()
                if loop.run(before, memory):
                    restore_rng()
                    break
                loop.program.noise.draw()
            else:
                return ComparisonEvents(steps, None)
            # The many environments that go on would hide differences in the few that do not.
            rows = target.find_finished(example).clone()
            rows[rows.int().argmin()] = True
            effect = None
            try:
                with self._replay_noise(loop, objects, example):
                    _, example, _ = observer.run(target.step, example)
                objects, next_signature = self._describe(example)
                if next_signature != signature or observer.has_changed():
                    effect = "an eager reset changes a Python value"
            except SideEffect as error:
                effect = str(error)
            if effect is not None:
                if not is_recheck:  # The guards have held, so this is not a rare branch.
                    raise GraphBreak(effect)
                return ComparisonEvents(failures, effect)
            sides = loop.read_state(before), [*objects.tensors, *example.values()]
            actual, expected = (
                [x[rows] if x.shape[:1] == rows.shape else x for x in side] for side in sides
            )
            counter.add_state(actual, expected, read=range(len(before)))
        return ComparisonEvents(failures, None)
