"""A transformer (Vaswani et al. 2017) over the entities that an agent sees, and over agents.

Relative positions enter each key and value, as in Shaw et al. 2018.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from benchmarl.configuration.fields import option
from benchmarl.errors import ConfigError
from benchmarl.models.common import AgentNetworks, Model, ModelConfig
from benchmarl.models.inputs import SET, VECTOR, InputGroup, get_input_shapes, make_input_error
from benchmarl.utils import key_as_tuple

POSITION, MASK = "pos", "mask"


class _EntityType(NamedTuple):
    """The inputs that describe `size` entities of one type, or the agent itself."""

    features: InputGroup | None
    position: NestedKey | None
    mask: NestedKey | None
    size: int


class Transformer(Model):
    """Attention over entities: each set [S, F] is a type of entity, and vectors describe the agent.

    For a set `x`, the optional input `x_mask` [S] is true for the entities that exist, and `x_pos`
    [S, D] has their positions. The agent's own position is `pos`. No weight depends on S or on the
    number of agents, so a trained model transfers to other numbers of them.

    The arguments are the fields of `TransformerConfig`, and those of `Model`.
    """

    def __init__(
        self,
        hidden_size: int,
        n_heads: int,
        n_layers: int,
        over_agents: bool,
        relative_positions: bool,
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        self._joins_agents = self.input_has_agent_dim and (self.centralised or over_agents)
        self._entity_types, self._position_size = self._find_entity_types(relative_positions)
        if len(self._entity_types) == 1 and not self._joins_agents:
            remedy = f"Set {self.role}.over_agents=true to let the agents attend to each other."
            remedies = [remedy] if self.input_has_agent_dim else []
            raise make_input_error(self, "needs a set [S, F]", remedies)
        self._agent_mask = self.agent_group, MASK
        if self._agent_mask not in self.in_keys:
            self.in_keys.append(self._agent_mask)

        def make_encoder(is_needed: bool) -> nn.Module | None:
            layers = (_Block(hidden_size, n_heads, self._position_size) for _ in range(n_layers))
            return nn.ModuleList(layers) if is_needed else None

        def make() -> nn.Module:
            sizes = [kind.features.shape[-1] if kind.features else 1 for kind in self._entity_types]
            return _EntityTransformer(
                nn.ModuleList(nn.Linear(size, hidden_size) for size in sizes),
                make_encoder(len(self._entity_types) > 1),
                make_encoder(self._joins_agents),
                nn.Sequential(
                    nn.LayerNorm(hidden_size),
                    nn.Linear(hidden_size, self.output_leaf_spec.shape[-1]),
                ),
                pools=self.centralised,
            ).to(self.device)

        self.transformer = AgentNetworks(
            make, n_agents=self.n_agents, share_params=self.share_params
        )

    def _find_entity_types(self, relative: bool) -> tuple[list[_EntityType], int]:
        """Sort the inputs into entity types, of which the agent itself is the first.

        Returns:
            The types, and the size of a position, which is 0 unless positions are `relative`.
        """
        shapes = get_input_shapes(self)
        paths = {key: key_as_tuple(key) for key in shapes}
        by_name = {".".join(map(str, path)): key for key, path in paths.items()}
        if too_deep := [key for key, shape in shapes.items() if len(shape) > SET]:
            raise make_input_error(self, f"cannot read {too_deep[0]}, which is not a set [S, F]")
        sets = [name for name, key in by_name.items() if len(shapes[key]) == SET]
        remaining, kinds = dict(shapes), []
        for name in sorted({n.removesuffix(f"_{POSITION}").removesuffix(f"_{MASK}") for n in sets}):
            own, position, mask = (
                by_name.get(name + end) for end in ("", f"_{POSITION}", f"_{MASK}")
            )
            found = {key: remaining.pop(key) for key in (own, position, mask) if key is not None}
            if len({shape[:1] for shape in found.values()}) > 1:
                raise make_input_error(self, f"needs the same number of entities in {list(found)}")
            seen = {key: found[key] for key in (own, None if relative else position) if key}
            count = next(iter(found.values()))[0]
            kinds.append(
                _EntityType(InputGroup.from_shapes(seen) if seen else None, position, mask, count)
            )
        position = next((key for key in remaining if paths[key][-1] == POSITION), None)
        seen = {
            k: s
            for k, s in remaining.items()
            if len(s) <= VECTOR and not (relative and k == position)
        }
        kinds.insert(
            0, _EntityType(InputGroup.from_shapes(seen) if seen else None, position, None, 1)
        )
        if not relative:
            return kinds, 0
        sizes = {shapes[kind.position][-1] if kind.position else None for kind in kinds}
        if None in sizes or len(sizes) > 1:
            raise make_input_error(
                self,
                f"has relative_positions, and so needs a vector {POSITION!r}, and beside each set "
                f"x an x_{POSITION} with positions of the same size",
                [f"Add them to the observation, or set {self.role}.relative_positions=false."],
            )
        return kinds, sizes.pop() or 0

    def _forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        rows = (*tensordict.shape, self.n_agents) if self.input_has_agent_dim else tensordict.shape
        ones = torch.ones(1, device=self.device)

        def by_entity(value: Tensor | None, kind: _EntityType) -> Tensor:
            """Reshape to [..., entities, features]. A missing input becomes ones."""
            value = ones.expand(*rows, kind.size) if value is None else value
            return value.reshape(*rows, kind.size, -1).to(ones.dtype)

        def concatenate(keys: list[NestedKey | None]) -> Tensor:
            """Concatenate one input of each type along the entities."""
            values = (None if key is None else tensordict[key] for key in keys)
            return torch.cat(list(map(by_entity, values, self._entity_types)), -2)

        features = [
            by_entity(k.features and k.features.read(tensordict), k) for k in self._entity_types
        ]
        exists = concatenate([kind.mask for kind in self._entity_types]) != 0
        positions = concatenate(
            [kind.position if self._position_size else None for kind in self._entity_types]
        )
        present = tensordict.get(self._agent_mask, None) if self._joins_agents else None
        present = by_entity(present, self._entity_types[0]) != 0
        output = self.transformer(
            exists,
            positions,
            present,
            *features,
            has_agent_dim=self.input_has_agent_dim and not self._joins_agents,
            feature_dims=SET + self._joins_agents,
        )
        if self._joins_agents and not self.centralised:
            output = output.unflatten(-1, (self.n_agents, -1))
            if not self.share_params:  # Each agent's network has made an output for every agent.
                output = output.diagonal(dim1=-3, dim2=-2).transpose(-1, -2)
        return tensordict.set(self.out_key, output)


class _EntityTransformer(nn.Module):
    """Embeds the entities, attends over them and then over the agents, and applies `head`."""

    def __init__(
        self,
        embeddings: nn.ModuleList,
        over_entities: Any,
        over_agents: Any,
        head: nn.Module,
        *,
        pools: bool,
    ):
        super().__init__()
        self.embeddings, self.head, self.pools = embeddings, head, pools
        self.over_entities, self.over_agents = over_entities, over_agents

    def forward(
        self, exists: Tensor, positions: Tensor, present: Tensor, *features: Tensor
    ) -> Tensor:
        """Take inputs [rows, entities, F] or, with `over_agents`, [rows, agents, entities, F]."""
        masks = exists.split([part.shape[-2] for part in features], -2)
        # Padding may hold anything, even NaN.
        parts = zip(self.embeddings, features, masks, strict=True)
        tokens = torch.cat([embed(torch.where(mask, x, 0)) for embed, x, mask in parts], -2)
        positions = torch.where(exists, positions, 0)
        for number, layer in enumerate(self.over_entities or (), start=1):
            is_last = number == len(self.over_entities)  # After it, only the agent's token is used.
            tokens = layer(tokens, positions, exists, 1 if is_last else None)
        tokens = tokens[..., 0, :]
        if self.over_agents is None:
            return self.head(tokens)
        present = present[..., 0, :]
        for layer in self.over_agents:
            tokens = layer(tokens, positions[..., 0, :], present, None)
        if self.pools:
            return self.head((tokens * present).sum(-2) / present.sum(-2).clamp(min=1))
        return self.head(tokens).flatten(-2)


class _Block(nn.Module):
    """A pre-norm transformer block: attention and an MLP, each with a residual connection."""

    def __init__(self, size: int, n_heads: int, position_size: int):
        super().__init__()
        self.n_heads = n_heads
        self.norm = nn.LayerNorm(size)
        self.query, self.key_and_value = nn.Linear(size, size), nn.Linear(size, 2 * size)
        self.out = nn.Linear(size, size)
        self.mlp = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size)
        )
        self.offsets = None
        if position_size:
            layers = nn.Linear(position_size + 1, size), nn.ReLU(), nn.Linear(size, 2 * size)
            self.offsets = nn.Sequential(*layers)

    def forward(
        self, tokens: Tensor, positions: Tensor, exists: Tensor, n_queries: int | None
    ) -> Tensor:
        """Let the first `n_queries` tokens, or all if it is None, attend to all that exist.

        Keys and values are computed for each pair, shaped [..., query, key, F], because they may
        depend on the pair's relative position.
        """
        normed = self.norm(tokens)
        queries = self.query(normed[..., :n_queries, :]).unsqueeze(-2)
        pairs = self.key_and_value(normed).unsqueeze(-3)
        if self.offsets is not None:
            offsets = positions.unsqueeze(-3) - positions[..., :n_queries, :].unsqueeze(-2)
            distances = (offsets.square().sum(-1, keepdim=True) + 1e-12).sqrt()
            pairs = pairs + self.offsets(torch.cat([offsets, distances], -1))
        queries, keys, values = (
            x.unflatten(-1, (self.n_heads, -1)) for x in (queries, *pairs.chunk(2, -1))
        )
        scores = (queries * keys).sum(-1) / keys.shape[-1] ** 0.5
        weights = torch.where(exists.unsqueeze(-3), scores, -1e9).softmax(-2)
        tokens = tokens[..., :n_queries, :] + self.out(
            (weights.unsqueeze(-1) * values).sum(-3).flatten(-2)
        )
        return tokens + self.mlp(tokens)


@dataclass
class TransformerConfig(ModelConfig):
    """The config of `Transformer` (`model=layers/transformer`)."""

    hidden_size: int = option(64, "Embedding size of each entity's token.", at_least=1)
    n_heads: int = option(4, "Number of attention heads. It must divide hidden_size.", at_least=1)
    n_layers: int = option(
        2, "Number of blocks over the entities, and also over the agents.", at_least=1
    )
    over_agents: bool = option(
        False, "Let agents attend to each other. In a centralized critic they always do."
    )
    relative_positions: bool = option(
        False, "Use the inputs pos and <set>_pos only as relative positions between entities."
    )

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if self.hidden_size % self.n_heads:
            raise ConfigError(
                f"{where}.n_heads is {self.n_heads}, which does not divide hidden_size, "
                f"{self.hidden_size}. Make hidden_size a multiple of n_heads."
            )

    @staticmethod
    def associated_class() -> type[Model]:
        return Transformer

    @property
    def needs_agent_dim(self) -> bool:
        return True

    @property
    def joins_agents(self) -> bool:
        return self.over_agents

    @property
    def geometry_keys(self) -> tuple[str, ...]:
        if self.relative_positions:
            return f"*_{MASK}", POSITION, f"*_{POSITION}"
        return (f"*_{MASK}",)
