"""Tables that the library owns or maps."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _devices, _frameworks, _native, _source
from ._frameworks import NUMPY
from ._frameworks.numpy import name_of
from ._source import Source
from ._tensor import UnifiedTensor


def _is_torchs(dtype: Any) -> bool:
    return type(dtype).__module__ == "torch"


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str) or _is_torchs(dtype):
        return _native.dtype_name(str(dtype).removeprefix("torch."))
    if not np.dtype(dtype).isnative:
        raise ValueError(f"{dtype} is not in the host's byte order")
    return name_of(np.dtype(dtype))


def _as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))


def zeros(
    shape: int | Sequence[int],
    dtype: Any = "float32",
    *,
    device: Any = None,
    numa: int | None = None,
) -> UnifiedTensor:
    """A writable table of zeros, on huge pages that child processes can share.

    Args:
        shape: The number of rows, followed by the shape of one.
        dtype: A name, or a NumPy or torch type. With torch's, it acts as a wrapped torch tensor.
        device: The device to map the table for now.
        numa: The NUMA node to put it on. By default it is spread over all of them.
    """
    name = _devices.name_of(device)
    table = _source.allocate(_as_shape(shape), _dtype_name(dtype), numa)
    framework = _frameworks.named("torch") if _is_torchs(dtype) else NUMPY
    return UnifiedTensor._over(Source(table, framework, "cpu").to(name))


def open(
    path: str | os.PathLike[str],
    *,
    device: Any = None,
    key: str | None = None,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    offset: int | None = None,
    residency: str = "auto",
    writable: bool = False,
    numa: int | None = None,
) -> UnifiedTensor:
    """Opens one table from a file, whose format is recognised by content. Ctrl-C stops a load.

    Args:
        path: The file.
        device: The device to map the table for now.
        key: Which table, if the file has several.
        dtype: The element type of raw binary.
        shape: The shape of raw binary, or another shape for any table. One axis may be -1.
        offset: Read the file as raw binary from this byte on.
        residency: Where the rows live, such as "map" (the file's own pages) or "load".
        writable: Map the file so that writes reach it.
        numa: The NUMA node for a table that is loaded.

    Raises:
        FormatError: The file is damaged, or is not what it was opened as.
        KeyError: It has no table named `key`.
    """
    name = _devices.name_of(device)
    if offset is not None and offset < 0:
        raise ValueError(f"the offset {offset} is negative")
    _source.release_stale_pins()
    table = _native.open(
        os.fsdecode(path),
        _devices.mapped_for(name),
        key,
        None if dtype is None else _dtype_name(dtype),
        None if shape is None else _as_shape(shape),
        offset,
        residency,
        writable,
        numa,
    )
    return UnifiedTensor._over(Source(table, NUMPY, name))
