"""Reads the cost that `experiment.cost` names from a task's infos."""

from __future__ import annotations

from collections.abc import Collection

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.configuration.experiment import CostConfig
from benchmarl.errors import ConfigError


def read_cost(outcome: TensorDictBase, groups: Collection[str], config: CostConfig) -> Tensor:
    """Return the cost of each step: the mean over each group's agents, and then over the groups.

    Groups without that info are left out. If none has it, it is the environment's own info. An
    agent that reports nothing in a step, as an absent one does, adds 0.

    Args:
        outcome: The "next" entry of some steps.
        groups: The names of the groups.
        config: The name of the info, and its factor.

    Returns:
        A tensor shaped like `outcome`.

    Raises:
        ConfigError: If there is no such info, or if it is not one number for each agent.
    """
    owners = [*(outcome[group] for group in groups), outcome]
    infos = [(owner, owner.get("info", {})) for owner in owners]
    found = [
        (owner, value)
        for owner, info in infos
        if isinstance(value := info.get(config.info, None), Tensor)
        and value.numel() == owner.numel()
    ]
    if not found:
        names = sorted({name for _, info in infos for name in info.keys()})  # noqa: SIM118
        raise ConfigError(
            f"experiment.cost.info is {config.info!r}, but that is no info of the task with one "
            f"number for each agent of {', '.join(groups)}, or one for the environment. "
            f"Its infos are: {', '.join(names) or 'none'}."
        )
    values = [value for owner, value in found if owner is not outcome] or [found[0][1]]
    floats = (value.reshape(*outcome.shape, -1).to(torch.get_default_dtype()) for value in values)
    means = [each.masked_fill(each.isnan(), 0).mean(-1) for each in floats]
    return config.scale * torch.stack(means).mean(0)
