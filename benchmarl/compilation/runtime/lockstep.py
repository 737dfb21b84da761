"""Several runs in one process, whose routines are launched together.

Each run is ordinary code on a thread of its own, but only one thread is ever running. A run has its
turn until it ends an iteration, or reaches a routine that has a signature and *parks* there. Once
no run can go on, the parked routines of one signature go through one `Routine.run_together`.

The threads keep apart what torch holds for each thread, such as the gradient mode. What belongs to
the whole process is swapped at each switch.
"""

from __future__ import annotations

import contextvars
import functools
import queue
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from benchmarl.compilation.runtime.routine import Kernel, Passes, Routine, Stop
from benchmarl.rng import RngState, swap_rng

_this_thread = threading.local()


class SwappedState(RngState, Protocol):
    """What belongs to the whole process, although each run needs its own."""

    def get_numeric_modes(self) -> Hashable:
        """Return the calling run's settings that affect a kernel. One launch has the same."""


class Abandoned(KeyboardInterrupt):
    """Ends a run that cannot go on in its group. Its state must not be saved."""


def run_passes(routine: Routine, first: int, end: int) -> Stop | None:
    """Do what `routine.run` does. In a group, wait for the other runs' routines first."""
    # Verification takes single passes, and the observer of a trace or a dry run is a profiler.
    if routine.signature is not None and end - first > 1 and sys.getprofile() is None:
        run = _get_current_run()
        if run is not None and run.parked_at is None and run.may_switch():
            return run.park(Passes(routine, first, end))
    return routine.run(first, end)


def end_iteration() -> None:
    """In a group, wait until each of the other runs has ended an iteration too."""
    run = _get_current_run()
    if run is not None and run.may_switch():
        run.pause()


def as_this_run(kernel: Kernel) -> Kernel:
    """Wrap a routine's call of the run's own Python, which needs that run's thread and state."""
    run = _get_current_run()
    return kernel if run is None else functools.partial(run.call_kernel, kernel)


def _get_current_run() -> _Run | None:
    return getattr(_this_thread, "run", None)


class Lockstep:
    """Gives turns to a group of runs until all of them have returned.

    Args:
        state: The state to swap. Each run starts from its present value.
        may_switch: Is called on a run's thread before it gives up its turn. After one False, that
            run keeps its turn until it returns.
    """

    def __init__(self, state: SwappedState, may_switch: Callable[[], bool] = lambda: True):
        self.state, self.may_switch = state, may_switch
        self._runs: list[_Run] = []

    def run(self, functions: Sequence[Callable[[], Any]]) -> list[Any]:
        """Call each function as one run, and return what each has returned or raised."""
        with swap_rng(self.state):
            self._runs = [_Run(self, function) for function in functions]
            while runs := [run for run in self._runs if not run.has_returned]:
                self._run_iteration(runs)
        return [run.outcome for run in self._runs]

    def abandon_others(self, reason: str) -> None:
        """Make all runs but the calling one raise `Abandoned` in their next turn."""
        for run in self._runs:
            if run is not _get_current_run():
                run.error = Abandoned(reason)

    def _run_iteration(self, runs: list[_Run]) -> None:
        ready, parked = runs, dict[Hashable, list[_Run]]()
        while ready:
            for run in ready:
                run.resume()
                if run.parked_at is not None:
                    parked.setdefault(run.launch_key, []).append(run)
            # Keys stay in the order in which they were first met, which is that of an iteration's
            # phases. So a run that fell behind, as after a failed guard, catches up with the rest.
            key = next((key for key, waiting in parked.items() if waiting), None)
            ready, parked[key] = parked.get(key, []), []
            if len(batch := [run for run in ready if run.error is None]) > 1:
                batch[0].call(functools.partial(_launch, batch))


def _launch(batch: list[_Run]) -> None:
    """Run the parked routines together. This happens on the thread of the first run."""
    work = [run.parked_at for run in batch if run.parked_at is not None]
    try:
        stops = type(work[0].routine).run_together(work)
        for run, stop in zip(batch, stops, strict=True):
            run.is_launched, run.stop = True, stop
    except BaseException as error:  # Nothing tells whose fault it is, or how far each has come.
        for run in batch:
            run.error = Abandoned(f"a launch for several runs failed with {error!r}")


class _Run:
    """One run's thread. Other threads use `resume` and `call`, and wait while it has the turn."""

    def __init__(self, group: Lockstep, function: Callable[[], Any]):
        self.outcome: Any = None
        self.has_returned = self.is_launched = False
        self.parked_at: Passes | None = None
        self.launch_key: Hashable = None
        self.stop: Stop | None = None
        self.error: BaseException | None = None  # It is raised when the run is resumed.
        self._group, self._function = group, function
        self._state = group.state.get_state()
        self._keeps_turn = False
        # A request is a function to call, or None to resume. The reply returns the turn.
        self._requests: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._main,), daemon=True).start()

    def resume(self) -> None:
        """Let the run go on until it parks, ends an iteration or returns."""
        self.call(None)

    def call(self, request: Callable[[], Any] | None) -> Any:
        """Call a function that raises nothing on this run's thread, in this run's state."""
        self._group.state.set_state(self._state)
        self._requests.put(request)
        reply = self._replies.get()
        self._state = self._group.state.get_state()
        return reply

    def call_kernel(self, kernel: Kernel) -> bool:
        """Call the run's own Python from a routine. In a launch, an error stops only this run."""
        if self.parked_at is None:
            return kernel()

        def call_and_keep_error() -> bool:
            try:
                return kernel()
            except BaseException as error:
                self.error = error
                return False

        if _get_current_run() is self:
            return call_and_keep_error()
        with swap_rng(self._group.state):
            return self.call(call_and_keep_error)

    # The rest happens on the run's own thread.

    def may_switch(self) -> bool:
        self._keeps_turn = self._keeps_turn or not self._group.may_switch()
        return not self._keeps_turn

    def park(self, passes: Passes) -> Stop | None:
        self.parked_at, self.is_launched = passes, False
        self.launch_key = passes.routine.signature, self._group.state.get_numeric_modes()
        try:
            self.pause()
        finally:
            self.parked_at = None
        return self.stop if self.is_launched else passes.routine.run(passes.first, passes.end)

    def pause(self) -> None:
        self._replies.put(None)
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        while (request := self._requests.get()) is not None:
            self._replies.put(request())
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def _main(self) -> None:
        _this_thread.run = self
        try:
            self._wait_for_turn()
            self.outcome = self._function()
        except BaseException as error:
            self.outcome = error
        self.has_returned = True
        self._replies.put(None)
