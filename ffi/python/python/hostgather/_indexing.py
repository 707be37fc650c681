"""`[]`.

Keys that pick whole rows, or whole rows and then a part of each, are gathered. Any other is given
to the table's own framework, on a view of the table, so its rules and its errors are the original.
A table that has no views gathers the rows that such a key starts with, and they stand in for it.
"""

from typing import Any

import numpy as np

from . import _frameworks, _native
from ._arguments import note_staging, plain_ids
from ._devices import TorchOnly
from ._frameworks import NUMPY, Framework
from ._frameworks.numpy import as_array, as_bits, from_bits
from ._native import Array
from ._source import Source, pieces_of


def is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or type(part) in (int, slice)


def row_ids(source: Source, key: Any) -> Any:
    """The ids of the whole rows that `key` picks, in its framework, or None."""
    if is_basic(key) or 0 in source.shape:
        return None
    framework = _frameworks.of(key)
    if framework is NUMPY:
        if isinstance(key, list) and not all(type(id) is int for id in key):
            return None
        if isinstance(key, tuple | str):
            return None
        key = as_array(key)
        if key.dtype == np.uint8 and source.framework.name == "torch":
            return None
    if getattr(key, "ndim", None) == 0 and framework.device_of(key) == "cpu":
        return None
    is_mask = str(getattr(key, "dtype", "")) in ("bool", "torch.bool")
    if is_mask and tuple(key.shape) == source.shape[:1]:
        return key.nonzero()[:, 0] if framework.name == "torch" else key.nonzero()[0]
    return framework.as_ids(key)


def host_framework(source: Source) -> Framework:
    """The framework whose indexing rules apply."""
    return source.framework if source.framework.name == "torch" else NUMPY


def on_host(value: Any, host: Framework, *, is_key: bool = False) -> Any:
    """Another framework's or device's array as `host`'s. Anything else stays as it is."""
    framework = _frameworks.of(value)
    if framework is NUMPY or (framework is host and framework.device_of(value) == "cpu"):
        return value
    memory = framework.to_host(value)
    if is_key and host is NUMPY and framework.name == "torch" and memory.dtype == "uint8":
        return as_bits(memory) != 0
    return host.adopt(memory if memory.writable else memory.copy_to("cpu"))


def host_key(key: Any, host: Framework) -> Any:
    if isinstance(key, tuple):
        return tuple(on_host(part, host, is_key=True) for part in key)
    return on_host(key, host, is_key=True)


def _stand_in(source: Source, key: Any) -> tuple[Array, Any]:
    """Gathered rows, and a key that takes from them what the host's `key` would from the table."""
    parts = key if isinstance(key, tuple) else (key,)
    first, rest = (parts[0], parts[1:]) if parts else (slice(None), ())
    if first is Ellipsis and len(source.shape) > sum(part is not None for part in rest):
        first, rest = slice(None), parts
    if type(first) is slice:
        ids = np.arange(*first.indices(source.shape[0]))
        if len(ids) and rest and all(map(is_basic, rest)):
            # The rows may be far larger than the part of them that is wanted.
            pieces = (source.rows(ids[piece]) for piece in pieces_of(len(ids), source.row_bytes))
            kept = [as_bits(rows)[(slice(None), *rest)].copy() for rows in pieces]
            return from_bits(np.concatenate(kept), source.dtype), ...
        return source.rows(ids), (slice(None), *rest)
    ids = plain_ids(first)
    is_mask = ids.dtype == bool or (ids.dtype == np.uint8 and source.framework.name == "torch")
    if is_mask and ids.shape == source.shape[:1]:
        ids = np.flatnonzero(ids)
    if ids.dtype.kind not in "iu" or (is_mask and ids.dtype == np.uint8):
        if source.encoding is None and source.table().info()["disk"] is None:
            # It is read-only, or is in several files and can be loaded as one.
            whole = source.table().memory()
            _native.verify_checksums(source.table())
            is_safe = whole.writable or host_framework(source) is NUMPY
            return whole if is_safe else whole.copy_to("cpu"), key
        raise IndexError(
            "a table that is quantised or on disk has no views, so a key must start with its rows: "
            "an int, a slice, ids, or a mask of rows"
        )
    positions = np.arange(ids.size).reshape(ids.shape) if ids.ndim else 0
    return source.rows(ids.ravel()), (positions, *rest)


def _rows_named(key: Any, count: int) -> int:
    """About how many of a table's `count` rows NumPy's `key` reads."""
    first = key[0] if isinstance(key, tuple) and key else key
    if type(first) is slice:
        return len(range(count)[first])
    if isinstance(first, list | np.ndarray):
        ids = np.asarray(first)
        return int(np.count_nonzero(ids)) if ids.dtype == bool else ids.size
    return 1 if isinstance(first, int | np.integer) else count


def _read_through_view(source: Source, key: Any) -> Any:
    host = host_framework(source)
    parts = key if isinstance(key, tuple) else (key,)
    arrays = [(f, f.device_of(part)) for part in parts if (f := _frameworks.of(part)) is not NUMPY]
    target, where = max(arrays, key=lambda a: a[1] != "cpu", default=(source.framework, "cpu"))
    key = host_key(key, host)
    memory = source.table().memory() if source.has_views else None
    stays = target is host and where == "cpu"
    if memory is not None and host is NUMPY and not memory.writable:
        _native.count_rows_read(source.table(), _rows_named(key, source.shape[0]))
    if memory is not None and stays and (host is NUMPY or memory.writable):
        if host is NUMPY:
            return host.adopt(source.expose(memory))[key]
        return source.expose(source.torch_view()[key])
    # torch has no tensor that refuses writes.
    if memory is None or (host is not NUMPY and not memory.writable):
        memory, key = _stand_in(source, key)
    if stays:
        return host.adopt(memory)[key]
    if host is NUMPY:
        result = from_bits(np.array(as_bits(memory)[key], order="C"), source.dtype)
    else:
        result = host.to_host(host.adopt(memory)[key]).copy_to("cpu")
    if isinstance(where, TorchOnly):
        note_staging(source, where)
    return target.send(result, where)


def read(source: Source, key: Any) -> Any:
    """`feats[key]`."""
    is_list_of_ids = type(key) is list and set(map(type, key)) == {int}
    if is_list_of_ids and (rows := source.index(np.array(key))) is not None:
        return rows
    first, rest = (key[0], key[1:]) if isinstance(key, tuple) and key else (key, ())
    ids = row_ids(source, first) if all(map(is_basic, rest)) else None
    if ids is None:
        return _read_through_view(source, key)
    if not rest:
        return source.gather(ids)
    columns = None
    if type(rest[0]) is slice and rest[0].step in (None, 1) and len(source.shape) > 1:
        start, stop, _ = rest[0].indices(source.shape[1])
        if start < stop and (view := source.columns(start, stop)) is not None:
            columns, rest = view, (slice(None), *rest[1:])
    if columns and len(rest) == 1:
        return columns.gather(ids)
    origin = _frameworks.of(ids)
    if origin.name not in ("torch", "cupy") or origin.device_of(ids) == "cpu":
        return _read_through_view(source, key)
    return (columns or source).gather(ids)[(slice(None),) * ids.ndim + rest]
