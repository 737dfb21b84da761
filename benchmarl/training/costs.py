"""Hands the costs of a collected batch to an algorithm that learns from them."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from benchmarl.algorithms import Algorithm
from benchmarl.environments.costs import check_finite, read_costs, warn_if_negative
from benchmarl.errors import ConfigError


class CostMeter:
    """Estimates what an episode costs under a group's present policy, after every batch.

    The estimate is the cost of the latest steps, divided by the episodes that ended in them. The
    steps span a whole number of episode lengths, so that each part of an episode counts equally.
    The sums of finished episodes would be older and, in a short batch, those of short episodes.

    Args:
        group: The group's name.
        algorithm: The group's algorithm.

    Attributes:
        estimate: The estimate after the latest batch, or NaN if that gave none.
    """

    def __init__(self, group: str, algorithm: Algorithm):
        self.estimate = math.nan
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
        costs = read_costs(batch, [group], self._config.cost)[group]
        steps = torch.stack([costs.sum(0), ends.sum(0)], -1)
        check_finite(costs, self._config.cost)
        window = steps if self._config.episodes.enabled else self._advance(steps, ends)
        cost, n_episodes = window.sum(0).tolist()
        self.estimate = cost / n_episodes if n_episodes else math.nan
        if n_episodes:
            warn_if_negative(self.estimate, self._config.cost)
            self._algorithm.note_episode_cost(group, self.estimate)
        per_agent = costs.to(batch["next", "done"].device)[..., None, None].expand(
            *batch[group].shape, 1
        )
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
