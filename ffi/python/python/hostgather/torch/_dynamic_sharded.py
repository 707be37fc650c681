"""A table that grows, divided among ranks. Each id belongs to the rank that its hash names.

    lookup:  distinct ids, and how often each came > their rows, and their rows' addresses
    step:    which lookups the gradient is from    > addresses and gradients

An address is `row * ranks + owner`, or -1 for an id with no row. The owner holds a lookup's rows for
as long as any rank has its `Ticket`, so an address cannot come to mean another id.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from .. import _native
from .._frameworks.numpy import as_bits
from .._tensor import UnifiedTensor
from ..distributed._owners import deliver
from ..distributed._ranks import Call, Ranks
from . import _dynamic_ids
from ._dynamic_ids import Array
from ._dynamic_parts import Arrays, Part, parts_of
from ._dynamic_table import UNPOOLED, DynamicTable, HostIds, Tensors, arrays_of, tensors_of
from ._gradient import Contribution, for_owners

_CPU = torch.device("cpu")


class Ticket:
    """Stands for one lookup, in a result's graph and then in the gradient."""

    def __init__(self, number: int) -> None:
        self.number = number


class Fetched(NamedTuple):
    """A row and its address for each id."""

    rows: torch.Tensor
    addresses: torch.Tensor
    ticket: Ticket


class _Asked(NamedTuple):
    ids: Array
    sightings: Array | None
    """How often each id came, if this rank is training."""
    kinds: set[str]
    """Of the rank's whole batch."""
    tickets: list[int]
    """Those that the rank still has."""


class _Addressed(UnifiedTensor):
    """An empty table, with what `deliver` needs to send a gradient to its owners."""

    def __init__(self, dim: int, ranks: Ranks) -> None:
        with torch.inference_mode(False):
            super().__init__(torch.empty(0, dim, dtype=torch.float32, device="cpu"))
        self._ranks, self._number = ranks, next(ranks.table_numbers)
        self._row_shape, self._row_dtype = (dim,), torch.float32
        self._bytes_sent = self._bytes_received = 0

    def _owners(self, addresses: torch.Tensor) -> torch.Tensor:
        return (addresses % self._ranks.count).masked_fill_(addresses < 0, -1)


class ShardedDynamicTable(DynamicTable):
    """`native` is this rank's part. `options` are those of the whole."""

    no_rows: Any
    is_sharded = True

    def __init__(self, dim: int, options: dict[str, Any], ranks: Ranks) -> None:
        most = options["max_rows"]
        if most is not None and most < ranks.count:
            raise ValueError(
                f"max_rows is {most}, which cannot be divided among {ranks.count} ranks"
            )
        super().__init__(dim, options)
        self.ranks, self.no_rows = ranks, _Addressed(dim, ranks)
        self._tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()
        self._held: dict[int, _native.Found] = {}
        self._numbers = itertools.count()
        # Every rank has the same values of these.
        self._len, self._kinds = 0, set[str]()
        self._is_half_way = self._has_lost_changes = False
        self._divide_max_rows([0] * ranks.count)

    def len(self) -> int:
        return self._len

    def checking_arguments(self) -> contextlib.AbstractContextManager[None]:
        return self.ranks.announcing_failure(Call.LOOK_UP)

    def fetch(self, ids: HostIds, admits: bool) -> Fetched:
        """A lookup, in four collectives. If it fails on any rank, it raises on all."""
        with self.checking_arguments():
            self._check_whole()
            distinct, places, owners = self._distinct(ids)
            sightings = np.bincount(places, minlength=len(distinct))
            shared = _dynamic_ids.kinds_of(distinct), [each.number for each in self._tickets]
            of_rank = [np.flatnonzero(owners == rank) for rank in range(self.ranks.count)]
            asking = [
                _Asked(distinct[at], sightings[at] if admits else None, *shared) for at in of_rank
            ]
        asked = self._exchange(Call.LOOK_UP, asking)
        self._note_kinds(asked)
        ticket = Ticket(next(self._numbers))
        try:
            answers, failure = self._serve(asked, ticket), None
        except Exception as error:  # noqa: BLE001
            answers, failure = [f"{type(error).__name__}: {error}"] * len(asked), error
        # Exchange lengths even after a failure: other ranks' parts may have grown.
        heard = self._exchange(Call.LOOK_UP, [(self.native.len(), each) for each in answers])
        self._len = sum(length for length, _ in heard)
        self._raise_any_failure([answer for _, answer in heard], failure)
        self._tickets.add(ticket)
        rows, addresses = (np.concatenate([answer[at] for _, answer in heard]) for at in (0, 1))
        places = np.concatenate(of_rank).argsort()[places]
        return Fetched(torch.from_numpy(rows[places]), torch.from_numpy(addresses[places]), ticket)

    def _note_kinds(self, asked: list[_Asked]) -> None:
        kept = set(self._kinds) if self._len else set()
        _dynamic_ids.check_kinds(kept.union(*(each.kinds for each in asked)), are_kept=False)
        kept.update(*(each.kinds for each in asked if each.sightings is not None))
        _dynamic_ids.check_kinds(kept, are_kept=True)
        self._kinds = kept

    def _serve(self, asked: list[_Asked], ticket: Ticket) -> list[Any]:
        """The rows and addresses for each rank."""
        live = {number for each in asked for number in each.tickets}
        self._held = {number: found for number, found in self._held.items() if number in live}
        seen = [each.ids.repeat(each.sightings) for each in asked if each.sightings is not None]
        if seen:
            self.native.look_up(HostIds.of(_dynamic_ids.joined(seen)).native, True)
        ids = HostIds.of(_dynamic_ids.joined([each.ids for each in asked]))
        found = self._held[ticket.number] = self.native.look_up(ids.native, False)
        rows = self.read(found, UNPOOLED, ids.shape, _CPU, torch.float32).numpy()
        numbers = as_bits(found.rows())
        addresses = np.where(numbers < 0, -1, numbers * self.ranks.count + self.ranks.rank)
        ends = np.cumsum([len(each.ids) for each in asked])[:-1]
        return list(zip(np.split(rows, ends), np.split(addresses, ends), strict=True))

    def _raise_any_failure(self, answers: list[Any], own: Exception | None) -> None:
        for rank, answer in enumerate(answers):
            if isinstance(answer, str):
                kind, _, cause = answer.partition(": ")
                where = f"in rank {rank}'s part of the table"
                if (most := self.options["max_rows"]) is not None:
                    where += f", which has its share of max_rows={most}"
                error = {"ValueError": ValueError, "MemoryError": MemoryError}.get(kind)
                raise (error or RuntimeError)(f"{where}: {cause if error else answer}") from own

    def step(self, optimizer: _native.DynamicOptimizer, gradient: Contribution) -> None:
        """Applies the mean of the ranks' gradients, unless no rank has one."""
        with self.ranks.announcing_failure(Call.STEP):
            self._check_whole()
            sent = for_owners([self.no_rows], [gradient])
        own = {ticket.number for ticket in gradient.holds}
        numbers = set[int]().union(*self._exchange(Call.STEP, [own] * self.ranks.count))
        if not numbers:
            return
        ((addresses, rows, _),) = deliver(Call.STEP, *sent)
        self._is_half_way = True
        with self.ranks.announcing_failure(Call.STEP):
            holds = tuple(self._held[number] for number in numbers)
            mean = Contribution(addresses.cpu() // self.ranks.count, rows.cpu(), holds=holds)
            super().step(optimizer, mean)
        self.ranks.announce(Call.STEP)
        self._is_half_way = False

    def ids(self) -> torch.Tensor | list[str]:
        def own() -> Array:
            ids = DynamicTable.ids(self)
            return (
                np.array([id.encode() for id in ids], object)
                if isinstance(ids, list)
                else ids.numpy()
            )

        ids, _ = _dynamic_ids.in_order(self.ranks.from_each(Call.LIST, own))
        if ids.dtype == np.uint8:
            return [id.decode() for id in _dynamic_ids.unpacked(ids)]
        return torch.from_numpy(ids)

    def remove(self, ids: Any) -> int:
        with self.ranks.announcing_failure(Call.CHANGE):
            distinct, _, owners = self._distinct(HostIds.of(ids))
            kinds = _dynamic_ids.kinds_of(distinct)
            asking = [(distinct[owners == rank], kinds) for rank in range(self.ranks.count)]
        own, all_kinds = zip(*self._exchange(Call.CHANGE, asking), strict=True)
        _dynamic_ids.check_kinds((self._kinds if self._len else set()).union(*all_kinds), False)
        with self.ranks.announcing_failure(Call.CHANGE):
            count = super().remove(_dynamic_ids.joined(own))
        removed = sum(self._exchange(Call.CHANGE, [count] * self.ranks.count))
        self._len -= removed
        return removed

    def take_changes(self) -> Tensors:
        self._check_whole()
        # A failure here loses some parts' changes, so the next call must return the whole table.
        is_whole, self._has_lost_changes = self._has_lost_changes, True
        of_each = self.ranks.from_each(Call.TAKE, lambda: _numpy(self.native.take_changes()))
        number, is_any_whole = np.max([theirs["counters"] for theirs in of_each], 0)
        is_whole = is_whole or bool(is_any_whole)
        if is_whole and not all(theirs["counters"][1] for theirs in of_each):
            of_each = self.ranks.from_each(Call.TAKE, lambda: _numpy(self.native.save()))

        def in_order(name: str, parts: list[Arrays]) -> tuple[Array, Array]:
            return _dynamic_ids.in_order([_dynamic_ids.unpacked(part[name]) for part in parts])

        def join() -> None:
            changes["ids"], order = in_order("ids", of_each)
            changes["rows"] = np.concatenate([theirs["rows"] for theirs in of_each])[order]
            changes["removed"], _ = in_order("removed", [] if is_whole else of_each)

        changes = {"counters": np.array([number, is_whole], np.int64)}
        self.ranks.from_each(Call.TAKE, join)
        self._has_lost_changes = False
        return {name: torch.from_numpy(array) for name, array in changes.items()}

    def apply_changes(self, changes: Mapping[str, Any]) -> None:
        raise RuntimeError(
            "a sharded table cannot follow another; apply changes to an unsharded one"
        )

    def to_save(self, arrays: Mapping[str, _native.Array]) -> dict[str, Any]:
        self._check_whole()
        return parts_of(self.ranks, tensors_of(arrays))

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """Every rank gives the whole checkpoint, or its own part from `save`."""
        own: Arrays = {}

        def choose() -> tuple[int, set[str]]:
            own.update(self._own_part(checkpoint, self.ranks.rank))
            ids = _dynamic_ids.unpacked(own["ids"])
            return len(ids), _dynamic_ids.kinds_of(ids)

        lengths, kinds = zip(*self.ranks.from_each(Call.CHANGE, choose), strict=True)
        _dynamic_ids.check_kinds(set[str]().union(*kinds), are_kept=True)
        self._divide_max_rows(list(lengths))
        self._is_half_way = True
        self.ranks.from_each(Call.CHANGE, lambda: DynamicTable.load(self, own))
        self._len, self._kinds, self._is_half_way = sum(lengths), set[str]().union(*kinds), False

    def load_state(
        self, saved: Mapping[str, Any], load: Callable[[Mapping[str, Any]], None]
    ) -> None:
        self.ranks.from_each(Call.CHANGE, lambda: load(self._own_part(saved, self.ranks.rank)))

    def from_first_rank(self, whole: Mapping[str, Any] | None) -> dict[str, Any]:
        """This rank's part of a checkpoint or a state that only the first rank has."""
        own: Arrays = {}
        for receiver in range(self.ranks.count):
            messages: list[Arrays | None] = [None] * self.ranks.count
            with self.ranks.announcing_failure(Call.SHARD):
                messages[receiver] = None if whole is None else self._own_part(whole, receiver)
            own = self._exchange(Call.SHARD, messages)[0] or own
        return {name: Part(self.ranks, own, name) for name in own}

    def _own_part(self, saved: Mapping[str, Any], rank: int) -> Arrays:
        if all(isinstance(part, Part) and part.ranks is self.ranks for part in saved.values()):
            return {name: part.arrays[part.name] for name, part in saved.items()}
        whole = _numpy(arrays_of(saved))
        if "ids" not in whole:
            raise ValueError(f'there is no "ids" in the checkpoint, only {sorted(whole)}')
        ids = _dynamic_ids.unpacked(whole.pop("ids"))
        _, places, owners = self._distinct(HostIds.of(ids))
        if len(owners) < len(ids):
            raise ValueError('an id is repeated in "ids" of the checkpoint')
        is_own = owners[places] == rank
        own = {"ids": _dynamic_ids.packed(ids[is_own])}
        for name, array in whole.items():
            if name == "waiting" and array.shape[1:] == (3,):
                own[name] = array[self._owners(array[:, 0]) == rank]
            elif name == "counters" or (name == "scores" and not len(array)):
                own[name] = array
            elif array.shape[:1] == (len(ids),):
                own[name] = array[is_own]
            else:
                raise ValueError(f"{name!r} has the shape {array.shape}, for {len(ids)} ids")
        if "rows" in own:
            # So that a checkpoint that does not fit is refused before any part has changed.
            self._check_fit(own)
        return own

    def _check_fit(self, own: Arrays) -> None:
        wanted = {"rows": (np.float32, self.dim), "scores": (np.int64, 2), "waiting": (np.int64, 3)}
        for name, (dtype, width) in wanted.items():
            if name not in own or own[name].dtype != dtype or own[name].shape[1:] != (width,):
                raise ValueError(
                    f"the checkpoint needs {name!r}, as rows of {width} {dtype.__name__}"
                )

    def _divide_max_rows(self, lengths: list[int]) -> None:
        """Evenly, but a part that has more ids than its share gets room from the others."""
        most, count = self.options["max_rows"], self.ranks.count
        if most is None:
            return
        if sum(lengths) > most:
            raise ValueError(f"the table would have {sum(lengths)} ids, but its max_rows is {most}")
        shares = [max(length, (most + rank) // count) for rank, length in enumerate(lengths)]
        while excess := sum(shares) - most:
            roomy = [rank for rank in range(count) if shares[rank] > lengths[rank]][:excess]
            for rank in roomy:
                shares[rank] -= min(shares[rank] - lengths[rank], excess // len(roomy))
        self.native.set_max_rows(shares[self.ranks.rank])

    def _distinct(self, ids: HostIds) -> tuple[Array, Array, Array]:
        """Each id once, where each given id stands among those, and their owners."""
        found = _numpy(self.native.distinct(ids.native))
        owners = self._owners(found["fingerprints"])
        return _dynamic_ids.unpacked(found["ids"]), found["places"], owners

    def _owners(self, fingerprints: Array) -> Array:
        return fingerprints.astype(np.uint64) % np.uint64(self.ranks.count)

    def _exchange(self, call: Call, messages: list[Any]) -> list[Any]:
        return self.ranks.exchange(call, messages, [self.no_rows._number])

    def _check_whole(self) -> None:
        if self._is_half_way:
            raise RuntimeError(
                "a rank failed, so this table may hold half a step or half a checkpoint; load a checkpoint"
            )

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "a sharded table that grows cannot be copied or pickled, since this rank has only a "
            "part of it; give its state_dict to hostgather.torch.save on every rank"
        )


def _numpy(arrays: Mapping[str, _native.Array]) -> Arrays:
    return {name: as_bits(array) for name, array in arrays.items()}
