"""The package's errors. Each message names the cause and the remedy, and needs no traceback.

Every error derives from `BenchmarlError`, and also from the built-in exception that BenchMARL or
Python itself raises for the same mistake. Code that was written for BenchMARL and catches
`ValueError` or `TypeError` therefore keeps working.
"""

from __future__ import annotations

import contextlib
import difflib
import importlib.util
import warnings
from collections.abc import Iterable, Iterator, Mapping


class BenchmarlError(Exception):
    """The base class of the package's errors. The command line prints them without a traceback."""


class ConfigError(BenchmarlError, ValueError):
    """A field, name or file that the user gave cannot be used."""


class UnknownFieldError(ConfigError, AttributeError, TypeError):
    """A config was given an attribute or a keyword that it does not have.

    It is also an `AttributeError` and a `TypeError`, which Python raises for a bad attribute and
    for a bad keyword.
    """


class ConflictError(ConfigError, TypeError):
    """Two fields exclude each other. It is also a `TypeError`, which BenchMARL raises for this."""


class ConfigClassError(ConfigError, TypeError):
    """A user's config class does not fit the class that it builds.

    It is also a `TypeError`, which Python raises for a missing or unexpected argument.
    """


class FolderInUseError(ConfigError):
    """Another process is writing to the run's folder."""


class WorkerCodeError(ConfigError):
    """A worker has other code or global values than the process that gave it the run."""


class RecordError(BenchmarlError, ValueError):
    """A results file, or the status file of a run or a sweep, cannot be used."""


class CheckpointError(BenchmarlError, ValueError):
    """A checkpoint cannot be written, read or used."""


class DataError(ConfigError):
    """Recorded episodes cannot be read, or do not fit the task."""


class ObservationError(BenchmarlError, ValueError):
    """The observations passed to a policy have the wrong keys, shapes or values."""


class ExportError(BenchmarlError, RuntimeError):
    """A policy cannot be exported so that it gives the same actions."""


class MissingPackageError(BenchmarlError, ImportError):
    """A feature needs an optional package that is not installed."""


class SimulatorError(BenchmarlError, RuntimeError):
    """A simulator, or the process that runs it, has failed."""


class DownloadError(SimulatorError):
    """A task needs data that could not be downloaded. A sweep skips that task."""


class RankError(BenchmarlError, RuntimeError):
    """Another rank of a data-parallel run is lost, or no longer has the same weights."""


class DivergedError(BenchmarlError, FloatingPointError):
    """An observation, an action, a reward, a weight, a loss or a gradient is not finite."""


def suggest_nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the `known` names nearest to `name`, or lists them all."""
    by_lower_case = {choice.lower(): choice for choice in known}
    close = [choice for choice in by_lower_case if choice.endswith(f"/{name.lower()}")]
    close = close or difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    if close:
        return f"Did you mean {' or '.join(by_lower_case[match] for match in close)}?"
    return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    """Print warnings as one line, without their file and source line.

    This affects the whole process, so only the command line and a sweep's workers use it.
    """
    original = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        yield
    finally:
        warnings.formatwarning = original


def is_installed(package: str) -> bool:
    """Return whether a module can be imported, without importing it."""
    return importlib.util.find_spec(package) is not None


def install_command(packages: str | Mapping[str, str]) -> str | None:
    """Return the pip command that installs the missing packages, or None if none is missing.

    Args:
        packages: One package's name, or a mapping from module names to pip requirements.
    """
    # Name the package rather than an extra of ours: `benchmarl` on PyPI is another project.
    sources = {packages: packages} if isinstance(packages, str) else packages
    missing = dict.fromkeys(name for module, name in sources.items() if not is_installed(module))
    return f"pip install {' '.join(missing)}" if missing else None


def require(packages: str | Mapping[str, str], needed_by: str) -> None:
    """Check that optional packages are installed.

    Args:
        packages: One package's name, or a mapping from module names to pip requirements.
        needed_by: The feature that needs them, as the subject of the error's sentence.

    Raises:
        MissingPackageError: With the pip command that installs what is missing.
    """
    if command := install_command(packages):
        names = [packages] if isinstance(packages, str) else packages
        missing = " and ".join(name for name in names if not is_installed(name))
        raise MissingPackageError(f"{needed_by} needs {missing}. Run: {command}")
