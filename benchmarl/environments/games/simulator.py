"""Saving, restoring and tracing a toy game."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.games.game import GameEnv
from benchmarl.environments.simulator import TensorSimulator, TraceableResets


class GameSimulator(TensorSimulator):
    """A transformed `GameEnv`. Its state is the board, the rules and the random generator."""

    def objects(self) -> ObjectGraph:
        game = self.env.base_env
        return ObjectGraph([game.board, game.rules])

    def traceable_resets(self) -> TraceableResets:
        return _GameResets(self.env.base_env)

    def _get_extra_state(self) -> dict[str, Any]:
        # Only resets draw from the generator, so it is not an input of a traced step.
        return {**super()._get_extra_state(), "random": self.env.base_env.generator.get_state()}

    def _set_extra_state(self, state: dict[str, Any]) -> None:
        super()._set_extra_state(state)
        self.env.base_env.generator.set_state(state["random"].cpu())


class _GameResets(TraceableResets):
    """A game resets all boards and keeps those that go on, which can be traced as it is."""

    def __init__(self, game: GameEnv):
        self._game = game

    @property
    def may_end_early(self) -> bool:
        return False

    def guarded_objects(self) -> list[Any]:
        return [self._game]

    @contextlib.contextmanager
    def patch(self, tracer: Tracer | None) -> Iterator[None]:
        """Draw from the global generator, and record that it stands for the game's."""
        game, generator = self._game, self._game.generator
        if tracer is not None:
            tracer.recorder.stream, game.generator = generator, None  # type: ignore[assignment]
        try:
            yield
        finally:
            game.generator = generator
