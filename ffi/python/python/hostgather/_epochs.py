"""Running a native loader's epochs, for `Loader` and for PyG's loaders."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import _devices, _native
from ._arguments import note_staging
from ._arrays import count, integers
from ._batch import RawBatch, converter
from ._devices import TorchOnly
from ._frameworks import Framework
from ._graph import NeighborSampler
from ._options import dtype_name
from ._sampling import EdgeType, Seeds
from ._source import Source


class NamedTable(NamedTuple):
    owner: str | EdgeType
    name: str
    source: Source
    # What its rows are converted to, in place of the loader's `dtype`.
    dtype: str | None = None


def _native_tables(tables: Sequence[NamedTable]) -> list[tuple[Any, str, _native.Table, Any]]:
    return [(owner, name, source.lasting_table(), dtype) for owner, name, source, dtype in tables]


def dtypes_by_name(dtype: Any, names: Iterable[Any]) -> dict[Any, str]:
    """The type for each table that `dtype` names, if it is a mapping. Otherwise empty."""
    if not isinstance(dtype, Mapping):
        return {}
    if unknown := dtype.keys() - (names := list(names)):
        raise ValueError(f"dtype names {unknown.pop()!r}, which is not one of {names}")
    return {name: dtype_name(dtype[name]) for name in dtype}


class Epochs:
    """A loader's seeds and options. Each epoch is given its tables, and holds them only while it runs."""

    def __init__(
        self,
        tables: Sequence[NamedTable],
        seeds: Seeds,
        sampler: NeighborSampler | None,
        framework: Framework,
        device: str,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        rank: int,
        world_size: int,
        prefetch: int,
        threads: int | None,
        max_sms: int | None = None,
        max_edges: int | None = None,
        dtype: Any = None,
    ) -> None:
        if isinstance(device, TorchOnly):
            for table in tables:
                note_staging(table.source, device)
        self.device, self.convert = device, converter(framework, device)
        self.prefetch = count(prefetch, "prefetch")
        options = {
            "batch_size": count(batch_size, "batch_size"),
            "seed": count(seed, "seed"),
            "rank": count(rank, "rank"),
            "world_size": count(world_size, "world_size"),
            "prefetch": self.prefetch,
            "threads": None if threads is None else count(threads, "threads"),
            "max_sms": None if max_sms is None else count(max_sms, "max_sms"),
            "max_edges": None if max_edges is None else count(max_edges, "max_edges"),
            "dtype": None if dtype is None or isinstance(dtype, Mapping) else dtype_name(dtype),
            "sampler": sampler and sampler._native,
            "shuffle": bool(shuffle),
            "drop_last": bool(drop_last),
            "device": _devices.mapped_for(device),
        }
        self._native = _native.Loader(_native_tables(tables), seeds._native, options)

    def __len__(self) -> int:
        return len(self._native)

    def start(
        self, tables: Sequence[NamedTable], epoch: int, order: Iterable[Any] | None = None
    ) -> RawBatches:
        """`order` gives each batch's positions among the seeds, in place of the loader's own."""
        native = self._native.epoch(_native_tables(tables), epoch, order is not None)
        if order is None:
            return RawBatches(self, native, tables)
        return _OrderedBatches(self, native, tables, iter(order))

    def make_batch(self, tables: Sequence[NamedTable], positions: list[int], seed: int) -> RawBatch:
        fields = self._native.make_batch(_native_tables(tables), positions, seed, self.convert)
        return RawBatch._make(fields)

    def cache(self, tables: Sequence[NamedTable], nbytes: int) -> list[int]:
        nbytes = min(count(nbytes, "nbytes"), sys.maxsize)
        return self._native.cache(_native_tables(tables), nbytes)

    def stats(self, reset: bool) -> dict[str, Any]:
        return self._native.stats(bool(reset))


_version_of = operator.attrgetter("_version")
_address_of = operator.methodcaller("data_ptr")


class RawBatches(Iterator[RawBatch]):
    """An epoch. It tells the core what torch does to wrapped tensors, which the core cannot see."""

    def __init__(self, epochs: Epochs, native: _native.Epoch, tables: Sequence[NamedTable]) -> None:
        self._epochs, self._native = epochs, native
        self._watch(tables)

    def set_tables(self, tables: Sequence[NamedTable]) -> None:
        """Takes the rows of all the batches that are left from these."""
        self._native.set_tables(_native_tables(tables))
        self._watch(tables)

    def _watch(self, tables: Sequence[NamedTable]) -> None:
        sources = [table.source for table in tables]
        self._tables, self._natives = tables, [source.table() for source in sources]
        wrapped = {at: it.tensor for at, it in enumerate(sources) if it.tensor is not None}
        self._tensors = list(wrapped.values())
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        # A tensor that was made in inference mode has no version, so any batch may be out of date.
        self._unversioned = [at for at, tensor in wrapped.items() if tensor.is_inference()]
        self._views = [source._views for source in sources if source.tensor is None]
        self._seen = self._look()

    def _look(self) -> list[int]:
        """Numbers that change when torch moves or writes to a table.

        They are read in bulk, since a call for each table would take as long as a small batch.
        """
        counters = [views.counter for views in self._views if views.counter is not None]
        versions = map(_version_of, self._versioned + counters)
        return [*versions, *map(_address_of, self._tensors)]

    def _catch_up(self) -> None:
        # This also tells the core of torch's writes.
        natives = [table.source.lasting_table() for table in self._tables]
        if natives != self._natives:
            self.set_tables(self._tables)
        self._seen = self._look()

    def __next__(self) -> RawBatch:
        if self._look() != self._seen:
            self._catch_up()
        if self._unversioned:
            self._native.mark_written(self._unversioned)
        fields = self._native.next_batch(self._epochs.convert)
        if fields is None:
            raise StopIteration
        return RawBatch._make(fields)


class _OrderedBatches(RawBatches):
    """The order is read only as far ahead as the batches are made, so it may be endless."""

    def __init__(
        self,
        epochs: Epochs,
        native: _native.Epoch,
        tables: Sequence[NamedTable],
        order: Iterator[Any],
    ) -> None:
        super().__init__(epochs, native, tables)
        # A thread pops the order from this list to read it, which keeps others out without a lock.
        self._idle_order = [order]
        self._push(min(epochs.prefetch, len(epochs)))

    def _push(self, batches: int) -> None:
        try:
            order = self._idle_order.pop()
        except IndexError:
            raise RuntimeError(
                "two threads took a batch at once from a loader with sampler= or batch_sampler=, "
                "whose order only one can read; give each thread its own iterator"
            ) from None
        try:
            # A `for` would call `iter(order)`, which restarts Lightning's iterator.
            for _ in range(batches):
                if (positions := next(order, None)) is None:
                    break
                self._native.push(integers(positions))
        finally:
            self._idle_order.append(order)

    def __next__(self) -> RawBatch:
        self._push(1)
        try:
            return super().__next__()
        except StopIteration:
            self._native.close()
            raise
