"""Graphs with types, and the seeds that samples start from."""

from __future__ import annotations

from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _frameworks, _native
from ._arrays import count, integers
from ._frameworks import NUMPY
from ._saved_graphs import Origin, for_other_process
from ._store import FeatureStore
from ._tensor import UnifiedTensor

__all__ = ["LinkSeeds", "Negatives", "NodeSeeds", "TypedGraph"]

EdgeType = tuple[str, str, str]
# The one edge type of a graph without types. Its node type is "".
UNTYPED: EdgeType = ("", "", "")


class TypedGraph:
    """A directed graph with types of nodes and of edges. Make one with `from_edges`, `from_ogb` or `load`.

    An edge type is a tuple such as `("user", "rates", "film")`. The nodes of each type are numbered
    from 0, and so are the edges of each type, in the order in which they were given.
    """

    __module__ = "hostgather"

    _origin: Origin | None = None

    def __init__(self, native: _native.TypedGraph) -> None:
        if not isinstance(native, _native.TypedGraph):
            raise TypeError("make a typed graph with TypedGraph.from_edges, from_ogb or load")
        self._native = native

    @classmethod
    def from_edges(
        cls,
        edges: Mapping[EdgeType, Any],
        num_nodes: Mapping[str, int] | None = None,
        *,
        undirected: bool = False,
    ) -> TypedGraph:
        """The graph with these edges. Self loops and repeated edges are kept.

        Args:
            edges: For each edge type, its sources and its targets, or an array with those two rows.
            num_nodes: The number of nodes of each type. By default, a type's last node is the
                highest that an edge names.
            undirected: Give each type `(a, r, b)` a type `(b, rev_r, a)` that holds its reverses
                under the same ids, unless that type is among `edges`.
        """
        if not isinstance(edges, Mapping) or not isinstance(num_nodes, Mapping | None):
            raise TypeError("edges and num_nodes must be mappings by type")
        lists = []
        for names, ends in edges.items():
            if len(ends) != 2:
                raise ValueError(f"{names} needs sources and targets, not {len(ends)} lists")
            lists.append((edge_type(names), on_host(ends[0]), on_host(ends[1])))
        nodes = [(name, count(nodes, "num_nodes")) for name, nodes in (num_nodes or {}).items()]
        return cls(_native.TypedGraph(nodes, lists, bool(undirected)))

    @classmethod
    def from_ogb(cls, store: Any, *, reverses: bool = False) -> TypedGraph:
        """The graph of a heterogeneous data set of the Open Graph Benchmark, such as ogbn-mag.

        Args:
            store: Its folder, or a `FeatureStore` that has opened or imported that.
            reverses: Give each type `(a, r, b)` a type `(b, rev_r, a)` with the same edge ids, so
                that a sample can reach either end.
        """
        store = store if isinstance(store, FeatureStore) else FeatureStore.open(store)
        return cls(_native.TypedGraph.from_ogb(store._native, bool(reverses)))

    @classmethod
    def load(cls, store: FeatureStore, name: str) -> TypedGraph:
        """The graph that `save` wrote. It is mapped, so the processes of a host share one copy."""
        graph = cls(_native.TypedGraph.load(native_store(store), name))
        graph._origin = Origin.of(store, name)
        return graph

    @staticmethod
    def names(store: FeatureStore) -> list[str]:
        """The keys of `store` that are typed graphs."""
        return _native.TypedGraph.names(native_store(store))

    def save(self, store: FeatureStore, name: str) -> None:
        """Saves a copy in `store`, as one entry, in place of any of that name."""
        self._native.save(native_store(store), name)

    @property
    def num_nodes(self) -> dict[str, int]:
        """Each type of node, with its number of nodes."""
        return dict(self._native.node_types())

    @property
    def num_edges(self) -> dict[EdgeType, int]:
        """Each type of edge, with its number of edges."""
        return dict(self._native.edge_types())

    def in_degrees(self, type: EdgeType) -> NDArray[np.int64]:
        """The number of edges of a type into each node that they could enter."""
        return self._native.in_degrees(edge_type(type)).to_numpy(np.dtype(np.int64))

    def to_edges(self, type: EdgeType) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The sources and the targets that the edges of a type were made from."""
        sources, targets = self._native.to_edges(edge_type(type))
        return NUMPY.adopt(sources), NUMPY.adopt(targets)

    def __reduce__(self) -> tuple[Any, ...]:
        edges = {names: self.to_edges(names) for names in self.num_edges}
        return type(self).from_edges, (edges, self.num_nodes)

    def __deepcopy__(self, memo: Any) -> TypedGraph:
        """A graph is immutable, so a copy is the graph itself."""
        return self

    def __repr__(self) -> str:
        return f"TypedGraph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


ForkingPickler.register(TypedGraph, for_other_process)


class Seeds:
    """What `NodeSeeds` and `LinkSeeds` share: a copy, and where the ids came from."""

    def __init__(self, native: _native.Seeds, ids: Any) -> None:
        self._native = native
        self._framework = NUMPY if isinstance(ids, UnifiedTensor) else _frameworks.of(ids)
        self._device = self._framework.device_of(ids)

    def __len__(self) -> int:
        return len(self._native)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} seeds)"


class NodeSeeds(Seeds):
    """Nodes as seeds, with a type or with times. They are copied.

    Args:
        ids: 1-D ids, or a mask with an entry for each node.
        type: Their node type, which a graph with several needs.
        times: An integer for each seed, which nothing in its sample is later than.
    """

    __module__ = "hostgather"

    def __init__(self, ids: Any, *, type: str | None = None, times: Any = None) -> None:
        super().__init__(_native.Seeds.nodes(on_host(ids), type, _optional(times)), ids)


class Negatives:
    """How to draw the negative links that a batch of `LinkSeeds` is trained against.

    Args:
        mode: "binary" adds random pairs of nodes. "triplet" draws random targets for each link's source.
        amount: The negatives for each link: any number above 0 if binary, and a whole one if triplet.
        source_weights, target_weights: Draw nodes in proportion to these, not uniformly.
        avoid_edges: Draw no pair that is an edge of the links' type, or is among the links themselves.
    """

    __module__ = "hostgather"

    def __init__(
        self,
        mode: str = "binary",
        amount: float = 1,
        *,
        source_weights: Any = None,
        target_weights: Any = None,
        avoid_edges: bool = False,
    ) -> None:
        if mode not in ("binary", "triplet"):
            raise ValueError(f'mode must be "binary" or "triplet", not {mode!r}')
        self.mode, self.amount, self.avoid_edges = mode, amount, avoid_edges
        self.source_weights, self.target_weights = source_weights, target_weights

    def __repr__(self) -> str:
        return f"Negatives({self.mode!r}, {self.amount}, avoid_edges={self.avoid_edges})"


class LinkSeeds(Seeds):
    """Links as seeds: a sample starts from both ends of each. They are copied, and need not be edges.

    Args:
        src, dst: 1-D ids, in any framework and on any device.
        type: Their edge type, which a graph with several needs. For links that are like none of the
            graph's edges, name the two node types and leave the relation empty.
        labels: A label for each link, of any type and shape.
        times: An integer for each link, which nothing in its sample is later than.
        negatives: Adds negatives to each batch, drawn afresh.
        exclude: "links" leaves the batch's own links out of its sample, so that a model cannot read
            the answers from the graph, and "links_and_reverses" their reverses too.
    """

    __module__ = "hostgather"

    def __init__(
        self,
        src: Any,
        dst: Any,
        *,
        type: EdgeType | None = None,
        labels: Any = None,
        times: Any = None,
        negatives: Negatives | None = None,
        exclude: str | None = None,
    ) -> None:
        if not isinstance(negatives, Negatives | None):
            raise TypeError(f"negatives must be a hostgather.Negatives, not {negatives!r}")
        mode, drawn = negatives and negatives.mode, negatives or Negatives()
        options = {
            "edge_type": None if type is None else edge_type(type),
            "labels": _optional(labels),
            "times": _optional(times),
            "exclude": "nothing" if exclude is None else exclude,
            "binary": float(drawn.amount) if mode == "binary" else None,
            "triplet": count(drawn.amount, "a triplet's amount") if mode == "triplet" else None,
            "source_weights": _optional(drawn.source_weights),
            "target_weights": _optional(drawn.target_weights),
            "avoid_edges": bool(drawn.avoid_edges),
        }
        super().__init__(_native.Seeds.links(on_host(src), on_host(dst), options), src)


def as_seeds(seeds: Any) -> Seeds:
    return seeds if isinstance(seeds, Seeds) else NodeSeeds(seeds)


def edge_type(names: Any) -> EdgeType:
    if isinstance(names, tuple) and len(names) == 3 and all(isinstance(n, str) for n in names):
        return names
    raise TypeError(f"an edge type is a tuple such as ('user', 'rates', 'film'), not {names!r}")


def on_host(values: Any) -> _native.Array:
    """Any array or table, contiguous and on the host."""
    return integers(np.asarray(values[:]) if isinstance(values, UnifiedTensor) else values)


def _optional(values: Any) -> _native.Array | None:
    return None if values is None else on_host(values)


def native_store(store: FeatureStore) -> _native.Store:
    if not isinstance(store, FeatureStore):
        raise TypeError(f"store must be a hostgather.FeatureStore, not {type(store).__name__}")
    return store._native
