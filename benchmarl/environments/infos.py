"""Reads the infos from which `TaskClass.measure_episodes` computes an episode's metrics."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.environments.unreported import NOT_REPORTED
from benchmarl.main_metric import RETURN, SUMMED_RETURN
from benchmarl.tensordict_utils import get_tensors

# An evaluation's entry in the JSON file uses these names itself.
_RESERVED_NAMES = (RETURN, SUMMED_RETURN, "step_count", "elapsed_time")


def find_unreported(values: Tensor) -> Tensor:
    """Return where an info is `NOT_REPORTED`, and not a number or a NaN of the task's own."""
    return values.float().view(torch.int32) == NOT_REPORTED.view(np.int32).item()


def read_infos(outcome: TensorDictBase) -> dict[str, Tensor]:
    """Return the infos that are one number for each agent, or one for the environment, by name.

    The name begins with the group's if infos are in several places, and with "info_" if it would
    be mistaken for a return or a counter.

    Args:
        outcome: The "next" entry of some steps.

    Returns:
        Tensors shaped [steps, n_agents], or [steps, 1] for the environment's infos. The batch
        dimensions of `outcome` are flattened into the first.
    """
    children = {name: each for name, each in outcome.items() if isinstance(each, TensorDictBase)}
    owners = {name: each for name, each in children.items() if "info" in each.keys()}  # noqa: SIM118
    if "info" in children:
        owners[""] = outcome
    infos = {}
    for owner_name, owner in owners.items():
        if not isinstance(info := owner.get("info"), TensorDictBase):
            continue
        for key, value in get_tensors(info).items():
            if isinstance(value, Tensor) and value.numel() == owner.numel():
                name = key if isinstance(key, str) else "_".join(map(str, key))
                if owner_name and len(owners) > 1:
                    name = f"{owner_name}_{name}"
                is_group_return = name.endswith("_return") and name[: -len("_return")] in children
                if name in _RESERVED_NAMES or is_group_return:
                    name = f"info_{name}"
                infos[name] = value.reshape(outcome.numel(), -1)
    return infos


def find_episode_ends(batch: TensorDictBase) -> Tensor:
    """Return the indices, in the flattened `batch`, of the steps that end an episode."""
    done = batch.get(("next", "done"))
    if not done.is_cpu:
        return done.flatten().nonzero().squeeze(1)
    # On so few values, NumPy finds the indices several times as fast as torch applies a mask.
    (positions,) = done.numpy().ravel().nonzero()
    return torch.from_numpy(positions)


def average_final_infos(
    batch: TensorDictBase, measure: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
) -> dict[str, float]:
    """Average a task's `measure_episodes` over the episodes that end in `batch`, ignoring NaN.

    Returns:
        The mean of each metric that has a value, under "collection/info/<name>".
    """
    if not len(ends := find_episode_ends(batch)):
        return {}
    infos = read_infos(batch.get("next"))
    metrics = measure({name: rows.index_select(0, ends).float() for name, rows in infos.items()})
    if metrics and all(values.is_cuda for values in metrics.values()):  # Wait for the GPU once.
        joined = torch.cat([values.double() for values in metrics.values()]).cpu()
        metrics = dict(zip(metrics, joined.split([*map(len, metrics.values())]), strict=True))
    lists = {name: list_numbers(values) for name, values in metrics.items()}
    return {f"collection/info/{name}": sum(v) / len(v) for name, v in lists.items() if v}


def list_numbers(values: Tensor) -> list[float]:
    """Return the values that are not NaN, which marks an episode without this metric."""
    return [float(value) for value in values.tolist() if not math.isnan(value)]
