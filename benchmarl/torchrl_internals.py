"""The private names of TorchRL that this package relies on, gathered in one place.

A new version of TorchRL may rename any of them without notice. `test/test_torchrl_internals.py`
checks each one, so that an upgrade fails there and not silently in the middle of a run.

Methods that TorchRL documents for subclasses, such as an environment's `_step` and `_reset`, may
be implemented anywhere. Only reaching into another object goes through this file.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase
    from torch import Tensor
    from torchrl.data import ReplayBuffer, RoundRobinWriter, Sampler, TensorStorage
    from torchrl.envs import EnvBase, Transform
    from torchrl.objectives.utils import TargetNetUpdater

    EnvMethod = Callable[..., TensorDictBase]

# The keys of `ReplayBuffer.state_dict()`.
BUFFER_STORAGE, BUFFER_SAMPLER, BUFFER_BATCH_SIZE = "_storage", "_sampler", "_batch_size"
# The keys of `TensorStorage.state_dict()`: the stored data, and the number of items in it.
STORAGE_DATA, STORAGE_LENGTH = "_storage", "_len"
# The attributes in which TorchRL's wrappers and serial environments hold the inner ones.
INNER_ENV_ATTRIBUTES = ("_env", "_envs")
# The attributes that environments and transforms fill when a property is first read.
CACHE_ATTRIBUTES = ("_parent", "_container", "_cache")


def get_wrapped_env(wrapper: EnvBase) -> Any:
    """Return the simulator's own environment, such as the VMAS one inside a `VmasWrapper`."""
    return wrapper._env


def list_serial_envs(env: EnvBase) -> list[EnvBase]:
    """Return the sub-environments of a started `SerialEnv`. Any other environment has none."""
    return list(vars(env).get("_envs", ()))


def wrap_step(env: EnvBase, wrap: Callable[[EnvMethod], EnvMethod]) -> None:
    """Replace the `_step` of this one environment by `wrap(_step)`."""
    env._step = wrap(env._step)


def wrap_reset(env: EnvBase, wrap: Callable[[EnvMethod], EnvMethod]) -> None:
    """Replace the `_reset` of this one environment by `wrap(_reset)`."""
    env._reset = wrap(env._reset)


def wrap_set_seed(env: EnvBase, wrap: Callable[[Callable], Callable]) -> None:
    """Replace the `_set_seed` of this one environment by `wrap(_set_seed)`."""
    env._set_seed = wrap(env._set_seed)


@contextlib.contextmanager
def wrap_reset_temporarily(env: EnvBase, wrap: Callable[[EnvMethod], EnvMethod]) -> Iterator[None]:
    """Do as `wrap_reset` inside the context, and undo it afterwards."""
    own = vars(env).get("_reset")
    wrap_reset(env, wrap)
    try:
        yield
    finally:
        if own is None:
            del env._reset
        else:
            env._reset = own


@contextlib.contextmanager
def skip_needless_done_check(env: EnvBase) -> Iterator[None]:
    """Keep a reset from testing whether an episode is done at once, if `env` allows that anyway."""
    if not env._allow_done_after_reset or "_reset_check_done" in vars(env):
        yield
        return
    env._reset_check_done = lambda *_: None
    try:
        yield
    finally:
        del env._reset_check_done


def overrides_reset(env: EnvBase, base: type[EnvBase]) -> bool:
    """Return whether the class of `env` overrides the `_reset` of its base class `base`."""
    return type(env)._reset is not base._reset


def get_buffer_transform(buffer: ReplayBuffer) -> Transform | None:
    """Return the transform of a replay buffer, or None if a user's buffer has none."""
    return getattr(buffer, "_transform", None)


def has_own_generator(buffer: ReplayBuffer) -> bool:
    """Return whether a replay buffer samples with a generator other than the global one."""
    return buffer._rng is not None


def get_stored_data(storage: TensorStorage) -> TensorDictBase:
    """Return all of a storage's memory, filled or not, without the cost of making a view."""
    return storage._storage


def set_stored_length(buffer: ReplayBuffer, length: int) -> None:
    """Make the first `length` items of its memory all that has been written to a buffer."""
    buffer._storage._len = buffer._writer._write_count = length
    buffer._writer._cursor = length % buffer._storage.max_size


def restart_sampler(sampler: Sampler) -> None:
    """Make a sampler forget its epoch, as emptying its buffer does."""
    sampler._empty()


def tracks_writes(buffer: ReplayBuffer) -> bool:
    """Return whether a write also has to reach another buffer, or a count for each slot."""
    writer = buffer._writer
    is_shared = len(buffer._storage._attached_entities) > 1
    return is_shared or writer._track_generations or writer._generation is not None


def advance_writer(writer: RoundRobinWriter, count: int, capacity: int) -> int:
    """Count `count` items as written, and return the index at which the first of them belongs."""
    first = writer._cursor
    writer._cursor = (first + count) % capacity
    writer._write_count += count
    return first


def get_unchecked_constructor(cls: type[TensorDict]) -> Callable[..., TensorDict]:
    """Return a constructor that checks nothing. With `nested=False`, it takes a dict as it is."""
    return cls._new_unsafe


def list_updated_tensors(updater: TargetNetUpdater) -> list[Tensor]:
    """Return the parameters that a target updater reads, and the targets that it writes."""
    return [*updater._sources.values(True, True), *updater._targets.values(True, True)]


def get_step_methods(updater: TargetNetUpdater) -> list[Callable]:
    """Return the methods in which a target updater does its work."""
    return [updater.step, updater._step]
