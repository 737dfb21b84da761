"""Record where a run comes from: its command, the user's commit, and the user's source files."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import inspect
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from benchmarl.callbacks import Callback
from benchmarl.errors import RecordError
from benchmarl.formatting import log_message
from benchmarl.saved_runs.command_line import describe_command
from benchmarl.saved_runs.config_io import get_class_path
from benchmarl.saved_runs.credentials import holds_secret, is_secret_name
from benchmarl.saved_runs.git_state import find_repository, read_git_state
from benchmarl.saved_runs.run_fingerprint import CallbackRecipe, CodeWatch
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.saved_runs.source_files import SourceFile, collect_source_files
from benchmarl.storage.provenance_record import (
    MAX_SOURCE_BYTES,
    PROVENANCE,
    Provenance,
    Start,
    hash_source,
    read_archive,
    write_archive,
)

COPY_VARIABLE = "BENCHMARL_COPY_SOURCE"  # 0 leaves the source files out of the run folder.
_MAX_CHANGED_FILES = 20
_MAX_ARGUMENT_ITEMS, _MAX_ARGUMENT_DEPTH = 100, 4
# A string such as a group's name. Any other might be a key, an address or a path.
_WORD = re.compile(r"[a-z_]{0,24}(_\d{1,3})?")


@dataclasses.dataclass(frozen=True)
class Origin:
    """What is known of a run in the process that the user has started. A sweep sends it along.

    Attributes:
        start: The command, the commit and the digests of the files.
        sources: The contents of the files to copy, by name.
    """

    start: Start
    sources: Mapping[str, bytes]

    @classmethod
    def capture(cls, watch: CodeWatch) -> Self:
        """Describe this process, and the user's code that `watch` has found."""
        files = collect_source_files(watch.source_files, watch.functions)
        start = Start(
            command=describe_command(),
            script=next((name for name, file in files.items() if file.is_script), None),
            files={name: hash_source(file.content) for name, file in sorted(files.items())},
            edited_files=sorted(name for name, file in files.items() if file.is_edited),
        )
        _add_git_state(start, files)
        sources = {name: file.content for name, file in files.items()}
        is_wanted = os.environ.get(COPY_VARIABLE, "").lower() not in ("0", "false", "no", "off")
        fits = sum(map(len, sources.values())) <= MAX_SOURCE_BYTES
        if not (is_wanted and fits):
            return cls(start, {})
        start.withheld_files = sorted(name for name in sources if holds_secret(sources[name]))
        if start.withheld_files:
            _announce_withheld(*(files[name].path for name in start.withheld_files))
        return cls(start, {n: sources[n] for n in sources if n not in start.withheld_files})

    def record(
        self,
        location: RunLocation,
        frames: int,
        callbacks: Iterable[Callback],
        platform: Mapping[str, Any],
    ) -> None:
        """Add a start from `frames` to the record in the run's folder, which must be locked."""
        folder, record = location.folder.path, _read_earlier_starts(location)
        start = dataclasses.replace(
            self.start,
            time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            frames=frames,
            source=write_archive(folder, self.sources) if self.sources else None,
            callbacks=[_describe_callback(CallbackRecipe.from_callback(c)) for c in callbacks],
            platform=dict(platform),
        )
        record.starts.append(start)
        record.write(folder)


@functools.cache  # Once is enough for all runs of a sweep.
def _announce_withheld(*paths: str) -> None:
    log_message(
        f"The run's copy of your code leaves out {', '.join(paths)}, which may hold a key or a "
        "password. Keep those in environment variables."
    )


def _add_git_state(start: Start, files: Mapping[str, SourceFile]) -> None:
    on_disk = {name: file for name, file in files.items() if os.path.isfile(file.path)}
    # A project that pip has installed is a copy, which no repository tracks.
    paths = [Path(file.path) for file in on_disk.values() if "site-packages" not in file.path]
    if (git := read_git_state(paths)) is None:
        return
    # The commit describes neither an edit since the import, nor code in no repository.
    stale = [name for name, file in on_disk.items() if file.is_edited or _has_moved_on(file)]
    stale += [path.name for path in paths if find_repository(path.resolve().parent) is None]
    changed = sorted({*git.changed, *stale})
    start.commit, start.is_dirty = git.commit, bool(changed) or git.commit is None
    start.changed_files = changed[:_MAX_CHANGED_FILES]
    if Path.cwd().is_relative_to(git.root):
        start.directory = str(Path.cwd().relative_to(git.root))


def _has_moved_on(file: SourceFile) -> bool:
    with contextlib.suppress(OSError):
        return Path(file.path).read_bytes() != file.content
    return True


def _read_earlier_starts(location: RunLocation) -> Provenance:
    """Return the run's record so far. A branch copies its source's, with the archives."""
    folder, found = location.folder.path, Provenance()
    if (folder / PROVENANCE).exists():
        with contextlib.suppress(RecordError):
            found = Provenance.read(folder)
        if (folder / PROVENANCE).read_bytes() != found.format().encode():
            location.keep_users_files(PROVENANCE)
    if found.run_id != location.run_id and location.earlier_logs is not None:
        home = location.earlier_logs.parent
        with contextlib.suppress(RecordError):
            found = Provenance.read(home)
        names = {each.source for each in found.starts if each.source}
        for name in names if found.run_id == location.run_id else ():
            with contextlib.suppress(RecordError):  # The user may have deleted it.
                write_archive(folder, read_archive(home / name))
    return found if found.run_id == location.run_id else Provenance(location.run_id)


def _describe_callback(recipe: CallbackRecipe) -> dict[str, str]:
    """Return a callback's class, and its arguments as a Python literal if they are harmless."""
    described = {"class": get_class_path(recipe.cls)}
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(recipe.cls.__init__)
        named = signature.bind(None, *recipe.arguments, **recipe.keywords).arguments
        if _is_harmless(named):
            described["arguments"] = repr((tuple(recipe.arguments), dict(recipe.keywords)))
    return described


def _is_harmless(value: Any, depth: int = 0) -> bool:
    """Return whether a value is a small literal of numbers and plain words."""
    if type(value) is str:
        return _WORD.fullmatch(value) is not None
    if type(value) not in (list, tuple, dict):
        return type(value) in (type(None), bool, int, float)
    if len(value) > _MAX_ARGUMENT_ITEMS or depth > _MAX_ARGUMENT_DEPTH:
        return False
    if type(value) is dict:
        if any(type(key) not in (str, int) or is_secret_name(str(key)) for key in value):
            return False
        value = value.values()
    return all(_is_harmless(item, depth + 1) for item in value)
