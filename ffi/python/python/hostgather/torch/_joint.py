"""Looking up all of a collection's tables in one native call, and the one gradient of that lookup."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from .._optimizer import Optimizer
from .._torch_rows import check_worker
from ..distributed._owners import Found
from ..distributed._tensor import by_ranks, reading
from . import _views
from ._gradient import Contribution, join
from ._lookup import Lookup, Table, local_part, read
from ._sharded_lookup import fetch_rows, result_of

# The modules by their numbers, which a compiled graph can hold.
collections: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Member(NamedTuple):
    """What a collection knows of a table beside its rows. With no `mode`, they are not pooled."""

    features: list[str]
    mode: str | None


class Batch(NamedTuple):
    """Every key's ids in turn: in bags, or else with `ids_per_key`."""

    ids: torch.Tensor
    offsets: torch.Tensor | None
    weights: torch.Tensor | None
    ids_per_key: list[int] | None

    def pooling(self) -> _native.Pooling:
        return self.offsets, None, self.weights, self.offsets is not None, None

    def ends(self, keys: int) -> list[int]:
        """Where each of that many keys' ids end, after a 0. With bags, it waits for their device."""
        if self.offsets is None:
            return [0, *itertools.accumulate(self.ids_per_key or ())]
        bags = (len(self.offsets) - 1) // keys
        return self.offsets[::bags].tolist() if bags else [0] * (keys + 1)

    def lookups(
        self, members: list[Member], keys: Sequence[str]
    ) -> Iterator[tuple[int, str, Lookup]]:
        """In the order of a result, each feature's table, its name, and its own ids and bags."""
        (ids, offsets, weights, _), ends = self, self.ends(len(keys))
        places = {name: key for key, name in enumerate(keys)}
        bags = 0 if offsets is None else (len(offsets) - 1) // len(keys)
        for index, member in enumerate(members):
            for name in member.features:
                if (key := places.get(name)) is None:
                    raise ValueError(f"the batch lacks the feature {name!r}; its keys are {keys}")
                own = slice(ends[key], ends[key + 1])
                if offsets is None:
                    yield index, name, Lookup(ids[own])
                else:
                    starts = offsets[key * bags : (key + 1) * bags + 1] - own.start
                    factors = None if weights is None else weights[own]
                    yield index, name, Lookup(ids[own], starts, factors, member.mode, True)


class JointTables:
    """A collection's tables, for batches with one order of keys."""

    def __init__(
        self, tables: list[Table], members: list[Member], keys: Sequence[str] | None
    ) -> None:
        self.tables, self.members, self.keys = tables, members, list(keys or ())
        self.are_distinct = len(set(map(id, tables))) == len(tables)
        """False if two weights stand for one table. They must then take their steps in turn."""
        described = [
            (local_part(table)._source, member.features, member.mode or "sum")
            for table, member in zip(tables, members, strict=True)
        ]
        self.native = _native.Collection(described, keys)
        self._wraps_a_tensor = any(source.tensor is not None for source, *_ in described)
        self._sharded: dict[Any, list[Any]] = by_ranks(tables, lambda table: table)
        self._sharded.pop(None, None)

    def read(self, batch: Batch) -> torch.Tensor:
        """As float32: a row for each bag of a key or, without pooling, every feature's rows in one axis."""
        check_worker(batch.ids.device)
        if not self._sharded:
            return self._read_in_place(batch)
        if not all(table._is_shared for tables in self._sharded.values() for table in tables):
            return self._read_from_owners(batch)
        with contextlib.ExitStack() as stack:
            for tables in self._sharded.values():
                stack.enter_context(reading(tables))
            return self._read_in_place(batch)

    def _read_in_place(self, batch: Batch) -> torch.Tensor:
        if batch.ids_per_key is None:
            return self.native.gather_pooled(batch.ids, batch.pooling())  # type: ignore[no-any-return]
        return self.native.gather(batch.ids, batch.ids_per_key)  # type: ignore[no-any-return]

    def _read_from_owners(self, batch: Batch) -> torch.Tensor:
        """One exchange brings the rows of all the tables that are on several hosts."""
        features: list[tuple[Any, str, Lookup]] = [
            (self.tables[index], name, lookup)
            for index, name, lookup in batch.lookups(self.members, self.keys)
        ]
        found: dict[int, Found] = {}
        for ranks, some in by_ranks(features, lambda feature: feature[0]).items():
            if ranks is not None and (some := [each for each in some if not each[0]._is_shared]):
                fetched = fetch_rows([each[0] for each in some], [each[2].ids for each in some])
                found |= zip([id(each[2]) for each in some], fetched, strict=True)
        results, device = [], batch.ids.device
        for table, name, lookup in features:
            with naming(name):
                if id(lookup) in found:
                    rows = result_of(lookup, table, found[id(lookup)]).to(device, torch.float32)
                else:
                    rows = read(table, lookup, device, torch.float32)
            results.append(rows if lookup.mode else rows.flatten())
        return torch.cat(results, -1)

    def step(self, optimizers: list[Optimizer | None], batch: Batch, rows: torch.Tensor) -> None:
        """One step of all the optimisers: one for each table, or None to leave it as it is."""
        natives = [None if each is None else each._native for each in optimizers]
        self.native.step(natives, batch.ids, batch.pooling(), batch.ids_per_key, rows)
        # Most programs keep no view, and a collection may have hundreds of tables.
        if _views.table_under or self._wraps_a_tensor:
            for optimizer in filter(None, optimizers):
                optimizer.table._source.tell_autograd()


@contextlib.contextmanager
def naming(feature: str) -> Iterator[None]:
    """Has the error for a bad id say which feature has it."""
    try:
        yield
    except IndexError as error:
        raise IndexError(f"in feature {feature!r}: {error}") from None


class JointGradient:
    """The gradient of one lookup, for all of its tables."""

    def __init__(self, joint: JointTables, batch: Batch, result_gradient: torch.Tensor) -> None:
        """It copies what it keeps, since callers and compiled code reuse their buffers."""
        ids, offsets, weights, ids_per_key = batch
        self.joint, self.rows = joint, _copy(result_gradient)
        self.batch = Batch(_copy(ids), _copy(offsets), _copy(weights), ids_per_key)

    def shares(self) -> Iterator[Share]:
        """Each table's, in order."""
        fields = zip(itertools.repeat(self), range(len(self.joint.tables)))
        # `Share(...)` would run Python code for each table.
        return map(tuple.__new__, itertools.repeat(Share), fields)

    @functools.cached_property
    def contributions(self) -> list[Contribution]:
        """Each table's own. Dividing a pooled batch waits for its device."""
        joint, first = self.joint, 0
        of_table: list[list[Contribution]] = [[] for _ in joint.tables]
        for index, _, lookup in self.batch.lookups(joint.members, joint.keys):
            width = joint.tables[index].shape[1] * (1 if lookup.mode else len(lookup.ids))
            rows, first = self.rows[..., first : first + width], first + width
            of_table[index].append(Contribution.of(lookup, rows, joint.tables[index]))
        return [join(parts, table) for parts, table in zip(of_table, joint.tables, strict=True)]


class Share(NamedTuple):
    """One table's part of a `JointGradient`. It is cut out only if something but a step needs it."""

    whole: JointGradient
    table_index: int

    def plain(self) -> Contribution:
        return self.whole.contributions[self.table_index]


def _copy(tensor: Any) -> Any:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
