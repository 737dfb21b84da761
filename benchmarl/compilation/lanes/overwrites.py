"""Proving that a result can be written over an input, as an optimizer writes over a weight.

That is safe if one fused loop has all loads of the input and all stores of the result, if the loads
come first, and if no lane touches an element of another lane.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from benchmarl.compilation.lanes.ir import CONTIGUOUS, Instruction
from benchmarl.compilation.lanes.schedule import FusedLoop

# A buffer's accesses lie in this step, and the last load or the first store has this position.
Access = tuple[int, int]


def find_accesses(
    steps: Iterable[FusedLoop | Instruction], inputs: Sequence[int], outputs: Sequence[int]
) -> tuple[dict[int, Access], dict[int, Access]]:
    """Return the accesses of the inputs and of the outputs, by index, for `is_safe_to_overwrite`.

    A buffer that is accessed in several steps, or across lanes, is left out.
    """
    seen: dict[int, list[Access | None]] = collections.defaultdict(list)
    for number, step in enumerate(steps):
        if not isinstance(step, FusedLoop):
            for buffer in (*step.reads, *step.writes):
                seen[buffer].append(None)
            continue
        for position, (instruction, *_) in enumerate(step.instructions):
            for buffer in (*instruction.reads, *instruction.writes):
                is_own = _stays_in_its_lane(instruction, step.lanes)
                seen[buffer].append((number, position) if is_own else None)

    def summarize(buffers: Sequence[int], which: int) -> dict[int, Access]:
        accesses = {index: seen[buffer] for index, buffer in enumerate(buffers)}
        return {
            index: access
            for index, each in accesses.items()
            if len({other and other[0] for other in each}) == 1 and (access := each[which])
        }

    return summarize(inputs, -1), summarize(outputs, 0)


def is_safe_to_overwrite(last_load: Access | None, first_store: Access | None) -> bool:
    """Return whether an input and an output with these accesses may be the same memory."""
    if last_load is None or first_store is None:
        return False
    return last_load[0] == first_store[0] and last_load[1] < first_store[1]


def _stays_in_its_lane(instruction: Instruction, lanes: int) -> bool:
    """Return whether lane `i` touches only elements whose offsets are `i` modulo `lanes`."""
    if instruction.name not in ("load_float32", "store_float32"):
        return False
    offset, pattern = instruction.detail
    return lanes == 1 or (pattern == CONTIGUOUS and offset % lanes == 0)
