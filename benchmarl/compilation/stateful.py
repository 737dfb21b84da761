"""Compiling a step that is repeated on Python objects, such as a simulator's."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from benchmarl.compilation.blame import with_line
from benchmarl.compilation.compiler import Compiler
from benchmarl.compilation.graph import Changing, Layout, Missed, Untraceable
from benchmarl.compilation.loop import Loop, Wiring
from benchmarl.compilation.objects import (
    Node,
    ObjectGraph,
    first_difference,
    memory_groups,
    sharing_memory,
)
from benchmarl.compilation.program import Backend
from benchmarl.compilation.tally import Tally
from benchmarl.compilation.tracing import Tracer, forked_streams
from benchmarl.compilation.watching import (
    fingerprint,
    generator_states,
    refuse_unfollowed,
    rewinder,
)

Leaves = dict[Any, Tensor]

TRIAL_STEPS = 30
# So many steps in a row may change more than tensors, as the first after a reset often does.
MAX_UNSETTLED = 4
# A graph serves several forms, and each needs a trace, which takes as long as 20 plain steps.
FORMS_A_GRAPH, KEPT_FORMS = 4, 48


class Subject(Protocol):
    """What is stepped. Its state is the tensors of its objects, and the leaves that it is given."""

    rows: int

    def objects(self) -> ObjectGraph: ...

    def step(self, given: Leaves) -> tuple[Leaves, Leaves, Tensor]:
        """A record, the next step's leaves, and whether to pause before that step."""

    def after_pause(self, given: Leaves) -> Leaves: ...

    def reads(self) -> tuple[list[Any], list[Any]]:
        """Whatever else a step reads, and what under that it does not."""

    def traced(self, tracer: Tracer) -> contextlib.AbstractContextManager: ...

    def rehearsal(self) -> contextlib.AbstractContextManager: ...


class _Form(NamedTuple):
    """All of a step's input but the content of its tensors."""

    digest: str  # Of the objects' plain values, and of the shapes. The same in every process.
    code: list[Any]  # The objects' classes and functions, with the globals that they read.


class StatefulSteps:
    """Runs a subject's steps compiled, with a graph for each form that its objects take.

    Between calls the objects hold their own state, so other code sees what it would on the
    plain path.
    """

    def __init__(self, subject: Subject, compiler: Compiler):
        self._subject, self._compiler = subject, compiler
        self._watched: list = []
        # A text in place of a loop names what the step changes beside tensors.
        self._loops: dict[str, tuple[_Form, Loop | str]] = {}
        self._last: tuple[ObjectGraph, Hashable, str] | None = None
        self._records = torch.empty(0, dtype=torch.uint8)
        self._used = 0

    def begin(self) -> None:
        """Ends the life of the records so far, and looks for changes that a callback has made."""
        self._used = 0
        if self._compiler.active:
            with self._compiler.attempt():
                self._look_for_changes()

    def run(self, given: Leaves, at_most: int) -> tuple[Leaves, Leaves] | None:
        """The records up to a pause, shaped [steps, ...], and the next leaves.

        None means: take one plain step.
        """
        loop = None
        if self._compiler.active:
            with self._compiler.attempt():
                objects, form = self._present(given)
                try:
                    loop = self._loop_for(objects, form, given)
                except Changing as error:
                    raise self._with_line(error, given) from error
                except Missed as miss:
                    self._compiler.notes["unsettled"] = 0
                    self._count(0, str(miss))
        if loop is None:
            return None
        tensors = [*objects.tensors, *given.values()]
        room = self._room(loop.record.memory, at_most)
        steps = loop.run(tensors, room)
        self._count(steps, loop.program.failure)
        if not steps:
            return None
        self._used += room[:steps].numel()
        tensors, n_state = loop.state(tensors), len(objects.tensors)
        objects.rebind(tensors[:n_state])
        return loop.records(room[:steps]), dict(zip(given, tensors[n_state:], strict=True))

    def _count(self, steps: int, failure: str) -> None:
        if self._compiler.count(steps, failure):
            self._loops.clear()

    def _look_for_changes(self) -> bool:
        before, self._watched = self._watched, fingerprint(*self._subject.reads())
        if before != self._watched:
            self._loops.clear()
        return before != self._watched

    def _room(self, record: Tensor, steps: int) -> Tensor:
        """Memory that is used again in the next batch, since new pages are slow."""
        size = steps * len(record)
        if self._used + size > len(self._records) or self._records.device != record.device:
            self._records, self._used = record.new_empty(self._used + size), 0
        return self._records[self._used : self._used + size].view(steps, len(record))

    def _present(self, given: Leaves) -> tuple[ObjectGraph, _Form]:
        kinds = tuple((key, tensor.shape, tensor.dtype) for key, tensor in given.items())
        if self._last is None or self._last[1] != kinds or not self._last[0].catch_up():
            objects = self._subject.objects()
            shapes = [(tensor.shape, tensor.dtype) for tensor in objects.tensors]
            text = repr((objects.nodes, shapes, kinds))
            self._last = objects, kinds, hashlib.sha256(text.encode()).hexdigest()[:16]
        objects, _, digest = self._last
        return objects, _Form(digest, fingerprint(objects.code, known=objects.objects))

    def _surroundings(self) -> tuple[list[Any], list[Any]]:
        """What a step reads and a rehearsal does not put back, such as a model's counter."""
        objects, (values, known) = self._subject.objects(), self._subject.reads()
        return [*values, *objects.code], [*known, *objects.objects]

    def _with_line(self, error: Changing, given: Leaves) -> Untraceable:
        subject, rewind = self._subject, rewinder(*self._surroundings())
        objects, (values, known) = subject.objects(), subject.reads()
        with subject.rehearsal(), forked_streams(objects.tensors):
            blamed = with_line(error, lambda: subject.step(given), values + objects.objects, known)
        rewind()
        return blamed

    def _loop_for(self, objects: ObjectGraph, form: _Form, given: Leaves) -> Loop | None:
        notes = self._compiler.notes
        met: list[str] = notes.setdefault("forms", [])
        earlier: list[Node] = notes.get("nodes", objects.nodes)
        if form.digest not in met:
            met.append(form.digest)
            notes["nodes"] = objects.nodes
            if len(met) > FORMS_A_GRAPH * self._compiler.allowance:
                raise Changing(f"{first_difference(earlier, objects.nodes)} keeps changing")
        known, loop = self._loops.pop(form.digest, (None, ""))
        if known != form:
            loop, rewind = "", rewinder(*self._surroundings())
            try:
                loop = self._compile(form, given, first_difference(earlier, objects.nodes))
            finally:
                self._last = None
                if isinstance(loop, str):
                    rewind()
        self._loops = dict([*self._loops.items(), (form.digest, (form, loop))][-KEPT_FORMS:])
        notes["unsettled"] = notes.get("unsettled", 0) + 1 if isinstance(loop, str) else 0
        if notes["unsettled"] > MAX_UNSETTLED:
            raise Changing(f"{loop} keeps changing")
        return None if isinstance(loop, str) else loop

    def _compile(self, form: _Form, given: Leaves, culprit: str) -> Loop | str:
        subject, objects = self._subject, self._subject.objects()
        if objects.unreadable:
            raise Untraceable(f"the scenario holds a {objects.unreadable[0]}, which cannot be read")
        surroundings = self._surroundings()
        refuse_unfollowed(*surroundings)
        tensors, n_state = [*objects.tensors, *given.values()], len(objects.tensors)
        wiring: Wiring | str = ""

        def python_state() -> Any:
            now = subject.objects()
            return now.nodes, list(map(id, now.tensors))

        def step(tracer: Tracer, inputs: list[Tensor]) -> list[Tensor]:
            nonlocal wiring
            objects.rebind(inputs[:n_state])
            tracer.python_state = python_state
            with subject.traced(tracer):
                record, following, pauses = subject.step(
                    dict(zip(given, inputs[n_state:], strict=True))
                )
            self._last = None
            now, new_form = self._present(following)
            if new_form != form:
                wiring = first_difference(objects.nodes, now.nodes)
                return []
            after = [*now.tensors, *following.values()]
            written = {i for i, tensor in enumerate(inputs) if tracer.recorder.has_written(tensor)}
            if written & (sharing_memory(objects.tensors) | sharing_memory(now.tensors)):
                raise Untraceable("the scenario writes into a tensor that it also keeps a view of")
            changed = [i for i, t in enumerate(after) if t is not inputs[i] or i in written]
            in_place = {i for i in written if i < n_state and after[i] is inputs[i]}
            wiring = Wiring(changed, in_place, list(record), _views(now.tensors, inputs))
            return [*(after[i] for i in changed), *record.values(), pauses]

        with subject.rehearsal(), forked_streams(tensors):
            subject.step(given)  # Fills TorchRL's caches, which are no change.
        self._look_for_changes()
        generators = generator_states(*surroundings)
        with subject.rehearsal():
            graph = self._compiler.trace(step, tensors, subject.rows)
        if generator_states(*surroundings) != generators:
            raise Changing("it draws from a generator of Python's or NumPy's")
        if self._look_for_changes():
            raise Changing("each step changes a Python value")
        if isinstance(wiring, str):
            return wiring
        wired = wiring

        def check(backend: Backend) -> None:
            rewind = rewinder(*surroundings)  # The trial's resets may count or draw.
            with subject.rehearsal(), forked_streams(tensors):
                self._try_out(Loop(backend, wired), form, given)
            rewind()

        return Loop(self._compiler.build(graph, check, culprit), wired)

    def _try_out(self, loop: Loop, form: _Form, given: Leaves) -> None:
        """Compare `loop` with the plain step, each time from the same state and noise."""
        tally, missed = Tally(), 0
        room = torch.empty_like(loop.record.memory).unsqueeze(0)
        self._last = None
        for _ in range(TRIAL_STEPS):
            objects, now = self._present(given)
            if now != form:
                break
            tensors = [tensor.clone() for tensor in (*objects.tensors, *given.values())]
            rewind = loop.program.mark_streams()
            has_run = loop.run(tensors, room)
            rewind()
            record, given, pauses = self._subject.step(given)
            objects, now = self._present(given)
            missed += not has_run
            if has_run and now == form:
                tally.add_record(loop.records(room[0]), record)
                state = [*objects.tensors, *given.values()]
                tally.add_state(loop.state(tensors), state, loop.program.reads)
            given = self._subject.after_pause(given) if pauses else given
        if missed > TRIAL_STEPS // 10:
            raise Untraceable(loop.program.failure)
        if worst := tally.disagreement():
            raise Untraceable(f"the traced step disagrees with the plain one in {worst}")


def _views(state: list[Tensor], inputs: list[Tensor]) -> list[tuple[int, dict]]:
    views = []
    for group in memory_groups(state):
        if len({state[i].dtype for i in group}) > 1 or any(state[i] is inputs[i] for i in group):
            raise Untraceable("the scenario keeps a new view of a tensor that it keeps too")
        size = state[group[0]].untyped_storage().nbytes() // state[group[0]].itemsize
        views.append((size, {i: (Layout.of(state[i]), state[i].storage_offset()) for i in group}))
    return views
