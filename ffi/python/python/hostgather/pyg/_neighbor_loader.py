"""PyG's `NeighborLoader`, on our sampler and threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch_geometric import loader as pyg

from .._graph import Graph
from .._sampling import Seeds, TypedGraph
from .._torch_rows import to_torch
from ._graphs import refuse_bare_tables, with_rows
from ._loading import Loading
from ._sampler import Sampler, refuse_unused_options


class NeighborLoader(Loading, pyg.NeighborLoader):  # type: ignore[misc]
    """PyG's `NeighborLoader`, with its arguments and its batches. It needs neither pyg-lib nor workers.

    An attribute of the data may be a table, from `as_tensor`. These arguments differ from PyG's, or
    are new:

    Args:
        num_workers: How many batches are made at once, on threads. 0 leaves that to the library.
            With a `worker_init_fn`, they are processes, as in PyG.
        prefetch_factor: How many batches each of them runs ahead. With 0, none is made ahead.
        device: Where the batches go. The default is where `data.x` says that it is.
        graph: A `Graph` or a `TypedGraph` to sample in place. The data then needs no edges.
        method: As for `hostgather.NeighborSampler`.
        dtype, max_edges: As for `hostgather.Loader`.
        seed: Picks the shuffles and samples. By default each epoch draws from `generator`, or from
            torch's own. Ranks must agree on a shuffle, so for several that shuffle it is 0.
        rank, world_size: As for `hostgather.Loader`. They override a `DistributedSampler`.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        graph: Graph | TypedGraph | None = None,
        method: str = "uniform",
        device: Any = None,
        dtype: Any = None,
        max_edges: int | None = None,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        **kwargs: Any,
    ) -> None:
        if input_time is not None and time_attr is None:
            raise ValueError("'input_time' is set while 'time_attr' is not set")
        node_type, nodes = _type_and_nodes(input_nodes)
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
            nodes = _checked(nodes, node_type, neighbor_sampler.graph)
        input_nodes = nodes if node_type is None else (node_type, nodes)
        if nodes is None:
            nodes = pyg.utils.get_input_nodes(data, input_nodes)[1]
        ids = nodes.nonzero().view(-1) if nodes.dtype == torch.bool else nodes
        options = self._prepare(data, ids, kwargs, device, seed, rank, world_size, dtype, max_edges)
        pyg.NodeLoader.__init__(
            self,
            data,
            neighbor_sampler,
            input_nodes,
            None if input_time is None else to_torch(with_rows(input_time)),
            transform,
            transform_sampler_output,
            self.device.type == "cpu" if filter_per_worker is None else filter_per_worker,
            **options,
        )
        self._finish(
            num_neighbors=num_neighbors,
            time_attr=time_attr,
            prefetch_factor=kwargs.get("prefetch_factor", self.prefetch_factor),
        )

    @property
    def _sampler(self) -> Any:
        return self.node_sampler

    def _seeds(self) -> Seeds:
        seeds: Seeds = self.node_sampler.node_seeds(self.input_data)
        return seeds


def _type_and_nodes(given: Any) -> tuple[str | None, torch.Tensor | None]:
    if isinstance(given, str):
        return given, None
    is_typed = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)
    node_type, nodes = given if is_typed else (None, given)
    return node_type, None if nodes is None else to_torch(with_rows(nodes)).cpu()


def _checked(nodes: Any, node_type: str | None, graph: Graph | TypedGraph) -> torch.Tensor:
    """The seeds' ids or mask. None stands for every node of the type."""
    counts: Any = graph.num_nodes if isinstance(graph, TypedGraph) else {None: graph.num_nodes}
    if node_type not in counts:
        known = f"one of {list(counts)}" if isinstance(graph, TypedGraph) else "none, as in Data"
        raise ValueError(f"the node type in input_nodes must be {known}, not {node_type!r}")
    count = counts[node_type]
    if nodes is not None and nodes.dtype == torch.bool and nodes.shape != (count,):
        raise ValueError(f"a mask of shape {tuple(nodes.shape)} does not fit {count} nodes")
    return torch.arange(count) if nodes is None else nodes
