"""The decision between compiled and eager execution, for each part of a run.

A part is something that compiles on its own, such as collection or one group's update.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from benchmarl.compilation.backends.selection import select_backend
from benchmarl.compilation.debug import print_plan, read_debug_topics
from benchmarl.compilation.ir.graph import (
    BackendUnavailable,
    Graph,
    GraphBreak,
    GuardFailure,
    SideEffect,
)
from benchmarl.compilation.runtime.program import Backend
from benchmarl.compilation.trace.dispatch_recorder import Scalar
from benchmarl.compilation.trace.loop_unrolling import double_rounds, is_loop_failure
from benchmarl.compilation.trace.python_guards import Guards
from benchmarl.compilation.trace.tracer import Traceable, trace

# Raise this with a change that makes a run round differently, or draw other random numbers.
# Checkpoints that do not name a version have the first.
NUMERICS_VERSION = 2

# A Python value that keeps changing would cause a recompilation each time. A part may therefore
# compile this many graphs, and one more for every `CALLS_PER_RECOMPILE` compiled calls.
INITIAL_RECOMPILE_LIMIT, CALLS_PER_RECOMPILE = 12, 2000
# After this many guard failures in a row, the part is traced again on the branch that it now takes.
MAX_CONSECUTIVE_GUARD_FAILURES = 20
# An unrolled loop gets more rounds once it has had too few this often, within this many calls.
SHORT_LOOPS, SHORT_LOOP_CALLS = 4, 100
# This many calls in a row may have a side effect, such as printing a greeting or loading a file.
MAX_CONSECUTIVE_SIDE_EFFECTS = 4
# A recheck costs as much as up to 400 compiled calls, so this keeps rechecks under 1% of the time.
CALLS_BETWEEN_RECHECKS = 50_000


@dataclasses.dataclass
class RecheckSchedule:
    """Says in which iterations each part repeats one compiled call eagerly, as a last defense.

    The schedule depends only on the iteration count, so a restored run rechecks at the same points.

    Args:
        calls_per_iteration: The number of environment steps and updates in one iteration.
        frames_per_iteration: The number of frames that one iteration collects, if it is fixed.
        iterations_done: Returns how many iterations the run has finished.
        total_iterations: Returns how many iterations the run has. The last is always rechecked.
        on_mismatch: One function for each part, which makes it eager for the given reason.
    """

    calls_per_iteration: int
    frames_per_iteration: int | None
    iterations_done: Callable[[], int]
    total_iterations: Callable[[], int]
    on_mismatch: list[Callable[[str], None]] = dataclasses.field(default_factory=list)

    @property
    def interval(self) -> int:
        """The number of iterations from one recheck to the next."""
        return -(-CALLS_BETWEEN_RECHECKS // self.calls_per_iteration)

    def is_due(self) -> bool:
        """Return whether the current iteration has a recheck."""
        current = self.iterations_done() + 1
        return current % self.interval == 0 or current == self.total_iterations()

    def describe_doubt(self) -> tuple[str, str]:
        """Say in words where this iteration began, and where the last recheck before it did."""
        done, frames = self.iterations_done(), self.frames_per_iteration
        verified = max(done // self.interval * self.interval - 1, 0)
        if frames is None:
            return f"{done:,} iterations", f"iteration {verified:,}"
        return f"{done * frames:,} frames", f"frame {verified * frames:,}"


class Compiler:
    """Keeps track of whether one part of a run is compiled, and of why it is not.

    Compiled and eager results differ by rounding. Every decision made here is therefore saved in
    the checkpoint, so that a restored run makes the same ones.

    Args:
        part: The part's name in messages, such as "Collection".
        enabled: Whether to compile at all.
        retry_unavailable: Whether a restored run tries to compile again after its last machine
            was unable to.
        log: Receives the messages for the user.
        rechecks: The run's schedule of rechecks. Without one there are none.

    Attributes:
        graph_break_reason: Why the part has fallen back to eager for good, if it has.
        was_unavailable: Whether that reason is the machine, and not the code.
        calls: The number of compiled calls so far.
        guard_failures: The number of single calls that ran eagerly because a guard failed.
        extra_state: Other values that the part's decisions depend on. They are saved too.
    """

    def __init__(
        self,
        part: str,
        *,
        enabled: bool,
        retry_unavailable: bool,
        log: Callable[[str], None],
        rechecks: RecheckSchedule | None = None,
    ):
        read_debug_topics()  # Report a misspelled word now, and not in the middle of a trace.
        self.part = part
        self.enabled = enabled
        self.graph_break_reason: str | None = None
        self.was_unavailable = False
        self.calls = self.guard_failures = 0
        self.last_guard_failure: str | None = None
        self.extra_state: dict[str, Any] = {}
        self._log = log
        self._retry_unavailable = retry_unavailable
        self._consecutive_failures = 0
        self._specialized_values: dict[str, Scalar] = {}
        self._verified_digests: list[str] = []
        self._rechecks = rechecks
        # The iteration of each recent failure of the guards on Python values.
        self._invalidations: list[int | None] = []
        self._last_rechecked_iteration: int | None = None
        if rechecks is not None:
            rechecks.on_mismatch.append(self._on_recheck_mismatch)

    @property
    def active(self) -> bool:
        """Whether the part is compiled, or will be at its next call."""
        return self.enabled and self.graph_break_reason is None

    @property
    def has_run(self) -> bool:
        """Whether the part has either compiled a graph or fallen back to eager."""
        return bool(self._verified_digests or self.graph_break_reason)

    @property
    def recompile_limit(self) -> int:
        """The number of distinct graphs that the part may have compiled by now."""
        return INITIAL_RECOMPILE_LIMIT + self.calls // CALLS_PER_RECOMPILE

    def for_part(self, part: str, *, enabled: bool = True, is_quiet: bool = False) -> Compiler:
        """Return a new compiler with the same settings, for another part of the same run.

        With `is_quiet`, only the report tells when the part falls back to eager.
        """
        return Compiler(
            part,
            enabled=enabled and self.enabled,
            retry_unavailable=self._retry_unavailable,
            log=(lambda _: None) if is_quiet else self._log,
            rechecks=self._rechecks,
        )

    # Tracing and building.

    def trace(self, function: Traceable, arguments: Sequence[Tensor], batch_size: int) -> Graph:
        """Trace one call, along the branches that the part was specialized to before.

        After a restore, those branches may raise on the current data. An uninterrupted run still
        has its graph and would only see a guard fail, so this raises `GuardFailure` too.
        """
        is_retrace = self._is_specialized
        try:
            return trace(function, arguments, self._specialized_values, batch_size)
        except SideEffect as effect:
            if not is_retrace:
                self._specialized_values = {}
            raise self.classify_side_effect(effect) from None
        except GraphBreak as error:
            if is_retrace and error.__cause__ is not None:
                raise GuardFailure(str(error)) from error
            raise

    def classify_side_effect(self, effect: SideEffect) -> Exception:
        """Return a `GuardFailure` while the effect may be a rare one, and else the effect itself.

        The former makes only this call eager, and the latter the rest of the run.
        """
        if self._is_specialized or self._consecutive_failures < MAX_CONSECUTIVE_SIDE_EFFECTS:
            return GuardFailure(str(effect))
        return effect

    def build_backend(self, graph: Graph, changed_value: str) -> Backend:
        """Compile `graph`, unless it is a new one and the recompile limit has been reached.

        `changed_value` names what has changed since the last graph, for the message in that case.
        """
        if not self.is_verified(graph) and len(self._verified_digests) >= self.recompile_limit:
            raise GraphBreak(f"{changed_value} keeps changing")
        backend = select_backend(graph)
        print_plan(self.part, backend)
        return backend

    def is_verified(self, graph: Graph) -> bool:
        """Return whether this graph has agreed with the eager code, before a restore or since."""
        return graph.digest in self._verified_digests

    def mark_verified(self, graph: Graph) -> None:
        self._verified_digests.append(graph.digest)

    @property
    def _is_specialized(self) -> bool:
        return bool(self._specialized_values and self._verified_digests)

    # Graph breaks.

    @contextlib.contextmanager
    def catch_graph_break(self) -> Iterator[None]:
        """Fall back to eager if the block raises `GraphBreak`, and suppress the exception."""
        try:
            yield
        except GraphBreak as error:
            self.was_unavailable = isinstance(error, BackendUnavailable)
            if self.was_unavailable and self._verified_digests:
                self._log("Results will differ from an uninterrupted run's, which stays compiled.")
            self.fall_back_to_eager(str(error))

    def fall_back_to_eager(self, reason: str) -> None:
        """Run the part eagerly from now on, and tell the user why."""
        self.graph_break_reason = reason
        self._log(f"{self.part} runs eagerly, not compiled: {reason}.")

    # Guards.

    def record_calls(self, calls: int, failure: str) -> bool:
        """Count compiled calls, and return whether the caller should trace again.

        Args:
            calls: The number of consecutive calls that succeeded. 0 means that a guard failed.
            failure: Describes that guard.
        """
        self.calls += calls
        if calls:
            self._consecutive_failures = 0
            return False
        self.guard_failures += 1
        self.last_guard_failure = failure
        self._consecutive_failures += 1
        if is_loop_failure(failure) and self._is_loop_often_short() and self.lengthen_loop(failure):
            self._consecutive_failures = 0
            return True
        if self._consecutive_failures < MAX_CONSECUTIVE_GUARD_FAILURES:
            return False
        self._consecutive_failures, self._specialized_values = 0, {}
        return True

    def lengthen_loop(self, failure: str) -> bool:
        """Give later traces more rounds of the loop that has caused `failure`, if that can be."""
        return double_rounds(self._specialized_values, failure)

    def _is_loop_often_short(self) -> bool:
        """Count a loop that had too few rounds, and return whether that has become frequent."""
        recent = [*self.extra_state.get("short_loops", ()), self.calls][-SHORT_LOOPS:]
        is_frequent = len(recent) == SHORT_LOOPS and self.calls - recent[0] < SHORT_LOOP_CALLS
        self.extra_state["short_loops"] = [] if is_frequent else recent
        return is_frequent

    def guards_hold(self, guards: Guards, *scope: Any) -> bool:
        """Return `guards.hold(*scope)`, and fall back to eager if they fail too often.

        Only failures within one iteration count, because a restored run does not see the others.
        """
        holds, iteration = guards.hold(*scope), self._iteration
        if not holds and guards.iteration == iteration:
            earlier = [each for each in self._invalidations if each == iteration]
            self._invalidations = [*earlier, iteration]
            if len(self._invalidations) > INITIAL_RECOMPILE_LIMIT and self.active:
                self.fall_back_to_eager("a Python value that it reads keeps changing")
        self.mark_current(guards)
        return holds

    def mark_current(self, guards: Guards) -> None:
        """Note that `guards` were made or checked in this iteration."""
        guards.iteration = self._iteration

    @property
    def _iteration(self) -> int | None:
        return None if self._rechecks is None else self._rechecks.iterations_done()

    # Rechecks.

    @property
    def is_recheck_due(self) -> bool:
        """Whether the next compiled call has to be compared with the eager code first."""
        schedule = self._rechecks
        if schedule is None or self._last_rechecked_iteration == schedule.iterations_done():
            return False
        return schedule.is_due()

    def record_recheck(self, mismatch: str | None) -> None:
        """Record a recheck. If it found a `mismatch`, all parts of the run fall back to eager."""
        schedule = self._rechecks
        assert schedule is not None
        self._last_rechecked_iteration = schedule.iterations_done()
        if mismatch is None:
            return
        now, verified = schedule.describe_doubt()
        reason = (
            f"an eager repeat at {now} disagreed with compiled code ({self.part}: "
            f"{mismatch}), so results after {verified} are in doubt"
        )
        self._log(f"The whole run continues eagerly, not compiled: {reason}.")
        for on_mismatch in schedule.on_mismatch:
            on_mismatch(reason)

    @property
    def doubt(self) -> str | None:
        """Why the run's results are in doubt, if a recheck of any of its parts has failed."""
        return self.extra_state.get("doubt")

    def _on_recheck_mismatch(self, reason: str) -> None:
        self.extra_state["doubt"] = reason
        if self.active:
            self.graph_break_reason = reason

    # Reporting and saving.

    def report(self) -> str:
        """Return the part's line in `Experiment.compile_report()`."""
        if not self.enabled:
            return f"{self.part}: eager, as experiment.compile says."
        if self.graph_break_reason is not None:
            return f"{self.part}: eager, because {self.graph_break_reason}."
        if not self._verified_digests:
            return f"{self.part}: not run yet."
        counts = f"{len(self._verified_digests)} graph(s), {self.calls:,} calls"
        line = f"{self.part}: compiled ({counts})."
        if self.guard_failures:
            line += (
                f" {self.guard_failures:,} more ran eagerly, "
                f"the last because {self.last_guard_failure}."
            )
        return line

    def state_dict(self) -> dict[str, Any]:
        # The keys are part of the checkpoint format.
        return {
            "version": NUMERICS_VERSION,
            "refusal": self.graph_break_reason,
            "was_unavailable": self.was_unavailable,
            "misses": self._consecutive_failures,
            "decisions": dict(self._specialized_values),
            "trusted": list(self._verified_digests),
            "counts": (self.calls, self.guard_failures, self.last_guard_failure),
            "notes": copy.deepcopy(self.extra_state),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore the part's decisions. None is the state of a part that has not run."""
        if state is None:
            return
        self.calls, self.guard_failures, self.last_guard_failure = state["counts"]
        if state.get("version") != NUMERICS_VERSION and "doubt" not in state["notes"]:
            # Another version's graphs would use up the recompile limit, and its graph breaks may
            # no longer be any. Only a part whose results are in doubt stays as it was.
            return
        self._specialized_values = dict(state["decisions"])
        self._verified_digests = list(state["trusted"])
        self._consecutive_failures = state["misses"]
        self.extra_state = copy.deepcopy(state["notes"])
        if self._retry_unavailable and state["was_unavailable"]:
            self._log(
                f"{self.part} has run eagerly so far. If it compiles on this machine, "
                "its results will be rounded differently from now on."
            )
        elif self.active and state["refusal"] is not None:
            self.was_unavailable = state["was_unavailable"]
            self.fall_back_to_eager(state["refusal"])
