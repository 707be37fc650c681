"""Sending ids and rows to the ranks that own them, for any number of tables at once.

    fetch:    sizes > ids          > rows
    deliver:  sizes > ids and rows

Each of those is one all-to-all. Tables whose rows are alike share one sort and one buffer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from ._ranks import Call, Ranks


class Divided(Protocol):
    """What the exchange needs of a table. Ids are any int64s, and are sent unchanged."""

    _ranks: Ranks
    _number: int
    """Identifies the table, and is the same on every rank."""
    _row_shape: tuple[int, ...]
    _row_dtype: torch.dtype
    _bytes_sent: int
    _bytes_received: int

    def _owners(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's rank. For an id that names no row it is -1, or the number of ranks."""

    def _read_own(self, ids: torch.Tensor, out: torch.Tensor) -> None:
        """Reads rows that this rank owns."""


class Request:
    """The distinct ids for tables of one row shape and type, sorted by owner, table and id."""

    def __init__(
        self, tables: Sequence[Divided], ids: Sequence[torch.Tensor], members: list[int]
    ) -> None:
        self.members = members
        """The indices of this request's tables among all the tables of the call."""
        self.tables = [tables[member] for member in members]
        ranks = self.tables[0]._ranks
        given = [ids[member].reshape(-1).to(ranks.device, torch.int64) for member in members]
        self.lengths = [len(some) for some in given]

        # Ids that name no row sort last, as if they belonged to one more rank.
        owners = [
            table._owners(some.contiguous()) for table, some in zip(self.tables, given, strict=True)
        ]
        bins = torch.cat(owners) % (ranks.count + 1) * len(members)
        bins += _table_of_each(torch.tensor([self.lengths], device="cpu"), ranks.device)
        rising, by_id = torch.cat(given).sort(stable=True)
        bins, by_bin = bins[by_id].sort(stable=True)
        rising = rising[by_bin]
        self._is_first = torch.ones_like(bins, dtype=torch.bool)
        self._is_first[1:] = (bins[1:] != bins[:-1]) | (rising[1:] != rising[:-1])

        self.order = by_id[by_bin]
        """The positions of the given ids, sorted."""
        self.starts = self._is_first.nonzero().view(-1)
        """Where in `order` each distinct id begins. Those that name no row come last."""
        counts = bins[self.starts].bincount(minlength=(ranks.count + 1) * len(members))
        counts = counts.cpu().view(-1, len(members))
        self.counts, self.bad_counts = counts[:-1], counts[-1]
        """How many distinct ids each table has for each rank, and how many that name no row."""
        self.ids = rising[self.starts[: int(self.counts.sum())]]

    @functools.cached_property
    def places(self) -> torch.Tensor:
        """For each given id, its place in `ids`, or `len(ids)` if it names no row."""
        in_order = (self._is_first.cumsum(0) - 1).clamp_(max=len(self.ids))
        return torch.empty_like(in_order).scatter_(0, self.order, in_order)


def requests_for(tables: Sequence[Divided], ids: Sequence[torch.Tensor]) -> list[Request]:
    """One request for each kind of row. The tables must belong to one group of ranks."""
    kinds: dict[object, list[int]] = {}
    for member, table in enumerate(tables):
        kinds.setdefault((table._row_shape, table._row_dtype), []).append(member)
    return [Request(tables, ids, members) for members in kinds.values()]


class Found(NamedTuple):
    """One table's answer: id `i` has the row `rows[places[i]]`, which is zeros if it names none."""

    rows: torch.Tensor
    places: torch.Tensor
    has_bad_ids: bool


class Delivered(NamedTuple):
    """What all ranks sent for this rank's rows of one table, lower ranks first."""

    ids: torch.Tensor
    rows: torch.Tensor
    is_used: bool
    """Whether any rank gave an id for the table, whoever owns it."""


def fetch(requests: list[Request]) -> list[Found]:
    """The rows for each table's ids, in three collectives. If a rank cannot read, all raise."""
    arrivals = _send(Call.LOOK_UP, requests, [])
    try:
        served = [_serve(*pair) for pair in zip(requests, arrivals, strict=True)]
    except Exception:
        blank = [_new_rows(r, len(a.ids)).zero_() for r, a in zip(requests, arrivals, strict=True)]
        _answer(requests, arrivals, blank, has_failed=True)
        raise
    found: dict[int, Found] = {}
    for request, rows in zip(requests, _answer(requests, arrivals, served), strict=True):
        each = zip(request.places.split(request.lengths), request.bad_counts.tolist(), strict=True)  # type: ignore[no-untyped-call]
        for member, (places, bad) in zip(request.members, each, strict=True):
            found[member] = Found(rows, places, bad > 0)
    return [found[member] for member in range(len(found))]


def deliver(call: Call, requests: list[Request], rows: list[torch.Tensor]) -> list[Delivered]:
    """Sends a row for each of a request's `ids` to its owner, in two collectives."""
    delivered: dict[int, Delivered] = {}
    for request, arrival in zip(requests, _send(call, requests, rows), strict=True):
        each = arrival.by_table(arrival.ids), arrival.by_table(arrival.rows[0]), arrival.is_used
        delivered |= zip(request.members, map(Delivered, *each), strict=True)
    return [delivered[member] for member in range(len(delivered))]


@dataclass
class _Arrival:
    """What the ranks sent here for one request, in the order of rank and table."""

    counts: torch.Tensor
    is_used: list[bool]
    ids: torch.Tensor
    rows: list[torch.Tensor]
    """The rows, if any were sent."""

    @functools.cached_property
    def table_order(self) -> torch.Tensor:
        return _table_of_each(self.counts, self.ids.device).argsort(stable=True)

    def by_table(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        if len(self.is_used) == 1:
            return [values]
        return values.index_select(0, self.table_order).split(self.counts.sum(0).tolist())  # type: ignore[no-untyped-call, no-any-return]


def _send(call: Call, requests: list[Request], rows: list[torch.Tensor]) -> list[_Arrival]:
    """Sends each rank its message: two counts for each table, then the ids, then any rows."""
    tables = [table for request in requests for table in request.tables]
    ranks = tables[0]._ranks
    counts = torch.cat([request.counts for request in requests], 1)
    lengths = torch.tensor([n for request in requests for n in request.lengths], device="cpu")
    heading = torch.stack([counts, lengths.expand_as(counts)], 1).to(ranks.device)
    sections = [heading, *(request.ids for request in requests), *rows]

    def shares(of_requests: Sequence[torch.Tensor]) -> list[list[int]]:
        return [
            [1] * ranks.count,
            *[each.sum(1).tolist() for each in of_requests] * (1 + bool(rows)),
        ]

    sent, sizes = _pack(sections, shares([request.counts for request in requests]))
    their_sizes = ranks.announce(call, [table._number for table in tables], sizes)
    received = ranks.send(sent, sizes, their_sizes)

    headings = [message[: heading[0].nbytes] for message in received.split(their_sizes)]  # type: ignore[no-untyped-call]
    heard = torch.cat(headings).cpu().view(torch.int64).view(heading.shape)
    widths = [len(request.tables) for request in requests]
    their_counts, is_used = heard[:, 0].split(widths, 1), heard[:, 1].any(0).split(widths)  # type: ignore[no-untyped-call]
    arrived = _unpack(received, sections, shares(their_counts))[1:]
    arrivals = []
    for at, request in enumerate(requests):
        ids, *its_rows = arrived[at :: len(requests)]
        arrivals.append(_Arrival(their_counts[at], is_used[at].tolist(), ids, its_rows))
        nbytes = sum(map(_bytes_of_one, (ids, *its_rows)))
        _count_traffic(request, request.counts * nbytes, their_counts[at] * nbytes)
    return arrivals


def _serve(request: Request, arrival: _Arrival) -> torch.Tensor:
    """The rows that the ranks asked for, in the order of their ids."""
    rows = _new_rows(request, len(arrival.ids))
    outs = rows.split(arrival.counts.sum(0).tolist())  # type: ignore[no-untyped-call]
    for table, ids, out in zip(request.tables, arrival.by_table(arrival.ids), outs, strict=True):
        table._read_own(ids, out)
    return rows if len(outs) == 1 else rows.index_select(0, arrival.table_order.argsort())


def _answer(
    requests: list[Request],
    arrivals: list[_Arrival],
    served: list[torch.Tensor],
    has_failed: bool = False,
) -> list[torch.Tensor]:
    """Sends the served rows back, and returns each request's own, followed by a row of zeros."""
    ranks = requests[0].tables[0]._ranks
    sections = [torch.full((ranks.count,), has_failed, device=ranks.device), *served]
    one_each = [[1] * ranks.count]
    sent, sizes = _pack(sections, one_each + [a.counts.sum(1).tolist() for a in arrivals])
    shares = one_each + [request.counts.sum(1).tolist() for request in requests]
    received = ranks.send(sent, sizes, [sum(of_rank) for of_rank in _sizes(sections, shares)])
    failures, *answers = _unpack(received, sections, shares, zeros=1)
    if not has_failed and True in (failed := failures.tolist()):
        raise RuntimeError(
            f"rank {failed.index(True)} failed on its shard, and has raised the cause"
        )
    for request, arrival, rows in zip(requests, arrivals, answers, strict=True):
        nbytes = _bytes_of_one(rows)
        _count_traffic(request, arrival.counts * nbytes, request.counts * nbytes)
    return answers


def _pack(sections: list[torch.Tensor], shares: list[list[int]]) -> tuple[torch.Tensor, list[int]]:
    """A message for each rank, end to end, and their sizes.

    Rank `r`'s has the next `shares[s][r]` rows of each section `s`.
    """
    sizes = _sizes(sections, shares)
    pieces = [
        _as_bytes(section).split([of_rank[at] for of_rank in sizes])  # type: ignore[no-untyped-call]
        for at, section in enumerate(sections)
    ]
    messages = [piece for of_rank in zip(*pieces, strict=True) for piece in of_rank]
    return torch.cat(messages), [sum(of_rank) for of_rank in sizes]


def _unpack(
    messages: torch.Tensor, like: list[torch.Tensor], shares: list[list[int]], zeros: int = 0
) -> list[torch.Tensor]:
    """The reverse of `_pack`. Each section gets `zeros` rows of zeros at its end."""
    pieces = messages.split([size for of_rank in _sizes(like, shares) for size in of_rank])  # type: ignore[no-untyped-call]
    sections = []
    for at, sample in enumerate(like):
        section = sample.new_empty((sum(shares[at]) + zeros, *sample.shape[1:]))
        padding = messages.new_zeros(zeros * _bytes_of_one(sample))
        torch.cat([*pieces[at :: len(like)], padding], out=_as_bytes(section))
        sections.append(section)
    return sections


def _sizes(sections: list[torch.Tensor], shares: list[list[int]]) -> list[list[int]]:
    """For each rank, the bytes of each section."""
    widths = [_bytes_of_one(section) for section in sections]
    return [
        [rows * width for rows, width in zip(of_rank, widths, strict=True)]
        for of_rank in zip(*shares, strict=True)
    ]


def _count_traffic(request: Request, sent: torch.Tensor, received: torch.Tensor) -> None:
    """Adds bytes, given by rank and table, to the tables' statistics, except this rank's own."""
    rank = request.tables[0]._ranks.rank
    out, back = ((nbytes.sum(0) - nbytes[rank]).tolist() for nbytes in (sent, received))
    for table, table_out, table_back in zip(request.tables, out, back, strict=True):
        table._bytes_sent += table_out
        table._bytes_received += table_back


def _table_of_each(counts: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Each id's table, where `counts[r, t]` ids of table `t` follow one another for each `r`."""
    runs = torch.repeat_interleave(counts.reshape(-1).to(device), output_size=int(counts.sum()))
    return runs % counts.shape[1]


def _new_rows(request: Request, count: int) -> torch.Tensor:
    table = request.tables[0]
    return torch.empty(count, *table._row_shape, dtype=table._row_dtype, device=table._ranks.device)


def _bytes_of_one(rows: torch.Tensor) -> int:
    return math.prod(rows.shape[1:]) * rows.element_size()


def _as_bytes(rows: torch.Tensor) -> torch.Tensor:
    return rows.contiguous().as_strided([rows.numel()], [1]).view(torch.uint8)
