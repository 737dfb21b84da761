"""A `Loop` on a GPU, which makes its resets without the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarl.compilation.runtime.keyed_noise import DeviceBackend, KeyedNoise
from benchmarl.compilation.runtime.loop import Loop, LoopWiring, Reset
from benchmarl.compilation.runtime.program import Backend, Program
from benchmarl.compilation.runtime.routine import (
    Action,
    Copy,
    IfAll,
    Run,
    StopIf,
    StopUnless,
    When,
    WriteRow,
)


def make_loop(backend: Backend, wiring: LoopWiring, *, is_reset: bool) -> Loop:
    """Return the kind of loop that suits the back end. A reset may be inserted into another."""
    if isinstance(backend, DeviceBackend):
        return DeviceLoop(backend, wiring, KeyedNoise.make(backend) if is_reset else None)
    return Loop(backend, wiring)


class _Records(NamedTuple):
    """What the device needs to make the resets of one run, and what it notes about them."""

    keys: Tensor  # A queue, whose first entry is the key of the next reset.
    spare_keys: Tensor
    was_made: Tensor  # Shaped [kinds of reset, steps].


class DeviceLoop(Loop):
    """A loop whose routine holds the graphs of the resets, each under a flag.

    A reset that has no valid graph when the run starts ends the run, and is left to the caller.
    """

    def __init__(self, backend: Backend, wiring: LoopWiring, noise: KeyedNoise | None):
        super().__init__(backend, wiring, noise)
        self._resets: Sequence[Reset | None] = ()
        self._programs: dict[Loop, Program] = {}  # Each reset, bound to this loop's arguments.
        self._records: _Records | None = None

    def _take_steps(self, storage: Tensor) -> tuple[int, bool, Tensor]:
        self._resets = self._select_resets()
        resets = [reset for reset in self._resets if reset is not None]
        if not resets:
            return super()._take_steps(storage)
        self._load_whole_state()
        records = self._get_records(len(storage))
        records.was_made.zero_()
        noise = next(filter(None, (_get_keyed_noise(reset.loop) for reset in resets)), None)
        if noise is not None:
            restore_rng = noise.save_rng()
            records.keys[: len(storage)].copy_(noise.draw_keys(len(storage)), non_blocking=True)
            restore_rng()

        outcome = super()._take_steps(storage)

        for _, kind in records.was_made.cpu().t().nonzero().tolist():
            reset = self._resets[kind]
            assert reset is not None
            reset.count_call()
            self._note_applied(reset.loop.wiring)
            if used := _get_keyed_noise(reset.loop):
                used.draw_keys(1)
        return outcome

    def _select_resets(self) -> list[Reset | None]:
        """Return the handler's resets, without those whose noise needs the host."""
        selected, key_streams = list[Reset | None](), None
        for reset in () if self._handler is None else self._handler.list_resets():
            if reset is not None and reset.loop.program.graph.random_inputs:
                noise = _get_keyed_noise(reset.loop)
                key_streams = key_streams or (noise and noise.streams)
                # The steps draw their own noise ahead, so they must not share the keys' stream.
                is_usable = noise and noise.streams == key_streams
                if not is_usable or not self.program.noise.streams.isdisjoint(key_streams or ()):
                    reset = None
            selected.append(reset)
        return selected

    def _get_records(self, n_steps: int) -> _Records:
        if self._records is None or self._records.was_made.shape[1] < n_steps:
            keys = self._should_stop.new_zeros(2, n_steps + 1, dtype=torch.int64)
            was_made = self._should_stop.new_zeros(len(self._resets), n_steps)
            self._records, self._destination = _Records(keys[0], keys[1], was_made), None
        return self._records

    def _identify_stop_actions(self) -> object:
        return [reset and reset.loop for reset in self._resets]

    def _make_stop_actions(self) -> list[Action]:
        if self._handler is None or not any(self._resets):
            return [StopIf(self._should_stop)]
        current = {reset.loop for reset in self._resets if reset}
        self._programs = {loop: each for loop, each in self._programs.items() if loop in current}
        branches = map(self._make_reset_actions, range(len(self._resets)))
        return [When(self._should_stop, [IfAll(self._handler.done, *branches)])]

    def _make_reset_actions(self, kind: int) -> list[Action]:
        if (reset := self._resets[kind]) is None:
            return [StopIf(self._should_stop)]
        assert self._records is not None
        (keys, spare_keys, was_made), own = self._records, reset.loop.program
        if reset.loop not in self._programs:
            self._programs[reset.loop] = Program(
                own.backend, self.program.arguments, noise=own.noise
            )
        program = self._programs[reset.loop]
        targets = [self.program.arguments[i] for i in reset.loop.wiring.changed]
        actions: list[Action] = [
            Run(program.kernel),
            StopUnless(program.guards),
            *map(Copy, targets, program.results),
            WriteRow(was_made[kind], self._should_stop),
        ]
        if (noise := _get_keyed_noise(reset.loop)) is None:
            return actions
        take_key = Copy(noise.key, keys[0]), Copy(spare_keys[:-1], keys[1:])
        return [*take_key, *noise.read_actions, *actions, Copy(keys, spare_keys)]


def _get_keyed_noise(loop: Loop) -> KeyedNoise | None:
    return noise if isinstance(noise := loop.program.noise, KeyedNoise) else None
