"""Placing a plan's temporary buffers in one block of memory, which they take turns to use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from benchmarl.compilation.lanes.ir import Instruction
from benchmarl.compilation.lanes.schedule import FusedLoop

# A cache line, which is also the widest vector.
ALIGNMENT = 64


def find_lifetimes(steps: Iterable[FusedLoop | Instruction]) -> dict[int, range]:
    """Return for each buffer the steps from the first that uses it to the last."""
    lifetimes: dict[int, range] = {}
    for now, step in enumerate(steps):
        instructions = (
            [each.instruction for each in step.instructions]
            if isinstance(step, FusedLoop)
            else [step]
        )
        for buffer in {b for each in instructions for b in (*each.reads, *each.writes)}:
            lifetimes[buffer] = range(lifetimes.get(buffer, range(now, now)).start, now + 1)
    return lifetimes


def place_buffers(sizes: Mapping[int, int], lifetimes: Mapping[int, range]) -> dict[int, range]:
    """Return the bytes of each buffer. Buffers overlap only if no step needs both.

    The largest is placed first, and each goes into the first gap that fits.
    """
    places: dict[int, range] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        mine, start = lifetimes[buffer], 0
        taken = (
            (place.start, place.stop)
            for other, place in places.items()
            if lifetimes[other].start < mine.stop and mine.start < lifetimes[other].stop
        )
        for first, end in sorted(taken):
            if start + sizes[buffer] <= first:
                break
            start = max(start, -(-end // ALIGNMENT) * ALIGNMENT)
        places[buffer] = range(start, start + sizes[buffer])
    return places
