"""Which rank owns which row. Nothing here communicates."""

from __future__ import annotations

import itertools
import math

import torch


class Partition:
    """The shards' lengths, and how the table's rows are dealt out to them."""

    def __init__(self, kind: str, lengths: list[int]) -> None:
        if kind not in ("range", "remainder"):
            raise ValueError(f'partition must be "range" or "remainder", not {kind!r}')
        self.kind, self.lengths, self.rows = kind, lengths, sum(lengths)
        self._starts = [0, *itertools.accumulate(lengths)]
        self._starts_on: dict[torch.device, torch.Tensor] = {}
        if kind == "remainder" and lengths != (even := _even_lengths(self.rows, len(lengths))):
            raise ValueError(f"by remainder, the shards must have {even} rows, not {lengths}")

    @classmethod
    def evenly(cls, kind: str, rows: int, ranks: int) -> Partition:
        return cls(kind, _even_lengths(rows, ranks))

    def rows_of(self, rank: int) -> range:
        if self.kind == "range":
            return range(self._starts[rank], self._starts[rank + 1])
        return range(rank, self.rows, len(self.lengths))

    def owners(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's rank. For an id outside the table it is -1, or the number of ranks."""
        if self.kind == "remainder":
            return (ids % len(self.lengths)).masked_fill_((ids < 0) | (ids >= self.rows), -1)
        if ids.device not in self._starts_on:
            self._starts_on[ids.device] = torch.tensor(self._starts, device=ids.device)
        return torch.bucketize(ids, self._starts_on[ids.device], right=True) - 1

    def within_shard(self, ids: torch.Tensor, rank: int) -> torch.Tensor:
        """The places in `rank`'s shard of `ids`, all of which that rank owns."""
        return ids - self._starts[rank] if self.kind == "range" else ids // len(self.lengths)


def common_rows(one: range, other: range) -> range:
    """The intersection of two ranges with positive steps."""
    step = math.lcm(one.step, other.step)
    start, stop = max(one.start, other.start), min(one.stop, other.stop)
    firsts = (row for row in range(start, min(stop, start + step)) if row in one and row in other)
    return range(next(firsts, stop), stop, step)


def places_in(rows: range, some: range) -> range:
    """The indices in `rows` of `some`, which is a subset of it."""
    if len(some) == 0:
        return range(0)
    return range(rows.index(some[0]), rows.index(some[-1]) + 1, max(1, some.step // rows.step))


def as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)


def _even_lengths(rows: int, ranks: int) -> list[int]:
    return [len(range(rank, rows, ranks)) for rank in range(ranks)]
