"""One rank's rows of a sharded tensor, and its part in torch's operations on the whole."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._source import pieces_of
from ..distributed._partition import as_slice, common_rows, places_in
from ..distributed._ranks import Call, Ranks
from . import _views

_aten = torch.ops.aten
# torch draws normal numbers this many at a time.
_DRAWN_TOGETHER = 16

Write = Callable[[], object]


@dataclass(frozen=True)
class OwnRows:
    local: torch.Tensor
    own: range
    """Which rows of the whole those are."""
    rows: int
    """How many the whole has."""
    ranks: Ranks | None = None
    """None for a shard that was loaded from a file."""
    of_each_rank: tuple[range, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.local.shape[1:])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.local.shape[1:]) * self.local.element_size()

    def take(self, some: range) -> torch.Tensor:
        """A view of those rows of the whole, which must be among its own."""
        return self.local[as_slice(places_in(self.own, some))]

    def within(self, rows: range) -> OwnRows:
        """Its part of the tensor that those rows make up."""
        own, *of_each_rank = (
            places_in(rows, common_rows(rows, theirs)) for theirs in (self.own, *self.of_each_rank)
        )
        local = self.take(common_rows(rows, self.own))
        return OwnRows(local, own, len(rows), self.ranks, tuple(of_each_rank))

    def with_local(self, local: torch.Tensor) -> OwnRows:
        return replace(self, local=local)

    def share_of(self, other: torch.Tensor | OwnRows) -> torch.Tensor:
        """The rows of an operand that go with its own, as torch broadcasts them."""
        if isinstance(other, torch.Tensor):
            return (
                other.cpu().expand(self.shape)[as_slice(self.own)] if other.dim() else other.cpu()
            )
        if other.rows != self.rows or common_rows(self.own, other.own) != self.own:
            raise ValueError(
                f"this rank owns rows {self.own} of {self.rows}, and was given only {other.own} of "
                f"{other.rows}; a shard loads only on the rank that saved it, of as many ranks"
            )
        return other.take(self.own)

    def writer(self, func: Any, args: Any, options: dict[str, Any]) -> Write | None:
        """A function that does this rank's part of an in-place operation, or None."""
        operation = func.overloadpacket
        if operation is _aten.copy_:
            return self._copier(args[0])
        if operation is _aten.eye:
            return self._write_identity
        if operation is _aten.index_put_:
            return self._putter(*args)
        if torch.Tag.nondeterministic_seeded in func.tags:
            return self._drawer(lambda out: func(out, *args, **options), options.get("generator"))
        if torch.Tag.pointwise in func.tags or operation in (_aten.fill_, _aten.zero_):
            args, options = tree_map_only((torch.Tensor, OwnRows), self.share_of, (args, options))
            return lambda: func(self.local, *args, **options)
        return None

    def _copier(self, source: torch.Tensor | OwnRows) -> Write:
        rows = self.own
        if isinstance(source, OwnRows):
            source, rows = self.share_of(source), range(len(rows))
        elif tuple(source.shape) != self.shape:
            source = source.expand(self.shape)

        def copy() -> None:
            for place, piece in _views.pieces(source, rows):
                self.local[place].copy_(piece)

        return copy

    def _write_identity(self) -> None:
        self.local.zero_()
        for row in common_rows(self.own, range(self.local.shape[1])):
            self.local[self.own.index(row), row] = 1

    def _putter(self, key: list[Any], values: Any, accumulate: bool = False) -> Write | None:
        """For `whole[ids] = values`."""
        if len(key) > 1 or key[0].dtype not in (torch.int64, torch.int32):
            return None
        given, own = key[0].cpu().long(), self.own
        if ((given < -self.rows) | (given >= self.rows)).any():
            raise IndexError(f"an id is out of range for a table of {self.rows} rows")
        ids = given % max(1, self.rows)
        is_own = (ids >= own.start) & (ids < own.stop) & ((ids - own.start) % own.step == 0)
        values = values.cpu().expand(ids.shape + self.local.shape[1:])[is_own]
        places = (ids[is_own] - own.start) // own.step
        return functools.partial(self.local.index_put_, (places,), values, accumulate)

    def _drawer(self, draw: Callable[[torch.Tensor], torch.Tensor], generator: Any) -> Write:
        """A writer of random rows.

        Ranks with the same seed would draw equal shards, so then each draws the whole and keeps its
        own rows.
        """
        state = (generator or torch.default_generator).get_state().numpy().tobytes()
        ranks = self.ranks
        if ranks is None or len(set(ranks.from_each(Call.CHANGE, lambda: state))) == ranks.count:
            return lambda: draw(self.local)

        def draw_all() -> None:
            # Cutting at multiples of _DRAWN_TOGETHER rows gives the same numbers as a single draw.
            runs = pieces_of(self.rows // _DRAWN_TOGETHER, self.row_bytes * _DRAWN_TOGETHER)
            cuts = [0, *(piece.start * _DRAWN_TOGETHER for piece in runs[1:]), self.rows]
            for start, stop in itertools.pairwise(cuts):
                part = self.within(range(start, stop))
                part.local.copy_(part.share_of(draw(self.local.new_empty(part.shape))))

        return draw_all

    def collect(self, rows: range, receiver: int) -> torch.Tensor:
        """Those rows of the whole on the rank `receiver`, and none elsewhere. It is a collective."""
        assert self.ranks is not None
        ranks, part = self.ranks, self.within(rows)
        own = part.local.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        sizes = [len(own) * (rank == receiver) for rank in range(ranks.count)]
        their_sizes = ranks.announce(Call.SAVE, [self.rows, rows.start], sizes)
        received = ranks.send(own.to(ranks.device), sizes, their_sizes).cpu().view(self.local.dtype)
        if ranks.rank != receiver:
            return received
        whole = received.new_empty(part.shape)
        counts = [len(theirs) for theirs in part.of_each_rank]
        pieces = received.view(part.shape).split(counts)  # type: ignore[no-untyped-call]
        for theirs, piece in zip(part.of_each_rank, pieces, strict=True):
            whole[as_slice(theirs)] = piece
        return whole
