"""Reads the cost that `experiment.cost` names from a task's infos."""

from __future__ import annotations

import warnings
from collections.abc import Collection

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.configuration.experiment import CostConfig
from benchmarl.environments.infos import find_unreported
from benchmarl.errors import ConfigError, SimulatorError


def read_costs(
    steps: TensorDictBase, groups: Collection[str], config: CostConfig
) -> dict[str, Tensor]:
    """Return the cost of each step for each group that has one.

    That is the mean of its agents' infos or, if they have none of that name, the environment's
    info. An agent adds 0 if it reports nothing, or if it is absent and reports NaN.

    Args:
        steps: Some steps, with their "next" entry.
        groups: The names of the groups.
        config: The name of the info, and its factor.

    Returns:
        Tensors on the CPU, shaped like `steps`.

    Raises:
        ConfigError: If there is no such info, or if it is not one number for each agent.
    """
    outcome, costs = steps["next"], {}
    for group in groups:
        if (values := _find_info(outcome[group], config)) is not None:
            is_left_out = find_unreported(values)
            if (is_present := steps.get((group, "mask"), None)) is not None:
                is_left_out |= values.isnan() & ~is_present.cpu().reshape_as(values)
            values = values.masked_fill(is_left_out, 0)
        elif (values := _find_info(outcome, config)) is None:
            continue
        costs[group] = config.scale * values.reshape(*steps.shape, -1).mean(-1)
    if not costs:
        infos = (owner.get("info", {}) for owner in (*(outcome[g] for g in groups), outcome))
        names = sorted({name for info in infos for name in info.keys()})  # noqa: SIM118
        raise ConfigError(
            f"experiment.cost.info is {config.info!r}, but that is no info of the task with one "
            f"number for each agent of {', '.join(groups)}, or one for the environment. "
            f"The infos that are read from it: {', '.join(names) or 'none'}. From a PettingZoo or "
            "Gymnasium environment, those are the plain numbers that appear in a random episode. "
            "So return float(cost) in every step, and not an array, even one of shape (1,)."
        )
    return costs


def check_finite(costs: Tensor, config: CostConfig) -> None:
    """Raise `SimulatorError` if a cost is NaN or infinite."""
    if not costs.isfinite().all():
        raise SimulatorError(
            f"The task's info {config.info!r}, which is the cost, was NaN or infinite in a step. "
            "Make the task report a number, and 0 for a step that costs nothing."
        )


def warn_if_negative(episode_cost: float, config: CostConfig) -> None:
    """Warn if a budget is kept by a cost that probably has the wrong sign."""
    if episode_cost < 0 and config.budget is not None:
        warnings.warn(
            f"Episodes have a negative cost, so the budget of {config.budget:g} constrains "
            f"nothing. If the info {config.info!r} has the wrong sign, set "
            f"experiment.cost.scale={-config.scale:g}.",
            stacklevel=1,
        )


def _find_info(owner: TensorDictBase, config: CostConfig) -> Tensor | None:
    """Return the cost's info, if it has one number for each of the owner's entries."""
    values = owner.get("info", {}).get(config.info, None)
    if not isinstance(values, Tensor) or values.numel() != owner.numel():
        return None
    return values.cpu().to(torch.get_default_dtype())
