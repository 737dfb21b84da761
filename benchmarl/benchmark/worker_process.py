"""Sets up a local worker process. This module does not import torch, so that `prepare` can."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from typing import TYPE_CHECKING

from benchmarl.startup import preload

if TYPE_CHECKING:
    from benchmarl.benchmark.group import Group
    from benchmarl.benchmark.worker import AttemptResult

_is_working = threading.Lock()


def prepare(parent: int) -> None:
    """Import the libraries, set the signal handlers, and watch the sweep's process `parent`."""
    preload("benchmarl.benchmark.jobs")
    from benchmarl.benchmark.worker import stop_requested

    # The sweep handles Ctrl-C. If it killed the C++ compiler here, the run would turn eager.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # The sweep handles schedulers' signals.
        signal.signal(number, lambda *_: None)
    # TorchRL's parallel environments do not know loky's start method.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_exit_with_parent, args=(parent, stop_requested), daemon=True).start()


def _exit_with_parent(parent: int, stop_requested: threading.Event) -> None:
    """Wait until the sweep's process has died, let the current runs save, and exit."""
    while os.getppid() == parent:
        time.sleep(0.5)
    stop_requested.set()
    with _is_working:
        os._exit(1)


def run_group(attempts: Group) -> list[AttemptResult]:
    """Train a group, and keep the process from exiting until all of its runs have saved."""
    from benchmarl.benchmark import group, worker

    with _is_working:
        try:
            return group.run_group(attempts)
        finally:
            worker.stop_requested.clear()
