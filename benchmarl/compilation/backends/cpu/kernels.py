"""The callables that make up a bound CPU kernel."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from benchmarl.compilation.lanes.library import Library


@dataclass
class CpuKernel:
    """A sequence of steps. The call fails as soon as one of them returns False or raises."""

    steps: list[Callable[[], object]]
    addresses: Tensor  # Where each buffer is. The native steps read this in every call.
    inputs: dict[int, int]  # Maps the index of each input that is read to its buffer.
    outputs: list[int]  # The buffer of each result.
    alive: object  # Keeps alive the memory that the machine holds raw pointers to.

    def __call__(self) -> bool:
        try:
            return all(step() is not False for step in self.steps)
        except (IndexError, RuntimeError):  # The eager code runs next, and raises it again.
            return False


@dataclass
class LoopRange:
    """A step that runs the fused loops from `first` up to `end` on the vector machine."""

    library: Library
    header: ctypes.Array
    first: int
    end: int

    def __call__(self) -> bool:
        return self.library.run(self.header, self.first, self.end)


class NativeCall:
    """A step that calls a function of the native library, which takes a struct and returns a bool.

    Args:
        library: The native library.
        name: The name of the function.
        fields: The struct's fields, each of 64 bits. A tensor stands for its address.
        alive: Anything else whose memory the function uses.
    """

    def __init__(
        self, library: Library, name: str, fields: Sequence[Tensor | int], alive: object = None
    ):
        words = [field.data_ptr() if isinstance(field, Tensor) else field for field in fields]
        self.function = library.find_function(name)
        self.struct = (ctypes.c_int64 * len(words))(*words)
        self._alive = fields, alive

    def __call__(self) -> bool:
        return self.function(self.struct)
