"""Looking up all of a collection's tables in one native call, and the one gradient of that lookup."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from .._optimizer import Optimizer
from .._tensor import UnifiedTensor
from .._torch_rows import check_worker
from ._gradient import Contribution, join
from ._lookup import Lookup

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


class JointTables:
    """A collection's tables, for batches with one order of keys."""

    def __init__(
        self, tables: list[UnifiedTensor], members: list[Member], keys: Sequence[str] | None
    ) -> None:
        self.tables, self.members, self.keys = tables, members, list(keys or ())
        described = [
            (table._source, member.features, member.mode or "sum")
            for table, member in zip(tables, members, strict=True)
        ]
        self.native = _native.Collection(described, keys)

    def read(self, batch: Batch) -> torch.Tensor:
        """As float32: a row for each bag of a key or, without pooling, every feature's rows in one axis."""
        check_worker(batch.ids.device)
        if batch.ids_per_key is None:
            return self.native.gather_pooled(batch.ids, batch.pooling())  # type: ignore[no-any-return]
        return self.native.gather(batch.ids, batch.ids_per_key)  # type: ignore[no-any-return]

    def features(self) -> Iterator[tuple[int, int, int]]:
        """In the order of a result, each feature's table, its place among the keys, and its width."""
        for index, (table, member) in enumerate(zip(self.tables, self.members, strict=True)):
            for name in member.features:
                yield index, self.keys.index(name), table.shape[1]


class JointGradient:
    """The gradient of one lookup, for all of its tables."""

    def __init__(self, joint: JointTables, batch: Batch, result_gradient: torch.Tensor) -> None:
        """It copies what it keeps, since callers and compiled code reuse their buffers."""
        ids, offsets, weights, ids_per_key = batch
        self.joint, self.rows = joint, _copy(result_gradient)
        self.batch = Batch(_copy(ids), _copy(offsets), _copy(weights), ids_per_key)

    def apply(self, optimizers: list[Optimizer | None]) -> None:
        """One step of all the optimisers: one for each table, or None to leave it as it is."""
        natives = [None if each is None else each._current() for each in optimizers]
        written = [source for each in optimizers if each is not None for source in each._sources]
        batch = self.batch.ids, self.batch.pooling(), self.batch.ids_per_key
        self.joint.native.step(natives, written, *batch, self.rows)

    @functools.cached_property
    def contributions(self) -> list[Contribution]:
        """Each table's own. Dividing a pooled batch waits for its device."""
        (ids, offsets, weights, ids_per_key), joint = self.batch, self.joint
        bags, first = len(self.rows), 0
        if offsets is not None:
            ends = offsets[::bags].tolist() if bags else [0] * (len(joint.keys) + 1)
        else:
            ends = [0, *itertools.accumulate(ids_per_key or ())]
        of_table: list[list[Contribution]] = [[] for _ in joint.tables]
        for index, key, width in joint.features():
            own = slice(ends[key], ends[key + 1])
            if offsets is not None:
                starts = offsets[key * bags : (key + 1) * bags + 1] - own.start
                factors = None if weights is None else weights[own]
                lookup = Lookup(ids[own], starts, factors, joint.members[index].mode, True)
            else:
                lookup, width = Lookup(ids[own]), width * (own.stop - own.start)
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
