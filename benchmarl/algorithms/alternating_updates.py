"""What the algorithms share whose networks take turns at being updated: HAPPO, HASAC and MATD3."""

import warnings
from collections import Counter
from functools import cached_property
from typing import Any

from torch import Tensor

from benchmarl.algorithms.common import Algorithm
from benchmarl.models.common import AgentNetworks


class CountsUpdates(Algorithm):
    """A base class that counts and saves each group's updates, for `resting_parameters` to read."""

    @cached_property
    def updates_made(self) -> Counter[str]:
        """The number of updates that each group has made."""
        return Counter()

    def count_updates(self, group: str, count: int) -> None:
        """Add to `updates_made`."""
        self.updates_made[group] += count

    def group_state(self, group: str) -> dict[str, Any]:
        """Return the number of updates, which decides whose turn is next."""
        return {"updates": self.updates_made[group]}

    def load_group_state(self, group: str, state: dict[str, Any]) -> None:
        """Restore the number of updates."""
        self.updates_made[group] = state["updates"]


def list_other_agents_parameters(algorithm: Algorithm, group: str, agent: int) -> list[Tensor]:
    """Return the policy's parameters that belong to one of the agents other than `agent`."""
    return [
        parameter
        for module in algorithm.get_policy_for_loss(group).modules()
        if isinstance(module, AgentNetworks) and not module.share_params
        for index, network in enumerate(module.networks)
        if index != agent
        for parameter in network.parameters()
    ]


def warn_of_mingled_weights(algorithm: Algorithm, group: str, name: str, effect: str) -> None:
    """Warn if the agents have separate policies, whose parameters cannot be told apart.

    Args:
        algorithm: The algorithm.
        group: The name of the group.
        name: The algorithm's name in the warning.
        effect: What that does to the turns, as a clause.
    """
    shared = algorithm.experiment_config.share_policy_params
    has_separate_policies = len(algorithm.group_map[group]) > 1 and not shared
    if has_separate_policies and not list_other_agents_parameters(algorithm, group, 0):
        warnings.warn(
            f"{name} cannot tell the weights of {group} apart by agent, so {effect}. Build the "
            "model on benchmarl.models.sharing.AgentNetworks.",
            stacklevel=1,
        )
