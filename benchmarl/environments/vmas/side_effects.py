"""Lets a check run a user's scenario without changing what the run's own environments do."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from benchmarl.python_state.tracking import ChangeTracker
from benchmarl.python_state.walk import Scope
from benchmarl.rng import local_seed

_CachedFunction: Any = type(functools.cache(id))


@contextlib.contextmanager
def undo_side_effects(*classes: type) -> Iterator[bool]:
    """Restore the generators, and the attributes, globals and caches of classes, on exit.

    Yields:
        Whether that is possible. If not, a check that the user has not asked for should not run.
    """
    tracker = ChangeTracker(Scope({"classes": list(classes)}))
    caches = [each for each in tracker.start.objects.values() if isinstance(each, _CachedFunction)]
    empty_caches = [cache for cache in caches if not cache.cache_info().currsize]
    try:
        with local_seed(), warnings.catch_warnings(action="ignore"):
            yield not tracker.find_unsavable()
    finally:
        tracker.undo()
        for cache in empty_caches:
            cache.cache_clear()
