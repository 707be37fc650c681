"""Our sampler behind PyG's interface for samplers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, SamplerOutput
from torch_geometric.sampler.base import NumNeighbors, SubgraphType

from .._batch import RawBatch, converter
from .._frameworks.torch import TORCH
from .._graph import Graph, NeighborSampler
from .._sampling import LinkSeeds, Negatives, NodeSeeds, Seeds, TypedGraph
from ._graphs import check_graph_fits, columns_named, graph_of


def seed_from(generator: torch.Generator | None) -> int:
    """A draw from `generator`, or else from torch's own."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


class Sampler(BaseSampler):  # type: ignore[misc]
    """A loader's `node_sampler` or `link_sampler`. It takes the loader's arguments."""

    # Edge ids are already in the caller's order.
    edge_permutation = None
    # For links, as `LinkNeighborLoader` takes them.
    exclude: str | None = None
    avoid_edges = False
    # Whether the graph was the loader's `graph=`, so that the data need have no edges.
    is_graph_given = False
    # For each edge type, a fingerprint of the edges that the graph was built from.
    fingerprints: Mapping[Any, Any] = {}

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        *,
        replace: bool,
        subgraph_type: Any,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
        directed: bool,
        graph: Any,
        method: str,
    ) -> None:
        if temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f'temporal_strategy must be "uniform" or "last", not {temporal_strategy!r}'
            )
        if not directed:
            warnings.warn("directed=False is deprecated: use subgraph_type='induced'", stacklevel=3)
        self.subgraph_type = SubgraphType(subgraph_type if directed else "induced")
        if graph is None:
            graph, self.fingerprints = graph_of(data)
        else:
            check_graph_fits(data, graph)
            self.is_graph_given = True
        self.graph: Graph | TypedGraph = graph
        self._options: dict[str, Any] = {
            "method": method,
            "replace": replace,
            "disjoint": disjoint,
            "subgraph": self.subgraph_type.value,
        }
        if time_attr is not None:
            of_nodes, of_edges = columns_named(data, time_attr, graph)
            if of_nodes is None and of_edges is None:
                raise ValueError(f"time_attr {time_attr!r} is on neither the nodes nor the edges")
            latest = temporal_strategy == "last"
            self._options |= {"node_times": of_nodes, "edge_times": of_edges, "latest": latest}
        if weight_attr is not None:
            of_nodes, of_edges = columns_named(data, weight_attr, graph)
            if of_edges is None and not self.is_hetero and graph.num_nodes == graph.num_edges:
                of_edges = of_nodes
            if of_edges is None:
                raise ValueError(f"weight_attr {weight_attr!r} does not have a value for each edge")
            self._options["weights"] = of_edges
        self.num_neighbors = num_neighbors

    @property
    def is_hetero(self) -> bool:
        return isinstance(self.graph, TypedGraph)

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, given: Any) -> None:
        if not isinstance(given, NumNeighbors):
            given = NumNeighbors(given if isinstance(given, dict) else list(given))
        edge_types = list(self.graph.num_edges) if isinstance(self.graph, TypedGraph) else None
        # Copy it: `get_values` caches its first answer, and the caller may use `given` for other
        # graphs.
        own = NumNeighbors(given.values, given.default)
        fanouts = own.get_values(edge_types) if isinstance(own.values, dict) else own.values
        self.sampler = NeighborSampler(self.graph, fanouts, **self._options)
        self._num_neighbors = own

    def node_seeds(self, inputs: Any) -> Seeds:
        return NodeSeeds(inputs.node, type=inputs.input_type, times=inputs.time)

    def link_seeds(self, inputs: Any, neg_sampling: Any) -> Seeds:
        edge_type, negatives = inputs.input_type, None
        if isinstance(self.graph, TypedGraph):
            edge_type = tuple(edge_type)
            if edge_type not in self.graph.num_edges:
                edge_type = (edge_type[0], "", edge_type[-1])
        if neg_sampling is not None:
            negatives = Negatives(
                neg_sampling.mode.value,
                neg_sampling.amount,
                source_weights=neg_sampling.src_weight if neg_sampling.is_binary() else None,
                target_weights=neg_sampling.dst_weight,
                avoid_edges=self.avoid_edges,
            )
        return LinkSeeds(
            inputs.row,
            inputs.col,
            type=edge_type,
            labels=inputs.label,
            times=inputs.time,
            negatives=negatives,
            exclude=self.exclude,
        )

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        return self._sample(self.node_seeds(index), index.input_id)

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        return self._sample(self.link_seeds(index, neg_sampling), index.input_id)

    def _sample(self, seeds: Seeds, input_id: Any) -> Any:
        """Samples with a seed from torch's global generator, which differs in each worker."""
        seed, convert = seed_from(None), converter(TORCH, "cpu")
        raw = RawBatch._make(self.sampler._native.sample(seeds._native, seed, convert))
        return self.output_of(raw if input_id is None else raw._replace(input_ids=input_id))

    def as_pyg_has_it(self, raw: RawBatch) -> RawBatch:
        """`raw` without what PyG leaves out of a subgraph that is not directional."""
        if self.subgraph_type == SubgraphType.directional:
            return raw
        edges: list[Any] = [(index, ids, None, rows) for index, ids, _, rows in raw.edges]
        if isinstance(self.graph, TypedGraph) and self.subgraph_type == SubgraphType.bidirectional:
            for at, (source, _, target) in enumerate(self.graph.num_edges):
                if source == target:
                    edges[at] = (edges[at][0], None, None, {})
        nodes: list[Any] = [(ids, batch, None, rows) for ids, batch, _, rows in raw.nodes]
        return raw._replace(nodes=nodes, edges=edges)

    def output_of(self, raw: RawBatch) -> Any:
        """A batch without rows as PyG's samplers give it."""
        raw = self.as_pyg_has_it(raw)
        of_nodes = [[part[at] for part in raw.nodes] for at in range(3)]
        of_edges = [[part[0][at] for part in raw.edges] for at in range(2)]
        of_edges += [[part[at] for part in raw.edges] for at in (1, 2)]
        fields: list[Any]
        if (types := self.sampler._types) is None:
            kind, fields = SamplerOutput, [values[0] for values in of_nodes + of_edges]
        else:
            kind = HeteroSamplerOutput
            fields = [dict(zip(types[0], values, strict=True)) for values in of_nodes]
            fields += [dict(zip(types[1], values, strict=True)) for values in of_edges]
            for at in (1, 2, 6):
                fields[at] = None if any(v is None for v in fields[at].values()) else fields[at]
        node, batch, num_nodes, row, col, edge, num_edges = fields
        metadata = (raw.input_ids, *seed_fields(raw).values())
        return kind(node, row, col, edge, batch, num_nodes, num_edges, metadata=metadata)


def refuse_unused_options(neighbor_sampler: Any, graph: Any, method: str) -> None:
    if neighbor_sampler is not None and (graph is not None or method != "uniform"):
        raise ValueError(
            "graph and method are for the loader's own sampler, not a neighbor_sampler"
        )


def seed_fields(raw: RawBatch) -> dict[str, Any]:
    """PyG's fields for a batch's seeds, in the order of a sampler's `metadata`."""
    if raw.link_index is None:
        return {"seed_time": raw.seed_times}
    if raw.negative_index is None:
        return {
            "edge_label_index": raw.link_index,
            "edge_label": raw.labels,
            "edge_label_time": raw.seed_times,
        }
    return {
        "src_index": raw.link_index[0],
        "dst_pos_index": raw.link_index[1],
        "dst_neg_index": raw.negative_index.squeeze(-1),
        "seed_time": raw.seed_times,
    }
