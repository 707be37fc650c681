"""Batches of rows, made ahead of the code that consumes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from . import _devices, _frameworks, _native
from ._arrays import count, deliver, integers
from ._batch import Batch
from ._devices import TorchOnly
from ._frameworks import NUMPY, Framework
from ._gather import _destination, note_staging
from ._graph import NeighborSampler
from ._source import Source
from ._tensor import UnifiedTensor


class Tables(Protocol):
    """A store, or any mapping of names to tables."""

    def keys(self) -> Iterable[str]: ...
    def __getitem__(self, name: str, /) -> UnifiedTensor: ...


class Loader:
    """Batches of several tables' rows, sampled and gathered on background threads and a side stream.

    Each pass over it is the next epoch. Batches come in the seeds' framework, or in the first
    table's for NumPy and plain seeds, and do not depend on `prefetch`, `threads` or `device`. An
    error is raised at the batch that caused it.

    Args:
        store: A `FeatureStore`, or any mapping of names to `UnifiedTensor`s.
        seeds: 1-D ids, or a mask. They are copied.
        batch_size: The number of seeds in a batch.
        names: The tables to gather. By default, all of them.
        sampler: Adds each batch's neighbourhood to its seeds.
        edge_tables: Tables with a row for each edge of the sampler's graph, to gather by edge id.
        shuffle: Take the seeds in a new order each epoch.
        seed: Picks the orders and the samples. All ranks must give the same one.
        drop_last: Leave out the seeds that would not fill a batch on every rank.
        rank, world_size: Take one share of each epoch. Each seed goes to one rank, and each rank
            gets as many batches.
        device: Where the batches go. By default, where the seeds are.
        prefetch: The most batches that are ready or being made. With 0 no thread is started.
        threads: The most batches that are made at once. By default `prefetch`, within the CPUs.
        max_sms: The most multiprocessors that a gather may occupy.
    """

    __module__ = "hostgather"

    def __init__(
        self,
        store: Tables,
        seeds: Any,
        *,
        batch_size: int,
        names: Iterable[str] | None = None,
        sampler: NeighborSampler | None = None,
        edge_tables: Tables | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        device: Any = None,
        prefetch: int = 2,
        threads: int | None = None,
        max_sms: int | None = None,
    ) -> None:
        if not isinstance(sampler, NeighborSampler | None):
            raise TypeError(f"sampler must be a hostgather.NeighborSampler, not {sampler!r}")
        self._tables = _sources(store, names)
        self._edge_tables = {} if edge_tables is None else _sources(edge_tables, None)
        self._seeds = _own_seeds(seeds, [source.shape[0] for source in self._tables.values()])
        sources = [*self._tables.values(), *self._edge_tables.values()]
        home, origin = sources[0].framework if sources else NUMPY, _frameworks.of(seeds)
        where = origin.device_of(seeds)
        self._framework, self._device = _destination(home, origin, where, None, device)
        if isinstance(self._device, TorchOnly):
            for source in sources:
                note_staging(source, self._device)
        self._options = {
            "batch_size": count(batch_size, "batch_size"),
            "seed": count(seed, "seed"),
            "rank": count(rank, "rank"),
            "world_size": count(world_size, "world_size"),
            "prefetch": count(prefetch, "prefetch"),
            "threads": None if threads is None else count(threads, "threads"),
            "max_sms": None if max_sms is None else count(max_sms, "max_sms"),
            "sampler": sampler and sampler._native,
            "shuffle": bool(shuffle),
            "drop_last": bool(drop_last),
            "device": _devices.mapped_for(self._device),
        }
        self._epoch = 0
        self._batches = self._start(None).batches

    def _start(self, epoch: int | None) -> _native.Epoch:
        tables, edge_tables = (
            [(name, source.table()) for name, source in sources.items()]
            for sources in (self._tables, self._edge_tables)
        )
        return _native.Epoch(tables, edge_tables, self._seeds, self._options, epoch)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch."""
        self._epoch = count(epoch, "epoch")

    def __len__(self) -> int:
        """The number of batches in an epoch, which is the same on every rank."""
        return self._batches

    def __iter__(self) -> Iterator[Batch]:
        batches = _Batches(self._start(self._epoch), self._framework, self._device)
        self._epoch += 1
        return batches

    def __repr__(self) -> str:
        return f"Loader({list(self._tables)}, {len(self)} batches, device='{self._device}')"


class _Batches(Iterator[Batch]):
    """Not a generator, which an error would end."""

    def __init__(self, epoch: _native.Epoch, framework: Framework, device: str) -> None:
        self._epoch, self._framework, self._device = epoch, framework, device

    def __next__(self) -> Batch:
        fields = self._epoch.next_batch()
        if fields is None:
            raise StopIteration
        rows = {name: self._deliver(rows) for name, rows in fields.pop("rows")}
        return Batch(rows=rows, **{name: self._deliver(value) for name, value in fields.items()})

    def _deliver(self, value: Any) -> Any:
        is_array = isinstance(value, _native.Array)
        return deliver(value, self._framework, self._device) if is_array else value


def _sources(tables: Tables, names: Iterable[str] | None) -> dict[str, Source]:
    if isinstance(names, str):
        raise TypeError(f"names must be a list, as in [{names!r}]")
    if not hasattr(tables, "keys"):
        raise TypeError(
            f"a loader takes tables by name, as in {{'x': table}}, not {type(tables).__name__}"
        )
    sources = {}
    for name in tables.keys() if names is None else names:
        table = tables[name]
        if not isinstance(table, UnifiedTensor):
            raise TypeError(f"{name!r} must be a UnifiedTensor, not {type(table).__name__}")
        sources[name] = table._source
    return sources


def _own_seeds(seeds: Any, table_lengths: list[int]) -> _native.Array:
    memory = integers(seeds)
    if memory.dtype == "bool" and len(memory.shape) == 1:
        if table_lengths and memory.shape[0] not in table_lengths:
            raise ValueError(
                f"a mask of seeds needs an entry for each of the {table_lengths[0]} rows, "
                f"not {memory.shape[0]}"
            )
        return NUMPY.borrow(np.flatnonzero(NUMPY.adopt(memory)))
    return memory.copy_to("cpu")
