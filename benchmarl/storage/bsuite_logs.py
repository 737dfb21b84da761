"""The log of a bsuite run, as the CSV file that bsuite's own loader and analysis read."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarl.errors import RecordError
from benchmarl.storage.atomic_write import write_text

Row = Mapping[str, float]
_PREFIX = "bsuite_id_-_"


def is_log(name: str) -> bool:
    """Return whether a file's name is that of a log."""
    return name.startswith(_PREFIX) and name.endswith(".csv")


def find_log(folder: Path, bsuite_id: str) -> Path:
    """Return the path of the log of a setting, such as "catch/0", in a run's folder."""
    return folder / f"{_PREFIX}{bsuite_id.replace('/', '-')}.csv"


def write_log(folder: Path, bsuite_id: str, rows: Sequence[Row]) -> None:
    """Replace the log in a run's folder. Without rows there is no file, as in bsuite."""
    path = find_log(folder, bsuite_id)
    if not rows:
        path.unlink(missing_ok=True)
        return
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def read_log(path: Path) -> list[Row]:
    """Return the rows of a log.

    Raises:
        RecordError: If the file is not a table of finite numbers.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [
                {name: float(text) for name, text in row.items()} for row in csv.DictReader(file)
            ]
    except (OSError, TypeError, ValueError, csv.Error) as error:
        raise RecordError(f"{path} is not a bsuite log ({error}).") from error
    if not all(math.isfinite(value) for row in rows for value in row.values()):
        raise RecordError(f"{path} has a value that is not finite.")
    return list(rows)
