"""How much tuning a run's settings had, as far as its saved config tells. This needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.configuration.presets import PRESET_KEY, PRESETS, TUNED, VMAS, TaskPreset, is_tuned
from benchmarl.formatting import format_count
from benchmarl.storage.run_identity import SECTIONS, get_non_default_settings

STUDY, TRIALS = "study.yaml", "trials"  # A study's record, and the folder of its runs.
# A run's identity lists its layers' classes even where they are the defaults.
_DEFAULT_CLASSES = ("Linear", "Tanh")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The effort that went into choosing a run's settings. `str` puts it into words.

    Attributes:
        trials: The number of settings that were tried. It is 0 for none, and None if unknown.
        seeds: The seeds on which they were tried. A test on one of these is not a fair one.
        frames: The frames that all trials trained for together, or None if unknown.
        note: What else a reader needs to judge these numbers.
        is_borrowed: Whether the trials were made for another algorithm or task than the run's.
    """

    trials: int | None = None
    seeds: tuple[int, ...] = ()
    frames: int | None = None
    note: str = ""
    is_borrowed: bool = False

    @property
    def own_trials(self) -> int:
        """The known number of trials for the run's own algorithm and task."""
        return 0 if self.is_borrowed else self.trials or 0

    def __str__(self) -> str:
        text = "unknown" if self.trials is None else "none"
        if self.trials:
            seeds = format_count(len(self.seeds), "seed") if self.seeds else "seeds unknown"
            frames = format_count(self.frames, "frame") if self.frames else "frames unknown"
            text = f"{format_count(self.trials, 'trial')}, {seeds}, {frames}"
        return f"{text} ({self.note})" if self.note else text


def read_tuning(saved: Mapping[str, Any], algorithm: str, task: str) -> Tuning:
    """Return how much tuning a run's settings had.

    Args:
        saved: The run's saved config, as in its `config.yaml`.
        algorithm: The name of its algorithm, such as `mappo`.
        task: The name of its task, such as `vmas/balance`.
    """
    fields = saved["experiment"]["fields"]
    if trials := fields.get("tuning.trials"):
        notes = []
        if (tuned_for := fields.get("tuning.algorithm") or algorithm).lower() != algorithm:
            notes.append(f"for {tuned_for}")
        if task not in map(str.lower, tasks := fields.get("tuning.tasks") or [task]):
            notes.append(f"on {', '.join(tasks)}")
        is_borrowed = bool(notes)
        if start := fields.get("tuning.started_from"):
            notes.append(f"starting from preset={start}")
        seeds = tuple(fields.get("tuning.seeds") or ())
        frames = fields.get("tuning.frames") or None
        return Tuning(trials, seeds, frames, ", ".join(notes), is_borrowed)
    if (preset := fields.get("preset")) == TUNED:
        return _describe_tuned_preset(algorithm, task)
    if preset in PRESETS:
        return Tuning(note=f"the published settings of preset={preset}")
    # The defaults of a user's own class are not on record, so its fields count as chosen too.
    is_chosen = (
        name.partition(".")[0] in SECTIONS[1:]
        and name not in (*SECTIONS, PRESET_KEY)
        and not is_runtime_only(name)
        and not (name.endswith("_class") and value in _DEFAULT_CLASSES)
        for name, value in get_non_default_settings(saved).items()
    )
    return Tuning() if any(is_chosen) else Tuning(0)


def _describe_tuned_preset(algorithm: str, task: str) -> Tuning:
    """Return the effort behind `preset=tuned`, of which docs/presets.md has the details."""
    preset = TaskPreset(TUNED, task)
    if preset.family != VMAS and algorithm in preset.list_algorithms():
        if preset.family == "bsuite":
            return Tuning(10, (100,), note="preset=tuned: by hand, on six experiments")
        if trials := {"mat": 3, "sable": 4}.get(algorithm):
            return Tuning(trials, (100,), note="preset=tuned: by hand, from MAPPO's settings")
        return Tuning(16, (100, 101), note="preset=tuned: by hand, for four families together")
    if algorithm not in TaskPreset(TUNED, VMAS).list_algorithms():
        return Tuning(0, note="preset=tuned, as tuned for a similar algorithm")
    note = "preset=tuned: 2 minutes a trial, on three VMAS tasks, after exploratory runs"
    return Tuning(16, tuple(range(100, 116)), note=note, is_borrowed=not is_tuned(algorithm, task))
