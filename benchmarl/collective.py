"""`Collective` is how the ranks of a run exchange values. This default is for a single process."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, TypeVar

from benchmarl.errors import ConfigError
from benchmarl.ranks import count_ranks

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")


class Collective:
    """The ranks of a run. Every rank must make the same calls, in the same order.

    Attributes:
        rank: This process's number, from 0. Rank 0 writes the run folder.
        size: The number of ranks.
    """

    rank, size = 0, 1

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the tensors of all ranks, which have one shape, as [size, ...]."""
        return tensor.unsqueeze(0)

    def gather_values(self, value: Value) -> list[Value]:
        """Return each rank's value, which may be anything that a checkpoint can hold."""
        return [value]

    def any(self, flag: bool) -> bool:
        """Return whether the flag is set on any rank."""
        return flag

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks, which has the same bits on all of them."""
        return sum_in_order(self.gather(tensor))

    def watch(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that needs the other ranks, and ends the process if one is lost."""
        return contextlib.nullcontext()


def sum_in_order(parts: Tensor) -> Tensor:
    """Add up `parts` one after another. A library's all-reduce chooses its own order."""
    first, *others = parts.unbind()
    return sum(others, first)


def refuse_under_torchrun(what: str) -> None:
    """Raise `ConfigError` if torchrun has started several processes, each of which would do it."""
    if count_ranks() > 1:
        raise ConfigError(
            f"{what} does not run under torchrun, whose {count_ranks()} processes train one run "
            "together. Start it without torchrun. Sweeps and studies have --workers instead."
        )
