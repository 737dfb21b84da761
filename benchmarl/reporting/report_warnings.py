"""Collect the warnings that a reader has to see before citing a report."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple


class ReportWarning(NamedTuple):
    """One warning of a report.

    Attributes:
        kind: A short category such as "Failed", "Missing" or "Too few seeds".
        text: The runs that are concerned, and what the report did with them.
    """

    kind: str
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


class ReportWarnings(list[ReportWarning]):
    """The warnings of one report, in the order in which they were found, without repeats."""

    def __init__(self) -> None:
        super().__init__()
        self._subjects: dict[tuple[str, str], tuple[ReportWarning, list[str]]] = {}

    def add(self, kind: str, text: str) -> None:
        """Add a warning unless the list already has it."""
        if ReportWarning(kind, text) not in self:
            self.append(ReportWarning(kind, text))

    def add_about(self, kind: str, subject: str, text: str) -> None:
        """Add the warning "`subject`: `text`.", or add the subject to one with the same text."""
        earlier, subjects = self._subjects.get((kind, text), (None, []))
        if subject in subjects:
            return
        subjects.append(subject)
        warning = ReportWarning(kind, f"{'; '.join(subjects)}: {text.rstrip('.')}.")
        if earlier is None:
            self.append(warning)
        else:
            self[self.index(earlier)] = warning
        self._subjects[kind, text] = warning, subjects

    def add_for_seeds(self, kind: str, label: str, seeds: Iterable[object], text: str) -> None:
        """Add a warning about "`label`, seeds 0, 1". Unknown seeds are None."""
        known = sorted((str(seed) for seed in seeds if seed is not None), key=natural_sort_key)
        if known:
            label += f", {'seeds' if len(known) > 1 else 'seed'} {', '.join(known)}"
        self.add_about(kind, label, text)


def natural_sort_key(text: str) -> list[Any]:
    """Return a sort key that compares digits as numbers, so that seed 2 precedes seed 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]
