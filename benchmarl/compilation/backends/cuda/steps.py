"""The steps into which a graph is bound, none of which waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from benchmarl.compilation.runtime.routine import Copy, StopIf


class Launch(NamedTuple):
    """Launches one of our kernels. It does nothing once its routine has stopped."""

    kernel: Hashable
    blocks: int
    addresses: tuple[int, ...]  # Of its buffers.


class TorchCall(NamedTuple):
    """Has torch queue its own kernels, which cannot be told to do nothing.

    So a call has to be harmless on any data: it writes only into temporary buffers, and uses no
    index that it has not checked. It reports a failure by setting the flag `failed`.
    """

    call: Callable[[], object]
    failed: Tensor


Step = Launch | TorchCall | Copy | StopIf


class BoundSteps(NamedTuple):
    """The work of a graph on certain tensors."""

    steps: list[Step]
    # The graph works on the device's copies of those of its inputs and outputs that are elsewhere.
    uploads: list[Copy]
    downloads: list[Copy]
    alive: object  # Keeps alive the memory that `Launch.addresses` point to.
