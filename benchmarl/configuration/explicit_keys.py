"""Finds the keys of a composed Hydra config that the user has named, even at their default values.

Presets fill only the other keys. Hydra does not record where a value came from, so this module
reads the overrides and the user's YAML files again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from benchmarl.configuration.fields import is_whole_copy
from benchmarl.configuration.overrides import find_dotted_keys, parse_value
from benchmarl.configuration.registry import conf_folder

# The nodes of the tree that each become one config object.
_SECTION = re.compile(r"experiment|algorithm|(critic_)?model(\.layers\.\w+)*")


def find_explicit_keys(cfg: DictConfig) -> set[str]:
    """Return the dotted keys that the overrides and the user's own YAML files name.

    A section that is a copy of a packaged file names no key. The fields that it changes still
    count as set, because they differ from their defaults.
    """
    root: Any = cfg._get_root()
    hydra = root.get("hydra") or (HydraConfig.get() if HydraConfig.initialized() else None)
    if hydra is None:
        return set()
    keys = set()
    for override in hydra.overrides.task:
        key, _, value = override.lstrip("+").partition("=")
        keys |= set(
            find_dotted_keys({key: parse_value(override) if value.startswith("{") else None})
        )
    # The chosen files, as (where the keys go in the tree, name of the file).
    files = [("", hydra.job.config_name)]
    for choice, name in hydra.runtime.choices.items():
        group, _, package = choice.partition("@")
        files.append((package or group, f"{group}/{name}"))
    for folder in _find_user_folders(hydra):
        for package, name in files:
            for content in _read_with_bases(folder / f"{str(name).removesuffix('.yaml')}.yaml"):
                named = set(find_dotted_keys(content))
                # A `# @package _global_` header puts the file's keys at the root, so add both.
                keys |= _drop_copied_sections(named | {f"{package}.{key}" for key in named}, root)
    return keys


def select_fields(keys: set[str], section: str) -> set[str]:
    """Return the field names of one section, such as `experiment`, among dotted keys.

    A key within a field is returned too, since a preset file fills a dataclass's other keys.
    """
    inside = {key.removeprefix(f"{section}.") for key in keys if key.startswith(f"{section}.")}
    return inside | {key.partition(".")[0] for key in inside}


def _find_user_folders(hydra: Any) -> Iterator[Path]:
    """Yield the folders in Hydra's search path, other than Hydra's own and the packaged one."""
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


def _drop_copied_sections(keys: set[str], root: DictConfig) -> set[str]:
    """Return `keys` without those of each section that is a copy of a packaged file."""
    for section in filter(_SECTION.fullmatch, {key.rpartition(".")[0] for key in keys}):
        node = OmegaConf.select(root, section, throw_on_resolution_failure=False)
        fields = list(node) if OmegaConf.is_dict(node) else []
        if "layers" not in fields and is_whole_copy(select_fields(keys, section), fields):
            keys = {key for key in keys if not key.startswith(f"{section}.")}
    return keys


def _read_with_bases(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the mappings of the files that a YAML file extends, and then its own."""
    content: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else None
    if isinstance(content, dict):
        for name in content.pop("defaults", ()):
            if isinstance(name, str):
                yield from _read_with_bases(file.parent / f"{name.removesuffix('.yaml')}.yaml")
        yield content
