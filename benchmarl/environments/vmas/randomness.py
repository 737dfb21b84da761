"""VMAS's own random streams: torch's, NumPy's and Python's."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator

import torch
from vmas.simulator.environment import Environment


class VmasRandomness:
    """VMAS keeps one random state for the whole process. This gives an environment its own."""

    def __init__(self) -> None:
        self._idle = list(Environment.vmas_random_state)
        self.state = self._idle

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        shared = Environment.vmas_random_state
        if self.state is shared:
            yield
            return
        others = list(shared)
        shared[:] = self._idle
        self.state = shared
        try:
            yield
        finally:
            self._idle[:] = shared
            self.state = self._idle
            shared[:] = others

    def get_state(self) -> torch.Tensor:
        """Of torch's generator, which a compiled step draws from."""
        return self.state[0]

    def set_state(self, state: torch.Tensor) -> None:
        self.state[0] = state


def untraceable_streams() -> bytes:
    """The active NumPy and Python streams, to tell whether a call has drawn from them."""
    return pickle.dumps(Environment.vmas_random_state[1:])
