"""The collection step, policy and simulator together, as one compiled graph."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from benchmarl.compilation.compiler import Compiler
from benchmarl.compilation.graph import Program
from benchmarl.compilation.objects import ObjectGraph
from benchmarl.compilation.recorder import Untraceable
from benchmarl.compilation.tracing import Tracer
from benchmarl.compilation.watching import fingerprint, refuse_hooks
from benchmarl.environments.simulator import TensorSimulator
from benchmarl.experiment.leaves import Leaves, leaves_of, with_leaves

Transition = Callable[[TensorDictBase], tuple[TensorDictBase, TensorDictBase]]

TRIAL_STEPS = 30
TRIAL_RESETS = 4
# Each form of the Python state needs a trace, which takes as long as 20 plain steps.
MAX_FORMS_A_BATCH = 4
# Observations show the simulator's state. Shaping multiplies its rounding by 100 in
# rewards, and a steep tanh does so in log-probabilities.
TIGHT, LOOSE = 1e-5, 1e-3
# A value may fall on the other side of a discontinuity, such as a lidar's edge.
MAX_DISAGREEING = 0.001


@dataclasses.dataclass
class _Step:
    """A program's inputs are the simulator's tensors, then the step's input.

    Its results are the inputs that changed, then the row.
    """

    program: Program
    changed: list[int]
    row_keys: list[Any]

    def __call__(self, inputs: list[Tensor]) -> Leaves | None:
        """The row. `inputs` become those of the next step."""
        results = self.program(inputs)
        if results is None:
            return None
        for index, tensor in zip(self.changed, results, strict=False):
            inputs[index] = tensor
        return dict(zip(self.row_keys, results[len(self.changed) :], strict=True))


class CompiledSteps:
    """Runs `transition` compiled, from one reset to the next.

    Between calls the environment holds its own state, so resets, callbacks and
    checkpoints see what they would on the plain path.
    """

    def __init__(
        self,
        simulator: TensorSimulator,
        policy: nn.Module,
        transition: Transition,
        compiler: Compiler,
    ):
        self._simulator = simulator
        self._policy = policy
        self._transition = transition
        self._compiler = compiler
        self._surroundings: list = []
        self._forms: list[Any] = []
        self._steps: list[_Step | None] = []  # One for each form.
        self._forms_met: list[Any] = []

    def begin_batch(self) -> None:
        """Forget the traces if a callback has changed what they froze."""
        if not self._compiler.active:
            return
        surroundings = self._watch()
        if surroundings != self._surroundings or len(self._forms) > MAX_FORMS_A_BATCH:
            self._forms, self._steps = [], []
        self._surroundings = surroundings
        self._forms_met = []

    def run(self, current: TensorDictBase, at_most: int) -> tuple[list[Leaves], TensorDictBase]:
        """The rows up to the first end of an episode. No row means: take a plain step."""
        objects, leaves = self._simulator.objects(), leaves_of(current)
        form = _form(objects, leaves)
        if form not in self._forms_met:
            self._forms_met.append(form)
        if len(self._forms_met) > MAX_FORMS_A_BATCH:
            self._compiler.refuse("the scenario's Python values keep changing")
            return [], current
        if form not in self._forms:
            self._steps.append(self._prepare(current))
            self._forms.append(form)
            objects = self._simulator.objects()  # A rehearsal replaces the tensors.
        step = self._steps[self._forms.index(form)]
        if step is None:
            return [], current

        before = [*objects.tensors, *leaves.values()]
        inputs = [tensor.contiguous() for tensor in before]
        rows: list[Leaves] = []
        while len(rows) < at_most and (row := step(inputs)) is not None:
            rows.append(row)
            if row["next", "done"].any():
                break
        if not rows:
            return [], current
        for index in step.changed:
            before[index] = inputs[index].clone()  # Results may share memory with the rows.
        n_state = len(objects.tensors)
        objects.rebind(before[:n_state])
        return rows, with_leaves(current, dict(zip(leaves, before[n_state:], strict=True)))

    def _form(self, current: TensorDictBase) -> Any:
        return _form(self._simulator.objects(), leaves_of(current))

    def _watch(self) -> list:
        objects = self._simulator.objects()
        classes = dict.fromkeys(map(type, objects.objects))
        env = self._simulator.env
        watched = [self._policy, env.transform, *classes, *objects.opaque]
        return fingerprint(watched, known=[env, *objects.objects])

    def _prepare(self, current: TensorDictBase) -> _Step | None:
        with self._compiler.attempt():
            if self._is_settled(current):
                return self._compile(current)
        return None

    def _is_settled(self, current: TensorDictBase) -> bool:
        """Whether a step changes only tensors. The first ever also creates attributes."""
        refuse_hooks(self._policy)
        forms, graphs = [self._form(current)], []
        with self._simulator.rehearsal(), torch.random.fork_rng(devices=[]):
            for _ in range(2):
                surroundings = self._watch()
                _, current = self._transition(current)
                forms.append(self._form(current))
                graphs.append(self._simulator.objects())
            if forms[1] != forms[2]:
                raise Untraceable(f"each step changes {graphs[0].first_difference(graphs[1])}")
            if surroundings != self._watch():
                raise Untraceable("each step changes a global, or a Python value of the policy")
        return forms[0] == forms[1]

    def _compile(self, current: TensorDictBase) -> _Step:
        objects, leaves = self._simulator.objects(), leaves_of(current)
        n_state = len(objects.tensors)
        changed: list[int] = []
        row_keys: list[Any] = []

        def step(tracer: Tracer, inputs: list[Tensor]) -> list[Tensor]:
            versions = [tensor._version for tensor in inputs]
            objects.rebind(inputs[:n_state])
            given = with_leaves(current, dict(zip(leaves, inputs[n_state:], strict=True)))
            tracer.python_state = self._python_state
            with self._simulator.traced(tracer):
                row, following = self._transition(given)
            state = self._simulator.objects().tensors
            written = {i for i, tensor in enumerate(inputs) if tensor._version != versions[i]}
            if written & (_sharing_memory(objects.tensors) | _sharing_memory(state)):
                raise Untraceable("the scenario writes into a tensor that it also keeps a view of")
            after = [*state, *leaves_of(following).values()]
            changed.extend(i for i, t in enumerate(after) if t is not inputs[i] or i in written)
            row_keys.extend(leaves_of(row))
            return [*(after[index] for index in changed), *leaves_of(row).values()]

        with self._simulator.rehearsal():
            graph = self._compiler.trace(step, [*objects.tensors, *leaves.values()])
        program = self._compiler.build(
            graph, lambda candidate: self._try_out(_Step(candidate, changed, row_keys), current)
        )
        return _Step(program, changed, row_keys)

    def _python_state(self) -> Any:
        objects = self._simulator.objects()
        return objects.nodes, list(map(id, objects.tensors))

    def _try_out(self, step: _Step, current: TensorDictBase) -> None:
        """Compare `step` with the plain one, each time from the same state and noise."""
        env = self._simulator.env
        form, objects = self._form(current), self._simulator.objects()
        disagreeing: collections.Counter[str] = collections.Counter()
        compared = missed = 0
        with self._simulator.rehearsal(), torch.random.fork_rng(devices=[]):
            for _ in range(TRIAL_STEPS):
                inputs = [t.contiguous().clone() for t in self._inputs(current)]
                with torch.random.fork_rng(devices=[]):
                    row = step(inputs) if self._form(current) == form else {}
                plain_row, current = self._transition(current)
                missed += row is None
                if row:
                    pairs = [(str(key), row[key], plain_row[key]) for key in row]
                    states = zip(inputs, self._inputs(current), strict=True)
                    for name, value, plain in [*pairs, *(("its state", *pair) for pair in states)]:
                        atol = TIGHT if "observation" in name else LOOSE
                        close = torch.isclose(value, plain, TIGHT, atol, equal_nan=True)
                        disagreeing[name] += int(close.logical_not().sum())
                        compared += close.numel() if name != "its state" else 0
                current = env.maybe_reset(current)
            if missed > TRIAL_STEPS // 10:
                raise Untraceable(f"{step.program.failed_line} branches on a tensor's value")
            if disagreeing.total() > MAX_DISAGREEING * compared:
                worst = disagreeing.most_common(1)[0][0]
                raise Untraceable(f"the traced step disagrees with the plain one in {worst}")
            for _ in range(TRIAL_RESETS):
                self._transition(env.reset())
                if (now := self._simulator.objects()).nodes != objects.nodes:
                    raise Untraceable(f"a reset changes {objects.first_difference(now)}")

    def _inputs(self, current: TensorDictBase) -> list[Tensor]:
        return [*self._simulator.objects().tensors, *leaves_of(current).values()]


def _form(objects: ObjectGraph, leaves: Leaves) -> Any:
    """All of a step's input but the content of its tensors."""
    return (
        objects.nodes,
        list(leaves),
        [(tensor.shape, tensor.dtype) for tensor in (*objects.tensors, *leaves.values())],
        [getattr(value, "__code__", None) for value in objects.opaque],
    )


def _sharing_memory(tensors: list[Tensor]) -> set[int]:
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    counts = collections.Counter(addresses)
    return {i for i, address in enumerate(addresses) if address and counts[address] > 1}
