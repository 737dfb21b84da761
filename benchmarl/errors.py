"""Errors that name their cause and remedy, and need no traceback."""

from __future__ import annotations

import contextlib
import difflib
import importlib.util
import warnings
from collections.abc import Iterable
from unittest import mock


class BenchmarlError(Exception):
    """The command line prints these as one message."""


class ConfigError(BenchmarlError, ValueError):
    """A field, name or file that the user gave cannot be used."""


class UnknownFieldError(ConfigError, AttributeError, TypeError):
    """An attribute or keyword was given that the config does not have."""


class ConflictError(ConfigError, TypeError):
    """Two fields exclude each other."""


class FolderInUseError(ConfigError):
    """Another process is writing the run."""


class RecordError(BenchmarlError, ValueError):
    """A file of results, or of a run's or a sweep's state, cannot be used."""


class CheckpointError(BenchmarlError, ValueError):
    """A checkpoint cannot be written, read or used."""


class MissingPackageError(BenchmarlError, ImportError):
    """An optional package is needed."""


class DivergedError(BenchmarlError, FloatingPointError):
    """A loss or its gradient is not finite."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what was meant by `name`."""
    by_lower_case = {choice.lower(): choice for choice in known}
    close = [choice for choice in by_lower_case if choice.endswith(f"/{name.lower()}")]
    close = close or difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    if close:
        return f"Did you mean {' or '.join(by_lower_case[match] for match in close)}?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."


def one_line_warnings() -> contextlib.AbstractContextManager:
    return mock.patch.object(warnings, "formatwarning", lambda text, *_: f"Warning: {text}\n")


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(package: str, needed_by: str) -> None:
    # The package is named, not our extra: our name on PyPI is another project's.
    if not is_installed(package):
        raise MissingPackageError(f"{needed_by} needs {package}. Run: pip install {package}")
