"""Lookups in tables whose rows are on several hosts: all of them in one exchange."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from .. import _native
from .._arrays import integers
from ..distributed import ShardedTensor
from ..distributed._owners import Found, fetch, requests_for

if TYPE_CHECKING:
    from ._lookup import Lookup


def fetch_rows(tables: Sequence[ShardedTensor], ids: Sequence[torch.Tensor]) -> list[Found]:
    """The rows for each table's ids. It is a collective, in which a bad id holds up nobody."""
    for table in tables:
        table._check_whole()
    return fetch(requests_for(tables, ids))


def result_of(lookup: Lookup, table: ShardedTensor, found: Found) -> torch.Tensor:
    """The rows or bags, on the device that the exchange used."""
    if found.has_bad_ids:
        _native.resolve_ids(integers(lookup.ids), len(table), "strict")
    rows, places = found.rows, found.places.view(lookup.ids.shape)
    if lookup.mode is None:
        return rows[places]
    if rows.dtype not in (torch.float32, torch.float64):
        # Sums are kept in float32. The rows may be those of many tables, so only these are converted.
        rows = F.pad(rows[found.places].float(), (0, 0, 0, 1))
        places = torch.arange(places.numel(), device=rows.device).view(places.shape)
    zeros = len(rows) - 1
    if lookup.padding_idx is not None:
        places = places.masked_fill(lookup.ids.to(rows.device) == lookup.padding_idx, zeros)
    return F.embedding_bag(
        places,
        rows,
        None if lookup.offsets is None else lookup.offsets.to(rows.device, torch.int64),
        mode=lookup.mode,
        per_sample_weights=None if lookup.weights is None else lookup.weights.detach().to(rows),
        include_last_offset=lookup.include_last_offset,
        padding_idx=None if lookup.padding_idx is None else zeros,
    )
