"""Tables by name."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from multiprocessing import reduction
from typing import Any

from . import (
    _arrow,
    _borrowing,
    _devices,
    _frameworks,
    _gather,
    _native,
    _options,
    _sharing,
)
from ._devices import TorchOnly
from ._frameworks import NUMPY
from ._options import Path
from ._source import Source
from ._tensor import UnifiedTensor


class FeatureStore(MutableMapping[str, UnifiedTensor]):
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
        # The tables that came from another process, which the native store does not know.
        self._received = set(self._tables)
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
        return self

    @property
    def _native(self) -> _native.Store:
        """The native store. One that was unpickled opens now, and loads no driver for that."""
        if self._connection is None:
            self._connect(create=False, mapped=False)
        native = self._connection
        assert native is not None
        if native.writes != self._writes:
            self._tables, self._received, self._writes = {}, set(), native.writes
        return native

    @property
    def path(self) -> str:
        """Where the store is."""
        return self._path

    def __iter__(self) -> Iterator[str]:
        """The tables' names. `Graph.names` lists the graphs."""
        graphs = _native.Graph.names(self._native)
        entries = self._native.keys()
        return (name for name in entries if name not in graphs)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __repr__(self) -> str:
        return f"FeatureStore({self._path!r}, {list(self)})"

    def __getitem__(self, name: str) -> UnifiedTensor:
        """A table. Its cache and its plan serve the store's own gathers too."""
        native, tables = self._native, self._tables
        table = tables.get(name)
        if table is None or table._source.native.is_closed():
            _borrowing.release_stale_pins()
            table = UnifiedTensor._over(Source(native.get(_checked(name)), NUMPY, self._device))
            tables[name] = table
            self._received.discard(name)
        return table

    def __setitem__(self, name: str, rows: Any) -> None:
        """Saves a copy of an array, from any framework and device, or of a table."""
        if isinstance(rows, UnifiedTensor):
            table = rows._source.table()
        elif _arrow.is_only_arrow(rows):
            table = _arrow.table_of(rows, _options.for_opening())
        else:
            memory = _frameworks.of(rows).to_host(rows)
            table = _native.borrow(memory, memory, "cpu")
        self._native.insert(_checked(name), table)

    def __delitem__(self, name: str) -> None:
        self._native.remove(_checked(name))

    def clear(self) -> None:
        """Deletes every table and graph, one after another."""
        entries = self._native.keys()
        for name in entries:
            del self[name]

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

        The options are those of `UnifiedTensor.gather`. On a device the rows are in the library's
        own memory, so this cannot be captured in a CUDA graph.
        """
        if isinstance(names, str):
            raise TypeError(f"names is a list of names, such as [{names!r}]")
        names, native = list(dict.fromkeys(map(_checked, names))), self._native
        options: dict[str, Any] = {
            "device": device,
            "dtype": dtype,
            "bounds": bounds,
            "route": route,
            "max_sms": max_sms,
            "stream": stream,
            "check": check,
        }
        call = _gather.Call(NUMPY, ids, **options)
        if isinstance(call.where, TorchOnly) or not self._received.isdisjoint(names):
            return {name: self[name].gather(ids, **options) for name in names}
        if not self._tables.keys() >= set(names):
            for name in names:
                self[name]  # so that a worker process shares it
        results = native.gather(call.ids, names, call.request)
        return {name: call.target.adopt(rows) for name, rows in zip(names, results, strict=True)}

    def import_(
        self,
        name: str,
        source: Path | Sequence[Path],
        *,
        convert_to: Any = None,
        key: str | None = None,
        columns: Iterable[str] | None = None,
        dtype: Any = None,
        shape: int | Sequence[int] | None = None,
        offset: int | None = None,
        header: bool | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        skip_lines: int | None = None,
        skip_empty_rows: bool = False,
    ) -> None:
        """Streams a file, or a list of shards, into the store in bounded memory.

        `convert_to` is a type or "int8-rowwise": floats are rounded, and a value that does not fit
        is an error. The other options are those of `hostgather.open`. Ctrl-C changes nothing.
        """
        options = _options.for_opening(
            key=key,
            columns=columns,
            dtype=dtype,
            shape=shape,
            offset=offset,
            header=header,
            separator=separator,
            decimal=decimal,
            skip_lines=skip_lines,
            skip_empty_rows=skip_empty_rows,
        )
        is_encoding = isinstance(convert_to, str) and "-" in convert_to
        target = (
            convert_to if convert_to is None or is_encoding else _options.dtype_name(convert_to)
        )
        self._native.import_(_checked(name), _options.as_paths(source), options, target)

    def verify(self, name: str | None = None) -> None:
        """Reads an entry, or all of them, and raises `FormatError` if a checksum is wrong."""
        for each in self._native.keys() if name is None else [name]:
            self._native.verify(_checked(each))

    def synchronize(self) -> None:
        """Waits for queued work on the store's tables, and raises a bad id that a device met."""
        self._native.synchronize()
        for table in self._open_tables().values():
            table.synchronize()

    def _open_tables(self) -> dict[str, UnifiedTensor]:
        if self._connection is not None and self._connection.writes != self._writes:
            return {}
        tables = list(self._tables.items())
        return {name: table for name, table in tables if not table._source.native.is_closed()}


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a table's name is text, not {name!r}")
    return name


def _for_worker(store: FeatureStore) -> tuple[Any, ...]:
    """Sends the tables in use by handle, so that a loaded one is not loaded again."""
    tables = store._open_tables().items()
    shared = {name: table for name, table in tables if _sharing.has_handle(table._source)}
    return _unopened, (), (*store.__getstate__()[:-1], shared)


def _unopened() -> FeatureStore:
    return FeatureStore.__new__(FeatureStore)


def _after_fork() -> None:
    """A store that another thread was using stays locked here, so it is opened again."""
    for store in _stores:
        if store._connection is not None and store._connection.is_busy():
            store._tables = store._open_tables()
            store._connection, store._received = None, set(store._tables)


_stores: weakref.WeakSet[FeatureStore] = weakref.WeakSet()
reduction.ForkingPickler.register(FeatureStore, _for_worker)
os.register_at_fork(after_in_child=_after_fork)
