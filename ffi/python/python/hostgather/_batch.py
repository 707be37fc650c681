"""What a loader and a sampler yield."""

from collections.abc import Iterator, Mapping
from typing import Any


class Batch(Mapping[str, Any]):
    """Each table's rows by name, with the nodes and the edges that they belong to.

    Loaders and samplers make batches; the constructor is not public.

    Attributes:
        ids: The seeds, then every other sampled node once, in order of hop.
        batch_size: The number of seeds.
        input_ids: Each seed's position among those that were given.
        edge_index: Sources above targets, as positions in `ids`. None without a sampler.
        edge_ids: Each edge's id in the graph. None without a sampler.
        num_sampled_nodes: The number of seeds, then of the nodes that each hop added.
        num_sampled_edges: The number of edges that each hop added.
    """

    __module__ = "hostgather"

    def __init__(
        self,
        *,
        rows: dict[str, Any],
        ids: Any,
        input_ids: Any,
        edge_index: Any,
        edge_ids: Any,
        num_sampled_nodes: list[int],
        num_sampled_edges: list[int],
    ) -> None:
        self._rows = rows
        self.ids, self.input_ids, self.batch_size = ids, input_ids, num_sampled_nodes[0]
        self.edge_index, self.edge_ids = edge_index, edge_ids
        self.num_sampled_nodes, self.num_sampled_edges = num_sampled_nodes, num_sampled_edges

    def __getitem__(self, name: str) -> Any:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    # A mapping would compare its arrays, which has no single answer.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        nodes, edges = sum(self.num_sampled_nodes), sum(self.num_sampled_edges)
        return f"Batch({list(self)}, {self.batch_size} seeds, {nodes} nodes, {edges} edges)"
