"""Random number streams, and the one place where global generators are swapped.

TorchRL, simulators and users' code all draw from the global generators of Python, NumPy and torch.
To give each part of a run its own stream, `swap_rng` loads that part's state into the global
generators while the part runs, and puts the previous state back afterwards.

Worker processes use this module, so it imports torch only inside the functions that need it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.random import mtrand


class RngState(Protocol):
    """Anything whose random state can be read and written, such as a `torch.Generator`."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> Any: ...


class swap_rng:
    """A context in which `generator` draws from `stream`. On exit its own state is put back.

    This is a class and not a generator function because compiled steps enter it for every draw.

    Args:
        generator: The generator that the code inside the context draws from.
        stream: Holds the state to draw from, and receives the advanced state on exit. Without
            one, `generator` keeps its current state, and what is drawn is undone on exit.
    """

    __slots__ = ("_generator", "_outer_state", "_stream")

    def __init__(self, generator: RngState, stream: RngState | None = None):
        self._generator, self._stream = generator, stream

    def __enter__(self) -> None:
        self._outer_state = self._generator.get_state()
        if self._stream is not None:
            try:
                self._generator.set_state(self._stream.get_state())
            except BaseException:  # A damaged state may have been loaded in part.
                self._generator.set_state(self._outer_state)
                raise

    def __exit__(self, *_: object) -> None:
        try:
            if self._stream is not None:
                self._stream.set_state(self._generator.get_state())
        finally:
            self._generator.set_state(self._outer_state)


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch.

    Args:
        seed: A number from 0 to 2**32 - 1.
    """
    import torch

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def local_seed() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, on every device, on exit.

    Use it as a context manager, `with local_seed():`, or as a decorator, `@local_seed()`.
    """
    with swap_rng(GlobalRngs()):
        yield


def load_generator_state(generator: Any, state: Any) -> None:
    """Set the state of a `torch.Generator`. The state of another kind of device seeds it."""
    if len(state) == len(generator.get_state()):
        generator.set_state(state)
    else:
        generator.manual_seed(derive_seed(0, state.numpy().tobytes()))


def derive_seed(seed: int, *role: object) -> int:
    """Return a 31-bit seed for one role, independent of other roles and of nearby seeds."""
    return int.from_bytes(hashlib.sha256(repr((seed, *role)).encode()).digest()[:4], "big") >> 1


def name_role(role: str, rank: int) -> str:
    """Return the name of a role of which each rank has its own. Rank 0's is a single process's."""
    return f"{role} on rank {rank}" if rank else role


def mix_seeds(*numbers: int) -> int:
    """Return a seed for a sub-environment. It has 30 bits, so that a simulator can add to it."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 2)


class RandomStream:
    """The random state of one role in a run, such as exploration or training.

    Args:
        seed: The run's seed.
        *role: Values that name the stream, and are hashed into its seed. Without any, the stream
            is the one that `seed_everything(seed)` starts.
    """

    def __init__(self, seed: int, *role: object):
        self._seed = derive_seed(seed, *role) if role else seed % 2**32
        with local_seed():
            seed_everything(self._seed)
            self._state = GlobalRngs().get_state()

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the global generators draw from this stream."""
        return swap_rng(GlobalRngs(), self)

    def get_state(self) -> dict[str, Any]:
        import torch

        # CUDA may have started since the stream was made, or have more GPUs than it was saved with.
        states = self._state.get("torch_cuda", [])
        generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        if unseeded := generators[len(states) :]:
            seeded = [torch.Generator(each.device).manual_seed(self._seed) for each in unseeded]
            self._state = self._state | {"torch_cuda": [*states, *(g.get_state() for g in seeded)]}
        return self._state

    def set_state(self, state: dict[str, Any]) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import torch

        # A generator that only one of the two machines has keeps its seeded state.
        self._state = {name: state.get(name, seeded) for name, seeded in self._state.items()}
        if "torch_cuda" in state and torch.cuda.is_available():
            # The user's code may draw on a GPU in a run that is on the CPU, and so start CUDA late.
            with contextlib.suppress(RuntimeError):  # It cannot start in some forked processes.
                torch.cuda.init()
                self._state["torch_cuda"] = state["torch_cuda"][: torch.cuda.device_count()]


class GlobalRngs:
    """The global generators on every device, with a state that a checkpoint can hold.

    The state is that of TorchRL's `GlobalRNGState`. For the CPU and CUDA, the same is read and
    written here in a fraction of the time.
    """

    def get_state(self) -> dict[str, Any]:
        import torch

        if not _uses_only_usual_rngs():
            return _make_torchrl_rngs().state_dict()
        key, *position = _get_numpy_state()
        state = {
            "python": random.getstate(),
            "torch_cpu": torch.default_generator.get_state(),
            "numpy": ("MT19937", torch.from_numpy(key), *position),
        }
        if on_gpus := _get_cuda_states():
            state["torch_cuda"] = on_gpus
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        import torch

        if not _uses_only_usual_rngs():
            _make_torchrl_rngs().load_state_dict(state)
            return
        _, key, *position = state["numpy"]
        random.setstate(state["python"])
        _set_numpy_state(key.numpy(), *position)
        torch.default_generator.set_state(state["torch_cpu"])
        _set_cuda_states(state.get("torch_cuda", ()))


def _get_cuda_states() -> list[Any]:
    """Return the state of each GPU's default generator, or none if CUDA has not started."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return []
    return [generator.get_state() for generator in cuda.default_generators]


def _set_cuda_states(states: Sequence[Any]) -> None:
    for index, state in enumerate(states):
        sys.modules["torch.cuda"].default_generators[index].set_state(state.cpu())


def _uses_only_usual_rngs() -> bool:
    """Return whether any accelerator is CUDA's, and NumPy has its default kind of generator."""
    is_twister = type(mtrand.get_bit_generator()) is np.random.MT19937
    return is_twister and _get_accelerator_type() in (None, "cuda")


@functools.cache
def _get_accelerator_type() -> str | None:
    """Return the kind of device that torch was built for. This initializes none."""
    import torch

    return getattr(torch.accelerator.current_accelerator(), "type", None)


def _make_torchrl_rngs() -> Any:
    from torchrl.checkpoint import GlobalRNGState

    return GlobalRNGState()


@functools.lru_cache(maxsize=1)  # The cache also keeps the generator, and so its memory, alive.
def _view_twister(generator: np.random.BitGenerator) -> np.ndarray:
    """Return the memory of a Mersenne Twister: the 624 words of its key, and its position."""
    address = generator.ctypes.state_address
    return np.ctypeslib.as_array((ctypes.c_uint32 * 625).from_address(address))


def _get_numpy_state() -> tuple[np.ndarray, int, int, float]:
    """Return `np.random.get_state()[1:]`, which NumPy itself copies slowly, number by number."""
    words = _view_twister(mtrand.get_bit_generator())
    key, position = words[:-1].astype(np.int64), int(words[-1])
    # NumPy makes normal numbers in pairs. If it holds a spare one, it returns that and stays put.
    normal = mtrand.standard_normal()
    state = (key, position, 1, normal) if words[-1] == position else (key, position, 0, 0.0)
    _set_numpy_state(*state)
    return state


def _set_numpy_state(key: np.ndarray, position: int, has_spare: int, spare: float) -> None:
    if has_spare:
        mtrand.set_state(("MT19937", key.tolist(), position, has_spare, spare))
        return
    generator = mtrand.get_bit_generator()
    mtrand.set_bit_generator(generator)  # This discards any spare normal number.
    words = _view_twister(generator)
    words[:-1], words[-1] = key, position


class CpuRngState(NamedTuple):
    """A state of `CpuRngs`. A generator whose entry is None is left as it is."""

    numpy: np.random.BitGenerator
    python: tuple[Any, ...] | None = None
    torch: Any = None
    cuda: Sequence[Any] = ()


class CpuRngs:
    """The global CPU generators, made quick to swap for each step of each sub-environment.

    NumPy's bit generator is exchanged as an object, so nothing is copied. A state is therefore no
    snapshot: it advances while it is installed. Torch takes part only if it is already imported.
    So do its CUDA generators, because `torch.manual_seed` in an environment seeds those too.

    Args:
        only_numpy: Leave out Python's and torch's generators, whose states are slow to copy.
    """

    def __init__(self, *, only_numpy: bool = False):
        self._only_numpy = only_numpy

    def make_state(self, seed: int) -> CpuRngState:
        """Return the state of newly seeded generators, without changing the global ones."""
        if self._only_numpy:
            return CpuRngState(np.random.MT19937(seed))
        torch = sys.modules.get("torch")
        torch_state = None if torch is None else torch.Generator().manual_seed(seed).get_state()
        return CpuRngState(np.random.MT19937(seed), random.Random(seed).getstate(), torch_state)

    def get_state(self) -> CpuRngState:
        if self._only_numpy:
            return CpuRngState(mtrand.get_bit_generator())
        torch = sys.modules.get("torch")
        torch_state = None if torch is None else torch.default_generator.get_state()
        return CpuRngState(
            mtrand.get_bit_generator(), random.getstate(), torch_state, _get_cuda_states()
        )

    def set_state(self, state: CpuRngState) -> None:
        mtrand.set_bit_generator(state.numpy)
        if state.python is not None:
            random.setstate(state.python)
        if state.torch is not None:
            sys.modules["torch"].default_generator.set_state(state.torch)
            _set_cuda_states(state.cuda)
