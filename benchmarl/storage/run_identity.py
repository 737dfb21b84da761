"""Decide whether two saved configs describe the same run, and label runs by their differences.

A *saved config* is the content of a run's `config.yaml`. Its *settings* are its values under dotted
names, as on the command line. A sweep names each run's folder after a hash of its non-default
settings, so a change to these functions can rename folders. The module needs no torch.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from benchmarl.configuration.field_roles import NOT_IDENTIFYING
from benchmarl.configuration.fields import read_yaml
from benchmarl.configuration.registry import conf_folder

SECTIONS = ("task", "algorithm", "model", "critic_model", "experiment")
LABEL_DIGITS = 3  # The significant digits of a number in a label, if these tell it from the others.
_TYPED_DIGITS = 5  # A number with no more digits was probably typed, and is shown whole.
# The options that these tasks have gained, with the values that describe the runs stored before.
_FORMER_TASK_FIELDS = {
    "LbfClass": {"backend": "original", "rules": "v3"},
    "RwareClass": {"backend": "original"},
}
# The fields that built-in configs have gained since 0.1.0, each with its default and with an older
# field of those configs. The latter shows that a user's class, which is not imported, inherits it.
_GAINED_FIELDS = {
    "n_step": (None, "critic_coef"),
    "recompute_advantages": (False, "clip_epsilon"),
    "evaluation_epsilon": (None, "double_q"),
    "hypernet_hidden_dim": (None, "mixing_embed_dim"),
    "gumbel_softmax": (False, "use_tanh_mapping"),
    "logit_penalty": (0.001, "use_tanh_mapping"),
    "cql_weight": (0.0, "double_q", "num_qvalue_nets"),
    "bc_weight": (0.0, "use_tanh_mapping"),
    "action_penalty": (0.0, "use_tanh_mapping"),
    "input_layer": (False, "hidden_size"),
}


def add_former_task_fields(class_name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored task's options, with those that its run had before they were options."""
    return _FORMER_TASK_FIELDS.get(class_name, {}) | dict(fields)


def get_identifying_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that tell runs apart, other than the seed and runtime-only options.

    A field that an older run lacks is filled in with its default.
    """
    # In a sweep, "extras" tells objects apart. Older releases recorded it too, but no digests.
    if "extras" in saved:
        saved = drop_digests(saved)
    flat = flatten_config(_map_configs(saved, lambda fields, defaults: defaults | fields))
    flat |= saved.get("extras", {})
    return {name: value for name, value in flat.items() if name not in {"seed", *NOT_IDENTIFYING}}


def get_non_default_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the identifying settings that differ from their defaults.

    Unlike the full set, these stay the same when a later release adds a field.
    """

    def drop_defaults(fields: dict, defaults: dict) -> dict:
        """Return the fields that differ from their defaults."""
        return {k: v for k, v in fields.items() if k not in defaults or v != defaults[k]}

    flat = flatten_config(_map_configs(drop_digests(saved), drop_defaults))
    for name, value in add_former_task_fields(_get_class_name(saved["task"]), {}).items():
        if flat[f"task.{name}"] == value:
            del flat[f"task.{name}"]
    flat |= saved.get("extras", {})
    return {name: value for name, value in flat.items() if name not in {"seed", *NOT_IDENTIFYING}}


def is_unsaved(node: Any) -> bool:
    """Return whether `node` is the placeholder for an object that a config could not serialize."""
    return isinstance(node, Mapping) and node.keys() - {"digest"} == {"unsaved"}


def drop_digests(node: Any) -> Any:
    """Remove the digests from the placeholders in `node`, since older releases recorded none."""
    if is_unsaved(node):
        return {"unsaved": node["unsaved"]}
    if isinstance(node, Mapping):
        return {key: drop_digests(value) for key, value in node.items()}
    return list(map(drop_digests, node)) if isinstance(node, list) else node


def to_canonical_json(value: Any) -> str:
    """Return JSON that is equal for equal settings, whatever the key order, and with 1.0 as 1."""

    def parse_number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    normalized = json.loads(json.dumps(value, default=str), parse_float=parse_number)
    return json.dumps(normalized, sort_keys=True, ensure_ascii=False, separators=(",", ":"))


def find_distinguishing_settings(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return, for each run's settings, those in which some other run differs.

    A field is compared only among runs that use the same config classes above it.
    """
    values: dict[tuple, set[str]] = {}
    for each in settings:
        for name, value in each.items():
            values.setdefault(_make_comparison_key(name, each), set()).add(to_canonical_json(value))
    for key, seen in values.items():
        if any(
            key[0] not in each and _make_comparison_key(key[0], each) == key for each in settings
        ):
            seen.add("")
    return [
        {
            name: value
            for name, value in each.items()
            if len(values[_make_comparison_key(name, each)]) > 1
        }
        for each in settings
    ]


def round_settings(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the runs' settings with floats rounded for labels. Distinct ones stay distinct."""
    floats: dict[str, set[float]] = {}
    for each in settings:
        for name, value in each.items():
            # No value may become 1, which means something else for a discount factor.
            floats.setdefault(name, {1.0}).update(_iter_floats(value))
    digits = {
        name: next(
            n for n in range(LABEL_DIGITS, 18) if len({_round(x, n) for x in all_}) == len(all_)
        )
        for name, all_ in floats.items()
    }
    return [
        {name: _round(value, digits[name]) for name, value in each.items()} for each in settings
    ]


def _iter_floats(value: Any) -> Iterator[float]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_floats(item)
    elif isinstance(value, int | float) and math.isfinite(value):
        yield value


def _round(value: Any, digits: int) -> Any:
    """Round the floats in a setting's value to a number of significant digits."""
    if isinstance(value, dict):
        return {key: _round(item, digits) for key, item in value.items()}
    if isinstance(value, list):
        return [_round(item, digits) for item in value]
    if not isinstance(value, float) or value.is_integer():
        return value
    is_typed = math.isclose(float(f"{value:.{_TYPED_DIGITS}g}"), value, rel_tol=1e-12)
    return float(f"{value:.{max(digits, _TYPED_DIGITS) if is_typed else digits}g}")


def format_label(name: str, settings: Mapping[str, Any]) -> str:
    """Return a label such as `mappo lr=0.001 model.num_cells=[64,64]`."""
    words = [name]
    for key, value in settings.items():
        short = key.removeprefix("experiment.").removeprefix("algorithm.").removeprefix("task.")
        if key in ("model", "critic_model"):
            value = str(value).removesuffix("Config").lower()
        words.append(f"{short}={to_canonical_json(value)}".replace('"', ""))
    return " ".join(words)


def _make_comparison_key(name: str, settings: Mapping[str, Any]) -> tuple:
    """Return a setting's name together with the classes of the configs that contain it."""
    parents = (name[:i] for i, letter in enumerate(name) if letter == ".")
    return name, *(str(settings.get(parent)) for parent in parents)


def _map_configs(node: Any, change: Callable[[dict, dict], dict]) -> Any:
    """Return a copy of `node` with `change(fields, defaults)` applied to every nested config."""
    if isinstance(node, list):
        return [_map_configs(item, change) for item in node]
    if not isinstance(node, Mapping):
        return node
    node = {key: _map_configs(value, change) for key, value in node.items()}
    if node.keys() == {"class", "fields"}:
        gained = {k: v for k, (v, *old) in _GAINED_FIELDS.items() if node["fields"].keys() & old}
        node["fields"] = change(node["fields"], _read_defaults(node["class"]) or gained)
    return node


@functools.cache
def _read_defaults(cls: str) -> dict[str, Any]:
    """Return the defaults of a built-in config class, from its YAML file, without importing it."""
    name = re.sub("(?<=.)(?=[A-Z])", "_", cls.partition(":")[2].removesuffix("Config")).lower()
    if cls.startswith("benchmarl.") and name.isidentifier():
        for file in (f"experiment/base_{name}", f"algorithm/{name}", f"model/layers/{name}"):
            if (conf_folder() / f"{file}.yaml").exists():
                return _flatten_defaults(read_yaml(None, file))
    return {}


def _flatten_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a YAML file's values as a saved config has them: a nested config's by dotted name."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value and f"experiment.{name}" not in NOT_IDENTIFYING:
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        elif name != "name":
            flat[name] = value
    return flat


def flatten_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of a saved config under dotted names, as on the command line."""
    flat = {"seed": settings["seed"]}
    for section in SECTIONS:
        node = settings[section]
        # Leave out the module: whether a class is in __main__ depends on how a script is started.
        flat[section] = node.get("name", _get_class_name(node))
        flat |= _flatten_fields(
            add_former_task_fields(_get_class_name(node), node["fields"]), section
        )
    return flat


def _get_class_name(node: Mapping[str, Any]) -> str:
    return node["class"].partition(":")[2]


def _flatten_fields(fields: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """Flatten the fields of a config, and of the configs nested in it, under `prefix`."""
    flat = {}
    for key, value in fields.items():
        name, members = f"{prefix}.{key}", dict[Any, Any]()
        if isinstance(value, list | dict):
            members = dict(enumerate(value)) if isinstance(value, list) else value
        if set(members) in ({"class"}, {"class", "fields"}):
            flat[name] = members["class"].partition(":")[2]
            flat |= _flatten_fields(members.get("fields", {}), name)
        elif members and all(isinstance(m, dict) and "fields" in m for m in members.values()):
            flat[name] = list(members)  # A sequence's layers, or an ensemble's groups.
            flat |= _flatten_fields(members, name)
        else:
            flat[name] = value
    return flat
