"""Compiling a step that is applied again and again to Python objects, such as a simulator's.

The tensors that the objects hold become the graph's arguments. Everything else about the step's
input, from Python attributes to tensor shapes, is its signature, and each signature is traced
separately.
"""

from __future__ import annotations

import contextlib
import hashlib
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.ir.graph import (
    Graph,
    GraphBreak,
    GuardFailure,
    Layout,
    PythonStateChange,
    SideEffect,
    TraceAgain,
)
from benchmarl.compilation.runtime.device_loop import make_loop
from benchmarl.compilation.runtime.loop import Loop, LoopWiring, StopHandler
from benchmarl.compilation.runtime.padded_noise import replay_noise
from benchmarl.compilation.runtime.program import GraphInterpreter
from benchmarl.compilation.runtime.verify import NUDGES, MismatchCounter
from benchmarl.compilation.trace.fixed_point import add_source_line
from benchmarl.compilation.trace.object_state import (
    Node,
    ObjectGraph,
    find_aliased,
    find_difference,
    group_by_storage,
)
from benchmarl.compilation.trace.observer import Observer
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.compilation.trace.references import ChoiceGraph, hide_choices
from benchmarl.compilation.trace.reset_attributes import ExactValues
from benchmarl.compilation.trace.saved_values import ValueComparer
from benchmarl.compilation.trace.step_caches import StepCaches
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.compilation.trace_and_verify import Scope, eager_dry_run, trace_and_verify

FlatTensors = dict[Any, Tensor]

# A new graph is compared with the eager code for up to this many steps.
VERIFICATION_STEPS = 30
# Eager resets are slow in a large batch, so a comparison ends once its stops span this many rows.
MAX_VERIFIED_STOP_ROWS = 1000
# Several signatures can share a graph, but each needs a trace, which costs about 20 eager steps.
SIGNATURES_PER_GRAPH, MAX_CACHED_SIGNATURES = 4, 48
# Late in a run, a nearly deterministic policy magnifies rounding, so a recheck is more tolerant.
RECHECK_TOLERANCE_SCALE = 100


class Steppable(Protocol):
    """What `CompiledLoop` can compile.

    Its state consists of the tensors that its objects hold, and of the inputs that each step passes
    to the next.
    """

    batch_size: int

    def objects(self) -> ObjectGraph:
        """Describe the objects that a step changes, as they are now."""

    def step(self, inputs: FlatTensors, /) -> tuple[FlatTensors, FlatTensors, Tensor]:
        """Return the step's outputs, the next step's inputs, and whether the loop has to stop."""

    def reset_after_stop(self, inputs: FlatTensors, /) -> FlatTensors:
        """Do what the caller would do after a stop, such as resetting, and return new inputs."""

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        """Return the other objects that a step reads, as `roots` and `shallow` of a `Snapshot`."""

    def patch_for_tracing(self, tracer: Tracer) -> contextlib.AbstractContextManager:
        """Return a context in which the step can be traced."""

    def rollback_on_exit(self) -> contextlib.AbstractContextManager:
        """Return a context that undoes the steps that are taken inside it."""


class StopHandlers(Protocol):
    """Does inside a running loop what the caller would do after a stop, such as resetting."""

    def make_stop_handler(
        self, loop: Loop, objects: ObjectGraph, signature: str, inputs: FlatTensors, /
    ) -> StopHandler:
        """Return the `handler` of one `Loop.run`, which starts from these objects."""


class CompiledStep(NamedTuple):
    """The compiled step for one signature. It is valid while `guards` hold."""

    loop: Loop
    guards: Guards


class _EagerStep(NamedTuple):
    """Records that, while `guards` hold, the step from one signature has to run eagerly."""

    changed_attribute: str  # The step changes this Python value, which a graph cannot do.
    guards: Guards


class SignatureChanged(Exception):
    """Ends a trace because the step left its objects with another signature."""

    def __init__(self, attribute: str, observer: Observer):
        self.attribute, self.observer = attribute, observer


class _Description(NamedTuple):
    """The objects and the signature that were found last, which the next call tries to reuse."""

    objects: ObjectGraph
    input_types: Hashable
    signature: str
    # The description that hides no choice of a reset, and its signature. Often it is the same one.
    plain: ObjectGraph
    plain_signature: str

    @classmethod
    def of(cls, objects: ObjectGraph, input_types: Hashable) -> _Description:
        def sign(graph: ObjectGraph) -> str:
            shapes = [(tensor.shape, tensor.dtype) for tensor in graph.tensors]
            text = repr((graph.nodes, shapes, input_types))
            return hashlib.sha256(text.encode()).hexdigest()[:16]

        signature = sign(objects)
        if isinstance(objects, ChoiceGraph):
            return cls(objects, input_types, signature, objects.plain, sign(objects.plain))
        return cls(objects, input_types, signature, objects, signature)

    def refresh(self) -> bool:
        return self.objects.refresh() and (self.plain is self.objects or self.plain.refresh())


class ComparisonEvents(NamedTuple):
    """What happened while steps were compared, apart from differences in values."""

    guard_failures: int
    unexpected_effect: str | None  # Something that the eager code did, and a graph does not do.


class CompiledLoop:
    """Runs many compiled steps in one call.

    A signature is identified by a digest that is the same in every process. Between calls the
    objects hold their own state, so other code sees what it would see after eager steps.
    """

    # This many steps in a row may change the signature, as the first step after a reset often does.
    max_signature_changes = 4

    # Whether a graph may draw more noise than the eager code, and serve several Python states.
    generalizes = True
    is_reset = False

    def __init__(self, target: Steppable, compiler: Compiler):
        self.has_stopped = False
        self._target, self._compiler = target, compiler
        self._caches = StepCaches(lambda: compiler.extra_state)
        # This maps signatures to traces, with the most recently used last.
        self._traces: dict[str, CompiledStep | _EagerStep] = {}
        self._description: _Description | None = None
        self._output_memory = torch.empty(0, dtype=torch.uint8)
        self._used_bytes = 0
        self._failed_call: tuple[Loop, list[Tensor]] | None = None

    def begin(self) -> None:
        """Start a batch: reuse the memory of earlier outputs, and notice patched libraries."""
        self._used_bytes = 0
        if not all(each.guards.libraries_are_unpatched() for each in self._traces.values()):
            self._traces.clear()

    def run(
        self, inputs: FlatTensors, at_most: int, resets: StopHandlers | None = None
    ) -> tuple[FlatTensors, FlatTensors] | None:
        """Take compiled steps until one asks to stop, a guard fails, or `at_most` are taken.

        A stop that `resets` can handle does not end the steps. `has_stopped` then tells whether the
        last step has left one for the caller.

        Returns:
            The steps' outputs, shaped [steps, ...] and valid until `begin` is called, and the
            inputs of the next step. None means that the caller has to take one eager step.
        """
        found = self._prepare(inputs)
        result = None if found is None else self._take_steps(*found, inputs, at_most, resets)
        if result is None:
            self._caches.undo_fill()
        return result

    def _prepare(self, inputs: FlatTensors) -> tuple[CompiledStep, ObjectGraph, str] | None:
        """Return the compiled step with its objects and signature, or None for an eager step."""
        compiled = self._failed_call = None
        if self._compiler.active:
            with self._compiler.catch_graph_break():
                try:
                    while True:
                        self._caches.fill(lambda: self._describe(inputs)[0])
                        objects, signature = self._describe(inputs)
                        try:
                            compiled = self._find_or_compile(objects, signature, inputs)
                            break
                        except TraceAgain:
                            # A restored run would trace the others with the new decisions too.
                            self._traces.clear()
                            self._caches.undo_fill()
                except PythonStateChange as error:
                    raise add_source_line(error, self._find_changing_line(inputs)) from error
                except GuardFailure as failure:
                    self._compiler.extra_state["unsettled"] = 0
                    self._record_steps(0, str(failure))
        if compiled is not None and self._compiler.is_recheck_due:
            self._recheck(compiled, signature, inputs)
        if compiled is None or not self._compiler.active:
            return None
        return compiled, objects, signature

    def _take_steps(
        self,
        compiled: CompiledStep,
        objects: ObjectGraph,
        signature: str,
        inputs: FlatTensors,
        at_most: int,
        resets: StopHandlers | None = None,
    ) -> tuple[FlatTensors, FlatTensors] | None:
        loop, state = compiled.loop, [*objects.tensors, *inputs.values()]
        outputs = self._allocate_outputs(loop.outputs.memory, at_most)
        described = objects
        if resets and isinstance(objects, ChoiceGraph):
            # A reset's graph is for an exact description, whose tensors must then be the same.
            self._describe(inputs)
            assert self._description is not None
            *_, described, signature = self._description
            if list(map(id, described.tensors)) != list(map(id, objects.tensors)):
                resets = None
        handler = resets.make_stop_handler(loop, described, signature, inputs) if resets else None
        steps = loop.run(state, outputs, handler)
        self.has_stopped = loop.has_stopped
        self._record_steps(steps, loop.program.failure)
        if not steps:
            self._failed_call = loop, state
            return None
        self._used_bytes += steps * outputs.shape[1]
        state, n_held = loop.read_state(state), len(objects.tensors)
        objects.advance(state[:n_held])
        return loop.unpack_outputs(outputs[:steps]), dict(zip(inputs, state[n_held:], strict=True))

    def replay_failed_step(self) -> contextlib.AbstractContextManager:
        """Return the context for the eager step that has to follow when `run` returns None."""
        call, self._failed_call = self._failed_call, None
        if call is None:
            return contextlib.nullcontext()
        return replay_noise(call[0].program, call[1], has_failed=True)

    def _record_steps(self, steps: int, failure: str) -> None:
        if self._compiler.record_calls(steps, failure):
            self._traces.clear()

    def _allocate_outputs(self, one_step: Tensor, steps: int) -> Tensor:
        """Return bytes for the outputs of `steps` steps. Batches reuse them: new pages are slow."""
        size, memory = steps * len(one_step), self._output_memory
        if self._used_bytes + size > len(memory) or memory.device != one_step.device:
            memory = self._output_memory = one_step.new_empty(self._used_bytes + size)
            self._used_bytes = 0
        return memory[self._used_bytes : self._used_bytes + size].view(steps, len(one_step))

    def _describe(self, inputs: FlatTensors) -> tuple[ObjectGraph, str]:
        """Return the objects as they are now, and the signature of a step from here."""
        input_types = tuple((key, tensor.shape, tensor.dtype) for key, tensor in inputs.items())
        last = self._description
        if last is None or last.input_types != input_types or not last.refresh():
            last = self._description = _Description.of(self._describe_objects(), input_types)
        return last.objects, last.signature

    def _describe_objects(self) -> ObjectGraph:
        objects = self._target.objects()
        exact = ExactValues(self._compiler.extra_state)
        return hide_choices(objects, exact) if self.generalizes else objects

    def _get_scope(self, objects: ObjectGraph) -> Scope:
        """Return where a step finds the values, such as globals, that `objects` do not hold."""
        roots, shallow = self._target.guarded_objects()
        return [*roots, *objects.code], shallow, [*objects.objects, *objects.tensors]

    def _find_or_compile(
        self, objects: ObjectGraph, signature: str, inputs: FlatTensors
    ) -> CompiledStep | None:
        """Return the compiled step for `signature`, or None if this step has to run eagerly."""
        # These keys are part of the checkpoint format. "forms" lists the signatures seen so far,
        # "nodes" describes the newest, and "unsettled" counts the eager steps in a row.
        saved = self._compiler.extra_state
        seen: list[str] = saved.setdefault("forms", [])
        previous_nodes: list[Node] = saved.get("nodes", objects.nodes)
        if signature not in seen:
            seen.append(signature)
            saved["nodes"] = objects.nodes
            if len(seen) > SIGNATURES_PER_GRAPH * self._compiler.recompile_limit:
                changed_value = find_difference(previous_nodes, objects.nodes)
                raise PythonStateChange(f"{changed_value} keeps changing")
        traced = self._traces.pop(signature, None)
        scope = self._get_scope(objects)
        if traced is None or not self._compiler.guards_hold(traced.guards, *scope):
            if not self._compiler.active:
                return None
            changed_value = find_difference(previous_nodes, objects.nodes)
            try:
                traced = self._compile(signature, inputs, changed_value)
            finally:
                self._description = None
            self._compiler.mark_current(traced.guards)
        self._traces = dict([*self._traces.items(), (signature, traced)][-MAX_CACHED_SIGNATURES:])
        if isinstance(traced, CompiledStep):
            saved["unsettled"] = 0
            return traced
        saved["unsettled"] = saved.get("unsettled", 0) + 1
        if saved["unsettled"] > self.max_signature_changes:
            raise PythonStateChange(f"{traced.changed_attribute} keeps changing")
        return None

    def _compile(
        self, signature: str, inputs: FlatTensors, changed_value: str
    ) -> CompiledStep | _EagerStep:
        """Trace, compile and verify the step from the objects' current state."""
        target, objects = self._target, self._describe_objects()
        if objects.unreadable:
            raise GraphBreak(f"the scenario holds a {objects.unreadable[0]}, which cannot be read")
        self._warm_up(inputs)
        scope, wirings = self._get_scope(objects), list[LoopWiring]()

        def trace_once(observer: Observer) -> tuple[Graph, list[Tensor]]:
            with target.rollback_on_exit():
                graph, wiring, results = self._trace(objects, signature, inputs, observer)
            wirings.append(wiring)
            return graph, results

        def build(graph: Graph, guards: Guards) -> CompiledStep:
            backend = self._compiler.build_backend(graph, changed_value)
            if graph.pads_noise:
                self._compiler.extra_state["pads_noise"] = True
            return CompiledStep(make_loop(backend, wirings[-1], is_reset=self.is_reset), guards)

        try:
            return trace_and_verify(
                self._compiler.part,
                get_scope=lambda: scope,
                trace_once=trace_once,
                build=build,
                find_mismatch=lambda compiled: self._find_mismatch(compiled, signature, inputs),
                record=self._compiler,
            )
        except SignatureChanged as change:
            return _EagerStep(change.attribute, Guards(change.observer))

    def _warm_up(self, inputs: FlatTensors) -> None:
        """Take a step in a dry run, so that the trace is not that of TorchRL's first call."""
        objects = self._describe(inputs)[0]
        try:
            with self._dry_run(inputs) as (observer, copies):
                observer.run(self._target.step, copies)
            # This spares a trace. Later it could take a branch that a restored run alone would see.
            if isinstance(objects, ChoiceGraph) and not self._compiler.has_run:
                objects.check_reads(observer)
        except SideEffect as effect:
            # A restored run must not depend on this step's noise if its graph has other noise.
            if not self._compiler.extra_state.get("pads_noise"):
                raise self._compiler.classify_side_effect(effect) from None

    def _trace(
        self, objects: ObjectGraph, signature: str, inputs: FlatTensors, observer: Observer
    ) -> tuple[Graph, LoopWiring, list[Tensor]]:
        """Trace one step, and return its graph, its wiring and the traced call's results."""
        target, n_held = self._target, len(objects.tensors)
        wiring: LoopWiring | None = None
        changed_attribute = ""
        results: list[Tensor] = []

        def step(tracer: Tracer, before: list[Tensor]) -> list[Tensor]:
            nonlocal wiring, changed_attribute, results
            objects.rebind(before[:n_held])
            tracer.python_state = self._get_python_state
            tracer.recorder.may_pad_noise = self.generalizes
            with contextlib.ExitStack() as stack:
                if self.generalizes:
                    stack.enter_context(self._caches.watch(target.objects, observer))
                if isinstance(objects, ChoiceGraph):
                    stack.enter_context(objects.use_stand_ins(before, tracer.recorder, observer))
                stack.enter_context(target.patch_for_tracing(tracer))
                traced_inputs = dict(zip(inputs, before[n_held:], strict=True))
                outputs, next_inputs, should_stop = observer.run(target.step, traced_inputs)
            self._description = None
            now, next_signature = self._describe(next_inputs)
            if next_signature != signature or not ValueComparer().are_same(objects.code, now.code):
                changed_attribute = find_difference(objects.nodes, now.nodes)
                return []
            after = [*now.tensors, *next_inputs.values()]
            written = {i for i, tensor in enumerate(before) if tracer.recorder.has_written(tensor)}
            if written & (find_aliased(objects.tensors) | find_aliased(now.tensors)):
                raise GraphBreak("the scenario writes into a tensor that it also keeps a view of")
            changed = [i for i, t in enumerate(after) if t is not before[i] or i in written]
            in_place = {i for i in written if i < n_held and after[i] is before[i]}
            wiring = LoopWiring(changed, in_place, list(outputs), _find_views(now.tensors, before))
            results = [*(after[i] for i in changed), *outputs.values(), should_stop]
            return results

        graph = self._compiler.trace(step, [*objects.tensors, *inputs.values()], target.batch_size)
        if wiring is None:
            raise SignatureChanged(changed_attribute, observer)
        return graph, wiring, results

    def _get_python_state(self) -> object:
        """Describe all that the objects hold, except for the contents of their tensors."""
        now = self._target.objects()
        return now.nodes, list(map(id, now.tensors))

    @contextlib.contextmanager
    def _dry_run(
        self, inputs: FlatTensors, *, is_known_pure: bool = False
    ) -> Iterator[tuple[Observer, FlatTensors]]:
        """Yield an observer and a copy of `inputs`. Steps that it runs on the copy are undone."""
        scope = self._get_scope(self._target.objects())
        try:
            with (
                eager_dry_run(scope, is_known_pure=is_known_pure) as observer,
                self._target.rollback_on_exit(),
            ):
                yield observer, {key: tensor.clone() for key, tensor in inputs.items()}
        finally:
            self._description = None

    def _find_changing_line(self, inputs: FlatTensors) -> str | None:
        """Return the user's first line that changes a Python value during a step."""
        target = self._target
        objects, (roots, shallow) = target.objects(), target.guarded_objects()
        scope = [*roots, *objects.objects], shallow
        with target.rollback_on_exit(), eager_dry_run(scope) as observer:
            # Every step replaces the objects' tensors, which is no change of a Python value.
            line = observer.find_changing_line(target.step, inputs, ignore_tensors=True)
        if line is None:  # The step may keep a new tensor somewhere else, such as on a model.
            with self._dry_run(inputs) as (observer, copies):
                line = observer.find_changing_line(target.step, copies)
        return line

    def _find_mismatch(
        self, compiled: CompiledStep, signature: str, inputs: FlatTensors
    ) -> str | None:
        """Say how a newly compiled step differs from the eager one, if it does."""
        counter = MismatchCounter()
        events = self._compare_steps(compiled, signature, inputs, counter, VERIFICATION_STEPS)
        if events.guard_failures > VERIFICATION_STEPS // 10:
            failure = compiled.loop.program.failure
            if self._compiler.lengthen_loop(failure):
                raise TraceAgain(failure)
            return failure
        if counter.find_mismatch() and not counter.find_systematic_mismatch():
            counter = MismatchCounter(n_nudges=NUDGES)
            self._compare_steps(compiled, signature, inputs, counter, VERIFICATION_STEPS)
        worst = counter.find_mismatch()
        return f"the compiled step disagrees with the eager one in {worst}" if worst else None

    def _recheck(self, compiled: CompiledStep, signature: str, inputs: FlatTensors) -> None:
        """Compare the next step with eager execution, and report the outcome to the compiler."""
        counter = MismatchCounter()
        events = self._compare_steps(compiled, signature, inputs, counter, 1)
        if events.guard_failures:
            return  # This step runs eagerly anyway, and the recheck stays due for the next.
        mismatch = events.unexpected_effect
        if mismatch is None and counter.find_mismatch():
            # The difference may be rounding. The interpreter uses torch's kernels and rounds as the
            # eager code does, so it differs only if the graph itself is out of date.
            loop = Loop(GraphInterpreter(compiled.loop.program.graph), compiled.loop.wiring)
            exact = MismatchCounter()
            self._compare_steps(compiled._replace(loop=loop), signature, inputs, exact, 1)
            if not (worst := exact.find_mismatch()) and counter.find_systematic_mismatch():
                loose = MismatchCounter(RECHECK_TOLERANCE_SCALE)
                self._compare_steps(compiled, signature, inputs, loose, VERIFICATION_STEPS)
                worst = loose.find_systematic_mismatch()
            mismatch = f"a step differs in {worst}" if worst else None
        self._compiler.record_recheck(mismatch)

    def _compare_steps(
        self,
        compiled: CompiledStep,
        signature: str,
        inputs: FlatTensors,
        counter: MismatchCounter,
        steps: int,
    ) -> ComparisonEvents:
        """In a dry run, take each step both ways from the same state and random numbers.

        Differences are added to `counter`. The comparison ends early if the eager code reaches a
        state for which the graph is not valid.
        """
        target, (loop, guards), failures = self._target, compiled, 0
        # A single step follows the traced path. Further steps may take other paths, or reset.
        is_known_pure = steps == 1 and not guards.saw_user_code
        with self._dry_run(inputs, is_known_pure=is_known_pure) as (observer, inputs):
            self._description = None
            (objects, _), stop_rows = self._describe(inputs), 0
            try:
                for step in range(steps):
                    before = [*objects.tensors, *inputs.values()]
                    starts = [list(map(counter.nudge, before)) for _ in range(counter.n_nudges)]
                    nudged = [each for start in starts if (each := _try_step(loop, start))]
                    result = _try_step(loop, [tensor.clone() for tensor in before])
                    failures += result is None
                    # If the guards held, the step only repeats the trace of trusted code.
                    is_repeat = step and result and not guards.saw_user_code
                    run = operator.call if is_repeat else observer.run
                    with replay_noise(loop.program, before):
                        outputs, inputs, should_stop = run(target.step, inputs)
                    objects, next_signature = self._describe(inputs)
                    if result:
                        counter.add_outputs(result[0], outputs, [each[0] for each in nudged])
                    if result and next_signature == signature:
                        after, reads = [*objects.tensors, *inputs.values()], loop.program.reads
                        counter.add_state(result[1], after, reads, [each[1] for each in nudged])
                    if step == 0 and observer.has_changed():
                        effect = "an eager step changes a Python value"
                        if result and steps > 1:  # The guards have held, so it is no rare branch.
                            raise GraphBreak(effect)
                        return ComparisonEvents(failures, effect)
                    stop_rows += target.batch_size * bool(should_stop)
                    if stop_rows > MAX_VERIFIED_STOP_ROWS:
                        break
                    if should_stop and step + 1 < steps:
                        inputs = observer.run(target.reset_after_stop, inputs)
                        objects, next_signature = self._describe(inputs)
                    if next_signature != signature or not guards.hold(*self._get_scope(objects)):
                        break
            except SideEffect as effect:
                return ComparisonEvents(failures, str(effect))
        return ComparisonEvents(failures, None)


def _try_step(loop: Loop, state: list[Tensor]) -> tuple[FlatTensors, list[Tensor]] | None:
    """Return one step's outputs and new state, unless a guard fails. No random stream advances."""
    memory = torch.empty_like(loop.outputs.memory).unsqueeze(0)
    restore_rng = loop.program.noise.save_rng()
    has_run = loop.run(state, memory)
    restore_rng()
    return (loop.unpack_outputs(memory[0]), loop.read_state(state)) if has_run else None


def _find_views(after: list[Tensor], before: list[Tensor]) -> list[tuple[int, dict]]:
    """Return the `views` of a `LoopWiring`: how the step's new tensors share memory."""
    views = []
    for group in group_by_storage(after):
        if len({after[i].dtype for i in group}) > 1 or any(after[i] is before[i] for i in group):
            raise GraphBreak("the scenario keeps both a tensor and a new view of it")
        size = after[group[0]].untyped_storage().nbytes() // after[group[0]].itemsize
        views.append((size, {i: (Layout.of(after[i]), after[i].storage_offset()) for i in group}))
    return views
