"""From a policy's index or vector to a value of a Gymnasium space."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarl.copies.observations import leaf_spaces
from benchmarl.errors import ConfigError

# Up to so many combinations, several choices are one, which every discrete algorithm can make.
JOINT_LIMIT = 512


class Actions:
    """An action is an index into all combinations of its choices, or else a vector.

    The vector has an index for each of the `choices`, and then the continuous numbers.
    """

    def __init__(self, space: spaces.Space, owner: str):
        self.space = space
        self.choices: list[int] = []
        boxes = []
        for _, leaf in leaf_spaces(space):
            if isinstance(leaf, spaces.Box) and _is_continuous(leaf):
                boxes.append(leaf)
            else:
                self.choices += _counts_and_starts(leaf, owner)[0].ravel().tolist()
        self.n_combinations = math.prod(self.choices)
        self.is_index = not boxes and (len(self.choices) == 1 or self.n_combinations <= JOINT_LIMIT)
        lows = [np.zeros(len(self.choices)), *(box.low.ravel() for box in boxes)]
        highs = [np.array(self.choices) - 1, *(box.high.ravel() for box in boxes)]
        self.low, self.high = (np.concatenate(b).astype(np.float32) for b in (lows, highs))
        self.shape: tuple[int, ...] = () if self.is_index else self.low.shape
        self.dtype = np.dtype(np.int64 if self.is_index else np.float32)

    def decode(self, actions: np.ndarray) -> list[Any]:
        """A value for each row."""
        space, count = self.space, len(self.choices)
        if isinstance(space, spaces.Discrete):
            return (actions + space.start).tolist()
        if self.is_index:
            indices = np.stack(np.unravel_index(actions, self.choices), -1)
            return [_value(space, iter(row), iter(())) for row in indices]
        actions = np.minimum(np.maximum(actions, self.low), self.high)
        if isinstance(space, spaces.Box) and not count:
            return list(actions.reshape(-1, *space.shape).astype(space.dtype, copy=False))
        return [
            _value(space, iter(a[:count].round().astype(int)), iter(a[count:])) for a in actions
        ]

    def allowed(self, mask: Any, owner: str) -> np.ndarray:
        """`mask` has an entry for each action, or is Gymnasium's tuple with one for each choice."""
        if len(self.choices) > 1 and isinstance(mask, tuple):
            mask = functools.reduce(np.logical_and.outer, mask).ravel()
        if not self.is_index or np.shape(mask) != (self.n_combinations,):
            remedy = (
                f"It needs an entry for each of the {self.n_combinations} actions."
                if self.is_index
                else f"Only discrete actions of up to {JOINT_LIMIT} combinations can be masked."
            )
            raise ConfigError(
                f"The action_mask of {owner} has shape {list(np.shape(mask))}, which does not "
                f"fit its action space, {self.space}. {remedy}"
            )
        return np.asarray(mask, bool)

    def random(self, generator: np.random.Generator, allowed: np.ndarray | None) -> np.ndarray:
        if self.is_index:
            options = self.n_combinations if allowed is None else np.flatnonzero(allowed)
            return np.asarray(generator.choice(options))
        action = generator.uniform(np.maximum(self.low, -1e3), np.minimum(self.high, 1e3))
        action = np.where(
            np.isfinite(self.high - self.low), action, generator.normal(size=self.shape)
        )
        action[: len(self.choices)] = [generator.integers(count) for count in self.choices]
        return action


def _is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def _counts_and_starts(space: spaces.Space, owner: str = "") -> tuple[np.ndarray, Any]:
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.n), space.start
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec, space.start
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2), 0
    if isinstance(space, spaces.Box) and space.is_bounded():
        return space.high.astype(np.int64) - space.low + 1, space.low
    raise ConfigError(
        f"An action of {owner} is {space}, which no algorithm here can choose. Use Discrete, "
        "MultiDiscrete, MultiBinary and Box, alone or in a Dict or Tuple."
    )


def _value(space: spaces.Space, indices: Iterator[Any], numbers: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _value(part, indices, numbers) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_value(part, indices, numbers) for part in space.spaces)
    shape = space.shape or ()
    if _is_continuous(space):
        return np.fromiter(numbers, space.dtype, math.prod(shape)).reshape(shape)
    value = np.fromiter(indices, np.int64, math.prod(shape)).reshape(shape)
    value = value + _counts_and_starts(space)[1]
    return int(value) if isinstance(space, spaces.Discrete) else np.asarray(value, space.dtype)
