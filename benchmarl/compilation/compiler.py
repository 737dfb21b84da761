"""The choice between compiled and plain for one part of a run, and its state."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from benchmarl.compilation.cache import CachedLibrary
from benchmarl.compilation.graph import Graph, Program
from benchmarl.compilation.recorder import Scalar, Unavailable, Untraceable
from benchmarl.compilation.tracing import Traceable, trace

# A value that keeps changing would cost a compile each time.
MAX_GRAPHS = 3
# After this many calls in a row have failed a guard, the other branch is traced.
MAX_MISSES = 20


def require_cpu(tensors: Sequence[Tensor]) -> None:
    if any(tensor.device.type != "cpu" for tensor in tensors):
        raise Unavailable("only the CPU has a compiled path")


class Compiler:
    """Traces, checks and compiles one part, or gives up for the rest of the run.

    Compiled and plain results differ by rounding, so every choice made here is state:
    a restored run has to make the same ones.
    """

    def __init__(self, part: str, *, enabled: bool, insist: bool, say: Callable[[str], None]):
        """With `insist`, a run that could not compile on its last machine tries again."""
        self.part = part
        self.enabled = enabled
        self.refusal: str | None = None
        self.seconds = 0.0
        self._say = say
        self._insist = insist
        self._was_unavailable = False
        self._misses = 0
        self._decisions: dict[str, Scalar] = {}
        self._trusted: list[str] = []

    @property
    def active(self) -> bool:
        return self.enabled and self.refusal is None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Surrounds `trace` and `build`. `Untraceable` ends the block, and is reported."""
        start = time.perf_counter()
        try:
            yield
        except Untraceable as error:
            self._was_unavailable = isinstance(error, Unavailable)
            self.refuse(str(error))
        finally:
            self.seconds += time.perf_counter() - start

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self._say(f"{self.part} runs plain, not compiled: {reason}.")

    def is_stale(self, *, missed: bool) -> bool:
        """Told of each call. True means: forget the programs, and trace again."""
        self._misses = self._misses + 1 if missed else 0
        if self._misses < MAX_MISSES:
            return False
        self._misses, self._decisions = 0, {}
        return True

    def trace(self, function: Traceable, arguments: Sequence[Tensor]) -> Graph:
        require_cpu(arguments)
        return trace(function, arguments, self._decisions)

    def build(self, graph: Graph, check: Callable[[Program], None]) -> Program:
        """`check` raises `Untraceable` when a program disagrees with the plain code."""
        is_new = graph.digest not in self._trusted
        if is_new and len(self._trusted) == MAX_GRAPHS:
            raise Untraceable("a Python value that it reads keeps changing")
        if is_new:
            check(Program(graph, graph.interpreted()))
        library = CachedLibrary(graph)
        if not library.path.exists():
            self._say(f"{self.part} is being compiled: about a minute, once.")
            try:
                library.build()
            except Untraceable:
                if not is_new:
                    self._say("Results will differ from an unbroken run's, which stays compiled.")
                raise
        program = Program(graph, library.load())
        if is_new:
            check(program)
            self._trusted.append(graph.digest)
        return program

    def state_dict(self) -> dict[str, Any]:
        return {
            "refusal": self.refusal,
            "was_unavailable": self._was_unavailable,
            "misses": self._misses,
            "decisions": dict(self._decisions),
            "trusted": list(self._trusted),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._decisions = dict(state["decisions"])
        self._trusted = list(state["trusted"])
        self._misses = state["misses"]
        if self._insist and state["was_unavailable"]:
            self._say(f"{self.part} ran plain so far. If it compiles here, it rounds differently.")
        elif self.active and state["refusal"] is not None:
            self._was_unavailable = state["was_unavailable"]
            self.refuse(state["refusal"])
