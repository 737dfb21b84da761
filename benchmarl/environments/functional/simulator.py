"""Saving, restoring and tracing a `FunctionalEnv`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.random_draws import load_device_stream, save_device_stream
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.functional.torchrl_env import FunctionalEnvWrapper
from benchmarl.environments.simulator import TensorSimulator, TraceableResets


class FunctionalSimulator(TensorSimulator):
    """A transformed `FunctionalEnvWrapper`, with its state, its rules and its random generator."""

    def objects(self) -> ObjectGraph:
        wrapper = self.env.base_env
        return ObjectGraph([wrapper.state, wrapper.rules])

    def traceable_resets(self) -> TraceableResets:
        return _FunctionalResets(self.env.base_env)

    @contextlib.contextmanager
    def patch_for_tracing(self, tracer: Tracer) -> Iterator[None]:
        """Record the environment's random draws as coming from its own generator."""
        wrapper = self.env.base_env
        wrapper.recorder = tracer.recorder
        try:
            yield
        finally:
            wrapper.recorder = None

    def _get_extra_state(self) -> dict[str, Any]:
        generator = self.env.base_env.generator
        random = {"random": generator.get_state(), **save_device_stream(generator)}
        return super()._get_extra_state() | random

    def _set_extra_state(self, state: dict[str, Any]) -> None:
        super()._set_extra_state(state)
        self.env.base_env.generator.set_state(state["random"].cpu())
        load_device_stream(self.env.base_env.generator, state)


class _FunctionalResets(TraceableResets):
    """A reset draws new states for all rows and keeps those that go on, so it traces as it is."""

    def __init__(self, wrapper: FunctionalEnvWrapper):
        self._wrapper = wrapper

    @property
    def may_end_early(self) -> bool:
        return self._wrapper.may_end_early

    def guarded_objects(self) -> list[Any]:
        return [self._wrapper]
