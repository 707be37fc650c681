"""Letting PyG's own `filter_fn` make batches from data that has no `edge_index`."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import index_select

from . import _adjacency
from ._graphs import counts_of, edge_stores, node_stores
from ._sampler import Sampler


def with_edge_index(data: Any, sampler: Any) -> Any:
    """`data` with a blank `edge_index` for each `adj_t`, and for each type of a loader's `graph`.

    PyG's filter replaces it by the batch's edges, and tells the edges' attributes by its length.
    """
    if not isinstance(sampler, Sampler) or not isinstance(data, Data | HeteroData):
        return data
    if not sampler.is_graph_given and not any("adj_t" in store for store in data.stores):
        return data
    data, (nodes, edges) = copy.copy(data), counts_of(sampler.graph)
    for kind, count in (nodes | edges).items():
        store = data[kind] if sampler.is_hetero else data._store
        if isinstance(kind, str):
            store.num_nodes = count
        else:
            store.edge_index = torch.zeros((), dtype=torch.int64).expand(2, count)
            store.pop("adj_t", None)
    return data


def restore_adjacency(batch: Any, data: Any) -> None:
    """Gives a batch that was made `with_edge_index` the `adj_t` that `data` has."""
    nodes, stores = node_stores(batch), edge_stores(batch)
    for kind, whole in edge_stores(data).items():
        if "adj_t" not in whole:
            continue
        store, (sources, targets) = stores[kind], (nodes[end].num_nodes for end in kind[::2])
        order = _adjacency.order_of_entries(store.edge_index, sources)
        of_edges = [key for key in whole if key != "adj_t" and whole.is_edge_attr(key)]
        for key in {"edge_index", "e_id", *of_edges} & set(store.keys()):
            axis = batch.__cat_dim__(key, store[key], store)
            store[key] = index_select(store[key], order, axis)
        edge_index = store.edge_index if "edge_index" in whole else store.pop("edge_index")
        size = targets, sources
        store.adj_t = _adjacency.part_of(whole.adj_t, edge_index, store.get("e_id"), size)
