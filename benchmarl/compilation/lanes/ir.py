"""The lane IR: scalar instructions that run on every lane, and calls to torch."""

from __future__ import annotations

import array
import dataclasses
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# An instruction's domain is the number of lanes that it runs on. This value stands for one lane
# per row of the batch.
BATCH = 0
# A load or store names a table with each lane's offset, or one of these two common patterns.
BROADCAST, CONTIGUOUS = -1, -2

TYPES = {torch.float32: "float32", torch.bool: "bool", torch.int32: "int32", torch.int64: "int64"}
# Registers hold floats, in which larger integers would round.
LARGEST_INTEGER = 2**24
_BOOLEAN_OPS = {"lt", "le", "eq", "ne", "load_bool"}


class BufferView(NamedTuple):
    """A strided view of a buffer, as `Tensor.as_strided` takes it."""

    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclasses.dataclass(slots=True)
class Instruction:
    """One node of the IR. Its number is its index in `LaneProgram.instructions`.

    `name` is an opcode of `machine.cpp`, or one of these:

    buffer    Declares memory. `detail` holds its size and dtype.
    result    Stands for one output of the dense layer that is its operand.
    call      Has torch run one operation of the graph.
    gather    Has torch copy scattered elements.
    fold      Loops over memory in each lane, on a GPU. See `threads.Fold`.
    """

    name: str
    operands: tuple[int, ...] = ()  # The numbers of the instructions whose results it reads.
    domain: int = BATCH
    detail: Any = None
    reads: tuple[int, ...] = ()  # The numbers of buffers, as in `writes`.
    writes: tuple[int, ...] = ()


class ScheduledInstruction(NamedTuple):
    """An instruction with the values that it reads and writes, ready for register allocation."""

    instruction: Instruction
    operands: Sequence[int]  # The numbers of the values that it reads.
    results: Sequence[int]  # The numbers of the values that it writes.


class LaneProgram:
    """A list of instructions in a valid execution order, with a method to emit each kind.

    Those methods return the instruction's number. They reuse an equal earlier instruction (common
    subexpression elimination) and drop identities such as `x * 1`.
    """

    def __init__(self, batch_size: int):
        self.batch_size = batch_size
        self.instructions: list[Instruction] = []
        # For each instruction, how many of its elements belong to each row of the batch, or 0.
        self.per_row = array.array("q")
        self.contents: dict[int, Tensor] = {}  # The values of the constant buffers.
        self.tables: list[int] = []
        self._tables: dict[bytes, int] = {}
        self._seen: dict[tuple, int] = {}
        self._booleans: set[int] = set()
        self.add(Instruction("numbers"))  # Reserves number 0, which ids use for constants.

    def lanes(self, domain: int) -> int:
        """Return the number of lanes in `domain`."""
        return domain or self.batch_size

    def add(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        self.per_row.append(instruction.domain == BATCH and instruction.name != "numbers")
        return len(self.instructions) - 1

    def add_buffer(self, size: int, dtype: torch.dtype, *, has_rows: bool = False) -> int:
        """Declare a buffer. `has_rows` says that its outermost dimension is the batch."""
        number = self.add(Instruction("buffer", detail=(size, dtype)))
        self.per_row[number] = (
            size // self.batch_size if has_rows and size % self.batch_size == 0 else 0
        )
        return number

    def add_constant_buffer(self, content: Tensor) -> int:
        number = self.add_buffer(content.numel(), content.dtype)
        self.contents[number] = content.flatten().clone()
        return number

    def dtype(self, buffer: int) -> torch.dtype:
        return self.instructions[buffer].detail[1]

    def add_table(self, offsets: np.ndarray) -> int:
        """Store a table of per-lane offsets, and return where it starts in `tables`."""
        key = offsets.tobytes()
        if key not in self._tables:
            self._tables[key] = len(self.tables)
            self.tables += offsets.tolist()
        return self._tables[key]

    def constant(self, value: float, domain: int) -> int:
        with np.errstate(over="ignore"):
            (bits,) = struct.unpack("i", np.float32(value).tobytes())
        number = self._add_unique("constant", (), domain, bits)
        if value in (0, 1):
            self._booleans.add(number)
        return number

    def load(self, buffer: int, offset: int, table: int, domain: int) -> int:
        dtype = self.dtype(buffer)
        number = self._add_unique(f"load_{TYPES[dtype]}", (), domain, (offset, table), (buffer,))
        return number if dtype.is_floating_point else self._require_exact(number)

    def store(self, value: int, buffer: int, offset: int, table: int) -> None:
        name, domain = f"store_{TYPES[self.dtype(buffer)]}", self.instructions[value].domain
        self.add(Instruction(name, (value,), domain, (offset, table), writes=(buffer,)))

    def compute(self, name: str, *operands: int) -> int:
        """Emit the arithmetic instruction `name`, unless it simplifies to an operand."""
        first = self.instructions[operands[0]]
        if name in _NEUTRAL:
            orders = (operands, operands[::-1]) if name in ("add", "mul") else (operands,)
            for kept, other in orders:
                if (
                    self.instructions[other].name == "constant"
                    and self.instructions[other].detail == _NEUTRAL[name]
                ):
                    return kept
        elif name == "where" and (first.name == "constant" or operands[1] == operands[2]):
            return operands[1 if first.detail else 2]
        number = self._add_unique(name, operands, first.domain)
        if name in ("mul", "max", "min", "where") and self._booleans.issuperset(operands):
            self._booleans.add(number)
        return number

    def to_bool(self, value: int) -> int:
        """Emit `value != 0`, unless the value is already known to be 0 or 1."""
        if value in self._booleans:
            return value
        return self.compute("ne", value, self.constant(0, self.instructions[value].domain))

    def to_integer(self, value: int) -> int:
        """Emit what makes a whole float behave like an integer.

        Registers hold floats, whose zero has a sign that `atan2` can see, so the sign is cleared.
        """
        return (
            value
            if value in self._booleans
            else self._require_exact(self.compute("unsigned_zero", value))
        )

    def _require_exact(self, value: int) -> int:
        """Emit a check that fails the call if `value` is too large to be an exact integer."""
        if value in self._booleans:
            return value
        limit = self.constant(LARGEST_INTEGER, self.instructions[value].domain)
        return self.compute("require", value, self.compute("lt", self.compute("abs", value), limit))

    def _add_unique(
        self,
        name: str,
        operands: tuple[int, ...],
        domain: int,
        detail: Any = None,
        reads: tuple[int, ...] = (),
    ) -> int:
        """Add an instruction unless an equal one exists, and return the number of either."""
        key = name, operands, domain, detail, reads
        number = self._seen.get(key)
        if number is None:
            number = self._seen[key] = self.add(Instruction(*key))
            if name in _BOOLEAN_OPS:
                self._booleans.add(number)
        return number


# The float32 bits of the second operand that leaves the first unchanged.
_ONE = 0x3F800000
_NEGATIVE_ZERO = -0x80000000  # Adding a positive zero is not neutral: it makes -0.0 positive.
_NEUTRAL = {"add": _NEGATIVE_ZERO, "sub": 0, "mul": _ONE, "div": _ONE}
