"""Converting between TensorDicts and flat dicts of tensors, which are cheaper in inner loops."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.utils import unravel_key
from torchrl.envs import EnvBase

from benchmarl.torchrl_internals import get_unchecked_constructor

FlatTensors = dict[NestedKey, torch.Tensor]

_make_tensordict = get_unchecked_constructor(TensorDict)


class Minibatch(NamedTuple):
    """The samples of `data` at the indices `rows`, not gathered yet.

    Gathering is put off so that a compiled update can copy only the entries that it reads.
    """

    data: TensorDictBase
    rows: torch.Tensor

    def gather(self) -> TensorDictBase:
        return self.data[move_rows(self.rows, self.data.device or self.rows.device)]


def move_rows(rows: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return indices on `device`. On the way to a GPU, the host does not wait for it."""
    return rows.to(device, non_blocking=rows.is_cpu)


class Column(NamedTuple):
    """Says where one entry of each stored item is, so that compiled code can gather it."""

    source: torch.Tensor | None  # Item `i` has row `i`. None means that the entry is `i` itself.
    # If this is given, an item's link is the row, and a link of `-1 - k` stands for `ends[k]`.
    ends: torch.Tensor | None = None


def get_tensors(data: TensorDictBase, path: tuple[str, ...] = ()) -> FlatTensors:
    """Return `dict(data.items(True, True))`, but faster. `path` is put before each key."""
    tensors: FlatTensors = {}
    for name, value in data.items():
        if isinstance(value, torch.Tensor):
            tensors[(*path, name) if path else name] = value
        elif type(value) is TensorDict:
            tensors |= get_tensors(value, (*path, name))
        else:  # TensorDict knows what counts as a leaf in a tensorclass or a lazy stack.
            return {unravel_key((*path, key)): leaf for key, leaf in data.items(True, True)}
    return tensors


def detach_if_needed(data: TensorDictBase) -> TensorDictBase:
    """Return `data` without its autograd graph. Few batches have one, and detaching is slow."""
    has_graph = any(map(operator.attrgetter("requires_grad"), get_tensors(data).values()))
    return data.detach() if has_graph else data


def copy_without(
    data: TensorDictBase, keys: Collection[NestedKey], path: tuple[str, ...] = ()
) -> TensorDictBase:
    """Return `data.exclude(*keys).copy()`, in one pass. `path` says where `data` is nested."""
    if type(data) is not TensorDict:
        whole = [(key,) if isinstance(key, str) else key for key in keys]
        below = [key for key in whole if key[: len(path)] == path]
        return data.exclude(*(key[len(path) :] for key in below)).copy()
    values = {
        name: value if isinstance(value, torch.Tensor) else copy_without(value, keys, (*path, name))
        for name, value in data.items()
        if ((*path, name) if path else name) not in keys
    }
    names = data.names
    return _make_tensordict(
        values, data.batch_size, data.device, names if any(names) else None, nested=False
    )


def take_frames(batch: TensorDictBase, indices: torch.Tensor) -> TensorDictBase:
    """Return `batch.reshape(-1)[indices]` for a batch shaped [rows, time], but faster."""
    indices = indices.to(batch.device or indices.device)
    flat, shape = indices.flatten(), indices.shape

    def take(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            frames = value.flatten(0, 1).index_select(0, flat)
            return frames if len(shape) == 1 else frames.view(shape + value.shape[2:])
        if type(value) is not TensorDict:
            return value.flatten(0, 1)[indices]
        values = {name: take(entry) for name, entry in value.items()}
        return _make_tensordict(values, shape + value.shape[2:], value.device, None, nested=False)

    return take(batch)


def flatten_tensors(data: TensorDictBase) -> FlatTensors:
    """Return the tensors of `data` by nested key, sorted so that insertion order is irrelevant."""
    tensors = get_tensors(data)
    return {key: tensors[key] for key in sorted(tensors, key=str)}


def unflatten_tensors(
    tensors: FlatTensors, env: EnvBase, steps: int | None = None, *, n_envs: int | None = None
) -> TensorDictBase:
    """Build a TensorDict of an environment's data. Each group gets its agent dimension.

    Args:
        tensors: The tensors by nested key.
        env: The environment whose specs give the groups' shapes.
        steps: The size of the time dimension, if the data has one.
        n_envs: The size of the first dimension, if it is not the number of environments in `env`.

    Returns:
        A TensorDict shaped [envs] or [envs, steps], which shares the tensors' memory.
    """
    shape = [*env.batch_size] if n_envs is None else [n_envs]
    shape += [] if steps is None else [steps]
    data = TensorDict(tensors, shape, device=env.device)
    spec = env.full_observation_spec
    nested = [key for key in spec.keys(True) if key not in spec.keys(True, True)]
    for parent in (data, data.get("next", None)):
        for key in nested:
            if parent is not None and parent.get(key, None) is not None:
                parent.get(key).batch_size = [*shape, *spec[key].shape[len(env.batch_size) :]]
    if steps is not None:
        data.names = [None] * len(env.batch_size) + ["time"]
    return data


class TensorDictBuilder:
    """Builds TensorDicts of the same form as `example`, many times as fast as the constructor."""

    def __init__(self, example: TensorDictBase):
        self._form = _describe_tensors(get_tensors(example))
        self._root = _describe_nesting(example, ())

    def fits(self, tensors: FlatTensors) -> bool:
        """Return whether `tensors` have the keys, shapes and devices of the example's."""
        return _describe_tensors(tensors) == self._form

    def build(self, tensors: FlatTensors, shape: torch.Size | None = None) -> TensorDictBase:
        """Return a TensorDict that holds `tensors`. It is not checked whether they fit.

        `shape` replaces the example's batch size, and has as many dimensions.
        """
        return _build_nested(self._root, tensors, shape)


class Unflattener:
    """Does `unflatten_tensors` for one step of `env`, quickly while the tensors keep their form."""

    def __init__(self, env: EnvBase):
        self._env = env
        self._builder: TensorDictBuilder | None = None

    def __call__(self, tensors: FlatTensors) -> TensorDictBase:
        if self._builder is None or not self._builder.fits(tensors):
            self._builder = TensorDictBuilder(unflatten_tensors(tensors, self._env))
        return self._builder.build(tensors)


class _Nesting(NamedTuple):
    """A TensorDict without its tensors. Each entry is the whole key of a tensor, or nested."""

    entries: dict[str, NestedKey | _Nesting]
    batch_size: torch.Size
    device: torch.device | None
    names: list[str | None]


def _describe_tensors(tensors: FlatTensors) -> dict[NestedKey, Any]:
    return {key: (tensor.shape, tensor.device) for key, tensor in tensors.items()}


def _describe_nesting(data: TensorDictBase, path: tuple[str, ...]) -> _Nesting:
    entries: dict[str, NestedKey | _Nesting] = {}
    for name, value in data.items():
        if isinstance(value, TensorDictBase):
            entries[name] = _describe_nesting(value, (*path, name))
        else:
            entries[name] = (*path, name) if path else name
    return _Nesting(entries, data.batch_size, data.device, data.names if any(data.names) else [])


def _build_nested(
    nesting: _Nesting, tensors: FlatTensors, shape: torch.Size | None
) -> TensorDictBase:
    entries, batch_size, device, names = nesting
    values = {
        name: _build_nested(each, tensors, shape) if isinstance(each, _Nesting) else tensors[each]
        for name, each in entries.items()
    }
    if shape is not None:
        batch_size = shape + batch_size[len(shape) :]
    return _make_tensordict(values, batch_size, device, names.copy() or None, nested=False)


def replace_tensors(template: TensorDictBase, tensors: FlatTensors) -> TensorDictBase:
    """Return a shallow copy of `template` in which these entries are replaced."""
    data = template.copy()
    for key, tensor in tensors.items():
        data.set(key, tensor)
    return data
