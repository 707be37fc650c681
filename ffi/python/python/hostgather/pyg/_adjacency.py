"""Edges that are given as `adj_t`: a sparse matrix with a row for each target.

It is torch's CSR or COO tensor, or torch-sparse's `SparseTensor`. An edge's id is its position among
the matrix's entries.
"""

from __future__ import annotations

from typing import Any

import torch
from torch_geometric.typing import SparseTensor


def ends_of(adj_t: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The sources and the targets."""
    layout = getattr(adj_t, "layout", None)
    if isinstance(adj_t, SparseTensor):
        targets, sources, _ = adj_t.coo()
    elif layout == torch.sparse_csr:
        targets, sources = torch.repeat_interleave(adj_t.crow_indices().diff()), adj_t.col_indices()
    elif layout == torch.sparse_coo:
        targets, sources = adj_t._indices()
    else:
        raise ValueError(f"adj_t must be sparse, as CSR or COO, not {layout or type(adj_t)}")
    return sources, targets


def order_of_entries(edge_index: torch.Tensor, num_sources: int) -> torch.Tensor:
    """The order in which a matrix holds these edges."""
    return torch.argsort(edge_index[1] * num_sources + edge_index[0], stable=True)


def part_of(adj_t: Any, edge_index: torch.Tensor, ids: Any, size: tuple[int, int]) -> Any:
    """A matrix of the same kind for a batch's edges, which are in order. Without `ids`, its values
    are 1."""
    sources, targets = edge_index
    if isinstance(adj_t, SparseTensor):
        values = adj_t.storage.value()
    else:
        is_readable = adj_t.layout == torch.sparse_csr or adj_t.is_coalesced()
        values = adj_t.values() if is_readable else adj_t._values()
    if values is not None and ids is None:
        values = values.new_ones(len(sources), *values.shape[1:], device=sources.device)
    elif values is not None:
        values = values[ids.to(values.device)].to(sources.device)

    if isinstance(adj_t, SparseTensor):
        return SparseTensor(targets, None, sources, values, size, is_sorted=True, trust_data=True)
    # An edge that was drawn twice stays two entries, which torch's checks would refuse.
    shape = (*size, *values.shape[1:])
    if adj_t.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            edge_index.flip(0), values, shape, is_coalesced=True, check_invariants=False
        )
    starts = torch.searchsorted(targets, torch.arange(size[0] + 1, device=targets.device))
    return torch.sparse_csr_tensor(starts, sources, values, shape, check_invariants=False)
