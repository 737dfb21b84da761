"""Noticing when traced code compares a stand-in with `is`, for which Python calls no method.

The operands of `is` lie on the interpreter's stack, which no hook can read. But the comparison
releases them, so an object was an operand exactly if its reference count drops in that instruction.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from benchmarl.compilation.trace.observer import enable_frame_hooks

# These libraries get only tensors from a simulator.
_UNRELATED_PACKAGES = ("numpy", "tensordict", "torch", "torchrl")


@dataclasses.dataclass
class Watched:
    """Objects that must not be compared, with the flag to set if one is."""

    objects: list[Any]
    is_misused: bool = False


class IdentityWatch:
    """Sets `is_misused` for each of `groups` that has an object which is an operand of `is`."""

    def __init__(self, groups: Sequence[Watched]):
        self._groups = groups

    def watch(self, frame: FrameType) -> None:
        """Follow a frame that is about to run, in addition to any hook that it has."""
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _UNRELATED_PACKAGES or not (offsets := _find_identity_tests(frame.f_code)):
            return
        inner, before = frame.f_trace, None

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal before
            if before is not None:
                for group, old, new in zip(self._groups, before, self._count(), strict=True):
                    group.is_misused |= old != new
            before = self._count() if event == "opcode" and frame.f_lasti in offsets else None
            if inner is not None and event != "opcode":
                inner(frame, event, argument)
            return on_event

        frame.f_trace_opcodes, frame.f_trace = True, on_event
        enable_frame_hooks()

    def _count(self) -> list[int]:
        return [sum(map(sys.getrefcount, group.objects)) for group in self._groups]


@functools.cache
def can_watch_identity_tests() -> bool:
    """Return whether this interpreter counts the references on its stack, as CPython 3.11 does."""

    def compare(a: object, b: object) -> bool:
        watch.watch(sys._getframe())
        return a is b

    groups = [Watched([object()]) for _ in range(2)]
    watch, hook = IdentityWatch(groups), sys.gettrace()
    try:
        sys.call_tracing(compare, (groups[0].objects[0], object()))
    finally:
        sys.settrace(hook)
    return [group.is_misused for group in groups] == [True, False]


@functools.lru_cache(maxsize=4096)
def _find_identity_tests(code: CodeType) -> set[int]:
    """Return the offsets of the `is` instructions that do not compare with a constant."""
    if dis.opmap["IS_OP"] not in code.co_code[::2]:
        return set()
    return {
        each.offset
        for previous, each in itertools.pairwise(dis.get_instructions(code))
        if each.opname == "IS_OP" and (previous.opname != "LOAD_CONST" or each.is_jump_target)
    }
