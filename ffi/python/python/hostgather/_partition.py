"""Which rank holds which row. Nothing here communicates."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ._gather import plain_ids


@dataclass
class Request:
    """Some ids, merged and ordered by the rank that holds their rows."""

    rows: torch.Tensor
    """The distinct rows, each numbered within its own shard."""
    counts: torch.Tensor
    """How many of them each rank holds."""
    places: torch.Tensor
    """For each id, its place in `rows`, or `len(rows)` if it names none."""


def as_ids(ids: Any) -> torch.Tensor:
    """Integers from any framework, where they are."""
    if not isinstance(ids, torch.Tensor):
        # The key of `table[a, b]` would pass for two ids.
        array = np.array(None if isinstance(ids, tuple) else plain_ids(ids))
        if array.dtype.kind not in "iu":
            found = type(ids).__name__ if array.dtype == object else array.dtype
            raise TypeError(f"ids must be integers, not {found}")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    return ids


class Partition:
    """The shards' lengths, and how the table's rows are dealt out to them."""

    def __init__(self, kind: str, lengths: list[int]) -> None:
        if kind not in ("range", "remainder"):
            raise ValueError(f'partition must be "range" or "remainder", not {kind!r}')
        self.kind, self.lengths, self.rows = kind, lengths, sum(lengths)
        self._starts = [0, *itertools.accumulate(lengths)]
        if kind == "remainder" and lengths != (even := _even_lengths(self.rows, len(lengths))):
            raise ValueError(f"by remainder, the shards must have {even} rows, not {lengths}")

    @classmethod
    def evenly(cls, kind: str, rows: int, ranks: int) -> Partition:
        return cls(kind, _even_lengths(rows, ranks))

    def rows_of(self, rank: int) -> range:
        if self.kind == "range":
            return range(self._starts[rank], self._starts[rank + 1])
        return range(rank, self.rows, len(self.lengths))

    def request(self, ids: torch.Tensor, bounds: str) -> Request:
        rows, named = self._resolve(ids.reshape(-1), bounds)
        starts, ranks = torch.tensor(self._starts, device=ids.device), len(self.lengths)
        # With rows numbered through the shards end to end, one sort both merges and groups them.
        if self.kind == "remainder":
            rows = starts[rows % ranks] + rows // ranks
        distinct, places = torch.unique(rows.where(named, self.rows), return_inverse=True)
        counts = torch.searchsorted(distinct, starts).diff()
        own_starts = starts[:-1].repeat_interleave(counts)
        return Request(distinct[: len(own_starts)] - own_starts, counts, places)

    def no_request(self, device: torch.device) -> Request:
        return self.request(torch.empty(0, dtype=torch.int64, device=device), "raise")

    def _resolve(self, ids: torch.Tensor, bounds: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The bounds rule: each id's row, and whether it names one."""
        if bounds not in ("raise", "zero", "remainder"):
            raise ValueError(f'bounds must be "raise", "zero" or "remainder", not {bounds!r}')
        # The upper half of uint64 turns negative here.
        rows, count, wraps = ids.to(torch.int64), self.rows, ids.dtype == torch.uint64
        if bounds == "remainder" and count > 0:
            rows = (rows % count + (rows < 0) * (2**64 % count if wraps else 0)) % count
        elif bounds == "raise" and not wraps:
            rows = rows + (rows < 0) * count
        named = (rows >= 0) & (rows < count)
        if bounds != "zero" and not named.all():
            position = int(named.logical_not().nonzero()[0])
            raise IndexError(
                f"id {ids[position].item()} at position {position} is out of range "
                f"for a table of {count} rows"
            )
        return rows, named


def _even_lengths(rows: int, ranks: int) -> list[int]:
    return [len(range(rank, rows, ranks)) for rank in range(ranks)]
