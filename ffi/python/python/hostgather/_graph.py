"""Graphs, and the neighbourhoods that training samples from them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _frameworks, _native
from ._arrays import count, deliver, integers
from ._batch import Batch, RawBatch, Types, converter
from ._frameworks import NUMPY
from ._sampling import UNTYPED, TypedGraph, as_seeds, edge_type, native_store, on_host
from ._saved_graphs import Origin, for_other_process
from ._store import FeatureStore
from ._tensor import UnifiedTensor


class Graph:
    """A directed graph that lists each node's incoming edges. Make one with `from_edges` or `load`.

    An edge's id is its position in the lists that the graph was made from.
    """

    __module__ = "hostgather"

    _origin: Origin | None = None

    def __init__(self, native: _native.Graph) -> None:
        if not isinstance(native, _native.Graph):
            raise TypeError("make a graph with Graph.from_edges or Graph.load")
        self._native, self._typed = native, TypedGraph(native.typed())

    @classmethod
    def from_edges(
        cls, src: Any, dst: Any, num_nodes: int | None = None, *, undirected: bool = False
    ) -> Graph:
        """The graph with an edge from each of `src` to the matching one of `dst`.

        Self loops and repeated edges are kept.

        Args:
            src, dst: 1-D integers, in any framework and on any device.
            num_nodes: By default, the last node is the highest that an edge names.
            undirected: Add each edge's reverse. Of `n` edges, that of edge `e` has the id `n + e`.
        """
        nodes = None if num_nodes is None else count(num_nodes, "num_nodes")
        return cls(_native.Graph(integers(src), integers(dst), nodes, bool(undirected)))

    @classmethod
    def load(cls, store: FeatureStore, name: str) -> Graph:
        """The graph that `save` wrote. It is mapped, so the processes of a host share one copy."""
        graph = cls(_native.Graph.load(native_store(store), name))
        graph._origin = Origin.of(store, name)
        return graph

    @staticmethod
    def names(store: FeatureStore) -> list[str]:
        """The keys of `store` that are graphs without types."""
        return _native.Graph.names(native_store(store))

    def save(self, store: FeatureStore, name: str) -> None:
        """Saves a copy in `store`, in place of any entry of that name."""
        self._native.save(native_store(store), name)

    @property
    def num_nodes(self) -> int:
        """The number of nodes."""
        return self._typed.num_nodes[""]

    @property
    def num_edges(self) -> int:
        """The number of edges."""
        return self._typed.num_edges[UNTYPED]

    def in_degrees(self) -> NDArray[np.int64]:
        """The number of edges into each node."""
        return self._typed.in_degrees(UNTYPED)

    def to_edges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sources and the targets that the graph was made from."""
        return self._typed.to_edges(UNTYPED)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_edges, (*self.to_edges(), self.num_nodes)

    def __deepcopy__(self, memo: Any) -> Graph:
        """A graph is immutable, so a copy is the graph itself."""
        return self

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


ForkingPickler.register(Graph, for_other_process)


class NeighborSampler:
    """Samples the neighbourhood of some nodes or links, hop by hop, as GraphSAGE does.

    For a `TypedGraph`, times and weights are dicts by type, which may leave types out.

    Args:
        graph: A `Graph` or a `TypedGraph`.
        fanouts: The most edges of each type to draw into each seed, then into each node that those
            reached for the first time, and so on. -1 takes them all. Or a dict of such lists, with
            one for every edge type.
        method: "labor" has the nodes of a hop prefer the same neighbours, so that a batch has fewer
            rows, while each node's own draw stays uniform. It does not combine with `replace`,
            `weights`, times or `disjoint`.
        replace: Draw with replacement, so that a node with any edge gets its whole fan-out.
        weights: A weight for each edge. Draws are in proportion to it, so one of 0 is never drawn.
        node_times, edge_times: An integer for each node or each edge. A sample holds nothing later
            than its seed, and is disjoint. A seed that is given no time has its node's.
        latest: Take the latest edges that are early enough, rather than draw among them all.
        disjoint: Give each seed a subgraph that shares no node with the others.
        subgraph: "directional" keeps the edges that were drawn, "bidirectional" adds their reverses,
            and "induced" has every edge between two of the sample's nodes.
    """

    __module__ = "hostgather"

    def __init__(
        self,
        graph: Graph | TypedGraph,
        fanouts: Iterable[int] | Mapping[Any, Iterable[int]],
        *,
        method: str = "uniform",
        replace: bool = False,
        weights: Any = None,
        node_times: Any = None,
        edge_times: Any = None,
        latest: bool = False,
        disjoint: bool = False,
        subgraph: str = "directional",
    ) -> None:
        if not isinstance(graph, Graph | TypedGraph):
            kind = type(graph).__name__
            raise TypeError(f"graph must be a hostgather.Graph or TypedGraph, not {kind}")
        lists: Any
        edge_types = len(graph.num_edges) if isinstance(graph, TypedGraph) else 1
        if isinstance(fanouts, Mapping):
            lists = {edge_type(names): _fanouts(fanouts[names], len(fanouts)) for names in fanouts}
        else:
            lists = _fanouts(fanouts, edge_types)
        arrays = {"weights": weights, "node_times": node_times, "edge_times": edge_times}
        rules = {"latest": bool(latest), "disjoint": bool(disjoint), "subgraph": subgraph}
        self._build(graph, lists, bool(replace), arrays | rules | {"method": method})

    def _build(self, graph: Any, fanouts: Any, replace: bool, more: dict[str, Any]) -> None:
        self._arguments = graph, fanouts, replace, more
        is_typed, is_dict = isinstance(graph, TypedGraph), isinstance(fanouts, dict)
        self._types: Types | None = None
        if is_typed:
            self._types = list(graph.num_nodes), list(graph.num_edges)
        options = more | {
            "replace": replace,
            "fanouts": None if is_dict else fanouts,
            "own_fanouts": list(fanouts.items()) if is_dict else [],
        }
        for name in ("weights", "node_times", "edge_times"):
            options[name] = _lists_by_type(name, more[name], is_typed)
        self._native = _native.Sampler((graph if is_typed else graph._typed)._native, options)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._arguments

    def __setstate__(self, arguments: tuple[Any, ...]) -> None:
        # A sampler that was pickled with no further options has three arguments.
        graph, fanouts, replace = arguments[:3]
        more = arguments[3] if len(arguments) > 3 else {}
        NeighborSampler.__init__(self, graph, fanouts, replace=replace, **more)

    @property
    def graph(self) -> Any:
        """The graph that is sampled."""
        return self._arguments[0]

    def sample(self, seeds: Any, *, seed: int = 0) -> Batch:
        """A batch with no rows, where `seeds` is. The same `seed` gives the same sample.

        Args:
            seeds: Ids, a mask, `NodeSeeds` or `LinkSeeds`.

        Raises:
            IndexError: A seed names no node.
        """
        seeds = as_seeds(seeds)
        convert = converter(seeds._framework, seeds._device)
        raw = self._native.sample(seeds._native, count(seed, "seed"), convert)
        return Batch(RawBatch._make(raw), self._types)

    def __repr__(self) -> str:
        return "NeighborSampler({}, fanouts={}, replace={})".format(*self._arguments)


def _fanouts(given: Iterable[int], edge_types: int) -> list[int]:
    """The fan-outs as a list. One that is too long is cut to a length that the core refuses."""
    enough = _native.MOST_FANOUTS // max(edge_types, 1) + 1
    fanouts = [operator.index(fanout) for fanout in itertools.islice(given, enough)]
    if any(abs(fanout) >= 2**63 for fanout in fanouts):
        raise ValueError(f"a fan-out must fit in 64 bits, unlike one of {fanouts}")
    return fanouts


def _lists_by_type(name: str, given: Any, is_typed: bool) -> list[tuple[Any, _native.Array]]:
    if given is None:
        return []
    if isinstance(given, Mapping) != is_typed:
        form = "a dict by type for a TypedGraph" if is_typed else "one array for a Graph"
        raise TypeError(f"{name} must be {form}, not {type(given).__name__}")
    if name == "node_times":
        return [
            (kind, on_host(times)) for kind, times in (given if is_typed else {"": given}).items()
        ]
    lists = given if is_typed else {UNTYPED: given}
    return [(edge_type(kind), on_host(values)) for kind, values in lists.items()]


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
        points = x._source.export()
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
