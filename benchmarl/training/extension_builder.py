"""Builds the extensions that a config lists, and refuses those that would silently go wrong."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

from torch import nn

from benchmarl.algorithms import Algorithm, AlgorithmConfig, Extension
from benchmarl.algorithms.common import list_extensions
from benchmarl.algorithms.override_checks import warn_of_misspelled_overrides
from benchmarl.errors import ConfigError
from benchmarl.formatting import to_snake_case
from benchmarl.provenance import is_shipped
from benchmarl.rng import RandomStream

_HOOKS = (
    "intrinsic_reward",
    "extra_loss",
    "logged_values",
    "after_update",
    "follow_schedule",
)


def build_extensions(group: str, algorithm: Algorithm, seed: int) -> dict[str, Extension]:
    """Return an instance of each of the algorithm's extensions for `group`, by name."""
    config, extensions = algorithm.experiment.algorithm_config, dict[str, Extension]()
    _refuse_misplaced_extensions(config)
    for cls in [*list_extensions(type(config)), *algorithm.choose_extensions(group)]:
        name = _check_class(cls, extensions)
        # With a stream of its own, an extension changes no other network's initial weights.
        with RandomStream(seed, "extension", group, name).active():
            extension = cls(algorithm, group)
        _check_networks(extension)
        if not is_shipped(cls):
            _check_fits_algorithm(extension, algorithm)
        extensions[name] = extension.to(algorithm.device)
    return extensions


def has_hook(cls: type[Extension], hook: str) -> bool:
    """Return whether an extension's class overrides `hook`."""
    return getattr(cls, hook) is not getattr(Extension, hook)


def _refuse_misplaced_extensions(config: AlgorithmConfig) -> None:
    """Refuse a config that names extensions in the wrong way, and would train without them."""
    if is_shipped(type(config)) or list_extensions(type(config)):
        return
    for namespace in (vars(config), *map(vars, type(config).__mro__)):
        for name, value in namespace.items():
            members = value if isinstance(value, list | tuple) else [value]
            found = [m for m in members if isinstance(m, type) and issubclass(m, Extension)]
            # A subclass may switch off what it inherits, with `extensions = ()`.
            if found and (name != "extensions" or namespace is vars(config)):
                raise ConfigError(
                    f"{type(config).__name__}.{name} has {found[0].__name__}, which would not be "
                    f"used. Write `extensions = ({found[0].__name__},)` in the body of the class, "
                    "without a type annotation."
                )


def _check_class(cls: Any, others: Collection[str]) -> str:
    """Return the name of an extension's class, after checking that it is one."""
    if not (isinstance(cls, type) and issubclass(cls, Extension)):
        raise ConfigError(f"`extensions` must list subclasses of Extension, but has {cls!r}.")
    if (name := to_snake_case(cls.__name__)) in others:
        raise ConfigError(f"`extensions` has two classes named {cls.__name__}. Rename one.")
    warn_of_misspelled_overrides(cls, _HOOKS)
    if not any(has_hook(cls, hook) for hook in _HOOKS):
        raise ConfigError(f"{cls.__name__} does nothing. Define any of {', '.join(_HOOKS)}.")
    return name


def _check_networks(extension: Extension) -> None:
    """Refuse networks that would silently stay untrained, or whose shapes are not known yet."""
    subject = type(extension).__name__
    if any(map(nn.parameter.is_lazy, extension.parameters())):
        raise ConfigError(
            f"{subject} has a lazy layer. Give it its input size, such as self.observation_size."
        )
    has_loss = has_hook(type(extension), "extra_loss")
    if not has_loss and any(parameter.requires_grad for parameter in extension.parameters()):
        warnings.warn(
            f"{subject} has no extra_loss, so nothing trains its networks. If they are meant to "
            "stay fixed, call requires_grad_(False) on them.",
            stacklevel=1,
        )
    registered = set(extension.modules())
    for name, value in vars(extension).items():
        members = value.values() if isinstance(value, dict) else value
        if isinstance(value, list | tuple | dict) and any(
            isinstance(member, nn.Module) and member not in registered for member in members
        ):
            raise ConfigError(
                f"{subject}.{name} keeps networks in a plain {type(value).__name__}, where they "
                "would not be trained. Use an nn.ModuleList or an nn.ModuleDict."
            )


def _check_fits_algorithm(extension: Extension, algorithm: Algorithm) -> None:
    cls, config = type(extension), algorithm.experiment_config
    n_step = 1 if algorithm.on_policy else getattr(algorithm, "n_step", 1)
    if n_step > 1 and has_hook(cls, "extra_loss"):
        warnings.warn(
            f'algorithm.n_step is {n_step}, so in the minibatch of extra_loss, "next" lies up to '
            f"{n_step} steps ahead and the rewards are sums. If the loss needs one-step "
            "transitions, as a forward model does, set algorithm.n_step=1.",
            stacklevel=1,
        )
    if not has_hook(cls, "intrinsic_reward"):
        return
    if algorithm.needs_offline_data:
        raise ConfigError(
            f"{cls.__name__} has an intrinsic reward, but {type(algorithm).__name__} does not "
            "learn from rewards."
        )
    obstacles = {
        "algorithm.n_step": n_step > 1,
        "experiment.normalize_rewards": config.normalize_rewards,
        "experiment.rewards.standardize": config.rewards.standardize == "running",
    }
    found = [name for name, is_set in obstacles.items() if is_set]
    if found and extension.rewards_at_replay and not algorithm.on_policy:
        raise ConfigError(
            f"{cls.__name__}.rewards_at_replay is set, but {found[0]} needs the whole reward "
            "when a batch is collected. Leave one of the two at its default."
        )
