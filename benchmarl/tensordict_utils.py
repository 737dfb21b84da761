"""Converting between TensorDicts and flat dicts of tensors, which are cheaper in inner loops."""

from __future__ import annotations

from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.envs import EnvBase

FlatTensors = dict[NestedKey, torch.Tensor]


class Minibatch(NamedTuple):
    """The samples of `data` at the indices `rows`, not gathered yet.

    Gathering is put off so that a compiled update can copy only the entries that it reads.
    """

    data: TensorDictBase
    rows: torch.Tensor

    def gather(self) -> TensorDictBase:
        return self.data[self.rows]


class Column(NamedTuple):
    """Says where one entry of each stored item is, so that compiled code can gather it."""

    source: torch.Tensor | None  # Item `i` has row `i`. None means that the entry is `i` itself.
    # If this is given, an item's link is the row, and a link of `-1 - k` stands for `ends[k]`.
    ends: torch.Tensor | None = None


def flatten_tensors(data: TensorDictBase) -> FlatTensors:
    """Return the tensors of `data` by nested key, sorted so that insertion order is irrelevant."""
    return dict(sorted(data.items(True, True), key=lambda item: str(item[0])))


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


def replace_tensors(template: TensorDictBase, tensors: FlatTensors) -> TensorDictBase:
    """Return a shallow copy of `template` in which these entries are replaced."""
    data = template.copy()
    for key, tensor in tensors.items():
        data.set(key, tensor)
    return data
