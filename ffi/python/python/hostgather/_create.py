"""Tables that the library owns or maps."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from . import _arrow, _devices, _frameworks, _native, _options, _wrapping
from ._frameworks import NUMPY
from ._options import Path, as_shape, dtype_name, is_torchs
from ._source import Source
from ._tensor import UnifiedTensor


def zeros(
    shape: int | Sequence[int],
    dtype: Any = "float32",
    *,
    device: Any = None,
    numa: int | None = None,
    path: Path | None = None,
) -> UnifiedTensor:
    """A writable table of zeros, on huge pages that child processes can share.

    Args:
        shape: The number of rows, followed by the shape of one.
        dtype: A name, or a NumPy or torch type. With torch's, it acts as a wrapped torch tensor.
        device: The device to map the table for now.
        numa: The NUMA node to put it on. By default it is spread over all of them.
        path: Keep the table in this new .npy file instead, whose space is reserved now. Writes
            reach the file, and `flush` waits for them.
    """
    name = _devices.name_of(device)
    if path is None:
        table = _wrapping.allocate(as_shape(shape), dtype_name(dtype), numa)
    elif numa is not None:
        raise ValueError("numa= places memory, so it does not apply to a table in a file")
    elif any(axis < 0 or axis >> 63 for axis in as_shape(shape)):
        raise ValueError(f"the shape {shape} has a length that is negative or too large")
    else:
        table = _native.create_npy(os.fsdecode(path), as_shape(shape), dtype_name(dtype))
    framework = _frameworks.named("torch") if is_torchs(dtype) else NUMPY
    return UnifiedTensor._over(Source(table, framework, "cpu").to(name))


def open(
    path: Path | Sequence[Path] | Any,
    *,
    device: Any = None,
    key: str | None = None,
    columns: Iterable[str] | None = None,
    id_column: str | None = None,
    fill: float | None = None,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int | None = None,
    header: bool | None = None,
    footer: bool | None = None,
    separator: str | None = None,
    quotes: bool | None = None,
    decimal: str | None = None,
    skip_lines: int | None = None,
    skip_empty_rows: bool = False,
    residency: str = "auto",
    writable: bool = False,
    disk_cache_bytes: int | None = None,
    numa: int | None = None,
) -> UnifiedTensor:
    """Opens one table from a file, whose format is recognised by content. Ctrl-C stops a load.

    Args:
        path: A file, a folder, or a list of shards in the order of their rows. Or Arrow data in
            memory, such as a pyarrow table or a Polars frame.
        device: The device to map the table for now.
        key: Which table, if the file has several.
        columns: The number columns of Arrow, Parquet or CSV data that make up a row, in order.
        id_column: The column that holds each row's raw id. It becomes the table's `id_map`, which
            `lookup` uses.
        fill: The value of nulls and empty cells. Without one they are an error, except where the
            writer meant NaN, as pandas does in a column of floats.
        dtype: The element type of raw binary or of text.
        shape: The shape of raw binary, or another shape for any table. One axis may be -1.
        offset: Read the file as raw binary from this byte on.
        header: Whether a CSV file's first row names the columns. This and the next six are
            needed only where an error asks for them.
        footer: Whether its last row is a total or a note, to leave out.
        separator: What separates its fields: a character, or "::". A space stands for any run of
            blanks.
        quotes: Whether a `"` at the start of a field quotes it, or is a plain character.
        decimal: Its decimal mark, "." or ",".
        skip_lines: How many lines come before its header or data.
        skip_empty_rows: Whether a row of empty cells is a spacer, and not missing values.
        residency: Where the rows live: "map" (the file's own pages), "load", "shared" (loaded once
            for all of this user's processes) or "disk" (read as they are needed).
        writable: Map the file so that writes reach it.
        disk_cache_bytes: The most that a table on disk keeps in memory. By default, up to 1 GiB.
        numa: The NUMA node for a table that is loaded.

    Raises:
        FormatError: The file is damaged, or is not what it was opened as.
        KeyError: It has no table named `key`.
    """
    name = _devices.name_of(device)
    options = _options.for_opening(
        device=_devices.mapped_for(name),
        key=key,
        columns=columns,
        id_column=id_column,
        fill=fill,
        dtype=dtype,
        shape=shape,
        offset=offset,
        header=header,
        footer=footer,
        separator=separator,
        quotes=quotes,
        decimal=decimal,
        skip_lines=skip_lines,
        skip_empty_rows=skip_empty_rows,
        residency=residency,
        writable=writable,
        disk_cache_bytes=disk_cache_bytes,
        numa=numa,
    )
    if _arrow.is_arrow(path):
        table = _arrow.table_of(path, options)
    else:
        table = _native.open(_options.as_paths(path), options)
    return UnifiedTensor._over(Source(table, NUMPY, name))
