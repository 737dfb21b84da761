"""The private name of cloudpickle that sweeps rely on. `test/benchmark/test_group.py` checks it."""

from __future__ import annotations

import pickle
from typing import Any

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID


def load_with_own_classes(pickled: bytes) -> Any:
    """Unpickle as a new process would, with new copies of the classes that a script has defined.

    cloudpickle would otherwise return the classes that it has loaded before, and overwrite their
    attributes.
    """
    _DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    return pickle.loads(pickled)
