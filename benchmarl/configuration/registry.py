"""Lists the choices in the packaged `conf/` tree, and registers Hydra's schemas for them.

The schemas are dataclasses whose modules import torch. They are imported only when Hydra reads
one, so that `benchmarl --help` and `benchmarl list` start quickly. What a user has registered
without a YAML file is served to Hydra from here too.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigNode, ConfigStore
from omegaconf import OmegaConf

from benchmarl.configuration.hydra_internals import is_matching_a_schema_by_name
from benchmarl.startup import preload

# The key that names the registry's entry, in a choice that has no YAML file.
REGISTERED_AS = "registered_as"
# This environment variable carries --import to the processes that Hydra's launchers start.
IMPORTS_VARIABLE = "BENCHMARL_IMPORTS"
_SUFFIX = "_config.yaml"
# For each Hydra group: its module, the registry of its choices, and the registry of their schemas.
_REGISTRIES = {
    "algorithm": ("algorithms", "algorithm_config_registry", "algorithm_config_registry"),
    "task": ("environments", "task_config_registry", "_task_class_registry"),
    "model": ("models", "model_config_registry", "model_config_registry"),
}

LOGGERS = ("csv", "tensorboard", "wandb", "mlflow")
# For each task family: the modules that it imports, and the pip requirement that provides each.
SIMULATORS = {
    "atari": {"ale_py": "ale-py", "cv2": "opencv-python-headless"},
    "bsuite": {"bsuite": "bsuite"},
    "lbf": {"lbforaging": "lbforaging"},
    "magent": {"magent2": "magent2"},
    "mamujoco": {"gymnasium_robotics": "gymnasium-robotics"},
    "meltingpot": {"meltingpot": "dm-meltingpot"},
    "overcooked": {"jaxmarl": "jaxmarl"},
    "pettingzoo": {
        "pettingzoo": "pettingzoo",
        "pygame": "pygame-ce",
        "mpe2": "mpe2",
        "Box2D": "'pettingzoo[sisl]'",
    },
    "rware": {"rware": "rware"},
    "smacv2": {"smacv2": "git+https://github.com/oxwhirl/smacv2.git"},
    "smax": {"jaxmarl": "jaxmarl"},
}


def conf_folder() -> Path:
    """Return the folder of the packaged YAML files."""
    return Path(str(resources.files("benchmarl.conf")))


def list_choices(group: str, config_dir: Path | None = None) -> list[str]:
    """List the YAML files of a Hydra group, such as `vmas/balance` for `task`.

    The files in the user's `config_dir` are included.
    """
    folders = [root / group for root in (conf_folder(), config_dir) if root is not None]
    files = (path.relative_to(folder) for folder in folders for path in folder.rglob("*.yaml"))
    return sorted({file.with_suffix("").as_posix() for file in files})


def list_registered(group: str) -> list[str]:
    """List the names in a group's Python registry, or none if it has not been imported yet."""
    return [f"layers/{key}" if group == "model" else key for key in get_registry(group)]


def repeat_user_imports() -> None:
    """Import the modules that were given to `--import`, in a process of a launcher."""
    for module in os.environ.get(IMPORTS_VARIABLE, "").split():
        importlib.import_module(module)


def find_registered_name(group: str, config_class: type) -> str | None:
    """Return the name under which an algorithm's or a model's config is registered, or None."""
    # A sweep's worker has its own copy of a script's class, so the classes' names are compared.
    path = config_class.__module__, config_class.__qualname__
    entries = get_registry(group).items()
    return next((key for key, cls in entries if (cls.__module__, cls.__qualname__) == path), None)


def get_registry(group: str) -> dict[str, Any]:
    """Return a group's Python registry, or an empty dict if it has not been imported yet."""
    module, registry, _ = _REGISTRIES[group]
    return getattr(sys.modules.get(f"benchmarl.{module}"), registry, {})


class _LazySchema(ConfigNode):
    """A schema whose dataclass is imported when Hydra first reads it."""

    preloads = False

    def __init__(self, group: str, key: str, module: str, attribute: str, is_registry: bool):
        self.name, self.group = f"{key}{_SUFFIX}", group
        self.package, self.provider = None, "benchmarl"
        self._source = module, attribute, key if is_registry else None

    def __getattr__(self, name: str) -> Any:
        if name != "node":
            raise AttributeError(name)
        module, attribute, key = self._source
        if self.preloads:
            preload(f"benchmarl.{module}")
        value = getattr(importlib.import_module(f"benchmarl.{module}"), attribute)
        return OmegaConf.structured(value if key is None else value[key])


class _RegisteredChoices(dict):
    """A folder in Hydra's config store that also serves the choices in a group's registry.

    Hydra looks in its store last, so a YAML file of the same name takes precedence.
    """

    def __init__(self, group: str, stored: dict[str, Any], folder: str = ""):
        super().__init__(stored)
        self._group, self._folder = group, folder
        for name, entry in stored.items():
            if isinstance(entry, dict):
                self[name] = _RegisteredChoices(group, entry, f"{folder}{name}/")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A launcher sends the store to its process, and composes there before any job starts.
        vars(self).update(state)
        repeat_user_imports()

    def __contains__(self, name: object) -> bool:
        if super().__contains__(name):
            return True
        path, choices = f"{self._folder}{name}", list_registered(self._group)
        if path.endswith(".yaml"):
            return path.removesuffix(".yaml") in choices and not is_matching_a_schema_by_name()
        return any(choice.startswith(f"{path}/") for choice in choices)

    def __missing__(self, name: str) -> Any:
        path = f"{self._folder}{name}"
        if not name.endswith(".yaml"):
            return self.setdefault(name, _RegisteredChoices(self._group, {}, f"{path}/"))
        key = path.removesuffix(".yaml").removeprefix("layers/" if self._group == "model" else "")
        describe = importlib.import_module("benchmarl.hydra_config").describe_registered_choice
        node = OmegaConf.create(describe(self._group, key))
        return ConfigNode(name, node, group=self._group, package=None, provider="benchmarl")


class _SchemaGroup(_RegisteredChoices):
    """A group in Hydra's config store that also serves a schema for each entry of its registry."""

    def __init__(self, group: str, stored: dict[str, Any]):
        super().__init__(group, stored)
        self._module, _, self._registry = _REGISTRIES[group]
        for name in list_choices(group):
            key = f"{name.replace('/', '_')}{_SUFFIX}"
            self.setdefault(key, self._make_schema(key))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._has_schema(name)

    def __missing__(self, name: str) -> Any:
        return self._make_schema(name) if self._has_schema(name) else super().__missing__(name)

    def _has_schema(self, name: object) -> bool:
        keys = getattr(sys.modules.get(f"benchmarl.{self._module}"), self._registry, ())
        return any(name == f"{key}{_SUFFIX}" for key in keys)

    def _make_schema(self, name: str) -> ConfigNode:
        key = name.removesuffix(_SUFFIX)
        return _LazySchema(self._group, key, self._module, self._registry, True)


@contextlib.contextmanager
def preload_schemas() -> Iterator[None]:
    """Import the schemas that Hydra reads in the block with `preload`. The first imports torch."""
    _LazySchema.preloads = True
    try:
        yield
    finally:
        _LazySchema.preloads = False


def register_schemas() -> None:
    """Register `experiment_config`, `mappo_config`, `vmas_balance_config` and so on."""
    store = ConfigStore.instance().repo
    schema = _LazySchema("experiment", "experiment", "experiment", "ExperimentConfig", False)
    store.setdefault("experiment", {}).setdefault(schema.name, schema)
    for group in ("algorithm", "task"):
        store[group] = _SchemaGroup(group, store.get(group, {}))
    store["model"] = _RegisteredChoices("model", store.get("model", {}))
