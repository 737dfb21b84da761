"""Read and write the preset files that `preset=PATH` takes, such as the result of a study.

```yaml
tuning: {trials: 27}                     # For `experiment.tuning`. Every section may be left out.
experiment: {lr: 0.001}                  # Values, also under algorithm, model and critic_model.
algorithm: {name: mappo}                 # The algorithm that they are for.
model: {name: gru}                       # The model to use, if the user has not chosen one.
by_task:                                 # Further values, which only one task gets.
  vmas/balance: {experiment: {gamma: 0.9}}
```

A run reads the file once, and then has `preset=from_file`. So it is identified by the values and
not by the path, and it resumes, or trains on another machine, without the file.
"""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarl.algorithms import algorithm_config_registry
from benchmarl.configuration.experiment import ExperimentConfig, TuningConfig
from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.configuration.fields import check_value, read_yaml
from benchmarl.configuration.option_help import format_class
from benchmarl.configuration.presets import FROM_FILE, MODEL_SECTIONS, PRESET_FILE, PRESET_KEY
from benchmarl.environments import task_config_registry
from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.experiment.dotted_fields import Configs, list_fields, set_fields
from benchmarl.formatting import format_count
from benchmarl.models import ModelConfig, model_config_registry
from benchmarl.saved_runs.run_location import resolve_path
from benchmarl.storage.run_identity import format_label

FORMAT_VERSION = 1
_RECORD, _BY_TASK = "tuning", "by_task"
# These may change when a run resumes, but belong to a recipe, as they do in the packaged presets.
_RECIPE_FIELDS = (
    *("max_n_frames", "max_n_iters", "compile", "render"),
    *("evaluation_interval", "evaluation_episodes", "evaluation_deterministic_actions"),
)
# These name other runs, data or code. They set the problem, which a preset leaves as it is.
_PROBLEM_FIELDS = ("opponents", "init_from", "offline_data", "frozen_groups")
# A preset may come from anyone, so it does not say where a run writes or sends, nor what it keeps.
_DESTINATION_FIELDS = (
    *("save_folder", "run_name", "restore_file", "restore_map_location", "resume", "record_to"),
    *("loggers", "project_name", "wandb_extra_kwargs"),
    *(f"external.{name}" for name in ("host", "port", "require_token", "journal")),
    *("evaluation_task_overrides", "evaluation_opponents"),  # A task's options may name a folder.
)
_NAMED = ("algorithm", *MODEL_SECTIONS)
_OVERRIDES = f"experiment.{_RECORD}.overrides"
_TYPO_SIMILARITY = 0.85


def apply_preset_file(configs: Configs, task: str) -> tuple[Configs, list[str]]:
    """Fill the unset fields from the file that `experiment.preset` names, as if the user had.

    Args:
        configs: The configs as the user gave them.
        task: The task's name, such as `vmas/balance`.

    Returns:
        The new configs, and a few lines that tell the user what was changed.

    Raises:
        ConfigError: If there is no such file, or it has an unknown field or a bad value.
    """
    algorithm = _name_config(configs.algorithm)
    path = _find_file(resolve_path(str(configs.experiment.preset)), algorithm, task)
    content = _read(path)
    record, by_task = content.pop(_RECORD), content.pop(_BY_TASK)
    tasks = [name.lower() for name in record.get("tasks", ())] or [task]
    lines = list(_check_task_names(path, by_task, [task, *tasks]))
    # The later of these take precedence, value by value.
    layers = [{"experiment": {_RECORD: record}}, content]
    layers += [extra for name, extra in by_task.items() if name.lower() == task]
    names = {
        s: str(each[s].pop("name")) for each in layers for s in _NAMED if "name" in each.get(s, ())
    }
    # Another algorithm or model may lack some of the fields. Elsewhere, that is a typing error.
    foreign = set()
    if (tuned_for := names.get("algorithm", algorithm).lower()) != algorithm:
        lines.append(f"Untuned: {algorithm} uses the settings tuned for {tuned_for}.")
        foreign.add("algorithm")
        record["algorithm"] = record.get("algorithm") or tuned_for
    if task not in tasks:
        lines.append(f"Untuned: {task} uses the settings tuned on {', '.join(tasks)}.")
    for section in MODEL_SECTIONS:
        own = _name_config(getattr(configs, section))
        if (name := names.get(section, own).lower()) == own:
            continue
        if getattr(configs, section).is_placeholder():
            chosen: dict[str, Any] = {section: _build_model(path, section, name)}
            configs = configs._replace(**chosen)
        else:
            lines.append(f"Your {section} is {own}, where the preset's is {name}.")
            foreign.add(section)

    fields, values = list_fields(configs), {}
    for key, value in (item for each in layers for item in flatten_sections(each, fields)):
        if _is_among(key, (*_DESTINATION_FIELDS, *_PROBLEM_FIELDS)):
            raise ConfigError(
                f"{path} sets {key}. A preset chooses neither where a run writes or sends, nor its "
                "task, opponents or data. Remove that line, and set the option yourself."
            )
        if key in fields and key != PRESET_KEY:
            values[key] = value
        elif key.partition(".")[0] not in foreign:
            hint = suggest_nearest(key, fields.keys() - {PRESET_KEY})
            raise ConfigError(f"{path} sets {key}, which a preset cannot set in this run. {hint}")
    # A subclass that only changes a default may be an ablation, which the preset must not undo.
    kept = {
        key: field.value
        for key, field in fields.items()
        if key in values
        and (field.is_set or (key.partition(".")[0] in foreign and field.has_new_default))
    }
    accepted = {key: value for key, value in values.items() if key not in kept}
    # By these, a report tells an ablation from a value that was tuned for one task.
    overrides = sorted(foreign.intersection(MODEL_SECTIONS)) + [
        key
        for key, field in fields.items()
        if (field.is_set or key in kept)
        and not _is_local(key)
        and (key not in values or to_plain(field.value) != values[key])
    ]
    with _blame(path):
        configs = set_fields(configs, accepted | {PRESET_KEY: FROM_FILE, _OVERRIDES: overrides})
        for section, config in configs._asdict().items():
            config.check_fields(section)
    count = sum(not key.startswith(f"experiment.{_RECORD}.") for key in accepted)
    lines.append(f"The preset {path} sets {format_count(count, 'option')} for {algorithm}.")
    if changed := {k: to_plain(v) for k, v in kept.items() if to_plain(v) != values[k]}:
        lines.append(format_label("Your overrides of it:", changed))
    return configs, lines


def describe_seed_reuse(config: ExperimentConfig, seed: int) -> list[str]:
    """Return a warning line if the run's settings were tuned on its own seed."""
    if seed not in config.tuning.seeds:
        return []
    return [f"Seed {seed} was used to tune these settings, so it flatters them. Test on others."]


def make_preset(
    configs: Mapping[str, Configs], record: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the content of a preset file that repeats the runs with these configs.

    Args:
        configs: A run's configs for each task, with any preset and recommended settings applied.
        record: The values for `experiment.tuning`.

    Returns:
        The content, and the dotted names of the values that a preset cannot hold.
    """
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, _RECORD: dict(record)}
    chosen = {task: dict(_list_chosen_values(each)) for task, each in configs.items()}
    by_task: dict[str, Any] = {}
    left_out = set()
    for task, values in chosen.items():
        for key, value in values.items():
            section, _, name = key.partition(".")
            if not is_plain(value) or _is_among(key, _PROBLEM_FIELDS):
                left_out.add(key)
            elif all(key in each and each[key] == value for each in chosen.values()):
                content.setdefault(section, {})[name] = value
            else:
                by_task.setdefault(task, {}).setdefault(section, {})[name] = value
    return content | ({_BY_TASK: by_task} if by_task else {}), sorted(left_out)


def _list_chosen_values(configs: Configs) -> Iterator[tuple[str, Any]]:
    """Yield the values that make up the method, other than untouched defaults."""
    fields = list_fields(configs)
    for section in ("experiment", "algorithm", *MODEL_SECTIONS):
        if section != "experiment":
            yield f"{section}.name", _name_config(getattr(configs, section))
        for key, field in fields.items():
            prefix, _, name = key.partition(".")
            is_local = _is_local(key) and name not in _RECIPE_FIELDS
            if prefix == section and not is_local and (field.is_set or not field.is_default):
                yield key, to_plain(field.value)


def _is_local(key: str) -> bool:
    """Return whether a setting is about one run, and is no part of its method."""
    return key == PRESET_KEY or is_runtime_only(key) or _is_among(key, _DESTINATION_FIELDS)


def _is_among(key: str, experiment_fields: Collection[str]) -> bool:
    """Return whether a dotted name is one of these fields of the experiment, or lies within one."""
    return any(f"{key}.".startswith(f"experiment.{name}.") for name in experiment_fields)


def _check_task_names(path: Path, names: Collection[str], own: Collection[str]) -> Iterator[str]:
    """Refuse a mistyped task. Yield a line for any other unknown one, which may be the user's."""
    known = {name.lower() for name in (*task_config_registry, *own)}
    for name in (name for name in names if name.lower() not in known):
        text = f"{path} has values for {name}, which is no known task."
        if difflib.get_close_matches(name.lower(), known, cutoff=_TYPO_SIMILARITY):
            hint = suggest_nearest(name, known)
            raise ConfigError(f"{text} {hint} If it is your own, list it in {_RECORD}.tasks.")
        yield f"{text} This run does not use them."


def flatten_sections(
    tree: Mapping[str, Any], fields: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the values in nested mappings by dotted name. One of `fields` keeps its mapping."""
    for name, value in tree.items():
        if isinstance(value, Mapping) and f"{prefix}{name}" not in fields:
            yield from flatten_sections(value, fields, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _find_file(path: Path, algorithm: str, task: str) -> Path:
    """Return the file that `path` is, the preset of that study, or that of a study within it."""
    for candidate in (path, path / PRESET_FILE):
        if candidate.is_file():
            return candidate
    contents = {file: _read(file) for file in sorted(path.glob(f"*/{PRESET_FILE}"))}
    names = {file: str(each["algorithm"].get("name")).lower() for file, each in contents.items()}
    if not names:
        raise ConfigError(
            f"experiment.preset names {path}, which is neither a file nor a folder with a "
            f"{PRESET_FILE}. A study writes that file when it ends."
        )
    own = [file for file, name in names.items() if name == algorithm]
    best = [
        file for file in own if task in map(str.lower, contents[file][_RECORD].get("tasks", ()))
    ] or own
    if len(best) != 1:
        found = ", ".join(f"{file.parent.name} ({name})" for file, name in names.items())
        raise ConfigError(
            f"{path} has {'several studies' if best else 'no study'} that could serve {algorithm} "
            f"on {task}. It holds {found}. Name one, as in preset={next(iter(best or names))}."
        )
    return best[0]


def _read(path: Path) -> dict[str, dict[str, Any]]:
    """Return each section of a preset file."""
    content = read_yaml(path)
    with _blame(path):
        version = check_value("format_version", content.pop("format_version", 1), int, {})
        if version > FORMAT_VERSION:
            raise ConfigError("A newer release has written it. Install that release.")
        sections = _check_sections(content, _RECORD, _BY_TASK)
        sections[_BY_TASK] = {
            str(task): _check_sections(extra or {}) for task, extra in sections[_BY_TASK].items()
        }
        # The record may also stand where a config has it.
        experiment, record = sections["experiment"], sections[_RECORD]
        inner = {k: experiment.pop(k) for k in list(experiment) if str(k).split(".")[0] == _RECORD}
        for key, value in flatten_sections(inner, ()):
            if record.setdefault(key.removeprefix(f"{_RECORD}."), value) != value:
                raise ConfigError(f"It has two values for {key}. Remove one.")
        TuningConfig.from_mapping(record, _RECORD)
    return sections


def _check_sections(content: Any, *further: str) -> dict[str, dict[str, Any]]:
    """Return a mapping for each of the four configs and of `further`, and allow no others."""
    content, sections = check_value("An entry", content, dict, {}), (*Configs._fields, *further)
    for name in sorted(map(str, content.keys() - set(sections))):
        raise ConfigError(f"{name} is not a section. {suggest_nearest(name, sections)}")
    return {name: check_value(name, content.get(name) or {}, dict, {}) for name in sections}


@contextlib.contextmanager
def _blame(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"In the preset {path}: {error}") from error


def _name_config(config: Any) -> str:
    """Return the name that a config is registered under, or else that of its class."""
    entries = [*algorithm_config_registry.items(), *model_config_registry.items()]
    names = {cls: name.lower() for name, cls in reversed(entries)}
    return names.get(type(config), type(config).__name__.removesuffix("Config").lower())


def _build_model(path: Path, section: str, name: str) -> ModelConfig:
    known = {key.lower(): cls for key, cls in model_config_registry.items()}
    with contextlib.suppress(KeyError, TypeError):  # It is unregistered, or has required fields.
        return known[name]()
    raise ConfigError(
        f"{path} was made for a {section} of the kind {name!r}, which a preset cannot build. "
        f"Choose the {section} yourself, as you did for the study."
    )


def to_plain(value: Any) -> Any:
    """Return a value as YAML holds it, as far as that is possible."""
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return format_class(value) if isinstance(value, type) else value


def is_plain(value: Any) -> bool:
    """Return whether YAML can hold a value."""
    if isinstance(value, dict | list):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in (type(None), bool, int, float, str)
