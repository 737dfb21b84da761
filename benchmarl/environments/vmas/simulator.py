"""Saving, restoring and tracing a VMAS environment, whatever its scenario."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDictBase
from torchrl.envs import Transform, TransformedEnv
from vmas.simulator.core import Entity, World
from vmas.simulator.environment import Environment

from benchmarl.compilation.objects import ObjectGraph
from benchmarl.compilation.recorder import Untraceable
from benchmarl.compilation.tracing import Tracer
from benchmarl.environments.simulator import TensorSimulator

# What rendering leaves on the environment.
_VIEWER = ("viewer", "text_lines", "headless", "visible_display")
_NOT_STATE = ("gym", "pyglet", "vmas.simulator.rendering")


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


class TimeLimitIsNoEnd(Transform):
    """TorchRL reports VMAS's time limit as a termination. With this, only the scenario's is."""

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        has_ended = self.parent.base_env._env.scenario.done().unsqueeze(-1)
        return next_tensordict.set("terminated", next_tensordict["terminated"] & has_ended)


class VmasSimulator(TensorSimulator):
    def __init__(self, env: TransformedEnv, randomness: VmasRandomness):
        super().__init__(env)
        self._vmas: Environment = env.base_env._env
        self._randomness = randomness

    def active(self) -> contextlib.AbstractContextManager:
        return self._randomness.active()

    def allow_gradients(self) -> None:
        self._vmas.grad_enabled = True

    def objects(self) -> ObjectGraph:
        world = self._vmas.world
        return ObjectGraph(
            [self._vmas, world, self._vmas.scenario, *world.entities],
            skip=_VIEWER,
            is_opaque=lambda cls: cls.__module__.startswith(_NOT_STATE),
        )

    def _outside_objects(self) -> dict[str, Any]:
        of_torch, (name, keys, *rest), of_python = self._randomness.state
        of_numpy = (name, torch.tensor(keys, dtype=torch.int64), *rest)
        return {**super()._outside_objects(), "random": (of_torch, of_numpy, of_python)}

    def _load_outside_objects(self, state: dict[str, Any]) -> None:
        super()._load_outside_objects(state)
        of_torch, (name, keys, *rest), of_python = state["random"]
        of_numpy = (name, keys.cpu().numpy().astype("uint32"), *rest)
        self._randomness.state[:] = of_torch.cpu(), of_numpy, of_python

    @contextlib.contextmanager
    def traced(self, tracer: Tracer) -> Iterator[None]:
        def randomness() -> Any:
            return len(tracer.recorder.draws), pickle.dumps(self._randomness.state[1:])

        def step(actions: Any) -> Any:
            before = randomness()
            result = plain_step(actions)
            if randomness() != before:  # A graph's draws would not come from VMAS's stream.
                raise Untraceable("the scenario draws random numbers in a step")
            return result

        plain_step = self._vmas.step
        with (
            _Contacts(self._vmas.world, tracer).patched(),
            mock.patch.object(self._vmas, "step", step),
        ):
            yield


class _Contacts:
    """VMAS skips a pair of bodies when they are close in no environment.

    A graph has to compute every pair. That alone would differ, because contacts reach a
    little further than the test, so the test is kept as a tensor and masks the pair's force.
    """

    def __init__(self, world: World, tracer: Tracer):
        if type(world).collides is not World.collides:
            raise Untraceable("the scenario's world has a collides() of its own")
        self._world = world
        self._tracer = tracer
        self._close: dict[frozenset[Entity], torch.Tensor] = {}
        self._stage = "scenario"

    def patched(self) -> contextlib.AbstractContextManager:
        self._add_forces = self._world.update_env_forces
        return mock.patch.multiple(
            self._world,
            collides=self._collides,
            update_env_forces=self._add_masked_forces,
            _apply_vectorized_enviornment_force=self._as_stage(
                "contacts", self._world._apply_vectorized_enviornment_force
            ),
            _vectorized_joint_constraints=self._as_stage(
                "joints", self._world._vectorized_joint_constraints
            ),
        )

    def _as_stage(self, stage: str, method: Any) -> Any:
        def staged(*args: Any) -> None:
            with mock.patch.object(self, "_stage", stage):
                method(*args)

        return staged

    def _collides(self, a: Entity, b: Entity) -> bool | torch.Tensor:
        with self._tracer.assuming_true() as tests:
            possible = World.collides(self._world, a, b)
        if len(tests) != int(possible):
            raise Untraceable("a collision filter branches on a tensor")
        if not possible:
            return False
        if self._stage == "scenario":
            return tests[0]  # The scenario's own `if` is then an `if` on a tensor.
        self._close[frozenset((a, b))] = tests[0]
        return True

    def _add_masked_forces(
        self, a: Entity, f_a: Any, t_a: Any, b: Entity, f_b: Any, t_b: Any
    ) -> None:
        if self._stage == "contacts":
            close = self._close[frozenset((a, b))]
            f_a, t_a, f_b, t_b = (
                torch.where(close, value, 0.0) if isinstance(value, torch.Tensor) else value
                for value in (f_a, t_a, f_b, t_b)
            )
        self._add_forces(a, f_a, t_a, b, f_b, t_b)
