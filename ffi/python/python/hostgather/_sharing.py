"""Pickling: by value for files, and by handle for child processes.

A table is rebuilt unmapped, so that a worker which only uses the CPU never loads a driver. Stored
pickles name `from_values` and `from_encoded`, which must therefore keep their names and arguments.
"""

import copyreg
import functools
import os
import weakref
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from . import _frameworks, _native, _source, _wrapping
from ._borrowing import TorchSource
from ._errors import warn_of_fallback
from ._frameworks import NUMPY
from ._frameworks.numpy import as_bits
from ._source import Source


def by_value(source: Source, for_file: bool = True) -> tuple[Any, ...]:
    """The rows as bytes, in pieces, since old protocols cannot hold 4 GiB in one object."""
    source.synchronize()
    table = source.table()
    if source.encoding:
        return _by_encoded_rows(source)
    _native.verify_checksums(table)
    ranges = _source.pieces_of(source.shape[0], source.row_bytes)
    if source.has_views:
        rows = as_bits(table.memory())
        pieces = [np.ascontiguousarray(rows[piece]) for piece in ranges]
    else:
        pieces = [as_bits(source.rows(np.arange(piece.start, piece.stop))) for piece in ranges]
    pieces = [piece.ravel().view(np.uint8) for piece in pieces]
    # `torch.save` handles tensors best. But `multiprocessing` would send them as handles that
    # expire, so another process gets NumPy arrays.
    if for_file and source.framework.name == "torch":
        pieces = [np.require(piece, requirements="W") for piece in pieces]
        pieces = [source.framework.adopt(NUMPY.borrow(piece)) for piece in pieces]
    return from_values, (pieces, source.shape, source.dtype, source.framework.name, source.device)


def from_values(
    pieces: list[Any], shape: tuple[int, ...], dtype: str, framework: str, device: str
) -> Source:
    table = _wrapping.allocate(shape, dtype, None)
    rest = as_bits(table.memory()).reshape(-1).view(np.uint8)
    for piece in pieces:
        rest[: len(piece)] = as_bits(_frameworks.of(piece).to_host(piece))
        rest = rest[len(piece) :]
    return Source(table, _frameworks.named(framework), device)


def _as_read_only_copy(source: Source) -> tuple[Any, ...]:
    """Sends a copy that is read-only, since the other process's writes to it would be lost."""
    return _from_read_only_values, by_value(source, for_file=False)[1]


def _from_read_only_values(*values: Any) -> Source:
    copy = from_values(*values)
    return Source(_native.as_stored(copy.table()), copy.framework, copy.device)


def _by_encoded_rows(source: Source) -> tuple[Any, ...]:
    """A quantised table goes as the table of its bytes, by value or by handle."""
    rows = Source(_native.as_stored(source.table()), source.framework, source.device)
    return from_encoded, (rows, source.encoding, source.shape[1:])


def from_encoded(rows: Source, encoding: str, row_shape: tuple[int, ...]) -> Source:
    table = _native.from_encoded(rows.table(), encoding, row_shape)
    return Source(table, rows.framework, rows.device)


def has_handle(source: Source) -> bool:
    """Whether a table that the library opened can go to another process without a copy."""
    return _native.as_stored(source.table()).descriptor() is not None


class _Descriptor:
    """Sent as a duplicate of a descriptor, and received as an object that owns it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (reduction.DupFd(self.number),)


def _receive(duplicate: Any) -> _Descriptor:
    descriptor = _Descriptor(duplicate.detach())
    weakref.finalize(descriptor, os.close, descriptor.number)
    return descriptor


# Spawning fails if it is given one descriptor twice, as two wrappers of a table would do.
_sent: "weakref.WeakKeyDictionary[Any, dict[int, _Descriptor]]" = weakref.WeakKeyDictionary()


def _to_send(number: int) -> _Descriptor:
    child = context.get_spawning_popen()
    sent = {} if child is None else _sent.setdefault(child, {})
    return sent.setdefault(number, _Descriptor(number))


def by_handle(source: Source) -> tuple[Any, ...]:
    """A description from which another process reaches the same memory, where that can be."""
    table = source.table()
    if source.encoding:
        if not _native.as_stored(table).has_views():
            raise _cannot_be_sent("a quantised table on disk or in several files")
        return _by_encoded_rows(source)
    if isinstance(source, TorchSource) and source.tensor is not None:
        if source.share():
            return from_tensor, (source.tensor.detach(), source.device)
        warn_of_fallback(
            "the wrapped tensor cannot move to shared memory while a view or a CUDA graph "
            "uses it, so the other process gets a read-only copy; call "
            "share_memory_() before wrapping it, or wrap it with copy=True"
        )
        return _as_read_only_copy(source)
    if disk := table.info()["disk"]:
        if (place := table.disk_descriptor()) is None:
            raise _cannot_be_sent("a table that stays in several files")
        options = {
            "offset": place[1],
            "shape": source.shape,
            "dtype": source.dtype,
            "disk_cache_bytes": disk["cache_bytes"],
        }
        return from_disk, (_to_send(place[0]), options, source.framework.name, source.device)
    if (described := table.descriptor()) is None:
        if not table.has_views():
            raise _cannot_be_sent("a table that stays in several files")
        warn_of_fallback(
            "a wrapped array cannot be shared, so the other process gets a read-only copy; "
            "wrap it with copy=True, or use hostgather.open"
            if table.info()["backing"] == "borrowed"
            else "the table's file has been replaced or descriptors are short, so the other "
            "process gets a read-only copy; see ulimit -n"
        )
        return _as_read_only_copy(source)
    number, offset, row_stride = described
    layout = offset, row_stride, source.shape, source.dtype, table.memory().writable
    return from_descriptor, (_to_send(number), layout, source.framework.name, source.device)


def _cannot_be_sent(what: str) -> TypeError:
    return TypeError(f"{what} cannot be sent; open it in the other process")


def from_tensor(tensor: Any, device: str) -> Source:
    source = TorchSource(tensor, "cpu")
    source.device = device
    return source


def from_descriptor(descriptor: _Descriptor, layout: Any, framework: str, device: str) -> Source:
    table = _native.map_descriptor(descriptor.number, *layout)
    return Source(table, _frameworks.named(framework), device)


def from_disk(descriptor: _Descriptor, options: Any, framework: str, device: str) -> Source:
    path = f"/proc/self/fd/{descriptor.number}"
    table = _native.open([path], {"device": "cpu", "residency": "disk", **options})
    return Source(table, _frameworks.named(framework), device)


def _by_handle_with_checksum(source: Source) -> tuple[Any, ...]:
    """A descriptor alone would let the other process copy a damaged file unchecked."""
    rebuild, arguments = by_handle(source)
    checksum = _native.pending_checksum(source.table())
    if checksum is None or rebuild not in (from_descriptor, from_disk):
        return rebuild, arguments
    return _expecting_checksum, (rebuild, arguments, checksum)


def _expecting_checksum(rebuild: Any, arguments: tuple[Any, ...], checksum: object) -> Source:
    source: Source = rebuild(*arguments)
    _native.expect_checksum(source.table(), checksum)
    return source


def _with_id_maps(reduce: Any, source: Source) -> tuple[Any, ...]:
    """Adds the table's id maps, column names and unit, as the state that `Source.attach` gets."""
    state = *_native.id_maps(source.table()), *_native.names_and_unit(source.table())
    return *reduce(source), None if state == (None, None, [], None) else state


def register() -> None:
    """Has `pickle` store values, and `multiprocessing` (and so `DataLoader`) send handles."""
    for kind in (Source, TorchSource):
        reduction.ForkingPickler.register(
            kind, functools.partial(_with_id_maps, _by_handle_with_checksum)
        )
        copyreg.pickle(kind, functools.partial(_with_id_maps, by_value))
