"""Finding the graph in what PyG's loaders take: `Data`, `HeteroData`, or a pair of stores."""

from __future__ import annotations

import copy
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import N_KEYS
from torch_geometric.sampler.base import DataType

from .. import _native
from .._graph import Graph, NeighborSampler
from .._sampling import UNTYPED, NodeSeeds, TypedGraph, on_host
from .._tensor import UnifiedTensor
from . import _adjacency
from ._graph_store import GraphStore

_NO_EDGES = torch.empty(2, 0, dtype=torch.int64)


def node_stores(data: Any) -> dict[str, Any]:
    """By type. `Data` has one store, which holds its edges too."""
    return dict(data.node_items()) if isinstance(data, HeteroData) else {"": data._store}


def edge_stores(data: Any) -> dict[Any, Any]:
    return dict(data.edge_items()) if isinstance(data, HeteroData) else {UNTYPED: data._store}


def is_of_edges(key: str, rows: int, nodes: int | None, edges: int | None) -> bool:
    """PyG's rule for an attribute with that many rows: if both counts fit, its name decides."""
    return rows == edges and (rows != nodes or "edge" in key)


def refuse_bare_tables(data: Any) -> None:
    for store in data.stores if isinstance(data, Data | HeteroData) else ():
        for key, value in store.items():
            if isinstance(value, UnifiedTensor):
                raise TypeError(
                    f"{key!r} is a bare table, which PyG's subgraph() and transforms pass over and "
                    "leave with other nodes' rows; wrap it with hostgather.torch.as_tensor as you "
                    "put it in the data"
                )


def ends_of(store: Any) -> tuple[Any, Any]:
    """The sources and the targets of a store's edges. As in PyG, `adj_t` comes before `edge_index`."""
    if "adj" in store:
        raise ValueError("'adj' cannot be sampled: give the edges as edge_index or adj_t")
    edge_index = store.get("edge_index", _NO_EDGES)
    if len(edge_index) != 2 or getattr(edge_index, "is_sparse", False):
        raise ValueError(f"edge_index must be dense with two rows, not {tuple(edge_index.shape)}")
    if "adj_t" in store:
        sources, targets = _adjacency.ends_of(store["adj_t"])
        if "edge_index" in store and len(sources) != len(edge_index[0]):
            raise ValueError(
                f"adj_t has {len(sources)} edges and edge_index has {len(edge_index[0])}; keep one"
            )
        return sources, targets
    # An `EdgeIndex` wraps the plain tensor.
    edge_index = getattr(edge_index, "_data", edge_index)
    return edge_index[0], edge_index[1]


def fingerprint(ends: tuple[Any, Any]) -> tuple[int, ...]:
    return tuple(_native.fingerprint(on_host(ids)) for ids in ends)


# The graphs that some loader is using, by their edges' fingerprints and their numbers of nodes.
_built: WeakValueDictionary[Any, Graph | TypedGraph] = WeakValueDictionary()


def graph_of(data: Any) -> tuple[Graph | TypedGraph, dict[Any, Any]]:
    """The graph, with PyG's own edge ids, and a fingerprint for each edge type that it was built from."""
    if DataType.from_data(data) != DataType.remote:
        edges = {kind: ends_of(store) for kind, store in edge_stores(data).items()}
        counts = _node_counts(data)
    elif (graph := _graph_in_stores(*data)) is not None:
        return graph, {}
    else:
        edges, counts = _edges_in_stores(*data)
    fingerprints = {kind: fingerprint(ends) for kind, ends in edges.items()}
    key = tuple(fingerprints.items()), tuple(counts.items())
    if (graph := _built.get(key)) is None:
        if UNTYPED in edges:
            graph = _built[key] = Graph.from_edges(*edges[UNTYPED], counts.get(""))
        else:
            graph = _built[key] = TypedGraph.from_edges(edges, counts)
    return graph, fingerprints


def _node_counts(data: Any) -> dict[str, int]:
    stores = {"": data} if isinstance(data, Data) else node_stores(data)
    counts = {kind: store.num_nodes for kind, store in stores.items()}
    return {kind: int(count) for kind, count in counts.items() if count is not None}


def _graph_in_stores(features: Any, graphs: Any) -> Graph | TypedGraph | None:
    """The graph that our `GraphStore` was given, if that is still all that there is to sample."""
    graph = graphs._whole_graph() if isinstance(graphs, GraphStore) else None
    if isinstance(graph, TypedGraph):
        groups = {attr.group_name for attr in features.get_all_tensor_attrs()}
        if any(isinstance(group, str) and group not in graph.num_nodes for group in groups):
            return None
    return graph


def _edges_in_stores(features: Any, graphs: Any) -> tuple[dict[Any, Any], dict[str, int]]:
    attrs = graphs.get_all_edge_attrs()
    sources, targets, _ = graphs.coo()
    if not isinstance(sources, dict):
        return {UNTYPED: (sources, targets)}, {"": max(attrs[0].size)} if attrs[0].size else {}
    counts: dict[str, int] = {}
    for attr in attrs:
        for node_type, count in zip(attr.edge_type[::2], attr.size or (), strict=False):
            counts[node_type] = max(counts.get(node_type, 0), count)
    for attr in features.get_all_tensor_attrs():
        if isinstance(attr.group_name, str) and attr.group_name not in counts:
            counts[attr.group_name] = features.get_tensor_size(_every_row(attr))[0]
    return {kind: (sources[kind], targets[kind]) for kind in sources}, counts


def counts_of(graph: Graph | TypedGraph) -> tuple[dict[str, int], dict[Any, int]]:
    """The numbers of nodes and of edges, by type."""
    typed = graph._typed if isinstance(graph, Graph) else graph
    return typed.num_nodes, typed.num_edges


def check_graph_fits(data: Any, graph: Any) -> None:
    """Refuses a loader's `graph` if the data's attributes belong to other nodes or edges."""
    if not isinstance(graph, Graph | TypedGraph):
        raise TypeError(
            f"graph must be a hostgather.Graph or TypedGraph, not {type(graph).__name__}"
        )
    if not isinstance(data, Data | HeteroData):
        return
    if isinstance(data, HeteroData) != isinstance(graph, TypedGraph):
        raise TypeError("Data needs a Graph, and HeteroData a TypedGraph")
    nodes, edges = counts_of(graph)
    for kind, store in node_stores(data).items():
        for key, value in store.items():
            is_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
            rows = len(value) if key in N_KEYS and is_array else None
            rows = value if key == "num_nodes" else rows
            if rows is not None and rows != nodes.get(kind, 0):
                found = f"{nodes.get(kind, 0)} {kind}".strip()
                raise ValueError(
                    f"{key!r} is for {rows} nodes, but the graph has {found} nodes; build the graph "
                    "with its num_nodes"
                )
    for kind, store in edge_stores(data).items():
        if kind not in edges:
            raise ValueError(f"the data has the edge type {kind}, and the graph does not")
        if ("edge_index" in store or "adj_t" in store) and not _has_edges(
            graph, kind, ends_of(store)
        ):
            raise ValueError(
                "the data has other edges than the graph, or has them in another order; take "
                "edge_index out of the data, or leave graph= out"
            )
        for key in ("edge_attr", "edge_weight", "edge_type", "edge_time"):
            if key in store and len(store[key]) != edges[kind]:
                raise ValueError(
                    f"{key!r} is for {len(store[key])} edges, but the graph has {edges[kind]}"
                )


def _has_edges(graph: Graph | TypedGraph, kind: Any, ends: tuple[Any, Any]) -> bool:
    """Compares the counts, and the edges into some of the nodes, so as not to read the whole graph."""
    typed = graph._typed if isinstance(graph, Graph) else graph
    if len(ends[0]) != typed.num_edges[kind]:
        return False
    nodes = typed.num_nodes[kind[2]]
    seeds = NodeSeeds(torch.arange(0, nodes, 1 + nodes // 4096), type=kind[2])
    fanouts = {other: [4 if other == kind else 0] for other in typed.num_edges}
    batch = NeighborSampler(typed, fanouts).sample(seeds)
    return all(
        torch.equal(torch.as_tensor(ids[batch.edge_ids[kind]]).cpu().long(), batch.ids[end][local])
        for ids, end, local in zip(ends, kind[::2], batch.edge_index[kind], strict=True)
    )


def with_rows(values: Any) -> Any:
    """`values` as real rows: a stand-in for a table is read whole."""
    return values[:] if hasattr(values, "_table") or hasattr(values, "_finish") else values


def _every_row(attr: Any) -> Any:
    attr = copy.copy(attr)
    attr.index = None
    return attr


def columns_named(data: Any, name: str, graph: Graph | TypedGraph) -> tuple[Any, Any]:
    """The attribute of that name on the nodes and on the edges, as a sampler of `graph` takes times."""
    if isinstance(data, Data | HeteroData):
        stores = node_stores(data) | edge_stores(data)
        found = {kind: store[name] for kind, store in stores.items() if name in store}
    else:
        attrs = (attr for attr in data[0].get_all_tensor_attrs() if attr.attr_name == name)
        found = {attr.group_name: data[0].get_tensor(_every_row(attr)) for attr in attrs}
    found = {kind: with_rows(values) for kind, values in found.items()}
    if isinstance(graph, TypedGraph):
        of_nodes = {kind: values for kind, values in found.items() if isinstance(kind, str)}
        return of_nodes or None, {k: v for k, v in found.items() if k not in of_nodes} or None
    values = next(iter(found.values()), None)
    if values is None or len(values) not in (graph.num_nodes, graph.num_edges):
        return None, None
    on_edges = is_of_edges(name, len(values), graph.num_nodes, graph.num_edges)
    return (None, values) if on_edges else (values, None)
