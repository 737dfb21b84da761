"""Apply a layout to labeled runs: find what each of its keys selects, and rename and order that.

A label names only the settings that differ among the runs, so it changes as a sweep grows. A key
that is no label therefore selects by the runs' settings, and keeps its effect.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.reporting.grouping import get_method_settings, get_task_settings
from benchmarl.reporting.layout import Entry, Layout
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import Run
from benchmarl.storage.run_identity import LABEL_DIGITS, format_label

_HIDDEN_COUNT = re.compile(r" and \d+ more\b")


@dataclasses.dataclass
class Arrangement:
    """The effect of a layout. Methods and tasks go by their new names.

    Attributes:
        methods: The methods that the layout lists, in its order.
        tasks: The same for tasks.
        colors: The colors that it chooses.
        baseline: The method that the others are compared with.
        method_labels: The label that each method has without a layout.
        task_labels: The same for tasks.
    """

    methods: list[str] = dataclasses.field(default_factory=list)
    tasks: list[str] = dataclasses.field(default_factory=list)
    colors: dict[str, str] = dataclasses.field(default_factory=dict)
    baseline: str | None = None
    method_labels: dict[str, str] = dataclasses.field(default_factory=dict)
    task_labels: dict[str, str] = dataclasses.field(default_factory=dict)


class _Candidate(NamedTuple):
    """A method or a task. Its label begins with `base`, the algorithm or the plain task."""

    base: str
    settings: Mapping[str, Any]
    origin: str = ""
    is_reference: bool = False


def arrange(runs: Sequence[Run], layout: Layout, warnings: ReportWarnings) -> Arrangement:
    """Rename the runs' methods and tasks in place, and warn of keys that select nothing.

    Raises:
        ConfigError: Two methods, or two tasks, would have the same name.
    """
    methods = {
        run.method: _Candidate(
            run.algorithm, get_method_settings(run), run.origin, run.is_reference
        )
        for run in runs
    }
    tasks = {run.task_variant: _Candidate(run.task, get_task_settings(run)) for run in runs}
    method_entries = _assign_entries("method", layout.methods, methods, layout.source, warnings)
    task_entries = _assign_entries("task", layout.tasks, tasks, layout.source, warnings)
    method_names = _find_names("methods", methods, method_entries, layout.source)
    task_names = _find_names("tasks", tasks, task_entries, layout.source)
    for run in runs:
        run.method, run.task_variant = method_names[run.method], task_names[run.task_variant]
    return Arrangement(
        [method_names[label] for label in method_entries],
        [task_names[label] for label in task_entries],
        {method_names[label]: e.color for label, e in method_entries.items() if e.color},
        _find_baseline(layout, methods, method_names, warnings),
        {name: label for label, name in method_names.items()},
        {name: label for label, name in task_names.items()},
    )


def _assign_entries(
    noun: str,
    entries: Mapping[str, Entry],
    candidates: Mapping[str, _Candidate],
    source: str,
    warnings: ReportWarnings,
) -> dict[str, Entry]:
    """Return the entry of each label that a key selects, in the order of the keys.

    A label goes to the key that selects the fewest. If a key gets several, each name keeps the
    words that tell it from the others, and only the first gets the color.
    """
    selected = {key: _select(key, candidates) for key in entries}
    owners: dict[str, str] = {}
    for key in sorted(entries, key=lambda key: len(selected[key])):
        owners = dict.fromkeys(selected[key], key) | owners
    assigned = {}
    for key, entry in entries.items():
        labels = [label for label in selected[key] if owners[label] == key]
        if not selected[key] and candidates:
            text = f"{source} lists the {noun} {key!r}, which no run has."
            warnings.add("Layout", f"{text} {suggest_nearest(key, candidates)}")
        elif not labels and len(selected[key]) == 1:
            text = f"{source} lists the {noun} {selected[key][0]!r} again, as {key!r}."
            warnings.add("Layout", f"{text} The second entry is ignored.")
        words = {label: _split(label, candidates[label].base) or [] for label in labels}
        for number, label in enumerate(labels):
            own = [w for w in words[label] if not all(w in other for other in words.values())]
            name = " ".join([entry.name, *own]) if entry.name else None
            assigned[label] = Entry(name, None if number else entry.color)
    return assigned


def _find_names(
    section: str, labels: Iterable[str], entries: Mapping[str, Entry], source: str
) -> dict[str, str]:
    """Return the new name of each label. Equal names would pool different runs as seeds."""
    labels_by_name: dict[str, str] = {}
    for label in labels:
        name = entries.get(label, Entry()).name or label
        if (other := labels_by_name.setdefault(name, label)) != label:
            raise ConfigError(
                f"{source}: the {section} {other!r} and {label!r} would both be called {name!r}. "
                "Give them different names."
            )
    return {label: name for name, label in labels_by_name.items()}


def _find_baseline(
    layout: Layout,
    methods: Mapping[str, _Candidate],
    names: Mapping[str, str],
    warnings: ReportWarnings,
) -> str | None:
    if layout.baseline is None or layout.baseline in names.values():
        return layout.baseline
    found = [name for name in names.values() if name.lower() == layout.baseline.lower()]
    found = found or [names[label] for label in _select(layout.baseline, methods)]
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"could be {' or '.join(found)}."
    else:
        problem = f"is no method. {suggest_nearest(layout.baseline, names.values())}"
    warnings.add("Layout", f"{layout.source}: the baseline {layout.baseline!r} {problem}")
    return None


def _select(key: str, candidates: Mapping[str, _Candidate]) -> list[str]:
    """Return the label that equals a key, or else all that the key's words are true of."""
    if exact := [label for label in candidates if label.lower().split() == key.lower().split()]:
        return exact
    matches, of_other_origin = [], []
    for label, candidate in sorted(candidates.items()):
        words, own_words = _split(key, candidate.base), _split(label, candidate.base) or []
        if words is None or not all(w in own_words or _holds(w, candidate.settings) for w in words):
            continue
        origin = f"({candidate.origin})"
        if origin not in label or origin in key:
            matches.append(label)
        elif not candidate.is_reference:
            of_other_origin.append(label)
    return matches or of_other_origin


def _split(text: str, base: str) -> list[str] | None:
    """Return the words that follow `base` in a key or a label, or None if it begins otherwise."""
    words, start = _HIDDEN_COUNT.sub("", text).split(), base.lower().split()
    return words[len(start) :] if list(map(str.lower, words[: len(start)])) == start else None


def _holds(word: str, settings: Mapping[str, Any]) -> bool:
    """Return whether a word such as `lr=1e-4` describes one of the settings."""
    name, _, written = word.partition("=")
    for key, value in settings.items():
        short_name, _, text = format_label("", {key: value}).strip().partition("=")
        if name in (key, short_name) and (
            written.lower() == text.lower() or _is_rounding_of(written, value)
        ):
            return True
    return False


def _is_rounding_of(written: str, value: Any) -> bool:
    """Return whether a text is a number, as it is or as a label may have rounded it."""
    try:
        number = float(written)
    except ValueError:
        return False
    if isinstance(value, float):
        return any(float(f"{value:.{n}g}") == number for n in range(LABEL_DIGITS, 18))
    return value == number
