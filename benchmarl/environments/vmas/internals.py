"""The undocumented parts of VMAS that this package relies on, and the one way to patch VMAS.

A new version of VMAS may rename any of them. `test/environments/test_vmas_internals.py` checks
each one, so that an upgrade fails there and not silently in the middle of a run.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

from vmas.simulator.environment import Environment
from vmas.simulator.scenario import BaseScenario

# VMAS keeps one list of the states of torch's, NumPy's and Python's generators for the whole
# process. It loads them into the global generators around every call of an environment.
SHARED_RNG_STATES: list[Any] = Environment.vmas_random_state

# The methods of `World` that compute contact forces and joint forces. The spelling is VMAS's.
APPLY_CONTACT_FORCES = "_apply_vectorized_enviornment_force"
APPLY_JOINT_FORCES = "_vectorized_joint_constraints"

# The attributes of an `Agent` that refer to the scenario. The physics engine reads none of them.
NON_PHYSICS_ATTRIBUTES = ("_action_script", "_sensors")
# The attribute that holds an agent's action, of which the physics engine reads only the message.
ACTION_ATTRIBUTE = "_action"
# The attributes that rendering sets on an `Environment`.
VIEWER_ATTRIBUTES = ("viewer", "text_lines", "headless", "visible_display")
# The modules whose objects are spaces or parts of the viewer, and so hold no simulation state.
STATELESS_MODULES = ("gym", "pyglet", "vmas.simulator.rendering")

# How the name of a joint's rod begins. Placing either end moves the rod in all environments.
JOINT_PREFIX = "joint "

# How VMAS's warnings begin, about unknown scenario options and about an overcrowded world.
UNKNOWN_OPTION_WARNING = "Scenario kwargs"
CROWDED_WORLD_WARNING = "It is taking many iterations"


@contextlib.contextmanager
def override_attributes(target: object, **values: Any) -> Iterator[None]:
    """Set attributes on one object for the length of the context. Its class is not changed."""
    previous = {name: vars(target)[name] for name in values if name in vars(target)}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in previous:
                setattr(target, name, previous[name])
            else:
                delattr(target, name)


def snapshot_untraceable_rngs() -> bytes:
    """Return VMAS's NumPy and Python random states, to tell whether a call has drawn from them."""
    # This runs inside a trace, which guards every global that it names. The list changes at each
    # reset, so naming `SHARED_RNG_STATES` here would make each reset trace the step again.
    return pickle.dumps(Environment.vmas_random_state[1:])


def find_scenario_global(scenario: BaseScenario, name: str) -> Any:
    """Return a global of the file that defines a scenario, or None.

    VMAS executes that file without registering it as a module, so it cannot be imported.
    """
    return type(scenario).make_world.__globals__.get(name)
