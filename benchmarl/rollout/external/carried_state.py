"""The state with which a policy begins a piece of an episode: hidden states and last actions."""

from __future__ import annotations

import numpy as np

from benchmarl.environments.transforms import LastAction
from benchmarl.environments.vector.buffers import Fields
from benchmarl.models.recurrent import carried_key
from benchmarl.policies.construction import RunPolicies


def list_carried_state(policies: RunPolicies) -> Fields:
    """Return the shape and dtype of each part of the state, if the run cuts episodes."""
    return _list_state(policies) if can_cut_episodes(policies) else {}


def can_cut_episodes(policies: RunPolicies) -> bool:
    """Return whether the run is on-policy, and its models take a carried state, as ours do."""
    return policies.algorithm.on_policy and all(
        key[-1] == LastAction.name or key in policies.by_group[key[0]].in_keys
        for key in _list_state(policies)
    )


def _list_state(policies: RunPolicies) -> Fields:
    return {
        carried_key(group, port.name): (port.shape, np.float32)
        for group in policies.by_group
        for port in policies.build_actor(group).state
    }
