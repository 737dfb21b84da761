"""The tolerances within which a compiled simulator step has to agree with the eager one."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

RTOL = 1e-5
# Observations show the simulator's state directly.
OBSERVATION_ATOL = 1e-5
# Reward shaping multiplies rounding errors by 100, and so does a steep tanh in log-probabilities.
DEFAULT_ATOL = 1e-3
# State that no step reads includes forces, in which a contact's stiffness multiplies the error.
UNREAD_STATE_ATOL = 2e-2
# A value may fall on the other side of a discontinuity, as when a lidar ray grazes a body.
MAX_MISMATCH_FRACTION = 0.001
# A small tensor that is always wrong would stay under that fraction, so each has its own limit.
MAX_MISMATCH_FRACTION_PER_TENSOR = 0.25


class MismatchCounter:
    """Counts the values that differ by more than `scale` times the tolerances above."""

    def __init__(self, scale: float = 1) -> None:
        self._scale = scale
        # The keys are names of outputs, and indices of the state's tensors.
        self._mismatched: collections.Counter[str | int] = collections.Counter()
        self._compared: collections.Counter[str | int] = collections.Counter()

    def add_outputs(self, compiled: Mapping[Any, Tensor], eager: Mapping[Any, Tensor]) -> None:
        """Compare the outputs of one step."""
        for key, value in compiled.items():
            atol = OBSERVATION_ATOL if "observation" in str(key) else DEFAULT_ATOL
            self._add(str(key), value, eager[key], atol)

    def add_state(
        self, compiled: Sequence[Tensor], eager: Sequence[Tensor], read: Collection[int]
    ) -> None:
        """Compare the states after one step. `read` has the indices that the next step reads."""
        for index, pair in enumerate(zip(compiled, eager, strict=True)):
            self._add(index, *pair, DEFAULT_ATOL if index in read else UNREAD_STATE_ATOL)

    def find_mismatch(self) -> str | None:
        """Name the tensor that differs most, if too many values differ overall or in one tensor."""
        n_outputs = sum(n for name, n in self._compared.items() if isinstance(name, str))
        if self._mismatched.total() > MAX_MISMATCH_FRACTION * (n_outputs or self._compared.total()):
            return self._name_worst()
        return self.find_systematic_mismatch()

    def find_systematic_mismatch(self) -> str | None:
        """Name a tensor in which so many values differ that no discontinuity explains it."""
        largest = max(self._compute_fractions().values(), default=0)
        return self._name_worst() if largest > MAX_MISMATCH_FRACTION_PER_TENSOR else None

    def _compute_fractions(self) -> dict[str | int, float]:
        return {name: n / self._compared[name] for name, n in self._mismatched.items() if n}

    def _name_worst(self) -> str:
        fractions = self._compute_fractions()
        worst = max(fractions, key=fractions.__getitem__)
        return worst if isinstance(worst, str) else "its state"

    def _add(self, name: str | int, compiled: Tensor, eager: Tensor, atol: float) -> None:
        rtol, atol = self._scale * RTOL, self._scale * atol
        if not torch.equal(compiled, eager):  # Most of a state is, and `isclose` is slow.
            is_close = torch.isclose(compiled, eager, rtol, atol, equal_nan=True)
            self._mismatched[name] += is_close.numel() - int(is_close.count_nonzero())
        self._compared[name] += eager.numel()
