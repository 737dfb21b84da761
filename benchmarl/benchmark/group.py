"""Trains a group of runs in one worker, in lockstep, each with the bits that it has alone.

`process_state` swaps what libraries keep for the process. The user's own state is handled here.
Classes that a script defines arrive pickled, so each run gets its own. Imported modules are shared,
and are checked before each switch: a run that has changed one keeps its turn until it ends, and the
change is then undone. So no run ever sees what another has changed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from benchmarl.benchmark import worker
from benchmarl.benchmark.group_size import count_runs_that_fit
from benchmarl.benchmark.internals import load_with_own_classes
from benchmarl.benchmark.isolation import InitialState
from benchmarl.benchmark.worker import Attempt, AttemptResult
from benchmarl.compilation.runtime.lockstep import Abandoned, Lockstep, end_iteration
from benchmarl.data.replay.free_memory import get_free_memory, record_estimates
from benchmarl.formatting import log_message
from benchmarl.gpu_memory import is_out_of_gpu_memory

# From this many runs on, it pays to hide their objects from the garbage collector.
MIN_RUNS_TO_FREEZE = 4
_GPU_FAULT = "a kernel of one of the runs has failed on the GPU"


@dataclasses.dataclass
class Group:
    """The attempts that one worker makes at the same time.

    Attributes:
        attempts: One for each run. A single one is trained in the ordinary way.
        memory_shares: If given, only as many runs start as fit into these fractions of the memory
            of "cpu" and "cuda". The others are sent back.
    """

    attempts: Sequence[Attempt]
    memory_shares: Mapping[str, float] | None = None


def run_group(group: Group) -> list[AttemptResult]:
    """Make each attempt, until all of the runs have finished, failed or been stopped."""
    if len(group.attempts) == 1:
        return [worker.run_attempt(group.attempts[0])]
    try:
        shared = _capture_shared_state(group.attempts)
    except Exception:  # Each run meets this error again, and reports it in its own log.
        return [AttemptResult("stopped", max_group_size=1) for _ in group.attempts]
    if unwatchable := shared.find_unwatchable():
        why = _explain_training_alone(f"changes to {', '.join(unwatchable)} cannot be watched")
        return [AttemptResult("stopped", messages=[why], max_group_size=1) for _ in group.attempts]
    _allow_more_open_files()
    return _GroupTrainer(group, shared).run()


def _capture_shared_state(attempts: Sequence[Attempt]) -> InitialState:
    """Import the runs' modules, and take a snapshot of all that their code shares.

    It is taken from spare copies of the jobs, so whatever changes in it belongs to no single run.
    """
    if attempts[0].working_folder.is_dir():
        os.chdir(attempts[0].working_folder)
    jobs = (load_with_own_classes(attempt.job) for attempt in attempts)
    by_code = {repr(job.code[0].pieces): job for job in jobs}
    return InitialState([part for job in by_code.values() for part in job.parts])


def _explain_training_alone(reason: str) -> str:
    return f"This run trains alone, not together with others, because {reason}."


def _allow_more_open_files() -> None:
    """Raise the limit, which is often 1,024. Each run keeps dozens of log files open."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _GroupTrainer:
    """Trains each run of a group as `worker` does, on the threads of a `Lockstep`."""

    def __init__(self, group: Group, shared: InitialState):
        # This imports VMAS, which a sweep's own process can do without.
        from benchmarl.benchmark.process_state import ProcessState, find_library_sessions

        self._group, self._shared = group, shared
        self._find_library_sessions = find_library_sessions
        self._lockstep = Lockstep(ProcessState(), self._may_switch)
        self._default_device = torch.get_default_device()
        self._n_built = 0
        self._freezes = len(group.attempts) >= MIN_RUNS_TO_FREEZE
        self._room: int | None = None  # How many runs fit, once the first has been built.

    def run(self) -> list[AttemptResult]:
        attempts = self._group.attempts
        outcomes = self._lockstep.run([functools.partial(self._attempt, a) for a in attempts])
        self._free_ended_runs()
        return [
            dataclasses.replace(self._to_result(each), needs_new_worker=worker.needs_new_worker())
            for each in outcomes
        ]

    def _to_result(self, outcome: Any) -> AttemptResult:
        """Send a run that was thrown out back to the sweep, which tries it in a smaller group."""
        if isinstance(outcome, AttemptResult):
            return outcome
        why = f"This run resumes from its checkpoint in a smaller group, because {outcome}."
        size = max(self._n_built // 2, 1)
        if isinstance(outcome, _NeedsOwnProcess):
            why, size = _explain_training_alone(str(outcome)), 1
        elif not isinstance(outcome, Abandoned):
            why, size = _explain_training_alone(f"it raised {outcome!r}"), 1
        return AttemptResult("stopped", messages=[why], max_group_size=size)

    def _attempt(self, attempt: Attempt) -> AttemptResult:
        if self._room is not None and self._n_built >= self._room:
            return AttemptResult("stopped", max_group_size=self._room)
        if self._default_device.type != "cpu":  # A module has set it, for the main thread only.
            torch.set_default_device(self._default_device)
        try:
            result = worker.run_attempt(attempt, self._train)
        except Abandoned as error:
            reason = type(error)(*error.args)  # Its traceback would keep the run's tensors alive.
            if worker.note_gpu_fault(error):
                self._lockstep.abandon_others(_GPU_FAULT)
        else:
            if result.state == "failed":  # The sweep hears of it only when the whole group ends.
                worker.record_failure(attempt.folder, result.error)
            return result
        self._free_ended_runs()
        raise reason

    def _train(self, attempt: Attempt) -> Literal["finished", "stopped"]:
        try:
            with record_estimates() as estimates:
                experiment = load_with_own_classes(attempt.job).build(attempt.folder)
            self._n_built += 1
            if self._room is None and self._group.memory_shares is not None:
                self._room = _count_room(estimates, self._group.memory_shares)
            after_iteration = functools.partial(self._end_iteration, itertools.count())
            return worker.train_experiment(experiment, attempt, after_iteration)
        except Exception as error:
            if isinstance(error, MemoryError) or is_out_of_gpu_memory(error):
                raise Abandoned("memory ran out") from error
            if worker.note_gpu_fault(error):  # It shows in whichever run waits for the GPU next.
                raise Abandoned(_GPU_FAULT) from error
            if "main thread" in str(error):  # As Python says when a signal's handler is set.
                raise _NeedsOwnProcess("it needs the main thread") from error
            raise
        finally:
            if unrestorable := worker.restore_process(self._shared):
                changed = ", ".join(unrestorable)
                self._lockstep.abandon_others(
                    f"another run has changed {changed}, which cannot be reset"
                )

    def _end_iteration(self, iterations: Iterator[int]) -> None:
        if next(iterations) == 0 and self._freezes:
            # What a run has built and traced by now stays, and would be scanned again and again.
            gc.collect()
            gc.freeze()
        end_iteration()

    def _free_ended_runs(self) -> None:
        """Release their memory now. Python's collector does not know how full a GPU is."""
        if self._freezes:
            gc.unfreeze()
        gc.collect()
        if self._freezes:
            gc.freeze()

    def _may_switch(self) -> bool:
        if changed := [*self._shared.find_changes(), *self._find_library_sessions()]:
            names = ", ".join(changed[:3])
            log_message(_explain_training_alone(f"it has changed {names}, which they would share"))
        return not changed


class _NeedsOwnProcess(Abandoned):
    """Ends a run that does what no run of a group can do."""


def _count_room(estimates: Mapping[tuple[str, str], int], shares: Mapping[str, float]) -> int:
    """Return how many runs fit, given the result of `record_estimates` for one of them."""
    needs, devices = dict.fromkeys(shares, 0), {"cpu": "cpu"}
    for (device, _), size in estimates.items():
        if (kind := torch.device(device).type) in shares:
            needs[kind], devices[kind] = needs[kind] + size, device
    capacities = {kind: shares[kind] * get_free_memory(name)[0] for kind, name in devices.items()}
    return count_runs_that_fit(needs, capacities)
