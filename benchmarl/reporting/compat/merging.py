"""Merge marl-eval JSON files for `benchmarl.eval_results`, keeping all runs that share a name."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarl.reporting import marl_eval
from benchmarl.reporting.grouping import group_by, label_runs
from benchmarl.reporting.marl_eval import normalize_names
from benchmarl.reporting.report_warnings import ReportWarnings
from benchmarl.reporting.sources import REFERENCE, Run, attach_metadata, parse_run

Data = dict[str, Any]
Names = tuple[str, ...]  # The keys of a node: environment, task, algorithm and run.


class _RunNode(NamedTuple):
    """A run's JSON node. `run` is None if its evaluations cannot be parsed."""

    names: Names
    node: Data
    run: Run | None

    @property
    def has_settings(self) -> bool:
        return bool(self.run and self.run.settings)


def merge(sources: Iterable[tuple[Path, Data]]) -> Data:
    """Merge nested results. Different runs of one name get the labels that a report would use.

    For values that are not runs, later files override earlier ones.

    Args:
        sources: Each file's path and content. The path is `Path()` for data that has no file.
    """
    merged: Data = {}
    found = []
    for path, data in sources:
        nodes = list(marl_eval.iter_nodes_as_written(data))
        for names, node in nodes:
            if len(names) == 4 and marl_eval.is_run(node):
                found.append(_parse(names, node, path, is_only_run=len(nodes) == 1))
            elif names:
                _merge_into(merged, _nest(names, node))
    found = _drop_copies(found)
    _label_in_each_environment([each.run for each in found if each.run])

    placed: dict[Names, tuple[Names, Data]] = {}  # The keys are the names in lower case.
    renames: dict[str, None] = {}
    for each in found:
        names = _find_free_names(_add_labels(each), each.node, placed)
        names, node = placed.setdefault(normalize_names(names), (names, {}))
        _merge_into(node, each.node)
        if normalize_names(names) != normalize_names(each.names):
            renames[f"{'/'.join(each.names[1:3])} as {'/'.join(names[1:3])}"] = None
    for names, node in placed.values():
        _merge_into(merged, _nest(names, node))
    if renames:
        text = f"Some different runs have the same name, and are kept apart: {'; '.join(renames)}."
        warnings.warn(text, stacklevel=3)
    return merged


def _parse(names: Names, node: Data, path: Path, *, is_only_run: bool) -> _RunNode:
    try:
        run = parse_run(names, node, path, source=Path())
        attach_metadata(run, node, ReportWarnings(), is_only_run=is_only_run and bool(path.name))
    except ValueError:
        return _RunNode(names, node, None)
    return _RunNode(names, node, run)


def _label_in_each_environment(runs: Sequence[Run]) -> None:
    """Label the runs. Plots compare within an environment, so no other one affects its names."""
    for members in group_by(runs, lambda run: run.family).values():
        label_runs(members)
    if all(run.origin == REFERENCE for run in runs):  # Then "(reference)" distinguishes nothing.
        for run in runs:
            run.method = run.method.removesuffix(f" ({REFERENCE})")


def _drop_copies(found: Sequence[_RunNode]) -> list[_RunNode]:
    """Drop what an earlier merge copied from a run's own file, since that file has the settings."""
    originals: dict[Names, list[Data]] = {}
    for each in found:
        if each.has_settings:
            originals.setdefault(normalize_names(each.names), []).append(each.node)
    return [
        each
        for each in found
        if each.has_settings
        or not any(_is_part(each.node, n) for n in originals.get(normalize_names(each.names), ()))
    ]


def _add_labels(found: _RunNode) -> Names:
    """Return the names with the distinguishing settings appended to the task and the algorithm."""
    if (run := found.run) is None:
        return found.names
    environment, task, algorithm, seed = found.names
    task += run.task_variant.removeprefix(run.task)
    label = run.method.removeprefix(run.algorithm)
    return environment, task, algorithm.removesuffix(label) + label, seed


def _find_free_names(names: Names, node: Data, placed: Mapping[Names, tuple[Names, Data]]) -> Names:
    """Number the algorithm's name until it is unused, or is used by a part of this same run."""
    environment, task, algorithm, seed = names
    for number in itertools.count(2):
        if _can_merge(placed.get(normalize_names(names), (names, {}))[1], node):
            break
        names = environment, task, f"{algorithm} #{number}", seed
    return names


def _can_merge(a: Any, b: Any) -> bool:
    """Return whether merging the two would replace no value."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return all(_can_merge(a[name], b[name]) for name in a.keys() & b.keys())
    return repr(a) == repr(b)  # NaN does not equal itself.


def _is_part(part: Data, whole: Data) -> bool:
    return part.keys() <= whole.keys() and _can_merge(part, whole)


def _nest(names: Names, node: Any) -> Data:
    return {names[0]: _nest(names[1:], node) if names[1:] else node}


def _merge_into(target: Data, other: Mapping[str, Any]) -> None:
    for name, value in other.items():
        if isinstance(value, Mapping):
            if not isinstance(target.get(name), dict):
                target[name] = {}
            _merge_into(target[name], value)
        else:
            target[name] = copy.copy(value)
