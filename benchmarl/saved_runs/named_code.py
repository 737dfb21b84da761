"""Find the user's code that a task or a config names by a string, such as `my_module.make_env`."""

from __future__ import annotations

import contextlib
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarl.environments import TaskClass
from benchmarl.environments.factory_task import FactoryTask
from benchmarl.provenance import is_user_code


def find_task_code(task: TaskClass) -> dict[str, Any]:
    """Return the functions and classes that create a task's environments, by name."""
    found = dict(task.get_defining_objects())
    if isinstance(task, FactoryTask) and "factory" not in found:
        # In a restored task, the config's string comes from the checkpoint. Prefer `_factory`,
        # which the user passed.
        factory = find_user_code(str(task._factory or task.config.get("factory")))
        if factory is not None:
            found["factory"] = factory
    return found


def find_user_code(text: str) -> Any:
    """Return the user's code that a dotted path or a Gymnasium id names, or None.

    This may import the module that the path names.
    """
    registry: Mapping[str, Any] = getattr(sys.modules.get("gymnasium"), "registry", {})
    spec = registry.get(text) or registry.get(text.partition(":")[2])
    found = text if spec is None else spec.entry_point
    is_name = isinstance(found, str) and {".", ":"} & set(found)
    if is_name and not (found.endswith(".pt") or Path(found).exists()):
        # A wrong name is reported when the run is built.
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            found = pkgutil.resolve_name(found)
    return found if callable(found) and is_user_code(found) else None
