"""Run the server in a process of its own, so that clients are answered while the trainer works."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import urllib.parse
from pathlib import Path
from typing import Any

from benchmarl.configuration.server import ADDRESS_FILE
from benchmarl.data.external.journal import JOURNAL
from benchmarl.errors import BenchmarlError
from benchmarl.formatting import log_message

LOG = "server.log"
# The trainer gives up on a server that has died this often without a new record in the journal.
MAX_FRUITLESS_DEATHS = 3
_SECONDS_TO_STOP = 10
# Without -P, a file in the working directory, as in someone's run, could stand in for a module.
_COMMAND = (sys.executable, "-P", "-m", "benchmarl.serving.training")


class ServerProcess:
    """Keeps a server running.

    The server ends when its standard input is closed. The operating system does that if the trainer
    is killed, so no server stays behind to hold the port or the journal.

    Args:
        folder: The folder with the journal and the published policy.
        settings: The server's settings, which JSON can hold.
    """

    def __init__(self, folder: Path, settings: dict[str, Any]):
        self._folder, self._settings = folder, settings
        self._process: subprocess.Popen | None = None
        self._url: str | None = None
        self._journal_size = self._fruitless_deaths = 0

    def keep_running(self) -> None:
        """Start the server, or start it again if it has died. This does not wait for it.

        Raises:
            BenchmarlError: If the server fails to start, or keeps dying.
        """
        if self._process is None:
            self._start()
            return
        status = self._process.poll()
        if self._url is None and (self._folder / ADDRESS_FILE).exists():
            address = json.loads((self._folder / ADDRESS_FILE).read_bytes())
            self._url = url = address["url"]
            self._settings["port"] = urllib.parse.urlsplit(url).port  # Clients return to it.
            hint = f" The token is in {source}." if (source := address["token_source"]) else ""
            log_message(f"Waiting for clients at {url}.{hint}")
        if status is None:
            return
        self.stop()
        has_written = (self._folder / JOURNAL).stat().st_size > self._journal_size
        self._fruitless_deaths = 0 if has_written else self._fruitless_deaths + 1
        is_signal = status < 0
        cause = f"signal {-status}" if is_signal else self._read_last_line()
        if self._fruitless_deaths >= MAX_FRUITLESS_DEATHS or not (self._url or is_signal):
            raise BenchmarlError(
                f"The server {'keeps ending' if self._url else 'could not start'} ({cause}). "
                f"Its output is in {self._folder / LOG}. The journal keeps every acknowledged step."
            )
        log_message(f"The server has ended ({cause}), and is started again.")
        self._start()

    def stop(self) -> None:
        """End the server, and wait for that."""
        if self._process is None:
            return
        process, self._process = self._process, None
        try:
            process.communicate(timeout=_SECONDS_TO_STOP)  # This closes its input.
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        (self._folder / ADDRESS_FILE).unlink(missing_ok=True)

    def _start(self) -> None:
        (self._folder / ADDRESS_FILE).unlink(missing_ok=True)
        self._url, self._journal_size = None, (self._folder / JOURNAL).stat().st_size
        # The server has to find the modules of the user's models where this process found them.
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with (self._folder / LOG).open("ab") as log:
            self._process = process = subprocess.Popen(
                [*_COMMAND, str(self._folder.resolve())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths},
                start_new_session=True,  # Ctrl-C reaches the trainer alone, which saves first.
            )
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The next check reports why it has ended.
            process.stdin.write(f"{json.dumps(self._settings)}\n".encode())

    def _read_last_line(self) -> str:
        lines = (self._folder / LOG).read_text(errors="replace").strip().splitlines()
        return lines[-1].rstrip(".") if lines else "it gave no reason"
