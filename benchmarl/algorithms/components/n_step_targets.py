"""Value targets that sum n rewards and then bootstrap from a target critic."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from benchmarl.configuration.experiment import ExperimentConfig


def compute_n_step_returns(
    next_value: Tensor, reward: Tensor, done: Tensor, terminated: Tensor, gamma: Tensor, n: int
) -> Tensor:
    """Return R_t = r_t + gamma * r_t+1 + ... + gamma^(n-1) * r_t+n-1 + gamma^n * V(s_t+n).

    The sum stops early where the episode or the batch ends. It bootstraps there too, unless the
    episode has terminated. All but `gamma` and `n` are shaped [n_envs, time, ...].
    """
    discount = gamma * ~terminated
    returns = reward + discount * next_value
    for _ in range(n - 1):  # Each round makes the sums one step longer.
        later = torch.cat([returns[:, 1:], next_value[:, -1:]], dim=1)
        returns = reward + discount * torch.where(done, next_value, later)
    return returns.to(next_value.dtype)


class TargetCritic:
    """A delayed copy of a critic's weights, which moves once in each iteration.

    Args:
        parameters: The critic's parameters. Its buffers, such as running statistics, are shared.

    Attributes:
        weights: The copy, for `call_network`.
    """

    def __init__(self, parameters: TensorDictBase):
        online = {k: v for k, v in parameters.items(True, True) if isinstance(v, nn.Parameter)}
        self._online: list[Tensor] = list(online.values())
        self._delayed = [weight.detach().clone() for weight in self._online]
        self.weights = TensorDict(dict(zip(online, self._delayed, strict=True)))
        self._iterations = 0

    @torch.no_grad()
    def update(self, config: ExperimentConfig) -> None:
        """Follow the critic, before an iteration's targets are computed."""
        is_first = self._iterations == 0  # A warm start may have replaced the critic's weights.
        if config.soft_target_update and not is_first:
            for delayed, online in zip(self._delayed, self._online, strict=True):
                delayed.lerp_(online, config.polyak_tau)
        elif self._iterations % config.hard_target_update_frequency == 0:
            self._copy_from(self._online)
        self._iterations += 1

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._delayed, "iterations": self._iterations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._copy_from(state["weights"])
        self._iterations = state["iterations"]

    def _copy_from(self, weights: list[Tensor]) -> None:
        for delayed, weight in zip(self._delayed, weights, strict=True):
            delayed.copy_(weight)
