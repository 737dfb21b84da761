"""Running a compiled step again and again, each time on the state that its last call produced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from benchmarl.compilation.ir.graph import GraphBreak, Layout
from benchmarl.compilation.runtime.lockstep import as_this_run
from benchmarl.compilation.runtime.noise import RandomInputs
from benchmarl.compilation.runtime.program import Backend, PackedTensors, Program
from benchmarl.compilation.runtime.routine import (
    Action,
    Copy,
    Routine,
    Run,
    StopUnless,
    When,
    WriteRow,
)
from benchmarl.torch_internals import clone_tensors, copy_tensors


class LoopWiring(NamedTuple):
    """Says how one step's results become the next step's arguments.

    The graph returns the changed arguments, then the step's outputs, and then whether to stop.
    """

    changed: list[int]  # The indices of the arguments that the step changes.
    in_place: set[int]  # Those of them that the eager code mutates and does not replace.
    output_keys: list[Any]
    # New tensors may share a storage, and a reset may rely on that. Each entry holds the number of
    # elements in one storage, and the layout and offset of each argument that views it.
    views: list[tuple[int, dict[int, tuple[Layout, int]]]]


class Reset(NamedTuple):
    """A compiled reset that is valid now, and the function that counts one call of it."""

    loop: Loop
    count_call: Callable[[], None]


class StopHandler(Protocol):
    """Makes the resets within one run of a loop.

    Attributes:
        done: The loop's own flags, which say for each environment whether it has to be reset.
    """

    done: Tensor

    def __call__(self) -> bool:
        """Make the reset that is due, with `Loop.insert`, and return whether that has worked."""

    def list_resets(self) -> Sequence[Reset | None]:
        """Return the reset of all environments and that of some, for a loop that cannot call."""


class _Destination(NamedTuple):
    """The memory for the outputs of a run, with the routine that fills it."""

    key: tuple  # The memory's address, the number of steps that it holds, and what follows a stop.
    routine: Routine
    stops: Tensor  # Whether each step has asked to stop.


class Loop:
    """A program that runs repeatedly, each time on the state that its last call produced.

    Attributes:
        has_stopped: Whether the last `run` ended with a request to stop that nothing has handled.
    """

    def __init__(self, backend: Backend, wiring: LoopWiring, noise: RandomInputs | None = None):
        self.wiring, graph = wiring, backend.graph
        self.has_stopped = False
        *results, stop_flag, _ = (graph.layouts[value] for value in graph.results)
        if any(layout.device != stop_flag.device for layout in results):
            raise GraphBreak(f"it changes a tensor that is not on {stop_flag.device}")
        n_changed = len(wiring.changed)
        self._before, self._after = (
            PackedTensors(results[:n_changed], stop_flag.device) for _ in range(2)
        )
        self.outputs = PackedTensors(results[n_changed:], stop_flag.device)
        self._should_stop = stop_flag.zeros()
        carried = dict(zip(wiring.changed, self._before.tensors, strict=True))
        arguments = [
            carried[i] if i in carried else graph.layouts[value].zeros()
            for i, value in enumerate(graph.arguments)
        ]
        targets = [*self._after.tensors, *self.outputs.tensors, self._should_stop]
        self.program = Program(backend, arguments, targets, noise)
        self._read = [arguments[i] for i in self.program.reads]
        self._destination: _Destination | None = None
        self._unpacked: tuple[Any, dict[Any, Tensor]] = None, {}
        self._insertions: dict[Loop, _Insertion] = {}
        self._may_draw_ahead = True
        # The rest belongs to the current run.
        self._start: Sequence[Tensor] = ()
        self._handler: StopHandler | None = None
        self._is_drawing_ahead = True
        self._applied: list[LoopWiring] = []  # What has changed the state, in order of last use.

    def run(
        self, tensors: Sequence[Tensor], storage: Tensor, handler: StopHandler | None = None
    ) -> int:
        """Step from the state `tensors`, and return the number of steps that were completed.

        Each step's packed outputs go into one row of `storage`. The loop ends when a guard fails,
        when `storage` is full, or when a step asks to stop and `handler` cannot reset.
        """
        self._start, self._handler, self._applied = tensors, handler, []
        if self._read:
            copy_tensors(self._read, [tensors[i] for i in self.program.reads])
        steps, self.has_stopped, stops = self._take_steps(storage)
        is_insertion_last = self._applied and not self.has_stopped and bool(stops[steps - 1])
        self._applied.insert(len(self._applied) - bool(is_insertion_last), self.wiring)
        self._start, self._handler = (), None
        return steps

    def _take_steps(self, storage: Tensor) -> tuple[int, bool, Tensor]:
        """Return the number of steps, whether a stop has ended them, and which asked to stop."""
        _, routine, stops = self._get_destination(storage)
        self._is_drawing_ahead = self._may_draw_ahead
        steps, stop, stride = 0, None, len(storage) if self._may_draw_ahead else 1
        for end in range(stride, len(storage) + 1, stride):
            steps, stop = self.program.repeat(routine, steps, end)
            if stop is not None or steps < end:
                break
        return steps, stop is not None, stops

    def insert(self, other: Loop) -> bool:
        """Between two steps, take one step of a loop with the same arguments, such as a reset.

        Returns:
            Whether that worked. If not, neither the state nor any random state has changed.
        """
        if other not in self._insertions:
            self._insertions[other] = _Insertion(other, self.program)
        insertion = self._insertions[other]
        if insertion.shares_a_stream:
            # The numbers that it should get have been drawn for later steps.
            self._may_draw_ahead = False
            if self._is_drawing_ahead:
                return False
        if not self._applied:
            self._load_whole_state()
        if not insertion.run():
            return False
        self._note_applied(other.wiring)
        return True

    def _load_whole_state(self) -> None:
        """Fill the arguments that only another loop may read."""
        held, arguments = {*self.program.reads, *self.wiring.changed}, self.program.arguments
        if missing := [i for i in range(len(self._start)) if i not in held]:
            copy_tensors([arguments[i] for i in missing], [self._start[i] for i in missing])

    def _note_applied(self, wiring: LoopWiring) -> None:
        self._applied = [*(w for w in self._applied if w is not wiring), wiring]

    def _get_destination(self, storage: Tensor) -> _Destination:
        key = storage.data_ptr(), len(storage), self._identify_stop_actions()
        if self._destination is None or self._destination.key != key:
            stops = self._should_stop.new_zeros(len(storage))
            after_step: list[Action] = [
                Copy(self._before.memory, self._after.memory),
                WriteRow(storage, self.outputs.memory),
                WriteRow(stops, self._should_stop),
                *self._make_stop_actions(),
            ]
            self._destination = _Destination(key, self.program.make_routine([], after_step), stops)
        return self._destination

    def _identify_stop_actions(self) -> object:
        """Return a value that changes whenever `_make_stop_actions` has to be called again."""
        return None

    def _make_stop_actions(self) -> list[Action]:
        """Return the actions that reset after a step if it asks to stop, or else do stop."""
        return [When(self._should_stop, [Run(as_this_run(self._try_to_handle_stop))])]

    def _try_to_handle_stop(self) -> bool:
        return self._handler is not None and self._handler()

    def read_state(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the state after the last `run`, given the `tensors` that it started from."""
        tensors, arguments = list(tensors), self.program.arguments
        # This maps each replaced tensor to whatever has replaced it last.
        makers = {i: w for w in self._applied for i in w.changed if i not in w.in_place}
        # Other code may hold a tensor that is mutated, so that one keeps its identity.
        if mutated := {i for w in self._applied for i in w.in_place} - makers.keys():
            copy_tensors([tensors[i] for i in mutated], [arguments[i] for i in mutated])
        # A tensor that shares its memory with another is copied below.
        shared = {i for w in self._applied for _, views in w.views for i in views if makers[i] is w}
        separate = [i for i in makers if i not in shared]
        clones = clone_tensors([arguments[i] for i in separate]) if separate else ()
        for i, clone in zip(separate, clones, strict=True):
            tensors[i] = clone
        for wiring in self._applied:
            for size, views in wiring.views:
                memory = arguments[next(iter(views))].new_zeros(size)
                for i, ((shape, stride, *_), offset) in views.items():
                    if makers[i] is wiring:
                        view = memory.as_strided(shape, stride, offset)
                        tensors[i] = view
                        if 0 in stride:  # Torch refuses to write to an element several times.
                            once = tuple(slice(None if step else 1) for step in stride)
                            view[once] = arguments[i][once]
                        else:
                            view.copy_(arguments[i])
        return tensors

    def unpack_outputs(self, storage: Tensor) -> dict[Any, Tensor]:
        """Return the outputs in `storage` by their keys, as views."""
        key = storage.data_ptr(), storage.shape
        if self._unpacked[0] != key:
            views = zip(self.wiring.output_keys, self.outputs.unpack(storage), strict=True)
            self._unpacked = key, dict(views)
        return self._unpacked[1]


class _Insertion:
    """The step of one loop, bound to the arguments of another's program, which it updates."""

    def __init__(self, loop: Loop, host: Program):
        backend = loop.program.backend
        self._program = program = Program(backend, host.arguments)
        self.shares_a_stream = not program.noise.streams.isdisjoint(host.noise.streams)
        targets = [host.arguments[i] for i in loop.wiring.changed]
        keep = map(Copy, targets, program.results)
        self._routine = backend.make_routine(
            [Run(program.kernel), StopUnless(program.guards), *keep]
        )

    def run(self) -> bool:
        noise = self._program.noise
        restore_rng = noise.save_rng()
        noise.draw()
        if self._routine.run(0, 1) is None:
            return True
        restore_rng()
        return False
