"""Tables by name."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np

from . import (
    _arrow,
    _devices,
    _frameworks,
    _native,
    _options,
    _sharing,
)
from ._column_names import with_names_of
from ._edges import ImportingEdges
from ._frameworks import NUMPY
from ._frameworks.numpy import dtype_named
from ._ids import IdMap
from ._importing import Importing, checked_name
from ._options import Path
from ._source import Source
from ._tensor import UnifiedTensor


class FeatureStore(Importing, ImportingEdges, MutableMapping[str, UnifiedTensor]):
    """Tables by name: a store's directory or, read-only, any file or data set that holds several.

    Get one from `create` or `open`. It sees the store as it was then, or when it last wrote. Each
    write is atomic and synced, and a table that was taken earlier keeps its rows. Any text is a
    valid name. It pickles as its path, and a worker process also shares the tables in use.
    """

    __module__ = "hostgather"
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        raise TypeError("use FeatureStore.create(path) or FeatureStore.open(path)")

    @classmethod
    def create(
        cls,
        path: Path,
        *,
        device: Any = None,
        residency: str = "auto",
        disk_cache_bytes: int | None = None,
        numa: int | None = None,
    ) -> FeatureStore:
        """Makes an empty store at `path`, which must be new or an empty directory.

        The options are those of `open`.
        """
        return cls._at(path, device, residency, numa, disk_cache_bytes)._connect(create=True)

    @classmethod
    def open(
        cls,
        path: Path,
        *,
        device: Any = None,
        residency: str = "auto",
        disk_cache_bytes: int | None = None,
        numa: int | None = None,
    ) -> FeatureStore:
        """Opens a store, a data set's directory, or a .npz or safetensors file.

        Args:
            path: The directory or file.
            device: The device to map each table for when it is first used.
            residency: Where each table's rows live, as for `hostgather.open`.
            disk_cache_bytes: The most that each table on disk keeps in memory.
            numa: The NUMA node for tables that are loaded.
        """
        return cls._at(path, device, residency, numa, disk_cache_bytes)._connect(create=False)

    @classmethod
    def _at(
        cls, path: Path, device: Any, residency: str, numa: int | None, disk_cache_bytes: int | None
    ) -> FeatureStore:
        store = cls.__new__(cls)
        path = os.path.join(os.getcwd(), os.fsdecode(path))
        store.__setstate__((path, _devices.name_of(device), residency, numa, disk_cache_bytes, {}))
        return store

    def __getstate__(self) -> tuple[Any, ...]:
        return self._path, self._device, self._residency, self._numa, self._disk_cache_bytes, {}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._path: str = state[0]
        self._device, self._residency, self._numa, self._disk_cache_bytes = state[1:5]
        self._connection: _native.Store | None = None
        self._tables: dict[str, UnifiedTensor] = dict(state[5])
        # What each table's entry was when the table was taken.
        self._revisions: dict[str, str | None] = {}
        self._writes = 0
        _stores.add(self)

    def _connect(self, *, create: bool, mapped: bool = True) -> FeatureStore:
        device = _devices.mapped_for(self._device) if mapped else "cpu"
        options = _options.for_opening(
            device=device,
            residency=self._residency,
            numa=self._numa,
            disk_cache_bytes=self._disk_cache_bytes,
        )
        self._connection, self._writes = _native.Store(self._path, options, create), 0
        self._note_revisions(list(self._tables))
        return self

    @property
    def _native(self) -> _native.Store:
        """The native store. One that was unpickled opens now, and loads no driver for that."""
        if self._connection is None:
            self._connect(create=False, mapped=False)
        native = self._connection
        assert native is not None
        self._drop_stale_tables()
        return native

    def _revisions_of(self, names: list[str]) -> dict[str, tuple[str | None, bool]]:
        assert self._connection is not None
        return dict(zip(names, self._connection.revisions(names), strict=True))

    def _note_revisions(self, names: list[str]) -> None:
        self._revisions |= {name: now for name, (now, _) in self._revisions_of(names).items()}

    def _drop_stale_tables(self) -> None:
        """Forgets the tables whose entries a write has replaced or removed."""
        if self._connection is None or (writes := self._connection.writes) == self._writes:
            return
        for name, (revision, _) in self._revisions_of(list(self._tables)).items():
            if revision != self._revisions.get(name):
                self._tables.pop(name, None)
        self._writes = writes

    @property
    def path(self) -> str:
        """Where the store is."""
        return self._path

    def __iter__(self) -> Iterator[str]:
        """The tables' names. `Graph.names` and `IdMap.names` list the other entries."""
        return iter(self._native.table_names())

    def __len__(self) -> int:
        return len(self._native.table_names())

    def __contains__(self, name: object) -> bool:
        try:
            return isinstance(name, str) and self._native.has_table(name)
        except UnicodeEncodeError:
            return False

    def __repr__(self) -> str:
        return f"FeatureStore({self._path!r}, {list(self)})"

    def __getitem__(self, name: str) -> UnifiedTensor:
        """A table. Its cache and its plan serve the store's own gathers too.

        Writes to a loaded table reach the store when it is saved, with `store[name] = table`.
        Closing a table frees its memory and its descriptor, unless it has such writes.
        """
        native, tables = self._native, self._tables
        table = tables.get(name)
        if table is None or table._source.native.is_closed():
            opened, self._revisions[name] = native.get(checked_name(name))
            table = UnifiedTensor._over(Source(opened, NUMPY, self._device))
            tables[name] = table
        return table

    def _saved(self, name: str) -> UnifiedTensor:
        """A read-only table as it was saved, checked against its checksums, and never the live one."""
        saved = self._native.get_saved(checked_name(name))
        return UnifiedTensor._over(Source(saved, NUMPY, "cpu"))

    def __setitem__(self, name: str, rows: Any) -> None:
        """Saves a copy of an array, from any framework and device, or of a table."""
        self.update({checked_name(name): rows})

    def update(self, tables: Any = (), /, **more: Any) -> None:
        """Saves copies of several arrays or tables, all or none.

        The copies show the tables as they all were at one moment, and are streamed, so this is the
        way to checkpoint weights with their optimiser's state. A table that the store gave out
        under the same name goes on being the one that it serves.

        Args:
            tables: A mapping from names to values, or pairs of them, as for `dict.update`.
            more: Further values, by keyword.

        Raises:
            ValueError: A name is that of a graph or an id map.
            FormatError: A table comes from a file that fails its checksum.
        """
        if values := dict(tables, **more):
            self._replace(values, [])

    def _replace(self, values: dict[str, Any], removed: Iterable[str]) -> None:
        """Saves `values`, and in the same change deletes those of `removed` that exist."""
        tables = [(checked_name(name), _table_of(rows)) for name, rows in values.items()]
        self._native.update(tables, list(removed))
        taken = self._revisions_of([name for name in values if name in self._tables])
        for name, (revision, is_served) in taken.items():
            if is_served or values[name] is self._tables.get(name):
                self._revisions[name] = revision
        self._drop_stale_tables()

    def append(self, name: str, rows: Any, *, ids: Any = None) -> None:
        """Adds rows to the end of a table, atomically and without rewriting it.

        Tables that were taken earlier keep their length; take the table again to see the new rows.

        Args:
            name: The table.
            rows: An array or a table of its type and row shape, or a list of rows. Rows for a
                quantised table are floats, and are quantised.
            ids: The raw id of each new row. A table with raw ids needs them.

        Raises:
            KeyError: There is no such table.
            TypeError: The rows have another type.
            ValueError: They have another shape, unit of time or columns, or one of their ids is in use.
        """
        if isinstance(rows, list | tuple):
            rows = _in_type_of(self[name], rows)
        id_map = ids if ids is None or isinstance(ids, IdMap) else IdMap(ids)
        native_map = None if id_map is None else id_map._native
        self._native.append(checked_name(name), _table_of(rows), native_map)
        self._drop_stale_tables()

    def __delitem__(self, name: str) -> None:
        self._native.remove(checked_name(name))
        self._drop_stale_tables()

    def clear(self) -> None:
        """Deletes every table, graph and id map, all or none."""
        self._native.clear()
        self._drop_stale_tables()

    def gather(
        self,
        ids: Any,
        names: Iterable[str],
        *,
        device: Any = None,
        dtype: Any = None,
        bounds: str = "raise",
        route: str | None = None,
        max_sms: int | None = None,
        stream: Any = None,
        check: bool = False,
    ) -> dict[str, Any]:
        """The same rows of several tables, by name. For a device, the ids are ordered once.

        The options are those of `UnifiedTensor.gather`. Tables that give one row different raw ids
        are refused.
        """
        if isinstance(names, str):
            raise TypeError(f"names is a list of names, such as [{names!r}]")
        tables = {name: self[name] for name in map(checked_name, names)}
        options = device, dtype, bounds, route, max_sms, stream, check
        sources = [table._source for table in tables.values()]
        return dict(zip(tables, _native.gather_each(sources, NUMPY, ids, options), strict=True))

    def verify(self, name: str | None = None) -> None:
        """Reads an entry, or all of them, and raises `FormatError` if a checksum is wrong."""
        self._native.verify(None if name is None else checked_name(name))

    def synchronize(self) -> None:
        """Waits for queued work on the store's tables, and raises a bad id that a device met."""
        self._native.synchronize()
        for table in self._open_tables().values():
            table.synchronize()

    def _open_tables(self) -> dict[str, UnifiedTensor]:
        tables = list(self._tables.items())
        return {name: table for name, table in tables if not table._source.native.is_closed()}


def _table_of(rows: Any) -> _native.Table:
    if isinstance(rows, UnifiedTensor):
        return rows._source.table()
    if _arrow.is_only_arrow(rows):
        return _arrow.table_of(rows, _options.for_opening())
    if _arrow.is_mixed_frame(rows):
        names = [str(name) for name in rows.columns]
        return _arrow.table_of(rows, _options.for_opening(columns=names))
    memory = _frameworks.of(rows).to_host(rows)
    return with_names_of(rows, _native.borrow(memory, memory, "cpu"))


def _in_type_of(table: UnifiedTensor, rows: Sequence[Any]) -> Any:
    """A list has no type of its own, so it takes the table's, if that holds its integers exactly."""
    given, dtype = np.asarray(rows), dtype_named(table._source.dtype)
    if not rows:
        return np.empty((0, *table.shape[1:]), dtype)
    if dtype.kind in "biu" and given.dtype.kind in "fc":
        return given
    converted = np.asarray(rows, dtype)
    if dtype.kind in "biu" and not (converted == given).all():
        raise ValueError(f"the rows to append have a value that does not fit {dtype}")
    return converted


def _for_worker(store: FeatureStore) -> tuple[Any, ...]:
    """Sends the tables in use by handle, so that a loaded one is not loaded again."""
    store._drop_stale_tables()
    tables = store._open_tables().items()
    shared = {name: table for name, table in tables if _sharing.has_handle(table._source)}
    return _unopened, (), (*store.__getstate__()[:-1], shared)


def _unopened() -> FeatureStore:
    return FeatureStore.__new__(FeatureStore)


def _after_fork() -> None:
    """A store that another thread was using stays locked here, so it is opened again."""
    for store in _stores:
        if store._connection is not None and store._connection.is_busy():
            is_current = store._connection.writes == store._writes
            store._tables = store._open_tables() if is_current else {}
            store._connection = None


_stores: weakref.WeakSet[FeatureStore] = weakref.WeakSet()
reduction.ForkingPickler.register(FeatureStore, _for_worker)
os.register_at_fork(after_in_child=_after_fork)
