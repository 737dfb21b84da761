"""Tracing VMAS's physics engine, and compiling it apart from the scenario."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.core import Entity, World

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.compiled_loop import CompiledLoop
from benchmarl.compilation.ir.graph import GraphBreak
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.vmas.internals import (
    ACTION_ATTRIBUTE,
    APPLY_CONTACT_FORCES,
    APPLY_JOINT_FORCES,
    NON_PHYSICS_ATTRIBUTES,
    override_attributes,
)
from benchmarl.provenance import cached_by_class, is_user_code
from benchmarl.tensordict_utils import FlatTensors

_is_user_class = cached_by_class(is_user_code)


class CompiledPhysics:
    """Compiles `World.step` alone, for a scenario whose own code has to run eagerly.

    Calling an instance returns a context in which the world's `step` is the compiled one. The
    other methods are what `CompiledLoop` needs from the thing that it steps.
    """

    def __init__(self, world: World, compiler: Compiler):
        self._world, self.batch_size = world, world.batch_dim
        self._loop = CompiledLoop(self, compiler)

        def compiled_step() -> None:
            self._pass_messages_on()
            if self._loop.run({}, 1) is None:
                with self._loop.replay_failed_step():
                    self.step({})

        # A bound method would be a new object each time, and the world would seem to have changed.
        self._compiled_step = compiled_step

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        if "step" in vars(self._world):  # The user has replaced it, and theirs has to run.
            yield
            return
        self._loop.begin()
        with override_attributes(self._world, step=self._compiled_step):
            yield

    def objects(self) -> ObjectGraph:
        world = self._world
        roots = [world, *world.entities]
        skip: dict[int, tuple[str, ...]] = {id(world): ("step",)}
        if self._has_usual_classes():
            for entity in world.entities:
                is_silent = getattr(entity, "silent", True)
                skip[id(entity)] = (*NON_PHYSICS_ATTRIBUTES, *[ACTION_ATTRIBUTE] * is_silent)
        return ObjectGraph(roots, skip=skip)

    def _has_usual_classes(self) -> bool:
        entities = self._world.entities
        return type(self._world) is World and not any(map(_is_user_class, map(type, entities)))

    def _pass_messages_on(self) -> None:
        """Make each action's message the agent's state, as the world's step is about to.

        A graph cannot make two attributes one tensor, but it can leave them so.
        """
        if self._world.dim_c > 0 and self._has_usual_classes():
            for agent in self._world.agents:
                if not agent.silent:
                    agent.state.c = agent.action.c

    def step(self, inputs: FlatTensors) -> tuple[FlatTensors, FlatTensors, Tensor]:
        """Step the world eagerly. All inputs and outputs are tensors of the world's objects."""
        type(self._world).step(self._world)
        return {}, {}, torch.zeros((), dtype=torch.bool, device=self._world.device)

    def reset_after_stop(self, inputs: FlatTensors) -> FlatTensors:
        return inputs

    def guarded_objects(self) -> tuple[list[Any], list[Any]]:
        return [], []

    def patch_for_tracing(self, tracer: Tracer) -> contextlib.AbstractContextManager:
        return TraceableContacts(self._world, tracer).patch_world()

    def rollback_on_exit(self) -> contextlib.AbstractContextManager:
        return self.objects().rollback_on_exit()


class TraceableContacts:
    """Replaces the data-dependent branch in VMAS's collision detection by a mask.

    VMAS skips a pair of bodies if they are close in no environment, whereas a graph has to compute
    every pair. That alone would change the result, because contact forces reach a little further
    than the closeness test. So the test is kept as a tensor, and masks the pair's forces.

    Raises:
        GraphBreak: If the world overrides `collides`.
    """

    def __init__(self, world: World, tracer: Tracer):
        if type(world).collides is not World.collides:
            raise GraphBreak("the scenario's world has a collides() of its own")
        self._world = world
        self._tracer = tracer
        self._add_forces = world.update_env_forces
        self._is_close: dict[frozenset[Entity], Tensor] = {}
        self._stage = "scenario"  # Whose code is running. The others are "contacts" and "joints".

    def patch_world(self) -> contextlib.AbstractContextManager:
        """Return a context in which the world's collisions can be traced."""
        stages = {APPLY_CONTACT_FORCES: "contacts", APPLY_JOINT_FORCES: "joints"}
        return override_attributes(
            self._world,
            collides=self._collides,
            update_env_forces=self._add_masked_forces,
            **{
                name: self._wrap_in_stage(getattr(self._world, name), stage)
                for name, stage in stages.items()
            },
        )

    def _wrap_in_stage(self, method: Callable[..., None], stage: str) -> Callable[..., None]:
        def call(*args: Any) -> None:
            with override_attributes(self, _stage=stage):
                method(*args)

        return call

    def _collides(self, a: Entity, b: Entity) -> bool | Tensor:
        # Each test in `World.collides` can only rule a collision out, so they combine with "and".
        with self._tracer.assume_true(World.collides.__code__) as tests:
            if not World.collides(self._world, a, b):
                return False
        is_close = functools.reduce(torch.logical_and, tests)
        if self._stage == "scenario":
            return is_close  # The tracer handles the scenario's `if` like any `if` on a tensor.
        self._is_close[frozenset((a, b))] = is_close
        return True

    def _add_masked_forces(
        self, a: Entity, f_a: Any, t_a: Any, b: Entity, f_b: Any, t_b: Any
    ) -> None:
        """Add the force `f` and the torque `t` on each body, unless it is a distant contact."""
        if self._stage == "contacts":
            is_close = self._is_close[frozenset((a, b))]
            f_a, t_a, f_b, t_b = (
                torch.where(is_close, value, 0.0) if isinstance(value, Tensor) else value
                for value in (f_a, t_a, f_b, t_b)
            )
        self._add_forces(a, f_a, t_a, b, f_b, t_b)
