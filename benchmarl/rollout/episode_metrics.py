"""Computing the logged metrics, such as rewards and returns, from batches and episodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.environments.common import TaskClass
from benchmarl.environments.infos import average_final_infos, find_episode_ends
from benchmarl.tensordict_utils import FlatTensors, get_tensors

Metrics = dict[str, float]

MAX_VALUES_IN_PYTHON = 256


def get_group_reward(data: TensorDictBase, group: str, name: str = "reward") -> Tensor:
    """Return a group's "reward" or "episode_reward" at each step, shaped like `data`.

    This is the mean over the group's agents, or the task's shared reward if they have none.
    """
    per_agent = data.get(("next", group, name), None)
    return (data["next", name] if per_agent is None else per_agent.mean(-2)).squeeze(-1)


def average_over_groups(values: Mapping[str, Tensor]) -> Tensor:
    """Return the elementwise mean of the groups' values. Each group has the same weight."""
    tensors = list(values.values())
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors).mean(0)


def get_finished_returns(batch: TensorDictBase, groups: Iterable[str]) -> dict[str, Tensor]:
    """Return each group's returns in the episodes that end in `batch`, or {} if none ends."""
    if not len(ends := find_episode_ends(batch)):
        return {}
    return {group: get_group_reward(batch, group, "episode_reward").take(ends) for group in groups}


def has_own_log_info(task: TaskClass) -> bool:
    """Return whether the task overrides `log_info`, which then has more than `measure_episodes`."""
    return getattr(task.log_info, "__func__", None) is not vars(TaskClass)["log_info"].__func__


def summarize_infos(batch: TensorDictBase, task: TaskClass) -> Metrics:
    """Return the means of the task's metrics over the episodes that end in `batch`."""
    metrics = average_final_infos(batch, task.measure_episodes)
    return metrics | task.log_info(batch.copy()) if has_own_log_info(task) else metrics


def summarize_returns(prefix: str, returns: Mapping[str, Tensor]) -> Metrics:
    """Return the minimum, mean and maximum return, over all groups and for each group."""
    if not returns:
        return {}
    overall = _summarize(average_over_groups(returns))
    metrics = _name_statistics(f"{prefix}/reward/episode_reward", overall)
    for group, values in returns.items():
        statistics = overall if len(returns) == 1 else _summarize(values)
        metrics |= _name_statistics(f"{prefix}/{group}/reward/episode_reward", statistics)
    return metrics


def summarize_batch(batch: TensorDictBase, groups: Iterable[str]) -> Metrics:
    """Return statistics of a collected batch's rewards, and the mean of each of its infos."""
    rewards = {group: get_group_reward(batch, group) for group in groups}
    metrics = _name_statistics("collection/reward/reward", _summarize(average_over_groups(rewards)))
    # The prefix "collection/info" is for the values at the ends of episodes.
    names = {(group, "info"): f"{group}/info" for group in groups} | {("info",): "step_info"}
    for key, name in names.items():
        info = batch.get(("next", *key), None)
        if info is not None:
            metrics |= average_metrics(f"collection/{name}", info)
    return metrics


def measure_rollouts(
    episodes: list[TensorDictBase],
    log_info: Callable[[TensorDictBase], Metrics] | None,
    agents: Mapping[str, list[str]],
) -> dict[str, list[float]]:
    """Compute the metrics that `evaluation_metrics` asks for, with one value for each episode.

    Args:
        episodes: Whole episodes, each shaped [time].
        log_info: The task's `log_info`. Its key "collection/info/success" becomes "success".
        agents: The agents whose individual returns are wanted, by group.
    """
    metrics: dict[str, list[float]] = {}
    for episode in episodes:
        info = {} if log_info is None else log_info(episode.unsqueeze(0))
        values = {
            key.removeprefix("collection/").removeprefix("info/").replace("/", "_"): value
            for key, value in info.items()
        }
        for group, names in agents.items():
            rewards = episode.get(("next", group, "reward"), episode.get(("next", "reward"), None))
            returns = rewards.sum(0).flatten().expand(len(names)).tolist()
            values |= {f"{name}_return": total for name, total in zip(names, returns, strict=True)}
        for name, value in values.items():
            metrics.setdefault(name, []).append(float(value))
    return metrics


def average_metrics(prefix: str, values: TensorDictBase | FlatTensors) -> Metrics:
    """Return the mean of each entry, ignoring NaN, under the name `prefix/key`."""
    metrics, on_gpu = {}, {}
    for key, value in (values if isinstance(values, dict) else get_tensors(values)).items():
        name = f"{prefix}/{key if isinstance(key, str) else '/'.join(map(str, key))}"
        if value.is_cuda:
            on_gpu[name] = value.float().nanmean()
        else:
            metrics[name] = _average_numbers(value.float())
    if on_gpu:  # Reading them together waits for the GPU only once.
        device = next(iter(on_gpu.values())).device
        means = torch.stack([mean.to(device) for mean in on_gpu.values()])
        metrics.update(zip(on_gpu, means.tolist(), strict=True))
    return metrics


def _average_numbers(values: Tensor) -> float:
    """Return the mean of the values that are not NaN."""
    # On a few values, each call to torch takes as long as all of this.
    if 0 < values.numel() <= MAX_VALUES_IN_PYTHON:
        numbers = values.tolist() if values.ndim == 1 else values.flatten().tolist()
        mean = float(np.float32(sum(numbers) / len(numbers)))  # TensorBoard keeps no more digits.
    else:
        mean = values.mean().item()
    return values.nanmean().item() if math.isnan(mean) else mean


def _summarize(values: Tensor) -> dict[str, float]:
    low, high = values.aminmax()
    if values.is_cuda:  # Each read would wait for the GPU.
        statistics = torch.stack([low, values.mean(), high]).tolist()
        return dict(zip(("min", "mean", "max"), statistics, strict=True))
    return {"min": low.item(), "mean": values.mean().item(), "max": high.item()}


def _name_statistics(name: str, statistics: dict[str, float]) -> Metrics:
    return {f"{name}_{statistic}": value for statistic, value in statistics.items()}
