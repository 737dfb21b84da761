"""The default backend of the logger, which appends each value to `scalars/<name>.csv`."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl.record.loggers import CSVLogger

from benchmarl.storage.atomic_write import write_text

# Opening a file takes far longer than appending a row, so this many stay open, for about this long.
# A network file system shows other machines what was written once the file is closed.
MAX_OPEN_FILES, SECONDS_OPEN = 128, 1.0


class AppendingCsvLogger(CSVLogger):
    """Writes each value at once. TorchRL's own CSV logger keeps every value in memory."""

    def __init__(self, exp_name: str, log_dir: str):
        super().__init__(exp_name, log_dir)
        self._descriptors: dict[str, int] = {}  # The open files, by the name of their metric.
        self._close_at = 0.0
        weakref.finalize(self, _close_files, self._descriptors)

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        descriptor = self._descriptors[name] if name in self._descriptors else self._open(name)
        row = f"{step},{float(value)}\n".encode()
        while row:  # If the disk is full, one call writes a part and the next one raises.
            row = row[os.write(descriptor, row) :]

    def log_metrics(self, metrics: Any, step: int | None = None, **options: Any) -> dict[str, Any]:
        if type(metrics) is not dict or not {*map(type, metrics.values())} <= {float}:
            return super().log_metrics(metrics, step, **options)  # This converts tensors.
        for name, value in metrics.items():
            self.log_scalar(name, value, step)
        return metrics

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        folder = Path(self.experiment.log_dir, "texts")
        lines = "".join(f"{key}: {value}\n" for key, value in sorted(cfg.items()))
        write_text(folder / f"hparams{len(list(folder.glob('hparams*.txt')))}.txt", lines)

    def commit(self) -> None:
        """End an iteration, and close the files unless that was done a moment ago."""
        if time.monotonic() >= self._close_at:
            self.flush()

    def flush(self, timeout: float | None = None) -> None:
        """Close the files. They are opened again when they are needed."""
        _close_files(self._descriptors)
        self._close_at = time.monotonic() + SECONDS_OPEN

    def _open(self, name: str) -> int:
        if len(self._descriptors) >= MAX_OPEN_FILES:
            os.close(self._descriptors.popitem()[1])
        path = os.path.join(self.experiment.log_dir, "scalars", f"{name}.csv")
        self._descriptors[name] = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        return self._descriptors[name]


def _close_files(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
