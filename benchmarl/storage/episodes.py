"""Recorded episodes on disk. A part is a memory-mapped TensorDict of whole episodes, end to end."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensordict import TensorDict, TensorDictBase

from benchmarl.errors import DataError
from benchmarl.storage.files import sync, write_text

RECORDING_VERSION = 1
ABOUT = "recording.json"
SUPERSEDED = "superseded_"
_INDEX = "meta.json"  # TensorDict's.


def write_about(folder: Path, about: dict[str, Any]) -> None:
    text = json.dumps({"format_version": RECORDING_VERSION, **about}, indent=2, ensure_ascii=False)
    write_text(folder / ABOUT, text + "\n")


def write_part(path: Path, steps: TensorDictBase) -> None:
    """It appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    steps.cpu().memmap(os.fspath(partial))
    for file in partial.rglob("*.*"):
        sync(file)
    partial.rename(path)


def find_parts(source: Path) -> list[Path]:
    """`source` is a part, or a folder that holds some at any depth."""
    source = source.parent if source.name == _INDEX else source
    if not source.exists():
        raise DataError(f"{source} does not exist. Give a folder of recorded episodes.")
    parts = list(_parts_in(source)) if source.is_dir() else [source]
    if not parts:
        raise DataError(f"{source} holds no recorded episodes. experiment.record_to makes some.")
    return parts


def _parts_in(folder: Path) -> Iterator[Path]:
    if (folder / _INDEX).exists() or (folder / "next").is_dir():
        yield folder
        return
    _refuse_newer(folder / ABOUT)
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.name.startswith((".", "__MACOSX", SUPERSEDED)):
            yield from _parts_in(path)


def _refuse_newer(path: Path) -> None:
    try:
        is_newer = (
            path.exists() and json.loads(path.read_bytes())["format_version"] > RECORDING_VERSION
        )
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it, or delete it.") from error
    if is_newer:
        raise DataError(f"{path.parent} was recorded by a newer release. Install that.")


def open_part(path: Path) -> TensorDictBase:
    """Nothing is read until it is indexed, nothing is written, and no code is run."""
    try:
        return TensorDict.load_memmap(path, mode="r", allow_pickle=False)
    except Exception as error:  # Broken bytes raise errors of many kinds.
        cause = str(error).partition("\n")[0]
        raise DataError(
            f"{path} is cut short, damaged or no memory-mapped TensorDict ({cause}). "
            "Copy it again, or take it out of the data."
        ) from error
