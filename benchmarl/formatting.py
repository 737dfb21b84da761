"""Formats numbers, durations and tables for the messages of runs, sweeps and reports."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from benchmarl.ranks import get_rank


def log_message(message: str) -> None:
    """Print a message to standard error, above the progress bar. Rank 0 speaks for all ranks."""
    if get_rank() == 0:
        tqdm.write(message, file=sys.stderr)


def format_returns(returns: Mapping[str, float]) -> str:
    """Format the return of each group. Groups may be opponents, so they are never averaged."""
    if len(returns) == 1:
        return f"{next(iter(returns.values())):.2f}"
    return ", ".join(f"{group} {value:.2f}" for group, value in returns.items())


def format_count(number: int, noun: str) -> str:
    """Format a number with a regular noun, as in `1 run` or `1,200 runs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever is easiest to read."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows of cells as text with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def to_snake_case(name: str) -> str:
    """Return a class's name in lower case, with underscores between its words."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
