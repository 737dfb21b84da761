"""The collection step, policy and simulator together, as one compiled graph."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from benchmarl.compilation.compiler import Compiler, require_cpu
from benchmarl.compilation.graph import Program
from benchmarl.compilation.objects import Node, ObjectGraph, first_difference, sharing_memory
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


class _Form(NamedTuple):
    """All of a step's input but the content of its tensors."""

    nodes: list[Node]
    keys: list[Any]
    shapes: list[Any]
    code: list[Any]  # The scenario's classes and functions, with the globals that they read.

    @classmethod
    def of(cls, objects: ObjectGraph, leaves: Leaves) -> _Form:
        shapes = [(tensor.shape, tensor.dtype) for tensor in (*objects.tensors, *leaves.values())]
        code = [*dict.fromkeys(map(type, objects.objects)), *objects.opaque]
        return cls(objects.nodes, list(leaves), shapes, fingerprint(code, known=objects.objects))


@dataclasses.dataclass
class _Step:
    """A program's inputs are the simulator's tensors, then the step's input.

    Its results are the inputs that changed, then the row.
    """

    program: Program
    changed: list[int]
    in_place: set[int]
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
        self._forms: list[_Form] = []
        self._steps: list[_Step | None] = []  # One for each form.
        self._forms_met: list[_Form] = []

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
        step = self._step_for(_Form.of(objects, leaves), current)
        if step is None:
            return [], current

        tensors = [*objects.tensors, *leaves.values()]
        inputs = [tensor.contiguous() for tensor in tensors]
        rows: list[Leaves] = []
        while len(rows) < at_most and (row := step(inputs)) is not None:
            rows.append(row)
            if row["next", "done"].any():
                break
        if self._compiler.is_stale(missed=not rows):
            self._forms, self._steps = [], []
        if not rows:
            return [], current
        n_state = len(objects.tensors)
        for index in step.changed:
            if index in step.in_place:
                tensors[index].copy_(inputs[index])  # A callback may hold this tensor.
            else:
                tensors[index] = inputs[index].clone()  # Results may share memory with the rows.
        objects.rebind(tensors[:n_state])
        return rows, with_leaves(current, dict(zip(leaves, tensors[n_state:], strict=True)))

    def _form(self, current: TensorDictBase) -> _Form:
        return _Form.of(self._simulator.objects(), leaves_of(current))

    def _watch(self) -> list:
        env = self._simulator.env
        return fingerprint([self._policy, env.transform], known=[env])

    def _step_for(self, form: _Form, current: TensorDictBase) -> _Step | None:
        if form not in self._forms_met:
            self._forms_met.append(form)
        if len(self._forms_met) > MAX_FORMS_A_BATCH:
            culprit = first_difference(self._forms_met[-2].nodes, form.nodes)
            self._compiler.refuse(f"{culprit} keeps changing")
            return None
        if form not in self._forms:
            step = None
            with self._compiler.attempt():
                step = self._compile(current)
            self._forms.append(form)
            self._steps.append(step)
        return self._steps[self._forms.index(form)]

    def _compile(self, current: TensorDictBase) -> _Step | None:
        """None if this step changes more than tensors, as the first ever does."""
        refuse_hooks(self._policy)
        objects, leaves = self._simulator.objects(), leaves_of(current)
        require_cpu(objects.tensors)  # A rehearsal would use up a GPU's random stream.
        if objects.unreadable:
            raise Untraceable(f"the scenario holds a {objects.unreadable[0]}, which cannot be read")
        form, n_state = _Form.of(objects, leaves), len(objects.tensors)
        changed: list[int] = []
        in_place: set[int] = set()
        row_keys: list[Any] = []

        def step(tracer: Tracer, inputs: list[Tensor]) -> list[Tensor]:
            versions = [tensor._version for tensor in inputs]
            objects.rebind(inputs[:n_state])
            given = with_leaves(current, dict(zip(leaves, inputs[n_state:], strict=True)))
            tracer.python_state = self._python_state
            with self._simulator.traced(tracer):
                row, following = self._transition(given)
            if self._form(following) != form:
                return []
            after = self._inputs(following)
            written = {i for i, tensor in enumerate(inputs) if tensor._version != versions[i]}
            if written & (sharing_memory(objects.tensors) | sharing_memory(after[:n_state])):
                raise Untraceable("the scenario writes into a tensor that it also keeps a view of")
            changed[:] = (i for i, t in enumerate(after) if t is not inputs[i] or i in written)
            in_place.update(i for i in written if i < n_state and after[i] is inputs[i])
            row_keys[:] = leaves_of(row)
            return [*(after[index] for index in changed), *leaves_of(row).values()]

        with self._simulator.rehearsal(), torch.random.fork_rng(devices=[]):
            self._transition(current)  # Fills TorchRL's caches, which are no change.
        self._surroundings = self._watch()
        with self._simulator.rehearsal():
            graph = self._compiler.trace(step, [*objects.tensors, *leaves.values()])
        if not row_keys:
            return None
        if self._watch() != self._surroundings:
            raise Untraceable("each step changes a Python value of the policy or of a transform")

        def with_program(program: Program) -> _Step:
            return _Step(program, changed, in_place, row_keys)

        return with_program(
            self._compiler.build(graph, lambda p: self._try_out(with_program(p), current))
        )

    def _python_state(self) -> Any:
        objects = self._simulator.objects()
        return objects.nodes, list(map(id, objects.tensors))

    def _try_out(self, step: _Step, current: TensorDictBase) -> None:
        """Compare `step` with the plain one, each time from the same state and noise."""
        env = self._simulator.env
        form = self._form(current)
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
                _, current = self._transition(env.reset())
                if (now := self._form(current)) != form:
                    raise Untraceable(f"a reset changes {first_difference(form.nodes, now.nodes)}")

    def _inputs(self, current: TensorDictBase) -> list[Tensor]:
        return [*self._simulator.objects().tensors, *leaves_of(current).values()]
