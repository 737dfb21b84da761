"""Check that a checkpoint fits the experiment that loads it, and whether resuming is exact."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import benchmarl
from benchmarl.compilation.api import NUMERICS_VERSION
from benchmarl.compilation.cache import describe_processor
from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.errors import ConfigError
from benchmarl.formatting import log_message
from benchmarl.saved_runs.config_io import diff_configs, get_group_settings

Changes = dict[str, tuple[Any, Any]]  # The saved and the current value, by the setting's name.

_IDENTITY_SETTINGS = ("seed", "task", "algorithm", "model", "critic_model")
# The prefixes of the settings that can change the shapes of a network.
_SHAPE_SETTINGS = (
    "task",
    "model",
    "critic_model",
    "experiment.share_",
    "experiment.prefer_",
    "experiment.observe_",
    "experiment.group_overrides",
    "experiment.opponents",
    "algorithm",
)
# These keys of `Changes` stand for a change of code. Their current value describes the change.
CODE_CHANGES = ("task.code", "algorithm.code")
# The options that a saved state depends on, each with the reason why it cannot be changed.
_STATE_SETTINGS = {
    "optimizer_class": "the saved optimizer state belongs to another optimizer",
    "normalize_rewards": "the critic learned its values on another scale of rewards",
    "episodes.enabled": "its running episodes and its replay buffer have another form",
    "rewards.standardize": "the critic learned its values on another scale of rewards",
}


_read_version = functools.cache(metadata.version)  # A run asks again for each checkpoint.


def describe_platform(*, threads: int, compiled: bool, devices: tuple[str, str]) -> dict[str, Any]:
    """Return everything other than the config and the seed that affects a run's exact results."""
    packages = ("torch", "torchrl", "tensordict", "vmas", "numpy")
    return {
        "benchmarl": benchmarl.__version__,
        **{package: _read_version(package) for package in packages},
        "processor": describe_processor(),
        "threads": threads,
        "compiled": compiled,
        "numerics_version": NUMERICS_VERSION,
        "devices": ", ".join(devices),
    }


def check_config(saved: Mapping[str, Any], now: Mapping[str, Any], *, by_name: bool) -> Changes:
    """Return the settings that differ between two serialized configs.

    Raises:
        ConfigError: If the run is resumed `by_name`, and its seed, task, algorithm or models
            differ.
    """
    changes = diff_configs(saved, now)
    if by_name and (
        other := {name: changes[name] for name in _IDENTITY_SETTINGS if name in changes}
    ):
        raise _make_mismatch_error(other, "so it belongs to a different experiment")
    return changes


def check_shapes(saved: Mapping[str, Any], now: Mapping[str, Any], changes: Changes) -> None:
    """Raise `ConfigError` if a spec or a parameter has another shape than it was saved with.

    `saved` and `now` map names to shapes. `changes` is used to name the likely cause.
    """
    for name in {**saved, **now}:
        if saved.get(name) != now.get(name):
            causes = {key: pair for key, pair in changes.items() if key.startswith(_SHAPE_SETTINGS)}
            raise _make_mismatch_error(
                causes, f"{name} had shape {saved.get(name)}, and now has {now.get(name)}"
            )


def check_parts(
    saved: list[Mapping[str, Any]], now: list[Mapping[str, Any]], changes: Changes
) -> None:
    """Raise `ConfigError` if a module has gained or lost state. The lists hold state dicts."""
    for before, after in zip(saved, now, strict=True):
        if unmatched := sorted(before.keys() ^ after.keys()):
            raise _make_mismatch_error(
                _drop_runtime_only(changes), f"{unmatched[0]} exists in only one of the two"
            )


def find_group_changes(saved: Mapping[str, Any], now: Mapping[str, Any], group: str) -> Changes:
    """Return the settings that differ for one group, by field name, after its overrides.

    Raises:
        ConfigError: If the saved state depends on one of those settings.
    """
    old, new = get_group_settings(saved, group), get_group_settings(now, group)
    changes = {name: (old[name], new[name]) for name in old.keys() & new.keys()}
    changes = {name: pair for name, pair in changes.items() if pair[0] != pair[1]}
    for name, effect in _STATE_SETTINGS.items():
        if (old.get(name) or None) != (new[name] or None):
            values = [v["class"] if isinstance(v, dict) else v for v in (old.get(name), new[name])]
            raise _make_mismatch_error({f"{name} of {group}": (values[0], values[1])}, effect)
    return changes


def report_changes(saved: Mapping[str, Any], now: Mapping[str, Any], changes: Changes) -> None:
    """Warn if the platform has changed. `saved` and `now` each have a "platform" entry."""
    before, after = dict(saved["platform"]), dict(now["platform"])
    old_version, new_version = (each.pop("numerics_version", 1) for each in (before, after))
    if old_version != new_version:
        log_message(
            "This run was saved by another release. Rounding differs from here on, so its results "
            "may differ from an uninterrupted run's under that release."
        )
    if differences := {k: (before[k], v) for k, v in after.items() if before.get(k, v) != v}:
        log_message(f"Results may differ from an uninterrupted run's: {_describe(differences)}.")


def _drop_runtime_only(changes: Changes) -> Changes:
    """Return the changes that affect learning, without those to runtime-only options."""
    return {name: pair for name, pair in changes.items() if not is_runtime_only(name)}


def describe_each(changes: Changes) -> list[str]:
    """Return a phrase for each change, such as "experiment.lr was 0.01, and is now 0.1"."""
    return [
        new if name in CODE_CHANGES else f"{name} was {old}, and is now {new}"
        for name, (old, new) in changes.items()
    ]


def _describe(changes: Changes) -> str:
    return "; ".join(describe_each(changes))


def _make_mismatch_error(causes: Changes, effect: str) -> ConfigError:
    """Return the error for a checkpoint that does not fit, with its `causes` and their `effect`."""
    return ConfigError(
        f"The checkpoint does not fit this config: {_describe(causes) or 'the code has changed'} "
        f"({effect}). Either use the saved settings, as `benchmarl resume` does, or start a new "
        "run with experiment.init_from, which loads the weights that do fit."
    )
