"""A graph neural network: one torch_geometric convolution on a graph whose nodes are agents."""

import inspect
import pkgutil
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from benchmarl.configuration.fields import check_value, option
from benchmarl.errors import ConfigError, require
from benchmarl.models.common import AgentNetworks, Model, ModelConfig
from benchmarl.models.edges import TOPOLOGIES, Topology, compute_edge_features
from benchmarl.models.inputs import (
    VECTOR,
    InputGroup,
    find_named_input,
    get_input_shapes,
    group_inputs,
    make_input_error,
)
from benchmarl.utils import eval_mode

# The default is a dotted path, since torch_geometric is optional and slow to import.
_GRAPH_CONV = "torch_geometric.nn.conv.GraphConv"


class Gnn(Model):
    """One round of message passing: an agent's output depends on its input and its neighbors'.

    A centralized GNN takes the mean over the agents. Without shared weights, each agent runs its
    own convolution on the whole graph. If `gnn_class` takes `edge_dim`, the edges carry relative
    position, distance and relative velocity.

    The arguments are the fields of `GnnConfig`, and those of `Model`.
    """

    def __init__(
        self,
        topology: str,
        self_loops: bool,
        gnn_class: type[nn.Module],
        gnn_kwargs: dict[str, Any] | None = None,
        position_key: str | None = None,
        pos_features: int = 0,
        velocity_key: str | None = None,
        vel_features: int = 0,
        exclude_pos_from_node_features: bool = False,
        edge_radius: float | None = None,
        k_nearest: int | None = None,
        **kwargs: Any,
    ):
        super().__init__(**kwargs)
        topology = check_value(f"{self.role}.topology", topology, str, {"choices": TOPOLOGIES})
        self._topology = Topology(topology, self_loops, edge_radius, k_nearest)
        self._position = self._find_input(
            "position_key", position_key, "pos_features", pos_features
        )
        self._velocity = self._find_input(
            "velocity_key", velocity_key, "vel_features", vel_features
        )
        self._check_topology()

        excluded = {}
        if self._position and exclude_pos_from_node_features:
            excluded = self._position.leaves
        leaves = {k: shape for k, shape in get_input_shapes(self).items() if k not in excluded}
        self._nodes = InputGroup.from_shapes(leaves or excluded)
        self._has_blank_nodes = not leaves  # All that the agents know is then in the edges.
        sizes = {
            "in_channels": self._nodes.shape[-1],
            "out_channels": self.output_leaf_spec.shape[-1],
        }
        edge_dim = self._position.shape[-1] + 1 if self._position else 0
        edge_dim += self._velocity.shape[-1] if self._velocity else 0
        if edge_dim and "edge_dim" in inspect.signature(gnn_class).parameters:
            sizes["edge_dim"] = edge_dim
        self._has_edge_features = "edge_dim" in sizes

        self.gnn = AgentNetworks(
            lambda: self._build_convolution(gnn_class, gnn_kwargs or {}, sizes),
            n_agents=self.n_agents,
            share_params=self.share_params,
        )

    def _perform_checks(self) -> None:
        super()._perform_checks()
        if not self.input_has_agent_dim:
            raise make_input_error(self, "needs an input for each agent, not a global state")
        group_inputs(self, VECTOR, required=True)

    def _find_input(
        self, field: str, name: str | None, size_field: str, size: int
    ) -> InputGroup | None:
        """Find the input whose key ends in `name`, and check it against the configured `size`."""
        owner = f"The {self.role}'s"
        if name is None:
            if size:
                raise ConfigError(
                    f"{owner} {size_field} is {size}, but it has no {field}. "
                    f"Set {field}, or {size_field}=0."
                )
            return None
        part = find_named_input(self, field, name)
        if size not in (0, part.shape[-1]):
            raise ConfigError(
                f"{owner} {size_field} is {size}, but its input {name!r} has {part.shape[-1]} "
                f"features. Set {size_field}={part.shape[-1]}."
            )
        return part

    def _check_topology(self) -> None:
        """Check that from_pos has what it needs, and warn of its options in other topologies."""
        topology, problem = self._topology, f"The {self.role}'s topology is from_pos, but it has no"
        if topology.name != "from_pos":
            if topology.radius or topology.k_nearest:
                warnings.warn(
                    f"{self.role}.edge_radius and k_nearest have no effect without "
                    "topology=from_pos.",
                    stacklevel=1,
                )
            return
        if self._position is None:
            raise ConfigError(f"{problem} position_key. Set it to the name of the position input.")
        if topology.radius is None and topology.k_nearest is None:
            raise ConfigError(f"{problem} rule for edges. Set edge_radius, k_nearest or both.")

    def _build_convolution(
        self, gnn_class: type[nn.Module], keywords: dict[str, Any], sizes: dict[str, int]
    ) -> nn.Module:
        """Build one convolution, and try it on a graph of two nodes."""
        owner = f"The {self.role}'s gnn_class {gnn_class.__name__}, with gnn_kwargs={keywords},"
        if keywords.get("cached"):
            raise ConfigError(f"{owner} would keep the first graph for all others. Remove cached.")
        for name, size in sizes.items():
            if keywords.get(name, size) != size:
                raise ConfigError(f"{owner} must have {name}={size}. Remove {name}.")
        pair = torch.zeros(2, sizes["in_channels"]), torch.tensor([[0, 1], [1, 0]])
        edge_kwargs = (
            {"edge_attr": torch.zeros(2, sizes["edge_dim"])} if "edge_dim" in sizes else {}
        )
        try:
            convolution = gnn_class(**{**keywords, **sizes})
            with torch.no_grad(), eval_mode(convolution):
                n_outputs = convolution(*pair, **edge_kwargs).shape[-1]
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise ConfigError(
                f"{owner} cannot be used: {error}. It must take in_channels, out_channels and "
                "gnn_kwargs, and then (x, edge_index), as torch_geometric.nn.GraphConv does."
            ) from error
        if n_outputs != sizes["out_channels"]:
            raise ConfigError(
                f"{owner} gives {n_outputs} features for out_channels={sizes['out_channels']}. "
                "With several heads, add concat=False to gnn_kwargs."
            )
        return convolution.to(self.device)

    def _forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        nodes = self._nodes.read(tensordict)
        if self._has_blank_nodes:
            nodes = torch.ones_like(nodes)
        graphs = _flatten_batch(nodes)
        positions, velocities = (
            None if part is None else _flatten_batch(part.read(tensordict))
            for part in (self._position, self._velocity)
        )
        edges = self._topology.build_edges(graphs, positions)
        edge_kwargs = {}
        if self._has_edge_features:
            edge_kwargs["edge_attr"] = compute_edge_features(edges, positions, velocities)

        outputs = [
            convolution(graphs.flatten(0, 1), edges, **edge_kwargs).unflatten(0, nodes.shape[:-1])
            for convolution in self.gnn.networks
        ]
        if self.centralised:
            outputs = [output.mean(dim=-2) for output in outputs]
        elif not self.share_params:
            outputs = [output[..., agent, :] for agent, output in enumerate(outputs)]
        output = outputs[0] if self.share_params else torch.stack(outputs, dim=-2)
        return tensordict.set(self.out_key, output)


def _flatten_batch(values: Tensor) -> Tensor:
    """Flatten the batch dimensions, to [n_graphs, n_agents, features]."""
    return values.reshape(-1, *values.shape[-2:])


@dataclass
class GnnConfig(ModelConfig):
    """The config of `Gnn` (`model=layers/gnn`)."""

    topology: str = option(
        "full",
        "Which agents are connected: full (all), empty (none), or from_pos (those that are near "
        "each other, by edge_radius or k_nearest).",
        choices=TOPOLOGIES,
    )
    self_loops: bool = option(False, "Give each agent an edge to itself.")
    gnn_class: type[nn.Module] = option(
        _GRAPH_CONV, "Class of the torch_geometric convolution.", subclass_of=nn.Module
    )
    gnn_kwargs: dict[str, Any] | None = option(None, "Keyword arguments of gnn_class.")
    position_key: str | None = option(
        None, "Name of the agent's position in a dictionary observation, such as pos."
    )
    pos_features: int = option(0, "Size of a position. 0 infers it from the task.", at_least=0)
    velocity_key: str | None = option(
        None, "Name of the agent's velocity in a dictionary observation, such as vel."
    )
    vel_features: int = option(0, "Size of a velocity. 0 infers it from the task.", at_least=0)
    exclude_pos_from_node_features: bool = option(
        False, "Use positions only for the edges, which makes the model translation-invariant."
    )
    edge_radius: float | None = option(
        None, "With topology=from_pos, the largest distance between connected agents.", at_least=0
    )
    k_nearest: int | None = option(
        None,
        "With topology=from_pos, connect each agent to at most this many nearest ones.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        require("torch_geometric", "The GNN model")
        if self.gnn_class == _GRAPH_CONV:
            self.gnn_class = pkgutil.resolve_name(_GRAPH_CONV)
            # The YAML spells out this class's own default. Another class keeps its own.
            if self.gnn_kwargs is None:
                self.gnn_kwargs = {"aggr": "add"}
        if self.exclude_pos_from_node_features is None:  # BenchMARL's default in Python.
            self.exclude_pos_from_node_features = False

    @staticmethod
    def associated_class() -> type[Model]:
        return Gnn

    @property
    def needs_agent_dim(self) -> bool:
        return True

    @property
    def joins_agents(self) -> bool:
        return self.topology != "empty"

    @property
    def geometry_keys(self) -> tuple[str, ...]:
        return tuple(key for key in (self.position_key, self.velocity_key) if key is not None)
