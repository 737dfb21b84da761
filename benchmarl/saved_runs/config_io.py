"""Convert a run's configs and seed to serializable data and back, without pickle.

The result, called a *saved config*, is what `config.yaml` and every checkpoint hold. In it, a class
is `{"class": "module:Name"}`, and a config also has its "fields". Any other object is replaced by
`{"unsaved": type name, "digest": ...}`, so it can be compared but not rebuilt.

Loading never imports a module that the file names, since that would run code of its author's
choice.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import operator
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn, optim

from benchmarl.algorithms import AlgorithmConfig
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.field_roles import DEVICE_FIELDS
from benchmarl.configuration.fields import (
    Config,
    TracksExplicitFields,
    flatten_nested_configs,
    flatten_registered_dataclasses,
    get_nested_configs,
)
from benchmarl.configuration.presets import FROM_FILE, is_preset_path
from benchmarl.environments import TaskClass, VmasClass
from benchmarl.environments.common import Factory
from benchmarl.environments.vmas.heuristics import is_heuristic
from benchmarl.errors import CheckpointError, ConfigError, require
from benchmarl.fingerprint.changed_by_runs import undo_changes
from benchmarl.fingerprint.value_digests import Digester
from benchmarl.formatting import log_message
from benchmarl.models import ModelConfig
from benchmarl.policies import Policy
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs.credentials import drop_secrets
from benchmarl.storage.fingerprint_record import Digest
from benchmarl.storage.run_identity import drop_digests, flatten_config, is_unsaved

# For each section of a saved config, the argument of `Experiment` and its base class.
_SECTIONS: dict[str, tuple[str, type[Config]]] = {
    "algorithm": ("algorithm_config", AlgorithmConfig),
    "model": ("model_config", ModelConfig),
    "critic_model": ("critic_model_config", ModelConfig),
    "experiment": ("config", ExperimentConfig),
}

# A checkpoint chooses a class's arguments too, and some classes of these libraries execute a string
# as code. So it may name only their layers and optimizers. Any other class has to be imported by
# the user first, who thereby trusts it.
_LIBRARIES = ("torch", "torchrl", "tensordict", "torch_geometric", "vmas")
_SAFE_MODULES = (
    "torch.nn.modules.",
    "torch.optim.",
    "torchrl.modules.models.batchrenorm",
    "torchrl.modules.models.exploration",
    "torchrl.modules.models.utils",
    "torch_geometric.nn.conv.",
    "torch_geometric.nn.dense.",
    "torch_geometric.nn.norm.",
    "vmas.scenarios.",
)

_SCALARS = (type(None), bool, int, float, str)
_OPPONENT_OPTIONS = ("opponents", "evaluation_opponents")
# These say who can reach a run's server. Only the user may change them, not a file.
_ACCESS_OPTIONS = ("external.host", "external.require_token")


class UntrustedText(str):
    """A string from a checkpoint, which is untrusted input. Nothing that it names is imported."""


def serialize_configs(spec: RunSpec) -> dict[str, Any]:
    """Return the saved config of a run."""
    return {
        "seed": spec.seed,
        "task": serialize_task(spec.task),
        **{key: _serialize(getattr(spec, name)) for key, (name, _) in _SECTIONS.items()},
    }


def serialize_task(task: TaskClass) -> dict[str, Any]:
    """Return the "task" section of a saved config."""
    return {
        "class": get_class_path(type(task)),
        "name": task.name,
        "fields": _serialize(task.config),
    }


def serialize_opponent(value: Any) -> Any:
    """Return an opponent as it would be written on the command line."""
    if isinstance(value, Policy):
        path = value.record["path"]
        return {"checkpoint": path, "best": True} if value.record["is_best"] else path
    if callable(value) or is_heuristic(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}.{named.__qualname__}"
    return str(value) if isinstance(value, str) else _serialize(value)


def serialize_callbacks(callbacks: Sequence[tuple[type, Mapping[str, Any]]]) -> list[Any]:
    """Return a serializable list for callbacks that are given as classes with keywords."""
    return [{cls.__name__: _serialize(kw)} if kw else cls.__name__ for cls, kw in callbacks]


def deserialize_arguments(
    saved: Mapping[str, Any], experiment_patch: Mapping[str, Any], factory: Factory | None = None
) -> dict[str, Any]:
    """Return the keyword arguments of `Experiment` for a saved config.

    Args:
        saved: The saved config.
        experiment_patch: New values for fields of `ExperimentConfig`.
        factory: The function that makes the environment, for a task that has the user's own.

    Raises:
        CheckpointError: If the config holds an object, or names a class that is not imported.
    """
    arguments = deserialize_configs(saved, experiment_patch)
    for name in _ACCESS_OPTIONS:
        now = operator.attrgetter(name)(arguments["config"])
        before = saved["experiment"]["fields"].get(name, now)
        if before != now and not experiment_patch.keys() & {name, "external"}:
            log_message(
                f"A saved run cannot open its server to others, so experiment.{name} is {now}. "
                f"It was {before!r}. Give that option again if you want it."
            )
    return {**arguments, "task": deserialize_task(saved, factory)}


def deserialize_task(saved: Mapping[str, Any], factory: Factory | None = None) -> TaskClass:
    """Rebuild the task of a saved config. `factory` makes the user's own environment, if any."""
    task_class = find_loaded_class(saved["task"]["class"], TaskClass, "task")
    config = _deserialize(saved["task"]["fields"], "task")
    overrides = saved["experiment"]["fields"].get("evaluation_task_overrides") or {}
    is_named = any(isinstance(fields.get("scenario"), str) for fields in (config, overrides))
    if is_named and issubclass(task_class, VmasClass):
        # Checking the task would import the scenario.
        raise CheckpointError(
            "The checkpoint names a scenario by its import path, and loading a checkpoint never "
            "imports code. If you trust it, repeat the run's original command with "
            "experiment.restore_file set to the checkpoint."
        )
    return task_class.from_checkpoint(saved["task"]["name"], config, factory)


def deserialize_configs(
    saved: Mapping[str, Any], experiment_patch: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of `Experiment` like `deserialize_arguments`, but without the task."""
    experiment = saved["experiment"]
    preset = experiment["fields"].get("preset")
    if experiment_patch.get("preset", preset) != preset:
        raise ConfigError(
            "A saved run has a value for every field, so another preset would fill none. "
            "Change the fields one by one, or start a new run."
        )
    kept = {k: v for k, v in experiment["fields"].items() if k not in experiment_patch}
    if is_preset_path(kept.get("preset")):  # No run stores one. The file could name a module.
        kept["preset"] = FROM_FILE
    kept.pop("resume", None)  # Only the user may accept changes, not a file.
    for name in (*_ACCESS_OPTIONS, "external"):  # No run stores the section as a whole.
        kept.pop(name, None)
    if experiment_patch.get("device") is not None:
        # A replay buffer is on disk because it is too large for a device.
        moved = [name for name in DEVICE_FIELDS if kept.get(name) != "disk"]
        experiment_patch = {**dict.fromkeys(moved, experiment_patch["device"]), **experiment_patch}
    for name in kept.keys() & _OPPONENT_OPTIONS:
        kept[name] = {
            g: UntrustedText(v) if isinstance(v, str) else v for g, v in kept[name].items()
        }
    experiment_patch = dict(experiment_patch)
    for key in [
        key for key in experiment_patch if key.rpartition(".")[0] in (*_OPPONENT_OPTIONS, "resume")
    ]:
        name, _, group = key.partition(".")  # One entry changes; the others stay.
        others = experiment_patch.get(name, kept.get(name, {}))
        experiment_patch[name] = {**others, group: experiment_patch.pop(key)}
    saved = {**saved, "experiment": {**experiment, "fields": kept}}
    arguments = {
        name: _deserialize_config(
            saved[key], base, key, experiment_patch if key == "experiment" else {}
        )
        for key, (name, base) in _SECTIONS.items()
    }
    algorithm = arguments["algorithm_config"]
    for group, overrides in kept.get("group_overrides", {}).items():
        group_algorithm = getattr(algorithm, "algorithm_configs_map", {}).get(group, algorithm)
        for cls in (ExperimentConfig, type(group_algorithm)):
            _check_no_import_paths(cls, overrides, f"experiment.group_overrides.{group}")
    return {**arguments, "seed": saved["seed"]}


def diff_configs(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each setting that differs, by its dotted name.

    A config field that only one side has is no change. Objects are compared only by their type
    here, because the fingerprint compares their contents.
    """
    old, new = flatten_config(drop_digests(saved)), flatten_config(drop_digests(now))
    names = [n for n in {**old, **new} if n.startswith("task.") or (n in old and n in new)]
    return {
        name: (old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name)
    }


def get_group_settings(settings: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Return the experiment's and the algorithm's fields, with the overrides of `group` applied."""
    settings = drop_digests(settings)
    experiment, algorithm = (settings[section]["fields"] for section in ("experiment", "algorithm"))
    if member := algorithm.get("algorithm_configs_map", {}).get(group):
        algorithm = member["fields"]
    return algorithm | experiment | experiment.get("group_overrides", {}).get(group, {})


def list_class_modules(data: Any) -> Iterator[str]:
    """Yield the module of every class in a saved config."""
    if isinstance(data, dict) and isinstance(data.get("class"), str):
        yield data["class"].partition(":")[0]
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from list_class_modules(item)


def get_class_path(cls: type) -> str:
    """Return the name under which a saved config stores a class."""
    return f"{cls.__module__}:{cls.__qualname__}"


def is_primitive(value: Any) -> bool:
    """Return whether a saved config holds this single value directly."""
    return type(value) in _SCALARS or isinstance(value, np.generic | os.PathLike)


def _serialize(value: Any) -> Any:
    """Return the serializable form of a config, or of a value in one."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return {"class": get_class_path(value)}
    if isinstance(value, Config):
        fields = flatten_registered_dataclasses(value)
        if isinstance(value, ExperimentConfig):
            del fields["resume"]  # Accepting changes applies to one command only.
            del fields["device"]  # The fields that it has filled say where the run was.
            fields["wandb_extra_kwargs"] = drop_secrets(fields["wandb_extra_kwargs"])
            for name in _OPPONENT_OPTIONS:
                fields[name] = {
                    group: serialize_opponent(opponent) for group, opponent in fields[name].items()
                }
        fields = _serialize(flatten_nested_configs(fields))
        return {"class": get_class_path(type(value)), "fields": fields}
    if isinstance(value, Mapping):
        return {
            _serialize(key) if isinstance(key, int) else str(key): _serialize(v)
            for key, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_serialize(item) for item in value]
    pieces = undo_changes(value, "value", Digester().split(value))
    return {"unsaved": type(value).__name__, "digest": Digest.combine(*pieces.values()).portable}


def _deserialize(data: Any, where: str) -> Any:
    """Reverse `_serialize`. `where` is the value's dotted name, for messages."""
    if isinstance(data, list):
        return [_deserialize(item, where) for item in data]
    if not isinstance(data, dict):
        return data
    if is_unsaved(data):
        raise CheckpointError(
            f"{where} was an object of type {data['unsaved']}, which a checkpoint cannot hold. "
            "Build the Experiment as the run's script did, with config.restore_file set to the "
            "checkpoint."
        )
    if data.keys() == {"class"}:
        base: type = optim.Optimizer if where.endswith(".optimizer_class") else nn.Module
        if where == "task.scenario":
            base = pkgutil.resolve_name("vmas.simulator.scenario:BaseScenario")
        return find_loaded_class(data["class"], base, where)
    if data.keys() == {"class", "fields"}:
        return _deserialize_config(data, Config, where, {})
    return {key: _deserialize(item, f"{where}.{key}") for key, item in data.items()}


def _deserialize_config(
    node: Mapping[str, Any], base: type, where: str, patch: Mapping[str, Any]
) -> Any:
    """Rebuild a config, whose class must derive from `base`, with the new values in `patch`."""
    cls = find_loaded_class(node["class"], base, where)
    fields = {key: _deserialize(value, f"{where}.{key}") for key, value in node["fields"].items()}
    _check_no_import_paths(cls, fields, where)
    config = cls.from_mapping({**fields, **patch}, where)
    # A field that is newer than the run keeps its default, even if a preset now gives it a value.
    for each in (config, *get_nested_configs(config).values()):
        if isinstance(each, TracksExplicitFields):
            each.mark_explicit(each.__dataclass_fields__)
    return config


def _check_no_import_paths(cls: type, fields: Mapping[str, Any], where: str) -> None:
    """Raise `CheckpointError` for a class given as a string, which validation would import."""
    for field in dataclasses.fields(cls):
        if "subclass_of" in field.metadata and isinstance(fields.get(field.name), str):
            raise CheckpointError(f"The checkpoint's {where}.{field.name} is not a class.")


def find_loaded_class(name: str, base: type, where: str) -> Any:
    """Return the subclass of `base` with this stored name, from the modules already imported."""
    module, _, path = name.partition(":")
    if module == "benchmarl.experiment.config":  # Up to format 4. A policy alone does not load it.
        module = ExperimentConfig.__module__
    if module.startswith("torch_geometric."):  # Our optional dependency is imported lazily.
        require("torch_geometric", "The GNN model")
        importlib.import_module("torch_geometric.nn")
    try:
        found = functools.reduce(lambda o, key: vars(o)[key], path.split("."), sys.modules[module])
    except (KeyError, TypeError):
        remedy = "Define it" if module == "__main__" else f"Import {module} (--import {module})"
        raise CheckpointError(
            f"The checkpoint's {where} is the class {name}, which is not loaded. {remedy} first, "
            "if you trust it, or run the run's own script with config.restore_file set."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise CheckpointError(
            f"The checkpoint's {where} is {name}, which is not a subclass of {base.__name__}."
        )
    home = found.__module__
    if home.partition(".")[0] in _LIBRARIES and not home.startswith(_SAFE_MODULES):
        raise CheckpointError(
            f"The checkpoint's {where} is {name}, which is not known to be a safe layer. If you "
            "trust the file, run the run's own script with config.restore_file set."
        )
    return found
