"""Graphs, and the neighbourhoods that training samples from them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _frameworks, _native
from ._arrays import count, deliver, integers
from ._batch import Batch
from ._frameworks import NUMPY
from ._store import FeatureStore
from ._tensor import UnifiedTensor


class Graph:
    """A directed graph that lists each node's incoming edges. Make one with `from_edges` or `load`.

    An edge's id is its position in the lists that the graph was made from.
    """

    __module__ = "hostgather"

    def __init__(self, native: _native.Graph) -> None:
        if not isinstance(native, _native.Graph):
            raise TypeError("make a graph with Graph.from_edges or Graph.load")
        self._native = native

    @classmethod
    def from_edges(cls, src: Any, dst: Any, num_nodes: int | None = None) -> Graph:
        """The graph with an edge from each of `src` to the matching one of `dst`.

        Self loops and repeated edges are kept.

        Args:
            src, dst: 1-D integers, in any framework and on any device.
            num_nodes: By default, the last node is the highest that an edge names.
        """
        nodes = None if num_nodes is None else count(num_nodes, "num_nodes")
        return cls(_native.Graph(integers(src), integers(dst), nodes))

    @classmethod
    def load(cls, store: FeatureStore, name: str) -> Graph:
        """The graph that `save` wrote. It is mapped, so the processes of a host share one copy."""
        return cls(_native.Graph.load(_native_store(store), name))

    @staticmethod
    def names(store: FeatureStore) -> list[str]:
        """The keys of `store` that are graphs."""
        return _native.Graph.names(_native_store(store))

    def save(self, store: FeatureStore, name: str) -> None:
        """Saves a copy in `store`, in place of any entry of that name."""
        self._native.save(_native_store(store), name)

    @property
    def num_nodes(self) -> int:
        """The number of nodes."""
        return self._native.num_nodes

    @property
    def num_edges(self) -> int:
        """The number of edges."""
        return self._native.num_edges

    def in_degrees(self) -> NDArray[np.int64]:
        """The number of edges into each node."""
        return self._native.in_degrees().to_numpy(np.dtype(np.int64))

    def to_edges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sources and the targets that the graph was made from."""
        sources, targets = self._native.to_edges()
        return NUMPY.adopt(sources), NUMPY.adopt(targets)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_edges, (*self.to_edges(), self.num_nodes)

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


def _native_store(store: FeatureStore) -> _native.Store:
    if not isinstance(store, FeatureStore):
        raise TypeError(f"store must be a hostgather.FeatureStore, not {type(store).__name__}")
    return store._native


class NeighborSampler:
    """Samples the neighbourhood of some seeds, uniformly and hop by hop, as GraphSAGE does.

    Args:
        graph: The graph.
        fanouts: The most edges to draw into each seed, then into each node that those reached for
            the first time, and so on. -1 takes them all.
        replace: Draw with replacement, so that a node with any edge gets its whole fan-out.
    """

    __module__ = "hostgather"

    def __init__(self, graph: Graph, fanouts: Iterable[int], *, replace: bool = False) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a hostgather.Graph, not {type(graph).__name__}")
        self.__setstate__((graph, list(fanouts), bool(replace)))

    def __getstate__(self) -> tuple[Graph, list[int], bool]:
        return self._arguments

    def __setstate__(self, arguments: tuple[Graph, list[int], bool]) -> None:
        graph, fanouts, replace = self._arguments = arguments
        self._native = _native.Sampler(graph._native, fanouts, replace)

    @property
    def graph(self) -> Graph:
        """The graph that is sampled."""
        return self._arguments[0]

    def sample(self, seeds: Any, *, seed: int = 0) -> Batch:
        """A batch with no rows, where `seeds` is. The same `seed` gives the same sample.

        Raises:
            IndexError: A seed names no node.
        """
        *lists, nodes, edges = self._native.sample(integers(seeds), count(seed, "seed"))
        framework = _frameworks.of(seeds)
        ids, edge_index, edge_ids, input_ids = (
            deliver(memory, framework, framework.device_of(seeds))
            for memory in (*lists, NUMPY.borrow(np.arange(nodes[0])))
        )
        return Batch(
            rows={},
            ids=ids,
            input_ids=input_ids,
            edge_index=edge_index,
            edge_ids=edge_ids,
            num_sampled_nodes=nodes,
            num_sampled_edges=edges,
        )

    def __repr__(self) -> str:
        return "NeighborSampler({}, fanouts={}, replace={})".format(*self._arguments)


def knn_graph(
    x: Any,
    k: int,
    batch: Any = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Any:
    """The `edge_index` from each row's `k` nearest rows to it, in the framework and on the device of `x`.

    The search is exact and runs on every thread of the CPU. Edges come row by row, nearest first.

    Args:
        x: A point in each row, or in each element if it is 1-D.
        k: The number of neighbours. A point with fewer others gets them all.
        batch: An integer for each point, in any order. Only points with the same one are joined.
        loop: Make each point the first of its own neighbours.
        flow: "target_to_source" reverses the edges.
        cosine: Compare by angle.
        num_workers, batch_size: PyG's hints, which are not needed.
    """
    if isinstance(x, UnifiedTensor):
        framework, device = x._source.framework, "cpu"
        points = x._source.table().memory()
    else:
        framework = _frameworks.of(x)
        device, points = framework.device_of(x), framework.to_host(x)
    groups = None if batch is None else integers(batch)
    edges = _native.knn_graph(
        _as_floats(points, framework), count(k, "k"), groups, bool(loop), flow, bool(cosine)
    )
    return deliver(edges, framework, device)


def _as_floats(points: _native.Array, framework: _frameworks.Framework) -> _native.Array:
    """Contiguous points in a type that the search takes, and that holds their values."""
    if points.dtype.startswith("complex"):
        raise TypeError(f"x must be real, not {points.dtype}")
    if framework.name == "torch" and points.dtype.startswith(("bfloat", "float8")):
        return framework.to_host(framework.adopt(points).float())
    is_narrow = "float" in points.dtype and points.dtype != "float64"
    return NUMPY.borrow(
        np.asarray(NUMPY.adopt(points), np.float32 if is_narrow else np.float64, order="C")
    )
