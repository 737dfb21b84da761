"""Hands the costs of a collected batch to an algorithm that learns from them."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.algorithms import Algorithm
from benchmarl.environments.costs import read_cost
from benchmarl.errors import ConfigError


class CostMeter:
    """Estimates what an episode costs under a group's present policy, after every batch.

    The estimate is the cost of the latest steps, divided by the episodes that ended in them. The
    steps span a whole number of episode lengths, so that each part of an episode counts equally.
    The sums of finished episodes would be older and, in a short batch, those of short episodes.

    Args:
        group: The group's name.
        algorithm: The group's algorithm.
    """

    def __init__(self, group: str, algorithm: Algorithm):
        self._group, self._algorithm = group, algorithm
        self._config, self._max_steps = algorithm.experiment_config, algorithm.experiment.max_steps
        if self._config.cost.info is None:
            raise ConfigError(
                f"{type(algorithm).__name__} learns from a cost. Set experiment.cost.info to the "
                "name of one of the task's infos."
            )
        self._history = torch.zeros(0, 2)  # Each time step's cost and ends, over all environments.
        # The steps of each environment's running episode, and of its previous one.
        self._ages = self._lengths = torch.zeros(0, dtype=torch.long)

    def add_costs(self, batch: TensorDictBase) -> TensorDictBase:
        """Return `batch` with each step's cost, and tell the algorithm what an episode costs."""
        group, ends = self._group, batch["next", "done"].squeeze(-1).cpu()
        costs = read_cost(batch["next"], [group], self._config.cost)
        steps = torch.stack([costs.cpu().sum(0), ends.sum(0)], -1)
        window = steps if self._config.episodes.enabled else self._advance(steps, ends)
        cost, n_episodes = window.sum(0).tolist()
        if n_episodes:
            self._algorithm.note_episode_cost(group, cost / n_episodes)
        per_agent = costs[..., None, None].expand(*batch[group].shape, 1)
        return batch.copy().set(("next", group, "cost"), per_agent)

    def _advance(self, steps: Tensor, ends: Tensor) -> Tensor:
        """Add `steps` to the history. Return the steps to estimate from, or none if too few."""
        if len(self._ages) != len(ends):  # Until an episode has been seen, assume the longest.
            self._history = steps[:0]
            self._ages = self._lengths = torch.full((len(ends),), self._max_steps)
        for has_ended in ends.unbind(1):
            ages = (self._ages + 1).clamp(max=self._max_steps)
            self._lengths = ages.where(has_ended, self._lengths)
            self._ages = ages.masked_fill(has_ended, 0)
        length = int(self._lengths.max())
        span = length * max(len(steps) // length, 1)
        history = torch.cat([self._history, steps])
        self._history = history[-self._max_steps :].clone()
        return history[-span:] if len(history) >= span else history[:0]

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history, "ages": self._ages, "lengths": self._lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history, self._ages, self._lengths = (
            state[name].cpu() for name in ("history", "ages", "lengths")
        )
