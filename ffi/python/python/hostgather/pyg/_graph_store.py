"""PyG's `GraphStore` over a graph, or over tensors."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch_geometric import data as pyg

from .._graph import Graph
from .._sampling import TypedGraph
from .._torch_rows import to_torch

_Edges = tuple[torch.Tensor, torch.Tensor]


class GraphStore(pyg.GraphStore):  # type: ignore[misc]
    """Edges for PyG's loaders and ours, which take it in a pair with a `FeatureStore`.

    Args:
        graph: A graph to begin with. Our loaders sample it in place, and a batch's `e_id` are its
            edge ids. PyG's own loaders each take a copy.
    """

    _graph: Graph | TypedGraph | None = None

    def __init__(self, graph: Graph | TypedGraph | None = None) -> None:
        super().__init__()
        self._graph = graph
        # None stands for the graph's edges of that type, which are listed only if someone asks.
        self._edges: dict[tuple[Any, Any], tuple[_Edges | None, pyg.EdgeAttr]] = {}
        for kind, size in _sizes_of(graph).items():
            attr = pyg.EdgeAttr(kind, "coo", size=size)
            self._edges[_key(attr)] = None, attr

    def _whole_graph(self) -> Graph | TypedGraph | None:
        """The graph that it began with, unless an edge type has been added, replaced or removed."""
        untouched = {kind for (kind, _), (edges, _) in self._edges.items() if edges is None}
        is_whole = untouched == {kind for kind, _ in self._edges} == _sizes_of(self._graph).keys()
        return self._graph if is_whole else None

    def _put_edge_index(self, edge_index: Any, edge_attr: pyg.EdgeAttr) -> bool:
        if edge_attr.edge_type is None and edge_attr.size is None:
            raise ValueError("a homogeneous graph needs size=(num_nodes, num_nodes)")
        rows, columns = (to_torch(part).cpu().contiguous() for part in edge_index)
        if edge_attr.layout.value == "coo":
            _check_pairs(rows, columns, edge_attr.size)
        self._edges[_key(edge_attr)] = (rows, columns), copy.copy(edge_attr)
        return True

    def _get_edge_index(self, edge_attr: pyg.EdgeAttr) -> _Edges | None:
        entry = self._edges.get(_key(edge_attr))
        if entry is None or entry[0] is not None:
            return entry and entry[0]
        graph: Any = self._graph
        is_typed = isinstance(graph, TypedGraph)
        sources, targets = graph.to_edges(edge_attr.edge_type) if is_typed else graph.to_edges()
        return to_torch(sources), to_torch(targets)

    def _remove_edge_index(self, edge_attr: pyg.EdgeAttr) -> bool:
        return self._edges.pop(_key(edge_attr), None) is not None

    def get_all_edge_attrs(self) -> list[pyg.EdgeAttr]:
        """A fresh attribute for each edge type and layout."""
        return [copy.copy(attr) for _, attr in self._edges.values()]


def _sizes_of(graph: Graph | TypedGraph | None) -> dict[Any, tuple[int, int]]:
    """For each edge type, the numbers of its possible sources and targets."""
    if isinstance(graph, TypedGraph):
        nodes = graph.num_nodes
        return {kind: (nodes[kind[0]], nodes[kind[2]]) for kind in graph.num_edges}
    return {} if graph is None else {None: (graph.num_nodes, graph.num_nodes)}


def _key(attr: pyg.EdgeAttr) -> tuple[Any, Any]:
    return attr.edge_type, attr.layout


def _check_pairs(rows: torch.Tensor, columns: torch.Tensor, size: tuple[int, int] | None) -> None:
    """Refuses edges on which PyG's compiled samplers would read out of bounds."""
    if rows.dim() != 1 or rows.shape != columns.shape:
        raise ValueError(
            f"sources of shape {tuple(rows.shape)} and targets of shape {tuple(columns.shape)} are not edges"
        )
    for nodes, count in zip((rows, columns), size or (), strict=False):
        if len(nodes) and not 0 <= nodes.min() <= nodes.max() < count:
            raise ValueError(
                f"the edges name nodes from {nodes.min()} to {nodes.max()}, but size is {size}"
            )
