"""Which keys of a composed Hydra config the user has named, even at their default values."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from benchmarl.catalog import conf_folder
from benchmarl.overrides import dotted_keys, value_of


def given_keys(cfg: DictConfig) -> set[str]:
    """Dotted from the root of `cfg`: those in overrides, and in YAML files other than ours."""
    root: Any = cfg._get_root()
    hydra = root.get("hydra") or (HydraConfig.get() if HydraConfig.initialized() else None)
    if hydra is None:
        return set()
    keys = set()
    for override in hydra.overrides.task:
        key, _, value = override.lstrip("+").partition("=")
        keys |= set(dotted_keys({key: value_of(override) if value.startswith("{") else None}))
    files = [("", hydra.job.config_name)]
    for choice, name in hydra.runtime.choices.items():
        group, _, package = choice.partition("@")
        files.append((package or group, f"{group}/{name}"))
    for folder in _own_folders(hydra):
        for package, name in files:
            for key in _keys_in(folder / f"{str(name).removesuffix('.yaml')}.yaml"):
                keys |= {key, f"{package}.{key}"}  # Its header may put the file at the root.
    return keys


def fields_among(keys: set[str], section: str) -> set[str]:
    inside = (key.removeprefix(f"{section}.") for key in keys if key.startswith(f"{section}."))
    return {key.partition(".")[0] for key in inside}


def _own_folders(hydra: Any) -> Iterator[Path]:
    for source in hydra.runtime.config_sources:
        if source.provider == "hydra" or not source.path:
            continue
        folder = Path(source.path)
        if source.schema == "pkg":
            try:
                folder = Path(str(resources.files(source.path.replace("/", "."))))
            except ImportError:  # Hydra only warns of such an entry in the search path.
                continue
        if folder.resolve() != conf_folder().resolve():
            yield folder


def _keys_in(file: Path) -> Iterator[str]:
    """With those of the files beside it that it extends."""
    content: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else None
    if isinstance(content, dict):
        for name in content.pop("defaults", ()):
            if isinstance(name, str):
                yield from _keys_in(file.parent / f"{name.removesuffix('.yaml')}.yaml")
        yield from dotted_keys(content)
