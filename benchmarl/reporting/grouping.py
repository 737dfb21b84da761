"""Decide which runs are seeds of one method on one task, and label the methods and tasks."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from benchmarl.configuration.presets import FROM_FILE, PRESET_KEY, TaskPreset
from benchmarl.configuration.registry import list_choices
from benchmarl.reporting.code_versions import add_accepted_changes, add_code_settings
from benchmarl.reporting.name_collisions import label_by_location
from benchmarl.reporting.sources import EPYMARL, OTHER_LIBRARY, REFERENCE, Run
from benchmarl.storage.run_identity import (
    find_distinguishing_settings,
    format_label,
    round_settings,
    to_canonical_json,
)

Key = TypeVar("Key", bound=Hashable)
_TASK_OVERRIDES = "experiment.evaluation_task_overrides"
_OPPONENTS, _EVALUATION_OPPONENTS = "experiment.opponents", "experiment.evaluation_opponents"
_SETTINGS_PER_LABEL = 3  # A label has more only if it needs them to be unique.
_UNSET = "unset"
_PRESET_SECTIONS = ("experiment", "algorithm", "model", "critic_model")


def group_by(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    """Group runs by a key, keeping their order."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def label_runs(runs: Sequence[Run]) -> None:
    """Set each run's `method` and `task_variant` to labels that name what differs among the runs.

    Different settings of a task make a different task, because its returns are on another scale.
    """
    _unify_variant_names(runs)
    add_code_settings(
        runs, lambda run: (run.task, to_canonical_json(get_task_settings(run))), for_task=True
    )
    add_code_settings(
        runs,
        lambda run: (run.algorithm, run.origin, to_canonical_json(get_method_settings(run))),
        for_task=False,
    )
    for run in runs:
        add_accepted_changes(run)
    _add_compared_machine_settings(runs)
    _merge_per_family_preset_values(runs)
    _merge_per_task_epymarl_values(runs)
    _label_methods(runs)
    _label_tasks(runs)


def _unify_variant_names(runs: Sequence[Run]) -> None:
    """Give a user's config its registered name, also in runs that 0.1.0 named after its base."""
    built_in = set(list_choices("algorithm"))
    saved = (run for run in runs if run.settings and run.origin != EPYMARL)
    for members in group_by(saved, lambda run: (run.settings or {}).get("algorithm")).values():
        names = {run.algorithm for run in members}
        if len(names) == 2 and len(own := names - built_in) == 1:
            for run in members:
                (run.algorithm,) = own


def get_task_settings(run: Run) -> dict[str, Any]:
    """Return the settings that define the task on which a run is evaluated."""
    settings = run.settings or {}
    overrides = settings.get(_TASK_OVERRIDES) or {}
    opponents = (settings.get(_OPPONENTS) or {}) | (settings.get(_EVALUATION_OPPONENTS) or {})
    return {
        **{name: v for name, v in settings.items() if name.startswith(("task.", "evaluation."))},
        **{f"evaluation.{name}": value for name, value in overrides.items()},
        **{f"opponents.{group}": opponent for group, opponent in opponents.items()},
    }


def get_method_settings(run: Run) -> dict[str, Any]:
    """Return the settings that define a run's method."""
    settings = run.settings or {}
    selected = {name: value for name, value in settings.items() if not is_task_setting(name)}
    if _OPPONENTS in settings:  # An opponent that is met only in training is part of the method.
        replaced = settings.get(_EVALUATION_OPPONENTS) or {}
        selected[_OPPONENTS] = {
            group: opponent for group, opponent in settings[_OPPONENTS].items() if group in replaced
        }
    return selected | run.merged_settings


def is_task_setting(name: str) -> bool:
    """Return whether a dotted setting belongs to the task rather than to the method."""
    return name.split(".")[0] in ("task", "evaluation") or name.startswith(
        (_TASK_OVERRIDES, _OPPONENTS, _EVALUATION_OPPONENTS)
    )


def _label_methods(runs: Sequence[Run]) -> None:
    always_named = {REFERENCE}
    if any(run.origin != EPYMARL for run in runs):
        always_named.add(EPYMARL)
    for algorithm, runs_of_algorithm in group_by(runs, lambda run: run.algorithm).items():
        origins = _group_by_origin(runs_of_algorithm)
        for origin, members in origins.items():
            is_named = origin in always_named or (origin and len(origins) > 1)
            suffix = f" ({origin})" if is_named else ""
            for label, seeds in _label_variants(algorithm, members, get_method_settings).items():
                for run in seeds:
                    run.method = label + suffix


def _label_tasks(runs: Sequence[Run]) -> None:
    for task, runs_on_task in group_by(runs, lambda run: run.task).items():
        with_settings = [run for run in runs_on_task if run.settings]
        variants = _label_variants(task, with_settings, get_task_settings)
        for run in runs_on_task:
            run.task_variant = task if len(variants) < 2 else f"{task} (settings unknown)"
        for label, members in variants.items():
            for run in members:
                run.task_variant = label


def _add_compared_machine_settings(runs: Sequence[Run]) -> None:
    """Make a setting such as the device part of the method, if a seed was repeated to compare it.

    Such settings do not normally identify a run, so the repeats would count as duplicates.
    """
    runs = [run for run in runs if run.machine and run.origin != REFERENCE]
    repeats = group_by(
        runs, lambda run: (run.algorithm, run.task, run.seed, to_canonical_json(run.settings))
    )
    compared = {
        name
        for same_seed in repeats.values()
        for differences in find_distinguishing_settings([run.machine for run in same_seed])
        for name in differences
    }
    for run in runs:
        added = {name: value for name, value in run.machine.items() if name in compared}
        run.settings = (run.settings or {}) | added


def _merge_per_family_preset_values(runs: Sequence[Run]) -> None:
    """Keep a preset one method, although its values differ between families of tasks.

    A setting that varies only with the family is replaced by the dict of all families' values.
    It may also vary with the task if the preset's own value does, in preset files, since each task
    may have had its own study, and in reference results, since there is only one of each.
    A value that the user chose instead of a preset file's is never merged, as in an ablation.
    """
    with_preset = (run for run in runs if run.preset)
    alike = group_by(with_preset, lambda run: (run.algorithm, run.preset, run.origin == REFERENCE))
    for (_, preset, are_references), members in alike.items():
        settings = [get_method_settings(run) for run in members]
        per_task = [TaskPreset(str(preset), run.task).list_task_specific_keys() for run in members]
        for name in dict.fromkeys(name for each in settings for name in each):
            if name.split(".")[0] not in _PRESET_SECTIONS or is_task_setting(name):
                continue
            is_by_task = are_references or preset == FROM_FILE
            values = {
                run: (
                    run.task if is_by_task or name in keys else run.family,
                    each.get(name, _UNSET),
                )
                for run, each, keys in zip(members, settings, per_task, strict=True)
                if not _is_overridden(run, name)
            }
            _merge_values(name, values)


def _is_overridden(run: Run, name: str) -> bool:
    """Return whether a setting has its value from the user, and not from a preset file."""
    if not run.overrides:
        return False
    if name not in (run.settings or {}):  # The user's model may lack a field of the file's.
        return name.partition(".")[0] in run.overrides
    # Overrides name a sequence's layers and an ensemble's members as the command line does.
    typed = re.sub(r"model_configs\.(\d+)", lambda match: f"layers.l{int(match[1]) + 1}", name)
    return re.sub(r"\w+_configs_map\.", "", typed) in run.overrides


def _merge_per_task_epymarl_values(runs: Sequence[Run]) -> None:
    """Keep an algorithm of EPyMARL one method, although it is tuned for each environment."""
    epymarl_runs = (run for run in runs if run.origin == EPYMARL)
    for members in group_by(epymarl_runs, lambda run: run.algorithm).values():
        settings = {run: get_method_settings(run) for run in members}
        for name in dict.fromkeys(name for each in settings.values() for name in each):
            _merge_values(name, {r: (r.task, settings[r].get(name, _UNSET)) for r in members})


def _merge_values(name: str, values: Mapping[Run, tuple[str, Any]]) -> None:
    """If a setting varies only with the run's place, give every run the dict of all its values.

    `values` has each run's place, which is its task or its family, and its value.
    """
    by_place = dict(values.values())
    is_swept = any(value != by_place[place] for place, value in values.values())
    if not is_swept and len(set(map(to_canonical_json, by_place.values()))) > 1:
        for run in values:
            run.merged_settings[name] = by_place


def _label_variants(
    name: str, runs: Sequence[Run], get_settings: Callable[[Run], dict[str, Any]]
) -> dict[str, list[Run]]:
    """Group runs by their settings, under labels such as "mappo lr=0.001"."""
    variants = sorted(group_by(runs, lambda run: to_canonical_json(get_settings(run))).items())
    groups = [members for _, members in variants]
    differences = find_distinguishing_settings([get_settings(members[0]) for members in groups])
    differences = round_settings(differences)
    shown = _choose_label_settings(differences)
    labeled: dict[str, list[Run]] = {}
    for number, (settings, members) in enumerate(zip(differences, groups, strict=True), start=1):
        label = format_label(name, {key: value for key, value in settings.items() if key in shown})
        if PRESET_KEY not in shown and (n_hidden := len(settings.keys() - shown)):
            label += f" and {n_hidden} more"
        labeled[f"{label} #{number}" if label in labeled else label] = members
    return labeled


def _choose_label_settings(variants: Sequence[dict[str, Any]]) -> set[str]:
    """Choose a few of the differing settings that are enough to distinguish the variants."""

    def count_distinct(keys: set[str]) -> int:
        return len(
            {to_canonical_json({k: each[k] for k in keys & each.keys()}) for each in variants}
        )

    names = list(dict.fromkeys(key for settings in variants for key in settings))
    names.sort(key=lambda name: name != PRESET_KEY)
    kept = set(names)
    limit = 1 if PRESET_KEY in names else _SETTINGS_PER_LABEL  # A preset stands for many settings.
    for name in reversed(names):
        if len(kept) > limit and count_distinct(kept - {name}) == count_distinct(kept):
            kept.remove(name)
    return kept


def _group_by_origin(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group one algorithm's runs by the implementation that produced them.

    Other libraries' runs have no recorded settings. Two sources that each have several seeds on
    one task are taken to be two implementations, and are named after the sources.
    """
    foreign = [run for run in runs if run.origin == OTHER_LIBRARY]
    cells = group_by(foreign, lambda run: (run.task, run.source))
    n_sources = collections.Counter(task for (task, _), seeds in cells.items() if len(seeds) > 1)
    if max(n_sources.values(), default=0) < 2:
        labels = label_by_location(foreign)
    else:
        sources = {run.source for run in foreign}
        has_unique_names = len({source.name for source in sources}) == len(sources)
        names = {source: source.name if has_unique_names else str(source) for source in sources}
        labels = {run: names[run.source] for run in foreign}
        for name, members in group_by(foreign, lambda run: names[run.source]).items():
            labels |= {run: f"{name}/{label}" for run, label in label_by_location(members).items()}
    return group_by(runs, lambda run: labels.get(run, run.origin))
