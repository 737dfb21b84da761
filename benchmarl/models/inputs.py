"""Sorting a model's inputs by kind: vectors [F], sets [S, F] and images [H, W, C]."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from benchmarl.errors import ConfigError, suggest_nearest
from benchmarl.models.common import Model

# An input's kind is its number of dimensions. A scalar counts as a vector.
VECTOR, SET, IMAGE = 1, 2, 3
_KIND_NAMES = {VECTOR: "a vector [F]", SET: "a set [S, F]", IMAGE: "an image [H, W, C]"}
_MODEL_FOR_KIND = {VECTOR: "Mlp", SET: "Deepsets", IMAGE: "Cnn"}


class InputGroup(NamedTuple):
    """Inputs that are concatenated on their last dimension.

    Attributes:
        leaves: The shape of each input for one agent, by its key.
        shape: The shape of their concatenation for one agent.
    """

    leaves: dict[NestedKey, tuple[int, ...]]
    shape: tuple[int, ...]

    @classmethod
    def from_shapes(cls, leaves: dict[NestedKey, tuple[int, ...]]) -> InputGroup:
        """Group inputs whose shapes differ in the last dimension only."""
        shapes = [shape or (1,) for shape in leaves.values()]
        return cls(leaves, (*shapes[0][:-1], sum(shape[-1] for shape in shapes)))

    @property
    def kind(self) -> int:
        """`VECTOR`, `SET` or `IMAGE`."""
        return len(self.shape)

    def read(self, tensordict: TensorDictBase) -> Tensor:
        """Return the concatenated inputs as floats, shaped [..., *shape]."""
        values = [
            tensordict[key] if shape else tensordict[key].unsqueeze(-1)
            for key, shape in self.leaves.items()
        ]
        joined = torch.cat(values, dim=-1) if len(values) > 1 else values[0]
        return joined.to(torch.get_default_dtype())


class MultiInputNetwork(nn.Module):
    """Passes each input through its own encoder, and the concatenated features through `head`."""

    def __init__(self, encoders: Iterable[nn.Module], head: nn.Module):
        super().__init__()
        self.encoders = nn.ModuleList(encoders)
        self.head = head

    def forward(self, *inputs: Tensor) -> Tensor:
        features = [encode(x) for encode, x in zip(self.encoders, inputs, strict=True)]
        return self.head(torch.cat(features, dim=-1))


def get_input_shapes(model: Model) -> dict[NestedKey, tuple[int, ...]]:
    """Return the shape of each of the model's inputs, without the agent dimension."""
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


def group_inputs(model: Model, kind: int, *, required: bool) -> list[InputGroup]:
    """Group the model's inputs: one group for each size of `kind`, and then one of all vectors.

    Raises:
        ConfigError: If an input is of another kind, or `kind` is `required` and none is of it.
    """
    by_size: dict[tuple[int, ...], dict[NestedKey, tuple[int, ...]]] = {}
    for key, shape in get_input_shapes(model).items():
        if len(shape) > VECTOR and len(shape) != kind:
            raise make_input_error(model, f"cannot read {key}, which is not {_KIND_NAMES[kind]}")
        by_size.setdefault(shape[:-1], {})[key] = shape
    groups = sorted(map(InputGroup.from_shapes, by_size.values()), key=lambda group: -group.kind)
    if required and not any(group.kind == kind for group in groups):
        raise make_input_error(model, f"needs {_KIND_NAMES[kind]}")
    return groups


def find_named_input(model: Model, field: str, name: str) -> InputGroup:
    """Return the input whose key ends in `name`, which is the value of the config's `field`.

    Raises:
        ConfigError: If there is no such input, or more than one.
    """
    shapes, problem = get_input_shapes(model), f"The {model.role}'s {field} is {name!r},"
    names = {key: key if isinstance(key, str) else str(key[-1]) for key in shapes}
    found = {key: shape for key, shape in shapes.items() if names[key] == name}
    if not found:
        raise ConfigError(
            f"{problem} but none of its inputs' keys ends in it. The task's observation must be a "
            "dictionary with such an entry. "
            + suggest_nearest(str(name), [known for known in names.values() if known[0] != "_"])
        )
    if len(found) > 1:
        raise ConfigError(
            f"{problem} the last name of several inputs: {list(found)}. Rename all but one."
        )
    return InputGroup.from_shapes(found)


def make_input_error(model: Model, problem: str, remedies: Sequence[str] = ()) -> ConfigError:
    """Build an error that states `problem`, lists the inputs, and names a model that reads them."""
    shapes = get_input_shapes(model)
    kinds = {len(shape) for shape in shapes.values()} - {0, VECTOR} or {VECTOR}
    suitable = _MODEL_FOR_KIND.get(kinds.pop()) if len(kinds) == 1 else None
    if suitable == "Deepsets" and any(str(key[-1]).endswith("_mask") for key in shapes):
        suitable = "Transformer"  # Only this model skips padding.
    if suitable is not None and suitable != type(model).__name__:
        override = "model@critic_model" if model.is_critic else "model"
        remedies = [f"Use {suitable}Config ({override}=layers/{suitable.lower()}).", *remedies]
    if not remedies:
        remedies = ["No built-in model reads these: reshape them in the task's get_env_transforms."]
    listed = ", ".join(f"{key} of shape {list(shape)}" for key, shape in shapes.items())
    inputs = "Each agent's inputs are" if model.input_has_agent_dim else "Its inputs are"
    return ConfigError(
        f"The {model.role} {type(model).__name__} {problem}. {inputs} {listed}. "
        + " ".join(remedies)
    )
