"""Run the parts of a benchmark in processes of their own, so that one that fails costs no other."""

import contextlib
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import psutil


@dataclass
class Outcome:
    """What a part has measured, and a short text on what went wrong, if anything did."""

    figures: dict[str, Any] = field(default_factory=dict)
    problem: str = ""


class Part:
    """Starts `function(*arguments)`, which returns an `Outcome`, in a new process."""

    def __init__(self, function: Callable[..., Outcome], *arguments: Any):
        context = multiprocessing.get_context("spawn")  # A fork could not use CUDA.
        self._answers, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_answer, args=(sender, function, arguments))
        self._process.start()
        sender.close()

    def wait(self, deadline: float) -> Outcome:
        """Return the outcome by `deadline`, a `time.monotonic()`, and end the part's processes."""
        try:
            if not self._answers.poll(max(deadline - time.monotonic(), 0)):
                return Outcome(problem="out of time")
            return self._answers.recv()
        except EOFError:
            return Outcome(problem="its process died")
        finally:
            kill_with_children(self._process.pid)
            self._process.join()


def _answer(sender: Connection, function: Callable[..., Outcome], arguments: tuple) -> None:
    try:
        outcome = function(*arguments)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        lines = [line for line in str(error).splitlines() if line.strip()]
        # A failed command's output ends with hints, so the last line that names an error is best.
        cause = next((line for line in reversed(lines) if "Error" in line), "".join(lines[-1:]))
        outcome = Outcome(problem=f"failed ({cause.strip()[:160] or type(error).__name__})")
    sys.stdout.flush()
    sender.send(outcome)


def kill_with_children(pid: int | None) -> None:
    """Kill a process and all that it has started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
