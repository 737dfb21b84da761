"""A model's inputs by kind: vectors [F], sets [S, F] and images [H, W, C]."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from benchmarl.errors import ConfigError
from benchmarl.models.common import Model

# A kind is a number of dimensions. A single number counts as a vector.
VECTOR, SET, IMAGE = 1, 2, 3
_KINDS = {VECTOR: "a vector [F]", SET: "a set [S, F]", IMAGE: "an image [H, W, C]"}
_READERS = {VECTOR: "Mlp", SET: "Deepsets", IMAGE: "Cnn"}


class Part(NamedTuple):
    """Leaves that are concatenated on their last dimension. `shape` is one agent's."""

    leaves: dict[NestedKey, tuple[int, ...]]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, leaves: dict[NestedKey, tuple[int, ...]]) -> Part:
        shapes = [shape or (1,) for shape in leaves.values()]
        return cls(leaves, (*shapes[0][:-1], sum(shape[-1] for shape in shapes)))

    @property
    def kind(self) -> int:
        return len(self.shape)

    def read(self, tensordict: TensorDictBase) -> Tensor:
        values = [
            tensordict[key] if shape else tensordict[key].unsqueeze(-1)
            for key, shape in self.leaves.items()
        ]
        joined = torch.cat(values, dim=-1) if len(values) > 1 else values[0]
        return joined.to(torch.get_default_dtype())


class Joined(nn.Module):
    """Gives each input to its encoder, and their features side by side to `head`."""

    def __init__(self, encoders: Iterable[nn.Module], head: nn.Module):
        super().__init__()
        self.encoders = nn.ModuleList(encoders)
        self.head = head

    def forward(self, *inputs: Tensor) -> Tensor:
        features = [encode(x) for encode, x in zip(self.encoders, inputs, strict=True)]
        return self.head(torch.cat(features, dim=-1))


def leaf_shapes(model: Model) -> dict[NestedKey, tuple[int, ...]]:
    """Each input's shape, less the agent dimension."""
    shapes = {key: tuple(spec.shape) for key, spec in model.input_spec.items(True, True)}
    if not model.input_has_agent_dim:
        return shapes
    for key, shape in shapes.items():
        if shape[:1] != (model.n_agents,):
            raise ConfigError(
                f"The {model.role}'s input {key} has shape {list(shape)}, but must begin with "
                f"the number of agents, {model.n_agents}. Correct the task's spec."
            )
    return {key: shape[1:] for key, shape in shapes.items()}


def parts_of(model: Model, kind: int, *, required: bool) -> list[Part]:
    """The inputs of `kind`, a part for each size, and then the vectors. Others are refused."""
    by_size: dict[tuple[int, ...], dict[NestedKey, tuple[int, ...]]] = {}
    for key, shape in leaf_shapes(model).items():
        if len(shape) > VECTOR and len(shape) != kind:
            raise unsuitable(model, f"cannot read {key}, which is not {_KINDS[kind]}")
        by_size.setdefault(shape[:-1], {})[key] = shape
    parts = sorted(map(Part.of, by_size.values()), key=lambda part: -part.kind)
    if required and not any(part.kind == kind for part in parts):
        raise unsuitable(model, f"needs {_KINDS[kind]}")
    return parts


def unsuitable(model: Model, fault: str, remedies: Sequence[str] = ()) -> ConfigError:
    """An error that lists the inputs, and names the model that reads them."""
    shapes = leaf_shapes(model)
    kinds = {len(shape) for shape in shapes.values()} - {0, VECTOR} or {VECTOR}
    reader = _READERS.get(kinds.pop()) if len(kinds) == 1 else None
    if reader == "Deepsets" and any(str(key[-1]).endswith("_mask") for key in shapes):
        reader = "Transformer"  # It alone skips padding.
    if reader is not None and reader != type(model).__name__:
        group = "model@critic_model" if model.is_critic else "model"
        remedies = [f"Use {reader}Config ({group}=layers/{reader.lower()}).", *remedies]
    listed = ", ".join(f"{key} of shape {list(shape)}" for key, shape in shapes.items())
    return ConfigError(
        f"The {model.role} {type(model).__name__} {fault}. "
        f"{'An agent gives it' if model.input_has_agent_dim else 'It is given'} {listed}. "
        + (
            " ".join(remedies)
            or "No built-in model reads these: reshape them in the task's get_env_transforms."
        )
    )
