"""Read and write a run's `provenance.yaml`, and the archives of its source files. No torch needed.

The source files are kept in a zip file, where no test runner, linter or import finds them by
accident. An archive is named after its contents, so it is written once and never replaced.
"""

import dataclasses
import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from benchmarl.errors import RecordError
from benchmarl.storage.atomic_write import atomic_replace, write_text
from benchmarl.storage.status_files import parse_record, read_versioned

PROVENANCE = "provenance.yaml"
PROVENANCE_VERSION = 1
MAX_SOURCE_BYTES = 2**25  # An archive holds at most this much, when unpacked.
_ARCHIVE = re.compile(r"source_[0-9a-f]{12}\.zip")


class _Verbatim(str):
    """A text that is written on a line of its own, unquoted and unwrapped, so it can be pasted."""


class _Dumper(yaml.CSafeDumper):
    """Writes `_Verbatim` texts as literal blocks."""


_Dumper.add_representer(
    _Verbatim, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), "|")
)


@dataclass
class Start:
    """How a run was started, or resumed.

    Attributes:
        time: When, in ISO 8601.
        frames: The frame count from which it trained.
        command: The shell command, or None if there was none, as in a notebook.
        directory: The working directory, relative to the repository, if it was inside that.
        commit: The commit of the user's git repository, or None if there was none.
        is_dirty: Whether the code differed from that commit. None if there was no repository.
        changed_files: The first few files that differed from it.
        source: The name of the archive with the user's source files, if there is one.
        script: The name of the script among those files, if one was run.
        files: The SHA-256 of each source file, by its name in the archive.
        edited_files: The files that were edited between their import and their copy.
        withheld_files: The files that the archive leaves out, since they seem to hold a secret.
        callbacks: Each callback's "class", and its "arguments" if they are safe to keep.
        platform: The library versions, processor, devices, threads and compile mode.
    """

    time: str = ""
    frames: int = 0
    command: str | None = None
    directory: str | None = None
    commit: str | None = None
    is_dirty: bool | None = None
    changed_files: list[str] = field(default_factory=list)
    source: str | None = None
    script: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    edited_files: list[str] = field(default_factory=list)
    withheld_files: list[str] = field(default_factory=list)
    callbacks: list[dict[str, str]] = field(default_factory=list)
    platform: dict[str, Any] = field(default_factory=dict)


@dataclass
class Provenance:
    """The content of `provenance.yaml`.

    Attributes:
        run_id: The id of the run, as in its `config.yaml`.
        starts: Its first start and each resume, oldest first.
    """

    run_id: str = ""
    starts: list[Start] = field(default_factory=list)

    @staticmethod
    def read(folder: Path) -> "Provenance":
        """Read the record of the run in `folder`. It is empty for a run of an earlier release.

        Raises:
            RecordError: If the file is damaged, or has a newer format.
        """
        path = folder / PROVENANCE
        if not path.exists():
            return Provenance()
        record = parse_record(Provenance, read_versioned(path, PROVENANCE_VERSION), path)
        record.starts = [parse_record(Start, start, path) for start in record.starts]
        for start in record.starts:
            start.callbacks = [{str(k): str(v) for k, v in c.items()} for c in start.callbacks]
            if not all(is_source_name(str(name)) for name in start.withheld_files):
                raise RecordError(f"{path} is damaged: it withholds a file that is no module.")
            if start.source is not None and not _ARCHIVE.fullmatch(start.source):
                raise RecordError(f"{path} is damaged: {start.source!r} is not an archive's name.")
        return record

    def format(self) -> str:
        """Return the text of the file."""
        content = dataclasses.asdict(self)
        for start in content["starts"]:
            start["command"] = start["command"] and _Verbatim(start["command"])
        versioned = {"format_version": PROVENANCE_VERSION} | content
        return yaml.dump(versioned, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

    def write(self, folder: Path) -> None:
        """Write this record into the run's `folder`."""
        write_text(folder / PROVENANCE, self.format())

    @property
    def commits(self) -> list[str]:
        """The distinct commits at which the run has trained, oldest first."""
        return list(dict.fromkeys(start.commit for start in self.starts if start.commit))

    @property
    def is_dirty(self) -> bool:
        """Whether the run has trained with changes that were not committed."""
        return any(start.is_dirty for start in self.starts)


def hash_source(content: bytes) -> str:
    """Return the digest that `Start.files` has for a file with this content."""
    return hashlib.sha256(content).hexdigest()


def is_source_name(name: str) -> bool:
    """Return whether a name is that of a Python file, and is safe to join to a folder."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and path.suffix == ".py"


def write_archive(folder: Path, files: Mapping[str, bytes]) -> str:
    """Write the `files` to an archive in `folder`, unless it is there, and return its name."""
    listing = repr(sorted((name, hash_source(content)) for name, content in files.items()))
    path = folder / f"source_{hash_source(listing.encode())[:12]}.zip"
    if not path.exists():
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, content in sorted(files.items()):
                member = zipfile.ZipInfo(name)  # Its date is fixed, so equal files pack alike.
                member.external_attr = 0o644 << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        with atomic_replace(path) as file:
            file.write(packed.getvalue())
    return path.name


def read_archive(path: Path) -> dict[str, bytes]:
    """Return the files of an archive, whose names are then safe to join to a folder.

    Raises:
        RecordError: If it is missing or damaged, or holds anything but Python files.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MAX_SOURCE_BYTES:
                raise zipfile.BadZipFile("it is too large")
            for member in members:
                if not is_source_name(member.filename):
                    raise zipfile.BadZipFile(f"it holds {member.filename}")
            return {member.filename: archive.read(member) for member in members}
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise RecordError(f"{path} cannot be used as a copy of source files: {error}.") from error
