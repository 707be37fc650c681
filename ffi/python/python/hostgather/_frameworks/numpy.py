"""NumPy, and all that it can turn into an array."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._native import Array
from .base import Framework, import_dlpack

_FROM_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy's type for one of ours."""
    if name not in _FROM_ML_DTYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as missing:
        raise ImportError(
            f"NumPy has no {name} without ml_dtypes: pip install ml_dtypes, or index with torch ids"
        ) from missing
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """Our name for one of NumPy's types, in either byte order."""
    try:
        return _native.dtype_name(dtype.name)
    except ValueError as unknown:
        raise TypeError(str(unknown)) from None


def as_array(value: Any) -> NDArray[Any]:
    """`value` as an array, without a copy if it exposes its memory."""
    if isinstance(value, range):
        return np.arange(value.start, value.stop, value.step)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        memory = import_dlpack(value, None)
        return memory.to_numpy(dtype_named(memory.dtype))
    return np.asarray(value)


def as_bits(memory: Array) -> NDArray[Any]:
    """A view for moving elements about, which never needs ml_dtypes."""
    lacking = memory.dtype in _FROM_ML_DTYPES
    return memory.to_numpy(np.dtype(f"u{memory.element_size}" if lacking else memory.dtype))


def from_bits(bits: NDArray[Any], dtype: str) -> Array:
    """The inverse of `as_bits`."""
    return Array.from_numpy(bits, dtype)


class NumPy(Framework):
    name = "numpy"

    def dtype(self, name: str) -> Any:
        try:
            return dtype_named(name)
        except ImportError:
            return name

    def device_of(self, array: Any) -> str:
        return "cpu"

    def borrow(self, array: Any, stream: int = 0) -> Array:
        array = as_array(array)
        if not array.dtype.isnative:
            raise ValueError(f"{array.dtype} is not in the host's byte order")
        return Array.from_numpy(array, name_of(array.dtype))

    def contiguous(self, array: Any) -> Any:
        array = as_array(array)
        return np.asarray(array, array.dtype.newbyteorder("="), order="C")

    def adopt(self, memory: Array) -> Any:
        return memory.to_numpy(dtype_named(memory.dtype)) if memory.device == "cpu" else memory

    def as_ids(self, key: Any) -> Any:
        return key if key.dtype.kind in "iu" else None


NUMPY = NumPy()
