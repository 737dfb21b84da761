"""The options of a task that a user has registered without a YAML file, and their overrides.

An entry of `task_config_registry` is either a task, whose options are those in its `config`, or a
member of a `Task` enum, whose options are the fields of its dataclass in `task_schema_registry`.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from benchmarl.configuration.dataclass_values import (
    convert_changes,
    convert_value,
    describe_defaults,
    describe_value,
)
from benchmarl.environments.common import Task, TaskClass
from benchmarl.environments.registry import task_config_registry, task_schema_registry, tasks
from benchmarl.environments.vmas.scenario_keys import get_named_keywords
from benchmarl.errors import ConfigError

# With another value for one of these, it would be another task.
_FIXED_KEYS = ("scenario", "factory")


def describe_task_options(name: str) -> dict[str, Any]:
    """Return the options of a registered task, as a YAML file would hold them."""
    entry = _get_entry(name)
    if isinstance(entry, TaskClass):
        return describe_value(_get_defaults(entry))
    schema = _get_schema(name)
    return {} if schema is None else describe_defaults(schema)


def build_registered_task(name: str, values: Mapping[str, Any]) -> TaskClass:
    """Return a new task with `values`, which are those of `describe_task_options` or overrides.

    Raises:
        ConfigError: If a value is not allowed.
    """
    entry = _get_entry(name)
    if isinstance(entry, Task):
        if (schema := _get_schema(name)) is None:
            return entry.get_task(dict(values))
        return entry.get_task(dataclasses.asdict(schema(**convert_changes(schema, values, "task"))))

    task, defaults, keywords = copy.copy(entry), _get_defaults(entry), _get_keywords(entry)
    task.config = copy.deepcopy(entry.config)
    for key, value in values.items():
        if key in defaults and value == describe_value(defaults[key]):
            continue
        if key in _FIXED_KEYS and key in defaults:
            raise ConfigError(
                f"task.{key} is fixed for {name}. For another one, use task={entry.env_name()}/own."
            )
        kind = keywords[key].annotation if key in keywords else inspect.Parameter.empty
        if kind is inspect.Parameter.empty or isinstance(kind, str):
            kind = _guess_type(defaults.get(key))
        task.config[key] = convert_value(f"task.{key}", value, kind, {}, defaults.get(key))
    return task


def _get_entry(name: str) -> Task | TaskClass:
    entry = task_config_registry[name]
    if isinstance(entry, Task) and type(entry) in tasks and _get_schema(name) is None:
        return entry.get_from_yaml()  # It is a further name of a built-in task.
    if not isinstance(entry, Task | TaskClass):
        raise ConfigError(
            f"task_config_registry[{name!r}] is {entry!r}, but must be a task, such as "
            "from_vmas(MyScenario), or a member of a Task enum."
        )
    return entry


def _get_schema(name: str) -> type | None:
    return task_schema_registry.get(name.replace("/", "_"))


def _get_keywords(task: TaskClass) -> dict[str, inspect.Parameter]:
    scenario = task.config.get("scenario")
    return get_named_keywords(scenario) if hasattr(scenario, "make_world") else {}


def _get_defaults(task: TaskClass) -> dict[str, Any]:
    defaults = {
        name: dataclasses.MISSING if keyword.default is keyword.empty else keyword.default
        for name, keyword in _get_keywords(task).items()
    }
    return defaults | task.config


def _guess_type(default: Any) -> Any:
    """Return the type of an option without an annotation. A default of 1 does not rule out 1.5."""
    if type(default) is int:
        return int | float
    return type(default) if type(default) in (bool, float, str, list, tuple) else Any
