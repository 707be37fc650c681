"""PyG's `LinkNeighborLoader`, on our sampler and threads."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData

from .._graph import Graph
from .._sampling import Seeds, TypedGraph
from .._torch_rows import to_torch
from ._graphs import ends_of, refuse_bare_tables, with_rows
from ._loading import Loading
from ._sampler import Sampler, refuse_unused_options


class LinkNeighborLoader(Loading, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """PyG's `LinkNeighborLoader`, with its arguments and its batches. It needs neither pyg-lib nor workers.

    It differs from PyG's as `NeighborLoader` does, but has no `max_edges`, and has two more options:

    Args:
        exclude: "links" leaves the batch's own links out of its sample, so that a model cannot read
            the answers from the graph, and "links_and_reverses" their reverses too.
        avoid_edges: Draw no negative that is an edge of the links' type, or is among the links.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        exclude: str | None = None,
        avoid_edges: bool = False,
        graph: Graph | TypedGraph | None = None,
        method: str = "uniform",
        device: Any = None,
        dtype: Any = None,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        **kwargs: Any,
    ) -> None:
        if edge_label_time is None and time_attr is not None:
            raise ValueError("'edge_label_time' is not set while 'time_attr' is set")
        if edge_label_time is not None and time_attr is None:
            raise ValueError("'edge_label_time' is set while 'time_attr' is not set")
        refuse_bare_tables(data)
        refuse_unused_options(neighbor_sampler, graph, method)
        if neighbor_sampler is None:
            neighbor_sampler = Sampler(
                data,
                num_neighbors,
                replace=replace,
                subgraph_type=subgraph_type,
                disjoint=disjoint,
                temporal_strategy=temporal_strategy,
                time_attr=time_attr,
                weight_attr=weight_attr,
                directed=directed,
                graph=graph,
                method=method,
            )
        if isinstance(neighbor_sampler, Sampler):
            neighbor_sampler = copy.copy(neighbor_sampler)
            neighbor_sampler.exclude, neighbor_sampler.avoid_edges = exclude, avoid_edges
        elif exclude or avoid_edges:
            raise ValueError(
                "exclude and avoid_edges need our sampler, not another neighbor_sampler"
            )
        edge_type, links = _type_and_links(data, edge_label_index, graph)
        options = self._prepare(data, links, kwargs, device, seed, rank, world_size, dtype)
        pyg.LinkLoader.__init__(
            self,
            data,
            neighbor_sampler,
            links if isinstance(data, Data) else (edge_type, links),
            None if edge_label is None else to_torch(with_rows(edge_label)),
            None if edge_label_time is None else to_torch(with_rows(edge_label_time)),
            neg_sampling,
            neg_sampling_ratio,
            transform,
            transform_sampler_output,
            self.device.type == "cpu" if filter_per_worker is None else filter_per_worker,
            **options,
        )
        self._finish(
            num_neighbors=num_neighbors,
            time_attr=time_attr,
            edge_label=edge_label,
            edge_label_time=edge_label_time,
            exclude=exclude,
            avoid_edges=avoid_edges,
            prefetch_factor=kwargs.get("prefetch_factor", self.prefetch_factor),
        )

    @property
    def _sampler(self) -> Any:
        return self.link_sampler

    def _seeds(self) -> Seeds:
        seeds: Seeds = self.link_sampler.link_seeds(self.input_data, self.neg_sampling)
        return seeds


def _type_and_links(data: Any, given: Any, graph: Any) -> tuple[Any, torch.Tensor]:
    """`edge_label_index` is links, an edge type, a pair of both, or None for all the edges."""
    edge_type, links = None, given
    if isinstance(given, tuple | list) and given and isinstance(given[0], str):
        edge_type, links = tuple(given), None
    elif isinstance(given, tuple | list) and not isinstance(data, Data):
        edge_type, links = given
    if isinstance(data, HeteroData):
        if edge_type is None:
            raise ValueError(
                f"edge_label_index needs an edge type, such as one of {data.edge_types}"
            )
        edge_type = data._to_canonical(*edge_type)
        if links is None and graph is None and edge_type not in data.edge_types:
            raise ValueError(f"the data has no edge type {edge_type}; it has {data.edge_types}")
    if links is None and graph is not None:
        ends = graph.to_edges() if edge_type is None else graph.to_edges(edge_type)
        links = torch.stack([to_torch(ids) for ids in ends])
    elif links is None and isinstance(data, Data | HeteroData):
        store = data._store if edge_type is None else data[edge_type]
        links = torch.stack(ends_of(store)) if "adj_t" in store else store.get("edge_index")
    elif links is None:
        ends = data[1].coo(edge_type and [edge_type])[:2]
        links = torch.stack([end if edge_type is None else end[edge_type] for end in ends])
    if links is None or len(links) != 2:
        raise ValueError(
            "edge_label_index must have two rows: the links' sources and their targets"
        )
    links = getattr(links, "_data", links)
    return edge_type, to_torch(with_rows(links))
