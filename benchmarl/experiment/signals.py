"""Defer signals until the current iteration is finished and saved."""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

from benchmarl.collective import Collective
from benchmarl.monitoring.console import announce_stop

# submitit sets this environment variable in its jobs.
SUBMITIT_VARIABLE = "SUBMITIT_FOLDER"
# Slurm kills a job 90 seconds after submitit's warning, by default. A job that has not called
# submitit's handler by then is never requeued, which is worse than an older checkpoint.
SECONDS_TO_SAVE_BEFORE_REQUEUE = 60.0

_STOPS = (signal.SIGINT, signal.SIGTERM)
# Schedulers warn with these. They are deferred only if the program has a handler for them.
_WARNINGS = [s for s in signal.Signals if s.name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")]


class StopRequest:
    """A context that defers signals until `handle_pending`, which saves before they take effect.

    If the program has its own handler for a signal, as a submitit job has, that handler is then
    called, and training continues if it returns. Otherwise SIGINT and SIGTERM set `is_final`, and
    the caller must end the program with `exit`. A signal to one rank of `collective` stops all.
    """

    def __init__(
        self, numbers: Iterable[int] = (*_STOPS, *_WARNINGS), collective: Collective | None = None
    ) -> None:
        self._numbers, self._collective = numbers, collective or Collective()
        self._previous: dict[int, Any] = {}
        self._pending: list[int] = []
        self._final: int | None = None
        self._requeue_signal = _find_requeue_signal()
        self._timer: threading.Timer | None = None
        self._is_overdue = False

    @property
    def requested(self) -> bool:
        """Whether a signal is pending, or has asked the program to end."""
        return bool(self._pending) or self.is_final

    @property
    def is_final(self) -> bool:
        """Whether the work is saved and the program should end."""
        return self._final is not None

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():  # Only it can set handlers.
            for number in filter(None, {*self._numbers, self._requeue_signal}):
                if number in _STOPS or callable(signal.getsignal(number)):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._receive:  # A callback may have set its own.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        was_final = self.is_final
        self._deliver()
        if self.is_final and not was_final and kind is None:
            self.exit()

    def handle_pending(self, save: Callable[[], object]) -> None:
        """If signals are waiting, call `save` and then let them take effect."""
        if self._collective.any(bool(self._pending) and not self.is_final):
            save()
            self._deliver()
            self._final = next(filter(None, self._collective.gather_values(self._final)), None)

    def exit(self) -> NoReturn:
        """End the program as the signal asked, once the checkpoint is on disk."""
        if self._final == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _ends_program(self, number: int) -> bool:
        handler = self._previous[number]
        if handler == signal.SIG_IGN:
            return number == signal.SIGINT  # A shell ignores it for every background command.
        return not callable(handler) or handler is signal.default_int_handler

    def _receive(self, number: int, frame: FrameType | None) -> None:
        name = signal.Signals(number).name
        if self._ends_program(number):
            if self.is_final or any(map(self._ends_program, self._pending)):
                if self._collective.size > 1:  # A scheduler's signal also comes through torchrun.
                    return
                raise KeyboardInterrupt(f"Received {name} after another signal; interrupting.")
            self._pending.append(number)
            announce_stop(name)
        elif number not in self._pending:
            self._pending.append(number)
            if number == self._requeue_signal:
                self._timer = threading.Timer(SECONDS_TO_SAVE_BEFORE_REQUEUE, self._stop_waiting)
                self._timer.daemon = True
                self._timer.start()
        elif number in _STOPS or self._is_overdue:
            self._call_handler(number, frame)

    def _stop_waiting(self) -> None:
        """Send the requeue signal again, to deliver it although the save has not finished."""
        if self._requeue_signal is not None and self._requeue_signal in self._pending:
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, self._requeue_signal)

    def _deliver(self) -> None:
        while self._pending:
            number = self._pending[0]
            if self._ends_program(number):
                self._final = self._pending.pop(0)
            else:
                self._call_handler(number, None)

    def _call_handler(self, number: int, frame: FrameType | None) -> None:
        if number == self._requeue_signal and self._timer is not None:
            self._timer.cancel()
            self._is_overdue = False
        self._pending.remove(number)
        if callable(handler := self._previous[number]):
            handler(number, frame or inspect.currentframe())


@contextlib.contextmanager
def save_before_requeue(
    save: Callable[[], object], collective: Collective | None = None
) -> Iterator[None]:
    """Defer submitit's requeue signal during an iteration of a user's own loop, and then save."""
    number = _find_requeue_signal()
    handler = number and signal.getsignal(number)
    if not callable(handler) or isinstance(getattr(handler, "__self__", None), StopRequest):
        yield
        return
    with StopRequest((), collective) as request:
        yield
        request.handle_pending(save)


def _find_requeue_signal() -> int | None:
    """Return the signal on which submitit requeues this job, or None outside such a job."""
    if SUBMITIT_VARIABLE not in os.environ:
        return None
    return getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}", None)
