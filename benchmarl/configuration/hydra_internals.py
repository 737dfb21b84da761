"""The undocumented part of Hydra that this package relies on.

`test/configuration/test_registered_configs.py` fails if a new version of Hydra changes it.
"""

from __future__ import annotations

import traceback


def is_matching_a_schema_by_name() -> bool:
    """Return whether Hydra has read a YAML file, and now looks for a stored config of that name.

    It would take that config as the file's schema, and warn or fail because this is deprecated.
    """
    return any(
        frame.f_code.co_name == "_load_single_config" and "schema_source" in frame.f_locals
        for frame, _ in traceback.walk_stack(None)
    )
