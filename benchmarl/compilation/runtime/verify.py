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
# Stiff joints now and then magnify rounding beyond those tolerances. In a second comparison, a
# value may also differ by a multiple of what changing the state's last bits does to it.
NUDGES, SPREAD_FACTOR = 4, 2


class MismatchCounter:
    """Counts the values that differ by more than `scale` times the tolerances above.

    Attributes:
        n_nudges: From how many nudged states the caller should also take each compiled step.
    """

    def __init__(self, scale: float = 1, n_nudges: int = 0) -> None:
        self.n_nudges = n_nudges
        self._scale = scale
        self._generator = torch.Generator().manual_seed(0)
        # The keys are names of outputs, and indices of the state's tensors.
        self._mismatched: collections.Counter[str | int] = collections.Counter()
        self._compared: collections.Counter[str | int] = collections.Counter()

    def nudge(self, tensor: Tensor) -> Tensor:
        """Return a copy whose fractional values are changed in their last bit, up or down."""
        if not tensor.is_floating_point():
            return tensor.clone()
        directions = torch.randn(tensor.shape, generator=self._generator).sign() * torch.inf
        return torch.where(
            tensor == tensor.round(), tensor, tensor.nextafter(directions.to(tensor))
        )

    def add_outputs(
        self,
        compiled: Mapping[Any, Tensor],
        eager: Mapping[Any, Tensor],
        nudged: Sequence[Mapping[Any, Tensor]] = (),
    ) -> None:
        """Compare the outputs of one step. `nudged` has the compiled ones from nudged states."""
        for key, value in compiled.items():
            atol = OBSERVATION_ATOL if "observation" in str(key) else DEFAULT_ATOL
            self._add(str(key), value, eager[key], atol, [each[key] for each in nudged])

    def add_state(
        self,
        compiled: Sequence[Tensor],
        eager: Sequence[Tensor],
        read: Collection[int],
        nudged: Sequence[Sequence[Tensor]] = (),
    ) -> None:
        """Compare the states after one step. `read` has the indices that the next step reads."""
        for index, pair in enumerate(zip(compiled, eager, strict=True)):
            atol = DEFAULT_ATOL if index in read else UNREAD_STATE_ATOL
            self._add(index, *pair, atol, [each[index] for each in nudged])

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

    def _add(
        self, name: str | int, compiled: Tensor, eager: Tensor, atol: float, nudged: list[Tensor]
    ) -> None:
        rtol, atol = self._scale * RTOL, self._scale * atol
        if not torch.equal(compiled, eager):  # Most of a state is, and `isclose` is slow.
            is_close = torch.isclose(compiled, eager, rtol, atol, equal_nan=True)
            if nudged and compiled.is_floating_point():
                spread = SPREAD_FACTOR * (torch.stack(nudged) - compiled).abs().amax(0)
                is_close |= (compiled - eager).abs() <= atol + spread
            self._mismatched[name] += is_close.numel() - int(is_close.count_nonzero())
        self._compared[name] += eager.numel()
