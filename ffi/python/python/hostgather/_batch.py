"""What a loader and a sampler yield."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ._arrays import deliver
from ._frameworks import Framework
from ._native import Array

# The node types and the edge types of a typed graph, in its order.
Types = tuple[list[str], list[tuple[str, str, str]]]
# One type's ids or edge index, its subgraph ids or edge ids, its count for each hop, and its rows.
Part = tuple[Any, Any, list[int], dict[str, Any]]


class RawBatch(NamedTuple):
    """A batch as the core gives it, with a part for each type in the graph's order."""

    nodes: list[Part]
    edges: list[Part]
    batch_size: int
    input_ids: Any
    seed_times: Any
    link_index: Any
    negative_index: Any
    labels: Any


def converter(framework: Framework, device: str) -> Framework | Callable[[Array], Any]:
    """The converter from a batch's native arrays to `framework`'s on `device`."""
    is_host = device == "cpu"
    return framework if is_host else partial(deliver, framework=framework, device=device)


class Batch(Mapping[Any, Any]):
    """Each table's rows by name, with the nodes and the edges that they belong to.

    From a `TypedGraph`, the names are `(type, name)`, and the attributes from `ids` to
    `num_sampled_edges` are dicts by type. An attribute that does not apply is None. Loaders and
    samplers make batches; the constructor is not public.

    Attributes:
        ids: The seeds, then every other sampled node once, in order of hop.
        subgraph_ids: In a disjoint sample, the seed that each node was sampled for, counted from 0.
        edge_index: Shape `[2, edges]`: sources, then targets, as positions in `ids`.
        edge_ids: Each edge's id in the graph.
        num_sampled_nodes: The number of seeds, then of the nodes that each hop added.
        num_sampled_edges: The number of edges that each hop added.
        batch_size: The number of seeds, without any negatives.
        input_ids: Each seed's position among those that were given.
        seed_times: The times that the seeds were given, for each node or each column of `link_index`.
        link_index: Shape `[2, links]`: sources, then targets, as positions in `ids`. Binary
            negatives follow the real links.
        negative_index: With triplet negatives, a row of wrong targets for each link, likewise.
        labels: A label for each column of `link_index`. Binary negatives get 0, and the real links
            then get 1 if they were given none.
    """

    __module__ = "hostgather"

    ids: Any
    subgraph_ids: Any
    edge_index: Any
    edge_ids: Any
    num_sampled_nodes: Any
    num_sampled_edges: Any
    _rows: dict[Any, Any]

    def __init__(self, raw: RawBatch, types: Types | None) -> None:
        nodes, edges, self.batch_size, self.input_ids, self.seed_times = raw[:5]
        self.link_index, self.negative_index, self.labels = raw[5:]
        if types is None:
            of_nodes, of_edges = nodes[0], edges[0] if edges else (None, None, [], {})
            self._rows = of_nodes[3] | of_edges[3]
        else:
            of_nodes, of_edges = _by_type(types[0], nodes), _by_type(types[1], edges)
            parts = (of_nodes[3] | of_edges[3]).items()
            self._rows = {(kind, name): rows[name] for kind, rows in parts for name in rows}
        self.ids, self.subgraph_ids, self.num_sampled_nodes = of_nodes[:3]
        self.edge_index, self.edge_ids, self.num_sampled_edges = of_edges[:3]
        if types is not None and all(part[1] is None for part in nodes):
            self.subgraph_ids = None

    def __getitem__(self, name: Any) -> Any:
        return self._rows[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    # Compare by identity: `Mapping` would compare the arrays, whose `==` gives no single bool.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        nodes, edges = _count(self.ids), _count(self.edge_index)
        return f"Batch({list(self)}, {self.batch_size} seeds, {nodes} nodes, {edges} edges)"


def _by_type(types: list[Any], parts: list[Part]) -> Any:
    """A dict for each field of the parts."""
    return [{kind: part[at] for kind, part in zip(types, parts, strict=True)} for at in range(4)]


def _count(arrays: Any) -> int:
    arrays = arrays.values() if isinstance(arrays, dict) else [arrays]
    return sum(array.shape[-1] for array in arrays if array is not None)
