"""The packaged `conf/` tree, and Hydra's schemas for it. Needs no torch until one is used."""

from __future__ import annotations

import importlib
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigNode, ConfigStore
from omegaconf import OmegaConf


def conf_folder() -> Path:
    return Path(str(resources.files("benchmarl.conf")))


def choices(group: str) -> list[str]:
    """The options of a Hydra group, such as `vmas/balance` for `task`."""
    folder = conf_folder() / group
    return sorted(p.relative_to(folder).with_suffix("").as_posix() for p in folder.rglob("*.yaml"))


class _LazySchema(ConfigNode):
    """A schema whose dataclass is imported when Hydra first reads it."""

    def __init__(self, group: str, key: str, module: str, attribute: str, is_registry: bool):
        self.name, self.group = f"{key}_config.yaml", group
        self.package, self.provider = None, "benchmarl"
        self._source = module, attribute, key if is_registry else None

    def __getattr__(self, name: str) -> Any:
        if name != "node":
            raise AttributeError(name)
        module, attribute, key = self._source
        found = getattr(importlib.import_module(f"benchmarl.{module}"), attribute)
        return OmegaConf.structured(found if key is None else found[key])


def register_schemas() -> None:
    """As `experiment_config`, `mappo_config`, `vmas_balance_config` and so on, in their groups."""
    schemas = [_LazySchema("experiment", "experiment", "experiment", "ExperimentConfig", False)]
    for group, module, registry in (
        ("algorithm", "algorithms", "algorithm_config_registry"),
        ("task", "environments", "_task_class_registry"),
    ):
        names = (name.replace("/", "_") for name in choices(group))
        schemas += [_LazySchema(group, name, module, registry, True) for name in names]
    for schema in schemas:
        ConfigStore.instance().repo.setdefault(str(schema.group), {}).setdefault(
            schema.name, schema
        )
