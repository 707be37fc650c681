"""`[] =` and `index_add_`."""

import math
from typing import Any

import numpy as np

from . import _devices, _frameworks
from ._assigning import assign
from ._column_names import check_written
from ._frameworks import NUMPY
from ._frameworks.numpy import dtype_named
from ._indexing import host_framework, on_host, row_ids
from ._native import Array
from ._source import Source


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _frameworks.of(value) is not NUMPY


def _device_of(value: Any) -> str:
    """The device whose kernels can read `value`, or else the host."""
    return _devices.mapped_for(_frameworks.of(value).device_of(value))


def _converted(source: Source, ids_shape: tuple[int, ...], value: Any) -> Array:
    """`value` as a row for each id, or as one for all, converted by the table's framework."""
    host = host_framework(source)
    count = () if np.isscalar(value) else ids_shape
    shape = count + source.shape[1:]
    value = on_host(value, host)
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
    source.table()
    check_written(source, key, value)
    ids = np.array(key) if type(key) is int and abs(key) < 2**63 else row_ids(source, key)
    if type(key) is slice and _device_of(value) != "cpu":
        ids = np.arange(*key.indices(source.shape[0]))
    if ids is None:
        assign(source, key, value, host_framework(source))
    else:
        source.write(ids, value, _converted)
    source.tell_autograd()


def index_add(source: Source, ids: Any, value: Any, options: tuple[Any, ...]) -> None:
    """`feats.index_add_`. As in torch, an array of another type or shape is not converted."""
    check_written(source, ..., value)
    if not _is_array(value):
        # Rounding plain numbers to a narrow table's type first would lose what the sum keeps.
        is_narrow = source.dtype in ("float16", "bfloat16")
        value = np.asarray(value, dtype_named("float32" if is_narrow else source.dtype))
    source.index_add(ids, value, options)
    source.tell_autograd()
