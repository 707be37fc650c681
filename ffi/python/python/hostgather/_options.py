"""Types, shapes and paths, as users give them and as the native module takes them."""

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._frameworks.numpy import name_of

Path = str | os.PathLike[str]

_FOR_TEXT = {"header", "footer", "separator", "quotes", "decimal", "skip_lines", "skip_empty_rows"}
_FOR_READING = {"key", "columns", "id_column", "fill", "dtype", "shape", "offset", *_FOR_TEXT}


def is_torchs(dtype: Any) -> bool:
    return type(dtype).__module__ == "torch"


@functools.lru_cache(typed=True)
def dtype_name(dtype: Any) -> str:
    """Our name for a type that is given as text, or as NumPy's or torch's object."""
    if isinstance(dtype, str) and dtype in ("i8", "u8"):
        raise ValueError(
            f"{dtype!r} is {np.dtype(dtype)} to NumPy and {_native.dtype_name(dtype)} to the "
            "hostgather command; give one of those names"
        )
    if isinstance(dtype, str) or is_torchs(dtype):
        return _native.dtype_name(str(dtype).removeprefix("torch."))
    if not np.dtype(dtype).isnative:
        raise ValueError(f"{dtype} is not in the host's byte order")
    return name_of(np.dtype(dtype))


def storage_name(storage: Any) -> str | None:
    """Our name for a type, or for an encoding such as "int8-rowwise"."""
    is_encoding = isinstance(storage, str) and "-" in storage
    return storage if storage is None or is_encoding else dtype_name(storage)


def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))


def as_paths(paths: Any) -> list[str]:
    """One path, or any number of them."""
    is_one = isinstance(paths, str | bytes | os.PathLike)
    return [os.fsdecode(path) for path in ([paths] if is_one else paths)]


def _fill(value: Any) -> dict[str, Any]:
    """The native option for `fill`. An integer has its own, since a float could round it."""
    if isinstance(value, int | np.integer | np.bool_) and not abs(int(value)) >> 64:
        return {"fill_integer": int(value)}
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"fill is a number, not {value!r}")
    return {"fill": float(value)}


def for_opening(device: str = "cpu", **options: Any) -> dict[str, Any]:
    """Those of `open`'s options that were given."""
    options = {name: value for name, value in options.items() if value is not None}
    for name, bits in (("offset", 64), ("skip_lines", 64), ("numa", 32), ("disk_cache_bytes", 64)):
        if name in options and operator.index(options[name]) < 0:
            raise ValueError(f"the {name} {options[name]} is negative")
        if name in options and operator.index(options[name]) >> bits:
            raise ValueError(f"the {name} {options[name]} is too large")
    if not isinstance(options.get("id_column", ""), str):
        raise TypeError(f"id_column is a column's name, as text, not {options['id_column']!r}")
    if "fill" in options:
        options |= _fill(options.pop("fill"))
    if len(options.get("decimal", ".")) != 1:
        raise ValueError(f"the decimal must be one character, not {options['decimal']!r}")
    if "dtype" in options:
        options["dtype"] = dtype_name(options["dtype"])
    if "shape" in options:
        options["shape"] = as_shape(options["shape"])
        if any(abs(axis) >> 63 for axis in options["shape"]):
            raise ValueError(f"the shape {options['shape']} is too large")
    if "columns" in options:
        columns = options["columns"]
        options["columns"] = [columns] if isinstance(columns, str) else list(columns)
    return {"device": device, **options}


def for_reading(**options: Any) -> dict[str, Any]:
    """Like `for_opening`, for a user's `**kwargs`, which may only be options for reading a file."""
    if unknown := options.keys() - _FOR_READING:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return for_opening(**options)
