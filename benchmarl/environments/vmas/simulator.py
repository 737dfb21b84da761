"""Saving, restoring and tracing a VMAS environment, whatever its scenario."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, Transform, TransformedEnv
from vmas.simulator.environment import Environment

from benchmarl.compilation.api import Compiler
from benchmarl.compilation.ir.graph import PythonStateChange
from benchmarl.compilation.trace.object_state import ObjectGraph
from benchmarl.compilation.trace.random_draws import (
    NoiseStream,
    draw_on_device_from,
    load_device_stream,
    make_device_stream,
    save_device_stream,
)
from benchmarl.compilation.trace.tracer import Tracer
from benchmarl.environments.simulator import TensorSimulator
from benchmarl.environments.vmas.internals import (
    SHARED_RNG_STATES,
    STATELESS_MODULES,
    VIEWER_ATTRIBUTES,
    override_attributes,
    snapshot_untraceable_rngs,
)
from benchmarl.environments.vmas.physics import CompiledPhysics, TraceableContacts
from benchmarl.environments.vmas.resets import VmasResets
from benchmarl.provenance import cached_by_class, is_user_code
from benchmarl.rng import swap_rng
from benchmarl.torchrl_internals import get_wrapped_env, wrap_reset, wrap_set_seed, wrap_step


class VmasSimulator(TensorSimulator):
    """A batch of VMAS environments. Its state is all that the world and the scenario hold.

    Args:
        env: A transformed `VmasWrapper`.
        rng: The random stream that was active while `env` was built.
    """

    def __init__(self, env: TransformedEnv, rng: VmasRng):
        super().__init__(env)
        self._vmas: Environment = get_wrapped_env(env.base_env)
        self._rng = rng

    def active(self) -> contextlib.AbstractContextManager:
        return self._rng.active()

    def traceable_resets(self) -> VmasResets:
        return VmasResets(self, self._rng)

    def repeat_draws(self) -> contextlib.AbstractContextManager:
        """Return a context after which the random stream is where it was before."""
        return swap_rng(_StateList(self._rng.states))

    def allow_gradients(self) -> None:
        self._vmas.grad_enabled = True

    def objects(self) -> ObjectGraph:
        world = self._vmas.world
        return ObjectGraph(
            [self._vmas, world, self._vmas.scenario, *world.entities],
            skip={id(self._vmas): VIEWER_ATTRIBUTES},
            is_opaque=_is_stateless,
        )

    def compiled_physics(self, compiler: Compiler) -> CompiledPhysics:
        return CompiledPhysics(self._vmas.world, compiler)

    def _get_extra_state(self) -> dict[str, Any]:
        torch_state, (algorithm, key, *position), python_state = self._rng.states
        # A checkpoint holds tensors, and no NumPy arrays.
        numpy_state = (algorithm, torch.tensor(key, dtype=torch.int64), *position)
        random = {"random": (torch_state, numpy_state, python_state)}
        return super()._get_extra_state() | random | save_device_stream(self._rng)

    def _set_extra_state(self, state: dict[str, Any]) -> None:
        super()._set_extra_state(state)
        torch_state, (algorithm, key, *position), python_state = state["random"]
        numpy_state = (algorithm, key.cpu().numpy().astype("uint32"), *position)
        self._rng.states[:] = torch_state.cpu(), numpy_state, python_state
        load_device_stream(self._rng, state)

    @contextlib.contextmanager
    def patch_for_tracing(self, tracer: Tracer) -> Iterator[None]:
        """Make contacts traceable, and record the step's random draws as coming from VMAS."""
        eager_step = self._vmas.step

        def step(actions: Any) -> Any:
            before = snapshot_untraceable_rngs()
            with override_attributes(tracer.recorder, stream=self._rng):
                result = eager_step(actions)
            if snapshot_untraceable_rngs() != before:
                raise PythonStateChange("the scenario draws from Python's or NumPy's random stream")
            return result

        with (
            TraceableContacts(self._vmas.world, tracer).patch_world(),
            override_attributes(self._vmas, step=step),
        ):
            yield


class VmasRng:
    """The random stream of one batch of environments.

    VMAS has one random state for the whole process, so evaluation would otherwise change what
    training draws. `get_state` and `set_state` cover only torch's generator, which is the one that
    a compiled step draws from.

    Attributes:
        states: The current states of torch's, NumPy's and Python's generators. While the stream is
            active, this is VMAS's own list.
        on_device: For environments on a GPU, the generator of their draws there.
    """

    def __init__(self) -> None:
        self._inactive = _StateList(list(SHARED_RNG_STATES))
        self.states = self._inactive.states
        self.on_device: NoiseStream | None = None

    def extend_to_device(self, wrapper: EnvBase) -> None:
        """Give environments on a GPU a generator there, since VMAS swaps only those of the CPU.

        It goes on from where building `wrapper` has left the GPU's default generator.
        """
        self.on_device = make_device_stream(get_wrapped_env(wrapper).device)
        if self.on_device is None:
            return
        self.on_device.set_state(torch.cuda.get_rng_state(self.on_device.device))

        def use_own_generator(method: Callable) -> Callable:
            def call(*args: Any, **kwargs: Any) -> Any:
                with draw_on_device_from(self):
                    return method(*args, **kwargs)

            return call

        for wrap in (wrap_step, wrap_reset, wrap_set_seed):
            wrap(wrapper, use_own_generator)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make VMAS draw from this stream inside the context, which may be nested."""
        if self.states is SHARED_RNG_STATES:
            yield
            return
        with swap_rng(_StateList(SHARED_RNG_STATES), self._inactive):
            self.states = SHARED_RNG_STATES
            try:
                yield
            finally:
                self.states = self._inactive.states

    def get_state(self) -> torch.Tensor:
        return self.states[0]

    def set_state(self, state: torch.Tensor) -> None:
        self.states[0] = state


class _StateList:
    """Lets `swap_rng` read and overwrite a list of generator states in place."""

    def __init__(self, states: list[Any]):
        self.states = states

    def get_state(self) -> list[Any]:
        return list(self.states)

    def set_state(self, states: list[Any]) -> None:
        self.states[:] = states


class TimeLimitAsTruncation(Transform):
    """Sets "terminated" only where the scenario is done, so that values bootstrap at a time limit.

    TorchRL's wrapper reports VMAS's time limit as a termination too.
    """

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        is_done = get_wrapped_env(self.parent.base_env).scenario.done().bool().unsqueeze(-1)
        return next_tensordict.set("terminated", next_tensordict["terminated"] & is_done)


@cached_by_class
def _is_stateless(cls: type) -> bool:
    # A user's module may also have a name that begins with "gym".
    return cls.__module__.startswith(STATELESS_MODULES) and not is_user_code(cls)
