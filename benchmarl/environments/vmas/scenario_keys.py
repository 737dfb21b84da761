"""Finds the keys of a task that its scenario never reads, which are probably mistyped.

Python refuses an unknown keyword only if `make_world` has no `**kwargs`, and most scenarios have.
"""

from __future__ import annotations

import copy
import difflib
import inspect
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrl.envs import EnvBase, VmasEnv

from benchmarl.configuration.added_fields import find_names_in_code
from benchmarl.environments.vmas.side_effects import undo_side_effects


class UnreadKeyWarning(UserWarning):
    """A task has a key that does nothing. The command line makes this an error."""


def get_named_keywords(scenario_class: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of a scenario's `make_world` that follow `batch_dim` and `device`."""
    parameters = list(inspect.signature(scenario_class.make_world).parameters.values())[3:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def warn_of_unread_keys(scenario_class: type, config: Mapping[str, Any]) -> None:
    """Give an `UnreadKeyWarning` for each key of a task's `config` that has no effect."""
    for key in _find_unread_keys(scenario_class, config):
        if _may_read(scenario_class, key):  # As the scale of a shaping that is switched off.
            name = scenario_class.__name__
            warnings.warn(f"With these settings, {name} does not read task.{key}.", stacklevel=1)
            continue
        known = sorted(set(_list_names(scenario_class, "make_world")) - {key})
        nearest = difflib.get_close_matches(key, known, n=1)
        warnings.warn(
            f"task.{key} is given, but {scenario_class.__name__}.make_world never reads it. "
            + (f"Did you mean {nearest[0]}?" if nearest else "Check its spelling, or remove it."),
            UnreadKeyWarning,
            stacklevel=1,
        )


def _find_unread_keys(scenario_class: type, config: Mapping[str, Any]) -> list[str]:
    """Make a spare world, with keys that notice when they are looked up."""
    taken = {"scenario", "main_metric", *_list_wrapper_keywords()}
    keywords = {key: value for key, value in config.items() if key not in taken}
    if keywords.keys() <= get_named_keywords(scenario_class).keys():
        return []
    read: set[str] = set()
    watched = {_WatchedKey(key, read): copy.deepcopy(value) for key, value in keywords.items()}
    references = dict(zip(keywords, map(weakref.ref, watched), strict=True))
    with undo_side_effects(scenario_class) as is_possible:
        if not is_possible:
            return [key for key in keywords if key not in set(_list_names(scenario_class))]
        try:
            scenario = scenario_class()
            scenario.env_make_world(1, torch.device("cpu"), **watched)
        except Exception:
            return []  # Building the real environment reports this, with the traceback.
    del watched
    # A scenario that has kept its keywords may read one later, in any method that names it.
    kept = {key for key, reference in references.items() if reference() is not None}
    read |= kept.intersection(_list_names(scenario_class))
    return [key for key in keywords if key not in read]


def _may_read(scenario_class: type, key: str) -> bool:
    """Return whether `make_world` has `key` as a string, or its start as in `f"mass_{i}"`."""
    functions = (vars(base).get("make_world") for base in scenario_class.__mro__)
    codes = [inspect.unwrap(each).__code__ for each in functions if inspect.isfunction(each)]
    strings = set(find_names_in_code(tuple(code.co_consts for code in codes)))
    return key in strings or key.rstrip("0123456789") in strings


class _WatchedKey(str):
    """A key that adds itself to `read` when a dict or a call matches it, or when it is parsed."""

    def __new__(cls, text: str, read: set[str]) -> _WatchedKey:
        key = super().__new__(cls, text)
        key._note_read = lambda: read.add(text)
        return key

    _note_read: Any
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other) is True
        if is_equal:
            self._note_read()
        return is_equal

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("_"):  # As in `key.startswith("weight_")`.
            self._note_read()
        return super().__getattribute__(name)


def _list_wrapper_keywords() -> Iterator[str]:
    """Yield the keywords that TorchRL and VMAS take for themselves, such as `max_steps`."""
    from vmas import make_env

    for function in (EnvBase.__init__, VmasEnv.__init__, make_env):
        yield from inspect.signature(function).parameters
    yield from ("frame_skip", "from_pixels", "pixels_only")


def _list_names(scenario_class: type, method: str | None = None) -> Iterator[str]:
    """Yield the parameters, attribute names and strings in one method of a scenario, or in all."""
    for base in scenario_class.__mro__:
        for name, member in vars(base).items():
            member = member.fget if isinstance(member, property) else member
            if inspect.isfunction(member) and method in (None, name):
                yield from inspect.signature(member).parameters
                yield from find_names_in_code(inspect.unwrap(member).__code__)
