"""A journal's first record, which tells the spaces and the run that its episodes come from."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarl.data.external.journal import Record, create_journal, read_records
from benchmarl.storage.run_identity import get_identifying_settings, to_canonical_json

_KIND = "origin"


class Origin(NamedTuple):
    """Digests of what a journal depends on.

    Attributes:
        spaces: Covers the groups and spaces, which give the arrays their meaning.
        settings: Covers the seed and the settings, which give the policy versions their meaning.
    """

    spaces: str
    settings: str

    @classmethod
    def of_run(cls, configs: Mapping[str, Any]) -> Self:
        """Return the origin of a run with these serialized configs."""
        task, settings = configs["task"]["fields"], get_identifying_settings(configs)
        settings.pop("experiment.external.journal", None)
        values = [task["spaces"], task["flatten"]], [configs["seed"], settings]
        return cls(*(hashlib.sha256(to_canonical_json(v).encode()).hexdigest() for v in values))

    @classmethod
    def read(cls, journal: Path) -> Self | None:
        """Return a journal's origin, or None if it has none, because no run has made it."""
        for record, _ in read_records(journal):
            return cls(**record.fields) if record.kind == _KIND else None
        return None

    def create_journal(self, path: Path) -> None:
        """Create a journal that has this origin and no episodes."""
        create_journal(path, Record(_KIND, "", self._asdict()))
