"""Read and write the small YAML files that record the progress of a run and the plan of a sweep.

Reading them needs no torch. They are not JSON, because tools that gather marl-eval results pick up
every `.json` file in a folder.
"""

import dataclasses
import hashlib
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import yaml

from benchmarl.configuration.fields import check_value
from benchmarl.errors import RecordError
from benchmarl.main_metric import RETURN
from benchmarl.storage.atomic_write import write_text
from benchmarl.storage.lock import is_locked
from benchmarl.storage.run_identity import (
    find_distinguishing_settings,
    format_label,
    round_settings,
)

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# The files of a run's folder.
CONFIG = "config.yaml"  # The configs, the seed and the fingerprint.
EXTRAS = "extras.yaml"  # In a sweep, what identifies the run beyond its configs.
STATUS = "status.yaml"
SECONDS = "evaluation_seconds.csv"  # The training time at each evaluation.
CURVE = "learning_curve.png"
CURVE_SIGNATURE = "benchmarl learning curve"  # In the PNG's metadata, to tell it from a user's.
DIAGNOSTICS = "diagnostics.html"
# The file of a sweep's folder that lists its runs.
PLAN = "sweep.yaml"

# Raise a version only if an older release would misread the file. Adding a key needs no new
# version, because readers skip unknown keys. A file without a version has version 1.
STATUS_VERSION = 1
PLAN_VERSION = 1

FINDING_PREFIX = "Health check: "
ACCEPTED = "accepted_changes"  # The key in CONFIG of the list of {frames, changes}.

Key = TypeVar("Key")
Record = TypeVar("Record", bound="DataclassInstance")


class NewerFormatError(RecordError):
    """A file was written by a newer release, in a format that this one cannot read."""


@dataclass(frozen=True)
class Finding:
    """A sign that a run is sick, which one of its health checks has found.

    Attributes:
        check: The name of the check, such as "exploding_kl".
        group: The group of agents that it concerns, or "" for the whole run.
        frames: The frame count at which it was found.
        text: One line with what was seen, the likely cause, and the setting to change.
    """

    check: str
    group: str
    frames: int
    text: str

    def describe_place(self) -> str:
        """Return the check's name, the group and the frame count, in parentheses."""
        group = f" in {self.group}" if self.group else ""
        return f"({self.check}{group}, at {self.frames:,} frames)"

    def __str__(self) -> str:
        return f"{FINDING_PREFIX}{self.text} {self.describe_place()}"


@dataclass
class Status:
    """The progress of one run, as its `status.yaml` records it. Resuming does not depend on it.

    Attributes:
        frames: The number of frames collected so far.
        budget: The number of frames that the run is to collect.
        seconds: The time spent so far.
        is_concluded: Whether the run has ended and written its final results.
        error: The message of the error that ended the run, if any.
        returns: The latest mean episode return during collection, by group.
        main_metric: The name of the metric by which the run chose its best policy.
        score: The latest value of that metric during collection, unless it is the return.
        final_evaluation: The value of each metric in each episode of the final evaluation.
        groups: The names of the agent groups that the results cover.
        n_agents: The number of agents in each group.
        platform: The library versions, processor and devices.
        first_budget: The budget with which the run was first started.
        unlike_fresh: The schedules that were derived from `first_budget`, and so would differ in a
            new run with the current budget.
        doubt: A description of a disagreement between compiled and eager code, if one was found.
        findings: What the run's health checks have found, oldest first.
        seconds_per_frame: The present pace, without the first iteration, which compiles.
        trains_for_budget: Whether the run learns to keep a cost budget, and so chose its best
            policy first of all by that.
    """

    frames: int = 0
    budget: int = 0
    seconds: float = 0.0
    is_concluded: bool = False
    error: str | None = None
    returns: dict[str, float] = field(default_factory=dict)
    main_metric: str = RETURN
    score: float | None = None
    final_evaluation: dict[str, list[float]] = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)
    n_agents: dict[str, int] = field(default_factory=dict)
    platform: dict[str, Any] = field(default_factory=dict)
    first_budget: int = 0
    unlike_fresh: list[str] = field(default_factory=list)
    doubt: str | None = None
    findings: list[Finding] = field(default_factory=list)
    seconds_per_frame: float | None = None
    trains_for_budget: bool = False

    @staticmethod
    def read(folder: Path) -> "Status":
        """Read the status of the run in `folder`. A run without the file has not started.

        Raises:
            RecordError: If the file is damaged, or has a newer format.
        """
        path = folder / STATUS
        if not path.exists():
            return Status()
        status = parse_record(Status, read_versioned(path, STATUS_VERSION), path)
        status.findings = [parse_record(Finding, each, path) for each in status.findings]
        return status

    @staticmethod
    def read_or_failed(folder: Path) -> "Status":
        """Read the status like `read`, but report a damaged file as a failed run.

        A sweep can then go on, and writes the file again. A file of a newer format still raises,
        because it is not damaged and must not be overwritten.
        """
        try:
            return Status.read(folder)
        except NewerFormatError:
            raise
        except RecordError as error:
            return Status(error=str(error))

    def write(self, folder: Path) -> None:
        """Write this status into the run's `folder`."""
        write_record(folder / STATUS, {"format_version": STATUS_VERSION} | dataclasses.asdict(self))

    @property
    def latest_returns(self) -> dict[str, float]:
        """Each group's mean return in the final evaluation, or else during collection."""
        final = {group: self.final_evaluation.get(f"{group}_return") for group in self.groups}
        means = {group: statistics.fmean(values) for group, values in final.items() if values}
        return means or self.returns

    @property
    def latest_score(self) -> float | None:
        """The main metric's mean in the final evaluation, or else during collection."""
        values = self.final_evaluation.get(self.main_metric)
        return statistics.fmean(values) if values else self.score

    def is_finished(self, budget: int) -> bool:
        """Return whether the run has ended, with a budget of at least `budget` frames."""
        return self.is_concluded and self.budget >= budget

    def state(self, folder: Path, budget: int = 0) -> str:
        """Return the run's state: "finished", "running", "failed", "stopped" or "waiting"."""
        if self.is_finished(budget):
            return "finished"
        if is_locked(folder):
            return "running"
        if self.error:
            return "failed"
        return "stopped" if self.frames else "waiting"


@dataclass
class PlannedRun:
    """One run that a sweep was asked to train.

    Attributes:
        pair: The algorithm and the task, as in "mappo on vmas/balance".
        seed: The run's seed.
        budget: The number of frames to collect.
        settings: The settings that differ from their defaults.
    """

    pair: str
    seed: int | None = None
    budget: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class SweepPlan:
    """The content of `sweep.yaml`.

    Attributes:
        runs: The runs that the sweep was asked to train, by the name of their folder.
        skipped: The pairs of algorithm and task that have no action type in common.
        unavailable: The pairs that it left out because the task's download failed.
    """

    runs: dict[str, PlannedRun] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    unavailable: list[str] = field(default_factory=list)

    @staticmethod
    def read(folder: Path) -> "SweepPlan":
        """Read the plan of the sweep in `folder`. It is empty if there is no file.

        Raises:
            RecordError: If the file is damaged, or has a newer format.
        """
        path = folder / PLAN
        if not path.exists():
            return SweepPlan()
        plan = parse_record(SweepPlan, read_versioned(path, PLAN_VERSION), path)
        plan.runs = {
            str(name): parse_record(PlannedRun, run, path) for name, run in plan.runs.items()
        }
        return plan

    def write(self, folder: Path) -> None:
        """Write this plan into the sweep's `folder`."""
        write_record(folder / PLAN, {"format_version": PLAN_VERSION} | dataclasses.asdict(self))


def sign_page(page: str) -> str:
    """Append a digest to a page of diagnostics, by which an edited page can be told from it."""
    return f"{page}\n<!-- {hashlib.sha256(page.encode()).hexdigest()} -->"


def has_keys(path: Path, keys: set[str]) -> bool:
    """Return whether a YAML file has all `keys`, which tells it from a user's file of that name."""
    try:
        return keys <= read_record(path).keys()
    except RecordError:
        return False


def label_runs(runs: Mapping[Key, PlannedRun]) -> dict[Key, str]:
    """Label each run with its pair, and the settings that tell it from others of that pair."""
    result = {}
    for pair in {run.pair for run in runs.values()}:
        alike = {key: run.settings for key, run in runs.items() if run.pair == pair}
        rounded = round_settings(find_distinguishing_settings(list(alike.values())))
        for key, differences in zip(alike, rounded, strict=True):
            result[key] = format_label(pair, differences)
    return result


def read_record(path: Path) -> dict[str, Any]:
    """Read a YAML file that holds a mapping. Raise `RecordError` if that fails."""
    try:  # Use libyaml, since a report reads thousands of these files.
        content = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise RecordError(f"{path} cannot be read: {' '.join(str(error).split())}.") from error
    if not isinstance(content, dict):
        raise RecordError(f"{path} does not hold `name: value` lines.")
    return content


def write_record(path: Path, content: dict[str, Any]) -> None:
    """Write a mapping as YAML, atomically and in the order of its keys."""
    text = yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
    write_text(path, text)


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a YAML file, and check that its format version is at most `newest`."""
    content = read_record(path)
    version = content.get("format_version", 1)
    if type(version) is not int or version < 1:
        raise RecordError(f"{path} is damaged: its format_version is {version!r}.")
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, but this release of benchmarl reads only "
            f"versions up to {newest}. Install a newer release."
        )
    return content


def parse_record(cls: type[Record], values: Any, path: Path) -> Record:
    """Build the dataclass `cls` from `values`, checking their types and skipping unknown keys."""
    try:
        given = [each for each in dataclasses.fields(cls) if each.name in values]
        return cls(**{f.name: check_value(f.name, values[f.name], f.type, {}) for f in given})
    except (TypeError, ValueError) as error:
        raise RecordError(f"{path} is damaged: {error}") from error
