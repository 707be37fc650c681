"""Batches of rows, made ahead of the code that consumes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

from ._arrays import count
from ._batch import Batch
from ._epochs import Epochs, NamedTable, dtypes_by_name
from ._frameworks import NUMPY
from ._graph import NeighborSampler
from ._native import destination
from ._sampling import UNTYPED, as_seeds, edge_type
from ._tensor import UnifiedTensor


class Tables(Protocol):
    """A store, or any mapping of names to tables."""

    def keys(self) -> Iterable[Any]: ...
    def __getitem__(self, name: Any, /) -> UnifiedTensor: ...


class Loader:
    """Batches of several tables' rows, sampled and gathered on background threads and a side stream.

    Each pass over it is the next epoch. Batches come in the seeds' framework, or in the first
    table's for NumPy and plain seeds, and do not depend on `prefetch`, `threads` or `device`. An
    error is raised at the batch that caused it. If a table is written after a batch was made ahead,
    its rows are gathered again.

    Args:
        store: A `FeatureStore`, or any mapping of names to `UnifiedTensor`s. For a typed graph,
            the names are `(node_type, name)`.
        seeds: 1-D ids, a mask, `NodeSeeds` or `LinkSeeds`. They are copied.
        batch_size: The number of seeds in a batch.
        names: The tables to gather. By default, all of them.
        sampler: Adds each batch's neighbourhood to its seeds.
        edge_tables: Tables with a row for each edge of the sampler's graph, to gather by edge id.
            For a typed graph, the names are `(edge_type, name)`.
        shuffle: Take the seeds in a new order each epoch.
        seed: Picks the orders and the samples. All ranks must give the same one.
        drop_last: Leave out the seeds that would not fill a batch on every rank.
        rank, world_size: Take one share of each epoch. Each seed goes to one rank, and each rank
            gets as many batches.
        device: Where the batches go. By default, where the seeds are.
        prefetch: The most batches that are ready or being made. With 0 no thread is started.
        threads: The most batches that are made at once. By default `prefetch`, within the CPUs.
        max_sms: The most multiprocessors that a gather may occupy.
        max_edges: End a batch before the seed that could bring it above this many edges. No edge is
            left out, so a seed that alone has more gets a batch of its own.
        dtype: The type that every table of floats is converted to as it is gathered, or a dict of
            types by table. Other tables, such as labels, keep theirs.
    """

    __module__ = "hostgather"

    def __init__(
        self,
        store: Tables,
        seeds: Any,
        *,
        batch_size: int,
        names: Iterable[Any] | None = None,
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
        max_edges: int | None = None,
        dtype: Any = None,
    ) -> None:
        if not isinstance(sampler, NeighborSampler | None):
            raise TypeError(f"sampler must be a hostgather.NeighborSampler, not {sampler!r}")
        self._types = None if sampler is None else sampler._types
        self._tables = _named(store, names, self._types is not None, "")
        self._names = [table.name for table in self._tables]
        if edge_tables is not None:
            self._tables += _named(edge_tables, None, self._types is not None, UNTYPED)
        self._keys = [t.name if self._types is None else (t.owner, t.name) for t in self._tables]
        own = dtypes_by_name(dtype, self._keys)
        tables = zip(self._tables, self._keys, strict=True)
        self._tables = [table._replace(dtype=own.get(key)) for table, key in tables]
        seeds, home = as_seeds(seeds), self._tables[0].source.framework if self._tables else NUMPY
        framework, where = destination(home, seeds._framework, seeds._device, device)
        self._epochs = Epochs(
            self._tables,
            seeds,
            sampler,
            framework,
            where,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            rank=rank,
            world_size=world_size,
            prefetch=prefetch,
            threads=threads,
            max_sms=max_sms,
            max_edges=max_edges,
            dtype=dtype,
        )
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Sets the number of the next epoch, which picks its shuffle and its samples."""
        self._epoch = count(epoch, "epoch")

    def cache(self, nbytes: int) -> dict[Any, int]:
        """Keeps the rows that this loader will visit most in its device's memory.

        It counts visits by sampling batches as epochs would, and shares `nbytes` among the tables by
        the bytes that it saves. Each table's cache on that device is replaced; the host has none.

        Returns:
            The number of rows that each table has cached, by name.
        """
        return dict(zip(self._keys, self._epochs.cache(self._tables, nbytes), strict=True))

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """Where the time has gone, over all epochs. `reset` then starts again at zero.

        `sampling_seconds` and `gathering_seconds` are summed over the threads, and leave out the time
        that a GPU takes. `waiting_seconds` is how long the consumer waited. `batches`, `rows`,
        `bytes` and `cache_hits` count what was handed over.
        """
        return self._epochs.stats(reset)

    def __len__(self) -> int:
        """The number of batches in an epoch, which is the same on every rank."""
        return len(self._epochs)

    def __iter__(self) -> Iterator[Batch]:
        batches = self._epochs.start(self._tables, self._epoch)
        self._epoch += 1
        # Unlike a generator, `map` goes on after an error, and threads can share it.
        return map(partial(Batch, types=self._types), batches)

    def __repr__(self) -> str:
        return f"Loader({self._names}, {len(self)} batches, device='{self._epochs.device}')"


def _named(
    tables: Tables, names: Iterable[Any] | None, is_typed: bool, untyped: Any
) -> list[NamedTable]:
    """The tables with their owners. In a graph without types, the owner is `untyped`."""
    if isinstance(names, str):
        raise TypeError(f"names must be a list, as in [{names!r}]")
    if not hasattr(tables, "keys"):
        raise TypeError(
            f"a loader takes tables by name, as in {{'x': table}}, not {type(tables).__name__}"
        )
    named = []
    for key in dict.fromkeys(tables.keys() if names is None else names):
        table = tables[key]
        if not isinstance(table, UnifiedTensor):
            raise TypeError(f"{key!r} must be a UnifiedTensor, not {type(table).__name__}")
        if (isinstance(key, tuple) and len(key) == 2) != is_typed:
            form = "(type, name) with a TypedGraph" if is_typed else "a string without a TypedGraph"
            raise TypeError(f"a table's name must be {form}, not {key!r}")
        owner, name = key if is_typed else (untyped, key)
        named.append(NamedTable(edge_type(owner) if untyped else owner, name, table._source))
    return named
