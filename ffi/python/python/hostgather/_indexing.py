"""`[]` and `[] =`.

Keys that pick whole rows, or whole rows and then a part of each, are gathered. Any other is given
to the table's own framework, on a view of the table, so its rules and its errors are the original.
"""

import math
from typing import Any

import numpy as np

from . import _frameworks
from ._devices import TorchOnly
from ._frameworks import NUMPY, Framework
from ._frameworks.numpy import as_array, as_bits, dtype_named, from_bits
from ._gather import gather, note_staging
from ._native import Array
from ._source import Source


def _is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or type(part) in (int, slice)


def _row_ids(source: Source, key: Any) -> Any:
    """The ids of the whole rows that `key` picks, in its framework, or None."""
    if _is_basic(key) or 0 in source.shape:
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


def _host_framework(source: Source) -> Framework:
    """Whose rules of indexing hold."""
    return source.framework if source.framework.name == "torch" else NUMPY


def _on_host(value: Any, host: Framework, *, is_key: bool = False) -> Any:
    """Another framework's or device's array as `host`'s. Anything else stays as it is."""
    framework = _frameworks.of(value)
    if framework is NUMPY or (framework is host and framework.device_of(value) == "cpu"):
        return value
    memory = framework.to_host(value)
    if is_key and host is NUMPY and framework.name == "torch" and memory.dtype == "uint8":
        return as_bits(memory) != 0
    return host.adopt(memory if memory.writable else memory.copy_to("cpu"))


def _host_key(key: Any, host: Framework) -> Any:
    if isinstance(key, tuple):
        return tuple(_on_host(part, host, is_key=True) for part in key)
    return _on_host(key, host, is_key=True)


def _read_through_view(source: Source, key: Any) -> Any:
    memory, host = source.table().memory(), _host_framework(source)
    parts = key if isinstance(key, tuple) else (key,)
    arrays = [(f, f.device_of(part)) for part in parts if (f := _frameworks.of(part)) is not NUMPY]
    target, where = max(arrays, key=lambda a: a[1] != "cpu", default=(source.framework, "cpu"))
    key = _host_key(key, host)
    if target is host and where == "cpu":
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
    source.table()
    first, rest = (key[0], key[1:]) if isinstance(key, tuple) and key else (key, ())
    ids = _row_ids(source, first) if all(map(_is_basic, rest)) else None
    if ids is None:
        return _read_through_view(source, key)
    if not rest:
        return gather(source, ids)
    columns = None
    if type(rest[0]) is slice and rest[0].step in (None, 1) and len(source.shape) > 1:
        start, stop, _ = rest[0].indices(source.shape[1])
        if start < stop and (table := source.columns(start, stop)) is not None:
            columns, rest = (table, stop - start), (slice(None), *rest[1:])
    if columns and len(rest) == 1:
        return gather(source, ids, columns=columns)
    origin = _frameworks.of(ids)
    if origin.name not in ("torch", "cupy") or origin.device_of(ids) == "cpu":
        return _read_through_view(source, key)
    return gather(source, ids, columns=columns)[(slice(None),) * ids.ndim + rest]


def _rows_to_write(source: Source, ids: Array, value: Any, stream: int) -> Array:
    """`value` as a row for each id, or as one for all, converted by the table's framework."""
    framework, host = _frameworks.of(value), _host_framework(source)
    shape = ids.shape + source.shape[1:]
    if framework is not NUMPY or isinstance(value, np.ndarray):
        where = framework.device_of(value)
        if where == ids.device != "cpu":
            rows = framework.borrow(framework.contiguous(value), stream)
        else:
            rows = framework.to_host(value)
        if rows.dtype == source.dtype and rows.shape in (shape, source.shape[1:]):
            return rows
    count = () if np.isscalar(value) else ids.shape
    shape = count + source.shape[1:]
    value = _on_host(value, host)
    if host is NUMPY:
        buffer = np.empty(shape, dtype_named(source.dtype))
        buffer[...] = value
        return host.borrow(buffer)
    tensor = host.empty(shape, source.dtype, "cpu")
    if isinstance(value, np.ndarray):
        value = host.adopt(NUMPY.to_host(value).copy_to("cpu"))
    # Torch has other rules for a value that goes through ids than for one that goes to a slice.
    positions = np.arange(math.prod(count)).reshape(count) if count else ...
    (tensor.flatten(0, len(count) - 1) if count else tensor)[positions] = value
    return host.borrow(tensor)


def write(source: Source, key: Any, value: Any) -> None:
    """`feats[key] = value`."""
    table = source.table()
    ids = np.array(key) if type(key) is int and abs(key) < 2**63 else _row_ids(source, key)
    if ids is None:
        # Writing no rows refuses a read-only table, and waits for every kernel that reads it.
        memory, host = table.memory(), _host_framework(source)
        table.write(
            NUMPY.borrow(np.empty(0, np.int64)), from_bits(as_bits(memory)[:0], memory.dtype), 0
        )
        host.adopt(memory)[_host_key(key, host)] = _on_host(value, host)
        return
    origin, stream = _frameworks.of(ids), 0
    where = origin.device_of(ids)
    if where == "cpu" or isinstance(where, TorchOnly):
        id_memory = origin.to_host(ids)
    else:
        stream = origin.current_stream(where)
        id_memory = origin.borrow(origin.contiguous(ids), stream)
    table.write(id_memory, _rows_to_write(source, id_memory, value, stream), stream)
