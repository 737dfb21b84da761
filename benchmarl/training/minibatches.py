"""Sampling minibatches from one group's buffer: shuffled epochs, or draws from a replay buffer.

An update in Python takes one minibatch with `next`. Compiled updates gather their own, so they
`peek` at the indices of many, and then `advance` past those that they have used. Both ways draw the
same random numbers in the same order.
"""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_right
from torch import Tensor
from torchrl.data import (
    Composite,
    LazyTensorStorage,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
)

from benchmarl.algorithms import Algorithm
from benchmarl.compilation.runtime.noise import get_default_generator, save_streams
from benchmarl.data.replay.episodes import EpisodeSampler
from benchmarl.data.replay.storage import TransitionStorage
from benchmarl.rng import swap_rng
from benchmarl.tensordict_utils import Column, Minibatch, flatten_tensors, get_tensors
from benchmarl.torchrl_internals import get_stored_data, has_own_generator

# Uniform replay draws several minibatches at once, up to this many observation elements.
MAX_SAMPLED_ELEMENTS = 2**19
# `peek` draws no further once it has this many indices.
MAX_INDICES_AHEAD = 2**20

Normalize = Callable[[TensorDictBase], TensorDictBase]


class Upcoming(NamedTuple):
    """Consecutive minibatches of one size, which are not gathered yet."""

    # This is the same dict for as long as it describes the same memory.
    columns: dict[NestedKey, Column]
    rows: Tensor  # Shaped [minibatches, size].
    links: Tensor | None = None  # The rows of the columns that have `ends`, shaped like `rows`.


class Minibatches:
    """The endless minibatches of one iteration, from a buffer with any sampler and transforms.

    Args:
        buffer: The group's buffer, which holds the iteration's batch already.
        algorithm: The group's algorithm.
        normalize: Applies the group's normalizers to a replay sample, if it has any.
    """

    def __init__(self, buffer: ReplayBuffer, algorithm: Algorithm, normalize: Normalize | None):
        self._buffer, self._algorithm, self._normalize = buffer, algorithm, normalize

    def start_iteration(self) -> None:
        """Forget the position in the last batch. Call `start_round` next."""

    def start_round(self) -> None:
        """Forget what was read from the buffer, which the algorithm may change between rounds."""

    def __next__(self) -> Minibatch:
        buffer = self._buffer
        if self._algorithm.on_policy and not len(buffer.transform):
            rows, _ = buffer.sampler.sample(buffer.storage, buffer.batch_size)
            return Minibatch(buffer.storage[: len(buffer)], rows)
        sample = self._prepare(buffer.sample())
        return Minibatch(sample, torch.arange(len(sample)))

    def _prepare(self, sample: TensorDictBase) -> TensorDictBase:
        sample = sample.to(self._algorithm.experiment_config.train_device)
        if self._normalize is None or self._algorithm.on_policy:
            return sample
        return self._normalize(sample)


class PredictableMinibatches(Minibatches, abc.ABC):
    """Minibatches whose indices do not depend on the updates, and can be drawn ahead.

    The indices are drawn in blocks: an epoch, or several replay samples. Minibatches are numbered
    through the blocks, of which each has `_per_block`.
    """

    def __init__(self, buffer: ReplayBuffer, algorithm: Algorithm, normalize: Normalize | None):
        super().__init__(buffer, algorithm, normalize)
        self._columns: dict[NestedKey, Column] = {}
        self._sources: list[Tensor] = []  # They are kept so that their ids stay unique.
        self._places: list[tuple[int, int]] = []
        self._restart(per_block=1)

    def _restart(self, per_block: int) -> None:
        self._per_block, self._position = per_block, 0  # The position is in the first block.
        self._blocks: list[Tensor] = []
        # The random state before the blocks that `peek` may have to take back, and their start.
        self._before_peek: tuple[Callable[[], object], int] | None = None

    def peek(self, limit: int, *, may_draw_ahead: bool) -> Upcoming:
        """Return the next minibatch and as many after it as are known, `limit` at most.

        Call `advance` before anything else. Set `may_draw_ahead` only if nothing is drawn from the
        CPU's global generator until then.
        """
        self._draw_for(self._position)
        size, first = self._size, self._position
        n_whole, rest = divmod(len(self._blocks[0]), size)
        if first == n_whole:
            return self._locate(self._blocks[0][None, -rest:])
        end = first + min(limit, max(MAX_INDICES_AHEAD // size, 1))
        if rest or not self._spans_blocks():
            end = min(end, n_whole)
        if may_draw_ahead and self._count_blocks(end - 1) > len(self._blocks):
            self._before_peek = save_streams([torch.default_generator]), len(self._blocks)
            self._draw_for(end - 1)
        end = min(end, len(self._blocks) * self._per_block - self._lead)
        indices = self._blocks[0] if end <= n_whole else torch.cat(self._blocks)
        return self._locate(indices[first * size : end * size].view(-1, size))

    def advance(self, count: int) -> None:
        """Go past `count` minibatches, and leave the random state as `next` would have."""
        last = self._position + count - 1
        if self._before_peek is not None:
            (restore_rng, n_blocks), self._before_peek = self._before_peek, None
            if max(self._count_blocks(last), n_blocks) < len(self._blocks):
                restore_rng()
                del self._blocks[n_blocks:]
                self._draw_for(last)
        n_used, self._position = divmod(last + 1, self._per_block)
        del self._blocks[:n_used]

    @property
    def _size(self) -> int:
        """The number of items in a minibatch, unless it is an epoch's last."""
        return self._buffer.batch_size

    # A block is drawn this many minibatches before its first is taken.
    _lead = 0

    def _count_blocks(self, number: int) -> int:
        """Return how many blocks are drawn by the time that the minibatch `number` is taken."""
        return (number + self._lead) // self._per_block + 1

    def _draw_for(self, number: int) -> None:
        while len(self._blocks) < self._count_blocks(number):
            with _seed_from_cpu(getattr(self._buffer.storage, "device", "cpu")):
                self._blocks.append(self._draw_block())

    def _keep_columns(
        self, sources: list[Tensor], make: Callable[[], dict[NestedKey, Column]]
    ) -> dict[NestedKey, Column]:
        """Return `make()`, or its last result if `sources` are the same memory as then."""
        # A tensor's memory can move, as in `share_memory_`, and a routine holds its address.
        places = [(id(each), each.data_ptr()) for each in sources]
        if places != self._places:
            self._sources, self._places, self._columns = sources, places, make()
        return self._columns

    def _spans_blocks(self) -> bool:
        """Return whether `_locate` can take the indices of several blocks."""
        return True

    @abc.abstractmethod
    def _draw_block(self) -> Tensor:
        """Draw the indices of the next block."""

    @abc.abstractmethod
    def _locate(self, indices: Tensor) -> Upcoming:
        """Say where the items are, which begin at the current position."""


class Epochs(PredictableMinibatches):
    """Passes over an on-policy batch, each in a new order. A pass's last minibatch may be smaller.

    On a CPU, the numbers are those of TorchRL's `SamplerWithoutReplacement`, and so BenchMARL's.
    """

    _lead = 1

    def start_iteration(self) -> None:
        self._length = 0
        self._stored: TensorDictBase | None = None

    def start_round(self) -> None:
        self._stored, self._has_columns = None, False
        length, size = len(self._buffer.storage), self._size
        if length != self._length:  # Otherwise a round goes on with the last round's epoch.
            self._length = length
            self._restart(math.ceil(length / size))

    def __next__(self) -> Minibatch:
        if self._stored is None:
            self._stored = self._buffer.storage[: self._length]
        self._draw_for(self._position)
        size = self._size
        rows = self._blocks[0][self._position * size :][:size]
        self.advance(1)
        return Minibatch(self._stored, rows)

    def _draw_block(self) -> Tensor:
        return torch.randperm(self._length, device=self._buffer.storage.device)

    def _locate(self, indices: Tensor) -> Upcoming:
        if not self._has_columns:
            stored, self._has_columns = get_stored_data(self._buffer.storage), True
            self._keep_columns([*get_tensors(stored).values()], lambda: _list_columns(stored))
        return Upcoming(self._columns, indices)


class WholeBatch(Epochs):
    """Epochs over a batch of whole episodes, each of which is one minibatch."""

    _lead = 0

    @property
    def _size(self) -> int:
        return len(self._buffer.storage)

    def _draw_block(self) -> Tensor:
        return torch.arange(self._length, device=self._buffer.storage.device)


class EpisodeReplay(Minibatches):
    """Samples of whole episodes: frames, or rows of episodes if a model is recurrent."""

    def __init__(
        self, group: str, buffer: ReplayBuffer, algorithm: Algorithm, normalize: Normalize | None
    ):
        super().__init__(buffer, algorithm, normalize)
        self._group = group

    def __next__(self) -> Minibatch:
        buffer, sampler = self._buffer, self._buffer.sampler
        shape = (-1, sampler.layout.max_steps) if sampler.in_rows else (-1,)
        if len(buffer.transform):
            sample = buffer.sample().reshape(shape)
        else:  # This gives the same in half the time.
            indices, info = sampler.sample(buffer.storage, buffer.batch_size)
            sample = buffer.storage.get(indices.view(shape))
            for key, value in {**info, "index": indices}.items():
                sample.set(key, value.view(shape))
        self._algorithm.add_loss_mask(self._group, sample)
        return Minibatch(self._prepare(sample), torch.arange(len(sample)))


class UniformReplay(PredictableMinibatches):
    """Samples with replacement. Several are read at once, since each read has a fixed cost."""

    def __init__(
        self, group: str, buffer: ReplayBuffer, algorithm: Algorithm, normalize: Normalize | None
    ):
        super().__init__(buffer, algorithm, normalize)
        specs = algorithm.observation_spec[group], algorithm.state_spec or Composite()
        leaves = (leaf for spec in specs for leaf in spec.values(True, True))
        self._observation_size = sum(leaf.shape.numel() for leaf in leaves)

    def start_round(self) -> None:
        config = self._algorithm.experiment_config
        n_elements = self._observation_size * config.train_minibatch_size(False)
        count = MAX_SAMPLED_ELEMENTS // n_elements
        self._restart(max(min(count, config.updates_per_iteration(False)), 1))
        self._sample: tuple[Tensor, TensorDictBase] | None = None

    def __next__(self) -> Minibatch:
        self._draw_for(self._position)
        size = self._buffer.batch_size
        minibatch = Minibatch(self._read_block(), torch.arange(size) + self._position * size)
        self.advance(1)
        return minibatch

    def _draw_block(self) -> Tensor:
        buffer = self._buffer
        return buffer.sampler.sample(buffer.storage, self._per_block * buffer.batch_size)[0]

    def _read_block(self) -> TensorDictBase:
        """Return the current block's items, normalized and on the training device."""
        index = self._blocks[0]
        if self._sample is None or self._sample[0] is not index:
            sample = self._buffer.storage.get(index)
            sample.set("index", expand_right(index, sample.shape).to(sample.device))
            self._sample = index, self._prepare(sample)
        return self._sample[1]

    def _spans_blocks(self) -> bool:
        storage = self._buffer.storage
        is_plain = type(storage) is TransitionStorage and storage.is_plain
        is_at_hand = storage.device.type == torch.device(self._algorithm.device).type
        return is_plain and self._normalize is None and is_at_hand

    def _locate(self, indices: Tensor) -> Upcoming:
        if self._spans_blocks():  # The items can be gathered straight from the storage.
            storage = self._buffer.storage
            columns = self._keep_columns(storage.list_tensors(), storage.list_columns)
            return Upcoming(columns, indices, storage.get_links(indices))
        sample = self._read_block()
        rows = torch.arange(indices.numel()).view_as(indices) + self._position * indices.shape[1]
        columns = self._keep_columns([*sample.values(True, True)], lambda: _list_columns(sample))
        return Upcoming(columns, rows)


def choose_minibatches(
    group: str,
    buffer: ReplayBuffer,
    algorithm: Algorithm,
    normalize: Normalize | None,
    last: Minibatches | None,
) -> Minibatches:
    """Return the kind of `Minibatches` that suits the buffer now. That is `last`, if it does."""
    sampler = buffer.sampler
    kind: type[Minibatches] = Minibatches
    if isinstance(sampler, EpisodeSampler):
        kind = EpisodeReplay
    elif not (len(buffer.transform) or has_own_generator(buffer)):
        if algorithm.on_policy and type(sampler) is SamplerWithoutReplacement:
            is_usual = sampler.shuffle and not sampler.drop_last
            if is_usual and type(buffer.storage) is LazyTensorStorage:
                kind = WholeBatch if algorithm.experiment_config.episodes.enabled else Epochs
        elif not algorithm.on_policy and type(sampler) is RandomSampler:
            kind = UniformReplay
    if last is not None and type(last) is kind:
        return last
    if issubclass(kind, UniformReplay | EpisodeReplay):
        return kind(group, buffer, algorithm, normalize)
    return kind(buffer, algorithm, normalize)


def _seed_from_cpu(device: torch.device | str) -> contextlib.AbstractContextManager:
    """Return a context in which a GPU draws from a seed that the CPU's generator gives.

    Indices then do not depend on what a loss draws on the GPU, and so can be drawn ahead of it.
    """
    if not str(device).startswith("cuda"):
        return contextlib.nullcontext()
    seeded = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
    return swap_rng(get_default_generator(torch.empty(0, device=device).device), seeded)


def _list_columns(data: TensorDictBase) -> dict[NestedKey, Column]:
    return {key: Column(tensor.detach()) for key, tensor in flatten_tensors(data).items()}
