"""Converting a policy's output, an index or a vector, to a value of a Gymnasium action space."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarl.environments.vector.observations import iterate_leaf_spaces
from benchmarl.errors import ConfigError

# Discrete components with up to this many combinations become a single discrete action, which
# every discrete algorithm supports.
MAX_COMBINATIONS = 512


class ActionCodec:
    """Represents the values of any supported action space as an index or as a float vector.

    If the space is discrete, with one component or at most `MAX_COMBINATIONS` combinations, an
    action is the index of a combination. Otherwise it is a vector that holds an index for each
    discrete component, followed by the continuous components.

    Args:
        space: A `Discrete`, `MultiDiscrete`, `MultiBinary` or `Box` space, or a nested `Dict` or
            `Tuple` of them.
        agent: The name of an agent with this space, for error messages.

    Attributes:
        choices: The number of values of each discrete component.
        n_combinations: The product of `choices`.
        is_index: Whether an action is an index and not a vector.
        low: The lower bounds of the vector.
        high: The upper bounds of the vector.
        shape: The shape of one action, which is empty for an index.
        dtype: The dtype of an action.
        mask_size: The length of an action mask. An index has a flag for each combination, and a
            vector has a flag for each value of each discrete component.

    Raises:
        ConfigError: If the space is not supported.
    """

    def __init__(self, space: spaces.Space, agent: str):
        self.space = space
        self.choices: list[int] = []
        boxes = []
        for _, leaf in iterate_leaf_spaces(space):
            if isinstance(leaf, spaces.Box) and _is_continuous(leaf):
                boxes.append(leaf)
            else:
                self.choices += _get_counts_and_starts(leaf, agent)[0].ravel().tolist()
        self.n_combinations = math.prod(self.choices)
        is_small = len(self.choices) == 1 or self.n_combinations <= MAX_COMBINATIONS
        self.is_index = is_small and not boxes
        lows = [np.zeros(len(self.choices)), *(box.low.ravel() for box in boxes)]
        highs = [np.array(self.choices) - 1, *(box.high.ravel() for box in boxes)]
        self.low, self.high = (np.concatenate(b).astype(np.float32) for b in (lows, highs))
        self.shape: tuple[int, ...] = () if self.is_index else self.low.shape
        self.dtype = np.dtype(np.int64 if self.is_index else np.float32)
        self.mask_size = self.n_combinations if self.is_index else sum(self.choices)
        # Where each component's flags end, when the masks of all components are concatenated.
        self._mask_ends = list(itertools.accumulate(self.choices))

    def decode(self, actions: np.ndarray) -> list[Any]:
        """Convert actions of shape `[n, *shape]` to `n` values of the space, clipped to it."""
        space, n_discrete = self.space, len(self.choices)
        if isinstance(space, spaces.Discrete):
            return (actions + space.start).tolist()
        if self.is_index:
            indices = np.stack(np.unravel_index(actions, self.choices), -1)
            return [_build_value(space, iter(row), iter(())) for row in indices]
        actions = np.minimum(np.maximum(actions, self.low), self.high)
        if isinstance(space, spaces.Box) and not n_discrete:
            return list(actions.reshape(-1, *space.shape).astype(space.dtype, copy=False))
        return [
            _build_value(space, iter(row[:n_discrete].round().astype(int)), iter(row[n_discrete:]))
            for row in actions
        ]

    def encode(self, value: Any, agent: str) -> np.ndarray:
        """Convert a value with the structure and shapes of the space to an action of `shape`.

        Raises:
            ConfigError: If the value is outside the space.
        """
        indices, numbers = [], []
        for path, leaf in iterate_leaf_spaces(self.space):
            part = np.asarray(functools.reduce(operator.getitem, path, value), np.float64)
            if _is_continuous(leaf):
                numbers.append(part.ravel())
            else:
                indices.append((part - _get_counts_and_starts(leaf)[1]).ravel())
        vector = np.concatenate([*indices, *numbers]).astype(np.float32)
        are_whole = all((part == part.round()).all() for part in indices)
        if not (are_whole and ((self.low <= vector) & (vector <= self.high)).all()):
            raise ConfigError(f"The action of {agent} is not in its space, {self.space}.")
        if self.is_index:
            return np.asarray(np.ravel_multi_index(tuple(vector.astype(int)), self.choices))
        return vector

    def convert_mask(self, mask: Any, agent: str) -> np.ndarray:
        """Convert an environment's action mask to booleans of shape `[mask_size]`.

        Args:
            mask: A mask for each discrete component, either nested as in Gymnasium's `sample` or
                concatenated. If the action is an index, a flag for each combination also works.
            agent: The name of the mask's agent, for error messages.

        Raises:
            ConfigError: If the mask does not fit the space, or could be read in two ways.
        """
        if self.is_index and not _is_nested(mask) and np.shape(mask) == (self.n_combinations,):
            if len(self.choices) > 1 and self.n_combinations == self._mask_ends[-1]:
                raise ConfigError(
                    f"The action_mask of {agent} is ambiguous: its {self.n_combinations} entries "
                    f"may be one for each combination of {self.space}, or the masks of its parts "
                    "end to end. Give a tuple with a mask for each part, or to mask combinations "
                    f"make the space Discrete({self.n_combinations})."
                )
            return np.asarray(mask, bool)
        parts = self._split_mask(self._concatenate_mask(mask, agent))
        if any(part.any() for part in parts):
            for part in parts:  # As in Gymnasium, a part that allows nothing takes its first value.
                part[0] |= not part.any()
        if self.is_index:
            return functools.reduce(np.logical_and.outer, parts).ravel()
        return np.concatenate(parts)

    def are_allowed(self, actions: np.ndarray, masks: np.ndarray) -> bool:
        """Return whether all `actions` `[n, *shape]` are legal under `masks` `[n, mask_size]`."""
        positions = actions[:, None]
        if not self.is_index:
            indices = np.clip(actions, self.low, self.high)[:, : len(self.choices)]
            positions = indices.round().astype(int) + np.array([0, *self._mask_ends[:-1]])
        return bool(np.take_along_axis(masks, positions, 1).all())

    def sample(self, generator: np.random.Generator, mask: np.ndarray | None) -> np.ndarray:
        """Draw one legal action: uniform where the space is bounded, and normal elsewhere."""
        if self.is_index:
            options = self.n_combinations if mask is None else np.flatnonzero(mask)
            return np.asarray(generator.choice(options))
        action = generator.uniform(np.maximum(self.low, -1e3), np.minimum(self.high, 1e3))
        action = np.where(
            np.isfinite(self.high - self.low), action, generator.normal(size=self.shape)
        )
        action[: len(self.choices)] = (
            [generator.integers(count) for count in self.choices]
            if mask is None
            else [generator.choice(np.flatnonzero(part)) for part in self._split_mask(mask)]
        )
        return action

    def _concatenate_mask(self, mask: Any, agent: str) -> np.ndarray:
        """Return the masks of all discrete components end to end, in a new array."""
        pieces = list(_flatten_mask(self.space, mask))
        if len(pieces) == 1 and pieces[0].ndim == 2 and [*map(len, pieces[0])] == self.choices:
            pieces = list(pieces[0])  # It is a matrix with a row for each component.
        ends = list(itertools.accumulate(piece.size for piece in pieces))
        if (
            self.choices
            and all(piece.ndim == 1 for piece in pieces)
            and ends[-1:] == self._mask_ends[-1:]
            and {*ends} <= {*self._mask_ends}
        ):
            return np.concatenate(pieces).astype(bool)
        shapes = " and ".join(str(list(piece.shape)) for piece in pieces) or "[]"
        raise ConfigError(
            f"The action_mask of {agent} has shape {shapes}, which does not fit its action space, "
            f"{self.space}. {self._describe_valid_masks()}"
        )

    def _describe_valid_masks(self) -> str:
        if not self.choices:
            return "Only discrete actions can be masked."
        if len(self.choices) == 1:
            return f"It needs an entry for each of the {self.choices[0]} actions."
        forms = f"a tuple of masks with the sizes {self.choices}"
        forms += f", or their {self._mask_ends[-1]} entries end to end"
        if self.is_index:
            forms += f", or an entry for each of the {self.n_combinations} actions"
        return f"It needs {forms}."

    def _split_mask(self, mask: np.ndarray) -> list[np.ndarray]:
        return np.split(mask, self._mask_ends[:-1], -1)


def _is_nested(mask: Any) -> bool:
    """Return whether a mask is made of masks. A plain list of flags is not."""
    if isinstance(mask, tuple | list):
        return any(part is None or _is_nested(part) or np.ndim(part) for part in mask)
    return isinstance(mask, Mapping)


def _flatten_mask(space: spaces.Space, mask: Any) -> Iterator[np.ndarray]:
    """Yield the arrays of a nested mask in the order of the components. None allows everything."""
    if mask is None:
        for _, leaf in iterate_leaf_spaces(space):
            if not _is_continuous(leaf):
                yield np.ones(_get_counts_and_starts(leaf)[0].sum(), bool)
    elif not _is_nested(mask):
        yield np.asarray(mask)
    elif isinstance(mask, Mapping):
        if isinstance(space, spaces.Dict) and mask.keys() <= space.spaces.keys():
            for key, subspace in space.spaces.items():
                yield from _flatten_mask(subspace, mask.get(key))
    else:
        subspaces = list(space.spaces) if isinstance(space, spaces.Tuple) else []
        if isinstance(space, spaces.MultiDiscrete) and any(piece is None for piece in mask):
            subspaces = [space[i] for i in range(len(space.nvec))]
        if len(subspaces) != len(mask):  # The arrays are then simply taken in their order.
            subspaces = [spaces.Tuple(())] * len(mask)
        for subspace, piece in zip(subspaces, mask, strict=True):
            yield from _flatten_mask(subspace, piece)


def _is_continuous(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def _get_counts_and_starts(space: spaces.Space, agent: str = "") -> tuple[np.ndarray, Any]:
    """Return the number of values, and the smallest value, of each component of a space."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.n), space.start
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec, space.start
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2), 0
    if isinstance(space, spaces.Box) and space.is_bounded():
        return space.high.astype(np.int64) - space.low + 1, space.low
    raise ConfigError(
        f"The action space of {agent} contains {space}, which no algorithm supports. Use "
        "Discrete, MultiDiscrete, MultiBinary and Box, alone or in a Dict or Tuple."
    )


def _build_value(space: spaces.Space, indices: Iterator[Any], numbers: Iterator[Any]) -> Any:
    """Build a value of `space`, consuming discrete `indices` and continuous `numbers` in order."""
    if isinstance(space, spaces.Dict):
        return {key: _build_value(part, indices, numbers) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build_value(part, indices, numbers) for part in space.spaces)
    shape = space.shape or ()
    if _is_continuous(space):
        return np.fromiter(numbers, space.dtype, math.prod(shape)).reshape(shape)
    value = np.fromiter(indices, np.int64, math.prod(shape)).reshape(shape)
    value = value + _get_counts_and_starts(space)[1]
    return int(value) if isinstance(space, spaces.Discrete) else np.asarray(value, space.dtype)
