"""Gives each run of a sweep the same start, whatever has run before it in the same process."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

from benchmarl.environments import TaskClass
from benchmarl.experiment import ExperimentConfig
from benchmarl.policies.policy_state import is_bookkeeping, make_scope
from benchmarl.provenance import is_user_code
from benchmarl.python_state.tracking import ChangeTracker
from benchmarl.python_state.walk import format_path
from benchmarl.saved_runs.named_code import find_task_code, find_user_code

_CachedFunction: Any = type(functools.cache(id))


class InitialState:
    """A snapshot of tasks, configs and callbacks, and of the Python state that their code uses.

    That includes class attributes, module globals and environment variables. Without it, a counter
    in a user's scenario would carry over from one seed to the next.
    """

    def __init__(self, parts: Iterable[Any]):
        roots = [inner for part in parts for inner in (part, *_find_named_code(part))]
        scope = make_scope({"runs": roots}, is_hidden=is_bookkeeping, has_environment=True)
        self._tracker = ChangeTracker(scope)
        # The user's functions with `functools.cache`, whose contents the tracker cannot read.
        self._empty_caches = {
            name: each
            for name, each in self._tracker.start.objects.items()
            if isinstance(each, _CachedFunction) and not each.cache_info().currsize
        }

    def restore(self) -> list[str]:
        """Undo all changes since the snapshot, and return the names of any that remain."""
        unrestorable = self._tracker.undo()
        for function in self._empty_caches.values():
            function.cache_clear()
        # A module that a function has imported since has no saved values, so it is imported anew.
        for name in self._find_late_modules():
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).pop(attribute, None)
        return list(map(format_path, unrestorable))

    def find_changes(self) -> list[str]:
        """Name what has changed since the snapshot, apart from that of `find_unwatchable`."""
        if not self._tracker.start.has_user_code and not self._empty_caches:
            return []
        caches = (name for name, each in self._empty_caches.items() if each.cache_info().currsize)
        return [
            *(format_path(write.path) for write in self._tracker.find_own_undo_writes()),
            *(f"the cache of {name}" for name in caches),
            *(f"the module {name} by importing it" for name in self._find_late_modules()),
        ]

    def find_unwatchable(self) -> list[str]:
        """Name the objects whose changes cannot be seen, or only by hashing megabytes."""
        large = (f"{record.name} (a large array)" for record in self._tracker.find_large_arrays())
        return list(map(format_path, [*self._tracker.find_unsavable(), *large]))

    def _find_late_modules(self) -> list[str]:
        """Return the user's modules that functions have imported since, submodules first."""
        start = self._tracker.start
        return [
            name
            for name in sorted(start.imports - start.loaded_imports, reverse=True)
            if (module := sys.modules.get(name))
            and is_user_code(module)
            and str(vars(module).get("__file__")).endswith(".py")
        ]


def _find_named_code(part: Any) -> list[Any]:
    """Return the functions and classes that a task or a config holds, or names by their paths."""
    if isinstance(part, TaskClass):
        return list(find_task_code(part).values())
    if not isinstance(part, ExperimentConfig):
        return []
    opponents = [*part.opponents.values(), *part.evaluation_opponents.values()]
    values = [*opponents, part.optimizer_class, part.group_overrides]
    return [find_user_code(value) if isinstance(value, str) else value for value in values]
