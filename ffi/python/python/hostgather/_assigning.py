"""`[] =` for keys that pick parts of rows.

The framework reads the key and converts the value, so its rules hold. It never touches the table:
the core copies the values, as one write. `src/binding/assign.rs` explains blocks and shifts.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._frameworks import NUMPY, Framework
from ._frameworks.numpy import as_bits, from_bits
from ._indexing import host_key, is_basic, on_host, row_ids
from ._source import Source

_Key = tuple[Any, ...]


class _Picked(NamedTuple):
    """The elements that a key picks: a view of the table, moved by each of some numbers of bytes."""

    block: NDArray[Any]
    shifts: NDArray[np.int64]
    is_block_first: bool = False
    """Whether the block's axis comes before those of the shifts in the key's result."""


def assign(source: Source, key: Any, value: Any, host: Framework) -> None:
    """`feats[key] = value`, by the rules of `host`."""
    table = source.table()
    table.check_writable()
    key, value, memory = host_key(key, host), on_host(value, host), table.memory()
    if 0 in source.shape:
        # There is nothing to write, but the framework still checks the key and the value.
        host.adopt(memory)[key] = value
        return
    block, shifts, is_block_first = _pick(source, as_bits(memory), key, host)
    shape = block.shape + shifts.shape if is_block_first else shifts.shape + block.shape
    values = _values(value, shape, source.dtype, host, all(map(is_basic, _parts_of(key))))
    if is_block_first:
        values = np.moveaxis(values, 0, -1)
    values = values.reshape(shifts.size, *block.shape)
    table.assign(from_bits(block, source.dtype), shifts.ravel(), from_bits(values, source.dtype))


def _parts_of(key: Any) -> _Key:
    """With Python's ints for those of NumPy and torch. torch takes a `uint8` for a mask."""

    def plain(part: Any) -> Any:
        dtype = str(getattr(part, "dtype", "")).removeprefix("torch.")
        is_int = isinstance(part, np.integer) or (dtype.startswith("int") and part.ndim == 0)
        return int(part) if is_int else part

    return tuple(map(plain, key if isinstance(key, tuple) else (key,)))


def _pick(source: Source, table: NDArray[Any], key: Any, host: Framework) -> _Picked:
    """Slices stay in the block wherever they can, since each shift takes 8 bytes."""

    def view(rows: NDArray[Any], key: _Key) -> NDArray[Any]:
        # With a new first axis NumPy gives a view of a single element, and not its value.
        taken = host.adopt(from_bits(rows, source.dtype))[(None, *key)]
        return as_bits(host.borrow(taken))[0, ...]

    def take(shifts: NDArray[Any], rows: int, key: Any) -> NDArray[np.int64]:
        """What `key` picks when `shifts` are broadcast to a table of that many rows."""
        whole = _broadcast(host.adopt(NUMPY.borrow(shifts)), (rows, *table.shape[1:]), host)
        return np.asarray(whole[key])

    parts = _parts_of(key)
    if all(map(is_basic, parts)):
        return _Picked(view(table, parts), np.zeros((), np.int64))
    first, *rest = parts
    if first is Ellipsis and len(rest) == 1 and np.ndim(rest[0]) <= 1 < table.ndim:
        first, rest = slice(None), [..., *rest]
    row_stride = table.strides[0]
    # An element's shift is that to its row plus that within the row. `corners` are where rows start.
    first_of_each_row: Any = (slice(None), *[0] * (table.ndim - 1))
    corners = table[first_of_each_row]
    in_row = np.arange(math.prod(table.shape[1:])).reshape(table.shape[1:]) * table.itemsize

    if type(first) is slice:
        corners, key = view(corners, (first,)), (slice(None), *rest)
        # With a second array or an int, the result's rows may not be its first axis.
        if sum(not is_basic(part) or type(part) is int for part in rest) == 1:
            return _Picked(corners, take(in_row, 1, key)[0], is_block_first=True)
        to_rows = np.arange(len(corners)) * corners.strides[0]
    elif type(first) is int:
        corners, key, to_rows = view(corners, (first,))[None], (0, *rest), np.zeros(1, np.int64)
    elif (ids := row_ids(source, first)) is not None:
        rows = _native.resolve_ids(NUMPY.to_host(np.asarray(ids)), len(table), "raise")
        to_rows = as_bits(rows).reshape(ids.shape) * row_stride
        if all(map(is_basic, rest)):
            return _Picked(view(table, (0, *rest)), to_rows)
        key, to_rows = (np.arange(to_rows.size).reshape(to_rows.shape), *rest), to_rows.ravel()
    else:
        to_rows = np.arange(len(table)) * row_stride
    count, to_rows = len(to_rows), to_rows.reshape(-1, *[1] * (table.ndim - 1))
    corner = np.lib.stride_tricks.as_strided(corners, (), ())
    return _Picked(corner, np.asarray(take(to_rows, count, key) + take(in_row, count, key)))


def _values(
    value: Any, shape: tuple[int, ...], dtype: str, host: Framework, is_sliced: bool
) -> NDArray[Any]:
    """`value` in the table's type, broadcast to `shape`. An array of that type is not copied."""
    new = np.empty if host is NUMPY else sys.modules["torch"].empty(0, device="cpu").new_empty
    nothing = new(0, dtype=host.dtype(dtype))
    if type(value) is not type(nothing) or value.dtype != nothing.dtype:
        converted = new((1, *np.shape(value)), dtype=nothing.dtype)
        # torch has other rules for a value that goes through ids than for one that goes to a slice.
        converted[slice(None) if is_sliced else [0]] = value
        value = converted[0, ...]
    if host is not NUMPY:
        value = value.detach().resolve_conj().resolve_neg()
    while value.ndim > len(shape) and len(value) == 1:
        value = value[0, ...]
    return as_bits(host.borrow(_broadcast(value, shape, host)))


def _broadcast(array: Any, shape: tuple[int, ...], host: Framework) -> Any:
    return np.broadcast_to(array, shape) if host is NUMPY else array.expand(shape)
